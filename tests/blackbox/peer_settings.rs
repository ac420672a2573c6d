//! Other launchers' rarer flags, variables and parameters: each on which a job's result depends is
//! obeyed or refused.

use rankrun_tests::{Mpi, Testbed};

#[test]
fn a_setting_that_would_change_the_result_is_refused_with_a_remedy() {
    let bed = Testbed::local();
    for (start, name, remedy) in [
        ("rankrun -gtool vtune:0", "-gtool", "in front of"),
        ("rankrun -gdba 4711", "-gdba", "--status"),
        ("rankrun -rankmap 1,0", "-rankmap", "-hosts"),
        ("rankrun --max-restarts 2", "-max-restarts", "--restarts"),
        ("rankrun --ompi-server file:uri", "-ompi-server", "--pool"),
        ("rankrun --output xml", "--output xml", "--events"),
        ("rankrun --launch-agent 'enter orted'", "agent", "--proxy"),
        ("rankrun --forward-signals SIGURG", "signals", "SIGUSR1"),
        ("rankrun --rtos exec-agent=a", "-exec-agent", "in front of"),
        ("rankrun --mca rmaps seq", "--mca rmaps", "--map-by"),
        ("PRTE_MCA_prte_fork_agent=a rankrun", "prte_fork", "front"),
        ("I_MPI_JOB_TIMEOUT_SIGNAL=10 rankrun", "SIGNAL", "SIGTERM"),
        ("PALS_PROCINFO_FILE=f rankrun", "PALS_PROCINFO", "--events"),
        ("rankrun -envexcl A true :", "-envexcl", "-genvexcl"),
    ] {
        let run = bed.sh(&format!("{start} -n 1 echo ran")).run();
        let phrases = [name, "is not supported", remedy];
        run.status(2).prints("").says_once(phrases);
    }
}

#[test]
fn a_value_that_asks_for_what_rankrun_does_is_accepted_in_silence() {
    let line = "PALS_PMI=pmix PALS_EXCLUSIVE=0 PALS_APID=7 I_MPI_JOB_TIMEOUT_SIGNAL=15 \
        I_MPI_HYDRA_BRANCH_COUNT=-1 PALS_PING_PERIOD=240 rankrun --max-restarts 0 \
        --launch-agent /opt/bin/orted --forward-signals SIGUSR1,usr2 --mca rmaps round_robin \
        --runtime-options fwd-env,recoverable=false --map-by core:inherit -n 1 echo ran";
    Testbed::local().sh(line).run().success().prints("ran\n");
}

#[test]
fn a_variable_that_is_not_obeyed_gets_one_notice() {
    let bed = Testbed::local();
    for (name, value) in [
        ("PALS_PMI", "none"),
        ("PALS_SSTARTUP", "1"),
        ("I_MPI_HYDRA_DEBUG", "on"),
    ] {
        let run = bed.rankrun(&format!("-x {name} -n 1 true"));
        let run = run.env(name, value).run();
        run.status(0).says_once([name, "has no effect"]);
    }
}

#[test]
fn variables_are_withheld_on_every_host() {
    let Some(bed) = Testbed::hosts(2) else { return };
    bed.script("show", "echo ${A1-no} ${A2-no} ${B-no}");
    for (start, shown) in [
        ("rankrun -genvexcl A1,B", "no 2 no"),
        ("rankrun -envexcl A2", "1 no 3"),
        ("rankrun --unset-env 'A*' -genv A2 4", "no 4 3"),
        ("PALS_ENVLIST=A2,B rankrun", "no 2 3"),
        ("PALS_ENVLIST=A2 rankrun -genvlist B", "no no 3"),
        ("PALS_ENVALL=0 rankrun", "no no no"),
        ("HYDRA_ENV=none rankrun -envall", "1 2 3"),
    ] {
        let line = format!("A1=1 A2=2 B=3 {start} -hosts a,b show");
        bed.sh(&line).run().success().lines([shown; 2]);
    }
}

#[test]
fn pals_variables_give_the_umask_the_search_path_and_the_programs() {
    let bed = Testbed::local();
    let run = |line: &str| bed.sh(line).run();
    let ran = run("PALS_UMASK=027 rankrun -n 1 sh -c umask");
    ran.success().prints("0027\n");
    let ran = run("PALS_UMASK=027 rankrun --umask 7 -n 1 sh -c umask");
    ran.success().prints("0007\n");
    let ran = run("PALS_UMASK=9 rankrun -n 1 true");
    ran.status(2).says_once(["PALS_UMASK", "octal"]);

    run("mkdir tools && cp /bin/echo tools/say").success();
    let ran = run("PALS_PATH=tools rankrun -n 1 say found");
    ran.success().prints("found\n");

    bed.write("programs", "-n 1 echo listed\n");
    let ran = run("export PALS_CONFIGFILE=programs; rankrun && rankrun -n 1 echo typed");
    ran.success().prints("listed\ntyped\n");
}

#[test]
fn soft_lowers_the_number_of_ranks_to_the_largest_that_it_allows() {
    let bed = Testbed::local();
    let run = |start: &str| bed.sh(&format!("{start} --oversubscribe echo ran")).run();
    for (start, ranks) in [
        ("rankrun -n 7 -soft 1,2,4,8", 4),
        ("rankrun -n 6 -soft 1:100:3", 4),
        ("rankrun -n 6 -soft 9:1:-2", 5),
        ("PALS_SOFT=2:3 rankrun -n 5", 3),
    ] {
        run(start).success().lines(vec!["ran"; ranks]);
    }
    for start in ["rankrun -n 3 -soft 4:8", "rankrun -soft 1"] {
        run(start).status(2).says_once(["-soft"]);
    }
}

#[test]
fn pals_rpc_timeout_bounds_the_start_of_a_host() {
    let bed = Testbed::local();
    bed.script("agent", "exec sleep 100");
    let run = bed.sh("PALS_RPC_TIMEOUT=0.3 rankrun -launcher-exec agent -hosts far true");
    run.run().status(125).says_once(["far", "0.3 s"]);
}

#[test]
fn runtime_options_stand_for_flags() {
    let bed = Testbed::local();
    let run = |line: &str| bed.rankrun(line).run();
    run("--runtime-options TIMEOUT=0:0:1,show-progress -n 1 sleep 100").status(124);
    run("--runtime-options error-nonzero -n 2 sh -c '[ $PMI_RANK = 0 ] && exit 3; exec sleep 100'")
        .status(3);
    run("--runtime-options donotlaunch -n 1 touch ran").success();
    assert!(!bed.dir().join("ran").exists());
    let ambiguous = run("--runtime-options stop true");
    ambiguous.status(2).says_once(["'stop'"]);
}

#[test]
fn open_mpis_parameters_ignore_or_require_an_allocation() {
    let bed = Testbed::local();
    bed.write("nodes", "x\n");
    let in_job = |flags: &str| {
        let run = bed.rankrun(&format!("{flags} --dry-run --json -n 1 true"));
        run.env("PBS_NODEFILE", "nodes").run().success().json()["ranks"][0]["host"] == "x"
    };
    assert!(in_job("--mca ras pbs --mca orte_allocation_required 1"));
    assert!(in_job("--mca ras ^slurm"));
    assert!(!in_job("--mca ras ^tm"));
    assert!(!in_job("-genv HYDRA_RMK user"));
    let outside = bed.rankrun("--mca orte_allocation_required 1 true").run();
    outside.status(2).says_once(["allocation"]);
}

#[test]
fn ranks_may_be_allowed_to_exit_without_finalize_unless_others_wait() {
    let bed = Testbed::local();
    let run = |steps: &str| {
        let flags = "--mca orte_allowed_exit_without_sync 1 --oversubscribe -n 2";
        bed.rankrun(&format!("{flags} rank {steps}")).run()
    };
    run("init").success();
    run("init 0:fence").status(1).says(["rank 1"]);
}

#[test]
fn prefix_and_intels_flags_choose_the_libraries() {
    let bed = Testbed::local();
    let show = "-n 1 sh -c 'echo ${PATH%%:*} $LD_LIBRARY_PATH $LD_PRELOAD'";
    let variables = "LD_LIBRARY_PATH=/own LD_PRELOAD=libm.so.6 I_MPI_JOB_CHECK_LIBS=libdl.so.2";
    bed.sh(&format!("{variables} rankrun --prefix /p -check {show}"))
        .run()
        .success()
        .prints("/p/bin /p/lib:/own libdl.so.2:libm.so.6\n");

    if Mpi::Intel.is_installed() {
        let run = bed.rankrun("-ilp64 -n 1 grep -q libmpi_ilp64 /proc/self/maps");
        run.mpi(Mpi::Intel).run().success();
    }
}

#[test]
fn mpis_launch_keys_reach_the_library() {
    let bed = Testbed::local();
    if let Some(program) = bed.compile(Mpi::OpenMpi5, "launch_keys.c") {
        let flags = "--initial-errhandler mpi_errors_return";
        let run = bed.rankrun(&format!("{flags} -n 1 {program}")).run();
        let has_it = run.stdout.starts_with("errors return");
        run.success().check(has_it, "the handler is set");
    }
    if let Some(program) = bed.compile(Mpi::Mpich5, "launch_keys.c") {
        let flags = "-memory-alloc-kinds mpi:alloc_mem";
        let run = bed.rankrun(&format!("{flags} -n 1 {program}")).run();
        let has_it = run.stdout.contains("mpi:alloc_mem");
        run.success().check(has_it, "the kind is supported");
    }
}
