//! What ranks inherit from the process that launches them.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::resource::Resource;
use nix::sys::stat::{Mode, umask};
use rankrun_process::Limit;
use rankrun_tree::protocol::Inheritance;

use crate::Job;

/// The signals that a caller may have chosen to ignore for the whole job, as `nohup` does.
const IGNORABLE: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// The resources whose soft limits reach the ranks of every host by default.
const FORWARDED_LIMITS: [Resource; 4] = [
    Resource::RLIMIT_STACK,
    Resource::RLIMIT_CORE,
    Resource::RLIMIT_FSIZE,
    Resource::RLIMIT_NOFILE,
];

/// A snapshot of the calling process's host, variables, directory and settings.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) host: String,
    pub(crate) variables: Arc<[(OsString, OsString)]>,
    /// `None` if it has been removed.
    pub(crate) directory: Option<PathBuf>,
    pub(crate) inheritance: Inheritance,
}

impl Job {
    /// Takes `variables` as the caller's environment, in place of this process's. Many jobs can
    /// share one copy.
    pub fn caller_env(&mut self, variables: impl Into<Arc<[(OsString, OsString)]>>) -> &mut Self {
        self.caller.variables = variables.into();
        self
    }

    /// The ranks' file mode creation mask. The default is this process's.
    pub fn umask(&mut self, mask: u32) -> &mut Self {
        self.caller.inheritance.umask = mask;
        self
    }
}

impl Caller {
    pub(crate) fn current() -> Self {
        // `umask(2)` can read the mask only by changing it, which other threads would notice.
        // procfs-core parses every field, which costs each launch 200 more allocations and, in a
        // debug build, 130 microseconds against 30.
        let status = std::fs::read("/proc/self/status").unwrap_or_default();
        // The file has the process's name, which need not be UTF-8.
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str, radix| {
            let value = status.lines().find_map(|line| line.strip_prefix(name))?;
            u64::from_str_radix(value.trim(), radix).ok()
        };
        let ignored = field("SigIgn:", 16).unwrap_or(0);
        Self {
            host: rankrun_tree::host_names::own_name(),
            variables: std::env::vars_os().collect(),
            directory: std::env::current_dir().ok().map(logical_path),
            inheritance: Inheritance {
                umask: field("Umask:", 8).map_or_else(umask_before_linux_4_7, |mask| mask as u32),
                limits: FORWARDED_LIMITS
                    .into_iter()
                    .filter_map(Limit::current)
                    .collect(),
                ignored_signals: IGNORABLE
                    .into_iter()
                    .filter(|s| ignored >> (s - 1) & 1 == 1)
                    .collect(),
            },
        }
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&OsStr> {
        let entry = self
            .variables
            .iter()
            .find(|(candidate, _)| candidate == name);
        entry.map(|(_, value)| value.as_os_str())
    }
}

/// `$PWD`, if it leads to `directory`. It is the name that other hosts know: the true path may be
/// an automounter's, or this host's own mount point.
fn logical_path(directory: PathBuf) -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let logical = std::env::var_os("PWD").map(PathBuf::from);
    let logical = logical.filter(|path| path.is_absolute() && *path != directory);
    logical
        .filter(|path| identity(path) == identity(&directory))
        .unwrap_or(directory)
}

/// Older kernels do not show the mask in `/proc`.
fn umask_before_linux_4_7() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}
