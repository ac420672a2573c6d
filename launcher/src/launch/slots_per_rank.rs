//! How much of a pool's host one rank needs: a slot, or more if it is to have several cores or a GPU.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rankrun_pinning::{BindRequest, GpuRequest, Level, Policy};
use rankrun_tree::protocol::HostId;

use super::{Launch, spec};
use crate::placement::{Placement, Run};
use crate::session::pool_hosts::PoolHosts;
use crate::{Failure, Job};

/// What the ranks of a job need on the hosts of a pool.
pub(super) struct RankNeeds {
    pool_hosts: Arc<PoolHosts>,
    /// By program.
    programs: Vec<RankNeed>,
    /// The GPUs that some hosts have, if a rank wants any.
    gpus: Option<HashMap<HostId, u32>>,
}

/// What one rank of a program needs.
#[derive(Clone, Copy, PartialEq)]
struct RankNeed {
    /// Whether the binding is laid out over whole hosts, as with a number of ranks for each socket.
    whole_hosts: bool,
    cores: u32,
    gpus: u32,
}

/// Ranks that may share a GPU each use their slot's, and need nothing more.
fn own_gpus(request: &BindRequest) -> Option<&GpuRequest> {
    let gpus = request.gpus.as_ref();
    gpus.filter(|gpus| !gpus.shared || gpus.per_rank > 1)
}

impl RankNeed {
    fn of_program(job: &Job, index: usize) -> Self {
        let (request, own) = (job.pinning_of(index), job.programs[index].distribution);
        Self {
            whole_hosts: own.map_or(job.fill_hosts, |own| own.fill_hosts),
            cores: match &request.policy {
                Policy::Layout(layout) if layout.bind.level <= Level::Core => layout.bind.count,
                _ => 1,
            },
            gpus: own_gpus(request).map_or(0, |gpus| gpus.per_rank.max(1)),
        }
    }
}

impl RankNeeds {
    /// Whether every program's ranks need the same.
    pub(super) fn are_alike(&self) -> bool {
        self.programs.iter().all(|need| *need == self.programs[0])
    }

    /// The slots and the cores of the host `id`.
    pub(super) fn size_of(&self, id: HostId) -> (u32, u32) {
        let host = &self.pool_hosts.hosts[&id];
        (host.slots, host.cores)
    }

    /// Into how many cells to cut the host `id`, and how many of them some ranks need together.
    /// `ranks` has pairs of a program and a number of its ranks.
    pub(super) fn on(&self, id: HostId, ranks: &[(u32, u32)]) -> (u32, u32) {
        if self.programs.iter().any(|need| need.whole_hosts) {
            return (1, 1);
        }
        let host = &self.pool_hosts.hosts[&id];
        // A host that was not asked is taken to be like the one with the fewest GPUs.
        let gpus = self.gpus.as_ref().map(|counts| {
            let count = counts.get(&id).or(counts.values().min());
            count.map_or(1, |&count| count.max(1))
        });
        let cells = gpus.map_or(host.slots, |gpus| gpus.min(host.slots));
        let sum = |of_rank: &dyn Fn(&RankNeed) -> u64| -> u64 {
            let each = ranks.iter().map(|&(program, count)| {
                u64::from(count).saturating_mul(of_rank(&self.programs[program as usize]))
            });
            each.fold(0, u64::saturating_add)
        };
        let (slots, cores) = (u64::from(host.slots), u64::from(host.cores.max(1)));
        let for_gpus =
            sum(&|need| need.gpus.into()).div_ceil((gpus.unwrap_or(cells) / cells).into());
        // In parts of a host that a slot and a core are both whole numbers of.
        let parts = sum(&|need| match need.cores {
            ..=1 => cores,
            wanted => u64::from(wanted) * slots,
        });
        let for_cores = parts.saturating_mul(cells.into()).div_ceil(slots * cores);
        (cells, for_gpus.max(for_cores).min(u32::MAX.into()) as u32)
    }
}

impl Launch {
    /// `ids` has the id of each of the placement's hosts that is in the pool.
    pub(super) async fn needs(
        &mut self,
        pool_hosts: &Arc<PoolHosts>,
        placement: &Placement,
        ids: &[Option<HostId>],
    ) -> Result<RankNeeds, Failure> {
        let (job, indices) = (self.job.clone(), 0..self.job.programs.len());
        let gpus = match indices
            .clone()
            .find_map(|index| own_gpus(job.pinning_of(index)))
        {
            None => None,
            Some(wanted) => {
                let used = ids.iter().zip(placement.used_hosts());
                let used: Vec<_> = used
                    .filter_map(|(id, is_used)| id.filter(|_| is_used))
                    .collect();
                Some(self.count_gpus(pool_hosts, &used, wanted).await?)
            }
        };
        Ok(RankNeeds {
            pool_hosts: pool_hosts.clone(),
            programs: indices
                .map(|index| RankNeed::of_program(&job, index))
                .collect(),
            gpus,
        })
    }

    /// How many GPUs these hosts would use for a rank in every slot. What a host grants depends on
    /// the job's environment, so the hosts are asked to plan such a job, with its GPUs shared.
    async fn count_gpus(
        &mut self,
        pool_hosts: &PoolHosts,
        ids: &[HostId],
        wanted: &GpuRequest,
    ) -> Result<HashMap<HostId, u32>, Failure> {
        let hosts = || ids.iter().map(|id| &pool_hosts.hosts[id]);
        let runs = (0..).zip(hosts()).map(|(index, host)| Run {
            host: index,
            part: 0,
            count: host.slots,
        });
        let placement = Placement {
            hosts: hosts().map(|host| host.host.clone()).collect(),
            runs: runs.collect(),
        };
        let asked: Vec<_> = ids.iter().copied().map(Some).collect();
        let mut pinning = BindRequest {
            policy: Policy::Unbound,
            gpus: Some(wanted.clone()),
            ..Default::default()
        };
        pinning.gpus.iter_mut().for_each(|gpus| gpus.shared = true);
        let pinning = spec::with_host_source(&self.job, pinning);
        let spec = spec::describe(&self.job, pinning, &placement, &asked)?;
        // Refusals are ignored here: such a host refuses the real world too, and says why then.
        let plans = self
            .ask_for_plans(&placement.hosts, &asked, spec)
            .await?
            .by_host;
        let counts = ids.iter().zip(plans).filter_map(|(&id, plan)| {
            let gpus: HashSet<_> = plan?.ranks.into_iter().flat_map(|rank| rank.gpus).collect();
            Some((id, gpus.len() as u32))
        });
        Ok(counts.collect())
    }
}
