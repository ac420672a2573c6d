//! Divides a host among the groups of ranks that have one binding each, so that no two overlap.
//!
//! A job of one binding is one group. Groups choose in this order, each among the CPUs that are left:
//! lists of CPUs, bindings of a fixed width that are spread over objects, other fixed widths, and
//! last the bindings without a width, which share the rest in proportion to their ranks. Groups get
//! whole cores, unless only single hardware threads let them all fit. If too few CPUs are left, a
//! group takes the least used ones. The running ranks of a spawned world's launch count as users.

use std::borrow::Cow;
use std::cmp::Reverse;

use super::oversubscription::need;
use super::usable::Usable;
use super::{Unbound, masks};
use crate::model::{BindRequest, CpuSet, Error, HostResources, Level, Policy, Thread};

/// The ranks of a host that have one binding.
pub(super) struct Group<'a> {
    pub(super) request: Cow<'a, BindRequest>,
    /// Their local ranks on the host.
    pub(super) locals: Vec<usize>,
    /// The CPUs among which they choose.
    pub(super) usable: Usable,
    pub(super) unbound: Option<Unbound>,
    /// In the order of `locals`.
    pub(super) masks: Vec<Option<CpuSet>>,
}

/// The groups among `ranks`, with their masks. There is at least one.
pub(super) fn bind<'a>(
    request: &'a BindRequest,
    host: &HostResources,
    ranks: &[u32],
) -> Result<Vec<Group<'a>>, Error> {
    let mut groups = Vec::new();
    for program in &request.programs {
        let locals = (0..ranks.len()).filter(|&local| program.has_rank(ranks[local]));
        let locals = Vec::from_iter(locals);
        if !locals.is_empty() {
            let own = Cow::Owned(request.with_binding(program));
            groups.push(Group::new(own, locals, host)?);
        }
    }
    if groups.is_empty() {
        let locals = (0..ranks.len()).collect();
        groups.push(Group::new(Cow::Borrowed(request), locals, host)?);
    }

    let nodes = || Level::Numa.objects(&host.machine.threads).count();
    let running = request.running.iter().map(|rank| &rank.cpus);
    let mut taken = Vec::from_iter(running.filter(|cpus| !cpus.is_empty()).cloned());
    for group in &mut groups {
        let (count, cpus) = (ranks.len() + taken.len(), group.usable.threads.len());
        group.unbound = Unbound::decide(&group.request, count, cpus, nodes);
    }
    if groups.iter().all(|group| group.unbound.is_some()) {
        return Ok(groups);
    }

    let is_shared = groups.len() > 1;
    let unit = unit(&groups);
    let mut order = Vec::from_iter(groups.iter_mut());
    order.sort_by_key(|group| group.turn(unit));
    let mut ranks_left = ranks.len();
    for group in order {
        if (is_shared || !taken.is_empty()) && !group.request.policy.lists_cpus() {
            let region = group.region(unit, &taken, ranks_left);
            group.usable.confine(&region);
        }
        // Beside bound programs, the default binding binds too.
        let (count, cpus) = (group.locals.len(), group.usable.threads.len());
        if group.unbound != Some(Unbound::Asked) && count <= cpus {
            group.unbound = None;
        } else if group.request.policy == Policy::Auto {
            group.unbound = Some(Unbound::TooManyRanks);
        }
        if group.unbound.is_none() {
            let own = Vec::from_iter(group.locals.iter().map(|&local| ranks[local]));
            group.masks = masks(&group.request, host, &group.usable, &own)?;
        }
        if is_shared {
            taken.push(group.cpus());
        }
        ranks_left -= count;
    }
    Ok(groups)
}

/// The settings that chose the groups' bindings.
pub(super) fn origin(groups: &[Group<'_>]) -> String {
    let origins = groups.iter().map(|it| it.request.origin.as_deref());
    let mut origins = Vec::from_iter(origins.map(|origin| origin.unwrap_or("default")));
    origins.dedup();
    origins.join(" : ")
}

/// Whether the groups get cores or hardware threads.
fn unit(groups: &[Group<'_>]) -> Level {
    let wanted: usize = groups.iter().map(|group| group.wants(Level::Core)).sum();
    let cores = |group: &Group<'_>| Level::Core.objects(&group.usable.threads).count();
    match groups.iter().any(|group| wanted <= cores(group)) {
        true => Level::Core,
        false => Level::Thread,
    }
}

impl<'a> Group<'a> {
    fn new(
        request: Cow<'a, BindRequest>,
        locals: Vec<usize>,
        host: &HostResources,
    ) -> Result<Self, Error> {
        Ok(Self {
            usable: Usable::new(&request, host)?,
            unbound: None,
            masks: vec![None; locals.len()],
            request,
            locals,
        })
    }

    /// The CPUs that the group's ranks are kept to.
    pub(super) fn cpus(&self) -> CpuSet {
        match self.unbound {
            Some(_) if self.usable.confined => self.usable.cpus.clone(),
            _ => self.masks.iter().flatten().flat_map(CpuSet::iter).collect(),
        }
    }

    /// The kind of CPU of which each rank is bound to a given number.
    fn fixed_width(&self) -> Option<Level> {
        match &self.request.policy {
            Policy::Layout(layout) if layout.bind.level <= Level::Core && layout.bind.count > 0 => {
                Some(layout.bind.level)
            }
            _ => None,
        }
    }

    /// The objects over which the ranks are spread.
    fn spread(&self) -> Level {
        match &self.request.policy {
            Policy::Layout(layout) if layout.map.level > Level::Core => layout.map.level,
            // Every socket may have GPUs, and the ranks should be near them.
            Policy::Auto if self.request.needs_gpus() => Level::Socket,
            _ => Level::Host,
        }
    }

    /// Groups choose in the order of this key, and otherwise in the order of their programs.
    fn turn(&self, unit: Level) -> impl Ord + use<> {
        let width = self.fixed_width();
        (
            !self.request.names_cpus(),
            // Whole cores must be taken before single threads break them up.
            Reverse(width.map(|level| level.max(unit))),
            self.spread(),
        )
    }

    /// Whether the ranks are bound to hardware threads, and so share cores on purpose.
    pub(super) fn counts_threads(&self) -> bool {
        need(&self.request).0 == Level::Thread
    }

    /// How many `unit`s the ranks need, so that none shares one.
    pub(super) fn wants(&self, unit: Level) -> usize {
        let siblings = || Level::Core.objects(&self.usable.threads).map(<[_]>::len);
        let per_cpu = match self.fixed_width() {
            Some(level) if level > unit => siblings().max().unwrap_or(1),
            _ => 1,
        };
        let width = need(&self.request).1 as usize;
        self.locals.len().saturating_mul(width * per_cpu)
    }

    /// The CPUs among which the ranks choose. `ranks_left` counts them and those of later groups.
    fn region(&self, unit: Level, taken: &[CpuSet], ranks_left: usize) -> CpuSet {
        let users = |cpus: &[Thread]| taken.iter().filter(|it| it.overlaps(cpus)).count();
        let units = unit.objects(&self.usable.threads);
        let mut units = Vec::from_iter(units.map(|cpus| (users(cpus), cpus)));
        units.sort_by_key(|&(users, _)| users);
        let wanted = self.wants(unit).max(1);
        let least_used = units.partition_point(|&(users, _)| users == units[0].0);
        units.truncate(least_used.max(wanted));
        let open: CpuSet = units.iter().flat_map(|&(_, cpus)| cpus).collect();

        let count = self.locals.len();
        let threads = open.select(&self.usable.threads);
        let part_of_each = |level: Level| {
            let parts = level.objects(&threads).flat_map(|object| {
                let share = unit.objects(object).count() * count / ranks_left;
                unit.objects(object).take(share)
            });
            Some(Vec::from_iter(parts)).filter(|parts| parts.len() >= wanted)
        };
        let kept = match self.fixed_width() {
            _ if count == ranks_left => return open,
            Some(Level::Core) => return open,
            Some(_) if unit == Level::Core => return open,
            // Left to choose, these ranks would take one thread of each of twice as many cores.
            Some(_) => None,
            None => part_of_each(self.spread()).or_else(|| part_of_each(Level::Host)),
        };
        let kept = kept.unwrap_or_else(|| unit.objects(&threads).take(wanted).collect());
        kept.into_iter().flatten().collect()
    }
}
