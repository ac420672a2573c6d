//! Chooses the session of a job that was given no pool: that of the pool which its environment
//! names, or else a private one.

use std::io::ErrorKind;

use rankrun_tree::protocol::JOB_VARIABLE;
use tokio::sync::mpsc::UnboundedSender;

use super::{Session, SessionClient, socket};
use crate::{Event, Failure, Job, Notice, POOL_VARIABLE};

/// A client for `job`, and its session if that is private. The caller must shut that one down.
///
/// This waits for as long as the pool is stopped or out of descriptors. Drop the future to give up.
pub(crate) async fn join(
    job: &Job,
    events: &UnboundedSender<Event>,
) -> Result<(SessionClient, Option<Session>), Failure> {
    match join_pool(job, events).await? {
        Some(client) => Ok((client, None)),
        None => {
            let session = Session::start(job, false).await?;
            Ok((session.client(), Some(session)))
        }
    }
}

/// `None` if the job is to run outside any pool.
async fn join_pool(
    job: &Job,
    events: &UnboundedSender<Event>,
) -> Result<Option<SessionClient>, Failure> {
    let address = job.caller.variable(POOL_VARIABLE);
    let may_join = job.join_pool && job.virtual_hosts.is_none();
    let Some(address) = address.filter(|address| may_join && !address.is_empty()) else {
        return Ok(None);
    };
    let error = match socket::connect(&address.to_string_lossy(), job).await {
        Ok(client) => return Ok(Some(client)),
        Err(error) => error,
    };
    match error.kind() {
        // The variable also reaches ranks on other hosts, where the pool is not expected to be.
        ErrorKind::ConnectionRefused if job.caller.variable(JOB_VARIABLE).is_some() => {}
        ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied | ErrorKind::Unsupported => {
            let _ = events.send(Event::Notice(Notice::NoPool(error.to_string())));
        }
        // The pool is there and is ours, so running outside it would break its slot limit.
        _ => return Err(Failure::system("join the pool", &error)),
    }
    Ok(None)
}
