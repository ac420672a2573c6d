//! What a server is told about its world, and what ranks may ask of the launcher.
//!
//! Names, arguments and values are bytes: PMI promises no encoding.

use serde::{Deserialize, Serialize};

/// One `MPI_COMM_WORLD`. It is the same on every host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    /// PMI-1's `kvsname` and PMI-2's `jobid`: one word, shorter than
    /// [`ANNOUNCED_NAME`](crate::limits::ANNOUNCED_NAME).
    pub name: String,
    /// How many ranks there are, on all hosts together.
    pub size: u32,
    /// `MPI_UNIVERSE_SIZE`.
    pub universe_size: Option<u32>,
    /// Which ranks share a host, from [`process_mapping`](crate::process_mapping).
    pub process_mapping: Option<String>,
    /// The name of the world that spawned this one.
    pub parent: Option<String>,
    /// Keys and values that are in the store from the start.
    pub preput: Vec<(Vec<u8>, Vec<u8>)>,
}

impl World {
    /// A world with a name and a size, and nothing else.
    pub fn new(name: impl Into<String>, size: u32) -> Self {
        Self {
            name: name.into(),
            size,
            ..Self::default()
        }
    }
}

/// A rank on the server's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalRank {
    /// Its number in the world.
    pub rank: u32,
    /// Which of the world's programs it runs, from 0: `MPI_APPNUM`.
    pub appnum: u32,
}

/// What a rank asks that no single host can answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// `MPI_Publish_name`; the answer is [`Answer::Done`].
    Publish {
        /// The name to publish.
        service: Vec<u8>,
        /// What it stands for.
        port: Vec<u8>,
    },
    /// `MPI_Lookup_name`; the answer is [`Answer::Found`].
    Lookup {
        /// The name to look for.
        service: Vec<u8>,
    },
    /// `MPI_Unpublish_name`; the answer is [`Answer::Done`].
    Unpublish {
        /// The name to withdraw.
        service: Vec<u8>,
    },
    /// `MPI_Comm_spawn` or `MPI_Comm_spawn_multiple`; the answer is [`Answer::Spawned`].
    Spawn(Spawn),
}

/// A new world to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// Its programs, in the order of their ranks. There is at least one.
    pub programs: Vec<SpawnProgram>,
    /// Its [`World::preput`], which tells the children how to reach their parent.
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
}

/// The launcher's answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The name was published or withdrawn.
    Done,
    /// The port that the name stands for.
    Found(Vec<u8>),
    /// The new world has started.
    Spawned {
        /// Its [`World::name`].
        world: String,
    },
    /// Why the request was not carried out.
    Failed(String),
}
