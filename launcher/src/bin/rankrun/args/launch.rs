//! The flags that say how proxies are started on other hosts.
//!
//! Each setting comes from its flag, else from Open MPI's `--mca`, else from the peers' variables.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rankrun::{Bootstrap, Launcher, PortRange};

use super::values::{self, Variables};
use super::{UsageError, environment};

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
const INTERFACES: &[&str] = &["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"];
const PORT_RANGES: &[&str] = &[
    "MPIEXEC_PORT_RANGE",
    "I_MPI_PORT_RANGE",
    "MPICH_PORT_RANGE",
    "MPIR_CVAR_PORT_RANGE",
    "MPIR_CVAR_CH3_PORT_RANGE",
];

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

impl Flags {
    pub(super) fn launcher(
        self,
        environment: &environment::Flags,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<Launcher, UsageError> {
        let words = |flag: &str, text: &str| {
            values::shell_words(text).map_err(|why| UsageError(format!("{flag}: {why}")))
        };
        let mut launcher = Launcher::default();

        // Open MPI's agent is a command, with alternatives after " : ".
        let agent = environment
            .mca(&["plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"])
            .unwrap_or_default();
        let mut agent = words("--mca", &agent)?
            .into_iter()
            .take_while(|word| word != ":");
        let program = self.launcher_exec.or(agent.next().map(PathBuf::from));
        if let Some(program) = program.or_else(|| Some(variables.first(PROGRAMS)?.1.into())) {
            launcher.program(program);
        }

        let plm = environment
            .mca(&["plm"])
            .and_then(|plm| match plm.as_str() {
                "rsh" | "ssh" | "^tm" | "^slurm" | "^lsf" => Some("ssh".to_owned()),
                "tm" => Some("pbs".to_owned()),
                "slurm" | "lsf" => Some(plm),
                _ => None,
            });
        let chosen = self
            .launcher
            .or(plm)
            .map(|name| bootstrap(&name))
            .transpose()?;
        // Slurm names itself in these variables, which is no reason to give up falling back.
        let in_slurm = variables.first(&["SLURM_JOB_ID"]).is_some();
        let by_variable = |name: &str| {
            if in_slurm && name == "slurm" {
                Ok(Bootstrap::Auto)
            } else {
                bootstrap(name)
            }
        };
        let chosen = variables
            .unless(chosen, NAMES, by_variable)?
            .unwrap_or_default();
        launcher.bootstrap(chosen).send_proxy(self.send_proxy);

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
        if let Some(name) = variables.unless(self.iface, INTERFACES, str::parse::<String>)? {
            launcher.interface(name);
        }
        if let Some(ports) = variables.unless(self.port_range, PORT_RANGES, str::parse)? {
            launcher.ports(ports);
        }

        let typed = self
            .launcher_args
            .or_else(|| environment.mca(&["plm_rsh_args", "plm_ssh_args"]));
        let arguments = match typed {
            Some(text) => words("--launcher-args", &text)?,
            None => {
                let mut arguments = Vec::new();
                for name in ARGUMENTS {
                    arguments = variables
                        .unless(None, &[name], values::shell_words)?
                        .unwrap_or_default();
                    arguments.retain(|argument| argument != SLURMS_OWN);
                    if !arguments.is_empty() {
                        break;
                    }
                }
                arguments
            }
        };
        launcher.args(agent.chain(arguments));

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
