//! The flags that set the environment and directory of every rank.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use rankrun::pinning::Spelling;
use rankrun::{Inherit, Job};

use super::values::{self, ASSIGNMENT, Assignment, split_at_equals};

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Environment (ranks get all of yours by default)")]
pub(super) struct Flags {
    /// Set a variable for every rank; NAME VALUE works too
    #[arg(long, alias = "set-env", value_name = ASSIGNMENT, value_parser = values::assignment())]
    genv: Vec<Assignment>,
    /// Set a variable, or pass on yours whatever the filters; NAME* matches a prefix
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    export: Vec<OsString>,
    /// Pass on only these variables, PATH, LD_LIBRARY_PATH and the MPI, OpenMP and fabric settings
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    genvlist: Vec<OsString>,
    /// Pass on none of your variables
    #[arg(long)]
    genvnone: bool,
    /// Pass on all of your variables
    #[arg(long, conflicts_with = "genvnone")]
    genvall: bool,
    /// Set an Open MPI parameter, as OMPI_MCA_NAME; NAME VALUE works too
    #[arg(long, aliases = ["gmca", "omca", "prtemca", "gprtemca"], value_name = ASSIGNMENT, value_parser = values::assignment())]
    mca: Vec<Assignment>,
    /// Set a PMIx parameter, as PMIX_MCA_NAME
    #[arg(long, alias = "gpmixmca", value_name = ASSIGNMENT, value_parser = values::assignment())]
    pmixmca: Vec<Assignment>,
    /// Do not set other launchers' names for rank and size, such as OMPI_COMM_WORLD_RANK
    #[arg(long)]
    no_rank_aliases: bool,
    /// Serve PMI on a loopback port, for wrappers that close inherited descriptors
    #[arg(long)]
    pmi_port: bool,
    /// Working directory of every program
    #[arg(long, value_name = "DIR")]
    gwdir: Option<PathBuf>,
    /// Directories in which to look for every program, ahead of PATH
    #[arg(long, value_name = "DIR[:DIR]")]
    gpath: Vec<OsString>,
}

/// The filter that a set of `all`, `list` and `none` flags makes. The widest wins.
pub(super) fn inherit(all: bool, list: &[OsString], none: bool) -> Option<Inherit> {
    match list {
        _ if all => Some(Inherit::All),
        [] => none.then_some(Inherit::Nothing),
        names => Some(Inherit::Only(names.to_vec())),
    }
}

impl Flags {
    /// The last value that `--mca` gave to any of `names`.
    pub(super) fn mca(&self, names: &[&str]) -> Option<String> {
        let (_, value) = self
            .mca
            .iter()
            .rfind(|(name, _)| names.iter().any(|wanted| name == wanted))?;
        Some(value.to_string_lossy().into_owned())
    }

    /// The variables that these flags set. Of two with one name, the later wins.
    pub(super) fn assigned(&self, notices: &mut Vec<String>) -> Vec<Assignment> {
        let mut assigned = Vec::new();
        for (prefix, parameters) in [("OMPI_MCA_", &self.mca), ("PMIX_MCA_", &self.pmixmca)] {
            for (name, value) in parameters {
                let mut variable = OsString::from(prefix);
                variable.push(name);
                assigned.push((variable, value.clone()));
            }
        }
        for (name, value) in &self.mca {
            let name = name.to_string_lossy();
            let maps_or_binds = name.starts_with("rmaps") || name.starts_with("hwloc_");
            let advice = match &*name {
                "ras" => "-rmk user ignores the allocation",
                "plm" if value == "isolated" => "list no other host, and add -rmk user",
                _ if maps_or_binds && !Spelling::obeys_parameter(&format!("OMPI_MCA_{name}")) => {
                    "use --map-by and --bind-to"
                }
                _ => continue,
            };
            notices.push(format!("--mca {name} has no effect; {advice}"));
        }
        let listed = self.mca(&["mca_base_env_list"]).unwrap_or_default();
        let listed = listed.split_terminator(';').map(OsStr::new);
        for word in listed.chain(self.export.iter().map(OsString::as_os_str)) {
            let before = assigned.len();
            export(word, &mut assigned);
            if assigned.len() == before {
                notices.push(format!(
                    "-x {} has no effect: no such variable is set",
                    word.display()
                ));
            }
        }
        assigned.extend_from_slice(&self.genv);
        assigned
    }

    pub(super) fn apply(&self, job: &mut Job) {
        if let Some(inherit) = inherit(self.genvall, &self.genvlist, self.genvnone) {
            job.inherit(inherit);
        }
        if let Some(directory) = &self.gwdir {
            job.current_dir(directory);
        }
        for directory in self.gpath.iter().flat_map(std::env::split_paths) {
            job.search(directory);
        }
        job.rank_aliases(!self.no_rank_aliases)
            .pmi_port(self.pmi_port);
    }
}

/// Adds what one `-x` stands for.
fn export(word: &OsStr, assigned: &mut Vec<Assignment>) {
    match split_at_equals(word) {
        (name, _) if name.is_empty() => {}
        (name, Some(value)) => assigned.push((name.into(), value.into())),
        (name, None) => match name.as_bytes().strip_suffix(b"*") {
            Some(prefix) => assigned.extend(
                std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(prefix)),
            ),
            None => assigned.extend(std::env::var_os(name).map(|value| (name.into(), value))),
        },
    }
}
