//! `--with-ft ulfm`: Open MPI 5's ranks go on when others die, or a host is lost.

use rankrun_tests::{Mpi, Signal, Testbed};

use crate::libraries::Built;

fn ulfm(hosts: usize) -> Option<Built> {
    Built::new(Testbed::hosts(hosts)?, Mpi::OpenMpi5, "ulfm.c")
}

fn lose_b(bed: &Testbed) {
    let processes = bed.processes_on("b");
    let proxies = processes.iter().filter(|process| process.is("rankrun"));
    // The keeper is the first. Its proxy then ends the ranks, and reports nothing of them.
    let keeper = proxies.min_by_key(|process| process.pid).unwrap();
    keeper.signal(Signal::SIGKILL);
}

#[test]
fn the_ranks_of_one_host_survive_one_that_is_killed() {
    let Some(built) = ulfm(1) else { return };
    let run = built.rankrun("--with-ft ulfm -n 3 @ kill 1").run();
    run.status(0)
        .lines(["0 is one of 2", "2 is one of 2"])
        .says_once(["rank 1 on a", "SIGKILL", "the job goes on"]);
}

#[test]
fn finalize_waits_for_no_host_whose_ranks_have_all_exited() {
    let Some(built) = ulfm(3) else { return };
    let run = built
        .rankrun("--with-ft ulfm --fan-out 1 -hosts a:2,b:1,c:1 @ exit 0 2")
        .run();
    run.status(0)
        .lines(["1 is one of 2", "3 is one of 2"])
        .says(["rank 0 on a", "rank 2 on b"]);
}

#[test]
fn the_other_hosts_survive_one_that_is_lost_and_get_its_replacements() {
    let Some(built) = ulfm(3) else { return };
    let run = built
        .rankrun("--with-ft ulfm -hosts b:2,a:1,c:1 @ hold 0 1")
        .env("REPLACE", "1")
        .start();
    run.wait_for("ready", 2);
    lose_b(&built.bed);
    run.wait()
        .status(0)
        .lines([
            "ready",
            "ready",
            "2 is one of 2",
            "3 is one of 2",
            "a replacement on a is one of 4",
            "a replacement on c is one of 4",
        ])
        .says(["lost b", "the job goes on"]);
}

#[test]
fn the_idle_timeout_starts_again_when_the_only_host_that_writes_is_lost() {
    let Some(built) = ulfm(3) else { return };
    built.bed.script(
        "ticking",
        "((PMIX_RANK == 1)) && while echo tick; do sleep .1; done &\n\"$@\"; exec sleep 600",
    );
    let line = "--with-ft ulfm --idle-timeout 2 -hosts a:1,b:1,c:1 ticking @ hold 1";
    let run = built.rankrun(line).start();
    run.wait_for("ready", 1).wait_for("tick", 25);
    let loss = std::time::Instant::now();
    lose_b(&built.bed);
    let done = run.wait();
    done.status(124)
        .says(["lost b", "the job is hung"])
        .check(loss.elapsed().as_secs() >= 2, "a whole timeout")
        .check(!done.stderr.contains("no answer"), "no wait for b");
}

#[test]
fn a_job_that_no_rank_survives_fails() {
    let Some(built) = ulfm(1) else { return };
    built
        .rankrun("--with-ft ulfm -n 2 @ exit 0 1")
        .run()
        .status(3);
}

#[test]
fn ranks_that_cannot_be_told_of_a_failure_are_still_ended() {
    let bed = Testbed::local();
    let run = bed
        .rankrun("--with-ft ulfm -n 2 rank init 1:exit=3 fence")
        .run();
    run.status(3).says(["ending the job"]);
}
