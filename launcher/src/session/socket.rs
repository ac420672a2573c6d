//! The Unix socket between a pool's session and a launch in another process: its address, its
//! handshake, and both of its ends.
//!
//! The session sends its protocol version. The launch answers with its own, and attaches its
//! standard input. The session then sends the pool's hosts. From there on the socket carries
//! [`ToSession`] and [`FromSession`], and closing it, for whatever reason, disconnects the launch.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use rankrun_process::private_socket::{self, receive_descriptor, send_descriptor};
use rankrun_tree::link::Link;
use rankrun_tree::protocol::CallerContext;
use rankrun_tree::protocol::codec::{self, Message};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::oneshot;

use super::client::ClientSender;
use super::pool_hosts::{PoolHosts, holds_no_slots};
use super::{FromSession, Session, SessionClient, ToSession};
use crate::{Input, Job};

/// Appended to a pool's address, it names the socket for launches that hold no slots.
pub(crate) const NO_SLOTS_SUFFIX: &str = "-no-slots";

/// A digest of every type that the socket carries. A test fails, with the new value, when one
/// changes.
pub(super) const PROTOCOL: u32 = 0xc7b3_a2d1;

/// What the session sends after the handshake.
#[derive(Serialize, Deserialize)]
pub(super) enum SocketReply {
    Welcome(Option<Arc<PoolHosts>>),
    Message(FromSession),
}

impl Message for SocketReply {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Message(FromSession::Report { report, .. }) => report.payload(),
            _ => None,
        }
    }
}

/// An unused address for `session`. Its random part keeps other users from binding it first. It
/// ends in [`PoolHosts::outer_job`], which a launch needs before it connects, to choose a socket.
pub(crate) fn new_address(session: &Session) -> String {
    let (pid, random) = (std::process::id(), RandomState::new().hash_one(0));
    let outer_job = session.pool_hosts().map_or(0, |hosts| hosts.outer_job);
    format!("rankrun-pool-{pid}-{random:016x}-{outer_job}")
}

/// Checks the other end's protocol version, and returns the descriptor attached to it.
async fn receive_greeting(stream: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let receive = || receive_descriptor(stream.as_fd());
    match stream.async_io(Interest::READABLE, receive).await? {
        (theirs, fd) if theirs == PROTOCOL => Ok(fd),
        _ => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "it is run by another version of rankrun",
        )),
    }
}

fn link_over(stream: UnixStream) -> Link {
    let (reader, writer) = stream.into_split();
    Link::new(reader, writer)
}

/// Makes the launch at the other end of `stream` a client of `session`, until it hangs up.
pub(crate) async fn serve(stream: UnixStream, session: Session) -> io::Result<()> {
    // This cannot block: the new socket's buffer is empty.
    send_descriptor(stream.as_fd(), PROTOCOL, None)?;
    let stdin = receive_greeting(&stream).await?;
    let link = link_over(stream);
    let stdin = stdin.map(Arc::new);
    let SessionClient {
        sender,
        mut inbox,
        pool_hosts,
        ..
    } = session.client();
    let (frames, outbox) = unbounded_channel();
    let _ = frames.send(codec::encode(SocketReply::Welcome(pool_hosts)));
    let replying = async move {
        while let Some(message) = inbox.recv().await {
            let _ = frames.send(codec::encode(SocketReply::Message(message)));
        }
        // The session has ended. The link flushes and shuts its writing half, so the launch hangs
        // up.
        drop(frames);
        std::future::pending().await
    };
    let forward = |message| match message {
        ToSession::PassStdin(_) => sender.send(ToSession::PassStdin(stdin.clone())),
        message => sender.send(message),
    };
    tokio::select! {
        biased;
        never = replying => never,
        _ = link.run(outbox, forward) => Ok(()),
    }
}

/// A client for `job` of the pool at `address`. These errors mean that the pool is not for this
/// launch: `ConnectionRefused` (no such pool here), `PermissionDenied` (another user's) and
/// `Unsupported` (another version's).
pub(super) async fn connect(address: &str, job: &Job) -> io::Result<SessionClient> {
    let arrived = SystemTime::now();
    let outer_job = address
        .rsplit('-')
        .next()
        .and_then(|last| last.parse().ok());
    let holds_no_slots = outer_job.is_some_and(|outer| holds_no_slots(job, outer));
    let suffix = if holds_no_slots { NO_SLOTS_SUFFIX } else { "" };
    let stream = private_socket::connect(&format!("{address}{suffix}"))
        .await
        .map_err(|error| match error.kind() {
            kind @ io::ErrorKind::ConnectionRefused => {
                io::Error::new(kind, "it has ended, or is on another host")
            }
            _ => error,
        })?;
    let own_stdin = io::stdin();
    let stdin = match &job.stdin {
        Input::Inherit => Some(own_stdin.as_fd()),
        Input::Fd(fd) => Some(fd.as_fd()),
        Input::Null | Input::Piped => None,
    };
    let ended = || io::Error::other("it has ended, or is out of descriptors");
    // The kernel limits a user's descriptors in flight, so a launch sends none until it is
    // accepted.
    receive_greeting(&stream)
        .await
        .and_then(|_| send_descriptor(stream.as_fd(), PROTOCOL, stdin))
        .map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset
            | io::ErrorKind::UnexpectedEof => ended(),
            _ => error,
        })?;
    let link = link_over(stream);

    let ((frames, outbox), (replies, inbox)) = (unbounded_channel(), unbounded_channel());
    let (welcome, pool_hosts) = oneshot::channel();
    let mut welcome = Some(welcome);
    let link = link.run(outbox, move |reply| match reply {
        SocketReply::Welcome(pool_hosts) => {
            drop(welcome.take().map(|welcome| welcome.send(pool_hosts)))
        }
        SocketReply::Message(message) => _ = replies.send(message),
    });
    let link = tokio::spawn(async { drop(link.await) });
    let pool_hosts = pool_hosts.await.map_err(|_| ended())?;
    let mut client = SessionClient::new(ClientSender::Socket(frames), inbox, pool_hosts);
    client.link = Some(link);
    client.send(ToSession::Arrived(arrived));
    if let Some(pool_hosts) = &client.pool_hosts {
        client.caller_context = CallerContext::here().beyond(&pool_hosts.caller_context);
    }
    Ok(client)
}
