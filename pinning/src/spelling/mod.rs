//! From the flags and variables of four launchers to one [`Request`].
//!
//! Flags beat variables. Every setting is obeyed, or refused, or named in
//! [`Resolved::without_effect`].

mod intel;
mod mapping;
mod pals;
mod rankfile;

use std::{fmt, path::PathBuf};

use crate::{CpuSet, Env, Layout, Level, Memory, Place, Policy, Request, Span, ThreadOrder};

/// The pinning flags of a command line, with their values as typed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spelling {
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
}

/// What the flags and variables mean.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolved {
    /// For each host. The caller adds what it knows: GPUs, the scheduler, the host list.
    pub request: Request,
    /// For whoever places ranks on hosts.
    pub across_hosts: AcrossHosts,

    /// One sentence for each setting that changes nothing.
    pub without_effect: Vec<String>,
}

/// What some pinning flags say about which rank runs on which host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AcrossHosts {
    /// Ranks go round the hosts: `--map-by node`, `--rank-by node`.
    pub cyclic: bool,
    /// `ppr:K:node`
    pub ranks_per_host: Option<u32>,
    /// Each host takes its own [`crate::slots`], whatever its listed count: `ppr:K:socket`.
    pub host_decides: bool,
    /// The host that launches gets no rank: `:NOLOCAL`.
    pub skip_this_host: bool,
    /// The variable, with its value, if no flag gave the mapping. A flag such as `-ppn` beats it.
    pub mapping_variable: Option<String>,
    /// The host of each rank, from a rank file. `+nK` stands for the job's host number K.
    pub hosts_by_rank: Option<Vec<String>>,
}

/// A setting that cannot be obeyed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting}: {cause}")]
pub struct SpellingError {
    /// The flag or variable, with its value.
    pub setting: String,
    /// What is wrong with it.
    pub cause: String,
}

/// A flag or variable with its value.
#[derive(Clone)]
struct Setting {
    written: String,
    value: String,
}

impl Setting {
    fn flag(name: &str, value: Option<impl fmt::Display>) -> Option<Self> {
        let value = value?.to_string();
        Some(Self {
            written: format!("{name} {value}"),
            value: value.trim().into(),
        })
    }

    /// The first of `names` that is set and not empty.
    fn variable(names: &[&str], env: Env) -> Option<Self> {
        names.iter().find_map(|name| {
            let value = env(name)?.trim().to_owned();
            (!value.is_empty()).then(|| Self {
                written: format!("{name}={value}"),
                value,
            })
        })
    }

    /// No variable's name starts with a dash.
    fn is_flag(&self) -> bool {
        self.written.starts_with('-')
    }

    fn loses_to(&self, winner: &Self, out: &mut Resolved) {
        out.without_effect.push(format!(
            "{} has no effect, because {} decides",
            self.written, winner.written
        ));
    }

    fn error(&self, cause: impl fmt::Display) -> SpellingError {
        SpellingError {
            setting: self.written.clone(),
            cause: cause.to_string(),
        }
    }

    fn expected(&self, word: &str, forms: &str) -> SpellingError {
        self.error(format!("'{word}' is not one of {forms}"))
    }

    fn count(&self, text: &str) -> Result<u32, SpellingError> {
        let count = text.trim().parse().ok().filter(|&count| count > 0);
        count.ok_or_else(|| self.error(format!("'{text}' is not a positive number")))
    }

    fn set(&self, text: &str) -> Result<CpuSet, SpellingError> {
        text.parse().map_err(|error| self.error(error))
    }

    /// Hexadecimal masks between commas.
    fn masks(&self, text: &str) -> Result<Vec<CpuSet>, SpellingError> {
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
    /// A flag had a say in the binding.
    by_flag: bool,
}

impl Choice {
    fn new<'a>(policy: Policy, settings: impl IntoIterator<Item = Option<&'a Setting>>) -> Self {
        let settings: Vec<_> = settings.into_iter().flatten().collect();
        let written: Vec<_> = settings.iter().map(|it| it.written.as_str()).collect();
        Self {
            policy,
            origin: written.join(" "),
            by_flag: settings.iter().any(|setting| setting.is_flag()),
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

impl Spelling {
    /// Whether [`resolve`](Self::resolve) obeys this variable of Open MPI's.
    pub fn obeys_parameter(variable: &str) -> bool {
        mapping::VARIABLES
            .iter()
            .any(|names| names.contains(&variable))
    }

    /// Reads the flags, and the variables in `env`. It opens the rank file, if one is named.
    pub fn resolve(&self, env: Env) -> Result<Resolved, SpellingError> {
        let mut out = Resolved::default();
        let is_on = |names| {
            Setting::variable(names, env).map_or(Ok(false), |setting| intel::switch(&setting))
        };
        out.request.count_threads = self.use_hwthread_cpus || is_on(mapping::THREAD_VARIABLES)?;
        out.request.oversubscribe = is_on(mapping::OVERSUBSCRIBE_VARIABLES)?;
        out.request.describe = is_on(mapping::REPORT_VARIABLES)?;
        let flag_or = |name, value: &Option<String>, variables| {
            Setting::flag(name, value.as_ref()).or_else(|| Setting::variable(variables, env))
        };
        let binding = Setting::flag("-binding", self.binding.as_ref());
        // Before Intel gave `-binding` its parameters, it was Hydra's name for `-bind-to`.
        let (binding, old_bind) = match binding {
            Some(old) if !old.value.contains('=') && self.bind_to.is_none() => (None, Some(old)),
            binding => (binding, None),
        };
        let bind =
            old_bind.or_else(|| flag_or("--bind-to", &self.bind_to, mapping::BIND_VARIABLES));
        let cpu_bind = flag_or("--cpu-bind", &self.cpu_bind, &["PALS_CPU_BIND"]);
        let mut depth = Setting::flag("--depth", self.depth);
        let mut width = Setting::flag("--cpus-per-proc", self.cpus_per_proc);
        if self.bind_to.is_some() && width.is_none() {
            width = depth.take();
        }
        let depth = depth.or_else(|| Setting::variable(&["PALS_DEPTH"], env));
        let mapping = mapping::Settings {
            hydra: bind
                .as_ref()
                .is_some_and(|bind| bind.written.starts_with("HYDRA_")),
            bind,
            map: flag_or("--map-by", &self.map_by, mapping::MAP_VARIABLES),
            rank: Setting::flag("--rank-by", self.rank_by.as_ref()),
            cpu_set: flag_or("--cpu-set", &self.cpu_set, mapping::CPU_SET_VARIABLES),
            rankfile: Setting::flag(
                "--rankfile",
                self.rankfile.as_ref().map(|path| path.display()),
            ),
            width,
        };

        let choices = [
            mapping.choose(&mut out)?,
            pals::choose(cpu_bind, depth, &mut out)?,
            binding
                .map(|binding| intel::choose_by_flag(&binding, env, &mut out))
                .transpose()?
                .flatten(),
            intel::choose(env, &mut out)?,
        ];
        let choices = choices.into_iter().flatten();
        let (flags, variables): (Vec<_>, Vec<_>) = choices.partition(|choice| choice.by_flag);
        if let [first, second, ..] = flags.as_slice()
            && first.policy != second.policy
        {
            let cause = format!("it contradicts {}; give only one of them", first.origin);
            return Err(SpellingError {
                setting: second.origin.clone(),
                cause,
            });
        }
        let mut choices = flags.into_iter().chain(variables);
        if let Some(winner) = choices.next() {
            for loser in choices.filter(|other| other.policy != winner.policy) {
                let note = format!(
                    "{} has no effect, because {} decides",
                    loser.origin, winner.origin
                );
                out.without_effect.push(note);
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

fn memory(setting: &Setting, out: &mut Resolved) -> Result<Option<Memory>, SpellingError> {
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
