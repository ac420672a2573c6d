//! Prepares the worlds that ranks spawn.
//!
//! Each spawn runs the launch pipeline in a task of its own, so a slow host holds up nothing else.
//! That task has no connection to the session: its messages are relayed here, both ways.
//!
//! The parent is answered only when every host has started its ranks, because a host's PMIx server
//! must know of the children before a parent there connects to them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use rankrun_pmi::Member;
use rankrun_process::threads;
use rankrun_tree::protocol::{HostId, ProgramSpec, WorldSpec};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::control::Worlds;
use super::dynamic::spawn::{self, HostFiles, HostLoad};
use super::dynamic::{Requester, SpawnRequest};
use crate::Failure;
use crate::launch::{Failures, Launch, Parent, Purpose};
use crate::placement::Placement;
use crate::report::outcome::name_ranks;
use crate::session::{FromSession, HostState, SessionClient, ToSession};

/// Tells the spawns of one launch apart until they are worlds.
type SpawnId = u32;

/// The spawns that have been asked for and not yet answered.
pub(super) struct Spawns {
    /// The placement of world 0. Children go to its hosts unless the request names others.
    first_placement: Arc<Placement>,
    progress: (
        UnboundedSender<SpawnProgress>,
        UnboundedReceiver<SpawnProgress>,
    ),
    next_id: SpawnId,
    preparing: HashMap<SpawnId, Preparing>,
    /// The spawns whose `Reach` the session has yet to answer. It answers in this order.
    reaching: VecDeque<SpawnId>,
    /// By new world: who asked for it, and how many hosts have yet to start their ranks.
    starting: HashMap<u32, (Requester, usize)>,
}

/// A spawn whose task is running the pipeline.
struct Preparing {
    requester: Requester,
    placement: Placement,
    to_task: UnboundedSender<FromSession>,
    /// How hosts have changed since the `Reach` was answered. The task may finish before it sees that.
    changes: HashMap<HostId, HostState>,
}

/// What the thread or the task of a spawn reports.
pub(super) enum SpawnProgress {
    HostFilesRead(SpawnRequest, HostFiles),
    ToSession(SpawnId, ToSession),
    Described(SpawnId, Result<Box<WorldSpec>, Failure>),
}

impl Spawns {
    pub(super) fn new(first_placement: Arc<Placement>) -> Self {
        Self {
            first_placement,
            progress: unbounded_channel(),
            next_id: 0,
            preparing: HashMap::new(),
            reaching: VecDeque::new(),
            starting: HashMap::new(),
        }
    }

    /// Takes on a spawn. If it names host files, a thread reads them first.
    pub(super) fn begin(
        &mut self,
        request: SpawnRequest,
        launch: &Launch,
        worlds: &Worlds,
    ) -> Result<(), Failure> {
        let names = spawn::host_file_names(&request.programs);
        let parent = worlds.get_running(request.requester.world);
        let Some(parent) = parent.filter(|_| !names.is_empty()) else {
            return self.prepare(request, &HostFiles::new(), launch, worlds);
        };
        let base = program_of(&parent.spec, request.rank).directory.clone();
        let progress = self.progress.0.clone();
        let read = move || {
            let files = spawn::read_host_files(&base.unwrap_or_default(), names);
            let _ = progress.send(SpawnProgress::HostFilesRead(request, files));
        };
        threads::thread("host files", read)
            .map_err(|error| Failure::system("start a thread", &error))
    }

    /// Cancel-safe.
    pub(super) async fn next_progress(&mut self) -> Option<SpawnProgress> {
        self.progress.1.recv().await
    }

    /// Gives a world that is ready to start, and who asked for it.
    pub(super) fn handle_progress(
        &mut self,
        progress: SpawnProgress,
        launch: &Launch,
        worlds: &Worlds,
    ) -> Result<Option<(WorldSpec, Requester)>, Failure> {
        match progress {
            SpawnProgress::HostFilesRead(request, files) => {
                self.prepare(request, &files, launch, worlds)?
            }
            SpawnProgress::ToSession(id, message) => {
                if matches!(message, ToSession::Reach(_)) {
                    self.reaching.push_back(id);
                }
                launch.session.send(message);
            }
            SpawnProgress::Described(id, spec) => {
                if let Some(Preparing {
                    requester,
                    mut changes,
                    ..
                }) = self.preparing.remove(&id)
                {
                    let spec = *spec?;
                    let mut hosts = spec.hosts.iter();
                    let lost = hosts.find_map(|(id, name)| changes.remove(id)?.failure(name));
                    return lost.map_or(Ok(Some((spec, requester))), Err);
                }
            }
        }
        Ok(None)
    }

    /// Relays the session's answer to a `Reach`.
    pub(super) fn handle_reach_answer(&mut self, answer: FromSession) {
        let id = self.reaching.pop_front();
        if let Some(spawn) = id.and_then(|id| self.preparing.get_mut(&id)) {
            spawn.changes.clear();
            let _ = spawn.to_task.send(answer);
        }
    }

    /// Relays a reply to a query. Each task knows the ids of its own.
    pub(super) fn handle_query_reply(&self, reply: &FromSession) {
        for spawn in self.preparing.values() {
            let _ = spawn.to_task.send(reply.clone());
        }
    }

    pub(super) fn handle_host_change(&mut self, host: HostId, state: &HostState) {
        for spawn in self.preparing.values_mut() {
            spawn.changes.insert(host, state.clone());
            let _ = spawn
                .to_task
                .send(FromSession::Changed(host, state.clone()));
        }
    }

    /// Notes that the world which `requester` asked for is being started on this many hosts.
    pub(super) fn note_starting(&mut self, world: u32, requester: Requester, hosts: usize) {
        self.starting.insert(world, (requester, hosts));
    }

    /// One host has started its ranks of `world`. After the last, gives whom to answer.
    pub(super) fn handle_started(&mut self, world: u32) -> Option<Requester> {
        let (_, hosts_left) = self.starting.get_mut(&world)?;
        *hosts_left -= 1;
        if *hosts_left > 0 {
            return None;
        }
        self.starting.remove(&world).map(|(requester, _)| requester)
    }

    /// Makes a job of the request, and starts the task that takes it through the pipeline.
    fn prepare(
        &mut self,
        request: SpawnRequest,
        files: &HostFiles,
        launch: &Launch,
        worlds: &Worlds,
    ) -> Result<(), Failure> {
        let SpawnRequest {
            requester,
            rank,
            programs,
            preput,
        } = request;
        let world = requester.world;
        let Some(parent) = worlds.get_running(world) else {
            return Ok(());
        };
        let refuse = move |error: String| Failure::System {
            action: format!("spawn what {} asks for", name_ranks(world, &[rank])),
            error,
        };
        let program = program_of(&parent.spec, rank);
        let pinning = (parent.spec.pinning).for_children(&parent.spec.world.name, rank);
        let room = self.room(launch, worlds);
        let job = spawn::child_job(&launch.job, program, pinning, programs, files, &room);
        let mut job = job.map_err(|error| refuse(error.to_string()))?;
        // The placement is fixed at once, so that the next spawn counts these ranks as load.
        let placement = launch.placement_request(&job).place(&[]);
        let placement = placement.map_err(|error| refuse(error.to_string()))?;
        job.placement(placement.clone());
        let parent = Parent {
            rank: Member {
                namespace: parent.spec.pmix.secret.namespace(world),
                rank: Some(rank),
            },
            spec: parent.spec.clone(),
            preput,
        };

        let (id, progress) = (self.next_id, self.progress.0.clone());
        self.next_id += 1;
        let relay = progress.clone();
        let (client, to_task) = SessionClient::relayed(move |message| {
            _ = relay.send(SpawnProgress::ToSession(id, message))
        });
        let mut nested = launch.nested(job, client);
        // The task ends at the latest when `to_task` is dropped.
        tokio::spawn(async move {
            let spec = match nested
                .prepare(Purpose::Spawn)
                .await
                .map_err(Failures::into_first)
            {
                Ok(prepared) => nested.describe_world(&prepared, Some(parent)).map(Box::new),
                Err(Failure::Invalid(why)) => Err(refuse(why)),
                Err(failure) => Err(failure),
            };
            let _ = progress.send(SpawnProgress::Described(id, spec));
        });
        let changes = HashMap::new();
        self.preparing.insert(
            id,
            Preparing {
                requester,
                placement,
                to_task,
                changes,
            },
        );
        Ok(())
    }

    /// The launch's hosts, with the ranks that run on each or are about to.
    fn room<'a>(&'a self, launch: &Launch, worlds: &'a Worlds) -> HostLoad<'a> {
        let mut load = HashMap::new();
        let mut add = |name, count: u32| *load.entry(name).or_default() += u64::from(count);
        for (_, world) in worlds.running() {
            for run in &world.spec.runs {
                add(world.spec.hosts[run.host as usize].1.as_str(), run.count);
            }
        }
        for Preparing { placement, .. } in self.preparing.values() {
            for run in &placement.runs {
                add(&placement.hosts[run.host as usize].name, run.count);
            }
        }
        let mut hosts = launch.hosts_for_children(&self.first_placement);
        for lost in worlds.lost_hosts() {
            hosts.to_mut().retain(|host| host.name != lost);
        }
        HostLoad { hosts, load }
    }
}

fn program_of(spec: &WorldSpec, rank: u32) -> &ProgramSpec {
    let runs = spec.numbered_runs().take_while(|(first, _)| *first <= rank);
    &spec.programs[runs.last().map_or(0, |(_, run)| run.program as usize)]
}
