//! `--check`: whether this host can run a job, tested in the environment that its ranks would have.
//!
//! A faulty host often hangs, so every step has a timeout, and none runs on the dispatcher's thread.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use rankrun_pinning::{Error as PinningError, Gpu};
use rankrun_process::capture::{Helper, HelperError, last_line, printable};
use rankrun_process::lookup::find_tool;
use rankrun_process::{Status, clock, describe, threads};
use rankrun_tree::protocol::{
    CheckKind, CheckResult, CheckResults, CheckSpec, HostError, ProgramSpec, Target,
};

use crate::ranks::environment::{self, ProgramEnvironment, UnknownGpuGrant, UserEnvironments};
use crate::ranks::executable::{locate, open_directory};
use crate::ranks::local_ranks::LocalRanks;

/// How long a file server may take to answer.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(60);
const OK: &str = "ok";

/// Why one check failed.
#[derive(Debug, thiserror::Error)]
enum CheckError {
    #[error("cannot start a thread: {}", describe(.0))]
    Thread(std::io::Error),
    #[error("{what} did not answer within {} s", timeout.as_secs())]
    Timeout {
        what: &'static str,
        timeout: Duration,
    },
    /// A program or working directory is missing or unusable.
    #[error("{0}")]
    Files(HostError),
    #[error("{program:?} needs {libraries}, which the loader cannot find")]
    MissingLibraries {
        program: OsString,
        libraries: String,
    },
    #[error("the loader says \"{0}\"")]
    SymbolVersion(String),
    #[error("ldd {0}")]
    Ldd(HelperError),
    #[error("the health command {0}")]
    HealthNotRun(HelperError),
    #[error("the health command {0}")]
    HealthFailedSilently(Status),
    /// With the last line of its output.
    #[error("the health command {0}: \"{1}\"")]
    HealthFailed(Status, String),
    #[error(transparent)]
    Pinning(PinningError),
    #[error(transparent)]
    GpuGrant(UnknownGpuGrant),
    #[error("{}", .0.desc())]
    Limit(Errno),
}

/// A check's entry in the report: the value that it found, or its error as text.
fn entry(kind: CheckKind, result: Result<String, CheckError>) -> CheckResult {
    match result {
        Ok(value) => CheckResult::passed(kind, value),
        Err(error) => CheckResult::failed(kind, error),
    }
}

/// A program that has ranks on this host.
#[derive(Clone)]
struct LocalProgram {
    index: usize,
    spec: ProgramSpec,
    environments: UserEnvironments,
}

impl LocalProgram {
    fn environment(&self) -> ProgramEnvironment<'_> {
        self.environments.of_program(self.index)
    }
}

/// Checks this host. `None` if it has no ranks in `spec`. Dropping the future cancels the check.
pub(crate) async fn check_host(spec: &CheckSpec, target: &Target) -> Option<CheckResults> {
    let local_ranks = LocalRanks::new(&spec.world, target.id)?;
    let results = examine(spec, &local_ranks, target).await;
    let clock = SystemTime::now();
    Some(CheckResults { clock, results })
}

/// Runs all checks at once. Pinning and the health command use the first program's environment.
async fn examine(spec: &CheckSpec, local_ranks: &LocalRanks, target: &Target) -> Vec<CheckResult> {
    let environments = UserEnvironments::new(Arc::new(spec.world.clone()), target.local);
    let program = |index: usize| LocalProgram {
        index,
        spec: spec.world.programs[index].clone(),
        environments: environments.clone(),
    };
    let programs: Vec<_> = local_ranks.programs().into_iter().map(program).collect();
    let Some(first) = programs.first().cloned() else {
        return Vec::new();
    };
    let health = async {
        let result = health(spec.health_command.as_ref()?, &first).await;
        Some(entry(CheckKind::Health, result))
    };
    let ranks = local_ranks.ranks.iter().map(|rank| rank.number).collect();
    let request = local_ranks.pinning_request(&spec.world);
    let is_allocated = target.host.node_id.is_some();
    let grant = is_allocated.then(|| environment::require_gpu_grant(&request, first.environment()));
    if spec.is_quick && request.gpus.is_none() {
        let (files, health) = tokio::join!(files(programs, true), health);
        return files.into_iter().chain(health).collect();
    }
    let (files, [cpus, mut gpus], health) = tokio::join!(
        files(programs, spec.is_quick),
        hardware(request, ranks, first.clone()),
        health
    );
    if let Some(Err(error)) = grant {
        gpus = entry(CheckKind::Gpus, Err(CheckError::GpuGrant(error)));
    }
    let memlock = match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((_, RLIM_INFINITY)) => Ok("unlimited".into()),
        Ok((_, hard)) => Ok(format!("{} KiB", hard / 1024)),
        Err(errno) => Err(CheckError::Limit(errno)),
    };
    let memlock = entry(CheckKind::Memlock, memlock);
    let all = files.into_iter().chain([cpus, gpus, memlock]);
    all.chain(health).collect()
}

/// Runs `step` on a thread, which is abandoned if it hangs.
async fn with_timeout<T: Send + 'static>(
    what: &'static str,
    timeout: Duration,
    step: impl FnOnce() -> Result<T, HostError> + Send + 'static,
) -> Result<T, CheckError> {
    match clock::within(timeout, threads::on_thread("check", step)).await {
        Some(Ok(result)) => result.map_err(CheckError::Files),
        Some(Err(error)) => Err(CheckError::Thread(error)),
        None => Err(CheckError::Timeout { what, timeout }),
    }
}

/// Checks the working directories, then the programs, then their libraries, up to the first failure.
async fn files(mut programs: Vec<LocalProgram>, skips_libraries: bool) -> Vec<CheckResult> {
    let directories = programs
        .iter()
        .filter_map(|program| program.spec.directory.clone());
    let directories: Vec<_> = directories.collect();
    let open_all = move || {
        directories
            .iter()
            .try_for_each(|path| open_directory(path).map(drop))
    };
    let opened = with_timeout(
        "the working directory's file system",
        STEP_TIMEOUT,
        open_all,
    )
    .await;
    programs.retain(|program| !program.spec.name.is_empty());
    let is_last = opened.is_err() || programs.is_empty();
    let mut results = vec![entry(CheckKind::Directory, opened.map(|()| OK.into()))];
    if is_last {
        return results;
    }

    let find = |program| Ok((runnable(&program)?, program));
    let find_all = move || programs.into_iter().map(find).collect();
    let found: Vec<_> =
        match with_timeout("the program's file system", STEP_TIMEOUT, find_all).await {
            Ok(found) => found,
            Err(error) => {
                results.push(entry(CheckKind::Program, Err(error)));
                return results;
            }
        };
    let sizes: Vec<_> = found
        .iter()
        .map(|((_, size), _)| size.to_string())
        .collect();
    results.push(entry(
        CheckKind::Program,
        Ok(format!("{} bytes", sizes.join("+"))),
    ));
    if skips_libraries {
        return results;
    }

    let mut loaded = Ok(OK.into());
    for ((path, _), program) in &found {
        loaded = libraries(path, program).await;
        if loaded.is_err() {
            break;
        }
    }
    results.push(entry(CheckKind::Libraries, loaded));
    results
}

/// The program's file, and its size.
fn runnable(program: &LocalProgram) -> Result<(PathBuf, u64), HostError> {
    let path = locate(&program.spec, program.environment())?;
    let size = path.metadata().and_then(|file| {
        access(&path, AccessFlags::X_OK)?;
        file.is_file()
            .then_some(file.len())
            .ok_or(nix::Error::EACCES.into())
    });
    match size {
        Ok(size) => Ok((path, size)),
        Err(error) => Err(HostError::NotExecutable {
            program: path,
            error: describe(&error),
        }),
    }
}

async fn libraries(path: &Path, program: &LocalProgram) -> Result<String, CheckError> {
    let Some(ldd) = find_tool("ldd") else {
        return Ok("no ldd".into());
    };
    let mut helper = Helper::new(&ldd, [path]);
    helper.variables = program.environment().to_variables();
    helper.variables.retain(|(name, _)| name != "LC_ALL");
    helper.variables.push(("LC_ALL".into(), "C".into()));
    helper.directory = program
        .spec
        .directory
        .as_deref()
        .and_then(|path| open_directory(path).ok());
    // Ignore ldd's status: it fails for a script or a static program, which needs no library.
    let (_, output) = helper
        .capture_within(STEP_TIMEOUT)
        .await
        .map_err(CheckError::Ldd)?;
    let lines = output.lines().map(str::trim);
    let mut missing: Vec<_> = lines
        .clone()
        .filter_map(|l| l.strip_suffix(" => not found"))
        .collect();
    missing.sort_unstable();
    missing.dedup();
    if !missing.is_empty() {
        return Err(CheckError::MissingLibraries {
            program: program.spec.name.clone(),
            libraries: printable(&missing.join(", ")),
        });
    }
    match lines
        .into_iter()
        .find(|line| line.contains("' not found (required by "))
    {
        Some(line) => Err(CheckError::SymbolVersion(printable(line))),
        None => Ok(OK.into()),
    }
}

async fn hardware(
    request: rankrun_pinning::BindRequest,
    ranks: Vec<u32>,
    program: LocalProgram,
) -> [CheckResult; 2] {
    // The GPU probe has a limit of its own, which names the driver, so that one must expire first.
    let limit = rankrun_pinning::GPU_PROBE_TIMEOUT + STEP_TIMEOUT;
    let probed = with_timeout("the probe of the CPUs", limit, move || {
        let variable = |name: &str| program.environment().get_string(name);
        let cpus = rankrun_pinning::usable_cpus().map(|cpus| cpus.len().to_string());
        let mut cpus = entry(CheckKind::Cpus, cpus.map_err(CheckError::Pinning));
        let mut gpus = list_gpus(rankrun_pinning::gpus_here());
        match rankrun_pinning::plan_on_this_host(&request, &ranks, &variable) {
            Ok(_) => {}
            Err(error @ PinningError::Gpu(_)) => {
                gpus = entry(CheckKind::Gpus, Err(CheckError::Pinning(error)))
            }
            Err(error) => cpus = entry(CheckKind::Cpus, Err(CheckError::Pinning(error))),
        }
        Ok([cpus, gpus])
    });
    probed.await.unwrap_or_else(|hang| {
        let gpus = entry(CheckKind::Gpus, Ok("?".into()));
        [entry(CheckKind::Cpus, Err(hang)), gpus]
    })
}

fn list_gpus(found: Result<Vec<Gpu>, PinningError>) -> CheckResult {
    let mut remarks: Vec<_> = found
        .as_ref()
        .err()
        .map(ToString::to_string)
        .into_iter()
        .collect();
    let mut working = Vec::new();
    for (index, gpu) in found.unwrap_or_default().into_iter().enumerate() {
        match gpu.fault {
            Some(fault) => remarks.push(format!("GPU {index} {fault}")),
            None => working.push(format!("the {} GPU at {}", gpu.vendor, gpu.address)),
        }
    }
    let mut result = entry(CheckKind::Gpus, Ok(working.len().to_string()));
    result.items = working;
    result.remark = (!remarks.is_empty()).then(|| remarks.join("; "));
    result
}

async fn health(command: &str, program: &LocalProgram) -> Result<String, CheckError> {
    let directory = program.spec.directory.as_deref().unwrap_or(Path::new("."));
    // The shell enters the directory, so that a hang there falls under the time limit.
    let script = r#"cd "$0" 2>/dev/null; eval "$1""#;
    let args = [
        "-c".as_ref(),
        script.as_ref(),
        directory.as_os_str(),
        command.as_ref(),
    ];
    let mut helper = Helper::new("/bin/sh".as_ref(), args);
    helper.variables = program.environment().to_variables();
    let captured = helper.capture_within(HEALTH_TIMEOUT).await;
    let (status, output) = captured.map_err(CheckError::HealthNotRun)?;
    match last_line(&output) {
        _ if status == Status::Exited(0) => Ok(OK.into()),
        line if line.is_empty() => Err(CheckError::HealthFailedSilently(status)),
        line => Err(CheckError::HealthFailed(status, line)),
    }
}
