//! The messages for MPI's dynamic operations, which PMI and PMIx share: spawn, the name service,
//! and collectives and fetches among any ranks of any worlds. The launcher answers them all.

use bytes::Bytes;
use rankrun_pmi::{Answer, LauncherRequest, Member, RequestId};
use serde::{Deserialize, Serialize};

use super::Protocol;
use super::pmix::Layout;

/// From a host to the launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DynamicReport {
    /// A request from the host's PMI or PMIx server.
    Request {
        /// Echoed in the answer.
        tag: RequestTag,
        /// The rank that asks. A collective or a fetch comes from the host as a whole.
        rank: Option<u32>,
        /// The request.
        request: LauncherRequest,
        /// The worlds that it mentions and whose layouts this host lacks.
        unknown_worlds: Vec<u32>,
    },
    /// The result of the [`DynamicOrder::Fetch`] with this ticket, if the rank had any data.
    Fetched(u64, Option<Bytes>),
}

/// From the launcher to a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DynamicOrder {
    /// The answer to a [`DynamicReport::Request`].
    Answer {
        /// The request's tag.
        tag: RequestTag,
        /// The answer.
        answer: Answer,
        /// The layouts of the request's `unknown_worlds`.
        layouts: Vec<Layout>,
    },
    /// Another host wants the PMIx data of a rank that runs here.
    Fetch {
        /// Echoed in [`DynamicReport::Fetched`].
        ticket: u64,
        /// The rank.
        member: Member,
    },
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
    /// The tag of the PMIx server's request number `id`.
    pub fn pmix(id: u64) -> Self {
        Self {
            protocol: Protocol::Pmix,
            id: RequestId(id),
        }
    }
}
