//! A launch's part in MPI's dynamic process management: it starts the worlds that its ranks
//! [`spawn`], and says why they find no [`partners`]. The session's broker serves all other requests.

pub(super) mod partners;
pub(crate) mod spawn;

use rankrun_pmi::{Answer, LauncherRequest, Spawn, SpawnProgram};
use rankrun_tree::protocol::dynamic::{DynamicOrder, DynamicReport, RequestTag};
use rankrun_tree::protocol::{HostId, Order};

/// Where the answer to a spawn goes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Requester {
    pub(crate) world: u32,
    host: HostId,
    tag: RequestTag,
}

impl Requester {
    /// The order that tells the rank which world it has spawned.
    pub(crate) fn answer(&self, world: u32, name: String) -> Order {
        Order::Dynamic(Box::new(DynamicOrder::Answer {
            requests: vec![(self.host, self.tag)],
            answer: Answer::Spawned { world, name },
            layouts: Vec::new(),
        }))
    }
}

/// A rank's request for a new world.
#[derive(Debug)]
pub(crate) struct SpawnRequest {
    pub(crate) requester: Requester,
    pub(crate) rank: u32,
    pub(crate) programs: Vec<SpawnProgram>,
    pub(crate) preput: Vec<(Vec<u8>, Vec<u8>)>,
}

impl SpawnRequest {
    /// The spawn in a report that `host` sent for `world`, if it is one.
    pub(crate) fn from_report(world: u32, host: HostId, report: DynamicReport) -> Option<Self> {
        let DynamicReport::Request {
            tag,
            rank,
            request: LauncherRequest::Spawn(Spawn { programs, preput }),
            ..
        } = report
        else {
            return None;
        };
        Some(Self {
            requester: Requester { world, host, tag },
            rank: rank?,
            programs,
            preput,
        })
    }
}
