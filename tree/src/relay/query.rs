//! One open query at one node: which branches are not done, and how many pieces each has taken.
//!
//! The parent hears only of the slowest branch. So the launcher's window covers the whole tree, and
//! no node has to hold data back.

use std::collections::BTreeMap;

use super::Branch;

pub(super) struct QueryRoute {
    /// The branches that are not done, with the number of pieces that each has taken.
    open: BTreeMap<Branch, u64>,
    /// The number that the parent last heard.
    reported: u64,
}

impl QueryRoute {
    pub(super) fn new(branches: impl IntoIterator<Item = Branch>) -> Self {
        Self {
            open: branches.into_iter().map(|branch| (branch, 0)).collect(),
            reported: 0,
        }
    }

    pub(super) fn branches(&self) -> Vec<Branch> {
        self.open.keys().copied().collect()
    }

    /// Notes that `branch` is done. Returns whether all are.
    pub(super) fn close(&mut self, branch: Branch) -> bool {
        self.open.remove(&branch);
        self.open.is_empty()
    }

    pub(super) fn note_taken(&mut self, branch: Branch, pieces: u64) {
        self.open.entry(branch).and_modify(|taken| *taken = pieces);
    }

    /// How many pieces every open branch has taken, if that is news to the parent.
    pub(super) fn poll_taken(&mut self) -> Option<u64> {
        let mut least = u64::MAX;
        for &taken in self.open.values() {
            if taken <= self.reported {
                return None;
            }
            least = least.min(taken);
        }
        self.reported = least;
        Some(least)
    }
}
