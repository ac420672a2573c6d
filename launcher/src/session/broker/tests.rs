//! Sequences of requests that real runs seldom produce.

use std::collections::BTreeSet;

use bytes::Bytes;
use rankrun_pmi::{Contribution, Operation, Published, Secret, Value};
use rankrun_tree::protocol::Up;
use rankrun_tree::relay::{Action, Branch, Relay};

use super::*;
use crate::Job;
use crate::launch::spec::describe;
use crate::placement::{Host, Placement, Run};

const WORLD: WorldId = WorldId {
    launch: 0,
    world: 0,
};

fn member(world: u32, rank: Option<u32>) -> Member {
    let namespace = Secret::default().namespace(world);
    Member { namespace, rank }
}

fn requester(host: HostId, id: u64) -> Requester {
    Requester {
        namespace: Namespace::default(),
        rank: Some(0),
        host,
        tag: RequestTag::pmix(id),
        unknown_worlds: Vec::new(),
    }
}

fn servers<const N: usize>(hosts: [HostId; N]) -> Option<BTreeSet<Server>> {
    Some(hosts.map(|host| (Secret::default(), host)).into())
}

/// Three ranks, each on the host of its number.
fn spec() -> Arc<WorldSpec> {
    let run = |host| Run {
        host,
        part: 0,
        count: 1,
    };
    let placement = Placement {
        hosts: vec![Host::default(); 3],
        runs: (0..3).map(run).collect(),
    };
    let ids = [0, 1, 2].map(Some);
    let mut spec = describe(&Job::new("true"), Default::default(), &placement, &ids).unwrap();
    spec.pmix.secret = Secret::default();
    spec.into()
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
        members: [0, 1].map(|world| member(world, None)).into(),
    };
    let participant = Participant {
        requester: requester(host, id.into()),
        contribution: Contribution {
            blobs: vec![Bytes::from(vec![id])],
            group_info: Vec::new(),
        },
        deadline,
    };
    collectives.enter(collective, vec![participant], |_| servers([0, 1]))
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
    assert_eq!(collectives.abandon(Namespace::default()), []);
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
    let results = collectives.handle_failure(|_| servers([0]));
    assert!(
        matches!(results.last(), Some((all, Answer::Collective { .. })) if *all == [requester(0, 1)])
    );
}

#[test]
fn a_world_that_ends_fails_its_collectives_and_releases_its_hosts() {
    let mut broker = RequestBroker::default();
    let child = WorldId { world: 1, ..WORLD };
    broker.handle_start(WORLD, spec());
    broker.handle_start(child, spec());
    enter(&mut broker.collectives, 0, 7, None);
    broker.handle_report(child, Report::RanksEnded, Duration::ZERO);
    let answer = DynamicOrder::Answer {
        requests: vec![(0, RequestTag::pmix(7))],
        answer: Answer::NotFound,
        layouts: Vec::new(),
    };
    for (world_id, order) in [(WORLD, answer), (child, DynamicOrder::WorldEnded)] {
        let (to, order) = (None, Order::Dynamic(Box::new(order)));
        let order = Down::Order {
            world_id,
            to,
            order,
        };
        assert_eq!(broker.poll_action(), Some(BrokerAction::Order(order)));
    }
}

/// A relay whose children are hosts 0 to 2, each with the rank of that number.
fn relay() -> Relay {
    let ids = [0, 1, 2];
    let mut relay = Relay::default();
    for host in ids {
        relay.add_hosts(Branch::Child(host), [host]);
    }
    relay.handle_order(WORLD, None, Order::start(ids.into(), spec()));
    relay
}

/// Has `host` enter a fence of ranks 0 and 2. Returns the hosts in each message that goes up.
fn enter_at(relay: &mut Relay, host: HostId, timeout: Option<Duration>) -> Vec<Vec<HostId>> {
    let collective = Collective {
        operation: Operation::Fence,
        members: [0, 2].map(|rank| member(0, Some(rank))).into(),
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

/// Publishes `value` under "sea" for a rank of `launch`, and returns the answers.
fn publish(names: &mut NameService, launch: u8, value: &str, once: bool) -> Vec<Answer> {
    let requester = Requester {
        namespace: secret(launch).namespace(0),
        ..requester(0, 0)
    };
    let entry = ("sea".into(), Value::Text(value.into()));
    let answers = names.publish(requester, vec![entry], once).into_iter();
    answers.map(|(_, answer)| answer).collect()
}

fn secret(launch: u8) -> Secret {
    [launch; 16].into()
}

fn found(launch: u8, value: &str) -> Answer {
    Answer::Found(vec![Published {
        key: "sea".into(),
        value: Value::Text(value.into()),
        owner: Member {
            namespace: secret(launch).namespace(0),
            rank: Some(0),
        },
    }])
}

#[test]
fn a_lasting_name_is_published_once_and_read_often() {
    let (mut names, keys) = (NameService::default(), ["sea".into()]);
    assert_eq!(publish(&mut names, 0, "a", false), [Answer::Done]);
    assert_eq!(publish(&mut names, 0, "b", false), [Answer::Duplicate]);
    for _ in 0..2 {
        assert_eq!(names.lookup(secret(0), &keys), found(0, "a"));
    }
    let stranger = member(0, Some(5));
    assert_eq!(names.unpublish(stranger, &[]), Answer::Done);
    assert_eq!(names.unpublish(stranger, &keys), Answer::Done);
    assert_eq!(names.unpublish(stranger, &keys), Answer::NotFound);
}

#[test]
fn a_launch_finds_its_own_name_first_and_withdraws_no_other() {
    let (mut names, keys) = (NameService::default(), ["sea".into()]);
    assert_eq!(publish(&mut names, 1, "a", false), [Answer::Done]);
    assert_eq!(publish(&mut names, 2, "b", false), [Answer::Done]);
    assert_eq!(names.lookup(secret(2), &keys), found(2, "b"));
    assert_eq!(names.unpublish(member(0, Some(0)), &keys), Answer::NotFound);
    assert_eq!(names.lookup(secret(0), &keys), found(1, "a"));
    names.forget_launch(secret(1));
    assert_eq!(names.lookup(secret(0), &keys), found(2, "b"));
}

#[test]
fn entries_that_are_read_once_meet_their_readers_one_to_one() {
    let (mut names, keys) = (NameService::default(), ["sea".into()]);
    names.waiters.push(Waiter {
        requester: requester(1, 1),
        keys: keys.to_vec(),
        since: Duration::ZERO,
        is_reported: false,
    });
    assert_eq!(
        publish(&mut names, 0, "a", true),
        [Answer::Done, found(0, "a")]
    );
    for value in ["b", "c"] {
        assert_eq!(publish(&mut names, 0, value, true), [Answer::Done]);
    }
    for expected in [found(0, "b"), found(0, "c"), Answer::NotFound] {
        assert_eq!(names.lookup(secret(0), &keys), expected);
    }
}
