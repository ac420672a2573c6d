//! Plans the CPUs, memory and GPUs of MPI ranks inside what a job was given.
//!
//! [`BindOptions`] turns the flags and variables of Hydra, Open MPI, Intel MPI and PALS into one
//! [`BindRequest`]. [`plan`] is a pure function from a request and a [`HostResources`] to a [`HostPlan`], and
//! [`plan_on_this_host`] calls it for this machine, reading only as much of it as the request needs.
//! [`plan_and_claim`] also keeps the launches of one user off each other's cores.
//! No plan leaves the host's usable CPUs. Applying a plan is the caller's job.
//!
//! Imports run one way: `host` (all I/O but the rank file) uses `plan`, which uses `gpu`. Those and
//! `options` share the data types of `model`.
//!
//! ```
//! use rankrun_pinning::{HostResources, BindOptions, plan};
//!
//! let options = BindOptions { bind_to: Some("core:2".into()), ..BindOptions::default() };
//! let request = options.resolve(&|_| None)?.request;
//! let host = HostResources::described("package:2 core:4 pu:1", &request)?;
//! let plan = plan(&request, &host, &[0, 1], &|_| None)?;
//! assert_eq!(plan.ranks[1].cpus, Some("2-3".parse()?));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod gpu;
mod host;
mod model;
mod options;
mod plan;

pub use host::ffi::memfd;
pub use host::{
    CpuClaim, GPU_PROBE_TIMEOUT, cgroups, gpus_here, plan_and_claim, plan_on_this_host,
    planning_may_block, preload_topology, topology_xml, usable_cores, usable_cpus,
};
pub use model::*;
pub use options::*;
pub use plan::{
    HostPlan, MemoryMode, MemoryPolicy, Oversubscription, RankPlan, Unbound, plan, plan_beside,
    slots,
};
