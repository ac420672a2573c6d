//! From the flags and variables of four launchers to one [`BindRequest`].
//!
//! Flags beat variables, and variables beat parameter files. Every setting is obeyed, or refused,
//! or named in [`Resolved::without_effect`], except a file's default that something overrides.

mod grammar;
mod host_file;
mod intel;
mod mapping;
mod pals;
mod parameters;
mod peers;
mod rankfile;

use std::{cmp::Reverse, fmt, path::PathBuf};

pub use self::{host_file::host_binding, peers::Peer};
use crate::model::{
    BindRequest, CpuSet, Env, Layout, Level, Memory, Place, Policy, Span, ThreadOrder,
};

/// The pinning flags of a command line, with their values as typed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BindOptions {
    /// `--bind-to`, of Hydra and Open MPI.
    pub bind_to: Option<String>,
    /// `--map-by`, of Hydra and Open MPI.
    pub map_by: Option<String>,
    /// `--rank-by`, of Open MPI.
    pub rank_by: Option<String>,
    /// `--cpu-set`, of Open MPI.
    pub cpu_set: Option<String>,
    /// `--use-hwthread-cpus`, of Open MPI.
    pub use_hwthread_cpus: bool,
    /// `--cpus-per-proc`, of Open MPI.
    pub cpus_per_proc: Option<u32>,
    /// `--rankfile`, of Open MPI.
    pub rankfile: Option<PathBuf>,
    /// `-binding`, of Intel MPI.
    pub binding: Option<String>,
    /// `--cpu-bind`, of PALS.
    pub cpu_bind: Option<String>,
    /// `--depth`, of PALS.
    pub depth: Option<u32>,
    /// `-membind` of Hydra, or `--mem-bind` of PALS.
    pub mem_bind: Option<String>,
    /// The job's number of ranks, if the command line gives it. Open MPI 4's defaults depend on it.
    pub ranks: Option<u32>,
}

/// Where the settings that are not flags come from.
pub trait Context {
    /// A variable's value. An MCA parameter is asked for as `OMPI_MCA_` and its name in Open MPI 4.
    fn variable(&self, name: &str) -> Option<String>;

    /// How a message refers to that setting.
    fn describe(&self, name: &str, value: &str) -> String {
        format!("{name}={value}")
    }

    /// Whether the value is a default from a parameter file.
    fn is_from_file(&self, _name: &str) -> bool {
        false
    }

    /// The launcher to imitate. It is asked for only if the launchers differ on the binding.
    fn peer(&self) -> Option<Peer> {
        None
    }
}

impl Context for Env<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self(name)
    }
}

/// Parses an on/off value as Intel MPI and Open MPI spell it, in either case.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "enable" | "enabled" | "true" | "t" | "y" => Some(true),
        "0" | "off" | "no" | "disable" | "disabled" | "false" | "f" | "n" => Some(false),
        _ => None,
    }
}

/// What the flags and variables mean.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolved {
    /// For each host. The caller adds what it knows: GPUs, the scheduler, the host list.
    pub request: BindRequest,
    /// For whoever places ranks on hosts.
    pub across_hosts: AcrossHosts,
    /// One sentence for each setting that changes nothing.
    pub without_effect: Vec<String>,
}

/// What some pinning flags say about which rank runs on which host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AcrossHosts {
    /// Ranks go round the hosts: `--map-by node`.
    pub cyclic: bool,
    /// Each entry of the host list gets one rank: `--map-by seq`.
    pub sequential: bool,
    /// The host list of `--map-by seq:file=PATH`.
    pub host_file: Option<PathBuf>,
    /// How the ranks are numbered once they are placed: `--rank-by`.
    pub rank_by: Option<RankBy>,
    /// `ppr:K:node`
    pub ranks_per_host: Option<u32>,
    /// Each host takes its own [`crate::slots`], whatever its listed count: `ppr:K:socket`.
    pub host_decides: bool,
    /// The host that launches gets no rank: `:NOLOCAL`.
    pub skip_this_host: bool,
    /// The variable, with its value, if no flag gave the count. A flag such as `-ppn` beats it.
    pub mapping_variable: Option<String>,
    /// That variable is a default in a parameter file, so other variables beat it too.
    pub mapping_is_default: bool,
    /// The host of each rank, from a rank file. `+nK` stands for the job's host number K.
    pub hosts_by_rank: Option<Vec<String>>,
}

/// How the ranks of one program are numbered, once each host has its count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankBy {
    /// All of one host's ranks, then the next host's.
    Slot,
    /// One rank of each host in turn.
    Node,
}

/// A setting that cannot be obeyed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting}: {cause}")]
pub struct BindOptionsError {
    /// The flag or variable, with its value.
    pub setting: String,
    /// What is wrong with it.
    pub cause: String,
}

/// Where a setting was made. A later one beats an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    File,
    Variable,
    Flag,
}

impl Source {
    /// Gives a notice that `loser`, which is from this source, is overridden.
    fn note_loss(self, loser: &str, winner: &str, out: &mut Resolved) {
        if self != Self::File {
            let note = format!("{loser} has no effect, because {winner} decides");
            out.without_effect.push(note);
        }
    }
}

/// A flag or variable with its value.
#[derive(Clone)]
struct Setting {
    written: String,
    value: String,
    source: Source,
}

impl Setting {
    fn flag(name: &str, value: Option<impl fmt::Display>) -> Option<Self> {
        let value = value?.to_string();
        Some(Self {
            written: format!("{name} {value}"),
            value: value.trim().into(),
            source: Source::Flag,
        })
    }

    /// The first of `names` that is set and not empty.
    fn variable(names: &[&str], env: Env) -> Option<Self> {
        names.iter().find_map(|name| Self::look_up(name, &env))
    }

    fn look_up(name: &str, context: &dyn Context) -> Option<Self> {
        let value = context.variable(name)?.trim().to_owned();
        (!value.is_empty()).then(|| Self {
            written: context.describe(name, &value),
            value,
            source: match context.is_from_file(name) {
                true => Source::File,
                false => Source::Variable,
            },
        })
    }

    fn is_flag(&self) -> bool {
        self.source == Source::Flag
    }

    fn loses_to(&self, winner: &Self, out: &mut Resolved) {
        self.source.note_loss(&self.written, &winner.written, out);
    }

    /// Records that this setting decides the ranks on each host.
    fn sets_count(&self, across: &mut AcrossHosts) {
        across.mapping_variable = (!self.is_flag()).then(|| self.written.clone());
        across.mapping_is_default = self.source == Source::File;
    }

    fn error(&self, cause: impl fmt::Display) -> BindOptionsError {
        BindOptionsError {
            setting: self.written.clone(),
            cause: cause.to_string(),
        }
    }

    fn expected(&self, word: &str, forms: &str) -> BindOptionsError {
        self.error(format!("'{word}' is not one of {forms}"))
    }

    fn count(&self, text: &str) -> Result<u32, BindOptionsError> {
        let count = text.trim().parse().ok().filter(|&count| count > 0);
        count.ok_or_else(|| self.error(format!("'{text}' is not a positive number")))
    }

    fn set(&self, text: &str) -> Result<CpuSet, BindOptionsError> {
        text.parse().map_err(|error| self.error(error))
    }

    /// Hexadecimal masks between commas.
    fn masks(&self, text: &str) -> Result<Vec<CpuSet>, BindOptionsError> {
        let mask = |text| match CpuSet::from_mask(text) {
            Ok(set) if set.is_empty() => Err(self.error(format!("the mask '{text}' is empty"))),
            parsed => parsed.map_err(|error| self.error(error)),
        };
        text.split(',').map(mask).collect()
    }
}

/// A policy, and the settings that chose it.
struct Choice {
    policy: Policy,
    origin: String,
    /// The strongest of the settings that had a say in the binding.
    source: Source,
}

impl Choice {
    fn new<'a>(policy: Policy, settings: impl IntoIterator<Item = Option<&'a Setting>>) -> Self {
        let settings: Vec<_> = settings.into_iter().flatten().collect();
        let written: Vec<_> = settings.iter().map(|it| it.written.as_str()).collect();
        Self {
            policy,
            origin: written.join(" "),
            source: settings
                .iter()
                .map(|it| it.source)
                .max()
                .unwrap_or(Source::File),
        }
    }
}

fn listed(sets: Vec<CpuSet>, wrap: bool) -> Policy {
    Policy::Listed {
        places: sets.into_iter().map(Place::Cpus).collect(),
        wrap,
    }
}

/// `count` hardware threads a rank.
fn threads(count: u32, order: ThreadOrder) -> Layout {
    Layout {
        threads: order,
        ..Layout::new(Span {
            level: Level::Thread,
            count,
        })
    }
}

impl BindOptions {
    /// Reads the flags, and the variables in `env`. It opens the rank file, if one is named.
    pub fn resolve(&self, env: Env) -> Result<Resolved, BindOptionsError> {
        self.resolve_in(&env)
    }

    /// As [`resolve`](Self::resolve), for a caller that has more than an environment.
    pub fn resolve_in(&self, context: &dyn Context) -> Result<Resolved, BindOptionsError> {
        let env: Env = &|name| context.variable(name);
        let mut out = Resolved::default();
        let parameters = parameters::read(context, &mut out)?;
        out.request.count_threads |= self.use_hwthread_cpus;
        let flag = |name, value: &Option<String>| Setting::flag(name, value.as_ref());
        let flag_or =
            |name, value, variables| flag(name, value).or(Setting::variable(variables, env));
        let binding = Setting::flag("-binding", self.binding.as_ref());
        // Before Intel gave `-binding` its parameters, it was Hydra's name for `-bind-to`.
        let (binding, old_bind) = match binding {
            Some(old) if !old.value.contains('=') && self.bind_to.is_none() => (None, Some(old)),
            binding => (binding, None),
        };
        let bind = old_bind
            .or(flag("--bind-to", &self.bind_to))
            .or(parameters.bind);
        let cpu_bind = flag_or("--cpu-bind", &self.cpu_bind, &["PALS_CPU_BIND"]);
        let mut depth = Setting::flag("--depth", self.depth);
        let mut width = Setting::flag("--cpus-per-proc", self.cpus_per_proc);
        if self.bind_to.is_some() && width.is_none() {
            width = depth.take();
        }
        let depth = depth.or_else(|| Setting::variable(&["PALS_DEPTH"], env));
        let mapping = mapping::MappingSettings {
            hydra: bind
                .as_ref()
                .is_some_and(|bind| bind.written.starts_with("HYDRA_")),
            bind,
            map: flag("--map-by", &self.map_by).or(parameters.map),
            rank: flag("--rank-by", &self.rank_by).or(parameters.rank),
            cpu_set: flag("--cpu-set", &self.cpu_set).or(parameters.cpu_set),
            rankfile: Setting::flag(
                "--rankfile",
                self.rankfile.as_ref().map(|path| path.display()),
            )
            .or(parameters.rankfile),
            rankfile_path: self.rankfile.clone(),
            width: width.or(parameters.width),
            few_ranks: self.ranks.is_some_and(|ranks| ranks <= 2),
            ..parameters
        };

        let choices = [
            mapping.choose(&|| context.peer(), &mut out)?,
            pals::choose(cpu_bind, depth, &mut out)?,
            binding
                .map(|binding| intel::choose_by_flag(&binding, env, &mut out))
                .transpose()?
                .flatten(),
            intel::choose(env, &mut out)?,
        ];
        let mut choices: Vec<_> = choices.into_iter().flatten().collect();
        choices.sort_by_key(|choice| Reverse(choice.source));
        if let [first, second, ..] = choices.as_slice()
            && second.source == Source::Flag
            && first.policy != second.policy
        {
            let cause = format!("it contradicts {}; give only one of them", first.origin);
            return Err(BindOptionsError {
                setting: second.origin.clone(),
                cause,
            });
        }
        let mut choices = choices.into_iter();
        if let Some(winner) = choices.next() {
            for loser in choices.filter(|other| other.policy != winner.policy) {
                loser
                    .source
                    .note_loss(&loser.origin, &winner.origin, &mut out);
            }
            (out.request.policy, out.request.origin) = (winner.policy, Some(winner.origin));
        }

        if let Some(setting) = flag_or(
            "--mem-bind",
            &self.mem_bind,
            &["HYDRA_MEMBIND", "PALS_MEM_BIND"],
        ) {
            out.request.memory = memory(&setting, &mut out)?;
        }
        Ok(out)
    }
}

fn memory(setting: &Setting, out: &mut Resolved) -> Result<Option<Memory>, BindOptionsError> {
    let value = pals::without_verbose(setting, out);
    Ok(Some(match value.split_once(':').unwrap_or((&value, "")) {
        ("none" | "", "") => return Ok(None),
        ("local", "") => Memory::Local,
        ("firsttouch", "") => Memory::FirstTouch,
        ("interleave", "") => Memory::Interleave(None),
        ("interleave", nodes) => Memory::Interleave(Some(setting.set(nodes)?)),
        ("bind", nodes) => Memory::Bind(vec![setting.set(nodes)?]),
        ("list", sets) => Memory::Bind(pals::sets(setting, sets)?),
        ("mask", masks) => Memory::Bind(setting.masks(masks)?),
        ("nexttouch" | "replicate", _) => return Err(setting.error("Linux has no such policy")),
        _ => {
            let forms = "none, local, firsttouch, bind:NODES, interleave[:NODES], list:…, mask:…";
            return Err(setting.expected(&value, forms));
        }
    }))
}
