//! How a node gets its children: it divides the hosts among them, and runs a task for each link.
//!
//! Who starts a proxy is apart from who its parent is. Over ssh, each node starts its own children.
//! Under a scheduler the root starts every proxy and [redirects](super::redirect) those that are
//! not its children, and an inner node [admits](super::admit) its own.

use std::time::Duration;

use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::oneshot;

use super::{
    ChildLink, ChildListener, Connector, Event, LinkEvent, LocalHost, Node, Obit, ProxyProcess,
    admit,
};
use crate::link::Link;
use crate::protocol::{Down, HostId, LinkFailure, ParentTicket, Target, Up, codec};
use crate::relay::{Branch, LinkId};

/// The longest that an inner node waits for a child's proxy. If hosts cannot reach each other, the
/// root takes over.
const INNER_START_TIMEOUT: Duration = Duration::from_secs(10);

/// A child, and the hosts that are to be reached through it.
type Subtree = (Target, Vec<Target>);

impl<C: Connector, H: LocalHost> Node<C, H> {
    /// Gets a link to `fan_out` of `hosts`, which get the links to the rest.
    pub(super) fn adopt(&mut self, hosts: Vec<Target>, fan_out: u32) {
        let is_scheduler = self.settings.bootstrap.kind.is_scheduler();
        let mut timeout = self.settings.start_timeout;
        if let Some(host) = &self.host {
            timeout = timeout.min(INNER_START_TIMEOUT);
            if is_scheduler {
                return self.await_children(crate::split(hosts, fan_out), timeout);
            }
            host.note_children();
        }
        let is_new = |target: &&Target| !self.held.contains(target.id);
        let new = Vec::from_iter(hosts.iter().filter(is_new).cloned());
        self.connector.announce_hosts(&new);
        for (child, behind) in crate::split(hosts, fan_out) {
            for target in &behind {
                if is_scheduler && !self.held.contains(target.id) {
                    let (connector, events) = (self.connector.clone(), self.events.0.clone());
                    self.held.start(connector, target.clone(), events);
                }
            }
            self.start_child((child, behind), timeout);
        }
    }

    fn start_child(&mut self, subtree: Subtree, timeout: Duration) {
        let (connector, events) = (self.connector.clone(), self.events.0.clone());
        let target = subtree.0.clone();
        let held = self.held.take(target.id);
        self.add_child(subtree, None, async move {
            if let Some(held) = held {
                match held.await {
                    Ok(started) => return started,
                    Err(_) => connector.announce_hosts(std::slice::from_ref(&target)),
                }
            }
            let report = |warning| _ = events.send(Event::Warning(warning));
            connector.start(&target, timeout, report).await
        });
    }

    fn await_children(&mut self, subtrees: Vec<Subtree>, timeout: Duration) {
        let hosts = Vec::from_iter(subtrees.iter().map(|(child, _)| child.id));
        let listener = self.connector.listen(&hosts);
        let ticket = listener.as_ref().ok().map(ChildListener::ticket);
        let awaited = admit::await_children(listener, &hosts);
        for (subtree, child) in subtrees.into_iter().zip(awaited) {
            let (sender, obit) = oneshot::channel();
            self.add_child(subtree, Some(sender), child.link(Obit(obit), timeout));
        }
        if let Some(ticket) = ticket {
            let listening = Up::Listening { hosts, ticket };
            self.relay.handle_up(Branch::Here, listening);
        }
    }

    /// At the root: sends the proxies of `hosts` to the parent that issued `ticket`.
    pub(super) fn redirect(&mut self, hosts: Vec<HostId>, ticket: &ParentTicket) {
        for host in hosts {
            if !self.held.redirect(host, ticket.clone()) {
                self.tell_parent_of(host, LinkFailure::Closed);
            }
        }
    }

    /// Passes the root's word that the proxy of `host` has failed towards that host's parent.
    pub(super) fn tell_parent_of(&mut self, host: HostId, cause: LinkFailure) {
        let link = self.relay.link_to(host);
        let Some(child) = link.and_then(|link| self.children.get_mut(&link)) else {
            return;
        };
        if child.host != host {
            let message = Down::ProxyFailed { host, cause };
            let _ = child.outbox.send(codec::encode(message));
        } else if let Some(obit) = child.obit.take() {
            let _ = obit.send(cause);
        }
    }

    /// Runs the link that `connect` gives, as the one to `subtree`.
    fn add_child<P: ProxyProcess>(
        &mut self,
        (host, behind): Subtree,
        obit: Option<oneshot::Sender<LinkFailure>>,
        connect: impl Future<Output = Result<(Link, P), LinkFailure>> + Send + 'static,
    ) {
        let id: LinkId = self.next_link;
        self.next_link += 1;
        let hosts = behind.iter().chain([&host]).map(|target| target.id);
        self.relay.add_hosts(Branch::Child(id), hosts);

        let (frames, outbox) = unbounded_channel();
        let _ = frames.send(codec::encode(Down::Hello {
            host: host.clone(),
            settings: self.settings.clone(),
        }));
        if !behind.is_empty() {
            let _ = frames.send(codec::encode(Down::Adopt {
                hosts: behind,
                fan_out: self.settings.fan_out,
            }));
        }
        let (hang_up, hung_up) = oneshot::channel();
        let child = ChildLink {
            host: host.id,
            joined: false,
            silent_ticks: 0,
            outbox: frames,
            hang_up: Some(hang_up),
            obit,
        };
        self.children.insert(id, child);

        let events = self.events.0.clone();
        // The proxy of the launcher's own host needs no heartbeat.
        let has_standby = self.connector.may_fork() && !host.local;
        tokio::spawn(async move {
            let deliver = |event| _ = events.send(Event::Link(id, event));
            let run = async {
                let (mut link, process) = match connect.await {
                    Ok(connection) => connection,
                    Err(failure) => return failure,
                };
                tracing::info!(host = host.host.name, "the proxy has joined");
                deliver(LinkEvent::Joined(
                    has_standby.then(|| link.share()).flatten(),
                ));
                let receive = |message| deliver(LinkEvent::Message(message));
                process.explain(link.run(outbox, receive).await).await
            };
            let failure = tokio::select! {
                biased;
                failure = run => failure,
                failure = hung_up => failure.unwrap_or(LinkFailure::Closed),
            };
            deliver(LinkEvent::Failed(failure));
        });
    }
}
