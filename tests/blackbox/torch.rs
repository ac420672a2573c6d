//! `--torch` and `--jax`, with the real PyTorch and JAX on the CPU.

use std::collections::BTreeSet;

use rankrun_tests::{Mpi, Run, Testbed, cache, repository, require};

/// The command line of `tests/programs/with_FRAMEWORK.py`.
pub(crate) fn program(bed: &Testbed, framework: &str) -> Option<String> {
    let python = cache().join(framework).join("bin/python");
    require(python.exists(), framework)?;
    let script = format!("with_{framework}.py");
    let source = std::fs::read(repository().join("tests/programs").join(&script));
    bed.write(&script, source.unwrap());
    Some(format!("{} {script}", python.display()))
}

/// Keeps JAX from looking for TPUs, which can ask a cloud's metadata server.
pub(crate) fn cpu_only(run: Run<'_>) -> Run<'_> {
    run.env("JAX_PLATFORMS", "cpu")
        .env("TPU_SKIP_MDS_QUERY", "1")
}

/// Gives every host Docker's bridge, with the same address on each.
fn add_docker_bridges(bed: &Testbed) {
    let script = "ip link add docker0 type veth peer name port && ip link set port up &&
        ip address add 172.17.0.1/16 dev docker0 && ip link set docker0 up";
    for host in bed.names() {
        bed.sh(script).on(host).run().success();
    }
}

#[test]
fn ranks_get_torchruns_variables_and_only_when_asked() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let show = "sh -c 'echo $RANK $ROLE_RANK/$ROLE_WORLD_SIZE/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE \
        $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR $GLOO_SOCKET_IFNAME $TORCHELASTIC_USE_AGENT_STORE'";
    let b = bed.address("b");
    bed.rankrun(&format!("--torch -hosts b,a -rr -n 3 {show}"))
        .env("RANK", "9")
        .env("MASTER_ADDR", "stale")
        .env("TORCHELASTIC_USE_AGENT_STORE", "True")
        .run()
        .success()
        .lines([
            format!("0 0/3/3 0/2 0/2 {b} eth0 False"),
            format!("1 1/3/3 0/1 1/2 {b} eth0 False"),
            format!("2 2/3/3 1/2 0/2 {b} eth0 False"),
        ]);
    bed.rankrun(&format!("--torch -n 1 {show}"))
        .run()
        .prints("0 0/1/1 0/1 0/1 127.0.0.1 lo False\n");
    bed.rankrun(&format!("-n 1 {show}"))
        .run()
        .prints("// / /\n");
}

#[test]
fn the_users_own_settings_hold() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let show = "sh -c 'echo $MASTER_ADDR $MASTER_PORT $GLOO_SOCKET_IFNAME $OMP_NUM_THREADS'";
    let run = |args: &str| bed.rankrun(&format!("--torch -n 2 {args} {show}"));
    run("-bind-to none -genv MASTER_ADDR x -genv MASTER_PORT 7")
        .env("GLOO_SOCKET_IFNAME", "ib0")
        .run()
        .success()
        .lines(["x 7 ib0 1"; 2]);
    add_docker_bridges(&bed);
    run("-hosts a,b -iface docker0 --port-range 5000:5001")
        .env("OMP_NUM_THREADS", "3")
        .run()
        .success()
        .lines(["172.17.0.1 5000 docker0 3"; 2]);
    run("-hosts a,b -iface ib0")
        .run()
        .status(125)
        .says_once(["'ib0'", "docker0, eth0"]);
    // sshd has it.
    run("--port-range 22")
        .run()
        .status(125)
        .says_once(["reserve a port for rank 0"]);
    run("--jax").run().status(2).says(["--torch", "--jax"]);
}

#[test]
fn a_failed_rank_ends_the_job_unless_the_user_says_otherwise() {
    let bed = Testbed::local();
    for flag in ["--torch", "--jax"] {
        bed.rankrun(&format!("{flag} -n 2 rank 1:exit=3 hang"))
            .run()
            .status(3)
            .says(["rank 1"]);
    }
    let outlive =
        "sh -c 'test $RANK = 1 && exit 3; until test -e go; do sleep .01; done; echo done'";
    let running = bed.rankrun(&format!("--torch --no-abort-on-failure -n 2 {outlive}"));
    let running = running.start();
    running.wait_until("the failure is reported", || {
        running.stderr().contains("rank 1")
    });
    bed.write("go", "");
    running.wait().status(3).prints("done\n");
}

#[test]
fn a_restart_is_counted_and_keeps_the_run_id() {
    let bed = Testbed::local();
    let rank = "echo $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $TORCHELASTIC_RUN_ID
        test $TORCHELASTIC_RESTART_COUNT = 1";
    let run = bed
        .rankrun("--torch --restarts 2 -n 1 sh -c")
        .arg(rank)
        .run();
    let id = run.stdout.split_whitespace().nth(1).unwrap_or("an id");
    run.status(0).prints(&format!("0/2 {id}\n1/2 {id}\n"));
}

#[test]
fn launches_of_a_pool_get_different_ports_before_any_listens() {
    let Some(bed) = Testbed::hosts(1) else { return };
    // With so few ports to pick from, ports that were merely free would collide.
    let script = "echo 40000 40007 > /proc/sys/net/ipv4/ip_local_port_range
        for round in 1 2 3; do
            rm -f up.*
            for n in 1 2 3 4; do rankrun --torch -iface eth0 -n 1 hold $round $n & done; wait
        done";
    let hold = "touch up.$2; echo $1 $MASTER_PORT
        until test $(ls up.* | wc -l) = 4; do sleep .01; done";
    bed.script("hold", hold);
    let run = bed.rankrun("--pool -hosts a:4 sh -c").arg(script).run();
    let distinct: BTreeSet<_> = run.success().stdout.lines().collect();
    run.check(distinct.len() == 12, "four ports in each round");
}

#[test]
fn pytorch_trains_across_hosts_whose_names_mislead() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let Some(train) = program(&bed, "torch") else {
        return;
    };
    add_docker_bridges(&bed);
    // As Debian's installer leaves it. Only ssh knows where `far` is.
    let hosts = bed.etc_ssh().with_file_name("hosts");
    bed.write(hosts, "127.0.0.1 localhost\n127.0.1.1 a b\n");
    let config = bed.etc_ssh().join("ssh_config");
    let alias = format!("Host far\nHostName {}\n", bed.address("b"));
    bed.write(&config, bed.read(&config) + &alias);
    bed.rankrun(&format!("--torch -hosts localhost:1,far:2 {train}"))
        .run()
        // PyTorch warns that the addresses have no names.
        .status(0)
        .lines([
            "0 of 3 on a, local rank 0: weight -6",
            "1 of 3 on b, local rank 0: weight -6",
            "2 of 3 on b, local rank 1: weight -6",
        ]);
}

#[test]
fn jax_initialises_with_no_arguments_across_hosts() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let Some(gather) = program(&bed, "jax") else {
        return;
    };
    let run = bed.rankrun(&format!("--jax --no-rank-aliases -hosts b,a {gather}"));
    let run = cpu_only(run).run();
    for line in ["0 of 2 on b: total 3\n", "1 of 2 on a: total 3\n"] {
        run.success().check(run.stdout.contains(line), line);
    }
}

#[test]
fn open_mpi_still_spawns_with_the_variables_for_jax() {
    let Some(bed) = Testbed::hosts(1) else { return };
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        let Some(program) = bed.compile(mpi, "dynamic.c") else {
            continue;
        };
        let run = bed.rankrun(&format!("--jax -n 1 {program} spawn 1")).run();
        run.success().check(run.stdout.contains("met 2"), "a child");
    }
}
