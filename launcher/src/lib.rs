//! An MPI process manager: a replacement for `mpirun`, and a library for other launchers.
//!
//! A [`Job`] is built like a [`std::process::Command`], and runs on a tokio runtime:
//!
//! ```standalone_crate
//! use rankrun::{Event, Job};
//!
//! fn main() -> std::io::Result<()> {
//!     // This executable is also the proxy that runs on each host.
//!     rankrun::serve_if_proxy();
//!     tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//!         let mut job = Job::new("sh").args(["-c", "echo $PMI_RANK"]).ranks(2).spawn();
//!         let mut lines = Vec::new();
//!         while let Some(event) = job.next_event().await {
//!             if let Event::Output { bytes, .. } = event {
//!                 lines.push(bytes);
//!             }
//!         }
//!         lines.sort();
//!         assert_eq!(lines, ["0\n", "1\n"]);
//!         assert!(job.wait().await.success());
//!     });
//!     Ok(())
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | read a scheduler's allocation, or a list of hosts | [`hosts`] |
//! | see where ranks would run, or choose that yourself | [`Job::plan`], [`Job::placement`] |
//! | follow, feed, signal and wait for a job | [`RunningJob`], [`Event`], [`Controller`], [`Outcome`] |
//! | run many jobs on proxies that stay up | [`Pool`] |
//! | test on several hosts with one machine, and give them faults | [`Job::virtual_hosts`] |
//! | choose the proxy, and how hosts are reached | [`Launcher`], [`serve_if_proxy`] |
//! | write a command of your own around the library | [`os`] |
//! | do without an async runtime | [`blocking`] |
//!
//! The library installs no signal handler, changes no process-wide state, prints nothing, never
//! exits, and reaps only its own children. A function that is an exception says so, and the library
//! never calls it for you. Without the default feature `cli`, the crate does not depend on clap.
//!
//! The `rankrun` command uses nothing but this public API.
#![forbid(unsafe_code)]

pub mod blocking;
#[cfg(feature = "cli")]
pub mod cli;
pub mod hosts;
mod job;
mod launch;
pub mod os;
pub mod pinning;
pub mod placement;
mod pool;
mod report;
mod run;
mod session;
mod stdio;

pub use rankrun_process::children::reap_orphans;
pub use rankrun_process::keeper::OWN_FAILURE;
pub use rankrun_process::make_room_for_descriptors;
pub use rankrun_process::{Status, Usage};
pub use rankrun_proxy::LocalProxy;
#[cfg(feature = "cli")]
pub use rankrun_proxy::log_to_stderr;
pub use rankrun_proxy::serve_if_proxy;
pub use rankrun_tree::bootstrap::{Bootstrap, PortRange, PortRangeError, UnknownBootstrap};
pub use rankrun_tree::protocol::{
    Activity, CheckKind, CheckResult, DRAIN_TIMEOUT, FailureHint, Framework, HostError,
    LinkFailure, Phase, ProcessView, RankView, StackError, StackFrame, Stream,
};
pub use rankrun_virtual_hosts::{
    Denial, Fault, Image, MAX_VIRTUAL_HOSTS, UnknownFault, VirtualHosts, VirtualHostsError,
};

pub use self::job::Job;
pub use self::job::launcher::Launcher;
pub use self::job::program::{Inherit, Program};
pub use self::job::staging::StagePrograms;
pub use self::launch::plan::Plan;
pub use self::launch::spec::MAX_RANKS_PER_HOST;
pub use self::pool::{Pool, PoolBuilder};
pub use self::report::check::{Check, HostCheck};
pub use self::report::event::{Event, Notice, RankExit};
pub use self::report::outcome::{BAD_USAGE, Failure, Outcome};
pub use self::report::pool::{FinishedLaunch, PoolEvent, PoolLaunch, PoolSummary};
pub use self::report::restart::{Replacement, Restart};
pub use self::report::survey::{RankStatus, Stall, StallReason, StartupTimes, Summary, Survey};
pub use self::run::control::MAX_FENCE_BYTES;
pub use self::run::handle::{Captured, Controller, RunningJob};
pub use self::stdio::{Input, InputRanks, Output, Sink, escape_pattern};

/// The variable in which a pool's [address](Pool::listen) reaches the jobs that may
/// [join](Job::join_pool) it.
pub const POOL_VARIABLE: &str = "RANKRUN_POOL";
