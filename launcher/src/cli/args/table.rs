//! The one table of flags, from which parsing, help, the man page and completions all come.
//!
//! The table is a list of groups, each a clap [`Args`]. Building all of them would take a good part
//! of a whole launch, so a group is built only when a flag is not found in those before it, and is
//! parsed only if one of its flags was typed.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::{
    UsageError, endings, environment, inert, launch, modes, part, pinning, placement, streams,
};

/// A group of flags. The most used come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Group {
    /// The flags that hold for one program. All others hold for the job, wherever they stand.
    Part,
    Placement,
    Pinning,
    Streams,
    Environment,
    Launch,
    Endings,
    Embedding,
    Modes,
    Diagnosis,
    Staging,
    VirtualHosts,
    Inert,
}

type AddFlags = fn(Command) -> Command;

/// In the order of [`Group`].
const GROUPS: &[(Group, AddFlags)] = &[
    (Group::Part, part::Flags::augment_args),
    (Group::Placement, placement::Flags::augment_args),
    (Group::Pinning, pinning::Flags::augment_args),
    (Group::Streams, streams::Flags::augment_args),
    (Group::Environment, environment::Flags::augment_args),
    (Group::Launch, launch::Flags::augment_args),
    (Group::Endings, endings::Flags::augment_args),
    (Group::Embedding, super::embedding::Flags::augment_args),
    (Group::Modes, modes::Flags::augment_args),
    (Group::Diagnosis, super::diagnosis::Flags::augment_args),
    (Group::Staging, super::staging::Flags::augment_args),
    (
        Group::VirtualHosts,
        super::virtual_hosts::Flags::augment_args,
    ),
    (Group::Inert, inert::add_flags),
];

/// A flag in the one spelling that clap knows, such as `--np=4`.
pub(super) type Word = (Group, OsString);

/// The groups built so far.
#[derive(Default)]
pub(super) struct Table {
    built: Vec<Command>,
}

impl Table {
    /// The flag that has this name, given without dashes.
    pub(super) fn find(&mut self, name: &str) -> Option<(Group, &Arg)> {
        let (group, position) = GROUPS.iter().find_map(|&(group, _)| {
            let position = self
                .command(group)
                .get_arguments()
                .position(|arg| is_named(arg, name));
            Some((group, position?))
        })?;
        Some((group, self.command(group).get_arguments().nth(position)?))
    }

    /// Parses those of `words` that belong to `group`.
    pub(super) fn read<T: FromArgMatches + Default>(
        &mut self,
        group: Group,
        words: &[Word],
    ) -> Result<T, UsageError> {
        match self.matches(group, words)? {
            Some(mut matches) => Ok(T::from_arg_matches_mut(&mut matches)?),
            None => Ok(T::default()),
        }
    }

    /// Parses every group, and returns the first error.
    pub(super) fn check(&mut self, words: &[Word]) -> Result<(), UsageError> {
        GROUPS
            .iter()
            .try_for_each(|&(group, _)| self.matches(group, words).map(drop))
    }

    /// `None` if no word belongs to the group.
    fn matches(&mut self, group: Group, words: &[Word]) -> Result<Option<ArgMatches>, UsageError> {
        let own = words.iter().filter(|word| word.0 == group);
        let mut own = own.map(|word| &word.1).peekable();
        if own.peek().is_none() {
            return Ok(None);
        }
        Ok(Some(self.command(group).try_get_matches_from_mut(own)?))
    }

    fn command(&mut self, group: Group) -> &mut Command {
        while self.built.len() <= group as usize {
            self.built.push(GROUPS[self.built.len()].1(empty()));
        }
        &mut self.built[group as usize]
    }
}

fn empty() -> Command {
    Command::new("rankrun")
        .no_binary_name(true)
        .disable_help_flag(true)
        .disable_version_flag(true)
}

fn is_named(arg: &Arg, name: &str) -> bool {
    if let &[letter] = name.as_bytes() {
        arg.get_short() == Some(char::from(letter))
    } else {
        arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name))
    }
}

/// Every group in one command.
pub(super) fn whole() -> Command {
    GROUPS
        .iter()
        .fold(empty(), |command, (_, add_flags)| add_flags(command))
}

/// The closest match for a mistyped flag name, if any is close. Inert flags are not suggested.
pub(super) fn closest_match(name: &str) -> Option<String> {
    const CLOSE: f64 = 0.85;
    let name = name.to_lowercase();
    // One wrong letter in a short name such as `ppn` scores below that.
    let is_one_typo = |known: &str| name.len() > 2 && strsim::osa_distance(&name, known) == 1;
    let effective = GROUPS.iter().filter(|(group, _)| *group != Group::Inert);
    let command = effective.fold(empty(), |command, (_, add_flags)| add_flags(command));
    command
        .get_arguments()
        .flat_map(names)
        .map(|known| (strsim::jaro_winkler(&name, &known), known))
        .filter(|(similarity, known)| *similarity >= CLOSE || is_one_typo(known))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

/// Every name of a flag, without dashes.
fn names(arg: &Arg) -> impl Iterator<Item = String> {
    let long = arg
        .get_long()
        .into_iter()
        .chain(arg.get_all_aliases().unwrap_or_default());
    long.map(String::from)
        .chain(arg.get_short().map(String::from))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn no_two_flags_share_a_spelling() {
        whole().debug_assert();
        assert!(
            GROUPS
                .iter()
                .enumerate()
                .all(|(index, (group, _))| *group as usize == index)
        );
    }

    /// Every way to type every flag.
    fn spellings() -> Vec<String> {
        let names: Vec<String> = whole().get_arguments().flat_map(names).collect();
        names
            .iter()
            .flat_map(|name| [format!("-{name}"), format!("--{name}")])
            .collect()
    }

    #[test]
    fn the_normaliser_knows_every_spelling_in_the_table() {
        let mut table = Table::default();
        for spelling in spellings() {
            let typed = [&spelling, "fwd", "1", "program"].map(OsString::from);
            if let Err(error) = crate::cli::args::words::split(&mut table, typed, &mut Vec::new()) {
                panic!("{spelling}: {error}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_command_line_is_read_or_refused_with_its_cause_alone(
            typed in prop::collection::vec(
                prop_oneof![select(spellings()), "(-|--|-n|:|=|0|2|a|,|é|\n|%|\\[|\\*){0,3}"],
                0..6,
            ),
        ) {
            let typed = typed.into_iter().chain(["program".into()]).map(OsString::from);
            if let Err(UsageError(message)) = crate::cli::args::parse(typed, |_| {}) {
                prop_assert!(!message.is_empty() && !message.starts_with("error"), "{}", message);
                prop_assert!(!message.contains("Usage:"), "{}", message);
            }
        }
    }

    #[test]
    fn a_plain_launch_builds_one_group() {
        let mut table = Table::default();
        assert!(table.find("n").is_some() && table.find("hostfile").is_some());
        assert_eq!(table.built.len(), 1);
    }
}
