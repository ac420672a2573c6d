//! A whole launch in memory, on a virtual clock.
//!
//! The launch, the session's dispatcher, every node, the links' framing, and each host's worlds with
//! their PMI servers and output are the real code. The models are ssh, a scheduler and the network ([`network`]),
//! and the ranks' processes ([`host`], [`rank`], [`script`]) and pipes ([`pipe`]).
//! The seed fixes every modelled delay, but not the order of events at one node and instant.

mod clock;
mod cluster;
mod host;
mod network;
mod pipe;
mod rank;
mod script;
mod staging;
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rankrun_pinning::{BindRequest, Policy};
use rankrun_tree::flow_control;
use rankrun_tree::protocol::{Bootstrap, BootstrapConfig, Report, TreeSettings};
use tokio::sync::mpsc::unbounded_channel;

use self::cluster::{Cluster, Model, TakenStep};
use self::network::MemoryConnector;
use self::script::Step;
use crate::session::{FromSession, Session, SessionClient};
use crate::{Event, Failure, Inherit, Job, Outcome, RunningJob};

/// A job to simulate, whose ranks are spread evenly over its hosts.
struct Simulation {
    model: Model,
    seed: u64,
    hosts: u32,
    bootstrap: Bootstrap,
    fan_out: u32,
    cyclic: bool,
    time_limit: Duration,
    /// By rank.
    scripts: Vec<Vec<Step>>,
}

/// What a run showed.
#[derive(Default)]
struct Record {
    outcome: Outcome,
    /// By rank.
    output: BTreeMap<u32, Vec<u8>>,
    /// The most output, by its cost in credit, that waited in the launcher at one time.
    most_unread: u32,
    /// The most bytes that were on their way from the ranks to the reader at one time.
    largest_backlog: usize,
    /// The failures that came as events.
    reported: Vec<Failure>,
    /// How many ranks still ran at the job's end, on hosts that the launcher could reach.
    survivors: usize,
    steps: Vec<TakenStep>,
    last_join: Duration,
    last_fence_end: Duration,
    root_links: usize,
    root_bytes_sent: usize,
}

impl Simulation {
    /// Builds the cluster, and returns the connector of the launcher's machine.
    fn into_root(self) -> MemoryConnector {
        let settings = TreeSettings {
            fan_out: self.fan_out,
            max_logins: self.fan_out,
            bootstrap: BootstrapConfig {
                kind: self.bootstrap,
                ..Default::default()
            },
            proxy: "rankrun".into(),
            start_timeout: Duration::from_secs(60),
            link_timeout: Duration::from_secs(30),
            log_level: None,
        };
        let cluster = Arc::new(Cluster {
            model: self.model,
            seed: self.seed,
            clock: Arc::default(),
            scripts: self.scripts,
            spec: Default::default(),
            controller: Default::default(),
            state: Default::default(),
        });
        MemoryConnector {
            cluster,
            machine: None,
            settings: Arc::new(settings),
        }
    }

    fn run(self) -> Record {
        // The nodes' timers never stop, so a launch that hangs would otherwise run for ever.
        let (job, deadline) = (self.job(), self.time_limit * 2);
        let connector = self.into_root();
        let cluster = connector.cluster.clone();
        cluster.clock.clone().block_on(async move {
            let session = Session::with_connector(connector, None, false);
            let client = count_output(session.client(), cluster.clone());
            let running = RunningJob::start(job, Some(client));
            cluster.controller.get_or_init(|| running.controller());
            let record = tokio::time::timeout(deadline, observe(running, &cluster)).await;
            session.shut_down().await;
            record.expect("the launch hangs")
        })
    }

    fn job(&self) -> Job {
        let (size, hosts) = (self.scripts.len() as u32, self.hosts);
        let entry = |host| format!("n{host}:{}", size / hosts + u32::from(host < size % hosts));
        let hosts = Vec::from_iter((0..hosts).map(entry)).join(",");
        // Planning a binding would load this machine's topology, on a thread that takes real time.
        let unbound = BindRequest {
            policy: Policy::Unbound,
            ..Default::default()
        };
        let mut job = Job::new("script");
        job.hosts(hosts.parse().unwrap())
            .ranks(size)
            .pinning(unbound)
            .cyclic(self.cyclic)
            .inherit(Inherit::Nothing)
            .time_limit(self.time_limit)
            .grace(Duration::from_secs(2));
        job
    }
}

/// Wraps `client`, to measure the output that has reached the launch and is still unread.
fn count_output(mut client: SessionClient, cluster: Arc<Cluster>) -> SessionClient {
    let (to_session, mut from_launch) = unbounded_channel();
    let (wrapper, to_launch) = SessionClient::relayed(move |message| _ = to_session.send(message));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                biased;
                message = from_launch.recv() => match message {
                    Some(message) => client.send(message),
                    None => return,
                },
                Some(message) = client.receive() => {
                    if let FromSession::Report { report: Report::Output { bytes, .. }, .. } = &message {
                        let mut state = cluster.state();
                        state.unread += flow_control::cost(bytes);
                        state.most_unread = state.most_unread.max(state.unread);
                    }
                    let _ = to_launch.send(message);
                }
            }
        }
    });
    wrapper
}

/// Takes the job's events to its end, at the pace of the model's reader.
async fn observe(mut job: RunningJob, cluster: &Cluster) -> Record {
    let (mut record, clock) = (Record::default(), &cluster.clock);
    while let Some(event) = job.next_event().await {
        match event {
            Event::Output { rank, bytes, .. } => {
                cluster.state().unread -= flow_control::cost(&bytes);
                cluster.state().backlog -= bytes.len();
                let output = record.output.entry(rank).or_default();
                output.extend_from_slice(&bytes);
                clock
                    .sleep_until(clock.now() + cluster.model.read_time)
                    .await;
            }
            Event::Failed(failure) => record.reported.push(failure),
            Event::Finished(outcome) => record.outcome = outcome,
            _ => {}
        }
    }
    let mut state = cluster.state();
    Record {
        most_unread: state.most_unread,
        largest_backlog: state.largest_backlog,
        survivors: state.reachable_ranks(),
        steps: std::mem::take(&mut state.steps),
        last_join: state.last_join,
        last_fence_end: state.last_fence_end,
        root_links: state.machine(None).open_links,
        root_bytes_sent: state.machine(None).bytes_sent,
        ..record
    }
}
