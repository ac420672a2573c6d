//! The description of a pool, and its start.
//!
//! A pool has a slot for each rank that a job with the same hosts would get. So it starts as that
//! job would, up to the point where the ranks would run.

use std::fmt;
use std::sync::Arc;

use tokio::sync::mpsc::unbounded_channel;

use super::Pool;
use crate::hosts::{Allocation, HostList};
use crate::launch::find_pool_hosts;
use crate::session::Session;
use crate::session::dispatcher::SessionCall;
use crate::session::launch_log::{EventHandler, LaunchLog};
use crate::session::virtual_hosts::FaultSchedule;
use crate::{Event, Failure, Job, Launcher, Notice, PoolEvent, VirtualHosts};

/// The hosts of a [`Pool`] that is yet to start, and the way to reach them.
///
/// A host has as many slots as it would get ranks from a [`Job`] that gives no number of them.
#[derive(Clone)]
pub struct PoolBuilder {
    job: Job,
    on_notice: Arc<dyn Fn(Notice) + Send + Sync>,
    on_event: EventHandler,
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self::from(&Job::new(""))
    }
}

impl From<&Job> for PoolBuilder {
    /// A pool with one slot for each rank of `job`, and that job's launcher.
    fn from(job: &Job) -> Self {
        let mut job = job.clone();
        let oversubscribe = std::mem::take(&mut job.pinning).oversubscribe;
        (job.pinning.oversubscribe, job.time_limit) = (oversubscribe, None);
        // With empty names, a check of the hosts does not look for the programs.
        job.programs
            .iter_mut()
            .for_each(|program| program.name.clear());
        Self {
            job,
            on_notice: Arc::new(drop),
            on_event: Arc::new(drop),
        }
    }
}

impl PoolBuilder {
    /// The hosts and their slots. The default is the allocation's, or else this machine's cores.
    pub fn hosts(&mut self, hosts: HostList) -> &mut Self {
        self.job.hosts(hosts);
        self
    }

    /// The scheduler's allocation that the pool and its jobs run in; see [`Allocation::from_env`].
    pub fn allocation(&mut self, allocation: Allocation) -> &mut Self {
        self.job.allocation(allocation);
        self
    }

    /// Leaves these hosts out.
    pub fn exclude(&mut self, hosts: HostList) -> &mut Self {
        self.job.exclude(hosts);
        self
    }

    /// Whether to [check](Job::check) the hosts first, and do without those that fail.
    pub fn skip_bad_hosts(&mut self, skip: bool) -> &mut Self {
        self.job.skip_bad_hosts(skip);
        self
    }

    /// Cuts each host into this many slots, such as one for each GPU.
    pub fn slots_per_host(&mut self, slots: u32) -> &mut Self {
        self.job.ranks_per_host(slots);
        self
    }

    /// How the proxies are started.
    pub fn launcher(&mut self, launcher: Launcher) -> &mut Self {
        self.job.launcher(launcher);
        self
    }

    /// Makes virtual hosts for the pool, as [`Job::virtual_hosts`] does for a job. Unless they are
    /// listed otherwise, each has a slot for each core. A job's ranks are spread evenly over them.
    pub fn virtual_hosts(&mut self, hosts: VirtualHosts) -> &mut Self {
        self.job.virtual_hosts(hosts);
        self
    }

    /// Calls `tell` with what the user should know of the pool itself, such as a lost host. It runs
    /// on the pool's runtime, and must not block.
    pub fn on_notice(&mut self, tell: impl Fn(Notice) + Send + Sync + 'static) -> &mut Self {
        self.on_notice = Arc::new(tell);
        self
    }

    /// Calls `tell` at the start and end of every launch, including those of other processes. It runs
    /// in the task that serves the launches, and must neither block nor panic.
    pub fn on_event(&mut self, tell: impl Fn(PoolEvent) + Send + Sync + 'static) -> &mut Self {
        self.on_event = Arc::new(tell);
        self
    }

    /// Starts a proxy on every host, and waits until all have answered.
    pub async fn start(&self) -> Result<Pool, Failure> {
        let mut session = Session::start(&self.job, true).await?;
        let ((events, mut inbox), tell) = (unbounded_channel(), self.on_notice.clone());
        tokio::spawn(async move {
            while let Some(event) = inbox.recv().await {
                if let Event::Notice(notice) = event {
                    tell(notice);
                }
            }
        });
        let mut job = self.job.clone();
        if job.hosts.is_none() {
            job.hosts = (job.hosts_or_virtual()).map(|all| all.bare_names_as_cores(true));
        }
        let started = async {
            let faults = FaultSchedule::new(&job, session.virtual_hosts.clone(), events.clone())?;
            let pool_hosts = find_pool_hosts(job, session.client(), events.clone()).await?;
            Ok((pool_hosts, faults))
        };
        match started.await {
            Ok((pool_hosts, mut faults)) => {
                faults.start();
                let slots = pool_hosts.hosts.values().map(|host| host.slots).sum();
                let log = LaunchLog::new(slots, self.on_event.clone());
                session.send(SessionCall::Log(Box::new(log)));
                session.share(pool_hosts, events);
                Ok(Pool {
                    session,
                    launcher: self.job.launcher.clone(),
                    allocation: self.job.allocation.clone(),
                    listener: None,
                    faults,
                })
            }
            Err(failure) => {
                session.shut_down().await;
                Err(failure)
            }
        }
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("job", &self.job)
            .finish_non_exhaustive()
    }
}
