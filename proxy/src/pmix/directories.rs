//! Where the ranks of one launch keep their files on this host, and how those are removed.
//!
//! A launch has a directory in `/dev/shm` for shared memory, in which the link `tmp` leads to a
//! second one for temporary files. A host without `/dev/shm` has only the second. Both the server
//! and its proxy remove them, so nothing is left whichever of the two is killed.
//!
//! If both are killed, the user's next launch removes them. It tells them from a live launch's by
//! the `flock` that the proxy holds on the first directory, which, unlike a process id, means the
//! same in every container. The link is made after the lock is taken, so a directory without one
//! is left alone.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::fcntl::Flock;
use tokio::sync::oneshot;

use rankrun_process::describe;
use rankrun_process::threads;

use crate::private_folder::{self, is_writable, open_own, try_lock};

const SHM_ROOT: &str = "/dev/shm";
const PREFIX: &str = "rankrun-";
const LINK: &str = "tmp";
/// How many entries of `/dev/shm` the dispatcher may read.
const MAX_INLINE_SCAN: usize = 64;
/// How often a proxy looks for stale directories at most. In a pool it may start a thousand launches a second.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// A random path for the shared-memory directory, if `/dev/shm` is writable. Ranks are given the
/// path before the directory is created.
pub(super) fn new_shm_path() -> Option<PathBuf> {
    let place = Path::new(SHM_ROOT);
    is_writable(place).then(|| random_name(place).ok())?
}

/// Whether `path` is some launch's directory for shared memory, and so not a user's choice.
pub(super) fn is_launch_directory(path: &Path) -> bool {
    path.parent() == Some(Path::new(SHM_ROOT)) && has_prefix(path)
}

/// A launch's directories. Dropping this removes them and all they hold, which can block.
#[derive(Debug)]
pub(super) struct Directories {
    /// The shared-memory directory, or `temporary` on a host without one.
    pub(super) root: PathBuf,
    pub(super) temporary: PathBuf,
    /// `root`, opened.
    handle: File,
    /// Marks the directories as in use. Only the proxy holds it.
    lock: Option<Flock<File>>,
}

impl Directories {
    /// Makes and locks them. The temporary one goes in the first place that can take it, because
    /// the caller's `TMPDIR` may not exist here.
    pub(super) fn make(shm_path: Option<PathBuf>, tmpdir: Option<&Path>) -> io::Result<Self> {
        // If a virtual host is killed, only its `/dev/shm` goes with it.
        let chosen = match std::env::var_os(rankrun_virtual_hosts::NAMESPACE_HOST_VARIABLE) {
            Some(_) => Some(Path::new(SHM_ROOT)),
            None => tmpdir.filter(|path| path.is_absolute()),
        };
        let mut places = chosen.into_iter().chain(["/tmp", SHM_ROOT].map(Path::new));
        let place = places.find(|place| is_writable(place));
        let place = place.ok_or_else(|| io::Error::other("neither TMPDIR nor /tmp is writable"))?;
        // A second random name: another user who saw the first directory could take the same one.
        let temporary = random_name(place)?;

        let root = shm_path.unwrap_or_else(|| temporary.clone());
        make_private(&root).map_err(io::Error::other)?;
        let mut made = Self::open(root)?;
        if made.root != temporary {
            made.lock = Some(try_lock(made.handle.try_clone()?)?);
            symlink(&temporary, made.root.join(LINK))?;
            make_private(&temporary).map_err(io::Error::other)?;
            made.temporary = temporary;
        }
        Ok(made)
    }

    /// Opens the existing directories at `root`, and takes on their removal.
    pub(super) fn open(root: PathBuf) -> io::Result<Self> {
        Ok(Self {
            handle: File::open(&root)?,
            temporary: fs::read_link(root.join(LINK)).unwrap_or_else(|_| root.clone()),
            root,
            lock: None,
        })
    }

    /// Where libpmix listens. The path leads through a descriptor of this process, so it fits a
    /// socket address however long `TMPDIR` is.
    pub(super) fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/pmix", self.handle.as_raw_fd()).into()
    }

    pub(super) fn remove(&self) {
        for path in [&self.root, &self.temporary] {
            // Ignore errors: the proxy and the server both remove these paths.
            let _ = fs::remove_dir_all(path);
        }
    }
}

impl Drop for Directories {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Starts to remove the directories of this user's dead launches. The result resolves when that is
/// done. It is `None`, and takes no thread, if `/dev/shm` is small and holds no launch's directory.
pub(super) fn remove_stale() -> Option<oneshot::Receiver<()>> {
    static LAST_SCAN: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_scan = LAST_SCAN.lock().ok()?;
    if last_scan.is_some_and(|last| last.elapsed() < SCAN_INTERVAL) {
        return None;
    }
    *last_scan = Some(Instant::now());

    let entries = || {
        let entries = fs::read_dir(SHM_ROOT).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    };
    let needs_thread =
        |(index, path): (usize, PathBuf)| index >= MAX_INLINE_SCAN || has_prefix(&path);
    if !entries().enumerate().any(needs_thread) {
        return None;
    }
    let (done, result) = oneshot::channel();
    let remove = move || {
        for root in entries().filter(|path| has_prefix(path)) {
            // This fails for those that are in use or another user's.
            let _ = remove_if_stale(&root);
        }
        drop(done);
    };
    threads::thread("stale files", remove).ok().map(|()| result)
}

/// Removes the directories at `root` if they are this user's and their proxy is gone.
fn remove_if_stale(root: &Path) -> io::Result<()> {
    let handle = open_own(root)?;
    let temporary = fs::read_link(root.join(LINK))?;
    let _lock = try_lock(handle)?;
    fs::remove_dir_all(root)?;
    // After a clean-up of `/tmp`, another user may have taken this name.
    if has_prefix(&temporary) && open_own(&temporary).is_ok() {
        fs::remove_dir_all(temporary)?;
    }
    Ok(())
}

/// Makes a directory that only this user can enter.
pub(super) fn make_private(path: &Path) -> Result<(), DirectoryError> {
    let made = private_folder::make_private(path);
    made.map_err(|cause| DirectoryError {
        path: path.into(),
        cause,
    })
}

#[derive(Debug, thiserror::Error)]
#[error("cannot make {path:?}: {}", describe(.cause))]
pub(super) struct DirectoryError {
    path: PathBuf,
    cause: io::Error,
}

fn random_name(place: &Path) -> io::Result<PathBuf> {
    let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(place.join(format!("{PREFIX}{number:016x}")))
}

fn has_prefix(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}
