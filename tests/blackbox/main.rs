//! Tests of the `rankrun` binary from the outside, on the testbed.
//!
//! `scripts/test` runs every test with `multi_host::` in its path twice: on namespaces, and in
//! Docker containers.

mod dynamic;
mod libraries;
mod pmix;
mod testbed;
