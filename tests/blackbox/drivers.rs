//! Python tools that probe and drive `mpirun`, with rankrun standing in for it.
//!
//! The tools' own code runs, called by `tests/programs/drivers.py`. It runs on test hosts, whose
//! network reaches nothing else.

use std::os::unix::fs::symlink;

use rankrun_tests::{Finished, Mpi, Run, Testbed, cache, eventually, repository, require};

/// Hosts `a` and `b`, with links to rankrun, and `./report`, which prints its rank and host.
fn bed() -> Option<Testbed> {
    let installed = |folder: &str| cache().join(folder).join(".installed").exists();
    let folders = ["drivers", "driver-sources", "mpich5", "openmpi5", "intel"];
    require(folders.into_iter().all(installed), "the Python drivers")?;
    let bed = Testbed::hosts(2)?;
    for name in ["mpirun", "mpiexec"] {
        symlink("rankrun", bed.bin().join(name)).unwrap();
    }
    let report = bed.script("report", "echo rank $PMI_RANK on $(hostname)");
    symlink(report, bed.dir().join("report")).unwrap();
    let script = std::fs::read(repository().join("tests/programs/drivers.py"));
    bed.write("drivers.py", script.unwrap());
    Some(bed)
}

/// The drivers' Python, with `peer`'s launcher next on `PATH`.
fn python(bed: &Testbed, peer: Mpi) -> Run<'_> {
    let folders = [
        bed.bin(),
        peer.prefix().join("bin"),
        cache().join("drivers/bin"),
    ];
    let path = folders.into_iter().chain(["/usr/bin".into()]);
    bed.command(cache().join("drivers/bin/python"))
        .mpi(peer)
        .env("PATH", std::env::join_paths(path).unwrap())
        .env("PYTHONPATH", cache().join("driver-sources"))
}

fn drive(bed: &Testbed, peer: Mpi, tool: &str) -> Finished {
    python(bed, peer).args(["drivers.py", tool]).run()
}

#[test]
fn horovod_recognises_each_library_and_its_command_line_runs() {
    let Some(bed) = bed() else { return };
    for (peer, name) in [
        (Mpi::Mpich5, "MPICH"),
        (Mpi::OpenMpi5, "OpenMPI"),
        (Mpi::Intel, "IntelMPI"),
    ] {
        let run = drive(&bed, peer, "horovod");
        let lines: Vec<_> = run.success().stdout.lines().collect();
        let has = |text| lines.iter().any(|line| line.ends_with(text));
        run.check(lines[0] == name, name);
        run.check(has("rank 0 on b") && has("rank 1 on b"), "both ranks on b");
    }
}

#[test]
fn mdb_recognises_each_library_and_its_application_file_runs() {
    let Some(bed) = bed() else { return };
    for (peer, name) in [
        (Mpi::Mpich5, "MPICH"),
        (Mpi::OpenMpi5, "Open MPI"),
        (Mpi::Intel, "Intel"),
    ] {
        drive(&bed, peer, "mdb")
            .success()
            .lines([name, "rank 0 on a", "rank 1 on a"]);
    }
}

#[test]
fn psij_keeps_every_line_of_output_whichever_library_it_finds() {
    let Some(bed) = bed() else { return };
    // Debian's `mpirun` is whichever library's the system chose, so Open MPI 4 gets a link.
    let open_mpi_4 = bed.dir().join("openmpi4");
    std::fs::create_dir(&open_mpi_4).unwrap();
    symlink(Mpi::OpenMpi4.launcher(), open_mpi_4.join("mpirun")).unwrap();
    let of = |mpi: Mpi| mpi.prefix().join("bin");
    for peer in [of(Mpi::Mpich5), of(Mpi::OpenMpi5), open_mpi_4] {
        let path = format!("{}:{}:/usr/bin", bed.bin().display(), peer.display());
        let run = python(&bed, Mpi::Mpich5).env("PATH", path);
        run.args(["drivers.py", "psij"]).run().success();
        let output = bed.read("output");
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["rank 0 on a", "rank 1 on a"], "{}", peer.display());
        std::fs::remove_file(bed.dir().join("output")).unwrap();
    }
}

#[test]
fn radical_pilot_finds_rank_files_and_its_tasks_get_their_cores() {
    let Some(bed) = bed() else { return };
    for peer in [Mpi::Mpich5, Mpi::OpenMpi5] {
        let run = drive(&bed, peer, "radical_pilot");
        // Its numbers are cores, which have more than one CPU on some machines.
        let cpus = |start| run.stdout.lines().find_map(|line| line.strip_prefix(start));
        let (one_core, two_cores) = (cpus("0 b "), cpus("1 a "));
        run.success()
            .check(run.stdout.starts_with("rank file\n"), "a rank file")
            .check(
                one_core.is_some_and(|cpus| !cpus.starts_with('0')),
                "core 1",
            )
            .check(
                two_cores.is_some_and(|cpus| cpus.starts_with('0')),
                "core 0",
            );
    }
}

#[test]
fn mpi_pytest_runs_a_parallel_test() {
    let Some(bed) = bed() else { return };
    let test = "import os, pytest\nfrom mpi4py import MPI\n\
        @pytest.mark.parallel(2)\n\
        def test_sum():\n    \
            total = MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)\n    \
            open(f'rank{MPI.COMM_WORLD.rank}', 'w').write(f'{total} {\"RANKRUN_JOB\" in os.environ}')\n";
    bed.write("test_sum.py", test);
    for peer in [Mpi::Mpich5, Mpi::OpenMpi5] {
        python(&bed, peer)
            .env("LD_LIBRARY_PATH", peer.prefix().join("lib"))
            .args(["-m", "pytest", "-q", "test_sum.py"])
            .run()
            .success();
        for file in ["rank0", "rank1"] {
            assert_eq!(bed.read(file), "3 True", "{}", peer.name());
            std::fs::remove_file(bed.dir().join(file)).unwrap();
        }
    }
}

#[test]
fn parsl_runs_a_task_in_a_worker_on_another_host() {
    let Some(bed) = bed() else { return };
    let running = python(&bed, Mpi::Mpich5)
        .env("ADDRESS", bed.address("a").to_string())
        .args(["drivers.py", "parsl"])
        .start();
    running.wait_for("0 b\n", 1);
    // Parsl signals its workers' launcher, and does not wait for it.
    eventually("the workers have ended", || {
        bed.processes_on("b").is_empty()
    });
    running.wait().success().prints("0 b\n");
}
