//! Times the steps of a launch's start-up that follow the order to start its ranks.

use rankrun_tree::protocol::Report;
use tokio::time::Instant;

use crate::StartupTimes;

/// Follows the reports of world 0.
pub(super) struct StartupTimer {
    pub(super) times: StartupTimes,
    ordered: Instant,
    first_contact: Option<Instant>,
}

impl StartupTimer {
    /// `times` has the steps that are already done.
    pub(super) fn start(times: StartupTimes) -> Self {
        Self {
            times,
            ordered: Instant::now(),
            first_contact: None,
        }
    }

    pub(super) fn observe(&mut self, report: &Report) {
        match (report, self.first_contact) {
            (Report::Started(..), None) => self.times.loading = self.ordered.elapsed(),
            (Report::UsesPmi, None) => {
                self.times.loading = self.ordered.elapsed();
                self.first_contact = Some(Instant::now());
            }
            (Report::Fence(piece), Some(contact)) if piece.last => {
                self.times.first_fence.get_or_insert(contact.elapsed());
            }
            _ => {}
        }
    }
}
