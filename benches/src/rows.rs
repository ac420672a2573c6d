//! The work that is timed, who can do it, and what it must print.

use std::fs;

use rankrun_tests::{Hosts, Mpi, SlurmCluster, Testbed, repository, require};

use crate::restart::{self, Victim};
use crate::scheduler;
use crate::stopwatch::Reading;
use crate::subject::{LAUNCHERS, PEERS, Subject};

/// Each flooding rank writes this many lines, of this many bytes.
const LINES: usize = 250_000;
const LINE: usize = 72;
/// How many bytes go to standard input.
pub(crate) const INPUT: usize = 100_000_000;
/// How many children a job spawns.
const CHILDREN: usize = 4;

/// One line of the table.
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) title: String,
    /// Ranks on each host.
    pub(crate) ranks: usize,
    pub(crate) work: Work,
    pub(crate) place: Place,
    /// How many times faster than the fastest peer rankrun aims to be.
    pub(crate) target: Option<f64>,
}

/// What each rank does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    True,
    /// `/bin/true`, with `-bind-to core`.
    Bound,
    /// `/bin/true`, launched on proxies that are already up, by a launcher that can keep them.
    Again,
    /// `/bin/true`, as so many one-rank jobs through the library.
    Jobs,
    /// This many jobs from Python, of `/bin/true` or of this library's hello.
    FromPython(usize, Option<Mpi>),
    Exchange,
    /// The same in PMI-2.
    Exchange2,
    Flood,
    LabelledFlood,
    /// The flood, into a file for each rank.
    FloodToFiles,
    /// Counts its standard input.
    Input,
    /// Waits for the Ctrl-C from which it is timed.
    Interrupted,
    /// Waits for a death, and then marks its second start.
    Restart(Victim),
    Hello(Mpi),
    Spawn(Mpi),
    /// One step of training with PyTorch.
    Torch,
    /// Checks the size of a file that was sent to its host.
    Stage,
    /// Nothing: the launch is `--check`.
    Check,
    /// Nothing: the launch is `--dry-run --json` on a file of this many hosts.
    DryRun(usize),
}

/// Where the ranks run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Here,
    /// This many virtual hosts, which each launch makes and removes.
    Virtual(usize),
    /// This many hosts, reached by the ssh stand-in.
    StandIn(usize),
    /// This many hosts, reached by ssh.
    Ssh(usize),
    /// A job of real Slurm on this many hosts, the launcher's among them.
    Slurm(usize),
    /// This many hosts of the PBS or Grid Engine job in which this program runs.
    CallersJob(usize),
}

pub(crate) fn all() -> Vec<Row> {
    use {Place::*, Work::*};
    #[rustfmt::skip]
    let launches = [
        ("true-1", "1 rank of `/bin/true`", 1, True, Here, Some(1.7)),
        ("bound-2", "2 ranks, `-bind-to core`", 2, Bound, Here, Some(4.0)),
        ("true-48", "48 ranks", 48, True, Here, Some(1.5)),
        ("true-64", "64 ranks", 64, True, Here, None),
        ("true-512", "512 ranks", 512, True, Here, None),
        ("true-600", "600 ranks", 600, True, Here, Some(2.2)),
        ("exchange", "200 ranks each put 256 B, fence, and get all 200", 200, Exchange, Here, Some(1.5)),
        ("output-labelled", "108 MB of 72-byte lines from 6 ranks, labelled", 6, LabelledFlood, Here, Some(10.0)),
        ("output-plain", "108 MB of 72-byte lines from 6 ranks, unlabelled", 6, Flood, Here, Some(1.0)),
        ("hosts-true", "100 hosts, ssh stand-in, 1 rank each", 1, True, StandIn(100), Some(1.25)),
        ("hosts-exchange", "100 hosts, ssh stand-in, 4 ranks each and the exchange", 4, Exchange, StandIn(100), Some(1.5)),
        ("ssh-true", "24 hosts, real ssh, 1 rank each", 1, True, Ssh(24), None),
        ("ssh-exchange", "24 hosts, real ssh, 4 ranks each and the exchange", 4, Exchange, Ssh(24), Some(1.15)),
        ("virtual-3", "3 virtual hosts, 2 ranks each, made and removed; the aim is 100 ms", 2, True, Virtual(3), None),
        ("virtual-100", "100 virtual hosts, 1 rank each, made and removed", 1, True, Virtual(100), None),
        ("slurm-3", "Slurm, 3 hosts, 2 ranks each", 2, True, Slurm(3), None),
        ("slurm-true", "Slurm, 100 hosts, 1 rank each", 1, True, Slurm(100), None),
        ("slurm-exchange", "Slurm, 100 hosts, 4 ranks each and the exchange", 4, Exchange, Slurm(100), None),
        ("job-3", "The caller's PBS or Grid Engine job, 3 hosts, 2 ranks each", 2, True, CallersJob(3), None),
        ("stage-slurm-16", "20 MB to 16 hosts at 400 Mbit/s, Slurm", 1, Stage, Slurm(16), Some(3.0)),
        ("stage-slurm-64", "20 MB to 64 hosts at 400 Mbit/s, Slurm", 1, Stage, Slurm(64), None),
        ("stage-ssh-16", "20 MB to 16 hosts at 400 Mbit/s, real ssh", 1, Stage, Ssh(16), Some(4.0)),
        ("stage-ssh-64", "20 MB to 64 hosts at 400 Mbit/s, real ssh", 1, Stage, Ssh(64), None),
        ("pool-here", "1 rank inside a pool; Open MPI 5 is `prun` on a running `prte`", 1, Again, Here, Some(10.0)),
        ("pool-ssh", "8 hosts, real ssh, 1 rank each, inside a pool", 1, Again, Ssh(8), Some(10.0)),
        ("library", "1,000 one-rank jobs through the library; the aim is 1000 ms", 1000, Jobs, Here, None),
        ("python-here", "2,000 one-rank jobs from Python; threads call the peers", 1, FromPython(2000, None), Here, Some(5.0)),
        ("python-ssh", "20 jobs from Python, 8 hosts, real ssh, 1 rank each", 1, FromPython(20, None), Ssh(8), None),
        ("python-mpi", "20 MPI hellos of 2 ranks from Python, MPICH 4", 2, FromPython(20, Some(Mpi::Mpich4)), Here, None),
        ("restart-rank", "A rank's death to the new ranks' start, 24 hosts, real ssh; Hydra is called again", 1, Restart(Victim::Rank), Ssh(24), Some(4.0)),
        ("restart-proxy", "A proxy's death to the new ranks' start, 24 hosts and a spare, real ssh; Hydra is called again", 1, Restart(Victim::Proxy), Ssh(24), Some(4.0)),
        ("restart-here", "A rank's death to the new ranks' start, 8 ranks here, beside `torchrun --max-restarts`", 8, Restart(Victim::Rank), Here, None),
        ("torch", "One step of PyTorch with gloo, 2 ranks, start to exit", 2, Torch, Here, Some(2.0)),
        ("other-pmi2", "150 ranks, the exchange in PMI-2", 150, Exchange2, Here, None),
        ("other-pmix", "MPI hello through PMIx, 24 ranks, Open MPI 5", 24, Hello(Mpi::OpenMpi5), Here, None),
        ("other-spawn-pmi", "2 ranks spawn 4, MPICH 5", 2, Spawn(Mpi::Mpich5), Here, None),
        ("other-spawn-pmix", "2 ranks spawn 4, Open MPI 5", 2, Spawn(Mpi::OpenMpi5), Here, None),
        ("other-files", "180 MB from 10 ranks into a file each", 10, FloodToFiles, Here, None),
        ("other-stdin-here", "100 MB of standard input to a rank here", 1, Input, Here, None),
        ("other-stdin-far", "100 MB of standard input to another host, ssh stand-in", 1, Input, StandIn(1), None),
        ("other-interrupt", "Ctrl-C to exit, 20 hosts, ssh stand-in, 5 ranks each", 5, Interrupted, StandIn(20), None),
        ("other-check", "`--check` on 70 hosts, ssh stand-in", 1, Check, StandIn(70), None),
        ("other-dry-ranks", "`--dry-run --json`, a million pinned ranks on 7,813 hosts", 128, DryRun(7813), Here, None),
        ("other-dry-hosts", "`--dry-run --json`, a host file of 100,000 lines", 1, DryRun(100_000), Here, None),
    ];
    let launches = launches.map(|(name, title, ranks, work, place, target)| Row {
        name: name.into(),
        title: title.into(),
        ranks,
        work,
        place,
        target,
    });
    let hellos = PEERS.into_iter().flat_map(|mpi| {
        [2, 8].map(|ranks| Row {
            name: format!("hello-{}-{ranks}", mpi.name()),
            title: format!("MPI hello, {ranks} ranks, linked to {}", mpi.name()),
            ranks,
            work: Hello(mpi),
            place: Here,
            target: None,
        })
    });
    launches.into_iter().chain(hellos).collect()
}

impl Row {
    /// For ssh, one more host than the row names: the launcher's, which gets no ranks.
    pub(crate) fn testbed(&self) -> Option<Testbed> {
        match self.place {
            Place::Here | Place::Virtual(_) => Some(Testbed::local()),
            Place::StandIn(count) => Hosts::new(count + 1).stand_in().start(),
            // One more is the spare.
            Place::Ssh(count) if matches!(self.work, Work::Restart(_)) => {
                Hosts::new(count + 2).start()
            }
            Place::Ssh(count) => Hosts::new(count + 1).start(),
            Place::Slurm(count) => {
                SlurmCluster::require().and_then(|()| Hosts::new(count).stand_in().start())
            }
            Place::CallersJob(_) => scheduler::is_in_job().then(Testbed::local),
        }
    }

    pub(crate) fn library(&self) -> Option<Mpi> {
        match self.work {
            Work::Hello(mpi) | Work::Spawn(mpi) => Some(mpi),
            Work::FromPython(_, mpi) => mpi,
            _ => None,
        }
    }

    /// A rank's command line. Also makes the files that the row needs.
    pub(crate) fn program(&self, bed: &Testbed) -> Option<Vec<String>> {
        let rank = |steps: &str| {
            let steps = steps.split(' ').map(String::from);
            let program = bed.bin().join("rank").display().to_string();
            [program].into_iter().chain(steps).collect()
        };
        Some(match self.work {
            Work::True | Work::Bound | Work::Again | Work::Jobs | Work::Check => {
                vec!["/bin/true".into()]
            }
            Work::DryRun(hosts) => {
                let line =
                    |host| format!("c{}n{:03}.cluster:{}\n", host / 500, host % 500, self.ranks);
                bed.write("hosts", (0..hosts).map(line).collect::<String>());
                vec!["/bin/true".into()]
            }
            Work::Exchange => rank("init exchange=256 finalize 0:say=done"),
            Work::Exchange2 => rank("init=2 exchange=256 finalize 0:say=done"),
            Work::Flood | Work::LabelledFlood | Work::FloodToFiles => {
                rank(&format!("flood={LINES}"))
            }
            Work::Torch => {
                let python = restart::torch_python();
                require(python.exists(), "PyTorch")?;
                let script = repository().join("tests/programs/with_torch.py");
                [python, script]
                    .map(|path| path.display().to_string())
                    .into()
            }
            Work::Stage => {
                crate::staging::prepare(bed);
                Vec::new()
            }
            Work::Input => vec!["wc".into(), "-c".into()],
            Work::Restart(victim) => restart::program(self, victim, bed),
            Work::FromPython(_, mpi) => {
                bed.install_python_package()?;
                vec![mpi.map_or(Some("/bin/true".into()), |mpi| bed.compile(mpi, "hello.c"))?]
            }
            Work::Interrupted => rank("init fence 0:say=up hang"),
            Work::Spawn(mpi) => vec![
                bed.compile(mpi, "dynamic.c")?,
                "spawn".into(),
                CHILDREN.to_string(),
            ],
            Work::Hello(mpi) => vec![bed.compile(mpi, "hello.c")?],
        })
    }

    pub(crate) fn subjects(&self) -> impl Iterator<Item = Subject> {
        let is_slurm = matches!(self.place, Place::Slurm(_));
        let peers = LAUNCHERS
            .into_iter()
            .filter(move |&peer| match (self.work, peer) {
                _ if matches!(self.place, Place::Virtual(_)) => false,
                (Work::Stage, _) => false,
                (_, Mpi::SlurmPmi2) => is_slurm,
                (Work::Hello(mpi) | Work::Spawn(mpi), _) => peer == mpi,
                (Work::FromPython(_, Some(mpi)), _) => peer == mpi,
                (Work::FromPython(..), _) => matches!(peer, Mpi::Mpich4 | Mpi::Mpich5),
                (Work::Again, _) if self.place == Place::Here => peer == Mpi::OpenMpi5,
                (Work::Again | Work::Restart(_), _) => matches!(peer, Mpi::Mpich4 | Mpi::Mpich5),
                (Work::Torch, _) => false,
                (Work::Jobs | Work::Check | Work::DryRun(_), _) => false,
                // MVAPICH's launcher is one more Hydra, and Open MPI's serves no PMI-1.
                (_, Mpi::Mvapich) => false,
                (
                    Work::Exchange | Work::Exchange2 | Work::Interrupted,
                    Mpi::OpenMpi4 | Mpi::OpenMpi5,
                ) => false,
                // Open MPI's files have other names and contents.
                (Work::FloodToFiles, Mpi::OpenMpi4 | Mpi::OpenMpi5) => false,
                _ => true,
            });
        let peers = peers.filter(|peer| peer.launcher().exists());
        let has_floor = match self.work {
            _ if matches!(self.place, Place::CallersJob(_) | Place::Virtual(_)) => false,
            _ if is_slurm => self.work == Work::True,
            Work::True | Work::Bound | Work::Again | Work::Jobs => true,
            Work::Exchange | Work::Flood | Work::LabelledFlood | Work::Torch => true,
            Work::Input => self.place == Place::Here,
            _ => false,
        };
        let floor = has_floor.then_some(Subject::Floor);
        let ours = [Subject::Rankrun].into_iter();
        let has_torchrun = matches!(
            (self.work, self.place),
            (Work::Restart(_) | Work::Torch, Place::Here)
        ) && restart::torch_python().exists();
        let peers = peers
            .map(Subject::Peer)
            .chain(has_torchrun.then_some(Subject::Torchrun));
        let copier = (self.work == Work::Stage).then_some(Subject::Copier);
        ours.chain(peers).chain(copier).chain(floor)
    }

    /// Whether a run printed what it should have.
    pub(crate) fn check(
        &self,
        bed: &Testbed,
        subject: Subject,
        reading: &Reading,
    ) -> Result<(), String> {
        let is_floor = subject == Subject::Floor;
        let (ranks, bytes, start) = (self.ranks, reading.bytes, &reading.start);
        let right = match self.work {
            Work::Exchange | Work::Exchange2 => {
                let said = match self.place {
                    Place::StandIn(hosts) | Place::Ssh(hosts) if is_floor => hosts,
                    _ => 1,
                };
                *start == "done\n".repeat(said)
            }
            Work::True | Work::Bound | Work::Again | Work::Jobs | Work::Stage => bytes == 0,
            // The shortest label is `[0] `.
            Work::LabelledFlood if !is_floor => bytes >= ranks * LINES * (LINE + 4),
            Work::Flood | Work::LabelledFlood => bytes == ranks * LINES * LINE,
            Work::Hello(_) => start.matches(&format!(" of {ranks} on ")).count() == ranks,
            Work::Spawn(_) => {
                start
                    .matches(&format!("met {}\n", ranks + CHILDREN))
                    .count()
                    == CHILDREN
            }
            // Its marks are checked as they are read.
            Work::Restart(_) => true,
            Work::Torch => start.matches(": weight -3\n").count() == ranks,
            Work::FromPython(_, None) => bytes == 0,
            // The script fails if any job does.
            Work::FromPython(_, Some(_)) => start.contains(&format!(" of {ranks} on ")),
            Work::Interrupted => start.starts_with("up\n"),
            Work::Input => *start == format!("{INPUT}\n"),
            Work::FloodToFiles => (0..ranks).all(|rank| {
                let file = bed.dir().join(format!("out.{rank}"));
                let size = fs::metadata(&file).map(|file| file.len() as usize);
                // Remove the file, so that the next run's time does not include truncating it.
                fs::remove_file(file)
                    .and(size)
                    .is_ok_and(|size| size == LINES * LINE)
            }),
            Work::Check => start.starts_with("HOST"),
            Work::DryRun(hosts) => {
                bytes > hosts * ranks * r#"{"rank":0,"host":"c0n000.cluster"}"#.len()
            }
        };
        let wrong = || {
            format!(
                "wrong output: {bytes} bytes, starting {:?}",
                format!("{start:.80}")
            )
        };
        right.then_some(()).ok_or_else(wrong)
    }
}
