//! How a proxy is started on a host, and how its link is made.
//!
//! Where hosts come from is decided by the launcher, not here. The [`Starter`] uses one of three
//! means:
//!
//! - a fork for its own host (`local`);
//! - a command for each host, whose standard streams carry the link (`login`, `command`);
//! - one command for all hosts, whose proxies connect back (`scheduler`, `batch`, `connect_back`).
//!
//! Under a scheduler, only the root starts proxies. The [`node`](crate::node) then moves each to its
//! parent, over a connection that `connect_back` makes too.
//!
//! To add a bootstrap, add a variant to [`Bootstrap`], and to the list
//! and the table at the top of `method.rs`. If it takes more than a command line, give it a file
//! beside `ssh.rs`, `slurm.rs` and `lsf.rs`.

mod batch;
mod command;
mod connect_back;
mod helper;
mod local;
mod login;
mod lsf;
mod method;
mod role;
mod scheduler;
mod slurm;
mod ssh;
mod starter;
mod tm;
mod transfer;

use std::ffi::OsString;
use std::fmt;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::connect_back::dial_parent;
pub use self::local::ForkedProxy;
pub use self::method::UnknownBootstrap;
use self::role::Role;
pub use self::role::{pane_argv, run_role};
pub use self::slurm::is_in_step as is_in_slurm_step;
pub use self::starter::Starter;
use crate::link::Link;
use crate::link::connector::{Obit, ProxyProcess};
pub use crate::protocol::{Bootstrap, PortRange, PortRangeError};
use crate::protocol::{LinkFailure, TreeSettings};

/// The first argument of a process that is to be a proxy.
pub const PROXY_FLAG: &str = "--rankrun-proxy";
/// The second argument of a proxy that has inherited [`HANDOFF_FD`].
pub const HANDOFF_ARG: &str = "local";
/// The socket on which the proxy of the launcher's host receives descriptors from the launcher.
pub const HANDOFF_FD: RawFd = 3;

static CAN_SERVE: AtomicBool = AtomicBool::new(false);

/// Notes that this executable serves as a proxy when it is started with [`PROXY_FLAG`].
pub fn note_can_serve() {
    CAN_SERVE.store(true, Ordering::Relaxed);
}

/// Whether [`note_can_serve`] was called, so that this executable can be started as a proxy.
pub fn can_serve() -> bool {
    CAN_SERVE.load(Ordering::Relaxed)
}

/// The proxy's executable on this host, even if its file has been removed.
fn own_executable(settings: &TreeSettings) -> &Path {
    match can_serve() {
        true => Path::new("/proc/self/exe"),
        false => &settings.proxy,
    }
}

/// The command line of a proxy whose link is on its standard streams.
fn proxy_argv(settings: &TreeSettings) -> Vec<OsString> {
    vec![settings.proxy.clone().into(), PROXY_FLAG.into()]
}

/// Given a host's name and a proxy's command line, tells how to run it there.
#[derive(Clone)]
pub struct CustomCommand(pub Arc<CommandFor>);

type CommandFor = dyn Fn(&str, &[OsString]) -> Result<CustomLogin, LinkFailure> + Send + Sync;

/// How a [`CustomCommand`] starts one proxy.
#[derive(Debug)]
pub struct CustomLogin {
    /// A command line that runs the proxy, with its standard input and output passed through.
    pub argv: Vec<OsString>,
    /// While this is true, the link carries nothing, as if its network were down.
    pub is_cut: Option<tokio::sync::watch::Receiver<bool>>,
}

impl fmt::Debug for CustomCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomCommand")
    }
}

/// A link to a proxy, and the process behind it.
struct Connection {
    link: Link,
    link_process: LinkProcess,
}

/// The process behind a link, whose exit status may explain why the link ended.
#[derive(Debug)]
pub enum LinkProcess {
    /// A child process, with the link on its standard streams.
    Process(command::Process),
    /// A scheduler's task, which has connected back.
    Scheduler(Obit),
}

impl ProxyProcess for LinkProcess {
    async fn explain(self, failure: LinkFailure) -> LinkFailure {
        match self {
            Self::Process(process) => process.explain(failure).await,
            Self::Scheduler(obit) => obit.explain(failure).await,
        }
    }

    async fn ended(self) -> Option<LinkFailure> {
        match self {
            Self::Process(process) => process.ended().await,
            Self::Scheduler(obit) => obit.ended().await,
        }
    }
}
