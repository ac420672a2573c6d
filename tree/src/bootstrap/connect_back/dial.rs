//! The proxy's side: connect to every address of the parent at once, and join through the first
//! that proves to be the parent.
//!
//! An address may lead nowhere, or to another machine: every host may own the same private address
//! on a container bridge. So only a finished handshake selects an address, not a connection alone.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::handshake;
use super::handshake::Key;
use super::{Reader, Ticket, Writer};

/// Long enough for three lost SYNs, which the kernel repeats after 1, 3 and 7 seconds.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);
/// The pause before each retry. A listener with too many pending handshakes drops the oldest, which
/// may be ours.
const PAUSES_MS: [u64; 4] = [10, 50, 250, 1000];

/// Why a proxy did not join. It exits with the number, which is all that TM passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DialError {
    #[error("no route, or the connection was refused")]
    Unreachable = 111,
    #[error("no answer")]
    Silent,
    #[error("whatever answered did not admit it")]
    Rejected,
    #[error(
        "it did not get the launch's key, which comes in its environment or, under pbs_tmrsh, in a home directory that the hosts must share"
    )]
    NoTicket,
}

impl DialError {
    pub(crate) fn from_exit_code(code: u8) -> Option<Self> {
        [
            Self::Unreachable,
            Self::Silent,
            Self::Rejected,
            Self::NoTicket,
        ]
        .into_iter()
        .find(|&error| error as u8 == code)
    }

    /// The full message, with the remedy.
    pub(crate) fn explain(self, ticket: &Ticket) -> String {
        if self == Self::NoTicket {
            return format!("the proxy could not connect back: {self}");
        }
        format!(
            "the proxy could not connect back to {}: {self} (-iface and MPIEXEC_PORT_RANGE choose \
             another address and port)",
            ticket.describe_endpoint()
        )
    }
}

/// Joins the parent that issued `ticket`, as the proxy of `host`. Each TCP connection has
/// `connect_timeout`, and the whole has [`DEADLINE`].
pub(crate) async fn dial(
    ticket: &Ticket,
    host: &str,
    connect_timeout: Duration,
) -> Result<(Reader, Writer), DialError> {
    let turn = Arc::new(Semaphore::new(1));
    let mut attempts = JoinSet::new();
    for &address in &ticket.addresses {
        let address = SocketAddr::new(address, ticket.port);
        attempts.spawn(try_address(
            address,
            ticket.key,
            host.to_owned(),
            Arc::clone(&turn),
            connect_timeout,
        ));
    }
    let first = async {
        let mut failure = DialError::Unreachable;
        while let Some(Ok(attempt)) = attempts.join_next().await {
            match attempt {
                Ok(link) => return Ok(link),
                Err(DialError::Unreachable) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    };
    timeout(DEADLINE, first)
        .await
        .unwrap_or(Err(DialError::Silent))
}

async fn try_address(
    address: SocketAddr,
    key: Key,
    host: String,
    turn: Arc<Semaphore>,
    connect_timeout: Duration,
) -> Result<(Reader, Writer), DialError> {
    let mut pauses = PAUSES_MS.into_iter();
    loop {
        let socket = timeout(connect_timeout, TcpStream::connect(address))
            .await
            .or(Err(DialError::Silent))?
            .or(Err(DialError::Unreachable))?;
        if let Ok(link) = join(socket, &key, &host, &turn).await {
            return Ok(link);
        }
        sleep(Duration::from_millis(
            pauses.next().ok_or(DialError::Rejected)?,
        ))
        .await;
    }
}

/// Sends this host's name and waits to be admitted. `turn` lets one connection do so at a time, and
/// none after a success, so that both sides keep the same connection.
async fn join(
    socket: TcpStream,
    key: &Key,
    host: &str,
    turn: &Semaphore,
) -> io::Result<(Reader, Writer)> {
    let (mut reader, mut writer) = handshake::initiate(socket, key).await?;
    let turn = turn.acquire().await.map_err(io::Error::other)?;
    writer
        .write_all(&[&[host.len() as u8], host.as_bytes()].concat())
        .await?;
    writer.flush().await?;
    reader.read_u8().await?;
    turn.forget();
    Ok((reader, writer))
}
