//! Why TM cannot be used at all. The TM driver prints this as its last line.

use std::error::Error;
use std::io;
use std::path::PathBuf;

use rankrun_process::describe;

use super::library::Code;
use super::site::LIBRARY_VARIABLE;

#[derive(Debug, thiserror::Error)]
pub(super) enum TmError {
    #[error("this is not a PBS job: PBS_NODEFILE is not set")]
    NoNodefile,
    #[error("cannot read {}: {}", path.display(), describe(error))]
    ReadNodefile { path: PathBuf, error: io::Error },
    #[error("{} has {lines} lines, but the nodefile that PBS wrote has {nodes}", path.display())]
    AlteredNodefile {
        path: PathBuf,
        lines: usize,
        nodes: usize,
    },
    #[error("cannot load the TM library: {}", .0.source().unwrap_or(.0))]
    LoadLibrary(libloading::Error),
    #[error("{0} (name it in {LIBRARY_VARIABLE})")]
    LibraryNotFound(Box<Self>),
    #[error("{0}; and pbs_tmrsh needs a file in the home directory: {cause}", cause = describe(.1))]
    TicketFile(Box<Self>, io::Error),
    #[error("the launcher gave no ticket")]
    NoTicket,
    #[error("tm_init: {0} is not set")]
    MissingVariable(&'static str),
    #[error("{function}: {code}")]
    Function { function: &'static str, code: Code },
    #[error("Torque starts tasks only from the job's first host")]
    NotFirstHost,
    #[error("cannot prepare a placeholder task for Torque: {}", describe(.0))]
    Placeholder(io::Error),
}
