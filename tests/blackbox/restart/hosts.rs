//! Restarts after the loss of a host, and spare hosts, with and without a pool.

use rankrun_tests::{Hosts, Signal, Testbed};

use super::{LOSE_B, job, restarted};

#[test]
fn a_lost_host_is_replaced_by_a_ready_spare_and_the_others_keep_their_ranks() {
    let Some(bed) = Hosts::new(4).stand_in().start() else {
        return;
    };
    let line = format!("--restarts 1 --spare-hosts 1 -hosts a,b,c,d {LOSE_B}");
    let kept = ["0 a", "1 d", "2 c"];
    bed.rankrun(&line)
        .run()
        .status(0)
        .lines(kept)
        .says_once(["with d in place of b", "lost b"]);
    // In a chain, c and the spare lose their links with b.
    bed.rankrun(&format!("--fan-out 1 {line}"))
        .run()
        .status(0)
        .lines(kept)
        .says_once(["lost b"]);
}

#[test]
fn a_host_that_shuts_down_is_replaced() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    // A shutdown sends SIGTERM to every process.
    let script = "[ $K$(hostname) != 0b ] || kill $PPID; [ $K = 1 ] || exec sleep 600; hostname";
    job(&bed, "--restarts 1 --spare-hosts 1 -hosts a,b,c", script)
        .run()
        .status(0)
        .lines(["a", "c"])
        .says(["with c in place of b", "SIGTERM"]);
}

#[test]
fn without_a_spare_a_host_whose_proxy_was_killed_is_reached_again() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    for command in ["", "--pool -- rankrun"] {
        let flags = "-hosts a,b,c --fan-out 1 --link-timeout 600";
        let done = bed
            .rankrun(&format!("{flags} {command} --restarts 1 {LOSE_B}"))
            .run();
        restarted(&done, 1).status(0).lines(["0 a", "1 b", "2 c"]);
    }
}

#[test]
fn a_host_that_fails_the_check_is_replaced_until_the_job_no_longer_fits() {
    let Some(bed) = Hosts::new(5).stand_in().start() else {
        return;
    };
    let run = |script| {
        job(
            &bed,
            "--restarts 5 --spare-hosts 2 -hosts b,c,d,e --fan-out 1",
            script,
        )
        .env("RANKRUN_HEALTH_COMMAND", "! ls broken.$(hostname)")
        .run()
    };
    // The first spare is broken too.
    run("[ $K = 1 ] || { touch broken.b broken.d; exit 1; }; echo $PMI_RANK $(hostname)")
        .status(0)
        .lines(["0 e", "1 c"])
        .says_once(["with e in place of b", "health command"]);
    let done = run("touch broken.e; exit 7");
    restarted(&done, 0)
        .status(7)
        .says(["cannot run without", "no spare host is left"]);
}

#[test]
fn a_spare_needs_the_slots_of_the_host_that_it_replaces() {
    let bed = Testbed::local();
    let flags = "--restarts 1 --spare-hosts 2 -launcher fork -hosts x:2,small:1,large:2 \
        --oversubscribe --prepend-pattern %h";
    let script = "[ $K = 1 ] || { kill -9 $PPID; exec sleep 600; }; echo";
    job(&bed, flags, script).run().status(0).lines(["large"; 2]);
}

#[test]
fn a_host_that_cannot_be_reached_at_the_start_costs_a_spare_and_no_restart() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    let run = |hosts| {
        let flags = format!("--spare-hosts 1 -hosts {hosts}");
        job(&bed, &flags, "echo $K $PMI_RANK $(hostname)").run()
    };
    run("a,b,c").success().lines(["0 0 a", "0 1 b"]);
    run("gone,b,c")
        .status(0)
        .lines(["0 0 c", "0 1 b"])
        .says_once(["c in place of gone"]);
    run("a,b,gone")
        .status(0)
        .says_once(["fewer spare hosts", "gone"]);
    run("a,gone,lost").status(125).prints("");
    let plan = bed
        .rankrun("--dry-run --json --spare-hosts 2 -hosts a,b,c -n 2")
        .arg("true")
        .run();
    assert_eq!(plan.json()["ranks"][1]["host"], "a");
}

/// Each rank holds a lock for its life, and ends by itself only after a restart.
const LOCKING: &str = "exec 9>lock.$PMI_RANK; flock -n 9 || echo overlap
    echo $K on $(hostname); [ $K != 0 ] || exec sleep 600";

#[test]
fn the_ranks_of_a_stopped_proxy_are_killed_through_a_new_login() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let flags = "--restarts 1 --spare-hosts 1 -hosts b,c --link-timeout 3";
    let running = job(&bed, flags, LOCKING).start();
    running.wait_for("0 on b", 1);
    let processes = bed.processes_on("b").into_iter();
    let proxy = processes.filter(|process| process.is("rankrun"));
    proxy.for_each(|process| process.signal(Signal::SIGSTOP));
    running
        .wait()
        .status(0)
        .prints("0 on b\n1 on c\n")
        .says(["no answer"]);
}

#[test]
fn a_host_whose_link_breaks_unnoticed_has_timed_out_before_the_next_attempt() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let flags = "--restarts 1 --spare-hosts 1 -hosts b,c --link-timeout 3";
    let running = job(&bed, flags, LOCKING).start();
    running.wait_for("0 on b", 1);
    // The launcher learns of the loss at once, and b only from its timeout.
    bed.cut_off("b");
    let is_link = |p: &rankrun_tests::Process| p.is("ssh") && p.command.contains(" b ");
    let link = bed.processes_on("a").into_iter().find(is_link);
    link.expect("the link to b").signal(Signal::SIGKILL);
    running.wait_for("1 on c", 1);
    // The sshd of a host that is cut off would wait for the network for minutes.
    let sessions = bed.processes_on("b");
    sessions
        .iter()
        .for_each(|process| process.signal(Signal::SIGKILL));
    running.wait().status(0).prints("0 on b\n1 on c\n");
}

#[test]
fn in_a_pool_a_spare_holds_slots_until_its_job_ends() {
    let bed = Testbed::local();
    bed.write("input", "line\n");
    let script = r#"
        launch() { rankrun --prepend-pattern '%h ' "$@"; }
        launch -n 1 rank touch=busy await=free & rank await=busy
        launch -n 1 --restarts 1 --spare-hosts 1 sh -c '[ $RANKRUN_RESTART_COUNT = 0 ] && {
            rank touch=up await=die; kill -9 $PPID; sleep 600; }; echo restarted' & rank await=up
        launch -n 1 echo beside
        touch die free; wait
        launch -host z echo given back
        launch -host localhost --restarts 1 sh -c 'cat; [ $RANKRUN_RESTART_COUNT = 1 ]' < input"#;
    bed.rankrun("--pool -launcher fork -hosts localhost,x,y,z -- bash --norc -c")
        .arg(script)
        .run()
        .status(0)
        .lines([
            "z beside",
            "y restarted",
            "z given back",
            "localhost line",
            "localhost line",
        ]);
}

/// A rank that kills its proxy in the first attempt if it is rank 0, and prints a line in the second.
const LOSE_FIRST: &str = r#"sh -c 'case $RANKRUN_RESTART_COUNT$PMI_RANK in
    00) kill -9 $PPID; exec sleep 600;; 0*) exec sleep 600;; *) echo;; esac'"#;

#[test]
fn programs_with_their_own_hosts_or_placement_get_a_spare_from_the_jobs_list() {
    let bed = Testbed::local();
    let flags = "--restarts 1 --spare-hosts 1 -launcher fork --oversubscribe \
        --prepend-pattern %r%h -hosts x,y,z";
    for (first, second, expected) in [
        ("-n 1 -host x", "-n 2 -host y", ["0z", "1y", "2y"]),
        ("-n 2", "-n 1 -host own", ["0z", "1y", "2own"]),
        ("-n 1 -ppn 1", "-n 2 -ppn 2", ["0z", "1y", "2y"]),
    ] {
        let line = format!("{flags} {first} {LOSE_FIRST} : {second} {LOSE_FIRST}");
        bed.rankrun(&line).run().status(0).lines(expected);
    }
}

#[test]
fn in_a_pool_programs_move_off_a_busy_host_and_keep_their_spare() {
    let bed = Testbed::local();
    let script = format!(
        "rankrun -n 2 rank touch=busy await=free & rank await=busy
        rankrun --restarts 1 --spare-hosts 1 --prepend-pattern %r%h \
            -n 1 -ppn 1 {LOSE_FIRST} : -n 2 -ppn 2 {LOSE_FIRST}
        touch free; wait"
    );
    bed.rankrun("--pool -launcher fork -hosts p:2,q:2,r:2,s:2 -- bash --norc -c")
        .arg(script)
        .run()
        .status(0)
        .lines(["0s", "1r", "2r"]);
}

#[test]
fn a_rank_file_is_refused_with_spare_hosts_and_loses_no_rank_to_them() {
    let bed = Testbed::local();
    bed.write("ranks", "rank 0=x slot=0\nrank 1=y slot=0\n");
    bed.rankrun("--rankfile ranks --spare-hosts 1 -launcher fork echo")
        .run()
        .status(2)
        .says_once(["rank file", "spare hosts"]);
}

#[test]
fn a_spare_gets_a_staged_file_that_has_changed_since_the_start() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    bed.write("input", "first\n");
    let script = "[ $K = 1 ] || { echo edited > input; kill -9 $PPID; exec sleep 600; }
        hostname; find $RANKRUN_STAGE_DIR -type f -name input | xargs cat";
    let flags = "--restarts 1 --spare-hosts 1 -hosts b,c --stage input";
    job(&bed, flags, script)
        .run()
        .status(0)
        .prints("c\nedited\n");
}
