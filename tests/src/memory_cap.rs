//! A limit on the memory of the commands that enter it.

use std::fs;
use std::path::PathBuf;

use procfs_core::{FromRead, ProcessCGroups};

use crate::require;

/// A memory cgroup inside this process's own, so that the limits on the tests still hold.
#[derive(Debug)]
pub struct MemoryCap(PathBuf);

impl MemoryCap {
    /// It is `None` if the test must be skipped.
    pub fn new(mebibytes: u32) -> Option<Self> {
        // Not rankrun's own look-up of cgroups, which is what the callers test.
        let own = ProcessCGroups::from_file("/proc/self/cgroup").map_or(Vec::new(), |all| all.0);
        let v1 = own.iter().find(|cgroup| cgroup.controllers == ["memory"]);
        let parent = v1.or(own.iter().find(|cgroup| cgroup.controllers.is_empty()));
        let parent = parent.map(|cgroup| cgroup.controllers.concat() + &cgroup.pathname);
        let folder = tempfile::Builder::new()
            .prefix("rankrun-test-")
            .tempdir_in(format!("/sys/fs/cgroup/{}", parent.unwrap_or_default()));
        let cap = folder.ok().map(|folder| Self(folder.keep()));
        let cap = cap.filter(|cap| {
            let set = |(file, value): &(&str, &str)| fs::write(cap.0.join(file), value).is_ok();
            let limit = format!("{mebibytes}M");
            let limits = [
                ("memory.max", &*limit),
                ("memory.limit_in_bytes", &limit),
                ("memory.swap.max", "0"),
                ("memory.swappiness", "0"),
            ];
            limits.each_ref().map(set)[..2].contains(&true)
        });
        require(cap.is_some(), "a memory cgroup of its own").and(cap)
    }

    /// A shell command that enters it.
    pub fn enter(&self) -> String {
        format!("echo $$ >{}/cgroup.procs", self.0.display())
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
