//! What a launch does for programs that have a binding of their own.

use rankrun_pinning::BindRequest;
use rankrun_tree::protocol::HostId;

use super::{Failures, Launch, Purpose};
use crate::Job;
use crate::placement::{Host, Placement, PlacementRequest};

impl Job {
    /// The binding of the program at `index`: its own, or else the job's.
    pub(super) fn pinning_of(&self, index: usize) -> &BindRequest {
        let own = self.programs[index].pinning.as_ref();
        own.unwrap_or(&self.pinning)
    }

    /// Whether any program has a binding of its own.
    pub(super) fn binds_by_program(&self) -> bool {
        self.programs.iter().any(|it| it.pinning.is_some())
    }

    /// The job's `request`, with each program's own binding for its ranks in `placement`.
    pub(super) fn with_program_bindings(
        &self,
        request: BindRequest,
        placement: &Placement,
    ) -> BindRequest {
        if !self.binds_by_program() {
            return request;
        }
        let runs = placement.runs.iter();
        request.with_programs(runs.map(|run| (run.count, self.pinning_of(run.part as usize))))
    }

    /// The parts of `request` whose ranks fill each host under a binding of their own, such as two
    /// for each socket, each with the request for which hosts count them.
    pub(super) fn parts_to_count(
        &self,
        request: &PlacementRequest,
        pinning: &BindRequest,
    ) -> Vec<(usize, BindRequest)> {
        let parts = self.programs.iter().enumerate();
        let parts = parts.filter(|&(index, _)| request.distribution_of(index).fill_hosts);
        let own = parts.filter_map(|(index, program)| Some((index, program.pinning.as_ref()?)));
        own.map(|(index, own)| (index, pinning.clone().with_programs([(1, own)])))
            .collect()
    }
}

impl Launch {
    /// Asks the hosts how many ranks fill them, for each program to which that matters.
    pub(super) async fn count_for_programs(
        &mut self,
        request: &mut PlacementRequest,
        hosts: &[Host],
        ids: &[Option<HostId>],
        purpose: Purpose,
    ) -> Result<(), Failures> {
        for (index, pinning) in self.job.parts_to_count(request, &self.pinning) {
            let counted = self.count_cores(&pinning, hosts, ids, purpose).await?;
            request.parts[index].cores =
                self.cores_to_assume(&pinning, &counted.by_host, purpose)?;
        }
        Ok(())
    }
}
