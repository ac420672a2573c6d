//! The PMIx server of one launch on this host, as the proxy sees it.
//!
//! All of a launch's worlds share it, because only then can their ranks talk through shared memory.
//! Once it runs, it knows every world that has ranks here, whether or not they have connected:
//! libpmix counts the local members of a collective when the first of them enters.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::channel::{Application, FromServer, LocalLayout, ServerEvent, ToServer};
use super::process::ServerProcess;
use super::{SERVER_GRACE, directories};
use rankrun_process::describe;
use rankrun_tree::protocol::codec;
use rankrun_tree::protocol::codec::Frame;
use rankrun_tree::protocol::pmix::Layout;
use rankrun_tree::protocol::{ProgramSpec, WorldSpec};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// The services of all launches that have ranks on this host.
#[derive(Debug, Default)]
pub(crate) struct PmixServices(HashMap<u32, Weak<PmixService>>);

impl PmixServices {
    /// The launch's service. It lasts as long as somebody holds it.
    pub(crate) fn of(&mut self, launch: u32) -> Arc<PmixService> {
        self.0.retain(|_, service| service.strong_count() > 0);
        let known = self.0.entry(launch).or_default();
        let service = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&service);
        service
    }
}

#[derive(Debug, Default)]
pub(crate) struct PmixService(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    worlds: BTreeMap<u32, Registration>,
    server: Option<(UnboundedSender<Frame>, JoinHandle<()>)>,
    /// Why the server has failed, for the worlds that open later.
    failure: Option<String>,
    /// Where the server listens, once it has started.
    socket: PathBuf,
    /// The directory for shared memory that the server has or will have, once it is named.
    shm_path: Option<PathBuf>,
}

#[derive(Debug)]
struct Registration {
    spec: Arc<WorldSpec>,
    local: LocalLayout,
    events: UnboundedSender<ServerEvent>,
    /// Other hosts' fetches and events that came before any rank here had connected.
    pending: Vec<ToServer>,
}

impl PmixService {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many ranks the open worlds have here.
    pub(super) fn ranks(&self) -> usize {
        let state = self.state();
        state
            .worlds
            .values()
            .map(|world| world.local.cpus.len())
            .sum()
    }

    /// The directory for the ranks' shared memory, which is made when the server starts.
    pub(super) fn shm_directory(&self) -> Option<PathBuf> {
        let named = &mut self.state().shm_path;
        *named = named.take().or_else(directories::new_shm_path);
        named.clone()
    }

    /// Where the ranks of a world connect, after its [`ServerEvent::Opened`].
    pub(super) fn socket(&self) -> PathBuf {
        self.state().socket.clone()
    }

    pub(super) fn open(
        &self,
        world: u32,
        spec: Arc<WorldSpec>,
        local: LocalLayout,
    ) -> UnboundedReceiver<ServerEvent> {
        let (events, receiver) = unbounded_channel();
        let mut registration = Registration {
            spec,
            local,
            events,
            pending: Vec::new(),
        };
        let mut state = self.state();
        if let Some((server, _)) = &state.server {
            registration.register(world, server);
        }
        if let Some(why) = state.failure.clone() {
            let _ = registration.events.send(ServerEvent::Failed(why));
        }
        state.worlds.insert(world, registration);
        receiver
    }

    pub(super) fn send(&self, world: u32, message: ToServer) {
        let state = &mut *self.state();
        if let Some((server, _)) = &state.server {
            let _ = server.send(codec::encode(message));
        } else if let Some(registration) = state.worlds.get_mut(&world) {
            registration.pending.push(message);
        }
    }

    /// Tells the server that a world's ranks are gone. Returns whether a server runs, and so will
    /// answer with [`ServerEvent::Closed`].
    pub(super) fn close(&self, world: u32) -> bool {
        let state = self.state();
        if let Some((server, _)) = &state.server {
            let _ = server.send(codec::encode(ToServer::Close(world)));
        }
        state.server.is_some()
    }

    /// Removes a world. If it was the last, returns the server's task, which ends once the server
    /// has cleaned up and exited.
    pub(super) fn forget(&self, world: u32) -> Option<JoinHandle<()>> {
        let mut state = self.state();
        state.worlds.remove(&world)?;
        let is_last = state.worlds.is_empty();
        let (_, task) = state.server.take_if(|_| is_last)?;
        (state.shm_path, state.failure) = (None, None);
        Some(task)
    }

    /// Starts the server, unless it runs. A rank of `world` has connected, or has loaded libpmix.
    pub(super) fn start(self: &Arc<Self>, world: u32) {
        let mut state = self.state();
        let Some(first) = state.worlds.get(&world).filter(|_| state.server.is_none()) else {
            return;
        };
        let settings = first.spec.pmix.clone();
        let secret = settings.secret;
        let (server, outbox) = unbounded_channel();
        let _ = server.send(codec::encode(ToServer::Start(settings)));
        for (&world, registration) in &mut state.worlds {
            registration.register(world, &server);
        }
        let (namespace, shm_path) = (secret.namespace(world).name(), state.shm_path.clone());
        let task = tokio::spawn(run_server(
            Arc::downgrade(self),
            namespace,
            shm_path,
            outbox,
        ));
        state.server = Some((server, task));
    }

    fn deliver(&self, message: FromServer) {
        let mut state = self.state();
        match message {
            FromServer::World(world, event) => {
                if let Some(registration) = state.worlds.get(&world) {
                    let _ = registration.events.send(event);
                }
            }
            FromServer::Failed(why) => {
                for registration in state.worlds.values() {
                    let _ = registration.events.send(ServerEvent::Failed(why.clone()));
                }
                state.failure = Some(why);
            }
        }
    }

    /// Whether `task` runs the current server, and not one that is being shut down.
    fn relies_on(&self, task: tokio::task::Id) -> bool {
        let state = self.state();
        state
            .server
            .as_ref()
            .is_some_and(|(_, serving)| serving.id() == task)
    }
}

impl Registration {
    fn register(&mut self, world: u32, server: &UnboundedSender<Frame>) {
        let applications = self.spec.programs.iter().map(application).collect();
        let layout = Layout::new(world, &self.spec);
        let open = ToServer::Open(layout, self.local.clone(), applications);
        for message in [open].into_iter().chain(self.pending.drain(..)) {
            let _ = server.send(codec::encode(message));
        }
    }
}

fn application(program: &ProgramSpec) -> Application {
    Application {
        command: program.command(),
        directory: program.directory.as_ref().map(OsString::from),
    }
}

/// The task of one server process. It ends when the server and its directories are gone.
async fn run_server(
    service: Weak<PmixService>,
    namespace: String,
    shm_path: Option<PathBuf>,
    outbox: UnboundedReceiver<Frame>,
) {
    let task = tokio::task::id();
    let service = || service.upgrade().filter(|service| service.relies_on(task));
    let deliver = |message| {
        if let Some(service) = service() {
            service.deliver(message);
        }
    };
    let (removed, removal) = oneshot::channel();
    let run = async {
        let process = ServerProcess::start(namespace, shm_path, removed).await?;
        if let Some(service) = service() {
            service.state().socket = process.socket.clone();
        }
        process.serve(outbox, deliver).await
    };
    let cannot_start = |error| format!("cannot start the PMIx server: {}", describe(&error));
    deliver(FromServer::Failed(run.await.unwrap_or_else(cannot_start)));
    let _ = removal.await;
}

/// Waits for the task from [`PmixService::forget`]. A server that takes too long is killed.
pub(super) async fn finish(mut task: JoinHandle<()>) {
    if tokio::time::timeout(SERVER_GRACE, &mut task).await.is_err() {
        task.abort();
        let _ = task.await;
    }
}
