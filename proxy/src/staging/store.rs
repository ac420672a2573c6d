//! The tree of copies: which files it lacks, and putting a complete transfer in place.
//!
//! Libraries find their plug-ins and settings relative to their own file. So each folder above a
//! copy also gets links to what else the host has in the original folder.
//!
//! A new version is renamed over the old one, which a running program keeps. Entries are made in the
//! order of a validated manifest, each folder as a real one, so nothing is written through a link.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rankrun_tree::protocol::HostError;
use rankrun_tree::protocol::staging::{
    Entry, EntryKind, FileVersion, Manifest, Timestamp, is_folder_of_copies,
};

use super::cannot_stage;
use super::folder::Folder;
use super::journal::{Identity, copy_of, make_writable};
use super::receive::Lacking;

/// A folder with more entries than this gets no links. It holds data or users, not an installation.
const MAX_LINKS: usize = 10_000;

pub(super) struct Store {
    pub(super) folder: Folder,
    root: PathBuf,
    /// For each file, the version of the original that was last copied, and that copy.
    files: HashMap<PathBuf, (FileVersion, Identity)>,
    /// What ranks wrote that the user has been told of.
    reported: HashSet<PathBuf>,
}

/// What this host has in the manifest's parent folders, besides what is staged. It may block on a
/// file server, so it is called without the store's lock.
pub(super) fn list_originals(manifest: &Manifest) -> Vec<PathBuf> {
    let linked = EntryKind::Parent {
        links_to_rest: true,
    };
    let list = |parent: &Entry| {
        let entries = fs::read_dir(&parent.path).into_iter().flatten().flatten();
        let paths = Vec::from_iter(entries.take(MAX_LINKS + 1).map(|entry| entry.path()));
        Some(paths).filter(|paths| paths.len() <= MAX_LINKS)
    };
    let parents = manifest.entries.iter().filter(|entry| entry.kind == linked);
    let paths = parents.filter_map(list).flatten();
    paths
        .filter(|path| manifest.find(path).is_none() && !is_folder_of_copies(path))
        .collect()
}

impl Store {
    pub(super) fn new(folder: Folder) -> Self {
        Self {
            root: folder.copies(),
            folder,
            files: HashMap::new(),
            reported: HashSet::new(),
        }
    }

    /// The files that have no copy, or whose original or copy has changed.
    pub(super) fn lacking(&self, manifest: &Manifest) -> Vec<Lacking> {
        let lacks = |(index, Entry { path, kind }): (u32, &Entry)| {
            let &EntryKind::File(version) = kind else {
                return None;
            };
            let is_current = self.files.get(path).is_some_and(|(copied, copy)| {
                *copied == version
                    && Identity::of(&copy_of(&self.root, path)).as_ref() == Some(copy)
            });
            (!is_current).then_some((index, version))
        };
        (0..).zip(&manifest.entries).filter_map(lacks).collect()
    }

    /// Makes the copies match `manifest`. `received` has the files that were lacking, and
    /// `originals` what to link to.
    pub(super) fn install(
        &mut self,
        manifest: &Manifest,
        received: &[(u32, PathBuf)],
        originals: Vec<PathBuf>,
    ) -> Result<(), HostError> {
        let mut received = received.iter().peekable();
        let steps = (0..).zip(&manifest.entries).filter_map(|(index, entry)| {
            let file = received.next_if(|(next, _)| *next == index);
            let file = file.map(|(_, path)| path.as_path());
            let identity = match &entry.kind {
                EntryKind::File(_) => Identity::of(file?)?,
                EntryKind::Link { target, .. } => Identity::Link(target.into()),
                EntryKind::Folder { .. } | EntryKind::Parent { .. } => Identity::Folder,
            };
            Some((entry, identity, file))
        });
        let steps: Vec<_> = steps.collect();
        let links = originals.iter();
        let links: Vec<_> = links
            .map(|path| (path, Identity::Link(path.into())))
            .collect();

        let records = steps.iter().map(|(entry, made, _)| (&*entry.path, made));
        let records = records.chain(links.iter().map(|(path, link)| (path.as_path(), link)));
        let recorded = self.folder.journal.add(records);
        recorded.map_err(cannot_stage(Path::new("/")))?;

        for (entry, identity, file) in steps {
            let placed = self.place(entry, identity, file);
            placed.map_err(cannot_stage(&entry.path))?;
        }
        self.remove_deleted(manifest);
        for path in &originals {
            self.link_to_original(path).map_err(cannot_stage(path))?;
        }
        // Last, because making an entry changes its folder's time, and needs write access to it.
        for Entry { path, kind } in manifest.entries.iter().rev() {
            if let &EntryKind::Folder { mode, modified } = kind {
                let copy = copy_of(&self.root, path);
                fs::set_permissions(&copy, Permissions::from_mode(mode & 0o777))
                    .and_then(|()| set_modified(&copy, modified))
                    .map_err(cannot_stage(path))?;
            }
        }
        Ok(())
    }

    fn place(&mut self, entry: &Entry, identity: Identity, file: Option<&Path>) -> io::Result<()> {
        let copy = copy_of(&self.root, &entry.path);
        let present = Identity::of(&copy);
        if present.as_ref() == Some(&identity) {
            make_writable(&copy);
            return Ok(());
        }
        let records = &self.folder.journal.records;
        let is_replaceable = |present: &Identity| {
            file.is_some() && *present != Identity::Folder && records.contains(&entry.path, present)
        };
        if present.is_some_and(|present| !is_replaceable(&present)) {
            records.remove_own(&self.root, &entry.path);
            rename_aside(&copy)?;
        }
        match (&entry.kind, file) {
            (&EntryKind::File(version), Some(file)) => {
                fs::rename(file, copy)?;
                self.files.insert(entry.path.clone(), (version, identity));
                Ok(())
            }
            (EntryKind::Link { target, modified }, _) => {
                symlink(target, &copy).and_then(|()| set_modified(&copy, *modified))
            }
            _ => fs::create_dir(copy),
        }
    }

    /// Removes the copies of what a staged folder no longer holds.
    fn remove_deleted(&self, manifest: &Manifest) {
        let records = &self.folder.journal.records;
        for path in records.paths().filter(|path| manifest.find(path).is_none()) {
            let parent = path.parent().and_then(|parent| manifest.find(parent));
            if matches!(parent, Some(EntryKind::Folder { .. })) {
                records.remove_own(&self.root, path);
            }
        }
    }

    /// Makes a link to `path` in place of a copy, unless an earlier launch's copy is still right.
    fn link_to_original(&mut self, path: &Path) -> io::Result<()> {
        let copy = copy_of(&self.root, path);
        if let Some(&(copied, _)) = self.files.get(path)
            && !has_file_like(path, copied)
        {
            self.folder.journal.records.remove_own(&self.root, path);
            self.files.remove(path);
        }
        match symlink(path, copy) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// The folder of copies, if ranks have written something there that no earlier call has found.
    pub(super) fn folder_with_new_files(&mut self) -> Option<PathBuf> {
        let all = self.folder.journal.records.walk(&self.root, Path::new("/"));
        let known = self.reported.len();
        let written = all.filter_map(|(path, is_own)| (!is_own).then_some(path));
        self.reported.extend(written);
        (self.reported.len() > known).then(|| self.root.clone())
    }
}

/// Whether the file at `path` has the size and time of `version`. Inodes differ between hosts, and
/// so may the precision of times.
pub(super) fn has_file_like(path: &Path, version: FileVersion) -> bool {
    let here = fs::metadata(path).map(|file| FileVersion::from(&file));
    here.is_ok_and(|here| (here.size, here.modified.0) == (version.size, version.modified.0))
}

/// Moves what ranks wrote at `path`, if anything, to `PATH.~N~`, as `cp --backup=numbered` would.
fn rename_aside(path: &Path) -> io::Result<()> {
    let exists = |path: &Path| fs::symlink_metadata(path).is_ok();
    let mut backup = path.to_owned();
    let mut number = 0;
    while exists(&backup) {
        number += 1;
        backup = path.to_owned();
        backup.as_mut_os_string().push(format!(".~{number}~"));
    }
    match number {
        0 => Ok(()),
        _ => fs::rename(path, backup),
    }
}

pub(super) fn set_modified(path: &Path, (seconds, nanoseconds): Timestamp) -> io::Result<()> {
    let (time, own) = (
        TimeSpec::new(seconds, nanoseconds),
        UtimensatFlags::NoFollowSymlink,
    );
    // The access time stays current: cleaners of `/tmp` delete files that look unused.
    let accessed = TimeSpec::UTIME_OMIT;
    Ok(utimensat(
        nix::fcntl::AT_FDCWD,
        path,
        &accessed,
        &time,
        own,
    )?)
}
