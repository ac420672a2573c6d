//! PMIx for the ranks that one world has on this host.
//!
//! Until a rank connects or is seen to have loaded libpmix, this is a listening socket and a few
//! variables.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use nix::unistd::Pid;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::channel::{LocalLayout, ServerEvent, ToServer};
use super::relay::RankConnection;
use super::server::SERVER_NAME;
use super::service;
use super::service::PmixService;
use super::{SERVER_GRACE, directories, locate, relay};
use rankrun_pmi::{Answer, Collective, Member, Secret};
use rankrun_process::cpu_count;
use rankrun_process::describe;
use rankrun_process::loopback::Loopback;
use rankrun_tree::host_names::own_name;
use rankrun_tree::protocol::dynamic::{DynamicReport, Entry, RankNotice};
use rankrun_tree::protocol::pmix::Layout;
use rankrun_tree::protocol::{FencePiece, Variables, WorldSpec};
use tokio::sync::mpsc::UnboundedReceiver;

/// The most bytes of `PMIx_Log` text shown for one host and world. It bypasses flow control.
const MAX_MESSAGES: usize = 1 << 20;
/// How long to wait for the ranks' connections to close. A forked daemon may keep one open.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// An id that the server gives to no call.
const NO_CALL: u64 = 0;
/// Where Open MPI puts the files of its shared memory. Version 5 takes this older name too.
const SHARED_MEMORY: &str = "OMPI_MCA_btl_vader_backing_directory";

/// What the world's task has to know or do.
#[derive(Debug)]
pub(crate) enum PmixEvent {
    /// This rank is the first on this host to connect. It replaces that rank's `Init`.
    FirstInit(u32),
    /// The start or end of a rank's use of PMIx, an abort, or a fence: as for PMI.
    Pmi(rankrun_pmi::Event),
    /// Text for this rank's standard error.
    Message(u32, Vec<u8>),
    /// This host's members have entered a collective.
    Entered(Collective, Entry),
    /// Send this to the launcher.
    Launcher(DynamicReport),
    /// PMIx has failed, and the world cannot go on.
    Failed(PmixError),
}

/// Why a world's ranks cannot be served.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PmixError {
    #[error("cannot accept a connection: {}", describe(.0))]
    Accept(io::Error),
    #[error("cannot reach the PMIx server: {}", describe(.0))]
    Connect(io::Error),
    /// The server process failed or ended, with this explanation.
    #[error("{0}")]
    Server(String),
}

pub(crate) struct PmixWorld {
    number: u32,
    secret: Secret,
    service: Arc<PmixService>,
    /// See [`Self::default_variables`].
    defaults: Variables,
    universe_size: u32,
    /// `None` if there is no loopback network to listen on.
    listener: Option<Loopback>,
    server_events: UnboundedReceiver<ServerEvent>,
    /// Whether the server has registered this world.
    is_opened: bool,
    /// Whether any rank has connected.
    has_client: bool,
    /// Why the server failed before that. It matters only once a rank connects.
    early_failure: Option<String>,
    /// The task of [`Self::start_early`].
    early_start: JoinSet<()>,
    /// Ranks that connected before the world was registered.
    pending_clients: Vec<RankConnection>,
    handshakes: JoinSet<Option<RankConnection>>,
    relays: JoinSet<io::Result<()>>,
    /// Pending fences of the whole world. The tree carries one at a time, from the front.
    fences: VecDeque<(u64, Bytes)>,
    fence_is_sent: bool,
    fence_result: BytesMut,
    is_used: bool,
    /// Whether other hosts may still have ranks of this world.
    has_remote_ranks: bool,
    /// See [`Self::outlast_ranks`].
    has_outlasted_ranks: bool,
    message_bytes: usize,
    failed: bool,
    /// The removal of dead launches' files: `Some` once it has begun, `Some(None)` if there is
    /// nothing left to wait for.
    stale_removal: Option<Option<oneshot::Receiver<()>>>,
}

impl PmixWorld {
    /// `host` is an index into the world's hosts. `cpus` has an entry for each local rank, which is
    /// empty if that rank is not bound.
    pub(crate) fn open(
        service: Arc<PmixService>,
        number: u32,
        spec: &Arc<WorldSpec>,
        host: u32,
        cpus: Vec<Vec<u32>>,
    ) -> Self {
        let all_ranks = service.ranks() + cpus.len();
        let oversubscribed = all_ranks > 1 && all_ranks > cpu_count();
        let universe_size = spec.world.universe_size.or(spec.pmix.slots);
        let local = LocalLayout {
            host,
            cpus,
            oversubscribed,
        };
        let listener = Loopback::bind();
        Self {
            number,
            secret: spec.pmix.secret,
            server_events: service.open(number, spec.clone(), local),
            defaults: defaults(&service, oversubscribed, spec.pmix.is_fault_tolerant),
            universe_size: universe_size
                .unwrap_or_else(|| super::default_universe(spec.world.size)),
            service,
            listener: listener
                .inspect_err(|error| tracing::debug!(%error, "no PMIx"))
                .ok(),
            is_opened: false,
            has_client: false,
            early_failure: None,
            early_start: JoinSet::new(),
            pending_clients: Vec::new(),
            handshakes: JoinSet::new(),
            relays: JoinSet::new(),
            fences: VecDeque::new(),
            fence_is_sent: false,
            fence_result: BytesMut::new(),
            is_used: false,
            has_remote_ranks: spec.hosts.len() > 1,
            has_outlasted_ranks: false,
            message_bytes: 0,
            failed: false,
            stale_removal: None,
        }
    }

    /// Settings for the MPI libraries. The user's own values override them.
    pub(crate) fn default_variables(&self) -> Variables {
        self.defaults.clone()
    }

    /// The variables that lead a rank to this server, except for its own `PMIX_RANK`. They
    /// override the user's.
    pub(crate) fn contact_variables(&self) -> Variables {
        let Some(listener) = &self.listener else {
            // Without a server, Open MPI would run each rank as a singleton, and exit with 0. An
            // unknown PML stops it, with a message that quotes the value. Other programs ignore the
            // variable.
            let stop = (
                "OMPI_MCA_pml",
                "rankrun-needs-the-loopback-interface-up-for-PMIx",
            );
            return vec![variable(stop)];
        };
        let address = format!("{SERVER_NAME}.0;tcp4://{}", listener.address());
        let contact = [
            (
                "PMIX_NAMESPACE",
                &self.secret.namespace(self.number).name()[..],
            ),
            ("PMIX_HOSTNAME", &own_name()),
            ("PMIX_SERVER_URI41", &address),
            ("PMIX_SERVER_URI4", &address),
            ("PMIX_SERVER_URI3", &address),
            ("PMIX_GDS_MODULE", "hash"),
            ("PMIX_SECURITY_MODE", "native"),
            // A site's choice of other plugins would leave the client without these.
            ("PMIX_MCA_gds", "hash"),
            ("PMIX_MCA_psec", "native"),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
            // Open MPI 4 takes this from nowhere else.
            ("OMPI_UNIVERSE_SIZE", &self.universe_size.to_string()),
        ];
        contact.map(variable).into()
    }

    /// Starts the server as soon as the rank `pid` has loaded libpmix, so that the server gets ready
    /// while the rank's MPI library does.
    pub(crate) fn start_early(&mut self, pid: Pid) {
        let (service, number) = (self.service.clone(), self.number);
        self.early_start.spawn(async move {
            if locate::loads_libpmix(pid).await {
                service.start(number);
            }
        });
    }

    /// Call once the ranks have chosen a protocol, whichever it is.
    pub(crate) fn cancel_early_start(&mut self) {
        self.early_start.abort_all();
    }

    /// Serves connections until there is an event. Cancel-safe.
    pub(crate) async fn next(&mut self) -> PmixEvent {
        // The first call comes while other threads start the ranks, so it does not delay them.
        self.stale_removal
            .get_or_insert_with(directories::remove_stale);
        while !self.failed {
            if self.has_outlasted_ranks && self.has_remote_ranks && self.fences.is_empty() {
                self.fences.push_back((NO_CALL, Bytes::new()));
            }
            if !self.fence_is_sent
                && let Some((_, data)) = self.fences.front()
            {
                self.fence_is_sent = true;
                return PmixEvent::Pmi(rankrun_pmi::Event::Fence {
                    chunks: vec![data.clone()],
                });
            }
            let Some(listener) = &self.listener else {
                break;
            };
            let step = tokio::select! {
                biased;
                Some(event) = self.server_events.recv() => self.handle_server_event(event),
                peer = listener.accept() => self.handle_peer(peer).map(|()| None),
                Some(handshake) = self.handshakes.join_next() => match handshake {
                    Ok(Some(client)) => self.handle_client(client).map(|()| None),
                    _ => Ok(None),
                },
                Some(ended) = self.relays.join_next() => match ended {
                    Ok(Err(error)) => Err(PmixError::Connect(error)),
                    _ => Ok(None),
                },
            };
            match step {
                Ok(None) => {}
                Ok(Some(event)) => return event,
                Err(why) => {
                    self.failed = true;
                    return PmixEvent::Failed(why);
                }
            }
        }
        std::future::pending().await
    }

    fn handle_peer(&mut self, peer: io::Result<TcpStream>) -> Result<(), PmixError> {
        let namespace = self.secret.namespace(self.number).name();
        self.handshakes.spawn(relay::read_handshake(
            peer.map_err(PmixError::Accept)?,
            namespace,
        ));
        Ok(())
    }

    /// A client that cannot be served is kept waiting until the job is ended. If it were refused,
    /// Open MPI would run it as a singleton.
    fn handle_client(&mut self, client: RankConnection) -> Result<(), PmixError> {
        self.has_client = true;
        self.pending_clients.push(client);
        if let Some(why) = self.early_failure.take() {
            return Err(PmixError::Server(why));
        }
        self.start_relays();
        self.service.start(self.number);
        Ok(())
    }

    fn start_relays(&mut self) {
        if self.is_opened {
            for client in self.pending_clients.drain(..) {
                self.relays
                    .spawn(relay::relay(client, self.service.socket()));
            }
        }
    }

    fn handle_server_event(&mut self, event: ServerEvent) -> Result<Option<PmixEvent>, PmixError> {
        use rankrun_pmi::Event as Pmi;
        Ok(match event {
            ServerEvent::Failed(why) if !self.has_client => {
                self.early_failure.get_or_insert(why);
                None
            }
            ServerEvent::Failed(why) => return Err(PmixError::Server(why)),
            ServerEvent::Opened => {
                self.is_opened = true;
                self.start_relays();
                None
            }
            ServerEvent::Closed => None,
            ServerEvent::Message { id, rank, text } => {
                self.answer(id, Answer::Done, Vec::new());
                self.message_bytes += text.len();
                (self.message_bytes <= MAX_MESSAGES).then_some(PmixEvent::Message(rank, text))
            }
            ServerEvent::Init { rank } if !std::mem::replace(&mut self.is_used, true) => {
                Some(PmixEvent::FirstInit(rank))
            }
            ServerEvent::Init { rank } => Some(PmixEvent::Pmi(Pmi::Init { rank })),
            ServerEvent::Finalize { id, rank } => {
                self.answer(id, Answer::Done, Vec::new());
                Some(PmixEvent::Pmi(Pmi::Finalize { rank }))
            }
            ServerEvent::Abort {
                rank,
                code,
                message,
            } => Some(PmixEvent::Pmi(Pmi::Abort {
                rank,
                code,
                message,
            })),
            ServerEvent::Fence { id, data } => {
                self.fences.push_back((id, data));
                None
            }
            ServerEvent::Entered(collective, entry) => Some(PmixEvent::Entered(collective, entry)),
            ServerEvent::Launcher(message) => Some(PmixEvent::Launcher(message)),
        })
    }

    /// Whether the fence that the tree is carrying is PMIx's.
    pub(crate) fn in_fence(&self) -> bool {
        self.fence_is_sent
    }

    pub(crate) fn handle_fence(&mut self, piece: FencePiece) {
        self.fence_result.extend_from_slice(&piece.data);
        if piece.last
            && let Some((id, _)) = self.fences.pop_front()
        {
            self.fence_is_sent = false;
            let data = std::mem::take(&mut self.fence_result).freeze();
            self.answer(id, Answer::Data(data), Vec::new());
        }
    }

    /// Completes the server's call `id`. `layouts` are those of the worlds that it asked about.
    pub(crate) fn answer(&self, id: u64, answer: Answer, layouts: Vec<Layout>) {
        self.service
            .send(self.number, ToServer::Answer(id, answer, layouts));
    }

    /// Asks for a local rank's data, for another host.
    pub(crate) fn fetch(&self, ticket: u64, member: Member) {
        self.service
            .send(self.number, ToServer::Fetch(ticket, member));
    }

    /// Tells the launch's ranks on this host of an event elsewhere.
    pub(crate) fn notify(&self, serial: u64, event: RankNotice) {
        self.service
            .send(self.number, ToServer::Notify(serial, event));
    }

    /// Call when all local ranks have finalized and exited. Returns whether other hosts may still
    /// fetch their data. Until they cannot, this host enters every fence of the world without data,
    /// just as libpmix leaves finalized ranks out of a fence on one host.
    pub(crate) fn outlast_ranks(&mut self) -> bool {
        self.has_outlasted_ranks = self.is_used && self.has_remote_ranks;
        self.has_outlasted_ranks
    }

    pub(crate) fn handle_world_end(&mut self) {
        self.has_remote_ranks = false;
    }

    /// Call once the ranks are gone. Removes their files, and returns their last events: a rank
    /// that fails in init exits without waiting for its message to be shown.
    pub(crate) async fn close(&mut self) -> Vec<PmixEvent> {
        let mut events = Vec::new();
        self.cancel_early_start();
        if let Some(removal) = self.stale_removal.as_mut().and_then(Option::take) {
            let _ = timeout(SERVER_GRACE, removal).await;
        }
        if self.listener.take().is_none() {
            return events;
        }
        if !self.relays.is_empty() {
            let all_closed = async { while self.relays.join_next().await.is_some() {} };
            let _ = timeout(DISCONNECT_TIMEOUT, all_closed).await;
            self.relays.abort_all();
        }
        if self.service.close(self.number) && !self.failed && self.early_failure.is_none() {
            while let Ok(Some(event)) = timeout(SERVER_GRACE, self.server_events.recv()).await
                && !matches!(event, ServerEvent::Closed | ServerEvent::Failed(_))
            {
                events.extend(self.handle_server_event(event).ok().flatten());
            }
        }
        if let Some(server) = self.service.forget(self.number) {
            service::finish(server).await;
        }
        events
    }
}

impl Drop for PmixWorld {
    fn drop(&mut self) {
        self.service.forget(self.number);
    }
}

/// Whether a variable names the shared-memory directory of an enclosing launch. Ranks must not
/// inherit it, because that directory may never be created.
pub(crate) fn is_outer_launch_variable(name: &OsStr, value: &OsStr) -> bool {
    name == SHARED_MEMORY && directories::is_launch_directory(value.as_ref())
}

fn variable((name, value): (&str, &str)) -> (OsString, OsString) {
    (name.into(), value.into())
}

/// The settings that MPI libraries need when both PMI and PMIx are on offer.
fn defaults(service: &PmixService, oversubscribed: bool, is_fault_tolerant: bool) -> Variables {
    // MPICH 5 refuses to choose between PMI and PMIx. Open MPI 4 runs each rank as a singleton
    // unless it is told not to look for ORTE or srun, and busy-waits on a shared CPU unless it is
    // told of the oversubscription.
    let needed = [
        ("MPIR_CVAR_PMI_VERSION", "1"),
        ("OMPI_MCA_schizo", "^orte,slurm"),
        // Open MPI 4 would otherwise bind the ranks that were left unbound on purpose.
        ("OMPI_MCA_orte_bound_at_launch", "1"),
        // Unbuffered output for Open MPI 4 and 5, as the MPICH family has by itself. Line buffering
        // would also apply to stderr, and lose a message without a newline before `MPI_Abort`.
        ("OMPI_MCA_ess_base_stream_buffering", "0"),
        ("OMPI_MCA_ompi_stream_buffering", "0"),
    ];
    let sharing = oversubscribed.then_some(("OMPI_MCA_mpi_oversubscribe", "1"));
    let ulfm = is_fault_tolerant.then_some(("OMPI_MCA_mpi_ft_enable", "1"));
    let mut variables: Variables = needed
        .into_iter()
        .chain(sharing)
        .chain(ulfm)
        .map(variable)
        .collect();

    // By default Open MPI puts its shared-memory files among other jobs', where only libpmix can
    // find them, and their names collide when two hosts are one machine.
    let directory = service.shm_directory();
    variables.extend(directory.map(|path| (SHARED_MEMORY.into(), path.into())));
    variables
}
