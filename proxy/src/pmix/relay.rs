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

/// Runs until both ends have closed. Fails only if the server cannot be reached.
pub(super) async fn relay(mut client: TcpStream, port: u16) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    server.set_nodelay(true)?;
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
