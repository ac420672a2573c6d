//! What moves a launch from one [`Stage`] to the next: signals, failures and the ends of ranks.

use std::time::Duration;

use rankrun_process::Status;
use rankrun_tree::protocol::{Ending, HostId, Order, RankEnd, WaitFor};

use super::wireup::Verdict;
use super::{Control, ControlAction, Stage};
use crate::session::HostState;
use crate::{Event, Failure, RankExit};

/// A scheduler signals the ranks and the launcher at about the same time. When a rank dies of such
/// a signal, the launcher waits this long for its own, so that the other ranks get their grace period.
const SIGNAL_LAG: Duration = Duration::from_millis(100);

impl Control {
    /// The launcher, or the proxy on `host`, got a signal that asks the launch to end.
    pub(crate) fn terminate(&mut self, signal: i32, host: Option<String>, now: Duration) {
        let delay = self.termination_delay(signal, host.is_none());
        let failure = Failure::Signalled { signal, host };
        self.end_requests.push(failure.clone());
        self.end_gracefully(failure, signal, delay, now);
    }

    /// Ends the launch at its owner's request: gracefully for a signal, and otherwise at once.
    pub(crate) fn end(&mut self, failure: Failure, now: Duration) {
        if let Failure::Signalled { signal, host } = failure {
            return self.terminate(signal, host, now);
        }
        self.end_requests.push(failure.clone());
        // A cancel during the grace period only cuts that short, and adds no failure.
        if std::mem::replace(&mut self.was_told_to_end, true) {
            self.kill(Ending::KILL);
        } else {
            self.fail(failure, now);
        }
    }

    /// Records a failure, and kills every rank at once.
    pub(crate) fn fail(&mut self, failure: Failure, now: Duration) {
        self.causes.add(failure, now);
        self.kill(Ending::KILL);
    }

    /// The session has ended, so no further report will come.
    pub(crate) fn handle_session_ended(&mut self, now: Duration) {
        self.fail(Failure::pool_ended(), now);
        self.worlds
            .iter_mut()
            .for_each(|(_, world)| world.is_done = true);
    }

    /// Fails the launch if a host of one of its open worlds is lost, unless it tolerates that.
    pub(crate) fn handle_host_change(&mut self, host: HostId, state: HostState, now: Duration) {
        let name = self.worlds.name_if_in_use(host);
        if let Some(failure) = name.and_then(|name| state.failure(name))
            && !self.tolerate_loss(host, &failure, now)
        {
            match self.stage {
                // The ranks on other hosts keep their grace period.
                Stage::Terminating(..) => self.causes.add(failure, now),
                _ => self.fail(failure, now),
            }
        }
    }

    pub(super) fn handle_exit(&mut self, number: u32, host: HostId, end: RankEnd, now: Duration) {
        let world = &self.worlds[number];
        let RankEnd {
            rank,
            status,
            phase,
            usage,
        } = end;
        let exit = RankExit {
            world: number,
            rank,
            host: world.host_name(host),
            status,
            phase,
            usage,
        };
        if self.stage == Stage::Running && !self.tolerate_exit(&exit) {
            let world = &mut self.worlds[number];
            let has_others = world.spec.world.size > 1 || number > 0;
            match (world.wireup.judge(&exit, &self.rules), status) {
                (Verdict::Fine, _) => {}
                (Verdict::Failed, _) => self.causes.add(exit.failure(false), now),
                (
                    Verdict::Fatal,
                    Status::Killed {
                        signal: libc::SIGTERM | libc::SIGINT | libc::SIGHUP,
                        ..
                    },
                ) => {
                    self.causes.add(exit.failure(has_others), now);
                    self.stage = Stage::KillPending(now + SIGNAL_LAG);
                }
                (Verdict::Fatal, _) => self.fail(exit.failure(has_others), now),
            }
        }
        self.actions
            .push_back(ControlAction::Event(Event::Exited(exit.clone())));
        self.exits.push(exit);
    }

    /// Ends the launch because of a rank that exited earlier, now that other ranks need it.
    pub(super) fn fail_for_missing_rank(&mut self, missed: Option<RankExit>, now: Duration) {
        if let Some(exit) = missed.filter(|_| self.stage == Stage::Running) {
            self.causes.escalate(exit.failure(false), now);
            self.kill(Ending::KILL);
        }
    }

    /// Ends the launch because ranks wait in a PMI group barrier for this rank, which has exited.
    pub(crate) fn fail_for_missed_barrier(&mut self, world: u32, rank: u32, now: Duration) {
        let missed = (self.exits.iter()).find(|exit| (exit.world, exit.rank) == (world, rank));
        self.fail_for_missing_rank(missed.cloned(), now);
    }

    /// The ranks get `signal` after `delay`, and then their grace period.
    pub(super) fn end_gracefully(
        &mut self,
        failure: Failure,
        signal: i32,
        delay: Duration,
        now: Duration,
    ) {
        self.was_told_to_end = true;
        match self.stage {
            Stage::Running | Stage::KillPending(_) | Stage::Finishing(_) => {
                self.watch
                    .handle_ending(&mut self.worlds, &failure, signal, now);
                self.stage =
                    Stage::Terminating(signal, (now + delay).saturating_add(self.rules.grace));
                self.trace_before_signal(&failure, now);
                self.causes.add(failure, now);
                self.hold_signal(
                    Order::Terminate(signal),
                    super::Recipient::Launcher,
                    delay,
                    now,
                );
                self.check_ranks_ended(now);
            }
            // Only output is left. Ending now may lose some, so the launch counts as failed.
            Stage::Killing if self.causes.is_empty() => self.causes.add(failure, now),
            Stage::Terminating(..) => self.stop_delaying_handlers(now),
            Stage::Killing => {}
        }
    }

    /// Once no world has ranks, tells the hosts what to do about the processes that are left.
    pub(super) fn check_ranks_ended(&mut self, now: Duration) {
        if self.worlds.running().next().is_some() {
            return;
        }
        let (wait_for, spare_daemons) = match self.stage {
            Stage::Running => {
                self.fail_without_survivors(now);
                self.stage = Stage::Finishing(now.saturating_add(self.rules.grace));
                (WaitFor::Leftovers, self.causes.is_empty())
            }
            Stage::Terminating(signal, _) => (WaitFor::Handlers(signal), false),
            Stage::KillPending(_) | Stage::Finishing(_) | Stage::Killing => return,
        };
        self.order_all(&Order::End(Ending {
            wait_for,
            spare_daemons,
        }));
    }

    pub(super) fn kill(&mut self, ending: Ending) {
        self.watch.stop_waiting_for_stalls(&mut self.worlds);
        self.held_signals.clear();
        if std::mem::replace(&mut self.stage, Stage::Killing) != Stage::Killing {
            self.order_all(&Order::End(ending));
        }
    }
}
