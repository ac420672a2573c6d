//! The placement rules. `a2 b3` stands for two consecutive ranks on `a`, then three on `b`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::hosts::Scheduler;

fn list(text: &str) -> HostList {
    text.parse().unwrap()
}

/// A request from `me`, with a part for each size; 0 stands for no number.
fn request(hosts: &str, sizes: &[u32]) -> PlacementRequest {
    let part = |&size: &u32| PartRequest {
        ranks: (size > 0).then_some(size),
        ..PartRequest::default()
    };
    PlacementRequest {
        hosts: (!hosts.is_empty()).then(|| list(hosts)),
        this_host: "me".into(),
        parts: sizes.iter().map(part).collect(),
        ..PlacementRequest::default()
    }
}

fn inside(nodefile: &str, request: PlacementRequest) -> PlacementRequest {
    let allocation = Allocation {
        scheduler: Scheduler::Pbs,
        hosts: list(nodefile),
    };
    PlacementRequest {
        allocation: Some(allocation),
        ..request
    }
}

/// Places on hosts of 8 cores, which are told only if the request asks for them.
fn show(request: &PlacementRequest) -> String {
    let cores = if request.needs_cores() {
        vec![8; request.hosts().unwrap().len()]
    } else {
        vec![]
    };
    let placement = request.place(&cores).unwrap();
    let run = |run: &Run| format!("{}{}", placement.hosts[run.host as usize].name, run.count);
    placement.runs.iter().map(run).collect::<Vec<_>>().join(" ")
}

#[test]
fn counts_and_repeats_fill_then_wrap_and_bare_names_get_blocks() {
    for (hosts, size, expected) in [
        ("a:2,b:3", 0, "a2 b3"),
        ("a:2,b:3", 8, "a2 b3 a2 b1"),
        ("a,a,b,b", 8, "a2 b2 a2 b2"),
        ("a,b,a,b", 0, "a1 b1 a1 b1"),
        ("a:2,b:1,a:1", 0, "a2 b1 a1"),
        ("a:0,b:2", 3, "b3"),
        ("a,b,c", 0, "a1 b1 c1"),
        ("a,b,c", 8, "a3 b3 c2"),
        ("a,b,c", 2, "a1 b1"),
        ("", 0, "me8"),
        ("", 20, "me20"),
    ] {
        assert_eq!(
            show(&request(hosts, &[size])),
            expected,
            "{hosts} -n {size}"
        );
    }
}

#[test]
fn a_bare_name_in_a_host_file_stands_for_its_cores_unless_names_repeat() {
    for (hosts, size, expected) in [
        ("a,b", 0, "a8 b8"),
        ("a:2,b", 0, "a2 b8"),
        ("a:2,b", 4, "a2 b1 a1"),
        ("a,a,b", 0, "a2 b1"),
    ] {
        let hosts = Some(list(hosts).bare_names_as_cores(true));
        assert_eq!(
            show(&PlacementRequest {
                hosts,
                ..request("", &[size])
            }),
            expected
        );
    }
    assert_eq!(
        request("", &[0]).place(&[]),
        Err(Error::UnknownCores("me".into()))
    );
}

#[test]
fn ranks_per_host_beat_every_count() {
    for (hosts, size, expected) in [
        ("a:4,b:3,a", 0, "a2 b2"),
        ("a,b,c", 8, "a2 b2 c2 a2"),
        ("a,b,c", 3, "a2 b1"),
        ("", 0, "me2"),
    ] {
        assert_eq!(
            show(&PlacementRequest {
                ranks_per_host: Some(2),
                ..request(hosts, &[size])
            }),
            expected
        );
    }
}

#[test]
fn cyclic_order_passes_over_full_hosts() {
    for (hosts, size, expected) in [
        ("a,b,c", 5, "a1 b1 c1 a1 b1"),
        ("a,a,b,b", 0, "a1 b1 a1 b1"),
        ("a:1,b:3", 6, "a1 b3 a1 b1"),
    ] {
        assert_eq!(
            show(&PlacementRequest {
                cyclic: true,
                ..request(hosts, &[size])
            }),
            expected
        );
    }
}

#[test]
fn an_allocation_gives_bare_names_their_slots() {
    for (nodefile, hosts, size, expected) in [
        ("a,b", "", 0, "a1 b1"),
        ("a,b", "", 48, "a24 b24"),
        ("1,2", "", 8, "14 24"),
        ("a,b,c", "a,b,c", 36, "a12 b12 c12"),
        ("a:24,b:24,c:24", "", 36, "a24 b12"),
        ("a:24,b:24,c:24", "a,b,c", 36, "a12 b12 c12"),
        ("a:2,b:6", "a,b", 4, "a1 b3"),
        ("a,b,b,a,b", "b,a", 0, "b3 a2"),
        ("a:4,b:4", "a,a,b", 0, "a2 b1"),
        ("a:8", "a,x", 4, "a2 x2"),
    ] {
        assert_eq!(
            show(&inside(nodefile, request(hosts, &[size]))),
            expected,
            "{nodefile} {hosts}"
        );
    }
}

#[test]
fn a_host_gets_the_node_id_of_its_first_line_only_if_its_name_is_unambiguous() {
    let nodefile = "me.test,me.test,b.test,c.one,c.two,d,b.test";
    let request = inside(nodefile, request("B,localhost,c,d.one,d.two,b.test", &[6]));
    let placement = request.place(&[]).unwrap();
    let ids: Vec<_> = placement
        .hosts
        .iter()
        .map(|host| (&*host.name, host.node_id))
        .collect();
    let known = [
        ("b.test", Some(2)),
        ("me.test", Some(0)),
        ("c", None),
        ("d", Some(5)),
    ];
    assert_eq!(ids, [&known[..], &[("d.two", None)]].concat());
    assert!(
        placement
            .outside_allocation()
            .map(|host| &host.name)
            .eq(["c", "d.two"])
    );
}

#[test]
fn parts_continue_one_walk_unless_they_name_hosts() {
    assert_eq!(show(&request("a:2,b:3", &[1, 3])), "a1 a1 b2");
    assert_eq!(show(&request("a,b", &[1, 3])), "a1 a1 b2");
    assert_eq!(show(&request("a:2,b:3", &[1, 0])), "a1 a1 b3");
    assert_eq!(show(&request("a", &[0, 0])), "a1 a1");
    let mut own = request("a:2,b:3", &[1, 2, 2]);
    own.parts[1].hosts = Some(list("c"));
    assert_eq!(show(&own), "a1 c2 a1 b1");
}

#[test]
fn leaving_a_host_out_changes_no_other_hosts_slots() {
    let without_a = PlacementRequest {
        exclude: list("a"),
        ..request("a,a,b", &[0])
    };
    assert_eq!(show(&inside("a:4,b:4", without_a)), "b1");
    let elsewhere = |hosts| PlacementRequest {
        skip_this_host: true,
        ..request(hosts, &[2])
    };
    let in_a_domain = |hosts| PlacementRequest {
        this_host: "me.test".into(),
        ..elsewhere(hosts)
    };
    assert_eq!(show(&elsewhere("me,localhost,a")), "a2");
    assert_eq!(show(&in_a_domain("me.test,me,localhost,127.0.0.1,a")), "a2");
    assert_eq!(show(&in_a_domain("me.test,me.other")), "me.other2");
    assert_eq!(elsewhere("").hosts(), Err(Error::AllExcluded("me".into())));
}

#[test]
fn impossible_requests_are_refused() {
    assert_eq!(request("a", &[]).place(&[]), Err(Error::NoParts));
    assert_eq!(request("a:0", &[1]).place(&[]), Err(Error::NoHosts));
    assert!(matches!(
        request("u@a,v@a", &[1]).place(&[]),
        Err(Error::TwoUsers { .. })
    ));
    assert!(matches!(
        request("a port=1,a port=2", &[1]).place(&[]),
        Err(Error::TwoPorts { .. })
    ));
    let huge = request("n[1-9999]:1000000", &[0]);
    assert_eq!(huge.place(&[]), Err(Error::TooManyRanks(9_999_000_000)));
}

#[test]
fn a_million_ranks_are_dealt_over_many_hosts() {
    let request = PlacementRequest {
        cyclic: true,
        ..request("n[1-10000]", &[1_000_000])
    };
    assert!(
        request
            .place(&[])
            .unwrap()
            .ranks()
            .all(|rank| rank.host == rank.rank % 10_000)
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn counted_lists_match_a_slot_by_slot_walk(
        entries in prop::collection::vec(("[a-d]", 1..5usize), 1..7),
        sizes in prop::collection::vec(1..20u32, 1..4),
    ) {
        let text: String = entries.iter().map(|(name, slots)| format!("{name}:{slots},")).collect();
        let placement = request(&text, &sizes).place(&[]).unwrap();
        let slots = entries.iter().flat_map(|(name, slots)| vec![name; *slots]).cycle();
        let parts = sizes.iter().zip(0..).flat_map(|(&size, part)| vec![part; size as usize]);
        let placed = placement.ranks().map(|r| (&placement.hosts[r.host as usize].name, r.part));
        prop_assert_eq!(placed.collect::<Vec<_>>(), slots.zip(parts).collect::<Vec<_>>());
    }

    #[test]
    fn blocks_are_within_one_rank_of_their_share(
        slots in prop::collection::vec(1..65u32, 1..9),
        size in 1..500u32,
        cyclic: bool,
    ) {
        let nodefile: String = slots.iter().zip(1..).map(|(slots, n)| format!("n{n}:{slots},")).collect();
        let names = format!("n[1-{}]", slots.len());
        let placement = inside(&nodefile, PlacementRequest { cyclic, ..request(&names, &[size]) }).place(&[]).unwrap();
        let total: u32 = slots.iter().sum();
        prop_assert_eq!(placement.size(), size);
        prop_assert!(cyclic || placement.runs.is_sorted_by(|a, b| a.host < b.host));
        for (ranks, slots) in placement.ranks_by_host().iter().zip(&slots) {
            prop_assert!((ranks * total).abs_diff(size * slots) < total);
        }
    }
}
