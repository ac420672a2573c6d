//! The root's part in building a tree from proxies that a scheduler starts all at once.
//!
//! Every such proxy first links to the root. The root holds the link of one that is to have another
//! parent until that parent [listens](super::admit), and then sends the parent's ticket over it. So
//! no host needs another's name or a fixed port. A proxy that has connected to its parent drops the
//! first link. One that cannot keeps it: its parent is told to stop waiting and reports it as
//! unreachable, and the root then takes it as its own child.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rankrun_process::clock;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{Connector, Event, ProxyProcess};
use crate::link::Link;
use crate::protocol::{Down, HostId, LinkFailure, ParentTicket, Target, Up, codec};

/// A proxy's link and process, or why it has none.
type Started<P> = Result<(Link, P), LinkFailure>;

enum Request<P> {
    /// Send the proxy to the parent that issued this ticket.
    Redirect(ParentTicket),
    /// Hand the proxy over, to be a child of the root.
    Take(oneshot::Sender<Started<P>>),
}

/// The task that starts one proxy, holds its first link, and later watches its process.
struct HeldProxy<P> {
    /// Closed once the proxy has moved to its parent.
    requests: UnboundedSender<Request<P>>,
    task: JoinHandle<()>,
}

/// The proxies that the root has started for other parents.
pub(super) struct HeldProxies<C: Connector>(HashMap<HostId, HeldProxy<C::Process>>);

impl<C: Connector> HeldProxies<C> {
    pub(super) fn new() -> Self {
        Self(HashMap::new())
    }

    /// Whether `host` has a proxy, or is getting one, that has not moved to a parent.
    pub(super) fn contains(&self, host: HostId) -> bool {
        let held = self.0.get(&host);
        held.is_some_and(|held| !held.requests.is_closed())
    }

    /// Starts a proxy on `target` and holds its link.
    pub(super) fn start(
        &mut self,
        connector: Arc<C>,
        target: Target,
        events: UnboundedSender<Event>,
    ) {
        let (host, (requests, inbox)) = (target.id, unbounded_channel());
        let task = tokio::spawn(async move {
            let timeout = connector.settings().start_timeout;
            let report = |warning| _ = events.send(Event::Warning(warning));
            let started = connector.start(&target, timeout, report).await;
            let tell_parent = |cause| _ = events.send(Event::ProxyFailed(host, cause));
            if let Some(process) = hold(host, started, inbox, timeout, tell_parent).await
                && let Some(cause) = process.ended().await
            {
                tell_parent(cause);
            }
        });
        self.forget(host);
        self.0.insert(host, HeldProxy { requests, task });
    }

    /// Stops watching an earlier proxy of `host`, whose end must not be taken for a later one's.
    fn forget(&mut self, host: HostId) {
        if let Some(earlier) = self.0.remove(&host) {
            earlier.task.abort();
        }
    }

    /// Sends the proxy of `host` to its parent, once it is up. Returns whether there is one to send.
    pub(super) fn redirect(&self, host: HostId, ticket: ParentTicket) -> bool {
        let held = self.0.get(&host);
        held.is_some_and(|held| held.requests.send(Request::Redirect(ticket)).is_ok())
    }

    /// Takes the held proxy of `host`, if there is one. The receiver fails if the proxy was already
    /// on its way to another parent.
    pub(super) fn take(&mut self, host: HostId) -> Option<oneshot::Receiver<Started<C::Process>>> {
        if !self.contains(host) {
            self.forget(host);
        }
        let (reply, taken) = oneshot::channel();
        let _ = self.0.get(&host)?.requests.send(Request::Take(reply));
        Some(taken)
    }

    /// Ends the proxies that never moved to a parent.
    pub(super) fn close(&self) {
        let waiting = self.0.values().filter(|held| !held.requests.is_closed());
        waiting.for_each(|held| held.task.abort());
    }

    /// Waits until every process has ended.
    pub(super) async fn ended(&mut self) {
        for held in self.0.values_mut().filter(|held| !held.task.is_finished()) {
            let _ = (&mut held.task).await;
        }
    }

    /// Kills the commands that still run.
    pub(super) async fn kill(&mut self) {
        self.0.values().for_each(|held| held.task.abort());
        self.ended().await;
    }
}

/// Serves requests until the proxy is taken or has moved. Returns its process if it has moved.
async fn hold<P: ProxyProcess>(
    host: HostId,
    mut started: Started<P>,
    mut requests: UnboundedReceiver<Request<P>>,
    timeout: Duration,
    tell_parent: impl Fn(LinkFailure),
) -> Option<P> {
    loop {
        let ticket = match requests.recv().await? {
            Request::Redirect(ticket) => ticket,
            Request::Take(reply) => {
                let _ = reply.send(started);
                return None;
            }
        };
        started = match started {
            Ok((mut link, process)) => match redirect(&mut link, host, ticket, timeout).await {
                Ok(None) => {
                    // A second parent may have been chosen meanwhile, and must not wait for ever.
                    requests.close();
                    if let Ok(Request::Redirect(_)) = requests.try_recv() {
                        tell_parent(LinkFailure::Closed);
                    }
                    return Some(process);
                }
                Ok(Some(cause)) => {
                    tell_parent(cause);
                    Ok((link, process))
                }
                Err(failure) => Err(process.explain(failure).await),
            },
            failed => failed,
        };
        if let Err(cause) = &started {
            tell_parent(cause.clone());
        }
    }
}

/// Tells a proxy to move. Returns its answer: why it could not, if so.
async fn redirect(
    link: &mut Link,
    host: HostId,
    ticket: ParentTicket,
    timeout: Duration,
) -> Result<Option<LinkFailure>, LinkFailure> {
    let message = codec::encode(Down::Redirect { host, ticket });
    // A link that has closed is reported when it is read.
    let _ = link.send_raw(&message.head).await;
    match clock::within(timeout, link.receive()).await {
        Some(Ok(Up::Redirected(failure))) => Ok(failure),
        Some(Ok(_)) => Err(LinkFailure::Junk("no answer to a redirection".into())),
        Some(Err(failure)) => Err(failure),
        None => Err(LinkFailure::silent(timeout)),
    }
}
