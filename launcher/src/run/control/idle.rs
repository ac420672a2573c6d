//! Ends a launch in which no rank has written for the idle timeout.
//!
//! Each host times its own ranks, since it alone sees partial lines and the files that it writes.
//! The launch is hung once no host is active.

use std::collections::HashSet;
use std::time::Duration;

use rankrun_tree::protocol::{HostId, Report};

use super::{Control, Stage};
use crate::Failure;

#[derive(Default)]
pub(super) struct IdleWatch {
    /// The worlds and hosts whose ranks have written, or started, within the timeout.
    active: HashSet<(u32, HostId)>,
    /// When the timeout passes for the hosts that do not time themselves: those that have yet to open
    /// their world, and those whose ranks have ended.
    earliest: Duration,
}

impl Control {
    /// When the launch counts as hung, unless a host reports a write first.
    pub(super) fn idle_deadline(&self) -> Option<Duration> {
        self.rules.idle_timeout?;
        (self.stage == Stage::Running && self.idle.active.is_empty()).then_some(self.idle.earliest)
    }

    pub(super) fn end_if_idle(&mut self, now: Duration) {
        if let Some(timeout) = self.rules.idle_timeout
            && self.idle_deadline().is_some_and(|due| due <= now)
        {
            let failure = Failure::IdleTimeout(timeout);
            self.end_gracefully(failure, libc::SIGTERM, Duration::ZERO, now);
        }
    }

    /// Counts the timeout from `now`, for the hosts that do not time themselves.
    pub(crate) fn restart_idle_timeout(&mut self, now: Duration) {
        self.idle.earliest = now.saturating_add(self.rules.idle_timeout.unwrap_or_default());
    }

    /// Must follow [`Watch::observe`](super::Watch::observe), which counts each host's ranks.
    pub(super) fn observe_activity(&mut self, number: u32, report: &Report, now: Duration) {
        let Some(world) = self.rules.idle_timeout.and(self.worlds.get(number)) else {
            return;
        };
        let has_ended = |host| world.watch.have_ranks_ended(host);
        let active = &mut self.idle.active;
        match *report {
            Report::Idle(host, true) => _ = active.remove(&(number, host)),
            Report::Idle(host, false) if !has_ended(host) => _ = active.insert((number, host)),
            Report::Started(host, _) | Report::Exited(host, _) if has_ended(host) => {
                active.remove(&(number, host));
                self.restart_idle_timeout(now);
            }
            Report::RanksEnded => active.retain(|&(world, _)| world != number),
            _ => {}
        }
    }
}
