//! A command that is yet to run: where, as whom, and with what environment and streams.
//!
//! Nothing of the test's own environment or ignored signals reaches it. Standard tools set it up,
//! each replacing itself with the next.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::time::Duration;

use crate::hosts::{TESTER, TestHost};
use crate::{DEADLINE, Finished, Mpi, Running, Testbed};

/// A command, made by [`Testbed::rankrun`], [`Testbed::sh`] or [`Testbed::command`].
#[derive(Clone, Debug)]
#[must_use = "call `run` or `start`"]
pub struct Run<'bed> {
    pub(crate) bed: &'bed Testbed,
    pub(crate) host: Option<&'bed TestHost>,
    pub(crate) words: Vec<OsString>,
    pub(crate) input: Input,
    pub(crate) timeout: Duration,
    pub(crate) daemon: Option<String>,
    env: BTreeMap<OsString, OsString>,
    unprivileged: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Input {
    Null,
    Bytes(Vec<u8>),
    Terminal,
}

impl<'bed> Run<'bed> {
    pub(crate) fn new(bed: &'bed Testbed) -> Self {
        let run = Self {
            bed,
            host: bed.hosts.first(),
            words: Vec::new(),
            input: Input::Null,
            timeout: DEADLINE,
            daemon: None,
            env: BTreeMap::new(),
            unprivileged: false,
        };
        let path = format!("{}:/usr/bin:/bin:/usr/sbin:/sbin", bed.bin().display());
        run.env("PATH", path).env("HOME", bed.home())
    }

    /// Adds one argument, as it is.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.words.push(arg.as_ref().into());
        self
    }

    /// Adds arguments, as they are.
    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    /// Sets a variable. Otherwise there are only `PATH` and `HOME`.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets what a user of this library would have from its environment module.
    pub fn mpi(mut self, mpi: Mpi) -> Self {
        for (name, value) in mpi.environment() {
            self = self.env(name, value);
        }
        self
    }

    /// Feeds it these bytes through a pipe. Otherwise it reads `/dev/null`.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = Input::Bytes(bytes.into());
        self
    }

    /// Runs it in the foreground of a new terminal. All that the terminal shows counts as stdout.
    pub fn terminal(mut self) -> Self {
        self.input = Input::Terminal;
        self
    }

    /// Runs it on this host, not the first.
    pub fn on(mut self, host: &str) -> Self {
        self.host = Some(self.bed.host(host));
        self
    }

    /// Runs it on this machine, outside the hosts.
    pub fn outside(mut self) -> Self {
        self.host = None;
        self
    }

    /// Runs it as a user who is not root. On test hosts, that user is `tester`.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = nix::unistd::geteuid().is_root();
        self
    }

    /// Replaces the default [`DEADLINE`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Lets processes with exactly this command line outlive the run. They are counted in
    /// [`Finished::daemons`], then killed.
    pub fn allow_daemon(mut self, command: &str) -> Self {
        self.daemon = Some(command.into());
        self
    }

    /// Runs it to its end.
    #[track_caller]
    pub fn run(self) -> Finished {
        self.start().wait()
    }

    /// Starts it in the background.
    pub fn start(self) -> Running<'bed> {
        Running::start(self)
    }

    /// The command, with `mark` on its processes.
    pub(crate) fn command(&self, mark: u64) -> Command {
        let mut command = Command::new("/usr/bin/env");
        command.env_clear().envs(&self.env);
        if let Some(host) = self.host {
            // Only children enter a PID namespace. nsenter's own fork would stop whenever its child
            // does; `timeout` without a limit just forks and waits.
            command.args([
                "/usr/bin/nsenter",
                "--no-fork",
                "-m",
                "-u",
                "-i",
                "-n",
                "-p",
            ]);
            command.arg(format!("--target={}", host.pid));
            command.args(["/usr/bin/timeout", "--foreground", "0", "/usr/bin/env"]);
        }
        command
            .args(["--default-signal", "--chdir"])
            .arg(self.bed.dir());
        command
            .arg("/usr/bin/prlimit")
            .arg(format!("--locks={mark}:"));
        if self.input == Input::Terminal {
            command.args(["/usr/bin/setsid", "--ctty"]);
        }
        if self.unprivileged {
            std::os::unix::fs::chown(self.bed.dir(), Some(TESTER), None).expect("root may chown");
            command.args(["/usr/bin/setpriv", "--clear-groups"]);
            command.args([format!("--reuid={TESTER}"), format!("--regid={TESTER}")]);
        }
        command.args(&self.words);
        command
    }
}
