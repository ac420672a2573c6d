//! Writes the launcher's standard input to the ranks on this host that read it, and a pane's keys
//! to its rank.
//!
//! The launcher sends more only once this task reports that the last chunk was written, so the slowest reader sets the pace.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use super::terminal_input::{Encoder, repeat_end_of_file};
use crate::reporter::ReportSender;
use rankrun_process::descriptors::unread_bytes;
use rankrun_tree::protocol::{HostError, Report};
use tokio::sync::mpsc::UnboundedReceiver;

/// After a read error, how often the pipes are checked for a rank that has read up to it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The result of one read by the launcher.
pub(crate) enum Piece {
    /// An empty one is end-of-file.
    Data(Bytes),
    /// The read failed with this error.
    Error(String),
}

/// What the descriptors of a [`feed`] lead to. All are non-blocking.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Readers {
    Pipes,
    /// Terminals that are to pass the input unchanged.
    Terminals,
    /// The terminal of this rank, which has a pane.
    Pane(u32),
}

/// Runs until end-of-file, or until no reader is left. After a failure it keeps the pipes open
/// until the world is killed, so that no rank takes part of the input for all of it.
pub(crate) async fn feed(
    mut pipes: Vec<OwnedFd>,
    kind: Readers,
    mut input: UnboundedReceiver<Piece>,
    reporter: ReportSender,
) {
    let mut readers = Vec::new();
    let mut encoder = (kind == Readers::Terminals).then(Encoder::default);
    let result = async {
        while let Some(fd) = pipes.last() {
            readers.push(register(fd)?);
            pipes.pop();
        }
        while !readers.is_empty() {
            match input.recv().await {
                Some(Piece::Data(bytes)) if !bytes.is_empty() => {
                    let keys = encoder.as_mut().map(|encoder| encoder.encode(&bytes));
                    write_to_each(&mut readers, keys.as_deref().unwrap_or(&bytes)).await;
                    reporter.send(match kind {
                        Readers::Pane(rank) => Report::KeysTaken(rank),
                        _ => Report::StdinTaken(reporter.host),
                    });
                }
                Some(Piece::Error(error)) if is_read_to_the_end(&mut readers).await => {
                    let action = "read the launcher's standard input".into();
                    return Err(HostError::System { action, error });
                }
                _ => break,
            }
        }
        Ok(())
    };
    match result.await {
        Ok(()) if matches!(kind, Readers::Pane(_)) => {}
        Ok(()) => reporter.send(Report::StdinClosed(reporter.host)),
        Err(host_error) => {
            reporter.host_error(host_error);
            std::future::pending().await
        }
    }
    if let Some(mut encoder) = encoder {
        write_to_each(&mut readers, encoder.flush().as_slice()).await;
        let ends = JoinSet::from_iter(readers.into_iter().map(repeat_end_of_file));
        ends.join_all().await;
    }
}

/// Serves the input terminal of a rank that reads none of the launcher's input.
pub(crate) async fn feed_nothing(terminal: OwnedFd, reporter: ReportSender) {
    match register(&terminal) {
        Ok(terminal) => repeat_end_of_file(terminal).await,
        Err(host_error) => reporter.host_error(host_error),
    }
}

fn register(fd: &OwnedFd) -> Result<pipe::Sender, HostError> {
    let registered = (fd.try_clone()).and_then(pipe::Sender::from_owned_fd_unchecked);
    registered.map_err(|error| HostError::system("write a rank's input", error))
}

/// Keeps the readers whose rank has not closed its input.
async fn write_to_each(readers: &mut Vec<pipe::Sender>, bytes: &[u8]) {
    for reader in std::mem::take(readers) {
        if write_all(&reader, bytes).await {
            readers.push(reader);
        }
    }
}

/// Returns `false` if the rank has closed its input. A write to a terminal does not fail for that.
pub(super) async fn write_all(reader: &pipe::Sender, mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        let ready = reader.ready(Interest::WRITABLE).await;
        if !ready.is_ok_and(|ready| !ready.is_write_closed()) {
            return false;
        }
        match reader.try_write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            Err(_) => return false,
        }
    }
    true
}

/// Waits until some rank has emptied its pipe, or all have closed theirs. Returns whether one
/// emptied it: only then does a read error in what follows matter.
async fn is_read_to_the_end(readers: &mut Vec<pipe::Sender>) -> bool {
    let is_closed = |reader: &pipe::Sender| {
        // With no event asked for, only a pipe without readers reports one.
        let mut watched = [PollFd::new(reader.as_fd(), PollFlags::empty())];
        poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    };
    let is_empty = |reader: &pipe::Sender| !matches!(unread_bytes(reader), Ok(1..));
    loop {
        readers.retain(|reader| !is_closed(reader));
        if readers.is_empty() || readers.iter().any(is_empty) {
            return !readers.is_empty();
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
