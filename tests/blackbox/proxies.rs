//! Starting proxies over ssh, as a tree, and what happens when a login or a host fails.

use rankrun_tests::{Hosts, Process, Running, Signal, Testbed};

const EXCHANGE: &str = "rank init exchange=64 where finalize";

/// What [`EXCHANGE`] prints with one rank on each of `hosts`.
fn one_on_each(hosts: &[&str]) -> Vec<String> {
    let line = |(rank, host)| format!("{rank} {} {host}", hosts.len());
    hosts.iter().enumerate().map(line).collect()
}

fn every_tree_launches(hosts: Hosts) {
    let Some(bed) = hosts.stand_in().start() else {
        return;
    };
    let names = bed.names();
    for fan_out in [2, 3] {
        for count in 1..=names.len() {
            let hosts = &names[..count];
            let flags = format!("--fan-out {fan_out} -hosts {}", hosts.join(","));
            let done = bed.rankrun(&format!("{flags} {EXCHANGE}")).run();
            done.success().lines(one_on_each(hosts));
        }
    }
}

#[test]
fn narrow_trees_launch_with_every_host_count() {
    every_tree_launches(Hosts::new(40));
}

#[test]
fn they_launch_too_where_only_the_first_host_may_log_in() {
    every_tree_launches(Hosts::new(40).only_first_logs_in());
}

#[test]
fn hundreds_of_hosts_exchange_keys() {
    let Some(bed) = Hosts::new(200).stand_in().start() else {
        return;
    };
    let done = bed.rankrun(&format!("-hosts n[001-200] {EXCHANGE}")).run();
    done.status(0).lines(one_on_each(&bed.names()));
}

#[test]
fn a_job_on_one_host_needs_no_network_or_name() {
    let Some(bed) = Hosts::new(1).stand_in().start() else {
        return;
    };
    let script = format!("unshare --net --uts sh -c 'hostname nameless; rankrun -n 1 {EXCHANGE}'");
    bed.sh(&script).run().success().prints("0 1 nameless\n");
}

#[test]
fn a_login_that_never_ends_is_given_up() {
    let bed = Testbed::local();
    let ssh = bed.script("ssh", "exec sleep 600");
    let job = bed
        .rankrun("--start-timeout 1 -hosts far -launcher-exec")
        .arg(ssh);
    job.arg("true")
        .run()
        .status(125)
        .says_once(["far", "--start-timeout"]);
}

#[test]
fn junk_on_a_link_is_one_clear_failure() {
    let bed = Testbed::local();
    // The proxy is real. Its link to the launcher gets junk as soon as a rank has started.
    let spoil = r#"{ rank await=up; head -c 100000 /dev/zero | tr '\0' '\377'; } 2>/dev/null &
                   exec sh -c "${@: -1}""#;
    for body in [spoil, "exec cat /dev/urandom", "echo not a proxy"] {
        let job = bed
            .rankrun("-hosts far -launcher-exec")
            .arg(bed.script("ssh", body));
        job.args(["rank", "touch=up", "hang"])
            .run()
            .status(125)
            .says_once(["far"]);
    }
}

#[test]
fn this_hosts_name_in_another_domain_is_another_host() {
    let Some(bed) = Testbed::hosts(1) else { return };
    bed.script("starter", r#"VIA=ssh exec sh -c "${*: -1}""#);
    let run = |hosts| {
        let job =
            "-genvnone --prepend-pattern '%h ' sh -c 'grep -cz ^VIA= /proc/$PPID/environ; true'";
        let line = format!("-launcher ssh -launcher-exec starter {hosts} {job}");
        bed.rankrun(&line).run()
    };
    run("-hosts a.elsewhere")
        .success()
        .prints("a.elsewhere 1\n");
    run("-hosts a.elsewhere,a.test")
        .success()
        .lines(["a.elsewhere 1", "a.test 0"]);
    run("--nolocal -hosts a.test,a.elsewhere")
        .success()
        .prints("a.elsewhere 1\n");
}

mod multi_host {
    use super::*;

    /// A job on `a`, `b` and `c` that ends well once there is a file `go`.
    fn waiting<'bed>(bed: &'bed Testbed, flags: &str) -> Running<'bed> {
        let steps = "init say=up await=go fence finalize";
        let job = bed
            .rankrun(&format!("{flags} -hosts a,b,c rank {steps}"))
            .start();
        job.wait_for("up\n", 3);
        job
    }

    #[test]
    fn hosts_start_each_other_or_else_the_first_starts_all() {
        for (hosts, starter) in [
            (Hosts::new(3), "b"),
            (Hosts::new(3).only_first_logs_in(), "a"),
        ] {
            let Some(bed) = hosts.start() else { return };
            let job = bed.rankrun("--fan-out 1 -hosts b,c sh -c");
            let done = job
                .arg("echo $(hostname) ${SSH_CLIENT%% *}")
                .unprivileged()
                .run();
            let from = |host, starter| format!("{host} {}", bed.address(starter));
            done.success().lines([from("b", "a"), from("c", starter)]);
        }
    }

    #[test]
    fn hosts_go_by_name_address_or_user() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let flags = format!("-hosts {},tester@c.test", bed.address("b"));
        let done = bed
            .rankrun(&format!("{flags} sh -c 'echo $(hostname; id -un)'"))
            .run();
        done.success().lines(["b root", "c tester"]);
    }

    #[test]
    fn a_launch_needs_no_way_back_to_the_launcher() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let names = format!(
            "127.0.1.1 a\n{} b\n{} c\n",
            bed.address("b"),
            bed.address("c")
        );
        bed.write(bed.etc_ssh().with_file_name("hosts"), names);
        let job = waiting(&bed, "");
        for host in bed.names() {
            // 127.0.0.11 is Docker's name server.
            let listening = bed.sh(r"ss -Hltun | awk '{print $5}' | grep -vE '^127\.0\.0\.11?:'");
            listening.on(host).run().prints("0.0.0.0:22\n");
        }
        bed.write("go", "");
        job.wait().success();
    }

    #[test]
    fn a_refused_login_fails_at_once_in_sshs_words_and_never_prompts() {
        for (file, words) in [
            ("ssh_known_hosts", "Host key verification failed"),
            ("authorized_keys", "Permission denied"),
        ] {
            let Some(bed) = Testbed::hosts(2) else { return };
            bed.write(bed.etc_ssh().join(file), "");
            let job = || bed.rankrun("-hosts a,b echo started");
            job().run().status(125).says_once(["b", words]).prints("");
            job().terminal().run().status(125);
        }
    }

    #[test]
    fn an_unknown_host_is_named() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let done = bed.rankrun("-hosts a,b,typo echo started").run();
        done.status(125)
            .says_once(["typo", "Could not resolve hostname"])
            .prints("");
    }

    #[test]
    fn the_proxy_is_found_by_its_path_or_that_path_is_named() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let odd =
            r#"mkdir "a b'c"; cp ../bin/rankrun "a b'c"; "./a b'c/rankrun" -hosts b hostname"#;
        bed.sh(odd).run().success().prints("b\n");
        let only_here = "cp ../bin/rankrun /dev/shm/; mount -o remount,exec /dev/shm
                         /dev/shm/rankrun -hosts a,b true";
        bed.sh(only_here)
            .run()
            .status(125)
            .says_once(["b", "/dev/shm/rankrun"]);
    }

    #[test]
    fn a_noisy_login_stays_out_of_the_jobs_output() {
        let Some(bed) = Testbed::hosts(2) else { return };
        bed.write(bed.home().join(".bashrc"), "printf 'noise%.0s' {1..1024}");
        let done = bed.rankrun(&format!("-hosts a,b {EXCHANGE}")).run();
        done.success().lines(one_on_each(&["a", "b"]));
    }

    #[test]
    fn a_dropped_connection_is_tried_again_and_no_rank_starts_twice() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let drops = ["drop-b", "drop-c"].map(|name| bed.write(bed.etc_ssh().join(name), ""));
        let done = bed
            .rankrun("-hosts a,b,c sh -c 'hostname >> started'")
            .run();
        done.success().check(
            !drops.iter().any(|drop| drop.exists()),
            "two dropped connections",
        );
        bed.sh("cat started").run().lines(["a", "b", "c"]);
    }

    #[test]
    fn a_proxy_that_is_stopped_for_two_seconds_is_not_lost() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let job = waiting(&bed, "");
        let proxy: Vec<Process> = bed
            .processes_on("b")
            .into_iter()
            .filter(|p| p.is("rankrun"))
            .collect();
        assert!(!proxy.is_empty());
        proxy
            .iter()
            .for_each(|process| process.signal(Signal::SIGSTOP));
        bed.write("go", "");
        std::thread::sleep(std::time::Duration::from_secs(2));
        proxy
            .iter()
            .for_each(|process| process.signal(Signal::SIGCONT));
        job.wait().success();
    }

    #[test]
    fn a_host_that_goes_silent_is_named_and_ends_its_own_ranks() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let job = waiting(&bed, "--link-timeout 3");
        bed.cut_off("c");
        let is_sshd = |process: &Process| process.command.starts_with("sshd");
        job.wait_until("only sshd is left there", || {
            bed.processes_on("c").iter().all(is_sshd)
        });
        for sshd in bed.processes_on("c") {
            sshd.signal(Signal::SIGKILL);
        }
        job.wait().status(125).says_once(["lost c"]);
    }
}
