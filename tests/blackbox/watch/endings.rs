//! What rankrun reports about the ranks when a signal, the time limit or a failure ends the job.

use super::*;

#[test]
fn a_rank_that_waits_inside_the_kernel_is_blocked() {
    let bed = Testbed::local();
    // The parent of a vfork waits as one does for a file server, but can still be killed.
    let source = "#include <time.h>\n#include <unistd.h>
        int main(void) { while (clock() < 50000); if (!vfork()) { write(1, \"up\\n\", 3); pause(); } }";
    bed.write("stuck.c", source);
    bed.sh("gcc stuck.c").run().success();
    let job = bed.rankrun("-n 1 ./a.out").start();
    job.wait_for("up", 1).signal(Signal::SIGTERM);
    job.wait()
        .status(143)
        .says_once(["rank 0", "blocked on I/O"]);
}

#[test]
fn the_time_limit_says_what_the_ranks_were_doing() {
    let bed = Testbed::local();
    let line = "--timeout 3 -genvnone -n 2 rank init 1:hang fence";
    let done = bed.rankrun(line).env("LICENCE", "x").run();
    done.status(124).says_once(["time limit", "LICENCE"]);
    has_line(&done.stderr, &["rank 0 on", "in a fence, sleeping"]);
    has_line(&done.stderr, &["rank 1 on", "initialized, sleeping"]);
}

#[test]
fn sigterm_says_what_the_ranks_were_doing_and_sigint_does_not() {
    let bed = Testbed::local();
    let job = spinning(&bed, "");
    job.signal(Signal::SIGTERM);
    job.wait()
        .status(143)
        .says_once(["SIGTERM", "ranks 0-1", "spinning"]);
    let job = spinning(&bed, "");
    job.signal(Signal::SIGINT);
    let done = job.wait();
    done.status(130).check(
        done.stderr == "rankrun: ending the job on SIGINT\n",
        "one line",
    );
}

#[test]
fn ranks_that_a_scheduler_signals_first_are_reported_as_they_were_last_seen() {
    let bed = Testbed::local();
    let job = spinning(&bed, "");
    status(&bed, &job, "--status").success();
    // While the launcher is stopped, the ranks are sure to die before it hears of its own signal.
    job.signal(Signal::SIGSTOP);
    let ranks = || {
        job.processes()
            .into_iter()
            .filter(|p| p.command.starts_with("sh "))
    };
    ranks().for_each(|rank| rank.signal(Signal::SIGTERM));
    job.wait_until("the ranks are gone", || ranks().count() == 0);
    job.signal(Signal::SIGTERM).signal(Signal::SIGCONT);
    job.wait().status(143).says(["ranks 0-1", "spinning"]);
}

#[test]
fn a_first_ctrl_c_that_does_not_end_the_job_says_what_a_second_does() {
    let bed = Testbed::local();
    let line = r#"-n 2 --grace 45 sh -c 'trap "" INT; echo up; exec rank hang'"#;
    let job = bed.rankrun(line).terminal().start();
    job.wait_for("up", 2)
        .press("\x03")
        .wait_for("second Ctrl-C", 1)
        .press("\x03");
    has_line(&job.wait().status(130).stdout, &["SIGINT", "45 s"]);
}

#[test]
fn the_time_limit_names_a_host_that_has_not_answered() {
    let bed = Testbed::local();
    bed.script("dead-ssh", "exec rank hang");
    let line = "-launcher ssh -launcher-exec dead-ssh -hosts far --timeout 2 true";
    bed.rankrun(line)
        .run()
        .status(124)
        .says(["waiting for far", "time limit"]);
}

#[test]
fn the_summary_names_the_busiest_and_the_largest_rank() {
    let bed = Testbed::local();
    bed.script(
        "uneven",
        "case $PMI_RANK in
            1) ulimit -St 1; trap exit XCPU; while :; do :; done ;;
            2) dd if=/dev/zero of=/dev/null bs=40M count=1 status=none ;;
         esac; true",
    );
    let done = bed.rankrun("--summary -n 3 sh -c 'uneven; true'").run();
    done.status(0)
        .prints("")
        .says_once(["3 ranks", "wall time"]);
    has_line(&done.stderr, &["CPU time", "(rank 1 on"]);
    has_line(
        &done.stderr,
        &["peak memory", "at most 4", "MiB (rank 2 on"],
    );
    has_line(&done.stderr, &["imbalance    1"]);
}

#[test]
fn the_oom_killer_is_named_and_is_not_blamed_for_a_later_kill() {
    let (Some(cap), bed) = (MemoryCap::new(96), Testbed::local()) else {
        return;
    };
    let run = |line: &str| {
        bed.sh(&format!("{}; exec rankrun {line}", cap.enter()))
            .run()
    };
    for wrapper in ["exec", "command"] {
        bed.script(
            "hog",
            &format!("sleep .5; {wrapper} dd if=/dev/zero of=/dev/null bs=1G count=1; exit"),
        );
        let done = run("--abort-on-failure -n 1 rank hang : -n 1 hog");
        done.status(137)
            .says_once(["rank 1", "OOM killer", "96 MiB"]);
    }
    let done = run("-n 1 rank sleep=1000 raise=SIGKILL");
    done.status(137)
        .check(!done.stderr.contains("OOM"), "no word of memory");
}

#[test]
fn a_failure_names_the_signal_and_the_core_dump_and_no_rank_that_rankrun_ended() {
    let bed = Testbed::local();
    let done = bed
        .sh("ulimit -c hard; rankrun -n 3 rank init fence 1:raise=SIGABRT fence")
        .run();
    let alone = bed.sh("ulimit -c hard; rank raise=SIGABRT; true").run();
    done.status(134)
        .says_once(["rank 1", "SIGABRT"])
        .check(!done.stderr.contains("SIGKILL"), "one cause");
    let dumps = |run: &Finished| run.stderr.contains("core dumped");
    done.check(
        dumps(&done) == dumps(&alone),
        "a core dump named if the shell names one",
    );
}

#[test]
fn the_summary_and_the_events_charge_each_delay_to_its_step_of_start_up() {
    let bed = Testbed::local();
    bed.script("slow-ssh", r#"sleep .3; exec sh -c "${@: -1}""#);
    let line = "--summary --events log -launcher ssh -launcher-exec slow-ssh -hosts far:2 \
        rank sleep=500 init 1:sleep=900 fence finalize";
    let done = bed.rankrun(line).run();
    let steps = ["start-up", "reaching the hosts", "loading", "first fence"];
    has_line(&done.status(0).stderr, &steps);
    let log = bed.read("log");
    let last: serde_json::Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    let time = |step| last["startup"][step].as_f64().unwrap();
    let times = ["reaching", "loading", "first_fence"].map(time);
    assert!(times[0] >= 0.3 && times[1] >= 0.5, "{times:?}");
    assert!(times[1] + times[2] >= 1.4, "{times:?}");
    assert!(times.iter().sum::<f64>() <= last["wall_time"].as_f64().unwrap());
    assert!(last["startup"]["staging"].is_null());
}
