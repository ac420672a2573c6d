//! A launch's connection to its session, and the messages that the two exchange.
//!
//! The session may be in this process or in another. A launch behaves the same with both.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use rankrun_tree::protocol::codec;
use rankrun_tree::protocol::codec::{Frame, Message};
use rankrun_tree::protocol::dynamic::FailedRanks;
use rankrun_tree::protocol::staging::Piece;
use rankrun_tree::protocol::{
    CallerContext, HostId, LinkFailure, Order, Query, QueryReply, Report,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

use super::STOP_TIMEOUT;
use super::broker::BrokerNotice;
use super::dispatcher::SessionCall;
use super::pool_hosts::PoolHosts;
use super::slots::{SlotAnswer, SlotRequest};
use super::virtual_hosts::SessionHosts;
use crate::placement::Host;
use crate::{Job, Outcome};

/// A message from a launch to its session.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToSession {
    /// When the launch began to connect. If the pool has told its launches to end since then, this
    /// one is answered with [`FromSession::Terminate`].
    Arrived(SystemTime),
    /// The launch's command line. A pool counts the launch from here on.
    Name(String),
    /// How the launch has ended: its exit status, and the message of its first failure.
    Result { status: u8, failure: Option<String> },
    /// Start proxies on those of these hosts that have none; the flag marks the launcher's own
    /// host. Answered with [`FromSession::HostIds`].
    Reach(Vec<(Host, bool)>),
    /// As `Reach`, and tries again those of the hosts that are down.
    ReachAgain(Vec<(Host, bool)>),
    /// Take these hosts out of the tree, and restart the proxies below them. The next `Reach` is
    /// answered once they are out. A pool ignores this: other launches may use the hosts.
    Evict(Vec<HostId>),
    /// Restart the proxies that were lost only because a host above them in the tree was.
    Reconnect,
    /// Reserve slots until the launch ends. Answered with [`FromSession::SlotAnswer`]. `None` reserves
    /// none, and is answered at once with the hosts that are down.
    SlotRequest(Option<SlotRequest>),
    /// The slot request has waited long. Only the first launch of a pool to send this is answered,
    /// with [`FromSession::AnnounceWait`].
    WaitedLong,
    /// Pass this standard input to the proxy of the launcher's host. On a socket it is `None`: the
    /// descriptor was sent in the handshake.
    PassStdin(#[serde(skip)] Option<Arc<OwnedFd>>),
    /// An order for one of the launch's worlds, on the host `to` or else on all its hosts.
    Order {
        world: u32,
        to: Option<HostId>,
        order: Order,
    },
    /// The launch goes on without these ranks, so the others must be told.
    RanksFailed(FailedRanks),
    /// A question for `hosts`, which are sorted. Answered with [`FromSession::QueryReply`]. A
    /// launch must give each of its queries a new `id`. Disconnecting cancels those that are still
    /// open.
    Query {
        id: u32,
        hosts: Arc<[HostId]>,
        query: Query,
    },
    /// File data for the [`Query::Stage`] with this `id`.
    Piece { id: u32, piece: Piece },
    /// Give the proxies that are started from now on at most this fan-out. A pool ignores this, and
    /// so does a tree that must be flat.
    Narrow(u32),
    /// The launcher's process is about to stop, or runs again.
    Suspended(bool),
}

/// A message from a session to one of its launches.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum FromSession {
    /// The id and state of each host of a [`ToSession::Reach`], in its order.
    HostIds(Vec<(HostId, HostState)>),
    /// The answer to a [`ToSession::SlotRequest`].
    SlotAnswer(SlotAnswer),
    /// Tell the user that launches wait for slots. One launch does so for all.
    AnnounceWait,
    /// A host's state has changed. Every launch hears of every host.
    Changed(HostId, HostState),
    /// A report from one of the launch's worlds.
    Report { world: u32, report: Report },
    /// Why ranks of one of the launch's worlds may wait for ever.
    Broker { world: u32, notice: BrokerNotice },
    /// A reply to the [`ToSession::Query`] with this `id`.
    QueryReply { id: u32, reply: QueryReply },
    /// The pool's owner wants the job to end on this signal.
    Terminate(i32),
    /// The scheduler could not start this host's proxy, and ssh took over.
    FellBack {
        host: String,
        cause: LinkFailure,
        attached: bool,
    },
    /// The Slurm step of a launch on one host failed.
    NoStep(LinkFailure),
}

/// The state of a host's proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum HostState {
    Starting,
    Up,
    /// The proxy could not be started.
    Unreachable(LinkFailure),
    /// The link to the named host broke. That is this host, or one above it in the tree.
    Lost(String, LinkFailure),
}

impl Message for ToSession {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Order { order, .. } => order.payload(),
            Self::Piece { piece, .. } => Some(&mut piece.data),
            _ => None,
        }
    }
}

/// The sending half of a [`SessionClient`]. Dropping it kills whatever the launch still runs.
pub(super) enum ClientSender {
    InProcess {
        launch: u32,
        calls: UnboundedSender<SessionCall>,
    },
    Socket(UnboundedSender<Frame>),
    /// Through another client's owner; see [`SessionClient::relayed`].
    Relayed(Box<dyn Fn(ToSession) + Send + Sync>),
}

impl fmt::Debug for ClientSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientSender").finish_non_exhaustive()
    }
}

impl ClientSender {
    pub(super) fn send(&self, message: ToSession) {
        match self {
            Self::InProcess { launch, calls } => {
                _ = calls.send(SessionCall::Message(*launch, message))
            }
            Self::Socket(frames) => _ = frames.send(codec::encode(message)),
            Self::Relayed(send) => send(message),
        }
    }
}

impl Drop for ClientSender {
    fn drop(&mut self) {
        if let Self::InProcess { launch, calls } = self {
            let _ = calls.send(SessionCall::Disconnect(*launch));
        }
    }
}

/// A launch's connection to its session. Dropping it kills whatever the launch still runs.
#[derive(Debug)]
pub(crate) struct SessionClient {
    pub(super) sender: Arc<ClientSender>,
    /// The task that runs the socket, if the session is in another process.
    pub(super) link: Option<JoinHandle<()>>,
    pub(super) inbox: UnboundedReceiver<FromSession>,
    /// `None` in a private session.
    pub(crate) pool_hosts: Option<Arc<PoolHosts>>,
    /// The affinity, niceness and limits of this process, where they differ from the pool's.
    pub(crate) caller_context: CallerContext,
    /// The session's virtual hosts, if it has any and is in this process.
    pub(crate) virtual_hosts: Option<Arc<SessionHosts>>,
}

impl SessionClient {
    pub(super) fn new(
        sender: ClientSender,
        inbox: UnboundedReceiver<FromSession>,
        pool_hosts: Option<Arc<PoolHosts>>,
    ) -> Self {
        Self {
            sender: Arc::new(sender),
            link: None,
            inbox,
            pool_hosts,
            caller_context: CallerContext::default(),
            virtual_hosts: None,
        }
    }

    /// A client that shares another's connection, as a spawn shares that of its launch. Its
    /// messages go to `send`, and it receives what is put in the returned sender. Dropping it ends
    /// nothing.
    pub(crate) fn relayed(
        send: impl Fn(ToSession) + Send + Sync + 'static,
    ) -> (Self, UnboundedSender<FromSession>) {
        let (replies, inbox) = unbounded_channel();
        (
            Self::new(ClientSender::Relayed(Box::new(send)), inbox, None),
            replies,
        )
    }

    /// Has the pool count a launch of `job`. `None` outside a pool.
    pub(crate) fn register(&mut self, job: &Job) -> Option<Registration> {
        self.pool_hosts.as_ref()?;
        self.send(ToSession::Name(job.command_line()));
        Some(Registration {
            sender: self.sender.clone(),
            link: self.link.take(),
        })
    }

    /// Overrides `is_local` for the pool's hosts: the pool chose which of their proxies is local.
    pub(crate) fn override_local(&self, hosts: &[Host], is_local: &mut [bool]) {
        if let Some(pool_hosts) = &self.pool_hosts {
            let ids = pool_hosts.find(hosts.iter().zip(is_local.iter().copied()));
            for (is_local, id) in is_local.iter_mut().zip(ids) {
                *is_local = id.map_or(*is_local, |id| pool_hosts.hosts[&id].is_local);
            }
        }
    }

    pub(crate) fn send(&self, message: ToSession) {
        self.sender.send(message);
    }

    pub(crate) fn order(&self, world: u32, to: Option<HostId>, order: Order) {
        self.send(ToSession::Order { world, to, order });
    }

    /// `None` once the session has ended.
    pub(crate) async fn receive(&mut self) -> Option<FromSession> {
        self.inbox.recv().await
    }

    /// The next message, if one is queued.
    pub(crate) fn try_receive(&mut self) -> Option<FromSession> {
        self.inbox.try_recv().ok()
    }
}

/// Keeps a launch connected until it has told its pool how it ended. One that disconnects without
/// that counts as killed.
pub(crate) struct Registration {
    sender: Arc<ClientSender>,
    link: Option<JoinHandle<()>>,
}

impl Registration {
    /// Sends the result and disconnects. The launch's [`SessionClient`] must be gone.
    pub(crate) async fn finish(self, outcome: &Outcome) {
        self.sender.send(ToSession::Result {
            status: outcome.code(),
            failure: outcome.failures.first().map(ToString::to_string),
        });
        drop(self.sender);
        if let Some(link) = self.link {
            // This process may exit next, so wait until the pool has read the result and hung up.
            let _ = tokio::time::timeout(STOP_TIMEOUT, link).await;
        }
    }
}
