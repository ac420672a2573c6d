//! Reads standard input for ranks that cannot read it themselves.
//!
//! A thread reads, since the descriptor's flags are the caller's. It stays a few pieces ahead of
//! the slowest host. It blocks SIGTTIN, so a job in the background is not stopped for reading the
//! terminal: the read fails, and is tried again until the job is in the foreground.

use std::collections::HashMap;
use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankrun_proxy::process::spawners;
use rankrun_proxy::wire::HostId;

const PIECE_SIZE: usize = 256 << 10;
/// How many pieces may be on their way.
const WINDOW: usize = 8;
/// How often a job in the background looks whether it has the terminal, in milliseconds.
const BACKGROUND_PAUSE: u16 = 200;

/// The reading of one job's input. Dropping it ends the thread.
pub(crate) struct Feed {
    /// How many pieces each host that still reads has taken, and how many all of them have.
    taken: HashMap<HostId, u64>,
    taken_by_all: u64,
    permits: SyncSender<()>,
    _wake_on_drop: PipeWriter,
}

impl Feed {
    /// Hands each piece to `deliver`, and an empty one at the end.
    pub(crate) fn start(
        input: Arc<OwnedFd>,
        hosts: impl IntoIterator<Item = HostId>,
        deliver: impl Fn(Bytes) + Send + 'static,
    ) -> io::Result<Self> {
        let (permits, granted) = sync_channel(WINDOW);
        (0..WINDOW).for_each(|_| permits.try_send(()).unwrap_or_default());
        let (dropped, _wake_on_drop) = io::pipe()?;
        spawners::thread("input", move || read(&input, &granted, &dropped, deliver))?;
        let taken = hosts.into_iter().map(|host| (host, 0)).collect();
        Ok(Self {
            taken,
            taken_by_all: 0,
            permits,
            _wake_on_drop,
        })
    }

    /// The host to send pieces to, if only one reads.
    pub(crate) fn only_host(&self) -> Option<HostId> {
        self.taken
            .keys()
            .next()
            .copied()
            .filter(|_| self.taken.len() == 1)
    }

    pub(crate) fn handle_taken(&mut self, host: HostId) {
        self.taken.entry(host).and_modify(|pieces| *pieces += 1);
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
                .all(|&pieces| pieces > self.taken_by_all)
        {
            self.taken_by_all += 1;
            let _ = self.permits.try_send(());
        }
    }
}

fn read(input: &OwnedFd, granted: &Receiver<()>, dropped: &PipeReader, deliver: impl Fn(Bytes)) {
    let mut buffer = vec![0; PIECE_SIZE];
    while granted.recv().is_ok() {
        let size = loop {
            let mut watched =
                [dropped.as_fd(), input.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut watched, PollTimeout::NONE);
            if watched[0].any() == Some(true) {
                return;
            }
            match nix::unistd::read(input, &mut buffer) {
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                Err(Errno::EIO) if input.is_terminal() => {
                    let _ = poll(&mut watched[..1], BACKGROUND_PAUSE);
                }
                // What cannot be read, such as the input that `nohup` leaves, is empty.
                result => break result.unwrap_or(0),
            }
        };
        deliver(Bytes::copy_from_slice(&buffer[..size]));
        if size == 0 {
            return;
        }
    }
}
