//! Which rank runs on which host.
//!
//! [`PlacementRequest::place`] is a pure function of the request and, for some jobs, of the hosts' usable
//! cores. Its rules:
//!
//! - Ranks per host beat every count.
//! - Counts and repeats fill in order, then wrap. Too many ranks are never refused.
//! - Names that come once each, without counts, get consecutive blocks: even or, inside an
//!   allocation, in proportion to their slots.
//! - Without a number of ranks, every slot gets one.
//! - The parts of a job continue one walk over the slots, except those that name their own hosts.
//! - A part with another [`Distribution`] than the one before it starts on the hosts that have the
//!   fewest ranks so far or, if it goes by slots, on the slots that are left.
//! - [`RankBy`] only numbers the ranks: it never changes how many a host gets.

mod resolve;
#[cfg(test)]
mod tests;
mod walk;

pub use rankrun_pinning::RankBy;
pub use rankrun_tree::protocol::Host;

use crate::hosts::{Allocation, Entry, Fault, HostList, LOCALHOST, NameIndex};

/// The most ranks in one job.
pub const MAX_RANKS: u32 = 10_000_000;

/// The settings of a job that decide where its ranks run.
///
/// ```
/// use rankrun::placement::{PartRequest, PlacementRequest};
///
/// let request = PlacementRequest {
///     hosts: Some("a,b".parse()?),
///     parts: vec![PartRequest { ranks: Some(5), ..PartRequest::default() }],
///     ..PlacementRequest::default()
/// };
/// assert_eq!(request.place(&[])?.ranks_by_host(), [3, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct PlacementRequest {
    /// The job's hosts. Without them the allocation's are used, or else this host.
    pub hosts: Option<HostList>,
    /// The scheduler's allocation.
    pub allocation: Option<Allocation>,
    /// The name of the host that launches. `localhost` in a list means the same host.
    pub this_host: String,
    /// Consecutive ranks for each distinct host, whatever its slots.
    pub ranks_per_host: Option<u32>,
    /// Whether ranks are dealt to the hosts one at a time, passing over those that are full.
    pub cyclic: bool,
    /// Whether each entry of a list gets one rank, whatever its slots. Ranks per host beat this.
    pub sequential: bool,
    /// How the ranks are numbered. By default, in the order in which they were placed.
    pub rank_by: Option<RankBy>,
    /// Whether each distinct host counts as its usable cores, whatever its slots. Ranks per host
    /// beat this.
    pub fill_hosts: bool,
    /// Hosts to leave out.
    pub exclude: HostList,
    /// Whether to leave out the host that launches.
    pub skip_this_host: bool,
    /// The job's programs, in rank order.
    pub parts: Vec<PartRequest>,
}

/// One program's share of a job.
#[derive(Clone, Debug, Default)]
pub struct PartRequest {
    /// Its ranks. Parts without a number share the slots that the others leave, and get at least
    /// one rank each.
    pub ranks: Option<u32>,
    /// Its own hosts, in place of the job's.
    pub hosts: Option<HostList>,
    /// How its ranks are spread over the hosts, in place of the job's settings.
    pub distribution: Option<Distribution>,
    /// Unless it is empty, what [`PlacementRequest::place`] takes as `cores` for this part.
    pub cores: Vec<u32>,
}

/// How ranks are spread over hosts. Each field means what it does in a [`PlacementRequest`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Distribution {
    /// Consecutive ranks for each distinct host.
    pub ranks_per_host: Option<u32>,
    /// Whether ranks are dealt to the hosts one at a time.
    pub cyclic: bool,
    /// Whether each entry of a list gets one rank.
    pub sequential: bool,
    /// Whether each distinct host counts as its usable cores.
    pub fill_hosts: bool,
}

impl Entry {
    /// The entry that leads back to `host`, with its settings but without a count.
    pub(crate) fn for_host(host: &Host) -> Result<Self, Fault> {
        let mut entry = Self::new(&host.name)?;
        if let Some(port) = host.port {
            entry = entry.with_port(port);
        }
        if let Some(binding) = &host.binding {
            entry = entry.with_binding(binding)?;
        }
        if let Some(interface) = &host.interface {
            entry = entry.with_interface(interface)?;
        }
        match &host.user {
            Some(user) => entry.with_user(user),
            None => Ok(entry),
        }
    }
}

/// Consecutive ranks of one part on one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// An index into [`Placement::hosts`].
    pub host: u32,
    /// An index into the job's parts.
    pub part: u32,
    /// How many ranks.
    pub count: u32,
}

/// Where one rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlacedRank {
    /// Its number in the job.
    pub rank: u32,
    /// An index into [`Placement::hosts`].
    pub host: u32,
    /// An index into the job's parts.
    pub part: u32,
}

/// The host of every rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The distinct hosts, with or without ranks.
    pub hosts: Vec<Host>,
    /// The ranks, from 0 upwards.
    pub runs: Vec<Run>,
}

/// A request that cannot be placed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request has no part.
    #[error("the job has no program")]
    NoParts,
    /// A number of ranks, or of ranks per host, is zero.
    #[error("a number of ranks must be at least 1")]
    NoRanks,
    /// The job has more than [`MAX_RANKS`] ranks.
    #[error("the job has {0} ranks, and the limit is {MAX_RANKS}")]
    TooManyRanks(u64),
    /// A list has no host with a slot.
    #[error("the host list has no host with a slot")]
    NoHosts,
    /// Every host of a list is left out. They are given as a folded range.
    #[error("no host is left after leaving out {0}")]
    AllExcluded(String),
    /// One host is listed for two users.
    #[error("{host} is listed for two users, {first} and {second}; a job has one user on a host")]
    TwoUsers {
        /// The host.
        host: String,
        /// The user listed first.
        first: String,
        /// The other.
        second: String,
    },
    /// One host is listed with two ssh ports.
    #[error("{host} is listed with two ports, {first} and {second}; give each a name of its own")]
    TwoPorts {
        /// The host.
        host: String,
        /// The port listed first.
        first: u16,
        /// The other.
        second: u16,
    },
    /// One host is listed with two values of `binding=` or `ifhn=`.
    #[error("{host} is listed with {key}={first} and with {key}={second}; a host has only one")]
    TwoValues {
        /// The host.
        host: String,
        /// The setting.
        key: &'static str,
        /// The value listed first.
        first: String,
        /// The other.
        second: String,
    },
    /// [`PlacementRequest::needs_cores`] holds, but the cores of this host were not given.
    #[error("the number of ranks depends on the usable cores of {0}, which are not known")]
    UnknownCores(String),
}

impl PlacementRequest {
    /// The job's distinct hosts, in order.
    pub fn hosts(&self) -> Result<Vec<Host>, Error> {
        Ok(resolve::resolve(self)?.hosts)
    }

    /// The hosts of the parts that name none: the job's, or else the allocation's.
    pub(crate) fn shared_hosts(&self) -> Option<&HostList> {
        let allocated = self.allocation.as_ref().map(|allocation| &allocation.hosts);
        self.hosts.as_ref().or(allocated)
    }

    /// How the ranks of the part at `index` are spread.
    pub(crate) fn distribution_of(&self, index: usize) -> Distribution {
        self.parts[index].distribution.unwrap_or(Distribution {
            ranks_per_host: self.ranks_per_host,
            cyclic: self.cyclic,
            sequential: self.sequential,
            fill_hosts: self.fill_hosts,
        })
    }

    /// The excluded names that match none of the job's hosts, as a mistyped one does.
    pub fn excluded_in_vain(&self) -> impl Iterator<Item = &str> {
        let shared = self.shared_hosts();
        let lists = self.parts.iter().filter_map(|part| part.hosts.as_ref());
        let mut names: Vec<_> = lists.chain(shared).flat_map(HostList::names).collect();
        if shared.is_none() || names.contains(&LOCALHOST) {
            names.extend([self.this_host.as_str(), LOCALHOST]);
        }
        let listed = NameIndex::new(names);
        self.exclude
            .names()
            .filter(move |name| !listed.covers(name))
    }

    /// Whether the number of ranks depends on the hosts' usable cores.
    pub fn needs_cores(&self) -> bool {
        let may_need = |index: usize| {
            self.parts[index].ranks.is_none() || self.distribution_of(index).fill_hosts
        };
        (0..self.parts.len()).any(may_need)
            && resolve::resolve(self).is_ok_and(|job| job.groups.iter().any(|g| g.needs_cores()))
    }

    /// Places every rank.
    ///
    /// `cores` gives the usable cores of each of [`hosts`](Self::hosts). It may be empty unless
    /// [`needs_cores`](Self::needs_cores) holds.
    pub fn place(&self, cores: &[u32]) -> Result<Placement, Error> {
        let job = resolve::resolve(self)?;
        let runs = walk::runs(self, &job, cores)?;
        Ok(Placement {
            hosts: job.hosts,
            runs,
        })
    }
}

impl Placement {
    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.runs
            .iter()
            .fold(0, |size, run| size.saturating_add(run.count))
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> impl Iterator<Item = PlacedRank> {
        let runs = self
            .runs
            .iter()
            .flat_map(|run| std::iter::repeat_n(run, run.count as usize));
        runs.zip(0..).map(|(run, rank)| PlacedRank {
            rank,
            host: run.host,
            part: run.part,
        })
    }

    /// How many ranks each of [`hosts`](Self::hosts) has.
    pub fn ranks_by_host(&self) -> Vec<u32> {
        let mut counts = vec![0u32; self.hosts.len()];
        for run in &self.runs {
            if let Some(count) = counts.get_mut(run.host as usize) {
                *count = count.saturating_add(run.count);
            }
        }
        counts
    }

    /// Whether each of [`hosts`](Self::hosts) has a rank.
    pub(crate) fn used_hosts(&self) -> Vec<bool> {
        self.ranks_by_host()
            .iter()
            .map(|&ranks| ranks > 0)
            .collect()
    }

    /// The ranks of each of [`hosts`](Self::hosts), in rising order.
    pub fn ranks_of_hosts(&self) -> Vec<Vec<u32>> {
        let counts = self.ranks_by_host().into_iter();
        let mut ranks: Vec<_> = counts
            .map(|count| Vec::with_capacity(count as usize))
            .collect();
        for placed in self.ranks() {
            if let Some(own) = ranks.get_mut(placed.host as usize) {
                own.push(placed.rank);
            }
        }
        ranks
    }

    /// The hosts that have ranks but are not in the allocation. Without an allocation, that is all of them.
    pub fn outside_allocation(&self) -> impl Iterator<Item = &Host> {
        let hosts = self.hosts.iter().zip(self.ranks_by_host());
        hosts
            .filter(|(host, ranks)| host.node_id.is_none() && *ranks > 0)
            .map(|(host, _)| host)
    }
}
