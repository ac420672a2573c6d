//! Writes the job's standard input to the ranks on this host that read it.
//!
//! The launcher sends more only as this reports what was taken, so the slowest reader sets the pace.

use std::os::fd::OwnedFd;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::Reporter;
use crate::mailbox::Inbox;
use crate::wire::Report;

/// Runs until end-of-file, or until no reader is left.
pub(super) async fn feed(pipes: Vec<OwnedFd>, mut input: Inbox<Bytes>, reporter: Reporter) {
    let pipes = pipes.into_iter().map(pipe::Sender::from_owned_fd);
    let mut readers: Vec<_> = pipes.flatten().collect();
    while !readers.is_empty()
        && let Some(bytes) = input.recv().await.filter(|bytes| !bytes.is_empty())
    {
        for mut reader in std::mem::take(&mut readers) {
            if reader.write_all(&bytes).await.is_ok() {
                readers.push(reader);
            }
        }
        reporter.send(Report::StdinTaken(reporter.host));
    }
    reporter.send(Report::StdinClosed(reporter.host));
}
