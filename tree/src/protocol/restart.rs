//! What hosts know of a job that may be restarted, and how the launcher recognises a lost proxy.

use serde::{Deserialize, Serialize};

/// Which attempt of its job a world belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restarts {
    /// How often the job has been restarted so far.
    pub count: u32,
    /// How often it may be.
    pub limit: u32,
}

/// The two processes of a proxy. Once both have exited, no process of its worlds is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyProcesses {
    /// The inode of the PID namespace in which the ids hold.
    pub namespace: u64,
    /// The process that runs the worlds.
    pub worker: ProcessStamp,
    /// Its parent, which kills the ranks if the worker dies.
    pub keeper: ProcessStamp,
}

/// A process id, with the start time that tells the process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessStamp {
    /// The process id.
    pub pid: i32,
    /// When it started, in clock ticks since the host booted.
    pub start_time: u64,
}
