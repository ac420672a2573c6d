//! The message of each failure: one line with its cause, hosts, ranks and remedy.

use std::fmt::{self, Display, Formatter};

use rankrun_process::{Status, signal_name};
use rankrun_tree::protocol::{FailureHint, HostError, LinkFailure, Phase};

use super::Failure;
use crate::hosts::fold;
use crate::report::format::format_size;

/// How many ranges of ranks a message lists.
const LISTED_RANGES: usize = 8;

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Placement(error) => error.fmt(f),
            Self::Invalid(what) => f.write_str(what),
            Self::EventsFile(path) => write!(
                f,
                "{path:?} would get both the events and the job's output; give --events a file of its own"
            ),
            Self::Unreachable { hosts, cause } => {
                write!(
                    f,
                    "cannot start the proxy on {}: {cause}{}",
                    fold(hosts),
                    link_remedy(cause)
                )
            }
            Self::HostLost { hosts, cause } => {
                let remedy = match cause {
                    LinkFailure::Silent { .. } => "; --link-timeout allows a longer silence",
                    _ => "",
                };
                write!(f, "lost {}: {cause}{remedy}", fold(hosts))
            }
            Self::Host { hosts, host_error } => {
                write!(
                    f,
                    "on {}: {host_error}{}",
                    fold(hosts),
                    host_remedy(host_error)
                )
            }
            Self::BadHosts { check, why } => {
                let (hosts, problems) = (fold(check.failed()), check.problems().join("; "));
                write!(f, "cannot run without {hosts}, since {why} ({problems})")
            }
            Self::Ranks {
                world,
                ranks,
                hosts,
                status,
                phase,
                ended_job,
                others_run,
                hint,
            } => {
                write!(
                    f,
                    "{} on {} {status}",
                    name_ranks(*world, ranks),
                    fold(hosts)
                )?;
                f.write_str(match (status, phase) {
                    (Status::Exited(0), Phase::BeforeInit) => {
                        " without calling MPI_Init, where other ranks wait for it"
                    }
                    (Status::Exited(0), Phase::Initialized) => " without calling MPI_Finalize",
                    (Status::Exited(0), Phase::Finalized) => {
                        " while other ranks wait for it in a fence"
                    }
                    (_, Phase::Finalized) => " after MPI_Finalize",
                    _ => "",
                })?;
                if let Some(FailureHint::Loader(stderr_tail)) = hint {
                    write!(
                        f,
                        ", because the loader could not start it: \"{stderr_tail}\""
                    )?;
                }
                if let Some(FailureHint::OutOfMemory { limit }) = hint {
                    f.write_str(", because it ran out of memory and the OOM killer ended it")?;
                    if let Some((cgroup, bytes)) = limit {
                        let size = format_size(*bytes);
                        write!(f, ": cgroup {cgroup} allows {size}")?;
                    }
                }
                if (*phase, status.code()) == (Phase::Finalized, 128 + libc::SIGPIPE as u8) {
                    f.write_str("; a second MPI program in one rank needs -pmi-port")?;
                }
                f.write_str(match (ended_job, others_run) {
                    (true, _) => "; ending the job",
                    (false, true) => {
                        "; the other ranks go on, and --abort-on-failure would end them"
                    }
                    (false, false) => "",
                })
            }
            Self::Aborted {
                world,
                rank,
                host,
                code,
                message,
            } => {
                write!(
                    f,
                    "{} on {host} aborted the job with code {code}",
                    name_ranks(*world, &[*rank])
                )?;
                // MPICH's message is just "abort", which adds nothing.
                match message
                    .as_deref()
                    .map(str::trim)
                    .filter(|m| !matches!(*m, "" | "abort"))
                {
                    Some(message) => write!(f, ": {message:?}"),
                    None => Ok(()),
                }
            }
            Self::Signalled { signal, host } => {
                write!(f, "ending the job on {}", signal_name(*signal))?;
                host.iter()
                    .try_for_each(|host| write!(f, ", which the proxy on {host} received"))
            }
            Self::TimeLimit(limit) => write!(
                f,
                "ending the job at its time limit of {} s",
                limit.as_secs_f64()
            ),
            Self::IdleTimeout(timeout) => write!(
                f,
                "the job is hung: no rank has written for its idle timeout of {} s",
                timeout.as_secs_f64()
            ),
            Self::MixedLibraries { pmi, pmix } => write!(
                f,
                "rank {pmix} has loaded Open MPI and rank {pmi} a library of MPICH's family; all ranks need the same MPI"
            ),
            Self::PartnerFailed { command } => write!(
                f,
                "the connected launch of {command:?} has lost ranks before MPI_Finalize; ending the job"
            ),
            Self::Cancelled => f.write_str("the job was cancelled"),
            Self::BrokenPipe(stream) => {
                write!(f, "the reader of the job's {} has gone", stream.name())
            }
            Self::VirtualHosts(error) => write!(f, "{error}"),
            Self::System { action, error } => write!(f, "cannot {action}: {error}"),
        }
    }
}

fn link_remedy(cause: &LinkFailure) -> &'static str {
    match cause {
        LinkFailure::Ended { stderr_tail, .. }
        | LinkFailure::EndedWithoutStatus { stderr_tail, .. }
            if stderr_tail.contains("Host key verification failed") =>
        {
            "; put the host's key in known_hosts"
        }
        LinkFailure::Ended { stderr_tail, .. }
        | LinkFailure::EndedWithoutStatus { stderr_tail, .. }
            if stderr_tail.contains("Permission denied (") =>
        {
            "; set up a login that needs no password"
        }
        LinkFailure::NoProxy { .. } => {
            "; install rankrun at that path on every host, or pass --send-proxy"
        }
        LinkFailure::Version { .. } => {
            "; install the same rankrun on every host, or pass --send-proxy"
        }
        LinkFailure::Silent { .. } => "; --start-timeout allows longer",
        _ => "",
    }
}

fn host_remedy(host_error: &HostError) -> &'static str {
    match host_error {
        HostError::NotFound { program } if program.components().count() == 1 => {
            " on PATH or in the working directory"
        }
        HostError::Directory { .. } => "; -wdir chooses another",
        _ => "",
    }
}

/// Formats ranks for a message, such as "rank 3" or "ranks 0-7,12".
pub(crate) fn name_ranks(world: u32, ranks: &[u32]) -> String {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    let mut ranges = sorted.chunk_by(|a, b| a + 1 == *b);
    let format_range = |range: &[u32]| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    };
    let listed: Vec<_> = ranges
        .by_ref()
        .take(LISTED_RANGES)
        .map(format_range)
        .collect();
    let mut text = format!(
        "rank{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        listed.join(",")
    );
    if let more @ 1.. = ranges.flatten().count() {
        text += &format!(" and {more} more");
    }
    if world > 0 {
        text += &format!(" of spawn {world}");
    }
    text
}
