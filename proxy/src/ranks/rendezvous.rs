//! This host's part in the rendezvous of a PyTorch or JAX job: its addresses, and rank 0's port.
//!
//! A port that was merely free when asked could go to another launch during the seconds that rank 0
//! takes to import its framework. So the proxy keeps a socket bound to it until the world ends. The
//! socket never listens and has `SO_REUSEADDR`, so the kernel gives the port to nobody who asks for
//! a free one, but lets rank 0's server, which sets that option too, bind it by number.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{setsockopt, sockopt};
use rankrun_process::threads;
use rankrun_tree::host_names::{own_addresses, own_name};
use rankrun_tree::protocol::{
    HostAddress, HostError, HostId, HostNetwork, NetworkQuery, WorldSpec,
};
use tokio::net::TcpSocket;

use super::local_ranks::LocalRanks;

/// After this long, a port whose world has not started is released at the next reservation.
const UNCLAIMED_TIMEOUT: Duration = Duration::from_secs(60);

/// The ports that were reserved for worlds which have not started yet.
static UNCLAIMED: Mutex<Vec<ReservedPort>> = Mutex::new(Vec::new());

/// Keeps a port reserved until it is dropped.
pub(crate) struct ReservedPort {
    port: u16,
    since: Instant,
    _socket: TcpSocket,
}

impl ReservedPort {
    /// Takes over the port of the world `spec`, if it has one and rank 0 is here.
    pub(crate) fn claim(spec: &WorldSpec, local_ranks: &LocalRanks) -> Option<Self> {
        let rendezvous = spec.rendezvous.as_ref();
        let rendezvous = rendezvous.filter(|_| local_ranks.ranks[0].number == 0)?;
        let mut unclaimed = UNCLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_ours = |reserved: &Self| reserved.port == rendezvous.address.port();
        let index = unclaimed.iter().position(is_ours)?;
        Some(unclaimed.swap_remove(index))
    }
}

/// The answer of this host, whose id is `host`.
pub(crate) async fn answer(query: NetworkQuery, host: HostId) -> Result<HostNetwork, HostError> {
    let mut network = HostNetwork::default();
    if query.spans_hosts {
        network.addresses =
            addresses().map_err(|error| HostError::system("list the network interfaces", error))?;
    }
    if host == query.first {
        if network.addresses.len() > 1 {
            let named = threads::on_thread("resolve", resolve_own_name).await;
            network.named = named.unwrap_or_default();
        }
        let port = reserve(&query);
        network.port =
            Some(port.map_err(|error| HostError::system("reserve a port for rank 0", error))?);
    }
    Ok(network)
}

fn addresses() -> nix::Result<Vec<HostAddress>> {
    let is_local = |ip: IpAddr| match ip {
        IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unicast_link_local(),
    };
    let usable = own_addresses()?
        .filter(|(entry, ip)| entry.flags.contains(InterfaceFlags::IFF_RUNNING) && !is_local(*ip));
    let described = usable.filter_map(|(entry, ip)| {
        let mask = entry.netmask?;
        let prefix = match ip {
            IpAddr::V4(_) => mask.as_sockaddr_in()?.ip().to_bits().leading_ones(),
            IpAddr::V6(_) => mask.as_sockaddr_in6()?.ip().to_bits().leading_ones(),
        };
        Some(HostAddress {
            interface: entry.interface_name,
            ip,
            prefix,
        })
    });
    Ok(described.collect())
}

/// It may block on a name server.
fn resolve_own_name() -> Vec<IpAddr> {
    let found = (own_name(), 0).to_socket_addrs().into_iter().flatten();
    found.map(|address| address.ip()).collect()
}

fn reserve(query: &NetworkQuery) -> io::Result<u16> {
    let mut unclaimed = UNCLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
    unclaimed.retain(|reserved| reserved.since.elapsed() < UNCLAIMED_TIMEOUT);
    // Rank 0 listens on all addresses of both families, so the port must be free on all of them.
    let (socket, any) = match TcpSocket::new_v6() {
        Ok(socket) => {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
            (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED))
        }
        Err(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
    };
    let mut bound = Ok(());
    for port in query.ports_to_try() {
        bound = socket.bind(SocketAddr::new(any, port));
        if bound.is_ok() {
            break;
        }
    }
    bound?;
    // Set only now: with it, the bind would have succeeded on another launch's reserved port.
    socket.set_reuseaddr(true)?;
    let port = socket.local_addr()?.port();
    unclaimed.push(ReservedPort {
        port,
        since: Instant::now(),
        _socket: socket,
    });
    Ok(port)
}

/// The interface whose address this host uses to reach `peer`. Connecting a UDP socket only looks
/// up the route, and sends nothing.
pub(crate) fn interface_towards(peer: SocketAddr) -> Option<String> {
    let any: IpAddr = match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    let source = socket.local_addr().ok()?.ip();
    let (entry, _) = own_addresses().ok()?.find(|(_, ip)| *ip == source)?;
    Some(entry.interface_name)
}
