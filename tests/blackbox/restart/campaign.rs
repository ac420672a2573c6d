//! Real programs with checkpoints, under faults at seeded random moments. Each must end with the
//! result of an undisturbed run, and no two of its attempts may overlap.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rankrun_tests::{Mpi, Process, Run, Running, Signal, Testbed, cache, repository, require};

use super::restarts;

/// Two hosts have ranks and two are spares. With this fan-out, some relay for others.
const FLAGS: &str = "-hosts b,c,d,e --spare-hosts 2 --fan-out 2 --restarts 100 --link-timeout 3";
const STEPS: &str = "100";

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillRank,
    KillHost,
    PauseHost,
    CutOffHost,
}

const EVERY_FAULT: [Fault; 4] = [
    Fault::KillRank,
    Fault::KillHost,
    Fault::PauseHost,
    Fault::CutOffHost,
];

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Mpi(Mpi),
    Torch,
}

impl Program {
    fn launch(self, bed: &Testbed) -> Option<Run<'_>> {
        let run = bed.rankrun(FLAGS).timeout(Duration::from_secs(600));
        let run = match self {
            Self::Mpi(mpi) => run.arg(bed.compile(mpi, "checkpoint.c")?),
            Self::Torch => {
                let python = cache().join("torch/bin/python");
                require(python.exists(), "PyTorch")?;
                let script = repository().join("tests/programs/checkpoint.py");
                run.arg("--torch").args([python, script])
            }
        };
        Some(run.arg(STEPS))
    }
}

/// A number below `bound` that depends only on `seed`.
fn draw(seed: impl Hash, bound: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() % bound
}

/// Runs `program` once undisturbed, then once under `faults` for each seed.
fn campaign(program: Program, seeds: std::ops::Range<u64>, faults: &[Fault]) {
    let Some(bed) = Testbed::hosts(5) else { return };
    let Some(launch) = program.launch(&bed) else {
        return;
    };
    bed.write("finish", "");
    let expected = launch.clone().run().status(0).stdout.clone();
    assert!(expected.starts_with("result "), "{expected}");
    for seed in seeds {
        bed.sh("rm -f finish checkpoint training.*").run().success();
        let running = launch.clone().start();
        for index in 0..faults.len() {
            let fault = faults[(index + seed as usize) % faults.len()];
            strike(&bed, &running, program, fault, (seed, index));
        }
        bed.write("finish", "");
        end_stale_logins(&bed, &running);
        let done = running.wait();
        // A library that loses a peer may print its own complaint.
        let is_ours = |line: &&str| line.starts_with("result ") || *line == "overlap";
        let found = done.stdout.lines().filter(is_ours);
        done.status(0).check(found.eq(expected.lines()), &expected);
        let (faults, restarts) = (faults.len(), restarts(&done.stderr));
        println!("seed {seed}: survived {faults} faults with {restarts} restarts");
    }
}

/// Waits for the job's end. An sshd whose client was cut off waits for it for minutes more.
fn end_stale_logins(bed: &Testbed, running: &Running<'_>) {
    let all = || {
        bed.names()
            .into_iter()
            .flat_map(|host| bed.processes_on(host))
    };
    running.wait_until("the job has ended", || !all().any(|p| p.is("rankrun")));
    let sessions = all().filter(|process| process.command.starts_with("sshd"));
    sessions.for_each(|session| session.signal(Signal::SIGKILL));
}

/// Causes one fault, waits for the restart, and mends the host.
fn strike(
    bed: &Testbed,
    running: &Running<'_>,
    program: Program,
    fault: Fault,
    seed: (u64, usize),
) {
    let before = restarts(&running.stderr());
    let ranks = || {
        let is_rank = |p: &Process| p.command.contains("checkpoint") && p.command.ends_with(STEPS);
        let on = |host| bed.processes_on(host).into_iter().map(move |p| (host, p));
        let all = ["b", "c", "d", "e"].into_iter().flat_map(on);
        all.filter(|(_, process)| is_rank(process))
            .collect::<Vec<_>>()
    };
    // Loading PyTorch takes most of an attempt, so only some faults fall there.
    if program == Program::Torch && draw((seed, "phase"), 3) > 0 {
        let mark = || format!("training.{}", restarts(&running.stderr()));
        running.wait_until("it trains", || bed.dir().join(mark()).exists());
    }
    std::thread::sleep(Duration::from_millis(draw((seed, "moment"), 500)));
    let mut found = Vec::new();
    running.wait_until("the ranks run", || {
        found = ranks();
        found.len() == 2
    });
    let (host, rank) = found.swap_remove(draw((seed, "victim"), 2) as usize);
    let on_host = bed.processes_on(host);
    let signal_host = |signal| on_host.iter().for_each(|process| process.signal(signal));
    match fault {
        Fault::KillRank => rank.signal(Signal::SIGKILL),
        Fault::KillHost => signal_host(Signal::SIGKILL),
        Fault::PauseHost => signal_host(Signal::SIGSTOP),
        Fault::CutOffHost => bed.cut_off(host),
    }
    running.wait_until(
        &format!("the job restarts after {fault:?} on {host}"),
        || restarts(&running.stderr()) > before,
    );
    match fault {
        Fault::KillRank | Fault::KillHost => {}
        Fault::PauseHost => signal_host(Signal::SIGCONT),
        Fault::CutOffHost => bed.restore(host),
    }
}

#[test]
fn an_mpi_program_survives_a_fault_of_each_kind() {
    campaign(Program::Mpi(Mpi::Mpich5), 0..1, &EVERY_FAULT);
}

#[test]
fn a_pytorch_program_survives_the_death_of_a_host() {
    campaign(Program::Torch, 0..1, &[Fault::KillHost]);
}

#[test]
#[ignore = "takes minutes"]
fn mpich_survives_88_faults() {
    std::thread::scope(|scope| {
        for seeds in [100..107, 107..114, 114..122] {
            scope.spawn(|| campaign(Program::Mpi(Mpi::Mpich5), seeds, &EVERY_FAULT));
        }
    });
}

#[test]
#[ignore = "takes minutes"]
fn open_mpi_survives_80_faults() {
    campaign(Program::Mpi(Mpi::OpenMpi5), 200..220, &EVERY_FAULT);
}

#[test]
#[ignore = "takes minutes"]
fn pytorch_survives_32_faults() {
    campaign(Program::Torch, 300..308, &EVERY_FAULT);
}
