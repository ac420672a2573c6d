//! `--inject`.

use rankrun_tests::{Mpi, Signal};

use super::{has_temporary_files, rankrun, testbed};

#[test]
fn each_fault_loses_its_host() {
    let Some(bed) = testbed() else { return };
    for (fault, phrases) in [
        ("kill", ["host2 is killed", "SIGKILL"]),
        ("pause", ["host2 is paused", "no answer"]),
        ("cut", ["host2 is cut off", "no answer"]),
    ] {
        let args = format!("--virtual-hosts 3 --link-timeout 2 --inject {fault}:host2@0 rank hang");
        let run = rankrun(&bed, &args).run();
        run.status(125).says(phrases).says(["lost host2"]);
    }
}

#[test]
fn the_delay_counts_from_the_start_of_the_last_rank() {
    let Some(bed) = testbed() else { return };
    bed.script("slow", "exec rank hang");
    let holder = bed.block_loading("slow");
    let ranks = "-host host1 slow : -host host2 rank say=up hang";
    let args = format!("--virtual-hosts 2 --inject kill:host2@0 {ranks}");
    let job = rankrun(&bed, &args).start();
    assert_eq!(job.wait_for("up", 1).stderr(), "");
    bed.write("go", "");
    holder.wait().success();
    job.wait().status(125).says(["host2 is killed"]);
}

#[test]
fn a_host_that_is_cut_off_runs_on_and_cannot_be_reached() {
    let Some(bed) = testbed() else { return };
    // Nothing listens, so a refusal is the other host's answer.
    bed.script(
        "knock",
        r#"answers() { timeout 1 bash -c ": <> /dev/tcp/$1/9" 2>&1 | grep -q refused; }
        while answers $1; do sleep .05; done
        [ -z "$2" ] || until answers $2; do :; done; touch $(hostname); exec sleep 600"#,
    );
    let args = "--virtual-hosts 3 --grace 0 --inject cut:host2@0";
    let ranks = "-host host1 knock host2 host3 : -host host2 knock host1";
    let job = rankrun(&bed, &format!("{args} {ranks}")).start();
    let has_noticed = |host: &str| bed.dir().join(host).exists();
    job.wait_for("host2 is cut off", 1);
    job.wait_until("both sides notice", || {
        has_noticed("host1") && has_noticed("host2")
    });
    job.signal(Signal::SIGKILL);
    job.wait().status(137);
}

#[test]
fn a_paused_host_is_removed_with_a_killed_launcher() {
    let Some(bed) = testbed() else { return };
    let job = rankrun(&bed, "--virtual-hosts 2 --inject pause:host2@0 rank hang").start();
    let ranks = || Vec::from_iter(job.processes().into_iter().filter(|it| it.is("rank")));
    job.wait_until("one rank of two is stopped", || {
        ranks().iter().filter(|it| it.is_stopped()).count() == 1 && ranks().len() == 2
    });
    job.signal(Signal::SIGKILL);
    job.wait().status(137);
}

#[test]
fn a_job_restarts_on_a_spare_after_each_fault() {
    let Some(bed) = testbed() else { return };
    let script = r#"[ $RANKRUN_RESTART_COUNT = 1 ] && exec hostname; exec sleep 600"#;
    for fault in ["kill", "pause", "cut"] {
        let flags = "--virtual-hosts 3 --spare-hosts 1 --restarts 1 --link-timeout 2";
        rankrun(&bed, &format!("{flags} --inject {fault}:host1@0 sh -c"))
            .arg(script)
            .run()
            .status(0)
            .lines(["host2", "host3"]);
    }
}

#[test]
fn a_fault_that_comes_too_late_is_named() {
    let Some(bed) = testbed() else { return };
    let run = rankrun(&bed, "--virtual-hosts 2 --inject kill:host2@600 true").run();
    run.status(0).says(["host2 was not killed", "600 s"]);
}

#[test]
fn a_killed_host_leaves_none_of_open_mpis_files() {
    let Some(bed) = testbed() else { return };
    let Some(program) = bed.compile(Mpi::OpenMpi4, "placement.c") else {
        return;
    };
    let job = rankrun(&bed, "--virtual-hosts 2 sh -c '$0; exec sleep 600'").arg(program);
    let job = job.start();
    let processes = job.wait_for("host", 2).processes();
    let is_helper = |it: &&rankrun_tests::Process| it.command.ends_with("virtual-hosts hold");
    let holder = processes
        .iter()
        .filter(is_helper)
        .find(|it| it.parent == job.process().pid);
    let init = processes.iter().find(|it| it.parent == holder.unwrap().pid);
    init.unwrap().signal(Signal::SIGKILL);
    job.wait().status(125);
    assert!(!has_temporary_files(&bed));
}
