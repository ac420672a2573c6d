//! Host lists, host files and schedulers' variables. The input is [`Settings`], whose file is also
//! read as a list and as a host file.
//!
//! - No name or user can pass for an option of ssh, or means anything to a shell.
//! - A list that is written out entry by entry, or folded into ranges, is read back the same.
//! - A host file means what the same text means as a list, also with CRLF and a byte-order mark.
//! - Every rank is placed, and on a listed host.
//! - A message quotes no control character from a list or file.

use std::collections::BTreeSet;
use std::fmt::Write;

use rankrun::hosts::{Allocation, Entry, Error, HostList, fold};
use rankrun::placement::{PartRequest, PlacementRequest};

use super::Target;
use super::settings::{FILE, Settings};

pub(super) const TARGET: Target = Target {
    name: "hosts",
    run,
    seeds,
    findings: &[],
};

/// A longer list is only parsed, since checking it would take the time of thousands of inputs.
const MAX_CHECKED: usize = 300;

fn run(input: &[u8]) -> bool {
    let (settings, file) = Settings::read(input);
    let allocation = Allocation::from_vars(|name| settings.get(name).map(Into::into));
    if let Some(allocation) = accepted(allocation).flatten() {
        check(&allocation.hosts, Some(&allocation));
        return true;
    }

    let text = String::from_utf8_lossy(file);
    let list = accepted(HostList::parse(&text));
    if list.as_ref().is_some_and(|list| !check(list, None)) {
        return true;
    }
    let from_file = accepted(HostList::from_file(FILE));
    if let (Some(from_file), Ok(text)) = (from_file, str::from_utf8(file)) {
        assert_eq!(
            Some(from_file.entries()),
            list.as_ref().map(HostList::entries)
        );
        std::fs::write(FILE, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        assert_eq!(HostList::from_file(FILE).unwrap(), from_file);
    }
    list.is_some()
}

fn accepted<T>(result: Result<T, Error>) -> Option<T> {
    match &result {
        // A path is shown as it was given.
        Err(Error::Variable { cause, .. }) if matches!(**cause, Error::Read { .. }) => {}
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error}"),
        Ok(_) => {}
    }
    result.ok()
}

/// Returns whether the list was short enough to be checked.
fn check(list: &HostList, allocation: Option<&Allocation>) -> bool {
    if list.entries().len() > MAX_CHECKED {
        return false;
    }
    for entry in list.entries() {
        let words = [Some(entry.name()), entry.user(), entry.interface()];
        for word in words.into_iter().flatten() {
            let is_inert = |c: char| c.is_ascii_alphanumeric() || "._-@:%".contains(c);
            assert!(!word.is_empty() && !word.starts_with('-') && word.chars().all(is_inert));
        }
    }
    let written: String = list.entries().iter().map(line).collect();
    assert_eq!(HostList::parse(&written).unwrap().entries(), list.entries());
    let folded = HostList::parse(&fold(list.names())).unwrap();
    let names = |list| BTreeSet::from_iter(HostList::names(list));
    assert_eq!(names(&folded), names(list));

    for cyclic in [false, true] {
        let request = PlacementRequest {
            hosts: allocation.is_none().then(|| list.clone()),
            allocation: allocation.cloned(),
            this_host: "here".into(),
            cyclic,
            parts: vec![PartRequest {
                ranks: Some(5),
                ..PartRequest::default()
            }],
            ..PlacementRequest::default()
        };
        if let Ok(placement) = request.place(&[]) {
            assert_eq!(placement.ranks_by_host().iter().sum::<u32>(), 5);
            let is_listed = |name: &str| name == "here" || list.names().any(|it| it == name);
            assert!(placement.hosts.iter().all(|host| is_listed(&host.name)));
        }
    }
    true
}

/// `entry` as a line of a host file.
fn line(entry: &Entry) -> String {
    let settings = [
        ("user", entry.user().map(String::from)),
        ("slots", entry.slots().map(|slots| slots.to_string())),
        ("port", entry.port().map(|port| port.to_string())),
        ("ifhn", entry.interface().map(String::from)),
        ("binding", entry.binding().map(String::from)),
    ];
    let mut line = entry.name().to_owned();
    for (key, value) in settings {
        if let Some(value) = value {
            write!(line, " {key}={value}").unwrap();
        }
    }
    line + "\n"
}

fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "\nFILE\na:2\nb slots=2 max_slots=4 port=22 # note\r\n\na",
        "\nFILE\n\u{feff}me@n[01-04,7],r[1-2]x[8-10]:3",
        "\nFILE\n::1\n[fe80::1%eth0]:2\n10.0.0.1\nlocalhost\na.site\nA",
        "\nFILE\na:2 binding=user:0,2 ifhn=ib0,b user=me",
        "SLURM_JOB_NODELIST=x,n-[08-10,12],r1-07\nSLURM_TASKS_PER_NODE=2(x4),1,3",
        "SLURM_NODELIST_HET_GROUP_0=a\nSLURM_NODELIST_HET_GROUP_1=b\nSLURM_JOB_CPUS_PER_NODE_HET_GROUP_1=2",
        "LSB_MCPU_HOSTS=a 2 b 3 ",
        "LSB_HOSTS=a a b",
        "PE_HOSTFILE=f\nFILE\na.site 2 q@a.site UNDEFINED\n",
        "PBS_NODEFILE=f\nPBS_VERSION=TORQUE-6\nFILE\na\na\nb\n",
    ];
    seeds.map(Vec::from).into()
}
