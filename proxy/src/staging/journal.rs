//! The record of what the proxy has put among the copies. Anything else there is the ranks'.
//!
//! An entry is recorded before it is made, so the journal is complete whenever the proxy is killed.
//! A copy that a rank has changed no longer matches its record, and so counts as the rank's.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::{Bytes, BytesMut};
use rankrun_tree::protocol::codec::{self, Message};
use rankrun_tree::protocol::staging::Timestamp;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

/// What tells an entry that the proxy made from one that has replaced it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Identity {
    Folder,
    Link(OsString),
    File {
        inode: u64,
        size: u64,
        modified: Timestamp,
    },
}

impl Identity {
    /// That of the entry at `path` now, if there is one.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let entry = fs::symlink_metadata(path).ok()?;
        Some(match entry.file_type() {
            kind if kind.is_dir() => Self::Folder,
            kind if kind.is_symlink() => Self::Link(fs::read_link(path).ok()?.into()),
            _ => Self::File {
                inode: entry.ino(),
                size: entry.len(),
                modified: (entry.mtime(), entry.mtime_nsec()),
            },
        })
    }
}

/// Where the copy of `original` lies under `root`.
pub(super) fn copy_of(root: &Path, original: &Path) -> PathBuf {
    let mut copy = root.to_owned();
    copy.extend(original.strip_prefix("/").unwrap_or(original));
    copy
}

/// One write to the journal's file.
#[derive(Serialize, Deserialize)]
struct Batch(Vec<(OsString, Identity)>);

impl Message for Batch {
    fn payload(&mut self) -> Option<&mut Bytes> {
        None
    }
}

/// Every identity that the proxy has given each path. The paths are those of the originals.
#[derive(Default)]
pub(super) struct Records(HashMap<PathBuf, Vec<Identity>>);

impl Records {
    /// The records in the journal at `path`. A last batch that was cut short is left out.
    pub(super) fn read(path: &Path) -> Self {
        let mut bytes = BytesMut::from(Bytes::from(fs::read(path).unwrap_or_default()));
        let mut records = Self::default();
        while let Ok(Some(batch)) = codec::decode(&mut bytes) {
            records.extend(batch);
        }
        records
    }

    fn extend(&mut self, batch: Batch) {
        for (path, identity) in batch.0 {
            self.0.entry(path.into()).or_default().push(identity);
        }
    }

    pub(super) fn contains(&self, path: &Path, identity: &Identity) -> bool {
        self.0.get(path).is_some_and(|all| all.contains(identity))
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    /// What lies at and below the copy of `top`, parents first, and whether each is the proxy's own.
    /// No link is followed.
    pub(super) fn walk(&self, root: &Path, top: &Path) -> impl Iterator<Item = (PathBuf, bool)> {
        let entries = WalkDir::new(copy_of(root, top)).follow_root_links(false);
        entries.into_iter().flatten().filter_map(move |entry| {
            let original = Path::new("/").join(entry.path().strip_prefix(root).ok()?);
            let is_own = self.contains(&original, &Identity::of(entry.path())?);
            let is_root = entry.path() == root;
            Some((entry.into_path(), is_own || is_root))
        })
    }

    /// Removes the proxy's own entries at and below the copy of `top`. A folder stays if ranks wrote
    /// in it.
    pub(super) fn remove_own(&self, root: &Path, top: &Path) {
        let own = self.walk(root, top).filter(|(_, is_own)| *is_own);
        let own = own.map(|(path, _)| (make_writable(&path), path));
        for (is_folder, path) in Vec::from_iter(own).into_iter().rev() {
            let _ = match is_folder {
                true => fs::remove_dir(path),
                false => fs::remove_file(path),
            };
        }
    }
}

/// If `path` is a folder, lets this user change what it holds. Returns whether it is one.
pub(super) fn make_writable(path: &Path) -> bool {
    let Some(folder) = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_dir) else {
        return false;
    };
    if folder.mode() & 0o700 != 0o700 {
        let _ = fs::set_permissions(path, Permissions::from_mode(folder.mode() | 0o700));
    }
    true
}

/// The records, and the file that keeps them.
pub(super) struct Journal {
    pub(super) records: Records,
    file: File,
    /// The end of the last batch that was written whole.
    length: u64,
}

impl Journal {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        Ok(Self {
            records: Records::default(),
            file: File::create_new(path)?,
            length: 0,
        })
    }

    /// Records entries that are about to be made.
    pub(super) fn add<'a>(
        &mut self,
        entries: impl Iterator<Item = (&'a Path, &'a Identity)>,
    ) -> io::Result<()> {
        let new = entries.filter(|(path, identity)| !self.records.contains(path, identity));
        let new = new.map(|(path, identity)| (path.into(), identity.clone()));
        let new: Vec<_> = new.collect();
        if !new.is_empty() {
            let frame = codec::encode(Batch(new.clone())).head;
            self.file.write_all_at(&frame, self.length)?;
            self.length += frame.len() as u64;
            self.records.extend(Batch(new));
        }
        Ok(())
    }
}
