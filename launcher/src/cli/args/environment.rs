//! The flags that set the environment and directory of every rank.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;

use super::mca::{Parameter, Source};
use super::mca_files::ParameterFiles;
use super::values;
use super::values::{ASSIGNMENT, Assignment, Variables, split_at_equals};
use super::{UsageError, libraries, limits};
use crate::{Framework, Inherit, Job};

/// The parameter behind `--stream-buffering`, in Open MPI 4 and in Open MPI 5.
const STREAM_BUFFERING: [&str; 2] = [
    "OMPI_MCA_ess_base_stream_buffering",
    "OMPI_MCA_ompi_stream_buffering",
];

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
    /// Withhold these variables; NAME* matches a prefix
    #[arg(
        long,
        visible_alias = "unset-env",
        value_name = "NAMES",
        value_delimiter = ','
    )]
    genvexcl: Vec<String>,
    /// Set an Open MPI parameter, as OMPI_MCA_NAME; NAME VALUE works too
    #[arg(long, aliases = ["gmca", "omca", "gomca"], value_name = ASSIGNMENT, value_parser = values::assignment())]
    mca: Vec<Assignment>,
    /// Set a parameter of Open MPI 5's launcher, as PRTE_MCA_NAME
    #[arg(long, alias = "gprtemca", value_name = ASSIGNMENT, value_parser = values::assignment())]
    prtemca: Vec<Assignment>,
    /// Read Open MPI parameters and -x flags from these files; an earlier file of a list wins
    #[arg(long, visible_alias = "am", value_name = "FILE[,FILE]")]
    tune: Vec<OsString>,
    /// How Open MPI programs buffer their output: 0 not at all, 1 by line, 2 fully [default: 0]
    #[arg(long, value_name = "MODE", value_parser = ["0", "1", "2"], hide_possible_values = true)]
    stream_buffering: Option<String>,
    /// Set a PMIx parameter, as PMIX_MCA_NAME
    #[arg(long, alias = "gpmixmca", value_name = ASSIGNMENT, value_parser = values::assignment())]
    pmixmca: Vec<Assignment>,
    /// Do not set other launchers' names for rank and size, such as OMPI_COMM_WORLD_RANK
    #[arg(long)]
    no_rank_aliases: bool,
    /// Give ranks torchrun's variables, and end the job when a rank fails
    #[arg(long)]
    torch: bool,
    /// Give ranks what a bare jax.distributed.initialize() reads, and end the job when a rank fails
    #[arg(long, conflicts_with = "torch")]
    jax: bool,
    /// Serve PMI on a loopback port, for wrappers that close inherited descriptors
    #[arg(long)]
    pmi_port: bool,
    /// Working directory of every program
    #[arg(long, value_name = "DIR")]
    gwdir: Option<PathBuf>,
    /// Directories in which to look for every program, ahead of PATH
    #[arg(long, value_name = "DIR[:DIR]")]
    gpath: Vec<OsString>,
    /// The ranks' file mode creation mask, in octal [default: yours]
    #[arg(long, value_name = "MASK", value_parser = umask)]
    umask: Option<u32>,
    #[command(flatten)]
    pub(super) limits: limits::Flags,
    #[command(flatten)]
    libraries: libraries::Flags,
}

fn umask(text: &str) -> Result<u32, &'static str> {
    let mask = u32::from_str_radix(text.trim(), 8).ok();
    mask.filter(|mask| *mask <= 0o777)
        .ok_or("give an octal number from 0 to 777")
}

/// The filter for `-envall`, `-envlist` and `-envnone`, or their `-genv` forms. If several are
/// given, the one that passes the most variables wins.
pub(super) fn inherit(all: bool, list: &[OsString], none: bool) -> Option<Inherit> {
    match list {
        _ if all => Some(Inherit::All),
        [] => none.then_some(Inherit::Nothing),
        names => Some(Inherit::Only(names.to_vec())),
    }
}

impl Flags {
    /// Whether rank 0 will listen on a port.
    pub(super) fn has_framework(&self) -> bool {
        self.torch || self.jax
    }

    /// The variables that these flags set. Of two with one name, the later wins.
    pub(super) fn assigned(
        &self,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Vec<Assignment> {
        let mut assigned = Vec::new();
        for (prefix, parameters) in [
            ("OMPI_MCA_", &self.mca),
            ("PRTE_MCA_", &self.prtemca),
            ("PMIX_MCA_", &self.pmixmca),
        ] {
            for (name, value) in parameters {
                let mut variable = OsString::from(prefix);
                variable.push(name);
                assigned.push((variable, value.clone()));
            }
        }
        if let Some(mode) = &self.stream_buffering {
            assigned.extend(STREAM_BUFFERING.map(|name| (name.into(), mode.into())));
        }
        for word in &self.export {
            export("-x", word, variables, &mut assigned, notices);
        }
        assigned.extend_from_slice(&self.genv);
        assigned
    }

    /// Adds Open MPI's parameter files to `variables`. Returns the variables that the files and
    /// `mca_base_env_list` set for the ranks, apart from those that the command line sets.
    pub(super) fn read_parameters(
        &self,
        variables: &mut Variables,
        notices: &mut Vec<String>,
    ) -> Vec<Assignment> {
        // `variables` has these as `OMPI_MCA_` variables. Add them again, so that a message names
        // the flag.
        for (flag, parameters) in [("--mca", &self.mca), ("--prtemca", &self.prtemca)] {
            variables
                .parameters
                .extend(parameters.iter().map(|(name, value)| {
                    let name = name.to_string_lossy();
                    Parameter::new(&name, value, Source::CommandLine, format!("{flag} {name}"))
                }));
        }
        let files = ParameterFiles::read(variables, &self.tune);
        variables.parameters.extend(files.parameters);
        notices.extend(files.notices);

        let mut assigned = files.for_ranks;
        assigned.retain(|(name, _)| variables.inherited(name).is_none());
        for word in &files.exports {
            export("-x", word, variables, &mut assigned, notices);
        }
        if let Some((label, list)) = variables.first(&["OMPI_MCA_mca_base_env_list"]) {
            let delimiter = variables.get("OMPI_MCA_mca_base_env_list_delimiter");
            let delimiter = delimiter.map_or(b';', |text| text.as_bytes()[0]);
            let words = list.as_bytes().split(|&byte| byte == delimiter);
            for word in words.filter(|word| !word.is_empty()) {
                export(
                    &format!("{label}:"),
                    OsStr::from_bytes(word),
                    variables,
                    &mut assigned,
                    notices,
                );
            }
        }
        assigned.retain(|(name, _)| variables.assigned.iter().all(|(typed, _)| typed != name));
        variables.assigned.extend_from_slice(&assigned);
        assigned
    }

    pub(super) fn apply(&self, job: &mut Job, variables: &Variables) -> Result<(), UsageError> {
        if let Some(inherit) = inherit(self.genvall, &self.genvlist, self.genvnone) {
            job.inherit(inherit);
        }
        for name in &self.genvexcl {
            job.env_remove(name);
        }
        if let Some(mask) = variables.flag_or(self.umask, &["PALS_UMASK"], umask)? {
            job.umask(mask);
        }
        self.libraries.apply(job, variables);
        if let Some(directory) = &self.gwdir {
            job.current_dir(directory);
        }
        let last = variables.get("PALS_PATH");
        for directory in self
            .gpath
            .iter()
            .chain(&last)
            .flat_map(std::env::split_paths)
        {
            job.search(directory);
        }
        if self.torch {
            job.framework(Framework::Torch);
        } else if self.jax {
            job.framework(Framework::Jax);
        }
        job.rank_aliases(!self.no_rank_aliases)
            .pmi_port(self.pmi_port);
        Ok(())
    }
}

/// The filter that PALS's and Hydra's variables ask for.
pub(super) fn inherit_by_variable(variables: &Variables) -> Result<Option<Inherit>, UsageError> {
    let list = |text: &str| Ok::<_, &str>(Vec::from_iter(text.split(',').map(OsString::from)));
    let passes_all = |text: &str| match text {
        "all" => Ok(true),
        "none" => Ok(false),
        _ => values::boolean(text),
    };
    let names = variables.flag_or(None, &["PALS_ENVLIST"], list)?;
    let all = variables.flag_or(None, &["PALS_ENVALL", "HYDRA_ENV"], passes_all)?;
    Ok(inherit(
        false,
        &names.unwrap_or_default(),
        all == Some(false),
    ))
}

/// Adds the variables that one `-x` names. If there are none, adds a notice that starts with `origin`.
fn export(
    origin: &str,
    word: &OsStr,
    variables: &Variables,
    assigned: &mut Vec<Assignment>,
    notices: &mut Vec<String>,
) {
    let before = assigned.len();
    match split_at_equals(word) {
        (name, _) if name.is_empty() => {}
        (name, Some(value)) => assigned.push((name.into(), value.into())),
        (name, None) => match name.as_bytes().strip_suffix(b"*") {
            Some(prefix) => assigned.extend(
                variables
                    .environment
                    .iter()
                    .filter(|(name, _)| name.as_bytes().starts_with(prefix))
                    .cloned(),
            ),
            None => assigned.extend(variables.inherited(name).map(|value| (name.into(), value))),
        },
    }
    if assigned.len() == before {
        let word = word.display();
        notices.push(format!(
            "{origin} {word} has no effect: no such variable is set"
        ));
    }
}
