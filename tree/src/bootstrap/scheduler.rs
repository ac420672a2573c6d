//! Chooses the hosts that a scheduler starts in one [`Batch`], and tells each proxy which variables
//! the scheduler set for its host.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankrun_process::clock;
use tokio::sync::watch;

use super::batch::{Batch, PendingTask};
use super::method::{BatchRequest, Start};
use super::role::TaskEnvironment;
use super::{Connection, own_executable};
use crate::protocol::{
    BootstrapConfig, Down, GPU_LISTS, HostId, LinkFailure, SchedulerVariables, Target,
    TreeSettings, Variables, codec,
};

/// With ssh to fall back on, a silent scheduler gets the start timeout divided by this.
const FALLBACK_TIMEOUT_DIVISOR: u32 = 3;

/// The batches that one node has started.
#[derive(Debug, Default)]
pub(super) struct Batches {
    pending: Mutex<HashMap<HostId, PendingTask>>,
    /// Whether the launcher's host is the only one in its batch.
    is_local_only: AtomicBool,
    /// Changes when the node shuts down. Each batch holds a receiver until it is done.
    closing: watch::Sender<()>,
}

impl Batches {
    /// Starts a batch for those of `hosts` that the scheduler serves, if the bootstrap has batches.
    pub(super) fn start(&self, settings: &TreeSettings, hosts: &[Target]) {
        let config = &settings.bootstrap;
        let method = config.kind.method();
        let Start::Batch(command) = method.start else {
            return;
        };
        let is_member = |target: &&Target| {
            !target.local && target.host.user.is_none() && !is_bypassed(config, target)
        };
        let mut members: Vec<_> = hosts.iter().filter(is_member).collect();
        let local = hosts
            .iter()
            .find(|target| target.local && target.host.node_id.is_some())
            .filter(|_| (method.needs_local_task)(!members.is_empty()));
        if let Some(local) = local {
            self.is_local_only
                .store(members.is_empty(), Ordering::Relaxed);
            members.push(local);
        }
        if members.is_empty() {
            return;
        }

        let names: Vec<_> = members
            .iter()
            .map(|target| target.host.name.clone())
            .collect();
        let batch = Batch {
            name: config.kind.program(),
            command: command(&BatchRequest {
                config,
                proxy: &settings.proxy,
                own_executable: own_executable(settings),
                hosts: &names,
                node_ids: members.iter().map(|target| target.host.node_id).collect(),
                local_host: local.map(|target| &*target.host.name),
            }),
            hosts: names,
            network: config.network.clone(),
            timeout: match config.falls_back {
                true => settings.start_timeout / FALLBACK_TIMEOUT_DIVISOR,
                false => settings.start_timeout,
            },
        };
        let tasks = batch.start(self.closing.subscribe());
        let ids = members.iter().map(|target| target.id);
        self.pending().extend(ids.zip(tasks));
    }

    fn pending(&self) -> MutexGuard<'_, HashMap<HostId, PendingTask>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The task that a batch is starting on `host`, if any.
    pub(super) fn take(&self, host: HostId) -> Option<PendingTask> {
        self.pending().remove(&host)
    }

    pub(super) fn is_local_only(&self) -> bool {
        self.is_local_only.load(Ordering::Relaxed)
    }

    /// Tells the batches that their links are about to close.
    pub(super) fn close(&self) {
        self.closing.send_replace(());
    }

    /// Waits until the batches' commands have ended.
    pub(super) async fn closed(&self) {
        self.closing.closed().await;
    }

    /// The environment of the task on the launcher's host. That task stays until the node closes.
    pub(super) async fn read_task_environment(
        &self,
        task: PendingTask,
        timeout: Duration,
    ) -> Result<Variables, LinkFailure> {
        let mut link = task.connection().await?.link;
        let received = clock::within(timeout, link.receive()).await;
        let TaskEnvironment(mut variables) = received.unwrap_or(Err(LinkFailure::Closed))?;
        // The ranks here are in the caller's cgroup, to which the caller's GPU lists belong.
        variables.retain(|(name, _)| GPU_LISTS.iter().all(|list| name != list));
        let mut closing = self.closing.subscribe();
        tokio::spawn(async move {
            let _ = closing.changed().await;
            drop(link);
        });
        Ok(variables)
    }
}

/// Whether `host` goes straight to ssh: it is outside the allocation, or needs another user.
pub(super) fn is_bypassed(config: &BootstrapConfig, target: &Target) -> bool {
    config.falls_back && (target.host.node_id.is_none() || target.host.user.is_some())
}

/// Under a scheduler, tells a proxy where to find the variables that were set for its host: in
/// `task`, or else in its own environment.
pub(super) async fn send_variables(
    settings: &TreeSettings,
    proxy: &mut Connection,
    task: Option<Variables>,
) {
    let Some(passed_on) = settings.bootstrap.kind.method().passed_on_variables else {
        return;
    };
    let passed_on = passed_on();
    let message = Down::Scheduled(Arc::new(SchedulerVariables { task, passed_on }));
    // A link that has closed is reported when it is next read.
    let _ = proxy.link.send_raw(&codec::encode(message).head).await;
}
