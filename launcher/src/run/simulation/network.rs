//! The modelled ssh, scheduler and network: a [`Connector`] that starts each proxy's real node as a
//! task, at the far end of a real [`Link`] over byte streams in memory.
//!
//! A link keeps its order. A write waits for its turn on the sender's one network port, takes the
//! time that its bytes need there, and arrives after a further delay.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rankrun_proxy::Worlds;
use rankrun_tree::link::Link;
use rankrun_tree::node::{ChildListener, Connector, Obit, join_parent, run_proxy};
use rankrun_tree::protocol::codec;
use rankrun_tree::protocol::{Down, HostId, LinkFailure, ParentTicket, Target, TreeSettings, Up};
use tokio::io::{AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::cluster::{Cluster, MachineId};
use super::host::ScriptedHost;

/// The most that one write takes. Busy links thus share a port by turns, as TCP connections do.
const SEGMENT: usize = 64 << 10;

/// The trips of a TCP handshake and a Noise handshake, and of the admission after them.
const HANDSHAKE_TRIPS: u32 = 6;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Starts the children of the node on one machine.
pub(super) struct MemoryConnector {
    pub(super) cluster: Arc<Cluster>,
    pub(super) machine: MachineId,
    pub(super) settings: Arc<TreeSettings>,
}

impl MemoryConnector {
    /// Takes the time that starting a proxy on `child` does. A scheduler starts all at once.
    async fn run_starter(&self, child: MachineId) {
        let Cluster { model, clock, .. } = &*self.cluster;
        let started = match self.settings.bootstrap.kind.is_scheduler() {
            true => {
                assert_eq!(self.machine, None, "only the launcher can ask a scheduler");
                clock.now()
            }
            false => {
                let mut state = self.cluster.state();
                let machine = state.machine(self.machine);
                machine.ssh_free_at = machine.ssh_free_at.max(clock.now()) + model.ssh_start;
                machine.ssh_free_at
            }
        };
        let jitter = self.cluster.jitter(("login", child));
        clock.sleep_until(started + model.ssh_login + jitter).await;
    }
}

impl Connector for MemoryConnector {
    type Process = Obit;
    type Listener = MemoryListener;

    fn settings(&self) -> &Arc<TreeSettings> {
        &self.settings
    }

    async fn start(
        &self,
        host: &Target,
        _: Duration,
        _: impl FnOnce(Up) + Send,
    ) -> Result<(Link, Obit), LinkFailure> {
        self.run_starter(Some(host.id)).await;
        let (mut ours, theirs) = connect(&self.cluster, self.machine, host.id);
        tokio::spawn(proxy(self.cluster.clone(), theirs));
        ours.await_greeting().await?;
        Ok((ours, Obit(oneshot::channel().1)))
    }

    fn listen(&self, _: &[HostId]) -> Result<MemoryListener, LinkFailure> {
        let (port, arrivals) = unbounded_channel();
        self.cluster.state().machine(self.machine).port = Some(port);
        let host = self.machine.expect("the root admits no proxy itself");
        Ok(MemoryListener { host, arrivals })
    }
}

/// The port of an inner node, whose ticket is its host's id.
pub(super) struct MemoryListener {
    host: HostId,
    arrivals: UnboundedReceiver<(HostId, Link)>,
}

impl ChildListener for MemoryListener {
    fn ticket(&self) -> ParentTicket {
        ParentTicket(self.host.to_string())
    }

    async fn accept(&mut self) -> Result<(HostId, Link), LinkFailure> {
        self.arrivals.recv().await.ok_or(LinkFailure::Closed)
    }
}

/// Connects the proxy of `child` to the inner node that issued `ticket`.
async fn dial(
    cluster: &Arc<Cluster>,
    ticket: ParentTicket,
    child: HostId,
) -> Result<Link, LinkFailure> {
    let Cluster { model, clock, .. } = &**cluster;
    let handshake = model.delay * HANDSHAKE_TRIPS + cluster.jitter(("dial", child));
    clock.sleep_until(clock.now() + handshake).await;
    if model
        .reaches_only_root
        .is_some_and(|every| child % every == every - 1)
    {
        return Err(LinkFailure::NoConnection("refused".into()));
    }
    let parent = Some(ticket.0.parse().unwrap());
    let (theirs, ours) = connect(cluster, parent, child);
    let port = cluster.state().machine(parent).port.clone().unwrap();
    port.send((child, theirs)).or(Err(LinkFailure::Closed))?;
    Ok(ours)
}

/// The parent's end and the child's end of a new link.
fn connect(cluster: &Arc<Cluster>, parent: MachineId, child: HostId) -> (Link, Link) {
    cluster.state().machine(Some(child)).parent = parent;
    let (to_child, from_parent) = Wire::open(cluster, parent, Some(child));
    let (to_parent, from_child) = Wire::open(cluster, Some(child), parent);
    (
        Link::new(from_child, to_child),
        Link::new(from_parent, to_parent),
    )
}

/// Stands for a proxy's process, which ends with its link. Boxed, since it starts more of itself.
fn proxy(cluster: Arc<Cluster>, link: Link) -> Task {
    Box::pin(async move {
        let dial = |ticket, host| dial(&cluster, ticket, host);
        let Ok(joined) = join_parent(link, dial).await else {
            return;
        };
        cluster.state().last_join = cluster.clock.now();
        let machine = Some(joined.host.id);
        let connector = MemoryConnector {
            cluster: cluster.clone(),
            machine,
            settings: joined.settings,
        };
        let worlds = Worlds::new(joined.host);
        let host = ScriptedHost {
            cluster,
            worlds,
            pieces: 0,
            taken: None,
        };
        let (to_parent, outbox) = unbounded_channel();
        let (arrivals, from_parent) = unbounded_channel();
        let send = move |message: Up| _ = to_parent.send(codec::encode(message));
        tokio::select! {
            biased;
            _ = joined.link.run(outbox, move |message: Down| _ = arrivals.send(message)) => {}
            _ = run_proxy(connector, host, from_parent, send) => {}
        }
    })
}

/// The writing end of one direction of a link.
struct Wire {
    cluster: Arc<Cluster>,
    from: MachineId,
    /// Ends when the write in progress has left the sender.
    sending: Option<Task>,
    /// Each write, with the time at which it left.
    in_flight: UnboundedSender<(Duration, Vec<u8>)>,
}

impl Wire {
    /// Returns the writing end and the reading end.
    fn open(cluster: &Arc<Cluster>, from: MachineId, to: MachineId) -> (Self, DuplexStream) {
        let (in_flight, mut writes) = unbounded_channel();
        let (mut arrived, reader) = tokio::io::duplex(SEGMENT);
        let wire = Self {
            cluster: cluster.clone(),
            from,
            sending: None,
            in_flight,
        };
        let cluster = cluster.clone();
        let mut cut_from = {
            let mut state = cluster.state();
            state.machine(from).open_links += 1;
            state.machine(from).cut_from.subscribe()
        };
        let carry = async move {
            while let Some((left, bytes)) = writes.recv().await {
                let delay = cluster.model.delay + cluster.jitter((from, to, left));
                cluster.clock.sleep_until(left + delay).await;
                if arrived.write_all(&bytes).await.is_err() {
                    return;
                }
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = cut_from.wait_for(|&cut| cut == Some(to)) => {}
                () = carry => {}
            }
        });
        (wire, reader)
    }

    fn reserve_port(cluster: &Cluster, from: MachineId, size: usize) -> Task {
        let (mut state, clock) = (cluster.state(), cluster.clock.clone());
        let sender = state.machine(from);
        let duration = Duration::from_secs_f64(size as f64 / cluster.model.bytes_per_second);
        let sent_at = sender.network_free_at.max(clock.now()) + duration;
        sender.network_free_at = sent_at;
        sender.bytes_sent += size;
        Box::pin(async move { clock.sleep_until(sent_at).await })
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.cluster.state().machine(self.from).open_links -= 1;
    }
}

impl AsyncWrite for Wire {
    /// A link repeats a pending write with the same bytes, so they are copied only as they leave.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let wire = self.get_mut();
        let size = SEGMENT.min(parts.iter().map(|part| part.len()).sum());
        let reserve = || Self::reserve_port(&wire.cluster, wire.from, size);
        let sending = wire.sending.get_or_insert_with(reserve);
        ready!(sending.as_mut().poll(context));
        wire.sending = None;
        let mut bytes = Vec::with_capacity(size);
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(size - bytes.len())]);
        }
        let sent = wire.in_flight.send((wire.cluster.clock.now(), bytes));
        Poll::Ready(
            sent.map(|()| size)
                .or(Err(io::ErrorKind::BrokenPipe.into())),
        )
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
