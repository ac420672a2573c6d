//! Notices when ranks must share cores, and what made them.
//!
//! Too many ranks on a whole machine, with no scheduler and no binding, is how people test their
//! programs, and is not reported.

use std::{collections::HashMap, fmt};

use serde::{Deserialize, Serialize};

use super::groups::{self, Group};
use super::usable::Usable;
use crate::model::{BindRequest, CpuSet, HostResources, Level, Limiter, Policy, Quota, Thread};

/// Ranks that share cores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Oversubscription {
    /// The ranks that compete.
    pub ranks: u32,
    /// What each asked for: so many cores or hardware threads.
    pub need: (Level, u32),
    /// The ranks are of programs with different bindings, and `need` is that of all together.
    pub is_total: bool,
    /// The cores that they have between them.
    pub cores: u32,
    /// The hardware threads of those cores that they may use.
    pub cpus: CpuSet,
    /// What keeps them to those, or to less.
    pub limiter: Limiter,
}

/// Such as "64 ranks share 32 usable cores (CPUs 0-31), limited by the cpuset of cgroup /job".
impl fmt::Display for Oversubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            ranks,
            need: (level, width),
            is_total,
            cores,
            cpus,
            limiter,
        } = self;
        let plural = |count: usize| if count == 1 { "" } else { "s" };
        if *limiter == Limiter::OtherLaunch {
            let ranks = match ranks {
                1 => "1 rank shares".into(),
                _ => format!("{ranks} ranks share"),
            };
            let cores = format!("{cores} core{}", plural(*cores as usize));
            let cpus = format!("CPU{} {cpus}", plural(cpus.len()));
            return write!(
                f,
                "{ranks} {cores} ({cpus}) with another launch of the same user"
            );
        }
        match (ranks, width) {
            _ if *is_total => write!(f, "{ranks} ranks want {width} {level}s in all but share")?,
            (1, _) => write!(f, "1 rank wants {width} {level}s but has")?,
            (_, 1) => write!(f, "{ranks} ranks share")?,
            _ => write!(f, "{ranks} ranks want {width} {level}s each but share")?,
        }
        if let Limiter::Quota(Quota { cpus, cgroup }) = limiter {
            let cpus = (cpus * 100.0).round() / 100.0;
            let plural = if cpus == 1.0 { "" } else { "s" };
            return write!(
                f,
                " the time of {cpus} CPU{plural}, limited by the quota of {}",
                name(cgroup)
            );
        }
        write!(f, " {cores} usable core{} (", plural(*cores as usize))?;
        if cpus.len() > *cores as usize {
            write!(f, "{} hardware threads, ", cpus.len())?;
        }
        write!(f, "CPU{} {cpus}), ", plural(cpus.len()))?;
        match limiter {
            Limiter::Cpuset(cgroup) => write!(f, "limited by the cpuset of {}", name(cgroup)),
            Limiter::Affinity => f.write_str("limited by the inherited affinity mask"),
            Limiter::Setting(setting) => write!(f, "limited by {setting}"),
            Limiter::Share => f.write_str("limited by the slots that the job holds"),
            Limiter::Hardware | Limiter::Quota(_) | Limiter::OtherLaunch => {
                f.write_str("which is all that the host has")
            }
        }
    }
}

/// A cgroup namespace shows its own cgroup as the root.
fn name(cgroup: &str) -> String {
    match cgroup {
        "/" => "this container's cgroup".into(),
        path => format!("cgroup {path}"),
    }
}

pub(super) struct Load {
    pub(super) oversubscription: Option<Oversubscription>,
    /// Some ranks cannot run at the same time, so one that spins delays the one it waits for.
    pub(super) outnumbered: bool,
}

/// How many cores or hardware threads each rank should have to itself.
pub(super) fn need(request: &BindRequest) -> (Level, u32) {
    match &request.policy {
        Policy::Layout(layout) if layout.bind.level <= Level::Core => {
            (layout.bind.level, layout.bind.count.max(1))
        }
        Policy::Listed { .. } | Policy::ByRank(_) => (Level::Thread, 1),
        _ if request.count_threads => (Level::Thread, 1),
        _ => (Level::Core, 1),
    }
}

/// The load of all of a host's ranks. `usable` is what the groups have between them.
pub(super) fn measure_groups(
    request: &BindRequest,
    host: &HostResources,
    usable: &Usable,
    groups: &[Group<'_>],
) -> Load {
    let alone = |group: &Group<'_>| measure(&group.request, host, usable, &group.masks);
    let ranks: usize = groups.iter().map(|group| group.locals.len()).sum();
    if let [only] = groups {
        // Spawned ranks often take the cores of idle parents, so that is not reported.
        let mut load = alone(only);
        let running = request.running.iter().map(|rank| &rank.cpus);
        load.outnumbered |= !request.running.is_empty()
            && (ranks + request.running.len() > usable.threads.len()
                || running
                    .flat_map(CpuSet::iter)
                    .collect::<CpuSet>()
                    .intersects(&only.cpus()));
        return load;
    }

    let count_threads = groups.iter().any(Group::counts_threads);
    let as_one = BindRequest {
        count_threads,
        scheduled: request.scheduled,
        ..BindRequest::default()
    };
    let mut load = measure(&as_one, host, usable, &vec![None; ranks]);
    for own in groups.iter().map(alone) {
        load.outnumbered |= own.outnumbered;
        load.oversubscription = load.oversubscription.or(own.oversubscription);
    }
    let cpus = Vec::from_iter(groups.iter().map(Group::cpus));
    let all: CpuSet = cpus.iter().flat_map(CpuSet::iter).collect();
    let overlap = all.len() < cpus.iter().map(CpuSet::len).sum::<usize>();
    let level = if count_threads {
        Level::Thread
    } else {
        Level::Core
    };
    let wanted: usize = groups.iter().map(|group| group.wants(level)).sum();
    let is_short = wanted > level.objects(&usable.threads).count();
    // Unbound ranks that do not fit have no mask, and so run on the others' CPUs too.
    if overlap || is_short && !all.is_empty() {
        let (threads, limiter) = match is_short {
            true => (
                usable.threads.clone(),
                usable.limiter.clone().unwrap_or(Limiter::Hardware),
            ),
            false => (
                all.select(&usable.threads),
                Limiter::Setting(groups::origin(groups)),
            ),
        };
        load.outnumbered |= overlap;
        load.oversubscription = Some(Oversubscription {
            ranks: ranks as u32,
            need: (level, if is_short { wanted as u32 } else { 1 }),
            is_total: is_short,
            cores: Level::Core.objects(&threads).count() as u32,
            cpus: threads.iter().collect(),
            limiter,
        });
    }
    load
}

fn measure(
    request: &BindRequest,
    host: &HostResources,
    usable: &Usable,
    masks: &[Option<CpuSet>],
) -> Load {
    let ranks = masks.len();
    let need @ (level, width) = need(request);
    let wanted = ranks.saturating_mul(width as usize);
    let cores = Level::Core.objects(&usable.threads).count();
    let oversubscription = |ranks: usize, threads: &[Thread], limiter| Oversubscription {
        ranks: ranks as u32,
        need,
        is_total: false,
        cores: Level::Core.objects(threads).count() as u32,
        cpus: threads.iter().collect(),
        limiter,
    };

    let throttled = (host.limits.quota.as_ref())
        .filter(|quota| wanted > 1 && wanted as f64 > quota.cpus && quota.cpus < cores as f64);
    // Binding to hardware threads shares cores on purpose, but a limit that removed cores is still reported.
    let short = wanted > level.objects(&usable.threads).count()
        || ranks > cores && usable.limiter.is_some() && !request.count_threads;
    let explicit = !matches!(request.policy, Policy::Auto | Policy::Unbound);
    let overloaded = overloaded_ranks(masks, &usable.threads, level);

    let outnumbered = ranks > usable.threads.len()
        || throttled.is_some_and(|quota| ranks as f64 > quota.cpus.ceil())
        || overloaded
            .as_ref()
            .is_some_and(|(ranks, threads)| *ranks > threads.len());
    let oversubscription = if let Some(quota) = throttled {
        Some(oversubscription(
            ranks,
            &usable.threads,
            Limiter::Quota(quota.clone()),
        ))
    } else if short {
        let hardware = (explicit || request.scheduled).then_some(Limiter::Hardware);
        let limiter = usable.limiter.clone().or(hardware);
        limiter.map(|limiter| oversubscription(ranks, &usable.threads, limiter))
    } else {
        overloaded.map(|(ranks, threads)| {
            oversubscription(ranks, &threads, Limiter::Setting(request.origin()))
        })
    };
    Load {
        oversubscription,
        outnumbered,
    }
}

/// Finds ranks that are bound to too few CPUs although the host has more: all bound ranks together,
/// or else the first group with the same mask.
fn overloaded_ranks(
    masks: &[Option<CpuSet>],
    usable: &[Thread],
    level: Level,
) -> Option<(usize, Vec<Thread>)> {
    let overfull = |mask: &CpuSet, ranks: usize| {
        let threads = mask.select(usable);
        (ranks > level.objects(&threads).count()).then_some((ranks, threads))
    };
    let bound = || masks.iter().flatten();
    let together = overfull(&bound().flat_map(CpuSet::iter).collect(), bound().count());
    together.or_else(|| {
        let mut ranks_by_mask = HashMap::<&CpuSet, usize>::new();
        bound().for_each(|mask| *ranks_by_mask.entry(mask).or_default() += 1);
        let shared = |mask| Some((mask, ranks_by_mask.remove(mask).filter(|&ranks| ranks > 1)?));
        bound()
            .filter_map(shared)
            .find_map(|(mask, ranks)| overfull(mask, ranks))
    })
}
