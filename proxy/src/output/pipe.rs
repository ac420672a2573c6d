//! The system calls on the proxy's end of a rank's output, which is a pipe or a terminal.

use std::io;
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, fcntl};
use rankrun_process::terminal;

use crate::poller::Poller;

/// The reading end of one output stream of one rank: a descriptor, or a queue in the simulation.
pub trait OutputPipe: Send + Sync + 'static {
    /// Watches many pipes at once.
    type Poller: Send + Sync;

    /// A poller that watches nothing yet.
    fn new_poller() -> io::Result<Self::Poller>;

    /// Waits until some pipes can be read, and returns their tokens. Cancel-safe.
    fn ready(poller: &Self::Poller) -> impl Future<Output = Vec<usize>> + Send;

    /// Adds the pipe to `poller`.
    fn watch(&self, poller: &mut Self::Poller, token: usize) -> io::Result<()>;

    /// Removes the pipe from `poller`.
    fn unwatch(&self, poller: &mut Self::Poller);

    /// A non-blocking `read(2)`.
    fn read(&self, buffer: &mut [u8]) -> nix::Result<usize>;

    /// Asks for room for `size` bytes. A refusal only costs throughput.
    fn set_capacity(&self, _size: usize) {}

    /// Sets the rows and columns, if this is a terminal.
    fn set_window_size(&self, _size: (u16, u16)) {}
}

impl OutputPipe for OwnedFd {
    type Poller = Poller;

    fn new_poller() -> io::Result<Poller> {
        Poller::new()
    }

    fn ready(poller: &Poller) -> impl Future<Output = Vec<usize>> + Send {
        poller.ready()
    }

    fn watch(&self, poller: &mut Poller, token: usize) -> io::Result<()> {
        poller.set().add(self, token)
    }

    fn unwatch(&self, poller: &mut Poller) {
        poller.set().remove(self);
    }

    fn read(&self, buffer: &mut [u8]) -> nix::Result<usize> {
        nix::unistd::read(self, buffer)
    }

    fn set_capacity(&self, size: usize) {
        let _ = fcntl(self, FcntlArg::F_SETPIPE_SZ(size as i32));
    }

    fn set_window_size(&self, size: (u16, u16)) {
        let _ = terminal::set_size(self, size);
    }
}
