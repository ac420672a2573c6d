//! The affinity, niceness, pid and limits of a pool client, applied to its local ranks.
//!
//! Outside a pool, the ranks on the launcher's host inherit all this through the fork of their
//! proxy, and those on other hosts get none of it.

use std::ffi::OsString;

use rankrun_process::{Limit, priority};
use serde::{Deserialize, Serialize};

use super::WorldSpec;

/// The affinity, niceness, pid and limits of a pool client, where they differ from the pool's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallerContext {
    /// Its CPUs, as under `taskset`.
    pub cpus: Option<rankrun_pinning::CpuSet>,
    /// Its niceness.
    pub nice: Option<i32>,
    /// Its process id, if it has descriptors of its own.
    pub pid: Option<u32>,
    /// Its resource limits.
    pub limits: Vec<Limit>,
}

impl CallerContext {
    /// The context of this process.
    pub fn here() -> Self {
        Self {
            cpus: rankrun_pinning::usable_cpus().ok(),
            nice: priority::niceness().ok(),
            pid: Some(std::process::id()),
            limits: Limit::RESOURCES
                .into_iter()
                .filter_map(Limit::current)
                .collect(),
        }
    }

    /// Keeps only what differs from `usual`, which is the pool's own context.
    #[must_use]
    pub fn beyond(self, usual: &Self) -> Self {
        Self {
            cpus: self.cpus.filter(|cpus| Some(cpus) != usual.cpus.as_ref()),
            nice: self.nice.filter(|&nice| Some(nice) != usual.nice),
            pid: self.pid.filter(|&pid| Some(pid) != usual.pid),
            limits: self
                .limits
                .into_iter()
                .filter(|limit| !usual.limits.contains(limit))
                .collect(),
        }
    }
}

impl WorldSpec {
    /// Applies the caller's context on the launcher's host, and discards it on any other.
    pub fn apply_caller_context(&mut self, on_launchers_host: bool) {
        if !on_launchers_host {
            self.caller_context = CallerContext::default();
        }
        if let Some(cpus) = &self.caller_context.cpus {
            let allowed = self.pinning.allow_cpus.get_or_insert_with(|| cpus.clone());
            *allowed = allowed.and(cpus);
        }
        if let Some(pid) = self.caller_context.pid {
            let args = self
                .programs
                .iter_mut()
                .flat_map(|program| &mut program.args);
            args.for_each(|arg| redirect_dev_fd(pid, arg));
        }
    }
}

/// Turns `/dev/fd/63` or `--input=/dev/fd/63`, as a shell makes of `<(command)`, into a name for that
/// descriptor of process `pid`. The standard streams are the rank's own.
fn redirect_dev_fd(pid: u32, arg: &mut OsString) {
    if let Some((before, number)) = arg.to_str().and_then(|arg| arg.rsplit_once("/dev/fd/"))
        && (before.is_empty() || before.ends_with('='))
        && let Ok(number @ 3..) = number.parse::<u32>()
    {
        *arg = format!("{before}/proc/{pid}/fd/{number}").into();
    }
}
