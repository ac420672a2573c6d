//! Starting a proxy through the system's ssh, so that the user's configuration holds.
//!
//! The remote shell sees only the proxy's path and one fixed flag. All that belongs to the job
//! travels on the link.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::wire::{LinkFailure, Status, Target};

/// No X11, no terminal, and no prompt that nobody would see.
const OPTIONS: [&str; 3] = ["-x", "-T", "-oBatchMode=yes"];

/// What ssh says when another try would only fail the same way.
const LASTING: [&str; 9] = [
    "Host key verification failed",
    "Permission denied",
    "Too many authentication failures",
    "Could not resolve hostname",
    "No route to host",
    "Network is unreachable",
    "timed out",
    "Bad configuration option",
    "Bad owner or permissions",
];

pub(super) fn argv(
    program: &Path,
    options: &[OsString],
    host: &Target,
    command: &[OsString],
) -> Vec<OsString> {
    let destination = match &host.user {
        Some(user) => format!("{user}@{}", host.name),
        None => host.name.clone(),
    };
    let words = command.iter().map(|word| word.as_encoded_bytes());
    // Quoting fails only on a NUL, which no path holds.
    let command = shlex::bytes::try_join(words).unwrap_or_default();
    let mut argv = vec![program.into()];
    argv.extend_from_slice(options);
    argv.extend(OPTIONS.map(OsString::from));
    argv.extend([destination.into(), OsString::from_vec(command)]);
    argv
}

/// ssh exits with 255 for its own failures, among them a connection that a busy sshd dropped.
pub(super) fn may_pass(failure: &LinkFailure) -> bool {
    matches!(failure, LinkFailure::Ended { status: Status::Exited(255), said, .. }
        if !LASTING.iter().any(|words| said.contains(words)))
}
