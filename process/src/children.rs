//! Reaps child processes, and delivers each exit status to whoever registered the child.
//!
//! A subreaper reaps every child, with [`reap_all`]. Code that is embedded in another program reaps
//! only its own, through [`Child`]. A child that exits before it is registered loses nothing.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;
use tokio::sync::watch;

use crate::per_process::PerProcess;
use crate::readable::Readable;
use crate::{Status, Usage};

/// Stands for any child in a wait.
pub(crate) const ANY: Pid = Pid::from_raw(-1);

type OnExit = Box<dyn FnOnce(Status, Usage) + Send>;

#[derive(Default)]
struct Registry {
    waiting: BTreeMap<Pid, OnExit>,
    /// How many children are being started, and so are not registered yet.
    starting: usize,
    /// Unknown processes that ended meanwhile, each with the time at which it was reaped.
    unclaimed: BTreeMap<Pid, (Status, Usage, Instant)>,
}

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new(Mutex::default);

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY
        .get()
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// Runs `start`, and later `on_exit` when the child that it started has ended.
pub fn register<E>(
    start: impl FnOnce() -> Result<Pid, E>,
    on_exit: impl FnOnce(Status, Usage) + Send + 'static,
) -> Result<Pid, E> {
    let began = Instant::now();
    registry().starting += 1;
    let started = start();
    let mut registry = registry();
    if let Ok(pid) = started {
        // While another start hangs, an entry can be old enough for its id to have been reused.
        match registry
            .unclaimed
            .remove(&pid)
            .filter(|(.., reaped)| *reaped >= began)
        {
            Some((status, usage, _)) => on_exit(status, usage),
            None => drop(registry.waiting.insert(pid, Box::new(on_exit))),
        }
    }
    registry.starting -= 1;
    if registry.starting == 0 {
        registry.unclaimed.clear();
    }
    started
}

/// Makes this process adopt its orphaned descendants, and keep their exit statuses.
pub(crate) fn become_subreaper() -> nix::Result<()> {
    keep_exit_statuses()?;
    nix::sys::prctl::set_child_subreaper(true)
}

/// Undoes an inherited `SIG_IGN` for SIGCHLD, which would discard the exit statuses of children.
pub fn keep_exit_statuses() -> nix::Result<()> {
    // SAFETY: this installs no handler.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// Whether `pid` was [registered](register) and has not been reaped.
pub(crate) fn is_registered(pid: Pid) -> bool {
    registry().waiting.contains_key(&pid)
}

/// Reaps every child that has ended. Returns whether any is left.
pub fn reap_all() -> bool {
    loop {
        match reap(ANY) {
            Ok(true) => {}
            Ok(false) => return true,
            Err(_) => return false,
        }
    }
}

/// Reaps every child of this process that has ended, whoever started it.
///
/// This is the duty of a container's process 1, on each SIGCHLD. Running jobs are not disturbed,
/// but any other code that waits for a child of its own would be.
pub fn reap_orphans() {
    reap_all();
}

/// Reaps `pid`, or [`ANY`] child, and returns whether one had ended. Fails if there is no such
/// child. The lock is held throughout, so a child is never gone while its status is undelivered.
fn reap(pid: Pid) -> Result<bool, Errno> {
    let mut registry = registry();
    let Some((pid, status, usage)) = try_wait(pid)? else {
        return Ok(false);
    };
    match registry.waiting.remove(&pid) {
        Some(on_exit) => on_exit(status, usage),
        None if registry.starting > 0 => drop(
            registry
                .unclaimed
                .insert(pid, (status, usage, Instant::now())),
        ),
        None => {}
    }
    Ok(true)
}

/// `wait4` with `WNOHANG`. nix's own calls fail for a child that died of a real-time signal.
pub(crate) fn try_wait(pid: Pid) -> Result<Option<(Pid, Status, Usage)>, Errno> {
    let (mut raw, mut used) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are to storage of the right type, and all zeros is a valid `rusage`.
    let (pid, used) = unsafe {
        let pid = libc::wait4(pid.as_raw(), &mut raw, libc::WNOHANG, used.as_mut_ptr());
        (Errno::result(pid)?, used.assume_init())
    };
    let time = |t: libc::timeval| Duration::new(t.tv_sec as u64, t.tv_usec as u32 * 1000);
    let usage = Usage {
        cpu_time: time(used.ru_utime) + time(used.ru_stime),
        peak_memory: used.ru_maxrss as u64 * 1024,
    };
    Ok((pid != 0).then(|| (Pid::from_raw(pid), decode(raw), usage)))
}

/// Decodes a raw status from `wait`.
pub fn decode(raw: libc::c_int) -> Status {
    match libc::WIFSIGNALED(raw) {
        true => Status::Killed {
            signal: libc::WTERMSIG(raw),
            core_dumped: libc::WCOREDUMP(raw),
        },
        false => Status::Exited(libc::WEXITSTATUS(raw) as u8),
    }
}

/// How a child ended, if that is known.
#[derive(Clone, Copy, Debug)]
pub struct Exit(pub Option<Status>);

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(status) => status.fmt(f),
            None => f.write_str("ended"),
        }
    }
}

/// An owned child process, such as an ssh. Dropping it kills it and its process group.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    status: watch::Receiver<Option<Status>>,
}

impl Child {
    /// Takes ownership of the process that `start` starts.
    pub fn new(start: impl FnOnce() -> Result<Pid, Errno>) -> Result<Self, Errno> {
        let (ended, status) = watch::channel(None);
        let pid = register(start, move |status, _| {
            ended.send_replace(Some(status));
        })?;
        Ok(Self { pid, status })
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    fn try_wait(&self) -> Option<Exit> {
        // A registration that is dropped without a status closes the channel.
        let is_open = || self.status.has_changed().is_ok();
        if is_open() && reap(self.pid).is_err() {
            // The embedding program ignores SIGCHLD, or has reaped this child.
            registry().waiting.remove(&self.pid);
        }
        (!is_open()).then(|| Exit(*self.status.borrow()))
    }

    /// Waits for a process that is about to end, where there may be no runtime.
    pub fn wait_blocking(&self, limit: Duration) {
        let start = Instant::now();
        while self.try_wait().is_none() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Waits until the process has ended.
    pub async fn wait(&self) -> Exit {
        // SAFETY: the call takes no pointer, and a descriptor that it returns is new and ours.
        let pidfd = unsafe {
            let fd = libc::syscall(libc::SYS_pidfd_open, self.pid.as_raw(), 0);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))
        };
        let mut pidfd = pidfd.and_then(|fd| Readable::new(fd).ok());
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(status) = self.try_wait() {
                return status;
            }
            match pidfd.take() {
                Some(pidfd) => pidfd.next(|_| Some(())).await,
                // Kernels before 5.3 have only SIGCHLD, which belongs to the embedding program.
                None => tokio::time::sleep(pause).await,
            }
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.try_wait().is_some() {
            return;
        }
        let _ = killpg(self.pid, Signal::SIGKILL).or_else(|_| kill(self.pid, Signal::SIGKILL));
        // It takes microseconds to die, unless it is stuck in the kernel; then it is left.
        self.wait_blocking(Duration::from_millis(200));
    }
}
