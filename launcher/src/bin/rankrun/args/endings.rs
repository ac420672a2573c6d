//! The flags that say when and how a job ends.

use std::time::Duration;

use clap::Args;
use rankrun::Job;

use super::UsageError;
use super::values::{self, Variables};

const TIME_LIMITS: &[&str] = &[
    "MPIEXEC_TIMEOUT",
    "I_MPI_JOB_TIMEOUT",
    "I_MPI_MPIEXEC_TIMEOUT",
];

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Ending")]
pub(super) struct Flags {
    /// End the job after this long, with status 124; 0 is no limit
    #[arg(long, value_name = "SECONDS", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// How long ranks get to end after a signal [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    grace: Option<Duration>,
    /// End the job when any rank fails, even if the others could finish
    #[arg(long, overrides_with = "no_abort_on_failure")]
    abort_on_failure: bool,
    /// In a job without MPI, let the other ranks finish when one is killed
    #[arg(long, visible_alias = "disable-auto-cleanup")]
    no_abort_on_failure: bool,
}

fn time_limit(text: &str) -> Result<Duration, &'static str> {
    // Hydra and Intel MPI write "no limit" as -1.
    values::seconds(if text == "-1" { "0" } else { text })
}

impl Flags {
    pub(super) fn apply(self, job: &mut Job, variables: &Variables) -> Result<(), UsageError> {
        let limit = variables.unless(self.timeout, TIME_LIMITS, time_limit)?;
        if let Some(limit) = limit.filter(|limit| !limit.is_zero()) {
            job.time_limit(limit);
        }
        if let Some(grace) = self.grace {
            job.grace(grace);
        }
        if self.abort_on_failure || self.no_abort_on_failure {
            job.abort_on_failure(self.abort_on_failure);
        }
        Ok(())
    }
}
