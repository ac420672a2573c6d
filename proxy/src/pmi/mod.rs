//! PMI-1 and PMI-2 for the ranks that one world has on this host.
//!
//! The world's task serves the sockets itself until they prove busy, so a short job starts no
//! thread. From then on `workers` serve them.
#![forbid(unsafe_code)]

mod service;
mod topology;
mod workers;

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use rankrun_pmi::Server;

use self::service::{PmiService, READ_SIZE};
use self::workers::PmiWorkers;
use crate::poller::Poller;
use rankrun_process::descriptors::is_inherited;
use rankrun_process::loopback::Loopback;
use rankrun_process::threads;
use rankrun_tree::protocol::{HostError, WorldSpec};

/// Worker threads start after this many reads, not counting one for each rank's end-of-file.
const BUSY_READS: usize = 100;

/// What [`PmiWorld::serve`] woke up for.
enum Ready {
    Sockets(Vec<usize>),
    Connected(io::Result<OwnedFd>),
    /// A worker thread has left events or an error.
    Notified,
}

pub(super) struct PmiWorld {
    service: Arc<PmiService>,
    poller: Poller,
    workers: Option<PmiWorkers>,
    port: Option<Loopback>,
    buffer: Vec<u8>,
    ranks: usize,
    reads: usize,
}

impl PmiWorld {
    /// Serves `server` to its `ranks` local ranks.
    pub(super) fn new(spec: &WorldSpec, server: Server, ranks: usize) -> io::Result<Self> {
        Ok(Self {
            service: Arc::new(PmiService::new(server)),
            poller: Poller::new()?,
            workers: None,
            port: spec.pmi_port.then(Loopback::bind).transpose()?,
            buffer: vec![0; READ_SIZE],
            ranks,
            reads: 0,
        })
    }

    /// The descriptor number for each rank's PMI socket (`None` in port mode), and the variables
    /// that lead ranks to the server.
    pub(super) fn contact(&self, spec: &WorldSpec) -> (Option<RawFd>, Vec<(&'static str, String)>) {
        let (number, mut variables) = match &self.port {
            Some(port) => (None, vec![("PMI_PORT", port.address().to_string())]),
            None => {
                let number = free_descriptor();
                (Some(number), vec![("PMI_FD", number.to_string())])
            }
        };
        variables.push(("PMI_JOBID", spec.world.name.clone()));
        variables.extend(
            spec.world
                .parent
                .as_ref()
                .map(|_| ("PMI_SPAWNED", "1".into())),
        );
        (number, variables)
    }

    /// Changes the server, and writes the replies that this makes ready.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Server) -> T) -> T {
        self.service.update(change)
    }

    /// Answers the ranks that ask for the host's topology, from a thread that loads it.
    pub(super) fn serve_topology(&self) {
        let service = Arc::downgrade(&self.service);
        let answer = move || {
            let file = topology::file();
            if let Some(service) = service.upgrade() {
                service.update(|server| server.set_topology_file(file));
            }
        };
        // A lone rank is as quick to discover the topology by itself.
        if self.ranks == 1 || threads::deep_thread("topology", answer).is_err() {
            self.update(|server| server.set_topology_file(None));
        }
    }

    /// Adds a client's socket. In port mode `rank` is `None`, and the client names its rank.
    pub(super) fn add(&mut self, fd: OwnedFd, rank: Option<u32>) -> io::Result<()> {
        let own = std::slice::from_ref(self.poller.set());
        let sets = self.workers.as_ref().map_or(own, |workers| &workers.sets);
        self.service.add(fd, rank, sets)
    }

    /// Waits for requests or a connection, and serves them. Cancel-safe.
    pub(super) async fn serve(&mut self) -> Result<(), HostError> {
        let accept = async {
            match &self.port {
                Some(port) => Ok(port.accept().await?.into_std()?.into()),
                None => std::future::pending().await,
            }
        };
        let ready = tokio::select! {
            sockets = self.poller.ready() => Ready::Sockets(sockets),
            socket = accept => Ready::Connected(socket),
            () = self.service.notify.notified(), if self.workers.is_some() => Ready::Notified,
        };
        match ready {
            Ready::Sockets(sockets) => {
                let busy = self.ranks + BUSY_READS;
                let before = self.reads;
                self.reads += sockets.len();
                // If the workers cannot start, this task goes on serving the sockets.
                if (before..self.reads).contains(&busy)
                    && let Ok(workers) = PmiWorkers::start(&self.service, self.ranks)
                {
                    self.service.distribute(&self.workers.insert(workers).sets);
                }
                self.read(sockets)
            }
            Ready::Connected(socket) => socket.and_then(|fd| self.add(fd, None)).map_err(|error| {
                self.port = None;
                HostError::system("accept a PMI connection", error)
            }),
            Ready::Notified => self.read(Vec::new()),
        }
    }

    /// Reads what a rank sent just before it exited. An abort gets no reply, so it may be unread.
    pub(super) fn read_remaining(&mut self, rank: u32) -> Result<(), HostError> {
        self.read(self.service.sockets_of(rank))
    }

    /// Serves these sockets, and returns the first protocol error of any client.
    fn read(&mut self, sockets: Vec<usize>) -> Result<(), HostError> {
        for token in sockets {
            self.service.serve(token, &mut self.buffer);
        }
        self.service.take_error().map_or(Ok(()), Err)
    }
}

/// A descriptor number for `PMI_FD`: low enough for any shell to redirect, and not one that the
/// ranks inherit from the caller. It avoids 3 to 5, which scripts often use.
fn free_descriptor() -> RawFd {
    (6..).find(|&fd| !is_inherited(fd)).unwrap_or(6)
}
