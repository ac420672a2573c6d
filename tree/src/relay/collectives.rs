//! Joins the entries of one world's collectives at one node, so that each link carries one message
//! up for a round.
//!
//! Joining only saves messages: the launcher decides when a round is complete, however its entries
//! come. So a node stops joining for good as soon as a branch may never enter, which is when a rank
//! below it exits, a host below it is lost, or an entry has a time-out. All nodes above it see the
//! same cause, and stop too.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use rankrun_pmi::{Collective, Member, Namespace};

use super::Branch;
use crate::protocol::dynamic::Entry;
use crate::protocol::{HostId, WorldSpec};

type Entries = Vec<(HostId, Entry)>;

/// Entries with more data than this stop the joining too, so that no message nears a frame's limit.
const MAX_JOINED: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Joiner {
    /// The world and its description. `None` if entries are passed on as they come.
    world: Option<(Namespace, Arc<WorldSpec>)>,
    open: HashMap<Collective, OpenCollective>,
}

struct OpenCollective {
    /// The branches that lead to members.
    branches: BTreeSet<Branch>,
    /// The branches that have entered, each with at least one round.
    entered: BTreeMap<Branch, VecDeque<Entries>>,
}

impl Joiner {
    pub(super) fn new(world: u32, spec: Arc<WorldSpec>) -> Self {
        Self {
            world: Some((spec.pmix.secret.namespace(world), spec)),
            open: HashMap::new(),
        }
    }

    /// Takes a branch's entries for one round, and returns what is to go up now.
    pub(super) fn enter(
        &mut self,
        from: Branch,
        collective: Collective,
        entries: Entries,
        branch_of: &HashMap<HostId, Branch>,
    ) -> Vec<(Collective, Entries)> {
        let size = entries.iter().map(|(_, entry)| entry.contribution.size());
        let has_timeout = entries.iter().any(|(_, entry)| entry.timeout.is_some());
        let mut released = match has_timeout || size.sum::<usize>() > MAX_JOINED {
            true => self.stop(),
            false => Vec::new(),
        };
        // A launch's server enters through the first of the members' worlds that it has.
        // So only of the very first world is it known here that all its members' hosts will.
        let first_world = collective.members.first().map(|member| member.namespace);
        let Some((world, spec)) =
            (self.world.as_ref()).filter(|(world, _)| first_world == Some(*world))
        else {
            released.push((collective, entries));
            return released;
        };
        let mut open = self.open.remove(&collective).unwrap_or_else(|| {
            let hosts = hosts_of(&collective.members, *world, spec);
            OpenCollective {
                branches: hosts
                    .filter_map(|host| branch_of.get(&host).copied())
                    .collect(),
                entered: BTreeMap::new(),
            }
        });
        open.entered.entry(from).or_default().push_back(entries);
        if open.entered.len() >= open.branches.len() {
            let mut joined = Entries::new();
            open.entered.retain(|_, rounds| {
                joined.extend(rounds.pop_front().into_iter().flatten());
                !rounds.is_empty()
            });
            released.push((collective.clone(), joined));
        }
        if !open.entered.is_empty() {
            self.open.insert(collective, open);
        }
        released
    }

    /// Stops joining, and returns the entries that were held.
    pub(super) fn stop(&mut self) -> Vec<(Collective, Entries)> {
        self.world = None;
        let mut released = Vec::new();
        for (collective, open) in self.open.drain() {
            let rounds = open.entered.into_values().flatten();
            released.extend(rounds.map(|entries| (collective.clone(), entries)));
        }
        released
    }
}

/// The hosts of those of the sorted `members` that belong to `namespace`, with repeats.
fn hosts_of(
    members: &[Member],
    namespace: Namespace,
    spec: &WorldSpec,
) -> impl Iterator<Item = HostId> {
    let is_whole = members.first()
        == Some(&Member {
            namespace,
            rank: None,
        });
    let before = move |rank| {
        members.partition_point(|&member| {
            member
                < Member {
                    namespace,
                    rank: Some(rank),
                }
        })
    };
    spec.numbered_runs()
        .filter(move |&(first, run)| {
            is_whole || before(first) < before(first.saturating_add(run.count))
        })
        .filter_map(|(_, run)| Some(spec.hosts.get(run.host as usize)?.0))
}
