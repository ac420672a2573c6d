//! The holder: the helper process that makes the hosts, gives them faults and removes them.
//!
//! Its [`Owner`] sends a [`VirtualHosts`] and then [`Request`]s.

use std::os::unix::net::UnixStream;
use std::{fs, io};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, getegid, geteuid};
use rankrun_process::fork::{ForkResult, exit, fork_with_pid_namespace};
use serde::{Deserialize, Serialize};

use super::failure::{During, Step, StepResult};
use super::{init, mounts, network};
use crate::channel::Channel;
use crate::helper::Owner;
use crate::{Fault, VirtualHosts};

/// What an owner asks once its hosts are up. Each host is named by its position.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Inject(Fault, usize),
    Undo(Fault, usize),
    /// Kill every host at once. It gets no reply.
    Remove,
}

/// A host's process 1.
struct Init {
    pid: Pid,
    channel: Channel,
}

/// Serves the owner. Returns the exit status once the hosts are gone.
pub(crate) fn hold() -> io::Result<u8> {
    let mut owner = Owner::attach()?;
    rankrun_process::make_room_for_descriptors();
    let mut inits = Vec::new();
    let made = make_hosts(&owner.channel.receive()?, &mut inits);
    let pids = Vec::from_iter(inits.iter().map(|init| init.pid));
    let numbers = pids.iter().map(|pid| pid.as_raw().cast_unsigned());
    let _ = owner.channel.send(&made.map(|()| Vec::from_iter(numbers)));

    while let Some(request) = owner.next_request() {
        let reply = match request {
            Request::Inject(Fault::Kill, host) => kill_host(pids[host]),
            Request::Inject(Fault::Pause, host) => inits[host].signal_all(Signal::SIGSTOP),
            Request::Undo(Fault::Pause, host) => inits[host].signal_all(Signal::SIGCONT),
            Request::Inject(Fault::Cut, host) => network::disconnect(host),
            Request::Undo(Fault::Cut, host) => network::reconnect(host),
            Request::Undo(Fault::Kill, _) => Ok(()),
            Request::Remove => {
                pids.iter().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
                break;
            }
        };
        let _ = owner.channel.send(&reply);
    }
    // An init ends by itself once its channel is closed.
    drop(inits);
    pids.into_iter().for_each(|pid| _ = waitpid(pid, None));
    Ok(0)
}

/// Adds each host to `inits` as it is started, and waits until all are up.
fn make_hosts(hosts: &VirtualHosts, inits: &mut Vec<Init>) -> StepResult<()> {
    leave_namespaces(CloneFlags::CLONE_NEWNET)?;
    mounts::prepare_shared(hosts)?;
    network::become_router()?;
    for index in 0..hosts.names.len() {
        let (ours, theirs) = UnixStream::pair().during(Step::RunInit)?;
        match fork_with_pid_namespace().during(Step::MakeNamespaces)? {
            ForkResult::Parent { child } => inits.push(Init {
                pid: child,
                channel: Channel::new(ours),
            }),
            ForkResult::Child => {
                // With a copy of the holder's end of a channel, its init would miss the holder's death.
                drop((ours, std::mem::take(inits)));
                init::run(hosts, index, Channel::new(theirs));
                exit(0)
            }
        }
    }
    let is_up = |init: &mut Init| init.channel.receive().during(Step::RunInit)?;
    inits.iter_mut().try_for_each(is_up)
}

/// Moves this process to mounts of its own, and to new namespaces of the `other` kinds.
///
/// Root needs no user namespace for that, and in one it would lose its rights to other users'
/// files. Anyone else gets one with only their own ids, which keep their numbers.
pub(super) fn leave_namespaces(other: CloneFlags) -> StepResult<()> {
    let kinds = CloneFlags::CLONE_NEWNS | other;
    let (user, group) = (geteuid(), getegid());
    if user.is_root() {
        match unshare(kinds) {
            Err(Errno::EPERM) => {}
            result => return result.during(Step::MakeNamespaces),
        }
    }
    unshare(kinds | CloneFlags::CLONE_NEWUSER).during(Step::MakeNamespaces)?;
    let write = |file, text| fs::write(format!("/proc/self/{file}"), text).during(Step::MapIds);
    write("setgroups", "deny".into())?;
    write("uid_map", format!("{user} {user} 1"))?;
    write("gid_map", format!("{group} {group} 1"))
}

/// The kernel kills every process of a namespace with its process 1, which ends last. That one is
/// left unreaped, so that its id still means this host.
fn kill_host(init: Pid) -> StepResult<()> {
    kill(init, Signal::SIGKILL).during(Step::RunInit)?;
    let ended = waitid(Id::Pid(init), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
    ended.map(drop).during(Step::RunInit)
}

impl Init {
    fn signal_all(&mut self, signal: Signal) -> StepResult<()> {
        self.channel.call(&(signal as i32)).during(Step::RunInit)?
    }
}
