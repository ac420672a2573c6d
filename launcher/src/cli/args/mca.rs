//! Open MPI's MCA parameters, from flags, variables and files, under one name for versions 4 and 5.
//!
//! The code that obeys a parameter looks it up as the variable `OMPI_MCA_name`. A launcher
//! parameter that is set but never looked up gets a notice, or is refused if the job's result depends
//! on it. Parameters of the MPI library, such as `btl`, are left to the ranks.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::UsageError;
use super::inert::{self, no_effect, unsupported};
use super::table::{Group, Word};
use super::values;
use super::values::Variables;

/// Other names of a parameter, each with the name that rankrun uses. See also [`RENAMED_PREFIXES`].
const SYNONYMS: &[(&str, &str)] = &[
    ("bind_to", "hwloc_base_binding_policy"),
    ("bindto", "hwloc_base_binding_policy"),
    ("hwloc_default_binding_policy", "hwloc_base_binding_policy"),
    ("hwloc_base_cpu_set", "hwloc_base_cpu_list"),
    ("hwloc_base_slot_list", "hwloc_base_cpu_list"),
    ("hwloc_default_cpu_list", "hwloc_base_cpu_list"),
    (
        "hwloc_default_mem_alloc_policy",
        "hwloc_base_mem_alloc_policy",
    ),
    ("iof_tag_output", "orte_tag_output"),
    ("iof_timestamp_output", "orte_timestamp_output"),
    ("map_by", "rmaps_base_mapping_policy"),
    ("mapby", "rmaps_base_mapping_policy"),
    ("rmaps_base_schedule_policy", "rmaps_base_mapping_policy"),
    ("rmaps_default_mapping_policy", "rmaps_base_mapping_policy"),
    ("mca_param_files", "mca_base_param_files"),
    ("oob_tcp_include", "oob_tcp_if_include"),
    ("orte_if_include", "oob_tcp_if_include"),
    ("orte_if_exclude", "oob_tcp_if_exclude"),
    ("orte_rankfile", "rmaps_rank_file_path"),
    ("orte_rsh_agent", "plm_rsh_agent"),
    ("orte_ssh_agent", "plm_rsh_agent"),
    ("pls_rsh_agent", "plm_rsh_agent"),
    ("pls_ssh_agent", "plm_rsh_agent"),
    ("rank_by", "rmaps_base_ranking_policy"),
    ("rankby", "rmaps_base_ranking_policy"),
    ("rmaps_default_ranking_policy", "rmaps_base_ranking_policy"),
    ("rmaps_base_cpus_per_rank", "rmaps_base_cpus_per_proc"),
    ("rmaps_ppr_n_pernode", "rmaps_base_n_pernode"),
    ("rmaps_ppr_n_persocket", "rmaps_base_n_persocket"),
    ("rmaps_ppr_pattern", "rmaps_base_pattern"),
    ("rmaps_ppr_pernode", "rmaps_base_pernode"),
    ("rml_base_radix", "routed_radix"),
    (
        "state_base_error_non_zero_exit",
        "orte_abort_on_non_zero_status",
    ),
];

/// Open MPI 5's prefixes, with Open MPI 4's.
const RENAMED_PREFIXES: [(&str, &str); 2] = [("prte_", "orte_"), ("plm_ssh_", "plm_rsh_")];

/// The switches that mean the same as one of rankrun's flags.
const FLAGS: [(&str, Group, &str); 5] = [
    (
        "OMPI_MCA_iof_base_redirect_app_stderr_to_stdout",
        Group::Streams,
        "--merge-stderr-to-stdout",
    ),
    ("OMPI_MCA_orte_do_not_launch", Group::Modes, "--dry-run"),
    ("OMPI_MCA_orte_tag_output", Group::Streams, "--tag-output"),
    (
        "OMPI_MCA_orte_timestamp_output",
        Group::Streams,
        "--timestamp-output",
    ),
    (
        "OMPI_MCA_rmaps_base_display_map",
        Group::Modes,
        "--print-rank-map",
    ),
];

/// The first words of the names of ORTE's and PRRTE's parameters.
const LAUNCHER_FRAMEWORKS: &str = "\
    display errmgr ess filem grpcomm hwloc iof odls oob orte plm prtebacktrace prtedl \
    prtereachable ras regx rmaps rml routed rtc rtos runtime schizo snapc sstore state";

/// Launcher parameters that get no notice. A `*` matches the rest of a name.
const SILENT: &[&str] = &[
    // Launchers, rankrun among them, and a singleton's library set these for the ranks.
    "ess",
    "ess_base_jobid",
    "ess_base_stream_buffering",
    "ess_base_vpid",
    "orte_app_num",
    "orte_bound_at_launch",
    "orte_ess_*",
    "orte_externally_bound",
    "orte_hnp_uri",
    "orte_jobfam_session_dir",
    "orte_launch",
    "orte_local_daemon_uri",
    "orte_num_nodes",
    "orte_precondition_transports",
    "orte_top_session_dir",
    "schizo",
    // Only the library of a program that is started without a launcher reads these.
    "ess_singleton_*",
    // These ask for what rankrun does anyway.
    "orte_assume_same_shell",
    "orte_fwd_environment",
    "orte_keep_fqdn_hostnames",
    "orte_silence_shared_fs",
    "plm_rsh_assume_same_shell",
    "plm_rsh_pass_environ_mca_params",
];

/// The parameters whose effect a user would miss, with what to do instead. The first match counts.
/// The others tune the launcher's internals, and get no notice when the installation sets them.
const ADVICE: &[(&[&str], &str)] = &[
    (
        &["rmaps_base_no_oversubscribe"],
        "rankrun never refuses a job for its size",
    ),
    (
        &[
            "rmaps_base_display_*",
            "ras_base_display_*",
            "orte_display_*",
            "display",
        ],
        "see --dry-run",
    ),
    (&["orte_tmpdir_base"], inert::SET_TMPDIR),
    (&["hwloc_base_mem_bind_failure_action"], "see --mem-bind"),
    (
        &["hwloc_base_topo_file", "hwloc_use_topo_file"],
        "see --topology",
    ),
    (
        &["rmaps_base_*", "rmaps_rank_file_*", "hwloc_*"],
        "use --map-by and --bind-to",
    ),
];

/// The parameters on which a job's result depends, with what to do instead.
const REFUSED: &[(&[&str], &str)] = &[
    (
        &["orte_fork_agent", "odls_base_exec_agent", "orte_exec_agent"],
        inert::USE_A_WRAPPER,
    ),
    (&["orte_launch_agent"], inert::USE_PROXY),
    (
        &[
            "orte_enable_recovery",
            "orte_max_restarts",
            "state_base_autorestart",
            "state_base_continuous",
            "state_base_recoverable",
        ],
        inert::USE_RECOVERY,
    ),
    (&["orte_server"], inert::USE_A_POOL),
    (&["orte_xml_*"], inert::USE_EVENTS),
    (&["ess_base_forward_signals"], inert::FORWARDS_SIGNALS),
    (&["orte_report_child_jobs_separately"], inert::ONE_STATUS),
    (
        &["orte_max_vm_size", "orte_soft_locations"],
        inert::USE_HOSTS,
    ),
    (&["rmaps"], "use --map-by"),
    (
        &["filem_raw_flatten_directory_trees"],
        "a file in a folder of the working directory keeps its path",
    ),
];

/// Where a parameter was set. A later source overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    InstallationFile,
    /// The user's own parameter file, or one that `--tune` names.
    UserFile,
    /// The installation's `openmpi-mca-params-override.conf`.
    OverrideFile,
    Environment,
    CommandLine,
}

/// One setting of a parameter.
#[derive(Debug)]
pub(super) struct Parameter {
    /// The result of [`canonical`].
    name: String,
    pub(super) value: OsString,
    pub(super) source: Source,
    /// The setting as the user would find it, such as `--mca plm` or `plm in /etc/FILE`.
    pub(super) label: String,
    is_read: Cell<bool>,
}

impl Parameter {
    pub(super) fn new(name: &str, value: &OsStr, source: Source, label: String) -> Self {
        // Open MPI expands a leading `~/` in every value.
        let in_home = value.as_bytes().strip_prefix(b"~/").map(OsStr::from_bytes);
        let expanded = in_home.and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let value = expanded.map_or_else(|| value.to_owned(), Into::into);
        Self {
            name: canonical(name),
            value,
            source,
            label,
            is_read: Cell::new(false),
        }
    }

    /// `None` for a variable that is not a parameter.
    pub(super) fn from_variable(variable: &OsStr, value: &OsStr, source: Source) -> Option<Self> {
        let variable = variable.to_str()?;
        Some(Self::new(
            name_in(variable)?,
            value,
            source,
            variable.into(),
        ))
    }

    pub(super) fn is_from_file(&self) -> bool {
        self.source < Source::Environment
    }

    /// Whether `patterns` has its name. A final `*` matches the rest of a name.
    fn is_among(&self, patterns: &[&str]) -> bool {
        patterns
            .iter()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => self.name.starts_with(prefix),
                None => self.name == *pattern,
            })
    }

    /// Whether it asks for something that nothing has done.
    fn is_unmet(&self) -> bool {
        let value = self.value.to_string_lossy();
        let is_default = match self.name.as_str() {
            // These components only carry out `--map-by` and `--rankfile`.
            "rmaps" => {
                value.starts_with('^') || ["round_robin", "ppr", "rank_file"].contains(&&*value)
            }
            "orte_launch_agent" => inert::is_plain_daemon(&value),
            "orte_max_vm_size" => value == "-1",
            "ess_base_forward_signals" => inert::are_forwarded(&value),
            _ => false,
        };
        let asks_nothing = value.is_empty() || values::boolean(&value) == Ok(false) || is_default;
        !self.is_read.get() && !asks_nothing
    }

    fn notice(&self) -> Option<String> {
        let framework = self.name.split('_').next()?;
        if !self.is_unmet()
            || !LAUNCHER_FRAMEWORKS
                .split(' ')
                .any(|known| known == framework)
            || self.is_among(SILENT)
        {
            return None;
        }
        let label = &self.label;
        match ADVICE.iter().find(|(names, _)| self.is_among(names)) {
            _ if self.name.ends_with("_verbose") || self.name.starts_with("orte_debug") => {
                Some(no_effect(label, "see --verbose"))
            }
            Some((_, advice)) => Some(no_effect(label, advice)),
            None if matches!(self.source, Source::InstallationFile | Source::OverrideFile) => None,
            None => Some(no_effect(label, "")),
        }
    }
}

/// Every setting of every parameter.
#[derive(Default)]
pub(super) struct Parameters(Vec<Parameter>);

impl Parameters {
    /// The parameters in the caller's environment.
    pub(super) fn from_environment(variables: &[(OsString, OsString)]) -> Self {
        let mut all: Vec<_> = variables
            .iter()
            .filter_map(|(name, value)| Parameter::from_variable(name, value, Source::Environment))
            .collect();
        // As under Open MPI 5, `PRTE_MCA_` overrides `OMPI_MCA_`.
        all.sort_unstable_by(|a, b| a.label.cmp(&b.label));
        // Inside a rank of Open MPI 4's launcher, `orte_tmpdir_base` is that launcher's setting and
        // not the user's, so it gets no notice.
        if all.iter().any(|set| set.name == "orte_launch") {
            all.retain(|set| set.name != "orte_tmpdir_base");
        }
        Self(all)
    }

    /// Of two settings from one kind of [`Source`], the one that is added later wins.
    pub(super) fn extend(&mut self, parameters: impl IntoIterator<Item = Parameter>) {
        self.0.extend(parameters);
    }

    /// The effective setting of `name`, unless it is empty. Marks the parameter as read, so that it
    /// gets no notice.
    pub(super) fn get(&self, name: &str) -> Option<&Parameter> {
        if self.0.is_empty() {
            return None;
        }
        let strongest = self.strongest(&canonical(name))?;
        strongest.is_read.set(true);
        Some(strongest).filter(|set| !set.value.is_empty())
    }

    /// Withholds the notices of the parameters whose names start with `prefix`.
    pub(super) fn accept(&self, prefix: &str) {
        let matching = self.0.iter().filter(|set| set.name.starts_with(prefix));
        matching.for_each(|set| set.is_read.set(true));
    }

    /// Refuses a parameter that has no effect, if the job's result depends on it.
    pub(super) fn check(&self) -> Result<(), UsageError> {
        for set in self.effective().filter(|set| set.is_unmet()) {
            if let Some((_, advice)) = REFUSED.iter().find(|(names, _)| set.is_among(names)) {
                return Err(unsupported(&set.label, advice));
            }
        }
        Ok(())
    }

    /// A line for each launcher parameter that has no effect.
    pub(super) fn notices(&self) -> impl Iterator<Item = String> {
        self.effective().filter_map(Parameter::notice)
    }

    /// The settings that no other overrides.
    fn effective(&self) -> impl Iterator<Item = &Parameter> {
        self.0.iter().filter(|set| {
            self.strongest(&set.name)
                .is_some_and(|strongest| std::ptr::eq(strongest, *set))
        })
    }

    fn strongest(&self, name: &str) -> Option<&Parameter> {
        let settings = self.0.iter().filter(|set| set.name == name);
        settings.max_by_key(|set| set.source)
    }
}

/// `words`, and the flags that parameters stand for.
pub(super) fn with_flags(words: &[Word], variables: &Variables) -> Result<Vec<Word>, UsageError> {
    let mut words = words.to_vec();
    for (name, group, flag) in FLAGS {
        if variables.flag_or(None, &[name], values::boolean)? == Some(true)
            && words.iter().all(|(_, typed)| typed != flag)
        {
            words.push((group, flag.into()));
        }
    }
    Ok(words)
}

/// Whether a framework's parameter, such as `plm`, lets it use `component`. It lists those that may be
/// used or, after `^`, those that may not.
pub(super) fn allows(list: &str, component: &str) -> bool {
    match list.strip_prefix('^') {
        Some(list) => list.split(',').all(|listed| listed != component),
        None => list.is_empty() || list.split(',').any(|listed| listed == component),
    }
}

/// The parameter that a variable sets.
pub(super) fn name_in(variable: &str) -> Option<&str> {
    ["OMPI_MCA_", "PRTE_MCA_"]
        .iter()
        .find_map(|prefix| variable.strip_prefix(prefix))
}

/// Whether two variables set the same parameter.
pub(super) fn are_synonyms(one: &str, other: &str) -> bool {
    let names = name_in(one).zip(name_in(other));
    names.is_some_and(|(one, other)| canonical(one) == canonical(other))
}

/// The one name that rankrun uses for all of a parameter's synonyms.
fn canonical(name: &str) -> String {
    let renamed = RENAMED_PREFIXES
        .iter()
        .find_map(|(new, old)| Some(format!("{old}{}", name.strip_prefix(new)?)));
    let name = renamed.unwrap_or_else(|| name.into());
    let synonym = SYNONYMS.iter().find(|(synonym, _)| *synonym == name);
    synonym.map_or(name, |(_, usual)| (*usual).into())
}
