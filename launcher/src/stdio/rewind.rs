//! Lets a restarted job read its standard input from where the first attempt found it.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use tokio::sync::watch;

/// The standard input of a job that may be restarted.
#[derive(Debug)]
pub(crate) struct RewindableInput {
    input: Arc<OwnedFd>,
    /// Where it stood at first. `None` if it cannot seek.
    start: Option<i64>,
    /// Whether the launcher has read any of it. The thread that reads holds the sender.
    was_read: Option<watch::Receiver<bool>>,
}

/// Why an input cannot be read again.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RewindError {
    #[error(
        "its standard input is a pipe or socket that has been read from, and only a file can be read again"
    )]
    Consumed,
    #[error("its standard input cannot be read again: {}", .0.desc())]
    Seek(Errno),
}

impl RewindableInput {
    pub(crate) fn new(input: Arc<OwnedFd>) -> Self {
        Self {
            start: lseek(&input, 0, Whence::SeekCur).ok(),
            input,
            was_read: None,
        }
    }

    /// Whether a rank may get the descriptor itself. If it cannot seek, the launcher must be the
    /// one that reads, to know whether anything was.
    pub(crate) fn can_seek(&self) -> bool {
        self.start.is_some()
    }

    /// For the launcher's reader, which sets it on reading data and drops it when it ends.
    pub(crate) fn watch_reader(&mut self) -> watch::Sender<bool> {
        let (sender, was_read) = watch::channel(false);
        self.was_read = Some(was_read);
        sender
    }

    /// Goes back to the start. What was typed at a terminal is not repeated, and no obstacle.
    ///
    /// The reader must have been told to end. It is waited for, since its last read moves the offset.
    pub(crate) async fn rewind(&mut self) -> Result<(), RewindError> {
        let mut was_read = false;
        if let Some(mut reader) = self.was_read.take() {
            while reader.changed().await.is_ok() {}
            was_read = *reader.borrow();
        }
        match self.start {
            Some(start) => {
                (lseek(&self.input, start, Whence::SeekSet).map(drop)).map_err(RewindError::Seek)
            }
            None if was_read && !self.input.is_terminal() => Err(RewindError::Consumed),
            None => Ok(()),
        }
    }
}
