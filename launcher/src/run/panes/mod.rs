//! Connects the terminals of chosen ranks to tmux panes on the launcher's host.
//!
//! A pane's terminal is raw, so every key reaches the rank's own terminal, which echoes, edits lines
//! and raises signals. Keys travel as standard input does, and [`Delivery`](super::delivery) writes
//! the rank's output to the pane. The panes serve all attempts of a launch.

mod attach;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use rankrun_process::terminal;
use rankrun_process::tmux::pane::Pane;
use rankrun_process::tmux::{Server, TmuxError, title};
use rankrun_tree::bootstrap::pane_argv;
use rankrun_tree::protocol::{DRAIN_TIMEOUT, HostId, Order, Report, Stream, WorldSpec};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use self::attach::Attachment;
use super::restart::is_from_outside;
use crate::launch::{Command, Launch, RankCommand};
use crate::session::FromSession;
use crate::stdio::feed::StdinReader;
use crate::{Event, Failure, Job, Notice, Outcome, Output, Sink};

/// The tmux panes of one launch.
pub(super) struct Panes {
    server: Server,
    /// By rank in world 0. A pane that the user has closed is removed.
    by_rank: BTreeMap<u32, RankPane>,
    /// `None` unless the caller's terminal was given to tmux.
    attachment: Option<Attachment>,
    watchers: JoinSet<()>,
}

struct RankPane {
    id: String,
    terminal: Arc<OwnedFd>,
    sink: Sink,
    /// The task that holds the pane, and finishes when the user closes it.
    watcher: AbortHandle,
    /// The rank's host and the reader of the keys, from the rank's start to the end of the attempt.
    keys: Option<(HostId, StdinReader)>,
}

impl Panes {
    /// Opens a pane for each chosen rank of a world of `size` ranks.
    pub(super) async fn open(
        launch: &mut Launch,
        size: u32,
        held: &mut Vec<FromSession>,
    ) -> Result<Self, Failure> {
        let (job, commands) = (launch.job.clone(), launch.commands.0.clone());
        let events = launch.events.clone();
        let open = async {
            let server = Server::find(job.caller.variables.to_vec()).await?;
            let mut panes = Self {
                server,
                by_rank: BTreeMap::new(),
                attachment: None,
                watchers: JoinSet::new(),
            };
            let filled = panes.fill(&job, size, &commands, &events).await;
            if filled.is_err() {
                panes.server.release().await;
            }
            filled.map(|()| panes)
        };
        let opened: Result<_, TmuxError> = launch.complete(open, held).await?;
        opened.map_err(|error| Failure::System {
            action: "open a pane for a rank".into(),
            error: error.to_string(),
        })
    }

    async fn fill(
        &mut self,
        job: &Job,
        size: u32,
        commands: &UnboundedSender<Command>,
        events: &UnboundedSender<Event>,
    ) -> Result<(), TmuxError> {
        let ranks = job.pane_ranks.among(size);
        let screen = attach::callers_terminal(job).filter(|_| self.server.is_private());
        let count = ranks.len() + usize::from(screen.is_some());
        let helper = pane_argv(job.launcher.proxy_path()?);
        let mut opened = self.server.open_panes(&helper, count).await?.into_iter();
        for (rank, pane) in ranks.into_iter().zip(&mut opened) {
            terminal::make_raw(&pane.terminal)?;
            let pane = RankPane {
                id: pane.id.clone(),
                terminal: pane.terminal.clone(),
                sink: pane.terminal.try_clone()?.into(),
                watcher: self.watchers.spawn(watch(pane, rank, commands.clone())),
                keys: None,
            };
            self.by_rank.insert(rank, pane);
        }
        let notice = Event::Notice(Notice::PanesDetached {
            host: job.caller.host.clone(),
            command: self.server.attach_command(),
        });
        let events = events.clone();
        let say_how_to_attach = move || _ = events.send(notice);
        match screen.zip(opened.next()) {
            Some((screen, pane)) => {
                let commands = commands.clone();
                let attachment =
                    Attachment::start(job, &self.server, screen, pane, commands, say_how_to_attach);
                self.attachment = Some(attachment.await?);
            }
            None if self.server.is_private() => say_how_to_attach(),
            None => {}
        }
        Ok(())
    }

    /// What stands in for the caller's terminal as standard input, if tmux has taken that.
    pub(super) fn input(&self) -> Option<Arc<OwnedFd>> {
        self.attachment.as_ref().map(Attachment::input)
    }

    /// Gives the ranks of a new attempt's world 0 the panes that are still open. Returns their sinks.
    pub(super) fn connect(&mut self, job: &Job, spec: &mut WorldSpec) -> BTreeMap<u32, Sink> {
        self.by_rank.retain(|_, pane| !pane.watcher.is_finished());
        spec.stdio.pane_wrapper = job.pane_wrapper.clone();
        for (&rank, pane) in &mut self.by_rank {
            pane.keys = None;
            pane.set_title(spec, rank, "");
            spec.stdio.panes.insert(rank, pane.size());
        }
        let sinks = self.by_rank.iter();
        sinks
            .map(|(&rank, pane)| (rank, pane.sink.clone()))
            .collect()
    }

    /// Follows the reports of world 0, which `spec` describes.
    pub(super) fn observe(
        &mut self,
        launch: &Launch,
        spec: &WorldSpec,
        report: &Report,
    ) -> Result<(), Failure> {
        match *report {
            Report::Started(host, ref ranks, _) => {
                for &(rank, _) in ranks {
                    self.read_keys(launch, host, rank)?;
                    self.handle_change(launch, rank, false);
                }
            }
            Report::KeysTaken(rank) => {
                let keys = self.by_rank.get_mut(&rank).and_then(|it| it.keys.as_mut());
                keys.into_iter()
                    .for_each(|(host, reader)| reader.handle_taken(*host));
            }
            Report::Exited(_, end) => {
                if let Some(pane) = self.by_rank.get(&end.rank) {
                    pane.set_title(spec, end.rank, &format!(" {}", end.status));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_keys(&mut self, launch: &Launch, host: HostId, rank: u32) -> Result<(), Failure> {
        let Some(pane) = self.by_rank.get_mut(&rank) else {
            return Ok(());
        };
        let commands = launch.commands.0.clone();
        let reader = StdinReader::start(pane.terminal.clone(), [host], move |keys| {
            // The end of the keys means that the pane is closed, which its watcher reports.
            if let Some(keys) = keys.ok().filter(|keys| !keys.is_empty()) {
                let _ = commands.send(RankCommand::Keys(host, rank, keys).into());
            }
        });
        let reader = reader.map_err(|error| Failure::system("read a pane", &error))?;
        pane.keys = Some((host, reader));
        Ok(())
    }

    /// Tells a rank's host its pane's size, or that the pane is closed. Before the rank has started,
    /// this does nothing.
    pub(super) fn handle_change(&mut self, launch: &Launch, rank: u32, is_closed: bool) {
        let Some(
            pane @ &RankPane {
                keys: Some((host, _)),
                ..
            },
        ) = self.by_rank.get(&rank)
        else {
            return;
        };
        let order = if is_closed || pane.watcher.is_finished() {
            self.by_rank.remove(&rank);
            Order::HangUp(rank)
        } else {
            Order::ResizePane(rank, pane.size())
        };
        launch.session.order(0, Some(host), order);
    }

    /// Leaves the panes to whoever looks at them, once the job has ended. If nobody does, their
    /// text goes to the job's output, since a private server ends with the job. There is no `outcome`
    /// if no rank started.
    pub(super) async fn close(mut self, launch: &mut Launch, outcome: Option<&Outcome>) {
        self.by_rank.values_mut().for_each(|pane| pane.keys = None);
        let outcome = outcome.filter(|it| !it.failures.iter().any(is_from_outside));
        let mut is_hurried = outcome.is_none();
        let (job, events) = (launch.job.clone(), launch.events.clone());
        if let Some(attachment) = &mut self.attachment {
            if let Some(outcome) = outcome {
                let wait = attachment.await_user(&self.server, outcome);
                is_hurried = launch.complete(wait, &mut Vec::new()).await.is_err();
            }
            attachment.end().await;
        }
        let save = self.save_text(&job, &events);
        match is_hurried {
            true => _ = timeout(DRAIN_TIMEOUT, save).await,
            false => _ = launch.complete(save, &mut Vec::new()).await,
        }
        self.server.release().await;
    }

    async fn save_text(&self, job: &Job, events: &UnboundedSender<Event>) {
        for pane in self.by_rank.values() {
            // This waits for the last title.
            let _ = pane.sink.write(Bytes::new()).await;
        }
        if !self.server.is_private() || self.server.has_clients().await {
            return;
        }
        for (&rank, pane) in &self.by_rank {
            let write = |text| drop(pane.sink.write(text));
            let text = self
                .server
                .text_of(&pane.id, write)
                .await
                .unwrap_or_default();
            let label = |line: &str| format!("[{rank}] {}\n", line.trim_end());
            let bytes = Bytes::from(String::from_iter(text.trim_end().lines().map(label)));
            match &job.outputs {
                _ if bytes.is_empty() => {}
                [Output::Events, _] => {
                    let (world, stream) = (0, Stream::Stdout);
                    let _ = events.send(Event::Output {
                        world,
                        rank,
                        stream,
                        bytes,
                    });
                }
                [Output::Sink(sink), _] | [Output::Files(_), Output::Sink(sink)] => {
                    let _ = sink.write(bytes).await;
                }
                _ => {}
            }
        }
    }
}

impl RankPane {
    fn size(&self) -> (u16, u16) {
        self.sink.terminal_size().unwrap_or_default()
    }

    fn set_title(&self, spec: &WorldSpec, rank: u32, state: &str) {
        let host = spec.host_index_of(rank).map_or("", |at| &spec.hosts[at].1);
        drop(
            self.sink
                .write(title(&format!("rank {rank} on {host}{state}"))),
        );
    }
}

/// Reports each change of a rank's pane, until it is closed.
async fn watch(pane: Pane, rank: u32, commands: UnboundedSender<Command>) {
    let mut is_closed = false;
    while !is_closed {
        is_closed = pane.next_signal().await.is_none();
        let _ = commands.send(RankCommand::PaneChanged { rank, is_closed }.into());
    }
}
