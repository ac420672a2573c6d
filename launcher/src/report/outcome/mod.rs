//! How a job ended, and why.

pub(crate) mod causes;
mod wording;

use std::time::Duration;

use rankrun_process::keeper::OWN_FAILURE;
use rankrun_process::{Status, describe};
use rankrun_tree::protocol::{FailureHint, HostError, LinkFailure, Phase, Stream};

pub(crate) use self::wording::name_ranks;
use crate::{RankExit, VirtualHostsError, placement};

/// The exit status for a bad command line or host file.
pub const BAD_USAGE: u8 = 2;

/// How a job ended.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// What went wrong, the first cause first. Ranks that rankrun itself ended are not among them.
    pub failures: Vec<Failure>,
    /// Every rank whose end is known, in the order in which they ended.
    pub exits: Vec<RankExit>,
    /// The job's restarts, in order. The failures and exits above are those of its last attempt.
    pub restarts: Vec<crate::Restart>,
    /// From the start of the launch to its end.
    pub wall_time: Duration,
    /// Where its start-up went. All zero if no rank was ordered to start.
    pub startup: crate::StartupTimes,
}

impl Outcome {
    /// Whether nothing went wrong.
    pub fn success(&self) -> bool {
        self.failures.is_empty()
    }

    /// The exit status of the job: that of its first failure, or 0.
    pub fn code(&self) -> u8 {
        self.failures.first().map_or(0, Failure::code)
    }
}

/// One cause of failure, on any number of hosts. It displays as one line, with a remedy if one is
/// known.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Failure {
    /// The ranks cannot be placed.
    Placement(placement::Error),
    /// The job's settings contradict each other or exceed a limit.
    Invalid(String),
    /// This output file is also the file for the job's events.
    EventsFile(std::path::PathBuf),
    /// The proxies of these hosts could not be started.
    Unreachable {
        /// The hosts.
        hosts: Vec<String>,
        /// The cause on the first of the hosts.
        cause: LinkFailure,
    },
    /// These hosts were lost while the job ran.
    HostLost {
        /// The hosts.
        hosts: Vec<String>,
        /// The cause on the first of the hosts.
        cause: LinkFailure,
    },
    /// The proxies on these hosts reported an error, such as a missing program.
    Host {
        /// The hosts.
        hosts: Vec<String>,
        /// The error.
        host_error: HostError,
    },
    /// Hosts failed their check, and the job cannot run without them.
    BadHosts {
        /// The results of the check.
        check: crate::Check,
        /// Why the job cannot run on the remaining hosts.
        why: String,
    },
    /// These ranks failed with the same status in the same phase. Exit code 0 is a failure if it
    /// leaves other ranks waiting.
    Ranks {
        /// Their world.
        world: u32,
        /// The ranks, the first to fail first.
        ranks: Vec<u32>,
        /// Their hosts.
        hosts: Vec<String>,
        /// How they ended.
        status: Status,
        /// Whether they had initialized or finalized PMI.
        phase: Phase,
        /// Whether this failure ended the job.
        ended_job: bool,
        /// Whether other ranks were still running when this was reported, and were left to finish.
        others_run: bool,
        /// Evidence of the cause, such as a loader error or an out-of-memory kill.
        hint: Option<FailureHint>,
    },
    /// A rank called `MPI_Abort`.
    Aborted {
        /// Its world.
        world: u32,
        /// The rank.
        rank: u32,
        /// Its host.
        host: String,
        /// The error code that it passed.
        code: i32,
        /// The message that its MPI library sent with the abort.
        message: Option<String>,
    },
    /// The ranks have loaded MPI libraries of two families, which cannot talk to each other.
    MixedLibraries {
        /// A rank that uses PMI.
        pmi: u32,
        /// A rank that uses PMIx.
        pmix: u32,
    },
    /// Ranks of another launch of the pool ended without `MPI_Finalize` while they were connected
    /// to this job's.
    PartnerFailed {
        /// The program and arguments of those ranks.
        command: String,
    },
    /// A signal asked the job to end.
    Signalled {
        /// The signal's number.
        signal: i32,
        /// The host whose proxy received the signal, or `None` if the launcher did.
        host: Option<String>,
    },
    /// The job ran past this time limit.
    TimeLimit(Duration),
    /// No rank wrote anything for this [idle timeout](crate::Job::idle_timeout).
    IdleTimeout(Duration),
    /// The job's owner killed it.
    Cancelled,
    /// The reader of this output stream has gone, as `head` does when it has read enough.
    BrokenPipe(Stream),
    /// The job's virtual hosts cannot be made, or given the faults that it asks for.
    VirtualHosts(VirtualHostsError),
    /// An operation of the launcher failed, such as a system call.
    System {
        /// The operation, worded to follow "cannot".
        action: String,
        /// The text of the error.
        error: String,
    },
}

impl Failure {
    /// The exit status of a job whose first failure this is.
    pub fn code(&self) -> u8 {
        let killed_by = |signal| {
            Status::Killed {
                signal,
                core_dumped: false,
            }
            .code()
        };
        match self {
            Self::Placement(_) | Self::Invalid(_) | Self::EventsFile(_) => BAD_USAGE,
            Self::Host {
                host_error: HostError::NotFound { .. },
                ..
            } => 127,
            Self::Host {
                host_error: HostError::NotExecutable { .. },
                ..
            } => 126,
            Self::VirtualHosts(
                VirtualHostsError::Denied(_)
                | VirtualHostsError::NoRuntime
                | VirtualHostsError::Firewall
                | VirtualHostsError::NoImage { .. }
                | VirtualHostsError::System { .. },
            )
            | Self::Unreachable { .. }
            | Self::BadHosts { .. }
            | Self::HostLost { .. }
            | Self::Host { .. }
            | Self::System { .. } => OWN_FAILURE,
            Self::VirtualHosts(_) => BAD_USAGE,
            Self::Ranks { status, .. } => status.code().max(1),
            // `MPI_Abort(comm, 0)` asks for a success; a code that only wraps to 0 does not.
            Self::Aborted { code: 0, .. } => 0,
            Self::Aborted { code, .. } => (*code as u8).max(1),
            Self::Signalled { signal, .. } => killed_by(*signal),
            Self::MixedLibraries { .. } | Self::PartnerFailed { .. } => 1,
            Self::TimeLimit(_) | Self::IdleTimeout(_) => 124,
            Self::Cancelled => killed_by(libc::SIGKILL),
            Self::BrokenPipe(_) => killed_by(libc::SIGPIPE),
        }
    }

    /// A failure of the launcher's own host. `action` follows "cannot", as in "make a pipe".
    pub fn system(action: impl Into<String>, error: &std::io::Error) -> Self {
        Self::System {
            action: action.into(),
            error: describe(error),
        }
    }

    pub(crate) fn pool_ended() -> Self {
        Self::System {
            action: "go on with the job".into(),
            error: "its pool has ended".into(),
        }
    }
}

impl std::error::Error for Failure {}

impl From<VirtualHostsError> for Failure {
    fn from(error: VirtualHostsError) -> Self {
        Self::VirtualHosts(error)
    }
}

impl From<placement::Error> for Failure {
    fn from(error: placement::Error) -> Self {
        Self::Placement(error)
    }
}
