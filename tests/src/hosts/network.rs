//! The test hosts' network: one bridge, in a namespace of its own.
//!
//! This machine has no address on it and gets no new interface. So every testbed can use the same
//! addresses, and there is nothing to remove afterwards.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::process::Command;

use super::{Holder, TestHost};
use crate::workspace::output;

/// The address of the host with this index.
pub(super) fn address(index: usize) -> Ipv4Addr {
    let first = Ipv4Addr::new(10, 77, 0, 1).to_bits();
    Ipv4Addr::from_bits(first + u32::try_from(index).expect("a few hundred hosts"))
}

#[derive(Debug)]
pub(super) struct Switch(Holder);

impl Switch {
    pub(super) fn start() -> Self {
        let mut unshare = Command::new("unshare");
        let mut holder = Holder::start(unshare.args(["--net", "sh", "-c", "echo; exec cat"]));
        holder.wait_until_ready();
        Self(holder)
    }

    /// Gives each host an `eth0` on the bridge.
    pub(super) fn connect(&self, hosts: &[TestHost]) {
        // Without IPv6 addresses, hundreds of new interfaces do not flood each other.
        let mut ports = String::from("link add switch up type bridge mcast_snooping 0\n");
        for (port, host) in hosts.iter().enumerate() {
            let pid = host.pid();
            let _ = writeln!(
                ports,
                "link add port{port} type veth peer name eth0 netns {pid}"
            );
            let _ = writeln!(
                ports,
                "link set port{port} addrgenmode none master switch up"
            );
        }
        ip(self.0.0.id(), &ports);
        for host in hosts {
            host.ip(&format!(
                "link set lo up\naddress add {}/16 dev eth0\nlink set eth0 addrgenmode none\n\
                 link set eth0 up\n",
                host.address
            ));
        }
    }
}

/// Runs `ip` commands, one a line, in the network namespace of the process `pid`.
pub(super) fn ip(pid: u32, commands: &str) {
    let batch = tempfile::NamedTempFile::new().expect("a scratch file");
    std::fs::write(&batch, commands).expect("a scratch file");
    let mut nsenter = Command::new("nsenter");
    nsenter.args(["--net", "--target", &pid.to_string(), "ip", "-batch"]);
    output(nsenter.arg(batch.path()));
}
