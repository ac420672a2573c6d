//! Which ranks of different launches are connected, so that one side can be told when the other dies.
//!
//! Only PMIx shows this. The MPICH family connects and disconnects without its launcher, so there a
//! lookup is the only sign that two worlds may be connected.

use std::collections::BTreeSet;

use rankrun_pmi::{Collective, Namespace, Operation};

use super::worlds::OpenWorlds;

#[derive(Debug, Default)]
pub(super) struct Connections {
    /// The ranks of each connection. Two sets of ranks may be connected several times.
    known: Vec<BTreeSet<(Namespace, u32)>>,
    /// The pairs of worlds of which one has looked up a name of the other, in both orders.
    possible: BTreeSet<(Namespace, Namespace)>,
}

impl Connections {
    /// Notes that a round of `collective`, whose members are in several launches, is complete.
    pub(super) fn handle_round(&mut self, collective: &Collective, worlds: &OpenWorlds) {
        // Open MPI 5 names a whole world when it connects, and each rank when it disconnects.
        let ranks = collective.members.iter().flat_map(|member| {
            let size = (worlds.get(member.namespace)).map_or(0, |world| world.spec.world.size);
            let ranks = member.rank.map_or(0..size, |rank| rank..rank + 1);
            ranks.map(|rank| (member.namespace, rank))
        });
        let ranks: BTreeSet<_> = ranks.collect();
        match collective.operation {
            Operation::Connect => self.known.push(ranks),
            // Open MPI's `MPI_Comm_disconnect` is a fence.
            Operation::Disconnect | Operation::Fence => {
                if let Some(index) = self.known.iter().position(|connected| *connected == ranks) {
                    self.known.swap_remove(index);
                }
            }
            _ => {}
        }
    }

    /// The worlds of other launches that are connected to any of these `ranks` of `namespace`.
    pub(super) fn partners(&self, namespace: Namespace, ranks: &[u32]) -> BTreeSet<Namespace> {
        let affected = (self.known.iter())
            .filter(|connected| (ranks.iter()).any(|&rank| connected.contains(&(namespace, rank))));
        let worlds = affected.flatten().map(|(world, _)| *world);
        worlds
            .filter(|world| world.launch != namespace.launch)
            .collect()
    }

    /// Notes that a rank of `reader` has found, through PMI, a name that `owner` has published.
    pub(super) fn handle_lookup(&mut self, reader: Namespace, owner: Namespace) {
        if reader.launch != owner.launch {
            self.possible.extend([(reader, owner), (owner, reader)]);
        }
    }

    /// The worlds of other launches that may be connected to `namespace`.
    pub(super) fn possible_partners(&self, namespace: Namespace) -> Vec<Namespace> {
        let pairs = self.possible.iter().filter(|(own, _)| *own == namespace);
        pairs.map(|(_, other)| *other).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.known.is_empty() && self.possible.is_empty()
    }

    /// Takes the ranks of a world that has ended out of all connections.
    pub(super) fn forget(&mut self, namespace: Namespace) {
        (self.possible).retain(|&(one, other)| one != namespace && other != namespace);
        self.known.retain_mut(|connected| {
            connected.retain(|(world, _)| *world != namespace);
            let ends = connected.first().zip(connected.last());
            ends.is_some_and(|((first, _), (last, _))| first.launch != last.launch)
        });
    }
}
