//! Tests of the `rankrun` binary from the outside, on the testbed.
//!
//! `scripts/test` runs every test with `multi_host::` in its path twice: on namespaces, and in
//! Docker containers.

mod check;
mod command_line;
mod containers;
mod coupled;
mod drivers;
mod dynamic;
mod endings;
mod environment;
mod events;
mod exhaustion;
mod faults;
mod gpus;
mod help;
mod job_scripts;
mod kernel;
mod libraries;
mod lost_data;
mod mapping;
mod mpi_programs;
mod mpir;
mod neighbours;
mod other_launchers;
mod other_users;
mod output_files;
mod pals;
mod peer_settings;
mod pinning;
mod pinning_flags;
mod placement;
mod pmix;
mod pool;
mod proxies;
mod python;
mod release;
mod restart;
mod scale;
mod schedulers;
mod sessions;
mod signals;
mod ssh;
mod staging;
mod streams;
mod terminals;
mod testbed;
mod torch;
mod ulfm;
mod virtual_hosts;
mod watch;
mod wrappers;
