//! The task that owns a session's state. It passes messages between the tree's root node and the
//! launches, and keeps the tables of launches, hosts and slots up to date.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::SystemTime;

use rankrun_process::clock::Clock;
use rankrun_process::handoff::HandoffSender;
use rankrun_tree::node::{Connector, Node};
use rankrun_tree::protocol::{
    Down, HostId, LinkFailure, Order, QueryId, QueryReply, Report, Up, WorldId,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use super::broker::{BrokerAction, RequestBroker};
use super::host_table::HostTable;
use super::launch_log::LaunchLog;
use super::launch_table::LaunchTable;
use super::pool_hosts::PoolHosts;
use super::slots::Slots;
use super::{FromSession, HostState, ToSession};
use crate::{Event, Notice, PoolSummary};

/// The fan-out of a pool's root, in place of the default. It is wide because the loss of a host
/// also ends the jobs on the hosts below it.
const SHARED_FAN_OUT: u32 = 512;
const DEFAULT_FAN_OUT: u32 = 32;

/// What a session's handles and clients send to its dispatcher. A `Sender<()>` is dropped when the
/// call is complete.
#[derive(Debug)]
pub(crate) enum SessionCall {
    /// A new launch: its number, and where its messages go.
    Connect(u32, UnboundedSender<FromSession>),
    Message(u32, ToSession),
    Disconnect(u32),
    /// See [`Session::share`](super::Session::share).
    Share(Arc<PoolHosts>, UnboundedSender<Event>),
    /// Count a pool's launches from now on.
    Log(Box<LaunchLog>),
    Summary(oneshot::Sender<PoolSummary>),
    /// End every launch on this signal. The reply counts those that run or wait for slots.
    Terminate(i32, oneshot::Sender<usize>),
    /// Refuse new launches.
    Close,
    /// Completes when no launch is left.
    WhenIdle(oneshot::Sender<()>),
    /// Stop the ranks of every launch.
    Suspend(oneshot::Sender<()>),
    Resume,
    ShutDown(oneshot::Sender<()>),
}

pub(super) struct Dispatcher<C: Connector> {
    root: Node<C>,
    handoff: Option<HandoffSender>,
    hosts: HostTable,
    /// A `Reach` that waits until the links of evicted hosts have closed.
    held_reach: Option<(u32, ToSession)>,
    /// In a pool: its hosts, and where its owner hears of lost ones.
    shared: Option<(Arc<PoolHosts>, UnboundedSender<Event>)>,
    slots: Slots,
    launches: LaunchTable,
    broker: RequestBroker,
    clock: Clock,
    /// `None` unless the session is a pool's.
    log: Option<Box<LaunchLog>>,
    /// Whether new launches are refused.
    is_closed: bool,
    /// When the owner last told the launches to end, and with which signal.
    terminated: Option<(SystemTime, i32)>,
    /// Whether a launch has told the user that launches wait for slots.
    announced_waiting: bool,
    idle_waiters: Vec<oneshot::Sender<()>>,
    /// The worlds that have yet to obey the owner's order to stop, and who waits for that.
    stopping: Option<(HashSet<WorldId>, oneshot::Sender<()>)>,
    /// Whether no daemon may outlive the session: it is a pool's, or a launch has failed.
    sweep: bool,
}

impl<C: Connector> Dispatcher<C> {
    pub(super) async fn run(
        connector: C,
        handoff: Option<HandoffSender>,
        is_shared: bool,
        mut calls: UnboundedReceiver<SessionCall>,
    ) {
        let fan_out = match connector.settings().fan_out {
            DEFAULT_FAN_OUT if is_shared => SHARED_FAN_OUT,
            fan_out => fan_out,
        };
        let mut this = Self {
            root: Node::root(connector),
            handoff,
            hosts: HostTable::new(fan_out),
            held_reach: None,
            shared: None,
            slots: Slots::default(),
            launches: LaunchTable::default(),
            broker: RequestBroker::new(is_shared),
            clock: Clock::default(),
            log: None,
            is_closed: false,
            terminated: None,
            announced_waiting: false,
            idle_waiters: Vec::new(),
            stopping: None,
            sweep: is_shared,
        };
        let waiter = loop {
            tokio::select! {
                call = calls.recv() => match call {
                    Some(SessionCall::ShutDown(waiter)) => break Some(waiter),
                    Some(call) => this.handle_call(call),
                    None => break None,
                },
                () = this.root.handle_next() => {}
                () = this.clock.reach(this.broker.deadline()) => {
                    this.broker.handle_time(this.clock.now());
                }
            }
            this.exchange_with_root();
            while let Some((launch, answer)) = this.slots.poll_answer() {
                if let Some(log) = &mut this.log {
                    log.handle_slot_answer(launch, &answer);
                }
                this.launches.reply(launch, FromSession::SlotAnswer(answer));
            }
            this.stopping.take_if(|(worlds, _)| worlds.is_empty());
            if this.launches.is_empty() {
                this.idle_waiters.clear();
            }
        };
        let sweep = this.sweep || this.launches.is_busy();
        this.root.shut_down(sweep).await;
        drop(waiter);
    }

    /// Gives the root what the host table and the broker have decided, and handles what the root has
    /// to report.
    fn exchange_with_root(&mut self) {
        loop {
            if let Some(down) = self.hosts.poll_down() {
                self.root.handle_down(down);
            } else if let Some(action) = self.broker.poll_action() {
                match action {
                    BrokerAction::Order(down) => self.root.handle_down(down),
                    BrokerAction::Tell(WorldId { launch, world }, notice) => {
                        self.launches
                            .reply(launch, FromSession::Broker { world, notice });
                    }
                }
            } else if let Some(up) = self.root.poll_up() {
                self.handle_up(up);
            } else {
                return;
            }
        }
    }

    fn handle_call(&mut self, call: SessionCall) {
        match call {
            SessionCall::Connect(..) if self.is_closed => {}
            SessionCall::Connect(number, replies) => {
                self.launches.connect(number, replies);
                self.hosts.newest_launch = number;
            }
            SessionCall::Message(launch, message) => self.handle_message(launch, message),
            SessionCall::Disconnect(launch) => {
                if let Some(log) = &mut self.log {
                    log.handle_disconnect(launch);
                }
                for message in self.launches.disconnect(launch) {
                    // A world or a health command that is cut short may leave processes behind.
                    self.sweep = true;
                    self.root.handle_down(message);
                }
                self.release_if_gone(launch);
            }
            SessionCall::Share(pool_hosts, events) => {
                self.slots =
                    Slots::new(pool_hosts.hosts.iter().map(|(&id, host)| (id, host.slots)));
                self.shared = Some((pool_hosts, events));
            }
            SessionCall::Terminate(signal, count) => {
                let is_waiting = |launch| self.slots.is_waiting(launch);
                let _ = count.send(self.launches.count_active(is_waiting));
                self.launches.broadcast(&FromSession::Terminate(signal));
                self.terminated = Some((SystemTime::now(), signal));
            }
            SessionCall::Log(log) => self.log = Some(log),
            SessionCall::Summary(reply) => {
                _ = self.log.as_ref().map(|log| reply.send(log.summary()))
            }
            SessionCall::Close => self.is_closed = true,
            SessionCall::WhenIdle(waiter) => self.idle_waiters.push(waiter),
            SessionCall::Suspend(waiter) => {
                self.root.handle_down(Down::Suspended(true));
                let worlds = self.order_all(&Order::Stop);
                self.stopping = Some((worlds, waiter));
            }
            SessionCall::Resume => {
                self.root.handle_down(Down::Suspended(false));
                self.order_all(&Order::Signal(libc::SIGCONT));
            }
            SessionCall::ShutDown(_) => {}
        }
    }

    fn handle_message(&mut self, number: u32, message: ToSession) {
        let Some(launch) = self.launches.get_mut(number) else {
            return;
        };
        if let Some(log) = &mut self.log {
            log.observe(number, &message);
        }
        match message {
            ToSession::Name(_) | ToSession::Result { .. } => {}
            ToSession::Arrived(arrived) => {
                if let Some((_, signal)) = self.terminated.filter(|(when, _)| arrived < *when) {
                    self.launches.reply(number, FromSession::Terminate(signal));
                }
            }
            ToSession::Evict(_) if self.shared.is_some() => {}
            ToSession::Evict(hosts) => self.hosts.evict(hosts),
            ToSession::Reconnect => self.hosts.restart_cut_off(),
            ToSession::Reach(_) | ToSession::ReachAgain(_) if self.hosts.is_evicting() => {
                self.held_reach = Some((number, message));
            }
            ToSession::Reach(hosts) => {
                let pool_hosts = self.shared.as_ref().map(|(pool_hosts, _)| &**pool_hosts);
                let named = self.hosts.resolve(number, hosts, pool_hosts);
                self.launches.reply(number, FromSession::HostIds(named));
            }
            ToSession::ReachAgain(hosts) => {
                let pool_hosts = self.shared.as_ref().map(|(pool_hosts, _)| &**pool_hosts);
                let named = self.hosts.resolve_again(hosts, pool_hosts);
                self.launches.reply(number, FromSession::HostIds(named));
            }
            ToSession::SlotRequest(request) => self.slots.request(number, request),
            ToSession::WaitedLong => {
                if self.slots.is_waiting(number)
                    && !std::mem::replace(&mut self.announced_waiting, true)
                {
                    self.launches.reply(number, FromSession::AnnounceWait);
                }
            }
            ToSession::PassStdin(stdin) => launch.stdin = stdin,
            // The pool's other launches go on, and still need the link timeout.
            ToSession::Suspended(_) if self.shared.is_some() => {}
            ToSession::Suspended(suspended) => self.root.handle_down(Down::Suspended(suspended)),
            ToSession::Query { id, hosts, query } => {
                launch.open_queries.insert(id);
                let id = QueryId {
                    launch: number,
                    number: id,
                };
                self.root.handle_down(Down::Query { id, hosts, query });
            }
            ToSession::Piece { id, piece } => {
                let id = QueryId {
                    launch: number,
                    number: id,
                };
                self.root.handle_down(Down::Piece(id, piece));
            }
            ToSession::Narrow(_) if self.shared.is_some() => {}
            ToSession::Narrow(fan_out) => self.hosts.narrow(fan_out),
            ToSession::RanksFailed(failed) => self.broker.handle_failure(failed),
            ToSession::Order { world, to, order } => {
                let world_id = WorldId {
                    launch: number,
                    world,
                };
                match &order {
                    Order::Start { spec, .. } => {
                        self.broker.handle_start(world_id, spec.clone());
                        launch.open_worlds.insert(world);
                        if let (Some(stdin), Some(handoff)) = (launch.stdin.take(), &self.handoff) {
                            // If this fails, the proxy misses the descriptor and says so.
                            let _ = handoff.send(number, stdin.as_fd());
                        }
                    }
                    Order::End(ending) => self.sweep |= !ending.spare_daemons,
                    _ => {}
                }
                self.root.handle_down(Down::Order {
                    world_id,
                    to,
                    order,
                });
            }
        }
    }

    fn release_if_gone(&mut self, number: u32) {
        if self.launches.remove_if_gone(number) {
            self.slots.release(number);
            if let Some(log) = &mut self.log {
                log.handle_release(number);
            }
        }
    }

    fn handle_up(&mut self, message: Up) {
        match message {
            Up::Report { world_id, report } => self.handle_report(world_id, report),
            Up::QueryReply {
                id: QueryId { launch, number },
                reply,
            } => {
                if let (QueryReply::Done, Some(state)) = (&reply, self.launches.get_mut(launch)) {
                    state.open_queries.remove(&number);
                }
                self.launches
                    .reply(launch, FromSession::QueryReply { id: number, reply });
            }
            Up::Joined(host) => self.change(host, HostState::Up),
            Up::Unreachable {
                host,
                behind,
                cause,
            } => {
                if !self.hosts.retry_from_root(host, behind, &cause) {
                    self.change(host, HostState::Unreachable(cause));
                }
            }
            Up::Lost {
                host,
                behind,
                cause,
            } => self.handle_loss(host, behind, cause),
            Up::FellBack {
                host,
                cause,
                attached,
            } => {
                let host = self.hosts.name_of(host);
                let message = FromSession::FellBack {
                    host,
                    cause,
                    attached,
                };
                self.launches.broadcast(&message);
            }
            Up::NoStep(cause) => self.launches.broadcast(&FromSession::NoStep(cause)),
            Up::Listening { .. } | Up::Redirected(_) | Up::Ping => {}
        }
    }

    fn handle_report(&mut self, world_id: WorldId, report: Report) {
        let Some(report) = self
            .broker
            .handle_report(world_id, report, self.clock.now())
        else {
            return;
        };
        let is_done = matches!(report, Report::Done);
        if let Some((worlds, _)) = &mut self.stopping
            && (is_done || matches!(report, Report::Stopped))
        {
            worlds.remove(&world_id);
        }
        self.launches.reply(
            world_id.launch,
            FromSession::Report {
                world: world_id.world,
                report,
            },
        );
        if is_done && let Some(launch) = self.launches.get_mut(world_id.launch) {
            launch.open_worlds.remove(&world_id.world);
            self.release_if_gone(world_id.launch);
        }
    }

    fn handle_loss(&mut self, host: HostId, behind: Vec<HostId>, cause: LinkFailure) {
        let name = self.hosts.name_of(host);
        let state = HostState::Lost(name.clone(), cause.clone());
        for &id in [host].iter().chain(&behind) {
            self.change(id, state.clone());
        }
        self.hosts
            .restart_behind(host, behind, self.shared.is_some());
        if let Some((_, events)) = &self.shared {
            let _ = events.send(Event::Notice(Notice::PoolLostHost { host: name, cause }));
        }

        if let Some((launch, reach)) = self.held_reach.take() {
            self.handle_message(launch, reach);
        }
    }

    fn change(&mut self, host: HostId, state: HostState) {
        self.launches
            .broadcast(&FromSession::Changed(host, state.clone()));
        self.slots.set_up(host, state == HostState::Up);
        self.hosts.set_state(host, state);
    }

    /// Sends `order` to every open world, and returns those.
    fn order_all(&mut self, order: &Order) -> HashSet<WorldId> {
        let worlds = self.launches.open_worlds();
        for &world_id in &worlds {
            self.root.handle_down(Down::Order {
                world_id,
                to: None,
                order: order.clone(),
            });
        }
        worlds
    }
}
