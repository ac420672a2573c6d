//! The variables that a scheduler set for this host, such as its GPU list and `TMPDIR`.

use std::sync::OnceLock;

use rankrun_tree::protocol::{GPU_LISTS, Patterns, SchedulerVariables};

use super::{ProgramEnvironment, VariableMap};

/// Variables that describe the task or step that runs the proxies, and not the job or
/// the host. Ranks keep the caller's values, or have none.
const STEP_ONLY_VARIABLES: [&str; 38] = [
    "_",
    "OLDPWD",
    "PWD",
    "SHLVL",
    "RANKRUN_PADDING",
    "RANKRUN_TICKET",
    "PBS_ENVIRONMENT",
    "JOB_SCRIPT",
    "NHOSTS",
    "NSLOTS",
    "QRSH_*",
    "SGE_CWD_PATH",
    "SGE_STD*",
    "SLURMD_DEBUG",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND*",
    "SLURM_DISTRIBUTION",
    "SLURM_EXPORT_ENV",
    "SLURM_EXTERNAL_LAUNCHER",
    "SLURM_GPUS_PER_*",
    "SLURM_JOB_CPUS_PER_NODE*",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_MPI_TYPE",
    "SLURM_NNODES",
    "SLURM_NODELIST",
    "SLURM_NPROCS",
    "SLURM_NTASKS*",
    "SLURM_OVERLAP",
    "SLURM_STEP_N*",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_TRES_*",
    "SLURM_UMASK",
    "SLURM_RLIMIT_*",
    "SLURM_SRUN_COMM_*",
    "SLURM_STEP_LAUNCHER_PORT",
    "SRUN_*",
];

/// Set once, when the proxy starts. It stays unset in a proxy that was started by a login (ssh),
/// which is outside the scheduler's job.
static FROM_SCHEDULER: OnceLock<VariableMap> = OnceLock::new();

/// Records which variables the scheduler set for this host.
pub(crate) fn note_scheduler(received: &SchedulerVariables) {
    let mut set: VariableMap = match &received.task {
        Some(variables) => variables.iter().cloned().collect(),
        None => std::env::vars_os().collect(),
    };
    for (name, value) in &received.passed_on {
        if set.get(name) == Some(value) {
            set.remove(name);
        }
    }
    set.retain(|name, _| !Patterns::any_match(&STEP_ONLY_VARIABLES, name));
    FROM_SCHEDULER.get_or_init(|| set);
}

/// The scheduler's variables for this host. `None` if no scheduler started this proxy.
pub(super) fn variables() -> Option<&'static VariableMap> {
    FROM_SCHEDULER.get()
}

/// The scheduler granted the job some of this host's GPUs, and no variable here says which.
#[derive(Debug, thiserror::Error)]
#[error(
    "the proxy was started by a login and not by the scheduler, so it cannot tell this job's \
     GPUs from other jobs'; name them with -genv CUDA_VISIBLE_DEVICES or your vendor's variable"
)]
pub(crate) struct UnknownGpuGrant;

/// Fails if `request` assigns GPUs and the job's own are unknown: a login sees other jobs' too.
pub(crate) fn require_gpu_grant(
    request: &rankrun_pinning::BindRequest,
    environment: ProgramEnvironment<'_>,
) -> Result<(), UnknownGpuGrant> {
    let is_unknown = request
        .gpus
        .as_ref()
        .is_some_and(|gpus| gpus.granted.is_none() && !gpus.optional)
        && environment.has_gpu_grant
        && variables().is_none()
        && GPU_LISTS.iter().all(|name| environment.get(name).is_none());
    match is_unknown {
        true => Err(UnknownGpuGrant),
        false => Ok(()),
    }
}
