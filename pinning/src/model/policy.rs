//! The binding policy, into which every launcher's options are translated.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::CpuSet;

/// Which CPUs each rank of a host gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Policy {
    /// As [`Policy::Split`], except where binding does more harm than good: see [`crate::Unbound`].
    #[default]
    Auto,
    /// No binding.
    Unbound,
    /// Near-equal consecutive domains, one a rank, that cover the usable cores.
    Split {
        /// Neighbouring ranks go to different sockets.
        cyclic: bool,
        /// Only the first hardware thread of each core is used.
        first_threads: bool,
    },
    /// Domains of a given size.
    Layout(Layout),
    /// One place for each local rank.
    Listed {
        /// By local rank.
        places: Vec<Place>,
        /// Ranks past the end of the list start it again. Otherwise they are unbound.
        wrap: bool,
    },
    /// Places by global rank, as in a rank file. Other ranks are unbound.
    ByRank(BTreeMap<u32, Place>),
}

impl Policy {
    /// Whether it lists each rank's CPUs.
    pub fn lists_cpus(&self) -> bool {
        matches!(self, Self::Listed { .. } | Self::ByRank(_))
    }
}

/// A kind of object in a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are hwloc's")]
pub enum Level {
    Thread,
    Core,
    L1,
    L2,
    L3,
    Numa,
    Socket,
    Host,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Thread => "hardware thread",
            Self::Core => "core",
            Self::L1 => "L1 cache",
            Self::L2 => "L2 cache",
            Self::L3 => "L3 cache",
            Self::Numa => "NUMA node",
            Self::Socket => "socket",
            Self::Host => "host",
        })
    }
}

/// Consecutive objects of one level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The kind of object.
    pub level: Level,
    /// How many. Zero stands for the objects divided by the ranks.
    pub count: u32,
}

impl From<Level> for Span {
    fn from(level: Level) -> Self {
        Self { level, count: 1 }
    }
}

/// Ranks are dealt out to the `map` objects, and each takes the next `bind` domain of its object.
/// Where `bind` is the larger, a rank gets the domain that holds its object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// What each rank is bound to.
    pub bind: Span,
    /// What the ranks are dealt out to.
    pub map: Span,
    /// Fill each `map` object with this many ranks, instead of dealing evenly.
    pub ranks_per_object: Option<u32>,
    /// Which ranks go to which `map` object.
    pub order: RankOrder,
    /// Which ranks of one object go to which of its `bind` domains, if those are above the cores.
    pub domains: DomainOrder,
    /// Unused domains lie between the ranks, not after them.
    pub gaps: bool,
    /// The order in which hardware threads are taken, when `bind` counts those.
    pub threads: ThreadOrder,
    /// A reordering of the domains.
    pub rotation: Option<Rotation>,
}

impl Layout {
    /// One `bind` domain after another, from the start of the host.
    pub fn new(bind: impl Into<Span>) -> Self {
        Self {
            bind: bind.into(),
            map: Level::Host.into(),
            ranks_per_object: None,
            order: RankOrder::Blocks,
            domains: DomainOrder::Blocks,
            gaps: false,
            threads: ThreadOrder::Siblings,
            rotation: None,
        }
    }

    /// The same layout, with neighbouring ranks in different objects and domains.
    pub(crate) fn cyclic(self) -> Self {
        Self {
            order: RankOrder::Dealt,
            domains: DomainOrder::Cyclic,
            ..self
        }
    }

    /// Whether it says how many ranks a host takes, and binds none of them.
    pub(crate) fn only_counts(&self) -> bool {
        self.bind.level == Level::Host && self.ranks_per_object.is_some()
    }
}

/// How the ranks of a host are numbered, once each mapped object has its count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RankOrder {
    /// All of one object's ranks, then the next object's.
    Blocks,
    /// In the order in which they were dealt out.
    Dealt,
    /// One rank for each object of this level in turn.
    Round(Level),
}

/// How the ranks of one mapped object take its domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DomainOrder {
    /// Each domain has a block of ranks, and the blocks are near-equal.
    Blocks,
    /// One rank for each domain in turn.
    Cyclic,
    /// A domain gets a rank for each of its cores before the next domain gets any.
    Packed,
}

/// An order of hardware threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ThreadOrder {
    /// All of a core, then the next core.
    Siblings,
    /// The first thread of every core, then the second.
    CoresFirst,
    /// The first thread of every core, and no others.
    FirstOnly,
    /// As [`ThreadOrder::CoresFirst`], going round the sockets.
    Far,
    /// By the kernel's numbers.
    Kernel,
}

/// Intel's `grain`, `shift`, `preoffset` and `postoffset`: a list is rotated, read in pieces of
/// `grain` that lie `shift` apart, and rotated again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are Intel's")]
pub struct Rotation {
    pub grain: Amount,
    pub shift: Amount,
    pub preoffset: Amount,
    pub postoffset: Amount,
}

/// A length in a [`Rotation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Amount {
    /// This many list entries for the grain, and this many grains for the others.
    Count(u32),
    /// The entries in one object, divided by a number.
    Part(Level, u32),
}

/// CPUs that the user named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// By the kernel's numbers.
    Cpus(CpuSet),
    /// By Open MPI's numbers, which count from 0 inside the cpuset.
    Logical {
        /// Count inside each of these sockets, not across the host.
        sockets: Option<CpuSet>,
        /// Cores or hardware threads.
        level: Level,
        /// Which of them, or all.
        indices: Option<CpuSet>,
    },
    /// Several places together.
    All(Vec<Place>),
}
