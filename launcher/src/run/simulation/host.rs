//! A host whose worlds are the proxy's real code, and whose [`Ranks`] are tasks that follow scripts.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_pmi::{Connection, Server};
use rankrun_proxy::{RankEvent, Ranks, Setup, Worlds};
use rankrun_tree::node::LocalHost;
use rankrun_tree::protocol::staging::Piece;
use rankrun_tree::protocol::{HostError, HostId, Order, QueryId, QueryReply, Target, Up, WorldId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use super::cluster::Cluster;
use super::pipe::MemoryPipe;
use super::rank::ScriptedRank;

pub(super) struct ScriptedHost {
    pub(super) cluster: Arc<Cluster>,
    pub(super) worlds: Worlds,
    /// How many pieces of staged data have come.
    pub(super) pieces: u64,
    /// The reply to the latest, until it is sent.
    pub(super) taken: Option<Up>,
}

impl LocalHost for ScriptedHost {
    fn target(&self) -> &Target {
        self.worlds.target()
    }

    fn note_children(&self) {}

    fn handle_order(&mut self, world: WorldId, order: Order) {
        let Order::Start { spec, .. } = order else {
            return self.worlds.handle_order(world, order);
        };
        let (cluster, host) = (self.cluster.clone(), self.target().id);
        let shared = cluster.spec.get_or_init(|| spec.clone()).clone();
        assert!(shared == spec, "hosts got different descriptions");
        self.worlds.start(world, shared, move |setup| {
            Ok(ScriptedRanks::start(setup, &cluster, host))
        });
    }

    fn handle_piece(&mut self, id: QueryId, _: Piece) {
        self.pieces += 1;
        let reply = QueryReply::Taken(self.pieces);
        self.taken = Some(Up::QueryReply { id, reply });
    }

    async fn next_up(&mut self) -> Up {
        match self.taken.take() {
            Some(reply) => reply,
            None => self.worlds.next_report().await,
        }
    }
}

struct ScriptedRanks {
    server: Server,
    requests: UnboundedReceiver<(Connection, String)>,
    /// By connection.
    replies: Vec<UnboundedSender<Bytes>>,
    signals: HashMap<Pid, UnboundedSender<Signal>>,
    /// The ranks end with their world's task, as processes do with their proxy.
    _tasks: JoinSet<()>,
}

impl ScriptedRanks {
    fn start(mut setup: Setup<'_, MemoryPipe>, cluster: &Arc<Cluster>, host: HostId) -> Self {
        let (request_sender, requests) = unbounded_channel();
        let (mut replies, mut signals, mut tasks) = (Vec::new(), HashMap::new(), JoinSet::new());
        let _ = setup.events.send(RankEvent::Searched(Ok(Vec::new())));
        for (index, number) in Vec::from_iter(setup.ranks()).into_iter().enumerate() {
            let (reply_sender, reply_inbox) = unbounded_channel();
            let (signal_sender, signal_inbox) = unbounded_channel();
            let rank = ScriptedRank {
                cluster: cluster.clone(),
                spec: setup.spec.clone(),
                host,
                number,
                connection: setup.server.connect(Some(number)),
                requests: request_sender.clone(),
                replies: reply_inbox,
            };
            replies.push(reply_sender);
            signals.insert(rank.pid(), signal_sender);
            tasks.spawn(rank.run(index, setup.events.clone(), signal_inbox));
        }
        Self {
            server: setup.server,
            requests,
            replies,
            signals,
            _tasks: tasks,
        }
    }

    fn handle_request(&mut self, (connection, request): (Connection, String)) {
        self.with_pmi(|server| server.handle_bytes(connection, request.as_bytes()).unwrap());
    }
}

impl Ranks for ScriptedRanks {
    type Pipe = MemoryPipe;

    const ARE_PROCESSES: bool = false;

    fn signal(&mut self, pid: Pid, signal: Signal) {
        let _ = self.signals[&pid].send(signal);
    }

    async fn serve_pmi(&mut self) -> Result<(), HostError> {
        let Some(request) = self.requests.recv().await else {
            return std::future::pending().await;
        };
        self.handle_request(request);
        Ok(())
    }

    fn read_remaining_pmi(&mut self, _rank: u32) -> Result<(), HostError> {
        while let Ok(request) = self.requests.try_recv() {
            self.handle_request(request);
        }
        Ok(())
    }

    fn with_pmi<T>(&mut self, use_server: impl FnOnce(&mut Server) -> T) -> T {
        let result = use_server(&mut self.server);
        while let Some((connection, reply)) = self.server.poll_transmit() {
            let _ = self.replies[connection.index()].send(reply);
        }
        result
    }
}
