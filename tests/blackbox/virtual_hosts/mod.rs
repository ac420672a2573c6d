//! `--virtual-hosts`, mostly as a user who is not root.

mod faults;
mod image;
mod pool;
mod refusals;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rankrun_tests::{Mpi, Run, Signal, Testbed, eventually, has_line, require};

use crate::libraries::for_libraries;

/// A testbed in which anyone may write. It is `None` if the test must be skipped.
fn testbed() -> Option<Testbed> {
    let bed = Testbed::local();
    let probe = bed.sh("unshare --map-root-user --net --mount --pid --fork --mount-proc true");
    let is_allowed = probe.unprivileged().run().code == 0;
    require(is_allowed, "unprivileged user namespaces")?;
    fs::create_dir(bed.dir().join("tmp")).unwrap();
    for folder in [bed.dir(), bed.dir().join("tmp")] {
        fs::set_permissions(folder, Permissions::from_mode(0o777)).unwrap();
    }
    Some(bed)
}

/// rankrun as a user who is not root, with `tmp` as its `TMPDIR`.
fn rankrun<'bed>(bed: &'bed Testbed, args: &str) -> Run<'bed> {
    let run = bed.rankrun(args).unprivileged();
    run.env("TMPDIR", bed.dir().join("tmp"))
}

fn has_temporary_files(bed: &Testbed) -> bool {
    fs::read_dir(bed.dir().join("tmp")).unwrap().count() > 0
}

#[test]
fn ranks_are_placed_as_on_a_list_of_the_hosts() {
    let Some(bed) = testbed() else { return };
    let places = |flags: &str, hosts: &[u8]| {
        let size = hosts.len();
        let lines = hosts.iter().enumerate();
        rankrun(&bed, &format!("--virtual-hosts 3 {flags} rank where"))
            .run()
            .success()
            .lines(lines.map(|(rank, host)| format!("{rank} {size} host{host}")));
    };
    places("", &[1, 2, 3]);
    places("-ppn 2", &[1, 1, 2, 2, 3, 3]);
    places("-n 4", &[1, 1, 2, 3]);
    places("-hosts host3:2,localhost", &[3, 3, 1]);
    places("--exclude host2", &[1, 3]);
}

#[test]
fn a_schedulers_allocation_is_not_used() {
    let Some(bed) = testbed() else { return };
    rankrun(&bed, "--virtual-hosts 2 hostname")
        .env("PBS_NODEFILE", bed.write("nodes", "n1\nn2\n"))
        .env("PBS_JOBID", "1")
        .run()
        .success()
        .lines(["host1", "host2"]);
}

#[test]
fn each_host_has_its_own_namespaces_and_a_network_that_reaches_nothing_else() {
    let Some(bed) = testbed() else { return };
    bed.script(
        "look",
        r#"touch /dev/shm/$(hostname); rank init fence finalize
        echo $(hostname) $(hostname -I) $(getent hosts host1) $(ls /dev/shm /sys/class/net | grep -v :) \
            $(tail -n +2 /proc/net/route | cut -f 1,2,8)
        readlink /proc/self/ns/{ipc,net,pid,uts,mnt} >> namespaces"#,
    );
    let run = rankrun(&bed, "--virtual-hosts 2 look").run();
    // The only route is to 10.77.0.0/16.
    let line =
        |n| format!("host{n} 10.77.0.{n} 10.77.0.1 host1 host{n} eth0 lo eth0 00004D0A 0000FFFF");
    run.success().lines([1, 2].map(line));
    let own = bed.sh("readlink /proc/self/ns/{ipc,net,pid,uts,mnt} | sort -u - namespaces | wc -l");
    own.run().prints("15\n");
}

#[test]
fn ranks_keep_the_users_id_files_environment_and_input() {
    let Some(bed) = testbed() else { return };
    let script = "id -u; id -g; grep CapEff /proc/self/status; pwd; echo $WORD; cat; touch made";
    let outside = bed
        .sh(script)
        .unprivileged()
        .env("WORD", "a b")
        .stdin("in\n");
    let outside = outside.run();
    fs::remove_file(bed.dir().join("made")).unwrap();
    rankrun(&bed, "--virtual-hosts 2 -hosts host2 sh -c")
        .arg(script)
        .env("WORD", "a b")
        .stdin("in\n")
        .run()
        .success()
        .prints(&outside.stdout);
    let owner = bed.sh("stat -c %u made").run();
    assert_eq!(owner.stdout.lines().next(), outside.stdout.lines().next());
}

#[test]
fn files_that_are_named_by_process_id_do_not_collide() {
    let Some(bed) = testbed() else { return };
    let run = rankrun(&bed, "--virtual-hosts 3 -ppn 2 sh -c 'touch log.$$'");
    run.run().success();
    bed.sh("ls log.* | wc -l").run().prints("6\n");
}

#[test]
fn an_exported_hostname_is_the_hosts_own() {
    let Some(bed) = testbed() else { return };
    let run = rankrun(&bed, "--virtual-hosts 2 printenv HOSTNAME").env("HOSTNAME", "outside");
    run.run().success().lines(["host1", "host2"]);
}

#[test]
fn a_machine_may_mount_proc_and_sys_with_any_rule_for_access_times() {
    let Some(bed) = testbed() else { return };
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let script = "mount -o remount,bind,noatime /proc && mount -o remount,bind,strictatime /sys &&
        exec setpriv --reuid 65534 --regid 65534 --clear-groups rankrun --virtual-hosts 1 hostname";
    let run = bed.command("unshare").args(["--mount", "sh", "-c", script]);
    run.run().success().prints("host1\n");
}

#[test]
fn root_keeps_its_rights_and_changes_nothing_on_the_machine() {
    let Some(bed) = testbed() else { return };
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let script = "look() { hostname; cat /etc/hosts /proc/sys/net/ipv4/ip_forward; grep -c ' /dev/shm ' /proc/mounts; }
        before=$(look); touch file
        rankrun --virtual-hosts 2 chown 1234 file && stat -c %u file && [ \"$before\" = \"$(look)\" ]";
    bed.sh(script).run().success().prints("1234\n");
}

/// rankrun as a user who is not root, and who can read `mpi` even if it is in root's home.
fn rankrun_with<'bed>(bed: &'bed Testbed, mpi: Mpi) -> Run<'bed> {
    let prefix = mpi.prefix();
    if bed.command("ls").arg(&prefix).unprivileged().run().code == 0 {
        return rankrun(bed, "").mpi(mpi);
    }
    // In mounts of its own, only the library is left of the folder that it is under.
    let reveal = r#"top=/$(echo "$0" | cut -d / -f 2)
        mkdir -p keep && mount --bind "$0" keep && mount -t tmpfs -o mode=755 none "$top" &&
        mkdir -p "$0" && mount --move keep "$0" &&
        exec setpriv --reuid 65534 --regid 65534 --clear-groups rankrun "$@""#;
    let run = bed.command("unshare").args(["--mount", "sh", "-c", reveal]);
    run.arg(prefix).mpi(mpi)
}

for_libraries!(libraries_see_separate_hosts_and_use_the_network);
fn libraries_see_separate_hosts_and_use_the_network(mpi: Mpi) -> Option<()> {
    let bed = testbed()?;
    let program = bed.compile_with_mpich4_finalize_stub(mpi, "placement.c")?;
    let line = |rank: u32| format!("{rank} 6 host{} {} 2 0", rank / 2 + 1, rank % 2);
    rankrun_with(&bed, mpi)
        .args(["--virtual-hosts", "3", "-ppn", "2", &program])
        .run()
        .success()
        .lines((0..6).map(line));

    let program = bed.compile_with_mpich4_finalize_stub(mpi, "broadcast.c")?;
    let has_received =
        "$0 && echo $(hostname) $(($(cat /sys/class/net/eth0/statistics/rx_bytes) >= 8 << 20))";
    rankrun_with(&bed, mpi)
        .args(["--virtual-hosts", "2", "sh", "-c", has_received, &program])
        .run()
        .success()
        .lines(["host1 0", "host2 1"]);
    Some(())
}

#[test]
fn ranks_spawn_children_on_other_hosts() {
    let Some(bed) = testbed() else { return };
    for (mpi, pool) in [(Mpi::Mpich5, ""), (Mpi::OpenMpi5, "--pool -- mpiexec")] {
        let Some(program) = bed.compile(mpi, "dynamic.c") else {
            return;
        };
        let args = format!("--virtual-hosts 3 {pool} -n 1 {program} spawn 1 host=host3");
        let run = rankrun_with(&bed, mpi).args(args.split_whitespace()).run();
        run.status(0);
        has_line(&run.stdout, &["host3", "met", "2"]);
    }
}

/// 9,900 pairs of neighbours would overflow the kernel's table, were the hosts on a bridge.
#[test]
fn a_hundred_hosts_all_reach_each_other() {
    let Some(bed) = testbed() else { return };
    // Nothing listens, so a refusal is the other host's answer.
    let knock = r#"rank init fence finalize
        for n in {1..100}; do : <> /dev/tcp/host$n/9; done 2>&1 | grep -c 'connect: Connection refused'"#;
    rankrun(&bed, "--virtual-hosts 100 bash -c")
        .arg(knock)
        .run()
        .success()
        .lines(["100"; 100]);
}

#[test]
fn hosts_are_checked_and_planned_for() {
    let Some(bed) = testbed() else { return };
    let check = rankrun(&bed, "--virtual-hosts 3 --check --health-command")
        .arg("[ $(hostname) != host2 ]")
        .run();
    let has = |text| check.stdout.contains(text);
    check
        .status(1)
        .check(has("host[1,3]") && has("host2"), "host2 to differ");
    for flags in ["--dry-run", "--topology pu:2"] {
        let args = format!("--virtual-hosts 2 {flags} --json true");
        assert_eq!(
            rankrun(&bed, &args).run().json()["ranks"][1]["host"],
            "host2"
        );
    }
}

#[test]
fn each_host_gets_a_copy_of_staged_files() {
    let Some(bed) = testbed() else { return };
    bed.write("data", "text\n");
    let script = r#"cat "$RANKRUN_STAGE_DIR$PWD/data"; echo $RANKRUN_STAGE_DIR >> folders"#;
    let run = rankrun(&bed, "--virtual-hosts 3 --stage data sh -c").arg(script);
    run.run().success().lines(["text"; 3]);
    bed.sh("sort -u folders | wc -l").run().prints("3\n");
    assert!(!has_temporary_files(&bed));
}

/// The testbed fails a run that leaves a process, and the hosts are nothing but processes.
#[test]
fn nothing_is_left_however_the_launcher_ends() {
    let Some(bed) = testbed() else { return };
    bed.write("data", "");
    let daemon = "setsid sleep 600 >&- 2>&- <&- &";
    let run = |script: &str| rankrun(&bed, "--virtual-hosts 3 --stage data sh -c").arg(script);
    run(daemon).run().success();
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let job = run(&format!("{daemon} echo up; exec sleep 600")).start();
        job.wait_for("up", 3).signal(signal);
        job.wait().status(128 + signal as i32);
        eventually("the copies are gone", || !has_temporary_files(&bed));
    }
}

#[test]
fn nothing_is_left_if_a_helper_process_is_killed() {
    let Some(bed) = testbed() else { return };
    // The proxy has its own end of the link, so a job outlives the process that started it.
    for (role, status) in [("hold", 125), ("enter", 143)] {
        let job = rankrun(&bed, "--virtual-hosts 2 rank say=up hang").start();
        let (launcher, role) = (job.process().pid, format!("virtual-hosts {role}"));
        let mut helpers = job.wait_for("up", 2).processes().into_iter();
        let helper = helpers.find(|it| it.parent == launcher && it.command.contains(&role));
        helper.unwrap().signal(Signal::SIGKILL);
        if status == 143 {
            job.signal(Signal::SIGTERM);
        }
        job.wait().status(status);
    }
}
