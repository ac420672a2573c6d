//! Confines this process, so that no input can start a program, reach a host or touch the user's files.
//!
//! Inputs name files, and a bug in staging would write them anywhere. So the process gets a small
//! tmpfs for its root, and a network with no interface.

use std::fs;
use std::io;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chroot, getegid, geteuid};

/// Where the directory that the process started in appears. It has libFuzzer's corpus and findings.
pub(crate) const OUTPUT: &str = "/fuzz";

/// Enters the sandbox, with its root as the current directory. The process must have one thread.
pub(crate) fn enter() -> io::Result<()> {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;

    let (root, output, none) = ("root", &*format!("root{OUTPUT}"), None::<&str>);
    fs::create_dir_all(root)?;
    mount(
        none,
        root,
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=16m"),
    )?;
    fs::create_dir(output)?;
    mount(Some("."), output, none, MsFlags::MS_BIND, none)?;
    // A namespace that maps no user has no privilege over any file, so permission bits hold.
    unshare(CloneFlags::CLONE_NEWUSER)?;
    chroot(root)?;
    std::env::set_current_dir("/")
}
