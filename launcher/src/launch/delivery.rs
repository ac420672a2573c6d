//! Takes the ranks' output to where the job's owner wants it, and returns its credit from there.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use bytes::Bytes;
use rankrun_proxy::Seams;
use rankrun_proxy::tree::credit::{self, Debt};
use rankrun_proxy::wire::{JobSpec, Order, OutputSpec, Stream};

use super::spec::from_callers_directory;
use super::{Command, Launch};
use crate::{Event, Failure, Job, Output, Sink};

pub(super) struct Delivery {
    /// By stream. Output that has no sink becomes events.
    sinks: [Option<Sink>; 2],
    pub(super) specs: [OutputSpec; 2],
    debts: HashMap<(u32, Stream), Debt>,
    /// How many pieces each sink has yet to write.
    unwritten: [usize; 2],
    is_dropping: [bool; 2],
    is_hurried: bool,
    /// By stream, with a world and a rank for each writer.
    seams: [Seams<(u32, u32)>; 2],
}

impl Delivery {
    pub(super) fn new(job: &Job) -> Result<Self, Failure> {
        let mut sinks = [None, None];
        let mut specs = [OutputSpec::Pipe, OutputSpec::Pipe];
        let mut files = HashMap::new();
        for (stream, output) in Stream::BOTH.into_iter().zip(&job.outputs) {
            let (sink, spec) = (&mut sinks[stream as usize], &mut specs[stream as usize]);
            match output {
                Output::Events => {}
                Output::Null => *spec = OutputSpec::Null,
                Output::Sink(chosen) => {
                    // Standard error is not buffered, so a terminal for it would only use one up.
                    if let (Stream::Stdout, Some((rows, columns))) =
                        (stream, chosen.terminal_size())
                    {
                        *spec = OutputSpec::Terminal { rows, columns };
                    }
                    *sink = Some(chosen.clone());
                }
                Output::Files(pattern) => match rankrun_proxy::single_file(pattern, stream) {
                    Some(path) => {
                        let path = from_callers_directory(job, &path)?;
                        let opened = files.remove(&path).map_or_else(|| create(job, &path), Ok)?;
                        *sink = Some(files.entry(path).or_insert(opened).clone());
                    }
                    None => *spec = OutputSpec::Files(absolute_pattern(job, pattern.as_ref())?),
                },
            }
        }
        Ok(Self {
            sinks,
            specs,
            debts: HashMap::new(),
            unwritten: [0; 2],
            is_dropping: [false; 2],
            is_hurried: false,
            seams: Default::default(),
        })
    }

    /// Whether a person may be watching the output as it comes.
    pub(super) fn is_on_terminal(&self) -> bool {
        self.sinks
            .iter()
            .flatten()
            .any(|sink| sink.terminal_size().is_some())
    }

    pub(super) fn deliver(
        &mut self,
        launch: &Launch,
        spec: &JobSpec,
        world: u32,
        rank: u32,
        stream: Stream,
        bytes: Bytes,
    ) {
        let cost = credit::cost(&bytes);
        let index = stream as usize;
        match &self.sinks[index] {
            _ if self.is_dropping[index] => self.repay(launch, world, stream, cost),
            Some(sink) => {
                if spec.label.is_some() {
                    let is_mid_line = sink.is_mid_line();
                    if is_mid_line && !self.seams[index].is_open() {
                        // Both streams have this sink, and the line is the other's.
                        self.seams[1 - index].interrupt();
                    }
                    let label = || {
                        let label = |host| rankrun_proxy::label(spec, host, world, rank, stream);
                        spec.host_index_of(rank).map(label).unwrap_or_default()
                    };
                    let seam = self.seams[index].before((world, rank), &bytes, is_mid_line, label);
                    if !seam.is_empty() {
                        drop(sink.write(seam));
                    }
                }
                self.unwritten[index] += 1;
                let commands = launch.commands.0.clone();
                // Its copy counts as delivered when it is taken, so both readers set the pace.
                let copy = launch
                    .job
                    .output_events
                    .then(|| (launch.events.clone(), bytes.clone()));
                sink.queue(bytes, move |result| match copy.filter(|_| result.is_ok()) {
                    Some((events, bytes)) => events.post(Event::Output {
                        world,
                        rank,
                        stream,
                        bytes,
                    }),
                    None => commands.post(Command::Delivered(world, stream, cost, result)),
                });
            }
            None => launch.events.post(Event::Output {
                world,
                rank,
                stream,
                bytes,
            }),
        }
    }

    pub(super) fn handle_delivered(
        &mut self,
        launch: &Launch,
        world: u32,
        stream: Stream,
        cost: u32,
    ) {
        self.unwritten[stream as usize] -= usize::from(self.sinks[stream as usize].is_some());
        self.repay(launch, world, stream, cost);
    }

    fn repay(&mut self, launch: &Launch, world: u32, stream: Stream, cost: u32) {
        if let Some(amount) = self.debts.entry((world, stream)).or_default().settle(cost) {
            launch
                .seat
                .order(world, None, Order::Credit(stream, amount));
        }
    }

    /// Gives up on a stream's reader: its output is dropped from now on, and not waited for.
    pub(super) fn drop_the_rest(
        &mut self,
        launch: &Launch,
        stream: Stream,
        worlds: impl Iterator<Item = u32>,
    ) {
        self.is_dropping[stream as usize] = true;
        for world in worlds {
            launch
                .seat
                .order(world, None, Order::unlimited_credit(stream));
        }
    }

    /// Tells the hosts, once, not to wait for output files that hang.
    pub(super) fn hurry(&mut self, launch: &Launch, worlds: impl Iterator<Item = u32>) {
        let has_files = self
            .specs
            .iter()
            .any(|spec| matches!(spec, OutputSpec::Files(_)));
        if has_files && !std::mem::replace(&mut self.is_hurried, true) {
            worlds.for_each(|world| launch.seat.order(world, None, Order::Hurry));
        }
    }

    /// Whether no sink is being waited for.
    pub(super) fn is_idle(&self) -> bool {
        self.progress() == [None; 2]
    }

    /// For each sink that is being waited for, a number that grows while it is read.
    pub(super) fn progress(&self) -> [Option<u64>; 2] {
        [0, 1].map(|index| {
            let is_waited_for = self.unwritten[index] > 0 && !self.is_dropping[index];
            self.sinks[index]
                .as_ref()
                .filter(|_| is_waited_for)
                .map(Sink::written)
        })
    }
}

fn create(job: &Job, path: &Path) -> Result<Sink, Failure> {
    let made = rankrun_proxy::create_output_file(path, job.caller.inheritance.umask, true);
    let failure = |error| Failure::system(format!("write the output file {path:?}"), &error);
    made.map(Sink::from).map_err(failure)
}

/// A percent sign in the caller's directory is not a field.
fn absolute_pattern(job: &Job, pattern: &Path) -> Result<std::ffi::OsString, Failure> {
    if pattern.is_absolute() {
        return Ok(pattern.into());
    }
    let directory = from_callers_directory(job, Path::new(""))?
        .into_os_string()
        .into_vec();
    let escaped = directory
        .split(|&byte| byte == b'%')
        .collect::<Vec<_>>()
        .join(&b"%%"[..]);
    Ok(Path::new(&std::ffi::OsString::from_vec(escaped))
        .join(pattern)
        .into())
}
