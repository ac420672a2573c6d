//! A tmux client that shows a server on a terminal of this process.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use tokio::time::timeout;

use super::Server;
use crate::children::Child;
use crate::{ChildSpec, terminal};

/// How often the terminal's size is compared. The client is not in the terminal's foreground group,
/// so it gets no SIGWINCH from there.
const SIZE_INTERVAL: Duration = Duration::from_millis(100);

/// An attached client. However it ends, the server restores the terminal.
#[derive(Debug)]
pub struct Client {
    child: Child,
    terminal: OwnedFd,
}

impl Client {
    /// Shows a private `server` on `terminal`.
    pub async fn attach(server: &Server, terminal: OwnedFd) -> io::Result<Self> {
        let null = File::options().write(true).open("/dev/null")?;
        let spec = ChildSpec {
            path: server.program.clone(),
            argv: server.attach_command(),
            variables: server.variables.clone(),
            stdio: [terminal.try_clone()?, null.into(), terminal.try_clone()?],
            extra: None,
            directory: None,
            ignored_signals: vec![libc::SIGTTOU],
        };
        let child = spec.start().await?;
        Ok(Self { child, terminal })
    }

    /// Returns once the terminal is restored: when the user leaves tmux, or after `leave`.
    pub async fn run_until(self, leave: impl Future) {
        let signal = |signal| _ = kill(self.child.pid(), signal);
        let follow_size = async {
            let mut size = None;
            while timeout(SIZE_INTERVAL, self.child.wait()).await.is_err() {
                let now = terminal::size(&self.terminal).ok();
                if std::mem::replace(&mut size, now) != now {
                    signal(Signal::SIGWINCH);
                }
            }
        };
        tokio::select! {
            biased;
            () = follow_size => return,
            _ = leave => signal(Signal::SIGTERM),
        }
        self.child.wait().await;
    }
}
