//! Many descriptors that the runtime watches as one.
//!
//! A rank's streams need no task and no buffer of their own, and a whole set is paused, when its
//! credit runs out, just by not asking it. Readiness is level-triggered.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::readable::Readable;

/// How many descriptors are served before other work gets its turn.
const BATCH: usize = 64;

struct Set(Epoll);

impl AsFd for Set {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

pub(super) struct Poller(Readable<Set>);

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let set = Set(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        Ok(Self(Readable::new(set)?))
    }

    fn epoll(&self) -> &Epoll {
        &self.0.get().0
    }

    /// Watches `fd` for reading.
    pub(super) fn add(&self, fd: impl AsFd, token: usize) -> io::Result<()> {
        Ok(self
            .epoll()
            .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token as u64))?)
    }

    /// Watches `fd` for writing instead, or for reading again.
    pub(super) fn set_writing(&self, fd: impl AsFd, token: usize, writing: bool) {
        let flags = if writing {
            EpollFlags::EPOLLOUT
        } else {
            EpollFlags::EPOLLIN
        };
        let _ = self
            .epoll()
            .modify(fd, &mut EpollEvent::new(flags, token as u64));
    }

    /// Closing is not enough: a rank that is just being started holds a copy of every descriptor.
    pub(super) fn remove(&self, fd: impl AsFd) {
        let _ = self.epoll().delete(fd);
    }

    /// Waits for descriptors to be ready, and gives their tokens.
    pub(super) async fn ready(&self) -> Vec<usize> {
        let read = |set: &Set| {
            let mut events = [EpollEvent::empty(); BATCH];
            let count = set.0.wait(&mut events, EpollTimeout::ZERO).ok()?;
            (count > 0).then(|| events[..count].iter().map(|e| e.data() as usize).collect())
        };
        self.0.next(read).await
    }
}
