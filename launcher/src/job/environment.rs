//! Decides which of the caller's variables travel to the ranks, and which each host keeps its own
//! value of. The proxy's `ranks::environment` then merges these layers into each rank's environment.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};

use rankrun_process::lookup::DEFAULT_PATH;
use rankrun_tree::protocol::{Environment, GPU_LISTS, JOB_VARIABLE, Patterns, Variables};

use crate::hosts::Scheduler;
use crate::job::script;
use crate::{Inherit, Job, POOL_VARIABLE};

/// Variables that describe a host or a login on it, and would be wrong on another.
const HOST_SPECIFIC: [&str; 21] = [
    "HOSTNAME",
    "HOST",
    "SSH_*",
    "DISPLAY",
    "XAUTHORITY",
    "KRB5CCNAME",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
    "DBUS_SESSION_BUS_ADDRESS",
    "PBS_TASKNUM",
    "PBS_NODENUM",
    "PBS_VNODENUM",
    "PBS_MOMPORT",
    "SLURM_NODEID",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_TASK_PID",
    "SLURM_TOPOLOGY_ADDR*",
    "SLURMD_NODENAME",
    "LSF_PM_TASKID",
];

/// Variables that, like the GPU lists, describe a scheduler's grant on one host only.
const HOST_GRANTS: [&str; 3] = ["SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"];

/// Variables that a scheduler provides for the ranks. In an allocation, no filter withholds them.
const SCHEDULER_PROVIDED: [&str; 2] = ["TMPDIR", "SLINGSHOT_*"];

/// A shell's internal variables, which are not worth naming as withheld.
const SHELL_INTERNAL: [&str; 6] = ["_", "SHLVL", "PWD", "OLDPWD", "LS_COLORS", "BASH_FUNC_*"];

/// Variables that every rank gets, whatever the filter.
const LOGIN: [&str; 4] = ["HOME", "USER", "LOGNAME", "SHELL"];

/// Variables that `-genvlist` never withholds. A rank without these cannot load its library, or is set
/// up unlike its peers, and the job hangs.
const SEARCH_PATHS: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];
const MPI_SETTINGS: [&str; 26] = [
    "I_MPI_*",
    "MPIR_*",
    "MPICH_*",
    "MV2_*",
    "MVP_*",
    "OMPI_MCA_*",
    "OPAL_*",
    "PMIX_MCA_*",
    "PMIX_INSTALL_PREFIX",
    "RANKRUN_LIBPMIX",
    "OMP_*",
    "GOMP_*",
    "KMP_*",
    "MKL_*",
    "FI_*",
    "OFI_*",
    "UCX_*",
    "UCC_*",
    "HCOLL_*",
    "PSM_*",
    "PSM2_*",
    "PSM3_*",
    "IPATH_*",
    "MLX5_*",
    "NCCL_*",
    "SLINGSHOT_*",
];

/// Settings that say where the caller's MPI library is installed, which differs inside an image.
const INSTALL_PATHS: [&str; 4] = [
    "I_MPI_ROOT",
    "I_MPI_PMI_LIBRARY",
    "OPAL_PREFIX",
    "FI_PROVIDER_PATH",
];

/// Whether this variable of the caller's is passed into a container.
fn is_setting(name: &OsStr) -> bool {
    Patterns::any_match(&MPI_SETTINGS, name) && !Patterns::any_match(&INSTALL_PATHS, name)
}

/// The names of the variables that a pool's script gets in a container: the settings that a rank
/// would, and those by which its launches join the pool.
pub(crate) fn for_a_script_in_an_image() -> Vec<OsString> {
    let settings = std::env::vars_os().map(|(name, _)| name);
    let own = [POOL_VARIABLE, JOB_VARIABLE].map(OsString::from);
    settings
        .filter(|name| is_setting(name))
        .chain(own)
        .collect()
}

/// In a container the image's own environment is the base, and little of the caller's is added.
fn container_layers(job: &Job, inherit: &Inherit) -> Environment {
    let forwarded = job
        .caller
        .variables
        .iter()
        .filter(|(name, _)| match inherit {
            Inherit::All => is_setting(name),
            Inherit::Only(names) => is_setting(name) || names.contains(name),
            Inherit::Nothing => false,
        });
    Environment {
        fallback: Vec::new(),
        keep: Patterns(vec!["*".into()]),
        callers_own: job.caller.variables.to_vec(),
        forwarded: forwarded.cloned().collect(),
        assigned: job.env.clone(),
        ..Environment::default()
    }
}

impl Job {
    /// Withholds one of the caller's variables from the ranks, or with a final `*`, all that start
    /// so. It does not undo [`env`](Self::env).
    pub fn env_remove(&mut self, name: impl Into<String>) -> &mut Self {
        self.env_removed.push(name.into());
        self
    }
}

/// The environment layers for the programs whose filter is `inherit`.
pub(crate) fn layers(job: &Job, inherit: &Inherit) -> Environment {
    let mut layers = match job.enters_containers() {
        true => container_layers(job, inherit),
        false => host_layers(job, inherit),
    };
    if !job.env_removed.is_empty() {
        let is_removed = |name: &OsStr| Patterns::any_match(&job.env_removed, name);
        for variables in [
            &mut layers.fallback,
            &mut layers.callers_own,
            &mut layers.forwarded,
        ] {
            variables.retain(|(name, _)| !is_removed(name));
        }
        layers.keep.0.retain(|name| !is_removed(name.as_ref()));
        // A scheduler may pass the submitter's variables to every host.
        let names = job.caller.variables.iter().map(|(name, _)| name);
        (layers.chosen_by_user).extend(names.filter(|name| is_removed(name)).cloned());
        layers.chosen_by_user.sort_unstable();
    }
    layers
}

/// Outside a container, the caller's environment is the base.
fn host_layers(job: &Job, inherit: &Inherit) -> Environment {
    let mut keep = HOST_SPECIFIC.to_vec();
    let mut chosen_by_user = BTreeSet::new();
    if let Some(allocation) = &job.allocation {
        chosen_by_user = script::changed_variables(&job.caller, allocation.scheduler);
        chosen_by_user.retain(|name| !Patterns::any_match(&HOST_SPECIFIC, name));
        // Only srun passes the caller's search paths on. Another scheduler's task has a bare default.
        if allocation.scheduler != Scheduler::Slurm {
            chosen_by_user.extend(SEARCH_PATHS.map(OsString::from));
        }
        let grants = GPU_LISTS.into_iter().chain(HOST_GRANTS);
        keep.extend(grants.filter(|name| !chosen_by_user.contains(OsStr::new(name))));
    }
    let callers = |wanted: &dyn Fn(&OsStr) -> bool| -> Variables {
        let variables = job.caller.variables.iter();
        variables
            .filter(|(name, _)| wanted(name))
            .cloned()
            .collect()
    };
    let is_host_specific = |name: &OsStr| Patterns::any_match(&keep, name);
    let is_provided = |name: &OsStr| {
        job.allocation.is_some()
            && (Patterns::any_match(&SCHEDULER_PROVIDED, name)
                || Patterns::any_match(&GPU_LISTS, name))
    };
    let is_forwarded = |name: &OsStr| match inherit {
        Inherit::Only(names) if names.iter().any(|listed| listed == name) => true,
        _ if is_host_specific(name) => false,
        Inherit::All => true,
        Inherit::Only(_) => {
            is_provided(name)
                || Patterns::any_match(&SEARCH_PATHS, name)
                || Patterns::any_match(&MPI_SETTINGS, name)
        }
        Inherit::Nothing => is_provided(name),
    };
    let (forwarded, callers_own) = (callers(&is_forwarded), callers(&is_host_specific));
    let has_gpu_grant = callers_own
        .iter()
        .any(|(name, _)| Patterns::any_match(&GPU_LISTS, name));

    let mut fallback = Vec::new();
    if *inherit != Inherit::All {
        // A scheduler may pass the submitter's variables to every host, past the filter.
        let names = job.caller.variables.iter().map(|(name, _)| name);
        let withheld = names.filter(|name| !is_forwarded(name) && !is_host_specific(name));
        chosen_by_user.extend(withheld.cloned());
        // A proxy that a scheduler started has had no login, and may lack these.
        fallback = callers(&|name| Patterns::any_match(&LOGIN, name));
        fallback.push(("PATH".into(), DEFAULT_PATH.into()));
        if let Inherit::Only(listed) = inherit {
            chosen_by_user.extend(listed.iter().filter(|name| is_host_specific(name)).cloned());
        }
        keep.extend(LOGIN);
    }
    Environment {
        fallback,
        keep: Patterns(keep.into_iter().map(String::from).collect()),
        callers_own,
        forwarded,
        chosen_by_user: chosen_by_user.into_iter().collect(),
        assigned: job.env.clone(),
        has_gpu_grant,
    }
}

/// The names of the caller's variables that some ranks of `spec` do not get.
pub(crate) fn withheld(job: &Job, spec: &rankrun_tree::protocol::WorldSpec) -> Vec<String> {
    let mut withheld = BTreeSet::new();
    for program in &spec.programs {
        let layers = &spec.environments[program.environment as usize];
        if layers.forwarded.len() + layers.callers_own.len() >= job.caller.variables.len() {
            continue;
        }
        let given = [
            &layers.forwarded,
            &layers.callers_own,
            &layers.assigned,
            &program.variables,
        ];
        let given: std::collections::HashSet<&OsString> =
            given.into_iter().flatten().map(|(name, _)| name).collect();
        let names = job.caller.variables.iter().map(|(name, _)| name);
        let kept = |name: &OsStr| {
            Patterns::any_match(&layers.keep.0, name) || Patterns::any_match(&SHELL_INTERNAL, name)
        };
        let names = names.filter(|name| !given.contains(name) && !kept(name));
        withheld.extend(names.map(|name| name.as_encoded_bytes().escape_ascii().to_string()));
    }
    withheld.into_iter().collect()
}
