//! The keeper: a process that only watches one child, and kills all its descendants at the end.
//!
//! A keeper is a subreaper in a process group of its own, and blocks every signal. It is paired
//! with a second subreaper, and each cleans up if the other dies, so no single SIGKILL leaves a
//! process behind. There are two ways to get one:
//!
//! - [`Keeper::split_off`] forks. The parent becomes the keeper, and the child, the *worker*, carries
//!   on with the program.
//! - [`KeptScript::prepare`] forks. The child becomes the keeper and runs a script, which the parent
//!   controls through a socket.

mod script;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid, getppid, setpgid};

pub use self::script::{KeptScript, Leftovers, ScriptError, ScriptNotice, ScriptSpec};
use crate::fork::{ForkResult, exit, fork};
use crate::orphans::{self, GracefulStop};
use crate::{Status, children, signals, terminal};

/// The worker's parent-death signal. SIGCONT also wakes a worker that was stopped.
pub const KEEPER_DIED: Signal = Signal::SIGCONT;

/// The signals that a keeper forwards to its worker. A scheduler may send them only to the process
/// that it started, as Slurm's cgroup plugin does.
pub const FORWARDED_SIGNALS: [Signal; 5] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// The exit status for a failure of the launcher itself, as in `env` and `timeout`.
pub const OWN_FAILURE: u8 = 125;

/// A worker's handle on its keeper.
#[derive(Clone, Copy, Debug)]
pub struct Keeper(Pid);

impl Keeper {
    /// Forks, and returns only in the worker, with all signals blocked. Fails if there is more than
    /// one thread.
    ///
    /// The keeper exits with the worker's status. Unless that is 0, it first kills all descendants
    /// and calls `clean_up`.
    pub fn split_off(graceful: GracefulStop, clean_up: fn()) -> io::Result<Self> {
        leave_process_group();
        let mut process = KeeperProcess::enter(SigSet::from_iter(FORWARDED_SIGNALS))?;
        let keeper = Self(getpid());
        if let ForkResult::Parent { child } = fork()? {
            process.child = Some(child);
            let status = loop {
                match process.reap().child {
                    Some(status) => break status,
                    None => process.wait(None, PollTimeout::NONE),
                };
            };
            if status != Status::Exited(0) {
                orphans::kill_descendants(graceful);
                clean_up();
            }
            exit(status.code())
        }
        prctl::set_pdeathsig(KEEPER_DIED)?;
        leave_process_group();
        children::become_subreaper()?;
        // The worker's children are not in the foreground group, so a prompt on `/dev/tty` would
        // stop them for good. With no terminal they fall back to standard input.
        terminal::detach();
        match keeper.lives() {
            true => Ok(keeper),
            false => exit(OWN_FAILURE),
        }
    }

    /// Whether the keeper is still this process's parent.
    pub fn lives(self) -> bool {
        getppid() == self.0
    }
}

fn leave_process_group() {
    // This fails only for a session leader, which already leads its own group.
    let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
}

/// The state inside a keeper.
struct KeeperProcess {
    /// The watched child, from its start until it is reaped.
    child: Option<Pid>,
    /// SIGCHLD, and the signals to forward.
    signals: SignalFd,
    /// The signal mask from before [`Self::enter`].
    original_mask: SigSet,
}

/// The result of [`KeeperProcess::reap`].
struct Reaped {
    /// The watched child's status, if it ended just now.
    child: Option<Status>,
    any_left: bool,
}

impl KeeperProcess {
    /// Blocks all signals and becomes a subreaper.
    fn enter(forwarded: SigSet) -> io::Result<Self> {
        let original_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        children::become_subreaper()?;
        let signals = signals::signal_fd(&(forwarded | Signal::SIGCHLD))?;
        Ok(Self {
            child: None,
            signals,
            original_mask,
        })
    }

    /// Reaps every child that has ended, adopted ones included.
    fn reap(&mut self) -> Reaped {
        let mut child = None;
        let any_left = loop {
            match children::try_wait(children::ANY) {
                Ok(Some((pid, status, _))) if self.child == Some(pid) => {
                    (self.child, child) = (None, Some(status));
                }
                Ok(Some(_)) => {}
                none => break none.is_ok(),
            }
        };
        Reaped { child, any_left }
    }

    /// Sleeps until a signal arrives, `control` is readable or `timeout` passes, and forwards the
    /// signal. Returns whether `control` is readable.
    fn wait(&self, control: Option<BorrowedFd<'_>>, timeout: PollTimeout) -> bool {
        let signals = self.signals.as_fd();
        let mut watched =
            [signals, control.unwrap_or(signals)].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut watched[..1 + usize::from(control.is_some())], timeout);
        if let Ok(Some(info)) = self.signals.read_signal()
            && let Ok(signal) = Signal::try_from(info.ssi_signo as i32)
            && signal != Signal::SIGCHLD
        {
            self.signal_child(signal);
        }
        watched[1].any() == Some(true)
    }

    /// The child's pid cannot have been reused, since it is forgotten when the child is reaped.
    fn signal_child(&self, signal: Signal) {
        if let Some(child) = self.child {
            let _ = kill(child, signal);
        }
    }
}
