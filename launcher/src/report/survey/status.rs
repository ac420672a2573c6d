//! Displays a survey as a table, in which similar ranks share a row.

use std::fmt::{self, Display, Formatter};

use rankrun_pinning::CpuSet;

use super::stacks::Stacks;
use super::{RankGroup, RankStatus, Survey, activity_name, phase_name};
use crate::hosts::fold;
use crate::report::format::{format_size, write_table};

const HEADINGS: [&str; 9] = [
    "RANK", "HOST", "PID", "PROGRAM", "STATE", "PMI", "CPUS", "CPU", "MEMORY",
];
/// With more rows than this, ranks are grouped more coarsely.
const ROWS: usize = 24;
/// How many process ids or CPU lists one cell holds.
const LISTED: usize = 4;

impl Display for Survey {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.ranks.is_empty() {
            let headings = HEADINGS.map(String::from).into();
            let groups = self.grouped();
            let rows = [headings].into_iter().chain(groups.iter().map(row));
            write_table(f, &rows.collect::<Vec<_>>())?;
        }
        if !self.silent.is_empty() {
            writeln!(f, "no answer from {}", fold(&self.silent))?;
        }
        Stacks(&self.ranks).fmt(f)
    }
}

impl Survey {
    /// Groups similar ranks by host and CPUs. If that gives too many rows, groups them by host
    /// alone, and then across hosts.
    fn grouped(&self) -> Vec<RankGroup<'_>> {
        fn state(rank: &RankStatus) -> impl Ord + '_ {
            let process = &rank.view.process;
            (&process.name, process.activity, phase_name(&rank.view))
        }
        let by_host_and_cpus = RankGroup::by(&self.ranks, |rank| {
            (&rank.host, &rank.view.process.cpus, state(rank))
        });
        let by_host = || RankGroup::by(&self.ranks, |rank| (&rank.host, state(rank)));
        let fits = |groups: &Vec<RankGroup<'_>>| groups.len() <= ROWS;
        Some(by_host_and_cpus)
            .filter(fits)
            .or_else(|| Some(by_host()).filter(fits))
            .unwrap_or_else(|| RankGroup::by(&self.ranks, state))
    }
}

fn row(group: &RankGroup<'_>) -> Vec<String> {
    let view = &group.first().view;
    let ranks = group.ranks();
    let processes = || group.0.iter().map(|rank| &rank.view.process);
    let mut pids: Vec<_> = processes()
        .take(LISTED)
        .map(|p| p.pid.to_string())
        .collect();
    pids.extend((group.0.len() > LISTED).then(|| "...".into()));
    let cpus = match processes().all(|process| process.cpus == view.process.cpus) {
        true => view.process.cpus.clone(),
        false => {
            let sets: Vec<CpuSet> = processes().filter_map(|p| p.cpus.parse().ok()).collect();
            let all: CpuSet = sets.iter().flat_map(CpuSet::iter).collect();
            let each = group.span(
                |view| {
                    view.process
                        .cpus
                        .parse()
                        .map_or(0, |set: CpuSet| set.len() as u64)
                },
                |count| count.to_string(),
            );
            format!("{each} each of {all}")
        }
    };
    vec![
        ranks
            .split_once(' ')
            .map_or("", |(_, numbers)| numbers)
            .into(),
        group.hosts(),
        pids.join(","),
        view.process.name.clone(),
        activity_name(view.process.activity).into(),
        phase_name(view).into(),
        cpus,
        group.cpu_use(),
        group.span(|view| view.process.memory, format_size),
    ]
}
