//! The requests of a job whose programs are bound differently, and of the worlds that ranks spawn.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BindRequest, CpuSet, GpuBind, GpuRequest, Memory, Place, Policy};

/// The ranks of the programs that have one binding. The other fields replace those of the same
/// name in the job's [`BindRequest`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramBinding {
    /// Global ranks, in rising order.
    ranks: Vec<Range<u32>>,
    pub(crate) policy: Policy,
    pub(crate) origin: Option<String>,
    memory: Option<Memory>,
    pub(crate) gpus: Option<GpuRequest>,
    near_device: Option<String>,
    cpu_set: Option<Place>,
    count_threads: bool,
}

/// What a running rank has, which the ranks that its launch spawns avoid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunningRank {
    /// The CPUs that it is bound to. Empty if it is not bound.
    pub cpus: CpuSet,
    /// Its GPUs, as their runtime's variable names them.
    pub gpus: Vec<String>,
}

impl ProgramBinding {
    fn of(request: &BindRequest) -> Self {
        Self {
            ranks: Vec::new(),
            policy: request.policy.clone(),
            origin: request.origin.clone(),
            memory: request.memory.clone(),
            gpus: request.gpus.clone(),
            near_device: request.near_device.clone(),
            cpu_set: request.cpu_set.clone(),
            count_threads: request.count_threads,
        }
    }

    /// Whether `other` asks for the same, however it was spelt.
    fn is_like(&self, other: &BindRequest) -> bool {
        self.policy == other.policy
            && self.memory == other.memory
            && self.gpus == other.gpus
            && self.near_device == other.near_device
            && self.cpu_set == other.cpu_set
            && self.count_threads == other.count_threads
    }

    pub(crate) fn has_rank(&self, rank: u32) -> bool {
        let next = self.ranks.partition_point(|range| range.end <= rank);
        self.ranks.get(next).is_some_and(|it| it.contains(&rank))
    }

    /// Whether the user chose the CPUs, so that the planner cannot move the ranks.
    pub(crate) fn names_cpus(&self) -> bool {
        self.policy.lists_cpus() || self.cpu_set.is_some()
    }
}

impl BindRequest {
    /// The request of a job whose programs have bindings of their own. `runs` has every rank, from
    /// rank 0 on: so many consecutive ones, and their program's request. From those come the
    /// policy, memory, GPUs, device, CPU set and `count_threads`; all else is the job's.
    ///
    /// Programs with equal bindings are planned together, as if they were one.
    #[must_use]
    pub fn with_programs<'a>(mut self, runs: impl IntoIterator<Item = (u32, &'a Self)>) -> Self {
        let (mut programs, mut start) = (Vec::<ProgramBinding>::new(), 0u32);
        for (count, request) in runs {
            let known = programs.iter().position(|known| known.is_like(request));
            let index = known.unwrap_or_else(|| {
                programs.push(ProgramBinding::of(request));
                programs.len() - 1
            });
            let end = start.saturating_add(count);
            match programs[index].ranks.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => programs[index].ranks.push(start..end),
            }
            start = end;
        }
        if let [only] = &programs[..] {
            return self.with_binding(only);
        }
        // A host reads its devices once for all programs.
        let gpus = programs.iter().flat_map(|it| &it.gpus);
        self.gpus = gpus.min_by_key(|gpus| gpus.optional).cloned();
        self.near_device = programs.iter().find_map(|it| it.near_device.clone());
        (self.cpu_set, self.programs) = (None, programs);
        self
    }

    /// The request of one program's ranks alone.
    pub(crate) fn with_binding(&self, program: &ProgramBinding) -> Self {
        Self {
            policy: program.policy.clone(),
            origin: program.origin.clone(),
            memory: program.memory.clone(),
            gpus: program.gpus.clone(),
            near_device: program.near_device.clone(),
            cpu_set: program.cpu_set.clone(),
            count_threads: program.count_threads,
            programs: Vec::new(),
            ..self.clone()
        }
    }

    /// The request of a world that `rank` spawns: that rank's own, less the lists that go by rank.
    /// `world` names the world that this request is for.
    #[must_use]
    pub fn for_children(&self, world: &str, rank: u32) -> Self {
        let own = self.programs.iter().find(|it| it.has_rank(rank));
        let mut request = own.map_or_else(|| self.clone(), |own| self.with_binding(own));
        request.spawned_in.get_or_insert_with(|| world.into());
        if request.policy.lists_cpus() {
            (request.policy, request.origin) = (Policy::Auto, None);
        }
        (request.memory).take_if(|it| matches!(it, Memory::Bind(sets) if sets.len() > 1));
        if let Some(gpus) = &mut request.gpus {
            // A running job must not end because its children outnumber the GPUs.
            gpus.shared = true;
            if let GpuBind::Listed(list) = &gpus.bind {
                gpus.per_rank = list.first().map_or(1, |first| first.len() as u32);
                gpus.bind = GpuBind::Nearest;
            }
        }
        request
    }

    /// Whether the user chose the CPUs of any rank.
    pub fn names_cpus(&self) -> bool {
        self.policy.lists_cpus()
            || self.cpu_set.is_some()
            || self.programs.iter().any(ProgramBinding::names_cpus)
    }
}
