//! Programs with their own placement and binding, settings in a host file, and the binding of
//! spawned ranks. Places are written as in `mapping`.

use rankrun_tests::{Finished, Mpi, Testbed};

use crate::gpus::{install_nvidia, write_gpu_machine};
use crate::libraries::{Built, for_libraries};
use crate::mapping::places;
use crate::pinning::{MASK, quiet_host};

const EIGHT_CORES: &str = "package:2 numa:1 core:4 pu:1";

fn plan(bed: &Testbed, machine: &str, args: &str) -> Finished {
    bed.rankrun(&format!("--json --topology '{machine}' {args}"))
        .run()
}

#[track_caller]
fn expect(machine: &str, cases: &[(&str, &str)]) {
    let bed = Testbed::local();
    for (args, expected) in cases {
        assert_eq!(
            places(plan(&bed, machine, args).success()),
            *expected,
            "{args}"
        );
    }
}

/// Each host's number of ranks of each program, as `n1=4+2`.
fn counts(run: &Finished) -> Vec<String> {
    let mut hosts = std::collections::BTreeMap::<String, [u32; 2]>::new();
    for rank in run.success().json()["ranks"].as_array().unwrap() {
        let host = hosts.entry(rank["host"].as_str().unwrap().into());
        host.or_default()[rank["app"].as_u64().unwrap() as usize] += 1;
    }
    let show = |(host, [first, second]): (String, [u32; 2])| format!("{host}={first}+{second}");
    hosts.into_iter().map(show).collect()
}

/// The counts are those of published `aprun` lines for NEMO with XIOS, and for E3SM.
#[test]
fn climate_models_get_hosts_of_their_own_for_each_program() {
    let bed = Testbed::local();
    let nemo = "-hosts n[1-5] -n 5 -N 5 ./xios_server.exe : -n 96 -N 24 ./opa";
    let nemo = counts(&plan(&bed, "package:2 core:12 pu:2", nemo));
    assert_eq!(nemo, ["n1=5+0", "n2=0+24", "n3=0+24", "n4=0+24", "n5=0+24"]);

    let e3sm = "-hosts n[001-117] -n 680 -N 8 -d 2 acme.exe : -n 128 -N 4 -d 4 acme.exe";
    let run = plan(&bed, "package:2 core:8 pu:1", e3sm);
    let wanted = (1..=117).map(|n| format!("n{n:03}={}", if n <= 85 { "8+0" } else { "0+4" }));
    assert_eq!(counts(&run), Vec::from_iter(wanted));
    let places = places(&run);
    assert!(places.starts_with("n0010-1 n0012-3 ") && places.ends_with(" n1178-11 n11712-15"));
}

#[test]
fn each_program_is_placed_by_its_own_flags() {
    expect(
        EIGHT_CORES,
        &[
            (
                "-hosts a,b --bind-to none -n 2 -ppn 1 x : -n 4 -ppn 2 y",
                "a b a a b b",
            ),
            (
                "-hosts a,b,c --bind-to none -n 1 -ppn 1 x : -n 6 -ppn 2 y",
                "a b b c c a a",
            ),
            (
                "-hosts a,b --bind-to none -ppn 1 x : -ppn 2 y : z",
                "a b a a b b a b",
            ),
            (
                "-hosts a:3,b:3 --bind-to none -n 2 --map-by slot x : --map-by node y",
                "a a a b b b",
            ),
            (
                "-hosts a:4,b:4 --bind-to none -n 2 --map-by slot x : -n 4 --map-by node y",
                "a a a b a b",
            ),
            (
                "-hosts a --map-by ppr:1:socket:PE=1 x : --map-by ppr:1:socket:PE=3 y",
                "a0 a4 a1-3 a5-7",
            ),
            (
                "-hosts a -ppn 1 --map-by node --bind-to core x : --map-by ppr:2:socket y",
                "a2 a0 a1 a4 a5",
            ),
        ],
    );
}

#[test]
fn programs_on_one_host_never_overlap() {
    expect(
        EIGHT_CORES,
        &[
            (
                "-H a -n 2 --map-by ppr:2:node:PE=2 x : -H a -n 1 --map-by ppr:1:node:PE=2 y",
                "a0-1 a2-3 a4-5",
            ),
            ("-hosts a -n 2 -d 1 x : -n 2 -d 3 y", "a0 a1 a2-4 a5-7"),
            (
                "-hosts a -n 2 --bind-to core x : -n 2 --bind-to none y",
                "a0 a1 a2-7 a2-7",
            ),
            (
                "-hosts a -n 2 --bind-to core x : -n 2 --cpu-bind list:0:2 y",
                "a1 a3 a0 a2",
            ),
            (
                "-hosts a -n 1 --bind-to socket x : -n 1 --bind-to numa y",
                "a0-3 a4-7",
            ),
            (
                "-hosts a --map-by ppr:1:socket x : --map-by ppr:3:socket y",
                "a0 a4 a1-3 a1-3 a1-3 a5-7 a5-7 a5-7",
            ),
            (
                "-hosts a -n 1 -d 4 --cpu-bind core x : -n 1 -d 2 y : -n 1 --cpu-bind none z",
                "a0-3 a4-5 a6-7",
            ),
        ],
    );
    // Only single hardware threads let these fit.
    expect(
        "core:4 pu:2",
        &[(
            "-hosts a -n 2 -d 1 x : -n 1 --bind-to core:3 y",
            "a6 a7 a0-5",
        )],
    );
}

#[test]
fn programs_that_cannot_fit_get_one_line() {
    let bed = Testbed::local();
    let line = "-hosts a -n 2 -d 1 x : -n 2 -d 4 y";
    let short = ["on a, 4 ranks want 10 hardware threads in all but share 8 usable cores"];
    plan(&bed, EIGHT_CORES, line).status(0).says_once(short);
    plan(&bed, EIGHT_CORES, &format!("--oversubscribe {line}")).success();
    let unbound = "-hosts a -n 9 --bind-to none x : -n 1 --bind-to core y";
    plan(&bed, EIGHT_CORES, unbound)
        .status(0)
        .says_once(["10 ranks want 10 cores in all"]);
    let lists = "-hosts a -n 1 --cpu-bind list:0 x : -n 1 --cpu-bind list:0-1 y";
    let shared = ["2 ranks share", "--cpu-bind list:0 : --cpu-bind list:0-1"];
    plan(&bed, EIGHT_CORES, lists).status(0).says_once(shared);
}

#[test]
fn flags_that_agree_hold_for_the_whole_job() {
    let bed = Testbed::local();
    expect(
        EIGHT_CORES,
        &[(
            "-hosts a,b -ppn 2 -d 2 -n 1 x : -ppn 2 -n 2 y",
            "a0-1 a2-3 b0-1",
        )],
    );
    let later = plan(&bed, EIGHT_CORES, "-hosts a -n 1 x : -n 1 -d 2 y");
    later.says_once(["--depth=2 holds for every program"]);
    assert_eq!(places(&later), "a0-1 a2-3");

    bed.write(
        "programs",
        "--cpu-bind core -d 2\n-n 1 -d 1 x\n-n 1 y\n-n 1 -d 3 z\n",
    );
    let file = plan(&bed, EIGHT_CORES, "-hosts a -configfile programs");
    assert_eq!(places(file.success()), "a0 a1-2 a3-5");
}

#[test]
fn programs_get_different_gpus_or_the_job_is_refused() {
    let bed = Testbed::local();
    write_gpu_machine(&bed, "10de");
    let gpus = |args: &str| {
        let json = plan(&bed, "gpus.xml", &format!("--oversubscribe {args}"))
            .success()
            .json();
        let ranks = json["ranks"].as_array().unwrap().iter();
        String::from_iter(ranks.map(|rank| rank["gpus"].to_string()))
    };
    assert_eq!(
        gpus("-n 1 --gpus-per-rank 0 x : -n 2 --gpus-per-rank 2 y"),
        "[][0,1][2,3]"
    );
    assert_eq!(
        gpus("-n 2 --gpus-per-rank 1 x : -n 1 --gpu-bind list:0,2 y"),
        "[1][3][0,2]"
    );
    let shared = "-n 2 --gpus-per-rank 1 --share-gpus x : -n 1 --gpu-bind per_task:3 y";
    assert_eq!(gpus(shared), "[3][3][0,1,2]");
    plan(
        &bed,
        "gpus.xml",
        "-n 2 --gpus-per-rank 1 x : -n 1 --gpus-per-rank 3 y",
    )
    .status(125)
    .says_once(["need 5 GPUs, but the host has 4"]);
}

#[test]
fn real_ranks_get_their_programs_masks_and_the_report_names_each_binding() {
    let Some(bed) = quiet_host() else { return };
    let line = format!("-n 1 --bind-to hwthread {MASK} : -n 1 --cpu-bind verbose,list:0 {MASK}");
    let run = bed.rankrun(&line).run();
    run.status(0).lines(["0 1", "1 0"]);
    run.says(["bound by --bind-to hwthread : --cpu-bind verbose,list:0"]);
}

#[test]
fn a_pool_gives_a_launch_the_slots_of_all_its_programs() {
    let Some(bed) = quiet_host() else { return };
    let script =
        "rankrun -prepend-pattern '%h ' -n 1 -d 1 sh -c 'echo first; touch up; rank await=go' \
            : -n 1 --bind-to none true &
        rank await=up
        rankrun -prepend-pattern '%h ' -n 1 -ppn 1 echo second : -n 1 -ppn 2 echo third
        touch go; wait";
    let pool = bed.rankrun("--pool -launcher fork -hosts p:2,q:2,r:2 -- sh -c");
    pool.arg(script)
        .run()
        .status(0)
        .lines(["p first", "q second", "r third"]);
}

/// The places are those that Hydra gives.
#[test]
fn a_hosts_own_binding_beats_the_flag() {
    let bed = Testbed::local();
    bed.write("hosts", "a:2 binding=user:3,1\nb:2\nc:2 binding=core\n");
    for (flags, expected) in [
        ("-bind-to socket", "a3 a1 b0-3 b4-7 c0 c1"),
        ("-bind-to socket -map-by socket", "a3 a1 b0-3 b4-7 c0 c4"),
    ] {
        let run = plan(&bed, EIGHT_CORES, &format!("-f hosts {flags} x"));
        assert_eq!(places(run.success()), expected);
    }
    for (lines, cause) in [
        ("a binding=cores:x", "line 1: 'cores:x' is not a binding"),
        (
            "a binding=core\na binding=numa",
            "binding=core and with binding=numa",
        ),
        ("a ifhn=-x", "'-x' is not a host name"),
    ] {
        bed.write("bad", lines);
        bed.rankrun("-f bad true")
            .run()
            .status(2)
            .says_once([cause]);
    }
    let Some(bed) = quiet_host() else { return };
    bed.write("hosts", "a:2 binding=user:1,0\n");
    bed.rankrun(&format!("-f hosts {MASK}"))
        .run()
        .success()
        .lines(["0 1", "1 0"]);
}

for_libraries!(ifhn_chooses_the_network_of_mpi: mpich5 Mpich5);
fn ifhn_chooses_the_network_of_mpi(mpi: Mpi) -> Option<()> {
    let built = Built::new(Testbed::hosts(2)?, mpi, "hello.c")?;
    let bed = &built.bed;
    bed.connect(["a", "b"], "mpi0");
    for (host, number) in [("a", 1), ("b", 2)] {
        let second_network =
            format!("ip address add 10.88.0.{number}/24 dev mpi0 && ip link set mpi0 up");
        bed.sh(&second_network).on(host).run().success();
    }
    // The kernel may report the carrier up to a second later, and until then UCX ignores the interface.
    for host in ["a", "b"] {
        let wait = "until ip link show mpi0 | grep -q 'state UP'; do sleep .02; done";
        bed.sh(wait).on(host).run().success();
    }
    bed.write("hosts", "a:1 ifhn=10.88.0.1\nb:1 ifhn=mpi0\n");
    built.rankrun("-f hosts @").run().status(0);
    let connections = bed.sh("ip tcp_metrics | grep -c '^10.88.0.2 '").run();
    connections.prints("1\n");

    bed.write("hosts", "a:1 ifhn=10.88.0.2\nb:1\n");
    let refused = built.rankrun("-f hosts echo started").run();
    refused
        .status(125)
        .prints("")
        .says_once(["ifhn=10.88.0.2", "no interface"]);

    bed.write("hosts", "a:1 ifhn=ib0\n");
    let refused = built.rankrun("-f hosts echo started").run();
    refused.status(125).says_once(["ifhn=ib0", "lo, mpi0"]);
    Some(())
}

/// A bed in which `./show` prints its CPUs and GPUs, and then runs `dynamic.c`.
fn spawner(mpi: Mpi) -> Option<Built> {
    let built = Built::new(quiet_host()?, mpi, "dynamic.c")?;
    let show = format!(
        "#!/bin/sh
        echo $1 $(grep Cpus_allowed_list /proc/self/status | cut -f2) $CUDA_VISIBLE_DEVICES
        unset HWLOC_COMPONENTS HWLOC_XMLFILE HWLOC_FSROOT LD_LIBRARY_PATH
        exec {} \"$@\" > /dev/null",
        built.program
    );
    built.bed.write("show", show);
    built.bed.sh("chmod +x show").run().success();
    Some(built)
}

for_libraries!(spawned_ranks_avoid_their_parents: mpich5 Mpich5, openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn spawned_ranks_avoid_their_parents(mpi: Mpi) -> Option<()> {
    let built = spawner(mpi)?;
    install_nvidia(&built.bed);
    let dir = built.bed.dir();
    built
        .rankrun("-n 1 --bind-to hwthread --gpus-per-rank 2 ./show spawn 1 run=./show")
        .env("HWLOC_COMPONENTS", "xml,stop")
        .env("HWLOC_XMLFILE", dir.join("gpus.xml"))
        .env("HWLOC_THISSYSTEM", "1")
        .env("LD_LIBRARY_PATH", &dir)
        .env("NVML_STAND_IN", "ok,ok,ok,ok")
        .run()
        .success()
        .lines(["spawn 0 2,3", "child 1 0,1"]);
    Some(())
}

for_libraries!(spawned_ranks_stay_in_their_launchs_slots: mpich5 Mpich5, openmpi4 OpenMpi4);
fn spawned_ranks_stay_in_their_launchs_slots(mpi: Mpi) -> Option<()> {
    let built = spawner(mpi)?;
    let script = "rankrun -n 1 sh -c 'touch up; rank await=go' & rank await=up
        rankrun -prepend-pattern '%h ' -n 1 ./show spawn 2 run=./show; touch go; wait";
    let pool = built.rankrun("--pool -launcher fork -hosts a:2,q:2 -- sh -c");
    pool.arg(script)
        .run()
        .status(0)
        .says_once([
            "2 ranks share 1 usable core",
            "the slots that the job holds",
        ])
        .lines(["a spawn 1", "a child 1", "a child 1"]);
    Some(())
}
