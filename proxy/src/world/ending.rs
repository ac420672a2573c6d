//! Ends a world's processes as the launcher orders, and waits until they are gone.
//!
//! Orphans are found by reading `/proc`, so their end is polled for, at growing intervals.

use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_process::orphans::KILL_TIMEOUT;
use rankrun_tree::protocol::{Ending, HostError, Report, WaitFor};
use tokio::time::Instant;

use super::{Ranks, Stage, World};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How far the ending of a world's processes has got.
pub(super) struct Teardown {
    /// The launcher's latest [`Order::End`](rankrun_tree::protocol::Order::End).
    ending: Option<Ending>,
    /// The latest signal that asks the ranks to end, and whether a scheduler has sent it to them.
    termination: Option<(Signal, bool)>,
    /// When [`World::poll_processes`] is due.
    pub(super) next_poll: Option<Instant>,
    poll_interval: Duration,
    /// When to give up on processes that survive SIGKILL.
    kill_deadline: Option<Instant>,
}

impl Default for Teardown {
    fn default() -> Self {
        Self {
            ending: None,
            termination: None,
            next_poll: None,
            poll_interval: MIN_POLL_INTERVAL,
            kill_deadline: None,
        }
    }
}

impl<R: Ranks> World<R> {
    /// Starts no more ranks, and sends `signal` to those that run.
    pub(super) fn terminate(&mut self, signal: Signal) {
        self.ranks.cancel_start(signal);
        self.standing_signal = Some(signal);
        let is_delivered = self.witness.take(signal as i32);
        self.teardown.termination = Some((signal, is_delivered));
        let is_due = |pid: &Pid| signal == Signal::SIGKILL || !self.monitor.is_tracing(*pid);
        self.send_termination(&Vec::from_iter(self.local_ranks.pids().filter(is_due)));
    }

    /// Sends the ranks whose stacks were taken the signal that [`Self::terminate`] held back.
    pub(super) fn end_tracing(&mut self) {
        let traced = self.monitor.end_tracing();
        let pids = self.local_ranks.pids().filter(|pid| traced.contains(pid));
        self.send_termination(&Vec::from_iter(pids));
    }

    fn send_termination(&mut self, pids: &[Pid]) {
        let Some((signal, is_delivered)) = self.teardown.termination else {
            return;
        };
        if !is_delivered {
            pids.iter().for_each(|&pid| self.ranks.signal(pid, signal));
        }
        if signal != Signal::SIGKILL {
            self.ranks.note_signalled(pids.iter().copied());
            // A stopped rank cannot handle the signal until it is continued.
            (pids.iter()).for_each(|&pid| self.ranks.signal(pid, Signal::SIGCONT));
        }
    }

    pub(super) fn end(&mut self, ending: Ending) -> Result<(), HostError> {
        let before = self.teardown.ending.replace(ending);
        if ending.wait_for == WaitFor::Nothing {
            self.terminate(Signal::SIGKILL);
            self.teardown
                .kill_deadline
                .get_or_insert(Instant::now() + KILL_TIMEOUT);
            let was_waiting = before.is_some_and(|before| before.wait_for == WaitFor::Leftovers);
            if was_waiting && self.stage == Stage::Orphans {
                let killed = self.ranks.end_orphans(Some(ending));
                self.reporter
                    .send(Report::LeftoversKilled(self.reporter.host, killed));
            }
        }
        self.teardown.poll_interval = MIN_POLL_INTERVAL;
        self.poll_processes()
    }

    /// Moves on to [`Stage::Draining`] if the world's processes are gone, or schedules the next poll.
    pub(super) fn poll_processes(&mut self) -> Result<(), HostError> {
        if self.stage == Stage::Orphans && self.teardown.ending.is_none() && self.keep_pmix() {
            return Ok(());
        }
        let teardown = &mut self.teardown;
        let mut remaining = match self.stage {
            Stage::Running => vec!["a rank".into()],
            Stage::Orphans => self.ranks.end_orphans(teardown.ending),
            Stage::Draining => Vec::new(),
        };
        let now = Instant::now();
        if remaining.is_empty()
            || teardown
                .kill_deadline
                .is_some_and(|deadline| now >= deadline)
        {
            (self.stage, teardown.next_poll) = (Stage::Draining, None);
            remaining.dedup();
            return match remaining.is_empty() {
                true => Ok(()),
                false => Err(HostError::Unkillable(remaining)),
            };
        }
        // Orphans are left alone until the launcher orders an end, so there is no need to poll yet.
        teardown.next_poll = teardown.ending.map(|_| now + teardown.poll_interval);
        teardown.poll_interval = (teardown.poll_interval * 2).min(MAX_POLL_INTERVAL);
        Ok(())
    }
}
