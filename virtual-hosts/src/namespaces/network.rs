//! The hosts' network: a veth pair from each host's `eth0` to a *port* in the holder's namespace,
//! which routes between them. This machine has no address on it, and gets no new interface.
//!
//! It is routed, not bridged, because all namespaces share one neighbour table of 1,024 entries,
//! which 33 hosts on a bridge would overflow. Here a host's only neighbour is the router. ARP is
//! off: a frame then goes to the sender's own hardware address, which both ends of a pair share.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use std::{fs, io};

use netlink_packet_core::{
    ErrorBuffer, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkBuffer,
    NetlinkMessage,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::failure::{During, Step, StepResult};

const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 0);
const PREFIX: u8 = 16;
/// Only the hosts' routes name it. No interface has this address.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 77, 255, 254);

const INTERFACE: &str = "eth0";
const LOOPBACK_INDEX: u32 = 1;
/// The index of the first port. It is far from that of any `eth0`: if the two ends of a pair have
/// the same index, the kernel takes up to a second to report their carrier.
const FIRST_PORT: u32 = 1000;
const CARRIER_TIMEOUT: Duration = Duration::from_secs(10);

/// The address of the host at `index`: 10.77.0.1, 10.77.0.2 and so on.
pub(super) fn address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(NETWORK.to_bits() + 1 + index as u32)
}

fn port(index: usize) -> u32 {
    FIRST_PORT + index as u32
}

/// Makes this process's new network namespace forward packets.
pub(super) fn become_router() -> StepResult<()> {
    turn_off_ipv6();
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").during(Step::MountKernelFiles)
}

/// New interfaces get no IPv6 address, which would lead nowhere. A kernel may lack IPv6.
fn turn_off_ipv6() {
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
}

/// Connects the host at `index` to `router`. The caller must be that host's process 1.
pub(super) fn connect(router: &Netlink, index: usize) -> StepResult<()> {
    turn_off_ipv6();
    let end = |number, name: String| {
        let mut end = link(number, LinkFlags::Noarp, true);
        // The first byte marks a hardware address as locally chosen.
        let hardware = [&[2, 0][..], &address(index).octets()].concat();
        end.attributes = vec![
            LinkAttribute::IfName(name),
            LinkAttribute::Address(hardware),
        ];
        end
    };
    let mut inside = end(0, INTERFACE.into());
    inside.attributes.push(LinkAttribute::NetNsPid(1));
    let mut pair = end(port(index), format!("port{index}"));
    pair.attributes.push(LinkAttribute::LinkInfo(vec![
        LinkInfo::Kind(InfoKind::Veth),
        LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(inside))),
    ]));
    let made = router.request(Message::NewLink(pair), NLM_F_CREATE);
    made.during(Step::MakeInterface)?;
    router.open_port(index)?;

    let host = Netlink::open()?;
    let interface = if_nametoindex(INTERFACE).during(Step::ConfigureNetwork)?;
    host.set_up(LOOPBACK_INDEX, true)?;
    host.add_address(interface, address(index))?;
    host.set_up(interface, true)?;
    // This replaces the route that came with the address.
    host.set_route((NETWORK, PREFIX), interface, Some(GATEWAY))
}

/// Waits until the kernel reports `eth0` as running. UCX and libfabric pass over it until then.
pub(super) fn await_carrier() -> StepResult<()> {
    let is_running = |it: InterfaceAddress| {
        it.interface_name == INTERFACE && it.flags.contains(InterfaceFlags::IFF_RUNNING)
    };
    let (began, mut pause) = (Instant::now(), Duration::from_micros(100));
    while !getifaddrs().during(Step::ConfigureNetwork)?.any(is_running) {
        if began.elapsed() > CARRIER_TIMEOUT {
            return Err(nix::Error::ETIMEDOUT).during(Step::ConfigureNetwork);
        }
        std::thread::sleep(pause);
        pause *= 2;
    }
    Ok(())
}

/// Takes a host's port down, as if its cable were pulled. The caller must be the holder.
pub(super) fn disconnect(index: usize) -> StepResult<()> {
    Netlink::open()?.set_up(port(index), false)
}

/// Undoes [`disconnect`].
pub(super) fn reconnect(index: usize) -> StepResult<()> {
    Netlink::open()?.open_port(index)
}

/// A message that turns `flag` of the interface `number` on or off.
fn link(number: u32, flag: LinkFlags, is_on: bool) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.header.change_mask) = (number, flag);
    message.header.flags.set(flag, is_on);
    message
}

/// A connection to the kernel, which configures one network namespace.
pub(super) struct Netlink(Socket);

impl Netlink {
    /// For the namespace that this process is in now.
    pub(super) fn open() -> StepResult<Self> {
        let socket = Socket::new(NETLINK_ROUTE);
        socket.map(Self).during(Step::ConfigureNetwork)
    }

    fn open_port(&self, index: usize) -> StepResult<()> {
        self.set_up(port(index), true)?;
        self.set_route((address(index), 32), port(index), None)
    }

    fn set_up(&self, interface: u32, is_up: bool) -> StepResult<()> {
        let message = Message::SetLink(link(interface, LinkFlags::Up, is_up));
        self.request(message, 0).during(Step::ConfigureNetwork)
    }

    fn add_address(&self, interface: u32, address: Ipv4Addr) -> StepResult<()> {
        let mut message = AddressMessage::default();
        let header = &mut message.header;
        (header.family, header.prefix_len, header.index) = (AddressFamily::Inet, PREFIX, interface);
        message.attributes = vec![AddressAttribute::Local(address.into())];
        let added = self.request(Message::NewAddress(message), NLM_F_CREATE);
        added.during(Step::ConfigureNetwork)
    }

    fn set_route(
        &self,
        (destination, prefix): (Ipv4Addr, u8),
        interface: u32,
        gateway: Option<Ipv4Addr>,
    ) -> StepResult<()> {
        let mut message = RouteMessage::default();
        message.header = RouteHeader {
            address_family: AddressFamily::Inet,
            destination_prefix_length: prefix,
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Static,
            scope: gateway.map_or(RouteScope::Link, |_| RouteScope::Universe),
            kind: RouteType::Unicast,
            ..RouteHeader::default()
        };
        message.attributes = vec![
            RouteAttribute::Destination(RouteAddress::Inet(destination)),
            RouteAttribute::Oif(interface),
        ];
        let gateway = gateway.map(|it| RouteAttribute::Gateway(RouteAddress::Inet(it)));
        message.attributes.extend(gateway);
        let set = self.request(Message::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE);
        set.during(Step::ConfigureNetwork)
    }

    /// Sends `message`, and waits for the kernel's acknowledgement.
    fn request(&self, message: Message, flags: u16) -> io::Result<()> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        // Reading only the code keeps the parsers of all other messages out of the executable.
        let (reply, _) = self.0.recv_from_full()?;
        let reply = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?;
        let reply = ErrorBuffer::new_checked(reply.payload()).map_err(io::Error::other)?;
        let error = |code: std::num::NonZeroI32| io::Error::from_raw_os_error(-code.get());
        reply.code().map(error).map_or(Ok(()), Err)
    }
}
