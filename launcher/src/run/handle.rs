//! Starts a launch, and gives its owner the handles that follow and control it.

use std::sync::{Arc, OnceLock};

use rankrun_tree::flow_control;
use rankrun_tree::protocol::Depth;
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::launch::{Command, RankCommand};
use crate::session::SessionClient;
use crate::session::virtual_hosts::SessionHosts;
use crate::{Event, Failure, Fault, Input, Job, Outcome, Stream, Survey, VirtualHostsError};

impl Job {
    /// Starts the job, with proxies of its own. It must be called inside a tokio runtime.
    ///
    /// Whatever goes wrong, from a bad host list on, is in the [`Outcome`].
    pub fn spawn(&self) -> RunningJob {
        RunningJob::start(self.clone(), None)
    }

    /// Runs the job to its end. Output that would come as events is discarded.
    pub async fn run(&self) -> Outcome {
        self.spawn().wait().await
    }

    /// Runs the job to its end, and keeps its output.
    pub async fn output(&self) -> Captured {
        self.spawn().wait_with_output().await
    }
}

/// How a job ended, and all that its ranks wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Captured {
    /// How it ended.
    pub outcome: Outcome,
    /// The lines of standard output, in the order in which they arrived.
    pub stdout: Vec<u8>,
    /// The lines of standard error, likewise.
    pub stderr: Vec<u8>,
}

/// A running job. Dropping it ends the job's ranks.
///
/// ```standalone_crate
/// use rankrun::{Input, Job};
/// use tokio::io::AsyncWriteExt;
///
/// fn main() -> std::io::Result<()> {
///     rankrun::serve_if_proxy();
///     tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
///         let mut job = Job::new("sort").ranks(1).stdin(Input::Piped).spawn();
///         if let Some(mut stdin) = job.take_stdin() {
///             stdin.write_all(b"b\na\n").await?;
///         }
///         assert_eq!(job.wait_with_output().await.stdout, b"a\nb\n");
///         Ok(())
///     })
/// }
/// ```
#[derive(Debug)]
pub struct RunningJob {
    events: UnboundedReceiver<Event>,
    controller: Controller,
    stdin: Option<pipe::Sender>,
    outcome: Option<Outcome>,
}

impl RunningJob {
    /// Starts `job` through `session`, or without one as [`Job::spawn`] does.
    pub(crate) fn start(mut job: Job, session: Option<SessionClient>) -> Self {
        let ((events, events_inbox), (commands, commands_inbox)) =
            (unbounded_channel(), unbounded_channel());
        let mut stdin = None;
        if matches!(job.stdin, Input::Piped) {
            let pipe =
                pipe::pipe().and_then(|(writer, reader)| Ok((writer, reader.into_blocking_fd()?)));
            match pipe {
                Ok((writer, reader)) => {
                    (stdin, job.stdin) = (Some(writer), Input::Fd(Arc::new(reader)))
                }
                Err(error) => {
                    _ = commands.send(Command::End(Failure::system("make a pipe", &error)))
                }
            }
        }
        let virtual_hosts = Arc::new(OnceLock::new());
        tokio::spawn(super::run(
            job,
            session,
            (commands.clone(), commands_inbox),
            events,
            virtual_hosts.clone(),
        ));
        Self {
            events: events_inbox,
            controller: Controller {
                commands,
                virtual_hosts,
            },
            stdin,
            outcome: None,
        }
    }

    /// The next event. [`Event::Finished`] is the last.
    pub async fn next_event(&mut self) -> Option<Event> {
        let event = self.events.recv().await?;
        match &event {
            Event::Output {
                world,
                stream,
                bytes,
                ..
            } => {
                self.controller.send(RankCommand::Delivered(
                    *world,
                    *stream,
                    flow_control::cost(bytes),
                    Ok(()),
                ));
            }
            Event::Finished(outcome) => self.outcome = Some(outcome.clone()),
            _ => {}
        }
        Some(event)
    }

    /// Closes the job's piped input, and waits for its end. Events not yet taken are discarded.
    pub async fn wait(mut self) -> Outcome {
        self.stdin = None;
        while self.next_event().await.is_some() {}
        self.outcome.take().unwrap_or_else(|| Outcome {
            // The runtime that the job ran on has shut down.
            failures: vec![Failure::Cancelled],
            ..Outcome::default()
        })
    }

    /// As [`wait`](Self::wait), and keeps the output of the events not yet taken.
    pub async fn wait_with_output(mut self) -> Captured {
        self.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while let Some(event) = self.next_event().await {
            if let Event::Output { stream, bytes, .. } = event {
                match stream {
                    Stream::Stdout => stdout.extend_from_slice(&bytes),
                    Stream::Stderr => stderr.extend_from_slice(&bytes),
                }
            }
        }
        Captured {
            outcome: self.wait().await,
            stdout,
            stderr,
        }
    }

    /// The writing end of [`Input::Piped`]. Dropping it gives the ranks end-of-file.
    pub fn take_stdin(&mut self) -> Option<pipe::Sender> {
        self.stdin.take()
    }

    /// A handle that signals the job, and can be sent to another task or thread.
    pub fn controller(&self) -> Controller {
        self.controller.clone()
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        self.controller.cancel();
        self.controller.send(RankCommand::DropOutput);
    }
}

/// Signals a job. Once the job has ended, it does nothing.
///
/// ```standalone_crate
/// use rankrun::{Event, Job, blocking};
///
/// fn main() {
///     rankrun::serve_if_proxy();
///     let mut job = blocking::spawn(Job::new("sleep").arg("600").ranks(2));
///     job.find(|event| matches!(event, Event::Started { .. }));
///     job.controller().terminate(libc::SIGTERM);
///     assert_eq!(job.wait().code(), 143);
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Controller {
    commands: UnboundedSender<Command>,
    /// Set once the job has a session with virtual hosts.
    virtual_hosts: Arc<OnceLock<Arc<SessionHosts>>>,
}

impl Controller {
    /// Sends a signal to every rank. The job goes on, unless a rank dies of it.
    ///
    /// Ahead of SIGWINCH, the ranks' terminals get the size of the one that their output goes to.
    pub fn signal(&self, signal: i32) {
        self.send(RankCommand::Signal(signal));
    }

    /// Ends the job: every rank gets `signal`, and after the [grace period](Job::grace), SIGKILL.
    pub fn terminate(&self, signal: i32) {
        self.send(Command::End(Failure::Signalled { signal, host: None }));
    }

    /// Kills every process of the job now.
    pub fn cancel(&self) {
        self.send(Command::End(Failure::Cancelled));
    }

    /// Stops every rank, and waits until they are stopped. Until [`resume`](Self::resume), a job's
    /// own proxies do not time out their links, so this process may stop too. Those of a pool need
    /// [`Pool::suspend`](crate::Pool::suspend) for that.
    pub async fn suspend(&self) {
        let (done, mut stopped) = mpsc::channel(1);
        self.send(Command::Suspend(done));
        stopped.recv().await;
    }

    /// Waits until no process of the job is left. Its last events may be yet to come.
    pub async fn ended(&self) {
        self.commands.closed().await;
    }

    /// Looks at what every rank is doing, which takes a fifth of a second. `None` before the
    /// hosts have answered, and once the job has ended.
    pub async fn survey(&self) -> Option<Survey> {
        self.request_survey(Depth::Sample).await
    }

    /// As [`survey`](Self::survey), with each rank's stack. A debugger on the rank's host pauses
    /// it for a moment.
    pub async fn survey_with_stacks(&self) -> Option<Survey> {
        self.request_survey(Depth::Stacks).await
    }

    async fn request_survey(&self, depth: Depth) -> Option<Survey> {
        let (answer, survey) = oneshot::channel();
        self.send(RankCommand::Survey(depth, answer));
        survey.await.ok()
    }

    /// Continues stopped ranks.
    pub fn resume(&self) {
        self.send(Command::Resume);
    }

    /// Gives one of the job's [virtual hosts](Job::virtual_hosts) a fault, and blocks for the moment
    /// until that is in effect. The hosts run from [`Event::Placed`] to the end of the job.
    pub fn inject(&self, fault: Fault, host: &str) -> Result<(), VirtualHostsError> {
        SessionHosts::of(self.virtual_hosts.get())?.inject(fault, host)
    }

    /// Lets a paused virtual host go on, and reconnects one that is cut off. Within the
    /// [link timeout](crate::Launcher::link_timeout), the job does not notice that it was away.
    pub fn restore(&self, host: &str) -> Result<(), VirtualHostsError> {
        SessionHosts::of(self.virtual_hosts.get())?.restore(host)
    }

    fn send(&self, command: impl Into<Command>) {
        let _ = self.commands.send(command.into());
    }
}
