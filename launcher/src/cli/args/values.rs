//! The kinds of value that several flags take, and the variables that stand in for flags.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::mca;
use super::mca::{Parameter, Parameters, Source};
use super::peer::PeerLauncher;
use super::{Environment, UsageError};
use crate::pinning::parse_switch;
use crate::placement::MAX_RANKS;

/// The name of a value that may also be typed as two words, `NAME VALUE`.
pub(super) const ASSIGNMENT: &str = "NAME=VALUE";

/// A name and its value.
pub(super) type Assignment = (OsString, OsString);

/// The text before the first `=`, and the text after it if there is one.
pub(super) fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word
        .as_bytes()
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    (halves.next().unwrap_or_default(), halves.next())
}

pub(super) fn assignment() -> impl TypedValueParser<Value = Assignment> {
    OsStringValueParser::new().try_map(|word| match split_at_equals(&word) {
        (name, Some(value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("the variable has no name"),
    })
}

/// A value that is not a valid number of ranks, cores or hosts.
#[derive(Debug, thiserror::Error)]
#[error("give a whole number from 1 to {MAX_RANKS}")]
pub(super) struct InvalidCount;

pub(super) fn count(text: &str) -> Result<u32, InvalidCount> {
    let count = text
        .trim()
        .parse()
        .ok()
        .filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or(InvalidCount)
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    // Thirty years, so that no deadline overflows.
    const MOST: f64 = 1e9;
    let seconds = text
        .trim()
        .parse()
        .ok()
        .filter(|seconds| (0.0..=MOST).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds, such as 90 or 0.5")
}

/// An on/off value. As in Open MPI, any number but 0 is on.
pub(super) fn boolean(text: &str) -> Result<bool, &'static str> {
    let text = text.trim();
    let number = || text.parse().ok().map(|number: i64| number != 0);
    parse_switch(text).or_else(number).ok_or("give 1 or 0")
}

/// Splits text into words as a shell would, expanding nothing.
pub(super) fn shell_words(text: &str) -> Result<Vec<String>, &'static str> {
    shlex::split(text).ok_or("a quotation mark is not closed")
}

/// The variables as the ranks will see them: what the command line sets beats the environment.
///
/// A name that starts with `OMPI_MCA_` or `PRTE_MCA_` finds that [parameter](mca) under any of its
/// names, in a flag, a variable or a file.
#[derive(Default)]
pub(super) struct Variables {
    /// The environment of the caller.
    pub(super) environment: Environment,
    pub(super) assigned: Vec<Assignment>,
    /// The names that `-env` sets for some programs only, or to different values.
    per_program: Vec<OsString>,
    /// The names in `per_program` that were looked up, each of which gets a notice.
    ignored: RefCell<BTreeSet<String>>,
    pub(super) parameters: Parameters,
    peer: OnceCell<Option<PeerLauncher>>,
}

impl Variables {
    /// Takes the job's variables, and adds those that all `programs` set to the same value.
    pub(super) fn new(
        environment: &Environment,
        assigned: Vec<Assignment>,
        programs: &[&[Assignment]],
    ) -> Self {
        let mut variables = Self {
            assigned,
            parameters: Parameters::from_environment(environment),
            environment: environment.clone(),
            ..Self::default()
        };
        let mut names: Vec<_> = programs
            .iter()
            .copied()
            .flatten()
            .map(|(name, _)| name)
            .collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            let mut settings = programs
                .iter()
                .map(|own| own.iter().rfind(|(set, _)| set == name));
            match settings.next().flatten() {
                Some(first) if settings.all(|other| other == Some(first)) => {
                    variables.assigned.push(first.clone());
                }
                _ => variables.per_program.push(name.clone()),
            }
        }
        let assigned = variables.assigned.iter();
        variables
            .parameters
            .extend(assigned.filter_map(|(name, value)| {
                Parameter::from_variable(name, value, Source::CommandLine)
            }));
        variables
    }

    /// A notice for each setting that was read for the whole job while a program has its own, and
    /// for each launcher parameter that was not read.
    pub(super) fn notices(self) -> Vec<String> {
        let ignored = self.ignored.into_inner().into_iter().map(|name| {
            format!("-env {name} has no effect on rankrun, which takes one value for the whole job; use -genv")
        });
        ignored.chain(self.parameters.notices()).collect()
    }

    /// The launcher that rankrun stands in for. The first call searches `PATH`.
    pub(super) fn peer(&self) -> Option<&PeerLauncher> {
        self.peer.get_or_init(PeerLauncher::find).as_ref()
    }

    /// The caller's value of a variable, whatever the command line sets.
    pub(super) fn inherited(&self, name: impl AsRef<OsStr>) -> Option<OsString> {
        let found = self
            .environment
            .iter()
            .find(|(set, _)| set == name.as_ref());
        found.map(|(_, value)| value.clone())
    }

    /// Whether the caller is inside a pool.
    pub(super) fn is_inside_pool(&self) -> bool {
        self.inherited(crate::POOL_VARIABLE)
            .is_some_and(|address| !address.is_empty())
    }

    /// A variable that is set and not empty.
    pub(super) fn get(&self, name: &str) -> Option<OsString> {
        let per_program = self
            .per_program
            .iter()
            .filter_map(|per_program| per_program.to_str());
        let ignored = per_program
            .filter(|per_program| *per_program == name || mca::are_synonyms(per_program, name));
        self.ignored.borrow_mut().extend(ignored.map(String::from));
        if mca::name_in(name).is_some() {
            return Some(self.parameter(name)?.value.clone());
        }
        let assigned = self.assigned.iter().rfind(|(assigned, _)| assigned == name);
        let value = assigned
            .map(|(_, value)| value.clone())
            .or_else(|| self.inherited(name));
        value.filter(|value| !value.is_empty())
    }

    /// How a message refers to the setting that [`get`](Self::get) finds: a parameter may come
    /// from a flag or a file.
    pub(super) fn label<'a>(&'a self, name: &'a str) -> &'a str {
        self.parameter(name).map_or(name, |set| &set.label)
    }

    /// Whether that setting comes from one of Open MPI's parameter files.
    pub(super) fn is_from_file(&self, name: &str) -> bool {
        self.parameter(name).is_some_and(Parameter::is_from_file)
    }

    fn parameter(&self, variable: &str) -> Option<&Parameter> {
        self.parameters.get(mca::name_in(variable)?)
    }

    /// The [label](Self::label) and value of the first of `names` that is set. Files count last.
    pub(super) fn first<'a>(&'a self, names: &[&'a str]) -> Option<(&'a str, OsString)> {
        let set = names
            .iter()
            .filter_map(|&name| Some((name, self.get(name)?)));
        let (name, value) = set.min_by_key(|(name, _)| self.is_from_file(name))?;
        Some((self.label(name), value))
    }

    /// The flag's value if it was given, else that of the first of `names` that is set.
    pub(super) fn flag_or<T, E: Display>(
        &self,
        flag: Option<T>,
        names: &[&str],
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, UsageError> {
        if flag.is_some() {
            // A parameter that the flag overrides needs no notice.
            names.iter().for_each(|name| _ = self.parameter(name));
            return Ok(flag);
        }
        let parse = |(name, value): (&str, OsString)| {
            let value = value.to_string_lossy();
            parse(&value)
                .map_err(|why| UsageError(format!("invalid value '{value}' for {name}: {why}")))
        };
        self.first(names).map(parse).transpose()
    }
}
