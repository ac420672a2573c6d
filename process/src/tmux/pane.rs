//! The process in a tmux pane, and its connection to the process that opened the pane.
//!
//! It hands over the pane's terminal, and then only reports the signals that the terminal raises.
//! Each side learns from the end of the connection that the other is gone, however that happened.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;

use super::Server;
use crate::private_socket::{self, Listener, receive_descriptor, send_descriptor};
use crate::signals::SignalStream;

/// An open pane. Dropping it ends the pane's process, and leaves its text.
#[derive(Debug)]
pub struct Pane {
    /// tmux's name for it, such as `%3`.
    pub id: String,
    /// Its terminal.
    pub terminal: Arc<OwnedFd>,
    connection: UnixStream,
}

impl Pane {
    pub(super) async fn accept(listener: &Listener, id: String) -> io::Result<Self> {
        let connection = listener.accept().await;
        let (_, terminal) = receive(&connection).await?;
        Ok(Self {
            id,
            terminal: Arc::new(terminal.ok_or(nix::Error::EMFILE)?),
            connection,
        })
    }

    /// The next signal from the pane's terminal, such as SIGWINCH. `None` once the pane is closed.
    pub async fn next_signal(&self) -> Option<i32> {
        let (signal, _) = receive(&self.connection).await.ok()?;
        Some(signal as i32)
    }
}

async fn receive(connection: &UnixStream) -> io::Result<(u32, Option<OwnedFd>)> {
    let receive = || receive_descriptor(connection.as_fd());
    connection.async_io(Interest::READABLE, receive).await
}

/// Runs a pane's process. `args` has the socket's name and then, in a private server, tmux's path.
pub fn serve(mut args: impl Iterator<Item = OsString>) -> io::Result<()> {
    let name = args.next().unwrap_or_default();
    let variables = std::env::vars_os().collect();
    let private = (args.next()).and_then(|tmux| Server::enclosing(tmux.as_ref(), variables, true));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let result = report_signals(&name.to_string_lossy()).await;
        // The other side does this too, unless it was killed.
        if let Some((server, _)) = private {
            // The exit of the server hangs up this terminal.
            SigSet::from(Signal::SIGHUP).thread_block()?;
            server.release().await;
        }
        result
    })
}

/// Returns when the other side closes the connection.
async fn report_signals(name: &str) -> io::Result<()> {
    use Signal::{SIGINT, SIGQUIT, SIGWINCH};
    let signals = SignalStream::block(&SigSet::from_iter([SIGINT, SIGQUIT, SIGWINCH]))?;
    let mut connection = private_socket::connect(name).await?;
    send_descriptor(connection.as_fd(), 0, Some(io::stdin().as_fd()))?;
    loop {
        let signal = tokio::select! {
            _ = connection.read_u8() => return Ok(()),
            signal = signals.next() => signal?.ssi_signo,
        };
        // This fails only if many signals are unread, or the other side is gone.
        let _ = send_descriptor(connection.as_fd(), signal, None);
    }
}
