//! A helper process holds virtual hosts for the process that started it, its *owner*. The owner
//! talks to it through a [`Helper`], and the helper to its owner through an [`Owner`].
//!
//! The helper's standard input is a [`Channel`] to its owner. It blocks every signal, so that a
//! signal to all of a job's processes leaves the ranks their grace period.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::{HELPER_FLAG, VirtualHostsError};

const MAKE: &str = "make virtual hosts";

/// How often to look whether the owner has died while a fork of it keeps the channel open.
const OWNER_CHECK_MS: u16 = 1000;

/// The owner's side. Dropping it [finishes](Self::finish) the helper.
#[derive(Debug)]
pub(crate) struct Helper {
    process: Child,
    channel: Mutex<Channel>,
}

impl Helper {
    /// Starts `executable` in `role`, and returns its reply to the first `request` too.
    pub(crate) fn start<Reply: DeserializeOwned>(
        executable: &Path,
        role: &str,
        request: &impl Serialize,
    ) -> Result<(Self, Reply), VirtualHostsError> {
        let mut this = Self::spawn(executable, role).map_err(|error| {
            VirtualHostsError::system(format!("run {} to {MAKE}", executable.display()), &error)
        })?;
        let reply = this.channel().call(request);
        match reply {
            Ok(reply) => Ok((this, reply)),
            Err(_) => Err(this.ended(executable)),
        }
    }

    fn spawn(executable: &Path, role: &str) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let process = Command::new(executable)
            .args([HELPER_FLAG, role])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let channel = Mutex::new(Channel::new(ours));
        Ok(Self { process, channel })
    }

    /// The error for a helper that did not answer, as when the executable is another version.
    fn ended(&mut self, executable: &Path) -> VirtualHostsError {
        self.channel().close();
        let mut text = String::new();
        if let Some(mut stderr) = self.process.stderr.take() {
            let _ = stderr.read_to_string(&mut text);
        }
        let (executable, text) = (executable.display(), text.trim());
        VirtualHostsError::System {
            action: MAKE.into(),
            cause: format!("{executable} ended, or is not this version of rankrun: {text:?}"),
        }
    }

    pub(crate) fn channel(&self) -> MutexGuard<'_, Channel> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the channel, waits for the helper's end, and returns whether it exited with success.
    pub(crate) fn finish(&mut self) -> bool {
        self.channel().close();
        // The status is lost only to a program that reaps all its children itself.
        (self.process.wait()).map_or(true, |status| status.success())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.finish();
    }
}

/// The helper's side.
pub(crate) struct Owner {
    pid: Pid,
    pub(crate) channel: Channel,
}

impl Owner {
    /// Makes this process a helper of its parent.
    pub(crate) fn attach() -> io::Result<Self> {
        SigSet::all().thread_block()?;
        rankrun_process::children::keep_exit_statuses()?;
        Ok(Self {
            pid: getppid(),
            channel: Channel::on_stdin()?,
        })
    }

    /// `None` once the owner is gone.
    pub(crate) fn next_request<Request: DeserializeOwned>(&mut self) -> Option<Request> {
        while getppid() == self.pid {
            let mut watched = [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)];
            if poll(&mut watched, OWNER_CHECK_MS) == Ok(1) {
                return self.channel.receive().ok();
            }
        }
        None
    }
}
