//! Tests that `PMI_process_mapping` describes the placement exactly, or is left out if too long.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_pmi::{limits, process_mapping};

/// Each rank's host according to `mapping`. Like Intel MPI, this reads the triples once and does
/// not repeat them.
fn expand(mapping: &str) -> Vec<usize> {
    let triples = mapping.strip_prefix("(vector,(").unwrap();
    let mut hosts = Vec::new();
    for triple in triples.strip_suffix("))").unwrap().split("),(") {
        let numbers: Vec<usize> = triple.split(',').map(|n| n.parse().unwrap()).collect();
        for host in numbers[0]..numbers[0] + numbers[1] {
            hosts.extend(std::iter::repeat_n(host, numbers[2]));
        }
    }
    hosts
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_mapping_equals_the_placement(
        runs in proptest::collection::vec((100..106u32, 0..4u32), 0..200)
    ) {
        let mut seen = Vec::new();
        let mut placement = Vec::new();
        for &(host, ranks) in runs.iter().filter(|run| run.1 > 0) {
            if !seen.contains(&host) {
                seen.push(host);
            }
            let number = seen.iter().position(|&h| h == host).unwrap();
            placement.extend(std::iter::repeat_n(number, ranks as usize));
        }
        match process_mapping(runs.iter().copied()) {
            Some(mapping) => {
                prop_assert!(mapping.len() <= limits::MAPPING);
                prop_assert_eq!(expand(&mapping), placement);
            }
            None => prop_assert!(placement.is_empty() || runs.len() > 100),
        }
    }
}

#[test]
fn every_round_of_a_cyclic_placement_is_spelled_out() {
    let mapping = process_mapping([(0, 1), (1, 1), (0, 1), (1, 1), (0, 1)]);
    assert_eq!(mapping.unwrap(), "(vector,(0,2,1),(0,2,1),(0,1,1))");
}

#[test]
fn equal_blocks_take_one_triple_however_many_there_are() {
    let mapping = process_mapping((0..10_000).map(|host| (host, 128)));
    assert_eq!(mapping.unwrap(), "(vector,(0,10000,128))");
}

#[test]
fn an_endless_cyclic_placement_is_given_up() {
    assert_eq!(process_mapping([(0, 1), (1, 1)].into_iter().cycle()), None);
}
