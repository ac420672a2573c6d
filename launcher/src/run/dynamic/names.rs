//! The name service of one launch: `MPI_Publish_name`, `MPI_Lookup_name` and `MPI_Unpublish_name`.
//!
//! Open MPI also uses it as the rendezvous of `MPI_Comm_connect` and `MPI_Comm_accept`. Those
//! entries are removed by their first lookup, their readers wait for them, and several may queue up
//! under one name.

use std::collections::{HashMap, VecDeque};

use rankrun_pmi::{Answer, Member, Published};

use super::Requester;

/// The most entries at a time. Publishing more fails.
const MAX_ENTRIES: usize = 100_000;

#[derive(Debug, Default)]
pub(super) struct NameService {
    /// No queue is empty.
    entries: HashMap<Vec<u8>, VecDeque<PublishedName>>,
    count: usize,
    /// Lookups that wait, oldest first. A rank's thread has one at most.
    waiters: Vec<(Requester, Vec<Vec<u8>>)>,
}

#[derive(Debug)]
struct PublishedName {
    published: Published,
    /// Whether the first lookup removes it.
    once: bool,
}

impl NameService {
    /// Returns the publisher's answer, and those of the lookups that waited for these names.
    pub(super) fn publish(
        &mut self,
        requester: Requester,
        new: Vec<Published>,
        once: bool,
    ) -> Vec<(Requester, Answer)> {
        let clashes = |published: &Published| {
            let queue = self.entries.get(&published.key);
            queue.is_some_and(|queue| !(once && queue[0].once))
        };
        if new.iter().any(clashes) {
            return vec![(requester, Answer::Duplicate)];
        }
        if self.count + new.len() > MAX_ENTRIES {
            return vec![(requester, Answer::Failed("refused by rankrun".into()))];
        }
        self.count += new.len();
        for published in new {
            let queue = self.entries.entry(published.key.clone()).or_default();
            queue.push_back(PublishedName { published, once });
        }
        let mut answers = vec![(requester, Answer::Done)];
        for (waiter, keys) in std::mem::take(&mut self.waiters) {
            answers.extend(self.lookup(waiter, keys, true));
        }
        answers
    }

    pub(super) fn lookup(
        &mut self,
        requester: Requester,
        keys: Vec<Vec<u8>>,
        wait: bool,
    ) -> Vec<(Requester, Answer)> {
        if wait && !keys.iter().all(|key| self.entries.contains_key(key)) {
            self.waiters.push((requester, keys));
            return Vec::new();
        }
        let found: Vec<_> = keys.iter().filter_map(|key| self.read(key)).collect();
        let answer = if found.is_empty() {
            Answer::NotFound
        } else {
            Answer::Found(found)
        };
        vec![(requester, answer)]
    }

    fn read(&mut self, key: &[u8]) -> Option<Published> {
        let queue = self.entries.get_mut(key)?;
        if !queue[0].once {
            return Some(queue[0].published.clone());
        }
        let entry = queue.pop_front()?;
        self.count -= 1;
        if queue.is_empty() {
            self.entries.remove(key);
        }
        Some(entry.published)
    }

    /// Any rank may withdraw a name. Without `keys`, all of `owner`'s are withdrawn.
    pub(super) fn unpublish(&mut self, owner: Member, keys: &[Vec<u8>]) -> Answer {
        let before = self.count;
        if keys.is_empty() {
            self.entries.retain(|_, queue| {
                queue.retain(|entry| entry.published.owner != owner);
                !queue.is_empty()
            });
            self.count = self.entries.values().map(VecDeque::len).sum();
            return Answer::Done;
        }
        for key in keys {
            self.count -= self.entries.remove(key).map_or(0, |queue| queue.len());
        }
        if self.count < before {
            Answer::Done
        } else {
            Answer::NotFound
        }
    }

    pub(super) fn forget_waiters(&mut self, world: u32) {
        self.waiters
            .retain(|(requester, _)| requester.world != world);
    }
}
