//! The ranks of one world on this host, with the pid and PMI phase of each.

use std::collections::BTreeSet;

use nix::unistd::Pid;
use rankrun_pinning::BindRequest;
use rankrun_pmi::Secret;
use rankrun_tree::host_names;
use rankrun_tree::protocol::{Host, HostId, Phase, WorldSpec};

/// One rank on this host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankProcess {
    /// Its rank in `MPI_COMM_WORLD`.
    pub(crate) number: u32,
    /// An index into [`WorldSpec::programs`].
    pub(crate) program: u32,
    /// Set while it runs. It also names the rank's process group.
    pub(crate) pid: Option<Pid>,
    /// Whether it has called init and finalize.
    pub(crate) phase: Phase,
}

/// The ranks on this host in rank order, so that a rank's index is its local rank.
#[derive(Clone, Debug)]
pub(crate) struct LocalRanks {
    /// Identifies their launch.
    pub(crate) launch: Secret,
    /// This host's index in [`WorldSpec::hosts`].
    pub(crate) host: usize,
    /// The ranks, by local rank.
    pub(crate) ranks: Vec<RankProcess>,
}

impl LocalRanks {
    /// The ranks that `spec` places on `host`. `None` if there are none.
    pub(crate) fn new(spec: &WorldSpec, host: HostId) -> Option<Self> {
        let host = spec.hosts.iter().position(|(id, _)| *id == host)?;
        let here = spec
            .numbered_runs()
            .filter(|(_, run)| run.host as usize == host);
        let ranks = here.flat_map(|(first, run)| {
            (first..first.saturating_add(run.count)).map(|number| RankProcess {
                number,
                program: run.program,
                pid: None,
                phase: Phase::BeforeInit,
            })
        });
        let ranks: Vec<_> = ranks.collect();
        let launch = spec.pmix.secret;
        (!ranks.is_empty()).then_some(Self {
            launch,
            host,
            ranks,
        })
    }

    /// How these ranks are to be bound: the world's request, narrowed to this host and its share.
    pub(crate) fn pinning_request(&self, spec: &WorldSpec) -> BindRequest {
        let (id, name) = &spec.hosts[self.host];
        let mut request = host_names::request_on(&spec.pinning, name);
        if let Some((_, share)) = spec.shares.iter().find(|(host, _)| host == id) {
            request.share = Some(share.clone());
        }
        let binding = self
            .host_settings(spec)
            .and_then(|it| it.binding.as_deref());
        request.with_host_binding(binding)
    }

    /// This host, if its line of the host list has settings for the ranks.
    pub(crate) fn host_settings<'a>(&self, spec: &'a WorldSpec) -> Option<&'a Host> {
        let (id, _) = spec.hosts[self.host];
        let (_, host) = spec.host_settings.iter().find(|(host, _)| *host == id)?;
        Some(host)
    }

    /// The pids of the ranks that run.
    pub(crate) fn pids(&self) -> impl Iterator<Item = Pid> {
        self.ranks.iter().filter_map(|rank| rank.pid)
    }

    /// The indices of the programs that have ranks here, in order.
    pub(crate) fn programs(&self) -> BTreeSet<usize> {
        let by_program = self.ranks.chunk_by(|a, b| a.program == b.program);
        by_program.map(|ranks| ranks[0].program as usize).collect()
    }

    /// The rank with this number in `MPI_COMM_WORLD`, if it is on this host.
    pub(crate) fn find(&mut self, number: u32) -> Option<&mut RankProcess> {
        let index = self.ranks.binary_search_by_key(&number, |rank| rank.number);
        self.ranks.get_mut(index.ok()?)
    }
}
