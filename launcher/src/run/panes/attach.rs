//! Shows a private tmux server on the caller's terminal.
//!
//! Meanwhile one more pane stands in for that terminal. It shows what the job would have written
//! there, gives the job its standard input, and Ctrl-C in it ends the job.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::unistd::{getpgrp, tcgetpgrp};
use rankrun_process::tmux::pane::Pane;
use rankrun_process::tmux::{Client, Server, title};
use rankrun_tree::protocol::DRAIN_TIMEOUT;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::launch::Command;
use crate::{Failure, Input, Job, Outcome, Output, Sink};

/// The job's terminal, if it is both input and output, and this process is in its foreground.
pub(super) fn callers_terminal(job: &Job) -> Option<OwnedFd> {
    let (Input::Inherit, Output::Sink(sink)) = (&job.stdin, &job.outputs[0]) else {
        return None;
    };
    let input = io::stdin();
    let is_ours = sink.terminal_size().is_some() && tcgetpgrp(&input) == Ok(getpgrp());
    is_ours.then(|| input.as_fd().try_clone_to_owned().ok())?
}

/// A tmux client on the caller's terminal, and the job's own pane.
pub(super) struct Attachment {
    /// Dropping it detaches the client.
    stay: Option<oneshot::Sender<()>>,
    pane: Arc<OwnedFd>,
    sink: Sink,
    has_ended: Arc<AtomicBool>,
    /// The one task, which ends when the terminal is the job's again.
    shown: JoinSet<()>,
    _watcher: JoinSet<()>,
}

impl Attachment {
    /// `on_detach` is called if the user leaves tmux while the job runs.
    pub(super) async fn start(
        job: &Job,
        server: &Server,
        screen: OwnedFd,
        pane: Pane,
        commands: UnboundedSender<Command>,
        on_detach: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let sink = Sink::from(pane.terminal.try_clone()?);
        let _ = sink.write(title("the job; Ctrl-C here ends it")).await;
        // A Ctrl-C for all the debuggers must not end the job.
        server.unsynchronize(&pane.id).await;
        let diversion = Diversion::start(job, &pane.terminal).await;
        let client = Client::attach(server, screen).await?;
        let (mut shown, mut watcher, terminal) =
            (JoinSet::new(), JoinSet::new(), pane.terminal.clone());
        let has_ended = Arc::new(AtomicBool::new(false));
        let (is_late, (stay, leave)) = (has_ended.clone(), oneshot::channel());
        shown.spawn(async move {
            client.run_until(leave).await;
            diversion.end().await;
            if !is_late.load(Ordering::Relaxed) {
                on_detach();
            }
        });
        watcher.spawn(relay_interrupts(pane, commands));
        Ok(Self {
            stay: Some(stay),
            pane: terminal,
            sink,
            has_ended,
            shown,
            _watcher: watcher,
        })
    }

    pub(super) fn input(&self) -> Arc<OwnedFd> {
        self.pane.clone()
    }

    /// Says that the job has ended, and waits until the user has left tmux.
    pub(super) async fn await_user(&mut self, server: &Server, outcome: &Outcome) {
        self.has_ended.store(true, Ordering::Relaxed);
        if let Ok(prefix) = server.prefix_key().await {
            let code = outcome.code();
            let text = format!("the job has ended with status {code}; {prefix} d leaves tmux");
            drop(self.sink.write(format!("{}\n{text}\n", title(&text))));
        }
        self.shown.join_next().await;
    }

    /// Gives the terminal back.
    pub(super) async fn end(&mut self) {
        self.has_ended.store(true, Ordering::Relaxed);
        self.stay = None;
        let _ = timeout(DRAIN_TIMEOUT, self.shown.join_next()).await;
    }
}

/// The first Ctrl-C in the job's pane ends the job, and a second skips the grace period.
async fn relay_interrupts(pane: Pane, commands: UnboundedSender<Command>) {
    let mut is_first = true;
    while let Some(signal) = pane.next_signal().await {
        let failure = match signal {
            libc::SIGWINCH => continue,
            _ if std::mem::take(&mut is_first) => Failure::Signalled { signal, host: None },
            _ => Failure::Cancelled,
        };
        let _ = commands.send(Command::End(failure));
    }
}

/// The sinks that write to the job's pane instead of the terminal, until this is dropped.
struct Diversion(Vec<Sink>);

impl Diversion {
    async fn start(job: &Job, pane: &Arc<OwnedFd>) -> Self {
        let of_job = job.outputs.iter().filter_map(|output| match output {
            Output::Sink(sink) => Some(sink.clone()),
            _ => None,
        });
        // The owner's messages would spoil the screen too.
        let sinks = of_job.chain([Sink::stderr()]);
        let sinks = Self(
            sinks
                .filter(|sink| sink.terminal_size().is_some())
                .collect(),
        );
        for sink in &sinks.0 {
            let _ = sink.divert(Some(pane.clone())).await;
        }
        sinks
    }

    /// As dropping it, and waits until the terminal has what it missed.
    async fn end(mut self) {
        while let Some(sink) = self.0.pop() {
            let _ = sink.divert(None).await;
        }
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        self.0.iter().for_each(|sink| drop(sink.divert(None)));
    }
}
