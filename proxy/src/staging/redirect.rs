//! Points a world's programs, working directories and search paths to the copies.
//!
//! Only what the world's own launch staged counts, since a pool's host also has other launches'
//! copies. Every function here may block on a file server.

use std::env::{join_paths, split_paths};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::AT_FDCWD;
use rankrun_process::lookup::{DEFAULT_PATH, interpreter_of};
use rankrun_tree::protocol::staging::{STAGE_VARIABLE, StagedPaths};
use rankrun_tree::protocol::{ProgramSpec, WorldSpec};
use walkdir::WalkDir;

use super::folder::{is_local, original_of};
use super::journal::copy_of;
use super::store::has_file_like;
use crate::ranks::environment::{ProgramEnvironment, UserEnvironments};

/// `spec` as this host runs it, whose copies lie under `root`.
pub(super) fn world(spec: &Arc<WorldSpec>, root: &Path, on_launchers_host: bool) -> WorldSpec {
    let environments = UserEnvironments::new(spec.clone(), on_launchers_host);
    let mut spec = WorldSpec::clone(spec);
    if let Some(staged) = &spec.staged {
        let copies = Copies {
            root,
            staged,
            on_launchers_host,
        };
        for (index, program) in spec.programs.iter_mut().enumerate() {
            copies.redirect(program, environments.of_program(index));
        }
    }
    spec
}

/// One launch's copies.
struct Copies<'a> {
    root: &'a Path,
    staged: &'a StagedPaths,
    on_launchers_host: bool,
}

impl Copies<'_> {
    fn redirect(&self, program: &mut ProgramSpec, env: ProgramEnvironment<'_>) {
        // A rank that spawns may name its own copy, whose path another host need not share.
        let as_original = |path: &Path| original_of(path).unwrap_or_else(|| path.into());
        program.name = as_original(program.name.as_ref()).into();
        program.directory = program.directory.as_deref().map(as_original);
        let base = program.directory.clone().unwrap_or_else(|| ".".into());
        let is_moved = program.directory.is_some() && self.starts_in_copy(&base);

        let mut libraries = &[][..];
        match self.locate(program, env, &base) {
            Some(file) if self.is_staged(&file) => {
                libraries = self.libraries_of(&file);
                program.name = copy_of(self.root, &file).into();
                if let Some(interpreter) = self.run_by_staged_interpreter(program) {
                    libraries = self.libraries_of(&interpreter);
                }
            }
            Some(file) if is_moved => program.name = file.into(),
            _ => {}
        }

        let mut set = |name: &str, value: OsString| program.variables.push((name.into(), value));
        set(STAGE_VARIABLE, self.root.into());
        for (name, more) in [
            ("PATH", &[][..]),
            ("LD_LIBRARY_PATH", libraries),
            ("PYTHONPATH", &[]),
        ] {
            if let Some(value) = self.search_path(env.get(name), more, &base) {
                set(name, value);
            }
        }
        // Python's caches would count as the ranks' own files, and so be left on every host.
        if self.staged.has_python && env.get("PYTHONDONTWRITEBYTECODE").is_none() {
            set("PYTHONDONTWRITEBYTECODE", "1".into());
        }
        if is_moved {
            let directory = copy_of(self.root, &base);
            set("PWD", directory.clone().into());
            program.directory = Some(directory);
        }
    }

    /// Whether ranks start in the copy of `directory`: on request, or if this host lacks the
    /// directory or a staged input in it.
    fn starts_in_copy(&self, directory: &Path) -> bool {
        let is_missing = |input: &PathBuf| match input.starts_with(directory) {
            true => !self.has_original(input),
            false => directory.starts_with(input) && !self.has_original(directory),
        };
        let mut inputs = self.staged.inputs.iter();
        (self.staged.starts_in_copy || !directory.is_dir() || inputs.any(is_missing))
            && copy_of(self.root, directory).is_dir()
    }

    /// Whether this host has the staged file or folder `path` itself.
    fn has_original(&self, path: &Path) -> bool {
        // Comparing a shared folder would have every host ask the file server about every file.
        match copy_of(self.root, path).is_dir() && (self.on_launchers_host || !is_local(path)) {
            true => path.is_dir(),
            false => is_up_to_date(self.root, path),
        }
    }

    /// The original path of the program's file, searching as for any rank, and counting a staged
    /// file as present.
    fn locate(
        &self,
        program: &ProgramSpec,
        env: ProgramEnvironment<'_>,
        base: &Path,
    ) -> Option<PathBuf> {
        let mut places = vec![PathBuf::new()];
        if !program.name.as_encoded_bytes().contains(&b'/') {
            let path = split_paths(env.get("PATH").unwrap_or(DEFAULT_PATH.as_ref()));
            places.splice(..0, program.search.iter().cloned().chain(path));
        }
        let files = places.into_iter();
        let files = files.map(|place| base.join(place).join(&program.name));
        let mut files = files.map(|file| PathBuf::from_iter(file.components()));
        files.find(|file| match self.is_staged(file) {
            true => copy_of(self.root, file).is_file(),
            false => file.is_file(),
        })
    }

    /// If the program is a script whose interpreter is staged, has the interpreter's copy run it,
    /// since the kernel would take the original. Returns that interpreter.
    fn run_by_staged_interpreter(&self, program: &mut ProgramSpec) -> Option<PathBuf> {
        let (interpreter, argument) = interpreter_of(AT_FDCWD, program.name.as_os_str())?;
        self.is_staged(&interpreter).then(|| {
            let copy = copy_of(self.root, &interpreter).into();
            let script = std::mem::replace(&mut program.name, copy);
            program
                .args
                .splice(..0, argument.into_iter().chain([script]));
            interpreter
        })
    }

    fn libraries_of(&self, file: &Path) -> &[PathBuf] {
        let file = self.resolve(file);
        let mut all = self.staged.libraries.iter();
        let found = all.find(|libraries| Some(&libraries.program) == file.as_ref());
        found.map_or(&[], |libraries| &libraries.folders)
    }

    /// A list such as `PATH` with copies in place of its staged entries, and then the copies of
    /// `more`. An entry that only holds something staged follows its copy. `None` if nothing changes.
    fn search_path(&self, list: Option<&OsStr>, more: &[PathBuf], base: &Path) -> Option<OsString> {
        let list = list.filter(|list| !list.is_empty());
        let before: Vec<_> = list.into_iter().flat_map(split_paths).collect();
        let mut entries = Vec::new();
        for entry in &before {
            let path = base.join(entry);
            let is_whole = self.is_staged(&path);
            if is_whole || self.holds_staged(&path) {
                entries.push(copy_of(self.root, &path));
            }
            if !is_whole {
                entries.push(entry.clone());
            }
        }
        for copy in more.iter().map(|folder| copy_of(self.root, folder)) {
            if !entries.contains(&copy) {
                entries.push(copy);
            }
        }
        (entries != before).then(|| join_paths(entries).ok())?
    }

    /// The path that `path` leads to on the launcher's host, if the copies show that.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let copy = path.is_absolute().then(|| copy_of(self.root, path))?;
        let copy = copy.canonicalize().ok()?;
        Some(Path::new("/").join(copy.strip_prefix(self.root).ok()?))
    }

    /// Whether `path` is staged, or is a staged link to something that is not.
    fn is_staged(&self, path: &Path) -> bool {
        let link = || Some(self.resolve(path.parent()?)?.join(path.file_name()?));
        let is_under_root = |path: PathBuf| self.staged.roots.iter().any(|r| path.starts_with(r));
        self.resolve(path).is_some_and(is_under_root) || link().is_some_and(is_under_root)
    }

    fn holds_staged(&self, folder: &Path) -> bool {
        let mut roots = self.staged.roots.iter();
        self.resolve(folder)
            .is_some_and(|folder| roots.any(|root| root.parent() == Some(&folder)))
    }
}

/// Whether this host's own `path` has all that its copy under `root` has, and no other version of it.
///
/// A file that was written since the folder of copies was made counts as up to date: on storage that
/// hosts share, it is the original itself, which another host's ranks may be writing already.
pub(super) fn is_up_to_date(root: &Path, path: &Path) -> bool {
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let folder_made = root.parent().and_then(modified);
    let matches = |copy: walkdir::DirEntry| {
        let original = Path::new("/").join(copy.path().strip_prefix(root).unwrap_or(path));
        match fs::metadata(copy.path()) {
            Ok(file) if file.is_file() => {
                has_file_like(&original, (&file).into())
                    || modified(&original) > folder_made.max(file.modified().ok())
            }
            _ => original.symlink_metadata().is_ok(),
        }
    };
    let copies = WalkDir::new(copy_of(root, path)).into_iter();
    copies.flatten().all(matches)
}
