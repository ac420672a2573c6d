//! Process 1 of a host. It sets the host up, reaps its orphans, and signals all its processes when
//! the holder asks. When it ends, the kernel kills whatever else runs on the host.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, sethostname};

use super::failure::{During, Step, StepResult};
use super::{mounts, network};
use crate::VirtualHosts;
use crate::channel::Channel;

/// How long a host whose owner has died waits for its programs to exit. A proxy needs that time to
/// remove its staged files from the machine's `/tmp`.
const LAST_CLEANUP: Duration = Duration::from_secs(2);

/// Runs the host at `index` until the holder's channel closes. Every signal must be blocked.
///
/// It first tells the holder whether the host is up. Each request is then a signal's number.
pub(super) fn run(hosts: &VirtualHosts, index: usize, mut holder: Channel) {
    let exits = match set_up(hosts, index) {
        Ok(exits) => exits,
        Err(failure) => return drop(holder.send(&StepResult::<()>::Err(failure))),
    };
    let mut serve = || -> std::io::Result<()> {
        holder.send(&StepResult::Ok(()))?;
        loop {
            let mut watched =
                [exits.as_fd(), holder.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut watched, PollTimeout::NONE);
            if watched[1].any() == Some(true) {
                signal_all(Signal::try_from(holder.receive::<i32>()?)?);
                holder.send(&StepResult::Ok(()))?;
            }
            reap(&exits);
        }
    };
    let _ = serve();

    signal_all(Signal::SIGCONT);
    let began = Instant::now();
    while reap(&exits) && began.elapsed() < LAST_CLEANUP {
        let _ = poll(&mut [PollFd::new(exits.as_fd(), PollFlags::POLLIN)], 100_u8);
    }
}

/// Returns a descriptor that becomes readable when a child exits.
fn set_up(hosts: &VirtualHosts, index: usize) -> StepResult<SignalFd> {
    // A netlink socket stays with the network namespace in which it was opened.
    let router = network::Netlink::open()?;
    let kinds = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    unshare(kinds).during(Step::MakeNamespaces)?;
    sethostname(&hosts.names[index]).during(Step::MakeNamespaces)?;
    network::connect(&router, index)?;
    mounts::prepare_host(hosts)?;
    choose_process_ids(index, hosts.names.len());
    network::await_carrier()?;
    SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK)
        .during(Step::RunInit)
}

/// Makes the host at `index` of `count` number its processes from its own part of the range of ids.
///
/// Otherwise the ranks of every host and every job would have the same ids, and would overwrite each
/// other's files with names such as `/tmp/log.PID`. A kernel may lack the setting.
fn choose_process_ids(index: usize, count: usize) {
    let limit = fs::read_to_string("/proc/sys/kernel/pid_max").unwrap_or_default();
    let part = limit.trim().parse().unwrap_or(0) / count;
    let offset = (RandomState::new().hash_one(index) as usize).checked_rem(part / 2);
    let last = index * part + offset.unwrap_or(0);
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", last.to_string());
}

/// Signals every other process of this host. This fails only if there is none.
fn signal_all(signal: Signal) {
    let _ = kill(Pid::from_raw(-1), signal);
}

/// Reaps the children that have ended, and returns whether any is left.
fn reap(exits: &SignalFd) -> bool {
    let _ = exits.read_signal();
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Err(nix::Error::ECHILD) => return false,
            _ => {}
        }
    }
}
