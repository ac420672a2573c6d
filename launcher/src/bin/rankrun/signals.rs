//! Turns the signals that rankrun receives into actions on its launch or its pool.
//!
//! They are blocked from the start and read from a descriptor, so none is lost or kills the
//! launcher while a job starts, and the ranks inherit no handler.

use std::convert::Infallible;
use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, raise};
use nix::unistd::{getppid, getsid};
use rankrun::os::{SignalStream, is_pending, takes_signal};
use rankrun::{Controller, Job};
use tokio::sync::watch;

const WATCHED: [Signal; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGTSTP, SIGCONT,
    SIGWINCH,
];

/// `timeout` sends its signal twice in a row. Two interrupts this close are not two Ctrl-Cs.
const DOUBLE_SEND: Duration = Duration::from_millis(20);

/// What a signal asks for.
pub(crate) enum SignalAction {
    /// To end, with a grace period. A signal from the terminal has reached the whole foreground
    /// process group.
    Terminate {
        signal: Signal,
        is_from_terminal: bool,
    },
    /// To skip the grace period.
    Kill,
    Suspend,
    Resume,
    Forward(Signal),
}

pub(crate) struct Signals {
    stream: SignalStream,
    first_interrupt: Option<Instant>,
    had_ctrl_c: bool,
}

impl Signals {
    /// Call this on the runtime, before any thread is started. An ignored signal stays ignored.
    pub(crate) fn block(job: &Job) -> io::Result<Self> {
        let is_watched = |signal: &Signal| !job.ignored_signals().contains(&(*signal as i32));
        let mut watched: SigSet = WATCHED.into_iter().filter(is_watched).collect();
        // A container's process 1 inherits every orphan.
        if std::process::id() == 1 {
            watched.add(SIGCHLD);
        }
        Ok(Self {
            stream: SignalStream::block(&watched)?,
            first_interrupt: None,
            had_ctrl_c: false,
        })
    }

    /// Waits for the next signal.
    pub(crate) async fn next(&mut self) -> io::Result<SignalAction> {
        let info = loop {
            match self.stream.next().await? {
                info if info.ssi_signo == SIGCHLD as u32 => rankrun::reap_orphans(),
                // Ctrl-C in a debugger is meant to stop this process, and not to end the job.
                info if info.ssi_signo == SIGINT as u32 && takes_signal(SIGINT)? => {}
                info => break info,
            }
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let is_from_terminal = info.ssi_code == libc::SI_KERNEL && signal != SIGHUP;
        self.had_ctrl_c |= is_from_terminal && signal == SIGINT;
        Ok(match (signal, self.first_interrupt) {
            (SIGINT, Some(first)) if is_from_terminal || first.elapsed() > DOUBLE_SEND => {
                SignalAction::Kill
            }
            (SIGINT, _) => {
                self.first_interrupt.get_or_insert_with(Instant::now);
                SignalAction::Terminate {
                    signal,
                    is_from_terminal,
                }
            }
            (SIGHUP | SIGQUIT | SIGTERM, _) => SignalAction::Terminate {
                signal,
                is_from_terminal,
            },
            (SIGTSTP, _) => SignalAction::Suspend,
            (SIGCONT, _) => SignalAction::Resume,
            _ => SignalAction::Forward(signal),
        })
    }

    /// Passes signals on to the job for as long as it is polled. It sets `is_ending` at one that
    /// asks to end.
    pub(crate) async fn relay(
        &mut self,
        job: Controller,
        is_ending: &watch::Sender<bool>,
    ) -> io::Result<Infallible> {
        loop {
            match self.next().await? {
                SignalAction::Terminate { signal, .. } => {
                    is_ending.send_replace(true);
                    job.terminate(signal as i32);
                }
                SignalAction::Kill => job.cancel(),
                SignalAction::Suspend => {
                    job.suspend().await;
                    stop_self()?;
                }
                SignalAction::Resume => job.resume(),
                SignalAction::Forward(signal) => job.signal(signal as i32),
            }
        }
    }

    /// Waits for a signal that asks to end.
    pub(crate) async fn ending(&mut self) {
        while let Ok(SignalAction::Suspend | SignalAction::Resume | SignalAction::Forward(_)) =
            self.next().await
        {}
    }

    /// After a Ctrl-C, kills this process with SIGINT. A shell on the same terminal takes a plain
    /// exit to mean that the command handled the interrupt, and would go on with its script or
    /// loop.
    pub(crate) fn pass_on_ctrl_c(&self) -> nix::Result<()> {
        if self.had_ctrl_c && getsid(Some(getppid())) == getsid(None) {
            SigSet::from(SIGINT).thread_unblock()?;
            raise(SIGINT)?;
        }
        Ok(())
    }
}

/// Stops this process, unless a SIGCONT has come meanwhile, which stopping would discard.
pub(crate) fn stop_self() -> nix::Result<()> {
    match is_pending(SIGCONT) {
        true => Ok(()),
        false => raise(SIGSTOP),
    }
}
