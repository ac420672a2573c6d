//! Gives the [`RankMonitor`](crate::diagnose::monitor::RankMonitor) each rank's pid, PMI phase and
//! fence state, for surveys, periodic samples and exits.

use std::collections::HashSet;

use super::{Ranks, World};
use crate::ranks::local_ranks::RankProcess;
use rankrun_process::Status;
use rankrun_tree::protocol::{Depth, HostError, HostSurvey, Phase, RankView, Report};

impl<R: Ranks> World<R> {
    pub(super) fn survey(&mut self, id: u32, depth: Depth) {
        let survey = HostSurvey {
            id,
            has_puts: self.ranks.with_pmi(|server| server.has_puts()),
            ranks: self.views(),
        };
        self.monitor.answer(survey, depth);
    }

    pub(super) fn sample_ranks(&mut self) -> Result<(), HostError> {
        let ranks = self.views();
        // On a single host, MPICH 5 waits for the other ranks in shared memory, and in no fence.
        if self.monitor.has_missed_init()
            && ranks.iter().any(|rank| rank.phase == Phase::Initialized)
        {
            self.reporter.send(Report::FenceEntered);
        }
        self.monitor.sample_periodically(ranks);
        Ok(())
    }

    pub(super) fn count_idle_time(&mut self) -> Result<(), HostError> {
        let has_written = std::mem::take(&mut self.outputs.has_read);
        let is_held = self.standing_signal.is_some()
            || self.outputs.awaits_reader()
            || self.may_await_user()
            || !has_written && self.monitor.was_in_debugger(self.local_ranks.pids());
        self.idle.tick(has_written, is_held);
        Ok(())
    }

    /// Reports what is known of an exit that rankrun did not cause. `rank` still has its pid.
    pub(super) fn explain_exit(&mut self, rank: RankProcess, status: Status) {
        if rank.pid.is_some() && self.standing_signal.is_none() {
            let view = self.view(rank);
            self.monitor.handle_exit(view, status);
        }
    }

    fn views(&mut self) -> Vec<RankView> {
        // Loading a program can hang, and such a rank is then the one that the others wait for.
        let started = self.startup.as_ref().map(|startup| &startup.started);
        let started: Option<HashSet<_>> =
            started.map(|all| all.iter().map(|&(rank, _)| rank).collect());
        let is_starting = |rank: &RankProcess| {
            started
                .as_ref()
                .is_some_and(|all| !all.contains(&rank.number))
        };
        let mut ranks = self.local_ranks.ranks.clone();
        ranks.retain(|rank| rank.pid.is_some() || is_starting(rank));
        ranks.into_iter().map(|rank| self.view(rank)).collect()
    }

    /// libpmix reports a fence only once all local ranks are in it.
    fn view(&mut self, rank: RankProcess) -> RankView {
        let in_pmix_fence = self.pmix.as_ref().is_some_and(|pmix| pmix.in_fence());
        rank.view(in_pmix_fence || self.ranks.with_pmi(|server| server.in_fence(rank.number)))
    }
}
