//! What is special about ssh. The system's own is run, so that the user's configuration holds.

use crate::wire::{LinkFailure, Status};

/// No X11, no terminal, and no prompt that nobody would see.
pub(super) const OPTIONS: [&str; 3] = ["-x", "-T", "-oBatchMode=yes"];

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

/// ssh exits with 255 for its own failures, among them a connection that a busy sshd dropped.
pub(super) fn may_pass(failure: &LinkFailure) -> bool {
    matches!(failure, LinkFailure::Ended { status: Status::Exited(255), said, .. }
        if !LASTING.iter().any(|words| said.contains(words)))
}
