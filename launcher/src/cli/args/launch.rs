//! The flags that say how proxies are started on other hosts.
//!
//! Each setting comes from its flag, else from Open MPI's parameters, else from Hydra's variables,
//! else from Open MPI's parameter files.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::values;
use super::values::Variables;
use super::{UsageError, mca};
use crate::hosts::Scheduler;
use crate::{Bootstrap, Image, Launcher, PortRange};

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
const PLM: &str = "OMPI_MCA_plm";
const AGENT: &str = "OMPI_MCA_plm_rsh_agent";
/// The components of Open MPI's `plm` that use a scheduler, each with a variable that is set inside
/// that scheduler's jobs.
const SCHEDULERS: [(&str, Bootstrap, &str); 3] = [
    (
        "slurm",
        Bootstrap::Slurm,
        Scheduler::Slurm.job_id_variable(),
    ),
    ("tm", Bootstrap::Pbs, "PBS_NODEFILE"),
    ("lsf", Bootstrap::Lsf, Scheduler::Lsf.job_id_variable()),
];
const INTERFACES: &[&str] = &["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"];
const PORT_RANGES: &[&str] = &[
    "MPIEXEC_PORT_RANGE",
    "MPIEXEC_PORTRANGE",
    "I_MPI_PORT_RANGE",
    "MPICH_PORT_RANGE",
    "MPIR_CVAR_PORT_RANGE",
    "MPIR_CVAR_CH3_PORT_RANGE",
];

/// Sites raise `PALS_PING_PERIOD` so that a busy host is not lost. It never lowers the link timeout
/// below its default.
const MIN_PING_TIMEOUT: Duration = Duration::from_secs(30);

/// Launchers of Hydra's that rankrun lacks. A site may name one in every user's environment.
const UNSUPPORTED: [&str; 2] = ["pdsh", "ll"];

/// Job scripts for PALS set this launcher name to make Intel MPI use the PMI that started it. It
/// does not choose how hosts are reached.
const OUTER_PMI: &str = "pmi";

/// Slurm puts this `srun` flag into every job's [`ARGUMENTS`] and `plm_slurm_args`, whichever
/// launcher the user picks.
const SLURM_DEFAULT_ARGUMENT: &str = "--external-launcher";

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Reaching the hosts")]
pub(super) struct Flags {
    #[arg(
        short = 'r',
        long,
        visible_alias = "bootstrap",
        alias = "rsh",
        value_name = "NAME"
    )]
    #[arg(help = launcher_help())]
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
    /// The interface to which hosts connect back, under a scheduler [default: all at once]; also rank 0's, with --torch or --jax
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// The ports to which they may connect back, and rank 0's with --torch or --jax
    #[arg(long, value_name = "LOW:HIGH")]
    port_range: Option<PortRange>,
    /// How many hosts link to each host of the tree [default: 32]
    #[arg(long, visible_alias = "branch-count", value_name = "N", value_parser = values::count)]
    fan_out: Option<u32>,
    /// How long a host may take to start [default: 60]
    #[arg(long, alias = "spawn-timeout", value_name = "SECONDS", value_parser = timeout_seconds)]
    start_timeout: Option<Duration>,
    /// How long a host may stay silent before it counts as lost [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = timeout_seconds)]
    link_timeout: Option<Duration>,
}

fn launcher_help() -> String {
    let names = Bootstrap::names().join(", ");
    format!(
        "How to start on other hosts: one of {names} [default: auto, which is the scheduler's way, else ssh]"
    )
}

fn timeout_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(values::seconds(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("give more than 0 seconds")
}

fn bootstrap(name: &str) -> Result<Bootstrap, UsageError> {
    name.parse().map_err(|error| UsageError(format!("{error}")))
}

/// A launcher, its program and that program's arguments, as one source gives them.
#[derive(Default)]
struct LauncherChoice {
    bootstrap: Option<Bootstrap>,
    program: Option<PathBuf>,
    arguments: Vec<OsString>,
}

impl LauncherChoice {
    /// `typed` is the launcher that a flag chose. Open MPI has arguments for ssh and for srun, and
    /// only those for the launcher in use are taken.
    fn from_open_mpi(
        variables: &Variables,
        typed: Option<Bootstrap>,
        notices: &mut Vec<String>,
    ) -> Result<Self, UsageError> {
        let words = |name| {
            let words = variables.flag_or(None, &[name], values::shell_words)?;
            Ok::<Vec<OsString>, UsageError>(words.into_iter().flatten().map(Into::into).collect())
        };
        let (mut agent, mut plm) = (words(AGENT)?, words(PLM)?);
        let (for_ssh, mut for_srun) = (
            words("OMPI_MCA_plm_rsh_args")?,
            words("OMPI_MCA_plm_slurm_args")?,
        );
        for_srun.retain(|argument| argument != SLURM_DEFAULT_ARGUMENT);

        // Slurm sets Hydra's launcher variable to `slurm` in every job, so that value is not the
        // user's choice.
        let by_hydra = variables.flag_or(None, NAMES, bootstrap).ok().flatten();
        let by_hydra = by_hydra.filter(|launcher| *launcher != Bootstrap::Slurm);
        let hydra_decides = by_hydra.is_some() || variables.first(PROGRAMS).is_some();
        if hydra_decides && variables.is_from_file(PLM) {
            plm.clear();
        }
        let plm = plm.join("".as_ref()).to_string_lossy().into_owned();
        let allows = |component: &str| mca::allows(&plm, component);
        let scheduler = |is_meant: &dyn Fn(&str, &str) -> bool| {
            let mut all = SCHEDULERS.into_iter();
            all.find_map(|(component, launcher, job)| is_meant(component, job).then_some(launcher))
        };
        let named = scheduler(&|component, _| plm == component);
        let usable = scheduler(&|component, job| allows(component) && variables.get(job).is_some());
        // As in Open MPI, a default agent does not displace the scheduler's launcher.
        let is_displaced = hydra_decides || (usable.is_some() && typed.is_none());
        if named.is_some() || (is_displaced && variables.is_from_file(AGENT)) {
            agent.clear();
        }

        // The agent is a command, with alternatives after " : ".
        let mut agent = agent.into_iter().take_while(|word| word != ":");
        let mut choice = Self {
            bootstrap: named,
            program: agent.next().map(PathBuf::from),
            arguments: agent.collect(),
        };
        if choice.program.is_some() {
            // Any agent but ssh is called as `AGENT HOST COMMAND`.
            choice.bootstrap = choice.selected().or(Some(Bootstrap::Rsh));
        } else if !plm.is_empty() && named.or(usable).is_none() {
            if allows("rsh") || allows("ssh") {
                choice.bootstrap = Some(Bootstrap::Ssh);
            } else {
                let label = variables.label(PLM);
                notices.push(format!(
                    "{label} has no effect: rankrun has no launcher {plm}"
                ));
            }
        }
        choice
            .arguments
            .extend(match typed.or(choice.bootstrap).or(by_hydra).or(usable) {
                Some(Bootstrap::Slurm) => for_srun,
                Some(other) if other == Bootstrap::Lsf || other.is_container() => Vec::new(),
                // TM takes no arguments, so under PBS they serve the fall-back to ssh.
                _ => for_ssh,
            });
        Ok(choice)
    }

    fn from_hydra(
        variables: &Variables,
        is_overridden: bool,
        notices: &mut Vec<String>,
    ) -> Result<Self, UsageError> {
        if let Some((name, value)) = variables.first(NAMES)
            && (value == OUTER_PMI || UNSUPPORTED.iter().any(|lacking| value == *lacking))
        {
            if !is_overridden && value != OUTER_PMI {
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
                    .flag_or(None, &[name], values::shell_words)?
                    .unwrap_or_default();
                arguments.retain(|argument| argument != SLURM_DEFAULT_ARGUMENT);
            }
        }
        let bootstrap = match variables.flag_or(None, NAMES, bootstrap) {
            Err(_) if is_overridden => return Ok(Self::default()),
            bootstrap => bootstrap?,
        };
        Ok(Self {
            bootstrap,
            program: variables.first(PROGRAMS).map(|(_, program)| program.into()),
            arguments: arguments.into_iter().map(Into::into).collect(),
        })
    }

    /// The launcher that this source selects, by name or by its program's file name.
    fn selected(&self) -> Option<Bootstrap> {
        let by_program = || self.program.as_ref()?.file_name()?.to_str()?.parse().ok();
        self.bootstrap.or_else(by_program)
    }

    /// Fills unset fields from a source of lower precedence, unless that source selects another
    /// launcher.
    fn or(self, weaker: Self) -> Self {
        if self
            .selected()
            .zip(weaker.selected())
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
    fn arguments(&self) -> Result<Vec<String>, UsageError> {
        let words = values::shell_words(self.launcher_args.as_deref().unwrap_or_default());
        words.map_err(|why| UsageError(format!("--launcher-args: {why}")))
    }

    /// The image `name`, run as these flags say. No variable counts, since a site sets those for its
    /// real hosts.
    pub(super) fn image(&self, name: String) -> Result<Image, UsageError> {
        let mut image = Image::new(name);
        image.run_args(self.arguments()?);
        match self.launcher.as_deref().map(str::parse) {
            None | Some(Ok(Bootstrap::Auto)) => {}
            Some(Ok(kind @ (Bootstrap::Docker | Bootstrap::Podman))) => {
                image.runtime(kind.program());
            }
            Some(_) => {
                return Err(UsageError(
                    "with --image, --launcher is docker or podman".into(),
                ));
            }
        }
        if let Some(program) = &self.launcher_exec {
            image.runtime(program);
        }
        Ok(image)
    }

    pub(super) fn launcher(
        self,
        has_framework: bool,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<Launcher, UsageError> {
        let arguments = self.arguments()?;
        // Intel's `-r` takes a remote shell's path too.
        let mut name = self.launcher;
        let shell = name.take_if(|name| name.contains('/')).map(PathBuf::from);
        let names_a_shell = shell.is_some();
        let mut typed = LauncherChoice {
            bootstrap: name.as_deref().map(bootstrap).transpose()?,
            program: self.launcher_exec.or(shell),
            arguments: arguments.into_iter().map(Into::into).collect(),
        };
        if names_a_shell {
            typed.bootstrap = typed.selected().or(Some(Bootstrap::Ssh));
        }
        let open_mpi = LauncherChoice::from_open_mpi(variables, typed.selected(), notices)?;
        let stronger = typed.or(open_mpi);
        let is_named = stronger.bootstrap.is_some();
        let choice = stronger.or(LauncherChoice::from_hydra(variables, is_named, notices)?);
        let in_slurm = variables.get(Scheduler::Slurm.job_id_variable()).is_some();
        let chosen = match choice.bootstrap {
            // Slurm sets Hydra's variables itself, so that value must not disable the fallback to
            // ssh.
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
            Bootstrap::Auto => (SCHEDULERS.map(|(.., job)| job).into_iter())
                .chain(["PE_HOSTFILE"])
                .any(|job| variables.get(job).is_some()),
            chosen => chosen.is_scheduler(),
        };
        for (flag, is_given) in [
            ("-iface", self.iface.is_some()),
            ("--port-range", self.port_range.is_some()),
        ] {
            if is_given && !connects_back && !has_framework {
                notices.push(format!(
                    "{flag} has no effect: only under a scheduler does rankrun open a port"
                ));
            }
        }
        // Only the flag requires the interface to exist: a site-wide variable also applies to hosts
        // that lack it, and to jobs that need none.
        let must_exist = self.iface.is_some() && connects_back;
        let interface = variables.flag_or(self.iface, INTERFACES, str::parse::<String>)?;
        let ports = variables.flag_or(self.port_range, PORT_RANGES, str::parse)?;
        let (oob_interface, oob_ports) = oob_settings(variables, connects_back, notices);
        if let Some(name) = interface.or(oob_interface) {
            launcher.interface(name);
        }
        if must_exist && let Err(error) = launcher.check_interface() {
            return Err(UsageError(format!("-iface: {error}")));
        }
        if let Some(ports) = ports.or(oob_ports) {
            launcher.ports(ports);
        }

        if let Some(path) = self.proxy {
            launcher.proxy(path);
        }
        if let Some(fan_out) = fan_out(self.fan_out, variables)? {
            launcher.fan_out(fan_out);
        }
        let names = ["I_MPI_JOB_STARTUP_TIMEOUT"];
        let time = variables.flag_or(self.start_timeout, &names, timeout_seconds)?;
        // Open MPI's default is 0.
        let names = ["OMPI_MCA_orte_startup_timeout", "PALS_RPC_TIMEOUT"];
        let time = variables.flag_or(time, &names, values::seconds)?;
        if let Some(time) = time.filter(|time| !time.is_zero()) {
            launcher.start_timeout(time);
        }
        let period = |text: &str| values::seconds(text).map(|time| time.max(MIN_PING_TIMEOUT));
        if let Some(time) = variables.flag_or(self.link_timeout, &["PALS_PING_PERIOD"], period)? {
            launcher.link_timeout(time);
        }
        Ok(launcher)
    }
}

/// The fan-out from the flag, else from Open MPI's parameters, else from PALS's or Intel's
/// variable, else from Open MPI's parameter files.
fn fan_out(flag: Option<u32>, variables: &Variables) -> Result<Option<u32>, UsageError> {
    const FLAT: &str = "OMPI_MCA_plm_rsh_no_tree_spawn";
    const RADIX: &str = "OMPI_MCA_routed_radix";
    let is_flat = variables.flag_or(None, &[FLAT], values::boolean)? == Some(true);
    let chosen = variables.flag_or(
        flag.or(is_flat.then_some(u32::MAX)),
        &[RADIX],
        values::count,
    )?;
    let is_from_file = flag.is_none() && variables.is_from_file(if is_flat { FLAT } else { RADIX });
    if chosen.is_some() && !is_from_file {
        return Ok(chosen);
    }
    // These ask for the launcher's own choice.
    let is_default = |text: &str| ["0", "-1"].contains(&text);
    let count = |text: &str| (!is_default(text)).then(|| values::count(text)).transpose();
    Ok(variables
        .flag_or(None, &["PALS_FANOUT", "I_MPI_HYDRA_BRANCH_COUNT"], count)?
        .flatten()
        .or(chosen))
}

/// The interface and ports that Open MPI's daemons would use to connect back.
fn oob_settings(
    variables: &Variables,
    connects_back: bool,
    notices: &mut Vec<String>,
) -> (Option<String>, Option<PortRange>) {
    if !connects_back {
        // rankrun opens no port, which satisfies any restriction on its connections.
        variables.parameters.accept("oob");
        return (None, None);
    }
    let mut read = |name, is_usable: fn(&str) -> bool, wanted| {
        let (label, value) = variables.first(&[name])?;
        let value = value.to_string_lossy().into_owned();
        if !is_usable(&value) {
            notices.push(format!("{label} has no effect: rankrun takes {wanted}"));
            return None;
        }
        Some(value)
    };
    fn ports(text: &str) -> Option<PortRange> {
        // Open MPI's comma separates ranges.
        text.parse().ok().filter(|_| !text.contains(','))
    }
    let interface = read(
        "OMPI_MCA_oob_tcp_if_include",
        |text| !text.contains([',', '/']),
        "one interface's name",
    );
    let range = read(
        "OMPI_MCA_oob_tcp_dynamic_ipv4_ports",
        |text| ports(text).is_some(),
        "one range of ports",
    );
    (interface, range.as_deref().and_then(ports))
}
