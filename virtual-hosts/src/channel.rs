//! Requests and replies between two processes, over a blocking socket.
//!
//! The two sides take turns, so no message is ever buffered behind another, and polling the socket
//! tells whether one has come.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Debug)]
pub(crate) struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// The channel of a helper process, which is its standard input.
    pub(crate) fn on_stdin() -> io::Result<Self> {
        Ok(Self::new(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_stdvec_cobs(message).map_err(io::Error::other)?;
        self.0.get_mut().write_all(&bytes)
    }

    /// Fails once the other side has closed.
    pub(crate) fn receive<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        let mut bytes = Vec::new();
        match self.0.read_until(0, &mut bytes)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => postcard::from_bytes_cobs(&mut bytes).map_err(io::Error::other),
        }
    }

    pub(crate) fn call<M: DeserializeOwned>(&mut self, request: &impl Serialize) -> io::Result<M> {
        self.send(request)?;
        self.receive()
    }

    /// Closes it for the other side, even if a forked child has a copy of this end.
    pub(crate) fn close(&self) {
        let _ = self.0.get_ref().shutdown(Shutdown::Both);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}
