//! Finds and ends orphans: the processes that a world's ranks left behind on this host.
//!
//! A proxy may serve several worlds, so an orphan has to be traced to its own. A process can clear its
//! environment and leave its process group and session, but it keeps its resource limits. So a
//! world's ranks start with a *tag*: a unique soft value, too large to have an effect, for a limit
//! that was unlimited. An orphan without a tag is traced by its process group. If that fails too, it
//! is killed when the proxy ends.
//!
//! The world of a plain launch gets no tag if nothing else on its proxy can leave an untagged orphan.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use rankrun_process::Limit;
use rankrun_process::orphans::{Orphan, orphans};
use rankrun_tree::protocol::{Ending, WaitFor, WorldId};

/// How long a pipeline's reader, such as `tee`, gets to drain its pipe. It exits once the writer
/// is killed, and what it still holds is often the reason for the failure.
const PIPE_DRAIN_TIME: Duration = Duration::from_millis(500);

/// The first of these that is unlimited carries the tag. Desktop sessions often set the first,
/// which is in microseconds and applies to real-time tasks only. Linux ignores the second.
const TAG_RESOURCES: [Resource; 2] = [Resource::RLIMIT_RTTIME, Resource::RLIMIT_LOCKS];
/// A tag is this bit, the proxy's pid (22 bits), and a serial number of [`SERIAL_BITS`].
const TAG_BASE: u64 = 1 << 62;
const SERIAL_BITS: u32 = 40;

/// Hands out the tags by which the worlds of one proxy tell their orphans apart.
#[derive(Debug, Default)]
pub(crate) struct OrphanTags {
    next_serial: AtomicU64,
    has_children: AtomicBool,
}

impl OrphanTags {
    /// Notes that this proxy starts other proxies, whose ssh or srun may leave untagged orphans.
    pub(crate) fn note_children(&self) {
        self.has_children.store(true, Ordering::Relaxed);
    }

    /// Starts to track the orphans of the world `id`.
    pub(crate) fn join(&self, id: WorldId) -> WorldCleanup {
        // Launch 0 has ranks only outside a pool, where no other launch shares the proxy.
        let owns_untagged =
            (id.launch, id.world) == (0, 0) && !self.has_children.load(Ordering::Relaxed);
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        WorldCleanup {
            mark: format!("{}.{}.{}", std::process::id(), id.launch, id.world),
            tag: (!owns_untagged).then(|| own_tags().start + serial),
            groups: HashSet::new(),
            signalled: HashSet::new(),
            first_kill: None,
        }
    }
}

/// This proxy's tags, which differ from those of a launch inside or around it.
fn own_tags() -> Range<u64> {
    let start = TAG_BASE | (u64::from(std::process::id()) << SERIAL_BITS);
    start..start + (1 << SERIAL_BITS)
}

/// The limit that carries this proxy's tags. A tag that the proxy inherited counts as unlimited.
fn tag_resource() -> Option<Resource> {
    let is_unlimited = |resource| matches!(getrlimit(resource), Ok((TAG_BASE.., RLIM_INFINITY)));
    TAG_RESOURCES.into_iter().find(|&kind| is_unlimited(kind))
}

/// Tracks and ends the orphans of one world.
pub(crate) struct WorldCleanup {
    mark: String,
    /// `None` for a world that owns every untagged orphan.
    tag: Option<u64>,
    /// The process groups of the world's ranks. That of a rank with a pane names its session too.
    groups: HashSet<Pid>,
    /// The groups that have had the signal which ends the world.
    signalled: HashSet<Pid>,
    first_kill: Option<Instant>,
}

impl WorldCleanup {
    /// The value of [`JOB_VARIABLE`](rankrun_tree::protocol::JOB_VARIABLE) for this world.
    pub(crate) fn mark(&self) -> &str {
        &self.mark
    }

    /// The resource limit that tags the world's ranks.
    pub(crate) fn tag_limit(&self) -> Option<Limit> {
        Some(Limit {
            soft: self.tag?,
            hard: RLIM_INFINITY,
            resource: tag_resource()? as u32,
        })
    }

    pub(crate) fn note_rank(&mut self, pid: Pid) {
        self.groups.insert(pid);
    }

    pub(crate) fn note_signalled(&mut self, groups: impl Iterator<Item = Pid>) {
        self.signalled.extend(groups);
    }

    /// Kills the orphans that `ending` does not wait for; without an ending, none. Returns the names
    /// of all that are not gone yet, except spared daemons.
    pub(crate) fn end_orphans(&mut self, ending: Option<Ending>) -> Vec<String> {
        let mut remaining = Vec::new();
        for orphan in self.own_orphans() {
            let waits = match ending {
                None => true,
                Some(ending) if orphan.is_daemon(&self.groups) && ending.spare_daemons => continue,
                Some(ending) => {
                    !orphan.is_daemon(&self.groups)
                        && self.should_wait_for(&orphan, ending.wait_for)
                }
            };
            remaining.push(orphan.name());
            if !waits {
                let _ = kill(orphan.pid, Signal::SIGKILL);
                if self
                    .first_kill
                    .is_some_and(|first| first.elapsed() >= PIPE_DRAIN_TIME)
                {
                    // Kill the whole group: a process that keeps forking outruns single kills.
                    let _ = killpg(orphan.group, Signal::SIGKILL);
                }
            }
        }
        remaining
    }

    fn own_orphans(&self) -> Vec<Orphan> {
        let mut orphans = orphans();
        if !orphans.is_empty() {
            let (resource, tags) = (tag_resource(), own_tags());
            orphans.retain(|orphan| {
                let limit = resource.and_then(|resource| orphan.soft_limit(resource));
                let tag = limit.filter(|limit| tags.contains(limit));
                tag == self.tag || tag.is_none() && self.groups.contains(&orphan.group)
            });
        }
        orphans
    }

    fn should_wait_for(&mut self, orphan: &Orphan, wait_for: WaitFor) -> bool {
        match wait_for {
            WaitFor::Leftovers => true,
            WaitFor::Handlers(signal @ 1..32) => {
                // `timeout` makes a group of its own, which the ranks' signal did not reach.
                if self.signalled.insert(orphan.group) {
                    let _ = killpg(orphan.group, Signal::try_from(signal).ok());
                }
                // One that ignores the signal, or started too late to get it, is not waited for.
                orphan.handles(signal)
            }
            WaitFor::Handlers(_) | WaitFor::Nothing => {
                let since = self.first_kill.get_or_insert_with(Instant::now).elapsed();
                since < PIPE_DRAIN_TIME && orphan.reads_a_pipe()
            }
        }
    }
}
