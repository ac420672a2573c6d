//! Sequences of requests that real runs seldom produce.

use std::collections::BTreeSet;

use bytes::Bytes;
use rankrun_pmi::{Contribution, Operation, Value};

use super::*;

fn requester(host: HostId, id: u64) -> Requester {
    Requester {
        world: 0,
        host,
        tag: RequestTag::pmix(id),
        unknown_worlds: Vec::new(),
    }
}

fn entry(key: &str, value: &str, rank: u32) -> Published {
    let owner = Member {
        world: 0,
        rank: Some(rank),
    };
    Published {
        key: key.into(),
        value: Value::Text(value.into()),
        owner,
    }
}

/// Enters a fence of two worlds on hosts 0 and 1, bringing `id` as the data.
fn enter(
    collectives: &mut Collectives,
    host: HostId,
    id: u8,
    deadline: Option<Duration>,
) -> Results {
    let collective = Collective {
        operation: Operation::Fence,
        members: [0, 1].map(|world| Member { world, rank: None }).into(),
    };
    let participant = Participant {
        requester: requester(host, id.into()),
        contribution: Contribution {
            blobs: vec![Bytes::from(vec![id])],
            group_info: Vec::new(),
        },
        deadline,
    };
    collectives.enter(collective, vec![participant], |_| {
        Some(BTreeSet::from([0, 1]))
    })
}

#[test]
fn rounds_of_one_collective_end_in_order_each_with_a_context_of_its_own() {
    let mut collectives = Collectives::default();
    assert!(enter(&mut collectives, 0, 1, None).is_empty());
    assert!(enter(&mut collectives, 0, 2, None).is_empty());
    let mut contexts = BTreeSet::new();
    for (early, late) in [(1, 3), (2, 4)] {
        let results = enter(&mut collectives, 1, late, None);
        let [(requesters, Answer::Collective { all, context })] = &results[..] else {
            panic!("expected one result, got {results:?}");
        };
        assert_eq!(
            *requesters,
            [requester(0, early.into()), requester(1, late.into())]
        );
        assert_eq!(all.blobs.concat(), [early, late]);
        assert!(contexts.insert(*context));
    }
    assert_eq!(collectives.abandon(0), []);
}

#[test]
fn a_round_that_has_timed_out_does_not_count_towards_the_next() {
    let (mut collectives, second) = (Collectives::default(), Duration::from_secs(1));
    enter(&mut collectives, 0, 1, Some(2 * second));
    assert_eq!(collectives.expire(second), []);
    assert_eq!(collectives.expire(2 * second), [requester(0, 1)]);
    assert_eq!(collectives.deadline(), None);
    assert!(enter(&mut collectives, 1, 2, None).is_empty());
}

#[test]
fn a_collective_completes_when_the_last_host_that_it_waits_for_fails() {
    let mut collectives = Collectives::default();
    enter(&mut collectives, 0, 1, None);
    let results = collectives.handle_failure(|_| Some(BTreeSet::from([0])));
    assert!(
        matches!(results.last(), Some((all, Answer::Collective { .. })) if *all == [requester(0, 1)])
    );
}

#[test]
fn a_collective_fails_when_a_members_world_ends() {
    let mut broker = RequestBroker::default();
    enter(&mut broker.collectives, 0, 7, None);
    broker.handle_world_end(1, &Worlds::default());
    let answer = DynamicOrder::Answer {
        requests: vec![(0, RequestTag::pmix(7))],
        answer: Answer::NotFound,
        layouts: Vec::new(),
    };
    assert_eq!(
        broker.poll_order(),
        Some((0, None, Order::Dynamic(Box::new(answer))))
    );
}

#[test]
fn a_lasting_name_is_published_once_and_read_often() {
    let mut names = NameService::default();
    let mut publish = |value| {
        names
            .publish(requester(0, 0), vec![entry("sea", value, 0)], false)
            .remove(0)
            .1
    };
    assert_eq!(
        [publish("a"), publish("b")],
        [Answer::Done, Answer::Duplicate]
    );
    for _ in 0..2 {
        let found = names.lookup(requester(1, 0), vec!["sea".into()], false);
        assert_eq!(found[0].1, Answer::Found(vec![entry("sea", "a", 0)]));
    }
    let stranger = entry("", "", 5).owner;
    assert_eq!(names.unpublish(stranger, &[]), Answer::Done);
    assert_eq!(names.unpublish(stranger, &["sea".into()]), Answer::Done);
    assert_eq!(names.unpublish(stranger, &["sea".into()]), Answer::NotFound);
}

#[test]
fn entries_that_are_read_once_meet_their_readers_one_to_one() {
    let mut names = NameService::default();
    assert!(
        names
            .lookup(requester(1, 1), vec!["port".into()], true)
            .is_empty()
    );
    let mut publish = |value| names.publish(requester(0, 0), vec![entry("port", value, 0)], true);
    let found = |value| Answer::Found(vec![entry("port", value, 0)]);
    assert_eq!(publish("a")[1], (requester(1, 1), found("a")));
    assert_eq!([publish("b").len(), publish("c").len()], [1, 1]);
    for expected in [found("b"), found("c"), Answer::NotFound] {
        assert_eq!(
            names.lookup(requester(1, 2), vec!["port".into()], false)[0].1,
            expected
        );
    }
}
