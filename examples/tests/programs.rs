//! Runs each example program as its first line says to.

use rankrun_tests::{Mpi, Testbed, cache, repository, require};

#[test]
fn the_minimal_launcher_runs_an_mpi_program_and_gives_its_status() {
    let bed = Testbed::local();
    let launcher = bed.command(env!("CARGO_BIN_EXE_minimal-launcher"));
    launcher
        .clone()
        .args(["1", "sh", "-c", "cat; exit 3"])
        .stdin("in\n")
        .run()
        .status(3)
        .prints("in\n")
        .says(["rank 0"]);
    let Some(hello) = bed.compile(Mpi::Mpich5, "hello.c") else {
        return;
    };
    let done = launcher.args(["3", &hello]).run();
    done.status(0).check(
        done.stdout.matches("add up to 3").count() == 3,
        "three ranks",
    );
}

#[test]
fn the_ensemble_tries_failed_members_again() {
    let bed = Testbed::local();
    let member =
        "echo member $MEMBER; case $MEMBER in 1) ! mkdir once 2> /dev/null;; 2) exit 5;; esac";
    let done = bed
        .command(env!("CARGO_BIN_EXE_ensemble"))
        .args(["4", "1", "sh", "-c", member])
        .run();
    let host = done
        .stdout
        .split_once("rank 0 on ")
        .and_then(|(_, rest)| rest.split(' ').next());
    done.status(1).lines([
        "member 0 succeeded on try 1",
        "member 1 succeeded on try 2",
        &format!(
            "member 2 failed 3 times: rank 0 on {} exited with status 5",
            host.unwrap_or_default()
        ),
        "member 3 succeeded on try 1",
    ]);
    assert_eq!(bed.read("member-1/try-2.log"), "member 1\n");
}

#[test]
fn the_custom_bootstrap_gives_each_host_its_name() {
    let bed = Testbed::local();
    let can_unshare = bed.sh("unshare --map-root-user --uts true").run().code == 0;
    let Some(()) = require(can_unshare, "user namespaces") else {
        return;
    };
    let example = bed.command(env!("CARGO_BIN_EXE_custom-bootstrap"));
    example
        .args(["red:2,blue", "hostname"])
        .run()
        .success()
        .lines(["red", "red", "blue"]);
}

#[test]
fn the_python_script_reads_output_of_any_bytes_and_the_record() {
    let (bed, python) = (Testbed::local(), cache().join("python/bin/python"));
    let Some(()) = require(python.exists(), "Python") else {
        return;
    };
    let script = bed
        .command(python)
        .arg(repository().join("examples/read_events.py"));
    let done = script
        .args(["-host", "localhost", "sh", "-c", r"printf '\377\n'; exit 4"])
        .run();
    let is_whole = done
        .stdout_bytes
        .starts_with(b"\xff\nrank 0 on localhost: status 4, ");
    done.status(4).check(is_whole, "the bytes, then the table");
}
