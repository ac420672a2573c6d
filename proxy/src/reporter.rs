//! The handle through which a world's tasks send reports up the tree.

use rankrun_tree::protocol::{HostError, HostId, Report, WorldId};

use tokio::sync::mpsc::UnboundedSender;

/// Sends one world's reports up the tree.
#[derive(Clone, Debug)]
pub(crate) struct ReportSender {
    id: WorldId,
    pub(crate) host: HostId,
    reports: UnboundedSender<(WorldId, Report)>,
}

impl ReportSender {
    /// A sender for the world `id` on `host`.
    pub(crate) fn new(
        id: WorldId,
        host: HostId,
        reports: UnboundedSender<(WorldId, Report)>,
    ) -> Self {
        Self { id, host, reports }
    }

    /// The world's number within its launch: 0 for the first, and more for spawned ones.
    pub(crate) fn world_number(&self) -> u32 {
        self.id.world
    }

    /// Queues a report for the parent node.
    pub(crate) fn send(&self, report: Report) {
        let _ = self.reports.send((self.id, report));
    }

    pub(crate) fn host_error(&self, host_error: HostError) {
        self.send(Report::HostError(self.host, host_error));
    }
}
