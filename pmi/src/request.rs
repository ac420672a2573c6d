//! The requests that no single host can answer: spawn, the name service, events, and collectives
//! among any ranks of any worlds.
//!
//! PMI and PMIx share these types, so a launcher implements each operation once. PMI uses a subset:
//! one name at a time, with a text value, and spawn.
//! Names, arguments and values are bytes, because neither protocol promises an encoding.

use std::ffi::OsString;
use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Namespace;

/// What a rank, or a host on behalf of its ranks, asks of the launcher.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LauncherRequest {
    /// `MPI_Publish_name`. The answer is [`Answer::Done`].
    Publish {
        /// The names and their values.
        entries: Vec<(Vec<u8>, Value)>,
        /// Whether the first lookup removes them (`PMIX_PERSIST_FIRST_READ`).
        once: bool,
    },
    /// `MPI_Lookup_name`. The answer is [`Answer::Found`].
    Lookup {
        /// The names.
        keys: Vec<Vec<u8>>,
        /// Whether to wait until all of them are published.
        wait: bool,
    },
    /// `MPI_Unpublish_name`. The answer is [`Answer::Done`].
    Unpublish {
        /// The names. An empty list means all that the requesting rank has published.
        keys: Vec<Vec<u8>>,
    },
    /// `MPI_Comm_spawn` or `MPI_Comm_spawn_multiple`. The answer is [`Answer::Spawned`].
    Spawn(Spawn),
    /// PMIx's direct modex: the data of a rank on another host. The answer is [`Answer::Data`].
    Fetch(Member),
    /// `PMIx_Notify_event`, for the ranks of other hosts. The answer is [`Answer::Done`].
    Notify(Notification),
    /// Which worlds have ranks. The answer is [`Answer::Worlds`].
    Worlds,
}

/// A PMIx event that a rank has raised.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notification {
    /// Its `pmix_status_t`.
    pub code: i32,
    /// The rank that raised it.
    pub source: Member,
    /// Its `pmix_data_range_t`.
    pub range: u8,
    /// Whether the range is the source's own world.
    pub is_for_own_world: bool,
    /// Its details.
    pub infos: Vec<Info>,
}

/// A world that has ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningWorld {
    /// Its number within the launch.
    pub world: u32,
    /// How many ranks it started with.
    pub size: u32,
    /// The name and arguments of its first program, joined by spaces.
    pub command: Vec<u8>,
}

/// The launcher's answer to a [`LauncherRequest`], or to a host that has entered a [`Collective`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The request succeeded, and has no result.
    Done,
    /// The entries that a lookup found. There is at least one.
    Found(Vec<Published>),
    /// The new world has started.
    Spawned {
        /// Its number within the launch.
        world: u32,
        /// Its [`name`](crate::WorldInfo::name).
        name: String,
    },
    /// The collective is complete.
    Collective {
        /// The contributions of all hosts.
        all: Contribution,
        /// A context id that no other collective of the launch, or of its pool, has.
        context: u32,
    },
    /// The data that the fetched rank has committed.
    Data(Bytes),
    /// The worlds that have ranks.
    Worlds(Vec<RunningWorld>),
    /// Some members did not enter the collective in time.
    TimedOut,
    /// There is no such name, rank or world.
    NotFound,
    /// The name is published already.
    Duplicate,
    /// The request failed for this reason.
    Failed(String),
}

/// A new world to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// Its programs, in the order of their ranks. There is at least one.
    pub programs: Vec<SpawnProgram>,
    /// Its [`preput`](crate::WorldInfo::preput), which tells the children how to reach their parent.
    pub preput: Vec<(Vec<u8>, Vec<u8>)>,
}

/// One program of a [`Spawn`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpawnProgram {
    /// How many ranks run it.
    pub count: u32,
    /// Its name or path.
    pub program: Vec<u8>,
    /// Its arguments, without its name.
    pub args: Vec<Vec<u8>>,
    /// The caller's `MPI_Info`, such as `wdir` and `host`.
    pub info: Vec<(Vec<u8>, Vec<u8>)>,
    /// Environment variables to add to the parent's. Only PMIx can carry them.
    pub env: Vec<(OsString, OsString)>,
}

/// One rank of a world, or all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    /// The world, which may be another launch's.
    pub namespace: Namespace,
    /// The rank, or `None` for all.
    pub rank: Option<u32>,
}

/// A `pmix_value_t` of a type that MPI libraries pass to a launcher. PMI has only [`Value::Text`].
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value {
    /// A number or a boolean: its PMIx type, and its bytes in native order.
    Scalar(u16, [u8; 8]),
    /// A string.
    Text(Vec<u8>),
    /// A byte object.
    Bytes(Bytes),
    /// A namespace and a rank.
    Process(String, u32),
    /// An array of namespaces and ranks.
    Processes(Vec<(String, u32)>),
    /// An array of named values.
    List(Vec<Info>),
    /// An array of this PMIx type, with no items.
    EmptyArray(u16),
}

/// Values hold namespaces and ranks' private data, so they stay out of logs.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Value")
    }
}

/// A named value.
pub type Info = (String, Value);

/// Identifies a collective. Calls match if these are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    /// Its kind.
    pub operation: Operation,
    /// All members, sorted.
    pub members: Vec<Member>,
}

impl Collective {
    /// Whether it is one of PMI's group barriers.
    pub fn is_group_barrier(&self) -> bool {
        matches!(self.operation, Operation::Barrier(_))
    }

    /// Whether it has members in several launches.
    pub fn spans_launches(&self) -> bool {
        let launch = |member: &Member| member.namespace.launch;
        self.members.first().map(launch) != self.members.last().map(launch)
    }

    /// Whether `rank` of the world `namespace` is a member.
    pub fn includes(&self, namespace: Namespace, rank: u32) -> bool {
        let is_listed = |rank| (self.members.binary_search(&Member { namespace, rank })).is_ok();
        is_listed(None) || is_listed(Some(rank))
    }
}

/// The kind of a collective.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operation {
    /// PMI 1.2's group barrier with this tag.
    Barrier(i32),
    /// `PMIx_Fence`.
    Fence,
    /// `PMIx_Connect`, as after a spawn or `MPI_Comm_connect`.
    Connect,
    /// `PMIx_Disconnect`.
    Disconnect,
    /// `PMIx_Group_construct` of this group, as for a communicator of an MPI session.
    Construct(String),
    /// `PMIx_Group_destruct` of this group.
    Destruct(String),
}

/// One host's data for a collective, or that of all hosts together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contribution {
    /// Each host's data: in libpmix's own encoding, or a chunk of PMI's puts.
    pub blobs: Vec<Bytes>,
    /// The `PMIX_GROUP_INFO` values that ranks share with the other members of a group.
    pub group_info: Vec<Value>,
}

impl Contribution {
    /// How many bytes its blobs have.
    pub fn size(&self) -> usize {
        self.blobs.iter().map(Bytes::len).sum()
    }
}

/// An entry of the name service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Published {
    /// The name.
    pub key: Vec<u8>,
    /// Its value, such as a port name.
    pub value: Value,
    /// Who published it.
    pub owner: Member,
}
