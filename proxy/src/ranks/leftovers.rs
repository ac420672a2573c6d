//! The processes that a job's ranks left behind on this host, and what becomes of each.
//!
//! A proxy may serve several jobs, so a stray has to be traced to its own: by its process group,
//! else by the mark in its environment. One with neither is taken for the job's only when nothing
//! else could have left it; otherwise it is dealt with when the proxy ends.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getsid};

use crate::process::strays::{Stray, strays};
use crate::wire::{Ending, JobId, WaitFor};

/// The variable that marks the processes of a job.
pub const JOB_VARIABLE: &str = "RANKRUN_JOB";

/// How long a filter in a wrapper's pipeline gets to empty it. It ends by itself once the writer
/// is killed, and what it holds is often the reason for the failure.
const FILTER_TIME: Duration = Duration::from_millis(500);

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
            signalled: HashSet::new(),
            first_kill: None,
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
    /// The groups that have had the signal which ends the job.
    signalled: HashSet<Pid>,
    first_kill: Option<Instant>,
}

impl Leftovers {
    /// The value of [`JOB_VARIABLE`] for this job.
    pub(super) fn mark(&self) -> &str {
        &self.mark
    }

    pub(super) fn note_rank(&mut self, pid: Pid) {
        self.known.insert(pid);
    }

    pub(super) fn note_signalled(&mut self, groups: impl Iterator<Item = Pid>) {
        self.signalled.extend(groups);
    }

    /// Deals with the job's strays as `ending` says. Until there is one, all are left running.
    /// Gives the names of those that are not gone yet.
    pub(super) fn settle(&mut self, ending: Option<Ending>) -> Vec<String> {
        let mut remaining = Vec::new();
        let all = strays();
        let neighbours = self.neighbours.clone();
        let mut census = neighbours.census();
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
            if !waits {
                let _ = kill(stray.pid, Signal::SIGKILL);
                if self
                    .first_kill
                    .is_some_and(|first| first.elapsed() >= FILTER_TIME)
                {
                    // One generation at a time is too slow for what keeps forking.
                    let _ = killpg(group_of(&stray), Signal::SIGKILL);
                }
            }
            remaining.push(stray.stat.comm);
        }
        remaining
    }

    fn owns(&self, stray: &Stray, census: &Census) -> bool {
        if self.known.contains(&stray.pid) || self.known.contains(&group_of(stray)) {
            return true;
        }
        let mark = stray.variable(JOB_VARIABLE);
        match mark.filter(|mark| mark.starts_with(mark_prefix().as_bytes())) {
            Some(mark) => mark == self.mark.as_bytes(),
            None => census.jobs == 1 && !census.has_children,
        }
    }

    fn deserves_time(&mut self, stray: &Stray, wait_for: WaitFor) -> bool {
        match wait_for {
            WaitFor::Leftovers => true,
            WaitFor::Handlers(signal @ 1..32) => {
                // `timeout` makes a group of its own, which the ranks' signal did not reach.
                if self.signalled.insert(group_of(stray)) {
                    let _ = killpg(group_of(stray), Signal::try_from(signal).ok());
                }
                // One that ignores the signal, or started too late to get it, will not end of it.
                (stray.stat.sigcatch | stray.stat.blocked) & (1 << (signal - 1)) != 0
            }
            WaitFor::Handlers(_) | WaitFor::Nothing => {
                let since = self.first_kill.get_or_insert_with(Instant::now).elapsed();
                since < FILTER_TIME && stray.reads_a_pipe()
            }
        }
    }
}

fn group_of(stray: &Stray) -> Pid {
    Pid::from_raw(stray.stat.pgrp)
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.neighbours.census().jobs -= 1;
    }
}
