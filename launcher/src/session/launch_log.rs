//! Keeps a pool's summary, and tells its owner of each launch's start and end. No I/O.
//!
//! Only a launch that has given its name is counted, so a check or a dry run is not. Nothing is kept
//! of a launch that has ended, beyond the first failures.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rankrun_tree::protocol::Order;

use super::ToSession;
use super::slots::SlotAnswer;
use crate::{FinishedLaunch, PoolEvent, PoolLaunch, PoolSummary};

/// The failure of a launch that disconnected without a result.
const KILLED: &str = "the launch's own process was killed";

pub(crate) type EventHandler = Arc<dyn Fn(PoolEvent) + Send + Sync>;

struct OpenLaunch {
    launch: PoolLaunch,
    arrived: Instant,
    started: Option<Instant>,
}

pub(crate) struct LaunchLog {
    on_event: EventHandler,
    opened: Instant,
    open: HashMap<u32, OpenLaunch>,
    /// The slots of each launch that holds some, and since when. They may outlast its end.
    held: HashMap<u32, (u32, Instant)>,
    /// Covers the launches that have ended, and the slots that were released.
    totals: PoolSummary,
}

impl LaunchLog {
    pub(crate) fn new(slots: u32, on_event: EventHandler) -> Self {
        Self {
            on_event,
            opened: Instant::now(),
            open: HashMap::new(),
            held: HashMap::new(),
            totals: PoolSummary {
                slots,
                ..PoolSummary::default()
            },
        }
    }

    pub(super) fn summary(&self) -> PoolSummary {
        let mut summary = self.totals.clone();
        for (slots, since) in self.held.values() {
            summary.slot_time += since.elapsed() * *slots;
        }
        summary.unfinished = self.open.len() as u64;
        summary.wall_time = self.opened.elapsed();
        summary
    }

    pub(super) fn observe(&mut self, number: u32, message: &ToSession) {
        match message {
            ToSession::Name(command) => {
                let launch = PoolLaunch {
                    number,
                    command: command.clone(),
                    ..PoolLaunch::default()
                };
                let open = OpenLaunch {
                    launch,
                    arrived: Instant::now(),
                    started: None,
                };
                self.open.insert(number, open);
            }
            ToSession::Order {
                order: Order::Start { spec, .. },
                ..
            } => {
                let open = self.open.get_mut(&number);
                if let Some(open) = open.filter(|open| open.started.is_none()) {
                    open.started = Some(Instant::now());
                    open.launch.waited = open.arrived.elapsed();
                    open.launch.ranks = spec.world.size;
                    open.launch.hosts = spec.hosts.iter().map(|(_, name)| name.clone()).collect();
                    (self.on_event)(PoolEvent::Started(open.launch.clone()));
                }
            }
            ToSession::Result { status, failure } => {
                self.finish(number, Some(*status), failure.as_deref())
            }
            _ => {}
        }
    }

    pub(super) fn handle_slot_answer(&mut self, number: u32, answer: &SlotAnswer) {
        if let SlotAnswer::Granted(grants) = answer {
            self.handle_release(number);
            let slots = grants.iter().map(|grant| grant.share.slots.len() as u32);
            let slots = slots.sum();
            self.held.insert(number, (slots, Instant::now()));
            if let Some(open) = self.open.get_mut(&number) {
                open.launch.slots = slots;
            }
        }
    }

    pub(super) fn handle_release(&mut self, number: u32) {
        if let Some((slots, since)) = self.held.remove(&number) {
            self.totals.slot_time += since.elapsed() * slots;
        }
    }

    pub(super) fn handle_disconnect(&mut self, number: u32) {
        self.finish(number, None, Some(KILLED));
    }

    fn finish(&mut self, number: u32, status: Option<u8>, failure: Option<&str>) {
        let Some(mut open) = self.open.remove(&number) else {
            return;
        };
        if open.started.is_none() {
            open.launch.waited = open.arrived.elapsed();
        }
        let finished = FinishedLaunch {
            launch: open.launch,
            run_time: open.started.map(|at| at.elapsed()).unwrap_or_default(),
            status,
            failure: failure.map(String::from),
        };
        let totals = &mut self.totals;
        match failure {
            None => totals.succeeded += 1,
            Some(_) => totals.failed += 1,
        }
        if failure.is_some() && totals.failures.len() < PoolSummary::MAX_FAILURES {
            totals.failures.push(finished.clone());
        }
        (self.on_event)(PoolEvent::Finished(finished));
    }
}

impl fmt::Debug for LaunchLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LaunchLog").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_thousand_launches_leave_only_the_tally_and_the_first_failures() {
        let mut log = LaunchLog::new(1, Arc::new(drop));
        for number in 0..100_000 {
            log.observe(number, &ToSession::Name(format!("case {number}")));
            log.handle_slot_answer(number, &SlotAnswer::Granted(Vec::new()));
            if number % 4 > 0 {
                let (status, failure) = (0, None);
                log.observe(number, &ToSession::Result { status, failure });
            }
            log.handle_disconnect(number);
            log.handle_release(number);
        }
        assert!(log.open.is_empty() && log.held.is_empty());
        let summary = log.summary();
        assert_eq!((summary.succeeded, summary.failed), (75_000, 25_000));
        assert_eq!(summary.failures.len(), PoolSummary::MAX_FAILURES);
        assert_eq!(summary.failures[1].launch.command, "case 4");
        assert!(summary.to_string().contains("24900 more failed"));
    }
}
