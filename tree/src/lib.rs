//! The tree of proxies, with the launcher at its root.
//!
//! Every node is the same: a [`Relay`](relay::Relay) that decides where messages go and owns no
//! socket, and a [`Node`](node::Node) that feeds it from the links.
//! The root differs only in having no ranks of its own.
//!
//! Imports run one way. Each of these may use only those above it:
//!
//! 1. [`protocol`]: the messages, as plain data. It imports no other module.
//! 2. [`flow_control`], [`host_names`] and [`output`]: credits, names and labels.
//! 3. [`link`]: messages over a pair of byte streams.
//! 4. [`bootstrap`]: starts a proxy on a host, and returns its link.
//! 5. [`relay`]: routes messages up and down, with no I/O.
//! 6. [`node`]: the event loop that joins the relay to the links.

pub mod bootstrap;
pub mod flow_control;
pub mod host_names;
pub mod link;
pub mod node;
pub mod output;
pub mod protocol;
pub mod relay;

use crate::protocol::Target;

/// Splits `hosts` among at most `fan_out` children, evenly and in order. Each child comes with the
/// hosts that are to be behind it. The launcher's own host is always an extra child with none.
pub fn split(hosts: Vec<Target>, fan_out: u32) -> Vec<(Target, Vec<Target>)> {
    let (local, remote): (Vec<_>, Vec<_>) = hosts.into_iter().partition(|host| host.local);
    let mut children = Vec::new();
    let mut remote = remote.into_iter();
    for left in (1..=remote.len().min(fan_out.max(1) as usize)).rev() {
        let behind = remote.len().div_ceil(left) - 1;
        children.extend(
            remote
                .next()
                .map(|head| (head, remote.by_ref().take(behind).collect())),
        );
    }
    children.extend(local.into_iter().map(|host| (host, Vec::new())));
    children
}
