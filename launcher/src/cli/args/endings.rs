//! The flags that say when and how a job ends.

use std::time::Duration;

use clap::Args;

use super::UsageError;
use super::values;
use super::values::Variables;
use crate::Job;

const TIME_LIMITS: &[&str] = &[
    "MPIEXEC_TIMEOUT",
    "I_MPI_JOB_TIMEOUT",
    "I_MPI_MPIEXEC_TIMEOUT",
];

const GRACE_PERIODS: &[&str] = &["OMPI_MCA_odls_base_sigkill_timeout"];

/// True means `--abort-on-failure`. False leaves the default, where a killed rank still ends the job.
const ABORT_DEFAULTS: &[&str] = &[
    "OMPI_MCA_orte_abort_on_non_zero_status",
    "RANKRUN_ABORT_ON_FAILURE",
];

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Ending")]
pub(super) struct Flags {
    /// End the job after this long, with status 124; 0 is no limit
    #[arg(long, value_name = "SECONDS", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// End the job as hung, with status 124, once no rank has written for this long; 0 is never
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    idle_timeout: Option<Duration>,
    /// How long ranks get to end after a signal [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    grace: Option<Duration>,
    /// End the job when any rank fails, even if the others could finish; RANKRUN_ABORT_ON_FAILURE=1 makes this the default
    #[arg(long, overrides_with = "no_abort_on_failure")]
    abort_on_failure: bool,
    /// In a job without MPI, let the other ranks finish when one is killed
    #[arg(long, visible_alias = "disable-auto-cleanup")]
    no_abort_on_failure: bool,
    /// Start the job again after a failure, at most K times; ranks get RANKRUN_RESTART_COUNT
    #[arg(long, value_name = "K")]
    pub(super) restarts: Option<u32>,
    /// Hold back the last K hosts, to replace those that are lost or fail the check before a restart
    #[arg(long, value_name = "K")]
    spare_hosts: Option<u32>,
    /// With `ulfm`, let Open MPI 5's ranks go on when a rank dies or a host is lost
    #[arg(long, value_name = "ulfm|no", value_parser = fault_tolerance, conflicts_with = "abort_on_failure")]
    with_ft: Option<bool>,
    /// Open MPI 5's directives, such as timeout=1:30:00,get-stack-traces
    // `words::split` replaces it by the flags that it stands for.
    #[arg(long = "runtime-options", alias = "rtos", value_name = "LIST")]
    _runtime_options: Vec<String>,
}

fn fault_tolerance(text: &str) -> Result<bool, &'static str> {
    match text {
        "ulfm" | "mpi" => Ok(true),
        _ => values::boolean(text).map_err(|_| "expected ulfm or no"),
    }
}

fn time_limit(text: &str) -> Result<Duration, &'static str> {
    // Hydra and Intel MPI write "no limit" as -1.
    values::seconds(if text == "-1" { "0" } else { text })
}

impl Flags {
    pub(super) fn time_limit(&self, variables: &Variables) -> Result<Option<Duration>, UsageError> {
        let limit = variables.flag_or(self.timeout, TIME_LIMITS, time_limit)?;
        Ok(limit.filter(|limit| !limit.is_zero()))
    }

    pub(super) fn apply(self, job: &mut Job, variables: &Variables) -> Result<(), UsageError> {
        if let Some(limit) = self.time_limit(variables)? {
            job.time_limit(limit);
        }
        if let Some(timeout) = self.idle_timeout.filter(|timeout| !timeout.is_zero()) {
            job.idle_timeout(timeout);
        }
        if let Some(grace) = variables.flag_or(self.grace, GRACE_PERIODS, values::seconds)? {
            job.grace(grace);
        }
        job.restarts(self.restarts.unwrap_or(0))
            .spare_hosts(self.spare_hosts.unwrap_or(0));
        let names = ["OMPI_MCA_orte_allowed_exit_without_sync"];
        let allows = variables.flag_or(None, &names, values::boolean)?;
        job.allow_exit_without_finalize(allows == Some(true));
        job.fault_tolerant(self.with_ft == Some(true));
        let typed =
            (self.abort_on_failure || self.no_abort_on_failure).then_some(self.abort_on_failure);
        let as_flag = variables.flag_or(typed, &["PALS_ABORT_ON_FAILURE"], values::boolean)?;
        let by_default = variables.flag_or(as_flag, ABORT_DEFAULTS, values::boolean)?;
        if let Some(abort) = as_flag.or(by_default.filter(|abort| *abort)) {
            job.abort_on_failure(abort);
        }
        Ok(())
    }
}
