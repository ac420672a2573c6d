//! A launch from its start to its outcome.
//!
//! Once `launch` has prepared the first world, [`control`] decides what every report means, while
//! [`supervise`] moves the messages and [`delivery`] the output. [`dynamic`] reads what ranks ask
//! to spawn, and [`spawning`] prepares those worlds. [`restart`] runs all that again
//! after a failure, on the same [`streams`] and [`panes`]. [`handle`] is what the owner holds.

pub(crate) mod control;
mod delivery;
pub(crate) mod dynamic;
pub(crate) mod handle;
mod panes;
mod restart;
#[cfg(test)]
mod simulation;
mod spawning;
mod startup;
mod streams;
mod supervise;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use rankrun_tree::protocol::WorldSpec;
use tokio::sync::mpsc::UnboundedSender;

use crate::launch::{Commands, Failures, Launch, Purpose};
use crate::placement::Placement;
use crate::session::SessionClient;
use crate::session::virtual_hosts::SessionHosts;
use crate::{Event, Job, Outcome};

/// Runs `job` through `client`, or else in the pool that it joins or in a session of its own. The
/// last event is its outcome. `virtual_hosts` is given those of its session.
async fn run(
    job: Job,
    client: Option<SessionClient>,
    commands: Commands,
    events: UnboundedSender<Event>,
    virtual_hosts: Arc<OnceLock<Arc<SessionHosts>>>,
) {
    let start = Instant::now();
    if let Some(file) = job.events_file.as_ref().filter(|_| !job.has_output_files()) {
        // Truncate the events file now, since it cannot turn out to be an output file too. An error
        // shows at the next write.
        drop(file.write(Bytes::new()));
    }
    let (mut own_session, mut registration) = (None, None);
    let outcome = async {
        let mut launch;
        (launch, own_session) = match client {
            Some(client) => (Launch::new(job, client, commands, events.clone()), None),
            None => Launch::join_session(job, commands, events.clone()).await?,
        };
        if let Some(hosts) = &launch.session.virtual_hosts {
            virtual_hosts.get_or_init(|| hosts.clone());
        }
        registration = launch.session.register(&launch.job);
        restart::run_attempts(&mut launch).await
    };
    let mut outcome = outcome.await.unwrap_or_else(|Failures(failures)| {
        for failure in &failures {
            let _ = events.send(Event::Failed(failure.clone()));
        }
        Outcome {
            failures,
            ..Outcome::default()
        }
    });
    tracing::info!(status = outcome.code(), "the job has ended");
    if let Some(registration) = registration {
        registration.finish(&outcome).await;
    }
    if let Some(session) = own_session {
        session.shut_down().await;
    }
    outcome.wall_time = start.elapsed();
    let _ = events.send(Event::Finished(outcome));
}

/// The first world of an attempt, which lacks only its streams.
struct ReadyWorld {
    placement: Arc<Placement>,
    spec: WorldSpec,
}

/// Takes one attempt through the pipeline.
async fn prepare_world(launch: &mut Launch) -> Result<ReadyWorld, Failures> {
    let prepared = launch.prepare(Purpose::Run).await?;
    let mut spec = launch.describe_world(&prepared, None)?;
    launch.arrange_rendezvous(&prepared, &mut spec).await?;
    let placement = prepared.placement;
    Ok(ReadyWorld { placement, spec })
}
