//! The description of a job that every one of its hosts receives.
//!
//! The launcher has made every decision that does not depend on the host. A proxy adds only what
//! it alone can know: its own environment, files and CPUs.

use std::ffi::OsString;
use std::path::PathBuf;

use nix::sys::resource::Resource;
use serde::{Deserialize, Serialize};

use super::HostId;

/// Names and values of environment variables. A later one beats an earlier one of the same name.
pub type Variables = Vec<(OsString, OsString)>;

/// One `MPI_COMM_WORLD` to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    /// What PMI tells the ranks.
    pub world: rankrun_pmi::World,
    /// What PMIx needs besides.
    pub pmix: crate::pmix::Settings,
    /// The hosts that have ranks, with their names.
    pub hosts: Vec<(HostId, String)>,
    /// Where the ranks run, from rank 0 on.
    pub runs: Vec<Run>,
    /// What they run.
    pub programs: Vec<ProgramSpec>,
    /// The environments that the programs start from.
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
    pub label: Option<String>,
    /// Whether PMI is served on a loopback port instead of an inherited socket.
    pub pmi_port: bool,
    /// Whether ranks get other launchers' variables for rank and size.
    pub rank_aliases: bool,
    /// How ranks are bound.
    pub pinning: rankrun_pinning::Request,
    /// The part that the job holds of each host that it shares with others.
    pub shares: Vec<(HostId, rankrun_pinning::Share)>,
    /// What the ranks on the launcher's host get from a launch in a pool.
    pub surroundings: Surroundings,
    /// Whether hosts wait for [`Order::Go`](super::Order::Go) once they have prepared.
    pub hold: bool,
}

/// How the process of a launch differs from that of its pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    /// Its CPUs, as under `taskset`.
    pub cpus: Option<rankrun_pinning::CpuSet>,
    /// Its niceness.
    pub nice: Option<i32>,
    /// Its process id, if it has descriptors of its own.
    pub pid: Option<u32>,
}

/// Consecutive ranks of one program on one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// An index into [`JobSpec::hosts`].
    pub host: u32,
    /// An index into [`JobSpec::programs`].
    pub program: u32,
    /// How many ranks.
    pub count: u32,
}

impl JobSpec {
    /// Every run, with the rank that it starts at.
    pub fn numbered_runs(&self) -> impl Iterator<Item = (u32, &Run)> {
        self.runs.iter().scan(0u32, |next, run| {
            let first = *next;
            *next = first.saturating_add(run.count);
            Some((first, run))
        })
    }

    /// How ranks are bound on the host with this index.
    pub(crate) fn pinning_on(&self, host: usize) -> rankrun_pinning::Request {
        let (id, name) = &self.hosts[host];
        let mut request = crate::host_names::request_on(&self.pinning, name);
        if let Some((_, share)) = self.shares.iter().find(|(host, _)| host == id) {
            request.share = Some(share.clone());
        }
        request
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

/// One program of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramSpec {
    /// The name or path that the user gave.
    pub name: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// The working directory, or else the proxy's own.
    pub directory: Option<PathBuf>,
    /// Where to look for the program, ahead of the ranks' `PATH`.
    pub search: Vec<PathBuf>,
    /// An index into [`JobSpec::environments`].
    pub environment: u32,
    /// Variables that the user set, which beat that environment.
    pub variables: Variables,
}

/// How to make the ranks' environment on a host, in three layers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    /// First, these.
    pub fallback: Variables,
    /// Then the host's own variables whose names match these patterns.
    pub keep: Patterns,
    /// What counts as the host's own on the launcher's host. Elsewhere it is the proxy's.
    pub callers_own: Variables,
    /// Last, these.
    pub forwarded: Variables,
}

/// Names of variables. One that ends in `*` stands for all that start like it.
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
    /// The soft limits on the stack, core files, file size and open files.
    pub limits: [u64; 4],
    /// The signals that the caller ignores, as under `nohup`.
    pub ignored_signals: Vec<i32>,
}

impl Inheritance {
    /// What [`limits`](Self::limits) are limits on.
    pub const RESOURCES: [Resource; 4] = [
        Resource::RLIMIT_STACK,
        Resource::RLIMIT_CORE,
        Resource::RLIMIT_FSIZE,
        Resource::RLIMIT_NOFILE,
    ];
}

/// Which ranks read standard input, and how it reaches them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StdinSpec {
    /// These read what arrives as [`Order::Stdin`](super::Order::Stdin).
    Ranks(Vec<u32>),
    /// All do.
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
    /// Nowhere.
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
