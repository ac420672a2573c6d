//! Reads standard input in the launcher, for ranks that cannot be given the descriptor itself.
//!
//! A thread does blocking reads, because `O_NONBLOCK` would affect other processes that share the
//! descriptor. It reads at most [`WINDOW`] chunks ahead of the slowest host. It blocks SIGTTIN, so
//! a background job is not stopped for reading the terminal: the read fails, and is retried until
//! the job is in the foreground.

use std::collections::HashMap;
use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankrun_process::threads;
use rankrun_tree::protocol::HostId;

const CHUNK_SIZE: usize = 256 << 10;
/// How many chunks may be sent and not yet acknowledged.
const WINDOW: usize = 8;
/// How often a background job retries reading the terminal, in milliseconds.
const BACKGROUND_PAUSE: u16 = 200;

/// The thread that reads one launch's input, and its flow control. Dropping it ends the thread.
pub(crate) struct StdinReader {
    /// How many chunks each host that still reads has acknowledged.
    taken: HashMap<HostId, u64>,
    taken_by_all: u64,
    permits: SyncSender<()>,
    _wake_on_drop: PipeWriter,
}

impl StdinReader {
    /// Starts the thread. It passes each chunk to `deliver`, then an empty chunk at end-of-file, or
    /// an error.
    pub(crate) fn start(
        input: Arc<OwnedFd>,
        hosts: impl IntoIterator<Item = HostId>,
        deliver: impl Fn(io::Result<Bytes>) + Send + 'static,
    ) -> io::Result<Self> {
        let (permits, granted) = sync_channel(WINDOW);
        (0..WINDOW).for_each(|_| permits.try_send(()).unwrap_or_default());
        let (dropped, _wake_on_drop) = io::pipe()?;
        threads::thread("input", move || read(&input, &granted, &dropped, deliver))?;
        let taken = hosts.into_iter().map(|host| (host, 0)).collect();
        Ok(Self {
            taken,
            taken_by_all: 0,
            permits,
            _wake_on_drop,
        })
    }

    /// The host to send chunks to, if only one reads.
    pub(crate) fn only_host(&self) -> Option<HostId> {
        self.taken
            .keys()
            .next()
            .copied()
            .filter(|_| self.taken.len() == 1)
    }

    pub(crate) fn handle_taken(&mut self, host: HostId) {
        self.taken.entry(host).and_modify(|chunks| *chunks += 1);
        self.grant();
    }

    /// Returns whether any host still reads.
    pub(crate) fn handle_closed(&mut self, host: HostId) -> bool {
        self.taken.remove(&host);
        self.grant();
        !self.taken.is_empty()
    }

    fn grant(&mut self) {
        while !self.taken.is_empty()
            && self
                .taken
                .values()
                .all(|&chunks| chunks > self.taken_by_all)
        {
            self.taken_by_all += 1;
            // This fails only once the thread has read the end.
            let _ = self.permits.try_send(());
        }
    }
}

/// Whether `input` is a directory. This looks up `.` in it, which for any other kind of file fails
/// at once. `fstat` would block on a hung file server.
pub(crate) fn is_directory(input: &OwnedFd) -> bool {
    let found = nix::sys::stat::fstatat(input, ".", AtFlags::empty());
    matches!(found, Ok(_) | Err(Errno::EACCES))
}

fn read(
    input: &OwnedFd,
    granted: &Receiver<()>,
    dropped: &PipeReader,
    deliver: impl Fn(io::Result<Bytes>),
) {
    let mut buffer = vec![0; CHUNK_SIZE];
    let was_terminal = input.is_terminal();
    while granted.recv().is_ok() {
        let result = loop {
            let mut watched =
                [dropped.as_fd(), input.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let polled = poll(&mut watched, PollTimeout::NONE);
            if watched[0].any() == Some(true) {
                return;
            }
            match polled.and_then(|_| nix::unistd::read(input, &mut buffer)) {
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                Err(Errno::EIO) if input.is_terminal() => {
                    // A background read of the terminal: wait and retry. The next poll reports any
                    // error.
                    let _ = poll(&mut watched[..1], BACKGROUND_PAUSE);
                }
                // The terminal has hung up.
                Err(Errno::EIO) if was_terminal => break Ok(0),
                // Treat as end-of-file a descriptor that cannot be read: a write-only one, as
                // `nohup` leaves, or a listening socket.
                Err(Errno::EBADF | Errno::ENOTCONN) => break Ok(0),
                result => break result,
            }
        };
        let chunk = result.map(|size| Bytes::copy_from_slice(&buffer[..size]));
        deliver(chunk.map_err(Into::into));
        if !matches!(result, Ok(1..)) {
            return;
        }
    }
}
