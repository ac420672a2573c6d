//! What a host sees in place of this machine's files. No mount here shows on the machine itself.
//!
//! The holder makes the mounts that are the same for all hosts, and each host starts from a copy
//! of those.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::failure::{During, Step, StepResult};
use super::network::address;
use crate::VirtualHosts;

/// Where the holder keeps the sources of mounts, until each host covers it with its own.
const SCRATCH: &str = "/dev/shm";

/// Folders that are emptied where they exist. nscd would answer with this machine's idea of host
/// names, and through the others MPI libraries would find a real fabric and bypass the network.
const HIDDEN: [&str; 6] = [
    "/var/run/nscd",
    "/dev/infiniband",
    "/sys/class/infiniband",
    "/sys/class/infiniband_verbs",
    "/sys/class/infiniband_mad",
    "/sys/class/cxi",
];

const NONE: Option<&str> = None;

/// Keeps the mounts of a new namespace from the machine. What the machine mounts later, as an
/// automounter does, still arrives.
pub(super) fn stop_propagation() -> StepResult<()> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE).during(step("/"))
}

pub(super) fn prepare_shared(hosts: &VirtualHosts) -> StepResult<()> {
    stop_propagation()?;
    empty(SCRATCH)?;
    fs::create_dir(format!("{SCRATCH}/sys")).during(step(SCRATCH))?;
    replace("hosts", &host_table(hosts))?;
    if let Ok(sources) = fs::read_to_string("/etc/nsswitch.conf") {
        replace("nsswitch.conf", &with_hosts_from_files(&sources))?;
    }
    let mut present = HIDDEN.into_iter().filter(|path| Path::new(path).is_dir());
    present.try_for_each(empty)
}

/// The caller must be in all of the host's namespaces.
pub(super) fn prepare_host(hosts: &VirtualHosts) -> StepResult<()> {
    let new = |kind, at: &str| mount(Some(kind), at, Some(kind), flags_like(at), NONE);
    new("proc", "/proc").during(Step::MountKernelFiles)?;
    // Only a new sysfs lists this host's interfaces, and MPI libraries look there. On `/sys` itself
    // it would hide the cgroups. It is read-only, since that is all that a container allows.
    let (sys, flags) = (
        format!("{SCRATCH}/sys"),
        flags_like("/sys") | MsFlags::MS_RDONLY,
    );
    mount(Some("sysfs"), &*sys, Some("sysfs"), flags, NONE).during(Step::MountKernelFiles)?;
    for folder in ["/sys/class/net", "/sys/devices/virtual/net"] {
        bind(format!("{SCRATCH}{folder}"), folder)?;
    }
    if Path::new("/dev/mqueue").is_dir() {
        new("mqueue", "/dev/mqueue").during(step("/dev/mqueue"))?;
    }
    empty(SCRATCH)?;
    hosts.tmpfs.iter().try_for_each(empty)?;
    hosts.binds.iter().try_for_each(|[from, to]| bind(from, to))
}

/// The flags for a new copy of the kernel's file system at `place`. In a user namespace it must treat
/// access times as the old one does, and WSL, for one, mounts with `noatime`.
fn flags_like(place: &str) -> MsFlags {
    let old = statvfs(place).map_or(FsFlags::ST_RELATIME, |it| it.flags());
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    flags.set(MsFlags::MS_NOATIME, old.contains(FsFlags::ST_NOATIME));
    flags.set(MsFlags::MS_NODIRATIME, old.contains(FsFlags::ST_NODIRATIME));
    let is_strict = !old.intersects(FsFlags::ST_NOATIME | FsFlags::ST_RELATIME);
    flags.set(MsFlags::MS_STRICTATIME, is_strict);
    flags
}

fn host_table(hosts: &VirtualHosts) -> String {
    let mut table = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for (index, names) in hosts.host_table() {
        let _ = writeln!(table, "{} {}", address(index), names.join(" "));
    }
    table
}

/// A resolver such as systemd's runs outside the hosts, and may be asked ahead of `/etc/hosts`.
fn with_hosts_from_files(nsswitch: &str) -> String {
    let lines = nsswitch.lines();
    let others = lines.filter(|line| !line.trim_start().starts_with("hosts"));
    Vec::from_iter(others.chain(["hosts: files\n"])).join("\n")
}

/// Covers the file `name` in `/etc` with `text`.
fn replace(name: &str, text: &str) -> StepResult<()> {
    let (source, place) = (format!("{SCRATCH}/{name}"), format!("/etc/{name}"));
    fs::write(&source, text).during(step(&place))?;
    fs::set_permissions(&source, fs::Permissions::from_mode(0o644)).during(step(&place))?;
    bind(source, place)
}

fn empty(folder: impl AsRef<Path>) -> StepResult<()> {
    let (folder, flags) = (folder.as_ref(), MsFlags::MS_NOSUID | MsFlags::MS_NODEV);
    mount(Some("tmpfs"), folder, Some("tmpfs"), flags, NONE).during(step(folder))
}

pub(super) fn bind(from: impl AsRef<Path>, to: impl AsRef<Path>) -> StepResult<()> {
    let (to, flags) = (to.as_ref(), MsFlags::MS_BIND | MsFlags::MS_REC);
    mount(Some(from.as_ref()), to, NONE, flags, NONE).during(step(to))
}

fn step(place: impl AsRef<Path>) -> Step {
    Step::Mount(place.as_ref().display().to_string())
}
