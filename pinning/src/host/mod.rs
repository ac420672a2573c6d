//! Reads this host (topology, limits, GPUs, other launches' claims), and calls the planner on it.
//!
//! A job that binds nothing loads no topology: it gets an outline, which knows at most which
//! CPUs share a core.

mod claims;
pub(crate) mod ffi;
mod gpu_probe;
mod gpu_timeout;
mod hwloc;
mod limits;
mod worlds;

use std::{
    borrow::Cow,
    path::Path,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub use self::{
    claims::CpuClaim,
    gpu_probe::{GPU_PROBE_TIMEOUT, gpus_here},
    hwloc::{preload_topology, topology_xml},
    limits::{cgroups, usable_cpus},
};
use crate::model::{
    BindRequest, CpuSet, Env, Error, HostResources, Level, Limiter, Limits, Machine, Policy, Thread,
};
use crate::plan::{HostPlan, RankPlan, Unbound, neighbours, plan, plan_beside, slots};

/// The most hardware threads that any processor has in a core.
const MOST_SIBLINGS: usize = 8;
/// How often a launch plans again because another chose the same cores at the same time.
const MAX_ATTEMPTS: u32 = 100;

impl HostResources {
    /// The machine in an hwloc XML file or a synthetic description, such as `package:2 core:4 pu:2`.
    pub fn described(source: &str, request: &BindRequest) -> Result<Self, Error> {
        let (machine, gpus) = hwloc::load_described(source, request)?;
        let narrowed = machine.allowed.len() < machine.threads.len();
        let limits = Limits {
            cpus: machine.allowed.clone(),
            limiter: narrowed.then(|| Limiter::Setting(format!("the cpuset in {source}"))),
            quota: None,
        };
        Ok(Self {
            machine: machine.into(),
            limits,
            gpus,
        })
    }

    fn here(request: &BindRequest, limits: Limits) -> Result<Self, Error> {
        let machine = hwloc::load(request)?;
        let gpus = match request.gpus {
            Some(_) if request.needs_gpus() => gpu_probe::reachable()?,
            Some(_) => gpu_probe::reachable().unwrap_or_default(),
            None => Vec::new(),
        };
        Ok(Self {
            machine: machine.into(),
            limits,
            gpus,
        })
    }

    /// A host without hwloc: only the usable CPUs and, if `with_cores`, which of them share a core.
    fn outline(limits: Limits, with_cores: bool) -> Self {
        let folder = Path::new("/sys/devices/system/cpu");
        let with_cores = with_cores
            && limits::read(&folder.join("smt/active")).is_none_or(|active| active.trim() != "0");
        let mut threads = Vec::new();
        let mut left = limits.cpus.clone();
        for core in limits.cpus.iter() {
            if !left.contains(core) {
                continue;
            }
            let file = || folder.join(format!("cpu{core}/topology/thread_siblings_list"));
            let siblings = with_cores.then(|| limits::read_set(&file())).flatten();
            let siblings = siblings
                .unwrap_or_else(|| CpuSet::from_iter([core]))
                .and(&left);
            threads.extend(siblings.iter().map(|cpu| {
                let mut thread = Thread::new(cpu);
                thread.ids[Level::Core as usize] = Some(core);
                thread
            }));
            left = left.without(&siblings);
        }
        let machine = Machine {
            threads,
            allowed: limits.cpus.clone(),
            nodes: CpuSet::default(),
            near_device: None,
        };
        Self {
            machine: machine.into(),
            limits,
            gpus: Vec::new(),
        }
    }
}

/// Plans for this host. `ranks` are its global ranks, in local order, and `env` is their environment.
pub fn plan_on_this_host(
    request: &BindRequest,
    ranks: &[u32],
    env: Env,
) -> Result<HostPlan, Error> {
    match host_for(request, ranks)? {
        Some(host) => plan(request, &host, ranks, env),
        None => Ok(lone_rank_plan(request, ranks)),
    }
}

/// As [`plan_on_this_host`], but avoids the cores of the user's other launches as [`plan_beside`] does.
/// Keep the claim while the ranks run. All callers that plan for one launch pass the same `launch`,
/// which no other launch has; a spawned world has it in its request. Such a world also avoids the
/// cores and GPUs of its launch's other worlds, for as long as this process keeps their claims.
///
/// Launches share no lock. Of two launches that choose the same cores at once, at least one sees the
/// other's claim after publishing its own, and plans again.
pub fn plan_and_claim(
    request: &BindRequest,
    ranks: &[u32],
    env: Env,
    launch: &str,
) -> Result<(HostPlan, CpuClaim), Error> {
    let launch = request.spawned_in.as_deref().unwrap_or(launch);
    let (mut request, mut _one_spawn_at_a_time) = (Cow::Borrowed(request), None);
    if request.spawned_in.is_some() {
        let (running, guard) = worlds::running_ranks(launch);
        (request.to_mut().running, _one_spawn_at_a_time) = (running, Some(guard));
    }
    let (plan, mut claim) = plan_beside_other_launches(&request, ranks, env, launch)?;
    claim.world = Some(worlds::WorldEntry::new(launch, &plan));
    Ok((plan, claim))
}

fn plan_beside_other_launches(
    request: &BindRequest,
    ranks: &[u32],
    env: Env,
    launch: &str,
) -> Result<(HostPlan, CpuClaim), Error> {
    let Some(host) = host_for(request, ranks)? else {
        return Ok((lone_rank_plan(request, ranks), CpuClaim::default()));
    };
    let claim = |plan: &HostPlan| match neighbours::bound_cpus(plan) {
        cpus if request.dry_run || cpus.is_empty() => CpuClaim::default(),
        cpus => CpuClaim::publish(launch, &cpus),
    };
    let alone = plan(request, &host, ranks, env)?;
    if !neighbours::may_move(request) {
        let claim = claim(&alone);
        return Ok((alone, claim));
    }
    if alone.unbound.is_some() {
        return Ok((alone, CpuClaim::default()));
    }
    // A launch is usually alone, so the first attempt assumes that and reads the claims only once.
    let (mut plan, mut known, mut attempts) = (alone, CpuSet::default(), 0);
    loop {
        let claim = claim(&plan);
        let mut taken = claims::others(launch);
        let own = neighbours::bound_cpus(&plan);
        let own = Level::Core.objects_overlapping(&host.machine.threads, &own);
        let unforeseen = own.flatten().collect::<CpuSet>().without(&known);
        if attempts == MAX_ATTEMPTS || !taken.iter().any(|cpus| cpus.intersects(&unforeseen)) {
            return Ok((plan, claim));
        }
        drop(claim);
        // Both launches may have withdrawn, so each waits for a different time.
        if !request.dry_run {
            let micros = claims::random() % (200 << attempts.min(7));
            thread::sleep(Duration::from_micros(micros));
            taken = claims::others(launch);
        }
        known = taken.iter().flat_map(CpuSet::iter).collect();
        plan = plan_beside(request, &host, ranks, env, &taken)?;
        attempts += 1;
    }
}

/// Whether [`plan_and_claim`] would ask a driver or look for other launches, which can take too long
/// for a thread that serves other work.
pub fn planning_may_block(request: &BindRequest, ranks: usize) -> bool {
    let binds = || Unbound::decide(request, ranks, usize::MAX, numa_nodes).is_none();
    request.gpus.is_some()
        || request.spawned_in.is_some()
        || !request.programs.is_empty()
        || request.near_device.is_some()
        || neighbours::may_move(request) && binds()
        || !hwloc::is_loaded(request) && (names_objects(request) || binds())
}

fn numa_nodes() -> usize {
    let nodes = limits::read_set(Path::new("/sys/devices/system/node/has_cpu"));
    nodes.map_or(1, |nodes| nodes.len())
}

/// The plan for a single unbound rank, for which [`host_for`] returns `None`.
fn lone_rank_plan(request: &BindRequest, ranks: &[u32]) -> HostPlan {
    HostPlan {
        ranks: vec![RankPlan::default(); ranks.len()],
        unbound: Unbound::decide(request, 1, 1, || 1),
        ..HostPlan::default()
    }
}

/// As much of this host as the plan needs, which for one unbound rank is nothing.
fn host_for(request: &BindRequest, ranks: &[u32]) -> Result<Option<HostResources>, Error> {
    let simple = matches!(request.policy, Policy::Auto | Policy::Unbound)
        && request.memory.is_none()
        && request.gpus.is_none()
        && request.near_device.is_none()
        && !request.describe
        && request.programs.is_empty()
        && request.running.iter().all(|rank| rank.cpus.is_empty())
        && !names_objects(request);
    let narrows = request.allow_cpus.is_some() || request.exclude_cpus.is_some();
    if simple && !narrows && ranks.len() + request.running.len() <= 1 {
        return Ok(None);
    }

    let limits = limits_here()?;
    let cpus = limits.cpus.len();
    let host = if simple && Unbound::decide(request, ranks.len(), cpus, numa_nodes).is_some() {
        // Cores are counted only for the oversubscription notice, so only where there could be one.
        let limited = limits.limiter.is_some() || limits.quota.is_some() || request.scheduled;
        HostResources::outline(
            limits,
            narrows || limited && ranks.len() * MOST_SIBLINGS > cpus,
        )
    } else {
        HostResources::here(request, limits)?
    };
    Ok(Some(host))
}

/// The ranks that this host takes when the user gave no count: its usable cores under the quota,
/// or what the request makes of them. See [`slots`].
pub fn usable_cores(request: &BindRequest) -> Result<u32, Error> {
    let limits = limits_here()?;
    let per_object = matches!(&request.policy, Policy::Layout(l) if l.ranks_per_object.is_some());
    let host = if per_object || request.default_slots.is_some() || names_objects(request) {
        HostResources::here(
            &BindRequest {
                gpus: None,
                near_device: None,
                ..request.clone()
            },
            limits,
        )?
    } else {
        HostResources::outline(limits, true)
    };
    slots(request, &host)
}

/// Whether the usable CPUs themselves depend on the topology.
fn names_objects(request: &BindRequest) -> bool {
    request.cpu_set.is_some() || request.share.is_some()
}

/// Caches the cgroup limits: reading them is most of a plan's cost, and a proxy may make a thousand
/// plans a second. The affinity mask, which ranks must never leave, is read every time.
fn limits_here() -> Result<Limits, Error> {
    const KEPT_FOR: Duration = Duration::from_secs(1);
    static LAST: Mutex<Option<(Instant, Limits)>> = Mutex::new(None);

    let affinity = usable_cpus()?;
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    last.take_if(|(read, limits)| read.elapsed() > KEPT_FOR || limits.cpus != affinity);
    let read = || (Instant::now(), Limits::read(Path::new("/"), affinity));
    Ok(last.get_or_insert_with(read).1.clone())
}
