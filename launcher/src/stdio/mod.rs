//! Where a job's input comes from, and where its output goes.

pub(crate) mod feed;
mod sink;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::Arc;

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

/// Which ranks read standard input. Each of them gets all of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InputRanks {
    /// Every rank.
    All,
    /// These ranks.
    Some(Vec<u32>),
}

/// Where one of the ranks' output streams goes.
#[derive(Clone, Debug)]
pub enum Output {
    /// Into [`Event::Output`](crate::Event::Output). Ranks wait while these are not taken.
    Events,
    /// Nowhere.
    Null,
    /// To a descriptor of this process, such as [`Sink::stdout`].
    Sink(Sink),
    /// To files named by a pattern, with the fields of [`Job::label`](crate::Job::label).
    ///
    /// If it names the rank or the host, each host writes its own files. Otherwise the launcher
    /// writes the one file. Missing directories are made.
    Files(OsString),
}
