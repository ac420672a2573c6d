//! The flags for the ranks' input and output.

use std::ffi::OsString;

use clap::Args;
use rankrun::placement::MAX_RANKS;
use rankrun::{Input, InputRanks, Job, Output, Sink};

use super::UsageError;
use super::values::Variables;

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Input and output")]
pub(super) struct Flags {
    /// Start each line with `[rank] `
    #[arg(short, long, visible_alias = "prepend-rank")]
    label: bool,
    /// Start each line with PATTERN: %r is the rank, %h the host, %t the time
    #[arg(long, value_name = "PATTERN")]
    prepend_pattern: Option<String>,
    /// Start each line with `[1,rank]<stdout>: `, as Open MPI does
    #[arg(long)]
    tag_output: bool,
    /// Start each line with the time
    #[arg(long, visible_alias = "prepend-timestamp")]
    timestamp_output: bool,
    /// Write standard output to files; with %r or %h, each on its rank's host
    #[arg(long, visible_alias = "outfile", value_name = "PATTERN")]
    outfile_pattern: Option<OsString>,
    /// The same for standard error
    #[arg(long, visible_alias = "errfile", value_name = "PATTERN")]
    errfile_pattern: Option<OsString>,
    /// Write each rank's output to DIR/1/rank.N/stdout and stderr
    #[arg(long, visible_alias = "output-directory", value_name = "DIR")]
    output_filename: Option<String>,
    /// Send standard error where standard output goes
    #[arg(long, conflicts_with = "errfile_pattern")]
    merge_stderr_to_stdout: bool,
    /// Any of tag, rank, timestamp, merge-stderr-to-stdout, dir=DIR and file=PREFIX
    #[arg(long, value_name = "OPTIONS", value_delimiter = ',')]
    output: Vec<String>,
    /// The ranks that read standard input: all, none, or a list such as 0,2-4 [default: 0]
    #[arg(short, long, value_name = "RANKS", value_parser = readers)]
    stdin: Option<Readers>,
}

#[derive(Clone)]
enum Readers {
    All,
    /// In order, without repeats.
    These(Vec<u32>),
}

fn readers(text: &str) -> Result<Readers, &'static str> {
    let mut ranks = Vec::new();
    match text {
        "all" => return Ok(Readers::All),
        "none" => {}
        _ => {
            for range in text.split(',') {
                let (low, high) = range.split_once('-').unwrap_or((range, range));
                let room = MAX_RANKS - ranks.len() as u32;
                match (low.parse::<u32>(), high.parse::<u32>()) {
                    (Ok(low), Ok(high)) if low <= high && high - low < room => {
                        ranks.extend(low..=high)
                    }
                    _ => return Err("give all, none, or ranks such as 0,2-4"),
                }
            }
        }
    }
    ranks.sort_unstable();
    ranks.dedup();
    Ok(Readers::These(ranks))
}

impl Flags {
    pub(super) fn apply(
        mut self,
        job: &mut Job,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        if let Some(directory) = self.output_filename.take() {
            self.output.push(format!("dir={directory}"));
        }
        for option in std::mem::take(&mut self.output) {
            self.take_output_option(&option, notices)?;
        }
        if let Some(label) = self.label(variables) {
            job.label(label);
        }
        let stdout = self
            .outfile_pattern
            .map_or_else(|| Output::Sink(Sink::stdout()), Output::Files);
        let stderr = match self.errfile_pattern {
            _ if self.merge_stderr_to_stdout => stdout.clone(),
            Some(pattern) => Output::Files(pattern),
            None => Output::Sink(Sink::stderr()),
        };
        job.stdout(stdout).stderr(stderr).stdin(Input::Inherit);
        match self.stdin {
            None => {}
            Some(Readers::All) => _ = job.stdin_ranks(InputRanks::All),
            Some(Readers::These(ranks)) if ranks.is_empty() => _ = job.stdin(Input::Null),
            Some(Readers::These(ranks)) => _ = job.stdin_ranks(InputRanks::Some(ranks)),
        }
        Ok(())
    }

    /// Turns one item of Open MPI's `--output` into the flags that mean the same.
    fn take_output_option(
        &mut self,
        option: &str,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let mut option = option;
        let is_qualifier =
            |word: &str| ["nocopy", "raw"].contains(&word.to_ascii_lowercase().as_str());
        while let Some((before, _)) = option
            .rsplit_once(':')
            .filter(|(_, last)| is_qualifier(last))
        {
            option = before;
        }
        let (name, path) = option.split_once('=').unwrap_or((option, ""));
        let path = path.replace('%', "%%");
        let mut files = |stdout: String, stderr: String| {
            if self
                .outfile_pattern
                .replace(stdout.into())
                .or(self.errfile_pattern.replace(stderr.into()))
                .is_some()
            {
                return Err(UsageError("the output files are given twice".into()));
            }
            Ok(())
        };
        match (name.to_ascii_lowercase().as_str(), path.as_str()) {
            ("tag" | "tag-detailed" | "tag-fullname", "") => self.tag_output = true,
            ("rank", "") => self.label = true,
            ("timestamp", "") => self.timestamp_output = true,
            ("merge" | "merge-stderr-to-stdout", "") => self.merge_stderr_to_stdout = true,
            ("xml", "") => notices.push("--output xml has no effect".into()),
            ("dir" | "directory", path) if !path.is_empty() => {
                files(
                    format!("{path}/1/rank.%r/stdout"),
                    format!("{path}/1/rank.%r/stderr"),
                )?;
            }
            ("file" | "filename", path) if !path.is_empty() => {
                files(format!("{path}.%r.out"), format!("{path}.%r.err"))?;
            }
            _ => {
                return Err(UsageError(format!(
                    "invalid value '{option}' for --output: give tag, rank, timestamp, \
                     merge-stderr-to-stdout, dir=DIR or file=PREFIX"
                )));
            }
        }
        Ok(())
    }

    fn label(&self, variables: &Variables) -> Option<String> {
        let by_variable = || {
            variables
                .get("PALS_LABEL")
                .is_some_and(|value| value != "0")
        };
        let who = match &self.prepend_pattern {
            Some(pattern) => pattern,
            None if self.tag_output => "[1,%r]<%s>: ",
            None if self.label || by_variable() => "[%r] ",
            None => "",
        };
        let when = if self.timestamp_output { "%t " } else { "" };
        Some([when, who].concat()).filter(|label| !label.is_empty())
    }
}
