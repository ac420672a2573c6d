//! The flags that hold for one program of a job.
//!
//! Some apply to the whole job: the first program's host file or `-hosts`, and the flags beside
//! `-configfile` or on a line of that file that has no program.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::inert::unsupported;
use super::programs::OwnSettings;
use super::table::{Group, Table, Word};
use super::values;
use super::values::{ASSIGNMENT, Assignment, Variables};
use super::words::Section;
use super::{UsageError, environment};
use crate::hosts::HostList;
use crate::{Job, Program};

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Programs and hosts (each program may have its own)")]
pub(super) struct Flags {
    /// Number of ranks [default: one for each slot]
    #[arg(short, long, value_name = "N", value_parser = values::count)]
    np: Option<u32>,
    /// Number of ranks, as Open MPI spells it
    #[arg(short, value_name = "N", value_parser = values::count, conflicts_with = "np")]
    c: Option<u32>,
    /// Lower -n to the largest of these numbers, such as 1,2,4:64:4 (FIRST:LAST:STEP)
    #[arg(long, value_name = "COUNTS", value_parser = soft)]
    soft: Option<Soft>,
    /// File of hosts: lines such as `a`, `a:4`, `a slots=4` or `n[01-08]`
    #[arg(short = 'f', long, alias = "default-hostfile", value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// As --hostfile, but a name without a count is one slot, not that host's cores
    #[arg(
        long,
        visible_alias = "machine",
        value_name = "FILE",
        conflicts_with = "hostfile"
    )]
    machinefile: Option<PathBuf>,
    /// Hosts, such as `a,b:4,n[01-08]`
    #[arg(
        long,
        visible_alias = "hostlist",
        alias = "hosts-group",
        value_name = "LIST"
    )]
    #[arg(conflicts_with_all = ["hostfile", "machinefile"])]
    hosts: Vec<String>,
    /// Hosts of this program alone
    #[arg(short = 'H', long, value_name = "LIST")]
    host: Vec<String>,
    /// Working directory
    #[arg(long, visible_alias = "wd", value_name = "DIR")]
    wdir: Option<PathBuf>,
    /// Directories in which to look for the program, ahead of PATH
    #[arg(long, value_name = "DIR[:DIR]")]
    path: Vec<OsString>,
    /// Set a variable: for this program if spelt -env, for the whole job if spelt --env
    #[arg(long, value_name = ASSIGNMENT, value_parser = values::assignment())]
    env: Vec<Assignment>,
    /// As --genvlist, for this program
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    envlist: Vec<OsString>,
    /// As --genvnone, for this program
    #[arg(long)]
    envnone: bool,
    /// As --genvall, for this program
    #[arg(long, conflicts_with = "envnone")]
    envall: bool,
    #[arg(long, hide = true, value_name = "NAMES", value_delimiter = ',')]
    envexcl: Vec<String>,
    /// Put this program's ranks in a named process set, for Open MPI's sessions
    #[arg(long, value_name = "NAME")]
    pset: Option<String>,
    /// Read the programs from a file, one a line with its flags
    #[arg(long, visible_alias = "app", value_name = "FILE")]
    pub(super) configfile: Option<PathBuf>,
}

/// The MPI standard's `-soft`: ranges of acceptable numbers of ranks, each a first, a last and a step.
#[derive(Clone)]
struct Soft(Vec<[i64; 3]>);

fn soft(text: &str) -> Result<Soft, &'static str> {
    let range = |range: &str| {
        let numbers = range.split(':').map(|it| it.trim().parse::<i32>().ok());
        match numbers.collect::<Option<Vec<_>>>()?[..] {
            [only] => Some([only, only, 1].map(i64::from)),
            [first, last] => Some([first, last, 1].map(i64::from)),
            [first, last, step] if step != 0 => Some([first, last, step].map(i64::from)),
            _ => None,
        }
    };
    let ranges = text.split(',').map(range).collect::<Option<_>>();
    ranges
        .map(Soft)
        .ok_or("give numbers and ranges, such as 1,2,4:64:4")
}

impl Soft {
    /// The largest acceptable number that is at most `ranks`.
    fn lower(&self, ranks: Option<u32>) -> Result<u32, UsageError> {
        let ranks = ranks.ok_or_else(|| UsageError("-soft and PALS_SOFT need -n".into()))?;
        let largest = |&[first, last, step]: &[i64; 3]| {
            let (low, high) = if step > 0 {
                (first, last)
            } else {
                (last, first)
            };
            let high = high.min(ranks.into());
            Some(high - (high - first).rem_euclid(step)).filter(|&it| it >= low.max(1))
        };
        let largest = self.0.iter().filter_map(largest).max();
        largest.map(|it| it as u32).ok_or_else(|| {
            UsageError(format!(
                "-soft or PALS_SOFT allows no number of ranks from 1 to {ranks}"
            ))
        })
    }
}

/// A section of the command line or of a config file, with its flags parsed.
pub(super) struct Part {
    pub(super) flags: Flags,
    /// Its flags for placement and binding; see [`super::programs`].
    pub(super) per_program: Vec<Word>,
    /// The program and its arguments; empty if the flags are for every program.
    pub(super) command: Vec<OsString>,
}

/// Gives `$target`, a [`Job`] or a [`Program`], the settings that both take.
macro_rules! apply_shared_flags {
    ($target:expr, $flags:expr) => {
        for (name, value) in &$flags.env {
            $target.env(name, value);
        }
        if let Some(inherit) = environment::inherit($flags.envall, &$flags.envlist, $flags.envnone)
        {
            $target.inherit(inherit);
        }
        if let Some(directory) = &$flags.wdir {
            $target.current_dir(directory);
        }
        for directory in $flags.path.iter().flat_map(std::env::split_paths) {
            $target.search(directory);
        }
    };
}

impl Part {
    pub(super) fn read(table: &mut Table, section: Section) -> Result<Self, UsageError> {
        Ok(Self {
            flags: table.read(Group::Part, &section.flags)?,
            per_program: section.per_program,
            command: section.command,
        })
    }
}

impl Flags {
    /// The number of ranks, if a flag gives it.
    pub(super) fn ranks(&self) -> Option<u32> {
        self.np.or(self.c)
    }

    /// The variables that `-env` sets.
    pub(super) fn assigned(&self) -> &[Assignment] {
        &self.env
    }

    /// The hosts of a host file or `-hosts`.
    fn listed_hosts(&self) -> Result<Option<HostList>, UsageError> {
        Ok(match (&self.hostfile, &self.machinefile) {
            (Some(path), _) => Some(HostList::from_file(path)?),
            (_, Some(path)) => Some(HostList::from_file(path)?.bare_names_as_cores(false)),
            _ => host_list("-hosts", &self.hosts)?,
        })
    }
}

/// Joins the values of a flag that takes hosts.
pub(super) fn host_list(flag: &str, values: &[String]) -> Result<Option<HostList>, UsageError> {
    let list = (!values.is_empty()).then(|| HostList::parse(&values.join("\n")));
    list.transpose()
        .map_err(|error| UsageError(format!("{flag}: {error}")))
}

/// Builds the job from its parts. Also returns the host list that applies to the whole job.
pub(super) fn job(
    parts: &[Part],
    settings: Vec<OwnSettings>,
    variables: &Variables,
) -> Result<(Job, Option<HostList>), UsageError> {
    let (shared, own): (Vec<&Part>, Vec<&Part>) =
        parts.iter().partition(|part| part.command.is_empty());
    let mut job_hosts = None;
    for Part { flags, .. } in &shared {
        if flags.ranks().is_some() {
            return Err(UsageError(
                "with a config file, -n goes on the line of each program".into(),
            ));
        }
        for hosts in [flags.listed_hosts()?, host_list("-host", &flags.host)?]
            .into_iter()
            .flatten()
        {
            if job_hosts.replace(hosts).is_some() {
                return Err(UsageError("the job's hosts are given twice".into()));
            }
        }
    }

    let is_alone = own.len() == 1;
    let mut programs = Vec::new();
    let mut settings = settings.into_iter();
    for Part { flags, command, .. } in own {
        let mut program = Program::new(&command[0]);
        program.args(&command[1..]);
        apply_shared_flags!(program, flags);
        if let Some(name) =
            (flags.pset.as_ref()).or(shared.iter().find_map(|part| part.flags.pset.as_ref()))
        {
            program.process_set(name);
        }
        let default = if is_alone { &["PALS_NRANKS"][..] } else { &[] };
        let mut ranks = variables.flag_or(flags.ranks(), default, values::count)?;
        let typed = (flags.soft.as_ref()).or(shared.iter().find_map(|it| it.flags.soft.as_ref()));
        if let Some(soft) = variables.flag_or(typed.cloned(), &["PALS_SOFT"], soft)? {
            ranks = Some(soft.lower(ranks)?);
        }
        if !is_alone && !flags.envexcl.is_empty() {
            let advice = "use -genvexcl, or put env -u NAME in front of the program";
            return Err(unsupported("-envexcl for one of several programs", advice));
        }
        if let Some(ranks) = ranks {
            program.ranks(ranks);
        }
        let (mut listed, mut hosts) = (flags.listed_hosts()?, host_list("-host", &flags.host)?);
        if programs.is_empty() && job_hosts.is_none() {
            job_hosts = listed.take().or_else(|| hosts.take_if(|_| is_alone));
        }
        if let Some(hosts) = hosts.or(listed) {
            program.hosts(hosts);
        }
        let own = settings.next().unwrap_or_default();
        if let Some(request) = own.pinning {
            program.pinning(request);
        }
        if let Some(distribution) = own.distribution {
            program.distribution(distribution);
        }
        programs.push(program);
    }

    let mut programs = programs.into_iter();
    let mut job = Job::from(programs.next().ok_or_else(UsageError::no_program)?);
    for program in programs {
        job.program(program);
    }
    for name in parts.iter().flat_map(|part| &part.flags.envexcl) {
        job.env_remove(name);
    }
    // These are set first, so that any flag overrides them.
    if let Some(inherit) = environment::inherit_by_variable(variables)? {
        job.inherit(inherit);
    }
    if let Some(directory) = variables.get("PALS_WDIR") {
        job.current_dir(directory);
    }
    for Part { flags, .. } in shared {
        apply_shared_flags!(job, flags);
    }
    Ok((job, job_hosts))
}
