//! The process that hosts libpmix for one launch on one host.
//!
//! It talks to its proxy on standard input, a socket. When that closes, for whatever reason, it
//! stops the library and removes its directories. It blocks every signal, so that one meant for the
//! ranks cannot prevent that clean-up.

mod binding;
mod calls;
mod error;
mod facts;
mod queries;
mod requests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::SignalFd;

use super::channel::{Application, FromServer, LocalLayout, ServerEvent, ToServer};
use super::directories::{Directories, make_private};
use binding::abi::{
    PMIX_ERR_PROC_ABORTED_BY_SIG, PMIX_ERR_PROC_TERM_WO_SYNC, PMIX_EVENT_AFFECTED_PROC,
    PMIX_RANGE_LOCAL,
};
use binding::{Library, Upcall};
use error::{LoadError, ServerError};
pub(super) use facts::SERVER_NAME;
use rankrun_pmi::{Namespace, Secret, Value};
use rankrun_tree::link::Link;
use rankrun_tree::protocol::codec;
use rankrun_tree::protocol::codec::Frame;
use rankrun_tree::protocol::dynamic::{DynamicReport, RankNotice};
use rankrun_tree::protocol::pmix::{Layout, PmixSettings};
use requests::PendingCall;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// The server process's `main`. Its arguments are the root of its [`Directories`], which it removes
/// in the end, and then the libraries to try, best first.
pub(crate) fn serve(root: PathBuf) -> io::Result<()> {
    SigSet::all().thread_set_mask()?;
    nix::sys::prctl::set_name(super::SERVER_PROCESS)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let directories = Arc::new(Directories::open(root)?);
    let (watched, to_remove) = (socket.try_clone()?, directories.clone());
    let stop = SignalFd::new(&super::SERVER_STOP.into())?;
    std::thread::Builder::new().spawn(move || watchdog(&watched, &stop, &to_remove))?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(async {
        let ((orders, inbox), (proxy, outbox)) = (unbounded_channel(), unbounded_channel());
        let link = Link::over(socket)?.run(outbox, move |order| _ = orders.send(order));
        let server = async {
            if let Err(why) = run_server(inbox, &proxy, &directories).await {
                let _ = proxy.send(codec::encode(FromServer::Failed(why.to_string())));
            }
            directories.remove();
        };
        tokio::join!(link, server);
        Ok(())
    })
}

/// The watchdog thread. After a hang-up or the stop signal, it removes the directories and kills
/// the process, even if libpmix hangs.
fn watchdog(socket: &UnixStream, stop: &SignalFd, directories: &Directories) {
    let mut causes = [
        PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP)),
        PollFd::new(stop.as_fd(), PollFlags::POLLIN),
    ];
    while poll(&mut causes, PollTimeout::NONE) == Err(Errno::EINTR) {}
    let _ = socket.shutdown(std::net::Shutdown::Read);
    std::thread::sleep(super::SERVER_GRACE / 2);
    directories.remove();
    let _ = raise(Signal::SIGKILL);
}

async fn run_server(
    mut orders: UnboundedReceiver<ToServer>,
    proxy: &UnboundedSender<Frame>,
    directories: &Directories,
) -> Result<(), ServerError> {
    let Some(ToServer::Start(launch)) = orders.recv().await else {
        return Ok(());
    };
    let hostname = rankrun_tree::host_names::own_name();
    let (calls, mut upcalls) = unbounded_channel();
    let library = load(std::env::args_os().skip(3).map(PathBuf::from))?;
    let settings = facts::server_settings(&hostname, &directories.temporary);
    library.start(&directories.socket(), &settings, calls)?;

    let mut server = PmixServer {
        library,
        secret: launch.secret,
        launch,
        delivered_events: HashSet::new(),
        hostname,
        directory: &directories.temporary,
        proxy,
        local_worlds: BTreeMap::new(),
        known_worlds: BTreeSet::new(),
        node_names: BTreeMap::new(),
        node_ranks: 0,
        pending: HashMap::new(),
        next_id: 0,
    };
    let result = loop {
        let step = tokio::select! {
            // Upcalls first: a world's last events must be sent before the world is closed.
            biased;
            Some(upcall) = upcalls.recv() => {
                server.handle_upcall(upcall);
                Ok(())
            }
            order = orders.recv() => match order {
                Some(order) => server.handle_order(order),
                None => break Ok(()),
            },
        };
        if step.is_err() {
            break step;
        }
    };
    server.library.stop();
    result
}

fn load(libraries: impl Iterator<Item = PathBuf>) -> Result<Library, LoadError> {
    let mut first_failure = None;
    for path in libraries {
        match Library::load(&path) {
            Ok(library) => return Ok(library),
            Err(why) => first_failure.get_or_insert(why),
        };
    }
    Err(first_failure.unwrap_or(LoadError::NoCandidate))
}

struct PmixServer<'a> {
    library: Library,
    secret: Secret,
    /// The settings that all worlds of the launch share.
    launch: PmixSettings,
    /// The serial numbers of the events that ranks here have been told of.
    delivered_events: HashSet<u64>,
    hostname: String,
    directory: &'a Path,
    proxy: &'a UnboundedSender<Frame>,
    /// The worlds with ranks here, and those ranks, sorted.
    local_worlds: BTreeMap<u32, Vec<u32>>,
    /// All worlds that libpmix has been told of, other launches' too.
    known_worlds: BTreeSet<Namespace>,
    /// The hosts of those worlds, kept after a world has ended.
    node_names: queries::NodeNames,
    node_ranks: u32,
    pending: HashMap<u64, PendingCall>,
    next_id: u64,
}

impl PmixServer<'_> {
    fn handle_order(&mut self, order: ToServer) -> Result<(), ServerError> {
        match order {
            ToServer::Start(_) => {}
            ToServer::Open(layout, local_layout, applications) => {
                self.open(&layout, &local_layout, &applications)?
            }
            ToServer::Close(world) => self.close(world),
            ToServer::Answer(id, answer, layouts) => {
                for layout in &layouts {
                    if self.known_worlds.insert(layout.namespace) {
                        let namespace = layout.namespace.name();
                        let (facts, _) = facts::world(layout, &self.launch, &self.hostname, None);
                        self.library.register(&namespace, &[], &facts)?;
                        self.note_hosts(layout, None);
                    }
                }
                self.complete(id, answer);
            }
            ToServer::Notify(serial, event) => {
                if self.delivered_events.insert(serial) {
                    self.notify(event)?;
                }
            }
            ToServer::Fetch(ticket, member) => {
                let (namespace, rank) = calls::name(member);
                self.library.fetch(&namespace, rank, ticket)?;
            }
        }
        Ok(())
    }

    fn notify(&self, event: RankNotice) -> Result<(), ServerError> {
        match event {
            RankNotice::Raised(_, event) => {
                let source = calls::name(event.source);
                (self.library).notify(event.code, &source, event.range, &event.infos)
            }
            RankNotice::Failed(failed) => {
                let code = match failed.by_signal {
                    true => PMIX_ERR_PROC_ABORTED_BY_SIG,
                    false => PMIX_ERR_PROC_TERM_WO_SYNC,
                };
                // Open MPI reads only one rank from an event.
                failed.ranks.into_iter().try_for_each(|rank| {
                    let rank = Value::Process(failed.namespace.name(), rank);
                    let infos = [(PMIX_EVENT_AFFECTED_PROC.into(), rank)];
                    (self.library).notify(code, &(SERVER_NAME.into(), 0), PMIX_RANGE_LOCAL, &infos)
                })
            }
        }
    }

    fn open(
        &mut self,
        layout: &Layout,
        local_layout: &LocalLayout,
        applications: &[Application],
    ) -> Result<(), ServerError> {
        let (namespace, world) = (layout.namespace.name(), layout.namespace.world);
        let directory = self.directory.join(world.to_string());
        make_private(&directory)?;
        make_private(&directory.join("job"))?;
        let neighbours = self.local_worlds.iter().flat_map(|(&world, ranks)| {
            let namespace = self.secret.namespace(world).name();
            ranks.iter().map(move |&rank| (namespace.clone(), rank))
        });
        let local = facts::LocalWorld {
            layout: local_layout,
            applications,
            neighbours: neighbours.collect(),
            directory: &directory,
            first_node_rank: self.node_ranks,
            library: &self.library,
        };
        let (facts, ranks) = facts::world(layout, &self.launch, &self.hostname, Some(local));
        for &rank in &ranks {
            make_private(&facts::rank_directory(&directory, rank))?;
        }
        self.library.register(&namespace, &ranks, &facts)?;
        for set in self.launch.process_sets.iter().filter(|_| world == 0) {
            (self.library).define_process_set(&set.name, &queries::members(set, self.secret))?;
        }
        self.node_ranks = self.node_ranks.wrapping_add(ranks.len() as u32);
        self.known_worlds.insert(layout.namespace);
        self.note_hosts(layout, Some(local_layout.host));
        self.local_worlds.insert(world, ranks);
        self.send_event(world, ServerEvent::Opened);
        Ok(())
    }

    fn note_hosts(&mut self, layout: &Layout, here: Option<u32>) {
        let names = facts::node_names(layout, here, &self.hostname);
        self.node_names.insert(layout.namespace, names);
    }

    fn close(&mut self, world: u32) {
        self.local_worlds.remove(&world);
        let namespace = self.secret.namespace(world);
        self.known_worlds.remove(&namespace);
        self.library.deregister(&namespace.name());
        let _ = std::fs::remove_dir_all(self.directory.join(world.to_string()));
        self.send_event(world, ServerEvent::Closed);

        let unanswered = self.pending.extract_if(|_, pending| pending.world == world);
        for (_, pending) in unanswered.collect::<Vec<_>>() {
            if let Some(call) = pending.repeat {
                self.handle_call(call, pending.completion);
            }
        }
    }

    fn handle_upcall(&mut self, upcall: Upcall) {
        match upcall {
            Upcall::Connected(client) => {
                if let Some(Namespace { world, .. }) = Namespace::parse(&client.0) {
                    self.send_event(world, ServerEvent::Init { rank: client.1 });
                }
            }
            Upcall::Fetched(ticket, data) => {
                if let Some(world) = self.oldest_world() {
                    self.send_event(
                        world,
                        ServerEvent::Launcher(DynamicReport::Fetched(ticket, data)),
                    );
                }
            }
            Upcall::Waiting(call, completion) => self.handle_call(call, completion),
        }
    }

    fn oldest_world(&self) -> Option<u32> {
        self.local_worlds.keys().next().copied()
    }

    fn send_event(&self, world: u32, event: ServerEvent) {
        let _ = self
            .proxy
            .send(codec::encode(FromServer::World(world, event)));
    }
}
