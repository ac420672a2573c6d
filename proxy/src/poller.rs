//! An epoll set that the runtime watches as a single descriptor.
//!
//! A rank's streams need no task and no buffer of their own, and a whole set is paused, when its
//! credit runs out, just by not polling it. Readiness is level-triggered.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use rankrun_process::readable::{Readable, SharedEpoll};

/// How many descriptors are served before other work gets its turn.
const MAX_EVENTS: usize = 64;

/// The epoll set. A worker thread can also block on one, without the runtime.
#[derive(Clone)]
pub(crate) struct Set(Arc<Epoll>);

impl Set {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.into()))
    }

    /// Watches `fd` for reading.
    pub(crate) fn add(&self, fd: impl AsFd, token: usize) -> io::Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, token as u64);
        Ok(self.0.add(fd, event)?)
    }

    /// Watches `fd` for writing instead, or for reading again.
    pub(crate) fn set_writing(&self, fd: impl AsFd, token: usize, writing: bool) {
        let flags = if writing {
            EpollFlags::EPOLLOUT
        } else {
            EpollFlags::EPOLLIN
        };
        let _ = self.0.modify(fd, &mut EpollEvent::new(flags, token as u64));
    }

    /// Stops watching `fd`. Closing it is not enough: until its `execve`, a starting rank holds a
    /// copy of every descriptor.
    pub(crate) fn remove(&self, fd: impl AsFd) {
        let _ = self.0.delete(fd);
    }

    /// Blocks until descriptors are ready, and returns their tokens.
    pub(crate) fn wait(&self) -> Vec<usize> {
        self.tokens(EpollTimeout::NONE)
    }

    fn tokens(&self, timeout: EpollTimeout) -> Vec<usize> {
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        let count = self.0.wait(&mut events, timeout).unwrap_or(0);
        events[..count].iter().map(|e| e.data() as usize).collect()
    }
}

/// A [`Set`] that is registered with the runtime.
pub struct Poller {
    readable: Readable<SharedEpoll>,
    set: Set,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let set = Set::new()?;
        let readable = Readable::new(SharedEpoll(set.0.clone()))?;
        Ok(Self { readable, set })
    }

    pub(crate) fn set(&self) -> &Set {
        &self.set
    }

    /// Waits for descriptors to be ready, and returns their tokens.
    pub(crate) async fn ready(&self) -> Vec<usize> {
        let read = |_: &SharedEpoll| {
            Some(self.set.tokens(EpollTimeout::ZERO)).filter(|all| !all.is_empty())
        };
        self.readable.next(read).await
    }
}
