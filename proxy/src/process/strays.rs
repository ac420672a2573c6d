//! Strays: processes whose parent has ended, and which this subreaper has inherited.
//!
//! Whatever a rank starts is either a stray or has one among its ancestors once the rank is gone.
//! So killing strays until none is left ends a whole job, daemons included. Only this process's own
//! children are ever signalled, and their numbers cannot be reused before it reaps them.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};
use procfs_core::FromRead;
use procfs_core::process::Stat;

use super::children;
use crate::pmix;

/// How long killed processes get to go. Giving back much memory, or a GPU, takes seconds.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// One stray.
pub(crate) struct Stray {
    pub(crate) pid: Pid,
    pub(crate) stat: Stat,
}

impl Stray {
    /// Whether its standard input is a pipe.
    pub(crate) fn reads_a_pipe(&self) -> bool {
        let input = fs::read_link(format!("/proc/{}/fd/0", self.pid));
        input.is_ok_and(|input| input.as_os_str().as_encoded_bytes().starts_with(b"pipe:"))
    }

    /// The value that a variable had when the process started.
    pub(crate) fn variable(&self, name: &str) -> Option<Vec<u8>> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|e| e.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.map(<[u8]>::to_vec)
    }
}

/// The strays that this process has now.
pub(crate) fn strays() -> Vec<Stray> {
    if !children::reap_all() {
        return Vec::new();
    }
    let read = |pid| Stat::from_file(format!("/proc/{pid}/stat")).map(|stat| Stray { pid, stat });
    let unregistered = own_children(false).filter(|&pid| !children::is_registered(pid));
    unregistered.filter_map(|pid| read(pid).ok()).collect()
}

/// The names of this process's strays, each once.
pub fn names() -> Vec<String> {
    let names = strays().into_iter().map(|stray| stray.stat.comm);
    std::collections::BTreeSet::from_iter(names)
        .into_iter()
        .collect()
}

/// Kills every descendant of this process, and waits until they are gone. A PMIx server first gets
/// a moment to remove the ranks' files.
pub fn sweep() {
    let start = Instant::now();
    let mut pause = Duration::from_micros(200);
    while children::reap_all() && start.elapsed() < KILL_TIMEOUT {
        for pid in own_children(true) {
            let gets_time = start.elapsed() < pmix::SERVER_GRACE && pmix::is_server(pid);
            let _ = kill(
                pid,
                if gets_time {
                    pmix::SERVER_STOP
                } else {
                    Signal::SIGKILL
                },
            );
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
pub(crate) fn children_of(process: impl std::fmt::Display, threads: &[i32]) -> Option<Vec<i32>> {
    let list = |thread| fs::read_to_string(format!("/proc/{process}/task/{thread}/children")).ok();
    let all = threads
        .iter()
        .filter_map(list)
        .reduce(|all, more| all + &more)?;
    Some(all.split(' ').filter_map(|pid| pid.parse().ok()).collect())
}

pub(crate) fn numbered_entries(directory: &str) -> Vec<i32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}
