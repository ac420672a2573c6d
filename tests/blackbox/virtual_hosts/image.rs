//! `--virtual-hosts` with `--image`, in a real Docker.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rankrun_tests::{
    Finished, Mpi, Process, Run, Running, Signal, Testbed, docker_image, eventually,
};

/// A testbed, and the flags for `count` hosts. It is `None` if the test must be skipped.
fn with_image(count: u32) -> Option<(Testbed, String)> {
    let flags = format!("--virtual-hosts {count} --image {}", docker_image()?);
    Some((Testbed::local(), flags))
}

/// What one launcher has made. The names of those things have its process id.
struct Made(String);

impl Made {
    fn by(launcher: &Running<'_>) -> Self {
        Self(format!("name=rankrun-{}-", launcher.process().pid))
    }

    /// Runs `docker` with `args` on them, and gives the words that it prints.
    fn list(&self, args: &str) -> Vec<String> {
        let bed = Testbed::local();
        let done = bed.sh(&format!("docker {args} --filter {}", self.0)).run();
        let words = done.success().stdout.split_whitespace();
        words.map(String::from).collect()
    }

    fn is_gone(&self) -> bool {
        self.list("ps -aq").is_empty() && self.list("network ls -q").is_empty()
    }
}

/// Runs a launcher to its end, by when it must have removed all that it made.
fn run_and_remove(run: Run<'_>) -> Finished {
    let launcher = run.start();
    let (made, pid) = (Made::by(&launcher), launcher.process().pid);
    launcher.wait_until("it ends", || Process::find(pid).is_none());
    assert!(made.is_gone(), "containers or a network are left");
    launcher.wait()
}

#[test]
fn an_mpi_program_runs_across_containers_that_are_then_removed() {
    let Some((bed, hosts)) = with_image(3) else {
        return;
    };
    // The image's other library, MPICH 4.0, can hang in finalize over TCP under any launcher.
    let Some(hello) = bed.compile(Mpi::OpenMpi4, "hello.c") else {
        return;
    };
    let line = |rank| {
        let host = rank / 2 + 1;
        format!("Hello from rank {rank} of 6 on host{host}; the ranks add up to 15")
    };
    run_and_remove(bed.rankrun(&format!("{hosts} -ppn 2 {hello}")))
        .success()
        .lines((0..6).map(line));
}

#[test]
fn ranks_write_as_the_user_in_any_directory_and_have_the_images_environment() {
    let Some((bed, hosts)) = with_image(2) else {
        return;
    };
    let folder = bed.dir().join("a \"b\",c:d=e");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::chown(&folder, Some(1234), None).unwrap();
    let as_user = "cd a*; exec setpriv --reuid=1234 --regid=4321 --groups=docker \"$@\"";
    let rank = r#"touch $(hostname); ls ../../home 2>/dev/null && echo sees other files
        [ $(df --output=size /dev/shm | tail -1) -gt 500000 ] || echo little shared memory
        getent hosts host1 host2 >/dev/null || echo no names
        echo ${PRIVATE:-unset} $OMP_NUM_THREADS $EXTRA"#;
    let run = bed.sh(as_user).args(["bash", "rankrun"]);
    let run = run.args(hosts.split(' '));
    run.args(["--launcher-args", "-e EXTRA='x y'", "sh", "-c", rank])
        .env("PRIVATE", "caller")
        .env("OMP_NUM_THREADS", "3")
        .run()
        .success()
        .lines(["unset 3 x y"; 2]);
    for host in ["host1", "host2"] {
        let file = fs::metadata(folder.join(host)).unwrap();
        assert_eq!((file.uid(), file.gid()), (1234, 4321));
    }
}

#[test]
fn this_machine_is_not_on_the_network_and_a_killed_launcher_leaves_nothing() {
    let Some((bed, hosts)) = with_image(2) else {
        return;
    };
    let ranks = "sh -c 'hostname -I; exec sleep 600'";
    let job = bed.rankrun(&format!("{hosts} --inject pause:host2@0 {ranks}"));
    let job = job.start();
    let made = Made::by(&job);
    let address = job.wait_for("10.", 1).stdout();
    let subnet = &address[..=address.match_indices('.').nth(2).unwrap().0];
    let own = bed.sh("ip -4 address; ip route").run();
    own.success()
        .check(!own.stdout.contains(subnet), "no address or route there");
    assert_eq!(made.list("network ls --format {{.Internal}}"), ["true"]);

    job.wait_until("host2 is paused", || {
        made.list("ps -q --filter status=paused").len() == 1
    });
    job.signal(Signal::SIGKILL);
    eventually("all is removed", || made.is_gone());
    job.wait().status(137);
}

#[test]
fn a_launcher_that_ends_while_the_hosts_start_leaves_nothing() {
    let Some((bed, hosts)) = with_image(3) else {
        return;
    };
    // This is the runtime, which signals the launcher just before the chosen command.
    let runtime = bed.script(
        "runtime",
        r#"[[ $* == *$BEFORE* ]] && kill -$SIGNAL $(cat pid); exec docker "$@""#,
    );
    let launch = format!(
        "echo $$ > pid; exec rankrun {hosts} -launcher-exec {} sleep 600",
        runtime.display()
    );
    for (before, signal) in [("network create", 9), ("=host3 ", 9), ("=host3 ", 2)] {
        let run = bed.sh(&launch).env("BEFORE", before);
        let job = run.env("SIGNAL", signal.to_string()).start();
        job.wait().status(128 + signal);
        let made = Made(format!("name=rankrun-{}-", bed.read("pid").trim()));
        assert!(made.is_gone(), "{before}");
    }
}

#[test]
fn the_launcher_removes_everything_if_its_keeper_was_killed() {
    let Some((bed, hosts)) = with_image(1) else {
        return;
    };
    let rank = "sh -c 'echo up; until [ -e go ]; do sleep .05; done'";
    let job = bed.rankrun(&format!("{hosts} {rank}")).start();
    let (made, processes) = (Made::by(&job), job.wait_for("up", 1).processes());
    let is_keeper = |it: &&Process| it.command.ends_with("keep-containers");
    let keeper = processes.iter().find(is_keeper).expect("a keeper");
    keeper.signal(Signal::SIGKILL);
    bed.write("go", "");
    job.wait().success();
    assert!(made.is_gone());
}

#[test]
fn each_fault_loses_its_container_and_the_job_restarts_on_a_spare() {
    let Some((bed, hosts)) = with_image(2) else {
        return;
    };
    let script = "[ $RANKRUN_RESTART_COUNT = 1 ] && exec hostname; exec sleep 600";
    for fault in ["kill", "pause", "cut"] {
        let flags = "--spare-hosts 1 --restarts 1 --link-timeout 4";
        let run = bed.rankrun(&format!("{hosts} {flags} --inject {fault}:host1@0 sh -c"));
        run_and_remove(run.arg(script))
            .status(0)
            .lines(["host2"])
            .says(["lost host1"]);
    }
}

#[test]
fn a_pools_script_runs_in_the_image_where_every_launcher_is_rankrun() {
    let Some((bed, hosts)) = with_image(3) else {
        return;
    };
    let script = r#"command -v rank; echo ${PRIVATE:-unset} $OMP_NUM_THREADS $(cat)
        mkdir sub; cd sub; export OWN=script
        for launcher in rankrun mpirun /usr/bin/mpiexec mpiexec.hydra; do
            echo $($launcher -n 3 sh -c 'hostname; echo $OWN-${PWD##*/}' | sort -u)
        done; exit 7"#;
    let run = bed.rankrun(&format!("{hosts} --pool -- sh -c")).arg(script);
    let run = run.env("PRIVATE", "caller").env("OMP_NUM_THREADS", "3");
    let launches = "host1 host2 host3 script-sub\n".repeat(4);
    run_and_remove(run.stdin("input"))
        .status(7)
        .prints(&format!("unset 3 input\n{launches}"));
}

#[test]
fn a_pools_script_gets_signals_and_the_terminal_and_is_removed_with_a_killed_pool() {
    let Some((bed, hosts)) = with_image(1) else {
        return;
    };
    let script = "trap 'echo got it' USR1; [ -t 1 ] && echo ready; while :; do sleep .1; done";
    let pool = bed.rankrun(&format!("{hosts} --pool -- sh -c")).arg(script);
    let pool = pool.terminal().start();
    let made = Made::by(&pool);
    pool.wait_for("ready", 1).signal(Signal::SIGUSR1);
    pool.wait_for("got it", 1);
    assert_eq!(made.list("ps -q").len(), 2);
    pool.signal(Signal::SIGKILL);
    eventually("all is removed", || made.is_gone());
    pool.wait().status(137);
}

#[test]
fn a_firewall_between_the_containers_is_named_before_a_rank_starts() {
    let Some((bed, hosts)) = with_image(2) else {
        return;
    };
    bed.script(
        "runtime",
        r#"[[ $2 == create ]] && set -- "$@" -o com.docker.network.bridge.enable_icc=false
        exec docker "$@""#,
    );
    run_and_remove(bed.rankrun(&format!("{hosts} -launcher-exec runtime echo started")))
        .status(125)
        .prints("")
        .says_once(["cannot reach each other", "firewall"]);
}

#[test]
fn what_keeps_containers_from_starting_is_named() {
    let Some((bed, hosts)) = with_image(2) else {
        return;
    };
    let launch = |flags: &str| bed.rankrun(&format!("{flags} true"));
    let absent = launch("--virtual-hosts 2 --image rankrun-test-absent").run();
    absent
        .status(125)
        .says_once(["no image rankrun-test-absent", "pull"]);
    let no_runtime = launch(&hosts).env("PATH", bed.bin()).run();
    no_runtime.status(125).says_once(["Docker", "Podman"]);
    let socket = format!("unix://{}/socket", bed.dir().display());
    let no_daemon = launch(&format!("{hosts} -launcher docker")).env("DOCKER_HOST", &socket);
    no_daemon.run().status(125).says_once([&socket]);
    let bad_option = launch(&format!("{hosts} --launcher-args=--no-such-option"));
    run_and_remove(bad_option)
        .status(125)
        .says_once(["docker said", "--no-such-option"]);
    let at_root = bed.sh(&format!("cd /; rankrun {hosts} true")).run();
    at_root.status(2).says_once(["working directory"]);

    launch("--image x")
        .run()
        .status(2)
        .says_once(["--virtual-hosts"]);
    let by_ssh = launch(&format!("{hosts} -launcher ssh")).run();
    by_ssh.status(2).says_once(["docker", "podman"]);
}
