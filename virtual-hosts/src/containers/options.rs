//! The options of `docker run` that all of a group's containers have: their user, their memory
//! and the files of this machine that they see.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use nix::sys::sysinfo::sysinfo;
use nix::unistd::{getegid, geteuid, getgroups};

use super::Image;
use super::keeper::Group;
use super::runtime::Runtime;
use crate::{VirtualHosts, VirtualHostsError};

const FIXED: [&str; 10] = [
    "run",
    "--rm",
    "--pull=never",
    "--init",
    "--entrypoint=",
    "--no-healthcheck",
    // `podman rm --force` would wait ten seconds for a process that ignores SIGTERM.
    "--stop-signal=SIGKILL",
    // MPI libraries read the memory of a host's other ranks.
    "--cap-add=SYS_PTRACE",
    // SELinux would deny the mounts, unless the user's files were relabelled.
    "--security-opt=label=disable",
    // A daemon that remaps users would give the files another owner.
    "--userns=host",
];

#[derive(Debug)]
pub(super) struct RunOptions {
    common: Vec<OsString>,
    pub(super) image: Image,
    pub(super) executable: PathBuf,
}

impl RunOptions {
    pub(super) fn new(
        hosts: &VirtualHosts,
        image: &Image,
        runtime: &Runtime,
        executable: &Path,
    ) -> Result<Self, VirtualHostsError> {
        let directory = std::env::current_dir()
            .map_err(|error| VirtualHostsError::system("find the working directory", &error))?;
        if directory.parent().is_none() {
            return Err(VirtualHostsError::RootDirectory);
        }
        let mut common = Vec::from(FIXED.map(OsString::from));
        common.extend(user(runtime).into_iter().map(OsString::from));
        // Linux's default for `/dev/shm`, where Docker's is 64 MB. It is a limit, and reserves nothing.
        let half_of_memory = sysinfo().map_or(1 << 30, |info| info.ram_total() / 2);
        common.push(format!("--shm-size={half_of_memory}").into());
        common.extend(["--workdir".into(), directory.clone().into()]);
        for folder in &hosts.tmpfs {
            common.extend(["--tmpfs".into(), folder.clone()]);
        }
        // A runtime refuses two mounts in one place, so the last one stands.
        let mut mounts = BTreeMap::from([
            (&*directory, mount(&directory, &directory, false)),
            (executable, mount(executable, executable, true)),
        ]);
        for [from, to] in &hosts.binds {
            mounts.insert(
                to.as_ref(),
                mount(&directory.join(from), to.as_ref(), false),
            );
        }
        common.extend(mounts.into_values());
        Ok(Self {
            common,
            image: image.clone(),
            executable: executable.into(),
        })
    }

    /// The arguments that start a container of `group` with its `own` options. Its command follows.
    pub(super) fn run(&self, group: &Group, own: Vec<impl Into<OsString>>) -> Vec<OsString> {
        let mut args = self.common.clone();
        args.push(format!("--label={}", group.label()).into());
        args.extend(own.into_iter().map(Into::into));
        // The user's options come last, so that they win.
        args.extend_from_slice(&self.image.run_args);
        args.extend(["--".into(), self.image.name.clone().into()]);
        args
    }
}

/// The options by which files that a container writes belong to this process's user.
fn user(runtime: &Runtime) -> Vec<String> {
    if runtime.is_rootless {
        return vec!["--user=0:0".into()];
    }
    let mut options = vec![format!("--user={}:{}", geteuid(), getegid())];
    let groups = getgroups().unwrap_or_default().into_iter();
    options.extend(groups.map(|group| format!("--group-add={group}")));
    // The image may have no name for this user. Python, for one, then reads this variable.
    options.push("--env=USER".into());
    options
}

/// The option that shows `from` as `to`. Unlike `--volume`, it takes any path, and never creates
/// `from`.
pub(super) fn mount(from: &Path, to: &Path, is_read_only: bool) -> OsString {
    let mut option = OsString::from("--mount=type=bind");
    for (key, path) in [("source", from), ("target", to)] {
        option.push(format!(",\"{key}="));
        option.push(double_quotes(path.as_os_str()));
        option.push("\"");
    }
    if is_read_only {
        option.push(",readonly");
    }
    option
}

/// `text` as it is written inside a quoted field of CSV.
fn double_quotes(text: &OsStr) -> OsString {
    let pieces = Vec::from_iter(text.as_bytes().split(|&byte| byte == b'"'));
    OsString::from_vec(pieces.join(&b"\"\""[..]))
}
