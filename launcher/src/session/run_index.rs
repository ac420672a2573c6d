//! Finds a rank's run in a world's description by binary search. A cyclic placement has a run for each rank.

use std::cell::OnceCell;

use rankrun_tree::protocol::{HostId, Run, WorldSpec};

/// The first rank of each run of one description, computed at the first use.
#[derive(Default)]
pub(crate) struct RunIndex(OnceCell<Vec<u32>>);

impl RunIndex {
    /// The run of `rank`, or `None` if the world has no such rank.
    pub(crate) fn run_of<'a>(&self, spec: &'a WorldSpec, rank: u32) -> Option<&'a Run> {
        let starts = || spec.numbered_runs().map(|(first, _)| first).collect();
        let starts = self.0.get_or_init(starts);
        let run = starts.partition_point(|&first| first <= rank);
        let run = spec.runs.get(run.checked_sub(1)?)?;
        (rank < spec.world.size).then_some(run)
    }

    pub(crate) fn host_of(&self, spec: &WorldSpec, rank: u32) -> Option<HostId> {
        Some(spec.hosts.get(self.run_of(spec, rank)?.host as usize)?.0)
    }
}
