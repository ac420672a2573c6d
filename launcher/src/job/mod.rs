//! A job: what the user asks to have run. It only collects settings, and a launch never changes it.

pub(crate) mod ancestors;
pub(crate) mod caller;
mod command_line;
pub(crate) mod environment;
pub(crate) mod launcher;
pub(crate) mod program;
mod restarts;
pub(crate) mod script;
pub(crate) mod staging;
mod streams;
pub(crate) mod virtual_hosts;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use crate::hosts::{Allocation, HostList};
use crate::job::caller::Caller;
use crate::placement;
use crate::placement::{PartRequest, Placement, RankBy};
use crate::{Inherit, Input, InputRanks, Launcher, Output, Program};

/// A job to run, built like a [`std::process::Command`].
///
/// The ranks get the environment, directory, umask and limits that this process had when the
/// `Job` was made.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) caller: Caller,
    /// Never empty.
    pub(crate) programs: Vec<Program>,
    pub(crate) hosts: Option<HostList>,
    pub(crate) allocation: Option<Allocation>,
    pub(crate) ranks_per_host: Option<u32>,
    pub(crate) cyclic: bool,
    pub(crate) sequential: bool,
    pub(crate) rank_by: Option<RankBy>,
    pub(crate) fill_hosts: bool,
    pub(crate) exclude: HostList,
    pub(crate) skip_this_host: bool,
    pub(crate) placement: Option<Placement>,
    pub(crate) launcher: Launcher,
    pub(crate) virtual_hosts: Option<crate::VirtualHosts>,
    pub(crate) faults: Vec<virtual_hosts::TimedFault>,
    pub(crate) join_pool: bool,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) env_removed: Vec<String>,
    pub(crate) inherit: Option<Inherit>,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) search: Vec<PathBuf>,
    pub(crate) staging: staging::StagingRequest,
    pub(crate) stdin: Input,
    pub(crate) stdin_ranks: InputRanks,
    /// Standard output, then standard error.
    pub(crate) outputs: [Output; 2],
    pub(crate) output_events: bool,
    pub(crate) label: Option<OsString>,
    pub(crate) line_buffer: bool,
    pub(crate) pty: bool,
    pub(crate) pane_ranks: InputRanks,
    pub(crate) pane_wrapper: Vec<OsString>,
    pub(crate) raw_output: bool,
    pub(crate) events_file: Option<crate::Sink>,
    pub(crate) grace: Duration,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) stacks: bool,
    pub(crate) starts_stopped: bool,
    pub(crate) stall_timeout: Option<Duration>,
    pub(crate) skip_bad_hosts: bool,
    pub(crate) restarts: u32,
    pub(crate) spare_hosts: u32,
    pub(crate) health_command: Option<String>,
    pub(crate) abort_on_failure: Option<bool>,
    pub(crate) is_fault_tolerant: bool,
    pub(crate) allows_no_finalize: bool,
    pub(crate) memory_alloc_kinds: Option<String>,
    pub(crate) pmi_port: bool,
    pub(crate) rank_aliases: bool,
    pub(crate) framework: Option<crate::Framework>,
    pub(crate) universe_size: Option<u32>,
    pub(crate) universe_of_slots: bool,
    pub(crate) pinning: rankrun_pinning::BindRequest,
}

impl From<Program> for Job {
    fn from(program: Program) -> Self {
        Self {
            caller: Caller::current(),
            programs: vec![program],
            hosts: None,
            allocation: None,
            ranks_per_host: None,
            cyclic: false,
            sequential: false,
            rank_by: None,
            fill_hosts: false,
            exclude: HostList::default(),
            skip_this_host: false,
            placement: None,
            launcher: Launcher::default(),
            virtual_hosts: None,
            faults: Vec::new(),
            join_pool: false,
            env: Vec::new(),
            env_removed: Vec::new(),
            inherit: None,
            directory: None,
            search: Vec::new(),
            staging: Default::default(),
            stdin: Input::Null,
            stdin_ranks: InputRanks::Some(vec![0]),
            outputs: [Output::Events, Output::Events],
            output_events: false,
            label: None,
            line_buffer: false,
            pty: false,
            pane_ranks: InputRanks::Some(Vec::new()),
            pane_wrapper: Vec::new(),
            raw_output: false,
            events_file: None,
            grace: Duration::from_secs(60),
            time_limit: None,
            idle_timeout: None,
            stacks: false,
            starts_stopped: false,
            stall_timeout: Some(Duration::from_secs(30)),
            skip_bad_hosts: false,
            restarts: 0,
            spare_hosts: 0,
            health_command: None,
            abort_on_failure: None,
            is_fault_tolerant: false,
            allows_no_finalize: false,
            memory_alloc_kinds: None,
            pmi_port: false,
            rank_aliases: true,
            framework: None,
            universe_size: None,
            universe_of_slots: false,
            pinning: rankrun_pinning::BindRequest::default(),
        }
    }
}

impl Job {
    /// A job of one program, found as [`Program::new`] describes.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Program::new(program).into()
    }

    /// Adds one argument to the first program.
    pub fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args([arg])
    }

    /// Adds arguments to the first program.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.programs[0].args(args);
        self
    }

    /// How many ranks run the first program. The default is one for each slot.
    pub fn ranks(&mut self, ranks: u32) -> &mut Self {
        self.programs[0].ranks(ranks);
        self
    }

    /// Adds a program, whose ranks follow those of the programs before it.
    pub fn program(&mut self, program: Program) -> &mut Self {
        self.programs.push(program);
        self
    }

    /// The job's programs, in rank order.
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// The hosts to run on. The default is the allocation's, or else this machine.
    pub fn hosts(&mut self, hosts: HostList) -> &mut Self {
        self.hosts = Some(hosts);
        self
    }

    /// The scheduler's allocation that the job runs in; see [`Allocation::from_env`].
    pub fn allocation(&mut self, allocation: Allocation) -> &mut Self {
        self.allocation = Some(allocation);
        self
    }

    /// Places this many ranks on each host, whatever its slots.
    pub fn ranks_per_host(&mut self, ranks: u32) -> &mut Self {
        self.ranks_per_host = Some(ranks);
        self
    }

    /// Places ranks on the hosts round-robin, instead of in consecutive blocks.
    pub fn cyclic(&mut self, cyclic: bool) -> &mut Self {
        self.cyclic = cyclic;
        self
    }

    /// Places one rank for each entry of the host list, whatever its slots.
    pub fn sequential(&mut self, sequential: bool) -> &mut Self {
        self.sequential = sequential;
        self
    }

    /// Numbers the ranks in this order. Each host keeps its number of ranks.
    pub fn rank_by(&mut self, rank_by: RankBy) -> &mut Self {
        self.rank_by = Some(rank_by);
        self
    }

    /// Leaves these hosts out.
    pub fn exclude(&mut self, hosts: HostList) -> &mut Self {
        self.exclude = hosts;
        self
    }

    /// Leaves out the host that launches the job.
    pub fn skip_this_host(&mut self, skip: bool) -> &mut Self {
        self.skip_this_host = skip;
        self
    }

    /// Uses this placement as it is, instead of working one out from hosts and counts.
    pub fn placement(&mut self, placement: Placement) -> &mut Self {
        self.placement = Some(placement);
        self
    }

    /// How the job's proxies are started.
    pub fn launcher(&mut self, launcher: Launcher) -> &mut Self {
        self.launcher = launcher;
        self
    }

    /// Whether to run in the pool that [`POOL_VARIABLE`](crate::POOL_VARIABLE) names, as it does
    /// under `rankrun --pool`. If there is none, the job starts proxies of its own.
    pub fn join_pool(&mut self, join: bool) -> &mut Self {
        self.join_pool = join;
        self
    }

    /// The job's launcher, to change in place.
    pub fn launcher_mut(&mut self) -> &mut Launcher {
        &mut self.launcher
    }

    /// The signals that this process ignored when the job was made, as under `nohup`. The ranks
    /// ignore them too.
    pub fn ignored_signals(&self) -> &[i32] {
        &self.caller.inheritance.ignored_signals
    }

    /// Sets a variable for every rank.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Which of the caller's variables the ranks get. The default is all of them.
    pub fn inherit(&mut self, inherit: Inherit) -> &mut Self {
        self.inherit = Some(inherit);
        self
    }

    /// Gives the ranks of every host this process's soft limit on `resource`, as far as that host's
    /// hard limit allows. They always get those on the stack, core files, file size and open files.
    pub fn forward_limit(&mut self, resource: nix::sys::resource::Resource) -> &mut Self {
        let limit = rankrun_process::Limit::current(resource);
        let limits = &mut self.caller.inheritance.limits;
        // Keep a limit that is recorded already: this process may have raised its own since.
        limits.extend(limit.filter(|new| limits.iter().all(|old| old.resource != new.resource)));
        self
    }

    /// The ranks' working directory. A relative one starts from the caller's.
    pub fn current_dir(&mut self, directory: impl Into<PathBuf>) -> &mut Self {
        self.directory = Some(directory.into());
        self
    }

    /// Adds a directory in which to look for programs, ahead of `PATH`.
    pub fn search(&mut self, directory: impl Into<PathBuf>) -> &mut Self {
        self.search.push(directory.into());
        self
    }

    /// How long ranks get to end after a signal, and what they left running gets to finish after
    /// a success. The default is 60 seconds.
    pub fn grace(&mut self, grace: Duration) -> &mut Self {
        self.grace = grace;
        self
    }

    /// The job's [grace period](Self::grace).
    pub fn grace_period(&self) -> Duration {
        self.grace
    }

    /// How long ranks wait in start-up before [`Event::Stalled`](crate::Event::Stalled)
    /// names those that are missing. The default is 30 seconds.
    pub fn stall_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.stall_timeout = timeout;
        self
    }

    /// [Checks](Self::check) the hosts first, and leaves out those that fail. The job fails instead
    /// if a host would then get more ranks than it has slots.
    pub fn skip_bad_hosts(&mut self, skip: bool) -> &mut Self {
        self.skip_bad_hosts = skip;
        self
    }

    /// A shell command that must exit with 0 within a minute for a host to pass a check.
    pub fn health_command(&mut self, command: impl Into<String>) -> &mut Self {
        self.health_command = Some(command.into());
        self
    }

    /// Ends the job after this long. Time spent stopped does not count.
    pub fn time_limit(&mut self, limit: Duration) -> &mut Self {
        self.time_limit = Some(limit);
        self
    }

    /// Ends the job as hung once no rank has written to standard output or error for this long,
    /// wherever those go. Time spent stopped or behind a slow reader does not count.
    pub fn idle_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.idle_timeout = Some(timeout);
        self
    }

    /// Whether the ranks' stacks are [reported](crate::StallReason::Stacks) when the time limit, the
    /// idle timeout or SIGTERM ends the job. The ranks keep their whole grace period.
    pub fn stacks(&mut self, stacks: bool) -> &mut Self {
        self.stacks = stacks;
        self
    }

    /// Whether each rank stops before its program's first instruction, so that a debugger can attach
    /// to it. Call [`resume`](crate::Controller::resume) once all have
    /// [started](crate::Event::Started), and again after a restart. Spawned ranks do not stop.
    pub fn start_stopped(&mut self, stopped: bool) -> &mut Self {
        self.starts_stopped = stopped;
        self
    }

    /// Whether a failed rank ends the others when they could finish without it: after its
    /// finalize, or in a job that uses no PMI. By default only a rank killed by a signal in a job
    /// without PMI does.
    pub fn abort_on_failure(&mut self, abort: bool) -> &mut Self {
        self.abort_on_failure = Some(abort);
        self
    }

    /// Turns on Open MPI 5's fault tolerance (ULFM). When a rank ends without finalizing, or its
    /// host is lost, the other ranks are told and go on. Such a failure is a
    /// [`Notice::Tolerated`](crate::Notice::Tolerated), and fails the job only if no rank finalizes.
    /// It has no effect on ranks that do not use PMIx.
    pub fn fault_tolerant(&mut self, tolerant: bool) -> &mut Self {
        self.is_fault_tolerant = tolerant;
        self
    }

    /// Whether a rank may exit with 0 without `MPI_Finalize`. That still ends the job if other ranks
    /// wait for it in a fence.
    pub fn allow_exit_without_finalize(&mut self, allow: bool) -> &mut Self {
        self.allows_no_finalize = allow;
        self
    }

    /// Asks the MPI library to support these kinds of memory: MPI 4.1's `mpi_memory_alloc_kinds`.
    pub fn memory_alloc_kinds(&mut self, kinds: &str) -> &mut Self {
        self.memory_alloc_kinds = Some(kinds.into());
        self.env("OMPI_MCA_mpi_memory_alloc_kinds", kinds)
    }

    /// Serves PMI on a loopback port instead of an inherited socket, for wrappers that close
    /// descriptors.
    pub fn pmi_port(&mut self, port: bool) -> &mut Self {
        self.pmi_port = port;
        self
    }

    /// Whether ranks get other launchers' names for rank, size and local rank, such as
    /// `OMPI_COMM_WORLD_RANK`. They do by default.
    pub fn rank_aliases(&mut self, aliases: bool) -> &mut Self {
        self.rank_aliases = aliases;
        self
    }

    /// Gives the ranks the variables by which PyTorch or JAX finds the other ranks, and orders each
    /// host's GPUs so that a rank's has its local rank's number. Any failed rank then ends the job,
    /// unless [`abort_on_failure`](Self::abort_on_failure) says otherwise.
    pub fn framework(&mut self, framework: crate::Framework) -> &mut Self {
        self.framework = Some(framework);
        self.abort_on_failure.get_or_insert(true);
        self
    }

    /// The value of `MPI_UNIVERSE_SIZE`.
    pub fn universe_size(&mut self, size: u32) -> &mut Self {
        self.universe_size = Some(size);
        self
    }

    /// Makes the job's slots the value of `MPI_UNIVERSE_SIZE` for PMI libraries too, unless a
    /// [size](Self::universe_size) is given. PMIx libraries get that value by default.
    pub fn universe_of_slots(&mut self, slots: bool) -> &mut Self {
        self.universe_of_slots = slots;
        self
    }

    /// How ranks are bound to CPUs, memory and GPUs.
    pub fn pinning(&mut self, request: rankrun_pinning::BindRequest) -> &mut Self {
        self.pinning = request;
        self
    }

    /// What [`pinning`](Self::pinning) was given.
    pub fn pinning_request(&self) -> &rankrun_pinning::BindRequest {
        &self.pinning
    }

    /// Whether each host takes the ranks that fill it under the job's pinning, such as two for each
    /// socket, whatever its listed slots.
    pub fn fill_hosts(&mut self, fill: bool) -> &mut Self {
        self.fill_hosts = fill;
        self
    }

    /// The settings of this job that decide where its ranks run.
    pub fn placement_request(&self) -> placement::PlacementRequest {
        let part = |program: &Program| PartRequest {
            ranks: program.ranks,
            hosts: program.hosts.clone(),
            distribution: program.distribution,
            cores: Vec::new(),
        };
        placement::PlacementRequest {
            hosts: self.hosts_or_virtual(),
            allocation: self.allocation.clone(),
            this_host: self.caller.host.clone(),
            ranks_per_host: self.ranks_per_host,
            cyclic: self.cyclic,
            sequential: self.sequential,
            rank_by: self.rank_by,
            fill_hosts: self.fill_hosts,
            exclude: self.exclude.clone(),
            skip_this_host: self.skip_this_host,
            parts: self.programs.iter().map(part).collect(),
        }
    }
}
