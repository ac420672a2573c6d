//! Answers what ranks ask beyond their own host: names, and PMIx's and PMI's collectives, fetches
//! and events among any ranks of any worlds.
//!
//! One [`RequestBroker`] serves all launches of a session, so those of a pool can connect to each
//! other. It does no I/O: reports and the time go in, and [`BrokerAction`]s come out. A spawn is
//! left to the rank's launch.

mod collectives;
mod connections;
mod endings;
mod names;
mod ports;
#[cfg(test)]
mod tests;
mod worlds;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rankrun_pmi::{Answer, Collective, LauncherRequest, Member, Namespace, RunningWorld};
use rankrun_tree::protocol::dynamic::{DynamicOrder, DynamicReport, Entry, RankNotice, RequestTag};
use rankrun_tree::protocol::pmix::Layout;
use rankrun_tree::protocol::{Down, HostId, Order, Protocol, Report, WorldId, WorldSpec};
use serde::{Deserialize, Serialize};

use self::collectives::{Collectives, Participant, Results};
use self::connections::Connections;
use self::names::{NameService, Waiter};
pub(crate) use self::ports::PARTNER_TIMEOUT;
use self::worlds::{OpenWorlds, Server};

/// What a [`RequestBroker`] wants the dispatcher to do.
#[derive(Debug, PartialEq)]
pub(super) enum BrokerAction {
    /// Send this order down the tree.
    Order(Down),
    /// Tell this world's launch.
    Tell(WorldId, BrokerNotice),
}

/// Why ranks of a world wait, or may wait, for ever. Their launch decides what follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum BrokerNotice {
    /// A PMI group barrier has a member that has exited.
    MissedBarrier { rank: u32 },
    /// Outside a pool, a lookup did not find this name.
    NameNotFound(String),
    /// The rank connects to a port that no running world has opened.
    UnknownPort { rank: u32 },
    /// Outside a pool, the rank has waited for [`PARTNER_TIMEOUT`] to accept a connection.
    NobodyConnects {
        rank: u32,
        /// Whether all ranks of the launch wait with it, so that none is left to connect.
        is_whole_launch: bool,
    },
    /// Connected ranks of another launch, which runs this command, have ended without finalizing.
    PartnerFailed(String),
    /// The same, where PMI does not show whether they were connected.
    PossiblePartnerFailed(String),
}

/// Who asks, and where the answer goes.
#[derive(Clone, Debug, PartialEq)]
struct Requester {
    /// The world through which the request came.
    namespace: Namespace,
    /// `None` if a host asks for all its ranks.
    rank: Option<u32>,
    host: HostId,
    tag: RequestTag,
    /// The worlds whose layouts the host wants with the answer.
    unknown_worlds: Vec<Namespace>,
}

impl Requester {
    fn member(&self) -> Member {
        Member {
            namespace: self.namespace,
            rank: self.rank,
        }
    }

    fn server(&self) -> Server {
        (self.namespace.launch, self.host)
    }
}

#[derive(Default)]
pub(super) struct RequestBroker {
    is_pool: bool,
    /// Whether any launch has had a second world.
    has_spawned: bool,
    worlds: OpenWorlds,
    names: NameService,
    /// When to check the waiting lookups again.
    next_check: Option<Duration>,
    collectives: Collectives,
    connections: Connections,
    /// The fetches in flight, by ticket: who asked, and for which rank.
    fetches: HashMap<u64, (Requester, Member)>,
    /// The last number that was given to a fetch or an event.
    last_ticket: u64,
    actions: VecDeque<BrokerAction>,
}

impl RequestBroker {
    pub(super) fn new(is_pool: bool) -> Self {
        Self {
            is_pool,
            ..Self::default()
        }
    }

    pub(super) fn poll_action(&mut self) -> Option<BrokerAction> {
        self.actions.pop_front()
    }

    /// A launch starts this world.
    pub(super) fn handle_start(&mut self, id: WorldId, spec: Arc<WorldSpec>) {
        self.has_spawned |= id.world > 0;
        self.worlds.insert(id, spec);
    }

    /// Takes any report of a world, and returns it if it is for the world's launch.
    pub(super) fn handle_report(
        &mut self,
        id: WorldId,
        report: Report,
        now: Duration,
    ) -> Option<Report> {
        let Some(namespace) = self.worlds.namespace(id) else {
            return Some(report);
        };
        match report {
            Report::Dynamic(host, report) if !report.is_spawn() => {
                self.handle_dynamic(namespace, host, *report, now);
                return None;
            }
            Report::Exited(_, end) => self.handle_exit(namespace, end),
            Report::RanksEnded => self.handle_ranks_ended(namespace),
            Report::Done => self.handle_done(namespace),
            _ => {}
        }
        Some(report)
    }

    /// When [`handle_time`](Self::handle_time) must next be called.
    pub(super) fn deadline(&self) -> Option<Duration> {
        let deadlines = [self.collectives.deadline(), self.next_check];
        deadlines.into_iter().flatten().min()
    }

    pub(super) fn handle_time(&mut self, now: Duration) {
        let expired = self.collectives.expire(now);
        self.answer(expired, Answer::TimedOut);
        self.check_ports(now);
        let has_waiters = !self.names.waiters.is_empty();
        self.next_check = has_waiters.then(|| now + ports::CHECK_INTERVAL);
    }

    fn handle_dynamic(
        &mut self,
        namespace: Namespace,
        host: HostId,
        report: DynamicReport,
        now: Duration,
    ) {
        match report {
            DynamicReport::Request {
                tag,
                rank,
                request,
                unknown_worlds,
            } => {
                let requester = Requester {
                    namespace,
                    rank,
                    host,
                    tag,
                    unknown_worlds,
                };
                self.handle_request(requester, request, now);
            }
            DynamicReport::Entered(collective, entries) => {
                let participant = |(host, entry): (HostId, Entry)| Participant {
                    requester: Requester {
                        namespace,
                        rank: None,
                        host,
                        tag: entry.tag,
                        unknown_worlds: entry.unknown_worlds,
                    },
                    contribution: entry.contribution,
                    deadline: entry.timeout.map(|timeout| now.saturating_add(timeout)),
                };
                self.enter(collective, entries.into_iter().map(participant).collect());
                self.check_barriers(namespace);
            }
            DynamicReport::Fetched(ticket, data) => {
                let requester = self.fetches.remove(&ticket).map(|(requester, _)| requester);
                self.answer(requester, data.map_or(Answer::NotFound, Answer::Data));
            }
        }
    }

    fn enter(&mut self, collective: Collective, participants: Vec<Participant>) {
        let between_launches = collective.spans_launches().then(|| collective.clone());
        let servers = |members: &[Member]| self.worlds.servers_of(members);
        let results = self.collectives.enter(collective, participants, servers);
        for (_, answer) in &results {
            if let (Some(collective), Answer::Collective { .. }) = (&between_launches, answer) {
                self.connections.handle_round(collective, &self.worlds);
            }
        }
        self.send_results(results);
    }

    fn handle_request(&mut self, requester: Requester, request: LauncherRequest, now: Duration) {
        let Namespace { launch, world } = requester.namespace;
        let answer = match request {
            LauncherRequest::Publish { entries, once } => {
                for (requester, answer) in self.names.publish(requester, entries, once) {
                    self.answer([requester], answer);
                }
                return;
            }
            LauncherRequest::Lookup { keys, wait: true } if !self.names.has_all(&keys) => {
                self.next_check.get_or_insert(now + ports::CHECK_INTERVAL);
                return self.names.waiters.push(Waiter {
                    requester,
                    keys,
                    since: now,
                    is_reported: false,
                });
            }
            LauncherRequest::Lookup { keys, .. } => {
                let answer = self.names.lookup(launch, &keys);
                if !self.is_pool
                    && answer == Answer::NotFound
                    && let Some(name) = keys.first().and_then(|key| rankrun_pmi::printable(key))
                {
                    self.tell(requester.namespace, BrokerNotice::NameNotFound(name));
                }
                if let (Protocol::Pmi, Answer::Found(found)) = (requester.tag.protocol, &answer) {
                    for entry in found {
                        (self.connections)
                            .handle_lookup(requester.namespace, entry.owner.namespace);
                    }
                }
                answer
            }
            LauncherRequest::Unpublish { keys } => self.names.unpublish(requester.member(), &keys),
            LauncherRequest::Notify(notification) => {
                let is_for_all = !notification.is_for_own_world;
                let worlds = self.worlds.running_in(launch).map(|open| open.id);
                let worlds = worlds.filter(|id| is_for_all || id.world == world);
                let event = RankNotice::Raised(requester.host, notification);
                self.broadcast(event, worlds.collect());
                Answer::Done
            }
            LauncherRequest::Worlds => {
                let running = self.worlds.running_in(launch).map(|open| RunningWorld {
                    world: open.id.world,
                    size: open.spec.world.size,
                    command: open.command(),
                });
                Answer::Worlds(running.collect())
            }
            LauncherRequest::Fetch(member) => return self.fetch(requester, member),
            LauncherRequest::Spawn(_) => Answer::Failed("a spawn needs a parent rank".into()),
        };
        self.answer([requester], answer);
    }

    /// Forwards a fetch to the host of `member`, or answers it if there is no host to ask.
    fn fetch(&mut self, requester: Requester, member: Member) {
        let target = match (self.worlds.get_running(member.namespace), member.rank) {
            // A fetch of a whole world wants only its layout, which goes with any answer.
            (Some(_), None) => return self.answer([requester], Answer::Done),
            (Some(world), Some(rank)) if !world.failed.contains(&rank) => {
                world.host_of(rank).map(|host| (world.id, host))
            }
            _ => None,
        };
        let Some((id, host)) = target else {
            return self.answer([requester], Answer::NotFound);
        };
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.fetches.insert(ticket, (requester, member));
        self.send(id, Some(host), DynamicOrder::Fetch { ticket, member });
    }

    /// Sends an event to the hosts of `worlds`.
    fn broadcast(&mut self, event: RankNotice, worlds: Vec<WorldId>) {
        self.last_ticket += 1;
        for id in worlds {
            let (serial, event) = (self.last_ticket, event.clone());
            self.send(id, None, DynamicOrder::Event { serial, event });
        }
    }

    fn send_results(&mut self, results: Results) {
        for (requesters, answer) in results {
            self.answer(requesters, answer);
        }
    }

    /// Sends one order for each open world that the requests came through.
    fn answer(&mut self, requesters: impl IntoIterator<Item = Requester>, answer: Answer) {
        let mut by_world = BTreeMap::<Namespace, (Vec<_>, BTreeSet<Namespace>)>::new();
        for requester in requesters {
            let (requests, unknown_worlds) = by_world.entry(requester.namespace).or_default();
            requests.push((requester.host, requester.tag));
            unknown_worlds.extend(requester.unknown_worlds);
        }
        for (namespace, (requests, unknown_worlds)) in by_world {
            let layout = |unknown: Namespace| {
                let world = self.worlds.get_running(unknown)?;
                Some(Layout::new(unknown.world, &world.spec))
            };
            let order = DynamicOrder::Answer {
                requests,
                answer: answer.clone(),
                layouts: unknown_worlds.into_iter().filter_map(layout).collect(),
            };
            if let Some(world) = self.worlds.get(namespace) {
                self.send(world.id, None, order);
            }
        }
    }

    fn send(&mut self, world_id: WorldId, to: Option<HostId>, order: DynamicOrder) {
        let order = Order::Dynamic(Box::new(order));
        self.actions.push_back(BrokerAction::Order(Down::Order {
            world_id,
            to,
            order,
        }));
    }

    fn tell(&mut self, namespace: Namespace, notice: BrokerNotice) {
        if let Some(world) = self.worlds.get(namespace) {
            self.actions.push_back(BrokerAction::Tell(world.id, notice));
        }
    }
}
