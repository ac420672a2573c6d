//! One world on this host: the task that starts its ranks, serves them and cleans up after them.
//!
//! It carries out the launcher's [`Order`]s and sends [`Report`]s; only the launcher decides how a
//! world ends. Its last report is [`Report::Done`], once no process of the world is left here and
//! all output is sent.
//!
//! [`prepare`] has the steps before the first rank starts. After that, [`World::serve`] passes each
//! event to [`orders`], [`rank_events`], [`wireup`], [`survey`] or [`ending`]. They reach
//! the ranks only through [`Ranks`], so the launcher's simulation runs the same code.
#![forbid(unsafe_code)]

mod ending;
mod interface;
mod orders;
mod panes;
mod prepare;
mod processes;
mod rank_events;
mod ranks;
mod survey;
mod table;
mod wireup;

use std::collections::HashMap;
use std::sync::Arc;

use nix::sys::signal::Signal;
use rankrun_pinning::CpuClaim;
use rankrun_pmi::{LocalRank, Server};
use rankrun_process::clock;
use rankrun_tree::protocol::{HostError, Order, Report, WorldSpec};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use self::ending::Teardown;
use self::prepare::Prepared;
pub(crate) use self::prepare::plan_only;
pub(crate) use self::processes::Processes;
use self::rank_events::Startup;
pub use self::ranks::{Ranks, Setup};
pub use self::table::Worlds;
use crate::diagnose::monitor::{IdleTimer, RankMonitor};
use crate::output::Outputs;
use crate::pmix::{PmixService, PmixWorld};
use crate::ranks::local_ranks::LocalRanks;
use crate::ranks::signal_witness::SignalWitness;
use crate::ranks::start::RankEvent;
use crate::ranks::stdin;
use crate::reporter::ReportSender;

/// What the host gives a world to start from.
struct Start {
    spec: Arc<WorldSpec>,
    reporter: ReportSender,
    pmix: Arc<PmixService>,
    on_launchers_host: bool,
    /// Whether the host is in a scheduler's allocation.
    is_allocated: bool,
}

/// Runs a world to its end.
async fn run<R: Ranks>(
    mut start: Start,
    mut orders: UnboundedReceiver<Order>,
    start_ranks: impl FnOnce(Setup<'_, R::Pipe>) -> Result<R, HostError>,
) {
    let reporter = start.reporter.clone();
    if start.spec.restarts.limit > 0 {
        let processes = crate::predecessor::own_processes().map(Box::new);
        reporter.send(Report::Proxy(reporter.host, processes));
    }
    let is_staged = R::ARE_PROCESSES && start.spec.staged.is_some();
    let prepared = prepare::run(&mut start, is_staged, &mut orders)
        .await
        .transpose();
    match prepared.map(|prepared| World::start(start, prepared?, start_ranks)) {
        Some(Ok(mut world)) => world.serve(&mut orders).await,
        Some(Err(host_error)) => reporter.host_error(host_error),
        None => {}
    }
    if is_staged && let Some(folder) = crate::staging::folder_with_new_files().await {
        reporter.send(Report::WroteAmongCopies(reporter.host, folder.into()));
    }
    reporter.send(Report::Done);
}

/// The stage that a world has reached on this host. It only moves forward.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Some rank is running or still to start.
    Running,
    /// The ranks have exited, but processes that they started may still run.
    Orphans,
    /// Only output is left.
    Draining,
}

struct World<R: Ranks> {
    reporter: ReportSender,
    has_reported_error: bool,
    stage: Stage,

    ranks: R,
    local_ranks: LocalRanks,
    /// `None` once every rank has started or been cancelled.
    startup: Option<Startup>,
    rank_events: UnboundedReceiver<RankEvent<R::Pipe>>,
    /// How many ranks have started and not yet exited.
    running: usize,
    /// A stop or termination signal in force, which a rank that starts late must get too.
    standing_signal: Option<Signal>,
    witness: SignalWitness,

    outputs: Outputs<R::Pipe>,
    stdin: UnboundedSender<stdin::Piece>,
    /// By rank.
    panes: HashMap<u32, panes::Pane>,
    /// `None` only in the simulation.
    pmix: Option<PmixWorld>,
    /// For PMI and PMIx, whether the launcher has been told that ranks here use it.
    announced: [bool; 2],
    monitor: RankMonitor,
    idle: IdleTimer,
    /// Background tasks, which are aborted when the world ends.
    tasks: JoinSet<()>,

    teardown: Teardown,
    /// Keeps the user's other launches off the ranks' cores.
    _cpu_claim: CpuClaim,
}

impl<R: Ranks> World<R> {
    /// Opens the PMI and PMIx servers, and begins to start the ranks.
    fn start(
        start: Start,
        prepared: Prepared<R::Pipe>,
        start_ranks: impl FnOnce(Setup<'_, R::Pipe>) -> Result<R, HostError>,
    ) -> Result<Self, HostError> {
        let Start { spec, reporter, .. } = start;
        let Prepared {
            local_ranks, plan, ..
        } = prepared;
        let (number, cpus) = (reporter.world_number(), wireup::cpus(&local_ranks, &plan));
        let pmix = R::ARE_PROCESSES
            .then(|| PmixWorld::open(start.pmix, number, &spec, local_ranks.host as u32, cpus));
        let clients = local_ranks.ranks.iter().map(|rank| LocalRank {
            rank: rank.number,
            appnum: rank.program,
        });
        let idle = IdleTimer::new(reporter.clone(), spec.stdio.idle_timeout);
        let standing_signal = spec.starts_stopped.then_some(Signal::SIGSTOP);
        let (events, rank_events) = unbounded_channel();
        let ranks = start_ranks(Setup {
            server: Server::new(spec.world.clone(), clients.collect()),
            spec: spec.clone(),
            events,
            local_ranks: &local_ranks,
            environments: prepared.environments,
            plan,
            pmix: pmix.as_ref(),
        })?;
        let (stdin, stdin_inbox) = unbounded_channel();
        let mut world = Self {
            has_reported_error: false,
            stage: Stage::Running,
            startup: Some(Startup::new(spec, local_ranks.ranks.len(), stdin_inbox)),
            ranks,
            local_ranks,
            rank_events,
            running: 0,
            standing_signal,
            witness: SignalWitness::default(),
            outputs: prepared.outputs,
            stdin,
            panes: HashMap::new(),
            pmix,
            announced: [false; 2],
            monitor: RankMonitor::new(reporter.clone(), R::ARE_PROCESSES),
            idle,
            tasks: JoinSet::new(),
            teardown: Teardown::default(),
            _cpu_claim: prepared.cpu_claim,
            reporter,
        };
        if start.is_allocated {
            world.tasks.spawn(world.witness.clone().watch());
        }
        for order in prepared.deferred_orders {
            let result = world.handle_order(order);
            world.report_error(result);
        }
        Ok(world)
    }

    /// The event loop. It ends when the output is drained, or the host drops the orders' sender.
    async fn serve(&mut self, orders: &mut UnboundedReceiver<Order>) {
        while !(self.stage == Stage::Draining && self.outputs.drain()) {
            let pmix_event = async { Some(self.pmix.as_mut()?.next().await) };
            let (result, was_bulk) = tokio::select! {
                order = orders.recv() => match order {
                    Some(order) => (self.handle_order(order), false),
                    None => return,
                },
                Some(event) = self.rank_events.recv() => (self.handle_rank_event(event), false),
                served = self.ranks.serve_pmi() => (served, true),
                Some(event) = pmix_event => (self.handle_pmix_event(event), false),
                ready = self.outputs.ready() => (self.outputs.serve(ready), true),
                () = self.monitor.sample_due() => (self.sample_ranks(), false),
                () = clock::at(self.idle.next_tick) => (self.count_idle_time(), false),
                () = clock::at(self.teardown.next_poll) => (self.poll_processes(), false),
            };
            self.forward_pmi_events();
            self.report_error(result);
            if self.stage == Stage::Draining {
                self.close_pmix().await;
            }
            if was_bulk {
                // A busy rank's descriptors are always ready, and would starve the links' tasks.
                tokio::task::yield_now().await;
            }
        }
    }

    fn signal_ranks(&mut self, signal: Signal) {
        for pid in self.local_ranks.pids() {
            self.ranks.signal(pid, signal);
        }
    }

    /// Reports the world's first error on this host. Later ones are only its consequences.
    fn report_error(&mut self, result: Result<(), HostError>) {
        if let Err(host_error) = result
            && !std::mem::replace(&mut self.has_reported_error, true)
        {
            self.reporter.host_error(host_error);
        }
    }
}
