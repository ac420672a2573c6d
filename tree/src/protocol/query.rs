//! Questions that a launch asks its hosts before any rank starts, and their answers.
//!
//! A query goes down the tree once, to a set of hosts. Each answers for itself, and the relays
//! merge the hosts' [`QueryReply::Done`] into one. A lost host counts as done.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use rankrun_pinning::HostPlan;
use serde::{Deserialize, Serialize};

use super::{CheckResult, HostError, HostId, ProxyProcesses, WorldSpec};

/// Names one query among all that a tree serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId {
    /// The launch that asks.
    pub launch: u32,
    /// That launch's number for the query, which it never uses again.
    pub number: u32,
}

/// A question to a host. The [`QueryAnswer`] of the same name answers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// How many cores may ranks with this binding use?
    Cores(Arc<rankrun_pinning::BindRequest>),
    /// How would you bind your ranks of this world?
    Plan(Arc<WorldSpec>),
    /// Can you run your ranks of this world?
    Check(Arc<CheckSpec>),
    /// Can you take these files? Answered with `Lacks`, and then with `Staged`.
    Stage(Arc<super::staging::Manifest>),
    /// Is the lost proxy that is listed for your host gone? End it if it is not.
    Predecessor(Arc<BTreeMap<HostId, ProxyProcesses>>),
    /// What are your addresses, and on which port may rank 0 listen?
    Network(super::NetworkQuery),
}

/// One host's answer to a [`Query`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueryAnswer {
    /// The number of usable cores.
    Cores(u32),
    /// The CPUs, memory and GPUs of each local rank.
    Plan(Box<HostPlan>),
    /// What the check found.
    Check(CheckResults),
    /// The files among these entries of the manifest must be sent.
    Lacks(Vec<std::ops::Range<u32>>),
    /// The copies are in place.
    Staged,
    /// The lost proxy is gone. A host that cannot tell sends no answer.
    Predecessor,
    /// The host's addresses, and rank 0's port.
    Network(super::HostNetwork),
}

/// What comes up the tree for a query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueryReply {
    /// One host's answer. A host that has no ranks in the query's world sends none.
    Answer(HostId, Result<QueryAnswer, HostError>),
    /// Every host below that still needs [pieces](super::Down::Piece) has written this many.
    Taken(u64),
    /// The last reply: every host below has answered or is lost.
    Done,
}

/// What a [`Query::Check`] tests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckSpec {
    /// The world that is to run. A program with an empty name is not looked for.
    pub world: WorldSpec,
    /// A shell command that must succeed on each host.
    pub health_command: Option<String>,
    /// Whether to leave out what is slow: the program's libraries, and the CPUs and GPUs unless
    /// the world asks for GPUs.
    pub is_quick: bool,
}

/// What one host found in a check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckResults {
    /// The host's time of day as it answered, which shows clock skew.
    pub clock: SystemTime,
    /// At most one of each [`CheckKind`](super::CheckKind).
    pub results: Vec<CheckResult>,
}
