//! The slot allocator of a pool. No I/O: requests go in, and answers come out.
//!
//! No slot has two holders. Launches are served in the order of their numbers. One may overtake an
//! earlier one only on hosts that the earlier cannot use, so none starves.
//!
//! Every request is granted in the end, so no launch runs without slots. One that is too large
//! takes whole hosts. One that needs a host that is down is told so first, and keeps its place in
//! the queue while the launch decides whether to do without that host or to try it again.

mod host_slots;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};

use rankrun_pinning::Share;
use rankrun_tree::protocol::HostId;
use serde::{Deserialize, Serialize};

use self::host_slots::HostSlots;

/// The slots that a launch needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SlotRequest {
    /// The hosts that the launch may use, each once, in order of preference.
    pub(crate) hosts: Vec<HostRequest>,
    pub(crate) relocation: RelocationPolicy,
    /// Whether to grant slots on hosts that are down, so that the launch can try them again.
    pub(crate) retries_hosts: bool,
}

/// What a launch wants of one host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct HostRequest {
    pub(crate) host: HostId,
    /// How many ranks the host would get outside the pool.
    pub(crate) usual: u32,
    /// The most ranks that may be moved to the host.
    pub(crate) most: u32,
    /// Into how many [cells](host_slots) the host is divided. Never 0.
    pub(crate) cells: u32,
    /// How many cells one rank needs. Never 0.
    pub(crate) cells_per_rank: u32,
}

impl HostRequest {
    /// How many cells `ranks` ranks take: at most the whole host.
    fn cost(&self, ranks: u32) -> u32 {
        ranks.saturating_mul(self.cells_per_rank).min(self.cells)
    }
}

/// Where ranks may go when the hosts that they were placed on are busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RelocationPolicy {
    Nowhere,
    /// To other hosts, in the same numbers.
    SameCounts,
    /// To any free slots, on one host if they can.
    Together,
    /// To any free slots, on as many hosts as they can.
    Apart,
}

/// The answer to a [`SlotRequest`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum SlotAnswer {
    Granted(Vec<Grant>),
    /// These hosts are down. A launch that waits for slots must ask again.
    Down(Vec<HostId>),
}

/// The slots that a launch holds on one host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) host: HostId,
    pub(crate) ranks: u32,
    pub(crate) share: Share,
}

struct Waiting {
    request: SlotRequest,
    state: WaitState,
}

#[derive(Clone, Copy, PartialEq)]
enum WaitState {
    /// The request would fit if the pool were idle.
    Fits,
    /// It would not, so it takes the whole of each host that has too few slots.
    TooLarge,
    /// It was answered with [`SlotAnswer::Down`], and only holds its place in the queue.
    Replanning,
}

#[derive(Default)]
pub(crate) struct Slots {
    /// Indexed by [`HostId`]. A host that is not the pool's has no slots.
    hosts: Vec<HostSlots>,
    waiting: BTreeMap<u32, Waiting>,
    held: HashMap<u32, Vec<Grant>>,
    answers: VecDeque<(u32, SlotAnswer)>,
}

impl Slots {
    /// An allocator for hosts with these numbers of slots.
    pub(crate) fn new(slots: impl IntoIterator<Item = (HostId, u32)>) -> Self {
        let mut hosts = Vec::new();
        for (id, slots) in slots {
            hosts.resize_with(hosts.len().max(id as usize + 1), || HostSlots::new(0));
            hosts[id as usize].slots = slots;
        }
        Self {
            hosts,
            ..Self::default()
        }
    }

    /// The next answer, and the launch that it is for.
    pub(crate) fn poll_answer(&mut self) -> Option<(u32, SlotAnswer)> {
        self.answers.pop_front()
    }

    /// Queues a launch's request. `None` asks only which hosts are down.
    pub(crate) fn request(&mut self, launch: u32, request: impl Into<Option<SlotRequest>>) {
        match request.into() {
            Some(request) => self.queue(launch, request),
            None => self.answer_down(launch),
        }
        self.serve();
    }

    /// Takes back what `launch` holds, or its place in the queue.
    pub(crate) fn release(&mut self, launch: u32) {
        self.waiting.remove(&launch);
        for Grant { host, share, .. } in self.held.remove(&launch).unwrap_or_default() {
            self.hosts[host as usize].release(&share.slots);
        }
        self.serve();
    }

    pub(crate) fn is_waiting(&self, launch: u32) -> bool {
        self.waiting.contains_key(&launch)
    }

    /// A host is lost, or is back. One that is not the pool's is ignored.
    pub(crate) fn set_up(&mut self, host: HostId, is_up: bool) {
        match self.hosts.get_mut(host as usize) {
            Some(host) if host.slots > 0 => host.is_up = is_up,
            _ => return,
        }
        for (launch, waiting) in std::mem::take(&mut self.waiting) {
            match waiting.state {
                WaitState::Replanning => drop(self.waiting.insert(launch, waiting)),
                WaitState::Fits | WaitState::TooLarge => self.queue(launch, waiting.request),
            }
        }
        self.serve();
    }

    fn answer_down(&mut self, launch: u32) {
        let down = (0..)
            .zip(&self.hosts)
            .filter_map(|(id, host)| (!host.is_up).then_some(id));
        self.answers
            .push_back((launch, SlotAnswer::Down(down.collect())));
    }

    fn queue(&mut self, launch: u32, request: SlotRequest) {
        if request.hosts.is_empty() {
            self.waiting.remove(&launch);
            return self
                .answers
                .push_back((launch, SlotAnswer::Granted(Vec::new())));
        }
        let is_missing =
            |wanted: &HostRequest| wanted.usual > 0 && !self.is_usable(&request, wanted);
        let state = if self
            .fit(&request, WaitState::Fits, |wanted| wanted.cells)
            .is_some()
        {
            WaitState::Fits
        } else if request.hosts.iter().any(is_missing) {
            self.answer_down(launch);
            WaitState::Replanning
        } else {
            WaitState::TooLarge
        };
        self.waiting.insert(launch, Waiting { request, state });
    }

    fn is_usable(&self, request: &SlotRequest, wanted: &HostRequest) -> bool {
        self.hosts[wanted.host as usize].is_up || request.retries_hosts && wanted.usual > 0
    }

    /// Grants every request that fits now. One that must wait closes its hosts to later launches.
    fn serve(&mut self) {
        let mut is_open = Vec::from_iter(self.hosts.iter().map(|host| host.slots > 0));
        let mut next = 0;
        while is_open.contains(&true)
            && let Some((&launch, Waiting { request, state })) = self.waiting.range(next..).next()
        {
            next = launch.saturating_add(1);
            if !request
                .hosts
                .iter()
                .any(|wanted| is_open[wanted.host as usize])
            {
                continue;
            }
            let free = |wanted: &HostRequest| match is_open[wanted.host as usize] {
                true => self.hosts[wanted.host as usize].free(wanted),
                false => 0,
            };
            let Some(counts) = self.fit(request, *state, free) else {
                request
                    .hosts
                    .iter()
                    .for_each(|wanted| is_open[wanted.host as usize] = false);
                continue;
            };
            let used = request
                .hosts
                .iter()
                .zip(counts)
                .filter(|(_, ranks)| *ranks > 0);
            let grants = used.map(|(wanted, ranks)| {
                let host_slots = &mut self.hosts[wanted.host as usize];
                let slots = host_slots.take(wanted, ranks);
                Grant {
                    host: wanted.host,
                    ranks,
                    share: Share {
                        slots,
                        of: host_slots.slots,
                    },
                }
            });
            let grants: Vec<_> = grants.collect();
            self.waiting.remove(&launch);
            self.held.insert(launch, grants.clone());
            self.answers
                .push_back((launch, SlotAnswer::Granted(grants)));
        }
    }

    /// How many ranks each requested host gets, if the usable hosts have room with these `free`
    /// cells.
    fn fit(
        &self,
        request: &SlotRequest,
        state: WaitState,
        free: impl Fn(&HostRequest) -> u32,
    ) -> Option<Vec<u32>> {
        if state == WaitState::Replanning {
            return None;
        }
        let (hosts, relocation) = (&request.hosts, request.relocation);
        let free = |wanted: &HostRequest| u32::from(self.is_usable(request, wanted)) * free(wanted);
        let holds = |wanted: &HostRequest, ranks| {
            (state == WaitState::TooLarge || ranks <= self.hosts[wanted.host as usize].slots)
                && wanted.cost(ranks) <= free(wanted)
        };
        let usual = hosts.iter().map(|wanted| wanted.usual);
        if hosts.iter().all(|wanted| holds(wanted, wanted.usual)) {
            return Some(usual.collect());
        }

        let room = hosts
            .iter()
            .map(|wanted| (free(wanted) / wanted.cells_per_rank).min(wanted.most));
        let (room, mut left): (Vec<_>, u32) = (room.collect(), usual.clone().sum());
        let mut counts = vec![0; hosts.len()];
        let mut give = |index: usize, most: u32, left: &mut u32| {
            let ranks = most.min(room[index] - counts[index]).min(*left);
            counts[index] += ranks;
            *left -= ranks;
            ranks
        };
        match relocation {
            RelocationPolicy::Nowhere => {}
            RelocationPolicy::SameCounts => {
                let mut remaining = usual.filter(|&ranks| ranks > 0).peekable();
                for (index, wanted) in hosts.iter().enumerate() {
                    if let Some(ranks) = remaining.next_if(|&ranks| holds(wanted, ranks)) {
                        (counts[index], left) = (ranks, left - ranks);
                    }
                }
            }
            RelocationPolicy::Together => {
                let whole = room.iter().position(|&ranks| ranks >= left);
                for index in whole.into_iter().chain(0..hosts.len()) {
                    give(index, u32::MAX, &mut left);
                }
            }
            RelocationPolicy::Apart => {
                while (0..hosts.len())
                    .map(|index| give(index, 1, &mut left))
                    .sum::<u32>()
                    > 0
                {}
            }
        }
        (left == 0).then_some(counts)
    }
}
