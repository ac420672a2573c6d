//! The dry run: works out where a job's ranks would run and how they would be bound, and starts none.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rankrun_pinning::{BindRequest, HostPlan, Policy, slots};
use rankrun_tree::host_names::request_on;
use rankrun_tree::protocol::HostError;

use super::query::Answers;
use super::reach::local_hosts;
use super::{Failures, Launch, Prepared, Purpose, spec};
use crate::pinning;
use crate::pinning::{HostBindings, OversubscribedHosts};
use crate::placement::{Host, Placement};
use crate::{Failure, Job, Notice};

/// The most hosts that are logged in to for a plan, and how long each gets to answer.
const MAX_ASKED: usize = 256;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// The most ranks for which hosts are asked. An answer takes up to 1 KB a rank.
const MAX_ASKED_RANKS: u32 = MAX_ASKED as u32 * 512;

/// Where a job's ranks would run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The host of every rank.
    pub placement: Placement,
    /// How each of the placement's hosts would bind its ranks. `None` if it was not asked.
    /// Hosts that bind alike may share a plan.
    pub hosts: Vec<Option<Arc<HostPlan>>>,
    /// Why hosts could not be asked. Such a host is taken to have as many cores as this one.
    pub unanswered: Vec<Failure>,
}

impl Plan {
    /// The hosts on which ranks would share cores, if there are any.
    pub fn oversubscribed(&self) -> Option<OversubscribedHosts> {
        OversubscribedHosts::gather(self.host_plans().map(|(_, name, plan)| (name, plan)))
    }

    /// The index, name and plan of each host that was asked.
    pub fn host_plans(&self) -> impl Iterator<Item = (usize, &str, &HostPlan)> {
        let hosts = self.placement.hosts.iter().zip(&self.hosts).enumerate();
        hosts
            .filter_map(|(index, (host, plan))| Some((index, host.name.as_str(), plan.as_deref()?)))
    }

    /// The hosts that were asked, each with its ranks.
    pub fn bindings(&self) -> Vec<HostBindings> {
        let mut ranks = self.placement.ranks_of_hosts();
        let bindings = |(index, name, plan): (usize, &str, &HostPlan)| HostBindings {
            host: name.into(),
            ranks: std::mem::take(&mut ranks[index]),
            plan: plan.clone(),
        };
        self.host_plans().map(bindings).collect()
    }
}

impl Job {
    /// The warning to give if `placement` has ranks outside this job's allocation.
    pub fn outside_allocation(&self, placement: &Placement) -> Option<Notice> {
        self.allocation.as_ref()?;
        let outside = placement.outside_allocation().map(|host| host.name.clone());
        let outside: Vec<_> = outside.collect();
        (!outside.is_empty()).then_some(Notice::OutsideAllocation(outside))
    }

    /// Plans as if every host were `machine`, an hwloc XML file or a synthetic description, and
    /// contacts none.
    pub fn plan_for(&self, machine: &str) -> Result<Plan, Failure> {
        let invalid = |error: pinning::Error| Failure::Invalid(error.to_string());
        let request = spec::pinning(self);
        let described = |request: &BindRequest| {
            pinning::HostResources::described(machine, request).map_err(invalid)
        };
        let placement = match self.placement.clone() {
            Some(placement) => placement,
            None => {
                let mut wanted = self.placement_request();
                self.hold_back_spares(&mut wanted)?;
                let hosts = wanted.hosts()?.len();
                let cores = |request: &BindRequest| {
                    let cores = slots(request, &described(request)?).map_err(invalid)?;
                    Ok::<_, Failure>(vec![cores; hosts])
                };
                for (index, own) in self.parts_to_count(&wanted, &request) {
                    wanted.parts[index].cores = cores(&own)?;
                }
                wanted.place(&cores(&request)?)?
            }
        };
        spec::validate_placement(self, &placement)?;
        spec::validate_launch(self, &placement)?;
        let request = self.with_program_bindings(request, &placement);
        let machine = described(&request)?;

        let variable = |name: &str| {
            let mut set = self
                .env
                .iter()
                .chain(self.programs.iter().take(1).flat_map(|first| &first.env));
            let set = set
                .rfind(|(set, _)| set == name)
                .map(|(_, value)| value.as_os_str());
            Some(
                set.or(self.caller.variable(name))?
                    .to_string_lossy()
                    .into_owned(),
            )
        };
        // Hosts with equal requests share one plan if they have as many ranks of each program. Only
        // a rank file makes a plan depend on which ranks those are.
        let mut known: HashMap<_, (BindRequest, Arc<HostPlan>)> = HashMap::new();
        let (mut runs_of_hosts, mut next) = (vec![Vec::new(); placement.hosts.len()], 0);
        for run in placement.runs.iter().filter(|run| run.count > 0) {
            runs_of_hosts[run.host as usize].push((run.part, next..next + run.count));
            next += run.count;
        }
        let is_by_rank = (0..self.programs.len())
            .any(|index| matches!(self.pinning_of(index).policy, Policy::ByRank(_)));
        let plan = |(host, runs): (&Host, Vec<(u32, Range<u32>)>)| {
            if runs.is_empty() {
                return Ok::<_, Failure>(None);
            }
            let own = request_on(&request, &host.name).with_host_binding(host.binding.as_deref());
            let counts = runs.chunk_by(|a, b| a.0 == b.0).map(|runs| {
                (
                    runs[0].0,
                    runs.iter()
                        .map(|(_, ranks)| ranks.len() as u32)
                        .sum::<u32>(),
                )
            });
            let counts = Vec::from_iter(counts);
            if let Some((_, plan)) = known.get(&counts).filter(|(last, _)| *last == own) {
                return Ok(Some(plan.clone()));
            }
            let ranks = Vec::from_iter(runs.into_iter().flat_map(|(_, ranks)| ranks));
            let plan = pinning::plan(&own, &machine, &ranks, &variable);
            let plan = Arc::new(plan.map_err(|error| Failure::Host {
                hosts: vec![host.name.clone()],
                host_error: HostError::Pinning(error.to_string()),
            })?);
            if !is_by_rank {
                known.insert(counts, (own, plan.clone()));
            }
            Ok(Some(plan))
        };
        let hosts = placement.hosts.iter().zip(runs_of_hosts).map(plan);
        Ok(Plan {
            hosts: hosts.collect::<Result<_, _>>()?,
            placement,
            unanswered: Vec::new(),
        })
    }

    /// Works out where the ranks would run, and starts none.
    ///
    /// Each host is asked how it would bind its ranks, unless there are more than 256 hosts or
    /// 131,072 ranks.
    pub async fn plan(&self) -> Result<Plan, Failure> {
        let mut job = self.clone();
        job.launcher.start_timeout = job.launcher.start_timeout.min(ANSWER_TIMEOUT);
        Launch::without_ranks(job, async |launch| launch.plan().await).await
    }
}

impl Launch {
    async fn plan(&mut self) -> Result<Plan, Failures> {
        let Prepared {
            placement,
            ids,
            failures,
            ..
        } = self.prepare(Purpose::DryRun).await?;
        let plans = if placement.size() <= MAX_ASKED_RANKS {
            let spec = self.describe(&placement, &ids)?;
            self.ask_for_plans(&placement.hosts, &ids, spec).await?
        } else {
            Answers::none(ids.len())
        };
        let is_refusal = |failure: &Failure| matches!(failure, Failure::Host { .. });
        if plans.failures.iter().any(is_refusal) {
            return Err(Failures(plans.failures));
        }
        Ok(Plan {
            placement: Arc::unwrap_or_clone(placement),
            hosts: (plans.by_host.into_iter())
                .map(|plan| plan.map(Arc::new))
                .collect(),
            unanswered: [failures, plans.failures].concat(),
        })
    }

    /// Which of the placement's hosts a dry run asks how they would bind their ranks.
    pub(super) fn hosts_to_ask_for_plans(&self, placement: &Placement) -> Vec<bool> {
        let mut wanted = placement.used_hosts();
        self.limit_logins(&placement.hosts, &mut wanted);
        let is_small = placement.size() <= MAX_ASKED_RANKS;
        for (wanted, ranks) in wanted.iter_mut().zip(placement.ranks_by_host()) {
            *wanted &= is_small && ranks <= spec::MAX_RANKS_PER_HOST;
        }
        wanted
    }

    /// If more hosts are `wanted` than a dry run logs in to, keeps only the launcher's own.
    pub(super) fn limit_logins(&self, hosts: &[Host], wanted: &mut [bool]) {
        if wanted.iter().filter(|&&wanted| wanted).count() > MAX_ASKED {
            for (wanted, is_local) in wanted.iter_mut().zip(local_hosts(&self.job, hosts)) {
                *wanted &= is_local;
            }
        }
    }
}
