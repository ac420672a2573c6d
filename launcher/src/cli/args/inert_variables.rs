//! Other launchers' variables that rankrun does not obey. As with [their flags](super::inert), one
//! is refused if the job's result depends on it, and otherwise gets a notice.

use super::UsageError;
use super::inert::{USE_A_POOL, USE_A_WRAPPER, USE_EVENTS, USE_RECOVERY, no_effect, unsupported};
use super::values::{self, Variables};

const SENDS_SIGTERM: &str = "rankrun sends SIGTERM, and SIGKILL after --grace";

/// Each name, with what to do instead.
const REFUSED: [(&str, &str); 8] = [
    ("I_MPI_FAULT_CONTINUE", USE_RECOVERY),
    ("I_MPI_GTOOL", USE_A_WRAPPER),
    ("I_MPI_HYDRA_NAMESERVER", USE_A_POOL),
    ("I_MPI_JOB_ABORT_SIGNAL", SENDS_SIGTERM),
    ("I_MPI_JOB_TIMEOUT_SIGNAL", SENDS_SIGTERM),
    ("MPIEXEC_TIMEOUT_SIGNAL", SENDS_SIGTERM),
    ("HYDRA_CONFIG_FILE", "use -configfile"),
    ("PALS_PROCINFO_FILE", USE_EVENTS),
];

const NOTICED: [(&str, &str); 3] = [
    ("HYDRA_DEBUG", "see --verbose"),
    ("HYDRA_TOPO_DEBUG", "see --report-bindings"),
    ("I_MPI_HYDRA_DEBUG", "see --verbose"),
];

/// The `PALS_` variables that rankrun obeys, and then those that a launcher sets for its ranks. Any
/// other gets a notice.
const KNOWN_TO_PALS: &str = "\
    ABORT_ON_FAILURE CONFIGFILE CPU_BIND DEPTH ENVALL ENVLIST FANOUT HOSTFILE HOSTLIST LABEL \
    LINE_BUFFER MEM_BIND NRANKS PATH PING_PERIOD PPN RLIMITS RPC_TIMEOUT SOFT TRANSFER UMASK WDIR \
    APID APINFO FD LOCAL_RANKID LOCAL_SIZE NODEID RANKID SPOOL_DIR";

/// Refuses a variable, or returns the notices. It makes one pass over the variables, which is faster
/// than a search for each name.
pub(super) fn check(variables: &Variables) -> Result<Vec<String>, UsageError> {
    let mut notices = Vec::new();
    for (name, _) in variables.environment.iter().chain(&variables.assigned) {
        let is_launchers = |name: &&str| {
            let prefixes = ["PALS_", "I_MPI_", "HYDRA_", "MPIEXEC_"];
            prefixes.iter().any(|prefix| name.starts_with(prefix))
        };
        let Some(name) = name.to_str().filter(is_launchers) else {
            continue;
        };
        let advice_in =
            |list: &[(&str, &'static str)]| Some(list.iter().find(|it| it.0 == name)?.1);
        let is_unknown = |rest| KNOWN_TO_PALS.split(' ').all(|known| known != rest);
        let unknown = name.strip_prefix("PALS_").filter(|rest| is_unknown(*rest));
        let refusal = advice_in(&REFUSED);
        let Some(advice) = refusal.or(advice_in(&NOTICED)).or(unknown.map(|_| "")) else {
            continue;
        };
        let value = variables.get(name).unwrap_or_default();
        if is_done_anyway(name, &value.to_string_lossy().to_ascii_lowercase()) {
            continue;
        }
        if refusal.is_some() {
            return Err(unsupported(name, advice));
        }
        let notice = no_effect(name, advice);
        if !notices.contains(&notice) {
            notices.push(notice);
        }
    }
    Ok(notices)
}

fn is_done_anyway(name: &str, value: &str) -> bool {
    match name {
        _ if name.ends_with("_FILE") => value.is_empty(),
        _ if value.is_empty() || values::boolean(value) == Ok(false) => true,
        // Every rank is served both PMI and PMIx.
        "PALS_PMI" => ["cray", "pmi", "pmix"].contains(&value),
        // SIGKILL is Intel MPI's default, and no program can act on it.
        _ => name.ends_with("_SIGNAL") && ["9", "15"].contains(&value),
    }
}
