//! Faults in rankrun's own processes and links, at start-up, in a fence and while running.
//!
//! Each ends with the right status and one message, with the output so far delivered. The testbed
//! checks that no process is left.

use std::time::Duration;

use rankrun_tests::{Fault, Finished, Hosts, Process, Running, Signal, Testbed};

/// Three ranks, each of which says `up` and is then held at some point until there is a file `go`.
const BEFORE_INIT: &str = "say=up await=go init fence finalize";
const IN_A_FENCE: &str = "init say=up 2:await=go exchange=64 finalize";
const RUNNING: &str = "init exchange=64 say=up await=go fence finalize";
const MOMENTS: [&str; 3] = [BEFORE_INIT, IN_A_FENCE, RUNNING];

/// `a` starts `b`, and `b` starts `c`.
const CHAIN: &str = "-hosts a,b,c --fan-out 1";

fn held<'bed>(bed: &'bed Testbed, flags: &str, moment: &str) -> Running<'bed> {
    let job = bed
        .rankrun(&format!("{flags} -n 3 rank {moment}"))
        .unprivileged()
        .start();
    job.wait_for("up\n", 3);
    job
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Launcher,
    Keeper,
    Proxy,
    Ssh,
    Rank,
}

/// Kills one of `processes`, which are those of one host.
fn kill(job: &Running<'_>, processes: Vec<Process>, victim: Victim) {
    let launcher = job.process().pid;
    let is_twin = |p: &Process| p.is("rankrun") && p.pid != launcher;
    let has_twin_parent = |p: &Process| processes.iter().any(|q| q.pid == p.parent && is_twin(q));
    let found = processes.iter().find(|p| match victim {
        Victim::Launcher => p.pid == launcher,
        Victim::Keeper => is_twin(p) && !has_twin_parent(p),
        Victim::Proxy => is_twin(p) && has_twin_parent(p),
        Victim::Ssh => p.is("ssh"),
        Victim::Rank => p.is("rank"),
    });
    found
        .unwrap_or_else(|| panic!("no {victim:?} among {processes:?}"))
        .signal(Signal::SIGKILL);
}

fn ends_truly(done: &Finished, victim: Victim, lost: &str) {
    match victim {
        Victim::Launcher => done.status(137).check(done.stderr.is_empty(), "no word"),
        Victim::Rank => done.status(137).says_once(["rank", "SIGKILL"]),
        Victim::Keeper => done.status(125).says_once([lost]),
        Victim::Proxy | Victim::Ssh => done.status(125).says_once([lost, "SIGKILL"]),
    };
}

#[test]
fn a_kill_of_any_process_at_any_moment_ends_the_job_truly() {
    let bed = Testbed::local();
    for moment in MOMENTS {
        for victim in [
            Victim::Launcher,
            Victim::Keeper,
            Victim::Proxy,
            Victim::Rank,
        ] {
            let job = held(&bed, "", moment);
            kill(&job, job.processes(), victim);
            ends_truly(job.wait().lines(["up"; 3]), victim, "lost");
        }
    }
}

#[test]
fn a_kill_of_any_process_on_any_host_at_any_moment_ends_the_job_truly() {
    let Some(bed) = Testbed::hosts(3) else { return };
    for moment in MOMENTS {
        for (host, victim, lost) in [
            ("a", Victim::Launcher, ""),
            ("a", Victim::Ssh, "lost b"),
            ("b", Victim::Keeper, "lost b"),
            ("b", Victim::Proxy, "lost b"),
            ("b", Victim::Ssh, "lost c"),
            ("c", Victim::Keeper, "lost c"),
            ("c", Victim::Proxy, "lost c"),
            ("c", Victim::Rank, ""),
        ] {
            let job = held(&bed, CHAIN, moment);
            kill(&job, bed.processes_on(host), victim);
            ends_truly(job.wait().lines(["up"; 3]), victim, lost);
        }
    }
}

#[test]
fn a_kill_while_another_host_is_still_logging_in_starts_no_rank() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let (stuck, rank) = (bed.dir().join("stuck"), bed.bin().join("rank"));
    let login = format!(
        "[ $(hostname) != c ] || {{ {} touch={}; exec cat >/dev/null; }}",
        rank.display(),
        stuck.display()
    );
    bed.write(bed.home().join(".bashrc"), login);
    for (host, victim, lost) in [
        ("a", Victim::Launcher, ""),
        ("a", Victim::Proxy, "a"),
        ("a", Victim::Ssh, "b"),
        ("b", Victim::Keeper, "b"),
        ("b", Victim::Proxy, "b"),
    ] {
        let job = bed.rankrun(&format!("{CHAIN} echo started")).start();
        job.wait_until("the last login has begun", || {
            std::fs::remove_file(&stuck).is_ok()
        });
        kill(&job, bed.processes_on(host), victim);
        ends_truly(job.wait().prints(""), victim, lost);
    }
}

/// An sshd that is cut off keeps its sessions until TCP gives up, and those are not the job's.
fn wait_for_both_sides(bed: &Testbed, job: Running<'_>) -> Finished {
    let processes = || {
        bed.names()
            .into_iter()
            .flat_map(|host| bed.processes_on(host))
    };
    let is_the_jobs = |p: Process| ["rank", "rankrun", "ssh"].iter().any(|name| p.is(name));
    job.wait_until("every side has ended", || !processes().any(is_the_jobs));
    let sessions = processes().filter(|p| p.command.starts_with("sshd"));
    sessions.for_each(|session| session.signal(Signal::SIGKILL));
    job.wait()
}

#[test]
fn a_partition_anywhere_at_any_moment_ends_both_sides() {
    let cuts = [("a", "lost b"), ("b", "lost b"), ("c", "lost c")];
    for (moment, (host, lost)) in MOMENTS.into_iter().zip(cuts) {
        let Some(bed) = Testbed::hosts(3) else { return };
        let job = held(&bed, &format!("{CHAIN} --link-timeout 3"), moment);
        bed.cut_off(host);
        let done = wait_for_both_sides(&bed, job);
        done.status(125)
            .lines(["up"; 3])
            .says_once([lost, "no answer", "--link-timeout"]);
    }
}

#[test]
#[ignore = "takes half a minute"]
fn a_partition_ends_both_sides_with_no_setting() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let job = held(&bed, CHAIN, RUNNING);
    bed.cut_off("b");
    let cut = std::time::Instant::now();
    wait_for_both_sides(&bed, job)
        .status(125)
        .says_once(["lost b", "30 s"]);
    println!("both sides ended after {:.1?}", cut.elapsed());
}

#[test]
fn a_partition_that_heals_in_time_is_survived() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let job = held(&bed, CHAIN, IN_A_FENCE);
    bed.cut_off("c");
    bed.write("go", "");
    std::thread::sleep(Duration::from_secs(2));
    bed.restore("c");
    job.wait().success();
}

/// The stop outlasts the link timeout, the stall timeout and the time limit.
fn a_suspension_is_survived(bed: &Testbed, flags: &str, suspend: impl FnOnce(&Running<'_>)) {
    let job = held(
        bed,
        &format!("{flags} --link-timeout 5 --stall-timeout 8 --timeout 10"),
        IN_A_FENCE,
    );
    suspend(&job);
    std::thread::sleep(Duration::from_secs(10));
    bed.write("go", "");
    job.processes()
        .iter()
        .for_each(|process| process.signal(Signal::SIGCONT));
    job.wait().success();
}

/// As a scheduler does it: SIGSTOP to every process, which none of them can act on.
fn stop_everything(job: &Running<'_>) {
    let launcher = job.process();
    let others = job
        .processes()
        .into_iter()
        .filter(|p| p.pid != launcher.parent);
    others.for_each(|process| process.signal(Signal::SIGSTOP));
}

#[test]
fn time_that_a_scheduler_suspends_the_job_for_does_not_count() {
    let Some(bed) = Testbed::hosts(3) else { return };
    a_suspension_is_survived(&bed, CHAIN, stop_everything);
}

#[test]
fn time_after_ctrl_z_does_not_count_though_the_proxies_run() {
    let Some(bed) = Testbed::hosts(3) else { return };
    a_suspension_is_survived(&bed, CHAIN, |job| {
        job.signal(Signal::SIGTSTP)
            .wait_until("it has stopped", || job.process().is_stopped());
    });
}

#[test]
fn a_launcher_that_was_stopped_past_the_link_timeout_says_so() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let job = held(&bed, &format!("{CHAIN} --link-timeout 3"), RUNNING);
    job.signal(Signal::SIGSTOP)
        .wait_until("b has given up", || {
            !bed.processes_on("b").iter().any(|p| p.is("rankrun"))
        })
        .signal(Signal::SIGCONT);
    job.wait()
        .status(125)
        .says_once(["lost b", "3 s", "stopped", "--link-timeout"]);
}

#[test]
fn ranks_that_keep_every_core_busy_do_not_starve_the_links() {
    let bed = Testbed::local();
    let spin = "bash -c 'while ((SECONDS < 4)); do :; done; exec rank init fence finalize'";
    let line =
        format!("taskset -c $cpu rankrun -launcher fork {CHAIN} --link-timeout 3 -n 12 {spin}");
    bed.sh(&format!(
        "cpu=$(taskset -pc $$ | grep -o '[0-9]*$'); {line}"
    ))
    .run()
    .status(0);
}

#[test]
fn a_skipped_host_leaves_the_tree_and_relays_for_no_other() {
    let Some(bed) = Hosts::new(7).stand_in().start() else {
        return;
    };
    // In this chain, c is below the good b, and e is below the bad c.
    let flags = "-hosts a,b,c,d,e,f,g --fan-out 1 --skip-bad-hosts";
    for command in ["", "--pool -- rankrun"] {
        let line = format!("{flags} {command} rank init say=up await=go fence finalize");
        let job = bed
            .rankrun(&line)
            .env("RANKRUN_HEALTH_COMMAND", "! hostname | grep '[ce]'")
            .start();
        job.wait_for("up\n", 5)
            .wait_until("the bad hosts run nothing", || {
                bed.processes_on("c").is_empty() && bed.processes_on("e").is_empty()
            });
        let go = bed.write("go", "");
        job.wait().status(0).says_once(["without c,e"]);
        std::fs::remove_file(go).expect("the file");
    }
}

#[test]
fn a_host_that_dies_under_its_check_does_not_fail_those_below_it() {
    let Some(bed) = Hosts::new(4).stand_in().start() else {
        return;
    };
    // The first check of c and d never ends, and b's kills its proxy once both have begun.
    let health = format!(
        "cd {}; case $(hostname) in b) until [ -e c.seen -a -e d.seen ]; do :; done; kill -9 $PPID;;
         *) [ -e $(hostname).seen ] || {{ touch $(hostname).seen; exec sleep 600; }};; esac",
        bed.dir().display()
    );
    bed.rankrun("-hosts b,c,d --fan-out 1 --skip-bad-hosts hostname")
        .env("RANKRUN_HEALTH_COMMAND", health)
        .run()
        .status(0)
        .lines(["c", "d"])
        .says_once(["without b", "SIGKILL"]);
}

#[test]
fn a_container_that_is_paused_briefly_is_survived_and_one_paused_or_killed_for_good_is_lost() {
    let Some(bed) = Hosts::new(3).docker().start() else {
        return;
    };
    let job = held(&bed, CHAIN, IN_A_FENCE);
    bed.inject(Fault::Pause, "b");
    bed.write("go", "");
    std::thread::sleep(Duration::from_secs(1));
    bed.restore("b");
    job.wait().success();
    bed.sh("rm go").run().success();

    let flags = format!("{CHAIN} --link-timeout 4");
    let job = held(&bed, &flags, BEFORE_INIT);
    bed.inject(Fault::Pause, "b");
    job.wait_for("lost b", 1);
    bed.restore("b");
    wait_for_both_sides(&bed, job)
        .status(125)
        .says_once(["lost b", "no answer"]);

    let job = held(&bed, &flags, RUNNING);
    bed.inject(Fault::Kill, "c");
    wait_for_both_sides(&bed, job)
        .status(125)
        .lines(["up"; 3])
        .says_once(["lost c"]);
}

#[test]
fn a_proxy_of_another_version_is_named() {
    let bed = Testbed::local();
    let ssh = bed.script(
        "ssh",
        r"printf '\0rankrun-proxy 0.0.1+0\n'; exec cat >/dev/null",
    );
    let done = bed
        .rankrun("-hosts far -launcher-exec")
        .arg(ssh)
        .arg("true")
        .run();
    done.status(125)
        .says_once(["far", "0.0.1", "the same rankrun"]);
}

#[test]
fn junk_on_its_way_to_a_proxy_ends_that_hosts_ranks_and_the_job() {
    let bed = Testbed::local();
    let spoil = r#"exec sh -c "${@: -1}" < <(cat <&0 & rank await=up; echo junk junk junk)"#;
    let job = bed
        .rankrun("-hosts far -launcher-exec")
        .arg(bed.script("ssh", spoil));
    job.args(["rank", "touch=up", "hang"])
        .run()
        .status(125)
        .says_once(["far", "junk"]);
}

#[test]
fn junk_on_the_jobs_own_ports_neither_hangs_nor_crashes_it() {
    let bed = Testbed::local();
    // Each rank writes to the loopback port that its own environment names.
    let send = |port| {
        format!(
            "head -c 100000 /dev/zero | tr '\\0' '\\377' 2>/dev/null >/dev/tcp/127.0.0.1/${{{port}##*:}}"
        )
    };
    let pmix = format!(
        "{}; exec rank init fence finalize",
        send("PMIX_SERVER_URI4")
    );
    bed.rankrun("-n 2 bash -c").arg(pmix).run().success();
    let pmi = "exec 5<>/dev/tcp/127.0.0.1/${PMI_PORT##*:}; echo junk >&5; exec rank hang";
    bed.rankrun("-n 1 -pmi-port bash -c")
        .arg(pmi)
        .run()
        .status(125)
        .says_once(["not PMI"]);
}
