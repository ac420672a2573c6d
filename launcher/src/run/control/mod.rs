//! Decides how a launch proceeds and ends. No I/O: reports and the time go in, and orders and
//! events come out.
//!
//! A launch only moves forward through its [`Stage`]s. Each stage after the first has a deadline or
//! a report that must come, so a launch that has begun to end does end. Its exit status is that of
//! its first failure.

mod bindings;
mod ending;
mod idle;
mod signals;
mod stacks;
mod tolerance;
mod watch;
mod wireup;
mod worlds;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rankrun_tree::protocol::dynamic::FailedRanks;
use rankrun_tree::protocol::{Ending, FailureHint, FencePiece, HostId, Order, Report, WorldSpec};

pub(crate) use self::signals::Recipient;
use self::tolerance::Tolerated;
use self::watch::Watch;
pub use self::wireup::MAX_FENCE_BYTES;
pub(crate) use self::worlds::Worlds;
use crate::report::outcome::causes::FailureLog;
use crate::{Event, Failure, Notice, Outcome, RankExit};

/// The job's settings that decide when a launch ends or counts as stalled.
#[derive(Default)]
pub(crate) struct ControlRules {
    pub(crate) grace: Duration,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
    /// Whether the ranks' stacks are taken before SIGTERM ends them.
    pub(crate) stacks: bool,
    pub(crate) abort_on_failure: Option<bool>,
    pub(crate) allows_no_finalize: bool,
    /// How long a start-up fence may last before it is reported.
    pub(crate) stall_timeout: Option<Duration>,
    /// The caller's variables that the ranks did not get, which such a report names.
    pub(crate) withheld: Vec<String>,
}

/// What [`Control`] wants its caller to do.
#[derive(Debug)]
pub(crate) enum ControlAction {
    /// Send an order to one host of a world, or to all of them.
    Order {
        world: u32,
        to: Option<HostId>,
        order: Order,
    },
    /// Pass an event to the launch's owner.
    Event(Event),
    /// The launch goes on without these ranks, so the others must be told.
    RanksFailed(FailedRanks),
    /// Every rank has obeyed [`Control::stop`].
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Running,
    /// A rank died of SIGTERM, SIGINT or SIGHUP. The others are killed at this time, unless the
    /// launcher gets such a signal first.
    KillPending(Duration),
    /// The ranks were sent this signal, and are killed at this time.
    Terminating(i32, Duration),
    /// The ranks have ended by themselves. What they left running is killed at this time.
    Finishing(Duration),
    /// The hosts have been ordered to kill every process.
    Killing,
}

/// The state machine of one launch, from the start of its first world.
pub(crate) struct Control {
    rules: ControlRules,
    worlds: Worlds,
    stage: Stage,
    was_told_to_end: bool,
    /// The signals and requests to end. One that came after another cause is not among the causes.
    pub(super) end_requests: Vec<Failure>,
    causes: FailureLog,
    tolerated: Tolerated,
    exits: Vec<RankExit>,
    /// The hosts on which leftover processes had to be killed, and those processes' names.
    leftover_hosts: Vec<String>,
    leftover_names: Vec<String>,
    has_reported_closed_socket: bool,
    /// The hosts that stopped waiting for writes to their output files.
    hung_files: Vec<String>,
    /// The folders of staged copies in which ranks wrote, each with its hosts.
    written: std::collections::BTreeMap<std::path::PathBuf, Vec<String>>,
    /// Orders to signal the ranks, each with the time at which it is sent.
    held_signals: Vec<signals::HeldSignal>,
    watch: Watch,
    idle: idle::IdleWatch,
    tracing: stacks::Tracing,
    actions: VecDeque<ControlAction>,
}

impl Control {
    pub(crate) fn new(rules: ControlRules) -> Self {
        Self {
            watch: Watch::new(&rules),
            rules,
            worlds: Worlds::default(),
            stage: Stage::Running,
            was_told_to_end: false,
            end_requests: Vec::new(),
            causes: FailureLog::default(),
            tolerated: Tolerated::default(),
            exits: Vec::new(),
            leftover_hosts: Vec::new(),
            leftover_names: Vec::new(),
            has_reported_closed_socket: false,
            hung_files: Vec::new(),
            written: Default::default(),
            held_signals: Vec::new(),
            idle: Default::default(),
            tracing: Default::default(),
            actions: VecDeque::new(),
        }
    }

    pub(crate) fn poll_action(&mut self) -> Option<ControlAction> {
        // The final survey must reach the hosts before the signal that ends their ranks.
        self.watch
            .actions
            .pop_front()
            .or_else(|| self.actions.pop_front())
    }

    /// When [`handle_time`](Self::handle_time) must next be called.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let stage = match self.stage {
            Stage::Running => self.rules.time_limit,
            Stage::Finishing(due) => {
                Some(self.rules.time_limit.map_or(due, |limit| limit.min(due)))
            }
            Stage::KillPending(due) | Stage::Terminating(_, due) => Some(due),
            // Unread output can keep the launch open, so the time limit still applies.
            Stage::Killing => self.rules.time_limit.filter(|_| !self.was_told_to_end),
        };
        [stage, self.causes.due(), self.watch.deadline(&self.worlds)]
            .into_iter()
            .flatten()
            .chain(self.idle_deadline())
            .chain(self.held_signals.iter().map(|held| held.due))
            .min()
    }

    /// Whether every host has reported the end of every world.
    pub(crate) fn is_done(&self) -> bool {
        self.worlds.open().next().is_none()
    }

    pub(crate) fn worlds(&self) -> &Worlds {
        &self.worlds
    }

    /// Whether a signal, the time limit, the idle timeout or the owner has asked the launch to end.
    pub(crate) fn was_told_to_end(&self) -> bool {
        self.was_told_to_end
    }

    /// Starts one more world, and returns its number.
    pub(crate) fn start_world(&mut self, spec: WorldSpec) -> u32 {
        let spec = Arc::new(spec);
        let mut hosts: Vec<_> = spec.host_ids().collect();
        hosts.sort_unstable();
        tracing::info!(
            ranks = spec.world.size,
            hosts = hosts.len(),
            "starting ranks"
        );
        let number = self.worlds.add(spec.clone());
        self.order(number, Order::start(hosts.into(), spec));
        number
    }

    /// Whether nothing has begun to end the launch.
    pub(crate) fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    /// The events that have not been reported yet, and the outcome.
    pub(crate) fn finish(mut self) -> (Vec<Event>, Outcome) {
        let mut events: Vec<_> = self
            .causes
            .take_unreported(false)
            .iter()
            .cloned()
            .map(Event::Failed)
            .collect();
        let (hosts, mut names) = (self.leftover_hosts, self.leftover_names);
        names.sort_unstable();
        names.dedup();
        if !names.is_empty() {
            events.push(Event::Notice(Notice::LeftoversKilled { hosts, names }));
        }
        if !self.written.is_empty() {
            events.push(Event::Notice(Notice::WroteAmongCopies(self.written)));
        }
        if !self.hung_files.is_empty() {
            events.push(Event::Notice(Notice::OutputFilesHung(self.hung_files)));
        }
        let failures = self.causes.into_failures();
        (
            events,
            Outcome {
                failures,
                exits: self.exits,
                ..Outcome::default()
            },
        )
    }

    /// Sends every rank a signal at once.
    pub(crate) fn signal(&mut self, signal: i32) {
        self.order_all(&Order::Signal(signal));
    }

    /// Stops every rank. [`ControlAction::Stopped`] follows once all hosts have confirmed it.
    pub(crate) fn stop(&mut self) {
        self.worlds
            .iter_mut()
            .for_each(|(_, world)| world.is_stopping = !world.is_done);
        self.order_all(&Order::Stop);
        self.check_stopped();
    }

    pub(crate) fn handle_time(&mut self, now: Duration) {
        self.watch.handle_time(&mut self.worlds, now);
        self.proceed_once_traced(now);
        self.release_signals(now);
        let limit = self.rules.time_limit.filter(|&limit| limit <= now);
        match (self.stage, limit) {
            (Stage::Running | Stage::Finishing(_) | Stage::Killing, Some(limit))
                if !self.was_told_to_end =>
            {
                self.end_gracefully(
                    Failure::TimeLimit(limit),
                    libc::SIGTERM,
                    Duration::ZERO,
                    now,
                );
            }
            (Stage::KillPending(due) | Stage::Terminating(_, due), _) if due <= now => {
                self.trace_and_kill(now)
            }
            (Stage::Finishing(due), _) if due <= now => {
                self.kill(Ending {
                    spare_daemons: self.causes.is_empty(),
                    ..Ending::KILL
                });
            }
            _ => self.end_if_idle(now),
        }
        if self.causes.due().is_some_and(|due| due <= now) {
            let failures = self
                .causes
                .take_unreported(self.stage == Stage::Running)
                .iter()
                .cloned();
            self.actions
                .extend(failures.map(|failure| ControlAction::Event(Event::Failed(failure))));
        }
    }

    pub(crate) fn handle_report(&mut self, number: u32, report: Report, now: Duration) {
        self.watch.observe(&mut self.worlds, number, &report, now);
        self.observe_activity(number, &report, now);
        self.proceed_once_traced(now);
        let Some(world) = self.worlds.get_mut(number) else {
            return;
        };
        let is_running = self.stage == Stage::Running;
        match report {
            Report::Bound(host, masks) => {
                let event = world.bindings.handle_masks(&world.spec, host, masks);
                self.actions.extend(event.map(ControlAction::Event));
            }
            Report::Prepared(host, plan) => {
                let notice = world.bindings.handle_plan(&world.spec, host, *plan);
                self.actions.extend(notice.map(ControlAction::Event));
                if world.spec.hold && world.bindings.all_prepared(&world.spec) && is_running {
                    self.order(number, Order::Go);
                }
            }
            Report::Started(host, ranks, files) => {
                let events = world.start_events(number, host, ranks, files);
                self.actions.extend(events.map(ControlAction::Event));
            }
            Report::HostError(host, host_error) => {
                let hosts = vec![world.host_name(host).to_string()];
                self.fail(Failure::Host { hosts, host_error }, now);
            }
            Report::UsesPmi => {
                world.wireup.uses_pmi = true;
                let missed = world.wireup.first_failure_before_init.take();
                self.fail_for_missing_rank(missed, now);
            }
            Report::Speaks(protocol, rank) => {
                if let Err(failure) = world.wireup.note_protocol(protocol, rank) {
                    self.fail(failure, now);
                }
            }
            Report::FenceEntered => {
                let wireup = &mut world.wireup;
                wireup.is_waiting = true;
                let missed = wireup
                    .first_failure_before_init
                    .take()
                    .or(wireup.first_exit.take());
                self.fail_for_missing_rank(missed, now);
            }
            Report::Fence(piece) => self.handle_fence(number, piece, now),
            Report::Abort {
                host,
                rank,
                code,
                message,
            } if is_running => {
                let host = world.host_name(host).to_string();
                self.fail(
                    Failure::Aborted {
                        world: number,
                        rank,
                        host,
                        code,
                        message,
                    },
                    now,
                );
            }
            Report::Exited(host, end) => self.handle_exit(number, host, end, now),
            Report::FailureHint(host, rank, FailureHint::PmiSocketClosed) => {
                let notice = Notice::PmiSocketClosed {
                    rank,
                    host: world.host_name(host).to_string(),
                };
                if !std::mem::replace(&mut self.has_reported_closed_socket, true) {
                    self.actions
                        .push_back(ControlAction::Event(Event::Notice(notice)));
                }
            }
            Report::FailureHint(_, rank, hint) => self.causes.add_hint(number, rank, hint),
            Report::Signalled(host, signal @ (libc::SIGUSR1 | libc::SIGUSR2)) => self
                .handle_proxy_signal(
                    signal,
                    Recipient::Proxy {
                        host,
                        world: number,
                    },
                    now,
                ),
            Report::Signalled(host, signal)
                if !world.spec.inheritance.ignored_signals.contains(&signal) =>
            {
                let host = world.host_name(host).to_string();
                self.terminate(signal, Some(host), now);
            }
            Report::LeftoversKilled(host, names) if !names.is_empty() => {
                self.leftover_hosts.push(world.host_name(host).to_string());
                self.leftover_names.extend(names);
            }
            Report::WroteAmongCopies(host, folder) => {
                let hosts = self.written.entry(folder.into()).or_default();
                hosts.push(world.host_name(host).to_string());
            }
            Report::FilesHung(host) => self.hung_files.push(world.host_name(host).to_string()),
            Report::Stopped => {
                world.is_stopping = false;
                self.check_stopped();
            }
            Report::RanksEnded => {
                self.worlds.note_ranks_ended(number);
                self.check_ranks_ended(now);
            }
            Report::Done => {
                world.is_done = true;
                for report in Report::IMPLIED_BY_DONE {
                    self.handle_report(number, report, now);
                }
            }
            _ => {}
        }
    }

    /// Collects the data of a fence, and sends all of it down once the last piece has come.
    fn handle_fence(&mut self, number: u32, piece: FencePiece, now: Duration) {
        let wireup = &mut self.worlds[number].wireup;
        wireup.fence_bytes += piece.data.len();
        if wireup.fence_bytes > MAX_FENCE_BYTES {
            wireup.fence.clear();
            let error = format!(
                "the ranks put more than the limit of {} MiB",
                MAX_FENCE_BYTES >> 20
            );
            return self.fail(
                Failure::System {
                    action: "complete a fence".into(),
                    error,
                },
                now,
            );
        }
        wireup
            .fence
            .extend(Some(piece.data).filter(|data| !data.is_empty()));
        if piece.last {
            (wireup.is_waiting, wireup.fence_bytes) = (false, 0);
            for piece in FencePiece::from_chunks(std::mem::take(&mut wireup.fence)) {
                self.order(number, Order::Fence(piece));
            }
        }
    }

    fn check_stopped(&mut self) {
        if !self.worlds.iter().any(|(_, world)| world.is_stopping) {
            self.actions.push_back(ControlAction::Stopped);
        }
    }

    fn order(&mut self, world: u32, order: Order) {
        self.actions.push_back(ControlAction::Order {
            world,
            to: None,
            order,
        });
    }

    fn order_all(&mut self, order: &Order) {
        for world in self.worlds.open().collect::<Vec<_>>() {
            self.order(world, order.clone());
        }
    }
}
