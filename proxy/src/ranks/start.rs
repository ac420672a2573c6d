//! Starts a world's ranks on this host, from several threads at once.
//!
//! What the ranks share is prepared once. Every rank is accounted for by a [`RankEvent`]: it is
//! either started, and later exits, or is counted as not started.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankrun_pinning::{CpuSet, HostPlan};
use rankrun_process::spawn::{Command, Signals};
use rankrun_process::{Limit, Status, Usage, children, cpu_count, threads};
use rankrun_tree::protocol::{HostError, StdinSpec, WorldSpec};
use tokio::sync::mpsc::UnboundedSender;

use super::environment::{RankEnvironments, ServiceVariables, UserEnvironments};
use super::executable::Executable;
use super::limits;
use super::local_ranks::LocalRanks;
use super::streams::{self, RankStreams};

/// One more thread is used for every this many ranks.
const RANKS_PER_THREAD: usize = 4;

/// The progress of a world's ranks, each named by its local index. The exit of a short-lived rank
/// can arrive before its start.
pub enum RankEvent<P = OwnedFd> {
    /// The search for the programs and working directories has ended, with each program's file.
    /// Sent exactly once.
    Searched(Result<Vec<OsString>, HostError>),
    /// With the proxy's ends of the rank's streams.
    Started(usize, Pid, RankStreams<P>),
    /// The rank has been reaped.
    Exited(usize, Status, Usage),
    /// This many ranks will not start.
    NotStarted(usize, Option<HostError>),
}

/// What the ranks get from this host, in addition to the [`WorldSpec`].
pub(crate) struct RankSetup {
    pub(crate) environments: UserEnvironments,
    pub(crate) services: ServiceVariables,
    pub(crate) plan: HostPlan,
    /// The descriptor number of a rank's PMI socket. `None` if PMI is served on a port.
    pub(crate) pmi_fd: Option<RawFd>,
    /// The launcher's own standard input, for [`StdinSpec::Handed`].
    pub(crate) handed_stdin: Option<OwnedFd>,
    /// The limit by which the world's orphans are traced; see [`cleanup`](super::cleanup).
    pub(crate) tag_limit: Option<Limit>,
}

/// What is prepared once for all ranks.
struct Programs {
    /// By program. `None` for one that has no rank here.
    executables: Vec<Option<Executable>>,
    environments: RankEnvironments,
}

impl Programs {
    fn files(&self) -> Vec<OsString> {
        let file = |found: &Option<Executable>| Some(found.as_ref()?.file.clone().into());
        let files = self.executables.iter().map(file);
        files.map(Option::unwrap_or_default).collect()
    }
}

/// The ranks that are still to start. Threads take them in rank order.
pub(crate) struct StartQueue {
    spec: Arc<WorldSpec>,
    local_ranks: LocalRanks,
    setup: RankSetup,
    /// Filled in by the first thread, since the search can hang on a shared file system.
    programs: OnceLock<Result<Programs, HostError>>,
    limits: Vec<Limit>,
    signals: Signals,
    null: File,
    /// The next rank to start. Cancelling moves it past the end.
    next: AtomicUsize,
    /// The CPU mask that each rank started with. Empty unless bindings are reported.
    applied: Vec<OnceLock<CpuSet>>,
    /// For each thread, the pid of the rank that is still inside `execve`, or 0.
    loading: [AtomicI32; threads::MAX_THREADS],
    events: UnboundedSender<RankEvent>,
}

impl StartQueue {
    /// Starts the ranks in the background.
    pub(crate) fn start(
        spec: Arc<WorldSpec>,
        local_ranks: LocalRanks,
        setup: RankSetup,
        events: UnboundedSender<RankEvent>,
    ) -> Result<Arc<Self>, HostError> {
        let null = File::options().read(true).write(true).open("/dev/null");
        let count = local_ranks.ranks.len();
        let queue = Arc::new(Self {
            limits: limits::of_ranks(&spec)
                .into_iter()
                .chain(setup.tag_limit)
                .collect(),
            signals: Signals::ignoring(&spec.inheritance.ignored_signals),
            null: null.map_err(|error| HostError::system("open /dev/null", error))?,
            programs: OnceLock::new(),
            next: AtomicUsize::new(0),
            applied: vec![OnceLock::new(); if spec.pinning.describe { count } else { 0 }],
            loading: Default::default(),
            spec,
            local_ranks,
            setup,
            events,
        });
        let threads = match count.div_ceil(RANKS_PER_THREAD) {
            1 => 1,
            wanted => wanted.min(cpu_count()).min(threads::MAX_THREADS),
        };
        for thread in 0..threads {
            let queue = queue.clone();
            let started = threads::run(move || queue.work(thread));
            started.map_err(|error| HostError::system("start a thread", error))?;
        }
        Ok(queue)
    }

    /// Starts no more ranks. `error` is that of a rank which failed to start.
    pub(crate) fn cancel(&self, error: Option<HostError>) {
        let count = self.local_ranks.ranks.len();
        let skipped = count.saturating_sub(self.next.swap(count, Ordering::Relaxed));
        let _ = self.events.send(RankEvent::NotStarted(
            skipped + usize::from(error.is_some()),
            error,
        ));
    }

    /// The CPU mask that the kernel gave each rank, if bindings are reported.
    pub(crate) fn applied_cpus(&self) -> Option<Vec<Option<CpuSet>>> {
        let masks = self.applied.iter().map(|mask| mask.get().cloned());
        self.spec.pinning.describe.then(|| masks.collect())
    }

    /// Signals the ranks that are still loading their program.
    pub(crate) fn signal_loading(&self, signal: Signal) {
        for loading in &self.loading {
            if let pid @ 1.. = loading.load(Ordering::Relaxed) {
                let _ = kill(Pid::from_raw(pid), signal);
            }
        }
    }

    fn work(&self, thread: usize) {
        if thread == 0 {
            // Search even after a cancellation, so that every host that lacks a program is named.
            let files = self.programs().map(Programs::files);
            let _ = self.events.send(RankEvent::Searched(files));
        }
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= self.local_ranks.ranks.len() {
                return;
            }
            match self.start_rank(index, &self.loading[thread]) {
                Ok((pid, streams)) => _ = self.events.send(RankEvent::Started(index, pid, streams)),
                Err(host_error) => self.cancel(Some(host_error)),
            }
        }
    }

    fn programs(&self) -> Result<&Programs, HostError> {
        let programs = self.programs.get_or_init(|| self.prepare_programs());
        programs.as_ref().map_err(HostError::clone)
    }

    /// Finds all programs and directories first, so that no rank starts here if one is missing.
    fn prepare_programs(&self) -> Result<Programs, HostError> {
        let RankSetup {
            environments,
            services,
            plan,
            ..
        } = &self.setup;
        let mut executables: Vec<_> = self.spec.programs.iter().map(|_| None).collect();
        for index in self.local_ranks.programs() {
            let program = &self.spec.programs[index];
            executables[index] = Some(Executable::new(program, environments.of_program(index))?);
        }
        Ok(Programs {
            executables,
            environments: RankEnvironments::new(environments, services, &self.local_ranks, plan),
        })
    }

    fn start_rank(
        &self,
        index: usize,
        loading: &AtomicI32,
    ) -> Result<(Pid, RankStreams), HostError> {
        let (rank, programs) = (self.local_ranks.ranks[index], self.programs()?);
        let Some(Some(executable)) = programs.executables.get(rank.program as usize) else {
            return Err(HostError::system("start a rank", Errno::EINVAL));
        };
        let has_pane = self.spec.stdio.panes.contains_key(&rank.number);
        let wrapper = self.spec.stdio.pane_wrapper.split_first();
        let wrapped = wrapper.filter(|_| has_pane).map(|wrapper| {
            let program = rank.program as usize;
            let environment = self.setup.environments.of_program(program);
            executable.under(wrapper, &self.spec.programs[program], environment)
        });
        let wrapped = wrapped.transpose()?;
        let executable = wrapped.as_ref().unwrap_or(executable);
        // Ctrl-C must work in a pane even if the caller ignores SIGINT, as a background job does.
        let own_signals = has_pane.then(|| Signals::ignoring(&[]));
        let opened = streams::open(&self.spec, rank.number, self.setup.pmi_fd.is_some());
        let (ours, theirs) =
            opened.map_err(|error| HostError::system("open a rank's streams", error))?;
        let handed = self.setup.handed_stdin.as_ref();
        let handed = handed.filter(|_| self.spec.stdin == StdinSpec::Handed(rank.number));
        let stdio = [
            handed.or(theirs.stdin.as_ref()),
            theirs.outputs[0].as_ref(),
            theirs.outputs[1].as_ref(),
        ];
        let environment = programs
            .environments
            .of_rank(&self.local_ranks, &self.setup.plan, index);
        let plan = self.setup.plan.ranks.get(index);
        let memory = plan.and_then(|plan| plan.memory.as_ref());
        let command = Command {
            path: &executable.path,
            args: &executable.args,
            env: &environment.entries(),
            stdio: stdio.map(|fd| fd.map_or(self.null.as_fd(), OwnedFd::as_fd)),
            extra: theirs
                .pmi
                .as_ref()
                .map(OwnedFd::as_fd)
                .zip(self.setup.pmi_fd),
            directory: executable.directory.as_ref().map(OwnedFd::as_fd),
            umask: Some(self.spec.inheritance.umask),
            limits: &self.limits,
            traceable: true,
            starts_stopped: self.spec.starts_stopped,
            controls_terminal: has_pane,
            signals: own_signals.as_ref().unwrap_or(&self.signals),
            cpus: plan
                .and_then(|plan| plan.cpus.as_ref())
                .map(CpuSet::as_words),
            memory: memory.map(|policy| (policy.mode as i32, policy.nodes.as_words())),
        };
        let events = self.events.clone();
        let on_exit = move |status, usage| _ = events.send(RankEvent::Exited(index, status, usage));
        let applied = self.applied.get(index);
        let mut words = vec![0; applied.map_or(0, |_| CpuSet::MAX_WORDS)];
        let pid = children::register(|| command.spawn_noting(loading, &mut words), on_exit);
        if let Some(applied) = applied.filter(|_| pid.is_ok()) {
            applied.get_or_init(|| words.into());
        }
        Ok((
            pid.map_err(|failure| executable.spawn_error(failure))?,
            ours,
        ))
    }
}
