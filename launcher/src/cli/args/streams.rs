//! The flags for the ranks' input and output.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::Args;

use super::UsageError;
use super::inert::{USE_EVENTS, unsupported};
use super::values;
use super::values::{Variables, split_at_equals};
use crate::pinning::Peer;
use crate::placement::MAX_RANKS;
use crate::{Input, InputRanks, Job, Output, Sink, escape_pattern};

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Input and output")]
pub(super) struct Flags {
    /// Start each line with `[rank] `
    #[arg(short, long, visible_alias = "prepend-rank")]
    label: bool,
    /// Start each line with PATTERN: %r is the rank, %h the host, %t the time
    #[arg(long, value_name = "PATTERN")]
    prepend_pattern: Option<OsString>,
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
    output_filename: Option<OsString>,
    /// Send standard error where standard output goes
    #[arg(long, conflicts_with = "errfile_pattern")]
    merge_stderr_to_stdout: bool,
    /// Any of tag, rank, timestamp, merge-stderr-to-stdout, dir=DIR and file=PREFIX; with :raw, partial lines do not wait
    #[arg(long, value_name = "OPTIONS", value_delimiter = ',')]
    output: Vec<OsString>,
    /// Make every program write each line at once, by giving it a terminal as standard output
    #[arg(long)]
    line_buffer: bool,
    /// Make each rank's input, output and error terminals, even in a batch job
    #[arg(long)]
    pty: bool,
    /// Give each of these ranks a tmux pane with a terminal, for gdb or pdb: all, or a list such as 0,2-4
    #[arg(long, visible_alias = "xterm", value_name = "RANKS", value_parser = pane_ranks)]
    tmux: Option<InputRanks>,
    /// Run the ranks of --tmux under gdb [default: all ranks]
    #[arg(long)]
    gdb: bool,
    /// As --gdb, with these options for gdb, such as "-ex run"
    #[arg(long, value_name = "OPTIONS", value_parser = gdb_command)]
    gdb_args: Option<GdbCommand>,
    /// The ranks that read standard input: all, none, or a list such as 0,2-4 [default: 0]
    #[arg(short, long, value_name = "RANKS", value_parser = input_ranks)]
    stdin: Option<InputRanks>,
}

/// A list is returned in order, without repeats.
fn input_ranks(text: &str) -> Result<InputRanks, &'static str> {
    let mut ranks = Vec::new();
    match text {
        "all" => return Ok(InputRanks::All),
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
    Ok(InputRanks::Some(ranks))
}

/// Also takes Open MPI's `-1` for all ranks, and its `!` for windows that stay open, as panes do.
fn pane_ranks(text: &str) -> Result<InputRanks, &'static str> {
    match text.strip_suffix('!').unwrap_or(text) {
        "-1" => Ok(InputRanks::All),
        ranks => input_ranks(ranks),
    }
}

/// The words that go in front of a program. An alias keeps clap from taking them for many values.
type GdbCommand = Vec<String>;

fn gdb_command(options: &str) -> Result<GdbCommand, &'static str> {
    // gdb exits with the program's status, so that the job does. In a small pane, its pager would
    // stop the program after a few lines.
    let command = format!("gdb -q -return-child-result -iex 'set pagination off' {options}");
    let mut words = shlex::split(&command).ok_or("its quotes do not match")?;
    words.push("--args".into());
    Ok(words)
}

impl Flags {
    /// Returns whether standard error is to go where standard output goes.
    pub(super) fn apply(
        mut self,
        job: &mut Job,
        variables: &Variables,
    ) -> Result<bool, UsageError> {
        if let Some(directory) = self.output_filename.take() {
            self.set_directory(directory.as_bytes())?;
        }
        for option in std::mem::take(&mut self.output) {
            self.take_output_option(option.as_bytes(), job)?;
        }
        job.line_buffer(self.line_buffer || is_on(variables, "PALS_LINE_BUFFER"));
        job.pty(self.pty);
        let plain_gdb = || gdb_command("").ok().filter(|_| self.gdb);
        if let Some(command) = self.gdb_args.take().or_else(plain_gdb) {
            job.pane_wrapper(command);
            self.tmux.get_or_insert(InputRanks::All);
        }
        if let Some(ranks) = self.tmux.take() {
            job.panes(ranks);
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
            Some(InputRanks::Some(ranks)) if ranks.is_empty() => _ = job.stdin(Input::Null),
            Some(ranks) => _ = job.stdin_ranks(ranks),
        }
        Ok(self.merge_stderr_to_stdout)
    }

    /// Turns one item of Open MPI's `--output` into the flags that mean the same.
    fn take_output_option(&mut self, mut option: &[u8], job: &mut Job) -> Result<(), UsageError> {
        let mut is_qualified = false;
        while let Some(colon) = memchr::memrchr(b':', option) {
            match option[colon + 1..].to_ascii_lowercase().as_slice() {
                b"raw" => _ = job.raw_output(true),
                b"nocopy" => {}
                _ => break,
            }
            (option, is_qualified) = (&option[..colon], true);
        }
        let option = OsStr::from_bytes(option);
        let (name, path) = split_at_equals(option);
        let path = path.unwrap_or_default().as_bytes();
        match (name.to_string_lossy().to_ascii_lowercase().as_str(), path) {
            ("", []) if is_qualified => {}
            ("tag" | "tag-detailed" | "tag-fullname", []) => self.tag_output = true,
            ("rank", []) => self.label = true,
            ("timestamp", []) => self.timestamp_output = true,
            ("merge" | "merge-stderr-to-stdout", []) => self.merge_stderr_to_stdout = true,
            ("xml", []) => return Err(unsupported("--output xml", USE_EVENTS)),
            ("dir" | "directory", path) => self.set_directory(path)?,
            ("file" | "filename", path) => self.set_files(path, ["%W.%r.out", "%W.%r.err"])?,
            _ => {
                return Err(UsageError(format!(
                    "invalid value '{}' for --output: give tag, rank, timestamp, \
                     merge-stderr-to-stdout, dir=DIR or file=PREFIX",
                    option.to_string_lossy().escape_debug()
                )));
            }
        }
        Ok(())
    }

    /// Sends each rank's output to Open MPI's layout under `path`, which numbers worlds from 1.
    fn set_directory(&mut self, path: &[u8]) -> Result<(), UsageError> {
        self.set_files(path, ["/%G/rank.%r/stdout", "/%G/rank.%r/stderr"])
    }

    /// Sends each stream to `path`, which has no fields, followed by that stream's pattern.
    fn set_files(&mut self, path: &[u8], suffixes: [&str; 2]) -> Result<(), UsageError> {
        if path.is_empty() {
            return Err(UsageError("the name for the output files is empty".into()));
        }
        if self.outfile_pattern.is_some() || self.errfile_pattern.is_some() {
            return Err(UsageError("the output files are given twice".into()));
        }
        [self.outfile_pattern, self.errfile_pattern] = suffixes.map(|suffix| {
            let mut pattern = escape_pattern(OsStr::from_bytes(path));
            pattern.push(suffix);
            Some(pattern)
        });
        Ok(())
    }

    fn label(&self, variables: &Variables) -> Option<OsString> {
        let is_open_mpi_4 =
            || variables.peer().and_then(|peer| peer.family) == Some(Peer::OpenMpi4);
        let mut label = OsString::from(if self.timestamp_output { "%t " } else { "" });
        match &self.prepend_pattern {
            Some(pattern) => label.push(pattern),
            None if self.label => label.push("[%r] "),
            // Tools that see Open MPI 4 in `--version` strip its tag, which has no space.
            None if self.tag_output && is_open_mpi_4() => label.push("[%G,%r]<%s>:"),
            None if self.tag_output => label.push("[%G,%r]<%s>: "),
            None if is_on(variables, "PALS_LABEL") => label.push("[%r] "),
            None => {}
        }
        Some(label).filter(|label| !label.is_empty())
    }
}

fn is_on(variables: &Variables, name: &str) -> bool {
    let is_off = |value: &OsString| values::boolean(&value.to_string_lossy()) == Ok(false);
    variables.get(name).is_some_and(|value| !is_off(&value))
}
