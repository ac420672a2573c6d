//! The PMIx server of one launch on this host, as the proxy sees it.
//!
//! All of a launch's worlds share it, because only then can their ranks talk through shared memory.
//! Once it runs, it knows every world that has ranks here, whether or not they have connected:
//! libpmix counts the local members of a collective when the first of them enters.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use nix::errno::Errno;
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::channel::{FromServer, LocalShare, News, ToServer};
use super::directories::{Directories, Name};
use super::locate::Client;
use super::{Downward, Layout, SERVER_FLAG, SERVER_GRACE, Secret};
use crate::link::Link;
use crate::mailbox::{Inbox, Mailbox, mailbox};
use crate::process::children::Child;
use crate::wire::codec::{self, Frame};
use crate::wire::{JobSpec, describe};

/// The services of all launches that have ranks on this host.
#[derive(Debug, Default)]
pub(crate) struct Services(HashMap<u32, Weak<Service>>);

impl Services {
    /// The launch's service. It lasts as long as somebody holds it.
    pub(crate) fn of(&mut self, launch: u32) -> Arc<Service> {
        self.0.retain(|_, service| service.strong_count() > 0);
        let known = self.0.entry(launch).or_default();
        let service = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&service);
        service
    }
}

#[derive(Debug, Default)]
pub(crate) struct Service(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    worlds: BTreeMap<u32, Registration>,
    server: Option<(Mailbox<Frame>, JoinHandle<()>)>,
    /// Those that the server has or will have, once they are named.
    directories: Option<Name>,
}

#[derive(Debug)]
struct Registration {
    spec: Arc<JobSpec>,
    share: LocalShare,
    ranks: usize,
    news: Mailbox<News>,
    /// Other hosts' fetches that came before any rank here had connected.
    early: Vec<Downward>,
}

impl Service {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many ranks the open worlds have here.
    pub(super) fn ranks(&self) -> usize {
        self.state().worlds.values().map(|world| world.ranks).sum()
    }

    /// The directory for the ranks' shared memory, which the server makes when it starts.
    pub(super) fn directory_in_memory(&self) -> Option<PathBuf> {
        self.state().directories().ok()?.in_memory()
    }

    pub(super) fn open(
        &self,
        world: u32,
        spec: Arc<JobSpec>,
        share: LocalShare,
        ranks: usize,
    ) -> Inbox<News> {
        let (news, inbox) = mailbox();
        let mut registration = Registration {
            spec,
            share,
            ranks,
            news,
            early: Vec::new(),
        };
        let mut state = self.state();
        if let Some((server, _)) = &state.server {
            registration.announce(world, server);
        }
        state.worlds.insert(world, registration);
        inbox
    }

    pub(super) fn send(&self, world: u32, message: Downward) {
        let state = &mut *self.state();
        if let Some((server, _)) = &state.server {
            server.post(codec::encode(ToServer::Launcher(message)));
        } else if let Some(registration) = state.worlds.get_mut(&world) {
            registration.early.push(message);
        }
    }

    /// Tells the server that a world's ranks are gone. Returns whether one runs, and so will answer.
    pub(super) fn close(&self, world: u32) -> bool {
        let state = self.state();
        let close =
            |(server, _): &(Mailbox<Frame>, _)| server.post(codec::encode(ToServer::Close(world)));
        state.server.as_ref().map(close).is_some()
    }

    /// If `world` was the last, returns a task that ends once the server has tidied up and gone.
    pub(super) fn forget(&self, world: u32) -> Option<JoinHandle<()>> {
        let mut state = self.state();
        state.worlds.remove(&world)?;
        let is_last = state.worlds.is_empty();
        let (_, task) = state.server.take_if(|_| is_last)?;
        state.directories = None;
        Some(task)
    }

    /// Starts the server, unless it runs. A rank of `world` has connected.
    pub(super) fn start(self: &Arc<Self>, secret: Secret, world: u32) -> Result<(), String> {
        let mut state = self.state();
        if state.server.is_some() {
            return Ok(());
        }
        let client = Client::find(&secret.namespace(world));
        let cannot_start = |error| format!("cannot start the PMIx server: {}", describe(&error));
        let preferred = client.variable("TMPDIR").map(Path::new);
        let directories = state.directories().and_then(|name| name.place(preferred));
        let process = directories.and_then(|directories| Process::start(&client, directories));
        let process = process.map_err(cannot_start)?;
        let libraries = client.libraries();
        tracing::debug!(?libraries, "starting a PMIx server");

        let (server, outbox) = mailbox();
        server.post(codec::encode(ToServer::Start { secret, libraries }));
        for (&world, registration) in &mut state.worlds {
            registration.announce(world, &server);
        }
        let task = tokio::spawn(process.serve(outbox, Arc::downgrade(self)));
        state.server = Some((server, task));
        Ok(())
    }

    fn deliver(&self, message: FromServer) {
        let state = self.state();
        match message {
            FromServer::World(world, news) => {
                if let Some(registration) = state.worlds.get(&world) {
                    registration.news.post(news);
                }
            }
            FromServer::Failed(why) => {
                for registration in state.worlds.values() {
                    registration.news.post(News::Failed(why.clone()));
                }
            }
        }
    }

    /// Whether the server that this task serves is still needed.
    fn relies_on(&self, task: tokio::task::Id) -> bool {
        let state = self.state();
        state
            .server
            .as_ref()
            .is_some_and(|(_, serving)| serving.id() == task)
    }
}

impl State {
    fn directories(&mut self) -> io::Result<&Name> {
        let name = self.directories.take().map_or_else(Name::new, Ok)?;
        Ok(self.directories.insert(name))
    }
}

impl Registration {
    fn announce(&mut self, world: u32, server: &Mailbox<Frame>) {
        let open = ToServer::Open(Layout::new(world, &self.spec), self.share.clone());
        let early = self.early.drain(..).map(ToServer::Launcher);
        for message in [open].into_iter().chain(early) {
            server.post(codec::encode(message));
        }
    }
}

/// Dropping it kills the server, if it still runs, and then removes what it left.
struct Process {
    child: Child,
    _directories: Directories,
    link: Link,
    stderr: pipe::Receiver,
}

impl Process {
    fn start(client: &Client, directories: Directories) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (stderr, their_stderr) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("rankrun")
            .arg(SERVER_FLAG)
            .arg(&directories.0)
            .env_clear()
            .envs(client.variables.iter().map(|(name, value)| (name, value)))
            // The ranks were told so. The other stores are files named after the namespace.
            .env("PMIX_MCA_gds", "hash")
            .env("PMIX_MCA_psec", "native")
            // The launcher must see a fence end, even on one host, to know that start-up is over.
            .env("PMIX_MCA_pmix_server_fence_localonly_opt", "0")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(their_stderr)
            .process_group(0);
        let child = Child::new(|| match command.spawn() {
            Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
            Err(error) => Err(Errno::from_raw(
                error.raw_os_error().unwrap_or(libc::EINVAL),
            )),
        })?;
        Ok(Self {
            child,
            _directories: directories,
            link: Link::over(ours)?,
            stderr: pipe::Receiver::from_owned_fd(stderr.into())?,
        })
    }

    async fn serve(self, outbox: Inbox<Frame>, service: Weak<Service>) {
        let task = tokio::task::id();
        let deliver = |message| {
            if let Some(service) = service.upgrade().filter(|service| service.relies_on(task)) {
                service.deliver(message);
            }
        };
        let (_, said) = tokio::join!(self.link.run(outbox, deliver), last_words(self.stderr));
        let status = self.child.wait().await;
        deliver(FromServer::Failed(format!(
            "the PMIx server {status}{said}"
        )));
    }
}

/// Waits for the task from [`Service::forget`]. A server that takes too long is killed.
pub(super) async fn finish(mut task: JoinHandle<()>) {
    if tokio::time::timeout(SERVER_GRACE, &mut task).await.is_err() {
        task.abort();
        let _ = task.await;
    }
}

/// Reads to the end, and returns the last line, quoted, for a message.
async fn last_words(mut stderr: pipe::Receiver) -> String {
    let (mut buffer, mut last) = (Vec::with_capacity(4096), None);
    while let Ok(1..) = stderr.read_buf(&mut buffer).await {
        for line in buffer
            .split(|&byte| byte == b'\n')
            .filter_map(rankrun_pmi::printable)
        {
            let line = hide_namespaces(&line);
            tracing::debug!("libpmix: {line}");
            last = Some(line);
        }
        buffer.clear();
    }
    last.map(|line| format!(": \"{line}\"")).unwrap_or_default()
}

/// Cuts every long run of hexadecimal digits from a line, since it may be a secret.
fn hide_namespaces(line: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_hexdigit();
    let pieces = line.split_inclusive(is_separator);
    pieces
        .map(|piece| if piece.len() > 24 { "..." } else { piece })
        .collect()
}
