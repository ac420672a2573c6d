//! Finds a job's programs on the launcher's host, and asks the loader which libraries they need.

use std::env::split_paths;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::AT_FDCWD;
use rankrun_process::capture::Helper;
use rankrun_process::lookup::{DEFAULT_PATH, find_program, find_tool, interpreter_of};
use rankrun_tree::protocol::HostError;

use super::listing::{cannot_stage, on_thread};
use crate::launch::spec::from_callers_directory;
use crate::{Failure, Job, Program, StagePrograms};

/// Every host is taken to have its own libraries and interpreters in these folders.
const SYSTEM_FOLDERS: [&str; 6] = [
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/bin",
    "/usr/bin",
];

/// One of a job's programs, as the launcher's host has it.
pub(super) struct FoundProgram {
    /// Its working directory.
    pub(super) directory: PathBuf,
    /// `None` if only the hosts have it.
    pub(super) file: Option<PathBuf>,
    /// For a script, the interpreter to stage with it.
    pub(super) interpreter: Option<PathBuf>,
    /// The libraries to stage with it, by the paths that the loader uses.
    pub(super) libraries: Vec<PathBuf>,
}

/// The value that the user has given a variable for `program`.
pub(super) fn variable<'a>(job: &'a Job, program: &'a Program, name: &str) -> Option<&'a OsStr> {
    let mut assigned = job.env.iter().chain(&program.env);
    let assigned = assigned.rfind(|(set, _)| set == name);
    assigned.map_or(job.caller.variable(name), |(_, value)| Some(value))
}

pub(super) async fn find(job: Arc<Job>) -> Result<Vec<FoundProgram>, Failure> {
    let shared = job.clone();
    let locate_all = move || shared.programs.iter().map(|p| locate(&shared, p)).collect();
    let mut all: Vec<_> = on_thread(locate_all).await?;
    if job.staging.programs == StagePrograms::WithLibraries {
        for (found, program) in all.iter_mut().zip(&job.programs) {
            if let Some(file) = found.interpreter.as_ref().or(found.file.as_ref()) {
                let search = variable(&job, program, "LD_LIBRARY_PATH");
                found.libraries = libraries(file, search, &found.directory).await?;
            }
        }
    }
    Ok(all)
}

fn locate(job: &Job, program: &Program) -> Result<FoundProgram, Failure> {
    let chosen = program.directory.as_ref().or(job.directory.as_ref());
    let directory = from_callers_directory(job, chosen.map_or(Path::new(""), PathBuf::as_path))?;
    let search = program.search.iter().chain(&job.search);
    let search = search.filter_map(|path| from_callers_directory(job, path).ok());
    let path = variable(job, program, "PATH").unwrap_or(DEFAULT_PATH.as_ref());
    let places = search.chain(split_paths(path)).chain([PathBuf::new()]);
    let file = find_program(&program.name, places, &directory).filter(|file| file.is_file());
    // A pool's programs have no names.
    if file.is_none() && job.staging.programs != StagePrograms::No && !program.name.is_empty() {
        return Err(Failure::Host {
            hosts: vec![job.caller.host.clone()],
            host_error: HostError::NotFound {
                program: program.name.clone().into(),
            },
        });
    }
    let with_libraries = job.staging.programs == StagePrograms::WithLibraries;
    let script = file.as_deref().filter(|_| with_libraries);
    let interpreter = script.and_then(|script| Some(interpreter_of(AT_FDCWD, script)?.0));
    Ok(FoundProgram {
        interpreter: interpreter.filter(|path| path.is_absolute() && !is_systems(path)),
        file: file.map(|file| file.components().collect()),
        libraries: Vec::new(),
        directory,
    })
}

/// The libraries that `file` needs, less the system's, with `search` as `LD_LIBRARY_PATH`. Those
/// that the loader cannot find here are left for the hosts to have.
async fn libraries(
    file: &Path,
    search: Option<&OsStr>,
    directory: &Path,
) -> Result<Vec<PathBuf>, Failure> {
    let original = file.to_owned();
    // For a running program, `$ORIGIN` is the folder of its true path; ldd takes the one given.
    let (ldd, true_path) = on_thread(move || {
        let ldd = find_tool("ldd").ok_or(std::io::Error::other(
            "there is no ldd to list its libraries",
        ));
        let found = ldd.and_then(|ldd| Ok((ldd, original.canonicalize()?)));
        found.map_err(cannot_stage(&original))
    })
    .await?;
    let mut helper = Helper::new(&ldd, [true_path]);
    let folders = search.into_iter().flat_map(split_paths);
    let search = std::env::join_paths(folders.map(|folder| directory.join(folder)));
    helper.variables = vec![("LD_LIBRARY_PATH".into(), search.unwrap_or_default())];
    // Ignore ldd's status: it fails for a script or a static program, which needs no library.
    let (_, output) = helper.capture().await.map_err(cannot_stage(file))?;
    let paths = output.lines().filter_map(|line| {
        let (_, found) = line.split_once(" => ")?;
        Some(PathBuf::from(found.rsplit_once(" (0x")?.0))
    });
    Ok(paths.filter(|path| !is_systems(path)).collect())
}

fn is_systems(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}
