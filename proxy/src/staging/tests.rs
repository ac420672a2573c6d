//! The receiving side on its own: manifests and pieces in, a tree of files out.

use std::fs;
use std::path::{Path, PathBuf};

use rankrun_tree::protocol::HostError;
use rankrun_tree::protocol::staging::{Entry, EntryKind, FileVersion, Manifest, Piece};
use tempfile::TempDir;

use super::folder::{self, Folder};
use super::receive::{self, Receiver};
use super::redirect::is_up_to_date;
use super::store::{Store, set_modified};

const FOLDER: EntryKind = EntryKind::Folder {
    mode: 0o555,
    modified: (1, 0),
};

/// A file whose version, and one byte, are `number`.
fn file(number: u8) -> EntryKind {
    EntryKind::File(FileVersion {
        size: 1,
        mode: 0o644,
        modified: (1, 0),
        changed: (1, 0),
        inode: number.into(),
    })
}

fn link(target: &Path) -> EntryKind {
    EntryKind::Link {
        target: target.into(),
        modified: (1, 0),
    }
}

struct Host {
    place: TempDir,
    store: Store,
}

impl Host {
    fn new() -> Self {
        let place = tempfile::tempdir().unwrap();
        let store = Store::new(Folder::create_in(place.path(), 1).unwrap());
        Self { place, store }
    }

    /// Returns how many files the host lacked.
    fn stage(&mut self, entries: &[(&str, EntryKind)]) -> Result<usize, HostError> {
        let entry = |(path, kind): &(&str, EntryKind)| Entry {
            path: path.into(),
            kind: kind.clone(),
        };
        let manifest = Manifest {
            entries: entries.iter().map(entry).collect(),
            ..Manifest::default()
        };
        receive::validate(&manifest)?;
        let lacking = self.store.lacking(&manifest);
        let mut receiver = Receiver::new(&manifest, lacking.clone(), &mut self.store.folder)?;
        for (index, version) in &lacking {
            let (spans, data) = (vec![(*index, 1)], vec![version.inode as u8].into());
            receiver.write(&Piece { spans, data })?;
        }
        self.store
            .install(&manifest, &receiver.files(), Vec::new())?;
        Ok(lacking.len())
    }

    fn copy(&self, path: &str) -> PathBuf {
        self.store.folder.copies().join(path)
    }
}

#[test]
fn an_entry_that_could_land_outside_the_folder_is_refused() {
    let outside = tempfile::tempdir().unwrap();
    let out = link(outside.path());
    for entries in [
        vec![("/../x", file(1))],
        vec![("/..", FOLDER), ("/../x", file(1))],
        vec![("x", file(1))],
        vec![("/", FOLDER)],
        vec![("/a/x", file(1))],
        vec![("/a", out.clone()), ("/a/x", file(1))],
        vec![("/a", FOLDER), ("/a", out.clone()), ("/a/x", file(1))],
        vec![("/a", FOLDER), ("/a/.", out.clone()), ("/a/x", file(1))],
    ] {
        assert!(Host::new().stage(&entries).is_err(), "{entries:?}");
    }
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
}

#[test]
fn nothing_is_written_through_a_link_that_an_earlier_launch_or_a_rank_made() {
    let (mut host, outside) = (Host::new(), tempfile::tempdir().unwrap());
    host.stage(&[("/a", link(outside.path()))]).unwrap();
    std::os::unix::fs::symlink(&outside, host.copy("b")).unwrap();
    let entries = [
        ("/a", FOLDER),
        ("/a/x", file(1)),
        ("/b", FOLDER),
        ("/b/x", file(2)),
    ];
    host.stage(&entries).unwrap();
    assert_eq!(fs::read(host.copy("b/x")).unwrap(), [2]);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    folder::remove(&host.store.folder.path);
    assert!(host.copy("b.~1~").is_symlink() && !host.copy("b").exists());
}

#[test]
fn a_later_launch_brings_changed_files_and_removes_deleted_ones() {
    let mut host = Host::new();
    let first = [
        ("/a", FOLDER),
        ("/a/x", file(1)),
        ("/a/y", file(2)),
        ("/a/z", file(3)),
    ];
    assert_eq!((host.stage(&first), host.stage(&first)), (Ok(3), Ok(0)));
    let second = [("/a", FOLDER), ("/a/x", file(1)), ("/a/y", file(4))];
    assert_eq!(host.stage(&second), Ok(1));
    assert_eq!(fs::read(host.copy("a/y")).unwrap(), [4]);
    assert!(!host.copy("a/z").exists());
    assert_eq!(host.store.folder_with_new_files(), None);
    folder::remove(&host.store.folder.path);
    assert_eq!(fs::read_dir(&host.place).unwrap().count(), 0);
}

#[test]
fn a_copy_that_a_rank_changed_is_kept_and_the_next_launch_gets_the_original() {
    let mut host = Host::new();
    host.stage(&[("/x", file(1))]).unwrap();
    fs::write(host.copy("x"), "r").unwrap();
    assert!(host.store.folder_with_new_files().is_some());
    assert_eq!(host.stage(&[("/x", file(1))]), Ok(1));
    assert_eq!(fs::read(host.copy("x")).unwrap(), [1]);
    folder::remove(&host.store.folder.path);
    assert_eq!(fs::read(host.copy("x.~1~")).unwrap(), b"r");
    assert!(!host.copy("x").exists());
}

#[test]
fn a_hosts_own_file_is_up_to_date_if_it_is_alike_or_was_written_during_the_job() {
    let (host, own) = (Host::new(), tempfile::tempdir().unwrap());
    let (root, original) = (host.store.folder.copies(), own.path().join("x"));
    let copy = super::journal::copy_of(&root, &original);
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    fs::write(&copy, "x").unwrap();
    set_modified(&copy, (20, 0)).unwrap();
    set_modified(&host.store.folder.path, (40, 0)).unwrap();
    assert!(!is_up_to_date(&root, own.path()));
    fs::write(&original, "x").unwrap();
    for (written, expected) in [(10, false), (20, true), (30, false), (50, true)] {
        set_modified(&original, (written, 0)).unwrap();
        assert_eq!(is_up_to_date(&root, own.path()), expected, "{written}");
    }
}
