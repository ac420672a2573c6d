//! Why a proxy could not be started, or its link was lost.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use rankrun_process::Status;

/// Stands for the starter in a message about the end of the proxy itself.
pub(crate) const THE_PROXY: &str = "the proxy";
/// Starts the last words of a proxy that exits with an error.
pub(crate) const PROXY_ERROR_PREFIX: &str = "rankrun proxy: ";

/// Why a link did not come up, or went down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum LinkFailure {
    /// The command that starts the proxy could not be run at all.
    #[error("cannot run {starter}: {error}")]
    CannotRun {
        /// The command.
        starter: String,
        /// The operating system's error.
        error: String,
    },
    /// The command that carried the link ended.
    #[error("{starter} {status}{}", quoted(stderr_tail))]
    Ended {
        /// The command.
        starter: String,
        /// How it ended.
        status: Status,
        /// The end of its standard error.
        stderr_tail: String,
    },
    /// The command that carried the link ended, and its status is lost: the program that embeds the
    /// launcher ignores SIGCHLD, or reaps children that are not its own.
    #[error("{starter} ended{}", quoted(stderr_tail))]
    EndedWithoutStatus {
        /// The command.
        starter: String,
        /// The end of its standard error.
        stderr_tail: String,
    },
    /// The host was reached, but the proxy's executable is not there.
    #[error("{} is not there, or cannot be run{}", proxy.display(), quoted(stderr_tail))]
    NoProxy {
        /// The executable.
        #[serde(with = "crate::protocol::path_bytes")]
        proxy: PathBuf,
        /// The remote shell's error message.
        stderr_tail: String,
    },
    /// A scheduler did not start the proxy, or reported that it ended.
    #[error("{starter}: {cause}")]
    Scheduler {
        /// The bootstrap's program, such as `TM` or `srun`.
        starter: String,
        /// What happened.
        cause: String,
    },
    /// A proxy that a scheduler started could not connect to its parent, another proxy.
    #[error("no connection to its parent: {0}")]
    NoConnection(String),
    /// The link closed, for no known reason.
    #[error("the link closed")]
    Closed,
    /// The proxy sent nothing within the timeout.
    #[error("no answer for {} s{}", after.as_secs_f32(), quoted(stderr_tail))]
    Silent {
        /// The timeout.
        after: Duration,
        /// The end of the starter's standard error.
        stderr_tail: String,
    },
    /// The proxy is another build of rankrun.
    #[error("the proxy there is rankrun {theirs}, and this is rankrun {ours}")]
    Version {
        /// The proxy's version.
        theirs: String,
        /// The parent's.
        ours: String,
    },
    /// What arrived is not rankrun's protocol.
    #[error("the link carried something other than rankrun's messages: {0}")]
    Junk(String),
    /// The bootstrap knows that no proxy can be started there, for this reason.
    #[error("{0}")]
    Refused(String),
}

impl LinkFailure {
    /// Whether this shows that the proxy has killed its ranks and exited. Any other failure may be
    /// the network's, and leave them running.
    pub fn shows_proxy_ended(&self) -> bool {
        match self {
            Self::Ended {
                starter,
                stderr_tail,
                ..
            } => starter == THE_PROXY || stderr_tail.contains(PROXY_ERROR_PREFIX),
            // A scheduler's helper words the keeper's exit status as a login's is worded.
            Self::Scheduler { cause, .. } => cause.starts_with(&format!("{THE_PROXY} died")),
            _ => false,
        }
    }

    pub(crate) fn silent(after: Duration) -> Self {
        Self::Silent {
            after,
            stderr_tail: String::new(),
        }
    }
}

fn quoted(stderr_tail: &str) -> String {
    match stderr_tail {
        "" => String::new(),
        stderr_tail => format!(": \"{stderr_tail}\""),
    }
}
