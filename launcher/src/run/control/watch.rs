//! Decides when the ranks are surveyed, and gathers the hosts' answers. No I/O.
//!
//! A survey never changes how a launch ends. Each has a deadline, after which it lists the hosts
//! that have not answered as silent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rankrun_tree::protocol::{Activity, Depth, HostId, Order, Phase, RankView, Report};
use tokio::sync::oneshot;

use super::worlds::Worlds;
use super::{Control, ControlAction, ControlRules};
use crate::{Event, Failure, RankStatus, Stall, StallReason, Survey};

/// A rank that died within this time before the launcher's SIGTERM is assumed to have got it too.
const SAME_SIGNAL_WINDOW: Duration = Duration::from_secs(1);

/// Why a survey is taken.
enum SurveyPurpose {
    /// The launch's owner asked for it.
    Owner(oneshot::Sender<Survey>),
    /// A fence lasts too long: the world, and how many fences it had completed before.
    Fence(u32, u32),
    /// The ranks are about to get SIGTERM because of this failure.
    Ending(Failure),
    /// The launch is ending, and its owner wants the ranks' stacks.
    Stacks,
}

/// A survey that waits for hosts to answer.
struct PendingSurvey {
    purpose: SurveyPurpose,
    due: Duration,
    /// By world and host.
    unanswered: BTreeMap<(u32, HostId), Arc<str>>,
    ranks: BTreeMap<(u32, u32), RankStatus>,
    has_puts: bool,
}

impl PendingSurvey {
    fn is_for_stacks(&self) -> bool {
        matches!(self.purpose, SurveyPurpose::Stacks)
    }
}

/// What stall detection and surveys track for one world.
#[derive(Default)]
pub(super) struct WorldWatch {
    fences_done: u32,
    is_in_fence: bool,
    /// When the fence that ranks are in counts as stalled.
    stall_due: Option<Duration>,
    /// How many ranks each host has started, less those that have ended.
    running: BTreeMap<HostId, i64>,
}

impl WorldWatch {
    /// Whether all the ranks that `host` has started have ended.
    pub(super) fn have_ranks_ended(&self, host: HostId) -> bool {
        self.running.get(&host) == Some(&0)
    }

    /// Counts the ranks of a lost host as ended, so that no survey waits for it.
    pub(super) fn note_lost(&mut self, host: HostId) {
        self.running.insert(host, 0);
    }
}

/// The surveys and the stall detection of one launch.
#[derive(Default)]
pub(super) struct Watch {
    stall_after: Option<Duration>,
    /// The caller's variables that the ranks did not get, which a stall report names.
    withheld: Vec<String>,
    pending: BTreeMap<u32, PendingSurvey>,
    next_id: u32,
    /// Ranks that died recently, with the time and their last sample.
    recently_dead: VecDeque<(Duration, RankStatus)>,
    has_reported_stall: bool,
    pub(super) actions: VecDeque<ControlAction>,
}

impl Control {
    /// Surveys the ranks for the launch's owner.
    pub(crate) fn survey(&mut self, depth: Depth, answer: oneshot::Sender<Survey>, now: Duration) {
        self.watch
            .survey(&self.worlds, SurveyPurpose::Owner(answer), depth, now);
    }
}

impl Watch {
    pub(super) fn new(rules: &ControlRules) -> Self {
        Self {
            stall_after: rules.stall_timeout,
            withheld: rules.withheld.clone(),
            ..Self::default()
        }
    }

    /// There always is one, since the launch's clock, which dates every survey, advances only while a
    /// deadline is pending.
    pub(super) fn deadline(&self, worlds: &Worlds) -> Option<Duration> {
        let stalls = worlds.iter().filter_map(|(_, world)| world.watch.stall_due);
        stalls
            .chain(self.pending.values().map(|survey| survey.due))
            .chain([Duration::MAX])
            .min()
    }

    /// Asks every host that may have ranks.
    fn survey(&mut self, worlds: &Worlds, purpose: SurveyPurpose, depth: Depth, now: Duration) {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        let timeout = match depth {
            // Shorter than `FailureLog` holds a failure back, so that both are reported together.
            Depth::QuickSample => Duration::from_millis(750),
            Depth::Sample => Duration::from_secs(5),
            Depth::Stacks => Duration::from_secs(120),
            Depth::FinalStacks { .. } => Depth::FINAL_STACKS_TIME + Duration::from_secs(2),
        };
        let mut unanswered = BTreeMap::new();
        for (number, world) in worlds.running() {
            let hosts = world
                .host_names
                .iter()
                .filter(|(host, _)| !world.watch.have_ranks_ended(**host));
            unanswered.extend(hosts.map(|(&host, name)| ((number, host), name.clone())));
            self.actions.push_back(ControlAction::Order {
                world: number,
                to: None,
                order: Order::Survey(id, depth),
            });
        }
        let mut ranks = BTreeMap::new();
        if let SurveyPurpose::Ending(_) = purpose {
            let dead = self
                .recently_dead
                .drain(..)
                .filter(|(died, _)| *died + SAME_SIGNAL_WINDOW >= now);
            ranks.extend(dead.map(|(_, rank)| (key(&rank), rank)));
        }
        let survey = PendingSurvey {
            purpose,
            due: now + timeout,
            unanswered,
            ranks,
            has_puts: false,
        };
        self.pending.insert(id, survey);
        self.finish_surveys(worlds, now);
    }

    /// The ranks are about to get `signal`. A hung launch is usually ended by SIGTERM, so that
    /// signal is preceded by a survey.
    pub(super) fn handle_ending(
        &mut self,
        worlds: &mut Worlds,
        why: &Failure,
        signal: i32,
        now: Duration,
    ) {
        self.stop_waiting_for_stalls(worlds);
        if signal == libc::SIGTERM {
            self.survey(
                worlds,
                SurveyPurpose::Ending(why.clone()),
                Depth::QuickSample,
                now,
            );
        }
    }

    pub(super) fn take_stacks(&mut self, worlds: &Worlds, spares_handlers: bool, now: Duration) {
        let depth = Depth::FinalStacks { spares_handlers };
        self.survey(worlds, SurveyPurpose::Stacks, depth, now);
    }

    pub(super) fn awaits_stacks(&self) -> bool {
        self.pending.values().any(PendingSurvey::is_for_stacks)
    }

    /// Reports the stacks that have come so far.
    pub(super) fn give_up_on_stacks(&mut self, worlds: &Worlds, now: Duration) {
        let surveys = self.pending.values_mut();
        for survey in surveys.filter(|survey| survey.is_for_stacks()) {
            survey.due = now;
        }
        self.finish_surveys(worlds, now);
    }

    /// A launch that is ending is not stalled, whatever its ranks wait for.
    pub(super) fn stop_waiting_for_stalls(&mut self, worlds: &mut Worlds) {
        self.stall_after = None;
        worlds
            .iter_mut()
            .for_each(|(_, world)| world.watch.stall_due = None);
    }

    pub(super) fn handle_time(&mut self, worlds: &mut Worlds, now: Duration) {
        let stalled = worlds.iter_mut().filter_map(|(number, world)| {
            world.watch.stall_due.take_if(|due| *due <= now)?;
            Some(SurveyPurpose::Fence(number, world.watch.fences_done))
        });
        for purpose in stalled.collect::<Vec<_>>() {
            self.survey(worlds, purpose, Depth::Sample, now);
        }
        self.finish_surveys(worlds, now);
    }

    pub(super) fn observe(
        &mut self,
        worlds: &mut Worlds,
        number: u32,
        report: &Report,
        now: Duration,
    ) {
        let Some(world) = worlds.get_mut(number) else {
            return;
        };
        let (watched, names) = (&mut world.watch, &world.host_names);
        let status = |host, view| RankStatus {
            world: number,
            host: names.get(&host).cloned().unwrap_or_default(),
            view,
        };
        match report {
            Report::UsesPmi if watched.fences_done == 0 => {
                watched.stall_due = self.stall_after.map(|after| now.saturating_add(after));
            }
            Report::FenceEntered if !std::mem::replace(&mut watched.is_in_fence, true) => {
                watched.stall_due = self.stall_after.map(|after| now.saturating_add(after));
            }
            // MPICH 5 starts up in a group barrier, so its first fence is that of `MPI_Finalize`.
            Report::Dynamic(_, report) if report.is_group_barrier() => {
                watched.fences_done = watched.fences_done.max(1);
            }
            Report::Fence(piece) if piece.last => {
                watched.fences_done = watched.fences_done.saturating_add(1);
                (watched.is_in_fence, watched.stall_due) = (false, None);
            }
            // The exit of a short-lived rank can be reported before its start.
            Report::Started(host, ranks, _) => {
                self.count_ranks(watched, number, *host, ranks.len() as i64)
            }
            Report::Exited(host, _) => self.count_ranks(watched, number, *host, -1),
            Report::LastSeen(host, view) => {
                let rank = status(*host, (**view).clone());
                let mut surveys = self.pending.values_mut();
                match surveys.find(|survey| matches!(survey.purpose, SurveyPurpose::Ending(_))) {
                    Some(survey) => drop(survey.ranks.entry(key(&rank)).or_insert(rank)),
                    None => self.recently_dead.push_back((now, rank)),
                }
            }
            Report::Survey(host, answer) => {
                if let Some(survey) = self.pending.get_mut(&answer.id) {
                    survey.unanswered.remove(&(number, *host));
                    survey.has_puts |= answer.has_puts;
                    let ranks = answer.ranks.iter().map(|view| status(*host, view.clone()));
                    survey.ranks.extend(ranks.map(|rank| (key(&rank), rank)));
                }
            }
            Report::RanksEnded => {
                watched.stall_due = None;
                for survey in self.pending.values_mut() {
                    survey.unanswered.retain(|&(world, _), _| world != number);
                }
            }
            _ => return,
        }
        self.finish_surveys(worlds, now);
    }

    /// Updates how many ranks run on a host. One with none may have finished the world and never
    /// answer, so surveys stop waiting for it.
    fn count_ranks(&mut self, watched: &mut WorldWatch, world: u32, host: HostId, change: i64) {
        let running = watched.running.entry(host).or_default();
        *running += change;
        for survey in self.pending.values_mut().filter(|_| *running == 0) {
            survey.unanswered.remove(&(world, host));
        }
    }

    /// Reports the surveys that are complete, or out of time.
    fn finish_surveys(&mut self, worlds: &Worlds, now: Duration) {
        let is_over = |survey: &PendingSurvey| survey.unanswered.is_empty() || survey.due <= now;
        let over = self.pending.iter().filter(|(_, survey)| is_over(survey));
        for id in over.map(|(&id, _)| id).collect::<Vec<_>>() {
            if let Some(pending) = self.pending.remove(&id) {
                self.report_survey(worlds, pending, now);
            }
        }
    }

    fn report_survey(&mut self, worlds: &Worlds, pending: PendingSurvey, now: Duration) {
        let survey = Survey {
            ranks: pending.ranks.into_values().collect(),
            silent: pending
                .unanswered
                .values()
                .map(|name| name.to_string())
                .collect(),
            elapsed: now,
        };
        let reason = match (pending.purpose, self.stall_after) {
            (SurveyPurpose::Owner(owner), _) => return drop(owner.send(survey)),
            (SurveyPurpose::Ending(failure), _) => StallReason::Ending(failure),
            (SurveyPurpose::Stacks, _) => StallReason::Stacks,
            (SurveyPurpose::Fence(world, fences_done), Some(waited)) => {
                let is_open = worlds[world].watch.fences_done == fences_done;
                let is_first = fences_done == 0;
                if !is_open
                    || self.has_reported_stall
                    || !is_starting(&survey, world, is_first, pending.has_puts)
                {
                    return;
                }
                StallReason::StartUp { world, waited }
            }
            (SurveyPurpose::Fence(..), None) => return,
        };
        let stall = Stall {
            reason,
            survey,
            withheld: self.withheld.clone(),
        };
        if stall.suspects().next().is_some()
            || !stall.survey.silent.is_empty()
            || stall.reason == StallReason::Stacks
        {
            self.has_reported_stall = true;
            self.actions
                .push_back(ControlAction::Event(Event::Stalled(Arc::new(stall))));
        }
    }
}

/// Whether ranks of `world` are waiting in their start-up, and not for any healthy reason.
///
/// MPICH's `MPI_Finalize` is a fence too, in which a rank may rightly wait for hours. No key is put
/// for it, and it is the first only on a single host, where MPICH 5 starts up without one.
fn is_starting(survey: &Survey, world: u32, is_first: bool, has_puts: bool) -> bool {
    let ranks = || survey.ranks.iter().filter(|rank| rank.world == world);
    let any = |holds: fn(&RankView) -> bool| ranks().any(|rank| holds(&rank.view));
    let some_are_late =
        any(|view| view.phase == Phase::BeforeInit) && any(|view| view.phase == Phase::Initialized);
    let spans_hosts =
        !survey.silent.is_empty() || ranks().zip(ranks().skip(1)).any(|(a, b)| a.host != b.host);
    let is_suspicious = spans_hosts || any(|view| view.process.activity == Activity::Stopped);
    some_are_late || any(|view| view.in_fence) && (has_puts || is_first && is_suspicious)
}

fn key(rank: &RankStatus) -> (u32, u32) {
    (rank.world, rank.view.rank)
}
