//! What the ranks of each launch hold on this host, so that the ranks which it spawns can avoid that.
//!
//! All worlds of a launch on one host are planned by one process, so a table in memory is enough.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::RunningRank;
use crate::plan::HostPlan;

/// The launch and the ranks of each world that runs here.
static WORLDS: Mutex<BTreeMap<u64, (String, Vec<RunningRank>)>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a world in the table until it is dropped.
#[derive(Debug)]
pub(super) struct WorldEntry(u64);

impl WorldEntry {
    pub(super) fn new(launch: &str, plan: &HostPlan) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let ranks = plan.ranks.iter().map(|rank| RunningRank {
            cpus: (rank.cpus.clone().filter(|_| rank.pinned)).unwrap_or_default(),
            gpus: rank.gpus.clone(),
        });
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&WORLDS).insert(id, (launch.into(), ranks.collect()));
        Self(id)
    }
}

impl Drop for WorldEntry {
    fn drop(&mut self) {
        lock(&WORLDS).remove(&self.0);
    }
}

/// The ranks of `launch` that run here, and a guard to hold until the new world is in the table.
/// Without it, two worlds that are spawned at once would choose the same cores.
pub(super) fn running_ranks(launch: &str) -> (Vec<RunningRank>, MutexGuard<'static, ()>) {
    static PLANNING_A_SPAWN: Mutex<()> = Mutex::new(());
    let guard = lock(&PLANNING_A_SPAWN);
    let worlds = lock(&WORLDS);
    let own = worlds.values().filter(|(name, _)| name == launch);
    (own.flat_map(|(_, ranks)| ranks.clone()).collect(), guard)
}
