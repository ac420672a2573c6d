//! `--restarts` and `--spare-hosts`. This file has what happens on one host: which failures lead
//! to a restart, and what becomes of the job's streams.

mod campaign;
mod hosts;

use rankrun_tests::{Finished, Run, Signal, Testbed};

/// A script for ranks on the hosts `a`, `b` and perhaps `c`. In the first attempt, the one on `b`
/// kills its proxy. In any later one, each prints its rank and host.
pub(crate) const LOSE_B: &str = r#"sh -c 'case $RANKRUN_RESTART_COUNT$(hostname) in
    0b) kill -9 $PPID; exec sleep 600;; 0*) exec sleep 600;; *) echo $PMI_RANK $(hostname);; esac'"#;

/// `rankrun FLAGS sh -c SCRIPT`, where `$K` is the restart count.
fn job<'bed>(bed: &'bed Testbed, flags: &str, script: &str) -> Run<'bed> {
    let script = format!("K=$RANKRUN_RESTART_COUNT; {script}");
    bed.rankrun(&format!("{flags} sh -c")).arg(script)
}

fn restarts(stderr: &str) -> usize {
    stderr.matches(": restart ").count()
}

#[track_caller]
fn restarted(done: &Finished, times: usize) -> &Finished {
    done.check(
        restarts(&done.stderr) == times,
        &format!("{times} restarts"),
    )
}

#[test]
fn a_failed_job_starts_again_with_one_line_and_has_the_status_of_its_last_attempt() {
    let bed = Testbed::local();
    let script = "echo $K; exec rank init fence 1:exit=$((K + 3)) hang";
    let done = job(&bed, "--restarts 2 -n 2", script).run();
    restarted(&done, 2)
        .status(5)
        .prints("0\n0\n1\n1\n2\n2\n")
        .says(["restart 2 of 2: rank 1", "status 4", "status 5"])
        .check(done.stderr.lines().count() == 3, "three lines");
    let done = job(
        &bed,
        "--restarts 9 -n 2",
        "[ $K$PMI_RANK != 00 ] || exit 3; [ $K = 1 ] || exec sleep 600",
    );
    done.run().status(0).says_once(["restart 1 of 9", "rank 0"]);
}

#[test]
fn what_cannot_get_better_or_was_meant_is_not_restarted() {
    let bed = Testbed::local();
    for (line, status) in [
        ("no-such-program", 127),
        ("env no-such-program", 127),
        ("/etc/passwd", 126),
        ("-wdir /no/such true", 125),
        ("rank init abort=0", 0),
        ("--timeout 0.2 sleep 600", 124),
        ("--spare-hosts 1 true", 2),
        ("--restarts -1 true", 2),
    ] {
        let done = bed.rankrun(&format!("--restarts 3 -n 1 {line}")).run();
        restarted(&done, 0).status(status);
    }
    let running = job(
        &bed,
        "--restarts 3 -n 1",
        "trap 'exit 1' TERM; echo up; sleep 600 & wait",
    )
    .start();
    running.wait_for("up", 1).signal(Signal::SIGTERM);
    restarted(&running.wait(), 0).status(143);
}

#[test]
fn the_time_limit_and_a_signal_end_a_job_that_keeps_failing() {
    let bed = Testbed::local();
    let done = bed.rankrun("--restarts 1000 --timeout 1 -n 1 false").run();
    // Attempts start no sooner than at 0, 0, 0.25 and 0.75 s.
    done.status(124)
        .check(restarts(&done.stderr) <= 3, "no spinning");
    let running = bed.rankrun("--restarts 1000 -n 1 false").start();
    running.wait_for("restart 2 ", 1).signal(Signal::SIGTERM);
    running.wait().status(143);
}

#[test]
fn an_idle_job_is_restarted_unless_a_signal_comes_while_it_ends() {
    let bed = Testbed::local();
    let flags = "--restarts 1 --idle-timeout 1 -n 1";
    let done = job(&bed, flags, "[ $K = 1 ] || exec sleep 600").run();
    restarted(&done, 1).status(0);
    let script = "trap 'echo ending; exec rank await=go' TERM; sleep 600 & wait";
    let running = job(&bed, flags, script).start();
    running.wait_for("ending\n", 1).signal(Signal::SIGTERM);
    bed.write("go", "");
    let done = running.wait();
    restarted(&done, 0).check(done.code != 0, "a failure");
    let signals_its_proxy = "trap 'kill $PPID; exec sleep 600' TERM; sleep 600 & wait";
    let done = job(&bed, &format!("{flags} --grace 2"), signals_its_proxy).run();
    restarted(&done, 0).status(143);
}

#[test]
fn no_process_of_an_attempt_is_alive_when_the_next_starts() {
    let bed = Testbed::local();
    let script =
        "exec 9>lock; flock -n 9 || echo overlap; setsid env -i sleep 600 >/dev/null 2>&1 &
        case $K in 0) exit 1;; 1) kill -9 $PPID; wait;; esac; kill $!";
    let done = job(&bed, "--restarts 2 -n 1", script).run();
    restarted(&done, 2).status(0).prints("").says(["lost"]);
}

#[test]
fn output_files_keep_every_attempt_and_nothing_of_an_earlier_job() {
    let bed = Testbed::local();
    for name in ["out.0", "err"] {
        bed.write(name, "earlier job\n");
    }
    let flags = "--restarts 2 -n 1 -outfile-pattern out.%r -errfile-pattern err";
    job(&bed, flags, "echo out $K; echo err $K >&2; [ $K = 2 ]")
        .run()
        .status(0);
    assert_eq!(bed.read("out.0"), "out 0\nout 1\nout 2\n");
    assert_eq!(bed.read("err"), "err 0\nerr 1\nerr 2\n");
}

#[test]
fn spawned_worlds_end_with_their_attempt_and_keep_their_files() {
    let bed = Testbed::local();
    let Some(program) = bed.compile(rankrun_tests::Mpi::Mpich5, "dynamic.c") else {
        return;
    };
    let flags = "--restarts 1 -n 1 -outfile-pattern out.%g";
    let done = job(&bed, flags, &format!("{program} spawn 2 && [ $K = 1 ]")).run();
    restarted(&done, 1).status(0);
    assert_eq!(bed.read("out.1").matches("met 3").count(), 4);
}

#[test]
fn a_file_is_read_again_from_where_it_first_stood() {
    let bed = Testbed::local();
    bed.write("input", "first\nsecond\n");
    let rank = "sh -c 'cat; case $RANKRUN_RESTART_COUNT in 0) exit 1;; 1) kill -9 $PPID;; esac'";
    for launch in ["rankrun", "rankrun -launcher fork -hosts far"] {
        let line = format!(
            "{{ read; {launch} --restarts 2 -n 1 {}; }} < input",
            rank.replace("cat;", "cat >> seen;")
        );
        restarted(&bed.sh(&line).run(), 2).status(0);
        bed.sh("cat seen; rm seen")
            .run()
            .prints(&"second\n".repeat(3));
    }
}

#[test]
fn a_pipe_keeps_the_job_from_restarting_only_once_it_has_been_read_from() {
    let bed = Testbed::local();
    let done = job(&bed, "--restarts 1 -n 1", "cat; exit 3")
        .stdin("data\n")
        .run();
    restarted(&done, 0).status(3).prints("data\n").says([
        "status 3",
        "cannot restart the job",
        "pipe",
    ]);
    let silent = "mkfifo pipe; rankrun --restarts 1 -n 1 false 0<>pipe";
    restarted(&bed.sh(silent).run(), 1).status(1);
    let typed = job(
        &bed,
        "--restarts 1 -n 1",
        "echo ask; read x; echo got $x; [ $K = 1 ]",
    );
    let running = typed.terminal().start();
    running.wait_for("ask", 1).press("one\n");
    running
        .wait_for("ask", 2)
        .press("two\n")
        .wait_for("got two", 1);
    running.wait().status(0);
}

#[test]
fn a_restart_is_an_event_and_the_record_is_the_last_attempts() {
    let bed = Testbed::local();
    let flags = "--restarts 1 --spare-hosts 1 -launcher fork -hosts x,y --events log";
    let script = "[ $K = 1 ] || { kill -9 $PPID; exec sleep 600; }";
    job(&bed, flags, script).run().status(0);
    let events = bed.read("log");
    let events: Vec<serde_json::Value> = events.lines().flat_map(serde_json::from_str).collect();
    let of_kind = |kind: &str| Vec::from_iter(events.iter().filter(|e| e["event"] == kind));
    let (restart, record) = (of_kind("restarted")[0], of_kind("finished")[0]);
    assert_eq!((of_kind("placed").len(), of_kind("failed").len()), (2, 0));
    assert_eq!(restart["failures"][0]["kind"], "host_lost");
    let replacement = serde_json::json!([{"host": "x", "spare": "y", "problem": null}]);
    assert_eq!(restart["replacements"], replacement);
    assert_eq!(record["restarts"], 1);
    assert_eq!(record["ranks"][0]["host"], "y");
}
