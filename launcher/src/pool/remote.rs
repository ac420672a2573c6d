//! Seats for launches in other processes, over a Unix socket that only the pool's owner can use.
//!
//! Each end first sends the number of its protocol, and the launch its standard input with it. The
//! pool then sends its roster. From there on the socket carries what a seat carries, and a launch
//! whose socket closes, for whatever reason, has left.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bytes::Bytes;
use rankrun_proxy::link::{Link, greeting};
use rankrun_proxy::mailbox::mailbox;
use rankrun_proxy::private_socket::{self, Listener, receive_descriptor, send_descriptor};
use rankrun_proxy::wire::Surroundings;
use rankrun_proxy::wire::codec::{self, Message};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::roster::Roster;
use super::seat::Line;
use super::{Door, FromPool, Seat, ToPool};
use crate::Input;

/// The variable in which a pool's [address](super::Pool::listen) reaches the jobs that may
/// [join](crate::Job::join_pool) it.
pub const POOL_VARIABLE: &str = "RANKRUN_POOL";

const DEFINITIONS: u32 = greeting::digest(&[
    include_bytes!("roster.rs"),
    include_bytes!("seat.rs"),
    include_bytes!("slots/mod.rs"),
]);

#[derive(Serialize, Deserialize)]
enum Reply {
    Welcome(Option<Arc<Roster>>),
    News(FromPool),
}

impl Message for Reply {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::News(FromPool::Report { report, .. }) => report.payload(),
            _ => None,
        }
    }
}

/// A socket at which launches are let in. Dropping it lets in no more.
#[derive(Debug)]
pub(super) struct Entrance {
    pub(super) address: String,
    task: JoinHandle<()>,
}

impl Entrance {
    pub(super) fn open(door: Door) -> io::Result<Self> {
        // The random part keeps anyone else from taking the name first.
        let (pid, random) = (std::process::id(), RandomState::new().hash_one(0));
        let address = format!("rankrun-pool-{pid}-{random:016x}");
        let listener = Listener::bind(&address)?;
        let task = tokio::spawn(async move {
            loop {
                tokio::spawn(serve(listener.accept().await, door.clone()));
            }
        });
        Ok(Self { address, task })
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Exchanges the first words. Gives the link, and the descriptor that the other end sent.
async fn greet(
    stream: UnixStream,
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<(Link, Option<OwnedFd>)> {
    let ours = greeting::digest(&[greeting::version().as_bytes(), &DEFINITIONS.to_le_bytes()]);
    // A new socket has room for these few bytes.
    send_descriptor(stream.as_fd(), ours, fd)?;
    let receive = || receive_descriptor(stream.as_fd());
    let (theirs, fd) = stream.async_io(Interest::READABLE, receive).await?;
    if theirs != ours {
        return Err(io::Error::other("it is run by another version of rankrun"));
    }
    let (reader, writer) = stream.into_split();
    Ok((Link::new(reader, writer), fd))
}

async fn serve(stream: UnixStream, door: Door) -> io::Result<()> {
    let (link, stdin) = greet(stream, None).await?;
    let mut stdin = stdin.map(Arc::new);
    let Seat {
        line,
        mut from_pool,
        roster,
        ..
    } = door.seat();
    let (frames, outbox) = mailbox();
    frames.post(codec::encode(Reply::Welcome(roster)));
    let replying = async move {
        while let Some(message) = from_pool.recv().await {
            frames.post(codec::encode(Reply::News(message)));
        }
        // The link writes what is left and shuts, and the launch hangs up.
        drop(frames);
        std::future::pending().await
    };
    let hear = |message| match message {
        ToPool::HandOver(_) => line.send(ToPool::HandOver(stdin.take())),
        message => line.send(message),
    };
    tokio::select! {
        biased;
        never = replying => never,
        _ = link.run(outbox, hear) => Ok(()),
    }
}

/// A seat in the pool at `address`, for a launch with this standard input.
pub(super) async fn join(address: &str, input: &Input) -> io::Result<Seat> {
    let stream = private_socket::connect(address)
        .await
        .map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                io::Error::other("it has ended, or is on another host")
            }
            _ => error,
        })?;
    let own_stdin = io::stdin();
    let stdin = match input {
        Input::Inherit => Some(own_stdin.as_fd()),
        Input::Fd(fd) => Some(fd.as_fd()),
        Input::Null | Input::Piped => None,
    };
    let ended = || io::Error::other("it has ended");
    let (link, _) = greet(stream, stdin)
        .await
        .map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => ended(),
            _ => error,
        })?;

    let ((frames, outbox), (replies, from_pool)) = (mailbox(), mailbox());
    let (welcome, roster) = oneshot::channel();
    let mut welcome = Some(welcome);
    tokio::spawn(link.run(outbox, move |reply| match reply {
        Reply::Welcome(roster) => drop(welcome.take().map(|welcome| welcome.send(roster))),
        Reply::News(message) => replies.post(message),
    }));
    let roster = roster.await.map_err(|_| ended())?;
    let mut seat = Seat::new(Line::Far(frames), from_pool, roster);
    if let Some(roster) = &seat.roster {
        seat.surroundings = Surroundings::here().beyond(&roster.surroundings);
    }
    Ok(seat)
}
