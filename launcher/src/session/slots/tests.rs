//! Tests of the slot allocator: examples, and the property that no slot has two holders.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A request on the first hosts, which would usually get these ranks.
fn slot_request(slots: &Slots, usual: &[u32], relocation: RelocationPolicy) -> SlotRequest {
    let wanted = |(host, &usual): (usize, _)| HostRequest {
        host: host as HostId,
        usual,
        most: u32::MAX,
        cells: slots.hosts[host].slots,
        cells_per_rank: 1,
    };
    let hosts = usual.iter().enumerate().map(wanted);
    let is_wanted =
        |wanted: &HostRequest| wanted.usual > 0 || relocation != RelocationPolicy::Nowhere;
    SlotRequest {
        hosts: hosts.filter(is_wanted).collect(),
        relocation,
        retries_hosts: false,
    }
}

/// `request`, for ranks that each need `cells_per_rank` of at most `cells` cells.
fn in_cells(mut request: SlotRequest, cells: u32, cells_per_rank: u32) -> SlotRequest {
    for wanted in &mut request.hosts {
        (wanted.cells, wanted.cells_per_rank) = (wanted.cells.min(cells), cells_per_rank);
    }
    request
}

/// The answers so far, as `launch: host[slots] ...`.
fn answers(slots: &mut Slots) -> Vec<String> {
    let describe = |(launch, answer)| match answer {
        SlotAnswer::Down(down) => format!("{launch}: {down:?} down"),
        SlotAnswer::Granted(grants) => grants.iter().fold(format!("{launch}:"), |text, grant| {
            format!("{text} {}{:?}", grant.host, grant.share.slots)
        }),
    };
    std::iter::from_fn(|| slots.poll_answer())
        .map(describe)
        .collect()
}

#[test]
fn a_launch_moves_to_one_free_host_before_it_is_split() {
    let mut slots = Slots::new((0..).zip([4; 2]));
    slots.request(0, slot_request(&slots, &[2, 0], RelocationPolicy::Together));
    slots.request(1, slot_request(&slots, &[3, 0], RelocationPolicy::Together));
    slots.request(2, slot_request(&slots, &[3, 0], RelocationPolicy::Together));
    assert_eq!(
        answers(&mut slots),
        ["0: 0[0, 1]", "1: 1[0, 1, 2]", "2: 0[2, 3] 1[3]"]
    );
}

#[test]
fn ranks_per_host_and_cyclic_launches_keep_their_shape() {
    let mut slots = Slots::new((0..).zip([2, 4, 4]));
    slots.request(
        0,
        slot_request(&slots, &[1, 0, 0], RelocationPolicy::Nowhere),
    );
    slots.request(
        1,
        slot_request(&slots, &[2, 2, 0], RelocationPolicy::SameCounts),
    );
    slots.request(2, slot_request(&slots, &[2, 1, 1], RelocationPolicy::Apart));
    let expected = ["0: 0[0]", "1: 1[0, 1] 2[0, 1]", "2: 0[1] 1[2, 3] 2[2]"];
    assert_eq!(answers(&mut slots), expected);
}

#[test]
fn a_small_launch_passes_a_waiting_one_only_on_other_hosts() {
    let mut slots = Slots::new((0..).zip([2; 2]));
    slots.request(0, slot_request(&slots, &[1, 0], RelocationPolicy::Nowhere));
    slots.request(1, slot_request(&slots, &[2, 0], RelocationPolicy::Nowhere));
    slots.request(2, slot_request(&slots, &[1, 0], RelocationPolicy::Nowhere));
    slots.request(3, slot_request(&slots, &[1, 0], RelocationPolicy::Together));
    assert_eq!(answers(&mut slots), ["0: 0[0]", "3: 1[0]"]);
    slots.release(0);
    assert_eq!(answers(&mut slots), ["1: 0[0, 1]"]);
    slots.release(1);
    assert_eq!(answers(&mut slots), ["2: 0[0]"]);
}

#[test]
fn ranks_take_whole_cells_and_neighbours_where_they_can() {
    let mut slots = Slots::new((0..).zip([12]));
    let one = slot_request(&slots, &[1], RelocationPolicy::Nowhere);
    slots.request(0, one.clone());
    slots.request(1, in_cells(one.clone(), 4, 1));
    slots.request(2, in_cells(one.clone(), 12, 3));
    slots.request(3, in_cells(one, 4, 2));
    assert_eq!(
        answers(&mut slots),
        ["0: 0[0]", "1: 0[3, 4, 5]", "2: 0[6, 7, 8]"]
    );
    slots.release(0);
    assert_eq!(answers(&mut slots), ["3: 0[0, 1, 2, 9, 10, 11]"]);
}

#[test]
fn a_launch_keeps_its_turn_while_it_replans_for_a_lost_host() {
    let mut slots = Slots::new((0..).zip([2; 2]));
    slots.request(0, slot_request(&slots, &[1, 0], RelocationPolicy::Together));
    slots.request(1, slot_request(&slots, &[2, 2], RelocationPolicy::Together));
    slots.request(2, slot_request(&slots, &[1, 0], RelocationPolicy::Together));
    slots.set_up(1, false);
    slots.release(0);
    assert_eq!(answers(&mut slots), ["0: 0[0]", "1: [1] down"]);
    slots.request(1, slot_request(&slots, &[4, 0], RelocationPolicy::Nowhere));
    assert_eq!(answers(&mut slots), ["1: 0[0, 1]"]);
    slots.release(1);
    assert_eq!(answers(&mut slots), ["2: 0[0]"]);
}

#[test]
fn launches_that_try_a_lost_host_again_take_turns_on_it() {
    let mut slots = Slots::new((0..).zip([1]));
    slots.set_up(0, false);
    let mut retry = slot_request(&slots, &[1], RelocationPolicy::Nowhere);
    retry.retries_hosts = true;
    slots.request(0, retry.clone());
    slots.request(1, retry);
    slots.set_up(0, true);
    assert_eq!(answers(&mut slots), ["0: 0[0]"]);
    slots.release(0);
    assert_eq!(answers(&mut slots), ["1: 0[0]"]);
}

#[test]
fn a_launch_that_is_too_large_waits_for_the_whole_of_its_hosts() {
    let mut slots = Slots::new((0..).zip([2; 3]));
    slots.request(
        0,
        slot_request(&slots, &[1, 0, 0], RelocationPolicy::Nowhere),
    );
    slots.request(
        1,
        slot_request(&slots, &[3, 3, 0], RelocationPolicy::Nowhere),
    );
    slots.request(
        2,
        slot_request(&slots, &[0, 0, 5], RelocationPolicy::Nowhere),
    );
    slots.request(
        3,
        slot_request(&slots, &[0, 0, 0], RelocationPolicy::Nowhere),
    );
    assert_eq!(answers(&mut slots), ["0: 0[0]", "2: 2[0, 1]", "3:"]);
    slots.release(0);
    assert_eq!(answers(&mut slots), ["1: 0[0, 1] 1[0, 1]"]);
}

#[test]
fn a_host_outside_the_pool_is_never_named_as_down() {
    let mut slots = Slots::new([(0, 2), (2, 2)]);
    (1..4).for_each(|host| slots.set_up(host, false));
    slots.request(0, None);
    assert_eq!(answers(&mut slots), ["0: [2] down"]);
}

/// The ranks on each host, the relocation policy, the cells of a host and those of a rank.
fn any_request() -> impl Strategy<Value = ([u32; 3], RelocationPolicy, u32, u32)> {
    use RelocationPolicy::*;
    let relocation = proptest::sample::select(vec![Nowhere, SameCounts, Together, Apart]);
    ([0..5u32, 0..5, 0..5], relocation, 1..9u32, 1..4u32)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_slot_is_shared_and_every_request_is_granted(
        hosts in proptest::collection::vec(1..7u32, 3),
        steps in proptest::collection::vec((any_request(), any::<Option<usize>>(), 0..30u32), 1..30),
    ) {
        let mut slots = Slots::new((0..).zip(hosts.clone()));
        let (mut running, mut requests) = (Vec::<(u32, Vec<Grant>)>::new(), HashMap::new());
        let mut steps = (0..).zip(steps);
        loop {
            let ending = match steps.next() {
                Some((launch, ((usual, relocation, cells, each), ending, toggled))) => {
                    let request = in_cells(slot_request(&slots, &usual, relocation), cells, each);
                    requests.insert(launch, request.clone());
                    slots.request(launch, request);
                    if toggled < 6 {
                        slots.set_up(toggled / 2, toggled % 2 == 0);
                    }
                    ending
                }
                None if running.is_empty() => break,
                None => Some(0),
            };
            if let Some(ending) = ending.filter(|_| !running.is_empty()) {
                slots.release(running.remove(ending % running.len()).0);
            }
            while let Some((launch, answer)) = slots.poll_answer() {
                let request = requests.remove(&launch).expect("one answer for each request");
                if let SlotAnswer::Granted(grants) = answer {
                    let size: u32 = request.hosts.iter().map(|wanted| wanted.usual).sum();
                    prop_assert_eq!(size, grants.iter().map(|grant| grant.ranks).sum::<u32>());
                    running.push((launch, grants));
                } else {
                    prop_assert!(!request.retries_hosts);
                    requests.insert(launch, SlotRequest { retries_hosts: true, ..request });
                    slots.request(launch, requests[&launch].clone());
                }
            }
            let mut seen = BTreeSet::new();
            for Grant { host, ranks, share } in running.iter().flat_map(|(_, grants)| grants) {
                prop_assert!(share.slots.len() >= hosts[*host as usize].min(*ranks) as usize);
                for &slot in &share.slots {
                    prop_assert!(slot < hosts[*host as usize] && seen.insert((*host, slot)));
                }
            }
        }
        prop_assert!(requests.is_empty(), "{requests:?} still wait on an idle pool");
    }
}
