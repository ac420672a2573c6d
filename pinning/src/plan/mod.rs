//! The planner: a pure function from a request and a host to each rank's CPUs, memory and GPUs.
//!
//! Every mask is made of usable threads, and none is empty.

mod gpus;
mod groups;
mod layout;
mod memory;
pub(crate) mod neighbours;
mod oversubscription;
mod split;
mod usable;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::usable::Usable;
pub use self::{
    memory::{MemoryMode, MemoryPolicy},
    neighbours::plan_beside,
    oversubscription::Oversubscription,
};
use crate::model::{
    BindRequest, CpuSet, Env, Error, HostResources, Level, Machine, Place, Policy, ThreadOrder,
};

/// The variables that make each MPI library yield the CPU while it waits.
const YIELD_SETTINGS: [(&str, &str); 3] = [
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("I_MPI_THREAD_YIELD", "2"),
    ("MPIR_CVAR_POLLS_BEFORE_YIELD", "1"),
];

/// The binding of one host's ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostPlan {
    /// By local rank.
    pub ranks: Vec<RankPlan>,
    /// Why no rank is pinned, if none is.
    pub unbound: Option<Unbound>,
    /// Set when ranks share cores and the user should hear of it.
    pub oversubscription: Option<Oversubscription>,
    /// The machine and its usable CPUs, if the request asked for a description.
    pub machine: Option<(Arc<Machine>, CpuSet)>,
    /// With a description, the settings that chose the binding on this host, as written. Those of
    /// different programs have ` : ` between them.
    pub origin: Option<String>,
}

/// What one rank gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankPlan {
    /// The affinity mask to set. `None` leaves the inherited one.
    pub cpus: Option<CpuSet>,
    /// Whether the rank counts as bound. One that is only kept inside `allow_cpus` does not.
    pub pinned: bool,
    /// The memory policy to set.
    pub memory: Option<MemoryPolicy>,
    /// Variables to set, over those that the rank would have had.
    pub env: Vec<(String, String)>,
    /// The rank's GPUs, as their runtime's variable names them.
    pub gpus: Vec<String>,
    /// The numbers that the rank's runtime gives those GPUs.
    pub gpu_ordinals: Vec<u32>,
}

/// Why a host's ranks are not pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unbound {
    /// The user said so.
    Asked,
    /// The host has one rank, which may use all of it.
    OnlyRank,
    /// Ranks outnumber CPUs, so the kernel must move them about.
    TooManyRanks,
    /// One NUMA node, no scheduler and no host list: other jobs may be running here.
    Workstation,
}

impl Unbound {
    pub(crate) fn decide(
        request: &BindRequest,
        ranks: usize,
        cpus: usize,
        nodes: impl FnOnce() -> usize,
    ) -> Option<Self> {
        let given = request.scheduled
            || request.host_list
            || request.share.is_some()
            || request.cpu_set.is_some();
        match request.policy {
            Policy::Unbound => Some(Self::Asked),
            Policy::Layout(ref layout) if layout.only_counts() => Some(Self::Asked),
            Policy::Auto if ranks <= 1 => Some(Self::OnlyRank),
            Policy::Auto | Policy::Split { .. } if ranks > cpus => Some(Self::TooManyRanks),
            Policy::Auto if !given && nodes() <= 1 => Some(Self::Workstation),
            _ => None,
        }
    }
}

/// Plans for `host`. `ranks` are its global ranks, in local order.
pub fn plan(
    request: &BindRequest,
    host: &HostResources,
    ranks: &[u32],
    env: Env,
) -> Result<HostPlan, Error> {
    let mut groups = groups::bind(request, host, ranks)?;
    let mut plans = vec![RankPlan::default(); ranks.len()];
    gpus::assign(request, host, &mut groups, env, &mut plans)?;

    let usable = match &groups[..] {
        [only] => Usable::new(&only.request, host)?,
        _ => Usable::new(request, host)?,
    };
    let load = oversubscription::measure_groups(request, host, &usable, &groups);
    let yields = YIELD_SETTINGS
        .iter()
        .filter(|(name, _)| load.outnumbered && env(name).is_none());
    let yields: Vec<_> = yields
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    let unbound = groups.iter().map(|group| group.unbound).reduce(Option::and);
    let origin = request.describe.then(|| groups::origin(&groups));
    for group in groups {
        let narrowed = group.usable.narrowed.then_some(&group.usable.cpus);
        for (index, (local, mask)) in group.locals.into_iter().zip(group.masks).enumerate() {
            let plan = &mut plans[local];
            plan.pinned = mask.is_some() || group.usable.confined;
            plan.cpus = mask.or_else(|| narrowed.cloned());
            plan.env.extend_from_slice(&yields);
            if let Some(memory) = &group.request.memory {
                let cpus = plan.cpus.as_ref().unwrap_or(&group.usable.cpus);
                plan.memory = memory::policy(memory, &host.machine, index, cpus)?;
            }
        }
    }
    Ok(HostPlan {
        ranks: plans,
        unbound: unbound.flatten(),
        oversubscription: load.oversubscription.filter(|_| !request.oversubscribe),
        machine: request
            .describe
            .then(|| (host.machine.clone(), usable.cpus)),
        origin,
    })
}

/// The ranks that fill `host`: one a usable core, and no more than the quota. A request may count
/// hardware threads instead, give each rank several, or ask for so many ranks in each object.
pub fn slots(request: &BindRequest, host: &HostResources) -> Result<u32, Error> {
    let usable = Usable::new(request, host)?;
    let count = |level: Level| level.objects(&usable.threads).count() as u32;
    if let Policy::Layout(layout) = &request.policy
        && let Some(each) = layout.ranks_per_object
    {
        layout::check_levels(request, layout, &usable.threads)?;
        return Ok(each.saturating_mul(count(layout.map.level)));
    }
    if let Some(slots) = request.default_slots {
        return Ok(slots.count.saturating_mul(count(slots.level)));
    }
    let (level, width) = oversubscription::need(request);
    // Where a core's threads are all taken before the next core, a rank a core would leave half of
    // the host idle. Other bindings to single threads ask for no more ranks than cores.
    let packs = matches!(&request.policy, Policy::Layout(layout)
        if layout.threads == ThreadOrder::Siblings && layout.map.level != Level::Core);
    let level = if width > 1 || request.count_threads || packs {
        level
    } else {
        Level::Core
    };
    let quota = host
        .limits
        .quota
        .as_ref()
        .map_or(u32::MAX, |quota| quota.cpus as u32);
    Ok((count(level).min(quota) / width).max(1))
}

fn masks(
    request: &BindRequest,
    host: &HostResources,
    usable: &Usable,
    ranks: &[u32],
) -> Result<Vec<Option<CpuSet>>, Error> {
    let (threads, count) = (&usable.threads, ranks.len());
    let resolve = |place: Option<&Place>| {
        place
            .map(|place| usable.resolve(place, &|| request.origin()))
            .transpose()
    };
    let masks = match &request.policy {
        Policy::Unbound => return Ok(vec![None; count]),
        Policy::Auto => split::split(threads, count),
        &Policy::Split {
            cyclic,
            first_threads,
        } => split::varied(threads, count, cyclic, first_threads),
        Policy::Layout(layout) => {
            layout::check_levels(request, layout, threads)?;
            let near = host.machine.near_device.as_ref();
            match near.filter(|_| request.near_device.is_some()) {
                Some(near) => layout::lay_out(layout, &layout::nearest_first(threads, near), count),
                None => layout::lay_out(layout, threads, count),
            }
        }
        Policy::Listed { places, wrap } => {
            let period = if *wrap {
                places.len().max(1)
            } else {
                usize::MAX
            };
            return (0..count)
                .map(|local| resolve(places.get(local % period)))
                .collect();
        }
        Policy::ByRank(places) => {
            return ranks.iter().map(|rank| resolve(places.get(rank))).collect();
        }
    };
    Ok(masks.into_iter().map(Some).collect())
}

/// Assigns `count` ranks to objects round-robin, and returns each rank's object. `room` holds two
/// capacities for each object, usually cores and hardware threads. All objects are filled to the
/// first, then to the second, and then the assignment repeats. At least one object must have room.
fn deal(count: usize, room: &[[usize; 2]]) -> Vec<usize> {
    let mut picks = Vec::with_capacity(count);
    let mut held = vec![0; room.len()];
    for measure in 0..2 {
        let mut open: Vec<usize> = (0..room.len()).collect();
        while picks.len() < count && !open.is_empty() {
            open.retain(|&object| held[object] < room[object][measure]);
            open.iter().for_each(|&object| held[object] += 1);
            picks.extend(&open);
        }
    }
    picks.into_iter().cycle().take(count).collect()
}

/// How often each of `objects` objects was picked.
fn tally(picks: impl IntoIterator<Item = usize>, objects: usize) -> Vec<usize> {
    let mut counts = vec![0; objects];
    picks.into_iter().for_each(|object| counts[object] += 1);
    counts
}

/// Takes one item from each list in turn, until all are empty.
fn interleave<T>(lists: impl IntoIterator<Item = Vec<T>>) -> Vec<T> {
    let numbered = lists
        .into_iter()
        .flat_map(|list| list.into_iter().enumerate());
    let mut items: Vec<_> = numbered.collect();
    items.sort_by_key(|&(round, _)| round);
    items.into_iter().map(|(_, item)| item).collect()
}
