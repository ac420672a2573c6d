//! A loopback TCP port that admits only this process's user.
//!
//! TCP has no peer credentials, so the owner of the peer's socket is looked up in the kernel's table.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// Every rank of a host may connect at once.
const BACKLOG: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Loopback {
    listener: TcpListener,
    address: SocketAddrV4,
}

impl Loopback {
    /// Listens on a free port. Fails if nobody could connect to it.
    pub(crate) fn bind() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        if !is_up(&socket)? {
            return Err(io::Error::other("the loopback interface is down"));
        }
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, socket.local_addr()?.port());
        let listener = socket.listen(BACKLOG)?;
        Ok(Self { listener, address })
    }

    pub(crate) fn address(&self) -> SocketAddrV4 {
        self.address
    }

    /// The next connection from our own user. Others are closed.
    pub(crate) async fn accept(&self) -> io::Result<TcpStream> {
        loop {
            let (stream, peer) = self.listener.accept().await?;
            if let SocketAddr::V4(peer) = peer
                && owner(peer, self.address)? == Some(nix::unistd::geteuid().as_raw())
            {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            tracing::warn!(%peer, "refused a connection from another user");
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

/// The user whose socket is connected from `from` to `to`.
fn owner(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Option<u32>> {
    /// A socket that its process has closed is in another state, and is listed as root's.
    const ESTABLISHED: &str = "01";
    let spell = |address: SocketAddrV4| {
        let ip = u32::from_ne_bytes(address.ip().octets());
        format!("{ip:08X}:{:04X}", address.port())
    };
    let wanted = format!(": {} {} {ESTABLISHED} ", spell(from), spell(to));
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
