//! A loopback TCP port that admits only this process's user.
//!
//! TCP has no peer credentials, so the kernel is asked who owns the peer's socket: one `sock_diag`
//! request for each connection, whose cost does not depend on how many sockets the host has.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::private_socket::after_refusal;

/// Thousands of clients may connect at once.
const BACKLOG: u32 = 4096;
/// The kernel's numbers for two TCP states. A socket that its process has closed is in neither,
/// and is listed as root's.
const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;

/// A listener on 127.0.0.1.
#[derive(Debug)]
pub struct Loopback {
    listener: TcpListener,
    address: SocketAddrV4,
}

impl Loopback {
    /// Listens on a free port. Fails if nobody could connect to it.
    pub fn bind() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        if !is_up(&socket)? {
            return Err(io::Error::other("the loopback interface is down"));
        }
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, socket.local_addr()?.port());
        let listener = socket.listen(BACKLOG)?;
        Ok(Self { listener, address })
    }

    /// The address to connect to.
    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }

    /// The next connection from our own user. Others are closed.
    pub async fn accept(&self) -> io::Result<TcpStream> {
        loop {
            let (stream, peer) = self.listener.accept().await?;
            if let SocketAddr::V4(peer) = peer
                && self.owner(peer)? == Some(nix::unistd::geteuid().as_raw())
            {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            drop(stream);
            after_refusal().await;
        }
    }

    /// The user whose socket is connected from `peer` to this port.
    fn owner(&self, peer: SocketAddrV4) -> io::Result<Option<u32>> {
        if let Ok((state, uid)) = sock_diag(peer, self.address) {
            return Ok((state == ESTABLISHED).then_some(uid));
        }
        // A kernel without `tcp_diag` gives the same error as for a peer that is gone. Only such
        // a kernel does not find the listener either.
        match sock_diag(self.address, SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0)) {
            Ok((LISTEN, _)) => Ok(None),
            _ => owner_in_table(peer, self.address),
        }
    }
}

/// Binding to 127.0.0.1 succeeds even while the interface is down.
#[allow(unsafe_code)]
fn is_up(socket: &impl AsRawFd) -> io::Result<bool> {
    // SAFETY: all zeroes are a valid `ifreq`, this request writes within it, and what it writes is
    // the union's field of flags.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        let result = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &mut request);
        nix::errno::Errno::result(result)?;
        Ok(i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_UP != 0)
    }
}

/// The state and the owner of the TCP socket with these two ends. See `sock_diag(7)`.
fn sock_diag(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<(u8, u32)> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    let request = [
        // nlmsghdr: length, type, flags, sequence number and sender.
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2: family, protocol, no extensions, all states.
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        // inet_diag_sockid: ports, addresses of 16 bytes, any interface, no cookie.
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &local.ip().octets(),
        &[0; 12],
        &remote.ip().octets(),
        &[0; 12],
        &[0; 4],
        &[0xff; 8],
    ];
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
    let netlink = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
    // The kernel queues its reply before `send` returns.
    let mut reply = [0; 88];
    send(netlink.as_raw_fd(), &request.concat(), MsgFlags::empty())?;
    recv(netlink.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    // After the header of 16 bytes, inet_diag_msg has the state at 1 and the uid at 64.
    let uid = [reply[80], reply[81], reply[82], reply[83]];
    Ok((reply[17], u32::from_ne_bytes(uid)))
}

/// As [`Loopback::owner`], for kernels and sandboxes without `sock_diag`.
///
/// This runs for each connection, so it stops at the matching row and parses no other. The parser of
/// `procfs-core` reads the row of every socket on the host, and fails if it does not know one's state.
fn owner_in_table(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Option<u32>> {
    let spell = |address: SocketAddrV4| {
        let ip = u32::from_ne_bytes(address.ip().octets());
        format!("{ip:08X}:{:04X}", address.port())
    };
    let wanted = format!(": {} {} {ESTABLISHED:02X} ", spell(from), spell(to));
    // The table is read in pieces, and an entry can slip between two while others come and go.
    for _ in 0..3 {
        for line in BufReader::new(std::fs::File::open("/proc/net/tcp")?).lines() {
            if let Some((_, rest)) = line?.split_once(&wanted) {
                return Ok(rest
                    .split_whitespace()
                    .nth(3)
                    .and_then(|uid| uid.parse().ok()));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peer_has_an_owner_only_while_it_is_connected() {
        let port = Loopback::bind().unwrap();
        let client = std::net::TcpStream::connect(port.address()).unwrap();
        let peer = SocketAddrV4::new(Ipv4Addr::LOCALHOST, client.local_addr().unwrap().port());
        let user = Some(nix::unistd::geteuid().as_raw());
        assert_eq!(port.owner(peer).unwrap(), user);
        assert_eq!(owner_in_table(peer, port.address()).unwrap(), user);

        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(port.owner(peer).unwrap(), None);
        assert_eq!(owner_in_table(peer, port.address()).unwrap(), None);
        // For ends that match no connection, the kernel reports a listener on the first of them.
        assert_eq!(port.owner(port.address()).unwrap(), None);
    }
}
