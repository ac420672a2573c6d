//! Orphans: processes whose parent has exited, and which this subreaper has adopted.
//!
//! Once a child is gone, each of its descendants is an orphan or has one among its ancestors. So
//! killing children until none is left ends them all, daemons included. Only this process's own
//! children are signalled, and their pids cannot be reused before it reaps them.
//!
//! This code runs on an event loop. It therefore opens neither `stat` nor `environ` in `/proc`,
//! which wait for locks that a process stuck on a file server may hold for ever.
//! `procfs-core` parses `status`; it has no parser for `comm` or `children`.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::CStr;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::resource::Resource;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getpid, getsid};
use procfs_core::FromRead;

use crate::capture::printable;
use crate::children;

/// A kind of process that [`kill_descendants`] asks to stop, so that it can clean up, before it kills it.
#[derive(Clone, Copy, Debug)]
pub struct GracefulStop {
    /// The process's name, as in `/proc/PID/comm`.
    pub name: &'static CStr,
    /// The signal that asks it to stop.
    pub signal: Signal,
    /// How long it gets before SIGKILL.
    pub grace: Duration,
}

impl GracefulStop {
    fn applies_to(self, pid: Pid) -> bool {
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        name.trim_ascii_end() == self.name.to_bytes()
    }
}

/// How long killed processes get to exit. Freeing much memory, or a GPU, takes seconds.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// An adopted child.
#[derive(Debug)]
pub struct Orphan {
    /// Its process id.
    pub pid: Pid,
    /// Its process group.
    pub group: Pid,
}

impl Orphan {
    /// Its name, without control characters, so that it is safe to print.
    pub fn name(&self) -> String {
        printable(self.read("comm").trim_end_matches('\n'))
    }

    /// Whether it is neither in this process's session, nor in one that any of `leaders` began.
    pub fn is_daemon(&self, leaders: &HashSet<Pid>) -> bool {
        let session = getsid(Some(self.pid));
        session != getsid(None) && !session.is_ok_and(|session| leaders.contains(&session))
    }

    /// Whether its standard input is a pipe.
    pub fn reads_a_pipe(&self) -> bool {
        let input = fs::read_link(format!("/proc/{}/fd/0", self.pid));
        input.is_ok_and(|input| input.as_os_str().as_encoded_bytes().starts_with(b"pipe:"))
    }

    /// Whether it catches or blocks `signal`, which must be from 1 to 64.
    pub fn handles(&self, signal: i32) -> bool {
        let status = procfs_core::process::Status::from_read(self.read("status").as_bytes());
        status.is_ok_and(|status| (status.sigcgt | status.sigblk) & (1 << (signal - 1)) != 0)
    }

    /// Its soft limit on `resource`. `None` if it has changed its user or group.
    pub fn soft_limit(&self, resource: Resource) -> Option<u64> {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        let (pid, keep) = (self.pid.as_raw(), std::ptr::null());
        // SAFETY: with a null new limit, the call only writes to `limit`.
        let result = unsafe { libc::prlimit(pid, resource as _, keep, &mut limit) };
        (result == 0).then_some(limit.rlim_cur)
    }

    fn read(&self, file: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Reaps every child that has ended, and lists the remaining ones that nobody registered.
pub fn orphans() -> Vec<Orphan> {
    if !children::reap_all() {
        return Vec::new();
    }
    let read = |pid| getpgid(Some(pid)).map(|group| Orphan { pid, group });
    let unregistered = own_children(false).filter(|&pid| !children::is_registered(pid));
    unregistered.filter_map(|pid| read(pid).ok()).collect()
}

/// Kills every descendant of this process, and waits up to [`KILL_TIMEOUT`] until they are gone.
pub fn kill_descendants(graceful: GracefulStop) {
    let start = Instant::now();
    let mut pause = Duration::from_micros(200);
    while children::reap_all() && start.elapsed() < KILL_TIMEOUT {
        for pid in own_children(true) {
            let signal = match start.elapsed() < graceful.grace && graceful.applies_to(pid) {
                true => graceful.signal,
                false => Signal::SIGKILL,
            };
            let _ = kill(pid, signal);
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(20));
    }
}

/// The kernel lists children by thread, and gives orphans to the main one.
fn own_children(of_all_threads: bool) -> impl Iterator<Item = Pid> {
    let threads = match of_all_threads {
        true => numbered_entries("/proc/self/task"),
        false => vec![getpid().as_raw()],
    };
    let candidates = children_of("self", &threads).unwrap_or_else(|| numbered_entries("/proc"));
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let is_ours = move |&pid: &Pid| waitid(Id::Pid(pid), peek) != Err(nix::Error::ECHILD);
    candidates.into_iter().map(Pid::from_raw).filter(is_ours)
}

/// The children of these threads of a process. `None` on a kernel without CONFIG_PROC_CHILDREN.
pub fn children_of(process: impl std::fmt::Display, threads: &[i32]) -> Option<Vec<i32>> {
    let list = |thread| fs::read_to_string(format!("/proc/{process}/task/{thread}/children")).ok();
    let all = threads
        .iter()
        .filter_map(list)
        .reduce(|all, more| all + &more)?;
    Some(all.split(' ').filter_map(|pid| pid.parse().ok()).collect())
}

/// The entries of a directory whose names are numbers, such as the pids in `/proc`.
pub fn numbered_entries(directory: &str) -> Vec<i32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}
