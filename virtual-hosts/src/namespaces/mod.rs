//! Virtual hosts that are sets of Linux namespaces.
//!
//! ```text
//! owner ─┬─ holder ─┬─ init of host1 ─ waiter ─ program
//!        │          └─ init of host2
//!        └─ enter ┄ (waits for that program)
//! ```
//!
//! The [`holder`] has the user namespace, and the [`network`] namespace that routes between the
//! hosts. Each host's process 1 is its [`init`], and [`enter`](mod@enter) runs a program there.
//! This file is the owner's side. Nothing has a name outside the namespaces, so once these
//! processes are gone, nothing is left to remove.

mod enter;
mod failure;
mod holder;
mod init;
mod mounts;
mod network;

use std::ffi::OsString;
use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

pub(crate) use self::enter::enter;
use self::failure::StepResult;
use self::holder::Request;
pub(crate) use self::holder::hold;
use crate::backend::Backend;
use crate::helper::Helper;
use crate::{Fault, HELPER_FLAG, VirtualHosts, VirtualHostsError};

/// The names of the helper processes' roles.
pub(crate) const HOLD: &str = "hold";
pub(crate) const ENTER: &str = "enter";

/// Shows the file `with` in place of each of `files`, to this process and its later children only.
///
/// The process must have one thread. Unless it is root's, it moves to a user namespace, in which
/// programs such as `sudo` cannot change their user.
pub fn cover_files(files: &[PathBuf], with: &Path) -> Result<(), VirtualHostsError> {
    let cover = || {
        holder::leave_namespaces(nix::sched::CloneFlags::empty())?;
        mounts::stop_propagation()?;
        files.iter().try_for_each(|file| mounts::bind(with, file))
    };
    cover().map_err(|failure| failure.explain())
}

#[derive(Debug)]
pub(crate) struct Namespaces {
    executable: PathBuf,
    holder: Helper,
    /// Each host's process 1. The holder reaps none until the end, so no id is reused.
    inits: Vec<u32>,
}

impl Namespaces {
    pub(crate) fn start(
        hosts: &VirtualHosts,
        executable: &Path,
    ) -> Result<Self, VirtualHostsError> {
        let (holder, inits) = Helper::start::<StepResult<_>>(executable, HOLD, hosts)?;
        Ok(Self {
            executable: executable.into(),
            holder,
            inits: inits.map_err(|failure| failure.explain())?,
        })
    }

    fn request(&self, request: Request) -> Result<(), VirtualHostsError> {
        let reply: io::Result<StepResult<()>> = self.holder.channel().call(&request);
        let reply =
            reply.map_err(|error| VirtualHostsError::system("reach the virtual hosts", &error))?;
        reply.map_err(|failure| failure.explain())
    }
}

impl Backend for Namespaces {
    fn command(&self, host: usize) -> Vec<OsString> {
        let (executable, init) = (self.executable.clone(), self.inits[host].to_string());
        vec![
            executable.into(),
            HELPER_FLAG.into(),
            ENTER.into(),
            init.into(),
        ]
    }

    fn address(&self, host: usize) -> Result<Ipv4Addr, VirtualHostsError> {
        Ok(network::address(host))
    }

    fn pid(&self, host: usize) -> Result<u32, VirtualHostsError> {
        Ok(self.inits[host])
    }

    fn inject(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError> {
        self.request(Request::Inject(fault, host))
    }

    fn undo(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError> {
        self.request(Request::Undo(fault, host))
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = self.holder.channel().send(&Request::Remove);
    }
}
