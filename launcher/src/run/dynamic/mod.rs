//! MPI's dynamic process management: the name service, spawn, and PMIx's operations across worlds.
//!
//! [`RequestBroker`] serves the requests of one launch, whether they came through PMI or PMIx. It
//! does no I/O: reports go in, and orders for single hosts come out. It starts no world itself, but
//! returns a [`SpawnRequest`] to its owner.

mod collectives;
mod names;
pub(crate) mod spawn;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, VecDeque};

use rankrun_pmi::{Answer, LauncherRequest, Member, Published, Spawn, SpawnProgram};
use rankrun_tree::protocol::dynamic::{DynamicOrder, DynamicReport, RequestTag};
use rankrun_tree::protocol::pmix::Layout;
use rankrun_tree::protocol::{HostId, Order};

use crate::run::control::Worlds;
use collectives::Collectives;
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
    /// The fetches in flight, by ticket: who asked, and the world of the fetched rank.
    fetches: HashMap<u64, (Requester, u32)>,
    last_ticket: u64,
    orders: VecDeque<(u32, HostId, Order)>,
}

impl RequestBroker {
    /// Handles a report that `host` sent for `world`.
    pub(crate) fn handle(
        &mut self,
        world: u32,
        host: HostId,
        report: DynamicReport,
        worlds: &Worlds,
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
            DynamicReport::Fetched(ticket, data) => {
                let (requester, _) = self.fetches.remove(&ticket)?;
                self.answer(
                    requester,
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
        let fetches = self.fetches.extract_if(|_, (_, target)| *target == world);
        let mut waiting: Vec<_> = fetches.map(|(_, (requester, _))| requester).collect();
        waiting.extend(self.collectives.abandon(world));
        for requester in waiting {
            self.answer(requester, Answer::NotFound, worlds);
        }
    }

    /// Tells a rank which world it has spawned.
    pub(crate) fn answer_spawn(&mut self, requester: Requester, world: u32, worlds: &Worlds) {
        let name = worlds[world].spec.world.name.clone();
        self.answer(requester, Answer::Spawned { world, name }, worlds);
    }

    /// The next order, with the world and the host that it is for.
    pub(crate) fn poll_order(&mut self) -> Option<(u32, HostId, Order)> {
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
            LauncherRequest::Collective {
                operation,
                members,
                contribution,
            } => {
                let hosts = |members: &[Member]| hosts_of(worlds, members);
                self.collectives
                    .enter(requester, (operation, members), contribution, hosts)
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
            self.answer(requester, answer, worlds);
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
        let Some(host) = host else {
            return Some((requester, Answer::NotFound));
        };
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.fetches.insert(ticket, (requester, member.world));
        self.send(member.world, host, DynamicOrder::Fetch { ticket, member });
        None
    }

    fn answer(&mut self, requester: Requester, answer: Answer, worlds: &Worlds) {
        let layout = |number| Some(Layout::new(number, &worlds.get_running(number)?.spec));
        let layouts = requester
            .unknown_worlds
            .into_iter()
            .filter_map(layout)
            .collect();
        let tag = requester.tag;
        self.send(
            requester.world,
            requester.host,
            DynamicOrder::Answer {
                tag,
                answer,
                layouts,
            },
        );
    }

    fn send(&mut self, world: u32, host: HostId, order: DynamicOrder) {
        self.orders
            .push_back((world, host, Order::Dynamic(Box::new(order))));
    }
}

/// The hosts on which `members` run. `None` if one of them does not exist.
fn hosts_of(worlds: &Worlds, members: &[Member]) -> Option<BTreeSet<HostId>> {
    let mut hosts = BTreeSet::new();
    for member in members {
        let world = worlds.get_running(member.world)?;
        match member.rank {
            Some(rank) => hosts.extend([world.host_of(rank)?]),
            None => hosts.extend(world.spec.host_ids()),
        }
    }
    Some(hosts)
}
