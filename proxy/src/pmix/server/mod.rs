//! The process that hosts libpmix for one launch on one host.
//!
//! It talks to its proxy on standard input, a socket. When that closes, for whatever reason, it
//! stops the library and removes its directories. It blocks every signal, so that one meant for the
//! ranks cannot prevent that clean-up.

mod binding;
mod calls;
mod error;
mod facts;

use std::collections::{BTreeMap, BTreeSet, HashMap};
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
use binding::abi::{PMIX_ERR_BAD_PARAM, PmixStatus};
use binding::{Call, CallResults, Completion, Library, ProcName, Upcall};
use error::{LoadError, ServerError};
pub(super) use facts::SERVER_NAME;
use rankrun_pmi::{LauncherRequest, Member, Operation};
use rankrun_tree::link::Link;
use rankrun_tree::protocol::codec;
use rankrun_tree::protocol::codec::Frame;
use rankrun_tree::protocol::dynamic::{DynamicOrder, DynamicReport, RequestTag};
use rankrun_tree::protocol::pmix::{Layout, Secret};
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
    let Some(ToServer::Start(secret)) = orders.recv().await else {
        return Ok(());
    };
    let hostname = rankrun_tree::host_names::own_name();
    let (calls, mut upcalls) = unbounded_channel();
    let library = load(std::env::args_os().skip(3).map(PathBuf::from))?;
    let settings = facts::server_settings(&hostname, &directories.temporary);
    library.start(&directories.socket(), &settings, calls)?;

    let mut server = PmixServer {
        library,
        secret,
        hostname,
        directory: &directories.temporary,
        proxy,
        local_worlds: BTreeMap::new(),
        known_worlds: BTreeSet::new(),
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
    hostname: String,
    directory: &'a Path,
    proxy: &'a UnboundedSender<Frame>,
    /// The worlds with ranks here, and those ranks, sorted.
    local_worlds: BTreeMap<u32, Vec<u32>>,
    /// All worlds that libpmix has been told of.
    known_worlds: BTreeSet<u32>,
    node_ranks: u32,
    pending: HashMap<u64, PendingCall>,
    next_id: u64,
}

/// An upcall that waits for its answer.
struct PendingCall {
    completion: Completion,
    /// The local world through which the request was sent.
    world: u32,
    /// The target of a fetch. libpmix does not say which rank wants it, so the fetch is sent again
    /// through another world if `world` closes.
    fetch: Option<Member>,
    /// The members of a group.
    members: Vec<ProcName>,
}

impl PmixServer<'_> {
    fn handle_order(&mut self, order: ToServer) -> Result<(), ServerError> {
        match order {
            ToServer::Start(_) => {}
            ToServer::Open(layout, local_layout, applications) => {
                self.open(&layout, &local_layout, &applications)?
            }
            ToServer::Close(world) => self.close(world),
            ToServer::Launcher(DynamicOrder::Answer {
                tag,
                answer,
                layouts,
            }) => {
                for layout in &layouts {
                    if self.known_worlds.insert(layout.world) {
                        let namespace = self.secret.namespace(layout.world);
                        let (facts, _) = facts::world(layout, self.secret, &self.hostname, None);
                        self.library.register(&namespace, &[], &facts)?;
                    }
                }
                if let Some(pending) = self.pending.remove(&tag.id.0) {
                    let (status, results) = calls::results(self.secret, answer, pending.members);
                    pending.completion.complete(status, results);
                }
            }
            ToServer::Launcher(DynamicOrder::Fetch { ticket, member }) => {
                let (namespace, rank) = calls::name(self.secret, member);
                self.library.fetch(&namespace, rank, ticket)?;
            }
        }
        Ok(())
    }

    fn open(
        &mut self,
        layout: &Layout,
        local_layout: &LocalLayout,
        applications: &[Application],
    ) -> Result<(), ServerError> {
        let namespace = self.secret.namespace(layout.world);
        let directory = self.directory.join(layout.world.to_string());
        make_private(&directory)?;
        make_private(&directory.join("job"))?;
        let neighbours = self.local_worlds.iter().flat_map(|(&world, ranks)| {
            let namespace = self.secret.namespace(world);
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
        let (facts, ranks) = facts::world(layout, self.secret, &self.hostname, Some(local));
        for &rank in &ranks {
            make_private(&facts::rank_directory(&directory, rank))?;
        }
        self.library.register(&namespace, &ranks, &facts)?;
        self.node_ranks = self.node_ranks.wrapping_add(ranks.len() as u32);
        self.known_worlds.insert(layout.world);
        self.local_worlds.insert(layout.world, ranks);
        self.send_event(layout.world, ServerEvent::Opened);
        Ok(())
    }

    fn close(&mut self, world: u32) {
        self.local_worlds.remove(&world);
        self.known_worlds.remove(&world);
        self.library.deregister(&self.secret.namespace(world));
        let _ = std::fs::remove_dir_all(self.directory.join(world.to_string()));
        self.send_event(world, ServerEvent::Closed);

        let unanswered = self.pending.extract_if(|_, pending| pending.world == world);
        for (_, pending) in unanswered.collect::<Vec<_>>() {
            if let Some(member) = pending.fetch {
                let target = calls::name(self.secret, member);
                self.handle_upcall(Upcall::Waiting(Call::Fetch(target), pending.completion));
            }
        }
    }

    fn handle_upcall(&mut self, upcall: Upcall) {
        match upcall {
            Upcall::Connected(client) => {
                if let Some(world) = self.secret.world(&client.0) {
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
            Upcall::Waiting(call, completion) => {
                self.next_id += 1;
                let (fetch, members) = match &call {
                    Call::Fetch(target) => (calls::member(self.secret, target).ok(), Vec::new()),
                    Call::Collective(Operation::Construct(_), names, ..) => (None, names.clone()),
                    _ => (None, Vec::new()),
                };
                match self.translate(self.next_id, call) {
                    Err(status) => completion.complete(status, CallResults::default()),
                    Ok((world, event)) => {
                        let pending = PendingCall {
                            completion,
                            world,
                            fetch,
                            members,
                        };
                        self.pending.insert(self.next_id, pending);
                        self.send_event(world, event);
                    }
                }
            }
        }
    }

    /// Translates an upcall into an event, and picks the local world that gets it.
    fn translate(&self, id: u64, call: Call) -> Result<(u32, ServerEvent), PmixStatus> {
        let member = |name: &ProcName| calls::member(self.secret, name);
        let mut mentioned = Vec::new();
        let host = |world| Member { world, rank: None };
        let (sender, request) = match call {
            Call::Finalize(client) => {
                return Ok((
                    member(&client)?.world,
                    ServerEvent::Finalize { id, rank: client.1 },
                ));
            }
            // This is never answered: the rank waits until the job is ended, with its code.
            Call::Abort(client, code, message) => {
                // Open MPI 4 sends this placeholder with every abort.
                let message = message.filter(|text| text != b"N/A");
                let message = message.and_then(|text| rankrun_pmi::printable(&text));
                return Ok((
                    member(&client)?.world,
                    ServerEvent::Abort {
                        rank: client.1,
                        code,
                        message,
                    },
                ));
            }
            Call::Log(client, entries) => {
                let text = calls::message(entries)?;
                return Ok((
                    member(&client)?.world,
                    ServerEvent::Message {
                        id,
                        rank: client.1,
                        text,
                    },
                ));
            }
            Call::Collective(operation, names, infos, data) => {
                let mut members = names.iter().map(member).collect::<Result<Vec<_>, _>>()?;
                members.sort_unstable();
                members.dedup();
                if let (Operation::Fence, &[Member { world, rank: None }]) =
                    (&operation, &members[..])
                {
                    return Ok((world, ServerEvent::Fence { id, data }));
                }
                let local = members.iter().find(|member| self.is_local(member));
                let world = local.ok_or(PMIX_ERR_BAD_PARAM)?.world;
                mentioned.extend(members.iter().map(|member| member.world));
                let contribution = calls::contribution(infos, data);
                (
                    host(world),
                    LauncherRequest::Collective {
                        operation,
                        members,
                        contribution,
                    },
                )
            }
            Call::Fetch(target) => {
                let target = member(&target)?;
                mentioned.push(target.world);
                (
                    host(self.oldest_world().ok_or(PMIX_ERR_BAD_PARAM)?),
                    LauncherRequest::Fetch(target),
                )
            }
            Call::Publish(client, infos) => (member(&client)?, calls::publish(infos)?),
            Call::Lookup(client, keys, infos) => (member(&client)?, calls::lookup(keys, &infos)),
            Call::Unpublish(client, keys) => {
                (member(&client)?, LauncherRequest::Unpublish { keys })
            }
            Call::Spawn(client, infos, programs) => {
                (member(&client)?, calls::spawn(&infos, programs))
            }
        };
        mentioned.dedup();
        mentioned.retain(|world| !self.known_worlds.contains(world));
        let upward = DynamicReport::Request {
            tag: RequestTag::pmix(id),
            rank: sender.rank,
            request,
            unknown_worlds: mentioned,
        };
        Ok((sender.world, ServerEvent::Launcher(upward)))
    }

    fn is_local(&self, member: &Member) -> bool {
        let ranks = self.local_worlds.get(&member.world);
        ranks.is_some_and(|ranks| {
            member
                .rank
                .is_none_or(|rank| ranks.binary_search(&rank).is_ok())
        })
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
