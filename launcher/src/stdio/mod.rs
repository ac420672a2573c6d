//! Where a job's input comes from, and where its output goes.

mod diversion;
pub(crate) mod feed;
pub(crate) mod rewind;
mod sink;
mod target;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

pub(crate) use sink::FileOp;
pub use sink::Sink;

/// Where a job's standard input comes from.
#[derive(Clone, Debug)]
pub enum Input {
    /// Nowhere: every rank reads end-of-file.
    Null,
    /// This process's standard input.
    Inherit,
    /// [`RunningJob::take_stdin`](crate::RunningJob::take_stdin).
    Piped,
    /// An open file, pipe or socket.
    Fd(Arc<OwnedFd>),
}

/// Which ranks take input: all of standard input each, or the keys of a pane of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InputRanks {
    /// Every rank.
    All,
    /// These ranks.
    Some(Vec<u32>),
}

impl InputRanks {
    /// These ranks in a world of `size`, in order and without repeats.
    pub(crate) fn among(&self, size: u32) -> BTreeSet<u32> {
        match self {
            Self::All => (0..size).collect(),
            Self::Some(ranks) => ranks.iter().copied().filter(|&rank| rank < size).collect(),
        }
    }
}

/// Where one of the ranks' output streams goes.
#[derive(Clone, Debug)]
pub enum Output {
    /// Into [`Event::Output`](crate::Event::Output). Ranks block on their output if you stop taking
    /// events.
    Events,
    /// Nowhere.
    Null,
    /// To a descriptor of this process, such as [`Sink::stdout`].
    Sink(Sink),
    /// To files named by a pattern, with the fields of [`Job::label`](crate::Job::label).
    ///
    /// If it names the rank or the host, each host writes its own files. Otherwise the launcher
    /// writes the file. Missing directories are made, and a file is truncated once a rank has
    /// started. A name such as `/dev/fd/3` stands for that inherited descriptor of this process.
    Files(OsString),
}

/// Doubles each `%`, so that `text` stands for itself in the pattern of [`Output::Files`] or
/// [`Job::label`](crate::Job::label).
///
/// ```
/// assert_eq!(rankrun::escape_pattern("50%runs"), "50%%runs");
/// ```
pub fn escape_pattern(text: impl AsRef<OsStr>) -> OsString {
    let pieces = text.as_ref().as_bytes().split(|&byte| byte == b'%');
    OsString::from_vec(pieces.collect::<Vec<_>>().join(&b"%%"[..]))
}
