//! Checks a job's hosts before it runs, to find those that cannot run it or differ from the rest.

use std::collections::{BTreeSet, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rankrun_tree::protocol::{
    CheckKind, CheckResult, CheckResults, CheckSpec, HostId, LinkFailure, Query, QueryAnswer,
};

use super::query::Answers;
use super::{Failures, Launch, Prepared, Purpose};
use crate::hosts::{Entry, key};
use crate::placement::{Host, Placement, Run};
use crate::report::check::{Check, HostCheck};
use crate::session::ToSession;
use crate::{Failure, Job, Notice};

/// Clocks that are closer than this count as the same. It is far above any network latency.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

impl Job {
    /// Visits all the job's hosts at once, and starts no rank.
    ///
    /// A program with an empty name is not looked for, so `Job::new("")` checks only the hosts.
    /// A host fails if it does not answer within half of the job's time limit, or if its check is
    /// not done within all of it.
    pub async fn check(&self) -> Result<Check, Failure> {
        let checking = Launch::without_ranks(self.clone(), async |launch| {
            // Here the time limit fails the hosts that are late, not the launch.
            let limit = launch.time_limit.take();
            launch.check(limit).await
        });
        Ok(checking.await?.0)
    }
}

impl Launch {
    /// The results, and where the ranks would run if every host had passed.
    async fn check(&mut self, limit: Option<Duration>) -> Result<(Check, Prepared), Failures> {
        let mut lost = BTreeSet::new();
        loop {
            let lost_before = lost.len();
            let (check, prepared, has_cut_off) = self.check_once(limit, &mut lost).await?;
            // A host that dies during its check cuts off the hosts below it in the tree, so those
            // get another round. With a time limit there is no time for one.
            if !has_cut_off || lost.len() == lost_before || limit.is_some() {
                return Ok((check, prepared));
            }
            self.session.send(ToSession::Reconnect);
        }
    }

    /// One round of a check, and whether some host gave no answer although its own link did not
    /// fail. The names of the hosts whose links broke are added to `lost`.
    async fn check_once(
        &mut self,
        limit: Option<Duration>,
        lost: &mut BTreeSet<String>,
    ) -> Result<(Check, Prepared, bool), Failures> {
        let prepared = self.prepare(Purpose::Check(limit)).await?;
        let Prepared {
            placement,
            ids,
            cores,
            failures,
        } = &prepared;
        let hosts = &placement.hosts;
        let found = self.examine(placement, ids, false, limit).await?;

        let failures = [&failures[..], &found.failures].concat();
        note_lost(&failures, lost);
        let has_cut_off = (hosts.iter().zip(&found.by_host))
            .any(|(host, answer)| answer.is_none() && link_failure(host, &failures).is_none());
        let now = self.clock.now();
        let silence = |id: &Option<HostId>| match (limit, id) {
            (Some(limit), None) if now >= limit / 2 => {
                format!(
                    "no answer for {} s, half of the time limit",
                    (limit / 2).as_secs_f64()
                )
            }
            (Some(limit), Some(_)) if now >= limit => {
                format!(
                    "its check was not done at the time limit of {} s",
                    limit.as_secs_f64()
                )
            }
            _ => "the host that started its proxy was lost".into(),
        };
        let answers = found.by_host.into_iter().zip(ids);
        let checked = hosts.iter().zip(cores).zip(answers);
        let hosts = checked.map(|((host, &cores), (results, id))| HostCheck {
            results: results.unwrap_or_else(|| vec![unreachable(host, &failures, silence(id))]),
            name: host.name.clone(),
            cores,
        });
        let hosts = hosts.collect();
        Ok((Check { hosts }, prepared, has_cut_off))
    }

    /// Has each host that has an id check itself.
    async fn examine(
        &mut self,
        placement: &Placement,
        ids: &[Option<HostId>],
        is_quick: bool,
        limit: Option<Duration>,
    ) -> Result<Answers<Vec<CheckResult>>, Failure> {
        let mut world = self.describe(&with_rank_on_every_host(placement), ids)?;
        if let Some(staging) = &self.staging {
            staging.exempt_from_check(&mut world);
        }
        let query = Query::Check(Arc::new(CheckSpec {
            world,
            health_command: self.job.health_command.clone(),
            is_quick,
        }));
        let extract = |answer| match answer {
            QueryAnswer::Check(results) => Some(with_clock(results)),
            _ => None,
        };
        self.ask(&placement.hosts, ids, query, limit, extract).await
    }

    /// Reaches the `wanted` hosts, those that are down too, and checks them quickly. Returns each
    /// result with its host's index. A host has none if its parent in the tree was lost meanwhile.
    pub(super) async fn check_for_restart(
        &mut self,
        placement: &Placement,
        wanted: &[bool],
    ) -> Result<Vec<(usize, HostCheck)>, Failures> {
        let hosts = &placement.hosts;
        let reached = self.reach(hosts, wanted, Purpose::Recover(None)).await?;
        let found = self
            .examine(placement, &reached.by_host, true, None)
            .await?;
        let failures = [reached.failures, found.failures].concat();
        let has_new_loss = note_lost(&failures, &mut self.spares.lost);
        let (mut checks, mut bad) = (Vec::new(), Vec::new());
        for (index, (host, results)) in hosts.iter().zip(found.by_host).enumerate() {
            let may_be_cut_off = has_new_loss && link_failure(host, &failures).is_none();
            let results = match results {
                Some(results) => results,
                None if !wanted[index] || may_be_cut_off => continue,
                None => vec![unreachable(host, &failures, "its proxy is lost".into())],
            };
            let check = HostCheck {
                name: host.name.clone(),
                cores: None,
                results,
            };
            bad.extend(reached.by_host[index].filter(|_| !check.passed()));
            checks.push((index, check));
        }
        if !bad.is_empty() {
            self.session.send(ToSession::Evict(bad));
        }
        Ok(checks)
    }

    /// Leaves the hosts that fail a check out of the launch, if its ranks fit on the others. They
    /// leave the tree too, so that no good host depends on a bad one to relay for it.
    ///
    /// The future is boxed because the pipeline calls this, and this runs the pipeline.
    pub(super) fn skip_bad_hosts(
        &mut self,
    ) -> Pin<Box<dyn Future<Output = Result<(), Failures>> + Send + '_>> {
        Box::pin(async {
            let (check, prepared) = self.check(None).await?;
            if check.passed() {
                return Ok(());
            }
            let bad = || (check.hosts.iter().zip(&prepared.ids)).filter(|(host, _)| !host.passed());
            self.bad_hosts
                .extend(bad().filter_map(|(host, _)| Entry::new(&host.name).ok()));
            if let Some(why) = self.why_bad_hosts_are_needed(&check, &prepared.placement) {
                return Err(Failure::BadHosts { check, why }.into());
            }
            self.session
                .send(ToSession::Evict(bad().filter_map(|(_, id)| *id).collect()));
            self.notify(Notice::SkippedHosts(check));
            Ok(())
        })
    }

    /// Why the job cannot do without its bad hosts. No host may get more ranks than it has slots
    /// (or, without a count, cores), unless it was to have that many anyway.
    fn why_bad_hosts_are_needed(&mut self, check: &Check, planned: &Placement) -> Option<String> {
        if self.job.placement.is_some() {
            return Some("the job's placement is fixed".into());
        }
        let all = check.hosts.iter().zip(planned.ranks_by_host());
        let good: HashMap<_, _> = all
            .filter(|(host, _)| host.passed())
            .map(|(host, ranks)| (key(&host.name), (host.cores.unwrap_or(1), ranks)))
            .collect();
        let known = |host: &Host| good.get(&key(&host.name)).copied().unwrap_or((1, 0));
        let mut request = self.request_with_pool_hosts();
        if self.job.hold_back_spares(&mut request).is_err() {
            return Some("only its spare hosts would be left".into());
        }
        let placed = request.hosts().and_then(|hosts| {
            request.place(&hosts.iter().map(|host| known(host).0).collect::<Vec<_>>())
        });
        let Ok(placed) = placed else {
            return Some("no host is left for its ranks".into());
        };
        let mut loads = placed.hosts.iter().zip(placed.ranks_by_host());
        loads.find_map(|(host, ranks)| {
            let (cores, before) = known(host);
            let room = host.slots.unwrap_or(cores).max(before);
            let name = &host.name;
            (ranks > room)
                .then(|| format!("{name} would get {ranks} ranks, and has room for {room}"))
        })
    }
}

/// Adds the hosts that `failures` name as lost to `lost`. Returns whether any is new there.
pub(crate) fn note_lost(failures: &[Failure], lost: &mut BTreeSet<String>) -> bool {
    let before = lost.len();
    for failure in failures {
        if let Failure::HostLost { hosts, .. } = failure {
            lost.extend(hosts.iter().cloned());
        }
    }
    lost.len() > before
}

/// Gives each idle host one rank, so that it is checked too: it may have to replace a bad host.
fn with_rank_on_every_host(placement: &Placement) -> Placement {
    let mut filled = placement.clone();
    let idle = (0..)
        .zip(placement.ranks_by_host())
        .filter(|(_, ranks)| *ranks == 0);
    filled.runs.extend(idle.map(|(host, _)| Run {
        host,
        part: 0,
        count: 1,
    }));
    filled
}

/// Adds the launcher's own results to a host's. It compares the host's clock with the time now, so
/// it must be called as the answer arrives.
fn with_clock(CheckResults { clock, results }: CheckResults) -> Vec<CheckResult> {
    let (offset, side) = match clock.duration_since(SystemTime::now()) {
        Ok(ahead) => (ahead, "ahead"),
        Err(behind) => (behind.duration(), "behind"),
    };
    let clock = match offset < CLOCK_TOLERANCE {
        true => "ok".into(),
        false => format!("{:.0} s {side}", offset.as_secs_f64()),
    };
    let own = [
        (CheckKind::Reachable, "yes".into()),
        (CheckKind::Clock, clock),
    ];
    let own = own.map(|(kind, value)| CheckResult::passed(kind, value));
    own.into_iter().chain(results).collect()
}

fn link_failure<'a>(host: &Host, failures: &'a [Failure]) -> Option<&'a LinkFailure> {
    failures.iter().find_map(|failure| match failure {
        Failure::Unreachable { hosts, cause } | Failure::HostLost { hosts, cause } => {
            hosts.contains(&host.name).then_some(cause)
        }
        _ => None,
    })
}

/// The result of a host that gave no answer. `silence` is the reason if no failure names the host.
fn unreachable(host: &Host, failures: &[Failure], silence: String) -> CheckResult {
    let why = link_failure(host, failures).map_or(silence, ToString::to_string);
    CheckResult::failed(CheckKind::Reachable, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_named_only_when_it_is_off() {
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let read = |clock| {
            with_clock(CheckResults {
                clock,
                results: Vec::new(),
            })
            .remove(1)
            .value
        };
        assert_eq!(read(now + Duration::from_secs(1)), "ok");
        assert!(read(now + hour).ends_with(" s ahead") && read(now - hour).ends_with(" s behind"));
    }
}
