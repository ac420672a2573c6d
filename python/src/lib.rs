//! `rankrun._native`: runs jobs and pools for the Python package in `python/rankrun`.
//!
//! Each job and pool is a task on one thread, which never calls into Python and so is safe
//! while the interpreter exits. No call here waits for a task. Python sends orders by the task's
//! number, and sleeps on the mailbox until a task has something to report.

mod job;
mod libc_variables;
mod mailbox;
mod messages;
mod pool;
mod streams;
mod task;

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankrun::cli::{self, Invocation, LaunchOptions};
use tokio::runtime::{Builder, Handle};

use self::messages::Messages;
use self::streams::{Destination, Source, Streams};
use self::task::{Order, Tasks};

/// The words of the keyword `flags`, and the flags that stand for other keywords.
type Flags = (Vec<OsString>, Vec<OsString>);

/// A caller's variables, converted once and shared by its jobs.
#[pyclass(frozen, module = "rankrun._native")]
struct Environment(cli::Environment);

#[pymethods]
impl Environment {
    #[new]
    fn new(variables: Vec<(OsString, OsString)>) -> Self {
        Self(variables.into())
    }
}

/// The thread that runs jobs, and its tasks. They are never dropped: a forked child has a copy of
/// this object, and must not touch what it refers to.
#[pyclass(frozen, module = "rankrun._native")]
struct Runtime {
    handle: &'static Handle,
    tasks: &'static Tasks,
    proxy: PathBuf,
}

#[pymethods]
impl Runtime {
    /// `proxy` is the package's `rankrun` command.
    #[new]
    fn new(proxy: PathBuf) -> io::Result<Self> {
        libc_variables::initialize();
        let tasks = Tasks::new()?;
        let (started, handle) = sync_channel(1);
        rankrun::os::deep_thread("rankrun", move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    runtime.block_on(std::future::pending())
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let handle = handle.recv().map_err(io::Error::other)??;
        Ok(Self {
            handle: Box::leak(Box::new(handle)),
            tasks: Box::leak(Box::new(tasks)),
            proxy,
        })
    }

    /// A descriptor from which one byte can be read for each call of `take` that is due.
    fn fileno(&self) -> RawFd {
        self.tasks.mailbox.fileno()
    }

    /// The messages so far, each with its task's number and its kind.
    fn take<'py>(&self, py: Python<'py>) -> Vec<(u64, &'static str, Bound<'py, PyBytes>)> {
        let messages = self.tasks.mailbox.take().into_iter();
        messages
            .map(|(task, kind, bytes)| (task, kind.name(), PyBytes::new(py, &bytes)))
            .collect()
    }

    fn start_pool(
        &self,
        py: Python<'_>,
        task: u64,
        mut flags: Flags,
        environment: &Environment,
    ) -> PyResult<()> {
        // The command's grammar wants a script, which is never run.
        flags.0.insert(0, "--pool".into());
        let launch = self.parse(py, flags, vec!["pool".into()], environment)?;
        self.handle.spawn(pool::run(self.tasks.add(task), launch));
        Ok(())
    }

    #[expect(clippy::too_many_arguments, reason = "Python's keywords")]
    fn start_job(
        &self,
        py: Python<'_>,
        task: u64,
        pool: Option<u64>,
        flags: Flags,
        command: Vec<OsString>,
        environment: &Environment,
        inherited: Option<&Environment>,
        streams: (Source, Destination, Destination),
        output_events: bool,
        shows_failures: bool,
    ) -> PyResult<()> {
        let mut launch = self.parse(py, flags, command, environment)?;
        if launch.pool.is_some() {
            return Err(PyValueError::new_err("for --pool, use rankrun.Pool"));
        }
        if let Some(inherited) = inherited {
            launch.job.caller_env(inherited.0.clone());
        }
        launch.job.output_events(output_events);
        let streams = Streams::connect(&mut launch, streams, output_events)?;
        let pool = pool.map(|pool| self.pool(pool)).transpose()?;
        let messages = Messages::new(&environment.0, shows_failures);
        let task = self.tasks.add(task);
        self.handle
            .spawn(job::run(task, launch, streams, messages, pool));
        Ok(())
    }

    fn is_running(&self, task: u64) -> bool {
        self.tasks.is_running(task)
    }

    /// Has a job's events reported as they happen, and not only at its end.
    fn follow(&self, task: u64) {
        self.tasks.order(task, Order::Follow);
    }

    fn signal(&self, task: u64, signal: i32) {
        self.tasks.order(task, Order::Signal(signal));
    }

    fn terminate(&self, task: u64, signal: i32) {
        self.tasks.order(task, Order::Terminate(signal));
    }

    /// Gives a virtual host of the pool `task` a fault or, with `None`, restores it.
    fn inject(&self, py: Python<'_>, task: u64, fault: Option<&str>, host: &str) -> PyResult<()> {
        let refuse = |error: &dyn std::fmt::Display| PyValueError::new_err(error.to_string());
        let fault = fault.map(str::parse::<rankrun::Fault>).transpose();
        let fault = fault.map_err(|error| refuse(&error))?;
        let handle = self.pool(task)?;
        let done = py.detach(|| match fault {
            Some(fault) => handle.pool.inject(fault, host),
            None => handle.pool.restore(host),
        });
        done.map_err(|error| refuse(&error))
    }

    /// Kills a job. A pool ends once its jobs have.
    fn end(&self, task: u64) {
        self.tasks.order(task, Order::End);
    }
}

impl Runtime {
    fn pool(&self, task: u64) -> PyResult<pool::PoolHandle> {
        let ended = || PyRuntimeError::new_err("the pool has been shut down");
        self.tasks.pool(task).ok_or_else(ended)
    }

    /// Reads flags as the command does, and refuses those that only the command can obey.
    fn parse(
        &self,
        py: Python<'_>,
        (flags, added): Flags,
        command: Vec<OsString>,
        environment: &Environment,
    ) -> PyResult<Box<LaunchOptions>> {
        let refuse =
            |flags| PyValueError::new_err(format!("only the rankrun command takes {flags}"));
        // A host file may be on a slow file system.
        let parsed = py.detach(|| cli::parse_for(flags, added, command, &environment.0));
        let mut launch = match parsed.map_err(|error| PyValueError::new_err(error.to_string()))? {
            Invocation::Launch(launch) => launch,
            Invocation::Print(_) => return Err(refuse("--help, --version and --generate")),
            Invocation::Status(_) => return Err(refuse("--status and --stacks")),
        };
        let unsupported = [
            (launch.dry_run.is_some(), "--dry-run and --topology"),
            (launch.check, "--check"),
            (launch.verbosity > 0, "--verbose"),
            (launch.print_rank_map, "-print-rank-map; see Job.events()"),
            (launch.events.is_some(), "--events; see Job.events()"),
        ];
        if let Some((_, flags)) = unsupported.into_iter().find(|(is_given, _)| *is_given) {
            return Err(refuse(flags));
        }
        launch.job.launcher_mut().default_proxy(&self.proxy);
        Ok(launch)
    }
}

#[pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{Environment, Runtime};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const POOL_VARIABLE: &str = rankrun::POOL_VARIABLE;

    /// Lets the child of a fork make a `Runtime` of its own.
    #[pyfunction]
    fn reset_after_fork() {
        rankrun::os::reset_after_fork();
    }
}
