//! The PMIx server that Open MPI gets: when it starts, what it admits, and what it leaves behind.

use rankrun_tests::{Mpi, Process, Running, Signal, Testbed, cache, eventually, require};

use crate::libraries::{Built, for_libraries};

fn open_mpi(hosts: usize, mpi: Mpi) -> Option<Built> {
    Built::new(Testbed::hosts(hosts)?, mpi, "library.c")
}

fn servers(run: &Running<'_>) -> Vec<Process> {
    let mut processes = run.processes();
    processes.retain(|process| process.command.contains("--rankrun-pmix"));
    processes
}

/// Two ranks that have finished `MPI_Init`, with their temporary files in the working directory.
fn hold(built: &Built) -> Running<'_> {
    std::fs::create_dir_all(built.bed.dir().join("tmp")).unwrap();
    let run = built
        .rankrun("-n 2 @ hold")
        .env("TMPDIR", built.bed.dir().join("tmp"))
        .start();
    run.wait_for("ready", 1);
    run
}

fn files(bed: &Testbed) -> String {
    bed.sh("find /dev/shm tmp -mindepth 1")
        .run()
        .success()
        .stdout
        .clone()
}

#[test]
fn other_programs_start_no_server() {
    let bed = Testbed::local();
    let run = bed.rankrun("-n 2 rank init fence say=ready hang").start();
    run.wait_for("ready", 2);
    assert!(servers(&run).is_empty());
    run.signal(Signal::SIGTERM);
    run.wait().status(143);
}

#[test]
fn a_rank_that_loads_libpmix_starts_a_server_whose_death_matters_only_once_it_connects() {
    let bed = Testbed::local();
    let knock = "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI41##*:}
        echo $PMIX_NAMESPACE >&3; cat <&3";
    for (then, status) in [("true", 0), (knock, 125)] {
        bed.script(
            "held",
            &format!("until rm go 2>/dev/null; do sleep .02; done; {then}"),
        );
        let run = bed
            .rankrun("-genv LD_PRELOAD libpmix.so.2 -n 1 held")
            .start();
        run.wait_until("a server runs", || !servers(&run).is_empty());
        servers(&run)[0].signal(Signal::SIGKILL);
        run.wait_until("the server is gone", || servers(&run).is_empty());
        bed.write("go", "");
        run.wait().status(status);
    }
}

for_libraries!(no_file_outlives_any_single_kill: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn no_file_outlives_any_single_kill(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    // The launcher, the keeper, the proxy, and a rank.
    for victim in 0..4 {
        let run = hold(&built);
        assert!(files(&built.bed).contains("_segment."));
        let mut processes = run.processes();
        processes.retain(|p| p.command.contains(&built.program));
        processes.retain(|p| p.is("rankrun") || p.command.starts_with(&built.program));
        processes.sort_by_key(|process| (!process.is("rankrun"), process.pid));
        processes[victim].signal(Signal::SIGKILL);
        assert_ne!(run.wait().code, 0);
        assert_eq!(files(&built.bed), "", "after killing process {victim}");
    }
    Some(())
}

for_libraries!(a_server_that_dies_ends_the_job_and_leaves_no_file: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn a_server_that_dies_ends_the_job_and_leaves_no_file(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    let run = hold(&built);
    assert!(files(&built.bed).contains("_segment."));
    servers(&run)[0].signal(Signal::SIGKILL);
    let finished = run.wait();
    finished.check(finished.code != 0, "a failure");
    assert_eq!(files(&built.bed), "");
    Some(())
}

/// Kills all of a job's processes, none of which gets to run in between.
fn kill_all(run: Running<'_>) {
    let mut processes = run.processes();
    processes.retain(|p| p.is("rankrun") || p.command.starts_with("./"));
    processes.iter().for_each(|p| p.signal(Signal::SIGSTOP));
    eventually("all have stopped", || {
        processes.iter().all(Process::is_stopped)
    });
    // Children go first: the death of a keeper wakes its proxy.
    let depth = |process: &Process| {
        std::iter::successors(Process::find(process.parent), |p| Process::find(p.parent)).count()
    };
    processes.sort_by_cached_key(|process| std::cmp::Reverse(depth(process)));
    processes.iter().for_each(|p| p.signal(Signal::SIGKILL));
    run.wait();
}

#[test]
fn the_next_launch_removes_the_files_of_its_users_killed_jobs_and_no_others() {
    let Some(built) = open_mpi(1, Mpi::OpenMpi4) else {
        return;
    };
    let (bed, next) = (&built.bed, "rankrun -n 1 true");
    let run = hold(&built);
    let live = files(bed);
    assert!(live.contains("_segment.") && live.contains("tmp/rankrun-"));
    bed.sh(next).run().success();
    let in_container = format!("unshare --pid --fork --mount-proc {next}");
    bed.sh(&in_container).run().success();
    assert_eq!(files(bed), live);

    kill_all(run);
    bed.sh("chown -R 65534 /dev/shm/*").run().success();
    bed.sh(next).run().success();
    assert_eq!(files(bed), live);

    bed.sh("chown -R 0 /dev/shm/*").run().success();
    bed.sh(next).run().success();
    assert_eq!(files(bed), "");
}

#[test]
fn tmpdir_may_be_long_and_no_utf_8_and_dev_shm_read_only() {
    let Some(built) = open_mpi(1, Mpi::OpenMpi4) else {
        return;
    };
    let script = format!(
        r"export TMPDIR=$PWD/tmp/$(printf 'long\377%0200d'); mkdir -p $TMPDIR
        mount -o remount,ro /dev/shm && rankrun -usize 1 -n 1 {} && rmdir $TMPDIR",
        built.program
    );
    let run = built.bed.sh(&script).run();
    run.success()
        .prints("0 of 1 on a with 1, program 0, universe 1\n");
}

for_libraries!(ranks_get_the_keys_that_a_host_must_provide: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn ranks_get_the_keys_that_a_host_must_provide(mpi: Mpi) -> Option<()> {
    let built = Built::new(Testbed::hosts(1)?, mpi, "pmix_keys.c")?;
    let args = "--oversubscribe -bind-to core -n 1 @ first : -n 1 @ spawn";
    let done = built.rankrun(args).run();
    done.success();
    let (program, directory) = (&built.program, built.bed.dir());
    for line in [
        "0 pmix.parent missing",
        "0 pmix.spawned false",
        "0 pmix.lprocs 2 items",
        "0 pmix.node.size 2",
        "0 pmix.lpeers 0,1",
        "0 pmix.lldr 0",
        "0 pmix.num.nodes 1",
        "0 pmix.pdir exists",
        "0 pmix.reinc 0",
        "0 pmix.pkgrank 0",
        "0 pmix.rm.name rankrun",
        &format!("0 pmix.wdir {}", directory.display()),
        &format!("0 pmix.app.argv {program} first"),
        &format!("1 pmix.app.argv {program} spawn"),
        "1 pmix.apprank 0",
        "child pmix.parent other.1",
        "child pmix.spawned true",
        "child pmix.lprocs 3 items",
    ] {
        done.check(done.stdout.lines().any(|printed| printed == line), line);
    }
    Some(())
}

#[test]
fn a_bound_rank_with_no_network_device_in_its_topology_prints_no_pmix_error() {
    let Some(built) = open_mpi(1, Mpi::OpenMpi5) else {
        return;
    };
    // Open MPI looks for the nearest device when libfabric offers it several.
    let run = built.rankrun("--oversubscribe -bind-to core -n 2 @");
    let run = run.env("OMPI_MCA_opal_common_ofi_provider_include", "tcp");
    let done = run.env("HWLOC_COMPONENTS", "-pci,-linux:io").run();
    done.success()
        .check(done.stderr.is_empty(), "nothing on stderr");
}

#[test]
fn a_launch_by_a_rank_has_its_own_directory_for_shared_memory_and_a_users_is_kept() {
    let (bed, name) = (Testbed::local(), "OMPI_MCA_btl_vader_backing_directory");
    let nested =
        format!("rankrun -n 1 sh -c 'printenv {name}; rankrun -n 1 printenv {name}' | uniq");
    let done = bed.sh(&nested).run();
    done.success()
        .check(done.stdout.lines().count() == 2, "two directories");
    bed.sh(&nested)
        .env(name, "/mine")
        .run()
        .success()
        .prints("/mine\n");
}

for_libraries!(the_namespace_is_in_no_argument_or_file_name: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn the_namespace_is_in_no_argument_or_file_name(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    built.bed.script(
        "tell",
        "echo \"${PMIX_NAMESPACE%@*}\" >secret.$PMI_RANK; exec \"$@\"",
    );
    std::fs::create_dir(built.bed.dir().join("tmp")).unwrap();
    let run = built
        .rankrun("-n 2 tell @ hold")
        .env("TMPDIR", built.bed.dir().join("tmp"));
    let run = run.env("RANKRUN_LOG", "trace").start();
    run.wait_for("ready", 1);
    let secret = built.bed.read("secret.0");
    assert_eq!(secret.trim().len(), 32);
    let commands: String = run
        .processes()
        .into_iter()
        .map(|process| process.command)
        .collect();
    for public in [commands, files(&built.bed), run.stderr()] {
        assert!(!public.contains(secret.trim()), "{public}");
    }
    run.signal(Signal::SIGKILL);
    run.wait();
    Some(())
}

#[test]
fn only_the_jobs_user_with_the_namespace_starts_a_server() {
    let Some(bed) = Testbed::hosts(1) else { return };
    let knock = "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI41##*:} || exit
        (printf '%-5000s' \"${1-$PMIX_NAMESPACE}\" >&3; cat <&3) 2>/dev/null; echo closed";
    bed.script("knock", knock);
    // A connection that is taken ends the job, because the library is missing.
    let run = |args| {
        bed.rankrun(args)
            .env("RANKRUN_LIBPMIX", "/missing.so")
            .run()
    };
    run("-n 1 knock").status(125);
    run("-n 1 knock something-else")
        .success()
        .prints("closed\n");
    let stranger = "-n 1 setpriv --reuid=65534 --regid=65534 --clear-groups knock";
    run(stranger).success().prints("closed\n");
}

for_libraries!(a_rank_may_run_two_programs_in_turn: mpich5 Mpich5, openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn a_rank_may_run_two_programs_in_turn(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    let run = built.rankrun("-usize 2 -n 2 sh -c '@ && @'").run();
    let place = |rank| format!("{rank} of 2 on a with 2, program 0, universe 2");
    run.success().lines([0, 0, 1, 1].map(place));
    Some(())
}

for_libraries!(without_libpmix_the_job_fails_loudly: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn without_libpmix_the_job_fails_loudly(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    for (library, cause) in [
        ("/missing.so", "No such file"),
        ("libm.so.6", "not libpmix"),
    ] {
        let run = built
            .rankrun("-n 2 @")
            .env("RANKRUN_LIBPMIX", library)
            .run();
        run.status(125)
            .prints("")
            .says_once([library, cause, "RANKRUN_LIBPMIX"]);
    }
    Some(())
}

for_libraries!(without_loopback_only_open_mpi_fails: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn without_loopback_only_open_mpi_fails(mpi: Mpi) -> Option<()> {
    let Built { bed, program, .. } = open_mpi(1, mpi)?;
    bed.sh("unshare --net rankrun -n 2 rank init fence finalize")
        .run()
        .success();
    let run = bed
        .sh(&format!("unshare --net rankrun -n 2 {program}"))
        .run();
    let cause = if mpi == Mpi::OpenMpi4 {
        "Unreachable"
    } else {
        "loopback"
    };
    run.check(run.code != 0, "a failure")
        .prints("")
        .says([cause]);
    Some(())
}

#[test]
fn open_mpis_own_messages_reach_the_user() {
    let Some(built) = open_mpi(1, Mpi::OpenMpi5) else {
        return;
    };
    let run = built.rankrun("-l -n 1 @ abort 3").run();
    run.status(3).says(["[0] MPI_ABORT was invoked on rank 0"]);
}

for_libraries!(hosts_may_share_a_machine: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn hosts_may_share_a_machine(mpi: Mpi) -> Option<()> {
    let built = open_mpi(1, mpi)?;
    let run = built.rankrun("-launcher fork -hosts x:2,y:2 @").run();
    run.success()
        .lines((0..4).map(|rank| format!("{rank} of 4 on a with 2, program 0, universe 4")));
    built.bed.sh("ls -A /dev/shm").run().success().prints("");
    Some(())
}

#[test]
fn bound_ranks_know_their_locality() {
    let Some(built) = open_mpi(1, Mpi::OpenMpi4) else {
        return;
    };
    let run = built.rankrun("--oversubscribe -bind-to core -n 2 @");
    let run = run.env("OMPI_MCA_hwloc_base_report_bindings", "1").run();
    run.status(0)
        .says(["MCW rank 0 bound to", "MCW rank 1 bound to"]);
}

#[test]
fn mpich_reads_one_topology_that_is_no_file() {
    let bed = Testbed::local();
    bed.script(
        "look",
        "rank init get=PMI_hwloc_xmlfile finalize | xargs grep -c '<topology'",
    );
    bed.rankrun("-n 2 look").run().success().prints("1\n1\n");
}

mod multi_host {
    use super::*;

    #[test]
    fn libpmix_6_serves_sessions_and_spawn() {
        let library = cache().join("pmix6/lib/libpmix.so.2");
        let Some(built) =
            require(library.exists(), "libpmix 6").and_then(|()| open_mpi(2, Mpi::OpenMpi5))
        else {
            return;
        };
        let preload = format!("-hosts a,b env LD_PRELOAD={}", library.display());
        let run = built.rankrun(&format!("{preload} @ session")).run();
        run.success().lines(["0 has the sum 1", "1 has the sum 1"]);

        let dynamic = built.bed.compile(Mpi::OpenMpi5, "dynamic.c").unwrap();
        let run = built.rankrun(&format!("-hosts a,b {dynamic} spawn 1"));
        let run = run.env("LD_PRELOAD", library).run();
        run.success()
            .prints("0 of 1 on a in work, program 0, two words, met 3\n");
    }

    for_libraries!(data_is_fetched_on_demand: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    fn data_is_fetched_on_demand(mpi: Mpi) -> Option<()> {
        let built = open_mpi(3, mpi)?;
        let run = built
            .rankrun("-hosts a,b,c @")
            .env("OMPI_MCA_pmix_base_collect_data", "0");
        let run = run.env("OMPI_MCA_pmix_base_async_modex", "1").run();
        let place = |(rank, host)| format!("{rank} of 3 on {host} with 1, program 0, universe 3");
        run.success()
            .lines(["a", "b", "c"].into_iter().enumerate().map(place));
        Some(())
    }
}

#[test]
fn ranks_of_two_mpi_families_are_told_apart() {
    let bed = Testbed::local();
    let Some(hello) = bed.compile(Mpi::OpenMpi4, "hello.c") else {
        return;
    };
    let done = bed
        .rankrun(&format!("-n 1 {hello} : -n 1 rank init fence"))
        .run();
    done.status(1)
        .says(["rank 0 has loaded Open MPI and rank 1"]);
}
