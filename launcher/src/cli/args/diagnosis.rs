//! The diagnostic flags: host checks before a job, and the state of ranks during and after it.

use std::time::Duration;

use clap::Args;

use super::UsageError;
use super::table::Word;
use super::values;
use super::values::Variables;
use super::words::Section;
use crate::Job;

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Finding out what is wrong")]
pub(super) struct Flags {
    /// Show the ranks of your jobs launched from this host; process ids after it choose some
    #[arg(long)]
    status: bool,
    /// Report the ranks' stacks when a timeout or SIGTERM ends the job; with no program, as --status with stacks
    #[arg(long, visible_alias = "get-stack-traces")]
    stacks: bool,
    /// Print wall time, start-up, CPU time, peak memory and imbalance at the end; for a pool, its failed launches and how full it was
    #[arg(long)]
    pub(super) summary: bool,
    /// Name the missing ranks once start-up has stalled this long; 0 is never [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    stall_timeout: Option<Duration>,
    /// Visit the hosts and print what would keep the job from running; the program is optional
    #[arg(long, conflicts_with_all = ["status", "stacks", "summary", "skip_bad_hosts"])]
    pub(super) check: bool,
    /// Check the hosts first, and run on those that pass, if the ranks still fit
    #[arg(long)]
    skip_bad_hosts: bool,
    /// A shell command that must succeed on a host for it to pass a check
    #[arg(long, value_name = "COMMAND")]
    health_command: Option<String>,
}

/// What `--status` is to show.
pub struct StatusRequest {
    /// The launchers' process ids. With none, all.
    pub pids: Vec<u32>,
    /// Whether to add the ranks' stacks.
    pub stacks: bool,
}

impl Flags {
    /// The request of `--status` or `--stacks`, unless the latter is a flag of a job. `flags` is the number of flags
    /// outside `sections`.
    pub(super) fn status(
        &self,
        sections: &[Section],
        flags: usize,
    ) -> Result<Option<StatusRequest>, UsageError> {
        let own = usize::from(self.status) + usize::from(self.stacks);
        if own == 0 {
            return Ok(None);
        }
        let words = sections.iter().flat_map(|section| &section.command);
        let pids: Option<_> = words.map(|word| word.to_str()?.parse().ok()).collect();
        let is_alone = flags == own && sections.iter().all(|section| section.flags.is_empty());
        match pids.filter(|_| is_alone) {
            Some(pids) => Ok(Some(StatusRequest {
                pids,
                stacks: self.stacks,
            })),
            None if !self.status => Ok(None),
            None => Err(UsageError(
                "--status looks at jobs that already run, and takes only their launchers' process ids".into(),
            )),
        }
    }

    /// Lets `--check` go without a program, by adding an empty name, which the library reads as
    /// "no program".
    pub(super) fn allow_missing_program(&self, sections: &mut [Section]) {
        let names_a_file = |(_, flag): &Word| flag.as_encoded_bytes().starts_with(b"--configfile");
        if let ([only], true) = (sections, self.check)
            && only.command.is_empty()
            && !only.flags.iter().any(names_a_file)
        {
            only.command.push(Default::default());
        }
    }

    pub(super) fn apply(
        &self,
        job: &mut Job,
        variables: &Variables,
        may_restart: bool,
    ) -> Result<(), UsageError> {
        let after = variables.flag_or(
            self.stall_timeout,
            &["RANKRUN_STALL_TIMEOUT"],
            values::seconds,
        )?;
        if let Some(after) = after {
            job.stall_timeout(Some(after).filter(|after| !after.is_zero()));
        }
        if self.check || self.skip_bad_hosts || may_restart {
            let from_variable = || {
                Some(
                    variables
                        .get("RANKRUN_HEALTH_COMMAND")?
                        .to_string_lossy()
                        .into(),
                )
            };
            if let Some(command) = self.health_command.clone().or_else(from_variable) {
                job.health_command(command);
            }
        } else if self.health_command.is_some() {
            return Err(UsageError(
                "--health-command needs --check, --skip-bad-hosts or --restarts".into(),
            ));
        }
        job.skip_bad_hosts(self.skip_bad_hosts).stacks(self.stacks);
        Ok(())
    }
}
