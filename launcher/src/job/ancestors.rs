//! The environments with which this process's ancestors were started, as `/proc` shows them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{fs, iter};

use procfs_core::FromRead;
use procfs_core::process::Stat;

pub(super) struct Ancestor {
    pub(super) pid: u32,
    /// The contents of `/proc/PID/environ`.
    environment: Vec<u8>,
}

impl Ancestor {
    /// The parent first. They end before the first one whose environment this user may not read.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let parent_of = |pid: &u32| {
            let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
            stat.ppid.try_into().ok()
        };
        iter::successors(Some(std::os::unix::process::parent_id()), parent_of).map_while(|pid| {
            let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
            Some(Self { pid, environment })
        })
    }

    /// Each name, with its value.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        let entries = self.environment.split(|&byte| byte == 0);
        entries.filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        })
    }

    pub(super) fn variable(&self, name: &str) -> Option<&OsStr> {
        let found = self.variables().find(|entry| entry.0 == name);
        found.map(|(_, value)| value)
    }
}

/// The value of the variable `name` in the nearest ancestor of this process that was started with it.
pub fn variable_of_an_ancestor(name: &str) -> Option<OsString> {
    Ancestor::all().find_map(|ancestor| ancestor.variable(name).map(OsString::from))
}
