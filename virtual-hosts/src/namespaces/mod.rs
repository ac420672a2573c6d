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
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::enter::enter;
use self::failure::StepResult;
use self::holder::Request;
pub(crate) use self::holder::hold;
pub use self::network::address;
use crate::backend::Backend;
use crate::channel::Channel;
use crate::{Fault, HELPER_FLAG, VirtualHosts, VirtualHostsError};

/// The names of the helper processes' roles.
pub(crate) const HOLD: &str = "hold";
pub(crate) const ENTER: &str = "enter";

const MAKE: &str = "make virtual hosts";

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
    holder: Child,
    channel: Mutex<Channel>,
    /// Each host's process 1. The holder reaps none until the end, so no id is reused.
    inits: Vec<u32>,
}

impl Namespaces {
    pub(crate) fn start(
        hosts: &VirtualHosts,
        executable: &Path,
    ) -> Result<Self, VirtualHostsError> {
        let mut this = Self::spawn_holder(executable).map_err(|error| {
            VirtualHostsError::system(format!("run {} to {MAKE}", executable.display()), &error)
        })?;
        let reply: io::Result<StepResult<_>> = this.channel().call(hosts);
        match reply {
            Ok(inits) => this.inits = inits.map_err(|failure| failure.explain())?,
            Err(_) => return Err(this.holder_ended()),
        }
        Ok(this)
    }

    fn spawn_holder(executable: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let holder = Command::new(executable)
            .args([HELPER_FLAG, HOLD])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        Ok(Self {
            executable: executable.into(),
            holder,
            channel: Mutex::new(Channel::new(ours)),
            inits: Vec::new(),
        })
    }

    /// The error for a holder that did not answer, as when the executable is another version.
    fn holder_ended(&mut self) -> VirtualHostsError {
        self.channel().close();
        let mut text = String::new();
        if let Some(mut stderr) = self.holder.stderr.take() {
            let _ = stderr.read_to_string(&mut text);
        }
        let (executable, text) = (self.executable.display(), text.trim());
        VirtualHostsError::System {
            action: MAKE.into(),
            cause: format!("{executable} ended, or is not this version of rankrun: {text:?}"),
        }
    }

    fn channel(&self) -> MutexGuard<'_, Channel> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, request: Request) -> Result<(), VirtualHostsError> {
        let reply: io::Result<StepResult<()>> = self.channel().call(&request);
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
        Ok(address(host))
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
        let _ = self.channel().send(&Request::Remove);
        self.channel().close();
        let _ = self.holder.wait();
    }
}
