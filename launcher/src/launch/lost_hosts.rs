//! Makes sure that the ranks of a failed attempt are gone from the hosts that it lost.
//!
//! There are three ways to know, and the first that applies is taken:
//!
//! 1. The way in which the link ended shows that the proxy killed its ranks.
//! 2. A new proxy on the host ends the old one, or finds it gone.
//! 3. The old proxy's link timeout has passed, so it has killed its ranks by itself.
//!
//! The third does not hold for a host that is paused, because its timer is paused too.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rankrun_tree::protocol::{HostId, ProxyProcesses, Query, QueryAnswer};

use super::reach::local_hosts;
use super::{Failures, Launch, Purpose};
use crate::Failure;
use crate::hosts::NameIndex;
use crate::placement::Host;
use crate::session::HostState;

/// What a launch knows of the hosts of its current attempt.
#[derive(Default)]
pub(crate) struct LostHosts {
    /// The proxy of each host that may have started ranks. In a job that may be restarted, no host
    /// starts any until all have reported theirs.
    pub(crate) proxies: HashMap<HostId, Option<Box<ProxyProcesses>>>,
    /// The lost hosts that may still run ranks: the name of each, and when its proxy times out.
    unconfirmed: BTreeMap<HostId, (String, Duration)>,
}

impl Launch {
    /// The host whose proxy got the signal that `failure` reports, if that means that the host is
    /// shutting down. Under a scheduler it may be how the job is cancelled, as by `scancel --signal`.
    pub(crate) fn host_shutting_down<'a>(&self, failure: &'a Failure) -> Option<&'a str> {
        let Failure::Signalled {
            signal: libc::SIGTERM | libc::SIGHUP,
            host: Some(name),
        } = failure
        else {
            return None;
        };
        let host = Host {
            name: name.clone(),
            ..Host::default()
        };
        (self.job.allocation.is_none() && !local_hosts(&self.job, &[host])[0]).then_some(name)
    }

    /// Notes a change of the host `id`. `name` is given if it has ranks of the current attempt.
    pub(crate) fn note_host_change(&mut self, id: HostId, name: Option<&str>, state: &HostState) {
        let HostState::Lost(lost, cause) = state else {
            return;
        };
        self.spares.lost.insert(lost.clone());
        let Some(name) = name.filter(|_| self.lost_hosts.proxies.contains_key(&id)) else {
            return;
        };
        let pool = self.session.pool_hosts.as_ref();
        let timeout = pool.map_or(self.job.launcher.link_timeout, |pool| pool.link_timeout);
        let wait = match NameIndex::new([lost.as_str()]).covers(name) {
            true if cause.shows_proxy_ended() => return,
            // A link may fail one way only, so the proxy may have heard its parent until now.
            true => timeout,
            // Its parent is the one that is cut off, and may send heartbeats until it times out.
            false => timeout.saturating_mul(2),
        };
        let due = self.clock.now().saturating_add(wait);
        let unconfirmed = &mut self.lost_hosts.unconfirmed;
        unconfirmed.entry(id).or_insert((name.into(), due));
    }

    /// Waits until the ranks on every lost host are gone. `known` has the logins of the hosts.
    pub(super) async fn await_lost_hosts(&mut self, known: &[Host]) -> Result<(), Failures> {
        let LostHosts {
            proxies,
            mut unconfirmed,
        } = std::mem::take(&mut self.lost_hosts);
        self.spares.silent.clear();
        let known: HashMap<_, _> = known.iter().map(|host| (&host.name, host)).collect();
        while let Some(due) = unconfirmed.values().map(|(_, due)| *due).min() {
            tracing::info!(
                hosts = unconfirmed.len(),
                "waiting for lost hosts' ranks to end"
            );
            let (mut hosts, mut earlier) = (Vec::new(), BTreeMap::new());
            for (id, (name, _)) in &unconfirmed {
                if let Some((&host, Some(processes))) = known.get(name).zip(proxies.get(id)) {
                    hosts.push(host.clone());
                    earlier.insert(*id, **processes);
                }
            }
            for id in self.end_predecessors(&hosts, earlier, due).await? {
                unconfirmed.remove(&id);
            }
            // Whatever is due later gets another try once the first has timed out.
            if unconfirmed.values().any(|(_, other)| *other == due) {
                self.pause_until(due).await?;
            }
            let now = self.clock.now();
            let timed_out = unconfirmed.values().filter(|(_, due)| *due <= now);
            (self.spares.silent).extend(timed_out.map(|(name, _)| name.clone()));
            unconfirmed.retain(|_, (_, due)| *due > now);
        }
        Ok(())
    }

    /// Starts new proxies on those of `hosts` that answer by `due`, and returns the hosts on which
    /// the `earlier` proxy is then gone.
    async fn end_predecessors(
        &mut self,
        hosts: &[Host],
        earlier: BTreeMap<HostId, ProxyProcesses>,
        due: Duration,
    ) -> Result<Vec<HostId>, Failures> {
        let wanted = vec![true; hosts.len()];
        let ids = (self
            .reach(hosts, &wanted, Purpose::Recover(Some(due)))
            .await?)
            .by_host;
        let query = Query::Predecessor(Arc::new(earlier));
        let is_gone = |answer| (answer == QueryAnswer::Predecessor).then_some(());
        let answers = self.ask(hosts, &ids, query, None, is_gone).await?;
        let confirmed = ids.into_iter().zip(answers.by_host);
        Ok(confirmed
            .filter_map(|(id, answer)| answer.and(id))
            .collect())
    }
}
