//! A step that failed inside the namespaces, and the setting of this machine that explains it.
//!
//! The kernel gives the same `EPERM` for several causes, and not always at the first step: AppArmor
//! lets the user namespace be made, and denies what follows. The owner looks for the cause, because
//! inside a user namespace the limits that show are that namespace's own.

use std::{fs, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::{Denial, VirtualHostsError};

pub(super) type StepResult<T> = Result<T, StepFailure>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StepFailure {
    step: Step,
    errno: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Step {
    MakeNamespaces,
    MapIds,
    /// Mounting `/proc` and `/sys`, or writing there.
    MountKernelFiles,
    /// A mount at this place.
    Mount(String),
    MakeInterface,
    ConfigureNetwork,
    RunInit,
}

/// Adds the step to the error of a system call.
pub(super) trait During<T> {
    fn during(self, step: Step) -> StepResult<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: Step) -> StepResult<T> {
        self.map_err(|error| StepFailure {
            step,
            // Only a closed channel has no number.
            errno: error.into().raw_os_error().unwrap_or(Errno::EPIPE as i32),
        })
    }
}

impl Step {
    fn action(&self) -> String {
        match self {
            Self::MakeNamespaces => "make namespaces".into(),
            Self::MapIds => "set up a user namespace".into(),
            Self::MountKernelFiles => "set up /proc and /sys".into(),
            Self::Mount(place) => format!("mount {place}"),
            Self::MakeInterface => "make a veth interface".into(),
            Self::ConfigureNetwork => "configure the network".into(),
            Self::RunInit => "run process 1".into(),
        }
    }
}

impl StepFailure {
    pub(super) fn explain(self) -> VirtualHostsError {
        self.explain_from(|path| fs::read_to_string(path).ok())
    }

    /// `read` gives the content of a file under `/proc`.
    fn explain_from(self, read: impl Fn(&str) -> Option<String>) -> VirtualHostsError {
        let action = format!("{} for a virtual host", self.step.action());
        if let Some(denial) = self.denial(read) {
            return VirtualHostsError::Denied(denial);
        }
        match (self.step, Errno::from_raw(self.errno)) {
            (Step::MakeInterface, Errno::EOPNOTSUPP) => VirtualHostsError::System {
                action,
                cause: "the kernel lacks the driver; load it with `sudo modprobe veth`".into(),
            },
            (_, errno) => VirtualHostsError::system(action, &errno.into()),
        }
    }

    fn denial(&self, read: impl Fn(&str) -> Option<String>) -> Option<Denial> {
        let sysctl = |name: &str| {
            let text = read(&format!("/proc/sys/{}", name.replace('.', "/")))?;
            text.trim().parse::<u64>().ok()
        };
        let has_seccomp_filter = || {
            let status = read("/proc/self/status").unwrap_or_default();
            status.lines().any(|line| line == "Seccomp:\t2")
        };
        match (&self.step, Errno::from_raw(self.errno)) {
            (Step::MakeNamespaces, Errno::ENOSPC) => {
                let settings = ["user", "net", "mnt", "pid", "ipc", "uts"]
                    .map(|kind| format!("user.max_{kind}_namespaces"));
                let limits = settings
                    .into_iter()
                    .filter_map(|setting| Some((sysctl(&setting)?, setting)));
                let (value, setting) = limits.min_by_key(|(value, _)| *value)?;
                Some(Denial::Limit { setting, value })
            }
            (Step::MountKernelFiles, Errno::EPERM | Errno::EROFS) => Some(Denial::MaskedPaths),
            // A user's own mount may fail for the permissions of its files.
            (Step::Mount(place), Errno::EACCES) if place != "/" => None,
            (step, Errno::EPERM | Errno::EACCES) => Some(match step {
                Step::MakeNamespaces if sysctl("kernel.unprivileged_userns_clone") == Some(0) => {
                    Denial::TurnedOff
                }
                Step::MakeNamespaces if has_seccomp_filter() => Denial::Seccomp,
                _ if sysctl("kernel.apparmor_restrict_unprivileged_userns") == Some(1) => {
                    Denial::AppArmor
                }
                step => Denial::Other(step.action()),
            }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(step: Step, errno: Errno, files: &[(&str, &str)]) -> String {
        let read = |path: &str| {
            let file = files.iter().find(|(name, _)| path.ends_with(name));
            file.map(|(_, text)| text.to_string())
        };
        let failure = Err::<(), _>(errno).during(step).unwrap_err();
        failure.explain_from(read).to_string()
    }

    #[test]
    fn apparmor_is_named_at_whichever_step_it_denies() {
        let ubuntu = [
            ("/apparmor_restrict_unprivileged_userns", "1\n"),
            ("/unprivileged_userns_clone", "1\n"),
            ("/status", "Seccomp:\t0\n"),
        ];
        for (step, errno) in [
            (Step::MakeNamespaces, Errno::EACCES),
            (Step::MapIds, Errno::EPERM),
            (Step::Mount("/".into()), Errno::EACCES),
        ] {
            assert!(message(step, errno, &ubuntu).contains("AppArmor denies"));
        }
        let missing = message(Step::Mount("/x".into()), Errno::ENOENT, &ubuntu);
        assert!(missing.starts_with("cannot mount /x"), "{missing}");
    }

    #[test]
    fn a_container_on_ubuntu_is_told_of_its_own_filter() {
        let files = [
            ("/apparmor_restrict_unprivileged_userns", "1\n"),
            ("/status", "NoNewPrivs:\t0\nSeccomp:\t2\n"),
        ];
        assert!(message(Step::MakeNamespaces, Errno::EPERM, &files).contains("seccomp filter"));
    }

    #[test]
    fn debians_switch_is_named() {
        let files = [("/unprivileged_userns_clone", "0\n")];
        assert!(message(Step::MakeNamespaces, Errno::EPERM, &files).contains("userns_clone=1"));
    }
}
