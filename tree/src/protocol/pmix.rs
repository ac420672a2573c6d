//! PMIx's view of a world: its namespace, and where its ranks run.
//!
//! A namespace's name contains the launch's [`Secret`], so it is spelled out only in the PMIx server
//! and in the ranks' environment.

use std::ffi::{OsStr, OsString};
use std::ops::Range;

use rankrun_pmi::{Member, Namespace, Secret};
use serde::{Deserialize, Serialize};

use crate::protocol::{ProgramSpec, Run, WorldSpec};

/// What PMIx needs to know of a world and its launch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PmixSettings {
    /// The random part of the launch's namespaces.
    pub secret: Secret,
    /// The slots of the launch's hosts, unless it runs on one machine and was given no count.
    pub slots: Option<u32>,
    /// The rank that spawned the world.
    pub parent: Option<Member>,
    /// Whether the launch goes on when a rank fails, as ULFM needs.
    pub is_fault_tolerant: bool,
    /// The launch's named process sets, sorted by name.
    pub process_sets: Vec<ProcessSet>,
}

/// Ranks of world 0 that the user has given a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessSet {
    /// The name.
    pub name: String,
    /// The ranks, in order.
    pub ranks: Vec<Range<u32>>,
}

impl ProcessSet {
    /// Whether `rank` of world 0 is a member.
    pub fn includes(&self, rank: u32) -> bool {
        self.ranks.iter().any(|ranks| ranks.contains(&rank))
    }
}

/// A new secret from the kernel's random numbers.
pub fn generate_secret() -> std::io::Result<Secret> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(bytes.into())
}

impl ProgramSpec {
    /// The program's name and arguments, joined by spaces, as PMIx shows them.
    pub fn command(&self) -> OsString {
        let words = [std::slice::from_ref(&self.name), &self.args].concat();
        words.join(OsStr::new(" "))
    }
}

/// Where the ranks of one world run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The world.
    pub namespace: Namespace,
    /// The host names that `runs` index.
    pub hosts: Vec<String>,
    /// The ranks in order, grouped by host and program.
    pub runs: Vec<Run>,
    /// `MPI_UNIVERSE_SIZE`, if the launcher knows it.
    pub universe_size: Option<u32>,
    /// The rank that spawned the world.
    pub parent: Option<Member>,
}

impl Layout {
    /// The layout of `spec`, which is world number `world` of its launch.
    pub fn new(world: u32, spec: &WorldSpec) -> Self {
        Self {
            namespace: spec.pmix.secret.namespace(world),
            hosts: spec.hosts.iter().map(|(_, name)| name.clone()).collect(),
            runs: spec.runs.clone(),
            universe_size: spec.world.universe_size.or(spec.pmix.slots),
            parent: spec.pmix.parent,
        }
    }
}
