//! What the kernel lets this process use, and who set that limit.
//!
//! The affinity mask alone says which CPUs are usable, since the kernel keeps it inside the
//! cpuset. The cgroup files give the quota, which no mask shows, and the limiter's name. A file
//! that cannot be read sets no limit.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups, process::MountInfo};

use crate::model::{CpuSet, Error, Limiter, Limits, Quota};

/// The CPUs that this process may run on.
pub fn usable_cpus() -> Result<CpuSet, Error> {
    super::ffi::affinity().map_err(|error| Error::Affinity(error.to_string()))
}

/// The names and folders of this process's cgroup for `controller` and of its visible ancestors,
/// nearest first.
pub fn cgroups(controller: &str) -> Vec<(String, PathBuf)> {
    Cgroups::read(Path::new("/")).ancestry(controller)
}

impl Limits {
    /// Reads the limits of this process from `/proc` and `/sys` under `root`.
    pub fn read(root: &Path, affinity: CpuSet) -> Self {
        let cgroups = Cgroups::read(root);
        let online = read_set(&root.join("sys/devices/system/cpu/online"));
        let limiter = online.is_some_and(|online| online != affinity).then(|| {
            // A child inherits its parent's cpuset, so the highest cgroup with this one set it.
            let cpusets = cgroups
                .ancestry("cpuset")
                .into_iter()
                .filter_map(|(name, folder)| {
                    let files = [
                        "cpuset.cpus.effective",
                        "cpuset.effective_cpus",
                        "effective_cpus",
                    ];
                    Some((
                        name,
                        files.iter().find_map(|file| read_set(&folder.join(file)))?,
                    ))
                });
            let setter = cpusets.take_while(|(_, cpus)| *cpus == affinity).last();
            setter.map_or(Limiter::Affinity, |(name, _)| Limiter::Cpuset(name))
        });
        let quota = (cgroups.ancestry("cpu").into_iter())
            .filter_map(|(cgroup, folder)| {
                Some(Quota {
                    cpus: quota(&folder)?,
                    cgroup,
                })
            })
            .min_by(|a, b| a.cpus.total_cmp(&b.cpus));
        Self {
            cpus: affinity,
            limiter,
            quota,
        }
    }
}

/// The cgroups that this process is in, and where their hierarchies are mounted.
struct Cgroups<'a> {
    root: &'a Path,
    memberships: Vec<ProcessCGroup>,
    mounts: Vec<MountInfo>,
}

impl<'a> Cgroups<'a> {
    fn read(root: &'a Path) -> Self {
        let text = |file| read(&root.join("proc/self").join(file)).unwrap_or_default();
        let memberships = ProcessCGroups::from_buf_read(text("cgroup").as_bytes());
        // A host may have thousands of mounts, so only the cgroups' lines are parsed.
        let mounts = (text("mountinfo").lines())
            .filter(|line| line.contains(" - cgroup"))
            .filter_map(|line| MountInfo::from_line(line).ok())
            .collect();
        Self {
            root,
            memberships: memberships.map(|all| all.0).unwrap_or_default(),
            mounts,
        }
    }

    /// See [`cgroups`].
    fn ancestry(&self, controller: &str) -> Vec<(String, PathBuf)> {
        // On a hybrid system a controller is in a v1 hierarchy if one lists it, and otherwise in v2.
        let memberships = || self.memberships.iter();
        let v1 = memberships().find(|it| it.controllers.iter().any(|name| name == controller));
        let v2 = || memberships().find(|it| it.controllers.is_empty());
        let Some(cgroup) = v1.or_else(v2) else {
            return Vec::new();
        };
        let is_its_hierarchy = |mount: &&MountInfo| match v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        };
        let visible_in = |mount: &MountInfo| {
            // A container mounts its own cgroup, not the hierarchy's top.
            let top = unescape(&mount.root);
            let mount_point = unescape(&mount.mount_point.to_string_lossy());
            let mount_point = self.root.join(mount_point.trim_start_matches('/'));
            Vec::from_iter(Path::new(&cgroup.pathname).ancestors().map_while(|name| {
                let folder = mount_point.join(name.strip_prefix(&top).ok()?);
                Some((name.display().to_string(), folder))
            }))
        };
        let visible = self.mounts.iter().filter(is_its_hierarchy).map(visible_in);
        visible.max_by_key(Vec::len).unwrap_or_default()
    }
}

/// procfs-core leaves the kernel's octal escapes in the paths of `mountinfo`.
fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\134", "\\")
}

fn quota(folder: &Path) -> Option<f64> {
    let positive = |text: &str| {
        text.trim()
            .parse::<u64>()
            .ok()
            .filter(|&n| n > 0)
            .map(|n| n as f64)
    };
    if let Some(both) = read(&folder.join("cpu.max")) {
        let (time, period) = both.split_once(' ')?;
        return Some(positive(time)? / positive(period)?);
    }
    let value = |file| positive(&read(&folder.join(file))?);
    Some(value("cpu.cfs_quota_us")? / value("cpu.cfs_period_us")?)
}

/// Files in `/proc` report no size, so without a preallocated buffer they take many small reads.
pub(super) fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(8192);
    File::open(path)
        .ok()?
        .take(u64::MAX)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(super) fn read_set(path: &Path) -> Option<CpuSet> {
    read(path)?.parse().ok()
}
