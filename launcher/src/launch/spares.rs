//! Holds spare hosts back from a job, and puts them in the place of hosts that fail.
//!
//! A replacement takes over exactly the ranks of the host that it replaces, so every other host
//! keeps its own. A replaced host joins the end of the spares: it may be repaired by the time that
//! it is needed again, and must pass the check then.

use std::collections::BTreeSet;

use rankrun_pinning::Policy;

use super::{Failures, Launch, Purpose};
use crate::hosts::{Entry, NameIndex};
use crate::placement::{Host, PartRequest, Placement, PlacementRequest};
use crate::report::check::{Check, HostCheck};
use crate::session::ToSession;
use crate::{Failure, Job, Notice, Replacement};

/// A launch's spare hosts, and what it knows against its hosts.
#[derive(Default)]
pub(crate) struct Spares {
    /// In the order in which they are used.
    pub(super) hosts: Vec<Host>,
    /// The hosts that were lost or could not be reached, and have not passed a check since.
    pub(crate) lost: BTreeSet<String>,
    /// Those of them that have just failed to take a new login.
    pub(super) silent: BTreeSet<String>,
    /// The replacements that the owner has yet to hear of.
    pub(crate) replacements: Vec<Replacement>,
}

impl Spares {
    fn is_lost(&self, host: &Host) -> bool {
        NameIndex::new(self.lost.iter().map(String::as_str)).covers(&host.name)
    }

    /// The first spare that `is_eligible` and has room for the `ranks` of `host`. One that is not
    /// lost comes first.
    fn find(&self, host: &Host, ranks: u32, is_eligible: impl Fn(&Host) -> bool) -> Option<usize> {
        // A job that oversubscribes its hosts may do the same to a spare.
        let needed = ranks.min(host.slots.unwrap_or(ranks));
        let fits = |spare: &Host| spare.slots.is_none_or(|slots| slots >= needed);
        let spares = self.hosts.iter().enumerate();
        let usable = spares.filter(|(_, spare)| fits(spare) && is_eligible(spare));
        let (index, _) = usable.min_by_key(|(_, spare)| self.is_lost(spare))?;
        Some(index)
    }

    /// Puts the spare at `index` in the place of `host`.
    fn replace(&mut self, host: &mut Host, index: usize, problem: Option<String>) {
        let replaced = std::mem::replace(host, self.hosts.remove(index));
        let spare = host.name.clone();
        let mut earlier = self.replacements.iter_mut();
        match earlier.find(|earlier| earlier.spare == replaced.name) {
            // The first choice has failed too.
            Some(earlier) => earlier.spare = spare,
            None => self.replacements.push(Replacement {
                host: replaced.name.clone(),
                spare,
                problem,
            }),
        }
        self.replacements.retain(|made| made.host != made.spare);
        self.hosts.push(replaced);
    }

    /// Replaces each lost host of `placement` for which a spare is ready. Returns whether all were.
    fn replace_lost(&mut self, placement: &mut Placement) -> bool {
        let (ranks, mut has_replaced_all) = (placement.ranks_by_host(), true);
        for (host, ranks) in placement.hosts.iter_mut().zip(ranks) {
            if ranks > 0 && self.is_lost(host) {
                // A spare that was lost long ago is likelier to answer than a silent host.
                let is_silent = self.silent.remove(&host.name);
                match self.find(host, ranks, |spare| is_silent || !self.is_lost(spare)) {
                    Some(index) => self.replace(host, index, None),
                    None => has_replaced_all = false,
                }
            }
        }
        has_replaced_all
    }
}

impl Job {
    /// Takes the job's spare hosts out of `request`, and returns them.
    pub(super) fn hold_back_spares(
        &self,
        request: &mut PlacementRequest,
    ) -> Result<Vec<Host>, Failure> {
        let count = self.spare_hosts as usize;
        if count == 0 {
            return Ok(Vec::new());
        }
        if self.placement.is_some() || matches!(self.pinning.policy, Policy::ByRank(_)) {
            let why =
                "a job with a rank file or a fixed placement has no list to take spare hosts from";
            return Err(Failure::Invalid(why.into()));
        }
        let mut hosts = hosts_with_unnamed_last(request)?;
        if hosts.len() <= count {
            return Err(Failure::Invalid(format!(
                "cannot hold back {count} of the job's {} hosts as spares, since none would be left for its ranks",
                hosts.len()
            )));
        }
        let spares = hosts.split_off(hosts.len() - count);
        let entries = spares.iter().filter_map(|host| Entry::new(&host.name).ok());
        request.exclude.extend(entries);
        Ok(spares)
    }
}

/// The hosts of `request`. Where programs name their own, the other hosts of the job's list come
/// last, even if no program uses that list.
fn hosts_with_unnamed_last(request: &PlacementRequest) -> Result<Vec<Host>, Failure> {
    let own_lists = request.parts.iter().filter_map(|part| part.hosts.as_ref());
    let named = NameIndex::new(own_lists.flat_map(|list| list.names()));
    let mut request = request.clone();
    if request.shared_hosts().is_some() && request.parts.iter().all(|it| it.hosts.is_some()) {
        request.parts.push(PartRequest::default());
    }
    let mut hosts = request.hosts()?;
    hosts.sort_by_cached_key(|host| !named.covers(&host.name));
    Ok(hosts)
}

impl Launch {
    /// Starts the spares' proxies together with those of `placement`, and replaces the hosts that
    /// cannot be reached.
    pub(super) async fn reach_with_spares(
        &mut self,
        placement: &mut Placement,
    ) -> Result<(), Failures> {
        let hosts = [&placement.hosts[..], &self.spares.hosts].concat();
        let mut wanted = placement.used_hosts();
        wanted.resize(hosts.len(), true);
        let reached = self.reach(&hosts, &wanted, Purpose::Recover(None)).await?;
        let answers = hosts.into_iter().zip(wanted).zip(reached.by_host);
        let down = answers.filter(|((_, is_wanted), id)| *is_wanted && id.is_none());
        self.spares.lost = down.map(|((host, _), _)| host.name).collect();
        if !self.spares.replace_lost(placement) {
            return Err(Failures(reached.failures));
        }
        if !reached.failures.is_empty() {
            let replacements = std::mem::take(&mut self.spares.replacements);
            self.notify(Notice::HostsMissing {
                failures: reached.failures,
                replacements,
            });
        }
        Ok(())
    }

    /// Checks the hosts of `placement` before a restart, and replaces those that are lost or fail.
    ///
    /// A lost host is tried again only if no spare is ready, since a new login takes much longer
    /// than the rest of a restart.
    pub(super) async fn replace_bad_hosts(
        &mut self,
        placement: &mut Placement,
    ) -> Result<(), Failures> {
        self.spares.replace_lost(placement);
        let ranks = placement.ranks_by_host();
        let mut unchecked = placement.used_hosts();
        let mut rejected: Vec<HostCheck> = Vec::new();
        while unchecked.contains(&true) {
            let mut bad = Vec::new();
            for (index, check) in self.check_for_restart(placement, &unchecked).await? {
                if check.passed() {
                    unchecked[index] = false;
                    let passed = NameIndex::new([check.name.as_str()]);
                    self.spares.lost.retain(|name| !passed.covers(name));
                } else {
                    let mut problems = check.results.iter().map(|result| &result.problem);
                    bad.push((index, problems.find_map(Clone::clone)));
                    rejected.push(check);
                }
            }
            let is_untried = |spare: &Host| rejected.iter().all(|bad| bad.name != spare.name);
            for (index, problem) in bad {
                let host = &mut placement.hosts[index];
                let Some(spare) = self.spares.find(host, ranks[index], is_untried) else {
                    let why = match self.spares.hosts.iter().any(is_untried) {
                        true => format!("no spare host has {} slots", ranks[index]),
                        false if self.job.spare_hosts == 0 => "the job has no spare host".into(),
                        false => "no spare host is left".into(),
                    };
                    let check = Check { hosts: rejected };
                    return Err(Failure::BadHosts { check, why }.into());
                };
                self.spares.replace(host, spare, problem);
            }
        }
        // Spares that lost their parent in the tree get ready again while the job runs.
        self.session.send(ToSession::Reconnect);
        Ok(())
    }
}
