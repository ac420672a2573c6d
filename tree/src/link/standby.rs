//! Lets a standby process send heartbeats on a link while a debugger has its owner stopped.
//!
//! The owner may be stopped in the middle of a frame. So it holds a lock in shared memory at all
//! times, except while it waits for something to write.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::BytesMut;
use rankrun_process::debugger::{ParentDescriptors, SharedWord};

const HELD_BY_OWNER: u64 = 0;
const FREE: u64 = 1;
const HELD_BY_STANDBY: u64 = 2;

/// The standby holds the lock for one `send`. After this many milliseconds it is taken to be dead.
const LOCK_TIMEOUT_MS: u32 = 1000;

/// Appends a frame to a buffer as it goes on the socket. It allocates only if the buffer lacks room.
pub(crate) type Encode = Box<dyn FnMut(&[u8], &mut BytesMut) + Send + Sync>;

/// The socket under a link's writing half.
pub(crate) struct RawWriter {
    pub(crate) socket: RawFd,
    pub(crate) encode: Encode,
}

/// The standby's access to one link.
pub(crate) struct StandbyWriter {
    pub(super) raw: RawWriter,
    pub(super) lock: Arc<SharedWord>,
}

impl StandbyWriter {
    /// Sends a short frame, unless the owner is writing or has closed the link.
    pub(crate) fn send(&mut self, via: &ParentDescriptors, frame: &[u8], buffer: &mut BytesMut) {
        if !replace(&self.lock, FREE, HELD_BY_STANDBY) {
            return;
        }
        if via.has_room(self.raw.socket) {
            buffer.clear();
            (self.raw.encode)(frame, buffer);
            via.send(self.raw.socket, buffer);
        }
        replace(&self.lock, HELD_BY_STANDBY, FREE);
    }
}

/// The standby may write for as long as the owner keeps this.
pub(super) struct Unlocked<'a>(&'a SharedWord);

impl<'a> Unlocked<'a> {
    pub(super) fn new(lock: &'a SharedWord) -> Self {
        lock.store(FREE, SeqCst);
        Self(lock)
    }
}

impl Drop for Unlocked<'_> {
    fn drop(&mut self) {
        for _ in 0..LOCK_TIMEOUT_MS {
            if replace(self.0, FREE, HELD_BY_OWNER) {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.0.store(HELD_BY_OWNER, SeqCst);
    }
}

fn replace(lock: &SharedWord, from: u64, to: u64) -> bool {
    lock.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
}
