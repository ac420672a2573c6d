//! The environment of a rank: the job's layers, and on top of them who the rank is.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::wire::{JobSpec, Patterns, ProgramSpec};

/// Variables by name.
pub(crate) type Variables = BTreeMap<OsString, OsString>;

/// Other launchers' names for a rank's place. A wrapper script that reads an unset one goes wrong
/// in silence, for instance by giving every rank GPU 0.
const RANK_ALIASES: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PALS_RANKID"];
const SIZE_ALIASES: [&str; 1] = ["OMPI_COMM_WORLD_SIZE"];
const LOCAL_RANK_ALIASES: [&str; 4] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_NODE_RANK",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
];
const LOCAL_SIZE_ALIASES: [&str; 3] = [
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
];
const HOST_ALIASES: [&str; 1] = ["PALS_NODEID"];

/// What a launcher around this one told its rank, and would mislead ours.
const OUTER_LAUNCH: [&str; 14] = [
    "PMI_FD",
    "PMI_PORT",
    "PMI_ID",
    "PMI_JOBID",
    "PMI_SPAWNED",
    "PMIX_NAMESPACE",
    "PMIX_ID",
    "PMIX_SERVER_*",
    "PMIX_SYSTEM_TMPDIR",
    "PMIX_DSTORE_*",
    "PMIX_VERSION",
    "OMPI_PARENT_PORT",
    "OMPI_MCA_orte_launch",
    "OMPI_MCA_orte_local_daemon_uri",
];

/// The variables of one program on this host, before those of each rank.
pub(crate) fn of_program(
    spec: &JobSpec,
    program: &ProgramSpec,
    on_launchers_host: bool,
) -> Variables {
    // Without this, gfortran holds back output to a pipe, and an abort loses it.
    let mut variables = Variables::from([("GFORTRAN_UNBUFFERED_PRECONNECTED".into(), "y".into())]);
    if let Some(layers) = spec.environments.get(program.environment as usize) {
        variables.extend(layers.fallback.iter().cloned());
        if on_launchers_host {
            variables.extend(layers.callers_own.iter().cloned());
        } else {
            let kept = |(name, _): &(OsString, _)| Patterns::any_match(&layers.keep.0, name);
            variables.extend(std::env::vars_os().filter(kept));
        }
        variables.extend(layers.forwarded.iter().cloned());
    }
    variables.retain(|name, _| !Patterns::any_match(&OUTER_LAUNCH, name));
    variables.extend(program.variables.iter().cloned());
    variables
}

/// A rank's place in its job.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) rank: u32,
    pub(crate) local_rank: usize,
    pub(crate) local_size: usize,
    pub(crate) host: usize,
}

/// The variables that tell a rank its place.
pub(crate) fn of_rank(spec: &JobSpec, place: Place) -> Vec<(&'static str, String)> {
    let size = spec.world.size as usize;
    let facts: [(&[&str], &[&str], usize); 5] = [
        (
            &["PMI_RANK", "PMIX_RANK"],
            &RANK_ALIASES,
            place.rank as usize,
        ),
        (&["PMI_SIZE"], &SIZE_ALIASES, size),
        (&["MPI_LOCALRANKID"], &LOCAL_RANK_ALIASES, place.local_rank),
        (&["MPI_LOCALNRANKS"], &LOCAL_SIZE_ALIASES, place.local_size),
        (&[], &HOST_ALIASES, place.host),
    ];
    let mut variables = Vec::with_capacity(20);
    for (names, aliases, value) in facts {
        let names = names
            .iter()
            .chain(aliases.iter().filter(|_| spec.rank_aliases));
        variables.extend(names.map(|&name| (name, value.to_string())));
    }
    if spec.pmi_port {
        variables.push(("PMI_ID", place.rank.to_string()));
    }
    variables
}
