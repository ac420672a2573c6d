//! A host as the planner sees it: its hardware, what the job may use of it, and its GPUs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CpuSet, Gpu, Machine};

/// All that the planner knows of a host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostResources {
    /// The hardware.
    pub machine: Arc<Machine>,
    /// What the job may use of it.
    pub limits: Limits,
    /// The GPUs that the job can reach, in the order in which their runtime numbers them.
    pub gpus: Vec<Gpu>,
}

/// What a process may use of its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The affinity mask.
    pub cpus: CpuSet,
    /// Why that is less than the machine, if it is.
    pub limiter: Option<Limiter>,
    /// The tightest CPU quota among the cgroup and its ancestors.
    pub quota: Option<Quota>,
}

/// A limit on CPU time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    /// CPU seconds a second.
    pub cpus: f64,
    /// The cgroup that sets it.
    pub cgroup: String,
}

/// What keeps a job to the CPUs that it has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Limiter {
    /// The cpuset of this cgroup.
    Cpuset(String),
    /// A CPU quota.
    Quota(Quota),
    /// An inherited affinity mask, as `taskset` sets.
    Affinity,
    /// A flag or variable, as written.
    Setting(String),
    /// The slots that the job holds.
    Share,
    /// Another launch of the same user is bound to them too, and too few others are free.
    OtherLaunch,
    /// The host has no more.
    Hardware,
}
