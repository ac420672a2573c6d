//! The one place where a rank's environment is put together. Other modules only supply variables.
//!
//! The steps are numbered in the code below, and a later one overrides an earlier one:
//!
//! | Step | Variables | Supplied by | Computed once per |
//! |---|---|---|---|
//! | 1 | unbuffered output for gfortran and Python | this file | filter |
//! | 2 | fallbacks, such as `HOME` under `-genvnone` | the launcher | filter |
//! | 3 | the host's own, such as `HOSTNAME` | this process | filter |
//! | 4 | the caller's that pass the filter | the launcher | filter |
//! | 5 | the scheduler's for this host | [`scheduler`] | filter |
//! | 6 | those of an enclosing launch are removed | this file | filter |
//! | 7 | `MASTER_ADDR` and the like, then `-genv`, `-x`, `--mca` | [`framework`], the launcher | filter |
//! | 8 | `-env`, and the paths of staged copies | the launcher, staging | program |
//! | 9 | library settings, only where still unset | PMIx, [`framework`] | filter |
//! | 10 | the servers' addresses, and the world's mark | PMIx, PMI, clean-up | filter |
//! | 11 | rank, size, local rank | [`identity`], [`framework`] | rank |
//! | 12 | GPU lists and thread settings | the pinning plan | rank |
//! | 13 | `TERM`, for a rank with a pane | this file | rank |
//!
//! A *filter* is one of [`WorldSpec::environments`]; most worlds have one. The large part of the
//! environment is built and encoded once per filter, so a program or rank costs only its own
//! variables and a pointer to each shared one.
//!
//! Steps 1 to 8 ([`UserEnvironments`]) are ready first, because pinning and the search for a
//! program read them. [`RankEnvironments`] adds the rest.

mod framework;
mod identity;
mod scheduler;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, OsStr, OsString};
use std::sync::Arc;

use rankrun_pinning::HostPlan;
use rankrun_process::spawn::env_entry;
use rankrun_tree::protocol::{Environment, JOB_VARIABLE, Patterns, Variables, WorldSpec};

pub(crate) use self::scheduler::{UnknownGpuGrant, note_scheduler, require_gpu_grant};
use super::local_ranks::LocalRanks;

/// Variables by name.
pub(crate) type VariableMap = BTreeMap<OsString, OsString>;

/// gfortran and Python buffer output to a pipe unless these are set, and a crash then loses it.
const UNBUFFERED: [(&str, &str); 2] = [
    ("GFORTRAN_UNBUFFERED_PRECONNECTED", "y"),
    ("PYTHONUNBUFFERED", "1"),
];

/// Describes a tmux pane. Many hosts lack the terminfo entry that tmux itself would name.
const PANE_TERM: &CStr = c"TERM=screen-256color";

/// Variables that an enclosing launcher set for its own rank, and that would mislead ours.
const OUTER_LAUNCH: [&str; 14] = [
    "PMI_FD",
    "PMI_PORT",
    "PMI_ID",
    "PMI_JOBID",
    "PMI_SPAWNED",
    "PMIX_NAMESPACE",
    "PMIX_ID",
    "PMIX_SERVER_*",
    "PMIX_SYSTEM_TMPDIR",
    "PMIX_DSTORE_*",
    "PMIX_VERSION",
    "OMPI_PARENT_PORT",
    "OMPI_MCA_orte_launch",
    "OMPI_MCA_orte_local_daemon_uri",
];

/// Steps 1 to 8: what the user, the caller and the host give each program. Cheap to clone.
#[derive(Clone)]
pub(crate) struct UserEnvironments {
    spec: Arc<WorldSpec>,
    by_filter: Arc<[VariableMap]>,
}

impl UserEnvironments {
    pub(crate) fn new(spec: Arc<WorldSpec>, on_launchers_host: bool) -> Self {
        let of_framework = framework::of_world(&spec);
        let merge = |layers| merge_layers(layers, &of_framework, on_launchers_host);
        let by_filter = spec.environments.iter().map(merge).collect();
        Self { spec, by_filter }
    }

    /// The environment of the program with this index in [`WorldSpec::programs`].
    pub(crate) fn of_program(&self, index: usize) -> ProgramEnvironment<'_> {
        let program = &self.spec.programs[index];
        let filter = program.environment as usize;
        ProgramEnvironment {
            shared: &self.by_filter[filter],
            own: &program.variables,
            has_gpu_grant: self.spec.environments[filter].has_gpu_grant,
        }
    }
}

/// Steps 1 to 7.
fn merge_layers(
    layers: &Environment,
    of_framework: &Variables,
    on_launchers_host: bool,
) -> VariableMap {
    // 1. Unbuffered output.
    let mut variables =
        VariableMap::from(UNBUFFERED.map(|(name, value)| (name.into(), value.into())));
    // 2. Fallbacks.
    variables.extend(layers.fallback.iter().cloned());
    // 3. The host's own. Under a scheduler they are part of step 5.
    let from_scheduler = scheduler::variables();
    if on_launchers_host {
        variables.extend(layers.callers_own.iter().cloned());
    } else if from_scheduler.is_none() {
        let kept = |(name, _): &(OsString, _)| Patterns::any_match(&layers.keep.0, name);
        variables.extend(std::env::vars_os().filter(kept));
    }
    // 4. The caller's.
    variables.extend(layers.forwarded.iter().cloned());
    // 5. The scheduler's, unless the job script changed them or the filter withholds them.
    for (name, value) in from_scheduler.into_iter().flatten() {
        if layers.chosen_by_user.binary_search(name).is_err() {
            variables.insert(name.clone(), value.clone());
        }
    }
    // 6. Nothing of an enclosing launch.
    variables.retain(|name, _| !Patterns::any_match(&OUTER_LAUNCH, name));
    // 7. The framework's, and those that the user set for the whole job.
    variables.extend(of_framework.iter().cloned());
    variables.extend(layers.assigned.iter().cloned());
    variables
}

/// Step 8: a program's own variables, laid over those of its filter without copying either.
#[derive(Clone, Copy)]
pub(crate) struct ProgramEnvironment<'a> {
    shared: &'a VariableMap,
    own: &'a Variables,
    has_gpu_grant: bool,
}

impl<'a> ProgramEnvironment<'a> {
    pub(crate) fn get(self, name: &str) -> Option<&'a OsStr> {
        let own = self.own.iter().rfind(|(own, _)| own == name);
        let value = own.map(|(_, value)| value);
        Some(value.or_else(|| self.shared.get(OsStr::new(name)))?)
    }

    /// The value of a variable, if it is set and is UTF-8.
    pub(crate) fn get_string(self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_str()?.to_owned())
    }

    /// A copy of all the variables, for a helper command that runs as a rank would.
    pub(crate) fn to_variables(self) -> Variables {
        let mut variables = self.shared.clone();
        variables.extend(self.own.iter().cloned());
        variables.into_iter().collect()
    }
}

/// What the proxy's services supply for steps 9 and 10.
pub(crate) struct ServiceVariables {
    /// Settings for MPI libraries, which the user may override.
    pub(crate) defaults: Variables,
    /// Whether a name and value are a default that an enclosing launch set, and not the user's.
    pub(crate) is_inherited_default: fn(&OsStr, &OsStr) -> bool,
    /// How to reach the PMIx server.
    pub(crate) pmix: Variables,
    /// How to reach the PMI server.
    pub(crate) pmi: Vec<(&'static str, String)>,
    /// The value of [`JOB_VARIABLE`].
    pub(crate) mark: String,
}

/// The environments of a world's local ranks, as `NAME=value` entries for `execve`.
pub(crate) struct RankEnvironments {
    spec: Arc<WorldSpec>,
    by_filter: Vec<Vec<CString>>,
    /// Each program's own entries. Empty for a program with no rank here.
    by_program: Vec<Vec<CString>>,
}

impl RankEnvironments {
    /// Steps 9 and 10.
    pub(crate) fn new(
        user: &UserEnvironments,
        services: &ServiceVariables,
        local_ranks: &LocalRanks,
        plan: &HostPlan,
    ) -> Self {
        let spec = user.spec.clone();
        let of_framework = framework::defaults(&spec, plan);
        let defaults = services.defaults.iter().chain(&of_framework);
        let defaults: BTreeMap<_, _> = defaults.map(as_os_strs).collect();
        let mut required: BTreeMap<_, _> = services.pmix.iter().map(as_os_strs).collect();
        required.extend(services.pmi.iter().map(as_os_strs));
        required.insert(JOB_VARIABLE.as_ref(), services.mark.as_ref());

        // A name must appear only once in `execve`'s list, so drop what a later step will set.
        let per_rank = rank_variables(&spec, local_ranks, plan, 0);
        let mut set_later: BTreeSet<_> = per_rank.iter().map(|(name, _)| name.as_ref()).collect();
        required.retain(|name, _| !set_later.contains(name));
        set_later.extend(required.keys());
        let encode = |name: &OsStr, value: &OsStr| {
            let value = match (services.is_inherited_default)(name, value) {
                true => defaults.get(name)?,
                false => value,
            };
            (!set_later.contains(name)).then(|| env_entry(name, value))
        };

        let encode_filter = |variables: &VariableMap| {
            let user = variables
                .iter()
                .filter_map(|(name, value)| encode(name, value));
            // 9. Defaults, where the user set nothing.
            let unset = defaults
                .iter()
                .filter(|(name, _)| !variables.contains_key(**name));
            let unset = unset.filter_map(|(name, value)| encode(name, value));
            // 10. The servers' addresses and the mark.
            let required = required.iter().map(|(name, value)| env_entry(name, value));
            user.chain(unset).chain(required).collect()
        };
        let by_filter = user.by_filter.iter().map(encode_filter).collect();

        let mut by_program = vec![Vec::new(); spec.programs.len()];
        for index in local_ranks.programs() {
            let own = spec.programs[index].variables.iter().map(as_os_strs);
            let own = own.collect::<BTreeMap<_, _>>().into_iter();
            by_program[index] = own
                .filter_map(|(name, value)| encode(name, value))
                .collect();
        }
        Self {
            spec,
            by_filter,
            by_program,
        }
    }

    /// The complete environment of the local rank `index`.
    pub(crate) fn of_rank(
        &self,
        local_ranks: &LocalRanks,
        plan: &HostPlan,
        index: usize,
    ) -> RankEnvironment<'_> {
        let program = local_ranks.ranks[index].program as usize;
        let own = rank_variables(&self.spec, local_ranks, plan, index).into_iter();
        RankEnvironment {
            of_filter: &self.by_filter[self.spec.programs[program].environment as usize],
            of_program: &self.by_program[program],
            of_rank: own.map(|(name, value)| env_entry(name, value)).collect(),
            has_pane: (self.spec.stdio.panes).contains_key(&local_ranks.ranks[index].number),
        }
    }
}

/// Steps 11 and 12. All local ranks get the same names.
fn rank_variables<'a>(
    spec: &WorldSpec,
    local_ranks: &LocalRanks,
    plan: &'a HostPlan,
    index: usize,
) -> Vec<(&'a str, String)> {
    // 11. The rank's identity.
    let mut variables: Vec<(&str, _)> = identity::variables(spec, local_ranks, index);
    variables.extend(framework::of_rank(spec, local_ranks, plan, index));
    // 12. The pinning plan's.
    let planned = plan.ranks.get(index).into_iter().flat_map(|rank| &rank.env);
    variables.extend(planned.map(|(name, value)| (name.as_str(), value.clone())));
    variables
}

/// The finished environment of one rank.
pub(crate) struct RankEnvironment<'a> {
    of_filter: &'a [CString],
    of_program: &'a [CString],
    of_rank: Vec<CString>,
    has_pane: bool,
}

impl RankEnvironment<'_> {
    /// The entries for `execve`.
    pub(crate) fn entries(&self) -> Vec<&CStr> {
        let is_kept = |entry: &&CString| {
            let mut own = self.of_program.iter();
            !own.any(|own| name_of(own) == name_of(entry))
        };
        let shared = self.of_filter.iter().filter(is_kept);
        let all = shared.chain(self.of_program).chain(&self.of_rank);
        let mut entries = Vec::from_iter(all.map(CString::as_c_str));
        // 13. The pane's.
        if self.has_pane {
            entries.retain(|entry| !entry.to_bytes().starts_with(b"TERM="));
            entries.push(PANE_TERM);
        }
        entries
    }
}

/// The name in a `NAME=value` entry.
fn name_of(entry: &CString) -> Option<&[u8]> {
    entry.as_bytes().split(|&byte| byte == b'=').next()
}

fn as_os_strs((name, value): &(impl AsRef<OsStr>, impl AsRef<OsStr>)) -> (&OsStr, &OsStr) {
    (name.as_ref(), value.as_ref())
}
