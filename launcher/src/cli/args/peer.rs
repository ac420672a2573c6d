//! The launcher that rankrun stands in for, when it is called as `mpirun`, `mpiexec` or
//! `mpiexec.hydra`: the first program of that name on `PATH` that is not rankrun.
//!
//! The family is inferred from file names, because running the launcher would cost more than a
//! whole launch.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{AccessFlags, access};

use crate::pinning::Peer;

const NAMES: [&str; 3] = ["mpirun", "mpiexec", "mpiexec.hydra"];

/// Set for a peer that is asked for its version, in case it is a script that runs rankrun.
const VERSION_PROBE: &str = "RANKRUN_VERSION_PROBE";

/// The version text when there is no peer. Tools that see `HYDRA` use Hydra's flags; an MPI
/// library's name would mislead them.
const NO_PEER: &str = "HYDRA command lines are accepted\n";

/// Another launcher.
#[derive(Debug)]
pub(super) struct PeerLauncher {
    /// The directory of `PATH` that has it, joined with its name.
    path: PathBuf,
    /// The same file, with every symbolic link resolved.
    pub(super) resolved: PathBuf,
    /// `None` for Intel MPI and for an unknown launcher, which get rankrun's own behaviour.
    pub(super) family: Option<Peer>,
}

impl PeerLauncher {
    /// `None` under the name `rankrun`, and when `PATH` has no other launcher of our name.
    pub(super) fn find() -> Option<Self> {
        candidates(own_name()?).next()
    }
}

/// What `--version` prints after rankrun's own line.
pub(super) fn version() -> Vec<u8> {
    let Some(name) = own_name().filter(|_| std::env::var_os(VERSION_PROBE).is_none()) else {
        return Vec::new();
    };
    candidates(name)
        .find_map(|peer| version_of(&peer.path))
        .unwrap_or_else(|| NO_PEER.into())
}

/// `None` if the launcher fails, prints nothing, or turns out to be rankrun.
fn version_of(launcher: &Path) -> Option<Vec<u8>> {
    // Intel's mpirun is a script that runs the first mpiexec.hydra on PATH.
    let mut path = launcher.parent()?.as_os_str().to_owned();
    path.push(":");
    path.push(std::env::var_os("PATH")?);
    let output = Command::new(launcher)
        .arg("--version")
        .env("PATH", path)
        .env(VERSION_PROBE, "1")
        .stdin(Stdio::null())
        .output()
        .ok()?;
    // Open MPI 1 prints its version on standard error.
    let text = [output.stdout, output.stderr]
        .into_iter()
        .find(|text| !text.is_empty())?;
    (output.status.success() && !text.starts_with(b"rankrun ")).then_some(text)
}

/// The name under which rankrun was called, if that is another launcher's.
fn own_name() -> Option<&'static str> {
    let called = PathBuf::from(std::env::args_os().next()?);
    let called = called.file_name()?;
    NAMES.into_iter().find(|name| called == *name)
}

fn candidates(name: &'static str) -> impl Iterator<Item = PeerLauncher> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories: Vec<_> = std::env::split_paths(&path).collect();
    directories.into_iter().filter_map(move |directory| {
        // An empty entry means the current directory.
        let path = Path::new(".").join(directory).join(name);
        access(&path, AccessFlags::X_OK).ok()?;
        if path.is_dir() || is_marked(&path) {
            return None;
        }
        let resolved = path.canonicalize().ok()?;
        let file_name = resolved.file_name().filter(|name| *name != "rankrun")?;
        Some(PeerLauncher {
            family: family(resolved.parent()?, file_name),
            path,
            resolved,
        })
    })
}

fn is_marked(program: &Path) -> bool {
    let mut page = [0; 4096];
    let read = File::open(program).and_then(|mut file| file.read(&mut page));
    read.is_ok() && memchr::memmem::find(&page, &crate::cli::ELF_NOTE_NAME).is_some()
}

/// The file's own name counts first, since a distribution's `/usr/bin` may hold several families.
fn family(directory: &Path, file_name: &OsStr) -> Option<Peer> {
    let has = |sibling| directory.join(sibling).exists();
    match file_name.to_str() {
        Some("orterun") => Some(Peer::OpenMpi4),
        // Intel MPI, whose launcher has the same name as Hydra.
        _ if has("hydra_bstrap_proxy") => None,
        Some("mpiexec.hydra") => Some(Peer::Hydra),
        _ if has("orted") => Some(Peer::OpenMpi4),
        _ if has("ompi_info") => Some(Peer::OpenMpi5),
        _ if has("hydra_pmi_proxy") => Some(Peer::Hydra),
        _ => None,
    }
}
