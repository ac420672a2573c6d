//! Processes: starting them, learning of their end, and leaving none behind.

pub(crate) mod capture;
pub(crate) mod children;
pub mod keeper;
pub mod lookup;
pub(crate) mod spawn;
pub mod spawners;
pub mod strays;

/// How many CPUs this process may run on.
pub(crate) fn cpu_count() -> usize {
    let Ok(cpus) = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)) else {
        // The host has more CPUs than that call can describe.
        return usize::MAX;
    };
    (0..nix::sched::CpuSet::count())
        .filter(|&cpu| cpus.is_set(cpu) == Ok(true))
        .count()
}
