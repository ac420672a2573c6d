//! A proxy behind a command, with the link on that command's standard input and output.
//!
//! The command's standard error is kept, to quote if it fails. It runs in a process group of its
//! own and ignores the signals that end a job: a scheduler sends those to every process, and the
//! link must outlive them for the ranks to get their grace period.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::{Connection, LinkProcess};
use crate::link;
use crate::link::Link;
use crate::link::connector::ProxyProcess;
use crate::link::standby::RawWriter;
use crate::protocol::{LinkFailure, THE_PROXY};
use rankrun_process::children::{Child, Exit};
use rankrun_process::keeper::FORWARDED_SIGNALS;
use rankrun_process::{ChildSpec, Status, describe, lookup};

/// How long a command gets to end once its link has closed.
pub(super) const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How much of its standard error is kept, and how many lines of that are quoted.
const KEPT_BYTES: usize = 4096;
const QUOTED_LINES: usize = 3;

/// The process that carries a link. Dropping it kills the process.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    stderr: Stderr,
}

#[derive(Debug)]
struct Stderr {
    tail: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

/// A variable to set, or to withhold.
pub(super) type EnvChange = (&'static str, Option<String>);

/// A running command, and our ends of its streams.
pub(super) struct Spawned {
    pub(super) name: String,
    pub(super) child: Child,
    /// Over its standard input and output.
    pub(super) link: Link,
    pub(super) stderr: pipe::Receiver,
}

/// Runs `argv` to carry a link, with `extra` as one more open descriptor.
pub(super) async fn start(
    argv: Vec<OsString>,
    extra: Option<(OwnedFd, RawFd)>,
) -> Result<Connection, LinkFailure> {
    spawn(argv, Vec::new(), extra).await.map(Connection::from)
}

impl From<Spawned> for Connection {
    fn from(spawned: Spawned) -> Self {
        Self {
            link: spawned.link,
            link_process: LinkProcess::Process(Process {
                name: spawned.name,
                child: spawned.child,
                stderr: Stderr::keep(spawned.stderr),
            }),
        }
    }
}

pub(super) fn cannot_run(starter: impl ToString, error: &io::Error) -> LinkFailure {
    LinkFailure::CannotRun {
        starter: starter.to_string(),
        error: describe(error),
    }
}

/// Runs `argv`, in this process's environment with `changes`.
pub(super) async fn spawn(
    argv: Vec<OsString>,
    changes: Vec<EnvChange>,
    extra: Option<(OwnedFd, RawFd)>,
) -> Result<Spawned, LinkFailure> {
    tracing::debug!(?argv, "starting a proxy");
    let program = Path::new(argv.first().map_or("".as_ref(), OsString::as_os_str)).to_owned();
    let spawned = try_spawn(&program, argv, changes, extra).await;
    spawned.map_err(|error| cannot_run(program.display(), &error))
}

async fn try_spawn(
    program: &Path,
    argv: Vec<OsString>,
    changes: Vec<EnvChange>,
    extra: Option<(OwnedFd, RawFd)>,
) -> io::Result<Spawned> {
    let path = lookup::find_on_path(program).ok_or(nix::Error::ENOENT)?;
    let name = match argv
        .get(1)
        .is_some_and(|arg| arg == crate::bootstrap::PROXY_FLAG)
    {
        true => THE_PROXY.into(),
        false => program
            .file_name()
            .unwrap_or_default()
            .display()
            .to_string(),
    };
    // Two sockets, so that O_NONBLOCK on one stream does not reach a filter on the other.
    let ((stdin, their_stdin), (stdout, their_stdout)) =
        (UnixStream::pair()?, link::socket_pair()?);
    let raw = RawWriter {
        socket: stdin.as_raw_fd(),
        encode: Box::new(|frame, buffer| buffer.extend_from_slice(frame)),
    };
    let link = Link::new(link::watched(stdout)?, link::watched(stdin)?).with_raw_writer(raw);
    let (stderr, their_stderr) = io::pipe()?;
    let is_kept = |(name, _): &(OsString, _)| changes.iter().all(|change| name != change.0);
    let set = changes
        .iter()
        .filter_map(|(name, value)| Some((name.into(), value.as_ref()?.into())));
    let spec = ChildSpec {
        path,
        argv,
        variables: std::env::vars_os().filter(is_kept).chain(set).collect(),
        stdio: [their_stdin.into(), their_stdout.into(), their_stderr.into()],
        extra,
        directory: None,
        ignored_signals: FORWARDED_SIGNALS.map(|signal| signal as i32).into(),
    };
    let child = spec.start().await?;
    let stderr = pipe::Receiver::from_owned_fd(stderr.into())?;
    Ok(Spawned {
        name,
        child,
        link,
        stderr,
    })
}

impl ProxyProcess for Process {
    async fn explain(self, failure: LinkFailure) -> LinkFailure {
        let ended = match failure {
            LinkFailure::Closed => tokio::time::timeout(EXIT_TIMEOUT, self.child.wait())
                .await
                .ok(),
            _ => None,
        };
        self.describe(failure, ended).await
    }

    async fn ended(self) -> Option<LinkFailure> {
        let exit = self.child.wait().await;
        Some(self.describe(LinkFailure::Closed, Some(exit)).await)
    }
}

impl Process {
    /// Refines `failure` with how the process `ended`, if it has, and with its standard error.
    async fn describe(mut self, failure: LinkFailure, ended: Option<Exit>) -> LinkFailure {
        let failed = ended.is_some_and(|ended| ended.0 != Some(Status::Exited(0)));
        let (starter, stderr_tail) = (self.name, self.stderr.last_lines(failed).await);
        match (failure, ended) {
            (LinkFailure::Silent { after, .. }, _) => LinkFailure::Silent { after, stderr_tail },
            (_, Some(Exit(None))) => LinkFailure::EndedWithoutStatus {
                starter,
                stderr_tail,
            },
            (_, Some(Exit(Some(status)))) => {
                let (starter, status) = match worker_signal(status) {
                    Some(death) => (THE_PROXY.into(), death),
                    None => (starter, status),
                };
                LinkFailure::Ended {
                    starter,
                    status,
                    stderr_tail,
                }
            }
            (failure, None) => failure,
        }
    }
}

/// Names the program that could not be run, if that is why a starter ended. Shells and the dynamic
/// loader both exit with 126 or 127 then.
pub(super) fn missing_program(failure: LinkFailure, proxy: &Path) -> LinkFailure {
    let LinkFailure::Ended {
        starter,
        status: Status::Exited(126 | 127),
        stderr_tail,
    } = failure
    else {
        return failure;
    };
    // The loader's message starts with the program that it was to load.
    let names_starter = |loader_error: &str| {
        let program = stderr_tail
            .split_once(loader_error)
            .and_then(|(before, _)| before.rsplit(['/', ' ']).next());
        starter != THE_PROXY
            && program.is_some_and(|program| program == starter || program == "ssh")
    };
    match [
        ": error while loading shared libraries",
        ": symbol lookup error",
    ]
    .into_iter()
    .any(names_starter)
    {
        true => LinkFailure::CannotRun {
            starter: format!("{starter} here"),
            error: format!("\"{stderr_tail}\"; LD_LIBRARY_PATH and LD_PRELOAD hold for it too"),
        },
        false => LinkFailure::NoProxy {
            proxy: proxy.into(),
            stderr_tail,
        },
    }
}

/// The signal that killed a proxy's worker, which its keeper reports as exit code 128 + signal.
pub(super) fn worker_signal(status: Status) -> Option<Status> {
    match status {
        Status::Exited(code @ 129..=192) => Some(Status::Killed {
            signal: i32::from(code) - 128,
            core_dumped: false,
        }),
        _ => None,
    }
}

impl Stderr {
    fn keep(mut pipe: pipe::Receiver) -> Self {
        let tail = Arc::new(Mutex::new(Vec::new()));
        let kept = tail.clone();
        let reader = tokio::spawn(async move {
            let mut buffer = vec![0; KEPT_BYTES];
            while let Ok(read @ 1..) = pipe.read(&mut buffer).await {
                for line in String::from_utf8_lossy(&buffer[..read]).lines() {
                    tracing::info!("{line}");
                }
                let mut tail = kept.lock().unwrap_or_else(PoisonError::into_inner);
                tail.extend_from_slice(&buffer[..read]);
                let excess = tail.len().saturating_sub(KEPT_BYTES);
                tail.drain(..excess);
            }
        });
        Self { tail, reader }
    }

    /// The last lines, joined. If the command `failed`, first waits briefly for the rest.
    async fn last_lines(&mut self, failed: bool) -> String {
        if failed {
            // Something that it started may hold the pipe open for ever.
            let _ = tokio::time::timeout(Duration::from_millis(100), &mut self.reader).await;
        }
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&tail);
        let is_informative =
            |line: &&str| !line.is_empty() && !line.starts_with("Warning: Permanently");
        let lines: Vec<_> = text.lines().map(str::trim).filter(is_informative).collect();
        let quoted = lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" ");
        quoted.replace(char::is_control, " ")
    }
}

impl Drop for Stderr {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
