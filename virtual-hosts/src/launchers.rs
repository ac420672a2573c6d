//! Finds the files behind `mpirun` and `mpiexec`, which rankrun replaces for a test suite that is to
//! run on virtual hosts.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use rankrun_process::lookup::DEFAULT_PATH;

const NAMES: [&str; 2] = ["mpirun", "mpiexec"];
/// Hydra's and Debian's endings for those names.
const ENDINGS: [&str; 4] = ["", ".hydra", ".mpich", ".openmpi"];

/// The MPI launchers on this process's `PATH`.
#[derive(Debug)]
pub struct Launchers {
    /// Their files, with links resolved.
    pub files: BTreeSet<PathBuf>,
    /// The usual names that lead neither to one of those nor to rankrun.
    pub missing: Vec<&'static str>,
}

impl Launchers {
    /// Finds them. The executable `rankrun` is not one.
    pub fn on_path(rankrun: &Path) -> Self {
        let names = NAMES.map(|name| ENDINGS.map(|ending| format!("{name}{ending}")));
        let found = names.iter().flatten().flat_map(|name| files_on_path(name));
        let mut files = BTreeSet::from_iter(found.filter(|file| is_launcher(file)));
        files.remove(rankrun);
        let is_missing = |name: &&str| {
            let first = files_on_path(name).into_iter().next();
            !first.is_some_and(|file| file == rankrun || files.contains(&file))
        };
        let missing = Vec::from_iter(NAMES.into_iter().filter(is_missing));
        Self { files, missing }
    }
}

/// Every file that `name` leads to on `PATH`, in order, with links resolved.
fn files_on_path(name: &str) -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or(DEFAULT_PATH.into());
    let files = env::split_paths(&path).filter_map(|folder| folder.join(name).canonicalize().ok());
    files.filter(|file| file.is_file()).collect()
}

/// A site's `mpiexec` may be a link to a program with other uses, such as `srun`.
fn is_launcher(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name == "orterun" || NAMES.iter().any(|start| name.starts_with(start))
}
