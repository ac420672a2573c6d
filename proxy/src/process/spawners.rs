//! The threads that start processes.
//!
//! Starting a process blocks its thread until the program is loaded, which can take long on a
//! shared file system, so the dispatcher must not do it. And a child is killed when the thread that
//! started it ends, so these threads never do. They are made on demand and block all signals.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, PoisonError};

use nix::sys::signal::{SigSet, SigmaskHow};

/// More than this only contend inside the kernel.
pub(crate) const MAX_THREADS: usize = 4;

type Work = Box<dyn FnOnce() + Send>;

struct Pool {
    queue: VecDeque<Work>,
    threads: usize,
    idle: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    queue: VecDeque::new(),
    threads: 0,
    idle: 0,
});
static QUEUED: Condvar = Condvar::new();

impl Pool {
    /// Adds a thread, unless one is free for the next piece of work.
    fn make_room(&mut self) -> io::Result<()> {
        if self.idle <= self.queue.len() && self.threads < MAX_THREADS {
            match thread("spawner", serve) {
                Ok(()) => (self.threads, self.idle) = (self.threads + 1, self.idle + 1),
                Err(error) if self.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// Starts the first thread ahead of need.
pub(crate) fn warm_up() -> io::Result<()> {
    POOL.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .make_room()
}

/// Runs `work` on one of the threads.
pub(crate) fn run(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    pool.make_room()?;
    pool.queue.push_back(Box::new(work));
    drop(pool);
    QUEUED.notify_one();
    Ok(())
}

fn serve() {
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        let waited = QUEUED.wait_while(pool, |pool| pool.queue.is_empty());
        pool = waited.unwrap_or_else(PoisonError::into_inner);
        let work = pool.queue.pop_front();
        pool.idle -= 1;
        drop(pool);
        work.into_iter().for_each(|work| work());
        pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        pool.idle += 1;
    }
}

/// Starts a thread that takes no signals, so that it changes nothing about how its process does.
pub fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    with_stack(256 << 10, name, body)
}

/// As [`thread`], with the stack that a C library such as a GPU driver's may count on.
pub(crate) fn deep_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    with_stack(8 << 20, name, body)
}

fn with_stack(size: usize, name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let builder = std::thread::Builder::new().name(name.into());
    let started = builder.stack_size(size).spawn(body);
    before.thread_set_mask()?;
    started.map(drop)
}
