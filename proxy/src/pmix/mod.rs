//! PMIx, for Open MPI: the system's libpmix, started only when a rank asks for it.
//!
//! ```text
//! rank ──TCP──> proxy (checks the user, relays) ──Unix socket──> server process (libpmix)
//!                 │  ▲                                                 │
//!                 │  └────────────── events and requests ──────────────┘
//!                 └──> launcher: fences, collectives, names, spawn
//! ```
//!
//! Every world gets a loopback port and the variables that lead to it, so nothing has to guess
//! which MPI a wrapper script will load. The first connection starts a server process for the
//! launch, unless a rank was seen to load libpmix before that.
//!
//! It is a separate process because libpmix must be the rank's version, loaded in the
//! rank's environment, and allows one server in a process; and so that it can remove the ranks'
//! files after a proxy was killed.

mod channel;
mod directories;
mod locate;
mod process;
mod relay;
mod server;
mod service;
mod world;

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_process::orphans::GracefulStop;

pub(crate) use server::serve;
pub(crate) use service::{PmixService, PmixServices};
pub(crate) use world::{PmixEvent, PmixWorld, is_outer_launch_variable};

/// The first argument of a process that is to be a PMIx server.
pub(crate) const SERVER_FLAG: &str = "--rankrun-pmix";
/// How a keeper recognises a PMIx server, and lets it remove the ranks' files before it is killed.
pub const PMIX_SERVER: GracefulStop = GracefulStop {
    name: SERVER_PROCESS,
    signal: SERVER_STOP,
    grace: SERVER_GRACE,
};
/// The server's process name.
const SERVER_PROCESS: &CStr = c"rankrun-pmix";
/// Tells the server to clean up and exit. It ignores all other signals.
const SERVER_STOP: Signal = Signal::SIGPWR;
/// How long the server gets to clean up. It needs a few milliseconds.
const SERVER_GRACE: Duration = Duration::from_secs(3);
/// The variable by which a user names the libpmix to load.
const LIBRARY_VARIABLE: &str = "RANKRUN_LIBPMIX";

/// `MPI_UNIVERSE_SIZE` for a world of `size` ranks when the hosts' slot counts are unknown.
fn default_universe(size: u32) -> u32 {
    size.max(rankrun_process::cpu_count().min(1 << 16) as u32)
}

/// Splits `NAME=value`.
fn split_assignment(assignment: &[u8]) -> Option<(OsString, OsString)> {
    let (name, value) = assignment.split_at(memchr::memchr(b'=', assignment)?);
    Some((
        OsStr::from_bytes(name).into(),
        OsStr::from_bytes(&value[1..]).into(),
    ))
}
