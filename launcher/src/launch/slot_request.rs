//! How a launch gets its slots in a pool that it shares.
//!
//! It is first placed as it would be outside, with the pool's hosts as the default. If those slots
//! are busy, its ranks may move to other hosts of its list, provided that the list has more slots
//! than it needs. A job that asks for an exact layout keeps it, and waits.
//!
//! If its programs differ in what a rank needs or in how ranks are spread, all the ranks of a host
//! ask as one, and move only together.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use rankrun_pinning::Policy;
use rankrun_process::clock::Clock;
use rankrun_tree::protocol::HostId;

use super::Launch;
use super::reach::local_hosts;
use super::slots_per_rank::RankNeeds;
use crate::hosts::{Entry, HostList};
use crate::placement;
use crate::placement::{Host, PartRequest, Placement, PlacementRequest};
use crate::session::pool_hosts::{PoolHost, PoolHosts, fingerprint, holds_no_slots};
use crate::session::slots::{Grant, HostRequest, RelocationPolicy, SlotAnswer, SlotRequest};
use crate::session::{FromSession, ToSession};
use crate::{Failure, Job, Notice};

/// How long a launch waits for slots before it says so.
const LONG_WAIT: Duration = Duration::from_secs(10);

impl Launch {
    /// The job's placement request. In a pool, a job that names no hosts gets the pool's.
    pub(super) fn request_with_pool_hosts(&mut self) -> PlacementRequest {
        let mut request = self.placement_request(&self.job);
        if let Some(pool_hosts) = self.session.pool_hosts.as_deref()
            && uses_hosts_of(pool_hosts, &self.job)
        {
            self.pinning.host_list |= pool_hosts.is_listed;
            request.hosts = Some(host_list(pool_hosts, &self.job));
        }
        request
    }

    /// Waits for the job's turn, and moves `placement` to the slots that it gets. `request` is what
    /// it was made from, or `None` if the placement is fixed.
    pub(super) async fn take_slots(
        &mut self,
        mut request: Option<PlacementRequest>,
        mut placement: Placement,
    ) -> Result<Placement, Failure> {
        let Some(pool_hosts) = self.session.pool_hosts.clone() else {
            return Ok(placement);
        };
        let holds_no_slots = holds_no_slots(&self.job, pool_hosts.outer_job);
        let mut retries_hosts = false;
        loop {
            let is_local = local_hosts(&self.job, &placement.hosts);
            let ids = pool_hosts.find(placement.hosts.iter().zip(is_local));
            let mut moves_hosts = false;
            let wanted = match holds_no_slots {
                true => None,
                false => {
                    let needs = self.needs(&pool_hosts, &placement, &ids).await?;
                    moves_hosts = moves_whole_hosts(&self.job, &needs);
                    Some(slot_request(
                        &self.job,
                        &needs,
                        request.as_ref(),
                        &placement,
                        &ids,
                        retries_hosts,
                    ))
                }
            };
            let down = match self.await_answer(wanted, placement.size()).await? {
                SlotAnswer::Down(down) => down,
                SlotAnswer::Granted(grants) => {
                    self.keep_shares(&pool_hosts, &grants);
                    if moves_hosts {
                        move_whole_hosts(&mut placement, &ids, &grants);
                        return Ok(placement);
                    }
                    return moved(placement, &ids, &grants, request.as_ref())
                        .map_err(Failure::from);
                }
            };
            let is_down = |id: &Option<HostId>| id.is_some_and(|id| down.contains(&id));
            match &mut request {
                // The job left the choice of hosts to the pool, so it does without those that are down.
                Some(request)
                    if uses_hosts_of(&pool_hosts, &self.job)
                        && ids.iter().any(is_down)
                        && !ids.iter().all(is_down)
                        && request
                            .parts
                            .iter()
                            .all(|part| part.hosts.is_none() && part.cores.is_empty()) =>
                {
                    let lost = down
                        .iter()
                        .filter_map(|id| pool_hosts.hosts.get(id)?.entry());
                    request.exclude.extend(lost);
                    let cores = ids.iter().filter(|id| !is_down(id));
                    let cores = cores.flatten().map(|id| pool_hosts.hosts[id].cores);
                    placement = request.place(&cores.collect::<Vec<_>>())?;
                }
                _ if holds_no_slots => return Ok(placement),
                _ => retries_hosts = true,
            }
        }
    }

    /// As [`take_slots`](Self::take_slots), for a job with spare hosts. On each spare it holds
    /// the slots to replace any one host. If it moves, every host's ranks move together.
    pub(super) async fn take_slots_with_spares(
        &mut self,
        request: &PlacementRequest,
        placement: &mut Placement,
    ) -> Result<(), Failure> {
        let pool_hosts = self.session.pool_hosts.clone();
        let Some(pool_hosts) = pool_hosts.filter(|pool| !holds_no_slots(&self.job, pool.outer_job))
        else {
            return Ok(());
        };
        let most = placement.ranks_by_host().into_iter().max().unwrap_or(1);
        let mut all = placement.clone();
        for spare in &self.spares.hosts {
            all.runs.push(placement::Run {
                host: all.hosts.len() as u32,
                part: 0,
                count: most,
            });
            all.hosts.push(spare.clone());
        }
        let is_local = local_hosts(&self.job, &all.hosts);
        let ids = pool_hosts.find(all.hosts.iter().zip(is_local));
        let needs = self.needs(&pool_hosts, &all, &ids).await?;
        let mut wanted = slot_request(&self.job, &needs, Some(request), &all, &ids, false);
        if wanted.relocation != RelocationPolicy::Nowhere {
            wanted.relocation = RelocationPolicy::SameCounts;
        }
        // Where programs differ, the ranks that were made up for a spare say nothing of its needs.
        let spare_ids = &ids[placement.hosts.len()..];
        let hosts = wanted.hosts.iter_mut();
        let (spares, others): (Vec<_>, Vec<_>) =
            hosts.partition(|it| spare_ids.contains(&Some(it.host)));
        if let Some(largest) = others.iter().map(|host| host.usual).max() {
            (spares.into_iter()).for_each(|spare| spare.usual = largest.max(1));
        }
        let grants = loop {
            match self.await_answer(Some(wanted.clone()), all.size()).await? {
                SlotAnswer::Granted(grants) => break grants,
                SlotAnswer::Down(_) => wanted.retries_hosts = true,
            }
        };
        self.keep_shares(&pool_hosts, &grants);

        move_whole_hosts(&mut all, &ids, &grants);
        self.spares.hosts = all.hosts.split_off(placement.hosts.len());
        all.runs.truncate(placement.runs.len());
        *placement = all;
        Ok(())
    }

    /// The hosts over which spawned ranks are spread, given the placement of the first world. In a
    /// pool, those are the hosts where the launch holds slots, each with its ranks as its count.
    pub(crate) fn hosts_for_children<'a>(&self, first: &'a Placement) -> Cow<'a, [Host]> {
        if !self.holds_slots {
            return Cow::Borrowed(&first.hosts);
        }
        let hosts = first.hosts.iter().zip(first.ranks_by_host());
        let held = hosts
            .filter(|(_, ranks)| *ranks > 0)
            .map(|(host, ranks)| Host {
                slots: Some(ranks),
                ..host.clone()
            });
        held.collect()
    }

    /// Sends the request for slots and waits for the answer. The job's time limit starts anew then.
    async fn await_answer(
        &mut self,
        wanted: Option<SlotRequest>,
        ranks: u32,
    ) -> Result<SlotAnswer, Failure> {
        self.session.send(ToSession::SlotRequest(wanted));
        let time_limit = self.time_limit.take();
        let mut notice_due = Some(self.clock.now() + LONG_WAIT);
        loop {
            match self.receive(notice_due).await? {
                Some(FromSession::SlotAnswer(answer)) => {
                    (self.time_limit, self.clock) = (time_limit, Clock::default());
                    return Ok(answer);
                }
                Some(FromSession::AnnounceWait) => {
                    let notice = Notice::WaitingForSlots {
                        ranks,
                        waited: LONG_WAIT,
                    };
                    self.notify(notice);
                }
                Some(_) => {}
                None => {
                    notice_due = None;
                    self.session.send(ToSession::WaitedLong);
                }
            }
        }
    }

    /// Notes which part of each host the launch was granted, so that its ranks are bound within it.
    fn keep_shares(&mut self, pool_hosts: &PoolHosts, grants: &[Grant]) {
        self.holds_slots = true;
        // CPUs that the user has named are obeyed, whichever slots were free.
        let names_cpus = |index| self.job.pinning_of(index).names_cpus();
        if (0..self.job.programs.len()).any(names_cpus) || self.job.pinning.allow_cpus.is_some() {
            return;
        }
        // The same slot of every virtual host would stand for the same CPUs.
        if pool_hosts.virtual_hosts.is_some() {
            return;
        }
        let has_own_cpus = self.session.caller_context.cpus.is_some();
        let parts = grants
            .iter()
            .filter(|grant| grant.share.slots.len() < grant.share.of as usize)
            .filter(|grant| !(has_own_cpus && pool_hosts.hosts[&grant.host].is_local));
        let parts = parts.map(|grant| (grant.host, grant.share.clone()));
        self.shares = parts.collect();
        // The pool warned at its start if its slots share cores, so a launch does not warn again.
        let is_crowded = |host: &PoolHost| host.slots > host.cores;
        self.pinning.oversubscribe |= self
            .shares
            .iter()
            .any(|(id, _)| is_crowded(&pool_hosts.hosts[id]));
    }
}

/// Whether the job leaves the choice of hosts to the pool.
fn uses_hosts_of(pool_hosts: &PoolHosts, job: &Job) -> bool {
    let allocation = job.allocation.as_ref().map(fingerprint);
    job.hosts.is_none() && (allocation.is_none() || allocation == pool_hosts.allocation)
}

/// The pool's hosts with their slots. A host that the pool got without a count stays without one
/// where a count would change the placement: if there are more ranks than slots, which bare names
/// get in blocks, and if the number of ranks depends on the binding. To spread a job, no host has one.
fn host_list(pool_hosts: &PoolHosts, job: &Job) -> HostList {
    let size: Option<u64> = job.programs.iter().map(|p| p.ranks.map(u64::from)).sum();
    let stay_bare = match size {
        Some(size) => {
            size > pool_hosts
                .hosts
                .values()
                .map(|host| u64::from(host.slots))
                .sum()
        }
        None => {
            pool_hosts
                .hosts
                .values()
                .all(|host| host.slots == host.cores)
                && (job.pinning.policy != Policy::Auto || job.pinning.count_threads)
        }
    };
    let entries = pool_hosts
        .hosts
        .values()
        .filter_map(|host| match host.host.slots {
            _ if is_spread(job) => host.entry(),
            None if stay_bare => host.entry(),
            _ => Some(host.entry()?.with_slots(host.slots)),
        });
    entries.collect::<HostList>().bare_names_as_cores(true)
}

/// Whether the job's ranks go evenly over the hosts, however many slots each has. Virtual hosts are
/// there to make a job span several.
fn is_spread(job: &Job) -> bool {
    let is_counted = |program: &crate::Program| program.ranks.is_some() && program.hosts.is_none();
    job.virtual_hosts.is_some() && job.hosts.is_none() && job.programs.iter().all(is_counted)
}

fn moves_whole_hosts(job: &Job, needs: &RankNeeds) -> bool {
    !needs.are_alike() || job.programs.iter().any(|it| it.distribution.is_some())
}

/// What to ask the pool for. `ids` has the id of each host of `placement` that is in the pool.
fn slot_request(
    job: &Job,
    needs: &RankNeeds,
    request: Option<&PlacementRequest>,
    placement: &Placement,
    ids: &[Option<HostId>],
    retries_hosts: bool,
) -> SlotRequest {
    let ranks = placement.ranks_by_host();
    let stays_inside = ids
        .iter()
        .zip(&ranks)
        .all(|(id, &ranks)| id.is_some() || ranks == 0);
    let mut relocation = request
        .filter(|_| stays_inside)
        .map_or(RelocationPolicy::Nowhere, |r| {
            relocation_policy(job, r, placement)
        });
    let mut hosts: Vec<HostRequest> = Vec::new();
    let mut index_of = HashMap::new();
    for ((host, id), usual) in placement.hosts.iter().zip(ids).zip(ranks) {
        if let Some(id) = *id
            && (usual > 0 || relocation != RelocationPolicy::Nowhere)
        {
            // The launcher's host may be listed under two names.
            let index = *index_of.entry(id).or_insert(hosts.len());
            if index == hosts.len() {
                let (cells, cells_per_rank) = needs.on(id, &[(0, 1)]);
                hosts.push(HostRequest {
                    host: id,
                    usual: 0,
                    most: 0,
                    cells,
                    cells_per_rank,
                });
            }
            hosts[index].usual += usual;
            hosts[index].most += host.slots.unwrap_or(1).max(usual);
        }
    }
    if moves_whole_hosts(job, needs) {
        let mut programs = HashMap::<_, Vec<_>>::new();
        for run in &placement.runs {
            let here = programs.entry(ids[run.host as usize]).or_default();
            here.push((run.part, run.count));
        }
        // The pool then counts cells where it otherwise counts ranks.
        for wanted in &mut hosts {
            let cells = programs
                .get(&Some(wanted.host))
                .map(|it| needs.on(wanted.host, it).1);
            (wanted.usual, wanted.cells_per_rank) = (cells.unwrap_or(0).min(wanted.cells), 1);
        }
        // A cell must stand for as much on the host that the ranks move to.
        let size = |wanted: &HostRequest| (wanted.cells, needs.size_of(wanted.host));
        relocation = match hosts.iter().all(|wanted| size(wanted) == size(&hosts[0])) {
            true if relocation != RelocationPolicy::Nowhere => RelocationPolicy::SameCounts,
            _ => RelocationPolicy::Nowhere,
        };
    }
    SlotRequest {
        hosts,
        relocation,
        retries_hosts,
    }
}

/// How far the pool may move the ranks from where `placement` has them.
fn relocation_policy(
    job: &Job,
    request: &PlacementRequest,
    placement: &Placement,
) -> RelocationPolicy {
    let entries = request.shared_hosts().map_or(&[][..], HostList::entries);
    let has_counts =
        entries.len() > placement.hosts.len() || entries.iter().any(|e| e.slots().is_some());
    let slots = placement
        .hosts
        .iter()
        .map(|host| u64::from(host.slots.unwrap_or(1)));
    let has_spare_slots = slots.sum::<u64>() > placement.size().into();
    if !(has_spare_slots || request.fill_hosts)
        || request.sequential
        || request.parts.iter().any(|part| part.hosts.is_some())
        || matches!(job.pinning.policy, Policy::ByRank(_))
    {
        RelocationPolicy::Nowhere
    } else if request.ranks_per_host.is_some() || request.fill_hosts || is_spread(job) {
        RelocationPolicy::SameCounts
    } else if !has_counts {
        RelocationPolicy::Nowhere
    } else if request.cyclic {
        RelocationPolicy::Apart
    } else {
        RelocationPolicy::Together
    }
}

/// Exchanges each host of `placement` that has ranks in the pool for the host that was granted in
/// its stead. The grants are in the order of the hosts that they stand for.
fn move_whole_hosts(placement: &mut Placement, ids: &[Option<HostId>], grants: &[Grant]) {
    let (mut ids, mut index_of) = (ids.to_vec(), HashMap::new());
    for (index, id) in ids.iter().enumerate() {
        index_of.entry(*id).or_insert(index);
    }
    // The launcher's host may be listed under two names.
    for run in &mut placement.runs {
        if let id @ Some(_) = ids[run.host as usize] {
            run.host = index_of[&id] as u32;
        }
    }
    let is_used = placement.used_hosts();
    let places = (0..ids.len()).filter(|&index| is_used[index] && ids[index].is_some());
    for (place, grant) in Vec::from_iter(places).into_iter().zip(grants) {
        let granted = index_of[&Some(grant.host)];
        placement.hosts.swap(place, granted);
        ids.swap(place, granted);
        index_of.extend([(ids[place], place), (ids[granted], granted)]);
    }
}

/// `placement`, with as many ranks on each host as it was granted.
fn moved(
    mut placement: Placement,
    ids: &[Option<HostId>],
    grants: &[Grant],
    request: Option<&PlacementRequest>,
) -> Result<Placement, placement::Error> {
    let (mut usual, mut first) = (HashMap::new(), HashMap::new());
    for (index, (id, ranks)) in ids.iter().zip(placement.ranks_by_host()).enumerate() {
        if let Some(id) = *id {
            *usual.entry(id).or_insert(0) += ranks;
            first.entry(id).or_insert(index as u32);
        }
    }
    if grants
        .iter()
        .all(|grant| usual.get(&grant.host) == Some(&grant.ranks))
    {
        return Ok(placement);
    }

    let mut parts: Vec<PartRequest> = Vec::new();
    for run in &placement.runs {
        parts.resize(
            parts.len().max(run.part as usize + 1),
            PartRequest::default(),
        );
        *parts[run.part as usize].ranks.get_or_insert(0) += run.count;
    }
    // Ids serve as host names here, so that the real names need not be matched again.
    let entry = |grant: &Grant| {
        Some(
            Entry::new(grant.host.to_string())
                .ok()?
                .with_slots(grant.ranks),
        )
    };
    let hosts = Some(grants.iter().filter_map(entry).collect());
    placement.runs = PlacementRequest {
        hosts,
        cyclic: request.is_some_and(|request| request.cyclic),
        rank_by: request.and_then(|request| request.rank_by),
        parts,
        ..PlacementRequest::default()
    }
    .place(&[])?
    .runs;
    for run in &mut placement.runs {
        run.host = first[&grants[run.host as usize].host];
    }
    Ok(placement)
}
