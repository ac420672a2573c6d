//! How a node gets links to its children.
//!
//! A [`Starter`](crate::bootstrap::Starter) starts real proxies. The launcher's simulation connects nodes in memory instead.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::protocol::codec::Frame;
use crate::protocol::{LinkFailure, Target, TreeSettings, Up};

/// What happens on the link to a child before it fails.
#[derive(Debug)]
pub enum LinkEvent {
    /// The child's proxy has answered.
    Joined,
    /// A message for the parent. The bootstrap may send one before the child has joined.
    Message(Up),
}

/// Starts the children of one node, and carries their links.
pub trait Connector: Send + Sync + 'static {
    /// The settings of the whole tree.
    fn settings(&self) -> &Arc<TreeSettings>;

    /// Announces hosts that are about to be started, for schedulers that start all at once.
    fn announce_hosts(&self, _hosts: &[Target]) {}

    /// Starts a proxy on `target`, and sends it the frames of `outbox` until the link fails. The node
    /// hangs up by dropping the future.
    fn run_link(
        &self,
        target: &Target,
        start_timeout: Duration,
        outbox: UnboundedReceiver<Frame>,
        deliver: impl Fn(LinkEvent) + Send + Sync,
    ) -> impl Future<Output = LinkFailure> + Send;

    /// Announces that every link is about to close.
    fn close(&self) {}

    /// Waits for the processes that served several links, such as `srun`, to end.
    fn closed(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}
