//! The variables by which the ranks of PyTorch and JAX find each other. A world without a
//! [`Rendezvous`](rankrun_tree::protocol::Rendezvous) gets none of them.

use std::ffi::OsString;

use rankrun_pinning::HostPlan;
use rankrun_tree::protocol::{Framework, Variables, WorldSpec};

use crate::ranks::local_ranks::LocalRanks;
use crate::ranks::rendezvous::interface_towards;

fn owned(variables: Vec<(&str, String)>) -> Variables {
    let own = |(name, value): (&str, String)| (OsString::from(name), OsString::from(value));
    variables.into_iter().map(own).collect()
}

/// The variables that are the same for every rank. They replace the caller's, which may be left
/// from another launch, and yield to those that the user sets for this job.
pub(super) fn of_world(spec: &WorldSpec) -> Variables {
    let Some(rendezvous) = &spec.rendezvous else {
        return Variables::new();
    };
    let address = rendezvous.address;
    owned(match rendezvous.framework {
        // JAX takes its rank and size from Open MPI's variables if this one exists, and prefers
        // them to Slurm's. Given the coordinator's address, it does not read the value. A made-up
        // URI would break `MPI_Comm_spawn` in Open MPI 4's library, and an empty one does not.
        Framework::Jax => vec![
            ("OMPI_MCA_orte_hnp_uri", String::new()),
            ("JAX_COORDINATOR_ADDRESS", address.to_string()),
        ],
        _ => vec![
            ("MASTER_ADDR", address.ip().to_string()),
            ("MASTER_PORT", address.port().to_string()),
            ("WORLD_SIZE", spec.world.size.to_string()),
            ("GROUP_WORLD_SIZE", spec.hosts.len().to_string()),
            ("ROLE_NAME", "default".into()),
            ("ROLE_WORLD_SIZE", spec.world.size.to_string()),
            ("TORCHELASTIC_RUN_ID", rendezvous.run_id.clone()),
            (
                "TORCHELASTIC_RESTART_COUNT",
                spec.restarts.count.to_string(),
            ),
            ("TORCHELASTIC_MAX_RESTARTS", spec.restarts.limit.to_string()),
            // There is no agent, so rank 0 hosts the store.
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ],
    })
}

/// The settings that hold where the user has none.
pub(super) fn defaults(spec: &WorldSpec, plan: &HostPlan) -> Variables {
    let rendezvous = spec.rendezvous.as_ref();
    let Some(rendezvous) = rendezvous.filter(|it| it.framework == Framework::Torch) else {
        return Variables::new();
    };
    let mut defaults = vec![("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into())];
    // Otherwise gloo listens on the address of the host's name, which is 127.0.1.1 on many.
    let interface = interface_towards(rendezvous.address);
    defaults.extend(interface.map(|interface| ("GLOO_SOCKET_IFNAME", interface)));
    // Otherwise each rank starts a thread for every core. A bound rank counts only its own cores.
    if plan.ranks.len() > 1 && plan.unbound.is_some() {
        defaults.push(("OMP_NUM_THREADS", "1".into()));
    }
    owned(defaults)
}

/// The variables of the local rank `index`.
pub(super) fn of_rank(
    spec: &WorldSpec,
    local_ranks: &LocalRanks,
    plan: &HostPlan,
    index: usize,
) -> Vec<(&'static str, String)> {
    let rank = local_ranks.ranks[index].number;
    match spec.rendezvous.as_ref().map(|it| it.framework) {
        None => Vec::new(),
        // By itself JAX uses the one device that has the local rank's number.
        Some(Framework::Jax) => {
            let own = plan.ranks.get(index).map_or(&[][..], |it| &it.gpu_ordinals);
            let mut all = (0..).zip(&plan.ranks);
            if own.is_empty() || all.all(|(local, it)| it.gpu_ordinals == [local]) {
                return Vec::new();
            }
            let own = Vec::from_iter(own.iter().map(u32::to_string));
            vec![("JAX_LOCAL_DEVICE_IDS", own.join(","))]
        }
        Some(_) => vec![
            ("RANK", rank.to_string()),
            ("ROLE_RANK", rank.to_string()),
            ("LOCAL_RANK", index.to_string()),
            ("LOCAL_WORLD_SIZE", local_ranks.ranks.len().to_string()),
            ("GROUP_RANK", local_ranks.host.to_string()),
        ],
    }
}
