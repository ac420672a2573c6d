//! The root of a tree of proxies, which launches use as clients.
//!
//! A [`Session`] is a handle to a [`dispatcher`] task, which owns the tree's root node. A launch
//! talks to that task only in messages, through a [`SessionClient`], so the session may be private
//! to the launch, or belong to a pool in this process or in another ([`socket`]). [`join()`] finds
//! the right one for a job.
//!
//! Its [`broker`] answers what ranks ask of each other, within a launch and between launches.
//!
//! The session of a pool also has a fixed list of hosts ([`pool_hosts`]), whose [`slots`] it hands
//! out to the launches.

pub(crate) mod broker;
pub(crate) mod client;
pub(crate) mod dispatcher;
mod host_table;
mod join;
pub(crate) mod launch_log;
mod launch_table;
pub(crate) mod pool_hosts;
pub(crate) mod run_index;
pub(crate) mod slots;
pub(crate) mod socket;
pub(crate) mod virtual_hosts;
#[cfg(test)]
mod wire_format;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rankrun_process::handoff::HandoffSender;
use rankrun_tree::node::Connector;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use self::client::ClientSender;
pub(crate) use self::client::{FromSession, HostState, SessionClient, ToSession};
use self::dispatcher::{Dispatcher, SessionCall};
pub(crate) use self::join::join;
use self::pool_hosts::PoolHosts;
use self::virtual_hosts::SessionHosts;
use crate::{Event, Failure, Job};

/// How long hosts get to confirm that their ranks are stopped.
pub(crate) const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// Ample time for a message to be written to an idle link.
pub(crate) const WRITE_TIME: Duration = Duration::from_millis(10);

/// A handle to a session in this process. The session ends at [`shut_down`](Self::shut_down), or
/// when its last handle and its last client are dropped.
#[derive(Clone, Debug)]
pub(crate) struct Session {
    calls: UnboundedSender<SessionCall>,
    next_launch: Arc<AtomicU32>,
    pool_hosts: Option<Arc<PoolHosts>>,
    pub(crate) virtual_hosts: Option<Arc<SessionHosts>>,
}

impl Session {
    /// A session with no proxies yet, which starts them with the launcher of `job`. `is_shared`
    /// says that it will be a pool's. The job's virtual hosts are made here.
    pub(crate) async fn start(job: &Job, is_shared: bool) -> Result<Self, Failure> {
        let (virtual_hosts, mut launcher) = (SessionHosts::start(job).await?, job.launcher.clone());
        if let Some(hosts) = &virtual_hosts {
            launcher.custom = Some(hosts.clone().bootstrap());
        }
        let starter = launcher.starter(job.allocation.as_ref());
        let (starter, handoff) =
            starter.map_err(|error| Failure::system("start the proxies", &error))?;
        Ok(Self {
            virtual_hosts,
            ..Self::with_connector(starter, Some(handoff), is_shared)
        })
    }

    /// A session that reaches its proxies through `connector`. Without `handoff`, no launch can
    /// pass its standard input to the local proxy as a descriptor.
    pub(crate) fn with_connector(
        connector: impl Connector,
        handoff: Option<HandoffSender>,
        is_shared: bool,
    ) -> Self {
        let (calls, inbox) = unbounded_channel();
        tokio::spawn(Dispatcher::run(connector, handoff, is_shared, inbox));
        Self {
            calls,
            next_launch: Arc::default(),
            pool_hosts: None,
            virtual_hosts: None,
        }
    }

    /// Connects a new launch.
    pub(crate) fn client(&self) -> SessionClient {
        let launch = self.next_launch.fetch_add(1, Ordering::Relaxed);
        let ((replies, inbox), calls) = (unbounded_channel(), self.calls.clone());
        self.send(SessionCall::Connect(launch, replies));
        let sender = ClientSender::InProcess { launch, calls };
        let mut client = SessionClient::new(sender, inbox, self.pool_hosts.clone());
        client.virtual_hosts = self.virtual_hosts.clone();
        client
    }

    /// Makes this a pool's session: later clients must request slots on `pool_hosts`, and lost
    /// hosts are reported to `events`.
    pub(crate) fn share(&mut self, pool_hosts: PoolHosts, events: UnboundedSender<Event>) {
        let pool_hosts = self.pool_hosts.insert(Arc::new(pool_hosts)).clone();
        self.send(SessionCall::Share(pool_hosts, events));
    }

    /// `None` until the session is [shared](Self::share).
    pub(crate) fn pool_hosts(&self) -> Option<&PoolHosts> {
        self.pool_hosts.as_deref()
    }

    /// Ends the proxies, and any ranks that still run, and waits until they are gone.
    pub(crate) async fn shut_down(self) {
        self.call(SessionCall::ShutDown).await;
        if let Some(hosts) = self.virtual_hosts {
            hosts.remove().await;
        }
    }

    pub(crate) fn send(&self, call: SessionCall) {
        let _ = self.calls.send(call);
    }

    /// Sends a call, and waits until the dispatcher uses or drops its reply channel.
    pub(crate) async fn call<T>(
        &self,
        call: impl FnOnce(oneshot::Sender<T>) -> SessionCall,
    ) -> Option<T> {
        let (reply, replied) = oneshot::channel();
        self.send(call(reply));
        replied.await.ok()
    }
}
