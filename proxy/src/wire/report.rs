//! What hosts tell the launcher about a job.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::{FencePiece, HostId, Stream};

/// News of a job. Those that name no host or rank speak for a whole subtree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// How many cores this host lets the job use.
    Cores(HostId, u32),
    /// This host has worked out where its ranks go.
    Prepared(HostId, Box<rankrun_pinning::HostPlan>),
    /// This host has started these ranks, as these processes.
    Started(HostId, Vec<(u32, i32)>),
    /// This host cannot go on with the job.
    Trouble(HostId, Trouble),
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
    /// This host's ranks have taken one more piece of standard input.
    StdinTaken(HostId),
    /// They will take no more.
    StdinClosed(HostId),
    /// A rank has begun to use PMI.
    UsesPmi,
    /// A rank has entered the next fence.
    Waiting,
    /// Data for the next fence.
    Fence(FencePiece),
    /// A rank asks for something that only the launcher can answer.
    Request {
        /// The rank's host, where the answer goes.
        host: HostId,
        /// The rank.
        rank: u32,
        /// What the answer must quote.
        id: rankrun_pmi::RequestId,
        /// The question.
        request: Box<rankrun_pmi::Request>,
    },
    /// A rank asks to end the job.
    Abort {
        /// The rank's host.
        host: HostId,
        /// The rank.
        rank: u32,
        /// The code that it gave.
        code: i32,
        /// The words that it gave.
        message: Option<String>,
    },
    /// A rank has ended.
    Exited(HostId, RankEnd),
    /// Something on this host explains why a rank fails.
    Clue(HostId, u32, Clue),
    /// Someone sent this host's proxy a signal that asks it to end.
    Signalled(HostId, i32),
    /// The names of leftover processes that this host killed when their time ran out.
    Killed(HostId, Vec<String>),
    /// The ranks are stopped.
    Stopped,
    /// No rank runs any more, and none will start.
    RanksEnded,
    /// The last report: the job's processes are dealt with, and all its output is sent.
    Done,
}

/// How a rank ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankEnd {
    /// The rank.
    pub rank: u32,
    /// Its status.
    pub status: Status,
    /// How far it had come.
    pub phase: Phase,
    /// What it used.
    pub usage: Usage,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Status {
    /// It exited with this code.
    Exited(u8),
    /// A signal killed it.
    Killed {
        /// The signal's number.
        signal: i32,
        /// Whether it left a core dump.
        core_dumped: bool,
    },
}

impl Status {
    /// The status as a shell gives it: the code, or 128 plus the signal.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed { signal, .. } => 128u8.wrapping_add(signal as u8),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed {
                signal,
                core_dumped,
            } => {
                let core = if core_dumped { " (core dumped)" } else { "" };
                write!(f, "died of {}{core}", signal_name(signal))
            }
        }
    }
}

/// A signal as people call it, such as `SIGSEGV`.
pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |known| known.to_string())
}

/// How far a rank has come in its use of PMI or PMIx.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    /// It has not called init, and may never.
    BeforeInit,
    /// It is between init and finalize.
    Initialized,
    /// It has called finalize.
    Finalized,
}

/// What a process, and the children that it waited for, used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// User and system time.
    pub cpu_time: Duration,
    /// The largest resident size, in bytes.
    pub peak_memory: u64,
}

/// Why a host cannot go on with a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Trouble {
    /// The program is not there.
    #[error("program {program:?} not found")]
    NotFound {
        /// The name that was given.
        program: PathBuf,
    },
    /// The program is there, but cannot be run.
    #[error("cannot run {program:?}: {error}")]
    NotExecutable {
        /// The file.
        program: PathBuf,
        /// Why.
        error: String,
    },
    /// The working directory cannot be entered.
    #[error("cannot enter the working directory {path:?}: {error}")]
    Directory {
        /// The directory.
        path: PathBuf,
        /// What the system said.
        error: String,
    },
    /// A file for the ranks' output cannot be written.
    #[error("cannot write the output file {path:?}: {error}")]
    OutputFile {
        /// The file.
        path: PathBuf,
        /// What the system said.
        error: String,
    },
    /// The ranks cannot be bound as asked.
    #[error("{0}")]
    Pinning(String),
    /// A rank sent something that is not PMI.
    #[error("{} sent something that is not PMI: {error}", rank.map_or("a process".into(), |rank| format!("rank {rank}")))]
    Pmi {
        /// The rank, if it had said who it is.
        rank: Option<u32>,
        /// What was wrong.
        error: String,
    },
    /// The system refused something that running ranks takes.
    #[error("cannot {action}: {error}")]
    System {
        /// What was tried.
        action: String,
        /// What the system said.
        error: String,
    },
    /// Processes of the job outlived SIGKILL.
    #[error("these processes did not end on SIGKILL: {}", .0.join(", "))]
    Unkillable(Vec<String>),
}

impl Trouble {
    /// The system refused `action`.
    pub(crate) fn system(action: &str, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE) => "; raise the hard limit on open files (ulimit -Hn)",
            Some(libc::EAGAIN) => {
                "; raise the limit on processes (ulimit -u, or the cgroup's pids.max)"
            }
            _ => "",
        };
        Self::System {
            action: action.into(),
            error: describe(&error) + remedy,
        }
    }
}

/// An error in the system's own words, without its number.
pub fn describe(error: &std::io::Error) -> String {
    match error.raw_os_error() {
        Some(number) => nix::errno::Errno::from_raw(number).desc().into(),
        None => error.to_string(),
    }
}

/// A known cause of a rank's failure.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Clue {
    /// The dynamic loader could not start the program, and said this.
    Loader(String),
    /// The MPI library found its inherited PMI socket closed.
    PmiSocketClosed,
}
