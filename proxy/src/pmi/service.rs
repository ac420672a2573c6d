//! A PMI server with its sockets, which any thread can serve.
//!
//! The server is not locked during a read or write, so threads that serve different sockets hardly
//! wait for each other. A socket with unwritten replies is not read, which bounds what a rank can
//! queue. Lock order: a socket's `read_lock`, the state, a socket's `outbox`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rankrun_pmi::{Connection, Server};
use tokio::sync::Notify;

use crate::poller::Set;
use rankrun_tree::protocol::HostError;

pub(super) const READ_SIZE: usize = 16 << 10;

pub(super) struct PmiService {
    state: Mutex<State>,
    /// Notified when serving a socket left events or an error for the world's task.
    pub(super) notify: Notify,
}

struct State {
    server: Server,
    /// Indexed by [`Connection::index`]. `None` once closed.
    sockets: Vec<Option<Arc<Socket>>>,
    host_error: Option<HostError>,
}

struct Socket {
    fd: OwnedFd,
    connection: Connection,
    /// Held from a read until its bytes are handled, which keeps them in order.
    read_lock: Mutex<()>,
    outbox: Mutex<Outbox>,
}

struct Outbox {
    unsent: VecDeque<Bytes>,
    /// The epoll set that watches the socket.
    set: Set,
    /// Whether it is watched for room to write, and not for input.
    is_full: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PmiService {
    pub(super) fn new(server: Server) -> Self {
        let state = State {
            server,
            sockets: Vec::new(),
            host_error: None,
        };
        Self {
            state: Mutex::new(state),
            notify: Notify::new(),
        }
    }

    /// Adds a socket to one of `sets`, round-robin. Its epoll token is its connection's index.
    pub(super) fn add(&self, fd: OwnedFd, rank: Option<u32>, sets: &[Set]) -> io::Result<()> {
        let mut state = lock(&self.state);
        let connection = state.server.connect(rank);
        let index = connection.index();
        let set = sets[index % sets.len()].clone();
        state.sockets.resize_with(index + 1, || None);
        set.add(&fd, index)?;
        state.sockets[index] = Some(Arc::new(Socket {
            fd,
            connection,
            read_lock: Mutex::default(),
            outbox: Mutex::new(Outbox {
                unsent: VecDeque::new(),
                set,
                is_full: false,
            }),
        }));
        Ok(())
    }

    /// Moves the sockets to `sets`, round-robin. One that cannot be moved stays in its old set.
    pub(super) fn distribute(&self, sets: &[Set]) {
        let sockets = lock(&self.state).sockets.clone();
        for socket in sockets.iter().flatten() {
            let (_read_lock, mut outbox) = (lock(&socket.read_lock), lock(&socket.outbox));
            let index = socket.connection.index();
            let set = &sets[index % sets.len()];
            if !outbox.is_full && set.add(&socket.fd, index).is_ok() {
                std::mem::replace(&mut outbox.set, set.clone()).remove(&socket.fd);
            }
        }
    }

    /// Changes the server, and writes the replies that this makes ready.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Server) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state.server);
        transmit(state);
        result
    }

    /// Takes the first protocol error of any client.
    pub(super) fn take_error(&self) -> Option<HostError> {
        lock(&self.state).host_error.take()
    }

    /// The tokens of a rank's sockets.
    pub(super) fn sockets_of(&self, rank: u32) -> Vec<usize> {
        let state = lock(&self.state);
        let open = state.sockets.iter().flatten().map(|s| s.connection);
        let own = open.filter(|&connection| state.server.rank_of(connection) == Some(rank));
        own.map(Connection::index).collect()
    }

    /// Writes a socket's pending replies. If none remain, reads and answers its commands.
    pub(super) fn serve(&self, token: usize, buffer: &mut [u8]) {
        let Some(socket) = lock(&self.state).sockets[token].clone() else {
            return;
        };
        let _read_lock = lock(&socket.read_lock);
        if !socket.flush() {
            return;
        }
        let read = match recv(socket.fd.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => return,
            read => read.unwrap_or(0),
        };
        let mut state = lock(&self.state);
        let handled = state
            .server
            .handle_bytes(socket.connection, &buffer[..read]);
        if read == 0 || handled.is_err() {
            lock(&socket.outbox).set.remove(&socket.fd);
            state.sockets[token] = None;
            state.server.handle_close(socket.connection);
        }
        if let Err(error) = handled {
            let (rank, error) = (state.server.rank_of(socket.connection), error.to_string());
            state
                .host_error
                .get_or_insert(HostError::Pmi { rank, error });
        }
        let must_notify = state.host_error.is_some() || state.server.has_events();
        transmit(state);
        if must_notify {
            self.notify.notify_one();
        }
    }
}

/// Queues the server's replies in its order, and writes them once it is unlocked.
fn transmit(mut state: MutexGuard<'_, State>) {
    let mut with_replies = Vec::new();
    while let Some((connection, reply)) = state.server.poll_transmit() {
        if let Some(Some(socket)) = state.sockets.get(connection.index()) {
            lock(&socket.outbox).unsent.push_back(reply);
            with_replies.push(socket.clone());
        }
    }
    drop(state);
    for socket in with_replies {
        socket.flush();
    }
}

impl Socket {
    /// Returns whether nothing is left to send.
    fn flush(&self) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let mut outbox = lock(&self.outbox);
        while let Some(reply) = outbox.unsent.front_mut() {
            match send(self.fd.as_raw_fd(), reply, flags) {
                Ok(sent) if sent < reply.len() => reply.advance(sent),
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                // A write error means that the rank is gone. The next read detects that.
                Ok(_) | Err(_) => drop(outbox.unsent.pop_front()),
            }
        }
        let is_full = !outbox.unsent.is_empty();
        if std::mem::replace(&mut outbox.is_full, is_full) != is_full {
            let token = self.connection.index();
            outbox.set.set_writing(&self.fd, token, is_full);
        }
        !is_full
    }
}
