//! Samples a world's ranks on this host, to say what each is doing and what ended it.
//!
//! At walltime a scheduler signals the ranks and the launcher together, so the ranks may be gone
//! when the launcher asks. The ranks are therefore also sampled periodically, at growing
//! intervals. `/proc` is read on a thread, since a read can hang along with the process behind it.

mod idle;
mod memory;
mod python;
mod sample;
mod stacks;

use std::collections::{HashMap, HashSet};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Sleep;

pub(crate) use self::idle::IdleTimer;
use self::memory::OomKills;
use self::sample::Sample;
use crate::ranks::local_ranks::RankProcess;
use crate::reporter::ReportSender;
use rankrun_process::Status;
use rankrun_process::threads;
use rankrun_tree::protocol::{Depth, HostSurvey, Phase, ProcessView, RankView, Report};

/// A world that ends sooner than this costs no monitoring.
const START_DELAY: Duration = Duration::from_millis(50);
/// The bounds of the interval between periodic samples.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
/// The time between a survey's two samples, over which CPU use is measured.
const SAMPLE_TIME: Duration = Duration::from_millis(200);
/// How long a [`Depth::QuickSample`] may delay the next order.
const QUICK_SAMPLE_TIMEOUT: Duration = Duration::from_millis(250);
/// How many sampling threads may be running, or stuck, at once.
const MAX_SAMPLERS: usize = 4;

/// The latest sample of each rank's process.
type LatestSamples = HashMap<Pid, Sample>;

pub(crate) struct RankMonitor {
    reporter: ReportSender,
    /// Simulated ranks are not, so `/proc` has nothing on them.
    are_processes: bool,
    started: Instant,
    /// Shared with each sampling thread.
    latest: Arc<Mutex<LatestSamples>>,
    next_sample: Pin<Box<Sleep>>,
    interval: Duration,
    /// Whether some rank has called PMI or PMIx init.
    has_init: bool,
    /// Whether some rank has exited without calling it.
    has_exit_before_init: bool,
    /// The answer of the last thread that [`was_in_debugger`](Self::was_in_debugger) started.
    in_debugger: Arc<AtomicBool>,
    oom_kills: Option<OomKills>,
    surveys: JoinSet<()>,
    /// The task that takes the final stacks, and the ranks that it may pause.
    tracing: Option<(AbortHandle, HashSet<Pid>)>,
}

impl RankMonitor {
    pub(crate) fn new(reporter: ReportSender, are_processes: bool) -> Self {
        Self {
            reporter,
            are_processes,
            started: Instant::now(),
            latest: Arc::default(),
            next_sample: Box::pin(tokio::time::sleep(START_DELAY)),
            interval: Duration::ZERO,
            has_init: false,
            has_exit_before_init: false,
            in_debugger: Arc::default(),
            oom_kills: None,
            surveys: JoinSet::new(),
            tracing: None,
        }
    }

    /// Waits until it is time for [`sample_periodically`](Self::sample_periodically).
    pub(crate) async fn sample_due(&mut self) {
        self.next_sample.as_mut().await;
    }

    pub(crate) fn sample_periodically(&mut self, ranks: Vec<RankView>) {
        if self.interval.is_zero() && self.are_processes {
            self.oom_kills
                .get_or_insert_with(OomKills::here)
                .ignore_earlier_kills();
        } else {
            self.spawn_sampler(ranks, None, drop);
        }
        self.interval = (self.interval * 2).clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.next_sample.set(tokio::time::sleep(self.interval));
    }

    /// Fills in the processes of `survey`'s ranks, and sends it to the launcher.
    pub(crate) fn answer(&mut self, mut survey: HostSurvey, depth: Depth) {
        let reporter = self.reporter.clone();
        if let Depth::FinalStacks { spares_handlers } = depth {
            return self.trace(survey, spares_handlers);
        }
        if depth == Depth::QuickSample {
            let (done, sampled) = mpsc::sync_channel(1);
            self.spawn_sampler(survey.ranks.clone(), None, move |ranks| {
                drop(done.send(ranks))
            });
            match sampled.recv_timeout(QUICK_SAMPLE_TIMEOUT) {
                Ok(ranks) => survey.ranks = ranks,
                Err(_) => self.fill_from_latest_samples(&mut survey.ranks),
            }
            return reporter.send(Report::Survey(reporter.host, survey));
        }
        let (done, sampled) = oneshot::channel();
        let done = move |ranks| drop(done.send(ranks));
        if !self.spawn_sampler(survey.ranks.clone(), Some(SAMPLE_TIME), done) {
            self.fill_from_latest_samples(&mut survey.ranks);
        }
        while self.surveys.try_join_next().is_some() {}
        let wants_stacks = depth == Depth::Stacks && self.surveys.len() < MAX_SAMPLERS;
        self.surveys.spawn(async move {
            survey.ranks = sampled.await.unwrap_or(survey.ranks);
            if wants_stacks {
                stacks::add(&mut survey.ranks, Duration::MAX, &HashSet::new()).await;
            }
            reporter.send(Report::Survey(reporter.host, survey));
        });
    }

    /// Adds stacks to the latest samples, so that the next order is not delayed by another.
    fn trace(&mut self, mut survey: HostSurvey, spares_handlers: bool) {
        let may_pause = |rank: &&RankView| {
            let latest = lock(&self.latest);
            !spares_handlers || (latest.get(&pid_of(rank))).is_some_and(Sample::has_no_handler)
        };
        let (paused, spared): (Vec<_>, Vec<_>) = survey.ranks.iter().partition(may_pause);
        let paused = paused.into_iter().map(pid_of).collect();
        let spared = spared.iter().map(|rank| rank.rank).collect();
        self.fill_from_latest_samples(&mut survey.ranks);
        let (reporter, are_processes) = (self.reporter.clone(), self.are_processes);
        let task = self.surveys.spawn(async move {
            if are_processes {
                stacks::add(&mut survey.ranks, Depth::FINAL_STACKS_TIME, &spared).await;
            }
            reporter.send(Report::Survey(reporter.host, survey));
        });
        self.tracing = Some((task, paused));
    }

    /// Whether the signal that ends this rank must wait for [`end_tracing`](Self::end_tracing).
    pub(crate) fn is_tracing(&self, pid: Pid) -> bool {
        (self.tracing.as_ref()).is_some_and(|(_, paused)| paused.contains(&pid))
    }

    /// Kills any debugger that still runs, and returns the ranks whose signal had to wait.
    pub(crate) fn end_tracing(&mut self) -> HashSet<Pid> {
        let tracing = self.tracing.take().inspect(|(task, _)| task.abort());
        tracing.map(|(_, paused)| paused).unwrap_or_default()
    }

    /// Whether a debugger had a process of one of these ranks stopped at the previous call.
    pub(crate) fn was_in_debugger(&self, ranks: impl Iterator<Item = Pid>) -> bool {
        let was = self.in_debugger.load(Ordering::Relaxed);
        if self.are_processes && Arc::strong_count(&self.in_debugger) == 1 {
            let (answer, ranks) = (self.in_debugger.clone(), Vec::from_iter(ranks));
            let look = move || {
                let is_stopped = ranks.into_iter().any(sample::is_in_debugger);
                answer.store(is_stopped, Ordering::Relaxed);
            };
            let _ = threads::thread("survey", look);
        }
        was
    }

    pub(crate) fn handle_init(&mut self) {
        if !std::mem::replace(&mut self.has_init, true) {
            self.reschedule_if_missed_init();
        }
    }

    /// Whether one rank has called init and another never will. The next sample comes a second
    /// after this turns true.
    pub(crate) fn has_missed_init(&self) -> bool {
        self.has_init && self.has_exit_before_init
    }

    fn reschedule_if_missed_init(&mut self) {
        if self.has_missed_init() {
            self.next_sample.set(tokio::time::sleep(MIN_INTERVAL));
        }
    }

    /// Reports an OOM kill and the last sample of a rank that exited without a signal from rankrun.
    pub(crate) fn handle_exit(&mut self, mut rank: RankView, status: Status) {
        let host = self.reporter.host;
        if rank.phase == Phase::BeforeInit
            && !std::mem::replace(&mut self.has_exit_before_init, true)
        {
            self.reschedule_if_missed_init();
        }
        // This also matches a wrapper script that exits with 137 because its program was killed.
        if status.code() == 128 + libc::SIGKILL as u8
            && self.are_processes
            && let Some(hint) = self.oom_kills.get_or_insert_with(OomKills::here).claim()
        {
            self.reporter
                .send(Report::FailureHint(host, rank.rank, hint));
        }
        if status != Status::Exited(0)
            && let Some(view) = self.latest_view(&rank)
        {
            rank.process = view;
            self.reporter.send(Report::LastSeen(host, Box::new(rank)));
        }
    }

    fn latest_view(&self, rank: &RankView) -> Option<ProcessView> {
        lock(&self.latest).get(&pid_of(rank)).map(Sample::aged_view)
    }

    fn fill_from_latest_samples(&self, ranks: &mut [RankView]) {
        for rank in ranks {
            if let Some(view) = self.latest_view(rank) {
                rank.process = view;
            }
        }
    }

    /// Samples `ranks` on a thread, twice if there is a `pause`. Returns whether `done` will be
    /// called.
    fn spawn_sampler(
        &self,
        mut ranks: Vec<RankView>,
        pause: Option<Duration>,
        done: impl FnOnce(Vec<RankView>) + Send + 'static,
    ) -> bool {
        let (latest, started) = (self.latest.clone(), self.started);
        let sample = move |pid| {
            let earlier = lock(&latest).get(&pid).cloned();
            let Some(sample) = Sample::take(pid, started, earlier.as_ref()) else {
                return earlier.as_ref().map(Sample::aged_view);
            };
            let view = sample.view();
            lock(&latest).insert(pid, sample);
            Some(view)
        };
        let work = move || {
            if let Some(pause) = pause {
                ranks.iter().for_each(|rank| drop(sample(pid_of(rank))));
                std::thread::sleep(pause);
            }
            for rank in &mut ranks {
                if let Some(view) = sample(pid_of(rank)) {
                    rank.process = view;
                }
            }
            done(ranks);
        };
        self.are_processes
            && Arc::strong_count(&self.latest) <= MAX_SAMPLERS + 1
            && threads::thread("survey", work).is_ok()
    }
}

fn lock(latest: &Mutex<LatestSamples>) -> MutexGuard<'_, LatestSamples> {
    latest.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process that rankrun started, for a view that is not filled in yet.
fn pid_of(rank: &RankView) -> Pid {
    Pid::from_raw(rank.process.pid as i32)
}

impl RankProcess {
    /// What is known of the rank without reading `/proc`.
    pub(crate) fn view(&self, in_fence: bool) -> RankView {
        let pid = self.pid.map_or(0, |pid| pid.as_raw() as u32);
        RankView::new(self.number, self.phase, in_fence, ProcessView::new(pid))
    }
}
