//! Unix sockets between processes of one user, and descriptors sent over them.
//!
//! Their names are abstract, so no file is left behind, however the listener ends. Such a name has
//! no permissions and anyone may take it, so each end checks who the other is.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};

/// How long to wait before trying again, when descriptors or the listener's queue have run out.
const PAUSE: Duration = Duration::from_millis(10);

/// A listener that admits only this process's user.
#[derive(Debug)]
pub struct Listener(UnixListener);

impl Listener {
    /// Listens under `name`, which `/proc/net/unix` shows as `@name`.
    pub fn bind(name: &str) -> io::Result<Self> {
        UnixListener::bind(address(name)).map(Self)
    }

    /// The next connection from our own user. Others are closed without being read.
    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.0.accept().await.map(|(stream, _)| admit(stream)) {
                Ok(Ok(stream)) => return stream,
                Ok(Err(_)) => after_refusal().await,
                Err(_) => tokio::time::sleep(PAUSE).await,
            }
        }
    }
}

/// Call after closing another user's connection. It lets all other work run first, so that a flood
/// cannot starve it, and logs only the process's first refusal.
pub(crate) async fn after_refusal() {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| tracing::warn!("refused a connection from another user"));
    tokio::task::yield_now().await;
}

/// Connects to a [`Listener`] of our own user. Another user's is
/// [`PermissionDenied`](io::ErrorKind::PermissionDenied), and a name that nobody has is
/// [`ConnectionRefused`](io::ErrorKind::ConnectionRefused).
pub async fn connect(name: &str) -> io::Result<UnixStream> {
    connect_at(address(name).as_ref()).await
}

/// As [`connect`], to a socket in the file system.
pub async fn connect_at(path: &Path) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(PAUSE).await;
            }
            connected => return admit(connected?),
        }
    }
}

fn address(name: &str) -> String {
    format!("\0{name}")
}

fn admit(stream: UnixStream) -> io::Result<UnixStream> {
    let peer = stream.peer_cred()?;
    match peer.uid() {
        uid if uid == nix::unistd::geteuid().as_raw() && !is_unmapped(&peer) => Ok(stream),
        uid => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("it belongs to another user (uid {uid})"),
        )),
    }
}

/// Whether `peer` only seems to be `nobody`, as every user does who has no id in our user namespace.
/// The right to signal it follows the true ids.
fn is_unmapped(peer: &UCred) -> bool {
    const NOBODY: u32 = 65534;
    // Outside any user namespace, all ids are mapped.
    let maps_all = |map: String| map.contains(&u32::MAX.to_string());
    if peer.uid() != NOBODY || std::fs::read_to_string("/proc/self/uid_map").map_or(true, maps_all)
    {
        return false;
    }
    let pid = peer.pid().filter(|&pid| pid > 0);
    pid.is_none_or(|pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None).is_err())
}

/// Sends a number over any Unix socket, and with it a copy of `fd`.
pub fn send_descriptor(
    socket: BorrowedFd<'_>,
    number: u32,
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let (number, fds) = (number.to_le_bytes(), fd.map(|fd| [fd.as_raw_fd()]));
    let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
    let (data, flags) = ([IoSlice::new(&number)], MsgFlags::MSG_NOSIGNAL);
    sendmsg::<()>(socket.as_raw_fd(), &data, rights.as_slice(), flags, None)?;
    Ok(())
}

/// Takes what [`send_descriptor`] sent.
pub fn receive_descriptor(socket: BorrowedFd<'_>) -> io::Result<(u32, Option<OwnedFd>)> {
    let (mut number, mut space) = ([0; 4], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut number)];
    let (socket, flags) = (socket.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
    let message = recvmsg::<()>(socket, &mut data, Some(&mut space), flags)?;
    let fd = match message.cmsgs()?.next() {
        // SAFETY: the kernel has just made this descriptor, and nothing else knows of it.
        Some(ControlMessageOwned::ScmRights(fds)) => unsafe {
            fds.first().map(|&fd| OwnedFd::from_raw_fd(fd))
        },
        _ => None,
    };
    match message.bytes {
        4 => Ok((u32::from_le_bytes(number), fd)),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
