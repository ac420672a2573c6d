//! The plain terms in which ranks and hosts are described.
//!
//! Messages carry them, and the `rankrun` crate hands them to its users. So unlike the messages,
//! they change only in ways that break no embedder.

mod link;
mod process;
mod trouble;

pub use link::LinkFailure;
pub use process::{Phase, Status, Stream, Usage, signal_name};
pub use trouble::{Clue, Trouble, describe};
