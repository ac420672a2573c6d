//! The processes that a job's ranks left behind on this host, and what becomes of each.
//!
//! A proxy may serve several jobs, so a stray has to be traced to its own: by its process group,
//! else by the mark in its environment. One with neither is taken for the job's only when nothing
//! else could have left it; otherwise it is dealt with when the proxy ends.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};

use crate::process::strays::{Stray, strays};
use crate::wire::{Ending, JobId, WaitFor};

/// The variable that marks the processes of a job.
pub const JOB_VARIABLE: &str = "RANKRUN_JOB";

/// What the jobs of one proxy must know of each other.
#[derive(Debug, Default)]
pub(super) struct Neighbours(Mutex<Census>);

#[derive(Debug, Default)]
struct Census {
    jobs: usize,
    has_children: bool,
    /// Daemons of jobs that succeeded.
    spared: HashSet<Pid>,
}

impl Neighbours {
    fn census(&self) -> MutexGuard<'_, Census> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_children(&self) {
        self.census().has_children = true;
    }

    /// Counts in a job, for as long as the result lives.
    pub(super) fn join(self: &Arc<Self>, job: JobId) -> Leftovers {
        self.census().jobs += 1;
        Leftovers {
            neighbours: self.clone(),
            mark: format!("{}{}.{}", mark_prefix(), job.launch, job.world),
            known: HashSet::new(),
        }
    }
}

/// Tells this proxy's marks from those of a launch inside or around it.
fn mark_prefix() -> String {
    format!("{}.", std::process::id())
}

/// One job's view of the strays.
pub(super) struct Leftovers {
    neighbours: Arc<Neighbours>,
    mark: String,
    /// The job's process groups, and the strays already traced to it.
    known: HashSet<Pid>,
}

/// The names of the processes that a job must still wait for.
#[derive(Default)]
pub(super) struct Remaining {
    pub(super) killed: Vec<String>,
    pub(super) running: Vec<String>,
}

impl Leftovers {
    /// The value of [`JOB_VARIABLE`] for this job.
    pub(super) fn mark(&self) -> &str {
        &self.mark
    }

    pub(super) fn note_rank(&mut self, pid: Pid) {
        self.known.insert(pid);
    }

    /// Deals with the job's strays as `ending` says. Until there is one, all are left running.
    pub(super) fn settle(&mut self, ending: Option<Ending>) -> Remaining {
        let mut remaining = Remaining::default();
        let all = strays();
        let mut census = self.neighbours.census();
        census
            .spared
            .retain(|pid| all.iter().any(|stray| stray.pid == *pid));
        for stray in all {
            if census.spared.contains(&stray.pid) || !self.owns(&stray, &census) {
                continue;
            }
            self.known.insert(stray.pid);
            let is_daemon = getsid(None) != Ok(Pid::from_raw(stray.stat.session));
            let waits = match ending {
                None => true,
                Some(Ending {
                    spare_daemons: true,
                    ..
                }) if is_daemon => {
                    census.spared.insert(stray.pid);
                    continue;
                }
                Some(Ending { wait_for, .. }) => !is_daemon && self.deserves_time(&stray, wait_for),
            };
            if waits {
                remaining.running.push(stray.stat.comm);
            } else {
                let _ = kill(stray.pid, Signal::SIGKILL);
                remaining.killed.push(stray.stat.comm);
            }
        }
        remaining
    }

    fn owns(&self, stray: &Stray, census: &Census) -> bool {
        if self.known.contains(&stray.pid) || self.in_ranks_group(stray) {
            return true;
        }
        let mark = stray.variable(JOB_VARIABLE);
        match mark.filter(|mark| mark.starts_with(mark_prefix().as_bytes())) {
            Some(mark) => mark == self.mark.as_bytes(),
            None => census.jobs == 1 && !census.has_children,
        }
    }

    fn in_ranks_group(&self, stray: &Stray) -> bool {
        self.known.contains(&Pid::from_raw(stray.stat.pgrp))
    }

    fn deserves_time(&self, stray: &Stray, wait_for: WaitFor) -> bool {
        match wait_for {
            WaitFor::Leftovers => true,
            // One that ignores the signal, or was started too late to get it, will not end of it.
            WaitFor::Handlers(signal @ 1..32) => {
                let handled = stray.stat.sigcatch | stray.stat.blocked;
                self.in_ranks_group(stray) && handled & (1 << (signal - 1)) != 0
            }
            WaitFor::Handlers(_) | WaitFor::Nothing => false,
        }
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.neighbours.census().jobs -= 1;
    }
}
