//! What this process has of its host, for callers that report on it and plan nothing.

use std::path::{Path, PathBuf};

use super::limits::{lineage, read};
use super::{Host, limits_here};
use crate::{CpuSet, Env, Error, Gpu, GpuError, GpuRequest, Request};

/// The CPUs that this process may run on.
pub fn usable_cpus() -> Result<CpuSet, Error> {
    super::ffi::affinity().map_err(|error| Error::Affinity(error.to_string()))
}

/// The GPUs that a process with the environment `env` can reach, whether or not they work.
pub fn gpus_here(env: Env) -> Result<Vec<Gpu>, Error> {
    let request = Request {
        gpus: Some(GpuRequest::default()),
        ..Request::default()
    };
    match Host::here(&request, limits_here()?, env) {
        Err(Error::Gpu(GpuError::NonePresent)) => Ok(Vec::new()),
        host => Ok(host?.gpus),
    }
}

/// The names and folders of this process's cgroup for `controller` and of its visible ancestors,
/// nearest first.
pub fn cgroups(controller: &str) -> Vec<(String, PathBuf)> {
    let own = |file| read(&Path::new("/proc/self").join(file)).unwrap_or_default();
    lineage(
        Path::new("/"),
        &own("cgroup"),
        &own("mountinfo"),
        controller,
    )
}
