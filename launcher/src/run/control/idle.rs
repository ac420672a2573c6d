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
    /// Whether output that the hosts have already sent waits for its reader. An end would drop it.
    is_reader_behind: bool,
}

impl Control {
    /// When the launch counts as hung, unless a host reports a write first.
    pub(super) fn idle_deadline(&self) -> Option<Duration> {
        self.rules.idle_timeout?;
        let is_silent = self.idle.active.is_empty() && !self.idle.is_reader_behind;
        (self.stage == Stage::Running && is_silent).then_some(self.idle.earliest)
    }

    pub(crate) fn note_reader(&mut self, is_behind: bool) {
        self.idle.is_reader_behind = is_behind;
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

    /// `host` has no ranks of `world` any more. It may have written until now, so the others get a
    /// whole timeout.
    pub(super) fn stop_timing_host(&mut self, world: u32, host: HostId, now: Duration) {
        self.idle.active.remove(&(world, host));
        self.restart_idle_timeout(now);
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
            Report::Started(host, ..) | Report::Exited(host, _) if has_ended(host) => {
                self.stop_timing_host(number, host, now);
            }
            Report::RanksEnded => active.retain(|&(world, _)| world != number),
            _ => {}
        }
    }
}
