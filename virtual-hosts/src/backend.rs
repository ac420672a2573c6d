//! What a kind of virtual host must provide.

use std::ffi::OsString;
use std::fmt::Debug;
use std::net::Ipv4Addr;

use crate::{Fault, VirtualHostsError};

/// Running hosts of one kind, each known by its position in the list of names. Dropping it removes
/// them, and waits until they are gone.
pub(crate) trait Backend: Debug + Send + Sync {
    /// See [`RunningHosts::command`](crate::RunningHosts::command).
    fn command(&self, host: usize) -> Vec<OsString>;

    /// See [`RunningHosts::script_command`](crate::RunningHosts::script_command).
    fn script_command(&self, _variables: &[OsString]) -> Vec<OsString> {
        Vec::new()
    }

    fn address(&self, host: usize) -> Result<Ipv4Addr, VirtualHostsError>;

    /// See [`RunningHosts::pid`](crate::RunningHosts::pid).
    fn pid(&self, host: usize) -> Result<u32, VirtualHostsError>;

    /// Called only for a host that is alive, and does not have `fault` yet.
    fn inject(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError>;

    /// Called only for a host that is alive, and has `fault`.
    fn undo(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError>;
}
