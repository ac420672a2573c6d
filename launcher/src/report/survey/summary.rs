//! The time and memory that a finished job used, as `--summary` prints them.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::report::format::{format_duration, format_size};
use crate::report::outcome::name_ranks;
use crate::{Outcome, RankExit};

/// The time and memory that a job's ranks used. It displays as one message of several lines.
///
/// A rank's figures include the children that it waited for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// From the start of the launch to its end.
    pub wall_time: Duration,
    /// Where its start-up went.
    pub startup: StartupTimes,
    /// How many ranks are counted. Those on a lost host are not.
    pub ranks: usize,
    /// User and system time, of all ranks together.
    pub cpu_time: Duration,
    /// The sum of the ranks' peak resident sizes, in bytes.
    pub peak_memory: u64,
    /// The rank that used the least CPU time.
    pub idlest: RankExit,
    /// The rank that used the most CPU time.
    pub busiest: RankExit,
    /// The rank with the highest peak of memory.
    pub largest: RankExit,
}

/// How long the steps of a job's start-up took, as the launcher saw them. It displays as one line.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StartupTimes {
    /// Until every host had a proxy. A wait for a pool's slots is not included.
    pub reaching: Duration,
    /// Sending files to the hosts. `None` if the job stages none.
    pub staging: Option<Duration>,
    /// From the order to start the ranks until the first contacted PMI or PMIx. If none did, until all
    /// had started.
    pub loading: Duration,
    /// From that contact until all ranks had entered the first fence. `None` if they never did.
    pub first_fence: Option<Duration>,
}

impl Display for StartupTimes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let steps = [
            ("reaching the hosts", Some(self.reaching)),
            ("staging", self.staging),
            ("loading", Some(self.loading)),
            ("from first contact to the first fence", self.first_fence),
        ];
        let describe = |(step, time): (_, Option<Duration>)| {
            Some(format!("{:.3} s {step}", time?.as_secs_f64()))
        };
        let steps: Vec<_> = steps.into_iter().filter_map(describe).collect();
        f.write_str(&steps.join(", "))
    }
}

impl Outcome {
    /// The resources that the ranks used. `None` if no rank ran.
    pub fn summary(&self) -> Option<Summary> {
        let exits = || self.exits.iter();
        Some(Summary {
            wall_time: self.wall_time,
            startup: self.startup,
            ranks: self.exits.len(),
            cpu_time: exits().map(|exit| exit.usage.cpu_time).sum(),
            peak_memory: exits().map(|exit| exit.usage.peak_memory).sum(),
            idlest: exits().min_by_key(|exit| exit.usage.cpu_time)?.clone(),
            busiest: exits().max_by_key(|exit| exit.usage.cpu_time)?.clone(),
            largest: exits().max_by_key(|exit| exit.usage.peak_memory)?.clone(),
        })
    }
}

impl Summary {
    /// How far the busiest rank's CPU time is above the mean: 0.0 when all are even, 1.0 at twice.
    pub fn imbalance(&self) -> f64 {
        let mean = self.cpu_time.as_secs_f64() / self.ranks as f64;
        (self.busiest.usage.cpu_time.as_secs_f64() / mean - 1.0).max(0.0)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let who =
            |exit: &RankExit| format!("{} on {}", name_ranks(exit.world, &[exit.rank]), exit.host);
        let time_of =
            |exit: &RankExit| format!("{} ({})", format_duration(exit.usage.cpu_time), who(exit));
        let plural = if self.ranks == 1 { "" } else { "s" };
        writeln!(f, "summary of {} rank{plural}", self.ranks)?;
        writeln!(f, "  wall time    {}", format_duration(self.wall_time))?;
        writeln!(f, "  start-up     {}", self.startup)?;
        writeln!(
            f,
            "  CPU time     {} in all; from {} to {}",
            format_duration(self.cpu_time),
            time_of(&self.idlest),
            time_of(&self.busiest)
        )?;
        writeln!(
            f,
            "  peak memory  {} in all; at most {} ({})",
            format_size(self.peak_memory),
            format_size(self.largest.usage.peak_memory),
            who(&self.largest)
        )?;
        let percent = self.imbalance() * 100.0;
        write!(
            f,
            "  imbalance    {percent:.0}% (the busiest rank's CPU time above the mean)"
        )
    }
}
