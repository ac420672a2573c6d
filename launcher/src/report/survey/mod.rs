//! Reports on a job's ranks: their current state, a stall, and the summary of resource use.

mod stacks;
mod stall;
mod status;
mod summary;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rankrun_tree::protocol::{Activity, Phase, RankView};

pub use self::stall::{Stall, StallReason};
pub use self::summary::{StartupTimes, Summary};
use crate::hosts::fold;
use crate::report::outcome::name_ranks;

/// The ranks of a job at one moment; see [`Controller::survey`](crate::Controller::survey).
///
/// It displays as a table in which similar ranks share a row, followed by any stack traces.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Survey {
    /// The running ranks, sorted by world and rank.
    pub ranks: Vec<RankStatus>,
    /// The hosts that have ranks and did not answer in time.
    pub silent: Vec<String>,
    /// How long the launch has run. Time spent stopped does not count.
    pub elapsed: Duration,
}

/// One rank of a [`Survey`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RankStatus {
    /// The rank's world.
    pub world: u32,
    /// The rank's host.
    pub host: Arc<str>,
    /// The rank's state, as its proxy sampled it.
    pub view: RankView,
}

/// Ranks of one world that a report shows together. Never empty.
struct RankGroup<'a>(Vec<&'a RankStatus>);

impl<'a> RankGroup<'a> {
    /// Sorts `ranks` into groups of one world and one `key`, the group with the lowest rank first.
    fn by<K: Ord>(
        ranks: impl IntoIterator<Item = &'a RankStatus>,
        key: impl Fn(&'a RankStatus) -> K,
    ) -> Vec<Self> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for rank in ranks {
            groups
                .entry((rank.world, key(rank)))
                .or_default()
                .push(rank);
        }
        let mut groups: Vec<_> = groups.into_values().map(Self).collect();
        groups.sort_by_key(|group| (group.first().world, group.first().view.rank));
        groups
    }

    fn first(&self) -> &'a RankStatus {
        self.0[0]
    }

    /// Such as "ranks 0-3".
    fn ranks(&self) -> String {
        let numbers: Vec<_> = self.0.iter().map(|rank| rank.view.rank).collect();
        name_ranks(self.first().world, &numbers)
    }

    /// Such as "ranks 0-3 on n[1-2]".
    fn name(&self) -> String {
        format!("{} on {}", self.ranks(), self.hosts())
    }

    fn hosts(&self) -> String {
        fold(self.0.iter().map(|rank| &rank.host))
    }

    /// Formats the range of `value` as "MIN to MAX", or as one value if both format the same.
    fn span(
        &self,
        value: impl Fn(&RankView) -> u64,
        format_value: impl Fn(u64) -> String,
    ) -> String {
        let values = || self.0.iter().map(|rank| value(&rank.view));
        let [least, greatest] =
            [values().min(), values().max()].map(|v| format_value(v.unwrap_or(0)));
        match least == greatest {
            true => least,
            false => format!("{least} to {greatest}"),
        }
    }

    fn cpu_use(&self) -> String {
        let percent = |view: &RankView| (view.process.cpu_use * 100.0).round() as u64;
        self.span(percent, |percent| format!("{percent}%"))
    }
}

/// A rank's PMI phase. PMI is initialized early in `MPI_Init`, so an "initialized" rank may still
/// be inside that call.
fn phase_name(view: &RankView) -> &'static str {
    match view.phase {
        _ if view.in_fence => "in a fence",
        _ if view.process.pid == 0 => "not started yet",
        Phase::BeforeInit => "not yet in init",
        Phase::Initialized => "initialized",
        Phase::Finalized => "finalized",
    }
}

fn activity_name(activity: Activity) -> &'static str {
    match activity {
        Activity::Running => "running",
        Activity::Sleeping => "sleeping",
        Activity::Stopped => "stopped",
        Activity::Blocked => "blocked on I/O",
        _ => "not seen",
    }
}
