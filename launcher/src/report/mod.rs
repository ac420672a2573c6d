//! What a launch reports to its owner (events, the outcome, checks and surveys), and how each
//! displays.

pub(crate) mod check;
pub(crate) mod event;
mod format;
pub(crate) mod outcome;
pub(crate) mod pool;
pub(crate) mod restart;
pub(crate) mod survey;
