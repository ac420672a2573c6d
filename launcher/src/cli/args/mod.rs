//! The command line: one grammar for the spellings of Hydra, Intel MPI, Open MPI and Cray PALS.
//!
//! [`words`] normalizes the arguments into the form that clap reads. Each group of flags is then
//! parsed, and resolved against the environment into the library's [`Job`]. Every flag is obeyed,
//! refused, or listed in [`inert`]; none is silently dropped.

mod configfile;
mod diagnosis;
mod embedding;
mod endings;
mod environment;
mod files;
mod gpus;
mod inert;
mod inert_variables;
mod launch;
mod libraries;
mod limits;
mod manual;
mod mca;
mod mca_files;
mod modes;
mod part;
mod peer;
mod pinning;
mod placement;
mod programs;
mod runtime_options;
mod staging;
mod streams;
mod table;
mod values;
mod virtual_hosts;
mod words;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use crate::Job;

pub use diagnosis::StatusRequest;
pub use embedding::PoolScript;
use part::Part;
use table::{Group, Table, Word};
use values::Variables;
use words::Section;

/// A caller's variables, each a name and a value.
pub type Environment = Arc<[(OsString, OsString)]>;

/// What the command line asks for.
pub enum Invocation {
    /// Text for standard output, such as the help.
    Print(Vec<u8>),
    /// A job or a pool to run, check or plan.
    Launch(Box<LaunchOptions>),
    /// A report on jobs that are running.
    Status(StatusRequest),
}

/// A job, and what to show about it.
pub struct LaunchOptions {
    /// The job, with every flag and variable applied.
    pub job: Job,
    /// Settings that have no effect, one line each.
    pub notices: Vec<String>,
    /// With `--dry-run`, how to print the plan.
    pub dry_run: Option<Format>,
    /// The machine that a dry run plans for, in place of the real hosts.
    pub topology: Option<String>,
    /// `-print-rank-map`.
    pub print_rank_map: bool,
    /// `--check`.
    pub check: bool,
    /// `--summary`.
    pub summary: bool,
    /// Whether the flags send standard error where standard output goes.
    pub merges_stderr: bool,
    /// Where the job's events go.
    pub events: Option<std::path::PathBuf>,
    /// With `--pool`, the script to run. `job` then only names the pool's hosts.
    pub pool: Option<PoolScript>,
    /// How many times `-v` was given.
    pub verbosity: u8,
}

/// How a dry run prints its plan.
#[derive(Clone, Copy)]
pub enum Format {
    /// A table.
    Text,
    /// `--json`.
    Json,
}

/// A command line, variable or file that cannot be used, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(String);

impl UsageError {
    fn no_program() -> Self {
        Self("no program to run; try rankrun -n 2 ./a.out, or see rankrun --help".into())
    }
}

impl From<clap::Error> for UsageError {
    fn from(error: clap::Error) -> Self {
        let text = error.to_string();
        let cause = text
            .trim_start_matches("error: ")
            .split("\n\n")
            .next()
            .unwrap_or_default();
        Self(cause.lines().map(str::trim).collect::<Vec<_>>().join(" "))
    }
}

impl From<crate::hosts::Error> for UsageError {
    fn from(error: crate::hosts::Error) -> Self {
        Self(error.to_string())
    }
}

/// Reads the arguments that follow the command's own name.
///
/// `on_time_limit` gets the job's time limit before any file is read, since a read may hang, and
/// again once a config file or `-genv` may have changed it.
pub fn parse(
    typed: impl IntoIterator<Item = OsString>,
    on_time_limit: impl FnMut(Duration),
) -> Result<Invocation, UsageError> {
    read(
        typed,
        Vec::new(),
        &std::env::vars_os().collect(),
        on_time_limit,
    )
}

/// Reads the `flags` for a `command` that is given apart from them, and in which a `:` is therefore
/// an ordinary argument. Settings come from `environment`, and the ranks inherit it.
///
/// The flags `added` are read after the user's `flags`, and are never taken for a missing value.
pub fn parse_for(
    mut flags: Vec<OsString>,
    added: Vec<OsString>,
    command: Vec<OsString>,
    environment: &Environment,
) -> Result<Invocation, UsageError> {
    if !added.is_empty() {
        words::split(&mut Table::default(), flags.clone(), &mut Vec::new())?;
        flags.extend(added);
    }
    let mut invocation = read(flags, command, environment, drop)?;
    if let Invocation::Launch(launch) = &mut invocation {
        launch.job.caller_env(environment.clone());
    }
    Ok(invocation)
}

fn read(
    typed: impl IntoIterator<Item = OsString>,
    command: Vec<OsString>,
    environment: &Environment,
    mut on_time_limit: impl FnMut(Duration),
) -> Result<Invocation, UsageError> {
    let inherited = Variables::new(environment, Vec::new(), &[]);
    let mut table = Table::default();
    let mut words = Vec::new();
    let mut sections = words::split(&mut table, typed, &mut words)?;
    if let Some(last) = sections.last_mut().filter(|_| !command.is_empty()) {
        if let Some(word) = last.command.first() {
            return Err(UsageError(format!(
                "{word:?} is neither a flag nor a flag's value"
            )));
        }
        last.command = command;
    }
    if let Some(document) = table.read::<modes::Flags>(Group::Modes, &words)?.document() {
        return Ok(Invocation::Print(document.render()));
    }
    let diagnosis: diagnosis::Flags = table.read(Group::Diagnosis, &words)?;
    if let Some(request) = diagnosis.status(&sections, words.len())? {
        return Ok(Invocation::Status(request));
    }
    diagnosis.allow_missing_program(&mut sections);
    let script = table
        .read::<embedding::Flags>(Group::Embedding, &words)?
        .script(&sections, &words)?;
    // A pool's script has no time limit: a variable's is for the launches in it.
    let mut on_time_limit = |limit| {
        if script.is_none() {
            on_time_limit(limit);
        }
    };
    // A bad value is ignored here, because `resolve` reports it.
    let endings = table.read::<endings::Flags>(Group::Endings, &words);
    if let Ok(Some(limit)) = endings.and_then(|flags| flags.time_limit(&inherited)) {
        on_time_limit(limit);
    }
    let parts = parts(&mut table, sections, &mut words, &inherited)?;
    let mut launch = resolve(&mut table, &parts, &words, &inherited, &mut on_time_limit)?;
    let embedding: embedding::Flags = table.read(Group::Embedding, &words)?;
    match script {
        Some(script) => {
            launch.pool = Some(embedding::pool_script(script, &words));
            // Keep only notices about flags: each launch in the pool reports those about variables.
            launch.notices.retain(|notice| notice.starts_with('-'));
        }
        None => embedding.apply(&mut launch.job, &words, &inherited, &mut launch.notices)?,
    }
    launch.events = embedding.events;
    Ok(Invocation::Launch(Box::new(launch)))
}

/// Parses the `:`-separated parts of the command line, and the lines of a config file.
fn parts(
    table: &mut Table,
    sections: Vec<Section>,
    words: &mut Vec<Word>,
    inherited: &Variables,
) -> Result<Vec<Part>, UsageError> {
    let parts = sections
        .into_iter()
        .map(|section| Part::read(table, section));
    let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
    let has_no_program = |part: &Part| part.command.is_empty();
    let by_variable = || match &parts[..] {
        [only] if has_no_program(only) => inherited.get("PALS_CONFIGFILE").map(Into::into),
        _ => None,
    };
    let typed = parts.iter().find_map(|part| part.flags.configfile.clone());
    match (typed.or_else(by_variable), &parts[..]) {
        (Some(path), [only]) if has_no_program(only) => {
            parts.extend(configfile::read(table, &path, words)?)
        }
        (Some(_), _) => {
            return Err(UsageError(
                "give the programs in the config file or on the command line, not both".into(),
            ));
        }
        (None, [only]) if has_no_program(only) => {
            // A flag that lacks its value may have consumed the program's name. Its error is more
            // useful.
            table.check(words)?;
            return Err(UsageError::no_program());
        }
        (None, all) if all.iter().any(has_no_program) => {
            return Err(UsageError("a ':' needs a program on each side".into()));
        }
        (None, _) => {}
    }
    Ok(parts)
}

fn resolve(
    table: &mut Table,
    parts: &[Part],
    words: &[Word],
    inherited: &Variables,
    on_time_limit: &mut dyn FnMut(Duration),
) -> Result<LaunchOptions, UsageError> {
    let mut notices = inert::check(words)?;
    let environment: environment::Flags = table.read(Group::Environment, words)?;
    let assigned = environment.assigned(inherited, &mut notices);
    let (shared, own): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part.command.is_empty());
    let shared = shared.iter().flat_map(|part| part.flags.assigned());
    let own: Vec<_> = own.iter().map(|part| part.flags.assigned()).collect();
    let mut variables = Variables::new(
        &inherited.environment,
        shared.chain(&assigned).cloned().collect(),
        &own,
    );
    let endings: endings::Flags = table.read(Group::Endings, words)?;
    if let Some(limit) = endings.time_limit(&variables)? {
        on_time_limit(limit);
    }
    let from_parameters = environment.read_parameters(&mut variables, &mut notices);
    let words = &mut mca::with_flags(words, &variables)?;
    let own_settings = programs::separate(table, parts, words, &variables, &mut notices)?;

    let (mut job, hosts) = part::job(parts, own_settings, &variables)?;
    for (name, value) in assigned.into_iter().chain(from_parameters) {
        job.env(name, value);
    }
    environment.apply(&mut job, &variables)?;
    let has_framework = environment.has_framework();
    environment
        .limits
        .apply(&mut job, &variables, &mut notices)?;
    let merges_stderr = table
        .read::<streams::Flags>(Group::Streams, words)?
        .apply(&mut job, &variables)?;
    let may_restart = endings.restarts.is_some();
    endings.apply(&mut job, &variables)?;
    let launch: launch::Flags = table.read(Group::Launch, words)?;
    let virtual_hosts: virtual_hosts::Flags = table.read(Group::VirtualHosts, words)?;
    virtual_hosts.apply(&mut job, words, &launch, &mut notices)?;
    job.launcher(launch.launcher(has_framework, &variables, &mut notices)?);

    let staging: staging::Flags = table.read(Group::Staging, words)?;
    staging.apply(&mut job, &variables)?;

    let diagnosis: diagnosis::Flags = table.read(Group::Diagnosis, words)?;
    diagnosis.apply(&mut job, &variables, may_restart)?;
    let modes: modes::Flags = table.read(Group::Modes, words)?;
    let format = if modes.json {
        Format::Json
    } else {
        Format::Text
    };
    let mut pinning: pinning::Flags = table.read(Group::Pinning, words)?;
    let topology = pinning.topology.take();
    let dry_run = modes.dry_run || topology.is_some();
    if modes.json && !dry_run {
        return Err(UsageError("--json needs --dry-run or --topology".into()));
    }
    let across = pinning.apply(&mut job, dry_run && !modes.json, &variables, &mut notices)?;
    table
        .read::<placement::Flags>(Group::Placement, words)?
        .apply(&mut job, hosts, across, &variables, &mut notices)?;
    notices.extend(inert::unread_files(words, &variables));
    notices.extend(inert_variables::check(&variables)?);
    variables.parameters.check()?;
    notices.extend(variables.notices());
    if diagnosis.check && dry_run {
        return Err(UsageError(
            "--check visits the hosts, and so goes with neither --dry-run nor --topology".into(),
        ));
    }
    Ok(LaunchOptions {
        job,
        notices,
        dry_run: dry_run.then_some(format),
        topology,
        check: diagnosis.check,
        summary: diagnosis.summary,
        print_rank_map: modes.print_rank_map,
        merges_stderr,
        events: None,
        pool: None,
        verbosity: modes.verbose,
    })
}
