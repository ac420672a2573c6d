//! What the broker knows of the open worlds of all launches: where their ranks run, and which of
//! those have ended.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rankrun_pmi::{Member, Namespace, Secret};
use rankrun_tree::protocol::{HostId, Phase, WorldId, WorldSpec};

use crate::session::run_index::RunIndex;

/// The PMI and PMIx servers of one launch on one host. Launches that share a host share no server.
pub(super) type Server = (Secret, HostId);

/// The worlds that have been started and are not done.
#[derive(Default)]
pub(super) struct OpenWorlds {
    worlds: BTreeMap<Namespace, OpenWorld>,
    namespaces: HashMap<WorldId, Namespace>,
}

pub(super) struct OpenWorld {
    pub(super) id: WorldId,
    pub(super) spec: Arc<WorldSpec>,
    pub(super) has_ranks: bool,
    /// The ranks that have ended, and how far each had come.
    pub(super) exits: Vec<(u32, Phase)>,
    /// The ranks that the launch goes on without.
    pub(super) failed: HashSet<u32>,
    runs: RunIndex,
}

impl OpenWorlds {
    pub(super) fn insert(&mut self, id: WorldId, spec: Arc<WorldSpec>) {
        let namespace = spec.pmix.secret.namespace(id.world);
        let world = OpenWorld {
            id,
            spec,
            has_ranks: true,
            exits: Vec::new(),
            failed: HashSet::new(),
            runs: RunIndex::default(),
        };
        self.namespaces.insert(id, namespace);
        self.worlds.insert(namespace, world);
    }

    pub(super) fn remove(&mut self, namespace: Namespace) {
        if let Some(world) = self.worlds.remove(&namespace) {
            self.namespaces.remove(&world.id);
        }
    }

    pub(super) fn namespace(&self, id: WorldId) -> Option<Namespace> {
        self.namespaces.get(&id).copied()
    }

    pub(super) fn get(&self, namespace: Namespace) -> Option<&OpenWorld> {
        self.worlds.get(&namespace)
    }

    pub(super) fn get_mut(&mut self, namespace: Namespace) -> Option<&mut OpenWorld> {
        self.worlds.get_mut(&namespace)
    }

    /// A world, unless all its ranks have ended.
    pub(super) fn get_running(&self, namespace: Namespace) -> Option<&OpenWorld> {
        self.get(namespace).filter(|world| world.has_ranks)
    }

    /// The worlds of all launches that still have ranks.
    pub(super) fn running(&self) -> impl Iterator<Item = Namespace> {
        let running = self.worlds.iter().filter(|(_, world)| world.has_ranks);
        running.map(|(&namespace, _)| namespace)
    }

    /// The worlds of one launch that still have ranks.
    pub(super) fn running_in(&self, launch: Secret) -> impl Iterator<Item = &OpenWorld> {
        let worlds = (self.worlds).range(launch.namespace(0)..=launch.namespace(u32::MAX));
        worlds
            .map(|(_, world)| world)
            .filter(|world| world.has_ranks)
    }

    /// The servers of the `members` that have not failed. `None` if a member does not exist.
    pub(super) fn servers_of(&self, members: &[Member]) -> Option<BTreeSet<Server>> {
        let mut servers = BTreeSet::new();
        for member in members {
            let world = self.get_running(member.namespace)?;
            let launch = member.namespace.launch;
            let ranks = match member.rank {
                Some(rank) => rank..rank.checked_add(1)?,
                None if world.failed.is_empty() => {
                    servers.extend(world.spec.host_ids().map(|host| (launch, host)));
                    continue;
                }
                None => 0..world.spec.world.size,
            };
            for rank in ranks.filter(|rank| !world.failed.contains(rank)) {
                servers.insert((launch, world.host_of(rank)?));
            }
        }
        Some(servers)
    }
}

impl OpenWorld {
    /// The host of `rank`, or `None` if the world has no such rank.
    pub(super) fn host_of(&self, rank: u32) -> Option<HostId> {
        self.runs.host_of(&self.spec, rank)
    }

    /// The name and arguments of its first program.
    pub(super) fn command(&self) -> Vec<u8> {
        let first = self.spec.programs.first();
        first.map_or_else(Vec::new, |program| program.command().into_encoded_bytes())
    }

    /// Once no rank runs: those that did not finalize, and are not yet known as failed.
    pub(super) fn unfinished_ranks(&self) -> Vec<u32> {
        let finalized = (self.exits.iter()).filter(|(_, phase)| *phase == Phase::Finalized);
        let finalized: HashSet<_> = finalized.map(|(rank, _)| rank).collect();
        let ranks = 0..self.spec.world.size;
        ranks
            .filter(|rank| !finalized.contains(rank) && !self.failed.contains(rank))
            .collect()
    }
}
