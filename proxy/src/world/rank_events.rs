//! Records the start and exit of each rank, and reports them to the launcher.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::unistd::Pid;
use rankrun_process::{Status, Usage};
use rankrun_tree::protocol::{HostError, RankEnd, Report, WorldSpec};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Ranks, Stage, World};
use crate::ranks::start::RankEvent;
use crate::ranks::stdin::{self, Readers};
use crate::ranks::streams::RankStreams;

/// The state that a world needs only until all its ranks have started.
pub(super) struct Startup {
    spec: Arc<WorldSpec>,
    /// The ranks that are neither started nor cancelled, plus one for [`RankEvent::Searched`].
    outstanding: usize,
    /// The number and pid of each rank that has started.
    pub(super) started: Vec<(u32, i32)>,
    /// The file of each program.
    files: Vec<OsString>,
    /// Exits that arrived before the same rank's [`RankEvent::Started`].
    early_exits: Vec<(usize, Status, Usage)>,
    /// Standard input waits in `stdin_inbox` until the pipes of all its readers are here.
    stdin_pipes: Vec<OwnedFd>,
    stdin_inbox: UnboundedReceiver<stdin::Piece>,
}

impl Startup {
    pub(super) fn new(
        spec: Arc<WorldSpec>,
        ranks: usize,
        stdin_inbox: UnboundedReceiver<stdin::Piece>,
    ) -> Self {
        Self {
            spec,
            outstanding: ranks + 1,
            started: Vec::new(),
            files: Vec::new(),
            early_exits: Vec::new(),
            stdin_pipes: Vec::new(),
            stdin_inbox,
        }
    }
}

impl<R: Ranks> World<R> {
    pub(super) fn handle_rank_event(&mut self, event: RankEvent<R::Pipe>) -> Result<(), HostError> {
        let (accounted_for, result) = match event {
            RankEvent::Searched(Err(error)) => (1, Err(error)),
            RankEvent::Searched(Ok(files)) => {
                if let Some(startup) = &mut self.startup {
                    startup.files = files;
                }
                (1, Ok(()))
            }
            RankEvent::Started(index, pid, streams) => (1, self.handle_start(index, pid, streams)),
            RankEvent::NotStarted(count, error) => (count, error.map_or(Ok(()), Err)),
            RankEvent::Exited(index, status, usage) => {
                self.handle_exit(index, status, usage);
                (0, Ok(()))
            }
        };
        if let Some(startup) = &mut self.startup {
            startup.outstanding -= accounted_for;
        }
        if let Some(startup) = self.startup.take_if(|startup| startup.outstanding == 0) {
            self.finish_startup(startup);
        }
        if self.startup.is_none() && self.running == 0 && self.stage == Stage::Running {
            self.stage = Stage::Orphans;
            // The error must come first, or the launcher would take the world for a success.
            self.report_error(result);
            self.reporter.send(Report::RanksEnded);
            return self.poll_processes();
        }
        result
    }

    fn finish_startup(&mut self, startup: Startup) {
        let reporter = &self.reporter;
        if let Some(masks) = self.ranks.finish_start() {
            reporter.send(Report::Bound(reporter.host, masks));
        }
        reporter.send(Report::Started(
            reporter.host,
            startup.started,
            startup.files,
        ));
        if !startup.stdin_pipes.is_empty() {
            let kind = match startup.spec.stdio.pty {
                true => Readers::Terminals,
                false => Readers::Pipes,
            };
            let feed = stdin::feed(
                startup.stdin_pipes,
                kind,
                startup.stdin_inbox,
                reporter.clone(),
            );
            self.tasks.spawn(feed);
        }
    }

    fn handle_start(
        &mut self,
        index: usize,
        pid: Pid,
        streams: RankStreams<R::Pipe>,
    ) -> Result<(), HostError> {
        self.running += 1;
        self.local_ranks.ranks[index].pid = Some(pid);
        let number = self.local_ranks.ranks[index].number;
        let mut early_exit = None;
        if let Some(startup) = &mut self.startup {
            startup.started.push((number, pid.as_raw()));
            let at = startup.early_exits.iter().position(|exit| exit.0 == index);
            early_exit = at.map(|at| startup.early_exits.swap_remove(at));
        }
        if let Some(input) = streams.stdin {
            self.add_input(index, number, input);
        }
        if let Some(pmix) = &mut self.pmix
            && index == 0
        {
            pmix.start_early(pid);
        }
        let watched = self.outputs.add(index, number, streams.outputs);
        let watched = watched.and(self.ranks.adopt(number, pid, streams.pmi));
        if let Some((_, status, usage)) = early_exit {
            self.handle_exit(index, status, usage);
        } else if let Some(signal) = self.standing_signal {
            self.ranks.signal(pid, signal);
        }
        watched.map_err(|error| HostError::system("watch a rank's streams", error))
    }

    fn add_input(&mut self, index: usize, rank: u32, input: OwnedFd) {
        match &mut self.startup {
            Some(startup) if startup.spec.stdio.panes.contains_key(&rank) => {
                self.add_pane(index, rank, input)
            }
            Some(startup) if startup.spec.stdin.forwards_to(rank) => {
                startup.stdin_pipes.push(input)
            }
            _ => _ = (self.tasks).spawn(stdin::feed_nothing(input, self.reporter.clone())),
        }
    }

    fn handle_exit(&mut self, index: usize, status: Status, usage: Usage) {
        self.explain_exit(self.local_ranks.ranks[index], status);
        if self.local_ranks.ranks[index].pid.take().is_none() {
            if let Some(startup) = &mut self.startup {
                startup.early_exits.push((index, status, usage));
            }
            return;
        }
        self.running -= 1;
        let rank = self.local_ranks.ranks[index].number;
        let pmi_result = self.ranks.read_remaining_pmi(rank);
        self.forward_pmi_events();
        // A PMI protocol error closes the rank's socket, so report it before the exit that it caused.
        self.report_error(pmi_result);
        let phase = self.local_ranks.ranks[index].phase;
        let end = RankEnd {
            rank,
            status,
            phase,
            usage,
        };
        self.reporter.send(Report::Exited(self.reporter.host, end));
    }
}
