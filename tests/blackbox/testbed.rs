//! The testbed itself: a check that cannot fail, or hosts that share too much, would let the other
//! tests pass for the wrong reason.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rankrun_tests::{Hosts, Process, Signal, Testbed};

#[test]
fn a_run_that_hangs_fails_and_is_ended() {
    let bed = Testbed::local();
    let job = bed
        .sh("sleep 600")
        .timeout(Duration::from_millis(50))
        .start();
    let pid = job.process().pid;
    assert!(catch_unwind(AssertUnwindSafe(|| job.wait())).is_err());
    assert!(Process::find(pid).is_none());
}

#[test]
fn a_daemon_with_an_empty_environment_is_noticed() {
    let bed = Testbed::local();
    let run = bed
        .sh("env -i setsid --fork sleep 600")
        .allow_daemon("sleep 600");
    assert_eq!(run.run().success().daemons, 1);
}

#[test]
fn a_terminal_delivers_ctrl_c() {
    let bed = Testbed::local();
    let job = bed
        .sh("test -t 0 && exec rank say=up hang")
        .terminal()
        .start();
    job.wait_for("up\n", 1).press("\x03");
    job.wait().status(130);
}

#[test]
fn the_stand_in_gives_logins_as_sshd_does() {
    logins_are_fresh_and_can_be_restricted(Hosts::new(3).stand_in());
}

fn logins_are_fresh_and_can_be_restricted(hosts: Hosts) {
    let Some(bed) = hosts.only_first_logs_in().start() else {
        return;
    };
    bed.write(bed.home().join(".bashrc"), "export FROM_RC=yes");
    let script = "umask 077; SECRET=1 ssh -o BatchMode=yes b 'echo $(hostname) $USER $PWD \
                  $(umask) $FROM_RC $SECRET; exit 7'";
    for (user, run) in [
        ("root", bed.sh(script)),
        ("tester", bed.sh(script).unprivileged()),
    ] {
        let home = bed.home();
        run.run()
            .status(7)
            .prints(&format!("b {user} {} 0022 yes\n", home.display()));
    }
    let barred = bed.sh("ssh -o BatchMode=yes c true").on("b").run();
    barred.status(255).says(["Permission denied"]);
    let daemon = bed.sh("ssh c 'setsid --fork sleep 600 >/dev/null 2>&1'");
    assert_eq!(daemon.allow_daemon("sleep 600").run().daemons, 1);
}

mod multi_host {
    use super::*;

    #[test]
    fn sshd_gives_logins() {
        logins_are_fresh_and_can_be_restricted(Hosts::new(3));
    }

    #[test]
    fn hosts_have_their_own_addresses_and_pass_signals_on() {
        let Some(bed) = Testbed::hosts(2) else { return };
        bed.sh("hostname -I; ssh b hostname -I; ls /sys/class/net | grep eth")
            .run()
            .success()
            .prints(&format!(
                "{} \n{} \neth0\n",
                bed.address("a"),
                bed.address("b")
            ));

        let job = bed.command("rank").args(["say=up", "hang"]).on("b").start();
        job.wait_for("up", 1).signal(Signal::SIGTERM);
        job.wait().status(143);
    }
}
