//! Takes the ranks' stacks when a time limit, the idle timeout or SIGTERM ends a launch, without
//! taking from their time to checkpoint.
//!
//! A rank with no handler dies of SIGTERM at once, so its stack must be read first. The hosts hold the
//! signal back from the ranks that they trace until all hosts are done, since one rank's death can
//! make the others fail. The grace period counts from then.
//!
//! After a SIGTERM from outside, a scheduler's SIGKILL may follow at a fixed time. A rank that handles
//! SIGTERM then gets it without delay, and is paused only if it outlasts its grace period.

use std::time::Duration;

use rankrun_tree::protocol::{Ending, Order};

use super::{Control, Stage};
use crate::Failure;

/// Which stacks a launch is taking, or has yet to take.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Tracing {
    #[default]
    None,
    BeforeSignal {
        spares_handlers: bool,
        /// The end of the grace period, had no stacks been taken.
        kill_due: Duration,
    },
    /// The ranks that handle SIGTERM are in their grace period.
    HandlersSpared,
    BeforeKill,
}

impl Control {
    /// Must follow the move to [`Stage::Terminating`], before any order is polled.
    pub(super) fn trace_before_signal(&mut self, why: &Failure, now: Duration) {
        if let Stage::Terminating(libc::SIGTERM, kill_due) = self.stage
            && self.rules.stacks
            && self.worlds.running().next().is_some()
        {
            let spares_handlers = matches!(why, Failure::Signalled { .. });
            self.tracing = Tracing::BeforeSignal {
                spares_handlers,
                kill_due,
            };
            self.trace(spares_handlers, now);
        }
    }

    /// The grace period is over.
    pub(super) fn trace_and_kill(&mut self, now: Duration) {
        if self.tracing == Tracing::HandlersSpared && self.worlds.running().next().is_some() {
            self.tracing = Tracing::BeforeKill;
            self.trace(false, now);
        } else {
            self.kill(Ending::KILL);
        }
    }

    /// A signal from outside has come while the launch is ending, so no handler may wait any longer.
    pub(super) fn stop_delaying_handlers(&mut self, now: Duration) {
        if let Tracing::BeforeSignal {
            spares_handlers: false,
            ..
        } = self.tracing
        {
            self.watch.give_up_on_stacks(&self.worlds, now);
            self.proceed_once_traced(now);
        }
    }

    /// Sends the signal that waited for the stacks, if they are complete or out of time.
    pub(super) fn proceed_once_traced(&mut self, now: Duration) {
        let Stage::Terminating(signal, _) = self.stage else {
            return;
        };
        match self.tracing {
            _ if self.watch.awaits_stacks() => {}
            Tracing::BeforeSignal {
                spares_handlers,
                kill_due,
            } => {
                self.tracing = match spares_handlers {
                    true => Tracing::HandlersSpared,
                    false => Tracing::None,
                };
                let due = kill_due.max(now.saturating_add(self.rules.grace));
                self.stage = Stage::Terminating(signal, due);
                self.order_all(&Order::EndTracing);
            }
            Tracing::BeforeKill => self.kill(Ending::KILL),
            Tracing::None | Tracing::HandlersSpared => {}
        }
    }

    /// The survey's own deadline takes the place of the stage's.
    fn trace(&mut self, spares_handlers: bool, now: Duration) {
        self.stage = Stage::Terminating(libc::SIGTERM, Duration::MAX);
        self.watch.take_stacks(&self.worlds, spares_handlers, now);
        self.proceed_once_traced(now);
    }
}
