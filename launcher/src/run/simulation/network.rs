//! The modelled ssh and network: a [`Connector`] that starts each child's real node as a task,
//! at the far end of a real [`Link`] over byte streams in memory.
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
use rankrun_tree::node::{Connector, LinkEvent, run_proxy};
use rankrun_tree::protocol::codec::{self, Frame};
use rankrun_tree::protocol::{Down, LinkFailure, Target, TreeSettings, Up};
use tokio::io::{AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::cluster::{Cluster, MachineId};
use super::host::ScriptedHost;

/// The most that one write takes. Busy links thus share a port by turns, as TCP connections do.
const SEGMENT: usize = 64 << 10;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Starts the children of the node on one machine.
pub(super) struct MemoryConnector {
    pub(super) cluster: Arc<Cluster>,
    pub(super) machine: MachineId,
    pub(super) settings: Arc<TreeSettings>,
}

impl MemoryConnector {
    async fn log_in(&self, child: MachineId) {
        let Cluster { model, clock, .. } = &*self.cluster;
        let started = {
            let mut state = self.cluster.state();
            state.machine(child).parent = self.machine;
            let machine = state.machine(self.machine);
            machine.links += 1;
            machine.ssh_free_at = machine.ssh_free_at.max(clock.now()) + model.ssh_start;
            machine.ssh_free_at
        };
        let jitter = self.cluster.jitter(("login", child));
        clock.sleep_until(started + model.ssh_login + jitter).await;
        self.cluster.state().last_login = clock.now();
    }
}

impl Connector for MemoryConnector {
    fn settings(&self) -> &Arc<TreeSettings> {
        &self.settings
    }

    async fn run_link(
        &self,
        host: &Target,
        _: Duration,
        outbox: UnboundedReceiver<Frame>,
        deliver: impl Fn(LinkEvent) + Send + Sync,
    ) -> LinkFailure {
        let (cluster, child) = (&self.cluster, Some(host.id));
        self.log_in(child).await;
        let (to_child, from_parent) = Wire::open(cluster, self.machine, child);
        let (to_parent, from_child) = Wire::open(cluster, child, self.machine);
        tokio::spawn(proxy(cluster.clone(), Link::new(from_parent, to_parent)));
        deliver(LinkEvent::Joined);
        let receive = |message| deliver(LinkEvent::Message(message));
        let on_cut = cluster.state().machine(child).on_cut.clone();
        tokio::select! {
            biased;
            () = on_cut.notified() => LinkFailure::Closed,
            failure = Link::new(from_child, to_child).run(outbox, receive) => failure,
        }
    }
}

/// Stands for a proxy's process, which ends with its link. Boxed, since it starts more of itself.
fn proxy(cluster: Arc<Cluster>, link: Link) -> Task {
    let (to_parent, outbox) = unbounded_channel();
    let (arrivals, mut from_parent) = unbounded_channel();
    let node = async move {
        let Some(Down::Hello { host, settings }) = from_parent.recv().await else {
            panic!("the link did not start with a hello");
        };
        let connector = MemoryConnector {
            cluster: cluster.clone(),
            machine: Some(host.id),
            settings,
        };
        let worlds = Worlds::new(host);
        let host = ScriptedHost { cluster, worlds };
        let send = move |message: Up| _ = to_parent.send(codec::encode(message));
        run_proxy(connector, host, from_parent, send).await;
    };
    Box::pin(async move {
        tokio::select! {
            biased;
            _ = link.run(outbox, move |message: Down| _ = arrivals.send(message)) => {}
            () = node => {}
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
        tokio::spawn(async move {
            while let Some((left, bytes)) = writes.recv().await {
                let delay = cluster.model.delay + cluster.jitter((from, to, left));
                cluster.clock.sleep_until(left + delay).await;
                if arrived.write_all(&bytes).await.is_err() {
                    return;
                }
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
