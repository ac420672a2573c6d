//! A restart of a job, and the line that tells of it.

use std::fmt::{self, Display, Formatter};

use crate::Failure;

/// A job was started again, because its previous attempt failed. It displays as one line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Restart {
    /// Which restart this is, from 1. The new ranks have it in `RANKRUN_RESTART_COUNT`.
    pub number: u32,
    /// How many the job [may have](crate::Job::restarts).
    pub limit: u32,
    /// What went wrong in the previous attempt, the first cause first. Never empty.
    pub failures: Vec<Failure>,
    /// The hosts whose ranks have moved to spares.
    pub replacements: Vec<Replacement>,
}

/// A spare host has taken over the ranks of another host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replacement {
    /// The host that failed.
    pub host: String,
    /// The host that has its ranks now.
    pub spare: String,
    /// Why `host` failed its check. `None` if it was replaced unchecked, as lost or unreachable.
    pub problem: Option<String>,
}

impl Display for Restart {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "restart {} of {}", self.number, self.limit)?;
        write_replacements(f, &self.replacements)?;
        // Ranks often notice a lost host, and fail, before the launcher does.
        let is_loss = |failure: &&Failure| matches!(failure, Failure::HostLost { .. });
        match self.failures.iter().find(is_loss).or(self.failures.first()) {
            Some(cause) => {
                let mut cause = cause.clone();
                if let Failure::Ranks {
                    ended_job,
                    others_run,
                    ..
                } = &mut cause
                {
                    (*ended_job, *others_run) = (false, false);
                }
                write!(f, ": {cause}")
            }
            None => Ok(()),
        }
    }
}

/// Writes a clause such as ", with e in place of b", if there are any replacements.
pub(super) fn write_replacements(f: &mut Formatter<'_>, all: &[Replacement]) -> fmt::Result {
    for (index, replacement) in all.iter().enumerate() {
        let joint = if index == 0 { ", with" } else { " and" };
        write!(
            f,
            "{joint} {} in place of {}",
            replacement.spare, replacement.host
        )?;
        if let Some(problem) = &replacement.problem {
            write!(f, " ({problem})")?;
        }
    }
    Ok(())
}
