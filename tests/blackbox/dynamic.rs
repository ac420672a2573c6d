//! Dynamic processes: spawn, the name service and mpi4py's futures.
//!
//! Debian's MPICH 4 is built without them. The MPICH family cannot connect two ranks of one world.

use rankrun_tests::{Mpi, Signal, Testbed};

use crate::libraries::{Built, for_libraries};

macro_rules! for_spawning_libraries {
    ($test:ident) => {
        for_libraries!($test: mpich5 Mpich5, mvapich Mvapich, intel Intel,
            openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    };
}

fn dynamic(hosts: usize, mpi: Mpi) -> Option<Built> {
    Built::new(Testbed::hosts(hosts)?, mpi, "dynamic.c")
}

for_spawning_libraries!(two_programs_are_spawned_as_one_world);
fn two_programs_are_spawned_as_one_world(mpi: Mpi) -> Option<()> {
    dynamic(1, mpi)?
        .rankrun("-n 1 @ multiple")
        .run()
        .success()
        .lines([
            "0 of 3 on a in work, program 0, first, met 4",
            "1 of 3 on a in work, program 1, second, met 4",
            "2 of 3 on a in work, program 1, second, met 4",
        ]);
    Some(())
}

for_libraries!(a_count_for_each_socket_is_not_the_childrens: mpich5 Mpich5);
fn a_count_for_each_socket_is_not_the_childrens(mpi: Mpi) -> Option<()> {
    let built = dynamic(1, mpi)?;
    let run = built.rankrun("-n 1 --map-by ppr:1:socket @ multiple").run();
    // On a host with fewer than three cores, the children get the notice that they share them.
    run.status(0)
        .check(run.stdout.lines().count() == 3, "three children");
    Some(())
}

for_libraries!(wdir_and_path_are_obeyed: mpich5 Mpich5);
fn wdir_and_path_are_obeyed(mpi: Mpi) -> Option<()> {
    let built = dynamic(1, mpi)?;
    built.bed.write("there/file", "");
    let name = built.program.trim_start_matches("./");
    let folder = built.bed.dir();
    let args = format!(
        "-n 1 @ spawn 1 wdir=there run={name} path=/nowhere:{}",
        folder.display()
    );
    built
        .rankrun(&args)
        .run()
        .success()
        .prints("0 of 1 on a in there, program 0, two words, met 2\n");
    Some(())
}

for_libraries!(a_spawn_that_cannot_start_ends_the_job: mpich5 Mpich5, openmpi4 OpenMpi4);
fn a_spawn_that_cannot_start_ends_the_job(mpi: Mpi) -> Option<()> {
    let built = dynamic(1, mpi)?;
    built
        .rankrun("-n 1 @ spawn 2 run=./missing")
        .run()
        .status(127)
        .says_once(["./missing"]);
    built
        .rankrun("-n 1 @ spawn 1 host=-x")
        .run()
        .status(125)
        .says_once(["rank 0", "spawn", "-x"]);
    Some(())
}

for_libraries!(a_spawns_host_file_is_read_without_blocking_the_launcher: mpich5 Mpich5);
fn a_spawns_host_file_is_read_without_blocking_the_launcher(mpi: Mpi) -> Option<()> {
    let built = dynamic(1, mpi)?;
    let (bed, run) = (&built.bed, built.rankrun("-n 1 @ spawn 1 hostfile=hosts"));
    run.clone().run().status(125).says_once(["spawn", "hosts"]);
    bed.write("hosts", "a\n");
    let done = run.clone().run();
    done.success()
        .prints("0 of 1 on a in work, program 0, two words, met 2\n");

    // The read of a FIFO whose writer says nothing stands for a hung file system.
    bed.sh("rm hosts; mkfifo hosts").run().success();
    let run = run.start();
    let _writer = std::fs::File::create(bed.dir().join("hosts")).unwrap();
    run.signal(Signal::SIGTERM);
    run.wait().status(143);
    Some(())
}

for_libraries!(a_childs_abort_ends_its_parent: mpich5 Mpich5, openmpi5 OpenMpi5);
fn a_childs_abort_ends_its_parent(mpi: Mpi) -> Option<()> {
    dynamic(1, mpi)?
        .rankrun("-n 1 @ spawn 1 as=abort")
        .run()
        .status(7);
    Some(())
}

for_libraries!(pmi2_can_spawn: mvapich Mvapich);
fn pmi2_can_spawn(mpi: Mpi) -> Option<()> {
    let built = dynamic(1, mpi)?;
    let run = built
        .rankrun("-n 1 @ spawn 1")
        .env("MPIR_CVAR_PMI_VERSION", "2")
        .run();
    run.success()
        .prints("0 of 1 on a in work, program 0, two words, met 2\n");
    Some(())
}

for_libraries!(a_program_without_a_launcher_can_spawn: mpich5 Mpich5, mvapich Mvapich);
fn a_program_without_a_launcher_can_spawn(mpi: Mpi) -> Option<()> {
    let Built { bed, program, .. } = dynamic(1, mpi)?;
    std::os::unix::fs::symlink("rankrun", bed.bin().join("mpiexec")).unwrap();
    // The pipe stays open until the launcher, which outlives the program, has gone too.
    let run = bed.sh(&format!("{program} spawn 1 | cat")).run();
    run.success()
        .prints("0 of 1 on a in work, program 0, two words, met 2\n");
    let run = bed
        .sh(&format!("{program} spawn 1 run=./missing | cat"))
        .run();
    run.check(run.code != 0, "a failure")
        .says_once(["./missing"]);
    Some(())
}

mod multi_host {
    use super::*;

    for_spawning_libraries!(children_take_the_free_slots);
    fn children_take_the_free_slots(mpi: Mpi) -> Option<()> {
        dynamic(3, mpi)?
            .rankrun("-hosts a:1,b:2,c:1 -n 2 @ spawn 2")
            .run()
            .success()
            .lines([
                "0 of 2 on b in work, program 0, two words, met 4",
                "1 of 2 on c in work, program 0, two words, met 4",
            ]);
        Some(())
    }

    for_libraries!(children_go_to_a_named_host_and_spawn_again: mpich5 Mpich5, openmpi5 OpenMpi5);
    fn children_go_to_a_named_host_and_spawn_again(mpi: Mpi) -> Option<()> {
        dynamic(3, mpi)?
            .rankrun("-hosts a,b -n 1 @ spawn 1 host=c as=parent")
            .run()
            .success()
            .lines([
                "0 of 1 on c in work, program 0, two words, met 2",
                "0 of 1 on b in work, program 0, two words, met 2",
            ]);
        Some(())
    }

    // MPICH 4 often hangs in finalize after this exchange, under Hydra too.
    for_spawning_libraries!(a_name_is_seen_on_other_hosts);
    fn a_name_is_seen_on_other_hosts(mpi: Mpi) -> Option<()> {
        let built = dynamic(2, mpi)?;
        let run = built.rankrun("-hosts a,b @ names").run();
        run.success()
            .lines(["before: not found", "between: right", "after: not found"]);
        Some(())
    }

    for_libraries!(ranks_connect_by_name: intel Intel, openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    fn ranks_connect_by_name(mpi: Mpi) -> Option<()> {
        let built = dynamic(3, mpi)?;
        let run = built.rankrun("-hosts a,b,c @ connect").run();
        run.success().lines([
            "before: not found",
            "between: right",
            "met 2",
            "after: not found",
        ]);
        Some(())
    }

    // Intel MPI crashes when it disconnects from the workers, under its own launcher too.
    for_libraries!(mpi4py_futures_fill_the_universe: mpich5 Mpich5, mvapich Mvapich,
        openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    fn mpi4py_futures_fill_the_universe(mpi: Mpi) -> Option<()> {
        let built = Built::python(Testbed::hosts(3)?, mpi)?;
        let run = built.rankrun("-hosts a,b,c -usize 3 -n 1 @ futures").run();
        run.success().prints("2 workers made 285\n");
        Some(())
    }
}
