//! Measures for how long a world's ranks on this host have written nothing.
//!
//! The launcher is told only when the host passes the idle timeout, and when it writes again. Time is
//! counted in ticks, so a stop of the proxy itself, however long, counts as one tick.

use std::time::Duration;

use tokio::time::Instant;

use crate::reporter::ReportSender;
use rankrun_tree::protocol::Report;

/// How many ticks make a timeout, as far as the bounds on a tick allow.
const TICKS: u32 = 20;
const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_TICK: Duration = Duration::from_secs(1);

pub(crate) struct IdleTimer {
    reporter: ReportSender,
    timeout: Duration,
    idle: Duration,
    /// When [`tick`](Self::tick) is due. `None` in a job with no idle timeout.
    pub(crate) next_tick: Option<Instant>,
}

impl IdleTimer {
    pub(crate) fn new(reporter: ReportSender, timeout: Option<Duration>) -> Self {
        let mut timer = Self {
            reporter,
            timeout: timeout.unwrap_or_default(),
            idle: Duration::ZERO,
            next_tick: None,
        };
        if timeout.is_some() {
            timer.schedule();
            timer.report();
        }
        timer
    }

    /// `has_written` covers the time since the last tick. `is_held` says that the ranks are stopped,
    /// that their reader is behind, or that one may be waiting for the user.
    pub(crate) fn tick(&mut self, has_written: bool, is_held: bool) {
        let was_idle = self.is_idle();
        if has_written {
            self.idle = Duration::ZERO;
        } else if !is_held {
            self.idle += self.period();
        }
        if self.is_idle() != was_idle {
            self.report();
        }
        self.schedule();
    }

    /// One tick more than the timeout, since another host may take that long to report a write.
    fn is_idle(&self) -> bool {
        self.idle >= self.timeout.saturating_add(self.period())
    }

    fn period(&self) -> Duration {
        (self.timeout / TICKS).clamp(MIN_TICK, MAX_TICK)
    }

    fn schedule(&mut self) {
        self.next_tick = Some(Instant::now() + self.period());
    }

    fn report(&self) {
        let report = Report::Idle(self.reporter.host, self.is_idle());
        self.reporter.send(report);
    }
}
