//! What rankrun says of a job that is stuck or running: stalls, `--status`, `--stacks`, `--summary`.

mod endings;
mod hangs;
mod stalls;
mod status;

use std::fs;

use rankrun_tests::{
    Finished, MemoryCap, Mpi, Running, Signal, Testbed, eventually, has_line, require,
};

fn a_stall_names_each_missing_rank_and_the_job_goes_on(
    bed: &Testbed,
    flags: &str,
    last_host: &str,
) {
    bed.script(
        "late",
        "case $PMI_RANK in
            1) rank await=go ;;
            2) until [ -e go ]; do :; done ;;
            3) exec rank init raise=SIGSTOP exchange=16 finalize ;;
         esac
         exec rank init await=all-up exchange=16 finalize",
    );
    let line = format!("{flags} -n 4 --stall-timeout 1 -genvlist KEPT late");
    let job = bed
        .rankrun(&line)
        .env("KEPT", "1")
        .env("LICENCE", "hunter2")
        .unprivileged()
        .start();
    job.wait_until("rank 3 has stopped", || {
        job.processes().iter().any(|p| p.is_stopped())
    });
    bed.write("all-up", "");
    job.wait_for("withheld", 1);
    let report = job.stderr();
    has_line(
        &report,
        &["rank 1 on", "not yet in init, sleeping", "(rank, pid"],
    );
    has_line(&report, &["rank 2 on", "not yet in init, spinning"]);
    has_line(
        &report,
        &[&format!("rank 3 on {last_host}"), "initialized, stopped"],
    );
    has_line(&report, &["withheld", "LICENCE"]);
    assert!(
        ["rank 0", "KEPT", "hunter2"]
            .iter()
            .all(|word| !report.contains(word)),
        "{report}"
    );

    bed.write("go", "");
    job.processes()
        .iter()
        .for_each(|process| process.signal(Signal::SIGCONT));
    job.wait().status(0).says_once(["stalled"]);
}

fn spinning<'bed>(bed: &'bed Testbed, flags: &str) -> Running<'bed> {
    let line = format!("{flags} -n 2 sh -c 'echo up; while :; do :; done'");
    let job = bed.rankrun(&line).unprivileged().start();
    job.wait_for("up", 2);
    job
}

/// Other tests' jobs run on this machine too, so it asks for one job.
fn status(bed: &Testbed, job: &Running<'_>, flag: &str) -> Finished {
    bed.rankrun(&format!("{flag} {}", job.process().pid))
        .unprivileged()
        .run()
}

mod multi_host {
    use super::*;

    #[test]
    fn a_stall_is_reported_once() {
        let Some(bed) = Testbed::hosts(3) else { return };
        a_stall_names_each_missing_rank_and_the_job_goes_on(
            &bed,
            "-hosts a:2,b,c --fan-out 1",
            "c",
        );
    }

    #[test]
    fn status_and_sigterm_name_a_host_that_does_not_answer() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let job = spinning(&bed, "-hosts b,c --link-timeout 600");
        let status = || bed.rankrun("--status").unprivileged().run();
        has_line(&status().success().stdout, &["1  ", " c ", "running"]);
        let proxies = || {
            bed.processes_on("c")
                .into_iter()
                .filter(|p| p.is("rankrun"))
        };
        proxies().for_each(|proxy| proxy.signal(Signal::SIGSTOP));
        has_line(&status().success().stdout, &["no answer from c"]);
        job.signal(Signal::SIGTERM).wait_for("c: no answer", 1);
        proxies().for_each(|proxy| proxy.signal(Signal::SIGCONT));
        job.wait()
            .status(143)
            .says_once(["rank 0 on b", "spinning"]);
    }
}
