//! The private folder that holds a proxy's copies: where it goes, and how it is removed.
//!
//! | Entry | Holds |
//! |---|---|
//! | `files` | the copies, each under its absolute path |
//! | `incoming` | files that are still arriving, in a folder for each transfer |
//! | `journal` | what in `files` is the proxy's own |
//!
//! The proxy holds an `flock` on the folder. If both it and its keeper are killed, the user's next
//! staging finds the lock free and removes the copies. The journal is made after the lock is taken,
//! so a folder without one is left alone.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::fcntl::Flock;
use nix::sys::statfs::statfs;
use nix::sys::statvfs::{FsFlags, statvfs};
use rankrun_tree::protocol::HostError;
use rankrun_tree::protocol::staging::{FOLDER_PREFIX, Manifest, is_folder_of_copies};

use super::journal::{Journal, Records};
use crate::private_folder::{is_writable, make_private, open_own, try_lock};

const FILES: &str = "files";
const INCOMING: &str = "incoming";
const JOURNAL: &str = "journal";

/// The places to try after `TMPDIR`.
const USUAL_PLACES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The `statfs` types of NFS, Lustre, GPFS, BeeGFS, PanFS, Ceph, CIFS, SMB2, AFS and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 10] = [
    0x6969, 0x0bd00bd0, 0x47504653, 0x19830326, 0xaad7aaea, 0x00c36400, 0xff534d42, 0xfe534d42,
    0x5346414f, 0x65735546,
];

pub(super) struct Folder {
    pub(super) path: PathBuf,
    pub(super) journal: Journal,
    transfers: u64,
    _lock: Flock<File>,
}

impl Folder {
    /// Makes the folder in the first place that is local, writable and allows programs.
    pub(super) fn create(manifest: &Manifest) -> Result<Self, HostError> {
        let tmpdirs = [manifest.tmpdir.clone(), std::env::var_os("TMPDIR")];
        let places = tmpdirs.into_iter().flatten().map(PathBuf::from);
        let mut places = places.chain(USUAL_PLACES.map(PathBuf::from));
        let place = places.find(|place| is_suitable(place));
        let place = place.ok_or_else(|| HostError::System {
            action: "stage files".into(),
            error: format!(
                "none of TMPDIR, {} is local, writable and allows programs; set TMPDIR to a folder that is",
                USUAL_PLACES.join(", ")
            ),
        })?;
        remove_stale(&place);
        Self::create_in(&place, manifest.token)
            .map_err(|error| HostError::system(&format!("stage files in {place:?}"), error))
    }

    pub(super) fn create_in(place: &Path, token: u64) -> io::Result<Self> {
        let mut path = place
            .canonicalize()?
            .join(format!("{FOLDER_PREFIX}{token:016x}"));
        if make_private(&path).is_err() {
            // Hosts that share this place, or another user, may have taken the name.
            let suffix = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
            path.set_file_name(format!("{FOLDER_PREFIX}{token:016x}-{suffix:08x}"));
            make_private(&path)?;
        }
        let fill = || {
            let lock = try_lock(File::open(&path)?)?;
            let journal = Journal::create(&path.join(JOURNAL))?;
            make_private(&path.join(FILES))?;
            make_private(&path.join(INCOMING))?;
            Ok(Self {
                path: path.clone(),
                journal,
                transfers: 0,
                _lock: lock,
            })
        };
        fill().inspect_err(|_| drop(fs::remove_dir_all(&path)))
    }

    /// The value of `RANKRUN_STAGE_DIR`.
    pub(super) fn copies(&self) -> PathBuf {
        self.path.join(FILES)
    }

    /// Makes the folder for the files of one transfer, if they fit.
    pub(super) fn make_incoming(&mut self, bytes: u64) -> Result<PathBuf, HostError> {
        let place = self.path.parent().unwrap_or(&self.path);
        let action = format!("stage files in {place:?}");
        // A file system without a size, such as ramfs, reports no blocks.
        let is_full = statvfs(&self.path).is_ok_and(|space| {
            space.blocks() > 0 && space.blocks_available() < bytes.div_ceil(space.fragment_size())
        });
        if is_full {
            let megabytes = bytes.div_ceil(1_000_000);
            let error = format!("there is no space for {megabytes} MB{}", super::MORE_ROOM);
            return Err(HostError::System { action, error });
        }
        self.transfers += 1;
        let incoming = self.path.join(INCOMING).join(self.transfers.to_string());
        make_private(&incoming).map_err(|error| HostError::system(&action, error))?;
        Ok(incoming)
    }
}

/// The path of the original, if `path` is that of a copy on this host or another.
pub(super) fn original_of(path: &Path) -> Option<PathBuf> {
    let folder = path
        .ancestors()
        .find(|folder| is_folder_of_copies(folder))?;
    Some(Path::new("/").join(path.strip_prefix(folder.join(FILES)).ok()?))
}

/// Removes the folder at `path`, except for what ranks wrote or changed there.
pub(super) fn remove(path: &Path) {
    let (files, journal) = (path.join(FILES), path.join(JOURNAL));
    // Errors are ignored: nobody is left to tell, and what cannot be removed stays.
    let _ = fs::remove_dir_all(path.join(INCOMING));
    Records::read(&journal).remove_own(&files, Path::new("/"));
    let _ = fs::remove_dir(files);
    let _ = fs::remove_file(journal);
    let _ = fs::remove_dir(path);
}

/// Removes the copies of this user's dead proxies.
fn remove_stale(place: &Path) {
    let entries = fs::read_dir(place).into_iter().flatten().flatten();
    for path in entries.map(|entry| entry.path()) {
        if is_folder_of_copies(&path)
            && path.join(JOURNAL).exists()
            && let Ok(Ok(_lock)) = open_own(&path).map(try_lock)
        {
            remove(&path);
        }
    }
}

fn is_suitable(place: &Path) -> bool {
    // A colon would split the entries of `PATH`.
    place.is_absolute()
        && !place.as_os_str().as_encoded_bytes().contains(&b':')
        && place.is_dir()
        && is_writable(place)
        && is_local(place)
        && statvfs(place).is_ok_and(|system| !system.flags().contains(FsFlags::ST_NOEXEC))
}

/// Whether `path` exists, and not on a network file system.
pub(super) fn is_local(path: &Path) -> bool {
    statfs(path)
        .is_ok_and(|system| !NETWORK_FILE_SYSTEMS.contains(&(system.filesystem_type().0 as u32)))
}
