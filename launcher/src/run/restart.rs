//! Runs a job's attempts one after another, and decides whether a failed one gets a successor.
//!
//! All attempts belong to one launch. They share its proxies, its slots in a pool, its time limit
//! and its output, and each takes the same way through the pipeline.

use std::time::Duration;

use rankrun_process::Status;
use rankrun_tree::protocol::{FailureHint, HostError, Phase};
use tokio::time::Instant;

use super::streams::Streams;
use super::supervise::{self, AttemptEnd};
use crate::launch::{Failures, Launch, note_lost};
use crate::session::virtual_hosts::FaultSchedule;
use crate::{Event, Failure, Outcome, Restart};

/// An attempt that ends sooner than this has failed at once.
const SHORT_ATTEMPT: Duration = Duration::from_secs(5);
/// The least time between the starts of such attempts, from the second on. It doubles with each.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(30);

/// Runs the launch's job until it succeeds, or fails for good. An error means that no rank started.
pub(super) async fn run_attempts(launch: &mut Launch) -> Result<Outcome, Failures> {
    let mut streams = Streams::default();
    let result = run_on(launch, &mut streams).await;
    if let Some(panes) = streams.panes {
        panes.close(launch, result.as_ref().ok()).await;
    }
    result
}

async fn run_on(launch: &mut Launch, streams: &mut Streams) -> Result<Outcome, Failures> {
    let (mut restarts, mut backoff) = (Vec::new(), Backoff::default());
    let hosts = launch.session.virtual_hosts.clone();
    let mut faults = FaultSchedule::new(&launch.job, hosts, launch.events.clone())?;
    let mut world = super::prepare_world(launch).await?;
    loop {
        let start = Instant::now();
        let mut end = supervise::run(launch, streams, &mut faults, world).await?;
        let next = match end.may_restart && can_get_better(launch, &end) {
            true => {
                let pause = backoff.pause_after(start.elapsed());
                prepare_restart(launch, streams, &end, pause).await
            }
            false => Err(Failures(Vec::new())),
        };
        world = match next {
            Ok(world) => world,
            Err(Failures(obstacles)) => {
                let unreported = end.unreported.into_iter().chain(obstacles.clone());
                unreported.for_each(|failure| _ = launch.events.send(Event::Failed(failure)));
                // What ends a job from outside decides its status, also between two attempts.
                let is_from_outside = obstacles.first().is_some_and(is_from_outside);
                let failures = &mut end.outcome.failures;
                let position = if is_from_outside { 0 } else { failures.len() };
                failures.splice(position..position, obstacles);
                end.outcome.restarts = restarts;
                return Ok(end.outcome);
            }
        };
        let restart = Restart {
            number: launch.restart_count,
            limit: launch.job.restarts,
            failures: end.outcome.failures,
            replacements: std::mem::take(&mut launch.spares.replacements),
        };
        let _ = launch.events.send(Event::Restarted(restart.clone()));
        restarts.push(restart);
    }
}

/// Makes the next attempt ready to start, no sooner than after `pause`.
async fn prepare_restart(
    launch: &mut Launch,
    streams: &mut Streams,
    end: &AttemptEnd,
    pause: Duration,
) -> Result<super::ReadyWorld, Failures> {
    for request in &end.end_requests {
        match launch.host_shutting_down(request) {
            Some(host) => _ = launch.spares.lost.insert(host.into()),
            None => return Err(request.clone().into()),
        }
    }
    if end.is_suspended {
        launch.await_resume().await?;
    }
    if let Some(input) = &mut streams.input {
        let rewound = launch.complete(input.rewind(), &mut Vec::new()).await?;
        rewound.map_err(|error| Failure::System {
            action: "restart the job".into(),
            error: error.to_string(),
        })?;
    }
    let due = launch.clock.now() + pause;
    launch.pause_until(due).await?;
    launch.restart_count += 1;
    loop {
        let failures = match super::prepare_world(launch).await {
            Ok(world) => return Ok(world),
            Err(Failures(failures)) => failures,
        };
        // A host that is lost just after its check is replaced like any other.
        if !note_lost(&failures, &mut launch.spares.lost) {
            return Err(Failures(failures));
        }
    }
}

pub(super) fn is_from_outside(failure: &Failure) -> bool {
    matches!(
        failure,
        Failure::Signalled { .. } | Failure::TimeLimit(_) | Failure::Cancelled
    )
}

/// Whether the attempt failed, and only in ways that another attempt may escape.
fn can_get_better(launch: &Launch, end: &AttemptEnd) -> bool {
    let Outcome {
        failures, exits, ..
    } = &end.outcome;
    // A host that is lost after the last rank has succeeded leaves nothing to do again.
    let has_succeeded = |exit: &&crate::RankExit| exit.status == Status::Exited(0);
    let is_loss = |failure| matches!(failure, &Failure::HostLost { .. });
    let is_work_done =
        exits.iter().filter(has_succeeded).count() == end.ranks && failures.iter().all(is_loss);
    !failures.is_empty() && !is_work_done && failures.iter().all(|it| is_transient(launch, it))
}

/// Whether another attempt may escape this failure. Nobody meant it, and it is not in the job itself.
pub(super) fn is_transient(launch: &Launch, failure: &Failure) -> bool {
    match failure {
        // A shell or another wrapper cannot find the program, or cannot run it.
        Failure::Ranks {
            status: Status::Exited(126 | 127),
            phase: Phase::BeforeInit,
            ..
        } => false,
        Failure::Ranks { hint, .. } => !matches!(hint, Some(FailureHint::Loader(_))),
        // `MPI_Abort(comm, 0)` asks for a success.
        Failure::Aborted { code, .. } => *code != 0,
        Failure::HostLost { .. }
        | Failure::Unreachable { .. }
        | Failure::IdleTimeout(_)
        | Failure::PartnerFailed { .. } => true,
        Failure::Host { host_error, .. } => matches!(host_error, HostError::System { .. }),
        _ => launch.host_shutting_down(failure).is_some(),
    }
}

/// Spaces out the attempts of a job that keeps failing at once.
#[derive(Default)]
struct Backoff {
    /// The least time from the start of the last attempt to the next, should the last be short.
    interval: Duration,
}

impl Backoff {
    /// How long to wait after an attempt that `lasted` this long.
    fn pause_after(&mut self, lasted: Duration) -> Duration {
        if lasted >= SHORT_ATTEMPT {
            self.interval = Duration::ZERO;
        }
        let pause = self.interval.saturating_sub(lasted);
        self.interval = (self.interval * 2).clamp(FIRST_INTERVAL, MAX_INTERVAL);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_restart_is_immediate_and_only_repeated_short_attempts_are_spaced_out() {
        let mut backoff = Backoff::default();
        let mut pause = |lasted| {
            backoff
                .pause_after(Duration::from_millis(lasted))
                .as_millis()
        };
        assert_eq!([0, 0, 100, 0].map(&mut pause), [0, 250, 400, 1000]);
        assert_eq!([0; 7].map(&mut pause)[4..], [30_000; 3]);
        assert_eq!([5000, 0].map(&mut pause), [0, 250]);
    }
}
