//! The planner on described machines: the CPUs that each launcher's options give, the options that
//! are refused, and the limits that cgroups set.

use rankrun_pinning::{BindOptions, CpuSet, HostPlan, HostResources, Limiter, Limits, plan, slots};

/// Core k holds CPUs k and k+8.
const TWO_SOCKETS: &str = "package:2 numa:1 l3:1 core:4 pu:2(indexes=2*8:1*2)";

/// Plans `ranks` ranks. `settings` are flags and variables between spaces, such as
/// `bind-to=core I_MPI_PIN=0`.
fn plan_on(machine: &str, settings: &str, ranks: u32) -> Result<HostPlan, String> {
    let get = |name: &str| {
        let mut words = settings.split(' ').filter_map(|word| word.split_once('='));
        Some(words.find(|(key, _)| *key == name)?.1.to_owned())
    };
    let options = BindOptions {
        bind_to: get("bind-to"),
        map_by: get("map-by"),
        rank_by: get("rank-by"),
        cpu_set: get("cpu-set"),
        cpu_bind: get("cpu-bind"),
        mem_bind: get("mem-bind"),
        depth: get("depth").map(|depth| depth.parse().unwrap()),
        ..BindOptions::default()
    };
    let mut request = options.resolve(&get).map_err(|e| e.to_string())?.request;
    request.allow_cpus = get("allow").map(|cpus| cpus.parse().unwrap());
    let host = HostResources::described(machine, &request).unwrap();
    plan(&request, &host, &Vec::from_iter(0..ranks), &get).map_err(|e| e.to_string())
}

/// Each rank's CPUs, or `-` for an unbound rank.
fn masks(plan: &HostPlan) -> String {
    let mask = |cpus: &Option<CpuSet>| cpus.as_ref().map_or("-".into(), CpuSet::to_string);
    Vec::from_iter(plan.ranks.iter().map(|rank| mask(&rank.cpus))).join(" ")
}

#[test]
fn the_options_of_each_launcher_bind_ranks_to_the_expected_cpus() {
    let pairs = "0-1,8-9 2-3,10-11 4-5,12-13 6-7,14-15";
    let (packed, bunched) = ("0,8 1,9 2,10 3,11", "0,8 1,9 4,12 5,13");
    let (blocks, turns) = (
        "0-3,8-11 0-3,8-11 4-7,12-15 4-7,12-15",
        "0-3,8-11 4-7,12-15 0-3,8-11 4-7,12-15",
    );
    let mut wrong = Vec::new();
    for (settings, expected) in [
        ("", pairs),
        ("", "-"),
        ("", "0-1,8-9 2-3,10-11 4-7,12-15"),
        ("bind-to=none", "- - - -"),
        ("bind-to=core", packed),
        ("bind-to=hwthread", "0 8 1 9"),
        ("bind-to=socket", blocks),
        ("bind-to=l3cache", blocks),
        ("HYDRA_BINDING=numa", turns),
        ("bind-to=core map-by=socket", bunched),
        (
            "bind-to=core map-by=socket rank-by=span",
            "0,8 4,12 1,9 5,13",
        ),
        ("bind-to=socket map-by=core", "0-3,8-11 0-3,8-11 0-3,8-11"),
        ("bind-to=hwthread map-by=core", "0 1 2 3"),
        ("map-by=ppr:2:socket", blocks),
        ("map-by=ppr:2:socket bind-to=core", bunched),
        ("map-by=node", pairs),
        ("map-by=socket:PE=2", pairs),
        ("map-by=slot:PE=2", pairs),
        ("map-by=ppr:2:socket:PE=2", pairs),
        ("map-by=pe-list=0,2,4,6:ordered", "0,8 2,10 4,12 6,14"),
        ("cpu-set=2,3", "2,10 3,11"),
        ("bind-to=core:2", pairs),
        (
            "bind-to=core:2 map-by=socket",
            "0-1,8-9 4-5,12-13 2-3,10-11 6-7,14-15",
        ),
        ("bind-to=rr", "0 1 2 3"),
        ("bind-to=user:0+1,4,6", "0-1 4 6 -"),
        ("bind-to=core allow=1,3", "1 3 1 3"),
        ("cpu-bind=list:0-1:4,6", "0-1 4,6"),
        ("cpu-bind=verbose,mask:0x3,f0", "0-1 4-7"),
        ("cpu-bind=depth depth=2", "0-1 2-3 4-5 6-7"),
        ("I_MPI_PIN=off", "- -"),
        ("I_MPI_PIN_DOMAIN=core", bunched),
        ("I_MPI_PIN_DOMAIN=cache3", turns),
        ("I_MPI_PIN_DOMAIN=omp OMP_NUM_THREADS=2", bunched),
        ("I_MPI_PIN_DOMAIN=1", "0 8 4 12"),
        ("I_MPI_PIN_DOMAIN=[0x3,c]", "0-1 2-3"),
        ("I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=compact", packed),
        (
            "I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=scatter",
            "0,8 4,12 2,10 6,14",
        ),
        (
            "I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=spread",
            "0,8 2,10 4,12 6,14",
        ),
        ("I_MPI_PIN_CELL=core", "0-1 2-3 4-5 6-7"),
        ("I_MPI_PIN_PROCESSOR_LIST=6,4,2,0", "6 4 2 0"),
        ("I_MPI_PIN_PROCESSOR_LIST=allcores", "0 1 2 3"),
        ("I_MPI_PIN_PROCESSOR_LIST=all:map=scatter", "0 4 1 5"),
        (
            "I_MPI_PIN_PROCESSOR_LIST=allcores:grain=2,shift=2",
            "0 1 4 5 2 3",
        ),
        (
            "I_MPI_PIN_PROCESSOR_EXCLUDE_LIST=0,8",
            "1-2,9-10 3,11 4-5,12-13 6-7,14-15",
        ),
    ] {
        let ranks = expected.split(' ').count() as u32;
        let found = plan_on(TWO_SOCKETS, settings, ranks).map(|plan| masks(&plan));
        if found.as_deref() != Ok(expected) {
            wrong.push(format!("{settings}: {found:?}, not {expected}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn an_impossible_binding_is_refused_with_its_cause() {
    for (settings, cause) in [
        (
            "bind-to=user:0,99",
            "names CPU 99, but the usable CPUs are 0-15",
        ),
        ("bind-to=cor", "'cor' is not one of"),
        ("bind-to=l2cache", "L2 cache"),
        ("bind-to=core cpu-bind=none", "contradicts"),
        ("cpu-set=8", "names core 8"),
        ("allow=20", "--allow-cpus leaves none"),
        ("mem-bind=bind:2", "NUMA node 2"),
        ("cpu-bind=list:0-99999999999", "limit"),
    ] {
        let error = plan_on(TWO_SOCKETS, settings, 2).unwrap_err();
        assert!(error.contains(cause), "{settings}: {error}");
    }
}

#[test]
fn the_default_number_of_ranks_leaves_no_core_idle() {
    for (bind_to, map_by, expected) in [
        (None, Some("hwthread"), 16),
        (Some("hwthread"), None, 16),
        (Some("hwthread"), Some("socket"), 16),
        (Some("hwthread"), Some("core"), 8),
        (Some("rr"), None, 8),
        (Some("core"), None, 8),
    ] {
        let options = BindOptions {
            bind_to: bind_to.map(String::from),
            map_by: map_by.map(String::from),
            ..BindOptions::default()
        };
        let request = options.resolve(&|_| None).unwrap().request;
        let host = HostResources::described(TWO_SOCKETS, &request).unwrap();
        assert_eq!(slots(&request, &host), Ok(expected), "{options:?}");
    }
}

#[test]
fn mem_bind_local_binds_a_rank_to_the_numa_node_of_its_cpus() {
    let plan = plan_on(TWO_SOCKETS, "mem-bind=local", 2).unwrap();
    let nodes = plan
        .ranks
        .iter()
        .map(|rank| rank.memory.as_ref().unwrap().nodes.to_string());
    assert_eq!(Vec::from_iter(nodes), ["0", "1"]);
}

#[test]
fn ranks_on_sibling_hardware_threads_count_as_oversubscription() {
    let plan = plan_on("package:2 numa:1 core:32 pu:2", "allow=0-63", 64).unwrap();
    let line = plan.oversubscription.unwrap().to_string();
    assert!(
        line.starts_with("64 ranks share 32 usable cores (64 hardware threads"),
        "{line}"
    );
}

/// A directory that stands for `/`, with these files.
fn root_with(files: &[(&str, impl AsRef<[u8]>)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}

#[test]
fn a_containers_v1_quota_is_found_despite_escaped_and_malformed_mount_lines() {
    let mounts = b"1 0 0:1 / /mnt/\xff rw - ext4 /dev/sda rw\n\
        malformed - cgroup\n\
        2 0 0:2 / /unified rw - cgroup2 cgroup2 rw\n\
        3 0 0:3 / /cpuset rw - cgroup cgroup rw,cpuset\n\
        4 0 0:4 /my\\040box /cpu\\040time rw shared:7 - cgroup cgroup rw,cpu,cpuacct\n";
    let root = root_with(&[
        ("proc/self/mountinfo", &mounts[..]),
        (
            "proc/self/cgroup",
            b"3:cpuset:/\xff\n2:cpu,cpuacct:/my box/a:b\n0::/\n",
        ),
        ("unified/cpu.max", b"100000 100000\n"),
        ("cpu time/a:b/cpu.cfs_quota_us", b"250000\n"),
        ("cpu time/a:b/cpu.cfs_period_us", b"100000\n"),
    ]);
    let quota = Limits::read(root.path(), CpuSet::default()).quota.unwrap();
    assert_eq!((quota.cpus, &*quota.cgroup), (2.5, "/my box/a:b"));
}

#[test]
fn limits_come_from_the_ancestors_of_a_v2_cgroup() {
    let root = root_with(&[
        ("proc/self/cgroup", "0::/jobs/7/task\n"),
        (
            "proc/self/mountinfo",
            "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        ),
        ("sys/devices/system/cpu/online", "0-15\n"),
        ("sys/fs/cgroup/cpuset.cpus.effective", "0-15\n"),
        ("sys/fs/cgroup/jobs/cpu.max", "200000 100000\n"),
        ("sys/fs/cgroup/jobs/7/cpu.max", "max 100000\n"),
        ("sys/fs/cgroup/jobs/7/cpuset.cpus.effective", "0-7\n"),
        ("sys/fs/cgroup/jobs/7/task/cpuset.cpus.effective", "0-7\n"),
    ]);
    let read = |cpus: &str| Limits::read(root.path(), cpus.parse().unwrap());
    assert_eq!(read("0-7").limiter, Some(Limiter::Cpuset("/jobs/7".into())));
    assert_eq!(read("0-3").limiter, Some(Limiter::Affinity));

    let request = Default::default();
    let host = HostResources {
        limits: read("0-7"),
        ..HostResources::described(TWO_SOCKETS, &request).unwrap()
    };
    assert_eq!(slots(&request, &host), Ok(2));
    let plan = plan(&request, &host, &Vec::from_iter(0..8), &|_| None).unwrap();
    let line = plan.oversubscription.unwrap().to_string();
    assert_eq!(
        line,
        "8 ranks share the time of 2 CPUs, limited by the quota of cgroup /jobs"
    );
}

#[test]
fn fast_cores_are_taken_first() {
    // Eight slow cores of one thread, then eight fast ones of two.
    let object = |kind: &str, index: u32, mask: u32| {
        let sets = format!("cpuset=\"{mask:#x}\" complete_cpuset=\"{mask:#x}\"");
        format!(
            "<object type=\"{kind}\" os_index=\"{index}\" {sets} nodeset=\"0x1\" complete_nodeset=\"0x1\""
        )
    };
    let mut xml = format!(
        "<topology version=\"2.0\">\n{}>",
        object("Machine", 0, 0xff_ffff)
    );
    xml += &(object("NUMANode", 0, 0xff_ffff) + "/>");
    for core in 0..16 {
        let cpus = if core < 8 {
            core..core + 1
        } else {
            2 * core - 8..2 * core - 6
        };
        xml += &(object("Core", core, cpus.clone().map(|cpu| 1 << cpu).sum()) + ">");
        xml.extend(cpus.map(|cpu| object("PU", cpu, 1 << cpu) + "/>"));
        xml += "</object>";
    }
    xml += "</object><cpukind cpuset=\"0xff\" forced_efficiency=\"0\"/>\
            <cpukind cpuset=\"0xffff00\" forced_efficiency=\"1\"/></topology>";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, xml).unwrap();

    let (fast, slow) = (
        "8-9 10-11 12-13 14-15 16-17 18-19 20-21 22-23",
        "0 1 2 3 4 5 6 7",
    );
    for (ranks, expected) in [
        (8, vec![fast]),
        (16, vec![fast, slow]),
        (24, vec![fast, slow, fast]),
    ] {
        let plan = plan_on(file.path().to_str().unwrap(), "bind-to=core", ranks).unwrap();
        assert_eq!(masks(&plan), expected.join(" "));
        assert_eq!(plan.oversubscription.is_some(), ranks > 16);
    }
}
