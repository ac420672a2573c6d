//! Hands the caller's standard input itself to the proxy of the launcher's host.
//!
//! A rank that reads the very descriptor takes only what it wants of it, at full speed. The
//! descriptor is sent before the order that starts the job, so it is there when the proxy looks.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg,
    sendmsg, socketpair,
};

/// The launcher's end.
#[derive(Debug)]
pub struct Handoff(OwnedFd);

impl Handoff {
    /// A handoff, and the descriptor for its [`Pickup`].
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (near, far) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self(near), far))
    }

    /// Sends the standard input of a launch.
    pub fn send(&self, launch: u32, fd: BorrowedFd<'_>) -> io::Result<()> {
        let (launch, fds) = (launch.to_le_bytes(), [fd.as_raw_fd()]);
        let (data, rights) = ([IoSlice::new(&launch)], [ControlMessage::ScmRights(&fds)]);
        sendmsg::<()>(
            self.0.as_raw_fd(),
            &data,
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(())
    }
}

/// The proxy's end.
#[derive(Debug)]
pub(crate) struct Pickup {
    socket: OwnedFd,
    arrived: HashMap<u32, OwnedFd>,
}

impl Pickup {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        let arrived = HashMap::new();
        Self { socket, arrived }
    }

    /// The standard input of a launch, if it was sent.
    pub(crate) fn take(&mut self, launch: u32) -> Option<OwnedFd> {
        while !self.arrived.contains_key(&launch) {
            let (owner, fd) = self.receive()?;
            self.arrived.insert(owner, fd);
        }
        self.arrived.remove(&launch)
    }

    fn receive(&self) -> Option<(u32, OwnedFd)> {
        let (mut launch, mut space) = ([0; 4], nix::cmsg_space!(RawFd));
        let mut data = [IoSliceMut::new(&mut launch)];
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(socket, &mut data, Some(&mut space), flags).ok()?;
        let ControlMessageOwned::ScmRights(fds) = message.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the kernel has just made this descriptor, and nothing else knows of it.
        let fd = unsafe { OwnedFd::from_raw_fd(*fds.first()?) };
        Some((u32::from_le_bytes(launch), fd))
    }
}
