//! The planner on a host where the user's other launches are already bound to some CPUs.

use rankrun_pinning::{
    BindOptions, BindRequest, CpuSet, HostResources, Layout, Level, Policy, plan_and_claim,
    plan_beside,
};

/// Plans `ranks` ranks, and returns their CPUs, followed by `/` and the oversubscription notice if
/// there is one. `taken` has the CPUs of each other launch, between spaces.
fn beside(machine: &str, (bind_to, map_by): (&str, &str), ranks: u32, taken: &str) -> String {
    let given = |value: &str| (!value.is_empty()).then(|| value.to_owned());
    let options = BindOptions {
        bind_to: given(bind_to),
        map_by: given(map_by),
        ..BindOptions::default()
    };
    let mut request = options.resolve(&|_| None).unwrap().request;
    request.scheduled = true;
    let host = HostResources::described(machine, &request).unwrap();
    let taken: Vec<CpuSet> = taken.split(' ').map(|cpus| cpus.parse().unwrap()).collect();
    let ranks = Vec::from_iter(0..ranks);
    let plan = plan_beside(&request, &host, &ranks, &|_| None, &taken).unwrap();
    let masks = plan.ranks.iter().flat_map(|rank| &rank.cpus);
    let words = masks.map(ToString::to_string);
    Vec::from_iter(words.chain(plan.oversubscription.map(|line| format!("/ {line}")))).join(" ")
}

const TWO_SOCKETS: &str = "package:2 numa:1 core:4 pu:1";

#[test]
fn a_binding_that_names_no_cpus_takes_free_cores() {
    for (binding, ranks, taken, expected) in [
        (("core", ""), 2, "0 2", "1 3"),
        (("core", ""), 2, "7", "0 1"),
        (("core:2", ""), 2, "0-3", "4-5 6-7"),
        (("", ""), 2, "0-3", "4-5 6-7"),
        (("socket", ""), 1, "0", "4-7"),
        (("socket", ""), 2, "0", "1-3 4-7"),
        (("core", "ppr:1:socket"), 2, "0 4", "1 5"),
        (("user:0", ""), 1, "0", "0"),
        (("none", ""), 2, "0-7", ""),
    ] {
        let found = beside(TWO_SOCKETS, binding, ranks, taken);
        assert_eq!(found, expected, "{binding:?} beside {taken}");
    }
}

#[test]
fn a_core_is_taken_if_any_of_its_threads_is() {
    let machine = "package:1 core:3 pu:2";
    assert_eq!(beside(machine, ("hwthread", ""), 4, "1"), "2 3 4 5");
    assert_eq!(beside(machine, ("core", ""), 1, "0 3"), "4-5");
}

#[test]
fn with_too_few_free_cores_the_least_used_are_shared_with_a_notice() {
    for (binding, ranks, taken, expected) in [
        (
            ("core", ""),
            1,
            "0-7 0-1",
            "2 / 1 rank shares 1 core (CPU 2)",
        ),
        (
            ("core", ""),
            3,
            "0-5",
            "0 6 7 / 1 rank shares 1 core (CPU 0)",
        ),
        (
            ("core:2", ""),
            1,
            "0-6",
            "0,7 / 1 rank shares 1 core (CPU 0)",
        ),
        (
            ("", ""),
            2,
            "0-7",
            "0-3 4-7 / 2 ranks share 8 cores (CPUs 0-7)",
        ),
        (
            ("core", "ppr:1:socket"),
            2,
            "0-3",
            "0 4 / 1 rank shares 1 core (CPU 0)",
        ),
    ] {
        let expected = format!("{expected} with another launch of the same user");
        assert_eq!(beside(TWO_SOCKETS, binding, ranks, taken), expected);
    }
}

#[test]
fn a_claim_lasts_until_it_is_dropped_and_a_dry_run_makes_none() {
    let name = format!("@rankrun-cpus/{}/", std::process::id());
    let is_claimed =
        || String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap()).contains(&name);
    for dry_run in [false, true] {
        let request = BindRequest {
            policy: Policy::Layout(Layout::new(Level::Core)),
            dry_run,
            ..BindRequest::default()
        };
        let (_, claim) = plan_and_claim(&request, &[0], &|_| None, "test").unwrap();
        assert_eq!(is_claimed(), !dry_run);
        drop(claim);
        assert!(!is_claimed());
    }
}
