//! How a node gets links to its children.
//!
//! A [`Starter`](crate::bootstrap::Starter) starts real proxies. The launcher's simulation connects
//! nodes in memory instead.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Link;
use crate::protocol::{HostId, LinkFailure, ParentTicket, Target, TreeSettings, Up};

/// How long a lost link waits for the scheduler to say how its proxy ended.
const OBIT_TIMEOUT: Duration = Duration::from_millis(500);

/// Starts proxies for one node, and accepts those that a scheduler started.
pub trait Connector: Send + Sync + 'static {
    /// The process behind each link that [`start`](Self::start) returns.
    type Process: ProxyProcess;
    /// What [`listen`](Self::listen) returns.
    type Listener: ChildListener;

    /// The settings of the whole tree.
    fn settings(&self) -> &Arc<TreeSettings>;

    /// Whether this node may fork a standby process, which an embedding program would not expect.
    fn may_fork(&self) -> bool {
        false
    }

    /// Announces hosts that are about to be started, for schedulers that start all at once.
    fn announce_hosts(&self, _hosts: &[Target]) {}

    /// Starts a proxy on `target` and waits for its greeting. Each attempt has `timeout`. Warnings,
    /// such as a fallback to ssh, go to `report`.
    fn start(
        &self,
        target: &Target,
        timeout: Duration,
        report: impl FnOnce(Up) + Send,
    ) -> impl Future<Output = Result<(Link, Self::Process), LinkFailure>> + Send;

    /// Opens a port that admits the proxy of each of `hosts` once.
    fn listen(&self, hosts: &[HostId]) -> Result<Self::Listener, LinkFailure>;

    /// Announces that every link is about to close.
    fn close(&self) {}

    /// Waits for the processes that served several links, such as `srun`, to end.
    fn closed(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// The command or the scheduler's task that runs a proxy. Dropping a command kills it.
pub trait ProxyProcess: Send + 'static {
    /// Ends the process, and refines `failure` with its exit status and its standard error.
    fn explain(self, failure: LinkFailure) -> impl Future<Output = LinkFailure> + Send;

    /// Waits for the process to end, and says how it did, if that is known.
    fn ended(self) -> impl Future<Output = Option<LinkFailure>> + Send;
}

/// The port at which an inner node waits for its children. Dropping it closes the port.
pub trait ChildListener: Send + 'static {
    /// What a child needs to connect.
    fn ticket(&self) -> ParentTicket;

    /// The next child that has proved that it holds the ticket.
    fn accept(&mut self) -> impl Future<Output = Result<(HostId, Link), LinkFailure>> + Send;
}

/// The report of how a proxy ended, where another process or host watches it.
#[derive(Debug)]
pub struct Obit(pub oneshot::Receiver<LinkFailure>);

impl ProxyProcess for Obit {
    async fn explain(self, failure: LinkFailure) -> LinkFailure {
        let obit = match failure {
            LinkFailure::Closed => tokio::time::timeout(OBIT_TIMEOUT, self.ended()).await.ok(),
            _ => None,
        };
        obit.flatten().unwrap_or(failure)
    }

    async fn ended(self) -> Option<LinkFailure> {
        self.0.await.ok()
    }
}
