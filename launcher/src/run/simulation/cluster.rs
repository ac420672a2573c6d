//! The modelled machines: what things cost on them, and what is measured there during a run.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rankrun_tree::link::Link;
use rankrun_tree::protocol::{HostId, Phase, WorldSpec};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::clock::VirtualClock;
use super::script::Step;
use crate::Controller;

/// What things cost.
#[derive(Clone, Copy)]
pub(super) struct Model {
    pub(super) delay: Duration,
    /// Up to this much is added to each delay, each login, and each step of a rank.
    pub(super) jitter: Duration,
    /// How fast a machine sends, over all its links together.
    pub(super) bytes_per_second: f64,
    /// A machine starts one ssh after another, and each then takes a while to log in. A scheduler
    /// takes as long as one login for all hosts.
    pub(super) ssh_start: Duration,
    pub(super) ssh_login: Duration,
    /// Under a scheduler, one host in this many cannot connect to any but the launcher's.
    pub(super) reaches_only_root: Option<u32>,
    /// How long the reader of the output takes for each piece.
    pub(super) read_time: Duration,
}

/// A host, or `None` for the launcher's machine.
pub(super) type MachineId = Option<HostId>;

/// What all the models of one run share.
pub(super) struct Cluster {
    pub(super) model: Model,
    pub(super) seed: u64,
    pub(super) clock: Arc<VirtualClock>,
    /// By rank.
    pub(super) scripts: Vec<Vec<Step>>,
    /// One copy for all hosts. A copy for each of 10,000 hosts would take gigabytes.
    pub(super) spec: OnceLock<Arc<WorldSpec>>,
    pub(super) controller: OnceLock<Controller>,
    pub(super) state: Mutex<ClusterState>,
}

#[derive(Default)]
pub(super) struct ClusterState {
    machines: HashMap<MachineId, Machine>,
    /// The steps that ranks have taken, in order of time.
    pub(super) steps: Vec<TakenStep>,
    pub(super) last_join: Duration,
    pub(super) last_fence_end: Duration,
    /// The cost of the output that has reached the launch, and that the reader has not taken.
    pub(super) unread: u32,
    pub(super) most_unread: u32,
    /// The bytes that ranks have written, and that the reader has not taken.
    pub(super) backlog: usize,
    pub(super) largest_backlog: usize,
}

#[derive(Default)]
pub(super) struct Machine {
    pub(super) parent: MachineId,
    /// The parent, once the link to it is broken.
    pub(super) cut_from: watch::Sender<Option<MachineId>>,
    /// Where it accepts its children, under a scheduler.
    pub(super) port: Option<UnboundedSender<(HostId, Link)>>,
    /// When it has started every ssh, and sent every byte, that it has queued.
    pub(super) ssh_free_at: Duration,
    pub(super) network_free_at: Duration,
    pub(super) open_links: usize,
    pub(super) bytes_sent: usize,
    pub(super) running_ranks: usize,
}

/// A step of some rank, with that rank's phase before it.
#[derive(Clone, Copy, Debug)]
pub(super) struct TakenStep {
    pub(super) time: Duration,
    pub(super) step: Step,
    pub(super) phase: Phase,
}

impl Cluster {
    pub(super) fn state(&self) -> MutexGuard<'_, ClusterState> {
        self.state.lock().unwrap()
    }

    /// A share of the model's jitter. It depends on the seed and `key` alone, and so not on the
    /// order in which tokio polls tasks.
    pub(super) fn jitter(&self, key: impl Hash) -> Duration {
        let mut hasher = DefaultHasher::new();
        (self.seed, key).hash(&mut hasher);
        let share = hasher.finish() as f64 / u64::MAX as f64;
        self.model.jitter.mul_f64(share)
    }
}

impl ClusterState {
    pub(super) fn machine(&mut self, id: MachineId) -> &mut Machine {
        self.machines.entry(id).or_default()
    }

    pub(super) fn note_written(&mut self, size: usize) {
        self.backlog += size;
        self.largest_backlog = self.largest_backlog.max(self.backlog);
    }

    /// Breaks the link from `host` to its parent.
    pub(super) fn cut(&mut self, host: HostId) {
        let machine = self.machine(Some(host));
        machine.cut_from.send_replace(Some(machine.parent));
    }

    /// How many ranks run on hosts that the launcher can still reach.
    pub(super) fn reachable_ranks(&self) -> usize {
        let reachable = self.machines.values().filter(|m| self.is_reachable(m));
        reachable.map(|machine| machine.running_ranks).sum()
    }

    fn is_reachable(&self, machine: &Machine) -> bool {
        let parent = machine.parent.map(|id| &self.machines[&Some(id)]);
        machine.cut_from.borrow().is_none() && parent.is_none_or(|parent| self.is_reachable(parent))
    }
}
