//! Other launchers' flags that choose the ranks' libraries or configure them, by setting variables.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::values::Variables;
use crate::Job;

#[derive(Args, Default)]
#[group(skip)]
pub(super) struct Flags {
    /// Put DIR/bin in front of PATH, and DIR/lib in front of LD_LIBRARY_PATH
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// Preload Intel MPI's interface for 8-byte integers
    #[arg(long)]
    ilp64: bool,
    /// Preload Intel's correctness checker
    #[arg(long = "check_mpi", alias = "check-mpi")]
    check_mpi: bool,
    /// Preload Intel's trace collector
    #[arg(long)]
    trace: bool,
    #[arg(long, hide = true)]
    trace_imbalance: bool,
    /// Open MPI 5's error handler before the program sets one, such as mpi_errors_return
    #[arg(long, value_name = "NAME")]
    initial_errhandler: Option<OsString>,
    /// The kinds of memory that the MPI library is asked to support, such as cuda:device
    #[arg(long, value_name = "KINDS")]
    memory_alloc_kinds: Option<String>,
}

impl Flags {
    pub(super) fn apply(&self, job: &mut Job, variables: &Variables) {
        let mut prepend = |name: &str, entries: &mut dyn Iterator<Item = OsString>| {
            let mut entries = Vec::from_iter(entries);
            if !entries.is_empty() {
                entries.extend(variables.get(name));
                job.env(name, entries.join(":".as_ref()));
            }
        };
        let under_prefix = |folder| self.prefix.iter().map(move |it| it.join(folder).into());
        prepend("PATH", &mut under_prefix("bin"));
        let passed = variables.get("OMPI_MCA_plm_rsh_pass_libpath").into_iter();
        prepend("LD_LIBRARY_PATH", &mut passed.chain(under_prefix("lib")));

        let unless_set = |name, usual: &str| variables.get(name).unwrap_or_else(|| usual.into());
        let preloaded = [
            (self.check_mpi).then(|| unless_set("I_MPI_JOB_CHECK_LIBS", "libVTmc.so")),
            (self.trace).then(|| unless_set("I_MPI_JOB_TRACE_LIBS", "libVT.so")),
            self.trace_imbalance.then(|| "libVTim.so".into()),
            self.ilp64.then(|| "libmpi_ilp64.so".into()),
        ];
        prepend("LD_PRELOAD", &mut preloaded.into_iter().flatten());

        if let Some(name) = &self.initial_errhandler {
            job.env("OMPI_MCA_mpi_initial_errhandler", name);
        }
        if let Some(kinds) = &self.memory_alloc_kinds {
            job.memory_alloc_kinds(kinds);
        }
    }
}
