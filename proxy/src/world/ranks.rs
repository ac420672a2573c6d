//! [`Ranks`]: what a world asks of the operating system about its ranks.
//!
//! In a proxy the ranks are [`processes`](super::processes). In the launcher's simulation they are
//! scripts, which need no descriptor, so that one process can run thousands of hosts.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_pinning::{CpuSet, HostPlan};
use rankrun_pmi::Server;
use rankrun_tree::protocol::{Ending, HostError, WorldSpec};
use tokio::sync::mpsc::UnboundedSender;

use crate::output::OutputPipe;
use crate::pmix::PmixWorld;
use crate::ranks::environment::UserEnvironments;
use crate::ranks::local_ranks::LocalRanks;
use crate::ranks::start::RankEvent;

/// What a prepared world gives the function that starts its ranks.
pub struct Setup<'a, P> {
    /// The world.
    pub spec: Arc<WorldSpec>,
    /// The PMI server for the ranks, with no connection yet.
    pub server: Server,
    /// Where to send each rank's start and exit.
    pub events: UnboundedSender<RankEvent<P>>,
    pub(super) local_ranks: &'a LocalRanks,
    pub(super) environments: UserEnvironments,
    pub(super) plan: HostPlan,
    pub(super) pmix: Option<&'a PmixWorld>,
}

impl<P> Setup<'_, P> {
    /// The numbers of the ranks on this host, by local rank.
    pub fn ranks(&self) -> impl Iterator<Item = u32> {
        self.local_ranks.ranks.iter().map(|rank| rank.number)
    }
}

/// The ranks of one world on one host, and their PMI connections. It decides and reports nothing.
///
/// The defaults suit ranks that start at once, are not bound and leave no orphans.
pub trait Ranks: Send + 'static {
    /// The reading end of a rank's output.
    type Pipe: OutputPipe;

    /// Whether the ranks are processes. Only those get a PMIx server, and are sampled in `/proc`.
    const ARE_PROCESSES: bool;

    /// Takes over a rank that has started, with its PMI socket if it has one.
    fn adopt(&mut self, _rank: u32, _pid: Pid, _pmi: Option<OwnedFd>) -> io::Result<()> {
        Ok(())
    }

    /// Starts no more ranks, and sends `signal` to those that are still loading their program.
    fn cancel_start(&mut self, _signal: Signal) {}

    /// Called once every rank has started or been cancelled. Returns the CPU mask that each got, if
    /// bindings are reported.
    fn finish_start(&mut self) -> Option<Vec<Option<CpuSet>>> {
        None
    }

    /// Sends `signal` to one rank.
    fn signal(&mut self, pid: Pid, signal: Signal);

    /// Notes that these ranks' process groups have had the signal which ends the world.
    fn note_signalled(&mut self, _groups: impl Iterator<Item = Pid>) {}

    /// Kills the orphans that `ending` does not wait for, and names those that are not gone yet.
    fn end_orphans(&mut self, _ending: Option<Ending>) -> Vec<String> {
        Vec::new()
    }

    /// Waits for PMI requests, and passes them to the server. Cancel-safe.
    fn serve_pmi(&mut self) -> impl Future<Output = Result<(), HostError>> + Send;

    /// Passes on the PMI requests that a rank sent just before it exited.
    fn read_remaining_pmi(&mut self, rank: u32) -> Result<(), HostError>;

    /// Calls `use_server`, and then sends the ranks the replies that it made ready.
    fn with_pmi<T>(&mut self, use_server: impl FnOnce(&mut Server) -> T) -> T;

    /// Answers the ranks that ask PMI for the host's topology.
    fn serve_topology(&mut self) {
        self.with_pmi(|server| server.set_topology_file(None));
    }
}
