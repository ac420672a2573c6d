//! The survey of a world: each host's samples of what its ranks are doing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::RankView;

/// How much a host records of each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    /// One sample, taken before the next order is handled.
    QuickSample,
    /// Two samples a moment apart, whose difference shows what the ranks are doing now.
    Sample,
    /// A sample, and each rank's stack.
    Stacks,
    /// The stacks of ranks that are about to be ended. A rank that is paused for this gets the signal
    /// of [`Order::Terminate`](super::Order::Terminate) only at
    /// [`Order::EndTracing`](super::Order::EndTracing).
    FinalStacks {
        /// Whether the ranks that handle SIGTERM must not be paused.
        spares_handlers: bool,
    },
}

impl Depth {
    /// How long a host may take for [`FinalStacks`](Self::FinalStacks).
    pub const FINAL_STACKS_TIME: Duration = Duration::from_secs(10);
}

/// One host's answer to [`Order::Survey`](super::Order::Survey).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostSurvey {
    /// The number that the order gave.
    pub id: u32,
    /// Whether ranks here have put keys that no fence has delivered yet.
    pub has_puts: bool,
    /// The ranks that have not ended.
    pub ranks: Vec<RankView>,
}
