//! Carries one rank's connection to the port that libpmix really listens on.
//!
//! libpmix cannot be handed a socket, and it does not exist yet when the ranks are told where to
//! connect. Standing in between also saves time: libpmix writes a message in two parts, and the
//! second waits 40 ms for the first to be acknowledged unless the reader asks for quick ACKs.

use std::io;
use std::net::Ipv4Addr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

/// A client names its namespace within this many bytes.
const GREETING: usize = 4096;

/// A connection from a rank, and what has been read from it.
pub(super) struct Client(TcpStream, Vec<u8>);

/// Reads until the peer has named `namespace`. Whatever else finds the port, such as a monitor that
/// probes them all, must not start a server, or end the job for want of one.
pub(super) async fn greet(mut peer: TcpStream, namespace: String) -> Option<Client> {
    let mut said = Vec::with_capacity(GREETING);
    while memchr::memmem::find(&said, namespace.as_bytes()).is_none() {
        if said.len() >= GREETING || peer.read_buf(&mut said).await.ok()? == 0 {
            return None;
        }
    }
    Some(Client(peer, said))
}

/// Runs until both ends have closed. Fails only if the server cannot be reached.
pub(super) async fn relay(Client(mut client, said): Client, port: u16) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    server.set_nodelay(true)?;
    server.write_all(&said).await?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    // An end that breaks off is reported by its own exit.
    let _ = tokio::try_join!(copy(from_client, to_server), copy(from_server, to_client));
    Ok(())
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(32 << 10);
    while from.read_buf(&mut buffer).await? > 0 {
        // The kernel forgets this option as it goes.
        from.as_ref().set_quickack(true)?;
        to.write_all(&buffer).await?;
        buffer.clear();
    }
    to.shutdown().await
}
