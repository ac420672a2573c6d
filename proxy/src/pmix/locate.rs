//! Finds the libpmix that suits a rank, and the environment to load it in.
//!
//! The best one is the very file that the connecting program has loaded. That program may be the
//! child of a wrapper script that loaded a module first, so it is found by the namespace in its
//! environment, and asked through `/proc`.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Pid;

use super::LIBRARY_VARIABLE;
use rankrun_process::orphans::numbered_entries;
use rankrun_process::threads;
use rankrun_tree::protocol::{Patterns, Variables};

const SONAME: &str = "libpmix.so.2";
/// The pause before each look at a new rank's libraries. A job that ends sooner pays for none.
const LOOK_PAUSES_MS: [u64; 2] = [50, 200];

/// What libpmix, its dependencies and hwloc take from the environment.
const SETTINGS: [&str; 8] = [
    "HOME",
    "PATH",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "HWLOC_*",
    "PMIX_MCA_*",
    "PMIX_INSTALL_PREFIX",
    LIBRARY_VARIABLE,
];

/// The environment and libraries of the process that connected.
pub(super) struct RankProcess {
    pub(super) variables: Variables,
    /// The PMIx and MPI libraries that it has loaded.
    loaded: Vec<PathBuf>,
}

impl RankProcess {
    /// Finds a process of `namespace`. If none can be read, the proxy's own environment is used.
    pub(super) fn find(namespace: &str) -> Self {
        let marker = format!("PMIX_NAMESPACE={namespace}");
        let mut processes = numbered_entries("/proc");
        // Start with the pids just above the proxy's: the ranks were started after it.
        processes.sort_unstable_by_key(|&pid| (pid as u32).wrapping_sub(std::process::id()));

        // Prefer a process that has libpmix or libmpi mapped. Wrapper scripts and static programs
        // have neither.
        let mut best = None;
        for client in processes
            .into_iter()
            .filter_map(|pid| Self::read(pid, &marker))
        {
            if !best.insert(client).loaded.is_empty() {
                break;
            }
        }
        let mut client = best.unwrap_or_else(|| Self {
            variables: std::env::vars_os().collect(),
            loaded: Vec::new(),
        });
        client
            .variables
            .retain(|(name, _)| Patterns::any_match(&SETTINGS, name));
        client
    }

    fn read(pid: i32, marker: &str) -> Option<Self> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        if process.metadata().ok()?.uid() != nix::unistd::geteuid().as_raw() {
            return None;
        }
        let environment = fs::read(process.join("environ")).ok()?;
        let assignments = || environment.split(|&byte| byte == 0);
        assignments().find(|assignment| *assignment == marker.as_bytes())?;
        Some(Self {
            variables: assignments().filter_map(super::split_assignment).collect(),
            loaded: loaded_libraries(&fs::read(process.join("maps")).ok()?),
        })
    }

    pub(super) fn variable(&self, name: &str) -> Option<&OsString> {
        let (_, value) = self.variables.iter().find(|(key, _)| key == name)?;
        Some(value).filter(|value| !value.is_empty())
    }

    /// The libraries to try, best first. The user's choice is the only one, if there is one.
    pub(super) fn libraries(&self) -> Vec<PathBuf> {
        if let Some(chosen) = self.variable(LIBRARY_VARIABLE) {
            return vec![chosen.into()];
        }
        let (own, mpi): (Vec<_>, Vec<_>) = self
            .loaded
            .iter()
            .partition(|path| is_named(path, "libpmix"));
        let beside = mpi.into_iter().map(|path| path.with_file_name(SONAME));
        // A program in a container may map files that do not exist outside it.
        let present = own
            .into_iter()
            .cloned()
            .chain(beside)
            .filter(|path| path.exists());
        present.chain([SONAME.into()]).collect()
    }
}

/// Whether the new process `pid` loads libpmix as it starts, as a program linked to Open MPI 5 does.
pub(super) async fn loads_libpmix(pid: Pid) -> bool {
    let look = move || {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let loaded = loaded_libraries(&maps);
        loaded.iter().any(|path| is_named(path, "libpmix"))
    };
    for pause in LOOK_PAUSES_MS {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        // Reading `maps` waits for a process that is stuck on a file server.
        if let Ok(true) = threads::on_thread("pmix", look).await {
            return true;
        }
    }
    false
}

/// Python packages put a hash into the names of the libraries that they bundle.
fn is_named(path: &Path, library: &str) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let rest = name.strip_prefix(library.as_bytes());
    rest.is_some_and(|rest| rest.starts_with(b".so") || rest.starts_with(b"-"))
}

/// Parses `/proc/PID/maps` as bytes: `procfs-core` rejects the whole file if a path is not UTF-8.
fn loaded_libraries(maps: &[u8]) -> Vec<PathBuf> {
    let lines = maps.split(|&byte| byte == b'\n');
    let paths = lines.filter_map(|line| Some(&line[memchr::memchr(b'/', line)?..]));
    let paths = paths.map(|path| Path::new(OsStr::from_bytes(path)));
    let wanted = |path: &&Path| is_named(path, "libpmix") || is_named(path, "libmpi");
    let mut paths: Vec<PathBuf> = paths.filter(wanted).map(PathBuf::from).collect();
    paths.dedup();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_own_libpmix_comes_first_then_the_one_beside_its_mpi() {
        let root = tempfile::tempdir().unwrap();
        let [mpi, beside, own] =
            ["libmpi.so.40.1", SONAME, "libpmix-1a2b.so.2.6"].map(|name| root.path().join(name));
        for file in [&beside, &own] {
            fs::write(file, "").unwrap();
        }
        let line = |path: &Path| format!("7f00-7f10 r--p 0 fe:01 9    {}\n", path.display());
        let elsewhere = Path::new("/in/a/container/libpmix.so.2");
        let maps = [&mpi, &mpi, elsewhere, &own].map(line).concat();
        let mut client = RankProcess {
            variables: Vec::new(),
            loaded: loaded_libraries(maps.as_bytes()),
        };
        assert_eq!(client.libraries(), [own, beside, SONAME.into()]);

        client
            .variables
            .push((LIBRARY_VARIABLE.into(), "/chosen.so".into()));
        assert_eq!(client.libraries(), [Path::new("/chosen.so")]);
    }
}
