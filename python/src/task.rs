//! The table of jobs and pools that have not ended, by the numbers that Python gave them.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::mailbox::{Kind, Mailbox};
use crate::pool::PoolHandle;

/// What Python asks of a task.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Follow,
    Signal(i32),
    Terminate(i32),
    End,
}

struct Entry {
    orders: UnboundedSender<Order>,
    /// For a job, whether it has its slots.
    is_running: bool,
    /// For a pool, while it takes jobs.
    pool: Option<PoolHandle>,
}

pub(crate) struct Tasks {
    pub(crate) mailbox: Mailbox,
    entries: Mutex<HashMap<u64, Entry>>,
}

impl Tasks {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            mailbox: Mailbox::new()?,
            entries: Mutex::default(),
        })
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the task has ended.
    fn with<T>(&self, number: u64, action: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.entries().get_mut(&number).map(action)
    }

    pub(crate) fn add(&'static self, number: u64) -> Task {
        let (orders, inbox) = unbounded_channel();
        let entry = Entry {
            orders,
            is_running: false,
            pool: None,
        };
        self.entries().insert(number, entry);
        Task {
            number,
            tasks: self,
            orders: inbox,
            events: Vec::new(),
        }
    }

    pub(crate) fn order(&self, number: u64, order: Order) {
        self.with(number, |entry| entry.orders.send(order));
    }

    /// A task that has ended counts as running: Python is about to hear of its end, and must not
    /// take it for one that waits.
    pub(crate) fn is_running(&self, number: u64) -> bool {
        self.with(number, |entry| entry.is_running).unwrap_or(true)
    }

    pub(crate) fn pool(&self, number: u64) -> Option<PoolHandle> {
        self.with(number, |entry| entry.pool.clone())?
    }
}

/// A task's own end of its entry. Dropping it, in a panic too, tells Python that it has ended.
pub(crate) struct Task {
    pub(crate) number: u64,
    pub(crate) tasks: &'static Tasks,
    pub(crate) orders: UnboundedReceiver<Order>,
    /// JSON lines that have not been posted yet.
    pub(crate) events: Vec<u8>,
}

impl Task {
    pub(crate) fn post(&self, kind: Kind, bytes: impl Into<Vec<u8>>) {
        self.tasks.mailbox.post(self.number, kind, bytes.into());
    }

    pub(crate) fn post_events(&mut self, kind: Kind) {
        let events = std::mem::take(&mut self.events);
        self.post(kind, events);
    }

    pub(crate) fn set_running(&self) {
        self.tasks
            .with(self.number, |entry| entry.is_running = true);
    }

    pub(crate) fn set_pool(&self, pool: Option<PoolHandle>) {
        self.tasks.with(self.number, |entry| entry.pool = pool);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.tasks.entries().remove(&self.number);
        self.post_events(Kind::End);
    }
}
