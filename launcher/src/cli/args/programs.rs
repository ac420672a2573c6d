//! The placement and binding flags that each program of a job may have for itself.
//!
//! Flags that agree hold for the whole job wherever they stand, as in Hydra. Once they differ, each
//! program has its own, and gets those of the first program that go with them.

use std::ffi::OsStr;

use super::part::Part;
use super::table::{Group, Table, Word};
use super::values::{Variables, split_at_equals};
use super::{UsageError, pinning, placement};
use crate::pinning::{AcrossHosts, BindRequest};
use crate::placement::Distribution;

const FLAGS: [&str; 17] = [
    "--ppn",
    "--pernode",
    "--map-by",
    "--npersocket",
    "--bysocket",
    "--bycore",
    "--bind-to",
    "--bind-to-core",
    "--bind-to-socket",
    "--bind-to-none",
    "--cpus-per-proc",
    "--cpu-bind",
    "--depth",
    "--mem-bind",
    "--gpus-per-rank",
    "--share-gpus",
    "--gpu-bind",
];

fn name((_, word): &Word) -> &OsStr {
    split_at_equals(word).0
}

/// Whether each program may have its own value of this flag.
pub(super) fn is_per_program(word: &Word) -> bool {
    FLAGS.iter().any(|flag| name(word) == *flag)
}

/// What a program's flags decide. `None` where that is the same as for the job.
#[derive(Clone, Default)]
pub(super) struct OwnSettings {
    pub(super) pinning: Option<BindRequest>,
    pub(super) distribution: Option<Distribution>,
}

/// What one set of flags means.
struct Meaning {
    request: BindRequest,
    across: AcrossHosts,
    distribution: Distribution,
    notices: Vec<String>,
}

struct Reader<'a> {
    table: &'a mut Table,
    variables: &'a Variables,
    /// The job's flags, less those that a program may have.
    common: Vec<Word>,
    ranks: Option<u32>,
}

/// Returns the settings of each program, or none if the job's hold for all. `words` has the flags
/// of all programs, and is left with those of the job.
pub(super) fn separate(
    table: &mut Table,
    parts: &[Part],
    words: &mut Vec<Word>,
    variables: &Variables,
    notices: &mut Vec<String>,
) -> Result<Vec<OwnSettings>, UsageError> {
    let (shared, programs): (Vec<_>, Vec<_>) = parts.iter().partition(|it| it.command.is_empty());
    let mut defaults: Vec<Word> = Vec::new();
    for word in shared.iter().flat_map(|part| &part.per_program) {
        defaults.extend((!defaults.contains(word)).then(|| word.clone()));
    }
    let is_shared = |word: &&Word| defaults.iter().any(|it| name(it) == name(word));
    let first = programs.iter().take(1).flat_map(|it| &it.per_program);
    let first = Vec::from_iter(first.filter(|word| !is_shared(word)).cloned());
    let (common, all): (Vec<_>, Vec<_>) = words.iter().cloned().partition(|it| !is_per_program(it));
    let later = all
        .iter()
        .filter(|it| !defaults.contains(it) && !first.contains(it));
    let later = Vec::from_iter(later.map(|(_, word)| word.to_string_lossy()));
    if later.is_empty() && (first.is_empty() || defaults.is_empty()) {
        return Ok(Vec::new());
    }

    let ranks = programs
        .iter()
        .try_fold(0, |sum: u32, part| sum.checked_add(part.flags.ranks()?));
    let mut reader = Reader {
        table,
        variables,
        common,
        ranks,
    };
    if reader.read(&all).is_ok() {
        notices.extend((!later.is_empty()).then(|| {
            format!(
                "{} holds for every program, because no other gives a different value",
                later.join(" ")
            )
        }));
        return Ok(Vec::new());
    }

    let (defaults, job) = reader.with_defaults(&defaults, &first)?;
    *words = [&reader.common[..], &defaults].concat();
    let mut settings = Vec::new();
    for program in programs {
        let (_, own) = reader.with_defaults(&program.per_program, &defaults)?;
        let lists_ranks = job.across.hosts_by_rank.is_some();
        if (&own.across.hosts_by_rank, &own.across.host_file)
            != (&job.across.hosts_by_rank, &job.across.host_file)
            || lists_ranks && own.distribution != job.distribution
        {
            return Err(UsageError(
                "a rank file or --map-by seq:FILE places every rank, so no program may be placed differently".into(),
            ));
        }
        // These modifiers of a program's flags concern the whole job.
        for (is_set, group, flag) in [
            (own.request.describe, Group::Pinning, "--report-bindings"),
            (own.request.oversubscribe, Group::Pinning, "--oversubscribe"),
            (own.across.skip_this_host, Group::Placement, "--nolocal"),
        ] {
            let word = (group, flag.into());
            words.extend((is_set && !words.contains(&word)).then_some(word));
        }
        for notice in own.notices {
            let is_new = !job.notices.contains(&notice) && !notices.contains(&notice);
            notices.extend(is_new.then_some(notice));
        }
        settings.push(OwnSettings {
            pinning: Some(own.request).filter(|own| *own != job.request),
            distribution: Some(own.distribution).filter(|own| *own != job.distribution),
        });
    }
    Ok(settings)
}

impl Reader<'_> {
    fn read(&mut self, flags: &[Word]) -> Result<Meaning, UsageError> {
        let words = [&self.common[..], flags].concat();
        let mut notices = Vec::new();
        let pinning: pinning::Flags = self.table.read(Group::Pinning, &words)?;
        let (mut request, across) = pinning.resolve(self.ranks, self.variables, &mut notices)?;
        let placement: placement::Flags = self.table.read(Group::Placement, &words)?;
        let distribution =
            placement.distribution(&mut request, &across, self.variables, &mut notices)?;
        Ok(Meaning {
            request,
            across,
            distribution,
            notices,
        })
    }

    /// The flags `own`, with as many of `defaults` as neither contradict nor override them, and
    /// themselves have an effect.
    fn with_defaults(
        &mut self,
        own: &[Word],
        defaults: &[Word],
    ) -> Result<(Vec<Word>, Meaning), UsageError> {
        if own.is_empty() {
            return Ok((defaults.into(), self.read(defaults)?));
        }
        let is_unset = |word: &&Word| own.iter().all(|it| name(it) != name(word));
        let defaults = Vec::from_iter(defaults.iter().filter(is_unset));
        // It may fail only for lack of a default, as `--share-gpus` does.
        let alone = self.read(own);
        let idle_flags = |meaning: &Meaning| {
            let is_about_flag = |it: &&String| it.starts_with('-') || it.starts_with("PE=");
            meaning.notices.iter().filter(is_about_flag).count()
        };
        // Some defaults, such as `--bind-to` and `--depth`, mean something else when taken singly.
        let mut subsets = Vec::from_iter(1..1u32 << defaults.len());
        subsets.sort_by_key(|subset| subset.count_zeros());
        for subset in subsets {
            let chosen = (0..)
                .zip(&defaults)
                .filter(|(bit, _)| subset >> bit & 1 == 1);
            let flags = Vec::from_iter(chosen.map(|(_, word)| *word).chain(own).cloned());
            let Ok(meaning) = self.read(&flags) else {
                continue;
            };
            let keeps_own = alone.as_ref().map_or(true, |alone| {
                idle_flags(&meaning) <= idle_flags(alone)
                    && (meaning.distribution.fill_hosts || !alone.distribution.fill_hosts)
                    && (meaning.distribution.ranks_per_host.is_none() || !alone.across.sequential)
            });
            if keeps_own {
                return Ok((flags, meaning));
            }
        }
        Ok((own.into(), alone?))
    }
}
