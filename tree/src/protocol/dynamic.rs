//! The messages for MPI's dynamic operations, which PMI and PMIx share: spawn, the name service,
//! and collectives, events and fetches among any ranks of any worlds. The launcher answers them all.

use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{
    Answer, Collective, Contribution, LauncherRequest, Member, Namespace, Notification, RequestId,
};
use serde::{Deserialize, Serialize};

use super::pmix::Layout;
use super::{HostId, Protocol};

/// From a host to the launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DynamicReport {
    /// A request from the host's PMI or PMIx server.
    Request {
        /// Echoed in the answer.
        tag: RequestTag,
        /// The rank that asks. A fetch or a query comes from the host as a whole.
        rank: Option<u32>,
        /// The request.
        request: LauncherRequest,
        /// The worlds that it mentions and whose layouts this host lacks.
        unknown_worlds: Vec<Namespace>,
    },
    /// All of these hosts' members have entered a collective. Relays join the entries of their
    /// branches, so that the list of members goes up each link once.
    Entered(Collective, Vec<(HostId, Entry)>),
    /// The result of the [`DynamicOrder::Fetch`] with this ticket, if the rank had any data.
    Fetched(u64, Option<Bytes>),
}

impl DynamicReport {
    /// Whether it is a rank's request for a new world.
    pub fn is_spawn(&self) -> bool {
        matches!(
            self,
            Self::Request {
                rank: Some(_),
                request: LauncherRequest::Spawn(_),
                ..
            }
        )
    }

    /// Whether it says that hosts have entered one of PMI's group barriers.
    pub fn is_group_barrier(&self) -> bool {
        matches!(self, Self::Entered(collective, _) if collective.is_group_barrier())
    }
}

/// One host's part in one round of a collective.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Echoed in the answer.
    pub tag: RequestTag,
    /// The data of the host's members.
    pub contribution: Contribution,
    /// How long they wait for the other hosts.
    pub timeout: Option<Duration>,
    /// The members' worlds whose layouts this host lacks.
    pub unknown_worlds: Vec<Namespace>,
}

/// From the launcher to a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DynamicOrder {
    /// The answer to a [`DynamicReport::Request`], or to the entries of a collective. It goes down
    /// only the links that lead to the hosts in `requests`, and once down each.
    Answer {
        /// The host and tag of each request that it answers.
        requests: Vec<(HostId, RequestTag)>,
        /// The answer.
        answer: Answer,
        /// The layouts of the requests' `unknown_worlds`.
        layouts: Vec<Layout>,
    },
    /// Another host wants the PMIx data of a rank that runs here.
    Fetch {
        /// Echoed in [`DynamicReport::Fetched`].
        ticket: u64,
        /// The rank.
        member: Member,
    },
    /// The world has no rank left on any host, so nobody can ask for its PMIx data. If it was the
    /// launch's last, [`Order::End`](super::Order::End) comes instead.
    WorldEnded,
    /// An event for the PMIx clients on this host. A host gets it once for each world that it has.
    Event {
        /// No other event of the launch has this number.
        serial: u64,
        /// The event.
        event: RankNotice,
    },
}

/// What PMIx clients are told of other ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankNotice {
    /// A rank on this host has raised an event, which libpmix has delivered there already.
    Raised(HostId, Notification),
    /// Ranks of this launch or of a connected one have failed, and this launch goes on without them.
    Failed(FailedRanks),
}

/// Ranks that ended without finalizing, or whose host was lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedRanks {
    /// Their world.
    pub namespace: Namespace,
    /// The ranks.
    pub ranks: Vec<u32>,
    /// Whether a signal ended them.
    pub by_signal: bool,
}

/// Identifies a request within one host and world. The launcher only echoes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestTag {
    /// Which of the host's two servers gets the answer.
    pub protocol: Protocol,
    /// That server's id for the request.
    pub id: RequestId,
}

impl RequestTag {
    /// The tag of the PMI server's request `id`.
    pub fn pmi(id: RequestId) -> Self {
        Self {
            protocol: Protocol::Pmi,
            id,
        }
    }

    /// The tag of the PMIx server's request number `id`.
    pub fn pmix(id: u64) -> Self {
        Self {
            protocol: Protocol::Pmix,
            id: RequestId(id),
        }
    }
}
