//! Sequences of requests that real runs seldom produce.

use std::collections::BTreeSet;

use bytes::Bytes;
use rankrun_pmi::{Contribution, Operation, Value};
use rankrun_tree::protocol::{Report, Up, WorldId};
use rankrun_tree::relay::{Action, Branch, Relay};

use super::*;
use crate::Job;
use crate::launch::spec::describe;
use crate::placement::{Host, Placement, Run};

const WORLD: WorldId = WorldId {
    launch: 0,
    world: 0,
};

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

/// A relay whose children are hosts 0 to 2, each with the rank of that number.
fn relay() -> Relay {
    let placement = Placement {
        hosts: vec![Host::default(); 3],
        runs: (0..3)
            .map(|host| Run {
                host,
                part: 0,
                count: 1,
            })
            .collect(),
    };
    let ids = [0, 1, 2];
    let spec = describe(
        &Job::new("true"),
        Default::default(),
        &placement,
        &ids.map(Some),
    );
    let mut relay = Relay::default();
    for host in ids {
        relay.add_hosts(Branch::Child(host), [host]);
    }
    relay.handle_order(WORLD, None, Order::start(ids.into(), spec.unwrap().into()));
    relay
}

/// Has `host` enter a fence of ranks 0 and 2. Returns the hosts in each message that goes up.
fn enter_at(relay: &mut Relay, host: HostId, timeout: Option<Duration>) -> Vec<Vec<HostId>> {
    let collective = Collective {
        operation: Operation::Fence,
        members: [0, 2]
            .map(|rank| Member {
                world: 0,
                rank: Some(rank),
            })
            .into(),
    };
    let entry = Entry {
        tag: RequestTag::pmix(0),
        contribution: Contribution::default(),
        timeout,
        unknown_worlds: Vec::new(),
    };
    let report = DynamicReport::Entered(collective, vec![(host, entry)]);
    let report = Report::Dynamic(host, Box::new(report));
    relay.handle_up(
        Branch::Child(host),
        Up::Report {
            world_id: WORLD,
            report,
        },
    );
    let hosts = |action| {
        let Action::Up(Up::Report {
            report: Report::Dynamic(_, report),
            ..
        }) = action
        else {
            return None;
        };
        let DynamicReport::Entered(_, entries) = *report else {
            return None;
        };
        Some(entries.into_iter().map(|(host, _)| host).collect())
    };
    std::iter::from_fn(|| relay.poll_action())
        .filter_map(hosts)
        .collect()
}

#[test]
fn a_relay_sends_each_round_up_in_one_message_once_the_members_branches_have_entered() {
    let mut relay = relay();
    for _ in 0..2 {
        assert!(enter_at(&mut relay, 0, None).is_empty());
    }
    for _ in 0..2 {
        assert_eq!(enter_at(&mut relay, 2, None), [[0, 2]]);
    }
}

#[test]
fn a_relay_holds_no_entry_once_one_has_had_a_time_out() {
    let mut relay = relay();
    assert!(enter_at(&mut relay, 0, None).is_empty());
    assert_eq!(enter_at(&mut relay, 0, Some(Duration::MAX)), [[0], [0]]);
    assert_eq!(enter_at(&mut relay, 2, None), [[2]]);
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
