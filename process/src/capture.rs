//! Runs a helper, such as a debugger or a site's health command, and keeps what it prints.
//!
//! The helper has a time limit, and nothing in its process group outlives the call.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::{ChildSpec, Status, clock, describe};

/// How much of the end of a helper's output is kept.
const KEPT_BYTES: usize = 256 << 10;
/// How long output may take to end once the helper has.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// Why a helper gave no result. The text completes a sentence that starts with the helper's name.
#[derive(Debug, thiserror::Error)]
pub enum HelperError {
    /// It could not be started.
    #[error("cannot be run: {}", describe(.0))]
    CannotRun(io::Error),
    /// It ran past this limit, and was killed.
    #[error("did not end within {} s", .0.as_secs_f32())]
    TimedOut(Duration),
}

/// A helper to run.
pub struct Helper {
    program: PathBuf,
    args: Vec<OsString>,
    /// Its whole environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Its working directory.
    pub directory: Option<OwnedFd>,
}

impl Helper {
    /// A helper with no variables, in this process's directory.
    pub fn new(program: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self {
            program: program.into(),
            args: args.into_iter().map(|arg| arg.as_ref().into()).collect(),
            variables: Vec::new(),
            directory: None,
        }
    }

    /// As [`Self::capture`], with a time limit.
    pub async fn capture_within(self, limit: Duration) -> Result<(Status, String), HelperError> {
        match clock::within(limit, self.capture()).await {
            Some(result) => result.map_err(HelperError::CannotRun),
            None => Err(HelperError::TimedOut(limit)),
        }
    }

    /// Runs the helper to its end. Returns its status, and the tail of its stdout and stderr together.
    pub async fn capture(self) -> io::Result<(Status, String)> {
        let ((reader, writer), null) = (io::pipe()?, File::open("/dev/null")?);
        let spec = ChildSpec {
            argv: [vec![self.program.clone().into()], self.args].concat(),
            path: self.program,
            variables: self.variables,
            stdio: [null.into(), writer.try_clone()?.into(), writer.into()],
            extra: None,
            directory: self.directory,
            ignored_signals: Vec::new(),
        };
        let child = spec.start().await?;
        let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let mut text = Vec::new();
        let status = tokio::select! {
            status = child.wait() => status,
            () = keep_tail(&mut reader, &mut text) => child.wait().await,
        };
        let status = status.0.ok_or(nix::Error::ECHILD)?;
        let _ = killpg(child.pid(), Signal::SIGKILL);
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, keep_tail(&mut reader, &mut text)).await;
        Ok((status, String::from_utf8_lossy(&text).into_owned()))
    }
}

async fn keep_tail(reader: &mut pipe::Receiver, text: &mut Vec<u8>) {
    while let Ok(1..) = reader.read_buf(text).await {
        text.drain(..text.len().saturating_sub(KEPT_BYTES));
    }
}

/// The last line that is not blank, made [`printable`].
pub fn last_line(text: &str) -> String {
    let line = text.lines().map(str::trim).rfind(|line| !line.is_empty());
    printable(line.unwrap_or_default())
}

/// The first 300 characters of `text`, with spaces in place of control characters.
pub fn printable(text: &str) -> String {
    let safe = |c: char| if c.is_control() { ' ' } else { c };
    text.chars().take(300).map(safe).collect()
}
