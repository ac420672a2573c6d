//! Where hosts come from: a list, a file or a scheduler's allocation.
//!
//! All of them become a [`HostList`] through one parser. A list keeps its order and its repeats,
//! and every name in it is safe to hand to `ssh` as an argument.

mod allocation;
mod entry;
mod error;
mod parse;
mod range;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use allocation::{Allocation, Scheduler};
pub use entry::Entry;
pub use error::{Error, Fault};
pub use rankrun_tree::host_names::fold;
pub(crate) use rankrun_tree::host_names::{LOCALHOST, NameIndex, ThisHost, key};

/// The most entries in one list, after ranges are expanded.
pub const MAX_ENTRIES: usize = 2_000_000;
/// The most slots that one entry may give.
pub const MAX_SLOTS: u32 = 1_000_000;
/// The size of the largest host file, in bytes.
pub const MAX_FILE_BYTES: u64 = 128 << 20;

/// Hosts in the order given, each with an optional user and slot count.
///
/// ```
/// use rankrun::hosts::HostList;
///
/// let list = HostList::parse("n[08-10]:4,me@login")?;
/// assert!(list.names().eq(["n08", "n09", "n10", "login"]));
/// # Ok::<(), rankrun::hosts::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostList {
    entries: Vec<Entry>,
    bare_names_are_cores: bool,
}

impl HostList {
    /// Reads entries that are separated by commas or line ends.
    ///
    /// An entry is `host`, `host:K` or `host slots=K [max_slots=M] [port=P]`, and may
    /// have `binding=B` and `ifhn=NAME`. A host may be
    /// `user@host`, a range such as `n[01-04,7]`, or an IPv6 address, in brackets if a count
    /// follows. `#` starts a comment. A list with no entry is an error.
    pub fn parse(text: &str) -> Result<Self, Error> {
        parse::list(text).map_err(|fault| Error::List { fault })
    }

    /// Reads a host file, whose lines have the forms of [`parse`](Self::parse).
    ///
    /// A name without a count stands for that host's usable cores; see
    /// [`bare_names_as_cores`](Self::bare_names_as_cores).
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(parse::file(path.as_ref(), parse::file_line)?.bare_names_as_cores(true))
    }

    /// Sets whether a name without a count stands for its host's usable cores or for one slot.
    ///
    /// This matters only outside an allocation, for a job that gives no number of ranks.
    #[must_use]
    pub fn bare_names_as_cores(mut self, cores: bool) -> Self {
        self.bare_names_are_cores = cores;
        self
    }

    /// Whether a name without a count stands for its host's usable cores.
    pub fn bare_names_are_cores(&self) -> bool {
        self.bare_names_are_cores
    }

    /// Appends an entry.
    pub fn push(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    /// Removes every entry that names one of `unwanted`, by its short or its full name.
    pub fn exclude(&mut self, unwanted: &HostList) {
        let unwanted = NameIndex::new(unwanted.names());
        self.entries.retain(|entry| !unwanted.covers(entry.name()));
    }

    /// The entries, in order, with their repeats.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The name of each entry, in order, with the repeats.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(Entry::name)
    }

    /// Whether the list has no entry.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl std::str::FromStr for HostList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

impl FromIterator<Entry> for HostList {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        Self {
            entries: entries.into_iter().collect(),
            bare_names_are_cores: false,
        }
    }
}

impl Extend<Entry> for HostList {
    fn extend<I: IntoIterator<Item = Entry>>(&mut self, entries: I) {
        self.entries.extend(entries);
    }
}
