//! The testbed: runs the `rankrun` binary as a user would, on this machine or on test hosts.
//!
//! A [`Testbed`] is a scratch directory with `rankrun` and `rank` (a scripted PMI client) on `PATH`
//! and, if asked for, [`Hosts`] that share it. Every [`Run`] has a deadline and a clean
//! environment, and fails its test if it leaves a process behind.
//!
//! ```no_run
//! use rankrun_tests::Testbed;
//!
//! let Some(bed) = Testbed::hosts(3) else { return };
//! bed.rankrun("-hosts b,c -n 2 hostname").run().success().lines(["b", "c"]);
//! bed.rankrun("-n 2 rank init 1:exit=3 fence").run().status(3).says(["rank 1"]);
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `RANKRUN_TESTS_HOSTS` | `namespaces` (the default) or `docker` |
//! | `RANKRUN_TESTS_BIN` | a folder with the workspace's binaries; without it, cargo builds them |
//! | `RANKRUN_TESTS_CACHE` | where `scripts/setup` put the MPI libraries |
//! | `CI` | if set, a missing prerequisite fails a test, where otherwise it skips it |
//!
//! Everything here panics on failure, with the command and its output.

mod bed;
mod finished;
mod guest;
mod hosts;
mod memory_cap;
mod mpi;
mod process;
mod python;
mod run;
mod running;
mod slurm;
mod workspace;

use std::io::Write;
use std::time::{Duration, Instant};

pub use bed::Testbed;
pub use finished::{Finished, has_line};
pub use guest::Guest;
pub use hosts::{Hosts, docker_image};
pub use memory_cap::MemoryCap;
pub use mpi::Mpi;
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use rankrun_virtual_hosts::Fault;
pub use run::Run;
pub use running::Running;
pub use slurm::SlurmCluster;
pub use workspace::{binaries, cache, repository};

/// How long anything may take, unless a test says otherwise. It only catches hangs, so it is long
/// enough for a machine under heavy load.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds, and fails the test with `what` if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let held = poll(Instant::now() + DEADLINE, || condition().then_some(()));
    assert!(held.is_some(), "gave up waiting until {what}");
}

/// `Some` if a prerequisite is `present`. If it is not, this fails in CI, and elsewhere says that
/// the test is skipped.
#[must_use]
#[track_caller]
pub fn require(present: bool, what: &str) -> Option<()> {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        // Not `eprintln!`, which the test harness hides when a test passes.
        let _ = writeln!(
            std::io::stderr(),
            "SKIPPED: {test} needs {what}; scripts/test provides it"
        );
    }
    present.then_some(())
}

/// Calls `probe`, with growing pauses, until it returns `Some` or the deadline has passed.
fn poll<T>(deadline: Instant, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let mut pause = Duration::from_micros(500);
    loop {
        let answer = probe();
        if answer.is_some() || Instant::now() > deadline {
            return answer;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(25));
    }
}
