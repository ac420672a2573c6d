//! Runs and serves the ranks of rankrun jobs on one host.
//!
//! This crate is the inside of the `rankrun` crate, which is the one to depend on.
//!
//! Imports run one way. `serve` makes this process a proxy and runs a `host`, which gives each
//! world a task in `world`. That uses `output`, `pmi`, `pmix`, `staging` and `diagnose`, which use only
//! `ranks`, `poller`, `predecessor` and `reporter`.

mod diagnose;
mod host;
mod output;
mod pmi;
mod pmix;
mod poller;
mod predecessor;
mod private_folder;
mod ranks;
mod reporter;
mod serve;
mod staging;
mod world;

#[cfg(feature = "log")]
pub use serve::log_to_stderr;
pub use serve::{LocalProxy, PMIX_SERVER, serve_if_proxy};

// What the launcher's simulation needs to run worlds whose ranks are not processes.
#[doc(hidden)]
pub use {
    output::OutputPipe,
    ranks::{start::RankEvent, streams::RankStreams},
    world::{Ranks, Setup, Worlds},
};

// What the fuzzer needs to stage files without a proxy.
#[doc(hidden)]
pub use staging::{discard_copies, transfer_files};
