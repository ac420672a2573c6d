//! The pool of threads that start processes, and other threads that take no signals.
//!
//! Starting a process blocks its thread until the program is loaded, which can take long on a
//! shared file system, so an event loop must not do it. And a child is killed when the thread that
//! started it ends, so these threads never do. They are made on demand and block all signals.
//!
//! One hung file system can block every thread, and so hold up unrelated work. When the queue stops
//! moving, threads are therefore added beyond [`MAX_THREADS`].

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::per_process::PerProcess;

/// More running threads than this only contend inside the kernel.
pub const MAX_THREADS: usize = 4;
/// How long the queue may stand still before the busy threads are taken to be blocked.
const STALL: Duration = Duration::from_millis(250);

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct ThreadPool {
    queue: VecDeque<Work>,
    threads: usize,
    idle: usize,
    /// Goes up whenever work leaves the queue, or threads are added for it.
    progress: u64,
}

static POOL: PerProcess<Mutex<ThreadPool>> = PerProcess::new(Mutex::default);
static QUEUED: Condvar = Condvar::new();

thread_local! {
    static IS_SPAWN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller runs inside [`run`].
pub(crate) fn is_spawn_thread() -> bool {
    IS_SPAWN_THREAD.get()
}

fn pool() -> MutexGuard<'static, ThreadPool> {
    POOL.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl ThreadPool {
    /// Adds a thread, unless one is free for the next piece of work.
    fn make_room(&mut self) -> io::Result<()> {
        if self.idle <= self.queue.len()
            && self.threads < MAX_THREADS
            && let Err(error) = self.add_thread()
            && self.threads == 0
        {
            return Err(error);
        }
        Ok(())
    }

    fn add_thread(&mut self) -> io::Result<()> {
        thread("spawner", serve)?;
        (self.threads, self.idle) = (self.threads + 1, self.idle + 1);
        Ok(())
    }

    /// How many pieces of queued work have no free thread.
    fn backlog(&self) -> usize {
        self.queue.len().saturating_sub(self.idle)
    }
}

/// Starts the first thread ahead of need.
pub fn warm_up() -> io::Result<()> {
    pool().make_room()
}

/// Runs `work` on one of the threads. It must be called inside a tokio runtime.
pub fn run(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut pool = pool();
    pool.make_room()?;
    pool.queue.push_back(Box::new(work));
    if pool.backlog() > 0 {
        tokio::spawn(grow_while_stalled(pool.progress));
    }
    drop(pool);
    QUEUED.notify_one();
    Ok(())
}

/// Doubles the threads after each [`STALL`] without progress, until no work lacks a thread.
async fn grow_while_stalled(mut progress: u64) {
    loop {
        tokio::time::sleep(STALL).await;
        let mut pool = pool();
        if pool.backlog() == 0 {
            return;
        }
        if pool.progress == progress {
            pool.progress += 1;
            // If the system refuses a thread, the next round tries again.
            let _ = (0..pool.backlog().min(pool.threads)).try_for_each(|_| pool.add_thread());
        }
        progress = pool.progress;
    }
}

fn serve() {
    IS_SPAWN_THREAD.set(true);
    let mut locked = pool();
    loop {
        let waited = QUEUED.wait_while(locked, |pool| pool.queue.is_empty());
        locked = waited.unwrap_or_else(PoisonError::into_inner);
        let work = locked.queue.pop_front();
        locked.idle -= 1;
        locked.progress += 1;
        drop(locked);
        work.into_iter().for_each(|work| work());
        locked = pool();
        locked.idle += 1;
    }
}

/// Starts a thread with all signals blocked, so that it never takes one that is meant for the process.
pub fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    with_stack(256 << 10, name, body)
}

/// As [`thread`], with a main thread's stack. A C library such as a GPU driver's may count on that,
/// and a runtime that polls launches needs it in an unoptimised build.
pub fn deep_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    with_stack(8 << 20, name, body)
}

/// Runs `step` on a new [`deep_thread`], which is left behind if the caller stops waiting.
pub async fn on_thread<T: Send + 'static>(
    name: &str,
    step: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (done, result) = tokio::sync::oneshot::channel();
    deep_thread(name, move || drop(done.send(step())))?;
    result.await.map_err(io::Error::other)
}

fn with_stack(size: usize, name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let builder = std::thread::Builder::new().name(name.into());
    let started = builder.stack_size(size).spawn(body);
    before.thread_set_mask()?;
    started.map(drop)
}
