//! Mapping, ranking and binding, beside the maps of Open MPI's launchers.
//!
//! `a0-1` stands for a rank on `a` that is bound to CPUs 0 and 1, and `a` for an unbound one.

use std::os::unix::fs::symlink;

use rankrun_tests::{Finished, MemoryCap, Mpi, Testbed};

/// Two sockets of two NUMA nodes of two cores. Core k holds CPUs 2k and 2k+1.
const PLAN: &str = "--json --topology 'package:2 numa:2 l3:1 core:2 pu:2'";

/// A bed in which `$FOUR`, `$FIVE` and `$HYDRA` run rankrun as the `mpirun` of those launchers.
fn bed() -> Testbed {
    let bed = Testbed::local();
    symlink("rankrun", bed.bin().join("mpirun")).unwrap();
    let install = "for sibling in orted ompi_info hydra_pmi_proxy; do
        mkdir -p $sibling/bin $sibling/etc; touch $sibling/bin/$sibling
        cp /bin/false $sibling/bin/mpirun
    done";
    bed.sh(install).run().success();
    bed.write("counted", "a slots=2\nb slots=2\n");
    bed.write("bare", "a\nb\n");
    bed.write("rf", "rank 0=b slot=1\nrank 1=a slot=3\n");
    bed
}

fn run(bed: &Testbed, script: &str) -> Finished {
    let (links, dir) = (bed.bin(), bed.dir());
    let before = |peer| {
        format!(
            "env PATH={}:{}/{peer}/bin mpirun",
            links.display(),
            dir.display()
        )
    };
    bed.sh(script)
        .env("FOUR", before("orted"))
        .env("FIVE", before("ompi_info"))
        .env("HYDRA", before("hydra_pmi_proxy"))
        .run()
}

pub(crate) fn places(run: &Finished) -> String {
    let place = |rank: &serde_json::Value| {
        let cpus = match rank["cpus"].as_array().map_or(&[][..], Vec::as_slice) {
            [] => String::new(),
            [only] => only.to_string(),
            all @ [first, .., last] => {
                assert_eq!(
                    last.as_u64(),
                    first.as_u64().map(|cpu| cpu + all.len() as u64 - 1)
                );
                format!("{first}-{last}")
            }
        };
        format!("{}{cpus}", rank["host"].as_str().unwrap())
    };
    let json = run.status(0).json();
    Vec::from_iter(json["ranks"].as_array().unwrap().iter().map(place)).join(" ")
}

/// Each case has a command that must give no notice, and the ranks' places.
#[track_caller]
fn expect(bed: &Testbed, cases: &[(&str, &str)]) {
    for (command, expected) in cases {
        let run = run(bed, &format!("{command} {PLAN} x"));
        assert_eq!(places(run.success()), *expected, "{command}");
    }
}

/// `SPAN` across hosts is a documented difference. Other bindings than cores add nothing here.
#[test]
fn ranks_go_to_the_hosts_that_open_mpi_4_and_5_agree_on() {
    let lines = include_str!("../../pinning/tests/open_mpi_maps.txt").lines();
    let lines = lines.filter(|line| line.contains(",b:") && !line.contains("span"));
    let case = |line: &'static str| {
        let (flags, agreed) = line.strip_suffix(" | = | -")?.split_once(" | ")?;
        let command = format!("rankrun {}", flags.strip_prefix("A ")?);
        flags
            .ends_with("--bind-to core")
            .then_some((command, agreed))
    };
    let cases = Vec::from_iter(lines.filter_map(case));
    assert!(cases.len() > 50);
    expect(
        &bed(),
        &Vec::from_iter(cases.iter().map(|(command, agreed)| (&**command, *agreed))),
    );
}

#[test]
fn rank_by_numbers_each_programs_ranks_and_moves_none() {
    let bed = bed();
    let unbound = "rankrun --bind-to none -H a:2,b:2";
    for (flags, expected) in [
        ("--map-by node --rank-by slot -n 4", "a a b b"),
        ("--map-by slot --rank-by node -n 2", "a a"),
        ("--rank-by node -n 7", "a b a b a b a"),
    ] {
        expect(&bed, &[(&format!("{unbound} {flags}"), expected)]);
    }
    let two =
        format!("rankrun {PLAN} --bind-to none -hosts a:3,b:3 --rank-by node -n 2 x : -n 4 x");
    assert_eq!(places(&run(&bed, &two)), "a a a b b b");
    let by_file = run(
        &bed,
        &format!("rankrun {PLAN} --rankfile rf --rank-by slot x"),
    );
    assert_eq!(
        places(by_file.says_once(["--rank-by slot has no effect"])),
        "b2-3 a6-7"
    );
}

#[test]
fn map_by_seq_places_one_rank_for_each_line() {
    let bed = bed();
    bed.write("order", "b\na\na\nb slots=9\n");
    expect(
        &bed,
        &[
            ("rankrun -hostfile counted --map-by seq -n 2", "a b"),
            ("rankrun -hostfile bare --map-by seq", "a b"),
            (
                "rankrun -hostfile order --map-by seq --bind-to core -n 5",
                "b0-1 a0-1 a2-3 b2-3 b4-5",
            ),
            (
                "rankrun -hostfile counted --map-by seq:file=order -n 2",
                "b a",
            ),
        ],
    );
}

#[test]
fn the_replaced_launcher_decides_a_binding_on_which_launchers_differ() {
    let (bed, by_numa) = (bed(), "-H a:8 --map-by ppr:6:node --bind-to numa");
    expect(
        &bed,
        &[
            (
                &format!("$FOUR {by_numa}"),
                "a0-3 a4-7 a8-11 a12-15 a0-3 a4-7",
            ),
            (
                &format!("$FIVE {by_numa}"),
                "a0-3 a0-3 a4-7 a4-7 a8-11 a8-11",
            ),
            (
                &format!("rankrun {by_numa}"),
                "a0-3 a0-3 a4-7 a4-7 a8-11 a12-15",
            ),
            ("$FOUR -H a --bind-to core -n 3", "a0-1 a4-5 a8-9"),
            ("$FOUR -H a --bind-to core -n 2", "a0-1 a2-3"),
            ("$FIVE -H a --bind-to core -n 3", "a0-1 a2-3 a4-5"),
            ("$HYDRA -H a --bind-to socket -n 3", "a0-7 a8-15 a0-7"),
            // The default binding is rankrun's own.
            ("$FOUR -H a -n 2", "a0-7 a8-15"),
        ],
    );
}

#[test]
fn a_dry_run_names_the_launcher_whose_binding_it_follows() {
    let bed = bed();
    let flags = "--topology 'package:2 core:2 pu:1' -n 4 --bind-to core x";
    let origin = "--bind-to core as in Open MPI 4";
    let text = run(&bed, &format!("$FOUR {flags}"));
    text.check(
        text.stdout.contains(&format!("bound by {origin}\n")),
        origin,
    );
    assert_eq!(
        run(&bed, &format!("$FOUR --json {flags}")).json()["binding"],
        origin
    );
    assert_eq!(
        run(&bed, &format!("rankrun --json {flags}")).json()["binding"],
        "--bind-to core"
    );
}

#[test]
fn open_mpis_mapping_parameters_are_obeyed() {
    let bed = bed();
    bed.write("comments", "# no hosts\n");
    for (flags, expected) in [
        ("orte_set_default_slots 2 -f bare", "a0-7 a8-15 b0-7 b8-15"),
        ("orte_set_default_slots 2 -f bare -n 2", "a0-7 a8-15"),
        ("orte_set_default_slots 2 -H a,b", "a b"),
        (
            "orte_set_default_slots sockets -f bare",
            "a0-7 a8-15 b0-7 b8-15",
        ),
        (
            "prte_set_default_slots numas -f bare --exclude b",
            "a0-3 a4-7 a8-11 a12-15",
        ),
        (
            "orte_set_default_slots 1 -H a --cpu-set 0,1 -ppn allcores",
            "a0-1 a2-3",
        ),
        ("orte_default_dash_host b,a", "b a"),
        (
            "orte_default_hostfile comments --mca orte_default_dash_host b",
            "b",
        ),
        (
            "rmaps_base_ranking_policy node -f counted",
            "a0-7 b0-7 a8-15 b8-15",
        ),
        ("rmaps_base_bynode 1 -f counted -n 2", "a b"),
        ("rmaps_base_bynode 1 --byslot -f counted -n 2", "a0-7 a8-15"),
        ("rmaps_base_bycore 1 -H a:2", "a0-1 a2-3"),
        ("rmaps_base_pernode 1 -f counted", "a b"),
        ("rmaps_base_n_pernode 2 -H a --map-by numa", "a0-3 a4-7"),
        ("rmaps_base_n_pernode 0 -H a", "a"),
        ("rmaps_ppr_n_persocket 1 -H a", "a0-7 a8-15"),
        ("rmaps_ppr_pattern 1:numa -H a", "a0-3 a4-7 a8-11 a12-15"),
        ("rmaps_base_cpus_per_proc 2 -H a:2", "a0-3 a4-7"),
        ("rmaps_base_no_schedule_local 1 -H localhost,b", "b"),
        ("orte_rankfile rf", "b2-3 a6-7"),
        ("orte_rankfile rf --mca rmaps_rank_file_physical 1", "b1 a3"),
        ("hwloc_base_bind_to_core 1 -H a", "a0-1"),
        ("hwloc_base_bind_to_socket 1 -H a", "a0-7"),
        ("hwloc_base_slot_list 3 -H a", "a6-7"),
    ] {
        expect(&bed, &[(&format!("rankrun --mca {flags}"), expected)]);
    }
    let here = "rankrun --topology 'package:2 numa:1 core:1 pu:1' -n 2 --mca orte_default_hostfile";
    for file in ["comments", "none"] {
        let plan = run(
            &bed,
            &format!("{here} {file} --mca hwloc_base_mem_alloc_policy local_only x"),
        );
        plan.success().check(
            plan.stdout.contains("CPU 1; memory on node 1"),
            "local memory",
        );
    }
}

#[test]
fn a_parameter_files_default_gives_way_without_a_notice() {
    let bed = bed();
    let file = "orted/etc/openmpi-mca-params.conf";
    bed.write(
        file,
        "rmaps_base_mapping_policy = ppr:2:node:PE=2\nhwloc_base_binding_policy = core\n",
    );
    expect(
        &bed,
        &[
            ("$FOUR -H a", "a0-3 a4-7"),
            ("$FOUR --rankfile rf", "b2-3 a6-7"),
            ("$FOUR -H a -ppn 1", "a0-3"),
            ("I_MPI_PERHOST=1 $FOUR -H a", "a0-3"),
            ("$FOUR -H a --bind-to none", "a a"),
            ("$FOUR -H a --bind-to socket", "a0-7 a8-15"),
            ("$FOUR -H a --cpu-bind list:3:5", "a3 a5"),
            ("I_MPI_PIN_PROCESSOR_LIST=3,5 $FOUR -H a", "a3 a5"),
        ],
    );
    bed.write(file, "orte_default_hostfile = counted\n");
    expect(
        &bed,
        &[("$FOUR -n 1", "a"), ("LSB_MCPU_HOSTS='c 1' $FOUR", "c")],
    );
}

#[test]
fn a_rank_file_reads_alike_however_it_was_saved() {
    let bed = bed();
    for end in ["\r", "\r\n", "\n\u{feff}"] {
        bed.write(
            "rf",
            ["# two ranks", "rank 0=b slot=1", "rank 1=a slot=3", ""].join(end),
        );
        expect(&bed, &[("rankrun --rankfile rf", "b2-3 a6-7")]);
    }
    let renamed = r#"name=$(printf 'r\377'); mv rf "$name"; rankrun --rankfile "$name""#;
    expect(&bed, &[(renamed, "b2-3 a6-7")]);
    let utf16 = "\u{feff}rank 0=b slot=1\r\n".encode_utf16();
    bed.write("rf", Vec::from_iter(utf16.flat_map(u16::to_le_bytes)));
    expect(&bed, &[("rankrun --rankfile rf", "b2-3")]);
}

#[test]
fn usize_system_gives_a_pmi_library_the_jobs_slots() {
    let bed = Testbed::local();
    let Some(program) = bed.compile(Mpi::Mpich5, "library.c") else {
        return;
    };
    let run = bed.rankrun(&format!("-usize SYSTEM -hosts localhost:5 -n 1 {program}"));
    let run = run.mpi(Mpi::Mpich5).run();
    run.success()
        .check(run.stdout.ends_with("universe 5\n"), "a universe of 5");
}

#[test]
fn map_by_dist_fills_the_numa_node_nearest_to_the_device_first() {
    let bed = bed();
    // Two sockets of two NUMA nodes of two cores. The devices are on nodes 3 and 1.
    let object = |kind: &str, index: u32, cpus: u32, nodes: u32, inside: &str| {
        format!(
            r#"<object type="{kind}" os_index="{index}" cpuset="{cpus:#x}" complete_cpuset="{cpus:#x}" nodeset="{nodes:#x}" complete_nodeset="{nodes:#x}">{inside}</object>"#
        )
    };
    let node = |node: u32| {
        let (cpus, nodes) = (3 << (2 * node), 1 << node);
        let mut inside = object("NUMANode", node, cpus, nodes, "");
        for cpu in [2 * node, 2 * node + 1] {
            let thread = object("PU", cpu, 1 << cpu, nodes, "");
            inside += &object("Core", cpu, 1 << cpu, nodes, &thread);
        }
        inside += match node {
            1 => r#"<object type="OSDev" name="lo" osdev_type="2"/>"#,
            3 => r#"<object type="OSDev" name="mlx5_0" osdev_type="3"/>"#,
            _ => "",
        };
        object("Group", node, cpus, nodes, &inside)
    };
    let socket = |at: u32| {
        let nodes = node(2 * at) + &node(2 * at + 1);
        object("Package", at, 15 << (4 * at), 3 << (2 * at), &nodes)
    };
    let machine = object("Machine", 0, 255, 15, &(socket(0) + &socket(1)));
    bed.write(
        "m.xml",
        format!("<topology version=\"2.0\">\n{machine}</topology>"),
    );

    let plan = |flags| {
        run(
            &bed,
            &format!("rankrun --json --topology m.xml -H a -n 5 {flags} x"),
        )
    };
    for (flags, expected) in [
        ("--map-by dist", "a6-7 a6-7 a4-5 a4-5 a0-1"),
        ("--map-by dist:auto,span --bind-to core", "a6 a7 a4 a5 a0"),
        (
            "--map-by dist:PE=1 --mca rmaps_dist_device lo",
            "a2 a3 a0 a1 a4",
        ),
    ] {
        assert_eq!(places(plan(flags).success()), expected, "{flags}");
    }
    let absent = plan("--map-by dist:PE=1 --mca rmaps_dist_device absent0");
    absent.says_once(["absent0", "mapped by slot"]);
    assert_eq!(places(&absent), "a0 a1 a2 a3 a4");
}

/// At 1 KB a rank, each of these needs 1 GB.
#[test]
fn a_dry_run_of_a_million_ranks_fits_in_little_memory() {
    let Some(cap) = MemoryCap::new(128) else {
        return;
    };
    let (bed, machine) = (bed(), "--topology 'package:2 core:50 pu:1'");
    for (flags, last) in [
        (format!("{machine} -hosts n[1-10000]"), "rank 99: CPU 99"),
        (
            format!("{machine} -hosts n[1-10000] --json"),
            r#""rank":999999"#,
        ),
        (
            "--dry-run -launcher fork -hosts n[1-20] -rr".into(),
            "are not known",
        ),
    ] {
        let script = format!("{}; rankrun {flags} -n 1000000 x | tail -n 2", cap.enter());
        let run = run(&bed, &script);
        run.success().check(run.stdout.contains(last), last);
    }
}
