//! What the end of a rank or a world means for those that wait for it, in its launch and in others.

use rankrun_pmi::{Answer, Member, Namespace};
use rankrun_tree::protocol::dynamic::{DynamicOrder, FailedRanks, RankNotice};
use rankrun_tree::protocol::{RankEnd, WorldId};

use super::{BrokerNotice, RequestBroker};

impl RequestBroker {
    pub(super) fn handle_exit(&mut self, namespace: Namespace, end: RankEnd) {
        if let Some(world) = self.worlds.get_mut(namespace) {
            world.exits.push((end.rank, end.phase));
        }
        self.check_barriers(namespace);
    }

    /// Tells the launch if ranks of this world wait in a PMI group barrier for one that has exited.
    pub(super) fn check_barriers(&mut self, namespace: Namespace) {
        let Some(world) = self.worlds.get(namespace) else {
            return;
        };
        let missed = self.collectives.barriers().find_map(|barrier| {
            let mut exited = world.exits.iter().map(|&(rank, _)| rank);
            exited.find(|&rank| barrier.includes(namespace, rank))
        });
        if let Some(rank) = missed {
            self.tell(namespace, BrokerNotice::MissedBarrier { rank });
        }
    }

    /// Fails the fetches and collectives that wait for this world. The names that it published stay
    /// while its launch has other ranks.
    pub(super) fn handle_ranks_ended(&mut self, namespace: Namespace) {
        let Some(world) = (self.worlds.get_mut(namespace)).filter(|world| world.has_ranks) else {
            return;
        };
        world.has_ranks = false;
        let (id, has_several_hosts) = (world.id, world.spec.hosts.len() > 1);
        if !self.connections.is_empty() {
            let failed = FailedRanks {
                namespace,
                ranks: world.unfinished_ranks(),
                by_signal: false,
            };
            if !failed.ranks.is_empty() {
                self.announce_failure(failed, Vec::new());
            }
            self.connections.forget(namespace);
        }
        self.names.forget_waiters(namespace);
        self.fail_fetches(|target| target.namespace == namespace);
        let waiting = self.collectives.abandon(namespace);
        self.answer(waiting, Answer::NotFound);
        if !self.withdraw_names_if_last(namespace) && has_several_hosts {
            self.send(id, None, DynamicOrder::WorldEnded);
        }
    }

    pub(super) fn handle_done(&mut self, namespace: Namespace) {
        self.handle_ranks_ended(namespace);
        // PMIx's reports can come after the ranks have ended.
        self.names.forget_waiters(namespace);
        self.withdraw_names_if_last(namespace);
        self.worlds.remove(namespace);
    }

    /// Returns whether the world's launch has no rank left.
    fn withdraw_names_if_last(&mut self, Namespace { launch, .. }: Namespace) -> bool {
        let is_last = self.worlds.running_in(launch).next().is_none();
        if is_last {
            self.names.forget_launch(launch);
        }
        is_last
    }

    /// A launch goes on without these ranks. Tells all others, and lets nothing wait for them.
    pub(in crate::session) fn handle_failure(&mut self, failed: FailedRanks) {
        let namespace = failed.namespace;
        if let Some(world) = self.worlds.get_mut(namespace) {
            world.failed.extend(&failed.ranks);
        }
        let own = self.worlds.running_in(namespace.launch);
        let own = own.map(|world| world.id).collect();
        self.announce_failure(failed.clone(), own);
        self.fail_fetches(|target| {
            target.namespace == namespace
                && target.rank.is_some_and(|rank| failed.ranks.contains(&rank))
        });
        let servers = |members: &[Member]| self.worlds.servers_of(members);
        let results = self.collectives.handle_failure(servers);
        self.send_results(results);
    }

    /// Raises an event in `worlds`, and in the fault-tolerant worlds of other launches that are
    /// connected to the `failed` ranks. The launches of the other connected worlds must end.
    fn announce_failure(&mut self, failed: FailedRanks, mut worlds: Vec<WorldId>) {
        let dead = self.worlds.get(failed.namespace);
        let command = dead.and_then(|world| rankrun_pmi::printable(&world.command()));
        let command = command.unwrap_or_default();
        for partner in self.connections.partners(failed.namespace, &failed.ranks) {
            match self.worlds.get(partner) {
                Some(world) if world.spec.pmix.is_fault_tolerant => worlds.push(world.id),
                _ => self.tell(partner, BrokerNotice::PartnerFailed(command.clone())),
            }
        }
        for partner in self.connections.possible_partners(failed.namespace) {
            self.tell(
                partner,
                BrokerNotice::PossiblePartnerFailed(command.clone()),
            );
        }
        self.broadcast(RankNotice::Failed(failed), worlds);
    }

    fn fail_fetches(&mut self, is_gone: impl Fn(&Member) -> bool) {
        let fetches = self.fetches.extract_if(|_, (_, target)| is_gone(target));
        let waiting: Vec<_> = fetches.map(|(_, (requester, _))| requester).collect();
        self.answer(waiting, Answer::NotFound);
    }
}
