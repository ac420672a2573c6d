//! The event loop of a launch whose ranks run: it feeds [`Control`], and does what that decides.
//!
//! It never waits on a reader, so signals and fences flow however slow the output is.

use std::pin::pin;
use std::time::Duration;

use rankrun_process::describe;
use rankrun_tree::protocol::{DRAIN_TIMEOUT, HostId, Order, Report, Stream, WorldSpec};
use tokio::sync::mpsc;

use super::control::{Control, ControlAction, ControlRules, Recipient};
use super::delivery::Delivery;
use super::dynamic::SpawnRequest;
use super::dynamic::partners::PartnerWatch;
use super::panes::Panes;
use super::spawning::{SpawnProgress, Spawns};
use super::startup::StartupTimer;
use super::streams::{Streams, connect_stdin, open_delivery};
use super::{ReadyWorld, restart};
use crate::launch::inbox::{Progress, Wakeup};
use crate::launch::{Launch, RankCommand};
use crate::session::virtual_hosts::FaultSchedule;
use crate::session::{FromSession, STOP_TIMEOUT, ToSession};
use crate::stdio::feed::StdinReader;
use crate::stdio::rewind::RewindableInput;
use crate::{Event, Failure, Notice, Outcome};

/// How one attempt of a job ended.
#[derive(Default)]
pub(super) struct AttemptEnd {
    pub(super) outcome: Outcome,
    /// How many ranks its worlds had.
    pub(super) ranks: usize,
    /// Whether the job has a restart left, and someone to take its output.
    pub(super) may_restart: bool,
    /// The failures that the owner is to hear of only if no restart follows.
    pub(super) unreported: Vec<Failure>,
    /// The signals and requests to end. One that came after a failure is not among the failures.
    pub(super) end_requests: Vec<Failure>,
    pub(super) is_suspended: bool,
}

struct Supervisor<'a> {
    launch: &'a mut Launch,
    end: AttemptEnd,
    control: Control,
    delivery: &'a mut Delivery,
    input: &'a mut Option<RewindableInput>,
    partners: PartnerWatch,
    panes: Option<&'a mut Panes>,
    spawns: Spawns,
    startup: StartupTimer,
    faults: &'a mut FaultSchedule,
    /// How many hosts have yet to start their ranks of world 0.
    hosts_starting: usize,
    feed: Option<StdinReader>,
    /// Whoever waits for the ranks to stop, and until when.
    stopping: Option<(mpsc::Sender<()>, Duration)>,
    /// How much output had been read at the last look, and when to look again.
    reader_watch: Option<([Option<u64>; 2], Duration)>,
}

/// Runs one attempt: its first world, and any that it spawns, to their end. An error means that no rank started.
pub(super) async fn run(
    launch: &mut Launch,
    streams: &mut Streams,
    faults: &mut FaultSchedule,
    ReadyWorld {
        placement,
        mut spec,
    }: ReadyWorld,
) -> Result<AttemptEnd, Failure> {
    let mut held = Vec::new();
    let delivery = match &mut streams.delivery {
        Some(delivery) => {
            delivery.restart(&mut spec);
            delivery
        }
        none => none.insert(open_delivery(launch, &spec, &mut held).await?),
    };
    if launch.job.has_panes() && streams.panes.is_none() {
        streams.panes = Some(Panes::open(launch, spec.world.size, &mut held).await?);
    }
    let job = &launch.job;
    let control = Control::new(ControlRules {
        grace: job.grace,
        time_limit: job.time_limit,
        idle_timeout: job.idle_timeout,
        stacks: job.stacks,
        // Ranks that went on after a failure would only put off the restart.
        abort_on_failure: (job.abort_on_failure).or((job.restarts > 0).then_some(true)),
        allows_no_finalize: job.allows_no_finalize,
        stall_timeout: job.stall_timeout,
        withheld: crate::job::environment::withheld(job, &spec),
    });
    let mut supervisor = Supervisor {
        startup: StartupTimer::start(launch.startup),
        faults,
        hosts_starting: spec.hosts.len(),
        end: AttemptEnd {
            may_restart: launch.restart_count < job.restarts,
            ..AttemptEnd::default()
        },
        partners: PartnerWatch::new(launch.session.pool_hosts.is_some()),
        launch,
        input: &mut streams.input,
        panes: streams.panes.as_mut(),
        control,
        delivery,
        spawns: Spawns::new(placement.clone()),
        feed: None,
        stopping: None,
        reader_watch: None,
    };
    supervisor.start_world(spec)?;
    let _ = supervisor.launch.events.send(Event::Placed(placement));
    for message in held {
        supervisor.handle_session(message);
    }
    supervisor.serve().await;
    let mut end = supervisor.end;
    end.end_requests = std::mem::take(&mut supervisor.control.end_requests);
    let (last_events, mut outcome) = supervisor.control.finish();
    outcome.startup = supervisor.startup.times;
    for event in last_events {
        end.pass_on(supervisor.launch, event);
    }
    if let Some(Failure::Aborted { .. } | Failure::Ranks { .. }) = outcome.failures.first()
        && let Some(notice) = (supervisor.partners).explain_failure(supervisor.launch.clock.now())
    {
        supervisor.launch.notify(notice);
    }
    end.may_restart &= !supervisor.delivery.has_dropped_output();
    Ok(AttemptEnd { outcome, ..end })
}

impl AttemptEnd {
    /// Gives `event` to the owner, unless it is a failure that may lead to a restart.
    fn pass_on(&mut self, launch: &Launch, event: Event) {
        match event {
            Event::Failed(failure)
                if self.may_restart && restart::is_transient(launch, &failure) =>
            {
                return self.unreported.push(failure);
            }
            Event::Failed(_) => {
                let earlier = self.unreported.drain(..).map(Event::Failed);
                earlier.for_each(|event| _ = launch.events.send(event));
            }
            // The first attempt has said so.
            Event::Notice(Notice::OversubscribedHosts(_)) if launch.restart_count > 0 => return,
            _ => {}
        }
        let _ = launch.events.send(event);
    }
}

impl Supervisor<'_> {
    /// Connects a world's standard streams, which completes its description, and starts it.
    fn start_world(&mut self, mut spec: WorldSpec) -> Result<u32, Failure> {
        let worlds = self.control.worlds();
        match worlds.get(0) {
            None => {
                spec.outputs = self.delivery.specs.clone();
                spec.on_terminal = self.delivery.is_on_terminal();
                if let Some(panes) = &mut self.panes {
                    self.delivery.panes = panes.connect(&self.launch.job, &mut spec);
                }
                let stand_in = self.panes.as_ref().and_then(|panes| panes.input());
                self.feed = connect_stdin(self.launch, &mut spec, self.input, stand_in)
                    .map_err(|error| Failure::system("read standard input", &error))?;
            }
            Some(first) => self.delivery.add_world(
                self.launch,
                &first.spec,
                &mut spec,
                worlds.next_number(),
            )?,
        }
        self.control.restart_idle_timeout(self.launch.clock.now());
        self.end.ranks += spec.world.size as usize;
        Ok(self.control.start_world(spec))
    }

    async fn serve(&mut self) {
        loop {
            while let Some(action) = self.control.poll_action() {
                match action {
                    ControlAction::Order { world, to, order } => self.send(world, to, order),
                    ControlAction::Event(event) => self.end.pass_on(self.launch, event),
                    ControlAction::RanksFailed(failed) => {
                        self.launch.session.send(ToSession::RanksFailed(failed))
                    }
                    ControlAction::Stopped => self.stopping = None,
                }
            }
            if self.control.is_done() && self.delivery.is_idle() {
                return;
            }
            if self.control.was_told_to_end() && self.reader_watch.is_none() {
                self.watch_readers();
                self.delivery
                    .limit_drain(self.launch, self.control.worlds().open());
            }
            if self.launch.job.idle_timeout.is_some() {
                self.control.note_reader(!self.delivery.is_idle());
            }
            let own = [
                self.stopping.as_ref().map(|(_, due)| *due),
                self.reader_watch.map(|(_, due)| due),
            ];
            let deadline = own
                .into_iter()
                .flatten()
                .chain(self.control.deadline())
                .min();
            let progress = match self.control.is_done() {
                true => Progress::Idle,
                false => Progress::Running,
            };
            let mut inbox = self.launch.inbox();
            let wakeup = inbox
                .next(progress, deadline, pin!(self.spawns.next_progress()))
                .await;
            match wakeup {
                Wakeup::End(failure) => self.control.end(failure, self.launch.clock.now()),
                Wakeup::Ranks(command) => self.handle_command(command),
                Wakeup::Deadline => self.handle_time(),
                Wakeup::Session(message) => self.handle_session(message),
                Wakeup::SessionEnded => self.control.handle_session_ended(self.launch.clock.now()),
                Wakeup::Ready(Some(progress)) if self.control.is_running() => {
                    let result = self.advance_spawn(progress);
                    self.fail_if_spawn_failed(result);
                }
                Wakeup::Ready(_) => {}
            }
        }
    }

    fn advance_spawn(&mut self, progress: SpawnProgress) -> Result<(), Failure> {
        let ready = self
            .spawns
            .handle_progress(progress, self.launch, self.control.worlds())?;
        if let Some((spec, requester)) = ready {
            let hosts = spec.hosts.len();
            let world = self.start_world(spec)?;
            self.spawns.note_starting(world, requester, hosts);
        }
        Ok(())
    }

    /// A spawn that fails ends the launch, unless that is ending already.
    fn fail_if_spawn_failed(&mut self, spawned: Result<(), Failure>) {
        if let Err(failure) = spawned
            && self.control.is_running()
        {
            self.control.fail(failure, self.launch.clock.now());
        }
    }

    fn send(&mut self, world: u32, to: Option<HostId>, order: Order) {
        if order == Order::Go && world == 0 && self.launch.job.has_output_files() {
            // A rank may append to an output file directly, so none starts before the truncation.
            (self.delivery).note_first_files(&self.control.worlds()[0].spec);
            let truncated = self.delivery.truncate(self.launch, world);
            let commands = self.launch.commands.0.clone();
            tokio::spawn(async move {
                truncated.await;
                let _ = commands.send(RankCommand::FilesTruncated.into());
            });
            return;
        }
        self.launch.session.order(world, to, order);
    }

    /// Passes on a change in the size of the caller's terminal. Returns whether there was one.
    fn resize(&mut self) -> bool {
        let Some(order) = self.delivery.resize() else {
            return false;
        };
        for world in self.control.worlds().open() {
            self.launch.session.order(world, None, order.clone());
        }
        true
    }

    /// While the launch is ending, a stream whose reader makes no progress for a while is dropped.
    fn watch_readers(&mut self) {
        self.reader_watch = Some((
            self.delivery.progress(),
            self.launch.clock.now() + DRAIN_TIMEOUT,
        ));
    }

    fn handle_time(&mut self) {
        let now = self.launch.clock.now();
        self.control.handle_time(now);
        self.stopping.take_if(|(_, due)| *due <= now);
        if let Some((before, _)) = self.reader_watch.take_if(|(_, due)| *due <= now) {
            let progress = self.delivery.progress();
            let is_stuck = |stream: &Stream| {
                progress[*stream as usize].is_some_and(|at| Some(at) == before[*stream as usize])
            };
            let stuck: Vec<_> = Stream::BOTH.into_iter().filter(is_stuck).collect();
            if !stuck.is_empty() {
                self.launch.notify(Notice::OutputDropped);
                self.drop_output(&stuck);
            }
        }
    }

    fn drop_output(&mut self, streams: &[Stream]) {
        for &stream in streams {
            self.delivery
                .discard_stream(self.launch, stream, self.control.worlds().open());
        }
    }

    fn handle_command(&mut self, command: RankCommand) {
        let now = self.launch.clock.now();
        match command {
            RankCommand::Signal(libc::SIGWINCH) => {
                self.resize();
                self.control.signal(libc::SIGWINCH);
            }
            RankCommand::Signal(signal) => {
                self.control
                    .forward_signal(signal, Recipient::Launcher, now)
            }
            RankCommand::DropOutput => self.drop_output(&Stream::BOTH),
            RankCommand::Stop(done) => {
                self.stopping = Some((done, now + STOP_TIMEOUT));
                self.end.is_suspended = true;
                self.control.stop();
            }
            RankCommand::Survey(depth, answer) => self.control.survey(depth, answer, now),
            RankCommand::Continue => {
                self.end.is_suspended = false;
                // A job that is not in the foreground gets no SIGWINCH.
                if self.resize() {
                    self.control.signal(libc::SIGWINCH);
                }
                self.control.signal(libc::SIGCONT);
            }
            RankCommand::Delivered(world, stream, cost, result) => {
                self.delivery
                    .handle_delivered(self.launch, world, stream, cost);
                self.delivery.close_finished(self.control.worlds());
                if let Err(failure) = result {
                    self.control.fail(failure, now);
                }
            }
            RankCommand::Keys(host, rank, keys) => {
                (self.launch.session).order(0, Some(host), Order::Keys(rank, keys))
            }
            RankCommand::PaneChanged { rank, is_closed } => {
                if let Some(panes) = &mut self.panes {
                    panes.handle_change(self.launch, rank, is_closed);
                }
            }
            RankCommand::PaneWritten(cost) => self.delivery.handle_pane_written(self.launch, cost),
            RankCommand::FilesTruncated => self.launch.session.order(0, None, Order::Go),
            RankCommand::Input(piece) => {
                if let Some(feed) = &self.feed {
                    let failed = |error| Order::StdinError(describe(&error));
                    let order = piece.map_or_else(failed, Order::Stdin);
                    self.launch.session.order(0, feed.only_host(), order);
                }
            }
        }
    }

    fn handle_session(&mut self, message: FromSession) {
        let now = self.launch.clock.now();
        match message {
            FromSession::Report { world, report } => self.handle_report(world, report, now),
            FromSession::Broker { world, notice } => {
                if let Some(notice) = self.partners.handle(world, notice, &mut self.control, now) {
                    self.launch.notify(notice);
                }
            }
            FromSession::HostIds(_) => self.spawns.handle_reach_answer(message),
            FromSession::QueryReply { .. } => self.spawns.handle_query_reply(&message),
            FromSession::Changed(host, state) => {
                let name = self.control.worlds().name_if_in_use(host);
                self.launch.note_host_change(host, name, &state);
                self.spawns.handle_host_change(host, &state);
                self.control.handle_host_change(host, state, now);
            }
            FromSession::Terminate(signal) => {
                // A shell starts a background job with SIGINT ignored, and the ranks inherit that.
                let is_ignored = self.launch.job.ignored_signals().contains(&signal);
                let signal = if is_ignored { libc::SIGTERM } else { signal };
                self.control.terminate(signal, None, now);
            }
            // The rest are notices, which the inbox passes on, or concern only the pipeline.
            _ => {}
        }
    }

    fn handle_report(&mut self, world: u32, report: Report, now: Duration) {
        if world == 0 {
            self.startup.observe(&report);
            if let Some(panes) = &mut self.panes
                && let Err(failure) =
                    panes.observe(self.launch, &self.control.worlds()[0].spec, &report)
            {
                self.control.fail(failure, now);
            }
        }
        match report {
            Report::Output {
                rank,
                stream,
                bytes,
            } => {
                let spec = &self.control.worlds()[world].spec;
                self.delivery
                    .deliver(self.launch, spec, world, rank, stream, bytes);
            }
            Report::Proxy(host, processes) => {
                self.launch.lost_hosts.proxies.insert(host, processes);
            }
            Report::StdinTaken(host) => self
                .feed
                .iter_mut()
                .for_each(|feed| feed.handle_taken(host)),
            Report::StdinClosed(host) => drop(self.feed.take_if(|feed| !feed.handle_closed(host))),
            Report::Dynamic(host, request) => {
                let worlds = self.control.worlds();
                if let Some(spawn) = SpawnRequest::from_report(world, host, *request) {
                    let result = self.spawns.begin(spawn, self.launch, worlds);
                    self.fail_if_spawn_failed(result);
                }
            }
            Report::Started(..) => {
                self.hosts_starting -= usize::from(world == 0);
                if self.hosts_starting == 0 {
                    self.faults.start();
                }
                self.control.handle_report(world, report, now);
                if let Some(requester) = self.spawns.handle_started(world) {
                    let name = self.control.worlds()[world].spec.world.name.clone();
                    self.send(requester.world, None, requester.answer(world, name));
                }
            }
            Report::RanksEnded | Report::Done => {
                if report == Report::Done {
                    self.delivery.handle_done(self.launch, world);
                }
                self.control.handle_report(world, report, now);
                self.delivery.close_finished(self.control.worlds());
            }
            report => self.control.handle_report(world, report, now),
        }
    }
}
