//! A script under a keeper, so that nothing it starts outlives the process that asked for it.
//!
//! The script has that process's streams, signal mask and process group. The keeper kills all its
//! descendants when the control socket closes, which includes the death of the other end.
//!
//! The keeper first reads the arguments of [`KeptScript::start`] from the socket: their number on a
//! line, and then each with a NUL after it. Then it reads one byte for each command: a signal number
//! or a [`Leftovers`]. It writes one byte, the script's exit status.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::poll::PollTimeout;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::{KeeperProcess, OWN_FAILURE, leave_process_group};
use crate::fork::{ForkResult, exit, fork};
use crate::orphans::{self, GracefulStop, Orphan};
use crate::{children, describe, lookup, spawn};

/// How long the leftovers that are not waited for get to exit by themselves.
const LINGER: Duration = Duration::from_secs(1);
/// How often the keeper lists the leftovers. Adopting an orphan raises no signal.
const POLL_INTERVAL_MS: u8 = 50;

/// A script to run.
#[derive(Clone, Copy, Debug)]
pub struct ScriptSpec<'a> {
    /// The program, which is looked for on `PATH` and then in the current directory, and its arguments.
    pub command: &'a [OsString],
    /// Variables to add to this process's environment.
    pub variables: &'a [(&'a str, OsString)],
    /// One more variable, whose value [`KeptScript::start`] gives.
    pub start_variable: &'a str,
    /// The descendants that are asked to stop before they are killed.
    pub graceful: GracefulStop,
    /// A folder that only the script uses. The keeper removes it at the end.
    pub scratch: Option<&'a Path>,
    /// Tells the user something. It is called in the keeper.
    pub notify: fn(ScriptNotice),
}

/// Which of the processes that a script left running to wait for. Daemons are never waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Leftovers {
    /// All that are still in the script's session.
    All = 0,
    /// Only those that read a pipe, such as a `gzip` on the script's output.
    Filters = u8::MAX,
}

impl Leftovers {
    fn includes(self, orphan: &Orphan) -> bool {
        !orphan.is_daemon(&Default::default()) && (self == Self::All || orphan.reads_a_pipe())
    }
}

/// What a script's keeper has to tell the user.
#[derive(Debug)]
pub enum ScriptNotice {
    /// The script did not start.
    NotStarted(ScriptError),
    /// Processes that the script left running were killed.
    Killed {
        /// Their names, sorted and without repeats.
        names: Vec<String>,
        /// Whether the keeper was still waiting for one of them.
        was_waiting: bool,
    },
}

/// Why a script did not start.
#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    /// There is no program of this name.
    #[error("script {0:?} not found")]
    NotFound(OsString),
    /// Starting this file failed.
    #[error("cannot run {:?}: {}", .0, describe(.1))]
    CannotRun(PathBuf, io::Error),
}

impl ScriptError {
    /// The exit status, as a shell or `env` would give it.
    fn code(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::CannotRun(_, error) => match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOMEM) => OWN_FAILURE,
                _ => 126,
            },
        }
    }
}

/// Controls a script and its keeper.
#[derive(Debug)]
pub struct KeptScript {
    socket: UnixStream,
    keeper: Pid,
    graceful: GracefulStop,
}

impl KeptScript {
    /// Makes this process a subreaper and forks the keeper, which waits for [`Self::start`]. Fails
    /// if there is more than one thread.
    pub fn prepare(spec: ScriptSpec<'_>) -> io::Result<Self> {
        let (socket, keepers_end) = UnixStream::pair()?;
        let graceful = spec.graceful;
        children::become_subreaper()?;
        if let ForkResult::Parent { child: keeper } = fork()? {
            return Ok(Self {
                socket,
                keeper,
                graceful,
            });
        }
        drop(socket);
        let _ = keep(keepers_end, spec);
        orphans::kill_descendants(graceful);
        let _ = spec.scratch.map(std::fs::remove_dir_all);
        exit(0)
    }

    /// Starts the script, with `value` in [`ScriptSpec::start_variable`]. `wrapper` goes before its
    /// command, and may be empty.
    pub fn start(&self, value: &str, wrapper: &[OsString]) -> io::Result<()> {
        let mut message = format!("{}\n{value}\0", wrapper.len() + 1).into_bytes();
        for word in wrapper {
            message.extend(word.as_encoded_bytes().iter().chain(&[0]));
        }
        (&self.socket).write_all(&message)
    }

    /// A stream that gives one byte, the script's exit status, and ends when the keeper is done or
    /// killed. Needs a tokio runtime.
    pub fn status_stream(&self) -> io::Result<tokio::net::UnixStream> {
        self.socket.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(self.socket.try_clone()?)
    }

    /// Signals the script, if it still runs.
    pub fn signal(&self, signal: Signal) {
        let _ = (&self.socket).write_all(&[signal as u8]);
    }

    /// Tells the keeper to exit once these leftovers have. It kills the others after a second.
    pub fn await_leftovers(&self, which: Leftovers) {
        let _ = (&self.socket).write_all(&[which as u8]);
    }

    /// Kills the script and all that it started, and waits until they are gone. If the keeper was
    /// killed, this kills every descendant of this process.
    pub fn finish(self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
        if waitpid(self.keeper, None) != Ok(WaitStatus::Exited(self.keeper, 0)) {
            orphans::kill_descendants(self.graceful);
        }
    }
}

/// Runs the script, and returns when all that remains of it is to be killed.
fn keep(socket: UnixStream, spec: ScriptSpec<'_>) -> io::Result<()> {
    let mut process = KeeperProcess::enter(SigSet::empty())?;
    let Some((value, wrapper)) = read_start(&socket) else {
        return Ok(());
    };
    let command = &[&wrapper, spec.command].concat();
    match start_script(
        ScriptSpec { command, ..spec },
        &value,
        process.original_mask,
    ) {
        Ok(script) => process.child = Some(script),
        Err(error) => {
            let code = error.code();
            (spec.notify)(ScriptNotice::NotStarted(error));
            return (&socket).write_all(&[code]);
        }
    }
    // Only now, so that the script stays in the caller's group.
    leave_process_group();

    let mut awaited = Leftovers::All;
    let mut waiting_since: Option<Instant> = None;
    let mut killed = BTreeSet::new();
    loop {
        let reaped = process.reap();
        if let Some(status) = reaped.child {
            let _ = (&socket).write_all(&[status.code()]);
        }
        match waiting_since {
            Some(_) if !reaped.any_left => break,
            // A process that is not waited for may hold open the input of one that is.
            Some(since) if since.elapsed() >= LINGER => {
                for orphan in orphans::orphans().iter().filter(|o| !awaited.includes(o)) {
                    killed.insert(orphan.name());
                    let _ = kill(orphan.pid, Signal::SIGKILL);
                }
            }
            _ => {}
        }
        let timeout = PollTimeout::from(waiting_since.map(|_| POLL_INTERVAL_MS));
        if process.wait(Some(socket.as_fd()), timeout) {
            let mut command = [0];
            if (&socket).read_exact(&mut command).is_err() {
                break;
            }
            if let Ok(signal) = Signal::try_from(i32::from(command[0])) {
                process.signal_child(signal);
            } else {
                waiting_since.get_or_insert_with(Instant::now);
                awaited = match command[0] == Leftovers::All as u8 {
                    true => Leftovers::All,
                    false => Leftovers::Filters,
                };
            }
        }
    }
    if process.child.is_none() {
        let remaining = orphans::orphans();
        killed.extend(remaining.iter().map(Orphan::name));
        if !killed.is_empty() {
            (spec.notify)(ScriptNotice::Killed {
                names: Vec::from_iter(killed),
                was_waiting: remaining.iter().any(|orphan| awaited.includes(orphan)),
            });
        }
    }
    Ok(())
}

/// The arguments of [`KeptScript::start`], or `None` if the socket has closed first.
fn read_start(socket: &UnixStream) -> Option<(OsString, Vec<OsString>)> {
    // One byte at a time, so that the commands that follow stay in the socket.
    let mut reader = BufReader::with_capacity(1, socket);
    let mut read_until = |end| {
        let mut word = Vec::new();
        reader.read_until(end, &mut word).ok()?;
        (word.pop() == Some(end)).then(|| OsString::from_vec(word))
    };
    let count: usize = read_until(b'\n')?.to_str()?.parse().ok()?;
    let value = read_until(0)?;
    Some((
        value,
        (1..count).map(|_| read_until(0)).collect::<Option<_>>()?,
    ))
}

fn start_script(spec: ScriptSpec<'_>, value: &OsStr, mask: SigSet) -> Result<Pid, ScriptError> {
    let (name, args) =
        (spec.command.split_first()).ok_or(ScriptError::NotFound(OsString::new()))?;
    let own_path = spec.variables.iter().find(|(name, _)| *name == "PATH");
    let path = own_path.map_or_else(|| std::env::var_os("PATH"), |(_, path)| Some(path.clone()));
    let path = path.unwrap_or_else(|| lookup::DEFAULT_PATH.into());
    let directories = std::env::split_paths(&path).chain([PathBuf::from(".")]);
    let program = lookup::find_program(name, directories, Path::new(""))
        .ok_or_else(|| ScriptError::NotFound(name.clone()))?;
    let mut script = Command::new(&program);
    script.arg0(name).args(args);
    script
        .envs(spec.variables.iter().cloned())
        .env(spec.start_variable, value);
    spawn::set_signal_mask(&mut script, mask);
    match script.spawn() {
        Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
        Err(error) => Err(ScriptError::CannotRun(program, error)),
    }
}
