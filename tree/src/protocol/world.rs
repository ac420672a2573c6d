//! The description of a world that every one of its hosts receives.
//!
//! The launcher has made every decision that does not depend on the host. A proxy adds only what
//! it alone can know: its own environment, files and CPUs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use rankrun_process::Limit;
use serde::{Deserialize, Serialize};

use super::{CallerContext, HostId};

/// Names and values of environment variables. A later one overrides an earlier one of the same name.
pub type Variables = Vec<(OsString, OsString)>;

/// One `MPI_COMM_WORLD` to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorldSpec {
    /// What PMI tells the ranks.
    pub world: rankrun_pmi::WorldInfo,
    /// What PMIx needs in addition.
    pub pmix: crate::protocol::pmix::PmixSettings,
    /// The hosts that have ranks, with their names.
    pub hosts: Vec<(HostId, String)>,
    /// Where the ranks run, from rank 0 on.
    pub runs: Vec<Run>,
    /// The programs that the ranks run.
    pub programs: Vec<ProgramSpec>,
    /// One environment for each distinct filter of the caller's variables.
    pub environments: Vec<Environment>,
    /// What every rank inherits from the caller, besides variables.
    pub inheritance: Inheritance,
    /// Which ranks read standard input.
    pub stdin: StdinSpec,
    /// Where standard output and standard error go.
    pub outputs: [OutputSpec; 2],
    /// Whether the caller is on a terminal, so that a partial line may be a prompt.
    pub on_terminal: bool,
    /// The pattern that starts each line of output.
    pub label: Option<OsString>,
    /// How the ranks' standard streams differ from the default.
    pub stdio: StdioOptions,
    /// Whether PMI is served on a loopback port instead of an inherited socket.
    pub pmi_port: bool,
    /// Whether ranks get other launchers' variables for rank and size.
    pub rank_aliases: bool,
    /// Where the ranks of a PyTorch or JAX job meet.
    pub rendezvous: Option<super::Rendezvous>,
    /// How ranks are bound.
    pub pinning: rankrun_pinning::BindRequest,
    /// The hosts that have a `binding` or an `interface` of their own.
    pub host_settings: Vec<(HostId, super::Host)>,
    /// The cores and GPUs that the world holds on each host that it shares with other worlds.
    pub shares: Vec<(HostId, rankrun_pinning::Share)>,
    /// What a pool client passes on to the ranks on its own host.
    pub caller_context: CallerContext,
    /// How long the scheduler may take to signal all of the job's processes. Zero without one.
    pub signal_delay: Duration,
    /// What the launch has staged on the world's hosts, if anything.
    pub staged: Option<std::sync::Arc<super::staging::StagedPaths>>,
    /// Whether hosts wait for [`Order::Go`](super::Order::Go) once they have prepared.
    pub hold: bool,
    /// Whether each rank stops before its program's first instruction, until it gets SIGCONT.
    pub starts_stopped: bool,
    /// How often the job has been restarted, and may be.
    pub restarts: super::Restarts,
}

/// Settings for the ranks' standard streams.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StdioOptions {
    /// Whether standard output is a terminal wherever it goes, so that stdio flushes each line.
    pub line_buffer: bool,
    /// Whether all three standard streams are terminals, wherever they lead.
    pub pty: bool,
    /// The ranks whose controlling terminal is shown in a pane, each with its rows and columns. All
    /// that such a rank writes is sent unchanged, as its standard output.
    pub panes: BTreeMap<u32, (u16, u16)>,
    /// The command, such as a debugger's, that goes in front of the program of those ranks.
    pub pane_wrapper: Vec<OsString>,
    /// Whether a partial line is sent at once.
    pub raw: bool,
    /// How long the ranks may write nothing. With this set, a discarded stream is read too.
    pub idle_timeout: Option<Duration>,
    /// Whether the caller's standard input is a directory, so that every read of it fails.
    pub stdin_is_directory: bool,
    /// Whether output goes to files. A host then looks for its programs before it reports that it
    /// is prepared, so that a world which cannot start truncates no file.
    pub has_files: bool,
    /// The output files that an earlier world of this launch uses. They are not truncated.
    pub shared_files: Vec<OsString>,
}

/// Consecutive ranks of one program on one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// An index into [`WorldSpec::hosts`].
    pub host: u32,
    /// An index into [`WorldSpec::programs`].
    pub program: u32,
    /// How many ranks.
    pub count: u32,
}

impl WorldSpec {
    /// Every run, with the rank that it starts at.
    pub fn numbered_runs(&self) -> impl Iterator<Item = (u32, &Run)> {
        self.runs.iter().scan(0u32, |next, run| {
            let first = *next;
            *next = first.saturating_add(run.count);
            Some((first, run))
        })
    }

    /// The ids of the hosts that have ranks, in the order of [`hosts`](Self::hosts).
    pub fn host_ids(&self) -> impl Iterator<Item = HostId> {
        self.hosts.iter().map(|(id, _)| *id)
    }

    /// The host of one rank, as an index into [`hosts`](Self::hosts).
    pub fn host_index_of(&self, rank: u32) -> Option<usize> {
        let (_, run) = self
            .numbered_runs()
            .find(|(first, run)| rank - first < run.count)?;
        Some(run.host as usize)
    }

    /// The host of one rank.
    pub fn host_of(&self, rank: u32) -> Option<HostId> {
        Some(self.hosts.get(self.host_index_of(rank)?)?.0)
    }
}

/// One program of a world.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramSpec {
    /// The name or path that the user gave.
    pub name: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// The working directory, or else the proxy's own.
    #[serde(with = "crate::protocol::path_bytes")]
    pub directory: Option<PathBuf>,
    /// Where to look for the program, ahead of the ranks' `PATH`.
    #[serde(with = "crate::protocol::path_bytes")]
    pub search: Vec<PathBuf>,
    /// An index into [`WorldSpec::environments`].
    pub environment: u32,
    /// Variables that the user set for this program alone, which override that environment.
    pub variables: Variables,
}

/// The launcher's layers of the ranks' environment, each overriding those before it. The proxy's
/// `ranks::environment` merges them with its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    /// Values for when no other layer has one, such as `HOME` and `PATH` under a filter.
    pub fallback: Variables,
    /// The names that each host takes from its proxy's own environment.
    pub keep: Patterns,
    /// The caller's variables that match `keep`. On the launcher's host they replace the proxy's.
    pub callers_own: Variables,
    /// The caller's variables that go to every host.
    pub forwarded: Variables,
    /// The names, sorted, for which the scheduler's value on a host is ignored: those that the job
    /// script changed or the filter withholds.
    pub chosen_by_user: Vec<OsString>,
    /// The variables that the user set for the whole job.
    pub assigned: Variables,
    /// Whether the scheduler grants this job GPUs through a variable, which a login lacks.
    pub has_gpu_grant: bool,
}

/// The variables that limit which GPUs a process sees.
pub const GPU_LISTS: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
];

/// Tells a proxy which variables the scheduler set for its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchedulerVariables {
    /// The environment of the scheduler's task on the host. `None` if the proxy is that task.
    pub task: Option<Variables>,
    /// The launcher's variables that the scheduler only passed on to the task.
    pub passed_on: Variables,
}

/// Names of variables. A trailing `*` matches any suffix.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Patterns(pub Vec<String>);

impl Patterns {
    /// Whether `name` is among `patterns`.
    pub fn any_match(patterns: &[impl AsRef<str>], name: &std::ffi::OsStr) -> bool {
        let name = name.as_encoded_bytes();
        patterns
            .iter()
            .any(|pattern| match pattern.as_ref().as_bytes() {
                [prefix @ .., b'*'] => name.starts_with(prefix),
                whole => name == whole,
            })
    }
}

/// The caller's process settings that ranks start with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    /// The file mode mask.
    pub umask: u32,
    /// The resources whose soft limits hold on every host, as far as its hard limits allow.
    pub limits: Vec<Limit>,
    /// The signals that the caller ignores, as under `nohup`.
    pub ignored_signals: Vec<i32>,
}

/// Which ranks read standard input, and how it reaches them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StdinSpec {
    /// These ranks read what arrives as [`Order::Stdin`](super::Order::Stdin).
    Ranks(Vec<u32>),
    /// All ranks read it.
    All,
    /// This rank, on the launcher's host, reads the descriptor that was handed to its proxy.
    Handed(u32),
}

impl StdinSpec {
    /// Whether `rank` reads what arrives over the link.
    pub fn forwards_to(&self, rank: u32) -> bool {
        match self {
            Self::Ranks(ranks) => ranks.contains(&rank),
            Self::All => true,
            Self::Handed(_) => false,
        }
    }
}

/// Where one output stream of every rank goes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OutputSpec {
    /// To `/dev/null`.
    Null,
    /// To the launcher, through a pipe.
    Pipe,
    /// To the launcher, through a terminal of this size.
    Terminal {
        /// Its height.
        rows: u16,
        /// Its width.
        columns: u16,
    },
    /// To files on the rank's host, named by this pattern.
    Files(OsString),
}
