//! MPI's dynamic process management: the name service, spawn, and PMIx's operations across worlds.
//!
//! [`RequestBroker`] serves the requests of one launch, whether they came through PMI or PMIx. It
//! does no I/O: reports go in, and orders come out. It starts no world itself, but
//! returns a [`SpawnRequest`] to its owner.

mod collectives;
mod names;
pub(crate) mod spawn;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

use rankrun_pmi::{
    Answer, Collective, LauncherRequest, Member, Published, RunningWorld, Spawn, SpawnProgram,
};
use rankrun_tree::protocol::dynamic::{
    DynamicOrder, DynamicReport, Entry, FailedRanks, RankNotice, RequestTag,
};
use rankrun_tree::protocol::pmix::Layout;
use rankrun_tree::protocol::{HostId, Order};

use crate::run::control::Worlds;
use collectives::{Collectives, Participant, Results};
use names::NameService;

/// Where the answer to a request goes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Requester {
    pub(crate) world: u32,
    host: HostId,
    tag: RequestTag,
    /// The worlds whose layouts the host wants with the answer.
    unknown_worlds: Vec<u32>,
}

/// A rank's request for a new world. Answer it with [`RequestBroker::answer_spawn`].
#[derive(Debug)]
pub(crate) struct SpawnRequest {
    pub(crate) requester: Requester,
    pub(crate) rank: u32,
    pub(crate) programs: Vec<SpawnProgram>,
    pub(crate) preput: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug, Default)]
pub(crate) struct RequestBroker {
    names: NameService,
    collectives: Collectives,
    /// The fetches in flight, by ticket: who asked, and for which rank.
    fetches: HashMap<u64, (Requester, Member)>,
    /// The ranks that the launch goes on without.
    failed: HashSet<Member>,
    /// The last number that was given to a fetch or an event.
    last_ticket: u64,
    orders: VecDeque<(u32, Option<HostId>, Order)>,
}

impl RequestBroker {
    /// Handles a report that `host` sent for `world`.
    pub(crate) fn handle(
        &mut self,
        world: u32,
        host: HostId,
        report: DynamicReport,
        worlds: &Worlds,
        now: Duration,
    ) -> Option<SpawnRequest> {
        match report {
            DynamicReport::Request {
                tag,
                rank,
                request,
                unknown_worlds,
            } => {
                let requester = Requester {
                    world,
                    host,
                    tag,
                    unknown_worlds,
                };
                self.handle_request(requester, rank, request, worlds)
            }
            DynamicReport::Entered(collective, entries) => {
                let participant = |(host, entry): (HostId, Entry)| Participant {
                    requester: Requester {
                        world,
                        host,
                        tag: entry.tag,
                        unknown_worlds: entry.unknown_worlds,
                    },
                    contribution: entry.contribution,
                    deadline: entry.timeout.map(|timeout| now.saturating_add(timeout)),
                };
                let participants = entries.into_iter().map(participant).collect();
                let hosts = |members: &[Member]| hosts_of(worlds, members, &self.failed);
                let results = self.collectives.enter(collective, participants, hosts);
                self.send_results(results, worlds);
                None
            }
            DynamicReport::Fetched(ticket, data) => {
                let (requester, _) = self.fetches.remove(&ticket)?;
                self.answer(
                    [requester],
                    data.map_or(Answer::NotFound, Answer::Data),
                    worlds,
                );
                None
            }
        }
    }

    /// Fails the fetches and collectives that wait for a world whose ranks have ended. The names
    /// that it published stay.
    pub(crate) fn handle_world_end(&mut self, world: u32, worlds: &Worlds) {
        self.names.forget_waiters(world);
        let fetches = self
            .fetches
            .extract_if(|_, (_, target)| target.world == world);
        let mut waiting: Vec<_> = fetches.map(|(_, (requester, _))| requester).collect();
        waiting.extend(self.collectives.abandon(world));
        self.answer(waiting, Answer::NotFound, worlds);
    }

    /// Tells all other ranks that these have failed, and lets nothing wait for them any more.
    pub(crate) fn handle_failure(&mut self, failed: FailedRanks, worlds: &Worlds) {
        let world = failed.world;
        let members = failed.ranks.iter().map(|&rank| Member {
            world,
            rank: Some(rank),
        });
        self.failed.extend(members);
        self.broadcast(RankNotice::Failed(failed), None, worlds);
        let fetches = self
            .fetches
            .extract_if(|_, (_, target)| self.failed.contains(target));
        let waiting: Vec<_> = fetches.map(|(_, (requester, _))| requester).collect();
        self.answer(waiting, Answer::NotFound, worlds);
        let hosts = |members: &[Member]| hosts_of(worlds, members, &self.failed);
        let results = self.collectives.handle_failure(hosts);
        self.send_results(results, worlds);
    }

    /// When [`handle_time`](Self::handle_time) must next be called.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.collectives.deadline()
    }

    pub(crate) fn handle_time(&mut self, worlds: &Worlds, now: Duration) {
        let expired = self.collectives.expire(now);
        self.answer(expired, Answer::TimedOut, worlds);
    }

    /// The PMI group barriers in which ranks wait.
    pub(crate) fn barriers(&self) -> impl Iterator<Item = &Collective> {
        self.collectives.barriers()
    }

    /// Tells a rank which world it has spawned.
    pub(crate) fn answer_spawn(&mut self, requester: Requester, world: u32, worlds: &Worlds) {
        let name = worlds[world].spec.world.name.clone();
        self.answer([requester], Answer::Spawned { world, name }, worlds);
    }

    /// The next order, with the world that it is for, and the host if it is for only one.
    pub(crate) fn poll_order(&mut self) -> Option<(u32, Option<HostId>, Order)> {
        self.orders.pop_front()
    }

    fn handle_request(
        &mut self,
        requester: Requester,
        rank: Option<u32>,
        request: LauncherRequest,
        worlds: &Worlds,
    ) -> Option<SpawnRequest> {
        let owner = Member {
            world: requester.world,
            rank,
        };
        let answers = match request {
            LauncherRequest::Publish { entries, once } => {
                let published = |(key, value)| Published { key, value, owner };
                let entries = entries.into_iter().map(published).collect();
                self.names.publish(requester, entries, once)
            }
            LauncherRequest::Lookup { keys, wait } => self.names.lookup(requester, keys, wait),
            LauncherRequest::Unpublish { keys } => {
                vec![(requester, self.names.unpublish(owner, &keys))]
            }
            LauncherRequest::Notify(notification) => {
                let only = notification.is_for_own_world.then_some(requester.world);
                self.broadcast(
                    RankNotice::Raised(requester.host, notification),
                    only,
                    worlds,
                );
                vec![(requester, Answer::Done)]
            }
            LauncherRequest::Worlds => {
                let running = worlds.running().map(|(world, state)| RunningWorld {
                    world,
                    size: state.spec.world.size,
                    command: (state.spec.programs.first())
                        .map(|program| program.command().into_encoded_bytes())
                        .unwrap_or_default(),
                });
                vec![(requester, Answer::Worlds(running.collect()))]
            }
            LauncherRequest::Fetch(member) => {
                self.fetch(requester, member, worlds).into_iter().collect()
            }
            LauncherRequest::Spawn(Spawn { programs, preput }) => match rank {
                Some(rank) => {
                    return Some(SpawnRequest {
                        requester,
                        rank,
                        programs,
                        preput,
                    });
                }
                None => vec![(
                    requester,
                    Answer::Failed("a spawn needs a parent rank".into()),
                )],
            },
        };
        for (requester, answer) in answers {
            self.answer([requester], answer, worlds);
        }
        None
    }

    /// Forwards a fetch to the host of `member`, or returns the answer if there is no host to ask.
    fn fetch(
        &mut self,
        requester: Requester,
        member: Member,
        worlds: &Worlds,
    ) -> Option<(Requester, Answer)> {
        let host = match (worlds.get_running(member.world), member.rank) {
            // A fetch of a whole world wants only its layout, which goes with any answer.
            (Some(_), None) => return Some((requester, Answer::Done)),
            (Some(world), Some(rank)) => world.host_of(rank),
            (None, _) => None,
        };
        let Some(host) = host.filter(|_| !self.failed.contains(&member)) else {
            return Some((requester, Answer::NotFound));
        };
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.fetches.insert(ticket, (requester, member));
        self.send(
            member.world,
            Some(host),
            DynamicOrder::Fetch { ticket, member },
        );
        None
    }

    /// Sends an event to the hosts of the world `only`, or else of all worlds.
    fn broadcast(&mut self, event: RankNotice, only: Option<u32>, worlds: &Worlds) {
        self.last_ticket += 1;
        for (world, _) in worlds.running() {
            if only.is_none_or(|only| only == world) {
                let (serial, event) = (self.last_ticket, event.clone());
                self.send(world, None, DynamicOrder::Event { serial, event });
            }
        }
    }

    fn send_results(&mut self, results: Results, worlds: &Worlds) {
        for (requesters, answer) in results {
            self.answer(requesters, answer, worlds);
        }
    }

    /// Sends one order for each world that the requests came through.
    fn answer(
        &mut self,
        requesters: impl IntoIterator<Item = Requester>,
        answer: Answer,
        worlds: &Worlds,
    ) {
        let mut by_world = BTreeMap::<u32, (Vec<_>, BTreeSet<u32>)>::new();
        for requester in requesters {
            let (requests, unknown_worlds) = by_world.entry(requester.world).or_default();
            requests.push((requester.host, requester.tag));
            unknown_worlds.extend(requester.unknown_worlds);
        }
        let layout = |number| Some(Layout::new(number, &worlds.get_running(number)?.spec));
        for (world, (requests, unknown_worlds)) in by_world {
            let order = DynamicOrder::Answer {
                requests,
                answer: answer.clone(),
                layouts: unknown_worlds.into_iter().filter_map(layout).collect(),
            };
            self.send(world, None, order);
        }
    }

    fn send(&mut self, world: u32, host: Option<HostId>, order: DynamicOrder) {
        self.orders
            .push_back((world, host, Order::Dynamic(Box::new(order))));
    }
}

/// The hosts of the `members` that have not `failed`. `None` if a member does not exist.
fn hosts_of(
    worlds: &Worlds,
    members: &[Member],
    failed: &HashSet<Member>,
) -> Option<BTreeSet<HostId>> {
    let mut hosts = BTreeSet::new();
    for member in members {
        let world = worlds.get_running(member.world)?;
        let ranks = match member.rank {
            Some(rank) => rank..rank.checked_add(1)?,
            None if failed.is_empty() => {
                hosts.extend(world.spec.host_ids());
                continue;
            }
            None => 0..world.spec.world.size,
        };
        for rank in ranks {
            if !failed.contains(&Member {
                rank: Some(rank),
                ..*member
            }) {
                hosts.insert(world.host_of(rank)?);
            }
        }
    }
    Some(hosts)
}
