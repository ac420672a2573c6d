//! Lets a fault-tolerant launch go on without failed ranks and lost hosts, as ULFM needs.
//!
//! Only the ranks of a world that uses PMIx can be told of a failure, so only there is one
//! tolerated. It is reported as a notice, and sets the exit status only if no rank finalizes.

use std::collections::HashSet;
use std::time::Duration;

use rankrun_process::Status;
use rankrun_tree::protocol::dynamic::FailedRanks;
use rankrun_tree::protocol::{HostId, Phase};

use super::worlds::{WorldState, Worlds};
use super::{Control, ControlAction, Stage};
use crate::{Event, Failure, Notice, RankExit};

/// What a launch has gone on without.
#[derive(Default)]
pub(super) struct Tolerated {
    first: Option<Failure>,
    /// The last failure that was reported. All hosts behind one broken link have the same.
    last: Option<Failure>,
}

fn is_tolerant(world: &WorldState) -> bool {
    world.spec.pmix.is_fault_tolerant && world.wireup.uses_pmix
}

impl Worlds {
    /// The names of the hosts that the launch has gone on without.
    pub(crate) fn lost_hosts(&self) -> impl Iterator<Item = &str> {
        self.iter().flat_map(|(_, world)| {
            let names = world
                .wireup
                .lost_hosts
                .iter()
                .filter_map(|host| world.host_names.get(host));
            names.map(|name| &**name)
        })
    }
}

impl Control {
    /// Returns whether the launch goes on without this rank, which has not finalized.
    pub(super) fn tolerate_exit(&mut self, exit: &RankExit) -> bool {
        let is_tolerated =
            exit.phase == Phase::Initialized && is_tolerant(&self.worlds[exit.world]);
        if is_tolerated {
            self.report_tolerated(exit.failure(false));
            let secret = self.worlds[exit.world].spec.pmix.secret;
            self.actions
                .push_back(ControlAction::RanksFailed(FailedRanks {
                    namespace: secret.namespace(exit.world),
                    ranks: vec![exit.rank],
                    by_signal: matches!(exit.status, Status::Killed { .. }),
                }));
        }
        is_tolerated
    }

    /// Returns whether the launch goes on without this host.
    pub(super) fn tolerate_loss(&mut self, host: HostId, failure: &Failure, now: Duration) -> bool {
        let affected = self.worlds.open();
        let affected: Vec<_> = affected
            .filter(|&world| self.worlds[world].host_names.contains_key(&host))
            .collect();
        if !matches!(self.stage, Stage::Running | Stage::Finishing(_))
            || affected.is_empty()
            || !affected
                .iter()
                .all(|&world| is_tolerant(&self.worlds[world]))
        {
            return false;
        }
        for world in affected {
            if !self.worlds[world].wireup.lost_hosts.insert(host) {
                continue;
            }
            self.worlds[world].watch.note_lost(host);
            self.stop_timing_host(world, host, now);
            let exits = self.exits.iter().filter(|exit| exit.world == world);
            let ended: HashSet<_> = exits.map(|exit| exit.rank).collect();
            let spec = &self.worlds[world].spec;
            let runs = spec.numbered_runs();
            let ranks = runs
                .filter(|(_, run)| spec.hosts[run.host as usize].0 == host)
                .flat_map(|(first, run)| first..first + run.count)
                .filter(|rank| !ended.contains(rank));
            let failed = FailedRanks {
                namespace: spec.pmix.secret.namespace(world),
                ranks: ranks.collect(),
                by_signal: false,
            };
            self.actions.push_back(ControlAction::RanksFailed(failed));
            self.report_tolerated(failure.clone());
        }
        true
    }

    /// Call when all ranks have ended by themselves. A launch that no rank survived has failed.
    pub(super) fn fail_without_survivors(&mut self, now: Duration) {
        if let Some(failure) = self.tolerated.first.take()
            && !self.exits.iter().any(|exit| exit.phase == Phase::Finalized)
        {
            self.causes.add(failure, now);
        }
    }

    fn report_tolerated(&mut self, failure: Failure) {
        self.tolerated.first.get_or_insert_with(|| failure.clone());
        if self.tolerated.last.replace(failure.clone()).as_ref() != Some(&failure) {
            let notice = Notice::Tolerated(Box::new(failure));
            self.actions
                .push_back(ControlAction::Event(Event::Notice(notice)));
        }
    }
}
