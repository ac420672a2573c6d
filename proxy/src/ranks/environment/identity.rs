//! The variables that tell a rank its number, its host, the size of its world and its attempt.

use rankrun_tree::protocol::WorldSpec;

use crate::ranks::local_ranks::LocalRanks;

/// Other launchers' names for these values. A wrapper script that reads an unset one fails
/// silently, for instance by giving every rank GPU 0.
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

/// The variables of the local rank `index`. All ranks of a world get the same names.
pub(super) fn variables(
    spec: &WorldSpec,
    local_ranks: &LocalRanks,
    index: usize,
) -> Vec<(&'static str, String)> {
    let rank = local_ranks.ranks[index].number as usize;
    let table: [(&[&str], &[&str], usize); 5] = [
        (&["PMI_RANK", "PMIX_RANK"], &RANK_ALIASES, rank),
        (&["PMI_SIZE"], &SIZE_ALIASES, spec.world.size as usize),
        (&["MPI_LOCALRANKID"], &LOCAL_RANK_ALIASES, index),
        (
            &["MPI_LOCALNRANKS"],
            &LOCAL_SIZE_ALIASES,
            local_ranks.ranks.len(),
        ),
        (&[], &HOST_ALIASES, local_ranks.host),
    ];
    let mut variables = Vec::with_capacity(20);
    for (names, aliases, value) in table {
        let aliases = aliases.iter().filter(|_| spec.rank_aliases);
        variables.extend(
            names
                .iter()
                .chain(aliases)
                .map(|&name| (name, value.to_string())),
        );
    }
    variables.push(("RANKRUN_RESTART_COUNT", spec.restarts.count.to_string()));
    if spec.pmi_port {
        variables.push(("PMI_ID", rank.to_string()));
    }
    variables
}
