//! One program of a job: what to run, with how many ranks, and in which environment and directory.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use rankrun_pinning::BindRequest;

use crate::hosts::HostList;
use crate::placement::Distribution;

/// Which of the caller's environment variables the ranks get.
///
/// Whatever the choice, ranks get a login's basics (`HOME`, `USER`, `LOGNAME`, `SHELL`, a `PATH`)
/// and the variables that belong to their own host, such as `HOSTNAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Inherit {
    /// Every variable.
    All,
    /// These, and still `PATH`, `LD_LIBRARY_PATH` and the MPI, OpenMP and fabric settings.
    Only(Vec<OsString>),
    /// None.
    Nothing,
}

/// One program of a [`Job`](crate::Job). A job has several when it is MPMD.
///
/// A setting made here beats the same setting on the job.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) name: OsString,
    pub(crate) args: Vec<OsString>,
    pub(crate) ranks: Option<u32>,
    pub(crate) hosts: Option<HostList>,
    pub(crate) distribution: Option<Distribution>,
    pub(crate) pinning: Option<BindRequest>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) inherit: Option<Inherit>,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) search: Vec<PathBuf>,
    pub(crate) process_set: Option<String>,
}

impl Program {
    /// A name without a slash is looked up on each host: in the [`search`](Self::search)
    /// directories, then on `PATH`, then in the working directory.
    pub fn new(name: impl AsRef<OsStr>) -> Self {
        Self {
            name: name.as_ref().into(),
            args: Vec::new(),
            ranks: None,
            hosts: None,
            distribution: None,
            pinning: None,
            env: Vec::new(),
            inherit: None,
            directory: None,
            search: Vec::new(),
            process_set: None,
        }
    }

    /// The name given to [`new`](Self::new).
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Adds arguments. They reach the ranks byte for byte, through no shell.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// How many ranks run this program. The default is one for each slot.
    pub fn ranks(&mut self, ranks: u32) -> &mut Self {
        self.ranks = Some(ranks);
        self
    }

    /// The hosts of this program's ranks.
    pub fn hosts(&mut self, hosts: HostList) -> &mut Self {
        self.hosts = Some(hosts);
        self
    }

    /// How this program's ranks are spread over the hosts, such as so many on each.
    pub fn distribution(&mut self, distribution: Distribution) -> &mut Self {
        self.distribution = Some(distribution);
        self
    }

    /// How this program's ranks are bound. Programs that share a host get different CPUs and GPUs.
    /// [`BindRequest::with_programs`] says which of the request's fields count.
    pub fn pinning(&mut self, request: BindRequest) -> &mut Self {
        self.pinning = Some(request);
        self
    }

    /// What [`pinning`](Self::pinning) was given.
    pub fn pinning_request(&self) -> Option<&BindRequest> {
        self.pinning.as_ref()
    }

    /// Sets a variable for this program's ranks.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Which of the caller's variables this program's ranks get.
    pub fn inherit(&mut self, inherit: Inherit) -> &mut Self {
        self.inherit = Some(inherit);
        self
    }

    /// The working directory of this program's ranks.
    pub fn current_dir(&mut self, directory: impl Into<PathBuf>) -> &mut Self {
        self.directory = Some(directory.into());
        self
    }

    /// Puts this program's ranks in the process set of this name, which MPI sessions find through
    /// PMIx. Several programs may share one. The name must not be empty, or hold a comma or a NUL.
    pub fn process_set(&mut self, name: impl Into<String>) -> &mut Self {
        self.process_set = Some(name.into());
        self
    }

    /// Adds a directory in which to look for the program, ahead of `PATH`.
    pub fn search(&mut self, directory: impl Into<PathBuf>) -> &mut Self {
        self.search.push(directory.into());
        self
    }
}
