//! The ssh bootstrap: its command line, and which of its failures are worth a retry.
//!
//! The system's own ssh is run, so that the user's configuration applies.

use std::ffi::OsString;

use super::method::{Argv, NO_ARGS, Retry, shell_quote};
use crate::protocol::{BootstrapConfig, Host, LinkFailure};
use rankrun_process::Status;

/// These follow the user's options, which win because ssh takes the first value of each `-o`.
///
/// There is no terminal, no X11 and no prompt that nobody would see. A shared connection is used if
/// one is open, but this ssh never becomes its master: other jobs would then end with this one.
const OPTIONS: [&str; 4] = [
    "-T",
    "-oForwardX11=no",
    "-oBatchMode=yes",
    "-oControlMaster=no",
];

/// ssh's error if the user's configuration has a `RemoteCommand`, and the option that overrides
/// it. OpenSSH before 7.6 refuses that option, so it is added only after this error.
const REMOTE_COMMAND: (&str, &str) = (
    "Cannot execute command-line and remote command",
    "-oRemoteCommand=none",
);

/// ssh's errors that a retry would only repeat.
const PERMANENT_ERRORS: [&str; 11] = [
    "Host key verification failed",
    "Permission denied",
    "Too many authentication failures",
    "Could not resolve hostname",
    "No route to host",
    "Network is unreachable",
    "timed out",
    "Bad configuration option",
    "Bad owner or permissions",
    "OpenSSL version mismatch",
    REMOTE_COMMAND.0,
];

/// The command line that runs `command` on `host`.
pub(super) fn argv(config: &BootstrapConfig, host: &Host, command: Argv) -> Argv {
    let port = host.port.map(|port| format!("-oPort={port}"));
    let destination = match &host.user {
        Some(user) => format!("{user}@{}", host.name),
        None => host.name.clone(),
    };
    let options = OPTIONS.into_iter().chain(port.as_deref());
    let mut argv = config.argv(NO_ARGS, options.chain([&*destination]));
    argv.push(shell_quote(&command));
    argv
}

/// Whether a retry may succeed, as when a busy sshd has dropped the connection.
pub(super) fn retry(failure: &LinkFailure, options: &[OsString]) -> Retry {
    let error = match failure {
        // 255 is ssh's own failure, as opposed to the remote command's.
        LinkFailure::Ended {
            status: Status::Exited(255),
            stderr_tail,
            ..
        }
        | LinkFailure::EndedWithoutStatus { stderr_tail, .. } => stderr_tail,
        _ => return Retry::No,
    };
    let (conflict, option) = REMOTE_COMMAND;
    if error.contains(conflict) && options.iter().all(|given| given != option) {
        Retry::WithOption(option.into())
    } else if PERMANENT_ERRORS.iter().any(|text| error.contains(text)) {
        Retry::No
    } else {
        Retry::AfterPause
    }
}
