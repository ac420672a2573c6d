//! The messages between the nodes of the tree.
//!
//! [`Down`] travels away from the launcher and [`Up`] towards it. A link keeps the order of its
//! messages. Output, standard input and staged files are paid for with credit; everything else is exempt, and is
//! bounded by the number of ranks.

mod caller_context;
mod check_result;
pub mod codec;
pub mod dynamic;
mod host_error;
mod link_failure;
pub(crate) mod path_bytes;
pub mod pmix;
mod query;
mod rank;
mod rank_view;
mod rendezvous;
mod report;
mod restart;
pub mod staging;
mod survey;
mod tree;
mod world;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::caller_context::*;
pub use self::check_result::*;
pub use self::host_error::*;
pub use self::link_failure::*;
pub use self::query::*;
pub use self::rank::*;
pub use self::rank_view::*;
pub use self::rendezvous::*;
pub use self::report::*;
pub use self::restart::*;
pub use self::survey::*;
pub use self::tree::*;
pub use self::world::*;

/// The variable that marks the processes of a world.
pub const JOB_VARIABLE: &str = "RANKRUN_JOB";

/// How long a reader or a file may accept no output before an ending world drops the rest.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// A host's number among the hosts of one tree.
pub type HostId = u32;

/// Names one `MPI_COMM_WORLD` among all that a tree serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorldId {
    /// The launch that owns it.
    pub launch: u32,
    /// 0 for the ranks that the user started; each spawn adds one.
    pub world: u32,
}

/// A message from a parent to a child.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// Comes ahead of [`Hello`](Self::Hello), if the scheduler has started a task on the host.
    Scheduled(Arc<SchedulerVariables>),
    /// Comes ahead of [`Hello`](Self::Hello), from the root: connect to another parent. Answered
    /// with [`Up::Redirected`].
    Redirect {
        /// The receiver's own host.
        host: HostId,
        /// That parent's ticket.
        ticket: ParentTicket,
    },
    /// The first message on a link.
    Hello {
        /// The child's own host.
        host: Target,
        /// The settings of the whole tree.
        settings: Arc<TreeSettings>,
    },
    /// Bring these hosts into the tree.
    Adopt {
        /// The hosts.
        hosts: Vec<Target>,
        /// How many of them become the receiver's children; those adopt the rest.
        fan_out: u32,
    },
    /// From the root to the parent of a proxy that the root started: the proxy has ended, or will
    /// not connect.
    ProxyFailed {
        /// The proxy's host.
        host: HostId,
        /// Why.
        cause: LinkFailure,
    },
    /// Close the links to these hosts, wherever they are below. Each is answered with [`Up::Lost`].
    Disconnect(Vec<HostId>),
    /// An order for one world.
    Order {
        /// The world.
        world_id: WorldId,
        /// The one host that it is for, or else all of the world's.
        to: Option<HostId>,
        /// What to do.
        order: Order,
    },
    /// A question for some hosts. Answered with [`Up::QueryReply`], unless it is cancelled.
    Query {
        /// What the replies quote.
        id: QueryId,
        /// The hosts to ask, sorted.
        hosts: Arc<[HostId]>,
        /// The question.
        query: Query,
    },
    /// File data for the hosts that still work on this [`Query::Stage`].
    Piece(QueryId, staging::Piece),
    /// Stop working on this query, and send no more replies to it.
    CancelQuery(QueryId),
    /// The launcher is about to stop, or runs again. The link timeout does not apply in between.
    Suspended(bool),
    /// A heartbeat.
    Ping,
    /// The last message on a link. A link that closes without it counts as `sweep: true`.
    Shutdown {
        /// Whether to end the daemons that ranks left behind.
        sweep: bool,
    },
}

/// A message from a child to its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// This host's proxy has answered, and orders can reach it.
    Joined(HostId),
    /// An inner node waits for the proxies of these hosts, which the root has started.
    Listening {
        /// Its children.
        hosts: Vec<HostId>,
        /// What they need to connect.
        ticket: ParentTicket,
    },
    /// The answer to [`Down::Redirect`]: why the proxy stays on this link, unless it has moved.
    Redirected(Option<LinkFailure>),
    /// The scheduler could not start this host's proxy, so ssh was tried. Sent once for all hosts.
    FellBack {
        /// The first such host.
        host: HostId,
        /// Why.
        cause: LinkFailure,
        /// Whether `pbs_attach` made the proxy known to PBS.
        attached: bool,
    },
    /// The Slurm step of a launch on one host failed, so its ranks run without the step's
    /// variables.
    NoStep(LinkFailure),
    /// This host's proxy could not be started.
    Unreachable {
        /// The host.
        host: HostId,
        /// The hosts that it was to start, which nobody has tried.
        behind: Vec<HostId>,
        /// Why.
        cause: LinkFailure,
    },
    /// The link to a host that had joined is gone.
    Lost {
        /// The host.
        host: HostId,
        /// The hosts that were, or were to be, reached through it.
        behind: Vec<HostId>,
        /// Why.
        cause: LinkFailure,
    },
    /// A report from one world.
    Report {
        /// The world.
        world_id: WorldId,
        /// What happened.
        report: Report,
    },
    /// A reply to a [`Down::Query`].
    QueryReply {
        /// The query.
        id: QueryId,
        /// The reply.
        reply: QueryReply,
    },
    /// A heartbeat.
    Ping,
}

/// What the launcher tells the hosts of one world to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Opens the world. Every host answers with [`Report::Done`] in the end.
    Start {
        /// The world's hosts, sorted.
        hosts: Arc<[HostId]>,
        /// What they are to run.
        spec: Arc<WorldSpec>,
    },
    /// Starts the ranks of a world that was told to [`hold`](WorldSpec::hold).
    Go,
    /// A piece of a fence's result.
    Fence(FencePiece),
    /// Forwards a signal to the ranks, without ending the world.
    Signal(i32),
    /// Stops the ranks. Answered with [`Report::Stopped`].
    Stop,
    /// Sends the ranks a signal that asks them to end, and starts no more of them.
    Terminate(i32),
    /// Ends what is left of the world.
    End(Ending),
    /// The world was told to end: output files that accept nothing for [`DRAIN_TIMEOUT`] are given
    /// up.
    LimitDrain,
    /// Bytes for the ranks that read standard input. None at all means end-of-file.
    Stdin(#[serde(skip)] Bytes),
    /// The launcher could not read the rest of standard input, for this reason.
    StdinError(String),
    /// The caller's terminal now has this many rows and columns.
    Resize(u16, u16),
    /// What was typed in this rank's pane. Answered with [`Report::KeysTaken`].
    Keys(u32, #[serde(skip)] Bytes),
    /// This rank's pane now has this many rows and columns.
    ResizePane(u32, (u16, u16)),
    /// This rank's pane is closed.
    HangUp(u32),
    /// Asks what the ranks are doing. Answered with a [`Report::Survey`] of this number.
    Survey(u32, Depth),
    /// Ends a survey of [`Depth::FinalStacks`], and sends the signals that waited for it.
    EndTracing,
    /// Returns this much output credit; see [`flow_control`](crate::flow_control).
    Credit(Stream, u32),
    /// The launcher's answer to a rank's request, or its fetch of a rank's data.
    Dynamic(Box<dynamic::DynamicOrder>),
}

impl Order {
    /// Opens the world that `spec` describes on `hosts`, which are sorted.
    pub fn start(hosts: Arc<[HostId]>, spec: Arc<WorldSpec>) -> Self {
        Self::Start { hosts, spec }
    }

    /// Lifts flow control from a stream whose output is being dropped, so that it does not hold the
    /// world open.
    pub fn unlimited_credit(stream: Stream) -> Self {
        Self::Credit(stream, u32::MAX)
    }
}

/// Part of the data of a fence, on its way up or down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FencePiece {
    /// Whole chunks from any number of hosts, joined.
    #[serde(skip)]
    pub data: Bytes,
    /// Going up: all ranks below are in the fence. Going down: release the ranks.
    pub last: bool,
}

impl FencePiece {
    /// Turns the chunks of one fence into its pieces. There is always a last one.
    pub fn from_chunks(chunks: Vec<Bytes>) -> impl Iterator<Item = Self> {
        let count = chunks.len().max(1);
        let mut chunks = chunks.into_iter();
        (1..=count).map(move |number| Self {
            data: chunks.next().unwrap_or_default(),
            last: number == count,
        })
    }
}

/// How a host deals with the processes that remain of a world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// Which get time to finish. The rest are killed.
    pub wait_for: WaitFor,
    /// Whether processes that left the Unix session (daemons) stay running.
    pub spare_daemons: bool,
}

impl Ending {
    /// Kills everything now.
    pub const KILL: Self = Self {
        wait_for: WaitFor::Nothing,
        spare_daemons: false,
    };
}

/// The processes that get time to finish once the ranks are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitFor {
    /// All but daemons.
    Leftovers,
    /// Those that are acting on this signal, such as a program whose wrapper script died of it.
    Handlers(i32),
    /// None, and no rank either.
    Nothing,
}
