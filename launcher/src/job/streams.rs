//! A job's settings for its standard input and output.

use std::ffi::{OsStr, OsString};

use super::Job;
use crate::{Input, InputRanks, Output, Sink};

impl Job {
    /// Where standard input comes from. The default is [`Input::Null`].
    pub fn stdin(&mut self, input: Input) -> &mut Self {
        self.stdin = input;
        self
    }

    /// Which ranks read standard input. The default is rank 0; the others read end-of-file.
    pub fn stdin_ranks(&mut self, ranks: InputRanks) -> &mut Self {
        self.stdin_ranks = ranks;
        self
    }

    /// Where the ranks' standard output goes. The default is [`Output::Events`].
    pub fn stdout(&mut self, output: Output) -> &mut Self {
        self.outputs[0] = output;
        self
    }

    /// Where the ranks' standard error goes. The default is [`Output::Events`].
    pub fn stderr(&mut self, output: Output) -> &mut Self {
        self.outputs[1] = output;
        self
    }

    /// What [`stdin`](Self::stdin) was given, then [`stdout`](Self::stdout) and
    /// [`stderr`](Self::stderr).
    pub fn streams(&self) -> (&Input, &[Output; 2]) {
        (&self.stdin, &self.outputs)
    }

    /// Whether output that this process writes to a sink or a file also comes as events.
    pub fn output_events(&mut self, events: bool) -> &mut Self {
        self.output_events = events;
        self
    }

    /// Starts each line of output with `pattern`, in which `%r` is the rank, `%h` the host, `%p`
    /// the host's number, `%g` the world's number, `%s` the stream, `%t` the time in UTC and `%%` a
    /// percent sign.
    pub fn label(&mut self, pattern: impl Into<OsString>) -> &mut Self {
        self.label = Some(pattern.into());
        self
    }

    /// Gives each rank a pseudo-terminal as standard output, so that the C library, Python and
    /// others flush each line. By default a rank gets one only if the output goes to a terminal.
    pub fn line_buffer(&mut self, line_buffer: bool) -> &mut Self {
        self.line_buffer = line_buffer;
        self
    }

    /// Makes each of a rank's three standard streams a pseudo-terminal, wherever it leads. Input and
    /// output pass unchanged, and nothing is echoed.
    pub fn pty(&mut self, pty: bool) -> &mut Self {
        self.pty = pty;
        self
    }

    /// Gives each of these ranks a controlling terminal, shown in a tmux pane on this host, in place
    /// of the job's standard streams. There may be 64 of them.
    ///
    /// The panes open in the tmux that the caller runs in, or else in a private server. If the job
    /// has this process's terminal as its input and output, tmux takes that over, and the job
    /// finishes only when the user has left tmux. Otherwise
    /// [`Notice::PanesDetached`](crate::Notice::PanesDetached) says how to attach.
    ///
    /// The other ranks may wait long for such a rank, so this turns off the
    /// [stall timeout](Self::stall_timeout). The idle timeout does not pass while such a rank runs.
    pub fn panes(&mut self, ranks: InputRanks) -> &mut Self {
        self.pane_ranks = ranks;
        self.stall_timeout = self.stall_timeout.filter(|_| !self.has_panes());
        self
    }

    /// Puts `command`, such as `gdb --args`, in front of the program of each rank that has a
    /// [pane](Self::panes).
    pub fn pane_wrapper(
        &mut self,
        command: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> &mut Self {
        self.pane_wrapper = command
            .into_iter()
            .map(|word| word.as_ref().into())
            .collect();
        self
    }

    pub(crate) fn has_panes(&self) -> bool {
        self.pane_ranks != InputRanks::Some(Vec::new())
    }

    /// Forwards output as it is written, without waiting for complete lines.
    pub fn raw_output(&mut self, raw: bool) -> &mut Self {
        self.raw_output = raw;
        self
    }

    /// Names the file in which you record the job's events. The job fails with
    /// [`Failure::EventsFile`](crate::Failure::EventsFile) rather than write its output there too.
    pub fn events_file(&mut self, file: Sink) -> &mut Self {
        self.events_file = Some(file);
        self
    }

    pub(crate) fn has_output_files(&self) -> bool {
        let is_files = |output: &Output| matches!(output, Output::Files(_));
        self.outputs.iter().any(is_files)
    }
}
