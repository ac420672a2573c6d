//! Where the ranks of one launch keep their files on this host.
//!
//! There are two directories of one name: one for temporary files, and one in memory. Both the
//! server and its proxy remove them, so nothing is left whichever of the two is killed.

use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use crate::wire::describe;

const IN_MEMORY: &str = "/dev/shm";
const PREFIX: &str = "rankrun-";

/// The name of the directories. Ranks are told of it before they are made.
#[derive(Debug)]
pub(super) struct Name(String);

impl Name {
    pub(super) fn new() -> io::Result<Self> {
        let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self(format!("{PREFIX}{number:016x}")))
    }

    /// The directory for shared memory, if this host has a place for it.
    pub(super) fn in_memory(&self) -> Option<PathBuf> {
        let place = Path::new(IN_MEMORY);
        is_writable(place).then(|| place.join(&self.0))
    }

    /// In the first place that can take them. The caller's `TMPDIR` may not exist here.
    pub(super) fn place(&self, preferred: Option<&Path>) -> io::Result<Directories> {
        let chosen = preferred.filter(|path| path.is_absolute());
        let mut places = chosen.into_iter().chain(["/tmp", IN_MEMORY].map(Path::new));
        let place = places.find(|place| is_writable(place));
        let place = place.ok_or_else(|| io::Error::other("neither TMPDIR nor /tmp is writable"))?;
        Ok(Directories(place.join(&self.0)))
    }
}

/// Whether `path` is some launch's directory for shared memory, and so not a user's choice.
pub(super) fn is_a_launchs(path: &Path) -> bool {
    let name = path.strip_prefix(IN_MEMORY).ok().and_then(Path::to_str);
    name.is_some_and(|name| name.starts_with(PREFIX))
}

/// The directory for temporary files, which stands for both. Dropping it removes all they hold.
#[derive(Debug)]
pub(super) struct Directories(pub(super) PathBuf);

impl Directories {
    pub(super) fn make(&self) -> Result<(), String> {
        make_private(&self.0)?;
        self.in_memory().map_or(Ok(()), |path| make_private(&path))
    }

    /// The other one, unless the temporary files are in memory too.
    fn in_memory(&self) -> Option<PathBuf> {
        let name = Name(self.0.file_name()?.to_str()?.into());
        // `TMPDIR` may lead there under another name.
        let place = |path: &Path| path.parent()?.canonicalize().ok();
        name.in_memory()
            .filter(|path| place(path) != place(&self.0))
    }
}

impl Drop for Directories {
    fn drop(&mut self) {
        for path in self.in_memory().iter().chain([&self.0]) {
            let _ = std::fs::remove_dir_all(path);
        }
    }
}

/// Makes a directory that only this user can enter.
pub(super) fn make_private(path: &Path) -> Result<(), String> {
    let made = std::fs::DirBuilder::new().mode(0o700).create(path);
    made.map_err(|error| format!("cannot make {path:?}: {}", describe(&error)))
}

fn is_writable(place: &Path) -> bool {
    access(place, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}
