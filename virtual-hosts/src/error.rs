//! Why virtual hosts cannot be made or used, and what to do about it.

use serde::{Deserialize, Serialize};

use crate::{Fault, MAX_VIRTUAL_HOSTS};

/// Why virtual hosts cannot be made or used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum VirtualHostsError {
    /// There are no hosts, or too many.
    #[error("the number of virtual hosts must be from 1 to {MAX_VIRTUAL_HOSTS}")]
    Count,
    /// A name is repeated, or is no host name.
    #[error(
        "{0:?} cannot name a virtual host; give each its own name, of up to 64 letters, digits, dots and hyphens"
    )]
    BadName(String),
    /// This machine does not allow the namespaces.
    #[error("cannot make virtual hosts: {0}")]
    Denied(Denial),
    /// An image was given, but there is nothing to run it with.
    #[error(
        "--image needs Docker or Podman, and neither is on PATH; install one, or leave --image out"
    )]
    NoRuntime,
    /// The image is not on this machine.
    #[error("{runtime} has no image {image}; pull or build it first")]
    NoImage {
        /// The name of the runtime's program.
        runtime: String,
        /// The name of the image.
        image: String,
    },
    /// Nothing passes between the containers, as with root's Podman under Docker's firewall rules.
    #[error(
        "the containers cannot reach each other, because this machine's firewall drops what a bridge forwards. Let it pass, as with `sudo iptables -I FORWARD -s 10.76.0.0/14 -d 10.76.0.0/14 -j ACCEPT`, or leave --image out"
    )]
    Firewall,
    /// The working directory is `/`, which cannot be mounted in a container.
    #[error(
        "--image mounts the working directory, which cannot be /; start in your project's directory"
    )]
    RootDirectory,
    /// Anything else failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was to be done.
        action: String,
        /// What the system or a helper process said.
        cause: String,
    },
    /// No host has this name.
    #[error("there is no virtual host {name:?}, only {known}")]
    NoSuchHost {
        /// The name that was given.
        name: String,
        /// The names that there are, in brief.
        known: String,
    },
    /// The host has a fault that rules out what was asked.
    #[error("{host} has been {}", fault.participle())]
    Faulty {
        /// Its name.
        host: String,
        /// Its fault.
        fault: Fault,
    },
    /// A fault was asked of a job or pool that has no virtual hosts, or not yet, or no longer.
    #[error("there are no running virtual hosts to give a fault")]
    NotRunning,
}

impl VirtualHostsError {
    /// The failure of `action` with `error`.
    pub fn system(action: impl Into<String>, error: &std::io::Error) -> Self {
        Self::System {
            action: action.into(),
            cause: rankrun_process::describe(error),
        }
    }
}

/// What keeps this user from making namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// Ubuntu's default since 24.04.
    #[error(
        "AppArmor denies unprivileged user namespaces on this machine. Allow them with `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`, give rankrun an AppArmor profile with the rule `userns,`, or use containers with --image"
    )]
    AppArmor,
    /// A setting of older Debian kernels, and of hardened ones.
    #[error(
        "this machine has turned unprivileged user namespaces off. Turn them on with `sudo sysctl kernel.unprivileged_userns_clone=1`, or use containers with --image"
    )]
    TurnedOff,
    /// A limit on the number of namespaces.
    #[error(
        "the limit on namespaces is reached ({setting} is {value}). Raise it with `sudo sysctl {setting}=15000`, or use containers with --image"
    )]
    Limit {
        /// The name of the lowest limit, such as `user.max_user_namespaces`.
        setting: String,
        /// Its value.
        value: u64,
    },
    /// A seccomp filter, as Docker has by default.
    #[error(
        "a seccomp filter denies namespaces here, as Docker's does by default. Start this container with {CONTAINER_OPTIONS}, or run rankrun outside it"
    )]
    Seccomp,
    /// The kernel mounts a new `/proc` or `/sys` only for a user who can see all of the old one.
    #[error(
        "this container hides parts of /proc or /sys, so the hosts cannot have their own. Start it with {CONTAINER_OPTIONS}, or run rankrun outside it"
    )]
    MaskedPaths,
    /// None of the known settings explains it.
    #[error(
        "this machine does not permit this user to {0}. Ask its administrator to allow unprivileged user namespaces, or use containers with --image"
    )]
    Other(String),
}

const CONTAINER_OPTIONS: &str = "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`";
