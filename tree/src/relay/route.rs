//! One world's state at one node: which branches it runs on, and what they have reported.
//!
//! Reports that speak for a subtree are merged here, so that a parent hears each of them once,
//! however many hosts lie below. `Done` goes up only after all the output that came before it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bytes::BytesMut;
use rankrun_pmi::Collective;

use super::collectives::Joiner;
use super::{Action, Branch};
use crate::flow_control::{self, Credit, PendingCredit};
use crate::protocol::dynamic::{DynamicOrder, DynamicReport, Entry};
use crate::protocol::{Down, FencePiece, HostId, Order, Report, Stream, Up, WorldId};

/// Fence data goes up in pieces of about this size, without waiting for the slowest branch.
const FENCE_PIECE: usize = 256 << 10;

pub(super) struct WorldRoute {
    world_id: WorldId,
    /// The branches that are not done, and the output credit still to return to each.
    open: BTreeMap<Branch, [PendingCredit; 2]>,
    branches: BTreeSet<Branch>,
    /// The branches that have yet to send the last piece of the current fence.
    outside_fence: BTreeSet<Branch>,
    /// The branches that have yet to report `RanksEnded`.
    with_ranks: BTreeSet<Branch>,
    /// The branches that have yet to confirm an `Order::Stop`.
    not_stopped: BTreeSet<Branch>,
    fence_data: BytesMut,
    pub(super) collectives: Joiner,
    reported_uses_pmi: bool,
    reported_fence_entered: bool,
    credit: [Credit; 2],
    /// Output that waits for the parent's credit.
    held: [VecDeque<(Branch, Report)>; 2],
}

impl WorldRoute {
    pub(super) fn new(world_id: WorldId, branches: BTreeSet<Branch>) -> Self {
        Self {
            world_id,
            open: branches.iter().map(|&b| (b, Default::default())).collect(),
            outside_fence: branches.clone(),
            with_ranks: branches.clone(),
            not_stopped: BTreeSet::new(),
            branches,
            fence_data: BytesMut::new(),
            collectives: Joiner::default(),
            reported_uses_pmi: false,
            reported_fence_entered: false,
            credit: Default::default(),
            held: Default::default(),
        }
    }

    /// Whether nothing more will come from below, and nothing is held back.
    pub(super) fn is_done(&self) -> bool {
        self.open.is_empty() && self.held.iter().all(VecDeque::is_empty)
    }

    /// Passes an order on to `only`, or else to every open branch that it concerns.
    pub(super) fn handle_order(
        &mut self,
        only: Option<(HostId, Branch)>,
        order: Order,
        branch_of: &HashMap<HostId, Branch>,
        actions: &mut VecDeque<Action>,
    ) {
        match order {
            Order::Credit(stream, amount) => {
                self.credit[stream as usize].refund(amount);
                return self.release(stream, actions);
            }
            Order::Stop if self.open.is_empty() => self.report(Report::Stopped, actions),
            Order::Stop => self.not_stopped = self.open.keys().copied().collect(),
            _ => {}
        }
        let branches = match only {
            Some((_, branch)) if self.open.contains_key(&branch) => vec![branch],
            Some(_) => return,
            None => self.recipients(&order, branch_of),
        };
        let (world_id, to) = (self.world_id, only.map(|(host, _)| host));
        actions.push_back(Action::Down(
            branches,
            Down::Order {
                world_id,
                to,
                order,
            },
        ));
    }

    fn recipients(&self, order: &Order, branch_of: &HashMap<HostId, Branch>) -> Vec<Branch> {
        let open = self.open.keys().copied();
        if let Order::Dynamic(order) = order
            && let DynamicOrder::Answer { requests, .. } = &**order
        {
            let asking = requests.iter().filter_map(|(host, _)| branch_of.get(host));
            let asking: BTreeSet<_> = asking.collect();
            return open.filter(|branch| asking.contains(branch)).collect();
        }
        open.collect()
    }

    /// Sends up the entries of collectives that are held here, and holds no more.
    pub(super) fn stop_joining(&mut self, actions: &mut VecDeque<Action>) {
        let released = self.collectives.stop();
        self.report_entries(released, actions);
    }

    fn report_entries(
        &self,
        released: Vec<(Collective, Vec<(HostId, Entry)>)>,
        actions: &mut VecDeque<Action>,
    ) {
        for (collective, entries) in released {
            if let Some(&(host, _)) = entries.first() {
                let report = DynamicReport::Entered(collective, entries);
                self.report(Report::Dynamic(host, Box::new(report)), actions);
            }
        }
    }

    pub(super) fn handle_report(
        &mut self,
        from: Branch,
        report: Report,
        branch_of: &HashMap<HostId, Branch>,
        actions: &mut VecDeque<Action>,
    ) {
        let report = match report {
            Report::Dynamic(host, report) => match *report {
                DynamicReport::Entered(collective, entries) => {
                    let released = self.collectives.enter(from, collective, entries, branch_of);
                    return self.report_entries(released, actions);
                }
                report => Report::Dynamic(host, Box::new(report)),
            },
            report => report,
        };
        let was_last = |set: &mut BTreeSet<Branch>| set.remove(&from) && set.is_empty();
        let pass_on = match &report {
            Report::Output { stream, .. } => {
                let stream = *stream;
                self.held[stream as usize].push_back((from, report));
                return self.release(stream, actions);
            }
            Report::Fence(piece) => {
                self.fence_data.extend_from_slice(&piece.data);
                let last = piece.last && was_last(&mut self.outside_fence);
                if last {
                    self.outside_fence = self.branches.clone();
                    self.reported_fence_entered = false;
                }
                if last || self.fence_data.len() >= FENCE_PIECE {
                    let data = std::mem::take(&mut self.fence_data).freeze();
                    self.report(Report::Fence(FencePiece { data, last }), actions);
                }
                false
            }
            Report::Done => {
                self.open.remove(&from);
                for implied in Report::IMPLIED_BY_DONE {
                    self.handle_report(from, implied, branch_of, actions);
                }
                false
            }
            Report::Exited(..) => {
                self.stop_joining(actions);
                true
            }
            Report::UsesPmi => !std::mem::replace(&mut self.reported_uses_pmi, true),
            Report::FenceEntered => !std::mem::replace(&mut self.reported_fence_entered, true),
            Report::Stopped => was_last(&mut self.not_stopped),
            Report::RanksEnded => was_last(&mut self.with_ranks),
            _ => true,
        };
        if pass_on {
            self.report(report, actions);
        }
    }

    /// Sends up as much held output as credit allows, and returns credit to the branches it came
    /// from.
    fn release(&mut self, stream: Stream, actions: &mut VecDeque<Action>) {
        let index = stream as usize;
        while self.credit[index].available()
            && let Some((from, report)) = self.held[index].pop_front()
        {
            if let Report::Output { bytes, .. } = &report {
                self.credit[index].spend(bytes);
                let pending = self.open.get_mut(&from).map(|pending| &mut pending[index]);
                if let Some(amount) =
                    pending.and_then(|pending| pending.settle(flow_control::cost(bytes)))
                {
                    let (world_id, to, order) =
                        (self.world_id, None, Order::Credit(stream, amount));
                    actions.push_back(Action::Down(
                        vec![from],
                        Down::Order {
                            world_id,
                            to,
                            order,
                        },
                    ));
                }
            }
            self.report(report, actions);
        }
    }

    pub(super) fn report(&self, report: Report, actions: &mut VecDeque<Action>) {
        let world_id = self.world_id;
        actions.push_back(Action::Up(Up::Report { world_id, report }));
    }
}
