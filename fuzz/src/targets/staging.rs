//! The staging stream: manifests and pieces, as a proxy receives them from the launches of a pool.
//!
//! - Nothing outside the folder of copies is created, changed or removed.
//! - After a transfer that succeeds, every entry is in its place, below no link.
//! - The copies are removed in the end, and what ranks wrote is kept.
//!
//! Each line of the input is a step. The `frames` target covers the encoding.
//!
//! | Line | Step |
//! |---|---|
//! | `file PATH TEXT`, `link PATH TARGET`, `folder PATH [MODE]`, `parent PATH [LINKS]` | Adds an entry to the manifest |
//! | `piece INDEX LENGTH TEXT` | Adds a piece ahead of those that the host asks for |
//! | `send` | Transfers the manifest and the pieces |
//! | `write PATH`, `relink PATH TARGET` | A rank replaces a copy by a file or a link |

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, mpsc};

use rankrun_proxy::{discard_copies, transfer_files};
use rankrun_tree::protocol::staging::{
    Entry, EntryKind, FOLDER_PREFIX, FileVersion, Manifest, Piece,
};
use walkdir::WalkDir;

use super::Target;
use crate::sandbox::OUTPUT;

pub(super) const TARGET: Target = Target {
    name: "staging",
    run,
    seeds,
    findings: &[],
};

const PLACE: &str = "/tmp";

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| format!("{PLACE}/{FOLDER_PREFIX}{:016x}", 0).into());
static COPIES: LazyLock<PathBuf> = LazyLock::new(|| FOLDER.join("files"));

/// The host's own files, as they were before any input.
static ORIGINALS: LazyLock<Vec<(PathBuf, FileVersion)>> = LazyLock::new(|| {
    fs::create_dir(PLACE).unwrap();
    fs::create_dir_all("/a/b").unwrap();
    for file in ["/x", "/a/x", "/a/b/x"] {
        fs::write(file, "original").unwrap();
    }
    outside()
});

fn run(input: &[u8]) -> bool {
    let originals = &*ORIGINALS;
    let (mut transfer, mut is_accepted, mut has_rank_run) = (Transfer::default(), true, false);
    // A `piece` may bring other bytes for a file, which later transfers then keep.
    let is_intact = memchr::memmem::find(input, b"piece").is_none();
    for line in input.split(|&byte| byte == b'\n') {
        let mut words = line.splitn(4, |&byte| byte == b' ');
        let [step, first, second, third] = [(); 4].map(|()| words.next().unwrap_or_default());
        match step {
            b"send" => is_accepted &= std::mem::take(&mut transfer).send(is_intact),
            b"piece" => transfer.pieces.push(Piece {
                spans: vec![(number(first), number(second))],
                data: third.to_vec().into(),
            }),
            b"write" => has_rank_run |= replace(first, |copy| fs::write(copy, "written")),
            b"relink" => has_rank_run |= replace(first, |copy| symlink(path(second), copy)),
            _ => transfer.add(step, path(first), second),
        }
    }
    assert_eq!(&outside(), originals);
    let written = count_ranks_files();
    discard_copies();
    assert_eq!(&outside(), originals);
    assert_eq!(count_ranks_files(), written);
    assert!(has_rank_run || !FOLDER.exists(), "{:?}", paths(&FOLDER));
    remove_all(&FOLDER);
    is_accepted
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn number(digits: &[u8]) -> u32 {
    String::from_utf8_lossy(digits).parse().unwrap_or(0)
}

#[derive(Default)]
struct Transfer<'a> {
    manifest: Manifest,
    /// The text of each entry.
    texts: Vec<&'a [u8]>,
    pieces: Vec<Piece>,
}

impl<'a> Transfer<'a> {
    fn add(&mut self, kind: &[u8], at: &Path, text: &'a [u8]) {
        let modified = (1, 0);
        let kind = match kind {
            b"file" => EntryKind::File(FileVersion {
                size: text.len() as u64,
                mode: 0o444,
                modified,
                changed: modified,
                // Another text is another version.
                inode: BuildHasherDefault::<DefaultHasher>::new().hash_one(text),
            }),
            b"link" => EntryKind::Link {
                target: path(text).into(),
                modified,
            },
            b"folder" => EntryKind::Folder {
                // The launcher sends only folders that it could list.
                mode: 0o500 | number(text),
                modified,
            },
            b"parent" => EntryKind::Parent {
                links_to_rest: !text.is_empty(),
            },
            _ => return,
        };
        let path = at.into();
        self.manifest.entries.push(Entry { path, kind });
        self.texts.push(text);
    }

    /// Returns whether the transfer succeeded. The files' bytes are compared if `is_intact`.
    fn send(mut self, is_intact: bool) -> bool {
        let (sender, stream) = mpsc::channel();
        for (index, text) in (0..).zip(&self.texts) {
            let (head, tail) = text.split_at(text.len() / 2);
            self.pieces.extend([head, tail].map(|half| Piece {
                spans: vec![(index, half.len() as u32)],
                data: half.to_vec().into(),
            }));
        }
        for piece in self.pieces {
            sender.send(piece).unwrap();
        }
        drop(sender);
        self.manifest.tmpdir = Some(PLACE.into());
        if transfer_files(&self.manifest, stream, 0, drop).is_err() {
            return false;
        }
        for (Entry { path, kind }, text) in self.manifest.entries.iter().zip(self.texts) {
            let copy = copy_of(path).unwrap_or_else(|| panic!("{path:?} is below a link"));
            let found = fs::symlink_metadata(&copy).unwrap();
            let is_right = match kind {
                EntryKind::File(version) => found.is_file() && found.len() == version.size,
                EntryKind::Link { target, .. } => fs::read_link(&copy).unwrap() == *target,
                EntryKind::Folder { .. } | EntryKind::Parent { .. } => found.is_dir(),
            };
            assert!(is_right, "{path:?}");
            assert!(!found.is_file() || !is_intact || fs::read(copy).unwrap() == text);
        }
        true
    }
}

/// Where the copy of `original` belongs, unless the way there leaves the copies or has a link.
fn copy_of(original: &Path) -> Option<PathBuf> {
    let parent = COPIES.join(original.parent()?.strip_prefix("/").ok()?);
    let is_real = parent.canonicalize().ok()? == parent;
    Some(parent.join(original.file_name().filter(|_| is_real)?))
}

/// Acts as a rank that removes the copy of `original`, and calls `create` on its path.
fn replace(original: &[u8], create: impl Fn(&Path) -> io::Result<()>) -> bool {
    let Some(copy) = copy_of(path(original)) else {
        return false;
    };
    make_writable(copy.parent().unwrap());
    remove_all(&copy);
    let _ = create(&copy);
    true
}

fn make_writable(folder: &Path) {
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
}

fn remove_all(top: &Path) {
    let entries = WalkDir::new(top).follow_root_links(false).into_iter();
    for folder in entries.flatten().filter(|entry| entry.file_type().is_dir()) {
        make_writable(folder.path());
    }
    let _ = fs::remove_file(top).or_else(|_| fs::remove_dir_all(top));
}

fn paths(top: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(top).into_iter().flatten();
    entries.map(walkdir::DirEntry::into_path).collect()
}

fn count_ranks_files() -> usize {
    let is_written = |path: &&PathBuf| {
        // A copy has the time that its manifest gave.
        let version = FileVersion::from(&fs::symlink_metadata(path).unwrap());
        version.modified.0 > 1 && !path.is_symlink() && path.is_file()
    };
    paths(&COPIES).iter().filter(is_written).count()
}

/// The state of everything that staging must not change.
fn outside() -> Vec<(PathBuf, FileVersion)> {
    let own = ["files", "incoming", "journal"].map(|name| FOLDER.join(name));
    let entries = WalkDir::new("/").sort_by_file_name().into_iter();
    let entries = entries.filter_entry(|entry| {
        entry.path() != Path::new(OUTPUT) && own.iter().all(|own| own != entry.path())
    });
    let state = |entry: walkdir::Result<walkdir::DirEntry>| {
        let entry = entry.unwrap();
        let version = FileVersion::from(&entry.metadata().unwrap());
        (entry.into_path(), version)
    };
    let may_change = |path: &Path| path == Path::new(PLACE) || path == *FOLDER;
    Vec::from_iter(entries.map(state).filter(|(path, _)| !may_change(path)))
}

fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "folder /a\nfolder /a/b 128\nfile /a/b/x one\nlink /a/l ../x\nfile /x\nsend",
        "parent /a links\nfile /a/y one\nsend\nparent /a links\nfolder /a/b\nfile /a/b/x two\nsend",
        "link /a /a\nsend\nfolder /a\nfile /a/x one\nsend\nfile /a two\nsend",
        "folder /a\nfile /a/x one\nfile /a/y two\nsend\nwrite /a/x\nfolder /a\nfile /a/x one\nsend",
        "folder /a\nfolder /a/b\nfile /a/b/x one\nsend\nrelink /a/b /a/b\nfolder /a\nsend",
        "file /x one\npiece 0 3 two\nsend",
    ];
    seeds.map(Vec::from).into()
}
