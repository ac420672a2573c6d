//! The plain data that the other folders share: requests, hosts, CPU sets and errors. It does no I/O.

mod cpuset;
mod error;
mod gpu;
mod gpu_bind;
mod gpu_file;
mod host;
mod machine;
mod policy;
mod program;
mod request;

pub(crate) use self::cpuset::parse_list;
pub use self::{
    cpuset::{CpuSet, ParseSetError},
    error::Error,
    gpu::{Gpu, GpuError, Vendor},
    gpu_bind::{GpuBind, GpuIndex, ParseGpuBindError},
    gpu_file::{GpuFile, ParseGpuFileError},
    host::{HostResources, Limiter, Limits, Quota},
    machine::{Machine, Thread},
    policy::{
        Amount, DomainOrder, Layout, Level, Place, Policy, RankOrder, Rotation, Span, ThreadOrder,
    },
    program::{ProgramBinding, RunningRank},
    request::{BindRequest, GpuRequest, Memory, Share},
};

/// Looks a variable up in the environment that the ranks will have.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;
