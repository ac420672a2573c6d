//! The normaliser: from what was typed to the programs, and to flags in the form that clap reads.
//!
//! A flag takes one dash or two, and its value after `=` or as the next word. The table says how
//! many words that is, so a value is never taken for the program or for a `:`. From the program to
//! the next `:`, words are the program's own and are kept byte for byte.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::ArgAction;

use super::UsageError;
use super::table;
use super::table::{Group, Table, Word};
use super::values::{ASSIGNMENT, split_at_equals};

/// The part of a command line between two colons.
#[derive(Debug, Default)]
pub(super) struct Section {
    /// The flags of [`Group::Part`].
    pub(super) flags: Vec<Word>,
    /// The flags that a program may have for itself or share with the job, which has them too.
    pub(super) per_program: Vec<Word>,
    /// The program and its arguments; empty if the section has only flags.
    pub(super) command: Vec<OsString>,
}

/// Splits `typed` into at least one section, adding the flags that hold for the whole job to `job`.
pub(super) fn split(
    table: &mut Table,
    typed: impl IntoIterator<Item = OsString>,
    job: &mut Vec<Word>,
) -> Result<Vec<Section>, UsageError> {
    let mut typed = typed.into_iter();
    let mut sections = Vec::new();
    let mut section = Section::default();
    let mut reads_flags = true;
    while let Some(word) = typed.next() {
        // A pool's script has arguments of its own, which may be a whole launch with colons.
        if word == ":" && !job.iter().any(|(_, flag)| flag == super::embedding::POOL) {
            sections.push(std::mem::take(&mut section));
            reads_flags = true;
        } else if reads_flags && word == "--" {
            reads_flags = false;
        } else if reads_flags && (word == "-vv" || word == "-vvv") {
            let (once, _) = flag(table, "-v".as_ref(), &mut typed)?;
            job.extend(std::iter::repeat_n(once, word.len() - 1));
        } else if reads_flags && is_flag(&word) {
            let (flag, repeats) = flag(table, &word, &mut typed)?;
            if let Some(directives) = super::runtime_options::expand(&flag.1) {
                let flags = Vec::from_iter(directives?.into_iter().map(OsString::from));
                split(table, flags, job)?;
                continue;
            }
            if super::programs::is_per_program(&flag) {
                refuse_second_value(&section.per_program, &flag.1, "one program")?;
                if !section.per_program.contains(&flag) {
                    section.per_program.push(flag.clone());
                }
            } else if flag.0 != Group::Part && !repeats {
                refuse_second_value(job, &flag.1, "the whole job")?;
            }
            let flags = if flag.0 == Group::Part {
                &mut section.flags
            } else {
                &mut *job
            };
            // Build systems and MPMD lines often say the same thing twice.
            if repeats || !flags.contains(&flag) {
                flags.push(flag);
            }
        } else {
            reads_flags = false;
            section.command.push(word);
        }
    }
    sections.push(section);
    Ok(sections)
}

/// Refuses a flag that is given two different values for `scope`.
fn refuse_second_value(given: &[Word], word: &OsStr, scope: &str) -> Result<(), UsageError> {
    let (name, Some(second)) = split_at_equals(word) else {
        return Ok(());
    };
    let earlier = given.iter().map(|(_, word)| split_at_equals(word));
    let mut values = earlier.filter_map(|(earlier, value)| value.filter(|_| earlier == name));
    match values.find(|first| *first != second) {
        Some(first) => Err(UsageError(format!(
            "{} holds for {scope}, and is given as {} and as {}",
            name.display(),
            first.display(),
            second.display()
        ))),
        None => Ok(()),
    }
}

/// The flags whose number may follow without a space, as in `-n4`.
const COUNTS: [&str; 6] = ["n", "np", "N", "c", "d", "ppn"];

/// What word processors and web pages turn dashes into.
const LONG_DASHES: [char; 3] = ['\u{2013}', '\u{2014}', '\u{2212}'];

fn is_flag(word: &OsStr) -> bool {
    word.as_bytes().starts_with(b"-") || word.to_string_lossy().starts_with(LONG_DASHES)
}

/// Reads one flag with its value. Also returns whether the flag accumulates when repeated.
fn flag(
    table: &mut Table,
    word: &OsStr,
    rest: &mut impl Iterator<Item = OsString>,
) -> Result<(Word, bool), UsageError> {
    let (spelling, mut attached) = split_at_equals(word);
    let spelling = spelling.to_string_lossy();
    let mut name = match &*spelling {
        // Two names depend on the number of dashes. `-env` is Hydra's, for one program, and `--env`
        // is PALS's, for the job.
        "--env" => "genv",
        // `-check` is Intel's, and runs the job, while `--check` only visits the hosts.
        "-check" => "check_mpi",
        other => other
            .strip_prefix("--")
            .or(other.strip_prefix('-'))
            .unwrap_or(other),
    };
    let letters = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if attached.is_none() && letters.len() < name.len() && COUNTS.contains(&letters) {
        attached = Some(OsStr::new(&name[letters.len()..]));
        name = letters;
    }
    let Some((group, arg)) = table.find(name) else {
        return Err(unknown(&spelling));
    };

    let mut next = || {
        let wanted = arg
            .get_value_names()
            .and_then(<[_]>::first)
            .map_or("VALUE", |name| name.as_str());
        rest.next()
            .ok_or_else(|| UsageError(format!("{spelling} needs a value: {spelling} {wanted}")))
    };
    let mut value = match attached {
        Some(value) => Some(value.to_owned()),
        None if arg.get_action().takes_values() => Some(next()?),
        None => None,
    };
    if let Some(value) = &mut value
        && arg
            .get_value_names()
            .is_some_and(|names| names == [ASSIGNMENT])
        && !value.as_bytes().contains(&b'=')
    {
        value.push("=");
        value.push(next()?);
    }

    let mut word = OsString::from(match arg.get_long() {
        Some(long) => format!("--{long}"),
        None => format!("-{name}"),
    });
    if let Some(value) = value {
        word.push("=");
        word.push(value);
    }
    Ok((
        (group, word),
        matches!(arg.get_action(), ArgAction::Append | ArgAction::Count),
    ))
}

fn unknown(spelling: &str) -> UsageError {
    let name = spelling.trim_start_matches('-');
    let advice = if name.contains(LONG_DASHES) {
        "it has a typographic dash where '-' belongs".to_owned()
    } else if let Some(known) = table::closest_match(name) {
        let dashes = if spelling.starts_with("--") || known == "check" {
            "--"
        } else {
            "-"
        };
        format!("did you mean {dashes}{known}?")
    } else {
        "see rankrun --help".to_owned()
    };
    UsageError(format!(
        "unknown flag {}; {advice}",
        spelling.escape_debug()
    ))
}
