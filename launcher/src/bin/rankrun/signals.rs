//! What the signals that rankrun gets mean for its job.
//!
//! They are blocked from the start and read from a descriptor, so none is lost or kills the
//! launcher while a job starts, and the ranks inherit no handler.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rankrun::{Controller, Job};
use tokio::net::unix::pipe;

const WATCHED: [Signal; 8] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT,
];

/// `timeout` sends its signal twice in a row. Two interrupts this close are not two Ctrl-Cs.
const DOUBLE_SEND: Duration = Duration::from_millis(20);

pub(crate) struct Signals {
    fd: SignalFd,
}

impl Signals {
    /// Call this before any thread is started. A signal that the caller ignores stays ignored.
    pub(crate) fn block(job: &Job) -> io::Result<Self> {
        let is_heeded = |signal: &Signal| !job.ignored_signals().contains(&(*signal as i32));
        let watched: SigSet = WATCHED.into_iter().filter(is_heeded).collect();
        watched.thread_block()?;
        let fd = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { fd })
    }

    /// Passes signals on to the job for as long as it is polled.
    pub(crate) async fn relay(self, job: Controller) -> io::Result<()> {
        // Only its readiness is used, which works for any descriptor.
        let readiness =
            pipe::Receiver::from_owned_fd_unchecked(self.fd.as_fd().try_clone_to_owned()?)?;
        let mut first_interrupt: Option<Instant> = None;
        loop {
            readiness.readable().await?;
            let read = || {
                self.fd
                    .read_signal()?
                    .ok_or(io::ErrorKind::WouldBlock.into())
            };
            let Ok(info) = readiness.try_io(read) else {
                continue;
            };
            let number = info.ssi_signo as i32;
            let is_typed = info.ssi_code == libc::SI_KERNEL;
            match (Signal::try_from(number)?, first_interrupt) {
                (SIGINT, Some(first)) if is_typed || first.elapsed() > DOUBLE_SEND => job.cancel(),
                (SIGINT, _) => {
                    first_interrupt.get_or_insert_with(Instant::now);
                    job.terminate(number);
                }
                (SIGHUP | SIGQUIT | SIGTERM, _) => job.terminate(number),
                (SIGTSTP, _) => {
                    job.suspend().await;
                    // A SIGCONT that came meanwhile would be discarded by stopping.
                    if !is_pending(SIGCONT) {
                        raise(SIGSTOP)?;
                    }
                }
                (SIGCONT, _) => job.resume(),
                _ => job.signal(number),
            }
        }
    }
}

#[allow(unsafe_code)]
fn is_pending(signal: Signal) -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: both calls get a pointer to an initialised set.
    unsafe {
        libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal as i32) == 1
    }
}
