//! GPUs for ranks, against stand-in devices and drivers.

use std::time::Duration;

use rankrun_tests::{Finished, Testbed, binaries, has_line};

use crate::pinning::quiet_host;

/// Two sockets of one CPU, with GPUs 0 and 1 on the second and 2 and 3 on the first.
pub(crate) fn write_gpu_machine(bed: &Testbed, vendor: &str) {
    let sets = |mask| {
        format!(
            "cpuset=\"{mask}\" complete_cpuset=\"{mask}\" nodeset=\"0x1\" complete_nodeset=\"0x1\""
        )
    };
    let gpu = |bus| {
        format!(
            "<object type=\"PCIDev\" pci_busid=\"0000:0{bus}:00.0\" pci_type=\"0302 [{vendor}:0001] [0000:0000] 00\"/>"
        )
    };
    let socket = |cpu, mask, buses: [u32; 2]| {
        let (sets, gpus) = (sets(mask), buses.map(gpu).concat());
        format!(
            "<object type=\"Package\" os_index=\"{cpu}\" {sets}><object type=\"PU\" os_index=\"{cpu}\" {sets}/>{gpus}</object>"
        )
    };
    let (all, sockets) = (
        sets("0x3"),
        socket(0, "0x1", [3, 4]) + &socket(1, "0x2", [1, 2]),
    );
    let node = format!("<object type=\"NUMANode\" os_index=\"0\" {all}/>");
    let machine = format!("<object type=\"Machine\" os_index=\"0\" {all}>{node}{sockets}</object>");
    bed.write(
        "gpus.xml",
        format!("<topology version=\"2.0\">\n{machine}\n</topology>\n"),
    );
}

/// Ranks print their number and `variable`. `settings` come before the command.
fn on_gpus(bed: &Testbed, settings: &str, args: &str, variable: &str) -> Finished {
    let machine = "HWLOC_COMPONENTS=xml,stop HWLOC_XMLFILE=$PWD/gpus.xml HWLOC_FSROOT=$PWD LD_LIBRARY_PATH=$PWD";
    let rank = format!("sh -c 'echo $PMI_RANK ${variable}'");
    bed.sh(&format!("{machine} {settings} rankrun {args} {rank}"))
        .run()
}

pub(crate) fn install_nvidia(bed: &Testbed) {
    write_gpu_machine(bed, "10de");
    let library = binaries().join("libnvml_stand_in.so");
    std::os::unix::fs::symlink(library, bed.dir().join("libnvidia-ml.so.1")).unwrap();
}

/// Four cards of two tiles. `tiles` are their folders in a card's sysfs folder.
fn install_intel(bed: &Testbed, tiles: &str) {
    write_gpu_machine(bed, "8086");
    let tree = format!(
        "mkdir -p dev/dri; for bus in 1 2 3 4; do touch dev/dri/renderD13$bus; \
         mkdir -p sys/bus/pci/devices/0000:0$bus:00.0/{{drm/renderD13$bus,{tiles}}}; done"
    );
    bed.sh(&tree).run().success();
}

#[test]
fn nvidia_gpus_are_the_nearest_granted_ones_or_the_job_is_refused() {
    let Some(bed) = quiet_host() else { return };
    install_nvidia(&bed);
    let run = |states: &str, grant: &str, args: &str| {
        on_gpus(
            &bed,
            &format!("NVML_STAND_IN={states} {grant}"),
            &format!("--gpus-per-rank 1 {args}"),
            "CUDA_VISIBLE_DEVICES",
        )
    };
    let well = "ok,ok,ok,ok";
    run(well, "", "-n 2 -bind-to core")
        .success()
        .lines(["0 2", "1 0"]);
    run(well, "CUDA_VISIBLE_DEVICES=2,3", "-n 2")
        .success()
        .lines(["0 2", "1 3"]);
    run(
        well,
        "CUDA_VISIBLE_DEVICES=GPU-1,GPU-3",
        "-n 2 -bind-to core",
    )
    .success()
    .lines(["0 GPU-3", "1 GPU-1"]);
    run(well, "CUDA_VISIBLE_DEVICES=3", "-n 2 --share-gpus")
        .success()
        .lines(["0 3", "1 3"]);
    let listed = "PBS_GPUFILE=granted";
    bed.sh("printf 'gpu-1-gpu10\\n%s-gpu1\\n' $(hostname) > granted")
        .run()
        .success();
    run(well, listed, "-n 1").success().prints("0 1\n");
    for (states, grant, cause) in [
        (
            "ok,prohibited",
            "",
            "GPU 1 (0000:02:00.0) is in prohibited compute mode",
        ),
        ("lost,ok", "", "GPU 0 does not answer"),
        ("denied,ok", "", "need 2 GPUs, but the host has 1"),
        (well, "CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES= has 0"),
        (
            well,
            "CUDA_VISIBLE_DEVICES=0,7",
            "names GPU 7, which is missing",
        ),
    ] {
        run(states, grant, "-n 2")
            .status(125)
            .prints("")
            .says_once([cause]);
    }
}

#[test]
fn amd_and_intel_gpus_are_those_whose_nodes_open() {
    let Some(bed) = quiet_host() else { return };
    let tree = "mkdir -p dev/dri; for bus in 1 2 3 4; do \
                mkdir -p sys/bus/pci/devices/0000:0$bus:00.0/drm/renderD13$bus; done; \
                touch dev/dri/renderD132 dev/dri/renderD134";
    bed.sh(tree).run().success();
    for (vendor, variable) in [
        ("1002", "ROCR_VISIBLE_DEVICES"),
        ("8086", "ZE_AFFINITY_MASK"),
    ] {
        write_gpu_machine(&bed, vendor);
        let run = |args| on_gpus(&bed, "", &format!("--gpus-per-rank 1 {args}"), variable);
        run("-n 2 -bind-to core").success().lines(["0 1", "1 0"]);
        run("-n 3")
            .status(125)
            .says_once(["need 3 GPUs, but the host has 2"]);
    }
}

#[test]
fn gpu_bind_gives_each_local_rank_its_part_of_the_grant() {
    let Some(bed) = quiet_host() else { return };
    install_nvidia(&bed);
    let run = |grant: &str, args: &str| {
        let settings = format!("NVML_STAND_IN=ok,ok,ok,ok {grant}");
        on_gpus(&bed, &settings, args, "CUDA_VISIBLE_DEVICES")
    };
    let uuids = "CUDA_VISIBLE_DEVICES=GPU-2,GPU-3";
    for (grant, args, expected) in [
        ("", "--gpu-bind=list:3:0-1 -n 3", "0 3;1 0,1;2 3"),
        ("", "--gpu-bind list:1:9 -n 1", "0 1"),
        (
            "",
            "--gpu-bind=per_task:2 -bind-to core -n 2",
            "0 2,3;1 0,1",
        ),
        ("", "--gpu-bind=single:2 -n 5", "0 0;1 0;2 1;3 1;4 2"),
        (uuids, "--gpu-bind=list:1:0 -n 2", "0 GPU-3;1 GPU-2"),
        (uuids, "--gpu-bind=none -n 1", "0 GPU-2,GPU-3"),
    ] {
        run(grant, args).status(0).lines(expected.split(';'));
    }
    let shown = run("", "--gpu-bind=verbose,list:2 -n 1");
    shown.status(0).says(["rank 0:", "GPU 2"]);
    let faulty = "NVML_STAND_IN=prohibited,ok";
    run(faulty, "--gpu-bind=list:1 -n 1")
        .success()
        .prints("0 1\n");
    for (grant, value, status, cause) in [
        (
            uuids,
            "list:2",
            125,
            "names GPU 2, but CUDA_VISIBLE_DEVICES=GPU-2,GPU-3 has 2",
        ),
        (faulty, "list:0", 125, "prohibited compute mode"),
        ("", "list:0.1", 125, "NVIDIA GPUs have no tiles"),
        ("", "closest", 2, "per_task:GPUS"),
        ("", "list:0::1", 2, "list:0:1,2"),
        ("", "list:0-60000", 2, "list:0:1,2"),
        ("", "single:0", 2, "single:RANKS"),
        ("", "list:0 --gpus-per-rank 1", 2, "--gpus-per-rank"),
    ] {
        let refused = run(grant, &format!("--gpu-bind={value} -n 1"));
        refused.status(status).prints("").says([cause]);
    }
}

#[test]
fn intel_tiles_are_numbered_as_the_device_hierarchy_says() {
    // The first is i915's tree, and the second xe's.
    for tiles in ["drm/card1/gt/gt{0,1}", "tile{0,1}"] {
        let Some(bed) = quiet_host() else { return };
        install_intel(&bed, tiles);
        let shown = "ZE_AFFINITY_MASK $ZE_FLAT_DEVICE_HIERARCHY";
        let run = |settings: &str, args: &str| on_gpus(&bed, settings, args, shown);
        let flat = "ZE_FLAT_DEVICE_HIERARCHY=FLAT";
        let composite = "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE";
        let (nearest, listed) = (
            "--gpus-per-rank 1 -bind-to core -n 2",
            "--gpu-bind=list:0.1:3.0 -n 2",
        );
        for (settings, args, expected) in [
            ("", nearest, "0 4 FLAT;1 0 FLAT"),
            (flat, nearest, "0 4 FLAT;1 0 FLAT"),
            (
                "ZE_AFFINITY_MASK=0,1,2,3,4,5,6,7",
                nearest,
                "0 4 FLAT;1 0 FLAT",
            ),
            (
                "ZE_AFFINITY_MASK=0.1,3.0",
                nearest,
                "0 3.0 COMPOSITE;1 0.1 COMPOSITE",
            ),
            (composite, nearest, "0 2 COMPOSITE;1 0 COMPOSITE"),
            ("", listed, "0 0.1 COMPOSITE;1 3.0 COMPOSITE"),
            (composite, listed, "0 0.1 COMPOSITE;1 3.0 COMPOSITE"),
            (flat, listed, "0 1 FLAT;1 6 FLAT"),
            (
                "ZE_AFFINITY_MASK=4,5",
                "--gpu-bind=list:0.1 -n 1",
                "0 5 FLAT",
            ),
        ] {
            run(settings, args).success().lines(expected.split(';'));
        }
        for (settings, args, cause) in [
            (
                "ZE_AFFINITY_MASK=0,8",
                nearest,
                "names GPU 8, which is missing",
            ),
            ("", "--gpu-bind=list:0.2 -n 1", "names GPU 0.2"),
            (
                "ZE_AFFINITY_MASK=4",
                "--gpu-bind=list:0.1 -n 1",
                "names GPU 0.1",
            ),
        ] {
            run(settings, args)
                .status(125)
                .prints("")
                .says_once([cause]);
        }
    }
}

#[test]
fn a_described_intel_card_has_the_tiles_of_its_model() {
    let bed = Testbed::local();
    write_gpu_machine(&bed, "8086");
    bed.write(
        "gpus.xml",
        bed.read("gpus.xml").replace("8086:0001", "8086:0bd6"),
    );
    let args = "--topology gpus.xml --json --gpus-per-rank 4 -bind-to core -n 2 x";
    let ranks = &bed.rankrun(args).run().success().json()["ranks"];
    assert_eq!(ranks[0]["gpus"], serde_json::json!([4, 5, 6, 7]));
    assert_eq!(ranks[1]["gpus"], serde_json::json!([0, 1, 2, 3]));
}

#[test]
fn each_partition_of_an_amd_gpu_counts_in_the_order_of_its_kfd_node() {
    let Some(bed) = quiet_host() else { return };
    write_gpu_machine(&bed, "1002");
    let nodes = "sys/class/kfd/kfd/topology/nodes";
    bed.write(
        format!("{nodes}/0/properties"),
        "cpu_cores_count 2\nlocation_id 0\ndrm_render_minor 0\n",
    );
    // Eight partitions on bus 3, by CPU 0, and then eight on bus 1. The job cannot open the first.
    for node in 1..=16 {
        let location = (if node <= 8 { 3 } else { 1 }) << 8 | ((node - 1) % 8);
        let minor = 127 + node;
        let properties = format!(
            "location_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id {node}\n"
        );
        bed.write(format!("{nodes}/{node}/properties"), properties);
        if node > 1 {
            bed.write(format!("dev/dri/renderD{minor}"), "");
        }
    }
    let run = |grant: &str| {
        let args = "--gpus-per-rank 1 -bind-to core -n 2";
        on_gpus(&bed, grant, args, "ROCR_VISIBLE_DEVICES")
    };
    run("").success().lines(["0 0", "1 7"]);
    run("ROCR_VISIBLE_DEVICES=14,6")
        .success()
        .lines(["0 6", "1 14"]);
    run("ROCR_VISIBLE_DEVICES=GPU-0000000000000010,1")
        .success()
        .lines(["0 1", "1 GPU-0000000000000010"]);
    run("ROCR_VISIBLE_DEVICES=0,15")
        .status(125)
        .says_once(["names GPU 15", "shows 15"]);
}

#[test]
fn torques_physical_indices_are_renumbered_inside_a_device_cgroup() {
    let Some(bed) = quiet_host() else { return };
    install_nvidia(&bed);
    bed.write("granted", "a-gpu2\na-gpu3\n");
    let run = |states: &str, list: &str| {
        let settings = format!("PBS_GPUFILE=granted NVML_STAND_IN={states} {list}");
        on_gpus(
            &bed,
            &settings,
            "--gpus-per-rank 2 -n 1",
            "CUDA_VISIBLE_DEVICES",
        )
    };
    for list in ["", "CUDA_VISIBLE_DEVICES=2,3"] {
        run("denied,denied,ok,ok", list).success().prints("0 0,1\n");
        run("ok,ok,ok,ok", list).success().prints("0 2,3\n");
        run("denied,denied,ok", list)
            .status(125)
            .says_once(["names GPU 3, which is missing"]);
        // As many GPUs as were granted, but those of another job.
        run("ok,ok", list)
            .status(125)
            .says_once(["names GPU 2, which is missing"]);
    }
    run("denied,denied,ok,ok", "CUDA_VISIBLE_DEVICES=1,0")
        .success()
        .prints("0 1,0\n");
}

#[test]
fn a_hung_driver_is_named_with_its_host_and_the_pool_lives_on() {
    let bed = Testbed::local();
    install_nvidia(&bed);
    let script = "rankrun --gpus-per-rank 1 -n 1 echo ran; echo first $?; \
                  rankrun --timeout 20 --gpus-per-rank 1 -n 1 echo ran; echo second $?; \
                  rankrun -n 1 echo plain; rankrun --check";
    let run = bed
        .rankrun("--pool -launcher fork -hosts n1:2 -- bash -c")
        .arg(script)
        .env("NVML_STAND_IN", "hung")
        .env("LD_LIBRARY_PATH", bed.dir())
        .timeout(Duration::from_secs(120))
        .run();
    let cause = ["n1", "the NVIDIA driver did not answer within 30 s"];
    let results = "first 125\nsecond 125\nplain\n";
    run.status(0)
        .check(run.stdout.starts_with(results), results);
    has_line(&run.stderr, &cause);
    has_line(&run.stdout, &cause);
}

#[test]
fn a_time_limit_does_not_wait_for_a_hung_driver() {
    let bed = Testbed::local();
    install_nvidia(&bed);
    let args = "--timeout 1 --gpus-per-rank 1 -n 1";
    let run = on_gpus(&bed, "NVML_STAND_IN=hung", args, "CUDA_VISIBLE_DEVICES");
    run.status(124).prints("");
    run.check(!run.stderr.contains("driver"), "an end before the probe's");
}

#[test]
fn a_frameworks_ranks_see_every_gpu_with_their_own_at_their_local_rank() {
    let Some(bed) = quiet_host() else { return };
    install_nvidia(&bed);
    let run = |settings: &str, args: &str| {
        let settings = format!("NVML_STAND_IN=ok,ok,ok,ok {settings}");
        let variables = "CUDA_VISIBLE_DEVICES $JAX_LOCAL_DEVICE_IDS";
        on_gpus(
            &bed,
            &settings,
            &format!("-n 2 -bind-to core {args}"),
            variables,
        )
    };
    let both = |list: &str| [0, 1].map(|rank| format!("{rank} {list}"));
    for (settings, args, list) in [
        ("", "--torch", "2,0,1,3"),
        ("", "--jax", "2,0,1,3"),
        ("", "--torch --gpus-per-rank 2", "2,0,3,1"),
        ("", "--torch --gpu-bind list:3:1", "3,1,0,2"),
        ("CUDA_VISIBLE_DEVICES=0,1,3", "--torch", "3,0,1"),
        ("CUDA_VISIBLE_DEVICES=1", "--torch", "1"),
        // A job that did not ask for GPUs runs without them.
        ("CUDA_VISIBLE_DEVICES=-1", "--torch", "-1"),
    ] {
        run(settings, args).success().lines(both(list));
    }
    run("", "--jax --gpus-per-rank 2")
        .success()
        .lines(["0 2,0,3,1 0,2", "1 2,0,3,1 1,3"]);
    run("CUDA_VISIBLE_DEVICES=1", "--jax")
        .success()
        .lines(both("1 0"));
    run("CUDA_VISIBLE_DEVICES=-1", "--torch --gpus-per-rank 1").status(125);
}
