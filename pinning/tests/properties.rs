//! Properties of the planner that hold for any machine, affinity mask and number of ranks.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_pinning::{BindOptions, BindRequest, CpuSet, HostResources, Level, plan};

const BINDINGS: [&str; 8] = [
    "",
    "core",
    "hwthread",
    "rr",
    "core:2",
    "hwthread:3",
    "numa",
    "socket",
];
const MAPPINGS: [&str; 6] = ["slot", "socket", "numa", "core", "hwthread", "ppr:2:numa"];

/// A machine of which either all CPUs are usable, or a random, non-empty subset.
fn hosts() -> impl Strategy<Value = HostResources> {
    let shape = (1..4u32, 1..4u32, 1..6u32, 1..4u32);
    (shape, any::<[u64; 3]>(), any::<bool>()).prop_map(
        |((sockets, nodes, cores, threads), mask, whole)| {
            let machine = format!("package:{sockets} numa:{nodes} core:{cores} pu:{threads}");
            let mut host = HostResources::described(&machine, &BindRequest::default()).unwrap();
            let cut = host.limits.cpus.and(&mask.to_vec().into());
            if !whole && !cut.is_empty() {
                host.limits.cpus = cut;
            }
            host
        },
    )
}

/// The CPUs that each rank may run on. An unbound rank has all usable ones.
fn masks(request: &BindRequest, host: &HostResources, ranks: usize) -> Vec<CpuSet> {
    let plan = plan(request, host, &Vec::from_iter(0..ranks as u32), &|_| None).unwrap();
    assert_eq!(plan.ranks.len(), ranks);
    plan.ranks
        .into_iter()
        .map(|rank| rank.cpus.unwrap_or(host.limits.cpus.clone()))
        .collect()
}

/// How many cores hold any of `cpus`.
fn cores(host: &HostResources, cpus: &CpuSet) -> usize {
    let cores = Level::Core.objects(&host.machine.threads);
    cores
        .filter(|core| core.iter().any(|thread| cpus.contains(thread.cpu())))
        .count()
}

fn request(bind: &str, map: &str) -> BindRequest {
    let options = BindOptions {
        bind_to: Some(bind.into()),
        map_by: Some(map.into()),
        ..BindOptions::default()
    };
    BindRequest {
        scheduled: true,
        ..options.resolve(&|_| None).unwrap().request
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn plans_stay_inside_the_usable_cpus_and_are_deterministic(host in hosts(), ranks in 1..80usize, bind in 0..8usize, map in 0..6usize) {
        let request = request(BINDINGS[bind], MAPPINGS[map]);
        let found = masks(&request, &host, ranks);
        prop_assert!(found.iter().all(|mask| !mask.is_empty() && mask.without(&host.limits.cpus).is_empty()));
        prop_assert_eq!(found, masks(&request, &host, ranks));
    }

    #[test]
    fn the_default_uses_each_cpu_once_and_gives_each_rank_its_share_of_cores(host in hosts(), seed in 0..999usize) {
        let usable = &host.limits.cpus;
        let ranks = 1 + seed % usable.len();
        let found = masks(&request("", "slot"), &host, ranks);
        prop_assert_eq!(found.iter().map(CpuSet::len).sum::<usize>(), usable.len());
        prop_assert_eq!(&found.iter().flat_map(CpuSet::iter).collect::<CpuSet>(), usable);
        let (all, each) = (cores(&host, usable), found.iter().map(|mask| cores(&host, mask)));
        prop_assert!(each.clone().min() >= Some(all / ranks));
        prop_assert_eq!(each.sum::<usize>(), all.max(ranks));
    }

    #[test]
    fn no_core_gets_a_second_rank_while_one_is_free(host in hosts(), ranks in 1..80usize, map in 0..4usize) {
        let found = masks(&request("core", MAPPINGS[map]), &host, ranks);
        let taken = found.iter().flat_map(CpuSet::iter).collect();
        prop_assert_eq!(cores(&host, &taken), ranks.min(cores(&host, &host.limits.cpus)));
    }
}
