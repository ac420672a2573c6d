//! The steps from a job to the description of its world: resolve the hosts, reach them, place the
//! ranks, stage files, describe.
//!
//! A run, a pool's start, a spawn, a check and a dry run all take these steps. Every way in which
//! they differ follows from their [`Purpose`]. A restart is a run that keeps its slots, and starts
//! from the placement of the attempt before it.

use std::sync::Arc;
use std::time::Duration;

use rankrun_pmi::Member;
use rankrun_tree::protocol::{HostError, HostId, WorldSpec};

use super::query::Answers;
use super::{Failures, Launch, spec};
use crate::Failure;
use crate::placement::Placement;

/// Why the pipeline runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To start a launch's first world, or a pool.
    Run,
    /// To start a world that a rank asks for. It runs in the slots of its launch.
    Spawn,
    /// To check every host, with or without ranks, in at most this time.
    Check(Option<Duration>),
    /// To show where the ranks would run. A large job's hosts are not contacted.
    DryRun,
    /// To find out which hosts can be reached, those that were down too, by this time.
    Recover(Option<Duration>),
}

impl Purpose {
    /// Whether a host that fails is a finding to report, and does not end the launch.
    pub(super) fn tolerates_bad_hosts(self) -> bool {
        matches!(self, Self::Check(_) | Self::DryRun | Self::Recover(_))
    }

    /// When to go on without the hosts that have not answered a query.
    pub(super) fn deadline(self) -> Option<Duration> {
        match self {
            Self::Check(limit) => limit,
            _ => None,
        }
    }
}

/// Placed ranks, and the state of their hosts. The vectors are indexed as the placement's hosts.
pub(crate) struct Prepared {
    pub(crate) placement: Arc<Placement>,
    /// The id of each host whose proxy is up.
    pub(super) ids: Vec<Option<HostId>>,
    /// For a check, the usable cores of each host that answered.
    pub(super) cores: Vec<Option<u32>>,
    /// Why hosts did not answer, if the purpose tolerates that.
    pub(super) failures: Vec<Failure>,
}

/// What a spawned world takes from the rank that spawns it.
pub(crate) struct Parent {
    pub(crate) rank: Member,
    pub(crate) spec: Arc<WorldSpec>,
    /// The entries that the new world's key-value store starts with.
    pub(crate) preput: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Launch {
    /// Places the ranks, and has a proxy up on each host that `purpose` needs.
    pub(crate) async fn prepare(&mut self, purpose: Purpose) -> Result<Prepared, Failures> {
        let job = self.job.clone();
        let is_check = matches!(purpose, Purpose::Check(_));
        let is_first_run = purpose == Purpose::Run && self.last_placement.is_none();
        if purpose != Purpose::DryRun && self.staging.is_none() {
            self.list_staged_files().await?;
        }
        if is_first_run && job.skip_bad_hosts {
            self.skip_bad_hosts().await?;
        }
        let fixed = match self.last_placement.clone() {
            Some(last) => {
                let mended = self.mend_placement(&last).await?;
                // The last attempt may have changed staged files, such as its checkpoint.
                self.list_staged_files().await?;
                Some(mended)
            }
            None => job.placement.clone(),
        };

        // Resolve the hosts. They are reached first only if their cores must be counted.
        let mut request = self.request_with_pool_hosts();
        if is_first_run || purpose == Purpose::DryRun {
            self.spares.hosts = job.hold_back_spares(&mut request)?;
        }
        let (mut reached, mut cores) = (Answers::none(0), Answers::none(0));
        if is_check || fixed.is_none() && request.needs_cores() {
            let hosts = match &fixed {
                Some(fixed) => fixed.hosts.clone(),
                None => request.hosts()?,
            };
            let mut wanted = vec![true; hosts.len()];
            if purpose == Purpose::DryRun {
                self.limit_logins(&hosts, &mut wanted);
            }
            reached = self.reach(&hosts, &wanted, purpose).await?;
            let ids = &reached.by_host;
            cores = self
                .count_cores(&self.pinning.clone(), &hosts, ids, purpose)
                .await?;
            self.count_for_programs(&mut request, &hosts, ids, purpose)
                .await?;
        }

        // Place the ranks.
        let mut placement = match fixed {
            Some(fixed) => fixed,
            None => {
                request.place(&self.cores_to_assume(&self.pinning, &cores.by_host, purpose)?)?
            }
        };
        spec::validate_placement(&job, &placement)?;
        if purpose != Purpose::DryRun {
            spec::validate_launch(&job, &placement)?;
        }
        if is_first_run {
            if self.spares.hosts.is_empty() {
                let request = job.placement.is_none().then_some(request);
                placement = self.take_slots(request, placement).await?;
            } else {
                self.take_slots_with_spares(&request, &mut placement)
                    .await?;
                self.reach_with_spares(&mut placement).await?;
            }
            if self.session.pool_hosts.is_some() {
                let _ = self.events.send(crate::Event::Admitted);
            }
            if let Some(notice) = job.outside_allocation(&placement) {
                self.notify(notice);
            }
        }

        // Reach the hosts that got ranks. A check has reached all hosts already.
        if is_check {
            reached.failures.append(&mut cores.failures);
        } else {
            let wanted = match purpose {
                Purpose::DryRun => self.hosts_to_ask_for_plans(&placement),
                _ => placement.used_hosts(),
            };
            reached = self.reach(&placement.hosts, &wanted, purpose).await?;
        }
        let placement = Arc::new(placement);
        if purpose == Purpose::Run {
            self.last_placement = Some(placement.clone());
        }
        if !purpose.tolerates_bad_hosts() {
            self.stage(&placement.hosts, &reached.by_host).await?;
        }
        Ok(Prepared {
            placement,
            ids: reached.by_host,
            cores: cores.by_host,
            failures: reached.failures,
        })
    }

    /// The placement for a restart: the `last` one, once no rank of it is left, on hosts that pass
    /// a check.
    async fn mend_placement(&mut self, last: &Placement) -> Result<Placement, Failures> {
        self.await_lost_hosts(&last.hosts).await?;
        let mut placement = last.clone();
        self.replace_bad_hosts(&mut placement).await?;
        // The spares have changed with it, even if this pass through the pipeline fails later.
        self.last_placement = Some(Arc::new(placement.clone()));
        Ok(placement)
    }

    /// The last step: describes a world that is to run, with all that its job, its slots and its
    /// parent decide. Only its standard streams are left to connect.
    pub(crate) fn describe_world(
        &self,
        prepared: &Prepared,
        parent: Option<Parent>,
    ) -> Result<WorldSpec, Failure> {
        let mut spec = self.describe(&prepared.placement, &prepared.ids)?;
        if let Some(staging) = &self.staging {
            staging.describe(&mut spec);
        }
        spec.stdio.line_buffer = self.job.line_buffer;
        spec.stdio.pty = self.job.pty;
        spec.stdio.raw = self.job.raw_output;
        spec.stdio.idle_timeout = self.job.idle_timeout;
        spec.shares = self.shares.clone();
        match parent {
            None => {
                spec.restarts.count = self.restart_count;
                spec.restarts.limit = self.job.restarts;
                spec.starts_stopped = self.job.starts_stopped;
                spec.caller_context = self.session.caller_context.clone();
                // No host replaces an earlier job's output unless every host can start its ranks.
                spec.stdio.has_files = self.job.has_output_files();
                spec.hold |= spec.stdio.has_files;
            }
            Some(parent) => {
                spec.world.parent = Some(parent.spec.world.name.clone());
                spec.world.preput = parent.preput;
                spec.restarts = parent.spec.restarts;
                spec.caller_context = parent.spec.caller_context.clone();
                spec.on_terminal = parent.spec.on_terminal;
                spec.pmix = parent.spec.pmix.clone();
                spec.pmix.parent = Some(parent.rank);
            }
        }
        if let Some(kinds) = &self.job.memory_alloc_kinds {
            let key = b"PMI_mpi_memory_alloc_kinds".into();
            spec.world.preput.push((key, kinds.as_bytes().into()));
        }
        // The launcher must know each host's proxy before that starts ranks; see `lost_hosts`.
        spec.hold |= spec.restarts.limit > 0;
        Ok(spec)
    }

    /// Describes a world without its streams, slots and parent, which is enough for a query.
    pub(super) fn describe(
        &self,
        placement: &Placement,
        ids: &[Option<HostId>],
    ) -> Result<WorldSpec, Failure> {
        let pinning = self
            .job
            .with_program_bindings(self.pinning.clone(), placement);
        spec::describe(&self.job, pinning, placement, ids)
    }

    /// The `counted` cores, with a guess for each host that gave no count.
    pub(super) fn cores_to_assume(
        &self,
        pinning: &rankrun_pinning::BindRequest,
        counted: &[Option<u32>],
        purpose: Purpose,
    ) -> Result<Vec<u32>, Failure> {
        let guess = match purpose {
            Purpose::Check(_) => Some(1),
            Purpose::DryRun if !counted.is_empty() => {
                let here = rankrun_pinning::usable_cores(pinning);
                Some(here.map_err(|error| Failure::Host {
                    hosts: vec![self.job.caller.host.clone()],
                    host_error: HostError::Pinning(error.to_string()),
                })?)
            }
            _ => None,
        };
        Ok(counted.iter().filter_map(|cores| cores.or(guess)).collect())
    }
}
