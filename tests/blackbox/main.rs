//! Tests of the `rankrun` binary from the outside, on the testbed.
//!
//! `scripts/test` runs every test with `multi_host::` in its path twice: on namespaces, and in
//! Docker containers.

mod check;
mod containers;
mod dynamic;
mod endings;
mod environment;
mod events;
mod job_scripts;
mod libraries;
mod mpi_programs;
mod pmix;
mod pool;
mod proxies;
mod schedulers;
mod signals;
mod streams;
mod command_line;
mod placement;
mod testbed;
mod watch;
