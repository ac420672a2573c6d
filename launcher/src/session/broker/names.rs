//! The name service of a session: `MPI_Publish_name`, `MPI_Lookup_name` and `MPI_Unpublish_name`.
//!
//! A name belongs to the launch that published it. Several launches may publish the same one, so
//! that copies of one job can run side by side. A lookup finds its own launch's, or else the oldest.
//!
//! Open MPI also uses the service as the rendezvous of `MPI_Comm_connect` and `MPI_Comm_accept`.
//! Those entries are removed by their first lookup, their readers wait for them, and several may
//! queue up under one name.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rankrun_pmi::{Answer, Member, Namespace, Published, Secret, Value};

use super::Requester;

/// The most entries of one launch at a time. Publishing more fails.
const MAX_ENTRIES: usize = 100_000;

#[derive(Debug, Default)]
pub(super) struct NameService {
    /// No queue is empty.
    entries: HashMap<Vec<u8>, VecDeque<PublishedName>>,
    /// How many entries each launch has, from its first until it ends.
    counts: HashMap<Secret, usize>,
    /// Oldest first. A rank's thread has one at most.
    pub(super) waiters: Vec<Waiter>,
}

#[derive(Debug)]
struct PublishedName {
    published: Published,
    /// Whether the first lookup removes it.
    once: bool,
}

impl PublishedName {
    fn launch(&self) -> Secret {
        self.published.owner.namespace.launch
    }
}

/// A lookup that waits until all its keys are published.
#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) requester: Requester,
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) since: Duration,
    /// Whether its launch has been told that it waits in vain.
    pub(super) is_reported: bool,
}

impl NameService {
    /// Returns the publisher's answer, and those of the lookups that waited for these names.
    pub(super) fn publish(
        &mut self,
        requester: Requester,
        new: Vec<(Vec<u8>, Value)>,
        once: bool,
    ) -> Vec<(Requester, Answer)> {
        let (owner, launch) = (requester.member(), requester.namespace.launch);
        let clashes = |(key, _): &(Vec<u8>, Value)| {
            let mut queue = self.entries.get(key).into_iter().flatten();
            let own = queue.find(|entry| entry.launch() == launch);
            own.is_some_and(|entry| !(once && entry.once))
        };
        if new.iter().any(clashes) {
            return vec![(requester, Answer::Duplicate)];
        }
        let count = self.counts.entry(launch).or_default();
        if *count + new.len() > MAX_ENTRIES {
            return vec![(requester, Answer::Failed("refused by rankrun".into()))];
        }
        *count += new.len();
        for (key, value) in new {
            let queue = self.entries.entry(key.clone()).or_default();
            let published = Published { key, value, owner };
            queue.push_back(PublishedName { published, once });
        }
        let mut answers = vec![(requester, Answer::Done)];
        for waiter in std::mem::take(&mut self.waiters) {
            if self.has_all(&waiter.keys) {
                let answer = self.lookup(waiter.requester.namespace.launch, &waiter.keys);
                answers.push((waiter.requester, answer));
            } else {
                self.waiters.push(waiter);
            }
        }
        answers
    }

    pub(super) fn has_all(&self, keys: &[Vec<u8>]) -> bool {
        keys.iter().all(|key| self.entries.contains_key(key))
    }

    /// Looks `keys` up for a rank of `launch`.
    pub(super) fn lookup(&mut self, launch: Secret, keys: &[Vec<u8>]) -> Answer {
        let found = keys.iter().filter_map(|key| self.read(launch, key));
        match found.collect::<Vec<_>>() {
            found if found.is_empty() => Answer::NotFound,
            found => Answer::Found(found),
        }
    }

    /// The oldest value of `key`, which this does not remove.
    pub(super) fn peek(&self, key: &[u8]) -> Option<&Value> {
        Some(&self.entries.get(key)?.front()?.published.value)
    }

    fn read(&mut self, launch: Secret, key: &[u8]) -> Option<Published> {
        let queue = self.entries.get_mut(key)?;
        let own = queue.iter().position(|entry| entry.launch() == launch);
        let index = own.unwrap_or(0);
        if !queue[index].once {
            return Some(queue[index].published.clone());
        }
        let entry = queue.remove(index)?;
        if queue.is_empty() {
            self.entries.remove(key);
        }
        self.uncount(entry.launch(), 1);
        Some(entry.published)
    }

    /// Any rank may withdraw a name of its launch. Without `keys`, all of `owner`'s are withdrawn.
    pub(super) fn unpublish(&mut self, owner: Member, keys: &[Vec<u8>]) -> Answer {
        let launch = owner.namespace.launch;
        let mut removed = 0;
        if keys.is_empty() {
            removed = self.remove_all(|entry| entry.published.owner == owner);
        }
        for key in keys {
            if let Some(queue) = self.entries.get_mut(key) {
                removed += remove_from(queue, |entry| entry.launch() == launch);
                if queue.is_empty() {
                    self.entries.remove(key);
                }
            }
        }
        self.uncount(launch, removed);
        match removed > 0 || keys.is_empty() {
            true => Answer::Done,
            false => Answer::NotFound,
        }
    }

    pub(super) fn forget_waiters(&mut self, world: Namespace) {
        self.waiters
            .retain(|waiter| waiter.requester.namespace != world);
    }

    /// Withdraws the names of a launch whose last rank has ended.
    pub(super) fn forget_launch(&mut self, launch: Secret) {
        if self.counts.remove(&launch).is_some_and(|count| count > 0) {
            self.remove_all(|entry| entry.launch() == launch);
        }
    }

    fn remove_all(&mut self, matches: impl Fn(&PublishedName) -> bool) -> usize {
        let mut removed = 0;
        self.entries.retain(|_, queue| {
            removed += remove_from(queue, &matches);
            !queue.is_empty()
        });
        removed
    }

    fn uncount(&mut self, launch: Secret, removed: usize) {
        self.counts
            .entry(launch)
            .and_modify(|count| *count -= removed);
    }
}

/// Returns how many entries it removed.
fn remove_from(
    queue: &mut VecDeque<PublishedName>,
    matches: impl Fn(&PublishedName) -> bool,
) -> usize {
    let before = queue.len();
    queue.retain(|entry| !matches(entry));
    before - queue.len()
}
