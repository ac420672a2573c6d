//! Processes as `/proc` shows them, those on test hosts included.
//!
//! A run's processes are known by a mark: a unique soft `RLIMIT_LOCKS`. Linux ignores that limit,
//! and unlike a variable, a session or a parent, it is kept by a process that clears its
//! environment or daemonises.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

/// A process that was alive when it was listed.
#[derive(Clone, Debug)]
pub struct Process {
    /// Its id on this machine, which differs from its id on a test host.
    pub pid: u32,
    /// Its parent's id.
    pub parent: u32,
    /// Its arguments, joined by spaces.
    pub command: String,
    /// Identifies its PID namespace, and so its host.
    pub(crate) namespace: Option<PathBuf>,
}

impl Process {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").expect("/proc is mounted");
        entries.filter_map(|entry| Self::find(entry.ok()?.file_name().to_str()?.parse().ok()?))
    }

    /// The process with this id, unless it has ended.
    pub fn find(pid: u32) -> Option<Self> {
        let stat = stat(pid).filter(|stat| !matches!(stat.state, 'Z' | 'X'))?;
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let command = String::from_utf8_lossy(&command).replace('\0', " ");
        Some(Self {
            pid,
            parent: stat.ppid.cast_unsigned(),
            command: command.trim_end().into(),
            namespace: fs::read_link(format!("/proc/{pid}/ns/pid")).ok(),
        })
    }

    /// Whether it runs a program file with this name. A launcher's [standby](Self::is_standby) does
    /// not count, because it appears at a moment that no test controls.
    pub fn is(&self, program: &str) -> bool {
        self.runs(program) && !self.is_standby()
    }

    /// Whether it is the child that sends a launcher's heartbeats during a debugger's stop. Unlike a
    /// keeper or a proxy, that is a fork of rankrun that stays in its parent's process group.
    pub fn is_standby(&self) -> bool {
        let is_fork = |stat: &Stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        self.runs("rankrun") && stat(self.pid).is_some_and(|it| is_fork(&it) && it.pgrp != it.pid)
    }

    fn runs(&self, program: &str) -> bool {
        fs::read_link(format!("/proc/{}/exe", self.pid)).is_ok_and(|path| path.ends_with(program))
    }

    /// Whether a signal has stopped it.
    pub fn is_stopped(&self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.state == 'T')
    }

    /// The most memory that it has had resident, in KiB.
    pub fn peak_memory(&self) -> Option<u64> {
        self.number("status", "VmHWM:")
    }

    /// What `/proc` has in the file of this name, for each of its threads.
    pub fn of_threads(&self, file: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid))
            .into_iter()
            .flatten();
        let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join(file)).ok();
        threads.flatten().filter_map(read).collect()
    }

    /// Sends it a signal, if it is still there.
    pub fn signal(&self, signal: Signal) {
        let _ = kill(Pid::from_raw(self.pid.cast_signed()), signal);
    }

    pub(crate) fn mark(&self) -> Option<u64> {
        self.number("limits", "Max file locks")
    }

    /// The number after `label` in one of its files in `/proc`. Tests poll this for every process
    /// of the machine, and procfs-core would parse each whole file.
    fn number(&self, file: &str, label: &str) -> Option<u64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid)).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse().ok()
    }
}

fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}
