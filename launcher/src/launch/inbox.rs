//! The one place where a launch waits: for its owner's commands, its session and its next deadline.
//!
//! Every phase waits in [`Inbox::next`], which alone receives each [`Command`]. So a launch can be
//! ended or suspended at any moment. What concerns running ranks is handed on as a [`RankCommand`].

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use rankrun_process::clock::Clock;
use rankrun_tree::protocol::{Depth, HostId, Stream};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use super::Launch;
use crate::session::{FromSession, SessionClient, ToSession, WRITE_TIME};
use crate::{Event, Failure, Notice, Survey};

/// What a launch is told by its owner and by its own threads.
#[derive(Debug)]
pub(crate) enum Command {
    /// End the launch for this reason. Only [`Failure::Signalled`] gives ranks their grace period.
    End(Failure),
    /// Prepare for this process to stop. That is done when every clone of the sender is dropped.
    Suspend(mpsc::Sender<()>),
    Resume,
    Ranks(RankCommand),
}

/// A command that concerns running ranks. A launch that has none yet drops it.
#[derive(Debug)]
pub(crate) enum RankCommand {
    Signal(i32),
    /// Stop the ranks, and drop the sender once they are stopped.
    Stop(mpsc::Sender<()>),
    Continue,
    Survey(Depth, oneshot::Sender<Survey>),
    /// The owner is gone, so nobody reads the output.
    DropOutput,
    /// Output of this world and stream has been consumed, and this much credit can be returned.
    Delivered(u32, Stream, u32, Result<(), Failure>),
    /// The output files that the launcher writes are empty, so the first world may start.
    FilesTruncated,
    /// A chunk of standard input. An empty one means end-of-file.
    Input(std::io::Result<Bytes>),
    /// What was typed in the pane of this rank, which is on this host.
    Keys(HostId, u32, Bytes),
    /// The user has resized or closed a rank's pane.
    PaneChanged {
        rank: u32,
        is_closed: bool,
    },
    /// Output has been written to a pane, and this much credit can be returned.
    PaneWritten(u32),
}

impl From<RankCommand> for Command {
    fn from(command: RankCommand) -> Self {
        Self::Ranks(command)
    }
}

/// What ended a wait.
pub(crate) enum Wakeup<T> {
    /// The caller's own future has completed.
    Ready(T),
    /// See [`Command::End`].
    End(Failure),
    Ranks(RankCommand),
    Deadline,
    Session(FromSession),
    SessionEnded,
}

/// How far a launch is, which decides how a wait treats the session's messages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    /// Queued messages come before the deadline, so that no answer that came in time is lost.
    BeforeRanks,
    /// The deadline comes first, so that a flood of output cannot delay it.
    Running,
    /// The launch is suspended before its ranks start, or every world is done. The session's messages
    /// are not read.
    Idle,
}

/// What a launch listens to while it waits.
pub(crate) struct Inbox<'a> {
    pub(super) commands: &'a mut UnboundedReceiver<Command>,
    pub(super) clock: &'a mut Clock,
    /// `None` before the launch has a session.
    pub(super) session: Option<&'a mut SessionClient>,
    pub(super) events: &'a UnboundedSender<Event>,
}

impl Inbox<'_> {
    /// Waits for the next thing that needs a decision. The session's notices go straight to the owner.
    pub(crate) async fn next<T>(
        &mut self,
        progress: Progress,
        deadline: Option<Duration>,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Wakeup<T> {
        loop {
            let reads_session = self.session.is_some() && progress != Progress::Idle;
            let receive = async { self.session.as_mut()?.receive().await };
            let message = tokio::select! {
                // Commands come before reports: a signal that also reaches the ranks must be seen
                // before the deaths that it causes.
                biased;
                result = &mut work => return Wakeup::Ready(result),
                Some(command) = self.commands.recv() => return self.handle_command(command),
                () = self.clock.reach(deadline) => {
                    let session = self.session.as_mut().filter(|_| progress == Progress::BeforeRanks);
                    match session.and_then(|session| session.try_receive()) {
                        None => return Wakeup::Deadline,
                        queued => queued,
                    }
                }
                message = receive, if reads_session => message,
            };
            let notice = match message {
                Some(FromSession::FellBack {
                    host,
                    cause,
                    attached,
                }) => Notice::FellBack {
                    host,
                    cause,
                    attached,
                },
                Some(FromSession::NoStep(cause)) => Notice::NoStep(cause),
                Some(message) => return Wakeup::Session(message),
                None => return Wakeup::SessionEnded,
            };
            let _ = self.events.send(Event::Notice(notice));
        }
    }

    /// Does the part of `command` that is the same with and without ranks, and returns the rest.
    fn handle_command<T>(&self, command: Command) -> Wakeup<T> {
        match command {
            Command::End(failure) => Wakeup::End(failure),
            Command::Suspend(done) => {
                self.tell_session(ToSession::Suspended(true));
                let written = done.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(WRITE_TIME).await;
                    drop(written);
                });
                Wakeup::Ranks(RankCommand::Stop(done))
            }
            Command::Resume => {
                self.tell_session(ToSession::Suspended(false));
                Wakeup::Ranks(RankCommand::Continue)
            }
            Command::Ranks(command) => Wakeup::Ranks(command),
        }
    }

    /// As [`Self::next`], while there are no ranks: whatever would end them is an error. Gives only
    /// `Ready`, `Deadline` or `Session`.
    pub(super) async fn next_before_ranks<T>(
        &mut self,
        time_limit: Option<Duration>,
        deadline: Option<Duration>,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<Wakeup<T>, Failure> {
        let deadline = deadline.into_iter().chain(time_limit).min();
        loop {
            match self
                .next(Progress::BeforeRanks, deadline, work.as_mut())
                .await
            {
                Wakeup::End(failure) => return Err(failure),
                Wakeup::Session(FromSession::Terminate(signal)) => {
                    return Err(Failure::Signalled { signal, host: None });
                }
                Wakeup::Ranks(RankCommand::Stop(done)) => {
                    drop(done);
                    self.await_resume(time_limit).await?;
                }
                Wakeup::Ranks(_) => {}
                Wakeup::SessionEnded => return Err(Failure::pool_ended()),
                Wakeup::Deadline => {
                    let passed = time_limit.filter(|&limit| self.clock.now() >= limit);
                    return passed.map_or(Ok(Wakeup::Deadline), |l| Err(Failure::TimeLimit(l)));
                }
                wakeup => return Ok(wakeup),
            }
        }
    }

    /// Takes no step while the launch is suspended, since ranks that started now would not be stopped.
    async fn await_resume(&mut self, time_limit: Option<Duration>) -> Result<(), Failure> {
        let mut no_work = pin!(std::future::pending::<()>());
        loop {
            match self
                .next(Progress::Idle, time_limit, no_work.as_mut())
                .await
            {
                Wakeup::End(failure) => return Err(failure),
                Wakeup::Deadline => return Err(Failure::TimeLimit(time_limit.unwrap_or_default())),
                Wakeup::Ranks(RankCommand::Continue) => return Ok(()),
                _ => {}
            }
        }
    }

    /// Runs `work` before there are ranks. The session's messages meanwhile are added to `held`.
    pub(super) async fn complete<T>(
        mut self,
        time_limit: Option<Duration>,
        work: impl Future<Output = T>,
        held: &mut Vec<FromSession>,
    ) -> Result<T, Failure> {
        let mut work = pin!(work);
        loop {
            match self
                .next_before_ranks(time_limit, None, work.as_mut())
                .await?
            {
                Wakeup::Ready(result) => return Ok(result),
                Wakeup::Session(message) => held.push(message),
                _ => {}
            }
        }
    }

    fn tell_session(&self, message: ToSession) {
        if let Some(session) = &self.session {
            session.send(message);
        }
    }
}

impl Launch {
    pub(crate) fn inbox(&mut self) -> Inbox<'_> {
        Inbox {
            commands: &mut self.commands.1,
            clock: &mut self.clock,
            session: Some(&mut self.session),
            events: &self.events,
        }
    }

    /// Runs `work` before there are ranks, unless the launch is ended first. The session's messages
    /// meanwhile are added to `held`.
    pub(crate) async fn complete<T>(
        &mut self,
        work: impl Future<Output = T>,
        held: &mut Vec<FromSession>,
    ) -> Result<T, Failure> {
        let time_limit = self.time_limit;
        self.inbox().complete(time_limit, work, held).await
    }

    /// Waits, without ranks, until `due`. An error means that the launch is ended.
    pub(crate) async fn pause_until(&mut self, due: Duration) -> Result<(), Failure> {
        while let Some(message) = self.receive(Some(due)).await? {
            if let FromSession::Changed(id, state) = message {
                self.note_host_change(id, None, &state);
            }
        }
        Ok(())
    }

    /// Waits until the owner resumes a launch that was suspended when its ranks ended.
    pub(crate) async fn await_resume(&mut self) -> Result<(), Failure> {
        let time_limit = self.time_limit;
        self.inbox().await_resume(time_limit).await
    }

    /// The session's next message, or `None` at `deadline`. An error means that the launch is ended.
    pub(super) async fn receive(
        &mut self,
        deadline: Option<Duration>,
    ) -> Result<Option<FromSession>, Failure> {
        let (time_limit, no_work) = (self.time_limit, pin!(std::future::pending::<()>()));
        match self
            .inbox()
            .next_before_ranks(time_limit, deadline, no_work)
            .await?
        {
            Wakeup::Session(message) => Ok(Some(message)),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;
    use crate::Job;

    #[tokio::test]
    async fn messages_that_are_queued_at_the_deadline_are_received_before_it() {
        let (client, to_launch) = SessionClient::relayed(drop);
        let mut launch = Launch::new(
            Job::new(""),
            client,
            unbounded_channel(),
            unbounded_channel().0,
        );
        // More messages than tokio lets a task receive without yielding.
        for _ in 0..1000 {
            to_launch.send(FromSession::AnnounceWait).unwrap();
        }
        let mut received = 0;
        while launch
            .receive(Some(Duration::ZERO))
            .await
            .unwrap()
            .is_some()
        {
            received += 1;
        }
        assert_eq!(received, 1000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_launch_without_ranks_takes_no_step_while_it_is_suspended() {
        let (client, to_launch) = SessionClient::relayed(drop);
        let (commands, (done, mut suspended)) = (unbounded_channel(), mpsc::channel(1));
        let owner = commands.0.clone();
        owner.send(Command::Suspend(done)).unwrap();
        to_launch.send(FromSession::AnnounceWait).unwrap();
        let mut launch = Launch::new(Job::new(""), client, commands, unbounded_channel().0);
        let mut step = pin!(launch.receive(None));
        assert!(
            tokio::time::timeout(Duration::from_secs(60), &mut step)
                .await
                .is_err()
        );
        assert_eq!(suspended.recv().await, None);
        owner.send(Command::Resume).unwrap();
        assert!(step.await.unwrap().is_some());
    }
}
