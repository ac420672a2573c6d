//! Where messages go at one node of the tree. No I/O: messages come in, and actions come out.
//!
//! A lost child counts as done with all its worlds and queries, so each that starts also ends.

mod collectives;
mod query;
mod route;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use crate::protocol::staging::Piece;
use crate::protocol::{
    Down, HostId, LinkFailure, Order, Query, QueryId, QueryReply, Report, Up, WorldId,
};
use crate::relay::collectives::Joiner;
use crate::relay::query::QueryRoute;
use crate::relay::route::WorldRoute;

/// A node's number for the link to one child.
pub type LinkId = u32;

/// Where a node can send a message downwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Branch {
    /// To a child. Children sort first, so that they hear an order before the node acts on it.
    Child(LinkId),
    /// To the ranks on the node's own host.
    Here,
}

/// Something that the relay's driver must do.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Send this to the parent.
    Up(Up),
    /// Send this one message to all these branches.
    Down(Vec<Branch>, Down),
}

/// The routing state of one node.
#[derive(Default)]
pub struct Relay {
    /// The branch to each host at or below this node, whether or not it has joined yet.
    branch_of: HashMap<HostId, Branch>,
    routes: BTreeMap<WorldId, WorldRoute>,
    queries: BTreeMap<QueryId, QueryRoute>,
    actions: VecDeque<Action>,
}

impl Relay {
    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Notes that `hosts` are, or are about to be, reached through `branch`.
    pub fn add_hosts(&mut self, branch: Branch, hosts: impl IntoIterator<Item = HostId>) {
        self.branch_of
            .extend(hosts.into_iter().map(|id| (id, branch)));
    }

    /// The link through which `host` is, or is about to be, reached.
    pub(crate) fn link_to(&self, host: HostId) -> Option<LinkId> {
        match self.branch_of.get(&host)? {
            Branch::Child(link) => Some(*link),
            Branch::Here => None,
        }
    }

    /// Routes a new world's orders and reports to and from `hosts`, which are sorted.
    pub fn open_world(&mut self, world: WorldId, hosts: &[HostId]) {
        let route = WorldRoute::new(world, self.branches_to(hosts));
        self.routes.insert(world, route);
    }

    /// An order from the parent.
    pub fn handle_order(&mut self, world_id: WorldId, to: Option<HostId>, order: Order) {
        if let Order::Start { hosts, spec } = &order {
            self.open_world(world_id, hosts);
            self.with_route(world_id, |route, _, _| {
                route.collectives = Joiner::new(world_id.world, spec.clone())
            });
        }
        let only = match to.map(|host| (host, self.branch_of.get(&host))) {
            Some((_, None)) => return,
            Some((host, Some(&branch))) => Some((host, branch)),
            None => None,
        };
        self.with_route(world_id, |route, branch_of, actions| {
            route.handle_order(only, order, branch_of, actions)
        });
    }

    /// A query from the parent, for `hosts`, which are sorted.
    pub fn handle_query(&mut self, id: QueryId, hosts: Arc<[HostId]>, query: Query) {
        let branches = self.branches_to(&hosts);
        if branches.is_empty() {
            let reply = QueryReply::Done;
            return self
                .actions
                .push_back(Action::Up(Up::QueryReply { id, reply }));
        }
        let message = Down::Query { id, hosts, query };
        self.actions
            .push_back(Action::Down(branches.iter().copied().collect(), message));
        self.queries.insert(id, QueryRoute::new(branches));
    }

    /// A piece of staged files from the parent, for the branches that are not done with them.
    pub fn handle_piece(&mut self, id: QueryId, piece: Piece) {
        if let Some(route) = self.queries.get(&id) {
            let message = Down::Piece(id, piece);
            self.actions
                .push_back(Action::Down(route.branches(), message));
        }
    }

    /// The parent cancels a query. Replies that are already on their way are dropped.
    pub fn cancel_query(&mut self, id: QueryId) {
        if let Some(route) = self.queries.remove(&id) {
            let branches = route.branches();
            self.actions
                .push_back(Action::Down(branches, Down::CancelQuery(id)));
        }
    }

    /// Passes up every answer, the progress of the slowest branch, and the `Done` of the last.
    fn handle_query_reply(&mut self, from: Branch, id: QueryId, reply: QueryReply) {
        let Some(route) = self.queries.get_mut(&id) else {
            return;
        };
        let reply = match reply {
            QueryReply::Done if route.close(from) => self.queries.remove(&id).map(|_| reply),
            QueryReply::Done => route.poll_taken().map(QueryReply::Taken),
            QueryReply::Taken(pieces) => {
                route.note_taken(from, pieces);
                route.poll_taken().map(QueryReply::Taken)
            }
            QueryReply::Answer(..) => Some(reply),
        };
        self.actions
            .extend(reply.map(|reply| Action::Up(Up::QueryReply { id, reply })));
    }

    /// A message from below.
    pub fn handle_up(&mut self, from: Branch, message: Up) {
        match message {
            Up::Report { world_id, report } => {
                self.with_route(world_id, |route, branch_of, actions| {
                    route.handle_report(from, report, branch_of, actions)
                });
            }
            Up::QueryReply { id, reply } => self.handle_query_reply(from, id, reply),
            Up::Unreachable {
                host, ref behind, ..
            }
            | Up::Lost {
                host, ref behind, ..
            } => {
                for gone in behind.iter().chain([&host]) {
                    self.branch_of.remove(gone);
                }
                for route in self.routes.values_mut() {
                    route.stop_joining(&mut self.actions);
                }
                self.actions.push_back(Action::Up(message));
            }
            Up::Joined(_) | Up::Listening { .. } | Up::FellBack { .. } | Up::NoStep(_) => {
                self.actions.push_back(Action::Up(message))
            }
            Up::Redirected(_) | Up::Ping => {}
        }
    }

    /// The link to `host` has failed, before or after that host `joined`.
    pub(crate) fn handle_failure(
        &mut self,
        link: LinkId,
        host: HostId,
        joined: bool,
        cause: LinkFailure,
    ) {
        let branch = Branch::Child(link);
        let through = self
            .branch_of
            .iter()
            .filter(|&(&id, &known)| known == branch && id != host);
        let mut behind: Vec<_> = through.map(|(&id, _)| id).collect();
        behind.sort_unstable();
        let message = match joined {
            true => Up::Lost {
                host,
                behind,
                cause,
            },
            false => Up::Unreachable {
                host,
                behind,
                cause,
            },
        };
        self.handle_up(branch, message);
        for world_id in self.routes.keys().copied().collect::<Vec<_>>() {
            let report = Report::Done;
            self.handle_up(branch, Up::Report { world_id, report });
        }
        for id in self.queries.keys().copied().collect::<Vec<_>>() {
            self.handle_query_reply(branch, id, QueryReply::Done);
        }
    }

    /// The branches that lead to any of `hosts`, which are sorted.
    fn branches_to(&self, hosts: &[HostId]) -> BTreeSet<Branch> {
        // Iterate over the smaller set: a leaf sees large worlds, and a large root small ones.
        if hosts.len() < self.branch_of.len() {
            hosts
                .iter()
                .filter_map(|id| self.branch_of.get(id))
                .copied()
                .collect()
        } else {
            let used = self
                .branch_of
                .iter()
                .filter(|(id, _)| hosts.binary_search(id).is_ok());
            used.map(|(_, &branch)| branch).collect()
        }
    }

    /// Runs `act` on a world's route. It is normal for a message to cross the world's `Done`; such
    /// a message is dropped.
    fn with_route(
        &mut self,
        world_id: WorldId,
        act: impl FnOnce(&mut WorldRoute, &HashMap<HostId, Branch>, &mut VecDeque<Action>),
    ) {
        let Some(route) = self.routes.get_mut(&world_id) else {
            return;
        };
        act(route, &self.branch_of, &mut self.actions);
        if route.is_done() {
            route.report(Report::Done, &mut self.actions);
            self.routes.remove(&world_id);
        }
    }
}
