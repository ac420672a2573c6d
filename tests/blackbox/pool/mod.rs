//! `rankrun --pool`: a script's launches share one tree of proxies, and its slots.
//!
//! With `-launcher fork`, this machine stands for every host, and `%h` in a label tells which.

mod access;
mod connect;
mod endings;
mod launches;
mod reports;
mod slots;
mod stress;

use rankrun_tests::{Mpi, Process, Run, Running, Signal, Testbed, require};

/// `launch` is `rankrun`, with each line labelled by its host. `hold NAME ARGS` leaves a launch in
/// the background, and returns once it has its slots; it keeps them until `free NAME`.
const PRELUDE: &str = r#"
launch() { rankrun --prepend-pattern '%h ' "$@"; }
hold() {
    launch "${@:2}" rank say="$1" touch="$1.up" await="$1.go" &
    rank await="$1.up"
}
free() { touch "$1.go"; }
"#;

/// A rank's script. Rank 0 prints `alone` if no other launch runs it at the same time.
const ALONE: &str = "((PMI_RANK)) || { mkdir lock && rank sleep=20 && rmdir lock && echo alone; }";

fn pool<'a>(bed: &'a Testbed, options: &str, script: &str) -> Run<'a> {
    let script = format!("{PRELUDE}{script}");
    bed.rankrun(&format!("--pool {options} -- bash --norc -c"))
        .arg(script)
}

fn forked<'a>(bed: &'a Testbed, hosts: &str, script: &str) -> Run<'a> {
    pool(bed, &format!("-launcher fork -hosts {hosts}"), script)
}

fn named(running: &Running, command: &str) -> Vec<Process> {
    let processes = running.processes().into_iter();
    processes
        .filter(|process| process.command == command)
        .collect()
}

mod multi_host {
    use super::*;

    #[test]
    fn launches_need_no_further_login() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let keys = bed.etc_ssh().join("authorized_keys");
        let script = format!(
            ": > {}; rankrun hostname; rankrun -host c.test hostname",
            keys.display()
        );
        pool(&bed, "-hosts a,b,c", &script)
            .run()
            .success()
            .lines(["a", "b", "c", "c"]);
    }

    #[test]
    fn a_host_that_cannot_be_reached_is_skipped_or_keeps_the_script_from_starting() {
        let Some(bed) = Testbed::hosts(2) else { return };
        pool(
            &bed,
            "-hosts a,b,nowhere --skip-bad-hosts",
            "rankrun hostname",
        )
        .run()
        .status(0)
        .lines(["a", "b"])
        .says_once(["nowhere"]);
        pool(&bed, "-hosts a,b,nowhere", "echo started")
            .run()
            .status(125)
            .prints("")
            .says_once(["nowhere"]);
    }

    #[test]
    fn a_lost_host_fails_only_the_jobs_on_it_and_comes_back_when_named() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let script = "hold x -host c; spared=$!; hold y -host b; wait $!; echo lost $?
            free x; wait $spared; echo spared $?
            launch echo left; launch -host b echo back; launch echo all";
        let running = pool(&bed, "-hosts a,b,c", script).start();
        running
            .wait_for("b y", 1)
            .wait_until("the rank is up", || bed.dir().join("y.up").exists());
        let proxy = bed
            .processes_on("b")
            .into_iter()
            .find(|process| process.is("rankrun"));
        proxy.expect("a proxy").signal(Signal::SIGKILL);
        running
            .wait()
            .status(0)
            .lines([
                "c x", "b y", "lost 125", "spared 0", "a left", "c left", "b back", "a all",
                "b all", "c all",
            ])
            .says(["lost b", "without b"]);
    }

    #[test]
    fn a_stopped_launch_does_not_switch_off_the_watch_on_the_links() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let script = "rankrun -host b rank say=up hang; echo lost $?";
        let running = pool(&bed, "-hosts a,b --link-timeout 3", script).start();
        running.wait_for("up", 1);
        let launch = named(&running, "rankrun -host b rank say=up hang").remove(0);
        launch.signal(Signal::SIGTSTP);
        running.wait_until("the launch has stopped", || launch.is_stopped());
        bed.cut_off("b");
        let is_ours = |process: &Process| process.is("rank") || process.is("rankrun");
        running.wait_until("b has given up", || {
            !bed.processes_on("b").iter().any(is_ours)
        });
        // The sshd of a host that is cut off would wait for the network for minutes.
        bed.processes_on("b")
            .iter()
            .for_each(|process| process.signal(Signal::SIGKILL));
        launch.signal(Signal::SIGCONT);
        running.wait().status(0).prints("up\nlost 125\n");
    }
}
