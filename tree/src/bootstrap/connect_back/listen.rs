//! The parent's side: one port that admits each awaited host once.
//!
//! Handshakes run concurrently, so a silent client delays nobody. Their number is bounded: a
//! new client past the bound displaces the oldest.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use super::handshake;
use super::handshake::Key;
use super::{Reader, Ticket, Writer};
use crate::host_names::own_addresses;
use crate::protocol::{Network, PortRange};

/// How many clients beyond the awaited hosts' own may be in mid-handshake.
pub(super) const SPARE_HANDSHAKES: usize = 128;
/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: u32 = 65535;

impl Network {
    /// Fails, naming the interfaces that this host has, if the chosen one is not among them.
    pub fn check(&self) -> io::Result<()> {
        let found = addresses(self.interface.as_deref());
        found.map(drop).map_err(io::Error::other)
    }
}

/// Why no port could be opened, or kept open.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ListenError {
    #[error("this host has no interface '{wanted}' with an address (it has {})", known.join(", "))]
    Interface { wanted: String, known: Vec<String> },
    #[error("no port from {} to {} is free", .0.low, .0.high)]
    Ports(PortRange),
    #[error("cannot listen for proxies: {0}")]
    Io(#[from] io::Error),
}

/// Waits for hosts to connect. Dropping it closes the port.
pub(crate) struct Listener {
    /// `None` once no host is awaited.
    socket: Option<TcpListener>,
    ticket: Ticket,
    awaited: BTreeSet<String>,
    handshakes: JoinSet<io::Result<(String, Reader, Writer)>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Listener {
    /// Opens a port for `hosts`, with a new key.
    pub(crate) fn open(
        network: &Network,
        hosts: impl IntoIterator<Item = String>,
    ) -> Result<Self, ListenError> {
        let addresses = addresses(network.interface.as_deref())?;
        let local = match addresses[..] {
            [only] => only,
            _ if addresses.iter().any(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let socket = bind_in(local, network.ports.unwrap_or_default())?;
        let mut key = Key::default();
        getrandom::fill(&mut key).map_err(io::Error::from)?;
        Ok(Self {
            ticket: Ticket {
                key,
                port: socket.local_addr()?.port(),
                addresses,
            },
            socket: Some(socket),
            awaited: hosts.into_iter().collect(),
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
        })
    }

    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket.clone()
    }

    /// Stops admitting `host`, and closes the port if it was the last.
    pub(crate) fn revoke(&mut self, host: &str) {
        self.awaited.remove(host);
        if self.awaited.is_empty() {
            self.socket = None;
            self.handshakes.abort_all();
        }
    }

    /// The next host to join; never ready once none is awaited. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<(String, Reader, Writer), ListenError> {
        while let Some(socket) = &self.socket {
            tokio::select! {
                biased;
                Some(outcome) = self.handshakes.join_next() => {
                    // One byte into an empty socket buffer does not wait, so nothing is lost
                    // to a cancellation here.
                    if let Ok(Ok((host, reader, mut writer))) = outcome
                        && self.awaited.contains(&host)
                        && tokio::task::unconstrained(acknowledge(&mut writer)).await.is_ok()
                    {
                        self.revoke(&host);
                        return Ok((host, reader, writer));
                    }
                }
                client = socket.accept() => match client {
                    Ok((client, _)) => self.start_handshake(client),
                    Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                        if !self.abort_oldest() {
                            return Err(error.into());
                        }
                        tokio::task::yield_now().await;
                    }
                    // Linux reports a client's own network errors through accept.
                    Err(_) => tokio::task::yield_now().await,
                },
            }
        }
        std::future::pending().await
    }

    fn start_handshake(&mut self, client: TcpStream) {
        self.oldest_first.retain(|task| !task.is_finished());
        let expected = self.awaited.len() * self.ticket.addresses.len();
        if self.oldest_first.len() >= expected + SPARE_HANDSHAKES {
            self.abort_oldest();
        }
        let key = self.ticket.key;
        self.oldest_first
            .push_back(self.handshakes.spawn(async move {
                let (mut reader, writer) = handshake::respond(client, &key).await?;
                let mut host = vec![0; reader.read_u8().await?.into()];
                reader.read_exact(&mut host).await?;
                Ok((String::from_utf8_lossy(&host).into_owned(), reader, writer))
            }));
    }

    fn abort_oldest(&mut self) -> bool {
        self.oldest_first
            .pop_front()
            .inspect(AbortHandle::abort)
            .is_some()
    }
}

/// Tells a client that it is admitted.
async fn acknowledge(writer: &mut Writer) -> io::Result<()> {
    writer.write_u8(0).await?;
    writer.flush().await
}

/// The addresses for proxies to try: one of `interface`, else all that others could reach.
fn addresses(interface: Option<&str>) -> Result<Vec<IpAddr>, ListenError> {
    let mut all: Vec<(String, IpAddr)> = own_addresses()
        .map_err(io::Error::from)?
        .filter(|(entry, _)| entry.flags.contains(InterfaceFlags::IFF_UP))
        // A link-local address means nothing without the client's own interface.
        .filter(|(_, address)| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
        .map(|(entry, address)| (entry.interface_name, address))
        .collect();
    all.sort_by_key(|(_, address)| address.is_ipv6());
    let Some(wanted) = interface else {
        let external: Vec<_> = all
            .iter()
            .map(|entry| entry.1)
            .filter(|a| !a.is_loopback())
            .collect();
        return Ok(if external.is_empty() {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            external
        });
    };
    match all.iter().find(|(name, _)| name == wanted) {
        Some(&(_, address)) => Ok(vec![address]),
        None => {
            let known: BTreeSet<_> = all.into_iter().map(|(name, _)| name).collect();
            Err(ListenError::Interface {
                wanted: wanted.to_owned(),
                known: Vec::from_iter(known),
            })
        }
    }
}

fn bind_in(address: IpAddr, ports: PortRange) -> Result<TcpListener, ListenError> {
    for port in ports.low..=ports.high {
        match bind(SocketAddr::new(address, port)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return Ok(outcome?),
        }
    }
    Err(ListenError::Ports(ports))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    if address.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    // Otherwise launches in a row would use up a narrow range with ports in TIME_WAIT.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
