//! A pool: a [session](crate::session) that stays up, and that many launches share.
//!
//! This is the public handle. [`builder`] starts the proxies and counts the slots, and
//! [`listener`] accepts launches from other processes.

mod builder;
mod listener;

use std::ffi::OsString;
use std::io;

pub use self::builder::PoolBuilder;
use self::listener::PoolListener;
use crate::hosts::{Allocation, HostList};
use crate::job::environment::for_a_script_in_an_image;
use crate::session::dispatcher::SessionCall;
use crate::session::virtual_hosts::{FaultSchedule, SessionHosts};
use crate::session::{STOP_TIMEOUT, Session, WRITE_TIME};
use crate::{Fault, Job, Launcher, PoolSummary, RunningJob, VirtualHostsError};

/// Proxies that stay up from one job to the next, so that a job pays for no login.
///
/// Jobs that run at the same time get disjoint slots, and each rank its slot's share of the cores
/// and GPUs. A job that does not fit yet waits its turn, and one that can never fit waits until its
/// hosts are idle. One that may [oversubscribe](crate::pinning::BindRequest::oversubscribe) starts at
/// once and holds no slots.
///
/// Dropping the pool ends the proxies once its jobs have ended.
///
/// ```standalone_crate
/// use rankrun::{Job, Pool};
///
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     rankrun::serve_if_proxy();
///     tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
///         let pool = Pool::builder().hosts("localhost:2".parse()?).start().await?;
///         // Two of these run at a time.
///         let case = |n: u8| pool.spawn(Job::new("sh").arg("-c").arg(format!("exit {n}")).ranks(1));
///         let cases: Vec<_> = (0..5).map(case).collect();
///         for (number, case) in (0..).zip(cases) {
///             assert_eq!(case.wait().await.code(), number);
///         }
///         pool.shut_down().await;
///         Ok(())
///     })
/// }
/// ```
#[derive(Debug)]
pub struct Pool {
    session: Session,
    launcher: Launcher,
    allocation: Option<Allocation>,
    listener: Option<PoolListener>,
    faults: FaultSchedule,
}

impl Pool {
    /// Describes a pool, at first of this machine's cores.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// The pool's hosts, each with its slots.
    pub fn hosts(&self) -> HostList {
        let hosts = self
            .session
            .pool_hosts()
            .into_iter()
            .flat_map(|pool_hosts| pool_hosts.hosts.values());
        hosts
            .filter_map(|host| Some(host.entry()?.with_slots(host.slots)))
            .collect()
    }

    /// Starts `job` when it has its slots. It must be called inside a tokio runtime.
    ///
    /// A job that names no hosts gets the pool's. Hosts outside the pool may be named too; their
    /// proxies are started by the pool's [`Launcher`], as the job's own is not used. A job that
    /// asks for virtual hosts runs on the pool's, or outside the pool if that has none.
    pub fn spawn(&self, job: &Job) -> RunningJob {
        if job.virtual_hosts.is_some() && self.session.virtual_hosts.is_none() {
            return job.spawn();
        }
        let mut job = job.clone();
        job.launcher = self.launcher.clone();
        job.allocation = job.allocation.or_else(|| self.allocation.clone());
        RunningJob::start(job, Some(self.session.client()))
    }

    /// Lets other processes of this user, on this host, run jobs in the pool. Give them the address
    /// that this returns in [`POOL_VARIABLE`](crate::POOL_VARIABLE).
    pub fn listen(&mut self) -> io::Result<String> {
        let open = || PoolListener::open(&self.session);
        let listener = self.listener.take().map_or_else(open, Ok)?;
        Ok(self.listener.insert(listener).address.clone())
    }

    /// The start of the command line for a process that is to use that address. It is empty unless
    /// the pool's virtual hosts have an [image](crate::VirtualHosts::image). The process then runs in
    /// a container of that image, in which `rankrun`, `mpirun` and `mpiexec` are the proxy's executable.
    /// Of the command's environment it gets the address, the MPI settings and `variables`.
    pub fn script_command(&self, variables: &[&str]) -> Vec<OsString> {
        let mut names = for_a_script_in_an_image();
        names.extend(variables.iter().map(OsString::from));
        let hosts = self.session.virtual_hosts.as_ref();
        hosts.map_or_else(Vec::new, |hosts| hosts.script_command(&names))
    }

    /// Ends every job that runs or waits, as
    /// [`Controller::terminate`](crate::Controller::terminate) does, and returns how many there
    /// are.
    pub async fn terminate(&self, signal: i32) -> usize {
        self.session
            .call(|count| SessionCall::Terminate(signal, count))
            .await
            .unwrap_or(0)
    }

    /// A tally of the jobs so far, including those of other processes, and how full the slots were.
    pub async fn summary(&self) -> PoolSummary {
        self.session
            .call(SessionCall::Summary)
            .await
            .unwrap_or_default()
    }

    /// Takes no more jobs: those that come later fail at once.
    pub fn close(&self) {
        self.session.send(SessionCall::Close);
    }

    /// Waits until the pool has no job.
    pub async fn idle(&self) {
        self.session.call(SessionCall::WhenIdle).await;
    }

    /// Stops the ranks of every job, and waits until they are stopped. Until
    /// [`resume`](Self::resume), the proxies apply no link timeout, so this process may stop too.
    pub async fn suspend(&self) {
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.session.call(SessionCall::Suspend)).await;
        tokio::time::sleep(WRITE_TIME).await;
    }

    /// Lets the ranks of every job go on.
    pub fn resume(&self) {
        self.session.send(SessionCall::Resume);
    }

    /// As [`Controller::inject`](crate::Controller::inject), for the pool's virtual hosts.
    pub fn inject(&self, fault: Fault, host: &str) -> Result<(), VirtualHostsError> {
        SessionHosts::of(self.session.virtual_hosts.as_ref())?.inject(fault, host)
    }

    /// As [`Controller::restore`](crate::Controller::restore), for the pool's virtual hosts.
    pub fn restore(&self, host: &str) -> Result<(), VirtualHostsError> {
        SessionHosts::of(self.session.virtual_hosts.as_ref())?.restore(host)
    }

    /// Ends the proxies, and with them any job that still runs, and waits until they are gone.
    pub async fn shut_down(self) {
        drop(self.faults);
        self.session.shut_down().await;
    }
}
