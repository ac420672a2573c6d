//! Finds the hosts and slots of a pool that is starting.

use std::collections::BTreeMap;

use rankrun_tree::protocol::CallerContext;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Failures, Launch, Prepared, Purpose};
use crate::pinning::OversubscribedHosts;
use crate::session::SessionClient;
use crate::session::pool_hosts::{PoolHost, PoolHosts, enclosing_job, fingerprint};
use crate::{Event, Failure, Job, Notice};

/// Starts a proxy wherever `job` would run, and gives each host a slot for each rank it would get.
pub(crate) async fn find_pool_hosts(
    job: Job,
    session: SessionClient,
    events: UnboundedSender<Event>,
) -> Result<PoolHosts, Failure> {
    let mut launch = Launch::new(job, session, unbounded_channel(), events);
    launch.pool_hosts().await.map_err(Failures::into_first)
}

impl Launch {
    async fn pool_hosts(&mut self) -> Result<PoolHosts, Failures> {
        let prepared = self.prepare(Purpose::Run).await?;
        let Prepared { placement, ids, .. } = &prepared;
        let cores = self
            .count_cores(&self.pinning.clone(), &placement.hosts, ids, Purpose::Run)
            .await?
            .by_host;
        let slots = placement.ranks_by_host();
        let mut loads = slots.iter().zip(&cores);
        if loads.any(|(&slots, cores)| cores.is_some_and(|cores| slots > cores)) {
            self.warn_of_shared_cores(&prepared).await?;
        }

        let mut hosts = BTreeMap::new();
        for (index, slots) in slots.into_iter().enumerate() {
            let Some((id, cores)) = ids[index].zip(cores[index]) else {
                continue;
            };
            // The launcher's host may be listed under two names.
            let listed = hosts.entry(id).or_insert_with(|| PoolHost {
                host: placement.hosts[index].clone(),
                is_local: self.local_host == Some(id),
                slots: 0,
                cores,
            });
            listed.slots += slots;
        }
        let job = &self.job;
        Ok(PoolHosts {
            hosts,
            is_listed: self.pinning.host_list || job.allocation.is_some(),
            allocation: job.allocation.as_ref().map(fingerprint),
            outer_job: enclosing_job(job),
            caller_context: CallerContext::here(),
            link_timeout: job.launcher.link_timeout,
            virtual_hosts: job.virtual_hosts.clone(),
        })
    }

    /// Warns once for the whole pool. Its launches, which each hold a part of a host, do not warn.
    async fn warn_of_shared_cores(&mut self, prepared: &Prepared) -> Result<(), Failure> {
        let Prepared { placement, ids, .. } = prepared;
        let spec = self.describe(placement, ids)?;
        let plans = self
            .ask_for_plans(&placement.hosts, ids, spec)
            .await?
            .by_host;
        let plans = (placement.hosts.iter().zip(&plans))
            .filter_map(|(host, plan)| Some((host.name.as_str(), plan.as_ref()?)));
        if let Some(oversubscribed) = OversubscribedHosts::gather(plans) {
            self.notify(Notice::OversubscribedHosts(oversubscribed));
        }
        Ok(())
    }
}
