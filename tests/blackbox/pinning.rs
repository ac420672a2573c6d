//! Real masks, under `taskset`, in a cpuset and in containers; and GPUs, on stand-ins.

use std::fs;
use std::path::Path;

use rankrun_tests::{Finished, Testbed, binaries, docker_image, require};

/// Each rank prints its number and its mask.
const MASK: &str = "sh -c 'echo $PMI_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)'";

fn with_two_cpus() -> Option<Testbed> {
    let bed = Testbed::local();
    let mask = bed.sh("taskset -c 0,1 nproc").run();
    require(mask.stdout == "2\n", "CPUs 0 and 1").map(|()| bed)
}

#[test]
fn ranks_run_on_the_listed_cpus_and_the_report_shows_them() {
    let Some(bed) = with_two_cpus() else { return };
    let run = bed
        .rankrun(&format!("-n 2 -bind-to user:1,0 --report-bindings {MASK}"))
        .run();
    run.status(0).lines(["0 1", "1 0"]);
    run.says([
        "bound by --bind-to user:1,0",
        "rank 0: CPU 1",
        "rank 1: CPU 0",
    ]);
}

#[test]
fn an_affinity_mask_is_never_left_and_doubling_up_is_told_once() {
    let Some(bed) = with_two_cpus() else { return };
    let under_mask = |args: &str| bed.sh(&format!("taskset -c 1 rankrun {args}")).run();
    let doubled = under_mask(&format!("-n 2 -bind-to core {MASK}"));
    doubled.status(0).lines(["0 1", "1 1"]);
    doubled.says_once(["2 ranks share 1 usable core", "affinity mask"]);
    under_mask(MASK).success().prints("0 1\n");
    let yields = "-n 2 --oversubscribe -genv I_MPI_THREAD_YIELD 3 \
                  sh -c 'echo $OMPI_MCA_mpi_yield_when_idle $I_MPI_THREAD_YIELD'";
    under_mask(yields).success().prints("1 3\n1 3\n");
    let outside = under_mask("-n 1 -bind-to user:0 echo ran");
    outside
        .status(125)
        .prints("")
        .says_once(["names CPU 0", "usable CPUs are 1"]);
}

#[test]
fn the_memory_policy_is_in_force_from_the_start() {
    let first_policy = "-n 1 -membind interleave awk 'NR == 1 { print $2 }' /proc/self/numa_maps";
    if require(
        Path::new("/proc/self/numa_maps").exists(),
        "a kernel with NUMA",
    )
    .is_some()
    {
        let run = Testbed::local().rankrun(first_policy).run();
        run.success().check(
            run.stdout.starts_with("interleave:"),
            "an interleaved mapping",
        );
    }
}

#[test]
fn a_real_cpuset_is_named_as_the_limiter() {
    let Some(bed) = with_two_cpus() else { return };
    let v1 = Path::new("/sys/fs/cgroup/cpuset");
    let top = if v1.exists() {
        v1
    } else {
        Path::new("/sys/fs/cgroup")
    };
    let cgroup = top.join(format!("rankrun-{}", std::process::id()));
    if require(
        fs::create_dir(&cgroup).is_ok(),
        "a writable cgroup hierarchy",
    )
    .is_none()
    {
        return;
    }
    let set = |file, value| fs::write(cgroup.join(file), value).is_ok();
    let run = require(
        set("cpuset.cpus", "1") && set("cpuset.mems", "0"),
        "the cpuset controller",
    )
    .map(|()| {
        let enter = format!("echo $$ > {}/cgroup.procs", cgroup.display());
        bed.sh(&format!("{enter}; exec rankrun -n 2 -bind-to core {MASK}"))
            .run()
    });
    fs::remove_dir(&cgroup).unwrap();
    let name = cgroup.file_name().unwrap().to_str().unwrap();
    if let Some(run) = run {
        run.status(0).lines(["0 1", "1 1"]);
        run.says_once(["2 ranks share 1 usable core", "the cpuset of cgroup", name]);
    }
}

#[test]
fn a_containers_cpuset_and_quota_are_obeyed() {
    let (Some(bed), Some(image)) = (with_two_cpus(), docker_image()) else {
        return;
    };
    let volume = format!("--volume={}/rankrun:/rankrun:ro", binaries().display());
    let inside = |limit: &str, args: &str| {
        bed.sh(&format!(
            "docker run --rm --network=none {volume} {limit} {image} /rankrun {args}"
        ))
        .run()
    };
    let doubled = inside("--cpuset-cpus=1", &format!("-n 2 -bind-to core {MASK}"));
    doubled
        .status(0)
        .lines(["0 1", "1 1"])
        .says_once(["1 usable core", "cpuset"]);
    inside("--cpus=1", "printenv PMI_SIZE")
        .success()
        .prints("1\n");
    inside("--cpus=1", "-n 2 true")
        .status(0)
        .says_once(["the time of 1 CPU", "quota"]);
}

#[test]
fn a_described_machine_is_drawn_once_for_hosts_that_look_alike() {
    let args = "--topology 'package:2 numa:1 core:4 pu:1' --allow-cpus 1-7 \
                -hosts a.invalid,b.invalid -ppn 2 --bind-to core:2 x";
    let run = Testbed::local().rankrun(args).run();
    let picture =
        "bound by --bind-to core:2\n  socket 0 numa 0  [x 0 0 1]\n  socket 1 numa 1  [1 . . .]\n";
    run.success()
        .check(run.stdout.matches(picture).count() == 1, "one picture");
}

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
    let machine = "HWLOC_COMPONENTS=xml,stop HWLOC_XMLFILE=$PWD/gpus.xml LD_LIBRARY_PATH=$PWD";
    let rank = format!("sh -c 'echo $PMI_RANK ${variable}'");
    bed.sh(&format!(
        "{machine} {settings} rankrun --gpus-per-rank 1 {args} {rank}"
    ))
    .run()
}

#[test]
fn nvidia_gpus_are_the_nearest_granted_ones_or_the_job_is_refused() {
    let Some(bed) = with_two_cpus() else { return };
    write_gpu_machine(&bed, "10de");
    let library = binaries().join("libnvml_stand_in.so");
    std::os::unix::fs::symlink(library, bed.dir().join("libnvidia-ml.so.1")).unwrap();
    let run = |states: &str, grant: &str, args: &str| {
        on_gpus(
            &bed,
            &format!("NVML_STAND_IN={states} {grant}"),
            args,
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
    let Some(bed) = with_two_cpus() else { return };
    let tree = "mkdir -p dev/dri; for bus in 1 2 3 4; do \
                mkdir -p sys/bus/pci/devices/0000:0$bus:00.0/drm/renderD13$bus; done; \
                touch dev/dri/renderD132 dev/dri/renderD134";
    bed.sh(tree).run().success();
    for (vendor, variable) in [
        ("1002", "ROCR_VISIBLE_DEVICES"),
        ("8086", "ZE_AFFINITY_MASK"),
    ] {
        write_gpu_machine(&bed, vendor);
        let run = |args| on_gpus(&bed, "HWLOC_FSROOT=$PWD", args, variable);
        run("-n 2 -bind-to core").success().lines(["0 1", "1 0"]);
        run("-n 3")
            .status(125)
            .says_once(["need 3 GPUs, but the host has 2"]);
    }
}

mod multi_host {
    use super::*;

    #[test]
    fn each_host_works_out_its_own_masks_and_one_refusal_starts_no_rank() {
        let (Some(_), Some(bed)) = (with_two_cpus(), Testbed::hosts(2)) else {
            return;
        };
        bed.write(bed.home().join(".bashrc"), "taskset -pc 1 $$ >/dev/null");
        let run = bed
            .rankrun(&format!("-hosts a,b -ppn 2 -bind-to rr {MASK}"))
            .run();
        run.status(0).lines(["0 0", "1 1", "2 1", "3 1"]);
        run.says_once(["on b, 2 ranks share 1 usable core"]);
        let refused = bed.rankrun("-hosts a,b -bind-to user:0 echo ran").run();
        refused.status(125).prints("").says_once(["names CPU 0"]);
    }
}
