//! A launch up to the point where its ranks can start.
//!
//! [`pipeline`] has the sequence of steps and is the place to start reading. [`reach`], [`query`],
//! [`slot_request`], [`staging`] and [`spec`] are its steps.
//! [`check`], [`plan`] and [`pool_start`] are its
//! callers that start no rank; the callers that do are in `run`. Whenever a launch waits, it does so
//! in its [`inbox`]. Before a restart, [`lost_hosts`] and [`spares`] get the hosts ready.

mod check;
pub(crate) mod inbox;
mod lost_hosts;
mod pipeline;
pub(crate) mod plan;
mod pool_start;
mod programs;
mod query;
mod reach;
mod rendezvous;
mod slot_request;
mod slots_per_rank;
mod spares;
pub(crate) mod spec;
pub(crate) mod staging;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rankrun_pinning::Share;
use rankrun_process::clock::Clock;
use rankrun_tree::protocol::HostId;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub(crate) use self::check::note_lost;
use self::inbox::Inbox;
pub(crate) use self::inbox::{Command, RankCommand};
pub(crate) use self::pipeline::{Parent, Prepared, Purpose};
pub(crate) use self::pool_start::find_pool_hosts;
use crate::hosts::Entry;
use crate::session::{self, Session, SessionClient};
use crate::{Event, Failure, Job, Notice, placement};

/// Both ends of a launch's channel of commands.
pub(crate) type Commands = (UnboundedSender<Command>, UnboundedReceiver<Command>);

/// One run of a job: its channels, and what it has learned or been granted so far.
pub(crate) struct Launch {
    pub(crate) job: Arc<Job>,
    pub(crate) session: SessionClient,
    pub(crate) commands: Commands,
    pub(crate) events: UnboundedSender<Event>,
    pub(crate) clock: Clock,
    /// How long the steps before the start of the ranks have taken.
    pub(crate) startup: crate::StartupTimes,
    /// The id of the launcher's own host, once the launch has reached it.
    pub(crate) local_host: Option<HostId>,
    /// Whether that host has lost its first proxy, which alone can be handed a descriptor.
    pub(crate) has_lost_local_proxy: bool,
    /// The job's time limit while it is being enforced, which is not during a wait for slots.
    time_limit: Option<Duration>,
    /// The job's binding request, adjusted for where its hosts and slots came from.
    pinning: rankrun_pinning::BindRequest,
    /// The name of the first world that had a rendezvous.
    run_id: Option<String>,
    /// The hosts that failed their check, which are left out like those that the job excludes.
    bad_hosts: Vec<Entry>,
    /// The parts of a pool's hosts that the launch's slots stand for.
    shares: Vec<(HostId, Share)>,
    /// Whether a pool has granted the launch slots.
    holds_slots: bool,
    /// How often the job has been restarted.
    pub(crate) restart_count: u32,
    /// Where the ranks of the latest attempt were placed.
    last_placement: Option<Arc<placement::Placement>>,
    pub(crate) spares: spares::Spares,
    pub(crate) lost_hosts: lost_hosts::LostHosts,
    /// `None` until the job's files are listed, and if it stages none.
    staging: Option<staging::Staging>,
    /// Shared with nested launches, whose queries go through this launch's session.
    queries_sent: Arc<AtomicU32>,
}

impl Launch {
    pub(crate) fn new(
        mut job: Job,
        session: SessionClient,
        commands: Commands,
        events: UnboundedSender<Event>,
    ) -> Self {
        if let Some(pool_hosts) = &session.pool_hosts {
            job.virtual_hosts = pool_hosts.virtual_hosts.clone();
        }
        job.confine_to_virtual_hosts();
        Self {
            time_limit: job.time_limit,
            pinning: spec::pinning(&job),
            run_id: None,
            job: Arc::new(job),
            session,
            commands,
            events,
            clock: Clock::default(),
            startup: Default::default(),
            local_host: None,
            has_lost_local_proxy: false,
            bad_hosts: Vec::new(),
            shares: Vec::new(),
            holds_slots: false,
            restart_count: 0,
            last_placement: None,
            spares: Default::default(),
            lost_hosts: Default::default(),
            staging: None,
            queries_sent: Arc::default(),
        }
    }

    /// A launch in the pool that `job` asks to join, or else in a new session. The caller must shut
    /// that session down after dropping the launch.
    pub(crate) async fn join_session(
        job: Job,
        mut commands: Commands,
        events: UnboundedSender<Event>,
    ) -> Result<(Self, Option<Session>), Failure> {
        let inbox = Inbox {
            commands: &mut commands.1,
            clock: &mut Clock::default(),
            session: None,
            events: &events,
        };
        let joining = session::join(&job, &events);
        let (client, session) = inbox.complete(None, joining, &mut Vec::new()).await??;
        Ok((Self::new(job, client, commands, events), session))
    }

    /// Runs `inspect` on a launch that has no owner and starts no rank.
    async fn without_ranks<T>(
        job: Job,
        inspect: impl AsyncFnOnce(&mut Self) -> Result<T, Failures>,
    ) -> Result<T, Failure> {
        let (mut launch, session) =
            Self::join_session(job, unbounded_channel(), unbounded_channel().0).await?;
        let found = inspect(&mut launch).await;
        drop(launch);
        if let Some(session) = session {
            session.shut_down().await;
        }
        found.map_err(Failures::into_first)
    }

    /// A launch that prepares a world which a rank of this one spawns. It has no owner and no time
    /// limit: this launch still takes the commands, sends the events and enforces the limit.
    pub(crate) fn nested(&self, job: Job, session: SessionClient) -> Self {
        let mut nested = Self::new(job, session, unbounded_channel(), unbounded_channel().0);
        nested.time_limit = None;
        // A spawn always lists its hosts, which must not change how they bind.
        nested.pinning.host_list = self.pinning.host_list;
        nested.shares = self.shares.clone();
        nested.staging = self.staging.as_ref().map(staging::Staging::for_spawn);
        nested.queries_sent = self.queries_sent.clone();
        nested
    }

    /// The placement request of `job`, which is this launch's or a spawn's, without the bad hosts.
    pub(crate) fn placement_request(&self, job: &Job) -> placement::PlacementRequest {
        let mut request = job.placement_request();
        request.exclude.extend(self.bad_hosts.iter().cloned());
        request
    }

    /// Tells the owner, if it still listens.
    pub(crate) fn notify(&self, notice: Notice) {
        let _ = self.events.send(Event::Notice(notice));
    }
}

/// Why a launch ends before any rank has started. Never empty.
#[derive(Debug)]
pub(crate) struct Failures(pub(crate) Vec<Failure>);

impl Failures {
    pub(crate) fn into_first(mut self) -> Failure {
        self.0.remove(0)
    }
}

impl<E: Into<Failure>> From<E> for Failures {
    fn from(error: E) -> Self {
        Self(vec![error.into()])
    }
}
