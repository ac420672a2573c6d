//! The parent of the tree's root: it knows the hosts, and connects each launch to its jobs.
//!
//! A host that an inner proxy cannot start is tried again from the root, so a cluster whose hosts
//! may not log in to each other gets a flat launch without being asked for one.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;

use rankrun_proxy::bootstrap::{Handoff, Starter};
use rankrun_proxy::mailbox::{Inbox, Mailbox, mailbox};
use rankrun_proxy::tree::{self, Node};
use rankrun_proxy::wire::{Down, Ending, HostId, JobId, Order, Report, Stream, Target, Up};
use tokio::sync::oneshot;

use super::{FromPool, HostState, ToPool};
use crate::placement::Host;

#[derive(Debug)]
pub(super) enum Call {
    Sit(u32, Mailbox<FromPool>),
    Say(u32, ToPool),
    Leave(u32),
    ShutDown(oneshot::Sender<()>),
}

struct Member {
    target: Target,
    state: HostState,
    /// Whether the root starts it, so that a failure is final.
    is_direct: bool,
}

struct Launch {
    replies: Mailbox<FromPool>,
    open_worlds: BTreeSet<u32>,
}

pub(super) struct Switchboard {
    root: Mailbox<Down>,
    handoff: Handoff,
    fan_out: u32,
    /// By id.
    members: Vec<Member>,
    /// By name and user. The launcher's own host is `None`, whatever it is called.
    ids: HashMap<Option<(String, Option<String>)>, HostId>,
    launches: HashMap<u32, Launch>,
    /// Whether any job has failed, so that no daemon may outlive the pool.
    sweep: bool,
}

impl Switchboard {
    pub(super) async fn run(starter: Starter, handoff: Handoff, mut calls: Inbox<Call>) {
        let ((root, downs), (ups, mut from_root)) = (mailbox(), mailbox());
        let mut board = Self {
            root,
            handoff,
            fan_out: starter.settings().fan_out,
            members: Vec::new(),
            ids: HashMap::new(),
            launches: HashMap::new(),
            sweep: false,
        };
        let node = tokio::spawn(Node::root(starter, move |up| ups.post(up)).run(downs));
        let waiter = loop {
            tokio::select! {
                call = calls.recv() => match call {
                    Some(Call::Sit(launch, replies)) => {
                        board.launches.insert(launch, Launch { replies, open_worlds: BTreeSet::new() });
                    }
                    Some(Call::Say(launch, message)) => board.handle_message(launch, message),
                    Some(Call::Leave(launch)) => board.handle_leave(launch),
                    Some(Call::ShutDown(waiter)) => break Some(waiter),
                    None => break None,
                },
                Some(up) = from_root.recv() => board.handle_up(up),
            }
        };
        let sweep = board.sweep
            || board
                .launches
                .values()
                .any(|launch| !launch.open_worlds.is_empty());
        board.root.post(Down::Shutdown { sweep });
        let _ = node.await;
        drop(waiter);
    }

    fn handle_message(&mut self, launch: u32, message: ToPool) {
        match message {
            ToPool::Reach(hosts) => self.reach(launch, hosts),
            // If this fails, the proxy misses the descriptor and says so.
            ToPool::HandOver(stdin) => drop(self.handoff.send(launch, stdin.as_fd())),
            ToPool::Suspended(suspended) => self.root.post(Down::Suspended(suspended)),
            ToPool::Order { world, to, order } => {
                match (&order, self.launches.get_mut(&launch)) {
                    (Order::Start { .. }, Some(launch)) => drop(launch.open_worlds.insert(world)),
                    (Order::End(ending), _) => self.sweep |= !ending.spare_daemons,
                    _ => {}
                }
                self.root.post(Down::Order {
                    job: JobId { launch, world },
                    to,
                    order,
                });
            }
        }
    }

    fn handle_leave(&mut self, launch: u32) {
        for world in self
            .launches
            .remove(&launch)
            .into_iter()
            .flat_map(|left| left.open_worlds)
        {
            // Nobody reads the output any more, so it must not hold the job open.
            let credits = Stream::BOTH.map(|stream| Order::Credit(stream, u32::MAX));
            for order in credits.into_iter().chain([Order::End(Ending::KILL)]) {
                self.handle_message(
                    launch,
                    ToPool::Order {
                        world,
                        to: None,
                        order,
                    },
                );
            }
        }
    }

    fn reach(&mut self, launch: u32, hosts: Vec<(Host, bool)>) {
        let known = self.members.len();
        let named = hosts.into_iter().map(|(host, local)| {
            let key = (!local).then(|| (host.name.to_ascii_lowercase(), host.user.clone()));
            let id = *self.ids.entry(key).or_insert(self.members.len() as HostId);
            if id as usize == self.members.len() {
                let Host {
                    name,
                    user,
                    node_id,
                    ..
                } = host;
                let target = Target {
                    id,
                    name,
                    user,
                    node_id,
                    local,
                };
                self.members.push(Member {
                    target,
                    state: HostState::Starting,
                    is_direct: false,
                });
            }
            (id, self.members[id as usize].state.clone())
        });
        let named = FromPool::Named(named.collect());
        self.launches
            .get(&launch)
            .into_iter()
            .for_each(|launch| launch.replies.post(named.clone()));
        self.adopt(known as HostId..self.members.len() as HostId, self.fan_out);
    }

    fn adopt(&mut self, ids: impl IntoIterator<Item = HostId>, fan_out: u32) {
        let members = ids
            .into_iter()
            .filter_map(|id| self.members.get(id as usize));
        let hosts: Vec<_> = members.map(|member| member.target.clone()).collect();
        for (child, _) in tree::split(hosts.clone(), fan_out) {
            self.members[child.id as usize].is_direct = true;
        }
        if !hosts.is_empty() {
            self.root.post(Down::Adopt { hosts, fan_out });
        }
    }

    fn handle_up(&mut self, message: Up) {
        match message {
            Up::Report { job, report } => {
                if let Some(launch) = self.launches.get_mut(&job.launch) {
                    if matches!(report, Report::Done) {
                        launch.open_worlds.remove(&job.world);
                    }
                    launch.replies.post(FromPool::Report {
                        world: job.world,
                        report,
                    });
                }
            }
            Up::Joined(host) => self.change(host, HostState::Up),
            Up::Unreachable {
                host,
                mut behind,
                cause,
            } => {
                match self.members.get(host as usize) {
                    Some(member) if !member.is_direct => {
                        let host = &member.target.name;
                        tracing::info!(host, %cause, "an inner proxy failed to start a host; trying from here");
                        behind.push(member.target.id);
                    }
                    _ => self.change(host, HostState::Unreachable(cause)),
                }
                self.adopt(behind, u32::MAX);
            }
            Up::Lost {
                host,
                behind,
                cause,
            } => {
                let name = self
                    .members
                    .get(host as usize)
                    .map(|member| member.target.name.clone());
                let state = HostState::Lost(name.unwrap_or_default(), cause);
                [host]
                    .into_iter()
                    .chain(behind)
                    .for_each(|id| self.change(id, state.clone()));
            }
            Up::Ping => {}
        }
    }

    fn change(&mut self, host: HostId, state: HostState) {
        for launch in self.launches.values() {
            launch.replies.post(FromPool::Changed(host, state.clone()));
        }
        if let Some(member) = self.members.get_mut(host as usize) {
            member.state = state;
        }
    }
}
