//! A link: frames in both directions over any pair of byte streams.
//!
//! This code only moves bytes. Reading and writing run concurrently, so that two ends that both
//! have much to send cannot deadlock.

pub(crate) mod connector;
pub mod greeting;
pub(crate) mod standby;

use std::io::{self, IoSlice};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::BytesMut;
use nix::sys::socket::{setsockopt, sockopt};
use rankrun_process::debugger::SharedWord;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use self::standby::{RawWriter, StandbyWriter, Unlocked};
use crate::flow_control::WINDOW;
use crate::protocol::LinkFailure;
use crate::protocol::codec;
use crate::protocol::codec::{Frame, Message};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

/// The smallest and the largest read. The size grows while the link is busy.
const READ_SIZES: (usize, usize) = (4 << 10, 256 << 10);
/// How many frames go into one write.
const WRITE_BATCH: usize = 256;

/// The two directions of a link.
pub struct Link {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// Read, but not yet decoded.
    unread: BytesMut,
    /// The socket under `writer`, until it is [shared](Self::share).
    raw: Option<RawWriter>,
    /// The lock between `writer` and a standby process.
    lock: Option<Arc<SharedWord>>,
    /// While this is true, [`run`](Self::run) neither reads nor writes.
    pub(crate) is_cut: Option<watch::Receiver<bool>>,
}

impl Link {
    /// A link over these streams.
    pub fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self {
            reader: Box::new(reader),
            writer: Box::new(writer),
            unread: BytesMut::new(),
            raw: None,
            lock: None,
            is_cut: None,
        }
    }

    /// Says how a standby process could write to this link.
    pub(crate) fn with_raw_writer(mut self, raw: RawWriter) -> Self {
        self.raw = Some(raw);
        self
    }

    /// Lets a standby process write between the frames of [`run`](Self::run), if this link allows that.
    pub(crate) fn share(&mut self) -> Option<StandbyWriter> {
        let raw = self.raw.take()?;
        let lock = self.lock.insert(Arc::new(SharedWord::new().ok()?)).clone();
        Some(StandbyWriter { raw, lock })
    }

    /// A link over a Unix socket.
    pub fn over(socket: UnixStream) -> io::Result<Self> {
        let (reader, writer) = watched(socket)?.into_split();
        Ok(Self::new(reader, writer))
    }

    /// Writes bytes at once, before [`run`](Self::run) takes over the link.
    pub(crate) async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await?;
        self.writer.flush().await
    }

    /// Reads one message, ahead of those that [`run`](Self::run) reads.
    pub(crate) async fn receive<M: Message>(&mut self) -> Result<M, LinkFailure> {
        let mut size = READ_SIZES.0;
        read_frame(&mut self.reader, &mut self.unread, &mut size).await
    }

    /// Writes what arrives in `outbox` and hands what it reads to `deliver`, until the other end
    /// closes. Once `outbox` is closed and empty, this end's writing half is shut.
    pub async fn run<M: Message>(
        self,
        outbox: UnboundedReceiver<Frame>,
        deliver: impl FnMut(M) + Send,
    ) -> LinkFailure {
        let writing = async {
            // A failed write means that the other end is gone; its last messages may still be
            // unread.
            let _ = write_frames(self.writer, outbox, self.lock).await;
            std::future::pending().await
        };
        let mut running = std::pin::pin!(async {
            tokio::select! {
                biased;
                never = writing => never,
                failure = read_frames(self.reader, self.unread, deliver) => failure,
            }
        });
        let Some(mut is_cut) = self.is_cut else {
            return running.await;
        };
        loop {
            tokio::select! {
                biased;
                true = async { is_cut.wait_for(|&cut| cut).await.is_ok() } => {}
                failure = &mut running => return failure,
            }
            let _ = is_cut.wait_for(|&cut| !cut).await;
        }
    }
}

/// Our end of a new socket for a link, and the child's, which can write a window of output without
/// waiting.
pub(crate) fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    setsockopt(&theirs, sockopt::SndBuf, &(WINDOW as usize))?;
    Ok((ours, theirs))
}

/// Makes a socket non-blocking and registers it with the tokio runtime.
pub(crate) fn watched(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

async fn read_frames<M: Message>(
    mut reader: impl AsyncRead + Unpin,
    mut buffer: BytesMut,
    mut deliver: impl FnMut(M),
) -> LinkFailure {
    let mut size = READ_SIZES.0;
    loop {
        match read_frame(&mut reader, &mut buffer, &mut size).await {
            Ok(message) => deliver(message),
            Err(failure) => return failure,
        }
    }
}

/// The next message. `size` is how much to ask of a read, and follows how busy the link is.
async fn read_frame<M: Message>(
    reader: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    size: &mut usize,
) -> Result<M, LinkFailure> {
    loop {
        if let Some(message) =
            codec::decode(buffer).map_err(|error| LinkFailure::Junk(error.to_string()))?
        {
            return Ok(message);
        }
        if buffer.capacity() - buffer.len() < READ_SIZES.0 / 4 {
            buffer.reserve(*size);
        }
        match reader.read_buf(buffer).await {
            Ok(0) | Err(_) => return Err(LinkFailure::Closed),
            Ok(read) => *size = (read * 2).clamp(READ_SIZES.0, READ_SIZES.1),
        }
    }
}

async fn write_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut outbox: UnboundedReceiver<Frame>,
    lock: Option<Arc<SharedWord>>,
) -> io::Result<()> {
    let mut frames = Vec::new();
    loop {
        let unlocked = lock.as_deref().map(Unlocked::new);
        if outbox.recv_many(&mut frames, WRITE_BATCH).await == 0 {
            break;
        }
        drop(unlocked);
        let parts = frames
            .iter()
            .flat_map(|frame| [&frame.head, &frame.payload]);
        let parts = parts.filter(|part| !part.is_empty());
        let mut slices: Vec<_> = parts.map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match writer.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        writer.flush().await?;
        frames.clear();
    }
    writer.shutdown().await
}
