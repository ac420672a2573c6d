use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A claim on the first hosts, which would usually get these ranks.
fn claim(slots: &Slots, usual: &[u32], freedom: Freedom) -> Claim {
    let wish = |(host, &usual): (usize, _)| Wish {
        host,
        usual,
        most: u32::MAX,
        cells: slots.shelves[host].slots,
        cells_a_rank: 1,
    };
    let wishes = usual.iter().enumerate().map(wish);
    let is_wanted = |wish: &Wish| wish.usual > 0 || freedom != Freedom::Nowhere;
    Claim {
        wishes: wishes.filter(is_wanted).collect(),
        freedom,
    }
}

/// `claim`, for ranks that each need `cells_a_rank` of at most `cells` cells.
fn in_cells(mut claim: Claim, cells: u32, cells_a_rank: u32) -> Claim {
    for wish in &mut claim.wishes {
        (wish.cells, wish.cells_a_rank) = (wish.cells.min(cells), cells_a_rank);
    }
    claim
}

/// The answers so far, as `launch: host[slots] ...`.
fn answers(slots: &mut Slots) -> Vec<String> {
    let spell = |(launch, answer)| match answer {
        Answer::Never(down) => format!("{launch}: never, {down:?} down"),
        Answer::Granted(grants) => grants.iter().fold(format!("{launch}:"), |text, grant| {
            format!("{text} {}{:?}", grant.host, grant.share.slots)
        }),
    };
    std::iter::from_fn(|| slots.poll_answer())
        .map(spell)
        .collect()
}

#[test]
fn a_launch_moves_to_one_free_host_before_it_is_split() {
    let mut slots = Slots::new([4; 2]);
    slots.claim(0, claim(&slots, &[2, 0], Freedom::Together));
    slots.claim(1, claim(&slots, &[3, 0], Freedom::Together));
    slots.claim(2, claim(&slots, &[3, 0], Freedom::Together));
    assert_eq!(
        answers(&mut slots),
        ["0: 0[0, 1]", "1: 1[0, 1, 2]", "2: 0[2, 3] 1[3]"]
    );
}

#[test]
fn ranks_per_host_and_cyclic_launches_keep_their_shape() {
    let mut slots = Slots::new([2, 4, 4]);
    slots.claim(0, claim(&slots, &[1, 0, 0], Freedom::Nowhere));
    slots.claim(1, claim(&slots, &[2, 2, 0], Freedom::SameCounts));
    slots.claim(2, claim(&slots, &[2, 1, 1], Freedom::Apart));
    let expected = ["0: 0[0]", "1: 1[0, 1] 2[0, 1]", "2: 0[1] 1[2, 3] 2[2]"];
    assert_eq!(answers(&mut slots), expected);
}

#[test]
fn a_small_launch_passes_a_waiting_one_only_on_other_hosts() {
    let mut slots = Slots::new([2; 2]);
    slots.claim(0, claim(&slots, &[1, 0], Freedom::Nowhere));
    slots.claim(1, claim(&slots, &[2, 0], Freedom::Nowhere));
    slots.claim(2, claim(&slots, &[1, 0], Freedom::Nowhere));
    slots.claim(3, claim(&slots, &[1, 0], Freedom::Together));
    assert_eq!(answers(&mut slots), ["0: 0[0]", "3: 1[0]"]);
    slots.release(0);
    assert_eq!(answers(&mut slots), ["1: 0[0, 1]"]);
    slots.release(1);
    assert_eq!(answers(&mut slots), ["2: 0[0]"]);
}

#[test]
fn ranks_take_whole_cells_and_neighbours_where_they_can() {
    let mut slots = Slots::new([12]);
    let one = claim(&slots, &[1], Freedom::Nowhere);
    slots.claim(0, one.clone());
    slots.claim(1, in_cells(one.clone(), 4, 1));
    slots.claim(2, in_cells(one.clone(), 12, 3));
    slots.claim(3, in_cells(one, 4, 2));
    assert_eq!(
        answers(&mut slots),
        ["0: 0[0]", "1: 0[3, 4, 5]", "2: 0[6, 7, 8]"]
    );
    slots.release(0);
    assert_eq!(answers(&mut slots), ["3: 0[0, 1, 2, 9, 10, 11]"]);
}

#[test]
fn a_launch_that_a_lost_host_makes_too_large_stops_waiting() {
    let mut slots = Slots::new([2; 2]);
    slots.claim(0, claim(&slots, &[1, 0], Freedom::Together));
    slots.claim(1, claim(&slots, &[2, 2], Freedom::Together));
    slots.claim(2, claim(&slots, &[1, 0], Freedom::Together));
    slots.set_up(1, false);
    assert_eq!(
        answers(&mut slots),
        ["0: 0[0]", "1: never, [1] down", "2: 0[1]"]
    );
}

/// The usual ranks, the freedom, the cells and the cells a rank.
fn any_claim() -> impl Strategy<Value = ([u32; 3], Freedom, u32, u32)> {
    use Freedom::*;
    let freedom = proptest::sample::select(vec![Nowhere, SameCounts, Together, Apart]);
    ([0..5u32, 0..5, 0..5], freedom, 1..9u32, 1..4u32)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_slot_is_shared_and_every_claim_is_answered(
        hosts in proptest::collection::vec(1..7u32, 3),
        steps in proptest::collection::vec((any_claim(), any::<Option<usize>>(), 0..30usize), 1..30),
    ) {
        let mut slots = Slots::new(hosts.clone());
        let (mut running, mut sizes) = (Vec::<(u32, Vec<Grant>)>::new(), HashMap::new());
        let mut steps = (0..).zip(steps);
        loop {
            let ending = match steps.next() {
                Some((launch, ((usual, freedom, cells, each), ending, toggled))) => {
                    let claim = in_cells(claim(&slots, &usual, freedom), cells, each);
                    sizes.insert(launch, claim.wishes.iter().map(|wish| wish.usual).sum::<u32>());
                    slots.claim(launch, claim);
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
                let size = sizes.remove(&launch);
                if let Answer::Granted(grants) = answer {
                    prop_assert_eq!(size, Some(grants.iter().map(|grant| grant.ranks).sum()));
                    running.push((launch, grants));
                }
            }
            let mut seen = BTreeSet::new();
            for Grant { host, ranks, share } in running.iter().flat_map(|(_, grants)| grants) {
                prop_assert!(share.slots.len() >= *ranks as usize);
                for &slot in &share.slots {
                    prop_assert!(slot < hosts[*host] && seen.insert((*host, slot)));
                }
            }
        }
        prop_assert!(sizes.is_empty(), "{sizes:?} still wait on an idle pool");
    }
}
