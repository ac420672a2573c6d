//! `ifhn=` in a host list: the variables that make MPI libraries use one of this host's addresses.
//!
//! MPICH's ch3 device takes the name itself. Its ch4 device leaves the network to libfabric or UCX,
//! which take the name of an interface.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::{fs, io};

use rankrun_tree::host_names::own_addresses;
use rankrun_tree::protocol::HostError;

/// `name` is a host name, an address or an interface. This can block on a name server.
pub(super) fn variables(name: &str) -> Result<Vec<(&'static str, String)>, HostError> {
    let refuse =
        |cause: String| HostError::system(&format!("use ifhn={name}"), io::Error::other(cause));
    let own = own_addresses().map_err(|error| refuse(error.to_string()))?;
    let own = Vec::from_iter(own.map(|(entry, address)| (entry.interface_name, address)));
    let by_name = own.iter().filter(|(interface, _)| interface == name);
    let (interface, address) = match by_name.min_by_key(|(_, address)| address.is_ipv6()) {
        Some(found) => found,
        None => {
            let mut named = (name, 0).to_socket_addrs().map_err(|_| {
                let names = BTreeSet::from_iter(own.iter().map(|(name, _)| name.as_str()));
                let names = Vec::from_iter(names).join(", ");
                refuse(format!(
                    "it is neither a known host name nor an interface with an address, which here are {names}"
                ))
            })?;
            let found = named.find_map(|it| own.iter().find(|(_, address)| *address == it.ip()));
            found.ok_or_else(|| refuse("no interface of this host has that address".into()))?
        }
    };
    // An alias such as `eth0:1` is a second address of `eth0`.
    let interface = interface.split(':').next().unwrap_or(interface);
    let mut variables = vec![
        ("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", address.to_string()),
        ("MPICH_INTERFACE_HOSTNAME", address.to_string()),
        ("FI_TCP_IFACE", interface.into()),
        ("FI_SOCKETS_IFACE", interface.into()),
    ];
    // UCX has one list for all transports, and naming an IP interface there would turn RDMA off.
    let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
    variables.extend((!has_rdma).then(|| ("UCX_NET_DEVICES", interface.into())));
    Ok(variables)
}
