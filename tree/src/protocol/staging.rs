//! The wire types of staging, which copies files from the launcher's host to a job's hosts.
//!
//! A [`Query::Stage`](super::Query::Stage) takes the [`Manifest`] down the tree. Each host answers
//! with the files that it lacks. The launcher then sends the files that any host lacks, in
//! [`Piece`]s, and a host answers again once its copies are in place.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The variable that tells ranks where the copies are.
pub const STAGE_VARIABLE: &str = "RANKRUN_STAGE_DIR";

/// How the name of a host's folder of copies starts.
pub const FOLDER_PREFIX: &str = "rankrun.stage-";

/// Whether `path` is named as a host's folder of copies is.
pub fn is_folder_of_copies(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes()
        .starts_with(FOLDER_PREFIX.as_bytes())
}

/// The most file data in one [`Piece`].
pub const PIECE_SIZE: usize = 128 << 10;
/// How many pieces the launcher may be ahead of the slowest host. This bounds the memory of every
/// node, and how much data a signal can have in front of it on a link.
pub const PIECE_WINDOW: u64 = 32;

/// All that one launch stages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Sorted by path. The parent of each is `/` or an earlier folder.
    pub entries: Vec<Entry>,
    /// The ranks' `TMPDIR`, which is the first choice of a place for the copies.
    pub tmpdir: Option<OsString>,
    /// A random number that names the folder of copies, so that hosts agree on its path.
    pub token: u64,
    /// The files that hosts unpack once they have the entries.
    pub archives: Vec<Archive>,
}

/// A tar archive among the entries of a [`Manifest`]. Neither path has a link in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    /// The archive.
    #[serde(with = "crate::protocol::path_bytes")]
    pub file: PathBuf,
    /// The folder whose copy gets its contents.
    #[serde(with = "crate::protocol::path_bytes")]
    pub directory: PathBuf,
}

impl Manifest {
    /// What is listed at `path`.
    pub fn find(&self, path: &Path) -> Option<&EntryKind> {
        let found = self
            .entries
            .binary_search_by_key(&path, |entry| &entry.path);
        Some(&self.entries[found.ok()?].kind)
    }
}

/// A file, folder or link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Its absolute path on the launcher's host.
    #[serde(with = "crate::protocol::path_bytes")]
    pub path: PathBuf,
    /// What it is.
    pub kind: EntryKind,
}

/// What an [`Entry`] is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    /// A regular file.
    File(FileVersion),
    /// A folder that is staged with all it holds.
    Folder {
        /// Its permission bits.
        mode: u32,
        /// When it was last modified.
        modified: Timestamp,
    },
    /// A folder above something that is staged.
    Parent {
        /// Whether the copy gets a link to each other entry of the host's own folder of this path.
        links_to_rest: bool,
    },
    /// A symbolic link.
    Link {
        /// Its text.
        #[serde(with = "crate::protocol::path_bytes")]
        target: PathBuf,
        /// When it was last modified.
        modified: Timestamp,
    },
}

impl EntryKind {
    /// That of `path`, which has this `metadata`. `None` for what is not a file, a folder or a link.
    pub fn of(path: &Path, metadata: &std::fs::Metadata) -> std::io::Result<Option<Self>> {
        let version @ FileVersion { mode, modified, .. } = metadata.into();
        Ok(match metadata.file_type() {
            kind if kind.is_file() => Some(Self::File(version)),
            kind if kind.is_dir() => Some(Self::Folder { mode, modified }),
            kind if kind.is_symlink() => Some(Self::Link {
                target: std::fs::read_link(path)?,
                modified,
            }),
            _ => None,
        })
    }
}

/// Seconds since 1970, and nanoseconds.
pub type Timestamp = (i64, i64);

/// The state of a file. A file whose version is the same is taken to be unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileVersion {
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When it was last modified.
    pub modified: Timestamp,
    /// When its inode last changed, which also shows a write whose `modified` was set back.
    pub changed: Timestamp,
    /// Its inode number.
    pub inode: u64,
}

impl From<&std::fs::Metadata> for FileVersion {
    fn from(file: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self {
            size: file.len(),
            mode: file.mode() & 0o777,
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
            inode: file.ino(),
        }
    }
}

/// The next bytes of one or more files. Files come in the order of the manifest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    /// How `data` divides: an index into [`Manifest::entries`], and a number of bytes.
    pub spans: Vec<(u32, u32)>,
    /// The bytes.
    #[serde(skip)]
    pub data: Bytes,
}

/// What a host needs in order to run a world from the copies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StagedPaths {
    /// The files and folders that this launch staged, with no link in their parents' paths. In a
    /// pool, the host also has other launches' copies.
    #[serde(with = "crate::protocol::path_bytes")]
    pub roots: Vec<PathBuf>,
    /// What ranks expect to find under their working directory, by absolute path. Where a host
    /// lacks one of these, they start in the directory's copy.
    #[serde(with = "crate::protocol::path_bytes")]
    pub inputs: Vec<PathBuf>,
    /// The staged libraries of each staged program.
    pub libraries: Vec<ProgramLibraries>,
    /// Whether ranks start in the copy of their working directory on every host.
    pub starts_in_copy: bool,
    /// Whether Python modules were staged.
    pub has_python: bool,
}

/// Where the loader found a program's libraries on the launcher's host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramLibraries {
    /// The program's file, with no link in its path.
    #[serde(with = "crate::protocol::path_bytes")]
    pub program: PathBuf,
    /// The libraries' folders, in the order of loading.
    #[serde(with = "crate::protocol::path_bytes")]
    pub folders: Vec<PathBuf>,
}
