//! The rows that run inside a scheduler's job: one job for the row, in which the subjects take turns.

use std::env;

use rankrun_tests::{Running, SlurmCluster, Testbed};

use crate::rows::{Place, Row};

/// The file in a testbed from which a run takes the job's variables.
const VARIABLES: &str = "job-variables";

/// A Slurm job on all the hosts of a testbed. Dropping it ends the cluster.
pub(crate) struct SlurmJob<'bed> {
    _salloc: Running<'bed>,
    _cluster: SlurmCluster<'bed>,
}

/// Whether this program runs in a job of PBS or Grid Engine.
pub(crate) fn is_in_job() -> bool {
    ["PBS_NODEFILE", "PE_HOSTFILE"].map(env::var_os) != [None, None]
}

/// Starts the job that `row` needs, if it needs one of Slurm's.
pub(crate) fn allocate<'bed>(row: &Row, bed: &'bed Testbed) -> Option<SlurmJob<'bed>> {
    let Place::Slurm(hosts) = row.place else {
        return None;
    };
    let (names, each) = (bed.names().join(","), row.ranks);
    let settings = format!("SlurmdParameters=config_overrides\nNodeName={names} CPUs={each}");
    let cluster = SlurmCluster::start(bed, &settings);
    let salloc = bed.sh(&format!(
        "exec salloc -N {hosts} --ntasks-per-node {each} \
            sh -c 'export -p | grep \"^export SLURM\" > {VARIABLES}; echo granted; exec sleep infinity'"
    ));
    let salloc = salloc.env("SLURM_CONF", &cluster.configuration).start();
    salloc.wait_for("granted", 1);
    Some(SlurmJob {
        _salloc: salloc,
        _cluster: cluster,
    })
}

/// A command that runs its further arguments inside the job of `row`, if that has one.
pub(crate) fn wrapper(row: &Row) -> Option<Vec<String>> {
    match row.place {
        Place::Slurm(_) => {
            // Without this, a step waits for Slurm to tidy up after the previous subject's.
            let script = format!(r#". ./{VARIABLES}; SLURM_OVERLAP=1 exec "$@""#);
            Some(["sh", "-c", &script, "sh"].map(String::from).into())
        }
        // The testbed's folder is only on this host.
        Place::CallersJob(_) => {
            let folder = format!("--chdir={}", env::current_dir().ok()?.display());
            let variables = env::vars().map(|(name, value)| format!("{name}={value}"));
            Some([folder].into_iter().chain(variables).collect())
        }
        _ => None,
    }
}
