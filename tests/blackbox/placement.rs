//! Host lists, allocations and placement, through the command.
//!
//! `a2 b3` stands for two consecutive ranks on `a`, then three on `b`. `-launcher fork` serves every
//! host on this machine, so no name is ever looked up or contacted.

use rankrun_tests::{Run, Testbed};

fn plan<'bed>(bed: &'bed Testbed, flags: &str) -> Run<'bed> {
    bed.rankrun(&format!("-launcher fork --dry-run --json {flags} true"))
}

#[track_caller]
fn placed(run: Run) -> String {
    let json = run.run().status(0).json();
    let ranks = json["ranks"].as_array().expect("a list of ranks");
    assert!(
        ranks
            .iter()
            .zip(0..)
            .all(|(rank, number)| rank["rank"] == number)
    );
    let runs = ranks.chunk_by(|a, b| a["host"] == b["host"]);
    let runs = runs.map(|run| format!("{}{}", run[0]["host"].as_str().expect("a host"), run.len()));
    runs.collect::<Vec<_>>().join(" ")
}

#[test]
fn every_dialects_host_and_count_flags_place_alike() {
    let bed = Testbed::local();
    bed.write("counted", "a:2\nb slots=3\n");
    bed.write("bare", "a\nb\nc\n");
    for (spellings, flags, expected) in [
        (
            "-f -hostfile --hostfile -machinefile -machine",
            "counted",
            "a2 b3",
        ),
        (
            "-host -hosts -hostlist -H --host",
            "a:2,b:3 -n 8",
            "a2 b3 a2 b1",
        ),
        ("-n -np --np --n -c", "8 -f bare", "a3 b3 c2"),
        (
            "-ppn --ppn -perhost -grr -N -npernode",
            "1 -machinefile counted -n 4",
            "a1 b1 a1 b1",
        ),
        ("-rr --bynode", "-f bare -n 5", "a1 b1 c1 a1 b1"),
        ("--pernode", "-f counted", "a1 b1"),
        ("-machinefile", "bare", "a1 b1 c1"),
        (
            "-nolocal -skip-launch-node",
            "-hosts localhost,b -n 2",
            "b2",
        ),
        ("--exclude", "a,c -f bare -n 2", "b2"),
        ("-n3 -np3 -n=3 --np=3", "-hosts a", "a3"),
    ] {
        for spelling in spellings.split(' ') {
            assert_eq!(
                placed(plan(&bed, &format!("{spelling} {flags}"))),
                expected,
                "{spelling}"
            );
        }
    }
}

#[test]
fn programs_share_the_first_ones_host_file_but_not_its_host_flag() {
    let bed = Testbed::local();
    bed.write("hosts", "a:2\nb:3\n");
    for (flags, expected) in [
        ("-f hosts -n 1 true : -n 3", "a2 b2"),
        ("-f hosts -host c -n 1 true : -n 3", "c1 a2 b1"),
        ("-host b -n 2 true : -host a -n 1", "b2 a1"),
        ("-hosts c -n 1 true : -f hosts", "c1 a2 b3"),
    ] {
        assert_eq!(placed(plan(&bed, flags)), expected, "{flags}");
    }
}

#[test]
fn a_bare_name_in_a_host_file_gets_a_rank_for_each_usable_core() {
    let bed = Testbed::local();
    bed.write("hosts", "a\nb\n");
    let here = plan(&bed, "").run().success().json();
    let cores = here["ranks"].as_array().expect("a list of ranks").len();
    assert_eq!(placed(plan(&bed, "-f hosts")), format!("a{cores} b{cores}"));
}

#[test]
fn hosts_come_from_flags_then_variables_then_the_scheduler() {
    let bed = Testbed::local();
    let (file, nodes) = (bed.write("file", "v:2\n"), bed.write("nodes", "s\n"));
    for name in ["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PALS_HOSTFILE"] {
        let run = |flags| plan(&bed, flags).env("PBS_NODEFILE", &nodes);
        assert_eq!(placed(run("")), "s1");
        assert_eq!(placed(run("").env(name, &file)), "v2");
        assert_eq!(placed(run("-hosts f").env(name, &file)), "f1");
    }
}

#[test]
fn count_variables_are_obeyed_unless_a_flag_is_given() {
    let bed = Testbed::local();
    for (name, flags, expected) in [
        ("PALS_NRANKS", "", "a2 b1"),
        ("PALS_NRANKS", "-n 2", "a1 b1"),
        ("PALS_PPN", "", "a3 b3"),
        ("I_MPI_PERHOST", "", "a3 b3"),
        ("I_MPI_PERHOST", "-ppn 2", "a2 b2"),
        ("I_MPI_PERHOST", "-genv I_MPI_PERHOST 1", "a1 b1"),
    ] {
        let run = plan(&bed, &format!("-hosts a,b {flags}")).env(name, "3");
        assert_eq!(placed(run), expected, "{name} {flags}");
    }
}

#[test]
fn a_pbs_nodefile_places_evenly_with_or_without_its_unique_copy() {
    let bed = Testbed::local();
    let per_rank = ["a\n", "b\n", "c\n"].map(|line| line.repeat(24)).concat();
    bed.write("unique", "a\nb\nc\n");
    for (nodefile, flags, expected) in [
        ("a\nb\n", "", "a1 b1"),
        ("a\nb\n", "-n 48", "a24 b24"),
        ("101\n102\n", "-n 8", "1014 1024"),
        ("a\nb\nc\n", "-n 36 -hostfile unique", "a12 b12 c12"),
        (&per_rank, "-n 36", "a24 b12"),
        (&per_rank, "-n 36 -hostfile unique", "a12 b12 c12"),
        (&per_rank, "-ppn 1 -n 2", "a1 b1"),
        ("a.batch.test\na.batch.test\n", "-hosts a", "a.batch.test2"),
    ] {
        let run = plan(&bed, flags).env("PBS_NODEFILE", bed.write("nodes", nodefile));
        assert_eq!(placed(run.env("NCPUS", "24")), expected, "{flags}");
    }
}

#[test]
fn slurm_grid_engine_and_lsf_allocations_are_read() {
    let bed = Testbed::local();
    let slurm = plan(&bed, "").env("SLURM_JOB_NODELIST", "x,n-[08-10,12],r1-07");
    assert_eq!(
        placed(slurm.env("SLURM_TASKS_PER_NODE", "2(x4),1,3")),
        "x2 n-082 n-092 n-102 n-121 r1-073"
    );
    let file = bed.write(
        "pe",
        "a.test 2 q@a.test UNDEFINED\nb.test 3 q@b.test UNDEFINED\n",
    );
    assert_eq!(
        placed(plan(&bed, "").env("PE_HOSTFILE", file)),
        "a.test2 b.test3"
    );
    assert_eq!(
        placed(plan(&bed, "").env("LSB_MCPU_HOSTS", "a 2 b 3 ")),
        "a2 b3"
    );
}

#[test]
fn a_host_outside_the_allocation_runs_with_one_warning() {
    let bed = Testbed::local();
    let run = |flags| {
        let flags = format!("-launcher fork -hosts a,x1,x2 {flags} true");
        bed.rankrun(&flags).env("LSB_MCPU_HOSTS", "a 1").run()
    };
    run("").status(0).says_once(["x[1-2]", "allocation"]);
    run("--dry-run")
        .status(0)
        .says_once(["x[1-2]", "allocation"]);
    run("-rmk user").success();
}

#[test]
fn leaving_out_a_host_that_the_job_lacks_gets_a_notice() {
    let bed = Testbed::local();
    let run = |names| plan(&bed, &format!("-hosts a.test,b,c --exclude {names}")).run();
    run("a,b.test").success();
    run("a,zz")
        .status(0)
        .says_once(["--exclude zz matches no host"]);
}

#[test]
fn an_unreadable_nodefile_matters_only_to_a_job_without_hosts() {
    let bed = Testbed::local();
    let run = |flags| plan(&bed, flags).env("PBS_NODEFILE", "gone");
    run("").run().status(2).says_once(["PBS_NODEFILE", "gone"]);
    assert_eq!(placed(run("-hosts a")), "a1");
}

#[test]
fn bad_hosts_get_one_message_and_status_2() {
    let bed = Testbed::local();
    bed.write("etc-hosts", "a\n127.0.0.1 a\n");
    bed.write("empty", "# nothing\n");
    for (flags, phrases) in [
        ("-f etc-hosts", &["etc-hosts", "line 2", "host slots=4"][..]),
        ("-f empty", &["empty", "no host"]),
        ("-f missing", &["missing", "No such file"]),
        ("-hosts ''", &["no host"]),
        ("-hosts -oProxyCommand=x", &["not a host name"]),
        ("-hosts n[1-1000000000]", &["limit"]),
        ("-hosts a --exclude a", &["no host is left"]),
        ("-hosts n[1-99] -ppn 1000000", &["limit"]),
        ("-hosts a -f empty", &["--hosts", "--hostfile"]),
    ] {
        let run = bed
            .rankrun(&format!("-launcher fork {flags} echo started"))
            .run();
        run.status(2).prints("").says_once(phrases);
    }
}

#[test]
fn the_rank_map_and_the_dry_run_agree_with_the_real_job() {
    let bed = Testbed::local();
    let job = "-launcher fork -hosts a,b,c -rr -n 1 touch ran : -n 4 printenv PMI_RANK";
    let table = bed.rankrun(&format!("--dry-run {job}")).run();
    let rows: Vec<Vec<_>> = table
        .success()
        .stdout
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    assert_eq!(
        rows[1..5],
        [
            ["a", "1", "0", "touch"],
            ["a", "1", "3", "printenv"],
            ["b", "2", "1,4", "printenv"],
            ["c", "1", "2", "printenv"]
        ]
    );
    assert!(!bed.dir().join("ran").exists());
    bed.rankrun(&format!("-print-rank-map -prepend-pattern %h= {job}"))
        .run()
        .status(0)
        .lines(["(a:0,3)", "(b:1,4)", "(c:2)", "a=3", "b=1", "b=4", "c=2"]);
}
