//! A tree of running proxies, which any number of jobs can use.
//!
//! A job on its own has a pool to itself, for as long as it runs. Each launch has a [`Seat`], and
//! all that it says to the pool is a message.

mod switchboard;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rankrun_proxy::mailbox::{Inbox, Mailbox, mailbox};
use rankrun_proxy::wire::{HostId, LinkFailure, Order, Report};
use tokio::sync::oneshot;

use self::switchboard::{Call, Switchboard};
use crate::placement::Host;
use crate::{Failure, Job, Launcher, RunningJob};

/// What a launch asks of its pool.
#[derive(Debug)]
pub(crate) enum ToPool {
    /// Have proxies on these hosts; the flag marks the launcher's own. Answered with `Named`.
    Reach(Vec<(Host, bool)>),
    /// Give this standard input to the proxy of the launcher's host.
    HandOver(Arc<OwnedFd>),
    Order {
        world: u32,
        to: Option<HostId>,
        order: Order,
    },
    /// The launcher's process is about to stop, or runs again.
    Suspended(bool),
}

/// What a pool tells a launch.
#[derive(Clone, Debug)]
pub(crate) enum FromPool {
    /// The hosts of a `Reach`, in its order.
    Named(Vec<(HostId, HostState)>),
    Changed(HostId, HostState),
    Report {
        world: u32,
        report: Report,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HostState {
    Starting,
    Up,
    Unreachable(LinkFailure),
    /// The link to the named host broke. That is this host, or one above it in the tree.
    Lost(String, LinkFailure),
}

/// Proxies that stay up from one job to the next, so that a job pays for no login.
///
/// A host's proxy is started by the first job that needs it. Dropping the pool ends the proxies
/// once its jobs have ended.
#[derive(Debug)]
pub struct Pool {
    calls: Mailbox<Call>,
    launches: AtomicU32,
}

impl Pool {
    /// A pool with no proxies yet. It must be made inside a tokio runtime.
    pub fn new(launcher: &Launcher) -> Result<Self, Failure> {
        let starter = launcher.starter();
        let (starter, handoff) =
            starter.map_err(|error| Failure::system("start the proxies", &error))?;
        let (calls, inbox) = mailbox();
        tokio::spawn(Switchboard::run(starter, handoff, inbox));
        Ok(Self {
            calls,
            launches: AtomicU32::new(0),
        })
    }

    /// Starts `job` on this pool's proxies. The job's own [`Launcher`] is not used.
    pub fn spawn(&self, job: &Job) -> RunningJob {
        RunningJob::start(job.clone(), Some(self.seat()))
    }

    /// Ends the proxies, and with them any job that still runs, and waits until they are gone.
    pub async fn shut_down(self) {
        let (done, gone) = oneshot::channel();
        self.calls.post(Call::ShutDown(done));
        let _ = gone.await;
    }

    pub(crate) fn seat(&self) -> Seat {
        let launch = self.launches.fetch_add(1, Ordering::Relaxed);
        let (replies, from_pool) = mailbox();
        self.calls.post(Call::Sit(launch, replies));
        Seat {
            launch,
            calls: self.calls.clone(),
            from_pool,
        }
    }
}

/// One launch's line to its pool. Dropping it kills whatever the launch still runs.
#[derive(Debug)]
pub(crate) struct Seat {
    launch: u32,
    calls: Mailbox<Call>,
    from_pool: Inbox<FromPool>,
}

impl Seat {
    pub(crate) fn send(&self, message: ToPool) {
        self.calls.post(Call::Say(self.launch, message));
    }

    pub(crate) fn order(&self, world: u32, to: Option<HostId>, order: Order) {
        self.send(ToPool::Order { world, to, order });
    }

    /// `None` once the pool has ended.
    pub(crate) async fn receive(&mut self) -> Option<FromPool> {
        self.from_pool.recv().await
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.calls.post(Call::Leave(self.launch));
    }
}
