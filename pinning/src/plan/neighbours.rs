//! Plans a binding that avoids the cores to which other launches are bound. It does no I/O.
//!
//! The job is planned as if it were alone. If that plan overlaps another launch, the job is planned
//! again on fewer cores, and the first such plan that gives the ranks enough is taken.

use std::collections::HashSet;

use super::{HostPlan, Oversubscription, oversubscription::need, plan};
use crate::model::{
    BindRequest, CpuSet, Env, Error, HostResources, Level, Limiter, Policy, Thread,
};

/// Whether the binding leaves the choice of CPUs to the planner. A pool's shares do not overlap.
pub(crate) fn may_move(request: &BindRequest) -> bool {
    !request.names_cpus() && request.share.is_none()
}

/// The CPUs to which a plan binds ranks.
pub(crate) fn bound_cpus(plan: &HostPlan) -> CpuSet {
    masks(plan).flat_map(CpuSet::iter).collect()
}

fn masks(plan: &HostPlan) -> impl Iterator<Item = &CpuSet> {
    let pinned = plan.ranks.iter().filter(|rank| rank.pinned);
    pinned.filter_map(|rank| rank.cpus.as_ref())
}

/// As [`plan`], on a host where each of `taken` holds the CPUs of another launch.
///
/// A binding that names no CPUs avoids their cores if enough others are free. If not, it takes the
/// least used cores, and the plan's `oversubscription` says that they are shared.
pub fn plan_beside(
    request: &BindRequest,
    host: &HostResources,
    ranks: &[u32],
    env: Env,
    taken: &[CpuSet],
) -> Result<HostPlan, Error> {
    let threads = &host.machine.threads;
    let load = |object: &[Thread]| taken.iter().filter(|cpus| cpus.overlaps(object)).count();
    let unused = |level: Level| -> CpuSet {
        let objects = level.objects(threads).filter(|object| load(object) == 0);
        objects.flatten().collect()
    };
    let free = unused(Level::Core);
    let verbose = BindRequest {
        oversubscribe: false,
        describe: true,
        ..request.clone()
    };
    let alone = plan(&verbose, host, ranks, env)?;
    let mut chosen = alone.clone();
    if may_move(request) && alone.unbound.is_none() && !is_within(&alone, &free) {
        let within = |cpus: CpuSet| {
            let mut smaller = host.clone();
            smaller.limits.cpus = host.limits.cpus.and(&cpus);
            smaller.limits.limiter = None;
            let moved = plan(&verbose, &smaller, ranks, env).ok()?;
            is_enough(request, threads, &moved, &alone).then_some(moved)
        };
        // A binding to sockets or NUMA nodes prefers whole free ones to the rest of a used one.
        let on_free_objects = || match &request.policy {
            Policy::Layout(layout) if layout.bind.level > Level::Core => {
                let domains = |plan| masks(plan).collect::<HashSet<_>>().len();
                let moved = within(unused(layout.bind.level))?;
                (domains(&moved) >= domains(&alone)).then(|| moved.clone())
            }
            _ => None,
        };
        let on_least_used = || {
            let usable = alone.machine.as_ref()?.1.select(threads);
            let mut cores = Vec::from_iter(Level::Core.objects(&usable));
            cores.sort_by_cached_key(|core| load(core));
            cores.truncate(count(threads, Level::Core, &bound_cpus(&alone)));
            within(cores.into_iter().flatten().collect())
        };
        let moved = on_free_objects().or_else(|| within(free.clone()));
        if let Some(moved) = moved.or_else(on_least_used) {
            chosen.ranks = moved.ranks;
        }
        chosen.oversubscription = alone
            .oversubscription
            .or(sharing(request, host, &chosen, &free));
    }
    chosen.oversubscription.take_if(|_| request.oversubscribe);
    chosen.machine.take_if(|_| !request.describe);
    Ok(chosen)
}

fn is_within(plan: &HostPlan, cpus: &CpuSet) -> bool {
    bound_cpus(plan).without(cpus).is_empty()
}

/// The objects of a level that hold any of `cpus`.
fn count(threads: &[Thread], level: Level, cpus: &CpuSet) -> usize {
    level.objects_overlapping(threads, cpus).count()
}

/// Whether the ranks of `moved` have the cores and threads that they need, as far as those of
/// `alone` do. A `ppr` mapping must also keep its number of objects.
fn is_enough(
    request: &BindRequest,
    threads: &[Thread],
    moved: &HostPlan,
    alone: &HostPlan,
) -> bool {
    let needed = alone.ranks.len().saturating_mul(need(request).1 as usize);
    let (new, old) = (bound_cpus(moved), bound_cpus(alone));
    let keeps = |level| count(threads, level, &new) >= count(threads, level, &old).min(needed);
    let spread = match &request.policy {
        Policy::Layout(layout) if layout.ranks_per_object.is_some() => layout.map.level,
        _ => Level::Host,
    };
    moved.unbound.is_none()
        && (moved.oversubscription.is_none() || alone.oversubscription.is_some())
        && [Level::Thread, Level::Core, spread].into_iter().all(keeps)
}

/// The ranks and cores that overlap another launch. As with other oversubscription, the default binding on a
/// whole machine with no scheduler is not reported.
fn sharing(
    request: &BindRequest,
    host: &HostResources,
    plan: &HostPlan,
    free: &CpuSet,
) -> Option<Oversubscription> {
    let cpus = bound_cpus(plan).without(free);
    let is_reported = request.policy != Policy::Auto
        || request.scheduled
        || request.allow_cpus.is_some()
        || host.limits.limiter.is_some();
    (is_reported && !cpus.is_empty()).then(|| Oversubscription {
        ranks: masks(plan).filter(|mask| mask.intersects(&cpus)).count() as u32,
        need: need(request),
        is_total: false,
        cores: count(&host.machine.threads, Level::Core, &cpus) as u32,
        cpus,
        limiter: Limiter::OtherLaunch,
    })
}
