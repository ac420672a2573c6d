//! The events and notices of a running job.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rankrun_process::{Status, Usage};
use rankrun_tree::protocol::{LinkFailure, Phase, Stream};

use crate::hosts::fold;
use crate::pinning::{HostBindings, OversubscribedHosts};
use crate::placement::Placement;
use crate::{Failure, Outcome};

/// Something that has happened in a job.
///
/// A `world` is 0 for the ranks that the job started with. Each `MPI_Comm_spawn` makes another,
/// whose ranks count from 0 again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Some proxies are slow to start. This event comes twice a second, after the launch's first
    /// second.
    Reaching {
        /// The number of hosts that have answered.
        answered: usize,
        /// The names of the hosts that have not answered.
        waiting: Arc<[String]>,
    },
    /// The job waits for its pool no longer: it has its slots, or needs none.
    Admitted,
    /// [Staging](crate::Job::stage) is slow. This event comes twice a second, after its first second.
    Staging {
        /// How many bytes have been sent.
        sent: u64,
        /// How many bytes the hosts lack. It is 0 until all have said what they lack.
        total: u64,
    },
    /// Every host has answered, and the ranks are about to start with this placement.
    Placed(Arc<Placement>),
    /// A rank has started.
    Started {
        /// The rank's world.
        world: u32,
        /// The rank.
        rank: u32,
        /// The rank's host.
        host: Arc<str>,
        /// The rank's process id on its host.
        pid: u32,
        /// The absolute path of the program's file on that host.
        executable: Arc<std::path::Path>,
    },
    /// The CPU affinity masks that the kernel applied to a world's ranks. This event comes only if
    /// the job's [`describe`](crate::pinning::BindRequest::describe) is set.
    Bound(Vec<HostBindings>),
    /// A rank has written whole lines. With [`Job::raw_output`](crate::Job::raw_output), or in a
    /// job of one rank with no label, the bytes may end in the middle of a line.
    Output {
        /// The rank's world.
        world: u32,
        /// The rank.
        rank: u32,
        /// Standard output or standard error.
        stream: Stream,
        /// The lines.
        bytes: Bytes,
    },
    /// A rank has ended. Some of its output may follow.
    Exited(RankExit),
    /// Something that the user should know, though the job goes on.
    Notice(Notice),
    /// What the ranks are doing, because start-up has stalled, or because the time limit or a
    /// SIGTERM is ending the job.
    Stalled(Arc<crate::Stall>),
    /// A failure. It is also listed in the [`Outcome`].
    Failed(Failure),
    /// The job has failed, no process of it is left, and it starts again. [`Placed`](Self::Placed)
    /// follows, and worlds count from 0 again. The failures come in no event of their own.
    Restarted(crate::Restart),
    /// The last event: no process of the job is left, and all its output was delivered.
    Finished(Outcome),
}

/// How one rank ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankExit {
    /// The rank's world.
    pub world: u32,
    /// The rank.
    pub rank: u32,
    /// The rank's host.
    pub host: Arc<str>,
    /// The rank's exit code or signal.
    pub status: Status,
    /// Whether the rank had initialized or finalized PMI.
    pub phase: Phase,
    /// The rank's CPU time and peak memory.
    pub usage: Usage,
}

/// Something that the user should know, though the job goes on. It displays as one line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Notice {
    /// These hosts get ranks, but are not in the scheduler's allocation.
    OutsideAllocation(Vec<String>),
    /// The scheduler could not start a proxy, so the launch falls back to ssh for each host where
    /// that happens.
    FellBack {
        /// The first such host.
        host: String,
        /// Why the scheduler could not start it.
        cause: LinkFailure,
        /// Whether `pbs_attach` keeps the ranks inside the PBS job.
        attached: bool,
    },
    /// The Slurm step of a launch on one host failed, so its ranks lack the step's variables.
    NoStep(LinkFailure),
    /// Ranks must share cores.
    OversubscribedHosts(OversubscribedHosts),
    /// The proxies of these hosts have not answered yet.
    SlowHosts {
        /// The hosts.
        hosts: Vec<String>,
        /// How long the launch has waited for them.
        waited: Duration,
    },
    /// The job runs without the hosts that failed this check.
    SkippedHosts(crate::Check),
    /// Some hosts of a job with spare hosts cannot be reached at its start.
    HostsMissing {
        /// Why not.
        failures: Vec<Failure>,
        /// The spares that stand in for those that were to have ranks.
        replacements: Vec<crate::Replacement>,
    },
    /// A rank's MPI library found its PMI socket closed by a wrapper.
    PmiSocketClosed {
        /// The rank.
        rank: u32,
        /// The rank's host.
        host: String,
    },
    /// Processes that ranks left behind were killed, because they outlasted the grace period.
    LeftoversKilled {
        /// The hosts on which processes were killed.
        hosts: Vec<String>,
        /// The names of the processes.
        names: Vec<String>,
    },
    /// Ranks wrote or changed files among the [staged](crate::Job::stage) copies. Those files stay,
    /// in these folders, each on its hosts.
    WroteAmongCopies(BTreeMap<PathBuf, Vec<String>>),
    /// Output was dropped, because the job had to end and nobody read it.
    OutputDropped,
    /// Output was dropped, because the job had to end and writes to its output files hung on these
    /// hosts.
    OutputFilesHung(Vec<String>),
    /// The job is still waiting for free slots in its pool. Only a pool's first such job gets this
    /// notice.
    WaitingForSlots {
        /// The number of ranks that need slots.
        ranks: u32,
        /// How long it has waited.
        waited: Duration,
    },
    /// A [fault-tolerant](crate::Job::fault_tolerant) job goes on after this failure of ranks or
    /// of a host.
    Tolerated(Box<crate::Failure>),
    /// A job outside a pool has looked up this name, which none of its ranks has published, and has
    /// then failed or kept looking.
    NameNotFound(String),
    /// A rank of a job outside a pool has waited long in `MPI_Comm_accept`.
    NobodyConnects {
        /// The rank's world.
        world: u32,
        /// The rank.
        rank: u32,
    },
    /// The [panes](crate::Job::panes) are in a private tmux server, which no terminal shows.
    PanesDetached {
        /// The server's host.
        host: String,
        /// The words of the command that shows them there.
        command: Vec<std::ffi::OsString>,
    },
    /// Another launch of the pool has failed, after one of the two looked up a name of the other.
    /// The MPICH family does not tell its launcher whether they are connected.
    PossiblePartnerFailed {
        /// The other launch's program and arguments.
        command: String,
    },
    /// The pool that the job was to join cannot be used, for this reason.
    NoPool(String),
    /// A virtual host is being given the fault that was [set for now](crate::Job::inject_after).
    Injected {
        /// The fault.
        fault: crate::Fault,
        /// The host.
        host: String,
    },
    /// A virtual host did not get a fault that was set for it.
    NotInjected {
        /// The fault.
        fault: crate::Fault,
        /// The host.
        host: String,
        /// Why not.
        why: String,
    },
    /// A pool has lost one of its hosts.
    PoolLostHost {
        /// The host.
        host: String,
        /// How the link to the host failed.
        cause: LinkFailure,
    },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutsideAllocation(hosts) => {
                write!(
                    f,
                    "running ranks on {}, outside the job's allocation",
                    fold(hosts)
                )
            }
            Self::FellBack {
                host,
                cause,
                attached,
            } => {
                let how = if *attached { " under pbs_attach" } else { "" };
                write!(
                    f,
                    "the scheduler cannot start the proxy on {host}: {cause}; falling back to ssh{how}, there and wherever else it fails"
                )
            }
            Self::NoStep(cause) => write!(
                f,
                "cannot start a Slurm step: {cause}; the ranks run without the variables that the site sets for steps"
            ),
            Self::OversubscribedHosts(oversubscribed) => oversubscribed.fmt(f),
            Self::SlowHosts { hosts, waited } => {
                write!(
                    f,
                    "still waiting for {} after {} s",
                    fold(hosts),
                    waited.as_secs()
                )
            }
            Self::SkippedHosts(check) => {
                let (hosts, problems) = (fold(check.failed()), check.problems().join("; "));
                write!(f, "running without {hosts} ({problems})")
            }
            Self::HostsMissing {
                failures,
                replacements,
            } => {
                f.write_str("running with fewer spare hosts")?;
                super::restart::write_replacements(f, replacements)?;
                let causes: Vec<_> = failures.iter().map(ToString::to_string).collect();
                write!(f, ": {}", causes.join("; "))
            }
            Self::PmiSocketClosed { rank, host } => write!(
                f,
                "rank {rank} on {host} cannot reach PMI, because a wrapper closed the socket it inherited; run with -pmi-port"
            ),
            Self::LeftoversKilled { hosts, names } => write!(
                f,
                "killed {} on {}, which the ranks left running past the grace period; --grace allows longer",
                names.join(", "),
                fold(hosts)
            ),
            Self::WroteAmongCopies(folders) => {
                const LISTED: usize = 4;
                let place = |(folder, hosts): (&PathBuf, &Vec<String>)| {
                    format!("in {folder:?} on {}", fold(hosts))
                };
                let mut places = Vec::from_iter(folders.iter().take(LISTED).map(place));
                let rest = Vec::from_iter(folders.values().skip(LISTED).flatten());
                if !rest.is_empty() {
                    places.push(format!("in a folder named alike on {}", fold(rest)));
                }
                write!(
                    f,
                    "what the ranks wrote among the staged files is kept {}",
                    places.join(", ")
                )
            }
            Self::WaitingForSlots { ranks, waited } => write!(
                f,
                "still waiting after {} s for the pool to have slots for {ranks} rank{}; --oversubscribe starts at once",
                waited.as_secs(),
                if *ranks == 1 { "" } else { "s" }
            ),
            Self::Tolerated(failure) => {
                write!(f, "{failure}; the job goes on, as --with-ft allows")
            }
            Self::NameNotFound(name) => write!(
                f,
                "no rank of this launch has published the name {name:?}; to share names between launches, start them in one rankrun --pool"
            ),
            Self::NobodyConnects { world, rank } => write!(
                f,
                "{} is still waiting in MPI_Comm_accept; another launch can connect only if both are started in one rankrun --pool",
                super::outcome::name_ranks(*world, &[*rank])
            ),
            Self::PanesDetached { host, command } => {
                let words = Vec::from_iter(command.iter().map(|word| word.to_string_lossy()));
                let command = shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default();
                write!(f, "to see the ranks' panes, run this on {host}: {command}")
            }
            Self::PossiblePartnerFailed { command } => write!(
                f,
                "the launch of {command:?} has failed; if this one is connected to it, it may wait for ever, unless it has --idle-timeout or --timeout"
            ),
            Self::NoPool(why) => write!(
                f,
                "running outside the pool that {} names: {why}",
                crate::POOL_VARIABLE
            ),
            Self::Injected { fault, host } => {
                write!(f, "{host} is {}, as --inject asks", fault.participle())
            }
            Self::NotInjected { fault, host, why } => {
                write!(f, "{host} was not {}: {why}", fault.participle())
            }
            Self::PoolLostHost { host, cause } => {
                write!(f, "the pool goes on without {host}: {cause}")
            }
            Self::OutputFilesHung(hosts) => write!(
                f,
                "dropped the rest of the output on {}, where writes to the output files hung",
                fold(hosts)
            ),
            Self::OutputDropped => {
                f.write_str("dropped the rest of the output, which nobody was reading")
            }
        }
    }
}
