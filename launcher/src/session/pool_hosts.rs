//! The hosts that a pool was started with, and their slots. The list never changes, and every
//! client gets a copy.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use rankrun_tree::protocol::{CallerContext, HostId, JOB_VARIABLE};
use serde::{Deserialize, Serialize};

use crate::Job;
use crate::hosts::{Allocation, Entry, NameIndex};
use crate::placement::Host;

/// What a launch must know of the pool that it runs in.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PoolHosts {
    /// The session numbers hosts as they are first named, so these are in the order of their list.
    pub(crate) hosts: BTreeMap<HostId, PoolHost>,
    /// Whether the hosts came from a list or a scheduler, which is a reason to bind ranks.
    pub(crate) is_listed: bool,
    /// The [`fingerprint`] of the allocation that the pool runs in.
    pub(crate) allocation: Option<u64>,
    /// The [`enclosing_job`] of the pool's own process. A launch with a different one was started
    /// by one of the pool's ranks.
    pub(crate) outer_job: u32,
    /// The affinity, niceness and limits of the pool's own process.
    pub(crate) caller_context: CallerContext,
    /// The link timeout of the pool's proxies.
    pub(crate) link_timeout: std::time::Duration,
    /// The pool's virtual hosts, to which all its launches are confined.
    pub(crate) virtual_hosts: Option<crate::VirtualHosts>,
}

/// A host, and what the pool found out about it at its start.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PoolHost {
    pub(crate) host: Host,
    pub(crate) is_local: bool,
    /// The ranks that the pool's job would have got there. Never 0.
    pub(crate) slots: u32,
    pub(crate) cores: u32,
}

impl PoolHost {
    /// The host as an entry of a host list, without a slot count.
    pub(crate) fn entry(&self) -> Option<Entry> {
        Entry::for_host(&self.host).ok()
    }
}

impl PoolHosts {
    /// The id of each host that is in the pool; the flag marks the launcher's own host.
    /// A short name finds a full one and the reverse, but `a.one` and `a.two` are not both `a`.
    pub(crate) fn find<'a>(
        &self,
        hosts: impl IntoIterator<Item = (&'a Host, bool)>,
    ) -> Vec<Option<HostId>> {
        let listed = Vec::from_iter(&self.hosts);
        let names = NameIndex::new(listed.iter().map(|(_, known)| known.host.name.as_str()));
        let mut is_taken = vec![false; self.hosts.len()];
        let find = |(host, is_local): (&Host, bool)| {
            let local = || listed.iter().position(|(_, known)| known.is_local);
            is_local.then(local).flatten().or_else(|| {
                let position = names.find(&host.name)?;
                let known = &listed[position].1.host;
                let is_same_login = (host.user.is_none() || host.user == known.user)
                    && (host.port.is_none() || host.port == known.port);
                (is_same_login && !std::mem::replace(&mut is_taken[position], true))
                    .then_some(position)
            })
        };
        let positions = hosts.into_iter().map(find);
        positions
            .map(|position| Some(*listed[position?].0))
            .collect()
    }
}

/// A digest of an allocation's hosts. It shows when a script has changed the scheduler's variables
/// for one launch, so that the launch's allocation is not the pool's.
pub(crate) fn fingerprint(allocation: &Allocation) -> u64 {
    let mut hasher = DefaultHasher::new();
    for entry in allocation.hosts.entries() {
        (entry.name(), entry.slots()).hash(&mut hasher);
    }
    hasher.finish()
}

/// A digest of the job, if any, in whose rank the caller of `job` runs.
pub(crate) fn enclosing_job(job: &Job) -> u32 {
    let mut hasher = DefaultHasher::new();
    job.caller.variable(JOB_VARIABLE).hash(&mut hasher);
    hasher.finish() as u32
}

/// Whether `job` starts at once in a pool with this `outer_job`. A rank's launch must, or it would
/// wait for the slots that the rank itself holds.
pub(crate) fn holds_no_slots(job: &Job, outer_job: u32) -> bool {
    job.pinning.oversubscribe || enclosing_job(job) != outer_job
}
