//! What a pool reports of its launches: an event at the start and end of each, and a summary.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::format::format_duration;

/// The start or end of a launch in a pool; see [`PoolBuilder::on_event`](crate::PoolBuilder::on_event).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PoolEvent {
    /// Its ranks are about to start. A launch that fails before that has no such event.
    Started(PoolLaunch),
    /// It has ended.
    Finished(FinishedLaunch),
}

/// One launch of a pool, from this process or another.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PoolLaunch {
    /// Tells it from the pool's other launches. The numbers rise, with gaps.
    pub number: u32,
    /// Its [programs and arguments](crate::Job::command_line).
    pub command: String,
    /// How many ranks it started with. 0 if it never started.
    pub ranks: u32,
    /// The hosts of those ranks.
    pub hosts: Vec<String>,
    /// How many of the pool's slots it was given.
    pub slots: u32,
    /// From its arrival until its start, or until its end if it never started.
    pub waited: Duration,
}

/// A launch of a pool that has ended. It displays as one line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FinishedLaunch {
    /// Which it was.
    pub launch: PoolLaunch,
    /// From its start to its end.
    pub run_time: Duration,
    /// Its exit status. `None` if its process was killed, and so could not report one.
    pub status: Option<u8>,
    /// The message of its first failure. `None` if it succeeded.
    pub failure: Option<String>,
}

/// The launches of a pool so far, and how full they kept it. It displays as one message of several
/// lines.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PoolSummary {
    /// How many launches have succeeded.
    pub succeeded: u64,
    /// How many have failed.
    pub failed: u64,
    /// How many still run or wait.
    pub unfinished: u64,
    /// The first [`MAX_FAILURES`](Self::MAX_FAILURES) that failed.
    pub failures: Vec<FinishedLaunch>,
    /// The pool's slots, with those of lost hosts.
    pub slots: u32,
    /// Since all the pool's hosts answered.
    pub wall_time: Duration,
    /// For how long slots were held, summed over the slots.
    pub slot_time: Duration,
}

impl PoolSummary {
    /// How many failed launches a summary lists, which bounds a pool's memory.
    pub const MAX_FAILURES: usize = 100;

    /// How many launches the pool has had.
    pub fn launches(&self) -> u64 {
        self.succeeded + self.failed + self.unfinished
    }

    /// The part of the slots that was held on average, from 0.0 to 1.0.
    pub fn utilization(&self) -> f64 {
        let available = self.wall_time.as_secs_f64() * f64::from(self.slots);
        self.slot_time.as_secs_f64() / available.max(f64::MIN_POSITIVE)
    }
}

impl Display for FinishedLaunch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let result = self.failure.as_deref().unwrap_or("succeeded");
        write!(f, "{}: {result}", self.launch.command)
    }
}

impl Display for PoolSummary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plural = if self.launches() == 1 { "" } else { "es" };
        write!(
            f,
            "summary of {} launch{plural}: {} succeeded, {} failed",
            self.launches(),
            self.succeeded,
            self.failed
        )?;
        if self.unfinished > 0 {
            write!(f, ", {} unfinished", self.unfinished)?;
        }
        write!(f, "\n  wall time  {}", format_duration(self.wall_time))?;
        let (slots, percent) = (self.slots, self.utilization() * 100.0);
        write!(f, "\n  slots      {slots}, {percent:.0}% full on average")?;
        for failed in &self.failures {
            write!(f, "\n  failed     {failed}")?;
        }
        match self.failed.saturating_sub(self.failures.len() as u64) {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more failed, which are not listed"),
        }
    }
}
