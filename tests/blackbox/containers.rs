//! Containers as hosts, in a real Docker. `podman` and `kubectl` are scripts around it.

use std::sync::atomic::{AtomicU32, Ordering};

use rankrun_tests::{Mpi, Run, Signal, Testbed, docker_image, repository};

/// A container that shares no file with this machine, and has no rankrun and no hwloc.
struct Container<'bed> {
    bed: &'bed Testbed,
    name: String,
}

fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!(
        "rankrun-test-{}-{}",
        std::process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    )
}

impl<'bed> Container<'bed> {
    /// It ends by itself if the test is killed.
    fn start(bed: &'bed Testbed, hostname: &str, options: &str) -> Option<Self> {
        let (image, name) = (docker_image()?, unique_name());
        let run = format!(
            "docker run -d --rm --init --network=none --name {name} -h {hostname} {options} {image} sleep 600"
        );
        bed.sh(&run).run().success();
        let container = Self { bed, name };
        container
            .sh("rm -f /usr/lib/*/libhwloc* 2>/dev/null || :")
            .run()
            .success();
        Some(container)
    }

    fn sh(&self, script: &str) -> Run<'_> {
        self.bed
            .command("docker")
            .args(["exec", &self.name, "sh", "-c", script])
    }

    fn assert_clean(&self) {
        let left =
            "find /tmp /var/tmp /dev/shm -name 'rankrun*'; ps -eo comm | grep -E 'rankrun|tail'";
        rankrun_tests::eventually("nothing is left in the container", || {
            self.sh(left).run().stdout.is_empty()
        });
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let _ = std::process::Command::new("docker")
            .args(["rm", "--force", &self.name])
            .output();
    }
}

#[test]
fn containers_without_rankrun_sshd_or_shared_files_are_hosts() {
    let bed = Testbed::local();
    let Some(x) = Container::start(&bed, "x", "") else {
        return;
    };
    let Some(y) = Container::start(&bed, "y", "--read-only --tmpfs /tmp --tmpfs /var/tmp:exec")
    else {
        return;
    };
    let hosts = format!("-hosts {},nobody@{}", x.name, y.name);
    let run = bed.rankrun(&format!("-launcher docker --fan-out 1 {hosts} -n 4"));
    let done = run
        .args(["sh", "-c", "echo $PMI_RANK $(hostname) $(id -un) $(cat)"])
        .stdin("in")
        .run();
    done.success()
        .lines(["0 x root in", "1 x root", "2 y nobody", "3 y nobody"]);
    x.assert_clean();
    y.assert_clean();
}

#[test]
fn ranks_get_the_images_environment_and_directory_with_mpi_settings_and_named_variables() {
    let bed = Testbed::local();
    let options = "-e OWN=image -e BOTH=image -e PATH=/image:/usr/bin:/bin -w /srv";
    let Some(x) = Container::start(&bed, "x", options) else {
        return;
    };
    let show = "echo $PWD $PATH $OWN $BOTH ${PRIVATE:-unset} $OMP_NUM_THREADS $UCX_TLS $SET $NAMED";
    let launch = |flags: &str| {
        let run = bed.rankrun(&format!("-launcher docker -hosts {} {flags} sh -c", x.name));
        let names = ["BOTH", "PRIVATE", "OMP_NUM_THREADS", "UCX_TLS", "NAMED"];
        names
            .iter()
            .fold(run.arg(show), |run, name| run.env(name, "caller"))
            .run()
    };
    let done = launch("-genv SET flag -x NAMED");
    done.success()
        .prints("/srv /image:/usr/bin:/bin image image unset caller caller flag caller\n");
    let done = launch("-wdir /opt -genvlist BOTH");
    done.success()
        .prints("/opt /image:/usr/bin:/bin image caller unset caller caller\n");
}

#[test]
fn the_same_build_in_a_container_is_used_and_another_is_replaced() {
    let bed = Testbed::local();
    let Some(x) = Container::start(&bed, "x", "") else {
        return;
    };
    let proxy = bed.rankrun(&format!(
        "-launcher docker -hosts {} sh -c 'readlink /proc/$PPID/exe'",
        x.name
    ));
    x.sh("printf '#!/bin/sh\\necho 0.0.1+0\\n' > /usr/bin/rankrun; chmod +x /usr/bin/rankrun")
        .run()
        .success();
    let done = proxy.clone().run();
    done.success()
        .check(done.stdout.starts_with("/tmp/rankrun-sent."), "a sent copy");

    bed.sh(&format!("docker cp ../bin/rankrun {}:/usr/bin/", x.name))
        .run()
        .success();
    proxy.run().success().prints("/usr/bin/rankrun\n");

    x.sh("rm /bin/sh").run().success();
    let no_shell = format!(
        "-launcher docker -hosts {} --proxy /usr/bin/rankrun hostname",
        x.name
    );
    bed.rankrun(&no_shell).run().success().prints("x\n");
}

#[test]
fn a_container_that_cannot_be_a_host_is_named_with_the_reason() {
    let bed = Testbed::local();
    let Some(x) = Container::start(&bed, "x", "--read-only") else {
        return;
    };
    let launch = |host: &str| {
        bed.rankrun(&format!("-launcher docker -hosts {host} true"))
            .run()
    };
    launch(&x.name)
        .status(125)
        .says_once([&x.name, "writable", "TMPDIR"]);
    let absent = unique_name();
    launch(&absent)
        .status(125)
        .says_once([&absent, "No such container"]);
}

#[test]
fn a_killed_launcher_leaves_nothing_in_a_container() {
    let bed = Testbed::local();
    let Some(x) = Container::start(&bed, "x", "") else {
        return;
    };
    let ranks = "sh -c 'setsid tail -f /dev/null & echo ready; wait'";
    let job = bed
        .rankrun(&format!("-launcher docker -hosts {} -n 2 {ranks}", x.name))
        .start();
    job.wait_for("ready", 2).signal(Signal::SIGKILL);
    job.wait().status(137);
    x.assert_clean();
}

#[test]
fn podman_and_kubectl_get_their_own_command_lines() {
    let bed = Testbed::local();
    let Some(x) = Container::start(&bed, "x", "") else {
        return;
    };
    bed.script("podman", "exec docker \"$@\"");
    bed.script(
        "kubectl",
        "[[ \"$1 $2 $3 $4 $6\" == 'exec -i -n team --' ]] && exec docker exec -i \"$5\" \"${@:7}\"",
    );
    for launcher in ["podman", "kubectl --launcher-args '-n team'"] {
        bed.rankrun(&format!("-launcher {launcher} -hosts {} hostname", x.name))
            .run()
            .success()
            .prints("x\n");
    }
}

#[test]
fn over_ssh_the_executable_is_sent_on_the_flag_that_the_failure_names() {
    let Some(bed) = Testbed::hosts(3) else { return };
    // Each host has a /dev/shm of its own.
    let script = "mount -o remount,exec /dev/shm 2>/dev/null; cp ../bin/rankrun /dev/shm && /dev/shm/rankrun -hosts b,c --fan-out 1";
    let failed = bed.sh(&format!("{script} hostname")).run();
    failed
        .status(125)
        .says_once(["b", "/dev/shm/rankrun", "--send-proxy"]);
    bed.sh(&format!("{script} --send-proxy hostname"))
        .run()
        .success()
        .lines(["b", "c"]);
}

/// `docker run` with the testbed's programs, and rankrun as process 1.
fn as_process_one<'bed>(bed: &'bed Testbed, name: &str, args: &str) -> Option<Run<'bed>> {
    let (image, bin) = (docker_image()?, bed.bin().display().to_string());
    Some(bed.sh(&format!("exec docker run --rm --network=none --name {name} -v {bin}:/usr/local/bin:ro {image} rankrun {args}")))
}

#[test]
fn as_process_one_it_reaps_forwards_docker_stop_and_returns_the_status() {
    let bed = Testbed::local();
    let Some(run) = as_process_one(&bed, &unique_name(), "-n 2 rank init finalize 1:exit=3") else {
        return;
    };
    run.run().status(3);

    let x = Container {
        bed: &bed,
        name: unique_name(),
    };
    let ranks = "-n 2 sh -c 'trap \"echo stopped; exit\" TERM; echo ready; sleep 600 & wait'";
    let job = as_process_one(&bed, &x.name, ranks).unwrap().start();
    job.wait_for("ready", 2);
    // What `docker exec` leaves behind becomes a child of process 1.
    let orphan = x.sh("sh -c 'sleep 0.1 >/dev/null & echo $!'").run().stdout;
    let gone = format!("test ! -e /proc/{}", orphan.trim());
    job.wait_until("the orphan is reaped", || x.sh(&gone).run().code == 0);
    bed.command("docker")
        .args(["stop", &x.name])
        .run()
        .success();
    job.wait()
        .status(143)
        .lines(["ready", "ready", "stopped", "stopped"]);
}

#[test]
fn ranks_may_be_wrapped_in_a_container_runtime() {
    let bed = Testbed::local();
    let (Some(image), Some(hello)) = (docker_image(), bed.compile(Mpi::Mpich4, "hello.c")) else {
        return;
    };
    // Like Apptainer, this keeps the rank's descriptors and variables.
    let inheriting = format!(
        "rankrun -n 2 -genv UCX_POSIX_USE_PROC_LINK n unshare --user --map-root-user --mount --uts --fork {hello}"
    );
    // Docker keeps neither, so the ranks call a port on this machine's loopback.
    let docker = format!(
        "rankrun -n 2 -pmi-port docker run --rm --network=host --ipc=host --pid=host --user $UID \
         -e PMI_PORT -e PMI_ID -e UCX_POSIX_USE_PROC_LINK=n -e UCX_TLS=self,sysv -v $PWD:/work -w /work {image} {hello}"
    );
    for launch in [inheriting, docker] {
        bed.sh(&format!("{launch} | grep -c 'of 2'"))
            .run()
            .success()
            .prints("2\n");
    }
}

#[test]
fn the_compose_example_runs_a_program_in_each_of_its_services() {
    let bed = Testbed::local();
    // The image's other library, MPICH 4.0, can hang in finalize over TCP under any launcher.
    let (Some(image), Some(hello)) = (docker_image(), bed.compile(Mpi::OpenMpi4, "hello.c")) else {
        return;
    };
    let example = repository().join("examples/compose.yaml");
    std::fs::copy(example, bed.dir().join("compose.yaml")).unwrap();
    let script = r#"compose="docker compose"; $compose version >/dev/null 2>&1 || compose=docker-compose
        trap '$compose down --timeout 1' EXIT; $compose up --detach >&2
        rankrun -launcher docker -host $COMPOSE_PROJECT_NAME-ocean -n 2 $0 : \
            -host $COMPOSE_PROJECT_NAME-atmosphere -n 1 $0"#;
    let run = bed.sh(script).arg(hello);
    let run = run.env("OCEAN_IMAGE", image).env("ATMOSPHERE_IMAGE", image);
    let hosts = ["ocean", "ocean", "atmosphere"].into_iter().enumerate();
    let line =
        |(rank, host)| format!("Hello from rank {rank} of 3 on {host}; the ranks add up to 3");
    run.env("COMPOSE_PROJECT_NAME", unique_name())
        .run()
        .status(0)
        .lines(hosts.map(line));
}
