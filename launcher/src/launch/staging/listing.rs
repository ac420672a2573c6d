//! Makes the manifest of what a job stages, from the files on the launcher's host.
//!
//! A path is followed one name at a time, and each folder and link on the way is listed too. So the
//! copies have the layout of the originals, and a copy is found under every name that led to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nix::sys::stat::fstat;
use rankrun_process::threads;
use rankrun_tree::protocol::staging::{
    Archive, Entry, EntryKind, FileVersion, Manifest, ProgramLibraries, StagedPaths,
    is_folder_of_copies,
};
use walkdir::WalkDir;

use super::{Staging, programs};
use crate::launch::spec::from_callers_directory;
use crate::{Failure, Job, StagePrograms};

/// As many links as the kernel follows in one path.
const MAX_LINKS: u32 = 40;
/// The most that the names in a manifest may take, in MiB. It must fit a link's frame.
const MAX_MANIFEST_MIB: usize = 128;
/// About what an entry takes besides its path.
const ENTRY_BYTES: usize = 48;

pub(super) fn cannot_stage(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::system(format!("stage {path:?}"), &error)
}

/// Runs `step`, which may block on a file server.
pub(super) async fn on_thread<T: Send + 'static>(
    step: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let result = threads::on_thread("staging", step).await;
    result.map_err(|error| Failure::system("start a thread", &error))?
}

/// Lists all that `job` stages, in a manifest with this `token`.
pub(super) async fn list(job: Arc<Job>, token: u64) -> Result<Staging, Failure> {
    let programs = programs::find(job.clone()).await?;
    on_thread(move || {
        let (request, mut listing) = (&job.staging, Listing::default());
        let mut inputs = Vec::new();
        for path in request.paths.iter().chain(&request.inputs) {
            let path = from_callers_directory(&job, path)?;
            listing.add(&path)?;
            inputs.push(path);
        }
        let mut libraries = Vec::new();
        for program in &programs {
            if let Some(file) = &program.file
                && request.programs != StagePrograms::No
            {
                let mut loaded = listing.add(file)?;
                if let Some(interpreter) = &program.interpreter {
                    loaded = listing.add(interpreter)?;
                }
                libraries.push(listing.add_libraries(loaded, &program.libraries)?);
            }
        }
        let named_inputs = inputs[request.paths.len()..].to_vec();
        let mut archives = Vec::new();
        for program in &programs {
            // A directory that only the hosts have needs no copy.
            if let Ok(directory) = listing.follow(&program.directory, &mut 0) {
                listing.add_directory(&directory, !request.starts_in_copy);
                for input in &named_inputs {
                    inputs.extend(listing.link_into(&program.directory, &directory, input)?);
                    if is_archive(input) {
                        let file = listing.follow(input, &mut 0).map_err(cannot_stage(input))?;
                        let directory = directory.clone();
                        let archive = Archive { file, directory };
                        archives.extend(Some(archive).filter(|new| !archives.contains(new)));
                    }
                }
            }
        }
        let is_staged = |file: &PathBuf| listing.is_staged(file);
        let programs = programs
            .iter()
            .map(|p| (p.file.clone().filter(is_staged), p.directory.clone()));
        let programs = programs.collect();
        let paths = StagedPaths {
            roots: listing.roots.iter().cloned().collect(),
            has_python: (listing.entries.keys())
                .any(|path| path.extension() == Some("py".as_ref())),
            starts_in_copy: request.starts_in_copy || !archives.is_empty(),
            inputs,
            libraries,
        };
        let manifest = Manifest {
            entries: listing.into_entries()?,
            tmpdir: programs::variable(&job, &job.programs[0], "TMPDIR").map(Into::into),
            token,
            archives,
        };
        Ok(Staging {
            manifest: Arc::new(manifest),
            paths: Arc::new(paths),
            programs,
            hosts: BTreeSet::new(),
        })
    })
    .await
}

/// No path here has a link among its parents.
#[derive(Default)]
struct Listing {
    entries: BTreeMap<PathBuf, EntryKind>,
    /// The files and folders that were asked for, and the links that named them.
    roots: BTreeSet<PathBuf>,
}

impl Listing {
    /// Lists the file or folder that `path` leads to, and returns its true path.
    fn add(&mut self, path: &Path) -> Result<PathBuf, Failure> {
        let top = self.follow(path, &mut 0).map_err(cannot_stage(path))?;
        if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
            let parent = self.follow(parent, &mut 0).map_err(cannot_stage(path))?;
            if parent.join(name) != top {
                self.roots.insert(parent.join(name));
            }
        }
        if top.parent().is_none() {
            return Err(cannot_stage(path)(io::Error::other(
                "it is the root folder",
            )));
        }
        if self.is_under_root(&top) {
            return Ok(top);
        }
        let own_output = own_output_files();
        // If `TMPDIR` lies in the folder, the copies of this host's other launches do too.
        let walk = WalkDir::new(&top).into_iter();
        for found in
            walk.filter_entry(|entry| entry.depth() == 0 || !is_folder_of_copies(entry.path()))
        {
            let found = found.and_then(|entry| Ok((entry.metadata()?, entry.into_path())));
            let (metadata, path) = found.map_err(|error| {
                let path = error.path().unwrap_or(path).to_owned();
                cannot_stage(&path)(error.into_io_error().unwrap_or(nix::Error::ELOOP.into()))
            })?;
            if path != top && own_output.contains(&(metadata.dev(), metadata.ino())) {
                continue;
            }
            match EntryKind::of(&path, &metadata).map_err(cannot_stage(&path))? {
                Some(kind) => _ = self.entries.insert(path, kind),
                None if path == top => {
                    let error = io::Error::other("it is neither a file nor a folder");
                    return Err(cannot_stage(&path)(error));
                }
                // A socket, FIFO or device has no contents to copy.
                None => {}
            }
        }
        self.roots.insert(top.clone());
        Ok(top)
    }

    fn add_libraries(
        &mut self,
        program: PathBuf,
        libraries: &[PathBuf],
    ) -> Result<ProgramLibraries, Failure> {
        let mut folders = Vec::new();
        for library in libraries {
            self.add(library)?;
            let folder = self.follow(library.parent().unwrap_or(library), &mut 0);
            let folder = folder.map_err(cannot_stage(library))?;
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        Ok(ProgramLibraries { program, folders })
    }

    /// Sets whether the copy of a working directory links to the rest of the original.
    fn add_directory(&mut self, directory: &Path, links: bool) {
        if let Some(EntryKind::Parent { links_to_rest }) = self.entries.get_mut(directory) {
            *links_to_rest = links;
        }
    }

    /// Makes `input` appear in a working directory, which has the path `named` and the true path
    /// `directory`. Returns the new name, or `None` if the input lies there already.
    fn link_into(
        &mut self,
        named: &Path,
        directory: &Path,
        input: &Path,
    ) -> Result<Option<PathBuf>, Failure> {
        let target = self.follow(input, &mut 0).map_err(cannot_stage(input))?;
        let leaves = input.components().any(|name| name == Component::ParentDir);
        let is_inside = input.starts_with(named) && !leaves;
        let Some(name) = input.file_name().filter(|_| !is_inside) else {
            return Ok(None);
        };
        let path = directory.join(name);
        let link = EntryKind::Link {
            modified: FileVersion::from(&target.metadata().map_err(cannot_stage(input))?).modified,
            target: target.clone(),
        };
        if path != target && *self.entries.entry(path.clone()).or_insert(link.clone()) != link {
            let error = format!("{name:?} in the working directory is staged too");
            return Err(cannot_stage(input)(io::Error::other(error)));
        }
        self.roots.insert(path);
        Ok(Some(named.join(name)))
    }

    /// The true path of the absolute `path`. Lists the folders and links on the way there.
    fn follow(&mut self, path: &Path, links: &mut u32) -> io::Result<PathBuf> {
        let mut here = PathBuf::from("/");
        for component in path.components() {
            match component {
                Component::ParentDir => _ = here.pop(),
                Component::Normal(name) => here = self.enter(&here, name.as_ref(), links)?,
                _ => {}
            }
        }
        Ok(here)
    }

    fn enter(&mut self, folder: &Path, name: &Path, links: &mut u32) -> io::Result<PathBuf> {
        let path = folder.join(name);
        if !self.entries.contains_key(&path) {
            let kind = match EntryKind::of(&path, &fs::symlink_metadata(&path)?)? {
                Some(link @ EntryKind::Link { .. }) => link,
                Some(EntryKind::Folder { .. }) => EntryKind::Parent {
                    links_to_rest: true,
                },
                _ => return Ok(path),
            };
            self.entries.insert(path.clone(), kind);
        }
        let Some(EntryKind::Link { target, .. }) = self.entries.get(&path) else {
            return Ok(path);
        };
        *links += 1;
        match *links > MAX_LINKS {
            true => Err(nix::Error::ELOOP.into()),
            false => self.follow(&folder.join(target), links),
        }
    }

    fn is_under_root(&self, path: &Path) -> bool {
        path.ancestors().any(|path| self.roots.contains(path))
    }

    /// Whether `file` is staged, or is a staged link.
    fn is_staged(&self, file: &Path) -> bool {
        let link = || Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
        let mut names = file.canonicalize().into_iter().chain(link());
        names.any(|path| self.is_under_root(&path))
    }

    /// The entries in order. A link to the absolute path of one of them is made to lead to its copy.
    fn into_entries(mut self) -> Result<Vec<Entry>, Failure> {
        let links = self.entries.iter().filter_map(|(path, kind)| match kind {
            EntryKind::Link { target, .. } if target.is_absolute() => {
                let is_listed = |target: &PathBuf| self.entries.contains_key(target);
                let target = Some(target.clone())
                    .filter(is_listed)
                    .or_else(|| target.canonicalize().ok().filter(is_listed))?;
                let to_root = path.ancestors().skip(2).map(|_| Component::ParentDir);
                let relative = PathBuf::from_iter(to_root.chain(target.components().skip(1)));
                Some((path.clone(), relative))
            }
            _ => None,
        });
        for (path, relative) in Vec::from_iter(links) {
            if let Some(EntryKind::Link { target, .. }) = self.entries.get_mut(&path) {
                *target = relative;
            }
        }
        let paths = self.entries.keys();
        let bytes: usize = paths.map(|path| path.as_os_str().len() + ENTRY_BYTES).sum();
        if bytes >> 20 >= MAX_MANIFEST_MIB {
            return Err(Failure::Invalid(format!(
                "cannot stage {} files: their names take more than {MAX_MANIFEST_MIB} MiB",
                self.entries.len()
            )));
        }
        let entries = self.entries.into_iter();
        Ok(entries.map(|(path, kind)| Entry { path, kind }).collect())
    }
}

/// The device and inode of this process's standard output and error. A job's log often lies in a
/// staged folder, and any message would change it during the transfer.
fn own_output_files() -> Vec<(u64, u64)> {
    let files = [fstat(io::stdout()), fstat(io::stderr())].into_iter();
    Vec::from_iter(files.flatten().map(|file| (file.st_dev, file.st_ino)))
}

/// Whether `path` is a file that is named as a tar archive. To Open MPI `data.gz` is one, and
/// `data.csv.gz` is not.
fn is_archive(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let suffixes = Vec::from_iter(name.split('.').skip(1));
    let is_named = matches!(
        suffixes[..],
        ["gz" | "bz" | "bz2"]
            | [.., "tar" | "tgz" | "tbz" | "tbz2" | "txz"]
            | [.., "tar", "gz" | "bz" | "bz2" | "xz" | "zst"]
    );
    is_named && path.is_file()
}
