//! The report on a job whose start-up has stalled, or that a timeout or SIGTERM is ending.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use rankrun_tree::protocol::{Activity, Phase};

use super::stacks::Stacks;
use super::{RankGroup, RankStatus, Survey, activity_name, phase_name};
use crate::Failure;
use crate::hosts::fold;

/// How many groups of ranks, and how many names of variables, a report lists.
const LISTED_GROUPS: usize = 16;
const LISTED_NAMES: usize = 200;

/// What the ranks of a job were doing when it seemed stuck. It displays as one message of
/// several lines.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stall {
    /// What prompted the report.
    pub reason: StallReason,
    /// The state of the ranks.
    pub survey: Survey,
    /// The names of the caller's variables that a filter kept from the ranks.
    pub withheld: Vec<String>,
}

/// Why a [`Stall`] is reported.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum StallReason {
    /// Some ranks wait in start-up for others that have not reached the same point. The job goes
    /// on.
    StartUp {
        /// Their world.
        world: u32,
        /// How long the first waiting rank has waited.
        waited: Duration,
    },
    /// The time limit, the idle timeout or a SIGTERM is ending the job. The failure is also reported as an
    /// [`Event::Failed`](crate::Event::Failed).
    Ending(Failure),
    /// The survey has the [stacks](crate::Job::stacks) of a job that is ending. It follows
    /// [`Ending`](Self::Ending), and comes again for ranks that were in a handler for SIGTERM until the
    /// end of their grace period.
    Stacks,
}

impl Stall {
    /// The ranks that the others wait for. All of them, if the job is ending.
    pub fn suspects(&self) -> impl Iterator<Item = &RankStatus> {
        let late = self
            .survey
            .ranks
            .iter()
            .filter(|rank| rank.view.phase == Phase::BeforeInit);
        let late: HashSet<_> = late.map(|rank| (rank.world, &rank.host)).collect();
        // An initialized rank may wait for a late rank on its own host without entering a fence.
        let waits = move |rank: &RankStatus| {
            let is_responsive = matches!(
                rank.view.process.activity,
                Activity::Running | Activity::Sleeping
            );
            let is_held = is_responsive
                && rank.view.phase == Phase::Initialized
                && late.contains(&(rank.world, &rank.host));
            rank.view.in_fence || is_held
        };
        let is_suspect = move |rank: &&RankStatus| match self.reason {
            StallReason::StartUp { world, .. } => rank.world == world && !waits(rank),
            StallReason::Ending(_) | StallReason::Stacks => true,
        };
        self.survey.ranks.iter().filter(is_suspect)
    }
}

impl Display for Stall {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.reason {
            StallReason::StartUp { waited, .. } => {
                let waited = waited.as_secs_f64();
                write!(
                    f,
                    "start-up has stalled: after {waited} s, the other ranks still wait for:"
                )?;
            }
            StallReason::Ending(failure) => write!(f, "{failure}; what its ranks were doing:")?,
            StallReason::Stacks => return write_stacks(f, &self.survey),
        }
        let mut groups = RankGroup::by(self.suspects(), |rank| {
            let process = &rank.view.process;
            (phase_name(&rank.view), process.activity, &process.name)
        });
        // Small groups are the likely cause, so list them before the list is truncated.
        groups.sort_by_key(|group| (group.first().view.in_fence, group.0.len()));
        for group in groups.iter().take(LISTED_GROUPS) {
            write!(f, "\n  {}: {}", group.name(), describe(group))?;
        }
        if let more @ 1.. = groups
            .iter()
            .skip(LISTED_GROUPS)
            .map(|g| g.0.len())
            .sum::<usize>()
        {
            write!(f, "\n  and {more} more ranks")?;
        }
        write_silent(f, &self.survey)?;
        if !self.withheld.is_empty() {
            let (listed, more) = self
                .withheld
                .split_at(self.withheld.len().min(LISTED_NAMES));
            write!(
                f,
                "\n  variables withheld from the ranks: {}",
                listed.join(" ")
            )?;
            if !more.is_empty() {
                write!(f, " and {} more", more.len())?;
            }
        }
        Ok(())
    }
}

fn write_stacks(f: &mut Formatter<'_>, survey: &Survey) -> fmt::Result {
    if survey.ranks.is_empty() && survey.silent.is_empty() {
        return f.write_str("the ranks ended before their stacks could be read");
    }
    f.write_str("the ranks' stacks:")?;
    let tree = Stacks(&survey.ranks).to_string();
    for line in tree.lines().filter(|line| !line.is_empty()) {
        write!(f, "\n  {line}")?;
    }
    write_silent(f, survey)
}

fn write_silent(f: &mut Formatter<'_>, survey: &Survey) -> fmt::Result {
    match survey.silent.is_empty() {
        true => Ok(()),
        false => write!(f, "\n  {}: no answer", fold(&survey.silent)),
    }
}

fn describe(group: &RankGroup<'_>) -> String {
    let view = &group.first().view;
    let (phase, process) = (phase_name(view), &view.process);
    let activity = match process.activity {
        Activity::Unknown => return phase.into(),
        Activity::Running => format!("spinning or computing at {} CPU", group.cpu_use()),
        other => activity_name(other).into(),
    };
    let mut details = process.name.clone();
    if group.0.len() == 1 {
        details += &format!(", pid {}", process.pid);
    }
    let ages = group.0.iter().map(|rank| rank.view.process.age.as_secs());
    if let Some(age @ 1..) = ages.max() {
        details += &format!(", as seen {age} s earlier");
    }
    format!("{phase}, {activity} ({details})")
}
