//! Starts a child process from async code, such as an ssh or a debugger.
//!
//! Ranks need binding and limits too, and so use [`Command`] directly.

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::PathBuf;

use tokio::sync::oneshot;

use crate::children::Child;
use crate::spawn::{Command, Signals, c_string, env_entry};
use crate::threads;

/// A child to start. It inherits this process's limits, umask and CPUs.
#[derive(Debug)]
pub struct ChildSpec {
    /// The program's file.
    pub path: PathBuf,
    /// The arguments, with the program's name first.
    pub argv: Vec<OsString>,
    /// Its whole environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Standard input, output and error.
    pub stdio: [OwnedFd; 3],
    /// One more descriptor, and the number that it gets.
    pub extra: Option<(OwnedFd, RawFd)>,
    /// The working directory, or else this process's.
    pub directory: Option<OwnedFd>,
    /// The signals that it ignores. All others get their default action.
    pub ignored_signals: Vec<i32>,
}

impl ChildSpec {
    /// Starts the child on one of the spawning [`threads`].
    pub async fn start(self) -> io::Result<Child> {
        let (started, child) = oneshot::channel();
        threads::run(move || {
            let env = self.variables.iter().map(|(n, v)| env_entry(n, v));
            let env: Vec<_> = env.collect();
            let command = Command {
                path: &c_string(&self.path),
                args: &self.argv.iter().map(c_string).collect::<Vec<_>>(),
                env: &env.iter().map(CString::as_c_str).collect::<Vec<_>>(),
                stdio: self.stdio.each_ref().map(OwnedFd::as_fd),
                extra: (self.extra.as_ref()).map(|(fd, number)| (fd.as_fd(), *number)),
                directory: self.directory.as_ref().map(OwnedFd::as_fd),
                umask: None,
                limits: &[],
                signals: &Signals::ignoring(&self.ignored_signals),
                cpus: None,
                memory: None,
                traceable: false,
                starts_stopped: false,
                controls_terminal: false,
            };
            let _ = started.send(Child::new(|| command.spawn().map_err(|(_, errno)| errno)));
        })?;
        Ok(child.await.map_err(io::Error::other)??)
    }
}
