//! Decides what to say and do when ranks find no partner to connect to, or lose theirs.
//!
//! A lookup that finds nothing is normal in a healthy job. So the user hears of one only if the job
//! fails soon afterwards, or keeps looking.

use std::time::Duration;

use crate::report::outcome::name_ranks;
use crate::run::control::Control;
use crate::session::broker::{BrokerNotice, PARTNER_TIMEOUT};
use crate::{Failure, Notice};

#[derive(Default)]
pub(crate) struct PartnerWatch {
    is_in_pool: bool,
    missing: Option<MissingName>,
    /// Whether the user has been told that launches can connect only in a pool.
    has_told: bool,
}

/// The name of the last lookup that found nothing.
struct MissingName {
    name: String,
    first_lookup: Duration,
    last_lookup: Duration,
}

impl PartnerWatch {
    pub(crate) fn new(is_in_pool: bool) -> Self {
        Self {
            is_in_pool,
            ..Self::default()
        }
    }

    /// Ends the launch if the ranks of `world` cannot go on, or else may return a notice.
    pub(crate) fn handle(
        &mut self,
        world: u32,
        notice: BrokerNotice,
        control: &mut Control,
        now: Duration,
    ) -> Option<Notice> {
        if !control.is_running() {
            return None;
        }
        let refuse = |call, rank, why: &str| Failure::System {
            action: format!("complete the {call} of {}", name_ranks(world, &[rank])),
            error: why.into(),
        };
        let failure = match notice {
            BrokerNotice::MissedBarrier { rank } => {
                control.fail_for_missed_barrier(world, rank, now);
                return None;
            }
            BrokerNotice::NameNotFound(name) => return self.note_missing(name, now),
            BrokerNotice::NobodyConnects {
                rank,
                is_whole_launch: false,
            } => return self.tell_once(Notice::NobodyConnects { world, rank }),
            BrokerNotice::NobodyConnects { rank, .. } => refuse(
                "MPI_Comm_accept",
                rank,
                "no rank of this launch is left to connect; to connect two launches, start both in one rankrun --pool",
            ),
            BrokerNotice::UnknownPort { rank } if self.is_in_pool => refuse(
                "MPI_Comm_connect",
                rank,
                "no running launch of this pool has opened the port",
            ),
            BrokerNotice::UnknownPort { rank } => refuse(
                "MPI_Comm_connect",
                rank,
                "this launch has not opened the port; to connect two launches, start both in one rankrun --pool",
            ),
            BrokerNotice::PossiblePartnerFailed(command) => {
                return Some(Notice::PossiblePartnerFailed { command });
            }
            BrokerNotice::PartnerFailed(command) => Failure::PartnerFailed { command },
        };
        self.missing = None;
        control.fail(failure, now);
        None
    }

    /// Call when a rank has failed. Returns a notice if a lookup may be the cause.
    pub(crate) fn explain_failure(&mut self, now: Duration) -> Option<Notice> {
        let missing = self.take_recent(now)?;
        self.tell_once(Notice::NameNotFound(missing.name))
    }

    fn note_missing(&mut self, name: String, now: Duration) -> Option<Notice> {
        let earlier = self.take_recent(now).filter(|earlier| earlier.name == name);
        let first_lookup = earlier.map_or(now, |earlier| earlier.first_lookup);
        if now - first_lookup >= PARTNER_TIMEOUT {
            return self.tell_once(Notice::NameNotFound(name));
        }
        self.missing = Some(MissingName {
            name,
            first_lookup,
            last_lookup: now,
        });
        None
    }

    fn take_recent(&mut self, now: Duration) -> Option<MissingName> {
        (self.missing.take()).filter(|missing| now - missing.last_lookup <= PARTNER_TIMEOUT)
    }

    fn tell_once(&mut self, notice: Notice) -> Option<Notice> {
        (!std::mem::replace(&mut self.has_told, true)).then_some(notice)
    }
}
