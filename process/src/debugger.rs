//! What a process needs in order to work with a debugger that traces it.
//!
//! A debugger stops every thread at once, without warning. Work that must go on meanwhile is
//! therefore given to a [standby process](fork_standby).
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::sys::prctl;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpid, getppid};

use crate::children::Child;
use crate::spawn::c_string;

/// Whether a debugger or another tracer is attached to this process.
pub fn is_traced() -> bool {
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let mut lines = status.split(|&byte| byte == b'\n');
    let tracer = lines.find_map(|line| line.strip_prefix(b"TracerPid:"));
    tracer.is_some_and(|pid| pid.trim_ascii() != b"0")
}

/// Shows a tracer a blocked `signal` that has been received, and returns whether it kept the signal.
///
/// gdb interrupts its program with SIGINT, but never sees one that is read from a `signalfd`.
pub fn takes_signal(signal: Signal) -> nix::Result<bool> {
    static IS_DELIVERED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: c_int) {
        IS_DELIVERED.store(true, Ordering::SeqCst);
    }
    if !is_traced() {
        return Ok(false);
    }
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler only stores to an atomic.
    let before = unsafe { sigaction(signal, &action) }?;
    raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    SigSet::from(signal).thread_block()?;
    // SAFETY: this restores the earlier action.
    unsafe { sigaction(signal, &before) }?;
    Ok(!IS_DELIVERED.swap(false, Ordering::SeqCst))
}

/// A number that this process shares with the standby processes that it forks later. It starts at 0.
#[derive(Debug)]
pub struct SharedWord(NonNull<AtomicU64>);

// SAFETY: it owns its mapping, which is used only as an atomic.
unsafe impl Send for SharedWord {}
// SAFETY: as above.
unsafe impl Sync for SharedWord {}

impl SharedWord {
    const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<AtomicU64>()).unwrap();

    /// Maps a new word.
    pub fn new() -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let page = unsafe { mmap_anonymous(None, Self::SIZE, access, MapFlags::MAP_SHARED) }?;
        Ok(Self(page.cast()))
    }
}

impl std::ops::Deref for SharedWord {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned and initialised, and lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWord {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { munmap(self.0.cast(), Self::SIZE.get()) };
    }
}

/// The descriptors that a standby process shares with its parent.
#[derive(Debug)]
pub struct ParentDescriptors(());

impl ParentDescriptors {
    /// Whether a short message can be sent whole on this socket now.
    pub fn has_room(&self, socket: RawFd) -> bool {
        let (fd, events) = (socket, libc::POLLOUT);
        let revents = 0;
        let mut polled = libc::pollfd {
            fd,
            events,
            revents,
        };
        // SAFETY: the pointer is to one `pollfd`.
        unsafe { libc::poll(&mut polled, 1, 0) == 1 && polled.revents == events }
    }

    /// Sends `bytes` without waiting. The parent finds any error at its own next write.
    pub fn send(&self, socket: RawFd, bytes: &[u8]) {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the pointer and the length are those of `bytes`.
        unsafe { libc::send(socket, bytes.as_ptr().cast(), bytes.len(), flags) };
    }
}

/// Forks a process that calls `work` once in each `period` in which a debugger has this one stopped.
/// It is killed when the result is dropped, or when the calling thread ends.
///
/// It has a copy of this process's memory, but the same table of descriptors, so it keeps none
/// open. `work` must not allocate or lock: other threads' locks are copied as they are.
pub fn fork_standby(
    name: &CStr,
    period: Duration,
    mut work: impl FnMut(&ParentDescriptors),
) -> Result<Child, Errno> {
    let parent = getpid();
    let stat = c_string(format!("/proc/{parent}/stat"));
    let flags = libc::c_long::from(libc::CLONE_FILES | libc::SIGCHLD);
    let mut serve = || -> ! {
        let _ = SigSet::all().thread_block();
        let _ = prctl::set_name(name);
        if prctl::set_pdeathsig(Signal::SIGKILL).is_ok() {
            while getppid() == parent {
                std::thread::sleep(period);
                if is_in_tracing_stop(&stat) {
                    work(&ParentDescriptors(()));
                }
            }
        }
        crate::fork::exit(0)
    };
    Child::new(|| {
        // SAFETY: without `CLONE_VM` or a stack this returns twice, as `fork` does. The child only
        // makes system calls and runs `work`, and closes no descriptor but the one that it opens.
        match Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })? {
            0 => serve(),
            child => Ok(Pid::from_raw(child as i32)),
        }
    })
}

/// Reads the state from a `/proc/PID/stat` without allocating. It follows the name in brackets.
fn is_in_tracing_stop(stat: &CStr) -> bool {
    let mut start = [0; 64];
    let file = open(stat, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    let _ = file.and_then(|file| nix::unistd::read(file, &mut start));
    let after_name = start.rsplit(|&byte| byte == b')').next();
    after_name.is_some_and(|rest| rest.starts_with(b" t"))
}
