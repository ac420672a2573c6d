//! `--virtual-hosts` with `--pool`.

use rankrun_tests::{Signal, eventually, require};

use super::{has_temporary_files, rankrun, testbed};

#[test]
fn launches_are_spread_over_the_hosts() {
    let Some(bed) = testbed() else { return };
    let script = "at() { echo $(mpirun \"$@\" hostname | sort); }
        at -n 2; at -n 3; at -n 4; at -n 4 -ppn 2; at -host localhost:2; at -n 1 -host host3";
    let expected = "host1 host2\nhost1 host2 host3\nhost1 host1 host2 host3\n\
                    host1 host1 host2 host2\nhost1 host1\nhost3\n";
    for slots in ["", "-ppn 8"] {
        let run = rankrun(&bed, &format!("--virtual-hosts 3 {slots} --pool -- sh -c"));
        run.arg(script).run().success().prints(expected);
    }
}

#[test]
fn launches_that_run_together_stay_spread() {
    let Some(bed) = testbed() else { return };
    let script = "for n in 1 2 3; do
            mpiexec -n 2 sh -c 'touch up$0$PMI_RANK; rank await=up10 await=up20 await=up30; hostname' $n | sort -u | wc -l &
        done; wait";
    let run = rankrun(&bed, "--virtual-hosts 3 -ppn 3 --pool -- sh -c");
    run.arg(script).run().success().lines(["2"; 3]);
}

#[test]
fn a_launcher_that_is_called_by_its_full_path_is_rankrun_only_in_the_pool() {
    let Some(bed) = testbed() else { return };
    let library = bed.script("mpiexec.hydra", "echo the library");
    std::os::unix::fs::symlink(&library, bed.bin().join("mpiexec")).unwrap();
    let script = "../bin/mpiexec -n 2 hostname; touch up; rank await=done";
    let pool = rankrun(&bed, "--virtual-hosts 2 --pool -- sh -c").arg(script);
    let pool = pool.start();
    pool.wait_until("the launch is over", || bed.dir().join("up").exists());
    bed.sh("mpiexec; touch done").run().prints("the library\n");
    pool.wait().success().lines(["host1", "host2"]);
}

#[test]
fn missing_names_are_supplied_and_removed_however_the_pool_ends() {
    let Some(bed) = testbed() else { return };
    let other = bed.script("other", "echo another program");
    std::os::unix::fs::symlink(&other, bed.bin().join("mpiexec")).unwrap();
    bed.script("suite", "other; mpiexec -n 1 rank where; exec rank hang");
    let pool = rankrun(&bed, "--virtual-hosts 2 --pool -- suite").start();
    pool.wait_for("another program\n0 1 host1", 1);
    assert!(has_temporary_files(&bed));
    pool.signal(Signal::SIGKILL);
    pool.wait();
    eventually("the folder is gone", || !has_temporary_files(&bed));

    let only_ours = rankrun(&bed, "--virtual-hosts 2 --pool -- mpiexec -n 2 rank where");
    only_ours.run().success().lines(["0 2 host1", "1 2 host2"]);
    assert!(!has_temporary_files(&bed));
}

/// tox, for one, passes on little more than `PATH`.
#[test]
fn a_launch_whose_environment_was_cleared_is_still_in_the_pool() {
    let Some(bed) = testbed() else { return };
    // `mpiexec` is covered, and `mpirun` is supplied, since it leads to a program with other uses.
    bed.script("mpiexec", "echo the library");
    std::os::unix::fs::symlink(bed.script("other", ""), bed.bin().join("mpirun")).unwrap();
    let script = r#"env -i ../bin/mpiexec -n 2 /bin/hostname
        env -i PATH="$PATH" mpirun -n 2 hostname
        [ "$(RANKRUN_POOL= mpiexec -n 1 hostname)" = "$(hostname)" ]"#;
    let run = rankrun(&bed, "--virtual-hosts 2 --pool -- sh -c").arg(script);
    run.run()
        .success()
        .lines(["host1", "host1", "host2", "host2"]);
}

#[test]
fn a_script_that_launches_nothing_is_pointed_out() {
    let Some(bed) = testbed() else { return };
    let run = rankrun(&bed, "--virtual-hosts 2 --pool -- true").run();
    run.status(0).says(["nothing ran on the virtual hosts"]);
}

#[test]
fn a_suite_that_is_run_without_a_pool_is_pointed_out() {
    let Some(bed) = testbed() else { return };
    bed.script("ctest", "mpiexec -n 1 true");
    let pooled = rankrun(&bed, "--virtual-hosts 2 --pool -- ctest").run();
    pooled.success();
    bed.script("ctest", "");
    let run = rankrun(&bed, "--virtual-hosts 2 ../bin/ctest").run();
    run.status(0).says_once(["--pool -- ctest"]);
}

#[test]
fn a_launch_with_virtual_hosts_of_its_own_does_not_join() {
    let Some(bed) = testbed() else { return };
    let inner = "rankrun --virtual-hosts 3 hostname";
    for pool in ["--pool", "--virtual-hosts 1 --pool"] {
        let run = rankrun(&bed, &format!("{pool} -- {inner}")).run();
        run.status(0).lines(["host1", "host2", "host3"]);
    }
}

#[test]
fn the_pool_goes_on_without_a_killed_host() {
    let Some(bed) = testbed() else { return };
    let script =
        "mpirun -host host2 rank hang || mpirun -n 1 -host host2 true; mpirun -n 2 hostname";
    let run = rankrun(
        &bed,
        "--virtual-hosts 3 --inject kill:host2@0 --pool -- sh -c",
    );
    let run = run.arg(script).run();
    run.status(0).lines(["host1", "host3"]);
    run.says(["the pool goes on without host2", "host2 has been killed"]);
}

/// In the pool's user namespace every other user seems to be `nobody`, whose pool this is.
#[test]
fn another_user_cannot_use_the_pool_of_nobody() {
    let Some(bed) = testbed() else { return };
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    // A launcher to cover makes the pool take a user namespace.
    bed.script("mpiexec", "");
    let script = "echo $RANKRUN_POOL; rank await=done; mpiexec -n 1 hostname";
    let pool = rankrun(&bed, "--virtual-hosts 1 --pool -- sh -c").arg(script);
    let pool = pool.start();
    let address = pool.wait_for("\n", 1).stdout();
    let greeting = r#"socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, pack_sockaddr_un("\0" . shift)) or die;
        print sysread(S, $_, 4) + 0"#;
    let stranger = bed
        .command("perl")
        .args(["-MSocket", "-e", greeting, address.trim()]);
    stranger.run().success().prints("0");
    bed.write("done", "");
    pool.wait().success().prints(&format!("{address}host1\n"));
}
