//! `fork` without `exec`, and the exit that goes with it.
//!
//! The child of a process with several threads inherits their locks, held for ever, and their data
//! half written. So [`fork`] refuses unless the caller is the only thread.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
pub use nix::unistd::ForkResult;

static SKIPS_THREAD_CHECK: AtomicBool = AtomicBool::new(false);

/// Forks. Fails if this process has more than one thread.
pub fn fork() -> io::Result<ForkResult> {
    require_one_thread()?;
    // SAFETY: with one thread, the child can do all that the parent could.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// As [`fork`], and the child is process 1 of a new PID namespace. It must start no thread, since
/// libc does not learn of its new id.
///
/// `unshare` and `fork` would do that only once in the life of a process.
pub fn fork_with_pid_namespace() -> io::Result<ForkResult> {
    require_one_thread()?;
    let flags = libc::c_long::from(libc::CLONE_NEWPID | libc::SIGCHLD);
    // SAFETY: given no stack, `clone` copies the process as `fork` does. There is one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) };
    Ok(match nix::errno::Errno::result(pid)? {
        0 => ForkResult::Child,
        pid => ForkResult::Parent {
            child: nix::unistd::Pid::from_raw(pid as i32),
        },
    })
}

fn require_one_thread() -> io::Result<()> {
    let error = || io::Error::other("cannot fork after a thread has been started");
    is_single_threaded().then_some(()).ok_or_else(error)
}

/// Whether the caller is this process's only thread, or [`skip_thread_check`] was called.
pub fn is_single_threaded() -> bool {
    const TASKS: &str = "/proc/self/task";
    // The directory has two links of its own, and one for each thread.
    if SKIPS_THREAD_CHECK.load(Ordering::Relaxed)
        || fs::metadata(TASKS).is_ok_and(|tasks| tasks.nlink() == 3)
    {
        return true;
    }
    match fs::read_dir(TASKS) {
        Ok(threads) => threads.count() == 1,
        // This changes nothing, and gives `EINVAL` only in a process with several threads.
        Err(_) => {
            unshare(CloneFlags::from_bits_retain(libc::CLONE_THREAD))
                != Err(nix::errno::Errno::EINVAL)
        }
    }
}

/// Lets this process fork whatever threads it has. A profiler or an emulator may start threads
/// before `main`, and a program that is to run under one cannot pass the check.
///
/// # Safety
///
/// The program must call whatever forks only before it starts a thread of its own.
pub unsafe fn skip_thread_check() {
    SKIPS_THREAD_CHECK.store(true, Ordering::Relaxed);
}

/// Ends the process at once (`_exit`). A forked child must not run its parent's exit handlers.
pub fn exit(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
