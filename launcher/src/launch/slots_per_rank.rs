//! How much of a pool's host one rank needs: a slot, or more if it is to have several cores or a GPU.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rankrun_pinning::{Level, Policy};
use rankrun_tree::protocol::HostId;

use super::{Launch, spec};
use crate::Failure;
use crate::placement::{Placement, Run};
use crate::session::pool_hosts::PoolHosts;

/// What one rank of a job needs on the hosts of a pool.
pub(super) struct RankNeeds {
    pool_hosts: Arc<PoolHosts>,
    /// Whether the binding is laid out over whole hosts, as with a number of ranks for each socket.
    whole_hosts: bool,
    cores_per_rank: u32,
    /// The GPUs that a rank wants, and those that some hosts have.
    gpus: Option<(u32, HashMap<HostId, u32>)>,
}

impl RankNeeds {
    /// Into how many cells to cut the host `id`, and how many of them a rank needs.
    pub(super) fn on(&self, id: HostId) -> (u32, u32) {
        if self.whole_hosts {
            return (1, 1);
        }
        let host = &self.pool_hosts.hosts[&id];
        let (cells, for_gpus) = match &self.gpus {
            None => (host.slots, 1),
            Some((wanted, counts)) => {
                // A host that was not asked is taken to be like the one with the fewest GPUs.
                let count = counts
                    .get(&id)
                    .or(counts.values().min())
                    .map_or(1, |&count| count.max(1));
                let cells = count.min(host.slots);
                (cells, wanted.div_ceil(count / cells))
            }
        };
        let for_cores = match self.cores_per_rank {
            ..=1 => 1,
            cores => cores.saturating_mul(cells).div_ceil(host.cores.max(1)),
        };
        (cells, for_gpus.max(for_cores))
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
        let cores_per_rank = match &self.job.pinning.policy {
            Policy::Layout(layout) if layout.bind.level <= Level::Core => layout.bind.count,
            _ => 1,
        };
        // Ranks that may share a GPU each use their slot's, and need nothing more.
        let gpus = match self
            .job
            .pinning
            .gpus
            .as_ref()
            .filter(|gpus| !gpus.shared || gpus.per_rank > 1)
        {
            None => None,
            Some(gpus) => {
                let wanted = gpus.per_rank.max(1);
                let used = ids.iter().zip(placement.used_hosts());
                let used: Vec<_> = used
                    .filter_map(|(id, is_used)| id.filter(|_| is_used))
                    .collect();
                Some((wanted, self.count_gpus(pool_hosts, &used).await?))
            }
        };
        Ok(RankNeeds {
            pool_hosts: pool_hosts.clone(),
            whole_hosts: self.job.fill_hosts,
            cores_per_rank,
            gpus,
        })
    }

    /// How many GPUs these hosts would use for a rank in every slot. What a host grants depends on
    /// the job's environment, so the hosts are asked to plan such a job, with its GPUs shared.
    async fn count_gpus(
        &mut self,
        pool_hosts: &PoolHosts,
        ids: &[HostId],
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
        let mut pinning = rankrun_pinning::BindRequest {
            policy: Policy::Unbound,
            gpus: self.job.pinning.gpus.clone(),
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
