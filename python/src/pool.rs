//! The task of a pool: it starts the proxies, and ends them after the last job.

use std::sync::Arc;

use rankrun::cli::{JsonEvents, LaunchOptions};
use rankrun::hosts::Entry;
use rankrun::{Event, Failure, POOL_VARIABLE, Pool, PoolBuilder};
use tokio::sync::{Semaphore, mpsc};

use crate::mailbox::Kind;
use crate::task::Task;

/// How many more jobs than it has slots the pool is given at a time. A job in the pool's queue
/// takes many times the memory of one that waits here, and Python may submit millions.
const QUEUED_JOBS: usize = 256;

/// Keeps a pool up, and starts jobs in it.
#[derive(Clone)]
pub(crate) struct PoolHandle {
    pub(crate) pool: Arc<Pool>,
    /// A permit for each job that the pool may be given.
    pub(crate) admission: Arc<Semaphore>,
    /// Declared after `pool`, so that the channel closes only once the pool has one owner left.
    _in_use: mpsc::Sender<()>,
}

/// Runs the pool until it gets any order, and its jobs have ended.
pub(crate) async fn run(mut task: Task, launch: Box<LaunchOptions>) {
    for notice in &launch.notices {
        task.post(Kind::Notice, notice.as_str());
    }
    if let Err(failure) = serve(&mut task, &launch).await {
        let line = JsonEvents::new(&launch.job).line(&Event::Failed(failure));
        task.events = line.unwrap_or_default();
    }
}

async fn serve(task: &mut Task, launch: &LaunchOptions) -> Result<(), Failure> {
    let mut builder = PoolBuilder::from(&launch.job);
    let (mailbox, number) = (&task.tasks.mailbox, task.number);
    builder.on_notice(move |notice| mailbox.post(number, Kind::Notice, notice.to_string().into()));
    let mut pool = tokio::select! {
        started = builder.start() => started?,
        _ = task.orders.recv() => return Err(Failure::Cancelled),
    };
    // As under `rankrun --pool`, jobs get the pool's address, so that their own launches join it.
    let address = pool
        .listen()
        .map_err(|error| Failure::system("open the pool's socket", &error))?;
    let for_script = launch.pool.iter().flat_map(|script| &script.variables);
    let variables: Vec<_> = for_script
        .map(|(name, value)| (*name, value.to_string_lossy()))
        .chain([(POOL_VARIABLE, address.into())])
        .collect();
    let hosts = pool.hosts();
    let slots_of = |host: &Entry| host.slots().unwrap_or(0) as usize;
    let slots: Vec<_> = hosts
        .entries()
        .iter()
        .map(|host| (host.name(), slots_of(host)))
        .collect();
    let total: usize = slots.iter().map(|(_, slots)| slots).sum();

    let (pool, (in_use, mut unused)) = (Arc::new(pool), mpsc::channel(1));
    task.set_pool(Some(PoolHandle {
        pool: pool.clone(),
        admission: Arc::new(Semaphore::new(total + QUEUED_JOBS)),
        _in_use: in_use,
    }));
    let description = serde_json::json!({ "hosts": slots, "variables": variables });
    task.post(Kind::Ready, description.to_string());

    task.orders.recv().await;
    task.set_pool(None);
    unused.recv().await;
    if launch.summary {
        task.post(Kind::Notice, pool.summary().await.to_string());
    }
    if let Some(pool) = Arc::into_inner(pool) {
        pool.shut_down().await;
    }
    Ok(())
}
