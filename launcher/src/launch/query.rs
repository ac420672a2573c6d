//! Sends a query to a launch's hosts, and collects their answers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rankrun_pinning::{BindRequest, HostPlan};
use rankrun_tree::protocol::{HostId, Query, QueryAnswer, QueryReply, WorldSpec};

use super::{Failures, Launch, Purpose};
use crate::Failure;
use crate::placement::Host;
use crate::report::outcome::causes::FailureLog;
use crate::session::{FromSession, ToSession};

/// What each host of a list answered, and why any did not.
pub(super) struct Answers<T> {
    pub(super) by_host: Vec<Option<T>>,
    pub(super) failures: Vec<Failure>,
}

impl<T: Clone> Answers<T> {
    /// The answers of this many hosts that were not asked.
    pub(super) fn none(hosts: usize) -> Self {
        Self {
            by_host: vec![None; hosts],
            failures: Vec::new(),
        }
    }

    /// Fails if a host has failed and `purpose` does not tolerate that.
    pub(super) fn accept_for(self, purpose: Purpose) -> Result<Self, Failures> {
        match self.failures.is_empty() || purpose.tolerates_bad_hosts() {
            true => Ok(self),
            false => Err(Failures(self.failures)),
        }
    }
}

impl Launch {
    /// How many cores each host lets ranks with this binding use.
    pub(super) async fn count_cores(
        &mut self,
        pinning: &BindRequest,
        hosts: &[Host],
        ids: &[Option<HostId>],
        purpose: Purpose,
    ) -> Result<Answers<u32>, Failures> {
        let query = Query::Cores(Arc::new(pinning.clone()));
        let extract = |answer| match answer {
            QueryAnswer::Cores(cores) => Some(cores),
            _ => None,
        };
        let cores = self
            .ask(hosts, ids, query, purpose.deadline(), extract)
            .await?;
        cores.accept_for(purpose)
    }

    /// How each host would bind its ranks of the world `spec`.
    pub(super) async fn ask_for_plans(
        &mut self,
        hosts: &[Host],
        ids: &[Option<HostId>],
        spec: WorldSpec,
    ) -> Result<Answers<HostPlan>, Failure> {
        let extract = |answer| match answer {
            QueryAnswer::Plan(plan) => Some(*plan),
            _ => None,
        };
        self.ask(hosts, ids, Query::Plan(Arc::new(spec)), None, extract)
            .await
    }

    /// Sends `query` to `hosts`, which are sorted. Returns the id that the replies quote.
    pub(super) fn send_query(&self, hosts: Arc<[HostId]>, query: Query) -> u32 {
        let id = self.queries_sent.fetch_add(1, Ordering::Relaxed);
        self.session.send(ToSession::Query { id, hosts, query });
        id
    }

    /// Sends `query` to each of `hosts` that has an id, and waits until all have answered or failed,
    /// or until `deadline`. `extract` is called on each answer as it arrives.
    pub(super) async fn ask<T: Clone>(
        &mut self,
        hosts: &[Host],
        ids: &[Option<HostId>],
        query: Query,
        deadline: Option<Duration>,
        extract: impl Fn(QueryAnswer) -> Option<T>,
    ) -> Result<Answers<T>, Failure> {
        let asked = ids.iter().zip(hosts);
        let names: BTreeMap<_, _> = asked
            .filter_map(|(id, host)| Some(((*id)?, &host.name)))
            .collect();
        if names.is_empty() || deadline.is_some_and(|due| due <= self.clock.now()) {
            return Ok(Answers::none(ids.len()));
        }
        let query_id = self.send_query(names.keys().copied().collect(), query);
        let (mut found, mut causes) = (HashMap::new(), FailureLog::default());
        while let Some(message) = self.receive(deadline).await? {
            let failure = match message {
                FromSession::QueryReply { id, reply } if id == query_id => match reply {
                    QueryReply::Done => break,
                    QueryReply::Taken(_) => None,
                    QueryReply::Answer(host, Ok(answer)) => {
                        found.extend(extract(answer).map(|answer| (host, answer)));
                        None
                    }
                    QueryReply::Answer(host, Err(host_error)) => {
                        names.get(&host).map(|&name| Failure::Host {
                            hosts: vec![name.clone()],
                            host_error,
                        })
                    }
                },
                FromSession::Changed(host, state) => {
                    names.get(&host).and_then(|name| state.failure(name))
                }
                _ => None,
            };
            if let Some(failure) = failure {
                causes.add(failure, Duration::ZERO);
            }
        }
        Ok(Answers {
            by_host: ids
                .iter()
                .map(|id| found.get(id.as_ref()?).cloned())
                .collect(),
            failures: causes.into_failures(),
        })
    }
}
