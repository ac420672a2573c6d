//! How the pinning flags and variables meet each other and the hosts, on a described machine.
//!
//! `a[0,1]` stands for a rank on `a` that is bound to CPUs 0 and 1, and `anull` for an unbound one.

use rankrun_tests::{Finished, Testbed};

/// Two sockets of two cores. Core k holds CPUs 2k and 2k+1.
const MACHINE: &str = "--json --topology 'package:2 core:2 pu:2' -hosts a,b";

fn bed() -> Testbed {
    let bed = Testbed::local();
    bed.write(
        "rf",
        "\u{feff}rank 1=+n0 slot=1:0-1\r\nrank 0=b slot=1 # first\r\n",
    );
    bed.write("job", "-env I_MPI_PIN_PROCESSOR_LIST 3\n-n 1 x\n-n 1 x\n");
    bed
}

fn plan(bed: &Testbed, variables: &str, args: &str) -> Finished {
    bed.sh(&format!("{variables} rankrun {MACHINE} {args}"))
        .run()
}

/// Each case has variables, arguments, the ranks' places, and part of the one notice, if any.
fn expect(cases: &[(&str, &str, &str, &str)]) {
    let bed = bed();
    for &(variables, args, places, notice) in cases {
        let run = plan(&bed, variables, args);
        let json = run.status(0).json();
        let place = |rank: &serde_json::Value| {
            format!("{}{}", rank["host"].as_str().unwrap(), rank["cpus"])
        };
        let found = Vec::from_iter(json["ranks"].as_array().unwrap().iter().map(place));
        assert_eq!(found.join(" "), places, "{variables} {args}");
        match notice {
            "" => run.success(),
            _ => run.says_once([notice]),
        };
    }
}

const BY_FILE: &str = "b[2,3] a[4,5,6,7]";

#[test]
fn pinning_flags_place_ranks_on_hosts() {
    expect(&[
        ("", "--rankfile rf x", BY_FILE, ""),
        (
            "",
            "--map-by ppr:1:socket:PE=1 x",
            "a[0,1] a[4,5] b[0,1] b[4,5]",
            "",
        ),
        (
            "",
            "-n 4 --map-by node --bind-to core x",
            "a[0,1] b[0,1] a[2,3] b[2,3]",
            "",
        ),
        (
            "",
            "--exclude b -perhost allcores x",
            "a[0,1] a[2,3] a[4,5] a[6,7]",
            "",
        ),
        (
            "",
            "--exclude b -perhost all x",
            "a[0] a[1] a[2] a[3] a[4] a[5] a[6] a[7]",
            "",
        ),
        (
            "",
            "-n 1 -host localhost,c --map-by core:NOLOCAL x",
            "c[0,1]",
            "",
        ),
        (
            "",
            "--map-by ppr:1:socket:PE=2 --bind-to none x",
            "anull anull bnull bnull",
            "PE=2 has no effect",
        ),
    ]);
}

#[test]
fn whatever_would_move_a_rank_of_a_rank_file_is_refused() {
    let bed = bed();
    for (flags, cause) in [
        ("--map-by ppr:1:socket", "places every rank"),
        ("--map-by ppr:1:node", "places every rank"),
        ("--map-by node", "places every rank"),
        ("-ppn 1", "places every rank"),
        ("--exclude b", "places ranks on b"),
        ("-n 3", "places rank 2"),
        ("-n 2 x :", "places rank 2"),
    ] {
        let run = plan(&bed, "", &format!("--rankfile rf {flags} x"));
        run.status(2).says_once([cause]);
    }
    expect(&[
        ("", "--rankfile rf --bind-to core x", BY_FILE, ""),
        (
            "",
            "--rankfile rf --bind-to socket x",
            BY_FILE,
            "socket has no effect",
        ),
        (
            "",
            "--rankfile rf --bind-to none x",
            "bnull anull",
            "slots in --rankfile rf",
        ),
    ]);
}

#[test]
fn a_flag_beats_a_variable_and_the_loser_is_named() {
    let unbound = "OMPI_MCA_hwloc_base_binding_policy=none";
    let mapping = "OMPI_MCA_rmaps_base_mapping_policy=ppr:2:node:PE=2";
    let halves = "a[0,1,2,3] b[0,1,2,3]";
    expect(&[
        (unbound, "--rankfile rf x", BY_FILE, unbound),
        (unbound, "--map-by socket:PE=2 x", halves, unbound),
        (unbound, "--cpus-per-proc 2 x", halves, unbound),
        (unbound, "--map-by socket x", "anull bnull", unbound),
        (mapping, "--rankfile rf x", BY_FILE, mapping),
        (mapping, "-ppn 1 x", halves, "-ppn decides"),
        (mapping, "-n 1 --cpus-per-proc 1 x", "a[0,1]", "PE=2 in"),
        (
            "PALS_CPU_BIND=none",
            "-d 2 x",
            "a[0,2] b[0,2]",
            "PALS_CPU_BIND",
        ),
        (
            "HYDRA_BINDING=core",
            "--map-by ppr:1:node --cpu-bind socket x",
            halves,
            "HYDRA_BINDING",
        ),
        (
            "I_MPI_PERHOST=2",
            "--map-by ppr:1:node x",
            "anull bnull",
            "I_MPI_PERHOST",
        ),
        (
            "PALS_PPN=1",
            "--exclude b --map-by ppr:1:socket:PE=1 x",
            "a[0,1] a[4,5]",
            "PALS_PPN",
        ),
        ("PALS_PPN=2", "--rankfile rf x", BY_FILE, "PALS_PPN"),
    ]);
}

#[test]
fn a_programs_variable_binds_only_if_all_programs_agree() {
    let part = |cpu| format!("-n 1 -env I_MPI_PIN_PROCESSOR_LIST {cpu} -env OTHER {cpu} x");
    let parts = |first, second| format!("{} : {}", part(first), part(second));
    expect(&[
        ("", &parts(3, 3), "a[3] b[3]", ""),
        (
            "",
            &parts(3, 5),
            "anull bnull",
            "-env I_MPI_PIN_PROCESSOR_LIST has no effect",
        ),
        ("", "-configfile job", "a[3] b[3]", ""),
        ("", "-env OMP_NUM_THREADS 2 x : x", "anull bnull", ""),
        (
            "I_MPI_PIN_DOMAIN=omp OMP_NUM_THREADS=2",
            "-env OMP_NUM_THREADS 4 x : x",
            "a[0,1] b[0,1]",
            "-env OMP_NUM_THREADS",
        ),
    ]);
}

#[test]
fn open_mpis_parameters_are_obeyed_like_its_flags() {
    expect(&[
        ("OMPI_MCA_hwloc_base_cpu_set=1", "-n 1 x", "a[2,3]", ""),
        (
            "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus=true",
            "-n 1 --map-by slot:PE=1 x",
            "a[0]",
            "",
        ),
        (
            "",
            "--mca rmaps_base_oversubscribe 1 --cpu-set 0 -ppn 2 -n 2 -bind-to core x",
            "a[0,1] a[0,1]",
            "",
        ),
    ]);
}
