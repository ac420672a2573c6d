//! Collectives among any ranks of any worlds: PMIx's, and PMI's group barriers.
//!
//! Each launch's server on a host sends one entry for all its members. It may enter the same
//! collective again before another has entered at all, so rounds queue up and complete in order.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use rankrun_pmi::{Answer, Collective, Contribution, Member, Namespace};
use rankrun_tree::protocol::codec::MAX_FRAME;

use super::Requester;
use super::worlds::Server;

/// The most data in one round. The result travels as one message.
const MAX_BYTES: usize = MAX_FRAME / 2;

/// One answer, and all who get it.
pub(super) type Results = Vec<(Vec<Requester>, Answer)>;

#[derive(Debug, Default)]
pub(super) struct Collectives {
    open: HashMap<Collective, OpenCollective>,
    finished: u32,
}

#[derive(Debug)]
struct OpenCollective {
    /// The servers that have a member which has not failed.
    servers: BTreeSet<Server>,
    /// The servers that have entered, each with at least one round.
    entered: BTreeMap<Server, VecDeque<Participant>>,
}

/// One server in one round.
#[derive(Debug)]
pub(super) struct Participant {
    pub(super) requester: Requester,
    pub(super) contribution: Contribution,
    pub(super) deadline: Option<Duration>,
}

impl Collectives {
    /// Returns the answers that are due now. `servers` finds where the members run.
    pub(super) fn enter(
        &mut self,
        collective: Collective,
        participants: Vec<Participant>,
        servers: impl FnOnce(&[Member]) -> Option<BTreeSet<Server>>,
    ) -> Results {
        let fresh = || {
            Some(OpenCollective {
                servers: servers(&collective.members)?,
                entered: BTreeMap::new(),
            })
        };
        let Some(mut open) = self.open.remove(&collective).or_else(fresh) else {
            return vec![(requesters(participants), Answer::NotFound)];
        };
        let mut results = Results::new();
        for participant in participants {
            let server = participant.requester.server();
            if open.servers.contains(&server) {
                open.entered
                    .entry(server)
                    .or_default()
                    .push_back(participant);
            } else {
                let refusal = Answer::Failed("no member runs on this host".into());
                results.push((vec![participant.requester], refusal));
            }
        }
        results.extend(self.finish_rounds(collective, open));
        results
    }

    /// Completes the rounds that all servers have entered, and keeps the collective if any is left.
    fn finish_rounds(&mut self, collective: Collective, mut open: OpenCollective) -> Results {
        let mut results = Results::new();
        while !open.entered.is_empty() && open.entered.len() == open.servers.len() {
            let (mut round, mut all) = (open.take_round(), Contribution::default());
            for Participant { contribution, .. } in &mut round {
                all.blobs.append(&mut contribution.blobs);
                all.group_info.append(&mut contribution.group_info);
            }
            // Open MPI keeps the lowest contexts for its built-in communicators, so count downwards.
            let context = u32::MAX - self.finished;
            self.finished = self.finished.wrapping_add(1);
            let answer = match all.size() <= MAX_BYTES {
                true => Answer::Collective { all, context },
                false => Answer::Failed(format!(
                    "the ranks put more than the limit of {} MiB",
                    MAX_BYTES >> 20
                )),
            };
            results.push((requesters(round), answer));
        }
        if !open.entered.is_empty() {
            self.open.insert(collective, open);
        }
        results
    }

    /// Ranks have failed, so the collectives stop waiting for servers that have no member left.
    pub(super) fn handle_failure(
        &mut self,
        servers: impl Fn(&[Member]) -> Option<BTreeSet<Server>>,
    ) -> Results {
        let mut results = Results::new();
        for (collective, mut open) in std::mem::take(&mut self.open) {
            open.servers = servers(&collective.members).unwrap_or_default();
            let mut gone = Vec::new();
            open.entered.retain(|server, rounds| {
                let is_left = open.servers.contains(server);
                if !is_left {
                    gone.extend(rounds.drain(..));
                }
                is_left
            });
            results.push((requesters(gone), Answer::NotFound));
            results.extend(self.finish_rounds(collective, open));
        }
        results
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.open
            .values()
            .filter_map(OpenCollective::deadline)
            .min()
    }

    /// Ends the rounds in which some server's time is up, and returns all who waited in them.
    pub(super) fn expire(&mut self, now: Duration) -> Vec<Requester> {
        let mut expired = Vec::new();
        self.open.retain(|_, open| {
            while open.deadline().is_some_and(|deadline| deadline <= now) {
                expired.extend(open.take_round());
            }
            !open.entered.is_empty()
        });
        requesters(expired)
    }

    /// Drops the collectives that have a member in `world`, and returns who waited in them.
    pub(super) fn abandon(&mut self, world: Namespace) -> Vec<Requester> {
        let abandoned = (self.open).extract_if(|collective, _| {
            collective
                .members
                .iter()
                .any(|member| member.namespace == world)
        });
        requesters(
            abandoned
                .flat_map(|(_, open)| open.entered.into_values())
                .flatten(),
        )
    }

    /// The PMI group barriers in which some host waits.
    pub(super) fn barriers(&self) -> impl Iterator<Item = &Collective> {
        (self.open.keys()).filter(|collective| collective.is_group_barrier())
    }
}

impl OpenCollective {
    /// The earliest deadline in the oldest round.
    fn deadline(&self) -> Option<Duration> {
        (self.entered.values())
            .filter_map(|rounds| rounds.front()?.deadline)
            .min()
    }

    fn take_round(&mut self) -> Vec<Participant> {
        let mut round = Vec::new();
        self.entered.retain(|_, rounds| {
            round.extend(rounds.pop_front());
            !rounds.is_empty()
        });
        round
    }
}

fn requesters(participants: impl IntoIterator<Item = Participant>) -> Vec<Requester> {
    participants
        .into_iter()
        .map(|participant| participant.requester)
        .collect()
}
