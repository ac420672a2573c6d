//! The launches of a session: where the messages of each go, and what each has open on the hosts.
//!
//! A launch that has disconnected stays in the table, and so keeps its slots, until the last of its
//! processes is gone.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rankrun_tree::protocol::{Down, Ending, Order, QueryId, Stream, WorldId};
use tokio::sync::mpsc::UnboundedSender;

use super::FromSession;

/// A launch that is connected, or whose ranks have yet to end.
#[derive(Default)]
pub(super) struct LaunchState {
    /// `None` once it has disconnected.
    replies: Option<UnboundedSender<FromSession>>,
    pub(super) open_worlds: BTreeSet<u32>,
    pub(super) open_queries: BTreeSet<u32>,
    /// Passed to the local proxy just before the next `Order::Start`, which makes it look for it.
    pub(super) stdin: Option<Arc<OwnedFd>>,
}

impl LaunchState {
    /// Whether any host works for this launch.
    fn is_busy(&self) -> bool {
        !(self.open_worlds.is_empty() && self.open_queries.is_empty())
    }
}

/// The launches, by number.
#[derive(Default)]
pub(super) struct LaunchTable(HashMap<u32, LaunchState>);

impl LaunchTable {
    pub(super) fn connect(&mut self, number: u32, replies: UnboundedSender<FromSession>) {
        self.0.entry(number).or_default().replies = Some(replies);
    }

    /// Returns the messages that end whatever the launch still has open on the hosts.
    pub(super) fn disconnect(&mut self, number: u32) -> Vec<Down> {
        let Some(launch) = self.0.get_mut(&number) else {
            return Vec::new();
        };
        launch.replies = None;
        let kills = launch.open_worlds.iter().flat_map(|&world| {
            // Nobody reads the output any more, so it must not hold the world open.
            let credits = Stream::BOTH.map(Order::unlimited_credit).into_iter();
            let orders = credits.chain([Order::LimitDrain, Order::End(Ending::KILL)]);
            let world_id = WorldId {
                launch: number,
                world,
            };
            orders.map(move |order| Down::Order {
                world_id,
                to: None,
                order,
            })
        });
        let cancel = |query| {
            Down::CancelQuery(QueryId {
                launch: number,
                number: query,
            })
        };
        let queries = std::mem::take(&mut launch.open_queries);
        kills.chain(queries.into_iter().map(cancel)).collect()
    }

    /// Removes a launch that has disconnected and has no open world. Returns whether it did.
    pub(super) fn remove_if_gone(&mut self, number: u32) -> bool {
        let is_gone =
            |launch: &LaunchState| launch.replies.is_none() && launch.open_worlds.is_empty();
        self.0.get(&number).is_some_and(is_gone) && self.0.remove(&number).is_some()
    }

    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut LaunchState> {
        self.0.get_mut(&number)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any host works for any launch.
    pub(super) fn is_busy(&self) -> bool {
        self.0.values().any(LaunchState::is_busy)
    }

    /// How many connected launches have work on the hosts, or wait for slots.
    pub(super) fn count_active(&self, is_waiting: impl Fn(u32) -> bool) -> usize {
        let is_active = |&(&number, launch): &(&u32, &LaunchState)| {
            launch.replies.is_some() && (launch.is_busy() || is_waiting(number))
        };
        self.0.iter().filter(is_active).count()
    }

    pub(super) fn open_worlds(&self) -> HashSet<WorldId> {
        let worlds = self.0.iter().flat_map(|(&launch, state)| {
            (state.open_worlds.iter()).map(move |&world| WorldId { launch, world })
        });
        worlds.collect()
    }

    pub(super) fn reply(&self, number: u32, message: FromSession) {
        if let Some(replies) = self
            .0
            .get(&number)
            .and_then(|launch| launch.replies.as_ref())
        {
            let _ = replies.send(message);
        }
    }

    pub(super) fn broadcast(&self, message: &FromSession) {
        for &number in self.0.keys() {
            self.reply(number, message.clone());
        }
    }
}
