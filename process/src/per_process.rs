//! Statics that a forked child can start afresh.
//!
//! `fork` copies a static, but not the threads that serve it or hold its lock. A child that goes on
//! using the library, as a worker of Python's `multiprocessing` does, would wait for them for ever.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many times this process and its ancestors have called [`reset_after_fork`].
static RESETS: AtomicUsize = AtomicUsize::new(0);

/// Makes the library usable in the child of a `fork`. Call it there before anything else.
///
/// The parent's runtime, jobs and pools must be neither used nor dropped in the child, and nor may
/// its `blocking` module be used if the parent has used it.
pub fn reset_after_fork() {
    RESETS.fetch_add(1, Ordering::Relaxed);
}

/// A lazily made value, which [`reset_after_fork`] abandons for a new one.
#[derive(Debug)]
pub struct PerProcess<T> {
    make: fn() -> T,
    value: OnceLock<T>,
    after_reset: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    /// A value that `make` makes at its first use in each process.
    pub const fn new(make: fn() -> T) -> Self {
        Self {
            make,
            value: OnceLock::new(),
            after_reset: OnceLock::new(),
        }
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        let own = (0..RESETS.load(Ordering::Relaxed)).fold(self, |inherited, _| {
            let make = || Box::new(Self::new(self.make));
            inherited.after_reset.get_or_init(make)
        });
        own.value.get_or_init(self.make)
    }
}
