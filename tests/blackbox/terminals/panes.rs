//! Where panes open, what their terminals do, and what is left of them.

use rankrun_tests::{Mpi, Signal, Testbed, eventually};

use super::{Tmux, assert_no_socket, batch, require_programs};

fn local() -> Option<Testbed> {
    require_programs(&["tmux"]).map(|()| Testbed::local())
}

fn hosts(count: usize) -> Option<Testbed> {
    require_programs(&["tmux"]).and_then(|()| Testbed::hosts(count))
}

#[test]
fn a_pane_is_a_controlling_terminal_whose_size_follows_the_window() {
    let Some(bed) = hosts(2) else { return };
    let ranks = "-n 1 rank say=plain : -n 1 bash --norc";
    let flags = "--tmux 1 -l -outfile-pattern out.%r -hosts a,b";
    let job = batch(&bed, &format!("{flags} {ranks}")).start();
    let tmux = Tmux::of(&bed, &job);
    let pane = tmux.pane("rank 1 on b");
    tmux.enter(
        &pane,
        "echo $(hostname) $PMI_RANK $TERM $(stty size) > /dev/tty",
    );
    tmux.shows(&pane, "b 1 screen-256color 49 200\n");
    tmux.run("resize-window -x 91 -y 31");
    tmux.enter(&pane, "until stty size | grep 91; do sleep .01; done");
    tmux.shows(&pane, "30 91\n");
    // More than a window of credit, and more pieces of input than may be unacknowledged.
    tmux.enter(&pane, "seq 300000 >&2");
    tmux.shows(&pane, "\n300000\n");
    for number in 0..12 {
        tmux.enter(&pane, &format!("echo line$(({number}))."));
        tmux.shows(&pane, &format!("line{number}."));
    }
    tmux.enter(&pane, "exit 3");
    job.wait().status(3).says(["rank 1", "[1] line11."]);
    assert_eq!([bed.read("out.0"), bed.read("out.1")], ["[0] plain\n", ""]);
    assert_no_socket(&bed);
}

#[test]
fn inside_tmux_the_panes_open_in_a_window_that_outlasts_the_job() {
    let Some(bed) = local() else { return };
    let (tmux, server) = Tmux::start(&bed);
    bed.script("ask", "read -r word; echo \"$PMI_RANK got $word\"");
    tmux.enter("%0", "rankrun --tmux all -n 10 ask; echo status $?");
    let panes = Vec::from_iter((0..10).map(|rank| tmux.pane(&format!("rank {rank} "))));
    panes.iter().for_each(|pane| tmux.enter(pane, "this"));
    let screen = tmux.shows("%0", "status 0");
    assert!(!screen.contains("rankrun:"), "{screen}");
    for (rank, pane) in panes.iter().enumerate() {
        tmux.wait_for(&format!("display -p -t {pane} #{{pane_dead}}"), "1");
        tmux.wait_for(
            &format!("display -p -t {pane} #{{pane_title}}"),
            "exited with status 0",
        );
        tmux.shows(pane, &format!("{rank} got this"));
    }
    assert_eq!(tmux.run("list-windows -F #{window_panes}"), "1\n9\n1\n");
    tmux.run("kill-server");
    server.wait();
}

#[test]
fn on_a_terminal_tmux_takes_it_over_until_the_user_leaves() {
    let Some(bed) = local() else { return };
    // Otherwise tmux takes keys that come at once for pasted text.
    bed.write(
        bed.home().join(".tmux.conf"),
        "set -g assume-paste-time 0\nbind S setw synchronize-panes\n",
    );
    // The user's own server only plays the terminal here.
    let (screen, server) = Tmux::start(&bed);
    bed.script(
        "ask",
        "echo ready $PMI_RANK; read -r word; echo \"$PMI_RANK got $word\"",
    );
    screen.enter(
        "%0",
        "unset TMUX; rankrun --tmux 1 -n 2 ask; echo status $?",
    );
    for text in ["rank 1 on", "ready 0", "ready 1", "the job;"] {
        screen.shows("%0", text);
    }
    screen.enter("%0", "first");
    screen.shows("%0", "1 got first");
    screen.run("send-keys -t %0 C-b o");
    screen.enter("%0", "second");
    screen.shows("%0", "ended with status 0; C-b d");
    screen.run("send-keys -t %0 C-b d");
    let after = screen.shows("%0", "\nstatus 0");
    assert!(
        after.contains("ready 0\n0 got second\n[1] ready 1\n"),
        "{after}"
    );

    screen.enter("%0", "clear; rankrun --tmux 0 -n 1 ask; echo status $?");
    screen.shows("%0", "the job;");
    screen.run("send-keys -t %0 C-b o C-c");
    screen.shows("%0", "status 130");

    bed.script(
        "survive",
        "trap 'echo survived' INT; echo ready; until read -r; do :; done",
    );
    screen.enter("%0", "clear; rankrun --tmux 0 -n 1 survive; echo status $?");
    screen.shows("%0", "ready");
    screen.run("send-keys -t %0 C-b S C-c");
    screen.shows("%0", "survived");
    screen.run("send-keys -t %0 C-b d");
    let said = screen.shows("%0", "to see the ranks' panes");
    let private = Tmux::named_in(&bed, &said);
    private.enter(&private.pane("rank 0"), "done");
    screen.shows("%0", "\nstatus 0");
    screen.enter("%0", "exit");
    eventually("the shell has exited", || {
        screen.run("list-sessions").is_empty()
    });
    screen.run("kill-server");
    server.wait();
    assert_no_socket(&bed);
}

#[test]
fn closing_a_pane_hangs_up_its_rank() {
    let Some(bed) = hosts(2) else { return };
    let job = batch(&bed, "--tmux all -hosts a,b -n 2 rank say=up hang").start();
    let tmux = Tmux::of(&bed, &job);
    let pane = tmux.pane("rank 1 on b");
    tmux.shows(&pane, "up");
    tmux.run(&format!("kill-pane -t {pane}"));
    job.wait().status(129).says(["rank 1", "SIGHUP"]);
    assert_no_socket(&bed);
}

#[test]
fn nothing_is_left_after_the_launcher_is_killed() {
    let Some(bed) = hosts(2) else { return };
    bed.script(
        "fork",
        "set -m; nohup sleep 600 &> /dev/null & rank say=up hang",
    );
    let job = batch(&bed, "--tmux all -hosts a,b -n 2 fork").start();
    let tmux = Tmux::of(&bed, &job);
    tmux.shows(&tmux.pane("rank 1 on b"), "up");
    job.signal(Signal::SIGKILL);
    job.wait().status(137);
    assert_no_socket(&bed);
}

#[test]
fn a_leftover_in_a_panes_session_is_no_daemon() {
    let Some(bed) = local() else { return };
    bed.script("fork", "set -m; sleep 600 &");
    let done = batch(&bed, "--tmux 0 --grace 0.1 -n 1 fork").run();
    done.status(0).says(["killed", "--grace"]);
}

#[test]
fn a_launch_in_a_pool_has_panes_and_a_restart_uses_them_again() {
    let Some(bed) = hosts(2) else { return };
    bed.script(
        "ask",
        "echo attempt $RANKRUN_RESTART_COUNT; read -r code; exit $code",
    );
    let launch = "rankrun --restarts 1 --tmux 1 -n 1 true : -n 1 ask";
    let job = batch(&bed, &format!("--pool -hosts a:1,b:1 -- {launch}")).start();
    let tmux = Tmux::of(&bed, &job);
    let pane = tmux.pane("rank 1 on b");
    for (attempt, code) in [("attempt 0", "1"), ("attempt 1", "0")] {
        tmux.shows(&pane, attempt);
        tmux.enter(&pane, code);
    }
    let lines = ["[1] attempt 0", "[1] 1", "[1] attempt 1", "[1] 0"];
    job.wait().status(0).lines(lines);
}

#[test]
fn spawned_ranks_write_to_the_jobs_own_output() {
    let Some(bed) = local() else { return };
    let Some(program) = bed.compile(Mpi::Mpich5, "dynamic.c") else {
        return;
    };
    let job = batch(&bed, &format!("--tmux 0,1 -n 2 {program} spawn 1"));
    let done = job.mpi(Mpi::Mpich5).run();
    done.status(0).check(
        done.stdout.starts_with("0 of 1 on"),
        "the child's line first",
    );
}

#[test]
fn the_text_of_a_pane_that_nobody_sees_is_kept_to_its_last_line() {
    let Some(bed) = local() else { return };
    let done = batch(&bed, "--tmux 0 -n 1 seq 5000").run();
    let text = String::from_iter((1..=5000).map(|line| format!("[0] {line}\n")));
    done.status(0).prints(&text);
}

#[test]
fn other_ranks_still_read_standard_input() {
    let Some(bed) = hosts(2) else { return };
    let launch = "rankrun --stdin all --tmux 1 -hosts a,b -n 1 wc -l : -n 1 rank await=go";
    let job = bed
        .sh(&format!("seq 1000000 | TMUX_TMPDIR=$PWD {launch}"))
        .start();
    job.wait_for("1000000\n", 1);
    bed.write("go", "");
    job.wait().status(0);
}

#[test]
fn a_tmux_variable_from_another_host_is_not_believed() {
    let Some(bed) = local() else { return };
    let (tmux, server) = Tmux::start(&bed);
    let job = batch(&bed, "--tmux 0 -n 1 echo text").env("TMUX", format!("{},1,0", tmux.socket));
    job.run()
        .status(0)
        .says_once(["attach"])
        .prints("[0] text\n");
    assert_eq!(tmux.run("list-panes -a -F #{pane_id}"), "%0\n");
    tmux.run("kill-server");
    server.wait();
}

#[test]
fn what_cannot_be_done_is_refused_before_any_rank_starts() {
    let bed = Testbed::local();
    let refused = |flags: &str| batch(&bed, &format!("{flags} rank touch=started"));
    let without_tmux = refused("--tmux 0 -n 1").env("PATH", bed.bin());
    without_tmux
        .run()
        .status(125)
        .says_once(["tmux is not on PATH"]);
    refused("--tmux 2 -n 2")
        .run()
        .status(2)
        .says_once(["rank 2", "pane"]);
    refused("--xterm -1! -n 65")
        .run()
        .status(2)
        .says_once(["65", "64"]);
    refused("-gdb-args \"'\"")
        .run()
        .status(2)
        .says_once(["quotes"]);
    bed.script("tmux", "echo no space left >&2; exit 1");
    refused("--tmux 0 -n 1")
        .run()
        .status(125)
        .says_once(["tmux says: no space left"]);
    assert!(!bed.dir().join("started").exists());
}
