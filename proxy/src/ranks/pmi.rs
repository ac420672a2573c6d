//! The sockets of a job's PMI server.
//!
//! A socket whose replies are not yet written is not read, which bounds what a rank can queue.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rankrun_pmi::{Connection, LocalRank, Server};

use super::poller::Poller;
use super::roster::Roster;
use crate::loopback::Loopback;
use crate::wire::{JobSpec, Trouble};

const READ_SIZE: usize = 16 << 10;

struct Socket {
    fd: OwnedFd,
    connection: Connection,
    unsent: VecDeque<Bytes>,
}

/// What [`Pmi::ready`] found.
pub(super) enum Ready {
    Sockets(Vec<usize>),
    Connected(io::Result<OwnedFd>),
}

pub(super) struct Pmi {
    pub(super) server: Server,
    poller: Poller,
    /// By connection.
    sockets: Vec<Option<Socket>>,
    port: Option<Loopback>,
    buffer: Vec<u8>,
}

impl Pmi {
    pub(super) fn new(spec: &JobSpec, roster: &Roster) -> io::Result<Self> {
        let ranks = roster.ranks.iter().map(|rank| LocalRank {
            rank: rank.number,
            appnum: rank.program,
        });
        Ok(Self {
            server: Server::new(spec.world.clone(), ranks.collect()),
            poller: Poller::new()?,
            sockets: Vec::new(),
            port: spec.pmi_port.then(Loopback::bind).transpose()?,
            buffer: vec![0; READ_SIZE],
        })
    }

    /// The number that each rank's socket gets, if it inherits one, and the variables that tell
    /// ranks where PMI is.
    pub(super) fn contact(&self, spec: &JobSpec) -> (Option<RawFd>, Vec<(&'static str, String)>) {
        let (number, mut variables) = match &self.port {
            Some(port) => (None, vec![("PMI_PORT", port.address().to_string())]),
            None => {
                let number = free_descriptor();
                (Some(number), vec![("PMI_FD", number.to_string())])
            }
        };
        variables.push(("PMI_JOBID", spec.world.name.clone()));
        variables.extend(
            spec.world
                .parent
                .as_ref()
                .map(|_| ("PMI_SPAWNED", "1".into())),
        );
        (number, variables)
    }

    /// Serves a socket. In port mode the client says which rank it is.
    pub(super) fn add(&mut self, fd: OwnedFd, rank: Option<u32>) -> io::Result<()> {
        let connection = self.server.connect(rank);
        self.sockets.resize_with(connection.index() + 1, || None);
        self.poller.add(&fd, connection.index())?;
        let unsent = VecDeque::new();
        self.sockets[connection.index()] = Some(Socket {
            fd,
            connection,
            unsent,
        });
        Ok(())
    }

    pub(super) async fn ready(&self) -> Ready {
        let accept = async {
            match &self.port {
                Some(port) => Ok(port.accept().await?.into_std()?.into()),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            sockets = self.poller.ready() => Ready::Sockets(sockets),
            socket = accept => Ready::Connected(socket),
        }
    }

    pub(super) fn serve(&mut self, ready: Ready) -> Result<(), Trouble> {
        match ready {
            Ready::Sockets(sockets) => sockets
                .into_iter()
                .try_for_each(|index| self.serve_one(index)),
            Ready::Connected(socket) => socket.and_then(|fd| self.add(fd, None)).map_err(|error| {
                self.port = None;
                Trouble::system("accept a PMI connection", error)
            }),
        }
    }

    /// Reads what a rank said just before it ended: an abort gets no reply, so it may be unread.
    pub(super) fn hear_last_words(&mut self, rank: u32) -> Result<(), Trouble> {
        let open = self
            .sockets
            .iter()
            .flatten()
            .map(|socket| socket.connection);
        let own: Vec<_> = open
            .filter(|&c| self.server.rank_of(c) == Some(rank))
            .collect();
        own.into_iter()
            .try_for_each(|connection| self.serve_one(connection.index()))
    }

    fn serve_one(&mut self, index: usize) -> Result<(), Trouble> {
        let Some(socket) = &mut self.sockets[index] else {
            return Ok(());
        };
        if !socket.unsent.is_empty() {
            if socket.flush() {
                self.poller.set_writing(&socket.fd, index, false);
            }
            return Ok(());
        }
        let connection = socket.connection;
        let result = match recv(
            socket.fd.as_raw_fd(),
            &mut self.buffer,
            MsgFlags::MSG_DONTWAIT,
        ) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(()),
            Ok(0) | Err(_) => Ok(false),
            Ok(read) => self
                .server
                .handle_bytes(connection, &self.buffer[..read])
                .map(|()| true),
        };
        let rank = self.server.rank_of(connection);
        if !matches!(result, Ok(true)) {
            self.poller.remove(&socket.fd);
            self.sockets[index] = None;
            self.server.handle_close(connection);
        }
        self.transmit();
        let error = |error: rankrun_pmi::ProtocolError| error.to_string();
        result
            .map(drop)
            .map_err(error)
            .map_err(|error| Trouble::Pmi { rank, error })
    }

    /// Writes the replies that the server has ready.
    pub(super) fn transmit(&mut self) {
        while let Some((connection, reply)) = self.server.poll_transmit() {
            if let Some(Some(socket)) = self.sockets.get_mut(connection.index()) {
                socket.unsent.push_back(reply);
                if socket.unsent.len() == 1 && !socket.flush() {
                    self.poller
                        .set_writing(&socket.fd, connection.index(), true);
                }
            }
        }
    }
}

impl Socket {
    /// Returns whether nothing is left to send.
    fn flush(&mut self) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        while let Some(reply) = self.unsent.front_mut() {
            match send(self.fd.as_raw_fd(), reply, flags) {
                Ok(sent) if sent < reply.len() => reply.advance(sent),
                Err(Errno::EAGAIN | Errno::EINTR) => return false,
                // After an error the rank is gone, and the next read says so.
                Ok(_) | Err(_) => drop(self.unsent.pop_front()),
            }
        }
        true
    }
}

/// A low number, which any shell can redirect, that is not one the caller passed down to the ranks.
/// It avoids 3 to 5, which scripts like to use.
#[allow(unsafe_code)]
fn free_descriptor() -> RawFd {
    // SAFETY: asking for a descriptor's flags changes nothing, and fails if it is not open.
    let is_passed_down = |fd: &RawFd| unsafe { libc::fcntl(*fd, libc::F_GETFD) } == 0;
    (6..).find(|fd| !is_passed_down(fd)).unwrap_or(6)
}
