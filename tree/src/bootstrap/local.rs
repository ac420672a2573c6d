//! The proxy of the launcher's own host, which needs no network and no name look-up.
//!
//! It is a separate process even so: it must outlive a killed launcher to clean up, and it reaps
//! and adopts processes in ways that a program which embeds the launcher would not allow.

use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::unistd::{dup2_stderr, dup2_stdout};
use tokio::net::unix::pipe;

use super::Connection;
use super::command;
use super::command::Spawned;
use crate::link;
use crate::link::Link;
use crate::protocol::{LinkFailure, THE_PROXY};
use rankrun_process::children::Child;
use rankrun_process::fork::{ForkResult, fork};
use rankrun_process::handoff::HandoffSender;

/// A proxy for this host that was forked from this process, which saves loading a program.
#[derive(Debug)]
pub struct ForkedProxy {
    pub(super) forked: Forked,
    pub(super) handoff: HandoffSender,
}

/// The link, stderr and keeper of a forked proxy, until it is connected.
#[derive(Debug)]
pub(super) struct Forked(Option<(UnixStream, PipeReader, Child)>);

/// How long a proxy that was never used gets to notice that its link is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

impl ForkedProxy {
    /// Forks a proxy. It gets ready while the caller goes on, and ends if it is dropped.
    ///
    /// The child calls `serve` with its link and its end of the stdin handoff. Fails if this process
    /// has more than one thread.
    pub fn fork(serve: fn(UnixStream, OwnedFd) -> !) -> io::Result<Self> {
        let (ours, theirs) = link::socket_pair()?;
        let (handoff, handoff_receiver) = HandoffSender::pair()?;
        // The proxy's stderr is quoted in the launcher's error message, and dropped if the proxy is unused.
        let (stderr, their_stderr) = io::pipe()?;
        match fork()? {
            ForkResult::Child => {
                // NFS reports a failed write at only one `close`, which must be the launcher's. So no
                // copy of its stdout may stay here, for a starting rank to close.
                let _ = dup2_stdout(&their_stderr);
                let _ = dup2_stderr(their_stderr);
                drop((ours, handoff, stderr));
                serve(theirs, handoff_receiver)
            }
            ForkResult::Parent { child } => {
                let child = Child::new(|| Ok(child))?;
                let forked = Forked(Some((ours, stderr, child)));
                Ok(Self { forked, handoff })
            }
        }
    }
}

impl Forked {
    /// Tells a proxy that was never used to exit, so that it does so while the other proxies do.
    pub(super) fn hang_up(&self) {
        if let Some((socket, ..)) = &self.0 {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    pub(super) fn connect(mut self) -> Result<Connection, LinkFailure> {
        let (socket, stderr, child) = self.0.take().ok_or(LinkFailure::Closed)?;
        let watch = || {
            io::Result::Ok(Spawned {
                name: THE_PROXY.into(),
                link: Link::over(socket)?,
                stderr: pipe::Receiver::from_owned_fd(stderr.into())?,
                child,
            })
        };
        let spawned = watch().map_err(|error| command::cannot_run(THE_PROXY, &error))?;
        Ok(spawned.into())
    }
}

impl Drop for Forked {
    /// Lets the proxy exit by itself. If its keeper were killed, the worker would briefly outlive the launcher.
    fn drop(&mut self) {
        if let Some((socket, _, child)) = self.0.take() {
            drop(socket);
            child.wait_blocking(EXIT_TIMEOUT);
        }
    }
}
