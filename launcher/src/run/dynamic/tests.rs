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
fn enter(collectives: &mut Collectives, host: HostId, id: u8) -> Vec<(Requester, Answer)> {
    let members = [0, 1].map(|world| Member { world, rank: None });
    let contribution = Contribution {
        blobs: vec![Bytes::from(vec![id])],
        group_info: Vec::new(),
    };
    let hosts = |_: &[Member]| Some(BTreeSet::from([0, 1]));
    collectives.enter(
        requester(host, id.into()),
        (Operation::Fence, members.into()),
        contribution,
        hosts,
    )
}

#[test]
fn rounds_of_one_collective_end_in_order_each_with_a_context_of_its_own() {
    let mut collectives = Collectives::default();
    assert!(enter(&mut collectives, 0, 1).is_empty());
    assert!(enter(&mut collectives, 0, 2).is_empty());
    let mut contexts = BTreeSet::new();
    for (early, late) in [(1, 3), (2, 4)] {
        let answers = enter(&mut collectives, 1, late);
        let [(first, Answer::Collective { all, context }), (second, same)] = &answers[..] else {
            panic!("expected two results, got {answers:?}");
        };
        assert_eq!(
            [first, second],
            [&requester(0, early.into()), &requester(1, late.into())]
        );
        assert_eq!(all.blobs.concat(), [early, late]);
        assert_eq!(*same, answers[0].1);
        assert!(contexts.insert(*context));
    }
    assert_eq!(collectives.abandon(0).count(), 0);
}

#[test]
fn a_collective_fails_when_a_members_world_ends() {
    let mut broker = RequestBroker::default();
    enter(&mut broker.collectives, 0, 7);
    broker.handle_world_end(1, &Worlds::default());
    let answer = DynamicOrder::Answer {
        tag: RequestTag::pmix(7),
        answer: Answer::NotFound,
        layouts: Vec::new(),
    };
    assert_eq!(
        broker.poll_order(),
        Some((0, 0, Order::Dynamic(Box::new(answer))))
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
