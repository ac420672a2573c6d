//! The table of bootstraps: each one's names, its command line, and what it can do.
//!
//! The rest of this folder reads a bootstrap's [`Method`] and never matches on [`Bootstrap`].
//!
//! A remote shell sees only the proxy's path and fixed words. Everything that belongs to the job
//! travels on the link.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::str::FromStr;

use super::command::EnvChange;
use super::{Role, lsf, slurm, ssh, tm};
use crate::protocol::{Bootstrap, BootstrapConfig, Host, LinkFailure, Variables};

/// A program and its arguments.
pub(super) type Argv = Vec<OsString>;

/// Every bootstrap, in the order in which messages list them.
const ALL: [Bootstrap; 11] = {
    use Bootstrap::*;
    [
        Auto, Ssh, Rsh, Fork, Pbs, Slurm, Sge, Lsf, Docker, Podman, Kubectl,
    ]
};

impl Bootstrap {
    pub(super) fn method(self) -> Method {
        use Start::{Batch, PerHost};
        match self {
            Self::Auto => Method {
                name: "auto",
                ..Self::Ssh.method()
            },
            Self::Ssh => Method {
                can_fan_out: true,
                takes_user: true,
                retry: ssh::retry,
                ..Method::new("ssh", "ssh", PerHost(ssh::argv))
            },
            Self::Rsh => Method {
                can_fan_out: true,
                takes_user: true,
                ..Method::new("rsh", "rsh", PerHost(rsh_argv))
            },
            Self::Fork => Method {
                can_fan_out: true,
                takes_user: true,
                ..Method::new("fork", "local", PerHost(|_, _, command| command))
            },
            Self::Pbs => Method {
                aliases: &["pbsdsh", "pbs_tmrsh", "torque"],
                passed_on_variables: Some(Variables::new),
                takes_options: false,
                fallback_wrapper: tm::attach_argv,
                ..Method::new("pbs", "TM", Batch(tm::batch_command))
            },
            Self::Slurm => Method {
                passed_on_variables: Some(slurm::passed_on),
                needs_local_task: slurm::needs_local_task,
                ..Method::new("slurm", "srun", Batch(slurm::batch_command))
            },
            Self::Sge => Method {
                passed_on_variables: Some(Variables::new),
                lingers_on_open_input: true,
                ..Method::new("sge", "qrsh", PerHost(qrsh_argv))
            },
            Self::Lsf => Method {
                passed_on_variables: Some(lsf::passed_on),
                ..Method::new("lsf", "blaunch", Batch(lsf::batch_command))
            },
            Self::Docker => Method {
                is_container: true,
                takes_user: true,
                ..Method::new("docker", "docker", PerHost(docker_argv))
            },
            Self::Podman => Method {
                name: "podman",
                program: "podman",
                ..Self::Docker.method()
            },
            Self::Kubectl => Method {
                is_container: true,
                ..Method::new("kubectl", "kubectl", PerHost(kubectl_argv))
            },
        }
    }

    /// The names by which users choose a bootstrap.
    pub fn names() -> Vec<&'static str> {
        ALL.iter().map(|kind| kind.method().name).collect()
    }

    /// Whether hosts are containers, whose images have their own environment and directory.
    pub fn is_container(self) -> bool {
        self.method().is_container
    }

    /// Whether a proxy can start others with this bootstrap. If not, the launcher starts them all.
    pub fn can_fan_out(self) -> bool {
        self.method().can_fan_out
    }

    /// Whether a scheduler starts the proxies, which then connect to each other to form the tree.
    pub fn is_scheduler(self) -> bool {
        self.method().passed_on_variables.is_some()
    }

    /// Whether its command is slow to exit unless its standard input has ended. `qrsh` waits for
    /// its input in steps of a second, and notices only between them that its task is gone.
    pub(crate) fn lingers_on_open_input(self) -> bool {
        self.method().lingers_on_open_input
    }

    /// The usual program, which is also what messages call this bootstrap.
    pub fn program(self) -> &'static str {
        self.method().program
    }
}

/// One row of the table.
pub(super) struct Method {
    /// The name that users give. They may also give `program`, or one of `aliases`.
    name: &'static str,
    program: &'static str,
    aliases: &'static [&'static str],
    pub(super) start: Start,
    can_fan_out: bool,
    is_container: bool,
    /// See [`Bootstrap::lingers_on_open_input`].
    lingers_on_open_input: bool,
    /// Whether it can log in as another user.
    pub(super) takes_user: bool,
    /// Whether its program takes the user's options. If not, they are for the fallback to ssh.
    takes_options: bool,
    /// Whether to try a failed login again, given how it failed and the options that it had.
    pub(super) retry: fn(&LinkFailure, &[OsString]) -> Retry,
    /// For a scheduler: the variables that its tasks only inherit from the launcher. The proxy
    /// needs them to tell which variables the scheduler set for its host.
    pub(super) passed_on_variables: Option<fn() -> Variables>,
    /// Whether a batch needs a task on the launcher's host, given whether it has other hosts.
    pub(super) needs_local_task: fn(bool) -> bool,
    /// A command to run the proxy under when falling back to ssh, so that the scheduler tracks it.
    pub(super) fallback_wrapper: fn() -> Option<Argv>,
}

impl Method {
    fn new(name: &'static str, program: &'static str, start: Start) -> Self {
        Self {
            name,
            program,
            aliases: &[],
            start,
            can_fan_out: false,
            is_container: false,
            lingers_on_open_input: false,
            takes_user: false,
            takes_options: true,
            retry: |_, _| Retry::No,
            passed_on_variables: None,
            needs_local_task: |_| false,
            fallback_wrapper: || None,
        }
    }
}

/// How a bootstrap starts proxies and links to them.
pub(super) enum Start {
    /// One command for each host, with the link on its standard streams. The function wraps a
    /// command line so that it runs on the host.
    PerHost(fn(&BootstrapConfig, &Host, Argv) -> Argv),
    /// One command for all hosts, whose proxies connect back over TCP.
    Batch(fn(&BatchRequest<'_>) -> BatchCommand),
}

/// What to do after a failed login.
pub(super) enum Retry {
    No,
    AfterPause,
    WithOption(OsString),
}

/// What the command of a batch has to start.
pub(super) struct BatchRequest<'a> {
    pub(super) config: &'a BootstrapConfig,
    /// The proxy's executable on the hosts.
    pub(super) proxy: &'a Path,
    /// The proxy's executable on this host.
    pub(super) own_executable: &'a Path,
    pub(super) hosts: &'a [String],
    /// The position of each of `hosts` in the allocation.
    pub(super) node_ids: Vec<Option<u32>>,
    /// The launcher's host, if it is among `hosts`.
    pub(super) local_host: Option<&'a str>,
}

impl BatchRequest<'_> {
    /// The command line of a [helper process](super::helper): the proxy's path, then the hosts.
    pub(super) fn helper_argv(&self, role: Role) -> Argv {
        let own = self.own_executable;
        let mut argv = role.argv(own.canonicalize().unwrap_or(own.into()));
        argv.push(self.proxy.into());
        argv.extend(self.hosts.iter().map(OsString::from));
        argv
    }
}

/// The command of a batch, and the changes to its environment.
pub(super) struct BatchCommand {
    pub(super) argv: Argv,
    pub(super) env: Vec<EnvChange>,
}

/// A name that is not one of a [`Bootstrap`].
#[derive(Debug, thiserror::Error)]
#[error("there is no launcher {0:?}; choose one of {names}", names = Bootstrap::names().join(", "))]
pub struct UnknownBootstrap(String);

impl FromStr for Bootstrap {
    type Err = UnknownBootstrap;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let matches = |kind: &Self| {
            let method = kind.method();
            let own = [method.name, method.program];
            let mut names = own.iter().chain(method.aliases);
            names.any(|known| known.eq_ignore_ascii_case(name))
        };
        // From the end, because `ssh` is also the program of `Auto`.
        let found = ALL.into_iter().rfind(matches);
        found.ok_or_else(|| UnknownBootstrap(name.into()))
    }
}

impl BootstrapConfig {
    /// The program, then `leading`, then the user's options, then `trailing`.
    pub(super) fn argv<'a>(
        &self,
        leading: impl IntoIterator<Item = impl Into<OsString>>,
        trailing: impl IntoIterator<Item = &'a str>,
    ) -> Argv {
        let usual = Path::new(self.kind.program());
        let mut argv = vec![self.program.as_deref().unwrap_or(usual).into()];
        argv.extend(leading.into_iter().map(Into::into));
        argv.extend(self.options.iter().cloned());
        argv.extend(trailing.into_iter().map(OsString::from));
        argv
    }

    /// The ssh that takes over from a scheduler.
    pub(super) fn fallback(&self) -> Self {
        Self {
            kind: Bootstrap::Ssh,
            options: match self.kind.method().takes_options {
                true => Vec::new(),
                false => self.options.clone(),
            },
            sends_proxy: self.sends_proxy,
            ..Self::default()
        }
    }
}

/// For [`BootstrapConfig::argv`], where nothing comes before the user's options.
pub(super) const NO_ARGS: [&str; 0] = [];

fn rsh_argv(config: &BootstrapConfig, host: &Host, command: Argv) -> Argv {
    let mut argv = config.argv(NO_ARGS, user_and_host("-l", host));
    argv.push(shell_quote(&command));
    argv
}

fn qrsh_argv(config: &BootstrapConfig, host: &Host, command: Argv) -> Argv {
    let mut argv = config.argv(["-inherit"], [&*host.name]);
    argv.push(shell_quote(&command));
    argv
}

fn docker_argv(config: &BootstrapConfig, host: &Host, command: Argv) -> Argv {
    let exec = config.argv(["exec", "-i"], user_and_host("--user", host));
    [exec, command].concat()
}

fn kubectl_argv(config: &BootstrapConfig, host: &Host, command: Argv) -> Argv {
    [config.argv(["exec", "-i"], [&*host.name, "--"]), command].concat()
}

/// `[FLAG USER] HOST`.
fn user_and_host<'a>(flag: &'a str, host: &'a Host) -> impl Iterator<Item = &'a str> {
    let user = host.user.iter().flat_map(move |user| [flag, user]);
    user.chain([&*host.name])
}

/// `command` as one argument, for a program that hands it to a remote shell.
pub(super) fn shell_quote(command: &[OsString]) -> OsString {
    let words = command.iter().map(|word| word.as_encoded_bytes());
    // Quoting fails only on a NUL, which no path holds.
    OsString::from_vec(shlex::bytes::try_join(words).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bootstrap_is_found_by_its_name_and_its_program() {
        for kind in ALL {
            assert_eq!(kind.method().name.parse::<Bootstrap>().unwrap(), kind);
        }
        for kind in ALL.into_iter().filter(|&kind| kind != Bootstrap::Auto) {
            assert_eq!(kind.program().parse::<Bootstrap>().unwrap(), kind);
        }
    }
}
