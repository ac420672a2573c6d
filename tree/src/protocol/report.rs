//! What hosts tell the launcher about a world.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{FailureHint, FencePiece, HostError, HostId, Phase, Stream};
use rankrun_process::{Status, Usage};

/// An event of a world. Those that name no host or rank speak for a whole subtree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// This host has planned how to bind its ranks.
    Prepared(HostId, Box<rankrun_pinning::HostPlan>),
    /// The affinity masks that this host's ranks started under, by local rank.
    Bound(HostId, Vec<Option<rankrun_pinning::CpuSet>>),
    /// This host has started its ranks: the number and pid of each, and by program, the path of its
    /// file here. That is empty for a program with no rank on the host.
    Started(HostId, Vec<(u32, i32)>, Vec<std::ffi::OsString>),
    /// The processes of this host's proxy, if it can tell. Sent only in a job that may be
    /// restarted, ahead of `Prepared`.
    Proxy(HostId, Option<Box<super::ProxyProcesses>>),
    /// This host cannot go on with the world.
    HostError(HostId, HostError),
    /// Whole lines from a rank, labelled if that was asked for.
    Output {
        /// The rank.
        rank: u32,
        /// The stream.
        stream: Stream,
        /// The lines.
        #[serde(skip)]
        bytes: Bytes,
    },
    /// This host has given up on its output files, and drops what was meant for them.
    FilesHung(HostId),
    /// This host's ranks have taken one more piece of standard input.
    StdinTaken(HostId),
    /// This host's ranks will take no more standard input.
    StdinClosed(HostId),
    /// This rank's terminal has taken one more piece of its pane's keys.
    KeysTaken(u32),
    /// A rank has begun to use PMI.
    UsesPmi,
    /// A host's first use of PMI or of PMIx, and the rank that made it. The rank is left out if it
    /// has run another MPI program before.
    Speaks(Protocol, Option<u32>),
    /// A rank's PMI or PMIx request for the launcher (spawn, names, collectives), or data that the
    /// launcher fetched.
    Dynamic(HostId, Box<super::dynamic::DynamicReport>),
    /// A rank has entered the next fence.
    FenceEntered,
    /// Data for the next fence.
    Fence(FencePiece),
    /// A rank asks to end the world.
    Abort {
        /// The rank's host.
        host: HostId,
        /// The rank.
        rank: u32,
        /// Its exit code.
        code: i32,
        /// Its message.
        message: Option<String>,
    },
    /// A rank has ended.
    Exited(HostId, RankEnd),
    /// A likely cause, seen on this host, of the failure of this rank.
    FailureHint(HostId, u32, FailureHint),
    /// Someone sent this host's proxy a signal that asks it to end, or SIGUSR1 or SIGUSR2.
    Signalled(HostId, i32),
    /// The names of leftover processes that this host killed when their time ran out.
    LeftoversKilled(HostId, Vec<String>),
    /// Ranks have written in this folder of staged copies, and what they wrote will stay there.
    WroteAmongCopies(HostId, std::ffi::OsString),
    /// What this host's ranks are doing.
    Survey(HostId, super::HostSurvey),
    /// What a rank that has just failed was doing at its last sample.
    LastSeen(HostId, Box<super::RankView>),
    /// Whether this host's ranks have written nothing for the idle timeout. It is sent when the world
    /// opens, and at each change.
    Idle(HostId, bool),
    /// The ranks are stopped.
    Stopped,
    /// No rank runs any more, and none will start.
    RanksEnded,
    /// The last report: the world's processes are gone or spared, and all its output is sent.
    Done,
}

impl Report {
    /// What [`Done`](Self::Done) also says. A host that is done may never have sent these.
    pub const IMPLIED_BY_DONE: [Self; 2] = [Self::Stopped, Self::RanksEnded];
}

/// How a rank ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankEnd {
    /// The rank.
    pub rank: u32,
    /// Its status.
    pub status: Status,
    /// How far it had come through MPI initialization and finalization.
    pub phase: Phase,
    /// Its resource usage.
    pub usage: Usage,
}

/// How an MPI library talks to its launcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// PMI-1 or PMI-2, as MPICH and its derivatives do.
    Pmi = 0,
    /// PMIx, as Open MPI does.
    Pmix = 1,
}
