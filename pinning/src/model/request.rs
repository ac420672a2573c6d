//! Everything that a job asks of one host.

use serde::{Deserialize, Serialize};

use super::{
    CpuSet, GpuBind, GpuFile, Place, Policy, ProgramBinding, RankOrder, RunningRank, Span,
};

/// What a job asks of one host. The default asks for the default binding and nothing else.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BindRequest {
    /// Which CPUs each rank gets.
    pub policy: Policy,
    /// The flags or variables that chose the policy, as written. `None` for the default.
    pub origin: Option<String>,
    /// Where the ranks' memory comes from. `None` leaves the inherited policy.
    pub memory: Option<Memory>,
    /// GPUs for each rank. With `None`, no device is touched.
    pub gpus: Option<GpuRequest>,
    /// Ranks fill the NUMA nodes nearest to this network device first. `auto` is the first
    /// OpenFabrics device.
    pub near_device: Option<String>,
    /// Narrows the usable CPUs as a cpuset would.
    pub allow_cpus: Option<CpuSet>,
    /// Confines the job to these CPUs, which must all be usable.
    pub cpu_set: Option<Place>,
    /// CPUs to leave out.
    pub exclude_cpus: Option<CpuSet>,
    /// A hardware thread counts as a slot, where otherwise a core does.
    pub count_threads: bool,
    /// The slots of a host that has no count: so many for each object, in place of its cores.
    pub default_slots: Option<Span>,
    /// The job runs in a scheduler's allocation.
    pub scheduled: bool,
    /// The job's hosts come from a list.
    pub host_list: bool,
    /// The part of this host that the job holds, when other jobs hold the rest.
    pub share: Option<Share>,
    /// Put the machine into the plan, so that it can be drawn.
    pub describe: bool,
    /// Ranks are meant to share cores, so the plan does not report oversubscription.
    pub oversubscribe: bool,
    /// No rank will start, so other launches need not avoid the planned CPUs.
    pub dry_run: bool,
    /// The object of `--map-by`, which also goes with [a host's own binding](Self::with_host_binding).
    pub mapping: Option<String>,
    /// Empty, or the binding of every rank; see [`with_programs`](Self::with_programs).
    pub programs: Vec<ProgramBinding>,
    /// For a spawned world, the name of its launch's first world.
    pub spawned_in: Option<String>,
    /// The launch's ranks that already run on this host. [`crate::plan_and_claim`] fills this in.
    pub running: Vec<RunningRank>,
}

/// Some of a host's slots. Each slot stands for an equal part of its cores and GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The slots that the job holds, counted from 0.
    pub slots: Vec<u32>,
    /// All slots of the host.
    pub of: u32,
}

/// Where the ranks' memory comes from. NUMA nodes go by the kernel's numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// The node of the CPU that first touches a page, and others when that is full.
    FirstTouch,
    /// Only the nodes of the rank's CPUs.
    Local,
    /// Only these nodes, a set for each local rank. The list wraps.
    Bind(Vec<CpuSet>),
    /// These nodes in turn, or all usable ones.
    Interleave(Option<CpuSet>),
}

/// GPUs for each rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuRequest {
    /// How many a rank gets.
    pub per_rank: u32,
    /// Several ranks may get the same GPU when there are too few.
    pub shared: bool,
    /// Which rank gets which.
    pub bind: GpuBind,
    /// Every rank sees all of the job's GPUs on its host, in one order, in which local rank N's
    /// comes Nth. Otherwise a rank sees only its own.
    pub keep_visible: bool,
    /// The job may not use GPUs at all. So a host that cannot give any leaves its GPU variables
    /// alone, and no rank is moved towards a GPU.
    pub optional: bool,
    /// What `PBS_GPUFILE` grants on every host. [`BindRequest::on_host`] picks from it.
    pub file: Option<GpuFile>,
    /// What `PBS_GPUFILE` grants on this host, by physical index. A list in the host's environment beats it.
    pub granted: Option<Vec<u32>>,
}

impl BindRequest {
    /// The request as it holds on one host. `pick` gives that host's position among some names.
    pub fn on_host(&self, pick: impl Fn(&[&str]) -> Option<usize>) -> Self {
        let mut request = self.clone();
        let of_programs = request.programs.iter_mut().flat_map(|it| &mut it.gpus);
        for gpus in request.gpus.iter_mut().chain(of_programs) {
            if let Some(file) = gpus.file.take() {
                gpus.granted = Some(file.on_host(&pick));
            }
        }
        request
    }

    /// Whether it names something that a host may lack. If so, no rank should start anywhere
    /// before every host has a plan.
    pub fn may_be_refused(&self) -> bool {
        self.names_cpus()
            || !self.programs.is_empty()
            || self.needs_caches()
            || self.needs_gpus()
            || self.near_device.is_some()
            || self.memory.is_some()
            || self.allow_cpus.is_some()
            || self.exclude_cpus.is_some()
    }

    /// Whether the job must not run without GPUs.
    pub fn needs_gpus(&self) -> bool {
        self.gpus.as_ref().is_some_and(|gpus| !gpus.optional)
    }

    /// Whether the plan depends on where the caches are. They are most of a topology's load time.
    pub(crate) fn needs_caches(&self) -> bool {
        let of_programs = self.programs.iter().map(|program| &program.policy);
        of_programs.chain([&self.policy]).any(|policy| {
            let Policy::Layout(layout) = policy else {
                return false;
            };
            layout.bind.level.is_cache()
                || layout.map.level.is_cache()
                || layout.rotation.is_some()
                || matches!(layout.order, RankOrder::Round(level) if level.is_cache())
        })
    }

    pub(crate) fn origin(&self) -> String {
        self.origin.clone().unwrap_or("the binding".into())
    }
}
