//! Delivers the ranks' output to sinks or events, and returns flow-control credit to the hosts once
//! it is written or taken.

mod files;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use bytes::Bytes;
use nix::errno::Errno;
use rankrun_tree::flow_control;
use rankrun_tree::flow_control::PendingCredit;
use rankrun_tree::output::PartialLines;
use rankrun_tree::protocol::{HostId, Order, OutputSpec, Stream, WorldSpec};

use self::files::{OutputFiles, Sinks};
use super::control::Worlds;
use crate::launch::{Launch, RankCommand};
use crate::stdio::FileOp;
use crate::{Event, Failure, Job, Output, Sink};

pub(super) struct Delivery {
    /// The sinks of world 0, which also serve spawned worlds that have none of their own. Output
    /// that has no sink becomes events.
    sinks: Sinks,
    /// The open output files of spawned worlds.
    spawned: HashMap<u32, Sinks>,
    /// The panes of ranks of world 0, by rank. Each takes its rank's standard output.
    pub(super) panes: BTreeMap<u32, Sink>,
    files: OutputFiles,
    pub(super) specs: [OutputSpec; 2],
    pending_credits: HashMap<(u32, Stream), PendingCredit>,
    /// For each stream, how many operations are queued on its sinks.
    unwritten: [usize; 2],
    is_dropping: [bool; 2],
    is_drain_limited: bool,
    /// For each stream, the unfinished lines of its writers, by world and rank.
    partial_lines: [PartialLines<(u32, u32)>; 2],
}

impl Delivery {
    /// This blocks if the job has output files or an events file. `local` is the launcher's host.
    pub(super) fn new(job: &Job, spec: &WorldSpec, local: Option<HostId>) -> Result<Self, Failure> {
        let files = OutputFiles::new(job)?;
        let specs = Stream::BOTH.map(|stream| match &job.outputs[stream as usize] {
            Output::Null => OutputSpec::Null,
            // Standard error is not buffered, so a terminal for it would only use one up.
            Output::Sink(sink) if stream == Stream::Stdout => terminal_like(sink),
            _ => (files.on_hosts(stream).cloned()).map_or(OutputSpec::Pipe, OutputSpec::Files),
        });
        Ok(Self {
            sinks: files.open(job, spec, local)?,
            spawned: HashMap::new(),
            panes: BTreeMap::new(),
            files,
            specs,
            pending_credits: HashMap::new(),
            unwritten: [0; 2],
            is_dropping: [false; 2],
            is_drain_limited: false,
            partial_lines: Default::default(),
        })
    }

    /// Whether any output goes to a terminal.
    pub(super) fn is_on_terminal(&self) -> bool {
        self.sinks
            .iter()
            .flatten()
            .any(|sink| sink.terminal_size().is_some())
    }

    /// Forgets the worlds of the previous attempt, whose output has all been written, and keeps the
    /// new world 0 from truncating their files.
    pub(super) fn restart(&mut self, spec: &mut WorldSpec) {
        self.spawned.clear();
        self.pending_credits.clear();
        self.is_drain_limited = false;
        self.partial_lines = Default::default();
        spec.stdio.shared_files = self.files.used_before(spec, 0);
    }

    /// Notes that the hosts are about to truncate the files of world 0, which a restart must keep.
    pub(super) fn note_first_files(&mut self, spec: &WorldSpec) {
        if spec.restarts.limit > 0 {
            self.files.note_used(spec, 0);
        }
    }

    /// Whether the reader of a stream was given up on.
    pub(super) fn has_dropped_output(&self) -> bool {
        self.is_dropping.contains(&true)
    }

    /// Gives a spawned world its own files, and the size that the caller's terminal has now.
    /// `first` is world 0.
    pub(super) fn add_world(
        &mut self,
        launch: &Launch,
        first: &WorldSpec,
        spec: &mut WorldSpec,
        world: u32,
    ) -> Result<(), Failure> {
        spec.outputs = self.specs.clone();
        spec.stdio.shared_files = self.files.shared(first, spec, world);
        self.files.check_spawned(spec, world)?;
        let sinks = self.files.open_later(spec, world);
        self.spawned.insert(world, sinks);
        drop(self.truncate(launch, world));
        Ok(())
    }

    fn sinks(&self, world: u32, stream: Stream) -> &[Sink] {
        match self.spawned.get(&world) {
            Some(own) if !own[stream as usize].is_empty() => &own[stream as usize],
            _ => &self.sinks[stream as usize],
        }
    }

    /// Queues the truncation of the files of `world`. The future resolves when it is done.
    pub(super) fn truncate(
        &mut self,
        launch: &Launch,
        world: u32,
    ) -> impl Future<Output = ()> + use<> {
        let truncate = |sink: &Sink| sink.path().map(|_| FileOp::Write(Bytes::new()));
        self.queue_for_all(launch, world, truncate);
        let sinks = Stream::BOTH
            .into_iter()
            .flat_map(|stream| self.sinks(world, stream));
        let files = sinks.filter(|sink| sink.path().is_some());
        let queued: Vec<_> = files.map(|sink| sink.write(Bytes::new())).collect();
        async {
            for write in queued {
                // The truncation ahead of it in the queue reports any error.
                let _ = write.await;
            }
        }
    }

    /// Flushes the files of `world`, whose output has all arrived, to get the errors that show only
    /// at `close`.
    pub(super) fn handle_done(&mut self, launch: &Launch, world: u32) {
        let flush = |sink: &Sink| sink.needs_flush().then_some(FileOp::Flush);
        self.queue_for_all(launch, world, flush);
    }

    fn queue_for_all(&mut self, launch: &Launch, world: u32, op: impl Fn(&Sink) -> Option<FileOp>) {
        for stream in Stream::BOTH {
            for sink in self.sinks(world, stream).to_vec() {
                if let Some(op) = op(&sink).filter(|_| !self.is_dropping[stream as usize]) {
                    self.unwritten[stream as usize] += 1;
                    sink.queue(op, on_written(launch, &sink, world, stream, 0));
                }
            }
        }
    }

    /// Closes the files of spawned worlds that are done, once no operation is queued. Until then
    /// they count for `progress`. Call it after a world's `Done` and after `handle_delivered`.
    pub(super) fn close_finished(&mut self, worlds: &Worlds) {
        if self.unwritten == [0; 2] {
            self.spawned
                .retain(|&world, _| !worlds.get(world).is_some_and(|world| world.is_done));
        }
    }

    /// The order that gives the ranks' terminals the size of the caller's, if that has changed.
    pub(super) fn resize(&mut self) -> Option<Order> {
        let spec @ OutputSpec::Terminal { .. } = &mut self.specs[Stream::Stdout as usize] else {
            return None;
        };
        let (rows, columns) = self.sinks[Stream::Stdout as usize]
            .first()?
            .terminal_size()?;
        let before = std::mem::replace(spec, OutputSpec::Terminal { rows, columns });
        (before != *spec).then_some(Order::Resize(rows, columns))
    }

    pub(super) fn deliver(
        &mut self,
        launch: &Launch,
        spec: &WorldSpec,
        world: u32,
        rank: u32,
        stream: Stream,
        bytes: Bytes,
    ) {
        let cost = flow_control::cost(&bytes);
        let index = stream as usize;
        let is_for_pane = (world, stream) == (0, Stream::Stdout) && !self.is_dropping[index];
        if let Some(pane) = self.panes.get(&rank).filter(|_| is_for_pane) {
            self.unwritten[index] += 1;
            let commands = launch.commands.0.clone();
            // A write fails only if the user has closed the pane.
            let on_written = move |_| _ = commands.send(RankCommand::PaneWritten(cost).into());
            return pane.queue(FileOp::Write(bytes), on_written);
        }
        let event = move |bytes| Event::Output {
            world,
            rank,
            stream,
            bytes,
        };
        let sinks = self.sinks(world, stream);
        match sinks.get(rank as usize).or(sinks.first()).cloned() {
            _ if self.is_dropping[index] => self.return_credit(launch, world, stream, cost),
            Some(sink) => {
                if spec.label.is_some() {
                    let is_mid_line = sink.is_mid_line();
                    if is_mid_line && !self.partial_lines[index].is_open() {
                        // Both streams share this sink, and the unfinished line is from the other
                        // stream.
                        self.partial_lines[1 - index].interrupt();
                    }
                    let label = || {
                        let label =
                            |host| rankrun_tree::output::label(spec, host, world, rank, stream);
                        spec.host_index_of(rank).map(label).unwrap_or_default()
                    };
                    let separator =
                        self.partial_lines[index].before((world, rank), &bytes, is_mid_line, label);
                    if !separator.is_empty() {
                        // If this fails, so does the write after it.
                        drop(sink.write(separator));
                    }
                }
                self.unwritten[index] += 1;
                let on_written = on_written(launch, &sink, world, stream, cost);
                // If the output is also sent as an event, its credit returns when the event is
                // taken, so the slower of the two readers sets the pace.
                let copy = launch
                    .job
                    .output_events
                    .then(|| (launch.events.clone(), bytes.clone()));
                sink.queue(FileOp::Write(bytes), move |result| {
                    match copy.filter(|_| result.is_ok()) {
                        Some((events, bytes)) => _ = events.send(event(bytes)),
                        None => on_written(result),
                    }
                });
            }
            None => _ = launch.events.send(event(bytes)),
        }
    }

    pub(super) fn handle_delivered(
        &mut self,
        launch: &Launch,
        world: u32,
        stream: Stream,
        cost: u32,
    ) {
        self.unwritten[stream as usize] -= usize::from(!self.sinks[stream as usize].is_empty());
        self.return_credit(launch, world, stream, cost);
    }

    pub(super) fn handle_pane_written(&mut self, launch: &Launch, cost: u32) {
        self.unwritten[Stream::Stdout as usize] -= 1;
        self.return_credit(launch, 0, Stream::Stdout, cost);
    }

    fn return_credit(&mut self, launch: &Launch, world: u32, stream: Stream, cost: u32) {
        if let Some(amount) = self
            .pending_credits
            .entry((world, stream))
            .or_default()
            .settle(cost)
        {
            launch
                .session
                .order(world, None, Order::Credit(stream, amount));
        }
    }

    /// Gives up on a stream's reader: its output is dropped from now on, and not waited for.
    pub(super) fn discard_stream(
        &mut self,
        launch: &Launch,
        stream: Stream,
        worlds: impl Iterator<Item = u32>,
    ) {
        self.is_dropping[stream as usize] = true;
        for world in worlds {
            launch
                .session
                .order(world, None, Order::unlimited_credit(stream));
        }
    }

    /// Tells the hosts, once, not to wait for output files that hang.
    pub(super) fn limit_drain(&mut self, launch: &Launch, worlds: impl Iterator<Item = u32>) {
        let has_files = self
            .specs
            .iter()
            .any(|spec| matches!(spec, OutputSpec::Files(_)));
        if has_files && !std::mem::replace(&mut self.is_drain_limited, true) {
            worlds.for_each(|world| launch.session.order(world, None, Order::LimitDrain));
        }
    }

    /// Whether no sink is being waited for.
    pub(super) fn is_idle(&self) -> bool {
        !(0..2).any(|index| self.is_waited_for(index))
    }

    fn is_waited_for(&self, stream: usize) -> bool {
        self.unwritten[stream] > 0 && !self.is_dropping[stream]
    }

    /// For each stream with queued operations, the bytes written so far.
    pub(super) fn progress(&self) -> [Option<u64>; 2] {
        [0, 1].map(|index| {
            let spawned = self.spawned.values();
            let sinks = spawned.chain([&self.sinks]).flat_map(|sinks| &sinks[index]);
            let panes = self
                .panes
                .values()
                .filter(|_| index == Stream::Stdout as usize);
            self.is_waited_for(index)
                .then(|| sinks.chain(panes).map(Sink::written).sum())
        })
    }
}

/// A terminal of the sink's size if the sink is one, or else a pipe.
fn terminal_like(sink: &Sink) -> OutputSpec {
    let terminal = |(rows, columns)| OutputSpec::Terminal { rows, columns };
    sink.terminal_size().map_or(OutputSpec::Pipe, terminal)
}

/// The callback that reports the result of an operation on `sink` to the launch.
fn on_written(
    launch: &Launch,
    sink: &Sink,
    world: u32,
    stream: Stream,
    cost: u32,
) -> impl FnOnce(Result<(), Errno>) + Send + use<> {
    let (commands, sink) = (launch.commands.0.clone(), sink.clone());
    move |result| {
        let failure = |errno: Errno| match (errno, sink.path()) {
            (Errno::EPIPE, _) => Failure::BrokenPipe(stream),
            (_, Some(path)) => cannot_write(path, &errno.into()),
            (_, None) => {
                Failure::system(format!("write the job's {}", stream.name()), &errno.into())
            }
        };
        let delivered = RankCommand::Delivered(world, stream, cost, result.map_err(failure));
        let _ = commands.send(delivered.into());
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::system(format!("write the output file {path:?}"), error)
}
