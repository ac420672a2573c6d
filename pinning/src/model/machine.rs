//! A machine as the planner sees it: a flat list of hardware threads that know their ancestors.
//!
//! Threads are in hwloc's logical order, so the threads of any one object are consecutive.

use serde::{Deserialize, Serialize};

use super::{CpuSet, Level};

/// The online hardware of a host, usable or not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// Every online hardware thread, neighbours together.
    pub threads: Vec<Thread>,
    /// The CPUs of the cpuset.
    pub allowed: CpuSet,
    /// The NUMA nodes of the cpuset, those without CPUs included.
    pub nodes: CpuSet,
    /// The CPUs next to the request's `near_device`, if the host has that device.
    pub near_device: Option<CpuSet>,
}

/// One hardware thread, which the kernel calls a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// By level, from [`Level::Thread`] to [`Level::Socket`].
    pub(crate) ids: [Option<u32>; 7],
    /// Higher on a faster kind of core.
    pub(crate) speed: u32,
}

impl Thread {
    pub(crate) fn new(cpu: u32) -> Self {
        let mut ids = [None; 7];
        ids[Level::Thread as usize] = Some(cpu);
        Self { ids, speed: 0 }
    }

    /// The kernel's number.
    pub fn cpu(&self) -> u32 {
        self.id(Level::Thread).unwrap_or_default()
    }

    /// Tells this thread's object at `level` from the others. A NUMA node has the kernel's number.
    pub fn id(&self, level: Level) -> Option<u32> {
        self.ids.get(level as usize).copied().unwrap_or(Some(0))
    }
}

impl Level {
    /// Cuts threads that are in logical order into the objects of this level.
    pub fn objects(self, threads: &[Thread]) -> impl Iterator<Item = &[Thread]> {
        threads.chunk_by(move |a, b| match (a.id(self), b.id(self)) {
            // Where the system shows no cores, each thread stands for one.
            (None, None) => self != Self::Core,
            (a, b) => a == b,
        })
    }

    /// The [`objects`](Self::objects) that hold any of `cpus`.
    pub(crate) fn objects_overlapping<'a>(
        self,
        threads: &'a [Thread],
        cpus: &CpuSet,
    ) -> impl Iterator<Item = &'a [Thread]> {
        self.objects(threads).filter(|object| cpus.overlaps(object))
    }

    pub(crate) fn is_cache(self) -> bool {
        (Self::L1..=Self::L3).contains(&self)
    }
}

impl<'a> FromIterator<&'a Thread> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a Thread>>(threads: I) -> Self {
        threads.into_iter().map(Thread::cpu).collect()
    }
}

impl CpuSet {
    /// Whether any of `threads` is a member.
    pub(crate) fn overlaps(&self, threads: &[Thread]) -> bool {
        threads.iter().any(|thread| self.contains(thread.cpu()))
    }

    /// Those of `threads` that are members, in the same order.
    pub(crate) fn select(&self, threads: &[Thread]) -> Vec<Thread> {
        let is_member = |thread: &&Thread| self.contains(thread.cpu());
        threads.iter().filter(is_member).copied().collect()
    }
}
