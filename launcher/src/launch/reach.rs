//! Has the session start a proxy on each of a launch's hosts, and waits until they have answered.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use rankrun_tree::protocol::HostId;

use super::query::Answers;
use super::{Failures, Launch, Purpose};
use crate::hosts::ThisHost;
use crate::placement::Host;
use crate::report::outcome::causes::FailureLog;
use crate::session::{FromSession, HostState, ToSession};
use crate::{Event, Failure, Job, Notice};

/// How long hosts may take to answer before a notice names them.
const SLOW_AFTER: Duration = Duration::from_secs(10);
/// When a slow launch first reports its progress, and how often after that.
pub(super) const FIRST_PROGRESS: Duration = Duration::from_secs(1);
pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

impl Launch {
    /// Has proxies started on the `wanted` hosts, and gives the id of each that is up.
    ///
    /// A run gives up shortly after the first failure: the delay lets hosts that fail for the same
    /// reason be reported together.
    pub(super) async fn reach(
        &mut self,
        hosts: &[Host],
        wanted: &[bool],
        purpose: Purpose,
    ) -> Result<Answers<HostId>, Failures> {
        let began = tokio::time::Instant::now();
        let mut is_local = local_hosts(&self.job, hosts);
        self.session.override_local(hosts, &mut is_local);
        let wanted: Vec<_> = (0..hosts.len()).filter(|&index| wanted[index]).collect();
        let request = wanted
            .iter()
            .map(|&index| (hosts[index].clone(), is_local[index]));
        self.session.send(match purpose {
            Purpose::Recover(_) => ToSession::ReachAgain(request.collect()),
            _ => ToSession::Reach(request.collect()),
        });
        let mut changes = loop {
            if let Some(FromSession::HostIds(states)) = self.receive(None).await? {
                break states;
            }
        };

        let (mut ids, earlier_local) = (vec![None; hosts.len()], self.local_host);
        // Two names of the launcher's host share an id; messages use the first.
        let mut index_of: HashMap<HostId, usize> = HashMap::new();
        for (&index, &(id, _)) in wanted.iter().zip(&changes) {
            ids[index] = Some(id);
            index_of.entry(id).or_insert(index);
            if is_local[index] {
                self.local_host = Some(id);
            }
        }
        // The local proxy starts at the first reach, so at a later one it starts anew.
        let is_local_start =
            |(id, state): &(_, _)| Some(*id) == earlier_local && *state != HostState::Up;
        self.has_lost_local_proxy |= changes.iter().any(is_local_start);
        let mut waiting = index_of.clone();
        let (mut causes, mut down) = (FailureLog::default(), BTreeSet::new());
        let start = self.clock.now();
        let (mut slow_due, mut progress_due) = (Some(start + SLOW_AFTER), start + FIRST_PROGRESS);
        loop {
            for (id, state) in changes
                .drain(..)
                .filter(|(_, state)| *state != HostState::Starting)
            {
                waiting.remove(&id);
                let name = index_of.get(&id).map(|&index| &hosts[index].name);
                if let Some(failure) = name.and_then(|name| state.failure(name)) {
                    down.insert(id);
                    causes.add(failure, self.clock.now());
                }
            }
            let give_up = match purpose {
                Purpose::Run => causes.due(),
                // The running launch does its own grouping of failures.
                Purpose::Spawn => causes.due().and(Some(start)),
                // A dead host must not use up the time that the others need for their answers.
                Purpose::Check(limit) => limit.map(|limit| limit / 2),
                Purpose::DryRun => None,
                Purpose::Recover(deadline) => deadline,
            };
            if waiting.is_empty() {
                self.startup.reaching += began.elapsed();
                break;
            }
            let next = self.receive(give_up.or(Some(progress_due))).await;
            let now = self.clock.now();
            let waiting_names = || -> Vec<String> {
                let indices: BTreeSet<_> = waiting.values().collect();
                indices
                    .into_iter()
                    .map(|&index| hosts[index].name.clone())
                    .collect()
            };
            // A launch that a time limit or a scheduler ends names the hosts that held it up.
            let is_cut_short = now >= start + FIRST_PROGRESS
                && matches!(
                    next,
                    Err(Failure::TimeLimit(_)
                        | Failure::Signalled {
                            signal: libc::SIGTERM,
                            ..
                        })
                );
            if slow_due
                .take_if(|due| *due <= now || is_cut_short)
                .is_some()
            {
                let (hosts, waited) = (waiting_names(), now - start);
                self.notify(Notice::SlowHosts { hosts, waited });
            }
            match next? {
                Some(FromSession::Changed(id, state)) => changes.push((id, state)),
                None if give_up.is_some() => break,
                None => {
                    let (answered, waiting) =
                        (index_of.len() - waiting.len(), waiting_names().into());
                    let _ = self.events.send(Event::Reaching { answered, waiting });
                    progress_due = now + PROGRESS_INTERVAL;
                }
                Some(_) => {}
            }
        }
        let is_up = |id: &HostId| !down.contains(id) && !waiting.contains_key(id);
        let answers = Answers {
            by_host: ids.into_iter().map(|id| id.filter(is_up)).collect(),
            failures: causes.into_failures(),
        };
        answers.accept_for(purpose)
    }
}

impl HostState {
    /// The failure, if any, of a launch that needs the host `name` and finds it in this state.
    pub(crate) fn failure(self, name: &str) -> Option<Failure> {
        match self {
            Self::Starting | Self::Up => None,
            Self::Unreachable(cause) => Some(Failure::Unreachable {
                hosts: vec![name.into()],
                cause,
            }),
            Self::Lost(host, cause) => Some(Failure::HostLost {
                hosts: vec![host],
                cause,
            }),
        }
    }
}

/// Which of `hosts` the launcher serves with a proxy that it forks.
pub(super) fn local_hosts(job: &Job, hosts: &[Host]) -> Vec<bool> {
    if job.virtual_hosts.is_some() {
        return vec![false; hosts.len()];
    }
    let must_leave = job.launcher.must_leave_own_step(job.allocation.as_ref());
    let is_local = |(host, is_this_machine): (&Host, bool)| {
        is_this_machine && host.user.is_none() && !(must_leave && host.node_id.is_some())
    };
    let names = hosts
        .iter()
        .map(|host| (&*host.name, host.node_id.is_some()));
    let found = ThisHost::new(&job.caller.host).among(names);
    hosts.iter().zip(found).map(is_local).collect()
}
