//! The task of a job: it starts the job, passes Python's orders to it, and reports its events.
//!
//! Events go to Python in the JSON form of `--events`, so neither side lists their kinds. Unless
//! Python follows them, they go all at once at the end, and a quiet job wakes Python only once.

use rankrun::cli::{JsonEvents, LaunchOptions};
use rankrun::{Event, Failure, Outcome, RunningJob};

use crate::mailbox::Kind;
use crate::messages::Messages;
use crate::pool::PoolHandle;
use crate::streams::Streams;
use crate::task::{Order, Task};

pub(crate) async fn run(
    mut task: Task,
    launch: Box<LaunchOptions>,
    streams: Streams,
    messages: Messages,
    pool: Option<PoolHandle>,
) {
    for notice in &launch.notices {
        task.post(Kind::Notice, messages.labelled(&launch, notice));
    }
    let (mut _permit, mut early_orders) = (None, Vec::new());
    // A job that may oversubscribe does not wait for others.
    if let Some(pool) = pool
        .as_ref()
        .filter(|_| !launch.job.pinning_request().oversubscribe)
    {
        let mut turn = std::pin::pin!(pool.admission.acquire());
        _permit = loop {
            tokio::select! {
                biased;
                permit = &mut turn => break permit.ok(),
                Some(order) = task.orders.recv() => match order {
                    Order::Follow => early_orders.push(order),
                    // It has no ranks yet.
                    Order::Signal(_) => {}
                    // Only the library can give the job its outcome, so it is admitted out of turn.
                    Order::Terminate(_) | Order::End => {
                        early_orders.push(order);
                        break None;
                    }
                },
            }
        };
    }
    // Boxed, so that a job that waits above takes little memory.
    Box::pin(follow(
        task,
        launch,
        streams,
        messages,
        pool.as_ref(),
        early_orders,
    ))
    .await;
}

async fn follow(
    mut task: Task,
    mut launch: Box<LaunchOptions>,
    mut streams: Streams,
    mut messages: Messages,
    pool: Option<&PoolHandle>,
    early_orders: Vec<Order>,
) {
    let mut encoder = JsonEvents::new(&launch.job);
    if let Err(error) = streams.store_input(&mut launch.job) {
        let mut outcome = Outcome::default();
        outcome
            .failures
            .push(Failure::system("store the job's input", &error));
        task.events = encoder.line(&Event::Finished(outcome)).unwrap_or_default();
        return;
    }
    let mut job = match pool {
        Some(handle) => handle.pool.spawn(&launch.job),
        None => launch.job.spawn(),
    };
    let mut is_followed = false;
    for order in early_orders {
        is_followed |= obey(&job, order);
    }
    let mailbox = &task.tasks.mailbox;
    loop {
        let next_event = async {
            mailbox.room().await;
            job.next_event().await
        };
        tokio::select! {
            biased;
            Some(order) = task.orders.recv() => is_followed |= obey(&job, order),
            event = next_event => {
                let Some(event) = event else { return };
                report(&task, &event, &streams);
                if let Some(message) = messages.of(&launch, &event) {
                    task.post(Kind::Notice, message);
                }
                if streams.has_events || !matches!(event, Event::Output { .. }) {
                    task.events.extend(encoder.line(&event).unwrap_or_default());
                }
                if matches!(event, Event::Finished(_)) {
                    return;
                }
            }
        }
        if is_followed && !task.events.is_empty() {
            task.post_events(Kind::Events);
        }
    }
}

/// Returns whether the order asks for events as they happen.
fn obey(job: &RunningJob, order: Order) -> bool {
    match order {
        Order::Follow => return true,
        Order::Signal(signal) => job.controller().signal(signal),
        Order::Terminate(signal) => job.controller().terminate(signal),
        Order::End => job.controller().cancel(),
    }
    false
}

/// Passes on what Python needs of `event` whether or not it follows the job.
fn report(task: &Task, event: &Event, streams: &Streams) {
    match event {
        Event::Admitted | Event::Placed(_) => task.set_running(),
        Event::Output { stream, bytes, .. } => {
            if let Some(stream) = streams.reader_of(*stream) {
                task.post(Kind::Output(stream), &bytes[..]);
            }
        }
        _ => {}
    }
}
