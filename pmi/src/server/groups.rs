//! PMI 1.2's group barrier, which exchanges the puts of some ranks of a world.
//!
//! A rank's threads may be in several barriers at once, even in the same one. Repeats of one
//! barrier end in order.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::replies::ReplyTo;
use super::{Event, FenceKind, RequestId, Server};
use crate::codec::{Group, GroupRanks, Reply};
use crate::{Answer, ProtocolError};

/// The local members of one round of a barrier, each with its connection.
type Round = Vec<(u32, ReplyTo)>;

#[derive(Debug, Default)]
pub(super) struct GroupBarriers {
    /// The barriers that wait for local members, with the ranks that have entered them.
    gathering: HashMap<Group, BTreeMap<u32, VecDeque<ReplyTo>>>,
    /// The rounds that wait for other hosts, each with its tag.
    sent: HashMap<RequestId, (i32, Round)>,
}

impl GroupBarriers {
    pub(super) fn holds(&self, rank: u32) -> bool {
        let mut sent = self.sent.values().flat_map(|(_, round)| round);
        let mut gathering = self.gathering.values();
        sent.any(|(member, _)| *member == rank) || gathering.any(|ranks| ranks.contains_key(&rank))
    }
}

impl Server {
    pub(super) fn enter_group_barrier(
        &mut self,
        reply_to: ReplyTo,
        index: usize,
        group: Group,
    ) -> Result<(), ProtocolError> {
        let rank = self.ranks[index].id.rank;
        let (size, local_size) = match &group.ranks {
            GroupRanks::World if group.tag == 0 => {
                return self.enter_fence(reply_to, index, FenceKind::UntaggedGroup);
            }
            GroupRanks::World => (self.world.size as usize, self.ranks.len()),
            GroupRanks::Node => (self.ranks.len(), self.ranks.len()),
            GroupRanks::Listed(ranks) => {
                if !group.includes(rank) || ranks.last() >= Some(&self.world.size) {
                    return Err(ProtocolError::BadGroup);
                }
                let local = self
                    .ranks
                    .iter()
                    .filter(|local| group.includes(local.id.rank));
                (ranks.len(), local.count())
            }
        };
        let reply_to = self.replies.hold(reply_to)?;
        let mut entered = self.groups.gathering.remove(&group).unwrap_or_default();
        entered.entry(rank).or_default().push_back(reply_to);
        if entered.len() == local_size {
            let mut round = Round::new();
            entered.retain(|&rank, repeats| {
                round.extend(repeats.pop_front().map(|reply_to| (rank, reply_to)));
                !repeats.is_empty()
            });
            match size == local_size {
                true => self.release_round(group.tag, round),
                false => self.send_round(&group, round),
            }
        }
        if !entered.is_empty() {
            self.groups.gathering.insert(group, entered);
        }
        Ok(())
    }

    fn send_round(&mut self, group: &Group, round: Round) {
        let id = self.new_request_id();
        self.groups.sent.insert(id, (group.tag, round));
        self.events.push_back(Event::GroupBarrier {
            id,
            ranks: match &group.ranks {
                GroupRanks::Listed(ranks) => Some(ranks.clone()),
                GroupRanks::World | GroupRanks::Node => None,
            },
            tag: group.tag,
            chunk: self.store.puts_of(|rank| group.includes(rank)),
        });
    }

    /// Ends the round `id`, if that is one. MPICH reads no error from a barrier's reply, so a
    /// failure must end the job.
    pub(super) fn finish_group_barrier(
        &mut self,
        id: RequestId,
        answer: Answer,
    ) -> Result<(), ProtocolError> {
        let Some((tag, round)) = self.groups.sent.remove(&id) else {
            return Ok(());
        };
        let all = match answer {
            Answer::Collective { all, .. } => all,
            Answer::Failed(why) => return Err(ProtocolError::BarrierFailed(why)),
            _ => return Err(ProtocolError::BadGroup),
        };
        for chunk in all.blobs {
            self.store.add_chunk(chunk)?;
        }
        self.release_round(tag, round);
        Ok(())
    }

    fn release_round(&mut self, tag: i32, round: Round) {
        self.has_puts = false;
        for (_, reply_to) in round {
            self.replies.release(&reply_to, Reply::GroupBarrier(tag));
        }
    }
}
