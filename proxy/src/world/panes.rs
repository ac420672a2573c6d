//! The ranks whose terminal is shown in a pane on the launcher's host.

use std::os::fd::OwnedFd;

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Ranks, World};
use crate::ranks::stdin::{self, Piece, Readers};

/// A rank that has started with a pane.
pub(super) struct Pane {
    /// Its local rank.
    index: usize,
    keys: UnboundedSender<Piece>,
    feed: tokio::task::AbortHandle,
}

impl<R: Ranks> World<R> {
    /// Starts to write a pane's keys to `terminal`, which is that of the local rank `index`.
    pub(super) fn add_pane(&mut self, index: usize, rank: u32, terminal: OwnedFd) {
        let (keys, inbox) = unbounded_channel();
        let feed = stdin::feed(
            vec![terminal],
            Readers::Pane(rank),
            inbox,
            self.reporter.clone(),
        );
        let feed = self.tasks.spawn(feed);
        self.panes.insert(rank, Pane { index, keys, feed });
    }

    pub(super) fn press_keys(&self, rank: u32, keys: Bytes) {
        if let Some(pane) = self.panes.get(&rank) {
            let _ = pane.keys.send(Piece::Data(keys));
        }
    }

    pub(super) fn resize_pane(&self, rank: u32, size: (u16, u16)) {
        if let Some(pane) = self.panes.get(&rank) {
            self.outputs.resize_pane(pane.index, size);
        }
    }

    /// Closes the master of a rank's terminal, at which the kernel sends the rank SIGHUP.
    pub(super) fn hang_up(&mut self, rank: u32) {
        if let Some(pane) = self.panes.remove(&rank) {
            pane.feed.abort();
            self.outputs.close_pane(pane.index);
        }
    }

    /// Whether a rank that still runs has a pane, and so may be waiting for the user.
    pub(super) fn may_await_user(&self) -> bool {
        let runs = |pane: &Pane| self.local_ranks.ranks[pane.index].pid.is_some();
        self.panes.values().any(runs)
    }
}
