//! Takes one transfer's stream apart into files.
//!
//! They are written to a folder of their own under their numbers, so no name from the stream is
//! used before the transfer is complete, and a transfer that fails leaves the copies as they were.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rankrun_tree::protocol::HostError;
use rankrun_tree::protocol::staging::{Entry, EntryKind, FileVersion, Manifest, Piece};

use super::cannot_stage;
use super::folder::Folder;
use super::store::set_modified;

/// Refuses a manifest with an entry that could land outside the folder of copies: one whose path
/// has `..`, is listed twice, or has a parent that is not an earlier folder.
pub(super) fn validate(manifest: &Manifest) -> Result<(), HostError> {
    let mut previous = Path::new("/");
    let mut folders = HashSet::from([previous]);
    for Entry { path, kind } in &manifest.entries {
        let is_inside = previous < path.as_path()
            && matches!(path.components().next_back(), Some(Component::Normal(_)))
            && path.parent().is_some_and(|parent| folders.contains(parent));
        if !is_inside {
            let error = io::Error::other("it is not inside a staged folder");
            return Err(cannot_stage(path)(error));
        }
        if matches!(kind, EntryKind::Folder { .. } | EntryKind::Parent { .. }) {
            folders.insert(path);
        }
        previous = path;
    }
    Ok(())
}

/// A file that this host lacks: its index in the manifest, and its version.
pub(super) type Lacking = (u32, FileVersion);

/// The files of one transfer. Dropping it removes those that were not installed.
pub(super) struct Receiver<'a> {
    manifest: &'a Manifest,
    incoming: PathBuf,
    lacking: Vec<Lacking>,
    /// How many of them are complete.
    complete: usize,
    /// The next of them once it has begun, and how many bytes it has.
    open: Option<(File, u64)>,
}

impl<'a> Receiver<'a> {
    pub(super) fn new(
        manifest: &'a Manifest,
        lacking: Vec<Lacking>,
        folder: &mut Folder,
    ) -> Result<Self, HostError> {
        let sizes = lacking.iter().map(|(_, version)| version.size);
        Ok(Self {
            incoming: folder.make_incoming(sizes.fold(0, u64::saturating_add))?,
            manifest,
            lacking,
            complete: 0,
            open: None,
        })
    }

    /// The indices of the files that it waits for.
    pub(super) fn ranges(&self) -> Vec<Range<u32>> {
        // Only files are sent, so a range may span other entries.
        let is_file = |entry: &Entry| matches!(entry.kind, EntryKind::File(_));
        let are_neighbours = |(one, _): &Lacking, (next, _): &Lacking| {
            let between = &self.manifest.entries[*one as usize + 1..*next as usize];
            !between.iter().any(is_file)
        };
        let runs = self.lacking.chunk_by(are_neighbours);
        runs.map(|run| run[0].0..run[run.len() - 1].0 + 1).collect()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.complete == self.lacking.len()
    }

    /// Writes the parts of `piece` that this host lacks. The rest are for other hosts.
    pub(super) fn write(&mut self, piece: &Piece) -> Result<(), HostError> {
        let mut data = &piece.data[..];
        for &(index, length) in &piece.spans {
            let bytes = data.split_off(..length as usize);
            match self.lacking.get(self.complete) {
                Some(&(next, version)) if next == index => {
                    let path = &self.manifest.entries[index as usize].path;
                    let bytes = bytes.ok_or(io::ErrorKind::UnexpectedEof.into());
                    let appended = bytes.and_then(|bytes| self.append(index, version, bytes));
                    appended.map_err(cannot_stage(path))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn append(&mut self, index: u32, version: FileVersion, bytes: &[u8]) -> io::Result<()> {
        let path = self.incoming.join(index.to_string());
        let (mut file, before) = match self.open.take() {
            Some(open) => open,
            None => (File::create_new(&path)?, 0),
        };
        let size = before + bytes.len() as u64;
        if size > version.size {
            return Err(io::Error::other("more bytes came than it has"));
        }
        file.write_all(bytes)?;
        if size < version.size {
            self.open = Some((file, size));
            return Ok(());
        }
        file.set_permissions(Permissions::from_mode(version.mode & 0o777))?;
        self.complete += 1;
        set_modified(&path, version.modified)
    }

    /// Each file's index in the manifest, and where it was written.
    pub(super) fn files(&self) -> Vec<(u32, PathBuf)> {
        let indices = self.lacking.iter().map(|(index, _)| *index);
        indices
            .map(|index| (index, self.incoming.join(index.to_string())))
            .collect()
    }
}

impl Drop for Receiver<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.incoming);
    }
}
