//! Makes `mpirun` and `mpiexec` mean rankrun for the script of a pool on virtual hosts.
//!
//! `PATH` alone would not do. CMake writes its launcher's full path into the tests, which would then
//! pass on one host without a word. So rankrun is mounted over the launchers that `PATH` has, for
//! this process and its descendants only. A temporary folder supplies the names that remain.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rankrun::os::{DEFAULT_PATH, Launchers, cover_files, variable_of_an_ancestor};
use rankrun::{Failure, POOL_VARIABLE};

/// How the name of the temporary folder starts.
const FOLDER_PREFIX: &str = "rankrun-bin-";

/// The address of the enclosing pool, if this process runs as that pool's `mpirun` or `mpiexec`
/// and the variable with the address is missing.
///
/// tox and other test runners pass on only the variables that they know. The launch would then run
/// on this machine alone, and pass.
pub(crate) fn lost_pool_address() -> Option<OsString> {
    let is_called_rankrun = Path::new(&env::args_os().next()?).ends_with("rankrun");
    if is_called_rankrun || env::var_os(POOL_VARIABLE).is_some() {
        return None;
    }
    let has_folder =
        env::var_os("PATH").is_some_and(|path| path.to_string_lossy().contains(FOLDER_PREFIX));
    (has_folder || is_mounted_over_a_launcher()).then(|| variable_of_an_ancestor(POOL_VARIABLE))?
}

fn is_mounted_over_a_launcher() -> bool {
    // `current_exe` resolves a link to rankrun's own path, but gives the covered path for a mount.
    let Some(file) = env::current_exe()
        .ok()
        .filter(|it| !it.ends_with("rankrun"))
    else {
        return false;
    };
    let mount_point = format!(" {} ", file.to_string_lossy().replace(' ', "\\040"));
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    String::from_utf8_lossy(&mounts).contains(&mount_point)
}

/// The temporary folder, if one is needed. Dropping this removes it.
#[derive(Default)]
pub(crate) struct LauncherNames(Option<PathBuf>);

impl LauncherNames {
    /// No thread may have been started.
    pub(crate) fn take_over() -> Result<Self, Failure> {
        let failure = |error| Failure::system("make mpirun and mpiexec run rankrun", &error);
        let rankrun = env::current_exe().map_err(failure)?;
        let Launchers { files, missing } = Launchers::on_path(&rankrun);
        if !files.is_empty() {
            cover_files(&Vec::from_iter(files), &rankrun)?;
        }
        match missing.is_empty() {
            true => Ok(Self::default()),
            false => Self::link(&missing, &rankrun).map_err(failure),
        }
    }

    fn link(names: &[&str], rankrun: &Path) -> io::Result<Self> {
        let name = format!("{FOLDER_PREFIX}{:016x}", RandomState::new().hash_one(0));
        // A colon would split the entry of `PATH`.
        let is_usable = |place: &PathBuf| {
            place.is_absolute() && place.is_dir() && env::join_paths([place]).is_ok()
        };
        let place = Some(env::temp_dir()).filter(is_usable);
        let folder = place.unwrap_or("/tmp".into()).join(name);
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        let made = Self(Some(folder.clone()));
        for name in names {
            symlink(rankrun, folder.join(name))?;
        }
        Ok(made)
    }

    /// The script's `PATH`, if it must differ from ours.
    pub(crate) fn path(&self) -> Option<OsString> {
        let mut path = OsString::from(self.0.as_ref()?);
        path.push(":");
        path.push(env::var_os("PATH").unwrap_or(DEFAULT_PATH.into()));
        Some(path)
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.0.as_deref()
    }
}

impl Drop for LauncherNames {
    fn drop(&mut self) {
        let _ = self.folder().map(fs::remove_dir_all);
    }
}
