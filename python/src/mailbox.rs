//! The queue of messages from the tasks to Python.
//!
//! Python sleeps in a read of a pipe, which holds one byte while the queue is not empty. It then
//! takes all messages at once, so a busy interpreter hands over its lock once for many jobs.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankrun::Stream;
use tokio::sync::Notify;

/// With this many bytes in the queue, jobs wait for Python, and so their ranks' writes do.
const CAPACITY: usize = 1 << 20;

/// What a message's bytes are.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// Events, as JSON lines.
    Events,
    /// The ranks' output.
    Output(Stream),
    /// Text for the user.
    Notice,
    /// The description of a pool that has started, in JSON.
    Ready,
    /// The task's remaining events. It sends nothing more.
    End,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Output(stream) => stream.name(),
            Self::Notice => "notice",
            Self::Ready => "ready",
            Self::End => "end",
        }
    }
}

/// A task's number, and what it says.
type Message = (u64, Kind, Vec<u8>);

#[derive(Default)]
struct Queue {
    messages: Vec<Message>,
    bytes: usize,
}

pub(crate) struct Mailbox {
    queue: Mutex<Queue>,
    pipe: (PipeReader, PipeWriter),
    emptied: Notify,
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            queue: Mutex::default(),
            pipe: io::pipe()?,
            emptied: Notify::new(),
        })
    }

    pub(crate) fn fileno(&self) -> RawFd {
        self.pipe.0.as_raw_fd()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn post(&self, task: u64, kind: Kind, bytes: Vec<u8>) {
        let mut queue = self.queue();
        queue.bytes += bytes.len();
        queue.messages.push((task, kind, bytes));
        let is_first = queue.messages.len() == 1;
        drop(queue);
        if is_first {
            // This cannot fail: the pipe is never full, and both of its ends stay open.
            let _ = (&self.pipe.1).write(&[0]);
        }
    }

    /// Waits until the queue is below its capacity.
    pub(crate) async fn room(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.queue().bytes < CAPACITY {
                return;
            }
            emptied.await;
        }
    }

    pub(crate) fn take(&self) -> Vec<Message> {
        let queue = std::mem::take(&mut *self.queue());
        self.emptied.notify_waiters();
        queue.messages
    }
}
