//! The [`Ranks`] of a proxy: processes, which reach the PMI server through sockets.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rankrun_pinning::CpuSet;
use rankrun_pmi::Server;
use rankrun_process::priority;
use rankrun_tree::protocol::{Ending, HostError};

use super::{Ranks, Setup};
use crate::pmi::PmiWorld;
use crate::pmix::{self, PmixWorld};
use crate::ranks::cleanup::WorldCleanup;
use crate::ranks::environment::ServiceVariables;
use crate::ranks::rendezvous::ReservedPort;
use crate::ranks::start::{RankSetup, StartQueue};

pub(crate) struct Processes {
    /// `None` once every rank has started or been cancelled.
    queue: Option<Arc<StartQueue>>,
    pmi: PmiWorld,
    cleanup: WorldCleanup,
    /// The ranks' niceness, if it differs from this process's.
    nice: Option<i32>,
    _port: Option<ReservedPort>,
}

impl Processes {
    /// Begins to start the ranks. `handed_stdin` is the launcher's own standard input.
    pub(crate) fn start(
        setup: Setup<'_, OwnedFd>,
        cleanup: WorldCleanup,
        handed_stdin: Option<OwnedFd>,
    ) -> Result<Self, HostError> {
        let (spec, local_ranks) = (setup.spec, setup.local_ranks);
        let port = ReservedPort::claim(&spec, local_ranks);
        let pmi = PmiWorld::new(&spec, setup.server, local_ranks.ranks.len())
            .map_err(|error| HostError::system("serve PMI", error))?;
        let (pmi_fd, pmi_variables) = pmi.contact(&spec);
        let of_pmix =
            |variables: fn(&PmixWorld) -> _| setup.pmix.map(variables).unwrap_or_default();
        let rank_setup = RankSetup {
            environments: setup.environments,
            services: ServiceVariables {
                defaults: of_pmix(PmixWorld::default_variables),
                is_inherited_default: pmix::is_outer_launch_variable,
                pmix: of_pmix(PmixWorld::contact_variables),
                pmi: pmi_variables,
                mark: cleanup.mark().into(),
            },
            plan: setup.plan,
            pmi_fd,
            handed_stdin,
            tag_limit: cleanup.tag_limit(),
        };
        let nice = spec.caller_context.nice;
        let queue = StartQueue::start(spec, local_ranks.clone(), rank_setup, setup.events)?;
        Ok(Self {
            queue: Some(queue),
            pmi,
            cleanup,
            nice,
            _port: port,
        })
    }
}

impl Ranks for Processes {
    type Pipe = OwnedFd;

    const ARE_PROCESSES: bool = true;

    fn adopt(&mut self, rank: u32, pid: Pid, pmi: Option<OwnedFd>) -> io::Result<()> {
        if let Some(nice) = self.nice {
            // Set it for the group, to include the threads and children that the rank has started by now.
            let _ = priority::set_group_niceness(pid, nice);
        }
        self.cleanup.note_rank(pid);
        pmi.map_or(Ok(()), |fd| self.pmi.add(fd, Some(rank)))
    }

    fn cancel_start(&mut self, signal: Signal) {
        if let Some(queue) = &self.queue {
            queue.cancel(None);
            queue.signal_loading(signal);
        }
    }

    fn finish_start(&mut self) -> Option<Vec<Option<CpuSet>>> {
        self.queue.take()?.applied_cpus()
    }

    /// Signals the rank's process group, as a terminal would, so that a wrapper script's children
    /// get it too. SIGKILL goes to the rank alone: its children are then orphans, and a `tee`
    /// among them has time to flush its output.
    fn signal(&mut self, pid: Pid, signal: Signal) {
        // A rank may have moved to another group.
        if signal == Signal::SIGKILL || killpg(pid, signal).is_err() {
            let _ = kill(pid, signal);
        }
    }

    fn note_signalled(&mut self, groups: impl Iterator<Item = Pid>) {
        self.cleanup.note_signalled(groups);
    }

    fn end_orphans(&mut self, ending: Option<Ending>) -> Vec<String> {
        self.cleanup.end_orphans(ending)
    }

    fn serve_pmi(&mut self) -> impl Future<Output = Result<(), HostError>> + Send {
        self.pmi.serve()
    }

    fn read_remaining_pmi(&mut self, rank: u32) -> Result<(), HostError> {
        self.pmi.read_remaining(rank)
    }

    fn with_pmi<T>(&mut self, use_server: impl FnOnce(&mut Server) -> T) -> T {
        self.pmi.update(use_server)
    }

    fn serve_topology(&mut self) {
        self.pmi.serve_topology();
    }
}
