//! Reads the output of a world's ranks, and sends it to the launcher or to files on this host.
//!
//! Pipes are read only while there is credit, so a slow reader slows the writers and memory stays
//! bounded. At the end each pipe is read only for what it holds then: a daemon may keep it open.
#![forbid(unsafe_code)]

mod files;
mod hints;
mod lines;
mod pipe;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::time::Instant;

use self::files::{FileOpResult, Files};
use self::lines::Lines;
pub use self::pipe::OutputPipe;
use crate::ranks::local_ranks::LocalRanks;
use crate::reporter::ReportSender;
use rankrun_process::clock;
use rankrun_tree::flow_control::Credit;
use rankrun_tree::output::pattern::{self, Fields};
use rankrun_tree::protocol::{HostError, OutputSpec, Report, Stream, WorldSpec};

/// The kernel's size for a new pipe.
const DEFAULT_PIPE_SIZE: usize = 64 << 10;
/// The size that a pipe gets once its rank fills it.
const LARGE_PIPE_SIZE: usize = 256 << 10;
/// The read buffer's size until a read fills it. Zeroing the full size would slow short jobs.
const FIRST_READ: usize = 16 << 10;
/// How many pipes of a world are enlarged. The kernel rations a user's pipe memory.
const LARGE_PIPES: usize = 32;
/// The most that a pipe can hold, at the kernel's default limit.
const MAX_PIPE_SIZE: usize = 1 << 20;
/// How long a partial line waits when the caller is on a terminal, or the world has one unlabelled rank.
const PROMPT_DELAY: Duration = Duration::from_millis(100);

struct Pipe<P> {
    reader: P,
    rank: u32,
    lines: Lines,
    /// How much has been read.
    total: usize,
    /// How much may be read, once the world's processes are gone.
    limit: usize,
    is_large: bool,
    /// When the partial line is due to be shown.
    due: Option<Instant>,
}

/// One stream of all the ranks.
struct Channel<P: OutputPipe> {
    poller: P::Poller,
    /// By local rank.
    pipes: Vec<Option<Pipe<P>>>,
    /// The number of each local rank's file, if the stream goes to files.
    files: Vec<usize>,
    credit: Credit,
    /// The pipe after the last one read. Reading resumes there, so that ranks share credit fairly.
    resume_at: usize,
}

/// What [`Outputs::ready`] found.
pub(super) enum OutputEvent {
    Pipes(Stream, Vec<usize>),
    Files(FileOpResult),
    FilesHung,
    PromptsDue,
}

pub(super) struct Outputs<P: OutputPipe> {
    spec: Arc<WorldSpec>,
    reporter: ReportSender,
    host: usize,
    channels: [Channel<P>; 2],
    files: Option<Files>,
    buffer: Vec<u8>,
    large_pipes: usize,
    prompts_due: Option<Instant>,
    /// The size of the caller's terminal, if it has changed since the world started.
    resized: Option<(u16, u16)>,
    draining: bool,
    /// Set by every read that gives bytes, and cleared by the idle timer.
    pub(super) has_read: bool,
}

impl<P: OutputPipe> Outputs<P> {
    pub(super) fn new(
        spec: Arc<WorldSpec>,
        local_ranks: &LocalRanks,
        reporter: ReportSender,
    ) -> io::Result<Self> {
        let channel = || {
            io::Result::Ok(Channel {
                poller: P::new_poller()?,
                pipes: local_ranks.ranks.iter().map(|_| None).collect(),
                files: Vec::new(),
                credit: Credit::default(),
                resume_at: 0,
            })
        };
        let has_files = spec
            .outputs
            .iter()
            .any(|output| matches!(output, OutputSpec::Files(_)));
        Ok(Self {
            channels: [channel()?, channel()?],
            files: has_files
                .then(|| Files::new(spec.inheritance.umask))
                .transpose()?,
            host: local_ranks.host,
            buffer: vec![0; FIRST_READ],
            large_pipes: 0,
            prompts_due: None,
            resized: None,
            draining: false,
            has_read: false,
            spec,
            reporter,
        })
    }

    /// Opens every rank's files, so that a bad name stops the job before any rank starts.
    pub(super) async fn open_files(&mut self, local_ranks: &LocalRanks) -> Result<(), HostError> {
        for (stream, channel) in Stream::BOTH.into_iter().zip(&mut self.channels) {
            let output = &self.spec.outputs[stream as usize];
            if let (OutputSpec::Files(pattern), Some(files)) = (output, &mut self.files) {
                for rank in &local_ranks.ranks {
                    let fields = Fields::new(
                        &self.spec,
                        self.host,
                        self.reporter.world_number(),
                        rank.number,
                        stream,
                    );
                    channel
                        .files
                        .push(files.open(pattern::file_name(pattern, fields)));
                }
            }
        }
        self.await_files().await
    }

    /// Removes what an earlier job left in the files. It must be done before a rank starts, since a
    /// rank may append to its own file directly.
    pub(super) async fn truncate_files(&mut self) -> Result<(), HostError> {
        let shared = self.spec.stdio.shared_files.iter().map(Into::into);
        if let Some(files) = &mut self.files {
            files.truncate(shared.collect());
        }
        self.await_files().await
    }

    async fn await_files(&mut self) -> Result<(), HostError> {
        while let Some(files) = self.files.as_mut().filter(|files| !files.is_idle()) {
            files.next().await.map_or(Ok(()), |(_, opened)| opened)?;
        }
        Ok(())
    }

    /// From now on, gives up on output files that make no progress, so that the world can end.
    pub(super) fn limit_drain(&mut self) {
        self.files.iter_mut().for_each(Files::limit_drain);
    }

    /// Starts to read the stdout and stderr of the local rank `index`.
    pub(super) fn add(&mut self, index: usize, rank: u32, ends: [Option<P>; 2]) -> io::Result<()> {
        for (channel, reader) in self.channels.iter_mut().zip(ends) {
            let Some(reader) = reader else { continue };
            reader.watch(&mut channel.poller, index)?;
            channel.pipes[index] = Some(Pipe {
                reader,
                rank,
                lines: Lines::default(),
                total: 0,
                limit: usize::MAX,
                is_large: false,
                due: None,
            });
        }
        self.apply_size(index);
        Ok(())
    }

    /// Gives the ranks' terminals a new size.
    pub(super) fn resize(&mut self, rows: u16, columns: u16) {
        self.resized = Some((rows, columns));
        (0..self.channels[0].pipes.len()).for_each(|index| self.apply_size(index));
    }

    fn apply_size(&self, index: usize) {
        for channel in &self.channels {
            if let (Some(pipe), Some(size)) = (&channel.pipes[index], self.resized)
                && !self.is_for_pane(pipe.rank, Stream::Stdout)
            {
                pipe.reader.set_window_size(size);
            }
        }
    }

    /// Gives the terminal of the local rank `index` the size of its pane.
    pub(super) fn resize_pane(&self, index: usize, size: (u16, u16)) {
        if let Some(pipe) = &self.channels[Stream::Stdout as usize].pipes[index] {
            pipe.reader.set_window_size(size);
        }
    }

    /// Closes this side of the terminal of the local rank `index`, whose pane is gone.
    pub(super) fn close_pane(&mut self, index: usize) {
        let channel = &mut self.channels[Stream::Stdout as usize];
        if let Some(pipe) = channel.pipes[index].take() {
            pipe.reader.unwatch(&mut channel.poller);
        }
    }

    /// Whether this output goes to the launcher at once and unchanged, wherever other ranks' goes.
    fn is_for_pane(&self, rank: u32, stream: Stream) -> bool {
        stream == Stream::Stdout && self.spec.stdio.panes.contains_key(&rank)
    }

    pub(super) fn refund(&mut self, stream: Stream, amount: u32) {
        self.channels[stream as usize].credit.refund(amount);
    }

    /// Whether a stream is not being read, because its reader is behind.
    pub(super) fn awaits_reader(&self) -> bool {
        (self.channels.iter()).any(|channel| !channel.credit.available())
    }

    pub(super) async fn ready(&mut self) -> OutputEvent {
        let [stdout, stderr] = &self.channels;
        let is_read = |channel: &Channel<P>| channel.credit.available() && !self.draining;
        let file_op = async { Some(self.files.as_mut()?.next().await) };
        let due = self
            .prompts_due
            .filter(|_| self.channels.iter().all(is_read));
        tokio::select! {
            pipes = P::ready(&stdout.poller), if is_read(stdout) => OutputEvent::Pipes(Stream::Stdout, pipes),
            pipes = P::ready(&stderr.poller), if is_read(stderr) => OutputEvent::Pipes(Stream::Stderr, pipes),
            Some(file_op) = file_op => file_op.map_or(OutputEvent::FilesHung, OutputEvent::Files),
            () = clock::at(due) => OutputEvent::PromptsDue,
        }
    }

    pub(super) fn serve(&mut self, ready: OutputEvent) -> Result<(), HostError> {
        match ready {
            OutputEvent::Pipes(stream, mut pipes) => {
                let resume_at = self.channels[stream as usize].resume_at;
                pipes.sort_unstable_by_key(|&index| (index < resume_at, index));
                for index in pipes {
                    if self.channels[stream as usize].credit.available() {
                        self.read(stream, index);
                        self.channels[stream as usize].resume_at = index + 1;
                    }
                }
            }
            OutputEvent::Files((credit, result)) => {
                credit
                    .into_iter()
                    .for_each(|(stream, cost)| self.refund(stream, cost));
                return result;
            }
            OutputEvent::FilesHung => {
                self.reporter.send(Report::FilesHung(self.reporter.host));
                for channel in self.channels.iter_mut().filter(|c| !c.files.is_empty()) {
                    channel.credit = Credit::default();
                }
            }
            OutputEvent::PromptsDue => self.show_prompts(),
        }
        Ok(())
    }

    /// Forwards what the pipes still hold, as far as credit goes. Returns whether that was all.
    pub(super) fn drain(&mut self) -> bool {
        if !std::mem::replace(&mut self.draining, true) {
            let pipes = self
                .channels
                .iter_mut()
                .flat_map(|channel| &mut channel.pipes);
            pipes
                .flatten()
                .for_each(|pipe| pipe.limit = pipe.total + MAX_PIPE_SIZE);
        }
        let mut is_drained = true;
        for stream in Stream::BOTH {
            for index in 0..self.channels[stream as usize].pipes.len() {
                while let channel = &self.channels[stream as usize]
                    && channel.pipes[index].is_some()
                {
                    if !channel.credit.available() {
                        is_drained = false;
                        break;
                    }
                    self.read(stream, index);
                }
            }
        }
        is_drained && self.files.as_mut().is_none_or(Files::close)
    }

    fn read(&mut self, stream: Stream, index: usize) {
        let Some(mut pipe) = self.channels[stream as usize].pipes[index].take() else {
            return;
        };
        // `None` means that more may come, and 0 that none will.
        let mut read = match pipe.reader.read(&mut self.buffer) {
            Ok(size) => Some(size),
            Err(Errno::EAGAIN | Errno::EINTR) if !self.draining => None,
            // A pipe has no other error. A terminal whose other side is closed returns EIO.
            Err(_) => Some(0),
        };
        if read == Some(FIRST_READ) && self.buffer.len() == FIRST_READ {
            // Read all that the pipe holds, which ends where a write of the rank's did. Otherwise a
            // long line that passes straight through would be cut, and the other stream could land in it.
            self.buffer.resize(LARGE_PIPE_SIZE, 0);
            let rest = pipe.reader.read(&mut self.buffer[FIRST_READ..]);
            read = Some(FIRST_READ + rest.unwrap_or(0));
        }
        let bytes = &self.buffer[..read.unwrap_or(0)];
        if stream == Stream::Stderr
            && pipe.total < hints::SEARCHED
            && let Some(hint) = hints::find(bytes)
        {
            self.reporter
                .send(Report::FailureHint(self.reporter.host, pipe.rank, hint));
        }
        pipe.total += bytes.len();
        self.has_read |= !bytes.is_empty();
        if bytes.len() >= DEFAULT_PIPE_SIZE && !pipe.is_large && self.large_pipes < LARGE_PIPES {
            (pipe.is_large, self.large_pipes) = (true, self.large_pipes + 1);
            pipe.reader.set_capacity(LARGE_PIPE_SIZE);
        }

        let label = self.label(pipe.rank, stream);
        let passes_through =
            self.spec.world.size == 1 && label.is_empty() && self.reporter.world_number() == 0;
        let mut out = match passes_through {
            true => pipe.lines.pass_through(bytes),
            false => pipe.lines.push(bytes, &label),
        };
        if self.spec.stdio.raw || self.is_for_pane(pipe.rank, stream) {
            out.extend(pipe.lines.flush(&label));
        }
        let rank = pipe.rank;
        if read == Some(0) || pipe.total >= pipe.limit {
            out.extend(pipe.lines.finish(&label));
            pipe.reader
                .unwatch(&mut self.channels[stream as usize].poller);
        } else {
            let is_prompt = (self.spec.on_terminal || passes_through) && pipe.lines.has_partial();
            let due = pipe.due.filter(|_| out.is_empty());
            pipe.due = is_prompt.then(|| due.unwrap_or_else(|| Instant::now() + PROMPT_DELAY));
            self.prompts_due = self.prompts_due.or(pipe.due);
            self.channels[stream as usize].pipes[index] = Some(pipe);
        }
        self.send(stream, index, rank, &label, out);
    }

    fn show_prompts(&mut self) {
        let now = Instant::now();
        self.prompts_due = None;
        for stream in Stream::BOTH {
            for index in 0..self.channels[stream as usize].pipes.len() {
                let Some(mut pipe) = self.channels[stream as usize].pipes[index].take() else {
                    continue;
                };
                if pipe.due.take_if(|due| *due <= now).is_some() {
                    let label = self.label(pipe.rank, stream);
                    let out = pipe.lines.flush(&label);
                    self.send(stream, index, pipe.rank, &label, out);
                }
                self.prompts_due = self.prompts_due.into_iter().chain(pipe.due).min();
                self.channels[stream as usize].pipes[index] = Some(pipe);
            }
        }
    }

    /// Adds whole lines to a rank's standard error, as if it had written them.
    pub(super) fn insert(&mut self, index: usize, rank: u32, text: &[u8]) {
        let (label, mut lines) = (self.label(rank, Stream::Stderr), Lines::default());
        let out = [lines.push(text, &label), lines.finish(&label)].concat();
        self.send(Stream::Stderr, index, rank, &label, out);
    }

    fn label(&self, rank: u32, stream: Stream) -> Vec<u8> {
        if self.is_for_pane(rank, stream) {
            return Vec::new();
        }
        let world = self.reporter.world_number();
        pattern::label(&self.spec, self.host, world, rank, stream)
    }

    fn send(&mut self, stream: Stream, index: usize, rank: u32, label: &[u8], bytes: Vec<u8>) {
        let is_for_pane = self.is_for_pane(rank, stream);
        let is_discarded = self.spec.outputs[stream as usize] == OutputSpec::Null && !is_for_pane;
        if bytes.is_empty() || is_discarded {
            return;
        }
        let channel = &mut self.channels[stream as usize];
        let file = channel.files.get(index).filter(|_| !is_for_pane);
        match self.files.as_mut().zip(file) {
            Some((files, _)) if files.is_abandoned() => {}
            Some((files, &file)) => {
                channel.credit.spend(&bytes);
                let label = self.spec.label.is_some().then_some(label);
                files.write(file, (rank, stream), bytes, label);
            }
            None => {
                channel.credit.spend(&bytes);
                self.reporter.send(Report::Output {
                    rank,
                    stream,
                    bytes: bytes.into(),
                });
            }
        }
    }
}
