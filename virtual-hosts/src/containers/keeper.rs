//! The keeper: the helper process that makes the hosts' network, and removes the containers and
//! the network once its owner is gone.
//!
//! It starts before any container or network is made, so the owner may die at any moment.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::runtime::{Runtime, mentions};
use crate::VirtualHostsError;
use crate::helper::Owner;

/// The range from which subnets are taken, and the prefix length of each, which fits the most hosts.
const RANGE: (Ipv4Addr, u32) = (Ipv4Addr::new(10, 76, 0, 0), 14);
const PREFIX: u32 = 23;
/// How many subnets are tried, and how Docker and Podman say that one is in use.
const SUBNET_TRIES: u32 = 32;
const SUBNET_IN_USE: [&str; 2] = ["overlaps", "already used"];

const REMOVAL_TRIES: u32 = 50;
const REMOVAL_PAUSE: Duration = Duration::from_millis(200);

/// The containers and the network of one owner.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Group {
    pub(super) runtime: Runtime,
    /// The network's name, which is also in the label of every container.
    pub(super) name: String,
}

/// The first address of the hosts' network. We choose it, because a container can be given its
/// address only in such a network, and the hosts' addresses must be known before they start.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Subnet(Ipv4Addr);

impl Subnet {
    fn random() -> Self {
        let number = super::random() % (1 << (PREFIX - RANGE.1));
        Self((RANGE.0.to_bits() + (number << (32 - PREFIX))).into())
    }

    /// The address of the host at `index`. Docker reserves the first one for a gateway.
    pub(super) fn address(self, index: usize) -> Ipv4Addr {
        (self.0.to_bits() + 2 + index as u32).into()
    }
}

/// Serves the owner. Returns the exit status once everything is removed.
pub(crate) fn keep() -> io::Result<u8> {
    let mut owner = Owner::attach()?;
    let group: Group = owner.channel.receive()?;
    let made = group.make_network();
    let _ = owner.channel.send(&made);
    if made.is_ok() {
        owner.next_request::<()>();
        group.remove().map_err(io::Error::other)?;
    }
    Ok(0)
}

impl Group {
    pub(super) fn label(&self) -> String {
        format!("rankrun.virtual-hosts={}", self.name)
    }

    fn make_network(&self) -> Result<Subnet, VirtualHostsError> {
        // Even an internal network reaches this machine, unless its bridge gets no address.
        let no_gateway = match self.runtime.is_podman {
            true => "--disable-dns",
            false => "--opt=com.docker.network.bridge.inhibit_ipv4=true",
        };
        let (label, mut tries) = (self.label(), 1..SUBNET_TRIES);
        loop {
            let subnet = Subnet::random();
            let addresses = format!("--subnet={}/{PREFIX}", subnet.0);
            let create = ["network", "create", "--internal", no_gateway, &addresses];
            let create = [&create[..], &["--label", &label, &self.name]].concat();
            match self.runtime.output("make the hosts' network", &create) {
                Err(error) if mentions(&error, &SUBNET_IN_USE) && tries.next().is_some() => {}
                result => return result.map(|_| subnet),
            }
        }
    }

    /// It takes more than one try if a container is just starting, or is removing itself. Once the
    /// network is gone, no host can start.
    pub(super) fn remove(&self) -> Result<(), VirtualHostsError> {
        let action = format!("remove the containers and the network {}", self.name);
        let run = |args: &[&str]| self.runtime.output(&action, args);
        let filter = format!("--filter=label={}", self.label());
        let list = || run(&["ps", "--all", "--quiet", &filter]);
        let mut tries = 1..REMOVAL_TRIES;
        loop {
            let found = list()?;
            let result = match &Vec::from_iter(found.lines())[..] {
                [] => run(&["network", "rm", &self.name]).map(|_| true),
                ids => run(&[&["rm", "--force", "--volumes"], ids].concat()).map(|_| false),
            };
            match result {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if tries.next().is_none() => return Err(error),
                Err(_) => std::thread::sleep(REMOVAL_PAUSE),
            }
        }
    }
}
