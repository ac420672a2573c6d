//! The processes of a world's ranks: their environment, start, input and clean-up.
#![forbid(unsafe_code)]

pub(crate) mod cleanup;
pub(crate) mod environment;
pub(crate) mod executable;
mod limits;
pub(crate) mod local_ranks;
pub(crate) mod rendezvous;
pub(crate) mod signal_witness;
pub(crate) mod start;
pub(crate) mod stdin;
pub(crate) mod streams;
mod terminal_input;
