//! How long staged data takes through the real session, relays and links.
//!
//! A launch reads its files on threads, which a virtual clock cannot wait for. So this stands in
//! for the launch, with the same fan-out and window, and the hosts take pieces without writing them.

use std::sync::Arc;
use std::time::Duration;

use rankrun_tree::protocol::staging::{PIECE_SIZE, PIECE_WINDOW, Piece};
use rankrun_tree::protocol::{Bootstrap, Query, QueryReply};

use super::Simulation;
use super::cluster::Model;
use super::tests::CLUSTER;
use crate::launch::staging::fan_out_for;
use crate::placement::Host;
use crate::session::{FromSession, Session, ToSession};

const BYTES: u64 = 20_000_000;
/// 400 Mbit/s.
const BYTES_PER_SECOND: f64 = 50e6;

/// From the start of the launch until all hosts have [`BYTES`].
fn staging_time(bootstrap: Bootstrap, hosts: u32) -> Duration {
    let simulation = Simulation {
        model: Model {
            bytes_per_second: BYTES_PER_SECOND,
            ..CLUSTER
        },
        seed: 0,
        hosts,
        bootstrap,
        fan_out: 32,
        cyclic: false,
        time_limit: Duration::ZERO,
        scripts: Vec::new(),
    };
    let connector = simulation.into_root();
    let clock = connector.cluster.clock.clone();
    clock.clone().block_on(async move {
        let mut client = Session::with_connector(connector, None, false).client();
        client.send(ToSession::Narrow(fan_out_for(BYTES)));
        let host = |number| Host {
            name: format!("n{number}"),
            ..Host::default()
        };
        client.send(ToSession::Reach(
            (0..hosts).map(|n| (host(n), false)).collect(),
        ));
        // The hosts' ids, and then each host's answer.
        for _ in 0..=hosts {
            client.receive().await;
        }
        let (id, hosts, query) = (0, (0..hosts).collect(), Query::Stage(Arc::default()));
        client.send(ToSession::Query { id, hosts, query });

        let piece = Piece {
            spans: Vec::new(),
            data: vec![0; PIECE_SIZE].into(),
        };
        let (all, mut sent, mut taken) = (BYTES.div_ceil(PIECE_SIZE as u64), 0, 0);
        while taken < all {
            while sent < all.min(taken + PIECE_WINDOW) {
                let piece = piece.clone();
                client.send(ToSession::Piece { id, piece });
                sent += 1;
            }
            match client.receive().await {
                Some(FromSession::QueryReply {
                    reply: QueryReply::Taken(pieces),
                    ..
                }) => taken = pieces,
                other => panic!("{other:?}"),
            }
        }
        clock.now()
    })
}

#[test]
fn staging_to_four_times_the_hosts_takes_at_most_half_as_long_again() {
    for bootstrap in [Bootstrap::Slurm, Bootstrap::Ssh] {
        let [few, many] = [16, 64].map(|hosts| staging_time(bootstrap, hosts));
        println!("{bootstrap:?}: {few:.2?} to 16 hosts, {many:.2?} to 64");
        // The root sends two copies, so a time below this would have skipped some.
        assert!(few.as_secs_f64() >= 2.0 * BYTES as f64 / BYTES_PER_SECOND);
        assert!(many <= few.mul_f64(1.5), "{few:?}, then {many:?}");
    }
}
