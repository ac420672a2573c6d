//! How far the ranks of one world are with PMI or PMIx, and what a rank's exit then means for the
//! others.

use std::collections::HashSet;

use bytes::Bytes;
use rankrun_process::Status;
use rankrun_tree::protocol::{HostId, Phase, Protocol};

use super::ControlRules;
use crate::{Failure, RankExit};

/// The most data in one fence.
pub const MAX_FENCE_BYTES: usize = 1 << 30;

/// One world's use of PMI or PMIx, and the fence that its ranks are in.
#[derive(Default)]
pub(super) struct Wireup {
    is_spawned: bool,
    pub(super) uses_pmi: bool,
    pub(super) uses_pmix: bool,
    /// For each protocol, a rank whose first init used it.
    first_clients: [Option<u32>; 2],
    /// The hosts that a fault-tolerant world has gone on without.
    pub(super) lost_hosts: HashSet<HostId>,
    /// Whether some rank is in the next fence.
    pub(super) is_waiting: bool,
    pub(super) fence: Vec<Bytes>,
    pub(super) fence_bytes: usize,
    /// The first exit that did not end the launch. It becomes fatal when a rank enters a fence.
    pub(super) first_exit: Option<RankExit>,
    /// The first such exit that was a failure before init. It becomes fatal at any rank's init.
    pub(super) first_failure_before_init: Option<RankExit>,
}

/// What a rank's exit means for the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Fine,
    /// It is reported and sets the exit status, but the others may finish.
    Failed,
    Fatal,
}

impl Wireup {
    pub(super) fn new(is_spawned: bool) -> Self {
        // The parent of a spawned world is waiting for it from the start.
        Self {
            is_spawned,
            uses_pmi: is_spawned,
            is_waiting: is_spawned,
            ..Self::default()
        }
    }

    /// Fails if the world has ranks of both PMI and PMIx, which would wait for each other for ever.
    pub(super) fn note_protocol(
        &mut self,
        protocol: Protocol,
        rank: Option<u32>,
    ) -> Result<(), Failure> {
        self.uses_pmix |= protocol == Protocol::Pmix;
        let client = &mut self.first_clients[protocol as usize];
        *client = client.or(rank);
        match self.first_clients {
            [Some(pmi), Some(pmix)] => Err(Failure::MixedLibraries { pmi, pmix }),
            _ => Ok(()),
        }
    }

    /// Decides what an exit means, and remembers it if it may become fatal later.
    pub(super) fn judge(&mut self, exit: &RankExit, rules: &ControlRules) -> Verdict {
        let abort_on_failure = rules.abort_on_failure;
        let has_failed = exit.status != Status::Exited(0);
        let was_killed = matches!(exit.status, Status::Killed { .. });
        let is_fatal = match exit.phase {
            Phase::Initialized => has_failed || self.is_waiting || !rules.allows_no_finalize,
            Phase::BeforeInit if self.is_waiting || has_failed && self.uses_pmi => true,
            Phase::BeforeInit => has_failed && abort_on_failure.unwrap_or(was_killed),
            Phase::Finalized => {
                let is_missed = self.is_waiting && !self.uses_pmix && !self.is_spawned;
                is_missed || has_failed && abort_on_failure == Some(true)
            }
        };
        if is_fatal {
            return Verdict::Fatal;
        }
        self.first_exit.get_or_insert_with(|| exit.clone());
        if has_failed && exit.phase == Phase::BeforeInit {
            self.first_failure_before_init
                .get_or_insert_with(|| exit.clone());
        }
        if has_failed {
            Verdict::Failed
        } else {
            Verdict::Fine
        }
    }
}

impl RankExit {
    pub(super) fn failure(&self, ended_job: bool) -> Failure {
        Failure::Ranks {
            world: self.world,
            ranks: vec![self.rank],
            hosts: vec![self.host.to_string()],
            status: self.status,
            phase: self.phase,
            ended_job,
            others_run: false,
            hint: None,
        }
    }
}
