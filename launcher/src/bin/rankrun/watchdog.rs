//! Enforces the time limit before the job exists, while the main thread reads host files and opens
//! the events file.
//!
//! A signal handler cannot interrupt a call on a hung NFS mount, so a second thread ends the
//! process. The thread is started only if there is a limit.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rankrun::Failure;
use rankrun::os::Clock;

use crate::{LAST_MESSAGE_TIMEOUT, print_message};

/// How often the clock is read, so that it can leave out the time that the process was stopped.
const STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Watchdog {
    limit: Option<Duration>,
    /// The thread ends when the sender is dropped.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Watchdog {
    /// Ends the process after `limit`, unless stopped first. This replaces an earlier limit.
    pub(crate) fn start(&mut self, limit: Duration) {
        if self.limit.replace(limit) == Some(limit) {
            return;
        }
        self.stop();
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let mut clock = Clock::default();
            while let Some(left) = limit.checked_sub(clock.now()) {
                if stopped.recv_timeout(left.min(STEP)) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
            exit_at(limit)
        };
        // If no thread can be started, the launch soon fails for the same reason and reports it.
        let thread = thread::Builder::new().name("watchdog".into()).spawn(watch);
        self.thread = thread.ok().map(|thread| (stop, thread));
    }

    /// Waits for the thread to end, so that the process can fork or block its signals.
    pub(crate) fn stop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            // The thread has printed its own panic, if any.
            let _ = thread.join();
        }
    }

    pub(crate) fn limit(&self) -> Option<Duration> {
        self.limit
    }
}

fn exit_at(limit: Duration) -> ! {
    let failure = Failure::TimeLimit(limit);
    let text = format!(
        "{failure}, before it began: rankrun was still loading the files that its options name"
    );
    // Standard error may be on the same file system, so this thread must not wait for it long.
    let (done, printed) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || done.send(print_message(text, 0)));
    let _ = printed.recv_timeout(LAST_MESSAGE_TIMEOUT);
    std::process::exit(failure.code().into())
}
