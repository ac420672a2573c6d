//! An integration test that runs an MPI program across containers, to copy into your own project.
//!
//! From `rankrun_tests` it takes only an image with a C library, and a compiled program.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use rankrun::{Job, Launcher, blocking};
use rankrun_tests::{Mpi, Testbed, cache, docker_image};

/// A test's `main` is not its own, so the proxy is a program that calls `serve_if_proxy`. An
/// installed `rankrun` would do as well.
const PROXY: &str = env!("CARGO_BIN_EXE_minimal-launcher");

/// Containers on a network that reaches nothing else. They go when this is dropped.
struct Cluster {
    network: String,
    hosts: Vec<String>,
}

fn docker(args: &[&str]) {
    let done = Command::new("docker")
        .args(args)
        .output()
        .expect("docker runs");
    let is_fine = done.status.success() || std::thread::panicking();
    assert!(
        is_fine,
        "docker {args:?}: {}",
        String::from_utf8_lossy(&done.stderr)
    );
}

impl Cluster {
    /// Each container sees the `shared` paths where this machine has them.
    fn start(image: &str, size: usize, shared: &[&Path]) -> Self {
        let network = format!("rankrun-example-{}", std::process::id());
        docker(&["network", "create", "--internal", &network]);
        let mut cluster = Self {
            network,
            hosts: Vec::new(),
        };
        let volumes: Vec<_> = shared
            .iter()
            .map(|path| format!("--volume={0}:{0}:ro", path.display()))
            .collect();
        for number in 0..size {
            let host = format!("{}-{number}", cluster.network);
            let mut args = vec!["run", "--detach", "--rm", "--network", &cluster.network];
            args.extend([
                "--name",
                &host,
                "--hostname",
                &host,
                "--shm-size=1g",
                "--cap-add=SYS_PTRACE",
            ]);
            args.extend(volumes.iter().map(String::as_str));
            // If the test is killed, they still end.
            args.extend([image, "sleep", "600"]);
            docker(&args);
            cluster.hosts.push(host);
        }
        cluster
    }

    fn launcher(&self) -> Launcher {
        let mut launcher = Launcher::default();
        launcher.proxy(PROXY).custom(|host, proxy| {
            let exec = ["docker", "exec", "--interactive", host].map(OsString::from);
            [&exec, proxy].concat()
        });
        launcher
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for host in &self.hosts {
            docker(&["rm", "--force", host]);
        }
        docker(&["network", "rm", &self.network]);
    }
}

#[test]
fn ranks_in_two_containers_add_up_their_numbers() {
    let bed = Testbed::local();
    let (Some(image), Some(hello)) = (docker_image(), bed.compile(Mpi::Mpich5, "hello.c")) else {
        return;
    };
    let cluster = Cluster::start(image, 2, &[Path::new(PROXY), &bed.dir(), &cache()]);

    let mut job = Job::new(hello);
    job.hosts(cluster.hosts.join(",").parse().unwrap()).ranks(4);
    job.launcher(cluster.launcher())
        .current_dir(bed.dir())
        .time_limit(rankrun_tests::DEADLINE);
    let done = blocking::spawn(&job).wait_with_output();

    assert!(
        done.outcome.success(),
        "{:?}\n{}",
        done.outcome.failures,
        done.stderr.escape_ascii()
    );
    let stdout = String::from_utf8(done.stdout).unwrap();
    for rank in 0..4 {
        let host = &cluster.hosts[rank / 2];
        let line = format!("Hello from rank {rank} of 4 on {host}; the ranks add up to 6\n");
        assert!(stdout.contains(&line), "{stdout}");
    }
}
