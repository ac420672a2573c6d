//! An inner node's part in building a tree under a scheduler: it listens for its children, which
//! the root [sends to it](super::redirect).
//!
//! The node sets no deadline for a child to connect, because the scheduler may take long to start
//! it. The root watches that start, and says if the child will not come.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rankrun_process::clock;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::{ChildListener, Obit};
use crate::link::Link;
use crate::protocol::{HostId, LinkFailure};

type Arrival = Result<Link, LinkFailure>;

/// A child that has yet to connect.
pub(super) struct AwaitedChild {
    arrival: oneshot::Receiver<Arrival>,
    /// The task that accepts. It ends, and so closes the port, with the last awaited child.
    accepting: Arc<JoinSet<()>>,
}

/// Accepts `hosts` on `listener`. Returns an awaited child for each, in order.
pub(super) fn await_children(
    listener: Result<impl ChildListener, LinkFailure>,
    hosts: &[HostId],
) -> Vec<AwaitedChild> {
    let (senders, arrivals): (Vec<_>, Vec<_>) = hosts.iter().map(|_| oneshot::channel()).unzip();
    let mut awaited: HashMap<_, _> = hosts.iter().copied().zip(senders).collect();
    let mut accepting = JoinSet::new();
    accepting.spawn(async move {
        if let Err(failure) = accept_all(listener, &mut awaited).await {
            for child in awaited.into_values() {
                let _ = child.send(Err(failure.clone()));
            }
        }
    });
    let accepting = Arc::new(accepting);
    let child = |arrival| AwaitedChild {
        arrival,
        accepting: accepting.clone(),
    };
    arrivals.into_iter().map(child).collect()
}

async fn accept_all(
    listener: Result<impl ChildListener, LinkFailure>,
    awaited: &mut HashMap<HostId, oneshot::Sender<Arrival>>,
) -> Result<(), LinkFailure> {
    let mut listener = listener?;
    while !awaited.is_empty() {
        let (host, link) = listener.accept().await?;
        if let Some(child) = awaited.remove(&host) {
            let _ = child.send(Ok(link));
        }
    }
    Ok(())
}

impl AwaitedChild {
    /// Waits for the child's link, unless `obit` comes first.
    pub(super) async fn link(
        self,
        mut obit: Obit,
        timeout: Duration,
    ) -> Result<(Link, Obit), LinkFailure> {
        let mut link = tokio::select! {
            biased;
            arrival = self.arrival => arrival.unwrap_or(Err(LinkFailure::Closed))?,
            cause = &mut obit.0 => return Err(cause.unwrap_or(LinkFailure::Closed)),
        };
        drop(self.accepting);
        // Only the greeting shows that the child has not given up, and stayed with the root.
        let greeting = clock::within(timeout, link.await_greeting()).await;
        greeting.unwrap_or(Err(LinkFailure::silent(timeout)))?;
        Ok((link, obit))
    }
}
