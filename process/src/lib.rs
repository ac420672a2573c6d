//! Linux processes: starting them, reaping them, and leaving none behind. It knows nothing of MPI.
//!
//! The system calls that need `unsafe` are wrapped here, so that the other crates can do without.

pub mod capture;
mod child_spec;
pub mod children;
pub mod clock;
pub mod debugger;
pub mod descriptors;
mod error;
pub mod files;
pub mod fork;
pub mod handoff;
pub mod keeper;
mod limits;
pub mod lookup;
pub mod loopback;
pub mod orphans;
pub mod per_process;
pub mod priority;
pub mod private_socket;
pub mod readable;
pub mod signals;
pub mod spawn;
mod status;
pub mod terminal;
pub mod threads;
pub mod tmux;

pub use self::child_spec::ChildSpec;
pub use self::error::describe;
pub use self::limits::{Limit, make_room_for_descriptors};
pub use self::status::{Status, Usage, signal_name};

/// How many CPUs this process may run on.
pub fn cpu_count() -> usize {
    let Ok(cpus) = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)) else {
        // The host has more CPUs than a `cpu_set_t` holds.
        return usize::MAX;
    };
    (0..nix::sched::CpuSet::count())
        .filter(|&cpu| cpus.is_set(cpu) == Ok(true))
        .count()
}
