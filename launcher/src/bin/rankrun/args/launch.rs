//! The flags that say how proxies are started on other hosts.
//!
//! Each setting comes from its flag, else from Open MPI's parameters, else from Hydra's variables.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rankrun::{Bootstrap, Launcher, PortRange};

use super::UsageError;
use super::values::{self, Variables};

const NAMES: &[&str] = &["HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP", "HYDRA_BOOTSTRAP"];
const PROGRAMS: &[&str] = &[
    "HYDRA_LAUNCHER_EXEC",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC",
    "HYDRA_BOOTSTRAP_EXEC",
];
const ARGUMENTS: &[&str] = &[
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
];
const PLMS: &[&str] = &["OMPI_MCA_plm", "PRTE_MCA_plm"];
const AGENTS: &[&str] = &[
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_plm_ssh_agent",
    "OMPI_MCA_orte_rsh_agent",
    "PRTE_MCA_plm_ssh_agent",
];
const AGENT_ARGUMENTS: &[&str] = &[
    "OMPI_MCA_plm_rsh_args",
    "OMPI_MCA_plm_ssh_args",
    "PRTE_MCA_plm_ssh_args",
];
const INTERFACES: &[&str] = &["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"];
const PORT_RANGES: &[&str] = &[
    "MPIEXEC_PORT_RANGE",
    "I_MPI_PORT_RANGE",
    "MPICH_PORT_RANGE",
    "MPIR_CVAR_PORT_RANGE",
    "MPIR_CVAR_CH3_PORT_RANGE",
];

/// Launchers of Hydra's that rankrun lacks. A site may name one in every user's environment.
const LACKING: [&str; 2] = ["pdsh", "ll"];

/// Slurm puts this `srun` flag into every job's [`ARGUMENTS`], whichever launcher the user picks.
const SLURMS_OWN: &str = "--external-launcher";

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Reaching the hosts")]
pub(super) struct Flags {
    /// How to start on other hosts: one of ssh, rsh, fork, pbs, slurm, sge, lsf, docker, podman and kubectl [default: the scheduler's way, else ssh]
    #[arg(
        short = 'r',
        long,
        visible_alias = "bootstrap",
        alias = "rsh",
        value_name = "NAME"
    )]
    launcher: Option<String>,
    /// The program to run for that, in place of the usual one
    #[arg(long, visible_alias = "bootstrap-exec", value_name = "PATH")]
    launcher_exec: Option<PathBuf>,
    /// More arguments for that program, quoted as in a shell
    #[arg(long, visible_alias = "bootstrap-exec-args", value_name = "ARGS")]
    launcher_args: Option<String>,
    /// Where rankrun is on the other hosts [default: the same path as here]
    #[arg(long, value_name = "PATH")]
    proxy: Option<PathBuf>,
    /// Send rankrun to hosts that lack this build of it
    #[arg(long)]
    send_proxy: bool,
    /// The interface to which hosts connect back, under PBS and Slurm [default: all at once]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// The ports to which they may connect back
    #[arg(long, value_name = "LOW:HIGH")]
    port_range: Option<PortRange>,
    /// How many hosts each host starts [default: 32]
    #[arg(long, visible_alias = "branch-count", value_name = "N", value_parser = values::count)]
    fan_out: Option<u32>,
    /// How long a host may take to start [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = patience)]
    start_timeout: Option<Duration>,
    /// How long a host may stay silent before it counts as lost [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = patience)]
    link_timeout: Option<Duration>,
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    Some(values::seconds(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("give more than 0 seconds")
}

fn bootstrap(name: &str) -> Result<Bootstrap, UsageError> {
    name.parse().map_err(|error| UsageError(format!("{error}")))
}

/// A launcher, its program and that program's arguments, as one source gives them.
#[derive(Default)]
struct Choice {
    bootstrap: Option<Bootstrap>,
    program: Option<PathBuf>,
    arguments: Vec<OsString>,
}

impl Choice {
    fn from_open_mpi(variables: &Variables) -> Result<Self, UsageError> {
        let words = |names| {
            variables
                .unless(None, names, values::shell_words)
                .map(Option::unwrap_or_default)
        };
        // The agent is a command, with alternatives after " : ".
        let mut agent = words(AGENTS)?.into_iter().take_while(|word| word != ":");
        let mut choice = Self {
            bootstrap: None,
            program: agent.next().map(PathBuf::from),
            arguments: agent
                .chain(words(AGENT_ARGUMENTS)?)
                .map(Into::into)
                .collect(),
        };
        let plm = variables.first(PLMS).unwrap_or_default().1;
        choice.bootstrap = match plm.to_str() {
            Some("tm") => Some(Bootstrap::Pbs),
            Some("slurm") => Some(Bootstrap::Slurm),
            Some("lsf") => Some(Bootstrap::Lsf),
            // Any agent but ssh is called as `AGENT HOST COMMAND`.
            _ if choice.program.is_some() => choice.meant().or(Some(Bootstrap::Rsh)),
            Some("rsh" | "ssh" | "^tm" | "^slurm" | "^lsf") => Some(Bootstrap::Ssh),
            _ => None,
        };
        Ok(choice)
    }

    fn from_hydra(
        variables: &Variables,
        is_overridden: bool,
        notices: &mut Vec<String>,
    ) -> Result<Self, UsageError> {
        if let Some((name, value)) = variables.first(NAMES)
            && LACKING.iter().any(|lacking| value == *lacking)
        {
            if !is_overridden {
                notices.push(format!(
                    "{name}={} has no effect: rankrun has no such launcher",
                    value.display()
                ));
            }
            return Ok(Self::default());
        }
        let mut arguments = Vec::new();
        for name in ARGUMENTS {
            if arguments.is_empty() {
                arguments = variables
                    .unless(None, &[name], values::shell_words)?
                    .unwrap_or_default();
                arguments.retain(|argument| argument != SLURMS_OWN);
            }
        }
        let bootstrap = match variables.unless(None, NAMES, bootstrap) {
            Err(_) if is_overridden => return Ok(Self::default()),
            bootstrap => bootstrap?,
        };
        Ok(Self {
            bootstrap,
            program: variables.first(PROGRAMS).map(|(_, program)| program.into()),
            arguments: arguments.into_iter().map(Into::into).collect(),
        })
    }

    /// The launcher that this source means, by name or by its program's file name.
    fn meant(&self) -> Option<Bootstrap> {
        let by_program = || self.program.as_ref()?.file_name()?.to_str()?.parse().ok();
        self.bootstrap.or_else(by_program)
    }

    /// Fills the gaps from a weaker source, unless that describes another launcher.
    fn or(self, weaker: Self) -> Self {
        if self
            .meant()
            .zip(weaker.meant())
            .is_some_and(|(ours, theirs)| ours != theirs)
        {
            return self;
        }
        Self {
            bootstrap: self.bootstrap.or(weaker.bootstrap),
            program: self.program.or(weaker.program),
            arguments: if self.arguments.is_empty() {
                weaker.arguments
            } else {
                self.arguments
            },
        }
    }
}

impl Flags {
    pub(super) fn launcher(
        self,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<Launcher, UsageError> {
        let arguments = values::shell_words(&self.launcher_args.unwrap_or_default());
        let arguments = arguments.map_err(|why| UsageError(format!("--launcher-args: {why}")))?;
        // Intel's `-r` takes a remote shell's path too.
        let mut name = self.launcher;
        let shell = name.take_if(|name| name.contains('/')).map(PathBuf::from);
        let names_a_shell = shell.is_some();
        let mut typed = Choice {
            bootstrap: name.as_deref().map(bootstrap).transpose()?,
            program: self.launcher_exec.or(shell),
            arguments: arguments.into_iter().map(Into::into).collect(),
        };
        if names_a_shell {
            typed.bootstrap = typed.meant().or(Some(Bootstrap::Ssh));
        }
        let stronger = typed.or(Choice::from_open_mpi(variables)?);
        let is_named = stronger.bootstrap.is_some();
        let choice = stronger.or(Choice::from_hydra(variables, is_named, notices)?);
        let in_slurm = variables.first(&["SLURM_JOB_ID"]).is_some();
        let chosen = match choice.bootstrap {
            // Slurm names itself in Hydra's variables, which is no reason to give up falling back.
            Some(Bootstrap::Slurm) if in_slurm && !is_named => Bootstrap::Auto,
            chosen => chosen.unwrap_or_default(),
        };
        let mut launcher = Launcher::default();
        launcher
            .bootstrap(chosen)
            .args(choice.arguments)
            .send_proxy(self.send_proxy);
        if let Some(program) = choice.program {
            launcher.program(program);
        }

        let connects_back = match chosen {
            Bootstrap::Auto => in_slurm || variables.first(&["PBS_NODEFILE"]).is_some(),
            chosen => matches!(chosen, Bootstrap::Pbs | Bootstrap::Slurm),
        };
        for (flag, is_given) in [
            ("-iface", self.iface.is_some()),
            ("--port-range", self.port_range.is_some()),
        ] {
            if is_given && !connects_back {
                notices.push(format!(
                    "{flag} has no effect: only under PBS and Slurm does rankrun open a port"
                ));
            }
        }
        // A site's variable also reaches hosts that lack the interface, and jobs that need none.
        let must_exist = self.iface.is_some() && connects_back;
        if let Some(name) = variables.unless(self.iface, INTERFACES, str::parse::<String>)? {
            launcher.interface(name);
        }
        if must_exist && let Err(error) = launcher.check_interface() {
            return Err(UsageError(format!("-iface: {error}")));
        }
        if let Some(ports) = variables.unless(self.port_range, PORT_RANGES, str::parse)? {
            launcher.ports(ports);
        }

        if let Some(path) = self.proxy {
            launcher.proxy(path);
        }
        if let Some(fan_out) = self.fan_out {
            launcher.fan_out(fan_out);
        }
        let names = ["I_MPI_JOB_STARTUP_TIMEOUT"];
        if let Some(time) = variables.unless(self.start_timeout, &names, patience)? {
            launcher.start_timeout(time);
        }
        if let Some(time) = self.link_timeout {
            launcher.link_timeout(time);
        }
        Ok(launcher)
    }
}
