//! Starts a process with `clone(CLONE_VM | CLONE_VFORK)`, which copies no page tables.
//!
//! Until it calls `execve`, the child runs in the parent's memory beside the parent's other
//! threads. So it only makes system calls on what the parent prepared: it takes no lock, allocates
//! nothing, cannot panic, and runs no signal handler.
//!
//! The child gets a process group of its own, stays in the session unless it is to control a
//! terminal, and is killed when the thread that started it ends. So spawning fails except inside
//! [`threads::run`], whose threads last as long as the process and block all signals.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::{Limit, threads};

const STACK_SIZE: usize = 32 << 10;
const SHELL: &CStr = c"/bin/sh";
/// The command of `fcntl` that chooses the signal for `O_ASYNC`. The libc crate lacks it.
const F_SETSIG: c_int = 10;

/// Everything about a process to start.
pub struct Command<'a> {
    /// The program's file.
    pub path: &'a CStr,
    /// The arguments, with the program's name first. It must not be empty.
    pub args: &'a [CString],
    /// `NAME=value` entries.
    pub env: &'a [&'a CStr],
    /// Standard input, output and error.
    pub stdio: [BorrowedFd<'a>; 3],
    /// One more descriptor, and the number that it gets.
    pub extra: Option<(BorrowedFd<'a>, RawFd)>,
    /// The working directory.
    pub directory: Option<BorrowedFd<'a>>,
    /// The file mode creation mask.
    pub umask: Option<u32>,
    /// Resource limits to set.
    pub limits: &'a [Limit],
    /// Signal actions to set.
    pub signals: &'a Signals,
    /// A bit for each allowed CPU.
    pub cpus: Option<&'a [u64]>,
    /// A mode of `set_mempolicy`, and a bit for each NUMA node.
    pub memory: Option<(c_int, &'a [u64])>,
    /// Whether this process's other children, such as a debugger, may trace it under Yama.
    pub traceable: bool,
    /// Whether it stops before the program's first instruction, until it gets SIGCONT. Yama then
    /// lets any process of the user trace it.
    pub starts_stopped: bool,
    /// Whether it leads a new session, whose controlling terminal is its standard input.
    pub controls_terminal: bool,
}

/// The signals whose action in a child differs from this process's, each with that action.
pub struct Signals(Vec<(c_int, libc::sighandler_t)>);

impl Signals {
    /// For children that ignore these signals, and give all others their default action.
    pub fn ignoring(ignored: &[c_int]) -> Self {
        let change = |signal| {
            let wanted = match ignored.contains(&signal) {
                true => libc::SIG_IGN,
                false => libc::SIG_DFL,
            };
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: this only reads the action. All zeros, which a signal that libc keeps for
            // itself leaves, is a valid one.
            let action = unsafe {
                libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
                action.assume_init()
            };
            (action.sa_sigaction != wanted).then_some((signal, wanted))
        };
        Self((1..=libc::SIGRTMAX()).filter_map(change).collect())
    }
}

/// The step at which a start failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Creating the process.
    Clone,
    /// Setting its group, directory, descriptors, limits or signals.
    SetUp,
    /// Setting its CPU affinity.
    BindCpus,
    /// Setting its memory policy.
    BindMemory,
    /// Loading the program.
    Exec,
}

/// What the child reads between `clone` and `execve`, and where it reports a failure.
struct ChildSetup<'a> {
    command: &'a Command<'a>,
    parent: libc::pid_t,
    /// The descriptors of `command`, or duplicates of them. All are above 2.
    stdio: [RawFd; 3],
    extra: Option<(RawFd, RawFd)>,
    /// A spare slot, then the arguments and a null.
    argv: *mut *const c_char,
    envp: *const *const c_char,
    /// Where the child notes the affinity mask that the kernel gave it.
    applied: &'a [Cell<u64>],
    failure: Option<(Step, Errno)>,
}

/// Text for `execve`. A NUL cannot be passed, and so ends the text, as it would in C.
pub fn c_string(text: impl AsRef<OsStr>) -> CString {
    let bytes = text.as_ref().as_encoded_bytes();
    CString::new(bytes)
        .unwrap_or_else(|nul| c_string(OsStr::from_bytes(&bytes[..nul.nul_position()])))
}

/// One `NAME=value` entry of an environment.
pub fn env_entry(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> CString {
    c_string([name.as_ref(), value.as_ref()].join(OsStr::new("=")))
}

impl Command<'_> {
    /// Starts the process, and returns once it has begun to run the program. Fails with `EINVAL`
    /// outside [`threads::run`], or if there are no arguments.
    pub fn spawn(&self) -> Result<Pid, (Step, Errno)> {
        self.spawn_noting(&AtomicI32::new(0), &mut [])
    }

    /// As [`Self::spawn`], and also fills in `loading` and `applied`.
    ///
    /// Loading the program can hang on a file server, so until that is done, `loading` holds the
    /// process id for others to signal. Otherwise it holds 0.
    ///
    /// `applied` is filled with the mask that the program starts under. Asking from outside
    /// would race with a program that rebinds itself or exits.
    pub fn spawn_noting(
        &self,
        loading: &AtomicI32,
        applied: &mut [u64],
    ) -> Result<Pid, (Step, Errno)> {
        if !threads::is_spawn_thread() || self.args.is_empty() {
            return Err((Step::Clone, Errno::EINVAL));
        }
        let mut duplicates = Vec::new();
        let mut lift = |fd| above_stdio(fd, &mut duplicates).map_err(|errno| (Step::SetUp, errno));
        let [stdin, stdout, stderr] = self.stdio;
        let stdio = [lift(stdin)?, lift(stdout)?, lift(stderr)?];
        let extra = match self.extra {
            Some((fd, number)) => Some((lift(fd)?, number)),
            None => None,
        };
        let args = self.args.iter().map(|arg| arg.as_ptr());
        let mut argv: Vec<_> = [ptr::null()].into_iter().chain(args).collect();
        argv.push(ptr::null());
        let entries = self.env.iter();
        let envp: Vec<_> = entries.map(|e| e.as_ptr()).chain([ptr::null()]).collect();
        let mut child = ChildSetup {
            command: self,
            parent: nix::unistd::getpid().as_raw(),
            stdio,
            extra,
            argv: argv.as_mut_ptr(),
            envp: envp.as_ptr(),
            applied: Cell::from_mut(applied).as_slice_of_cells(),
            failure: None,
        };
        let mut stack = [const { MaybeUninit::<u128>::uninit() }; STACK_SIZE / 16];
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
        let top = stack.as_mut_ptr_range().end.cast();
        // SAFETY: CLONE_VFORK suspends this thread until the child has called `execve` or ended,
        // so `stack`, `child` and all that it points to stay alive and are the child's alone.
        // The kernel writes the id to `loading` in one aligned store.
        let pid = unsafe {
            libc::clone(
                run_child,
                top,
                flags,
                (&raw mut child).cast(),
                loading.as_ptr(),
            )
        };
        if self.starts_stopped && pid > 0 {
            // `execve` has not returned yet, and a SIGCONT that came before the stop would be lost.
            let changes = WaitPidFlag::WSTOPPED | WaitPidFlag::WCONTINUED | WaitPidFlag::WEXITED;
            let _ = waitid(Id::Pid(Pid::from_raw(pid)), changes | WaitPidFlag::WNOWAIT);
        }
        loading.store(0, Ordering::Relaxed);
        let pid = Pid::from_raw(Errno::result(pid).map_err(|errno| (Step::Clone, errno))?);
        match child.failure {
            None => Ok(pid),
            Some(failure) => {
                let _ = nix::sys::wait::waitpid(pid, None);
                Err(failure)
            }
        }
    }
}

/// The number of `fd`, or of a duplicate if the child would overwrite `fd` with a standard stream.
fn above_stdio(fd: BorrowedFd<'_>, duplicates: &mut Vec<OwnedFd>) -> Result<RawFd, Errno> {
    if fd.as_raw_fd() > 2 {
        return Ok(fd.as_raw_fd());
    }
    let duplicate = fd.try_clone_to_owned();
    let duplicate = duplicate.map_err(|error| Errno::try_from(error).unwrap_or(Errno::EBADF))?;
    let number = duplicate.as_raw_fd();
    duplicates.push(duplicate);
    Ok(number)
}

/// Gives the child of a standard-library command this signal mask.
pub(crate) fn set_signal_mask(command: &mut std::process::Command, mask: SigSet) {
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) };
}

extern "C" fn run_child(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its own `ChildSetup`, and does not touch it while this runs.
    let child = unsafe { &mut *child.cast::<ChildSetup<'_>>() };
    let Err(failure) = child.become_program();
    child.failure = Some(failure);
    127
}

impl ChildSetup<'_> {
    fn become_program(&self) -> Result<std::convert::Infallible, (Step, Errno)> {
        let command = self.command;
        let check = |step, result: libc::c_long| match result {
            -1 => Err((step, Errno::last())),
            _ => Ok(()),
        };
        let set_up = |result: c_int| check(Step::SetUp, result.into());
        // SAFETY: each call below is a thin wrapper of a system call. Every pointer is to data
        // that `spawn` keeps alive, with the length or terminator that the call expects.
        unsafe {
            set_up(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))?;
            if libc::getppid() != self.parent {
                return Err((Step::SetUp, Errno::ESRCH));
            }
            if command.controls_terminal {
                set_up(libc::setsid())?;
                set_up(libc::ioctl(self.stdio[0], libc::TIOCSCTTY, 0))?;
            } else {
                set_up(libc::setpgid(0, 0))?;
            }
            if command.traceable {
                // A kernel without Yama refuses this, and has no need of it.
                let tracer = match command.starts_stopped {
                    true => libc::PR_SET_PTRACER_ANY,
                    false => self.parent as libc::c_ulong,
                };
                libc::prctl(libc::PR_SET_PTRACER, tracer, 0, 0, 0);
            }
            if let Some(directory) = command.directory {
                set_up(libc::fchdir(directory.as_raw_fd()))?;
            }
            for (number, fd) in (0..).zip(self.stdio) {
                set_up(libc::dup2(fd, number))?;
            }
            if let Some((fd, number)) = self.extra {
                // `dup2` onto the same number would leave it to be closed by `execve`.
                set_up(libc::dup2(fd, number))?;
                set_up(libc::fcntl(number, libc::F_SETFD, 0))?;
            }
            if command.starts_stopped {
                // `execve` closes this pipe, and closing its first end raises SIGSTOP before
                // the kernel enters the program. `PTRACE_TRACEME` would do too, but it fails under
                // another tracer, and its stop would be reported to the proxy's `wait`.
                let mut ends = [0; 2];
                set_up(libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC))?;
                for end in ends {
                    set_up(libc::fcntl(end, libc::F_SETOWN, libc::getpid()))?;
                    set_up(libc::fcntl(end, F_SETSIG, libc::SIGSTOP))?;
                    set_up(libc::fcntl(end, libc::F_SETFL, libc::O_ASYNC))?;
                }
            }
            if let Some(umask) = command.umask {
                libc::umask(umask);
            }
            for limit in command.limits {
                let (rlim_cur, rlim_max) = (limit.soft, limit.hard);
                set_up(libc::setrlimit(
                    limit.resource as _,
                    &libc::rlimit { rlim_cur, rlim_max },
                ))?;
            }
            if let Some(cpus) = command.cpus {
                let size = size_of_val(cpus);
                let result = libc::syscall(libc::SYS_sched_setaffinity, 0, size, cpus.as_ptr());
                check(Step::BindCpus, result)?;
            }
            if !self.applied.is_empty() {
                let (size, words) = (size_of_val(self.applied), self.applied.as_ptr());
                let result = libc::syscall(libc::SYS_sched_getaffinity, 0, size, words);
                check(Step::BindCpus, result)?;
            }
            if let Some((mode, nodes)) = command.memory {
                // The kernel reads one bit fewer than it is told.
                let bits = size_of_val(nodes) * 8 + 1;
                let mask = if nodes.is_empty() {
                    ptr::null()
                } else {
                    nodes.as_ptr()
                };
                let result = libc::syscall(libc::SYS_set_mempolicy, mode, mask, bits);
                check(Step::BindMemory, result)?;
            }
            for &(signal, action) in &command.signals.0 {
                libc::signal(signal, action);
            }
            let none = MaybeUninit::<libc::sigset_t>::zeroed();
            set_up(libc::sigprocmask(
                libc::SIG_SETMASK,
                none.as_ptr(),
                ptr::null_mut(),
            ))?;

            libc::execve(command.path.as_ptr(), self.argv.add(1), self.envp);
            let errno = Errno::last();
            if errno == Errno::ENOEXEC && is_text(command.path) {
                // A script with no `#!` line, which shells and `execvp` hand to `sh`.
                *self.argv = SHELL.as_ptr();
                *self.argv.add(1) = command.path.as_ptr();
                libc::execve(SHELL.as_ptr(), self.argv, self.envp);
            }
            Err((Step::Exec, errno))
        }
    }
}

/// Whether a file starts like a script, and not like a binary for another machine.
fn is_text(path: &CStr) -> bool {
    let mut start = [1u8; 64];
    // SAFETY: plain system calls, on a terminated path and a buffer of the stated size.
    unsafe {
        let fd = libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        libc::read(fd, start.as_mut_ptr().cast(), start.len());
    }
    !start.contains(&0)
}
