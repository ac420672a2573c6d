//! The binding options of all four launchers, and rank files. The input is [`Settings`]: flags by
//! their names without dashes, and variables.
//!
//! - Every rank gets a plan. A bound rank has at least one CPU, and none that is unusable or excluded.
//! - Memory comes from NUMA nodes that exist, and GPUs are the host's.
//! - The same request always gives the same plan.
//! - A set of CPUs is read back as it is printed.

use std::sync::LazyLock;

use rankrun_pinning::{
    BindOptions, BindRequest, Context, CpuSet, GpuRequest, HostResources, Peer, plan, slots,
};

use super::Target;
use super::settings::Settings;

pub(super) const TARGET: Target = Target {
    name: "binding",
    run,
    seeds,
    findings: &[],
};

const NUMA_NODES: u32 = 2;

/// A whole machine, and the same under a cpuset that splits cores and sockets unevenly.
static HOSTS: LazyLock<[HostResources; 2]> = LazyLock::new(|| {
    let machine = "package:2 numa:1 l3:2 l2:2 core:1 pu:2";
    // Caches are loaded only for a request that needs them.
    let (settings, _) = Settings::read(b"bind-to=l3cache");
    let mut whole = HostResources::described(machine, &request(&settings).unwrap()).unwrap();
    let gpu = |number: u32| rankrun_pinning::Gpu {
        vendor: rankrun_pinning::Vendor::Intel,
        address: format!("0000:0{number}:00.0"),
        near: (8 * number..8 * number + 8).collect(),
        uuid: None,
        minor: None,
        tiles: 2,
        fault: None,
    };
    whole.gpus = vec![gpu(0), gpu(1)];
    let mut narrowed = whole.clone();
    narrowed.limits.cpus = "1-6,9,14-15".parse().unwrap();
    [whole, narrowed]
});

impl Context for Settings<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self.text(name)
    }

    fn peer(&self) -> Option<Peer> {
        let peers = [Peer::Hydra, Peer::OpenMpi4, Peer::OpenMpi5];
        peers
            .get(self.text("peer")?.parse::<usize>().ok()?)
            .copied()
    }
}

fn request(settings: &Settings) -> Option<BindRequest> {
    let number = |name| settings.text(name)?.parse().ok();
    let options = BindOptions {
        bind_to: settings.text("bind-to"),
        map_by: settings.text("map-by"),
        rank_by: settings.text("rank-by"),
        cpu_set: settings.text("cpu-set"),
        use_hwthread_cpus: settings.get("use-hwthread-cpus").is_some(),
        cpus_per_proc: number("cpus-per-proc"),
        rankfile: settings.get("rankfile").map(Into::into),
        binding: settings.text("binding"),
        cpu_bind: settings.text("cpu-bind"),
        depth: number("depth"),
        mem_bind: settings.text("mem-bind"),
        ranks: number("n"),
    };
    let mut request = options.resolve_in(settings).ok()?.request;
    if let Some(value) = settings.text("gpu-bind") {
        request.gpus = GpuRequest::from_gpu_bind(&value).ok()?;
    }
    request.scheduled = true;
    Some(request.with_host_binding(settings.text("host-binding").as_deref()))
}

fn run(input: &[u8]) -> bool {
    let hosts = &*HOSTS;
    let (settings, _) = Settings::read(input);
    let Some(request) = request(&settings) else {
        return false;
    };
    let variable = |name: &str| settings.text(name);
    let excluded = request.exclude_cpus.clone().unwrap_or_default();
    for (host, count) in [(0, 2), (0, 19), (1, 1), (1, 5)] {
        let (host, ranks) = (&hosts[host], Vec::from_iter(0..count));
        let _ = slots(&request, host);
        let found = plan(&request, host, &ranks, &variable);
        assert_eq!(found, plan(&request, host, &ranks, &variable));
        let Ok(found) = found else { continue };
        assert_eq!(found.ranks.len(), ranks.len());
        for rank in found.ranks {
            if let Some(cpus) = &rank.cpus {
                assert!(!cpus.is_empty() && cpus.without(&host.limits.cpus).is_empty());
                assert!(!cpus.intersects(&excluded), "{cpus} and {excluded}");
                assert_eq!(cpus.to_string().parse::<CpuSet>().as_ref(), Ok(cpus));
            }
            let mut nodes = rank.memory.iter().flat_map(|memory| memory.nodes.iter());
            assert!(nodes.all(|node| node < NUMA_NODES), "{rank:?}");
            // Intel's runtime may number the four tiles as devices.
            let is_a_gpu = |name: &String| name.parse().is_ok_and(|number: f32| number < 4.0);
            assert!(rank.gpus.iter().all(is_a_gpu), "{rank:?}");
        }
    }
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "bind-to=core:2\nmap-by=socket\npeer=0",
        "bind-to=user:0+1,4-5,7\nmem-bind=interleave:0,1",
        "map-by=ppr:2:socket:PE=2\nrank-by=core\nbind-to=hwthread:overload-allowed\npeer=1\nn=2",
        "cpu-set=0-7\nbind-to=numa\nuse-hwthread-cpus=\npeer=2",
        "cpus-per-proc=2\nOMPI_MCA_hwloc_base_binding_policy=core",
        "HYDRA_BINDING=l3cache\nhost-binding=user:1,2",
        "cpu-bind=verbose,list:0-1:4,5:7\nmem-bind=list:0:1",
        "cpu-bind=mask:0x3,f0\ngpu-bind=list:0.0:0.1,1",
        "cpu-bind=depth\ndepth=2\nPALS_DEPTH=2\ngpu-bind=per_task:1",
        "binding=pin=on;cell=core;domain=4;order=scatter",
        "I_MPI_PIN_PROCESSOR_LIST=all:grain=2,shift=3,offset=1\nI_MPI_PIN_CELL=unit",
        "I_MPI_PIN_PROCESSOR_LIST=allcores:map=scatter\nI_MPI_PIN_PROCESSOR_EXCLUDE_LIST=0,2-3",
        "I_MPI_PIN_DOMAIN=[55,aa]",
        "I_MPI_PIN_DOMAIN=omp:compact\nOMP_NUM_THREADS=3\nI_MPI_PIN_ORDER=bunch",
        "rankfile=f\nFILE\nrank 0=a slot=1:0-2\nrank 1=+n0 slot=0,1;S1:* # note\n",
    ];
    seeds.map(Vec::from).into()
}
