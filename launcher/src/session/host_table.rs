//! The hosts that a session has, or has tried to get, a proxy on.
//!
//! A host has one proxy, whatever it is called. A host that is down is tried again when a launch
//! that came after the failure names it. A host that an inner proxy cannot start is tried again from
//! the root, so a cluster whose hosts may not log in to each other gets a flat launch without being
//! asked for one. No I/O: the messages for the root come out of [`HostTable::poll_down`].

use std::collections::{HashMap, HashSet, VecDeque};

use rankrun_tree::protocol::{Down, HostId, LinkFailure, Target};

use super::HostState;
use super::pool_hosts::PoolHosts;
use crate::placement::Host;

/// A host's name in lower case, the user and the ssh port.
type Login = (String, Option<String>, Option<u16>);

/// The fan-out at which the root starts every proxy itself.
const FLAT: u32 = u32::MAX;

/// The proxy of one host.
struct HostRow {
    target: Target,
    state: HostState,
    /// Whether the root starts its proxy. If not, the root tries again after a failure.
    is_direct: bool,
    /// The newest launch at the time when the state last changed.
    newest_launch_at_change: u32,
}

#[derive(Default)]
pub(super) struct HostTable {
    /// Indexed by [`HostId`].
    rows: Vec<HostRow>,
    /// The key of the launcher's own host is `None`, whatever the host is called.
    ids: HashMap<Option<Login>, HostId>,
    fan_out: u32,
    /// Evicted hosts whose links have yet to close.
    evicting: HashSet<HostId>,
    /// The number of the launch that connected last.
    pub(super) newest_launch: u32,
    to_root: VecDeque<Down>,
}

impl HostTable {
    pub(super) fn new(fan_out: u32) -> Self {
        Self {
            fan_out,
            ..Self::default()
        }
    }

    /// Lowers the fan-out, unless only the root can start proxies.
    pub(super) fn narrow(&mut self, fan_out: u32) {
        if self.fan_out != FLAT {
            self.fan_out = self.fan_out.min(fan_out);
        }
    }

    /// The next message for the root node.
    pub(super) fn poll_down(&mut self) -> Option<Down> {
        self.to_root.pop_front()
    }

    /// The id and state of each of `hosts`. Starts the proxies that are missing.
    pub(super) fn resolve(
        &mut self,
        launch: u32,
        hosts: Vec<(Host, bool)>,
        pool_hosts: Option<&PoolHosts>,
    ) -> Vec<(HostId, HostState)> {
        let wanted = hosts.iter().map(|(host, is_local)| (host, *is_local));
        let mut listed = pool_hosts
            .map_or(Vec::new(), |pool| pool.find(wanted))
            .into_iter();
        let mut to_start = Vec::new();
        let named = hosts.into_iter().map(|(host, local)| {
            let id = listed
                .next()
                .flatten()
                .unwrap_or_else(|| self.id_of(host, local, &mut to_start));
            let row = &mut self.rows[id as usize];
            let is_down = matches!(row.state, HostState::Unreachable(_) | HostState::Lost(..));
            // The local proxy is not restarted: its end of the stdin handoff is gone with it.
            if is_down && row.newest_launch_at_change < launch && !row.target.local {
                row.state = HostState::Starting;
                to_start.push(id);
            }
            (id, row.state.clone())
        });
        let named = named.collect();
        self.start(to_start, self.fan_out);
        named
    }

    /// As [`resolve`](Self::resolve), and tries again every one of `hosts` that is down.
    pub(super) fn resolve_again(
        &mut self,
        hosts: Vec<(Host, bool)>,
        pool_hosts: Option<&PoolHosts>,
    ) -> Vec<(HostId, HostState)> {
        // No failure is older than launch 0, so this retries none.
        let mut named = self.resolve(0, hosts, pool_hosts);
        let mut cut_off = Vec::new();
        for (id, state) in &mut named {
            let row = &mut self.rows[*id as usize];
            let has_failed_itself = match &row.state {
                // A pool's other launches would miss the stdin handoff to a new local proxy.
                _ if row.target.local && pool_hosts.is_some() => continue,
                HostState::Starting | HostState::Up => None,
                HostState::Lost(lost, _) => Some(*lost == row.target.host.name),
                HostState::Unreachable(_) => Some(true),
            };
            if has_failed_itself.is_some() {
                row.state = HostState::Starting;
            }
            *state = row.state.clone();
            match has_failed_itself {
                // It may be dead, so it must not share a start with others, or be their parent.
                Some(true) => self.start(vec![*id], FLAT),
                Some(false) => cut_off.push(*id),
                None => {}
            }
        }
        self.start(cut_off, self.fan_out);
        named
    }

    fn id_of(&mut self, host: Host, local: bool, new: &mut Vec<HostId>) -> HostId {
        let key = (!local).then(|| (host.name.to_ascii_lowercase(), host.user.clone(), host.port));
        *self.ids.entry(key).or_insert_with(|| {
            let id = self.rows.len() as HostId;
            self.rows.push(HostRow {
                target: Target { id, host, local },
                state: HostState::Starting,
                is_direct: false,
                newest_launch_at_change: 0,
            });
            new.push(id);
            id
        })
    }

    /// Has the root start the proxies of these hosts, `fan_out` of them itself.
    fn start(&mut self, ids: Vec<HostId>, fan_out: u32) {
        let mut hosts = Vec::new();
        for id in ids {
            if let Some(row) = self.rows.get_mut(id as usize) {
                row.is_direct = false;
                hosts.push(row.target.clone());
            }
        }
        for (child, _) in rankrun_tree::split(hosts.clone(), fan_out) {
            self.rows[child.id as usize].is_direct = true;
        }
        if !hosts.is_empty() {
            self.to_root.push_back(Down::Adopt { hosts, fan_out });
        }
    }

    pub(super) fn set_state(&mut self, host: HostId, state: HostState) {
        if let Some(row) = self.rows.get_mut(host as usize) {
            (row.state, row.newest_launch_at_change) = (state, self.newest_launch);
        }
    }

    pub(super) fn name_of(&self, host: HostId) -> String {
        let row = self.rows.get(host as usize);
        row.map(|row| row.target.host.name.clone())
            .unwrap_or_default()
    }

    /// Restarts the proxies that were lost only because a host above them was.
    pub(super) fn restart_cut_off(&mut self) {
        let mut cut_off = Vec::new();
        for HostRow { target, state, .. } in &mut self.rows {
            if matches!(state, HostState::Lost(lost, _) if *lost != target.host.name) {
                *state = HostState::Starting;
                cut_off.push(target.id);
            }
        }
        self.start(cut_off, self.fan_out);
    }

    /// Takes those of `hosts` out of the tree whose proxies can start others.
    pub(super) fn evict(&mut self, mut hosts: Vec<HostId>) {
        let can_relay = |row: &HostRow| row.state == HostState::Up && !row.target.local;
        hosts.retain(|&host| self.rows.get(host as usize).is_some_and(can_relay));
        self.evicting.extend(&hosts);
        self.to_root.push_back(Down::Disconnect(hosts));
    }

    /// Whether the link of some evicted host has yet to close.
    pub(super) fn is_evicting(&self) -> bool {
        !self.evicting.is_empty()
    }

    /// The proxy of `host` did not start. The root starts those that were to be `behind` it, and
    /// tries `host` too unless it was the root that failed. Returns whether it does.
    pub(super) fn retry_from_root(
        &mut self,
        host: HostId,
        mut behind: Vec<HostId>,
        cause: &LinkFailure,
    ) -> bool {
        let is_retried = self
            .rows
            .get(host as usize)
            .is_some_and(|row| !row.is_direct);
        if is_retried {
            behind.push(host);
            let host = self.name_of(host);
            tracing::info!(host, %cause, "an inner proxy failed to start a host; trying from here");
        }
        self.start(behind, FLAT);
        is_retried
    }

    /// The link to `host` broke. The hosts `behind` it are sound, so their proxies are restarted if
    /// the session goes on: in a pool, or because `host` was evicted.
    pub(super) fn restart_behind(&mut self, host: HostId, mut behind: Vec<HostId>, is_pool: bool) {
        let was_evicted = self.evicting.remove(&host);
        behind.retain(|id| !self.evicting.remove(id));
        if was_evicted || is_pool {
            for &id in &behind {
                self.set_state(id, HostState::Starting);
            }
            self.start(behind, if was_evicted { self.fan_out } else { FLAT });
        }
    }
}
