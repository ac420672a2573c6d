//! Virtual hosts: several hosts on one machine, on a network of their own.
//! They are namespaces, or containers of an [`Image`].
//!
//! [`VirtualHosts`] describes them, and [`RunningHosts`] runs commands on them and injects faults.
//! Both block, and need no async runtime. A helper process owns the hosts and removes them when
//! its owner is gone, however that ended.
#![forbid(unsafe_code)]

mod backend;
mod channel;
mod containers;
mod description;
mod error;
mod fault;
mod helper;
mod launchers;
mod namespaces;
mod running;

use std::ffi::OsString;

pub use self::containers::{IMAGE_VARIABLE, Image};
pub use self::description::{MAX_VIRTUAL_HOSTS, VirtualHosts};
pub use self::error::{Denial, VirtualHostsError};
pub use self::fault::{Fault, UnknownFault};
pub use self::launchers::Launchers;
pub use self::namespaces::cover_files;
pub use self::running::RunningHosts;

/// The first argument of a helper process. The name of its role follows.
pub const HELPER_FLAG: &str = "--rankrun-virtual-hosts";

/// Set for a program that runs on a host made of namespaces. Such a host shares `/tmp`, so a file
/// that must go with the host belongs in `/dev/shm`.
pub const NAMESPACE_HOST_VARIABLE: &str = "RANKRUN_NAMESPACE_HOST";

/// Runs the helper process that `args`, the arguments after [`HELPER_FLAG`], ask for, and exits.
/// The process must have one thread.
pub fn run_role(mut args: impl Iterator<Item = OsString>) -> ! {
    let role = args.next().unwrap_or_default();
    let result = match role.to_str() {
        Some(namespaces::HOLD) => namespaces::hold(),
        Some(namespaces::ENTER) => namespaces::enter(args),
        Some(containers::KEEP) => containers::keep(),
        Some(containers::IDLE) => containers::idle(),
        _ => Err(std::io::Error::other(format!("unknown role {role:?}"))),
    };
    rankrun_process::fork::exit(result.unwrap_or_else(|error| {
        eprintln!("{}", rankrun_process::describe(&error));
        u8::MAX
    }))
}
