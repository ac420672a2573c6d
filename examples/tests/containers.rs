//! An integration test that runs an MPI program across containers, to copy into your own project.
//!
//! From `rankrun_tests` it takes only an image with a C library, and a compiled program.

use rankrun::{Image, Job, Launcher, VirtualHosts, blocking};
use rankrun_tests::{Mpi, Testbed, cache, docker_image};

/// A test's `main` is not its own, so the proxy is a program that calls `serve_if_proxy`. An
/// installed `rankrun` would do as well.
const PROXY: &str = env!("CARGO_BIN_EXE_minimal-launcher");

#[test]
fn ranks_in_two_containers_add_up_their_numbers() {
    let bed = Testbed::local();
    let (Some(image), Some(hello)) = (docker_image(), bed.compile(Mpi::Mpich5, "hello.c")) else {
        return;
    };
    // Without `image`, the hosts are namespaces, which see all of this machine's files.
    let mut hosts = VirtualHosts::new(2);
    hosts.image(&Image::new(image));
    for folder in [bed.dir(), cache()] {
        hosts.bind(&folder, &folder);
    }
    let mut launcher = Launcher::default();
    launcher.proxy(PROXY);

    let mut job = Job::new(hello);
    job.virtual_hosts(hosts).ranks(4);
    job.launcher(launcher)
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
        let host = rank / 2 + 1;
        let line = format!("Hello from rank {rank} of 4 on host{host}; the ranks add up to 6\n");
        assert!(stdout.contains(&line), "{stdout}");
    }
}
