//! One node of the tree: it owns the relay and the links, and orders all their events.
//!
//! Silence is counted in ticks of the node's own timer, which does not tick while the process is
//! stopped. So a tree that is suspended as a whole finds its links alive when it resumes.

mod admit;
mod adopt;
mod local_host;
mod parent;
mod redirect;
mod standby;

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use rankrun_process::clock;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{Instant, Interval, MissedTickBehavior};

pub use self::local_host::{LocalHost, NoHost};
pub use self::parent::{Joined, join_parent};
use self::redirect::HeldProxies;
use self::standby::Standby;
pub use crate::link::connector::{ChildListener, Connector, Obit, ProxyProcess};
use crate::link::standby::StandbyWriter;
use crate::protocol::codec;
use crate::protocol::codec::Frame;
use crate::protocol::{Down, HostId, LinkFailure, TreeSettings, Up};
use crate::relay::{Action, Branch, LinkId, Relay};

/// The link timeout is this many ticks long. A link that is silent for all but one of them is
/// dead, which leaves the last for ending the ranks.
const TICKS: u32 = 10;
/// How long children get to close their links before their starters are killed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

struct ChildLink {
    host: HostId,
    joined: bool,
    silent_ticks: u32,
    outbox: UnboundedSender<Frame>,
    /// Using or dropping it ends the link.
    hang_up: Option<oneshot::Sender<LinkFailure>>,
    /// For a child that the root started: takes the root's word that its proxy has failed.
    obit: Option<oneshot::Sender<LinkFailure>>,
}

/// What the node's tasks tell it.
enum Event {
    Link(LinkId, LinkEvent),
    /// A bootstrap's message for the user, such as that it fell back to ssh.
    Warning(Up),
    /// At the root: a proxy that has another parent has ended, or will not join it.
    ProxyFailed(HostId, LinkFailure),
}

/// What happens on the link to a child.
enum LinkEvent {
    /// With the standby process's access to the link, if it is to have any.
    Joined(Option<StandbyWriter>),
    Message(Up),
    /// The last event, sent once the starter process is gone.
    Failed(LinkFailure),
}

async fn next_up(host: &mut Option<impl LocalHost>) -> Up {
    match host {
        Some(host) => host.next_up().await,
        None => std::future::pending().await,
    }
}

/// Exits the proxy with a message, which its parent quotes. Its keeper kills the ranks.
pub fn fail(why: &str) -> ! {
    let message = format!("{}{why}\n", crate::protocol::PROXY_ERROR_PREFIX);
    let _ = std::io::stderr().write_all(message.as_bytes());
    rankrun_process::fork::exit(rankrun_process::keeper::OWN_FAILURE)
}

/// Runs the node of a proxy until the parent says to shut down or is gone. Returns whether the
/// processes that ranks left behind must be ended.
pub async fn run_proxy(
    connector: impl Connector,
    host: impl LocalHost,
    mut from_parent: UnboundedReceiver<Down>,
    mut to_parent: impl FnMut(Up),
) -> bool {
    let mut node = Node::new(connector, Some(host));
    let sweep = loop {
        tokio::select! {
            message = from_parent.recv() => match message {
                Some(Down::Shutdown { sweep }) => break sweep,
                Some(message) => node.handle_down(message),
                None => return true,
            },
            () = node.handle_next() => if node.parent_silent_ticks >= TICKS - 1 {
                if let Some(host) = &mut node.host {
                    host.parent_timed_out(node.settings.link_timeout);
                }
                return true;
            },
        }
        while let Some(message) = node.poll_up() {
            to_parent(message);
        }
    };
    node.host.iter().for_each(LocalHost::note_shutdown);
    node.shut_down(sweep).await;
    sweep
}

/// One node of the tree. Its owner must call [`poll_up`](Self::poll_up) until that returns `None`,
/// after each [`handle_down`](Self::handle_down) and [`handle_next`](Self::handle_next).
pub struct Node<C: Connector, H = NoHost> {
    settings: Arc<TreeSettings>,
    connector: Arc<C>,
    /// The ranks on this node's host. The root has none: its host is one of its children.
    host: Option<H>,
    relay: Relay,
    children: HashMap<LinkId, ChildLink>,
    next_link: LinkId,
    /// Empty except at the root.
    held: HeldProxies<C>,
    events: (UnboundedSender<Event>, UnboundedReceiver<Event>),
    ticks: Interval,
    standby: Standby,
    /// Whether the parent is due a heartbeat.
    ping_due: bool,
    parent_silent_ticks: u32,
    /// Whether the launcher has announced that it stops, so that its silence is expected.
    suspended: bool,
}

impl<C: Connector> Node<C> {
    /// The root of a tree. It must be made inside a tokio runtime.
    pub fn root(connector: C) -> Self {
        Self::new(connector, None)
    }
}

impl<C: Connector, H: LocalHost> Node<C, H> {
    fn new(connector: C, host: Option<H>) -> Self {
        let settings = connector.settings().clone();
        let period = (settings.link_timeout / TICKS)
            .clamp(Duration::from_millis(10), Duration::from_secs(86_400));
        let mut ticks = tokio::time::interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut relay = Relay::default();
        relay.add_hosts(Branch::Here, host.as_ref().map(|host| host.target().id));
        Self {
            settings,
            connector: Arc::new(connector),
            host,
            relay,
            children: HashMap::new(),
            next_link: 0,
            held: HeldProxies::new(),
            events: unbounded_channel(),
            ticks,
            standby: Standby::default(),
            ping_due: false,
            parent_silent_ticks: 0,
            suspended: false,
        }
    }

    /// Waits for one event from a child, the local host or the timer, and handles it. Dropping the
    /// future loses no event.
    pub async fn handle_next(&mut self) {
        tokio::select! {
            Some(event) = self.events.1.recv() => match event {
                Event::Link(link, event) => self.handle_link_event(link, event),
                Event::Warning(warning) => self.relay.handle_up(Branch::Here, warning),
                Event::ProxyFailed(host, cause) => self.tell_parent_of(host, cause),
            },
            up = next_up(&mut self.host) => self.relay.handle_up(Branch::Here, up),
            _ = self.ticks.tick() => self.tick(),
            () = clock::at(self.standby.due) => self.standby.fork(self.ticks.period()),
        }
    }

    /// Sends what the relay has queued for the branches, and returns the next message for the
    /// parent.
    pub fn poll_up(&mut self) -> Option<Up> {
        while let Some(action) = self.relay.poll_action() {
            match action {
                Action::Up(message) => return Some(message),
                Action::Down(branches, message) => self.send_down(branches, message),
            }
        }
        std::mem::take(&mut self.ping_due).then_some(Up::Ping)
    }

    /// Handles a message from the parent. For `Shutdown`, call [`shut_down`](Self::shut_down).
    pub fn handle_down(&mut self, message: Down) {
        self.parent_silent_ticks = 0;
        match message {
            Down::Order {
                world_id,
                to,
                order,
            } => self.relay.handle_order(world_id, to, order),
            Down::Query { id, hosts, query } => self.relay.handle_query(id, hosts, query),
            Down::Piece(id, piece) => self.relay.handle_piece(id, piece),
            Down::CancelQuery(id) => self.relay.cancel_query(id),
            Down::Adopt { hosts, fan_out } => {
                // A tree that is narrowed for staging is as narrow at every level.
                if fan_out < self.settings.fan_out {
                    Arc::make_mut(&mut self.settings).fan_out = fan_out;
                }
                self.adopt(hosts, fan_out);
            }
            Down::ProxyFailed { host, cause } => self.tell_parent_of(host, cause),
            Down::Disconnect(hosts) => self.disconnect(hosts),
            Down::Suspended(suspended) => {
                self.suspended = suspended;
                self.broadcast(Down::Suspended(suspended));
            }
            Down::Scheduled(_)
            | Down::Redirect { .. }
            | Down::Hello { .. }
            | Down::Ping
            | Down::Shutdown { .. } => {}
        }
    }

    /// Hangs up on those of `hosts` that are children, and passes the message to the other
    /// children.
    fn disconnect(&mut self, hosts: Vec<HostId>) {
        let frame = codec::encode(Down::Disconnect(hosts.clone()));
        for child in self.children.values_mut() {
            match hosts.contains(&child.host) {
                true => child.hang_up = None,
                false => _ = child.outbox.send(frame.clone()),
            }
        }
    }

    fn handle_link_event(&mut self, link: LinkId, event: LinkEvent) {
        let Some(child) = self.children.get_mut(&link) else {
            return;
        };
        child.silent_ticks = 0;
        match event {
            LinkEvent::Joined(writer) => {
                child.joined = true;
                if let Some(writer) = writer {
                    self.standby.add(link, writer, self.ticks.period());
                }
                self.relay
                    .handle_up(Branch::Child(link), Up::Joined(child.host));
            }
            LinkEvent::Message(Up::Listening { hosts, ticket }) if self.host.is_none() => {
                self.redirect(hosts, &ticket);
            }
            LinkEvent::Message(message) => self.relay.handle_up(Branch::Child(link), message),
            LinkEvent::Failed(cause) => {
                self.relay
                    .handle_failure(link, child.host, child.joined, cause);
                self.standby.remove(link);
                self.children.remove(&link);
            }
        }
    }

    /// Encodes `message` at most once, however many children get it.
    fn send_down(&mut self, branches: Vec<Branch>, message: Down) {
        let mut frame = None;
        for branch in branches {
            match (branch, &mut self.host) {
                (Branch::Child(link), _) => {
                    let frame = frame.get_or_insert_with(|| codec::encode(message.clone()));
                    if let Some(child) = self.children.get(&link) {
                        let _ = child.outbox.send(frame.clone());
                    }
                }
                (Branch::Here, Some(host)) => match &message {
                    Down::Order {
                        world_id, order, ..
                    } => host.handle_order(*world_id, order.clone()),
                    Down::Query { id, query, .. } => host.handle_query(*id, query.clone()),
                    Down::Piece(id, piece) => host.handle_piece(*id, piece.clone()),
                    Down::CancelQuery(id) => host.cancel_query(*id),
                    _ => {}
                },
                (Branch::Here, None) => {}
            }
        }
    }

    fn broadcast(&self, message: Down) {
        let frame = codec::encode(message);
        for child in self.children.values() {
            let _ = child.outbox.send(frame.clone());
        }
    }

    /// Sends heartbeats, hangs up on silent children, and counts the parent's silence.
    fn tick(&mut self) {
        self.broadcast(Down::Ping);
        self.ping_due = true;
        for child in self.children.values_mut().filter(|child| child.joined) {
            child.silent_ticks += 1;
            if let Some(hang_up) = child.hang_up.take_if(|_| child.silent_ticks >= TICKS - 1) {
                let _ = hang_up.send(LinkFailure::silent(self.settings.link_timeout));
            }
        }
        // On the launcher's own host, the kernel closes the link if the launcher dies.
        let remote = self.host.as_ref().is_some_and(|host| !host.target().local);
        self.parent_silent_ticks += u32::from(remote && !self.suspended);
    }

    /// Tells the children to exit, and waits until every starter has ended.
    pub async fn shut_down(&mut self, sweep: bool) {
        self.broadcast(Down::Shutdown { sweep });
        self.standby = Standby::default();
        self.connector.close();
        self.held.close();
        let ends_input =
            self.host.is_none() && self.settings.bootstrap.kind.lingers_on_open_input();
        for child in self.children.values_mut() {
            if ends_input {
                // A link whose outbox is closed sends end-of-file after its last frame.
                child.outbox = unbounded_channel().0;
            }
            child.obit = None;
            child.hang_up.take_if(|_| !child.joined);
        }
        let all_gone = async {
            self.children_gone().await;
            self.held.ended().await;
        };
        if clock::within(SHUTDOWN_TIMEOUT, all_gone).await.is_none() {
            self.children
                .values_mut()
                .for_each(|child| child.hang_up = None);
            self.children_gone().await;
            self.held.kill().await;
        }
        self.connector.closed().await;
    }

    async fn children_gone(&mut self) {
        while !self.children.is_empty() {
            if let Some(Event::Link(link, LinkEvent::Failed(_))) = self.events.1.recv().await {
                self.children.remove(&link);
            }
        }
    }
}
