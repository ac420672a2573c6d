//! What can be wrong with a host list, and where it was found.

use std::io;
use std::path::PathBuf;

use super::{MAX_ENTRIES, MAX_FILE_BYTES, MAX_SLOTS};

/// A host list, host file or allocation that cannot be used. Each message is complete in itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A list given as text is wrong.
    #[error("{fault}")]
    List {
        /// What is wrong.
        fault: Fault,
    },
    /// A line of a host file is wrong.
    #[error("{}, line {line}: {fault}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong.
        fault: Fault,
    },
    /// A host file has nothing but comments and blank lines.
    #[error("the host file {} names no host", path.display())]
    EmptyFile {
        /// The file.
        path: PathBuf,
    },
    /// A host file is larger than [`MAX_FILE_BYTES`].
    #[error("the host file {} is larger than the limit of {} MiB", path.display(), MAX_FILE_BYTES >> 20)]
    LargeFile {
        /// The file.
        path: PathBuf,
    },
    /// A host file cannot be read.
    #[error("cannot read the host file {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A scheduler's variable is wrong, or names a file that is.
    #[error("{name}: {cause}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// What is wrong.
        cause: Box<Error>,
    },
}

/// What is wrong with a piece of a host list. The text that each carries is cut short and escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The entry has none of the accepted forms.
    #[error(
        "cannot read '{0}'; the accepted forms are host, host:4, host slots=4, user@host, \
         n[01-04] and [::1]:4, one a line or separated by commas"
    )]
    Form(String),
    /// Not a host name or address.
    #[error(
        "'{0}' is not a host name: a name has up to 253 letters, digits, '.', '-' and '_', and \
         does not start with '-' or '.'"
    )]
    Name(String),
    /// Not a user name.
    #[error(
        "'{0}' is not a user name: a name has letters, digits, '.', '-' and '_', and does not \
         start with '-' or '.'"
    )]
    User(String),
    /// Not a number of slots.
    #[error("'{0}' is not a number of slots: give a whole number up to {MAX_SLOTS}, as in host:4")]
    Slots(String),
    /// Not a TCP port.
    #[error("'{0}' is not a port: give a whole number from 1 to 65535, as in host port=2222")]
    Port(String),
    /// Not a value of `--bind-to`.
    #[error(
        "'{0}' is not a binding: give a value of --bind-to, as in binding=core or binding=user:0,2"
    )]
    Binding(String),
    /// A malformed range.
    #[error("cannot read the range in '{0}'; write it as n[01-04,07], low to high")]
    Range(String),
    /// The list has more than [`MAX_ENTRIES`] entries.
    #[error("'{0}' takes the list past the limit of {MAX_ENTRIES} entries")]
    TooMany(String),
    /// The list has no entry.
    #[error("the host list names no host")]
    Empty,
    /// A scheduler's counts do not pair up with its hosts.
    #[error("'{0}' does not give one count for each host of the allocation")]
    Counts(String),
}

/// The start of `text`, escaped: a binary file given by mistake must not send control codes to the
/// terminal.
pub(super) fn excerpt(text: &str) -> String {
    const SHOWN: usize = 60;
    let mut shown = String::new();
    for (index, character) in text.chars().enumerate() {
        match character {
            _ if index == SHOWN => return shown + "...",
            '\'' | '"' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}
