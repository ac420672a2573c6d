//! How the ranks of a PyTorch or JAX job find each other. These frameworks use no PMI: rank 0
//! listens on a TCP port, and every rank reads its address from the environment.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{HostId, PortRange};

/// A library whose ranks need variables that MPI programs do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Framework {
    /// PyTorch. Ranks get the variables that `torchrun` sets.
    Torch,
    /// JAX. Ranks get the variables that a bare `jax.distributed.initialize()` reads.
    Jax,
}

/// Where the ranks of a world meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rendezvous {
    /// Whose variables tell them.
    pub framework: Framework,
    /// Where rank 0 is to listen.
    pub address: SocketAddr,
    /// Names the launch, and is the same in each of its attempts.
    pub run_id: String,
}

/// Asks every host for its addresses, and rank 0's host to reserve a port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkQuery {
    /// Rank 0's host.
    pub first: HostId,
    /// The ports to choose from. By default the kernel picks one.
    pub ports: Option<PortRange>,
    /// Whether the world has several hosts. If not, no address is needed.
    pub spans_hosts: bool,
}

/// One host's answer to a [`NetworkQuery`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostNetwork {
    /// The addresses that another host could reach, in the kernel's order.
    pub addresses: Vec<HostAddress>,
    /// On rank 0's host, the addresses to which its own name resolves.
    pub named: Vec<IpAddr>,
    /// On rank 0's host, the reserved port.
    pub port: Option<u16>,
}

/// An address of a network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostAddress {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits name its subnet.
    pub prefix: u32,
}

impl NetworkQuery {
    /// The ports to try in turn. Port 0 lets the kernel pick.
    pub fn ports_to_try(&self) -> RangeInclusive<u16> {
        let PortRange { low, high } = self.ports.unwrap_or_default();
        low..=high
    }
}
