//! The PMI server of one world on one host. It owns no socket and never waits.
//!
//! Gets are answered here. A fence goes out as [`Event::Fence`] once every local rank is in, and
//! comes back as the data of all hosts and a call to [`Server::finish_fence`]. The server queues
//! only what its input calls for, so its owner bounds memory by not reading from a connection whose
//! replies have not been written.

mod commands;
mod groups;
mod replies;

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use crate::codec::{Command, Dialect, Message, Reply, RequestKind};
use crate::store::Store;
use crate::{Answer, LauncherRequest, LocalRank, ProtocolError, Spawn, WorldInfo, limits};
pub use commands::printable;
use groups::GroupBarriers;
use replies::{Replies, ReplyTo};

/// One socket to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connection(usize);

impl Connection {
    /// Connections are numbered from 0, in the order of [`Server::connect`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// Ties an [`Answer`] to its [`Event::Request`]. Unique within one server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct RequestId(pub u64);

/// What the server's owner has to know or do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A rank began to use PMI. It can come again after that rank's `Finalize`.
    Init {
        /// Its number in the world.
        rank: u32,
    },
    /// A rank is done with PMI, and may exit.
    Finalize {
        /// Its number in the world.
        rank: u32,
    },
    /// A rank wants the job ended. It gets no reply, and may not exit by itself.
    Abort {
        /// Its number in the world.
        rank: u32,
        /// The exit status that it asks for, as given.
        code: i32,
        /// Its reason: at most 1,000 characters, none of them a control character.
        message: Option<String>,
    },
    /// The first rank of this host entered a fence.
    FenceEntered,
    /// The last rank of this host entered the fence.
    Fence {
        /// This host's puts since the last fence, in chunks of at most about 256 KiB.
        chunks: Vec<Bytes>,
    },
    /// This host's members have entered a barrier that has members elsewhere too. Call
    /// [`Server::answer`] with an [`Answer::Collective`] that has the chunks of all their hosts.
    GroupBarrier {
        /// To be passed back with the answer.
        id: RequestId,
        /// The members, sorted, or `None` for the whole world.
        ranks: Option<Vec<u32>>,
        /// Barriers match if their members and tags are equal.
        tag: i32,
        /// What this host's members have put since the last fence.
        chunk: Bytes,
    },
    /// A rank asked for the host's topology. Call [`Server::set_topology_file`].
    TopologyWanted,
    /// A rank needs the launcher. Call [`Server::answer`].
    Request {
        /// Its number in the world.
        rank: u32,
        /// To be passed back with the answer.
        id: RequestId,
        /// What it asks.
        request: LauncherRequest,
    },
}

/// The PMI server of one world on one host. The [crate documentation](crate) has an example.
#[derive(Debug)]
pub struct Server {
    world: WorldInfo,
    /// Sorted by rank.
    ranks: Vec<RankState>,
    connections: Vec<ConnectionState>,
    store: Store,
    node_attributes: Store,
    /// The clients that wait for a node attribute to be put, by key.
    node_waiters: HashMap<Vec<u8>, Vec<ReplyTo>>,
    topology: Topology,
    ranks_in_fence: usize,
    has_puts: bool,
    groups: GroupBarriers,
    requests: HashMap<RequestId, (ReplyTo, RequestKind)>,
    next_request: u64,
    replies: Replies,
    events: VecDeque<Event>,
}

#[derive(Debug)]
struct RankState {
    id: LocalRank,
    initialized: bool,
    fence: Option<(ReplyTo, FenceKind)>,
}

#[derive(Clone, Copy, Debug)]
enum FenceKind {
    Plain,
    /// A group barrier of the whole world with tag 0, which is what a plain one is in PMI 1.2.
    UntaggedGroup,
    Ring,
}

#[derive(Debug)]
struct ConnectionState {
    /// An index into `ranks`.
    rank: Option<usize>,
    dialect: Dialect,
    /// The `vallen_max` that suits the client.
    value_size: usize,
    /// The beginning of a message whose end has not arrived.
    partial: Vec<u8>,
    /// The blocks so far of a PMI-1 spawn, and their size.
    spawn: (Spawn, usize),
}

#[derive(Debug)]
enum Topology {
    /// The clients that wait for it, each with the PMI-2 command that it used.
    Unknown(Vec<(ReplyTo, &'static str)>),
    Known(Option<String>),
}

impl Server {
    /// A server for `ranks`, the part of `world` that runs on this host.
    pub fn new(mut world: WorldInfo, mut ranks: Vec<LocalRank>) -> Self {
        ranks.sort_unstable_by_key(|local| local.rank);
        let ranks = ranks.into_iter().map(|id| RankState {
            id,
            initialized: false,
            fence: None,
        });
        let mut entries = std::mem::take(&mut world.preput);
        if let Some(mapping) = world.process_mapping.take() {
            entries.push((b"PMI_process_mapping".into(), mapping.into()));
        }
        Self {
            world,
            ranks: ranks.collect(),
            connections: Vec::new(),
            store: Store::with(entries),
            node_attributes: Store::default(),
            node_waiters: HashMap::new(),
            topology: Topology::Unknown(Vec::new()),
            ranks_in_fence: 0,
            has_puts: false,
            groups: GroupBarriers::default(),
            requests: HashMap::new(),
            next_request: 0,
            replies: Replies::default(),
            events: VecDeque::new(),
        }
    }

    /// Adds a connection: the `PMI_FD` of a rank, or with `None` one that came to `PMI_PORT`, whose
    /// client will name its rank.
    pub fn connect(&mut self, rank: Option<u32>) -> Connection {
        self.connections.push(ConnectionState {
            rank: rank.and_then(|rank| self.find(rank)),
            dialect: Dialect::V1,
            value_size: limits::ANNOUNCED_VALUE,
            partial: Vec::new(),
            spawn: Default::default(),
        });
        self.replies.open()
    }

    /// Takes what was read from a connection, in pieces of any size.
    ///
    /// After an error the connection counts as closed.
    pub fn handle_bytes(&mut self, from: Connection, bytes: &[u8]) -> Result<(), ProtocolError> {
        if !self.replies.is_open(from) {
            return Ok(());
        }
        let mut joined = std::mem::take(&mut self.connections[from.0].partial);
        let result = if joined.is_empty() {
            self.handle_messages(from, bytes)
        } else {
            joined.extend_from_slice(bytes);
            self.handle_messages(from, &joined)
        };
        result.inspect_err(|_| self.handle_close(from))
    }

    fn handle_messages(&mut self, from: Connection, mut input: &[u8]) -> Result<(), ProtocolError> {
        while let Some(message) = Message::take(&mut input, self.connections[from.0].dialect)? {
            let reply_to = ReplyTo::new(from, &message, self.connections[from.0].dialect)?;
            self.handle_command(reply_to, Command::decode(&message)?)?;
        }
        self.connections[from.0].partial = input.to_vec();
        Ok(())
    }

    /// Notes that a connection is gone. Its pending replies will be dropped.
    pub fn handle_close(&mut self, connection: Connection) {
        self.replies.close(connection);
        let peer = &mut self.connections[connection.0];
        peer.partial = Vec::new();
        peer.spawn = Default::default();
    }

    /// The rank at the other end of a connection, once that is known.
    pub fn rank_of(&self, connection: Connection) -> Option<u32> {
        let index = self.connections[connection.0].rank?;
        Some(self.ranks[index].id.rank)
    }

    /// The next reply to write.
    pub fn poll_transmit(&mut self) -> Option<(Connection, Bytes)> {
        self.replies.pop()
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Whether [`Server::poll_event`] would return an event.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Takes puts that a fence brought: whole chunks of [`Event::Fence`] from any hosts, joined in
    /// any way. This host's own may be among them.
    pub fn handle_fence_data(&mut self, chunk: Bytes) -> Result<(), ProtocolError> {
        self.store.add_chunk(chunk)
    }

    /// Releases the ranks from the fence, once the data of all hosts has been handled.
    pub fn finish_fence(&mut self) {
        (self.ranks_in_fence, self.has_puts) = (0, false);
        for rank in &mut self.ranks {
            let Some((reply_to, kind)) = rank.fence.take() else {
                continue;
            };
            let reply = match kind {
                FenceKind::Plain => Reply::Fence,
                FenceKind::UntaggedGroup => Reply::GroupBarrier(0),
                FenceKind::Ring => commands::ring(&self.store, rank.id.rank, self.world.size),
            };
            self.replies.release(&reply_to, reply);
        }
    }

    /// Answers an [`Event::Request`] or an [`Event::GroupBarrier`].
    pub fn answer(&mut self, id: RequestId, answer: Answer) -> Result<(), ProtocolError> {
        let Some((reply_to, kind)) = self.requests.remove(&id) else {
            return self.finish_group_barrier(id, answer);
        };
        self.replies
            .release(&reply_to, Reply::from_answer(kind, &answer));
        Ok(())
    }

    /// Names this host's topology in hwloc's XML, or says that there is none. This answers the
    /// ranks that have waited since [`Event::TopologyWanted`], and all that ask later.
    pub fn set_topology_file(&mut self, path: Option<String>) {
        if let Topology::Unknown(waiters) = &self.topology {
            for (reply_to, command) in waiters {
                let reply = Reply::Value(command, path.as_deref().map(str::as_bytes));
                self.replies.release(reply_to, reply);
            }
        }
        self.topology = Topology::Known(path);
    }

    /// Whether a rank of this host is waiting in a fence or a group barrier.
    pub fn in_fence(&self, rank: u32) -> bool {
        self.find(rank)
            .is_some_and(|index| self.ranks[index].fence.is_some())
            || self.groups.holds(rank)
    }

    /// Whether ranks of this host have put keys since a fence or a group barrier last ended.
    pub fn has_puts(&self) -> bool {
        self.has_puts
    }

    fn new_request_id(&mut self) -> RequestId {
        self.next_request += 1;
        RequestId(self.next_request - 1)
    }

    fn find(&self, rank: u32) -> Option<usize> {
        self.ranks
            .binary_search_by_key(&rank, |local| local.id.rank)
            .ok()
    }
}
