//! The library for programs without an async runtime.
//!
//! Jobs and pools run on one thread that the first call starts, so they go on while the caller does
//! something else. That thread takes no signals. These calls must not be made from async code.
//!
//! ```standalone_crate
//! use rankrun::{Job, blocking};
//!
//! fn main() {
//!     rankrun::serve_if_proxy();
//!     let mut job = Job::new("echo");
//!     let done = blocking::spawn(job.arg("hello").ranks(2)).wait_with_output();
//!     assert!(done.outcome.success());
//!     assert_eq!(done.stdout, b"hello\nhello\n");
//! }
//! ```

use std::io::{self, PipeWriter};
use std::sync::{LazyLock, mpsc};

use rankrun_process::threads;
use tokio::runtime::{Builder, Handle};

use crate::hosts::HostList;
use crate::{
    Captured, Controller, Event, Failure, Fault, Job, Outcome, Plan, PoolBuilder, VirtualHostsError,
};

fn runtime() -> &'static Handle {
    static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
        start_runtime().expect("failed to start the thread and the runtime that jobs run on")
    });
    &RUNTIME
}

fn start_runtime() -> io::Result<Handle> {
    let (started, handle) = mpsc::sync_channel(1);
    threads::deep_thread("rankrun", move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(std::future::pending())
            }
            Err(error) => drop(started.send(Err(error))),
        }
    })?;
    handle.recv().map_err(io::Error::other)?
}

/// As [`Job::spawn`].
pub fn spawn(job: &Job) -> RunningJob {
    let _entered = runtime().enter();
    RunningJob(job.spawn())
}

/// As [`Job::run`].
pub fn run(job: &Job) -> Outcome {
    spawn(job).wait()
}

/// As [`Job::plan`].
pub fn plan(job: &Job) -> Result<Plan, Failure> {
    runtime().block_on(job.plan())
}

/// As [`crate::RunningJob`]. Its events are those of an iterator, and dropping it ends the ranks.
#[derive(Debug)]
pub struct RunningJob(crate::RunningJob);

impl Iterator for RunningJob {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        runtime().block_on(self.0.next_event())
    }
}

impl RunningJob {
    /// As [`crate::RunningJob::wait`].
    pub fn wait(self) -> Outcome {
        runtime().block_on(self.0.wait())
    }

    /// As [`crate::RunningJob::wait_with_output`].
    pub fn wait_with_output(self) -> Captured {
        runtime().block_on(self.0.wait_with_output())
    }

    /// As [`crate::RunningJob::take_stdin`].
    pub fn take_stdin(&mut self) -> Option<PipeWriter> {
        Some(self.0.take_stdin()?.into_blocking_fd().ok()?.into())
    }

    /// As [`crate::RunningJob::controller`].
    pub fn controller(&self) -> Controller {
        self.0.controller()
    }
}

/// As [`crate::Pool`].
///
/// ```standalone_crate
/// use rankrun::{Job, Pool, blocking};
///
/// fn main() -> Result<(), rankrun::Failure> {
///     rankrun::serve_if_proxy();
///     let pool = blocking::Pool::start(&Pool::builder())?;
///     for _ in 0..100 {
///         assert!(pool.spawn(Job::new("true").ranks(1)).wait().success());
///     }
///     pool.shut_down();
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Pool(crate::Pool);

impl Pool {
    /// As [`PoolBuilder::start`].
    pub fn start(builder: &PoolBuilder) -> Result<Self, Failure> {
        runtime().block_on(builder.start()).map(Self)
    }

    /// As [`crate::Pool::hosts`].
    pub fn hosts(&self) -> HostList {
        self.0.hosts()
    }

    /// As [`crate::Pool::spawn`].
    pub fn spawn(&self, job: &Job) -> RunningJob {
        let _entered = runtime().enter();
        RunningJob(self.0.spawn(job))
    }

    /// As [`crate::Pool::inject`].
    pub fn inject(&self, fault: Fault, host: &str) -> Result<(), VirtualHostsError> {
        self.0.inject(fault, host)
    }

    /// As [`crate::Pool::restore`].
    pub fn restore(&self, host: &str) -> Result<(), VirtualHostsError> {
        self.0.restore(host)
    }

    /// As [`crate::Pool::shut_down`].
    pub fn shut_down(self) {
        runtime().block_on(self.0.shut_down());
    }
}
