//! Unpacks a transfer's archives into the copies of the ranks' working directories.
//!
//! This host's `tar` unpacks each in a folder of its own. What it made is then installed as a
//! transfer's files are, so the journal covers it and nothing is written through a link.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rankrun_process::capture::{Helper, printable};
use rankrun_process::{Status, lookup};
use rankrun_tree::protocol::HostError;
use rankrun_tree::protocol::staging::{Archive, Entry, EntryKind, Manifest};
use walkdir::WalkDir;

use super::journal::{copy_of, make_writable};
use super::{cannot_stage, on_thread, store, with_store};

/// Call it once the manifest's files are in place.
pub(super) async fn unpack(manifest: Arc<Manifest>) -> Result<(), HostError> {
    let mut installed = HashSet::new();
    for archive in manifest.archives.clone() {
        let (shared, original) = (manifest.clone(), archive.file.clone());
        let prepare = move || {
            with_store(&shared, |store| {
                let copy = copy_of(&store.folder.copies(), &original);
                let tar = lookup::find_on_path("tar");
                Ok((tar, copy, store.folder.make_incoming(0)?))
            })
        };
        let (tar, copy, scratch) = on_thread(prepare).await?;
        let result = run_tar(tar, &copy, &scratch).await;
        let manifest = manifest.clone();
        installed = on_thread(move || {
            let action = format!("unpack {:?}", archive.file);
            let result = result.map_err(|error| HostError::system(&action, error));
            let result =
                result.and_then(|()| install(&manifest, &archive, &scratch, &mut installed));
            let _ = fs::remove_dir_all(scratch);
            result.map(|()| installed)
        })
        .await?;
    }
    Ok(())
}

async fn run_tar(tar: Option<PathBuf>, archive: &Path, into: &Path) -> io::Result<()> {
    let tar = tar.ok_or_else(|| io::Error::other("tar is not installed"))?;
    // `-o` makes the files this user's, also for root.
    let args: [&OsStr; 4] = [
        "-xof".as_ref(),
        archive.as_ref(),
        "-C".as_ref(),
        into.as_ref(),
    ];
    let mut helper = Helper::new(&tar, args);
    // tar looks there for gzip and the other decompressors.
    let path = std::env::var_os("PATH").unwrap_or(lookup::DEFAULT_PATH.into());
    helper.variables.push(("PATH".into(), path));
    match helper.capture().await? {
        (Status::Exited(0), _) => Ok(()),
        (status, output) => {
            let line = output.lines().find(|line| !line.is_empty());
            let cause = line.map_or_else(|| format!("tar {status}"), printable);
            Err(io::Error::other(cause + "; --stage sends a file as it is"))
        }
    }
}

/// Moves what lies in `unpacked` into the copy of the archive's directory. `installed` has the paths of
/// this transfer's earlier archives, which no link to an original may replace, and gets this one's.
fn install(
    sent: &Manifest,
    archive: &Archive,
    unpacked: &Path,
    installed: &mut HashSet<PathBuf>,
) -> Result<(), HostError> {
    let above = archive.directory.ancestors();
    let above = above.filter(|folder| folder.parent().is_some());
    let links_to_rest = false;
    let closed = EntryKind::Parent { links_to_rest };
    let mut entries = BTreeMap::from_iter(above.map(|it| (it.to_owned(), (closed.clone(), None))));
    // An archive's folder adds to what is there, as it does under `tar -x`, and replaces nothing.
    let folder = sent.find(&archive.directory).cloned();
    let folder = folder.filter(|kind| matches!(kind, EntryKind::Parent { .. }));
    for found in WalkDir::new(unpacked).min_depth(1) {
        let list = || {
            let found = found?;
            let name = found.path().strip_prefix(unpacked).unwrap_or(found.path());
            let kind = match make_writable(found.path()) {
                true => Some(folder.as_ref().unwrap_or(&closed).clone()),
                false => EntryKind::of(found.path(), &found.metadata()?)?,
            };
            let path = archive.directory.join(name);
            io::Result::Ok(kind.map(|kind| (path, (kind, Some(found.into_path())))))
        };
        entries.extend(list().map_err(cannot_stage(&archive.file))?);
    }
    let (mut manifest, mut files) = (Manifest::default(), Vec::new());
    for (index, (path, (kind, source))) in (0..).zip(entries) {
        if let (EntryKind::File(_), Some(source)) = (&kind, source) {
            files.push((index, source));
        }
        manifest.entries.push(Entry { path, kind });
    }
    let mut originals = store::list_originals(&manifest);
    originals.retain(|path| !installed.contains(path));
    installed.extend(manifest.entries.iter().map(|entry| entry.path.clone()));
    with_store(sent, |store| store.install(&manifest, &files, originals))
}
