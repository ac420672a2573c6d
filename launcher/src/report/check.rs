//! The result of checking a job's hosts, and its text: a table, then each problem and difference.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use rankrun_tree::protocol::{CheckKind, CheckResult};

use crate::hosts::fold;
use crate::report::format::write_table;

/// Each kind of check, with its column heading and its name in a sentence.
const COLUMNS: [(CheckKind, &str, &str); 9] = [
    (CheckKind::Reachable, "REACHABLE", "reachable"),
    (CheckKind::Clock, "CLOCK", "clock"),
    (CheckKind::Directory, "DIRECTORY", "directory"),
    (CheckKind::Program, "PROGRAM", "program"),
    (CheckKind::Libraries, "LIBRARIES", "libraries"),
    (CheckKind::Cpus, "CPUS", "usable CPUs"),
    (CheckKind::Memlock, "MEMLOCK", "memlock limit"),
    (CheckKind::Gpus, "GPUS", "GPUs"),
    (CheckKind::Health, "HEALTH", "health"),
];

/// What [`Job::check`](crate::Job::check) found. It displays as a table in which hosts with equal
/// results share a row, and a line for each problem and each difference.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Check {
    /// The job's hosts, in order.
    pub hosts: Vec<HostCheck>,
}

/// The results of the checks on one host.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HostCheck {
    /// The host's name.
    pub name: String,
    /// The number of cores that the job may use on the host, if the host reported it.
    pub cores: Option<u32>,
    /// One result for each kind of check. A kind is left out if it was not requested, or if an
    /// earlier problem prevented it.
    pub results: Vec<CheckResult>,
}

impl HostCheck {
    /// Whether the job can run on the host. A host may differ from the rest and still pass.
    pub fn passed(&self) -> bool {
        self.results.iter().all(|result| result.problem.is_none())
    }

    /// The result of one kind of check, if it ran.
    pub fn result(&self, kind: CheckKind) -> Option<&CheckResult> {
        self.results.iter().find(|result| result.kind == kind)
    }
}

impl Check {
    /// Whether every host has passed.
    pub fn passed(&self) -> bool {
        self.hosts.iter().all(HostCheck::passed)
    }

    /// The names of the hosts that have not passed.
    pub fn failed(&self) -> impl Iterator<Item = &str> {
        let failed = self.hosts.iter().filter(|host| !host.passed());
        failed.map(|host| host.name.as_str())
    }

    /// A line for each problem, with the hosts that have it.
    pub fn problems(&self) -> Vec<String> {
        self.lines_by_text(|result| result.problem.as_ref())
    }

    /// A line for each remark on a host, and for each value in which hosts differ from the
    /// majority.
    pub fn differences(&self) -> Vec<String> {
        let mut lines = self.lines_by_text(|result| result.remark.as_ref());
        for (kind, _, noun) in COLUMNS {
            let passed = |host| HostCheck::result(host, kind).filter(|f| f.problem.is_none());
            let mut groups = self.group(|host| passed(host).map(|result| &result.value));
            // The sort is stable, so among groups of one size the first host's is the norm.
            groups.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
            let Some(((usual, majority), outliers)) = groups.split_first() else {
                continue;
            };
            for (value, hosts) in outliers {
                let mut line = format!(
                    "{}: {noun} {value}, against {usual} on {}",
                    names(hosts),
                    names(majority)
                );
                let items = |host| passed(host).map_or(&[][..], |result| &result.items);
                let lacks = |item: &&String| hosts.iter().all(|host| !items(host).contains(item));
                let missing: Vec<_> = items(majority[0]).iter().filter(lacks).cloned().collect();
                if !missing.is_empty() {
                    line += &format!("; missing {}", missing.join(", "));
                }
                lines.push(line);
            }
        }
        lines
    }

    fn lines_by_text(&self, text_of: impl Fn(&CheckResult) -> Option<&String>) -> Vec<String> {
        let of_kind = |(kind, _, _)| self.group(|host| text_of(host.result(kind)?));
        let groups = COLUMNS.into_iter().flat_map(of_kind);
        groups
            .map(|(text, hosts)| format!("{}: {text}", names(&hosts)))
            .collect()
    }

    /// Groups the hosts by `key`, leaving out those that have none. The groups are in the order of
    /// their first hosts.
    fn group<'a, K: Ord + Clone>(
        &'a self,
        key: impl Fn(&'a HostCheck) -> Option<K>,
    ) -> Vec<(K, Vec<&'a HostCheck>)> {
        let (mut groups, mut indexes) = (Vec::<(K, Vec<_>)>::new(), BTreeMap::new());
        for (key, host) in self
            .hosts
            .iter()
            .filter_map(|host| Some((key(host)?, host)))
        {
            let index = *indexes.entry(key.clone()).or_insert(groups.len());
            match groups.get_mut(index) {
                Some((_, hosts)) => hosts.push(host),
                None => groups.push((key, vec![host])),
            }
        }
        groups
    }
}

fn names(hosts: &[&HostCheck]) -> String {
    fold(hosts.iter().map(|host| &host.name))
}

impl Display for Check {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let was_checked = |kind| self.hosts.iter().any(|host| host.result(kind).is_some());
        let columns = || {
            COLUMNS
                .into_iter()
                .filter(|&(kind, _, _)| was_checked(kind))
        };
        let cells = |host: &HostCheck| {
            let cell = |(kind, _, _)| host.result(kind).map_or("-".into(), |f| f.value.clone());
            Some(columns().map(cell).collect::<Vec<String>>())
        };
        let headings = ["HOST"]
            .into_iter()
            .chain(columns().map(|(_, heading, _)| heading));
        let mut rows = vec![headings.map(String::from).collect()];
        let groups = self.group(cells).into_iter();
        rows.extend(groups.map(|(cells, hosts)| [vec![names(&hosts)], cells].concat()));
        write_table(f, &rows)?;
        for (heading, lines) in [
            ("Failed", self.problems()),
            ("Different", self.differences()),
        ] {
            if !lines.is_empty() {
                writeln!(f, "\n{heading}:\n  {}", lines.join("\n  "))?;
            }
        }
        if !self.passed() && self.hosts.iter().any(HostCheck::passed) {
            let exclude = shlex::try_quote(&fold(self.failed())).map(String::from);
            let exclude = exclude.unwrap_or_default();
            writeln!(
                f,
                "\nTo run on the others, add --exclude {exclude} or --skip-bad-hosts."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: &str, gpus: &[&str]) -> HostCheck {
        let mut result = CheckResult::passed(CheckKind::Gpus, gpus.len().to_string());
        result.items = gpus.iter().map(|&gpu| gpu.into()).collect();
        HostCheck {
            name: name.into(),
            cores: None,
            results: vec![result],
        }
    }

    #[test]
    fn the_host_that_differs_is_named_with_the_device_that_it_lacks() {
        let hosts = vec![
            host("n1", &["x"]),
            host("n2", &["x", "y"]),
            host("n3", &["x", "y"]),
        ];
        let check = Check { hosts };
        assert!(check.passed());
        assert_eq!(
            check.differences(),
            ["n1: GPUs 1, against 2 on n[2-3]; missing y"]
        );
    }
}
