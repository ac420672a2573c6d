//! The flags for scripts and programs that build on rankrun: `--pool` and `--events`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::Args;

use super::UsageError;
use super::table::{Group, Word};
use super::values::{Variables, split_at_equals};
use super::words::Section;
use crate::{Job, Output};

/// The normalized form of `--pool`.
pub(super) const POOL: &str = "--pool";

/// Passes the pool's launcher flags to its launches, one a line, so that a launch can warn of flags
/// that differ.
const LAUNCHER_VARIABLE: &str = "RANKRUN_POOL_LAUNCHER";

/// The flags that `--pool` accepts, besides those of [`Group::Launch`] and [`Group::VirtualHosts`].
const FOR_A_POOL: &[&str] = &[
    POOL,
    "--np",
    "-c",
    "--hostfile",
    "--machinefile",
    "--hosts",
    "--host",
    "--ppn",
    "--pernode",
    "--exclude",
    "--nolocal",
    "--rmk",
    "--skip-bad-hosts",
    "--health-command",
    "--oversubscribe",
    "--grace",
    "--verbose",
    "--summary",
    "--events",
];

/// The flags that conflict with `--events -`: they print to standard output, or redirect the ranks'
/// output.
const USE_STDOUT: [&str; 5] = [
    "--outfile-pattern",
    "--output-filename",
    "--output",
    "--merge-stderr-to-stdout",
    "--print-rank-map",
];

/// The script that `--pool` runs.
pub struct PoolScript {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The script's extra variables, besides the pool's address.
    pub variables: Vec<(&'static str, OsString)>,
}

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "For scripts and other programs")]
pub(super) struct Flags {
    /// Start the proxies once and run the program as a script, whose launches share the hosts
    #[arg(long)]
    pool: bool,
    /// Write the events of the job or pool to FILE as JSON lines; with -, in place of standard output
    #[arg(long, value_name = "FILE")]
    pub(super) events: Option<PathBuf>,
}

fn name(word: &Word) -> &OsStr {
    split_at_equals(&word.1).0
}

fn is_among(word: &Word, names: &[&str]) -> bool {
    names.iter().any(|listed| name(word) == *listed)
}

impl Flags {
    /// The script and its arguments, if a pool is asked for.
    pub(super) fn script(
        &self,
        sections: &[Section],
        words: &[Word],
    ) -> Result<Option<Vec<OsString>>, UsageError> {
        let section = match sections {
            _ if !self.pool => return Ok(None),
            [section] if !section.command.is_empty() => section,
            _ => {
                return Err(UsageError(
                    "--pool runs one script: rankrun --pool [host options] -- ./job.sh".into(),
                ));
            }
        };
        if self.events.as_deref() == Some(Path::new("-")) {
            return Err(UsageError(
                "--events - is not for --pool, whose script writes to standard output; name a file"
                    .into(),
            ));
        }
        let mut typed = section.flags.iter().chain(words);
        let is_of_its_groups = |word: &Word| matches!(word.0, Group::Launch | Group::VirtualHosts);
        match typed.find(|word| !is_of_its_groups(word) && !is_among(word, FOR_A_POOL)) {
            Some(word) => Err(UsageError(format!(
                "{} is not for --pool; give it to the launches in the script",
                name(word).display()
            ))),
            None => Ok(Some(section.command.clone())),
        }
    }

    /// Applies `--events` and the enclosing pool, if any, to an ordinary job.
    pub(super) fn apply(
        &self,
        job: &mut Job,
        words: &[Word],
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        job.join_pool(true).output_events(self.events.is_some());
        let refuse =
            |names: &[&str], events: &str| match words.iter().find(|word| is_among(word, names)) {
                Some(word) => Err(UsageError(format!(
                    "give {events} or {}, not both",
                    name(word).display()
                ))),
                None => Ok(()),
            };
        if let Some(path) = &self.events {
            refuse(&["--dry-run", "--topology", "--check"], "--events")?;
            if path == Path::new("-") {
                refuse(&USE_STDOUT, "--events -")?;
                job.stdout(Output::Events);
            }
        }
        if variables.is_inside_pool() && job.virtual_hosts_request().is_none() {
            let obeyed = variables.inherited(LAUNCHER_VARIABLE).unwrap_or_default();
            let obeyed = || obeyed.as_encoded_bytes().split(|&byte| byte == b'\n');
            let is_obeyed = |word: &Word| obeyed().any(|line| line == word.1.as_encoded_bytes());
            let has_framework = words
                .iter()
                .any(|word| is_among(word, &["--torch", "--jax"]));
            let is_for_rank_0 =
                |word: &Word| has_framework && is_among(word, &["--iface", "--port-range"]);
            let ignored =
                launcher_words(words).filter(|word| !is_obeyed(word) && !is_for_rank_0(word));
            notices.extend(ignored.map(|word| {
                format!(
                    "{} has no effect inside a pool; give it to rankrun --pool",
                    name(word).display()
                )
            }));
        }
        Ok(())
    }
}

fn launcher_words(words: &[Word]) -> impl Iterator<Item = &Word> {
    words.iter().filter(|word| word.0 == Group::Launch)
}

/// `command` as a pool's script, with the variable that tells its launches the pool's flags.
pub(super) fn pool_script(command: Vec<OsString>, words: &[Word]) -> PoolScript {
    let launcher: Vec<_> = launcher_words(words)
        .map(|word| word.1.as_os_str())
        .collect();
    PoolScript {
        command,
        variables: vec![(LAUNCHER_VARIABLE, launcher.join(OsStr::new("\n")))],
    }
}
