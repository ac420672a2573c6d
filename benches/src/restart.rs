//! The rows that time a restart: from a death in the first attempt until every rank of the second
//! has started.
//!
//! Both moments lie inside one run, so the ranks mark them with files, whose times have the
//! kernel's tick (1 to 4 ms) as their resolution.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rankrun_tests::{Testbed, cache};

use crate::rows::{Place, Row};
use crate::subject::Subject;

/// Which process the last rank kills.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Victim {
    Rank,
    Proxy,
}

/// The Python that has torchrun.
pub(crate) fn torch_python() -> PathBuf {
    cache().join("torch/bin/python")
}

fn size(row: &Row) -> usize {
    match row.place {
        Place::Ssh(hosts) => hosts * row.ranks,
        _ => row.ranks,
    }
}

/// A rank's command line. The victim dies once all ranks run and the machine is quiet.
pub(crate) fn program(row: &Row, victim: Victim, bed: &Testbed) -> Vec<String> {
    let (size, last) = (size(row), size(row) - 1);
    let victim = match victim {
        Victim::Rank => "$$",
        Victim::Proxy => "$PPID",
    };
    let script = format!(
        "rank=${{PMI_RANK:-$RANK}}
        [ -e marks/died ] && {{ : > marks/again.$rank; exit; }}
        : > marks/up.$rank
        [ $rank = {last} ] || exec sleep 600
        until [ $(ls marks | wc -l) = {size} ]; do sleep .05; done
        sleep .3; : > marks/died; kill -9 {victim}"
    );
    // In an argument, torchrun would turn `$$` into `$`.
    bed.write("rank.sh", script);
    vec!["/bin/sh".into(), "rank.sh".into()]
}

/// The command line up to the program. A peer without restarts is called again when it fails.
pub(crate) fn launch(subject: Subject, row: &Row, bed: &Testbed) -> Vec<String> {
    let (size, names) = (size(row), bed.names());
    let launcher = subject.launcher(bed).display().to_string();
    // The first host is the launcher's, and the last is the spare.
    let hosts = |spares: usize| match row.place {
        Place::Ssh(hosts) => format!("-hosts {}", names[1..=hosts + spares].join(",")),
        _ => String::new(),
    };
    let line = match subject {
        Subject::Torchrun => format!(
            "{} -m torch.distributed.run --nproc-per-node {size} --max-restarts 1 --no-python \"$@\"",
            torch_python().display()
        ),
        Subject::Peer(_) => {
            let once = format!("{launcher} {} -n {size} \"$@\"", hosts(0));
            format!("{once} || {once}")
        }
        _ => {
            let spares = u8::from(row.place != Place::Here);
            let hosts = hosts(spares.into());
            format!("{launcher} --restarts 1 --spare-hosts {spares} {hosts} -n {size} \"$@\"")
        }
    };
    let script = format!("rm -rf marks; mkdir marks; {line}");
    ["sh", "-c", &script, "sh"].map(String::from).into()
}

/// The time of the run that has just ended. It is `None` unless every rank started again.
pub(crate) fn elapsed(row: &Row, bed: &Testbed) -> Option<Duration> {
    let marked = |name: &str| {
        fs::metadata(bed.dir().join("marks").join(name))
            .ok()?
            .modified()
            .ok()
    };
    let starts = (0..size(row)).map(|rank| marked(&format!("again.{rank}")));
    let last = starts.collect::<Option<Vec<_>>>()?.into_iter().max()?;
    last.duration_since(marked("died")?).ok()
}
