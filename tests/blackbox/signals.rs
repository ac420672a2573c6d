//! Signals from a user, a terminal or a scheduler, and `kill -9` of rankrun's own processes.

use rankrun_tests::{Hosts, Process, Running, Signal, Testbed};

/// A rank that says which signal it got, and exits once there is a file `go`.
const TRAPPING: &str = r#"
    for name in INT TERM HUP; do trap "echo got SIG$name" $name; done
    for name in USR1 USR2; do trap "echo noted SIG$name" $name; done
    echo up
    until [ -e go ] || [ -e go-$PMI_RANK ]; do (trap '' INT TERM HUP USR1 USR2; sleep .02); done 2>/dev/null
    echo saved"#;

/// A rank with a child and a daemon.
const UNRULY: &str = "sh -c 'sleep 600 & setsid --fork sleep 600; exec rank say=up hang'";

fn trapping<'bed>(bed: &'bed Testbed, flags: &str) -> Running<'bed> {
    let job = bed
        .rankrun(&format!("{flags} -n 2 sh -c"))
        .arg(TRAPPING)
        .start();
    job.wait_for("up\n", 2);
    job
}

fn running(job: &Running<'_>, program: &str) -> Vec<Process> {
    job.processes()
        .into_iter()
        .filter(|process| process.is(program))
        .collect()
}

fn ranks_get_the_signal_and_time_to_save(bed: &Testbed, flags: &str, signal: Signal) {
    let job = trapping(bed, flags);
    job.signal(signal).wait_for(&format!("got {signal}\n"), 2);
    // One rank's exit must not cut the other's grace short.
    bed.write("go-0", "");
    job.wait_for("saved\n", 1);
    job.signal(Signal::SIGUSR1).wait_for("noted SIGUSR1\n", 1);
    bed.write("go", "");
    job.wait_for("saved\n", 2);
    job.wait().status(128 + signal as i32);
}

#[test]
fn ranks_get_the_same_signal_and_time_to_save() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        ranks_get_the_signal_and_time_to_save(&Testbed::local(), "", signal);
    }
}

#[test]
fn ranks_that_outstay_the_grace_are_killed() {
    let bed = Testbed::local();
    let job = trapping(&bed, "--grace 1");
    job.signal(Signal::SIGTERM);
    let done = job.wait();
    done.status(143)
        .check(!done.stdout.contains("saved"), "no rank to finish");
}

#[test]
fn a_second_sigterm_does_not_cut_the_grace_short() {
    let bed = Testbed::local();
    let job = trapping(&bed, "");
    job.signal(Signal::SIGTERM).wait_for("got SIGTERM\n", 2);
    job.signal(Signal::SIGTERM)
        .signal(Signal::SIGUSR2)
        .wait_for("noted SIGUSR2\n", 2);
    bed.write("go", "");
    job.wait_for("saved\n", 2);
    job.wait().status(143);
}

#[test]
fn ranks_keep_their_grace_when_a_scheduler_signals_the_proxies_too() {
    let Some(bed) = Hosts::new(2).stand_in().start() else {
        return;
    };
    let job = trapping(&bed, "-hosts a,b");
    for process in running(&job, "rankrun") {
        process.signal(Signal::SIGTERM);
    }
    job.wait_for("got SIGTERM\n", 2);
    bed.write("go", "");
    job.wait_for("saved\n", 2);
    job.wait().status(143);
}

#[test]
fn ctrl_c_interrupts_python_and_a_second_one_kills_it() {
    let script = "
import os, time
try:
    os.write(1, b'up\\n')
    while True: time.sleep(.02)
except KeyboardInterrupt:
    os.write(1, b'interrupted\\n')
    time.sleep(600)";
    let bed = Testbed::local();
    let job = bed
        .rankrun("--grace 600 -n 2 python3 -c")
        .arg(script)
        .terminal()
        .start();
    job.wait_for("up\n", 2).press("\x03");
    job.wait_for("interrupted\n", 2).press("\x03");
    job.wait().status(130);
}

#[test]
fn under_nohup_a_hang_up_is_ignored() {
    let bed = Testbed::local();
    let job = bed
        .command("nohup")
        .args(["rankrun", "-n", "2", "sh", "-c", TRAPPING])
        .start();
    job.wait_for("up\n", 2).signal(Signal::SIGHUP);
    job.signal(Signal::SIGUSR1).wait_for("noted SIGUSR1\n", 2);
    bed.write("go", "");
    let done = job.wait();
    done.success()
        .check(!done.stdout.contains("SIGHUP"), "no SIGHUP");
}

#[test]
fn nohup_holds_for_a_launcher_whose_name_is_not_utf8() {
    let bed = Testbed::local();
    let rename = r"ln -s $(which rankrun) $'r\xe9'";
    bed.sh(&format!(
        r"{rename}; nohup ./$'r\xe9' -n 1 env --list-signal-handling true"
    ))
    .run()
    .says(["HUP", "IGNORE"]);
}

#[test]
fn user_signals_are_forwarded_and_the_job_goes_on() {
    let bed = Testbed::local();
    let job = trapping(&bed, "");
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2] {
        job.signal(signal).wait_for(&format!("noted {signal}\n"), 2);
    }
    bed.write("go", "");
    job.wait().success();
}

#[test]
fn ranks_block_and_ignore_only_the_signals_that_the_caller_does() {
    let bed = Testbed::local();
    let done = bed.rankrun("-n 1 env --list-signal-handling true").run();
    done.success();
    let control = bed.command("nohup").args(["rankrun", "-n", "1", "env"]);
    control
        .args(["--list-signal-handling", "true"])
        .run()
        .says(["HUP", "IGNORE"]);
}

fn the_whole_job_stops_and_resumes(bed: &Testbed, flags: &str) {
    let job = bed
        .rankrun(&format!(
            "{flags} -n 2 rank init say=up await=go fence finalize"
        ))
        .start();
    job.wait_for("up\n", 2);
    let mut processes = running(&job, "rank");
    assert_eq!(processes.len(), 2);
    processes.push(job.process());
    job.signal(Signal::SIGTSTP);
    job.wait_until("all are stopped", || {
        processes.iter().all(Process::is_stopped)
    });
    bed.write("go", "");
    job.signal(Signal::SIGCONT);
    job.wait().success();
}

#[test]
fn sigtstp_stops_the_whole_job_and_sigcont_resumes_it() {
    the_whole_job_stops_and_resumes(&Testbed::local(), "");
}

/// A job whose second host is stuck in its login until there is a file `go`.
fn half_started(bed: &Testbed) -> Running<'_> {
    let (dir, rank) = (bed.dir(), bed.bin().join("rank"));
    let (dir, rank) = (dir.display(), rank.display());
    bed.write(
        bed.home().join(".bashrc"),
        format!("{rank} touch={dir}/stuck await={dir}/go"),
    );
    let job = bed.rankrun("-hosts a,b rank init fence finalize").start();
    job.wait_until("the login has begun", || bed.dir().join("stuck").exists());
    job
}

#[test]
fn ctrl_c_while_proxies_start_ends_the_job() {
    let Some(bed) = Hosts::new(2).stand_in().start() else {
        return;
    };
    let job = half_started(&bed);
    let launcher = job.process();
    launcher.signal(Signal::SIGINT);
    job.wait_until("rankrun has ended", || {
        Process::find(launcher.pid).is_none()
    });
    bed.write("go", ""); // The proxy that starts now has no parent, and must go by itself.
    job.wait().status(130);
}

#[test]
fn ctrl_z_while_proxies_start_only_delays_the_job() {
    let Some(bed) = Hosts::new(2).stand_in().start() else {
        return;
    };
    let job = half_started(&bed);
    job.signal(Signal::SIGTSTP)
        .wait_until("rankrun has stopped", || job.process().is_stopped());
    bed.write("go", "");
    job.signal(Signal::SIGCONT);
    job.wait().success();
}

/// Kills each of rankrun's processes in turn, in a new job each time. The testbed checks the rest.
fn no_single_kill_leaves_a_process(bed: &Testbed, flags: &str) {
    for victim in 0.. {
        let job = bed.rankrun(&format!("{flags} -n 3 {UNRULY}")).start();
        let launcher = job.wait_for("up\n", 3).process().pid;
        let processes = running(&job, "rankrun");
        let Some(process) = processes.get(victim) else {
            assert!(victim > 1, "a launcher and its proxies");
            return;
        };
        process.signal(Signal::SIGKILL);
        job.wait()
            .status(if process.pid == launcher { 137 } else { 125 });
    }
}

#[test]
fn no_kill_of_the_launcher_or_a_proxy_leaves_a_process() {
    no_single_kill_leaves_a_process(&Testbed::local(), "");
}

#[test]
fn a_signal_leaves_no_child_or_daemon_of_a_rank_without_root_too() {
    let bed = Testbed::local();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let job = bed
            .rankrun(&format!("-n 2 {UNRULY}"))
            .unprivileged()
            .start();
        job.wait_for("up\n", 2).signal(signal);
        job.wait().status(128 + signal as i32);
    }
}

mod multi_host {
    use super::*;

    #[test]
    fn remote_ranks_get_the_signal_and_time_to_save() {
        let Some(bed) = Testbed::hosts(2) else { return };
        ranks_get_the_signal_and_time_to_save(&bed, "-hosts a,b", Signal::SIGTERM);
    }

    #[test]
    fn ctrl_c_on_a_terminal_reaches_remote_ranks_and_spares_ssh() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let job = bed
            .rankrun("-hosts a,b sh -c")
            .arg(TRAPPING)
            .terminal()
            .start();
        job.wait_for("up\n", 2)
            .press("\x03")
            .wait_for("got SIGINT\n", 2);
        bed.write("go", "");
        job.wait_for("saved\n", 2);
        job.wait().status(130);
    }

    #[test]
    fn remote_ranks_stop_and_resume() {
        let Some(bed) = Testbed::hosts(2) else { return };
        the_whole_job_stops_and_resumes(&bed, "-hosts a,b");
    }

    #[test]
    fn no_kill_of_the_launcher_or_a_proxy_leaves_a_process_on_any_host() {
        let Some(bed) = Testbed::hosts(3) else { return };
        no_single_kill_leaves_a_process(&bed, "-hosts a,b,c --fan-out 1");
    }
}
