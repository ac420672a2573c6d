//! `--idle-timeout`, and the stacks that `--stacks` adds when a timeout or SIGTERM ends a job.

use super::*;

#[test]
fn one_rank_that_writes_part_of_a_line_to_a_file_on_its_host_keeps_the_job_from_being_idle() {
    let bed = Testbed::local();
    bed.script(
        "writer",
        "((PMI_RANK)) || { for i in {1..25}; do printf .; sleep .1; done; touch done; }; exec rank hang",
    );
    let line = "--idle-timeout 1.5 -launcher fork -hosts a,b -outfile-pattern out.%r writer";
    let done = bed.rankrun(line).run();
    done.status(124).says_once(["idle timeout of 1.5 s"]);
    has_line(&done.stderr, &["ranks 0-1", "sleeping"]);
    assert!(bed.dir().join("done").exists());
}

#[test]
fn time_behind_a_slow_reader_is_not_idle_time() {
    let line = "set -o pipefail; rankrun --idle-timeout 1 -launcher fork -hosts a,b \
        bash -c '((PMI_RANK)) || { head -c 9000000 /dev/zero; touch done; }; rank await=done' \
        | { sleep 2.5; wc -c; }";
    let bed = Testbed::local();
    bed.command("bash").args(["-c", line]).run().success();
}

#[test]
fn a_hung_job_keeps_the_output_that_its_reader_has_yet_to_take_and_is_then_restarted() {
    // The output fits the launcher's window, so the host has nothing left to send. The reader
    // outwaits the idle timeout and the 3 s that an ending job would give it.
    let line = "set -o pipefail; rankrun --restarts 1 --idle-timeout 1 -n 1 bash -c \
        'head -c 200000 /dev/zero; ((RANKRUN_RESTART_COUNT)) || exec sleep 600' \
        | { sleep 5.5; wc -c; }";
    let bed = Testbed::local();
    let done = bed.command("bash").args(["-c", line]).run();
    done.status(0).prints("400000\n").says(["restart 1 of 1"]);
}

#[test]
fn time_spent_stopped_is_not_idle_time() {
    let bed = Testbed::local();
    let job = bed
        .rankrun("--idle-timeout 1.5 -n 2 rank say=up await=go")
        .start();
    job.wait_for("up", 2).signal(Signal::SIGTSTP);
    job.wait_until("rankrun has stopped", || job.process().is_stopped());
    // The time that must not count.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    bed.write("go", "");
    job.signal(Signal::SIGCONT);
    job.wait().success();
}

fn has_eu_stack() -> Option<()> {
    require(fs::exists("/usr/bin/eu-stack").unwrap(), "eu-stack")
}

#[test]
fn a_deadlock_is_reported_with_merged_stacks_at_the_idle_timeout_and_at_sigterm() {
    let bed = Testbed::local();
    let Some(program) = has_eu_stack().and_then(|()| bed.compile(Mpi::Mpich4, "straggler.c"))
    else {
        return;
    };
    let shows_the_deadlock = |done: &Finished| {
        let stacks = done
            .stderr
            .split_once("the ranks' stacks")
            .unwrap_or_default()
            .1;
        let places = ["ranks 0-2", "main", "rank 2", "odd_one_out"].map(|word| stacks.find(word));
        let holds = places.iter().all(Option::is_some) && places.is_sorted();
        done.check(holds, "one tree that ends with the odd rank");
    };
    let line = format!("--get-stack-traces --idle-timeout 3 -n 3 {program} barrier");
    shows_the_deadlock(bed.rankrun(&line).run().status(124));
    let job = bed
        .rankrun(&format!("--stacks -n 3 {program} barrier"))
        .start();
    job.wait_for("up", 3);
    eventually("the odd rank waits", || {
        stacks_of(&bed, &job).contains("odd_one_out")
    });
    job.signal(Signal::SIGTERM);
    shows_the_deadlock(job.wait().status(143));
}

fn stacks_of(bed: &Testbed, job: &Running<'_>) -> String {
    let line = format!("--stacks {}", job.process().pid);
    bed.rankrun(&line).run().stdout.clone()
}

/// Rank 0 handles SIGTERM, and rank 1 does not. The debugger notes its rank, and waits for `traced`.
fn with_a_slow_debugger<'bed>(bed: &'bed Testbed, flags: &str) -> Running<'bed> {
    bed.script(
        "eu-stack",
        &format!(
            "cd {}; echo $5 >> paused; until [ -e traced ]; do /bin/sleep .02; done; echo '#0  0x1 stuck_here - a.out'",
            bed.dir().display()
        ),
    );
    let rank = r#"$| = 1; $SIG{TERM} = sub { print "saving\n" } unless $ENV{PMI_RANK};
        print "up\n"; sleep 1 while 1"#;
    let job = bed
        .rankrun(&format!("--stacks {flags} -n 2 perl -e"))
        .arg(rank)
        .start();
    job.wait_for("up", 2);
    job
}

#[test]
fn after_sigterm_a_handler_runs_at_once_and_is_paused_only_when_its_grace_period_is_over() {
    let bed = Testbed::local();
    let job = with_a_slow_debugger(&bed, "--grace 1");
    job.signal(Signal::SIGTERM).wait_for("saving", 1);
    job.wait_until("a rank is traced", || bed.dir().join("paused").exists());
    assert_eq!(job.processes().iter().filter(|p| p.is("perl")).count(), 2);
    bed.write("traced", "");
    let done = job.wait();
    let reports: Vec<_> = done.status(143).stderr.split("the ranks' stacks").collect();
    has_line(reports[1], &["no stack of rank 0", "handles SIGTERM"]);
    for (report, rank) in [(reports[1], "  rank 1 on"), (reports[2], "  rank 0 on")] {
        has_line(report, &[rank]);
        has_line(report, &["stuck_here"]);
    }
    assert_eq!(bed.read("paused").lines().count(), 2);
}

#[test]
fn a_sigterm_does_not_wait_for_the_stacks_of_the_time_limit() {
    let bed = Testbed::local();
    let job = with_a_slow_debugger(&bed, "--timeout 2 --grace 1");
    job.wait_until("a rank is traced", || bed.dir().join("paused").exists());
    assert!(!job.stdout().contains("saving"));
    job.signal(Signal::SIGTERM);
    let done = job.wait();
    done.status(124).prints("up\nup\nsaving\n");
    done.check(!done.stderr.contains("in time"), "no wait for the debugger");
}

#[test]
fn python_ranks_show_their_frames_through_the_py_spy_beside_their_interpreter() {
    let python = rankrun_tests::cache().join("py-spy/bin/python");
    if require(python.exists(), "py-spy").is_none() {
        return;
    }
    let bed = Testbed::local();
    bed.write(
        "train.py",
        "import os, signal, time\ndef load():\n    print('up', flush=True); time.sleep(600)\n\
         if os.environ['PMI_RANK'] == '1': signal.signal(15, lambda *_: 0)\nload()\n",
    );
    let line = format!("--stacks --grace 0.1 -n 2 {} train.py", python.display());
    let job = bed.rankrun(&line).start();
    job.wait_for("up", 2).signal(Signal::SIGTERM);
    let done = job.wait();
    done.status(143)
        .says(["<module> at train.py:5", "load at train.py:3"]);
    done.check(
        !done.stderr.contains("no stack"),
        "the stack of a rank with a handler too",
    );
}

#[test]
fn a_job_that_hangs_on_other_hosts_shows_their_stacks_and_is_restarted() {
    let Some(bed) = has_eu_stack().and_then(|()| Testbed::hosts(3)) else {
        return;
    };
    let run = bed.rankrun("--restarts 1 --idle-timeout 2 --stacks -hosts b,c --fan-out 1 sh -c");
    let done = run
        .arg("[ $RANKRUN_RESTART_COUNT = 1 ] || exec sleep 600; hostname")
        .run();
    done.status(0).lines(["b", "c"]).says([
        "ranks 0-1 on b,c",
        "nanosleep",
        "restart 1 of 1: the job is hung",
    ]);
}
