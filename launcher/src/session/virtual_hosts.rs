//! The virtual hosts of a session: it makes them before its first proxy, and removes them after its
//! last. Both can block, and so run on a thread.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use rankrun_process::clock::Clock;
use rankrun_process::threads;
use rankrun_tree::bootstrap::{CustomCommand, CustomLogin};
use rankrun_tree::protocol::LinkFailure;
use rankrun_virtual_hosts::RunningHosts;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{oneshot, watch};

use crate::job::virtual_hosts::TimedFault;
use crate::{Event, Failure, Fault, Job, Notice, VirtualHostsError};

#[derive(Debug)]
pub(crate) struct SessionHosts {
    /// `None` once they are removed.
    running: RwLock<Option<RunningHosts>>,
    /// Whether each host is cut off. Its link is not on the hosts' network, and must be cut separately.
    is_cut: HashMap<String, watch::Sender<bool>>,
}

impl SessionHosts {
    /// Makes the virtual hosts of `job`, if it has any.
    pub(super) async fn start(job: &Job) -> Result<Option<Arc<Self>>, Failure> {
        let Some(hosts) = job.virtual_hosts.clone() else {
            return Ok(None);
        };
        let is_cut = hosts.names().iter();
        let is_cut = is_cut.map(|name| (name.clone(), watch::Sender::new(false)));
        let is_cut = is_cut.collect();
        let executable = job.launcher.proxy_path();
        let executable = executable.map_err(|error| Failure::system("find rankrun", &error))?;
        let running = on_thread(move || hosts.start(&executable)).await?;
        let running = RwLock::new(Some(running));
        Ok(Some(Arc::new(Self { running, is_cut })))
    }

    /// `hosts`, or the error for a fault where there are none.
    pub(crate) fn of(hosts: Option<&Arc<Self>>) -> Result<&Self, VirtualHostsError> {
        Ok(hosts.ok_or(VirtualHostsError::NotRunning)?)
    }

    /// The way to start a proxy on one of them.
    pub(super) fn bootstrap(self: Arc<Self>) -> CustomCommand {
        CustomCommand(Arc::new(move |host: &str, proxy: &[OsString]| {
            let enter = self.with(|running| running.command(host));
            Ok(CustomLogin {
                argv: [&enter.map_err(refusal)?, proxy].concat(),
                is_cut: self.is_cut.get(host).map(watch::Sender::subscribe),
            })
        }))
    }

    /// See [`Pool::script_command`](crate::Pool::script_command).
    pub(crate) fn script_command(&self, variables: &[OsString]) -> Vec<OsString> {
        let command = self.with(|running| Ok(running.script_command(variables)));
        command.unwrap_or_default()
    }

    pub(crate) fn inject(&self, fault: Fault, host: &str) -> Result<(), VirtualHostsError> {
        self.with(|running| running.inject(fault, host))?;
        if fault == Fault::Cut {
            self.is_cut[host].send_replace(true);
        }
        Ok(())
    }

    pub(crate) fn restore(&self, host: &str) -> Result<(), VirtualHostsError> {
        self.with(|running| running.restore(host))?;
        self.is_cut[host].send_replace(false);
        Ok(())
    }

    /// Removes the hosts, and waits until they are gone.
    pub(super) async fn remove(self: Arc<Self>) {
        let remove = move || {
            let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
            let hosts = running.take();
            drop(running);
            drop(hosts);
            Ok(())
        };
        let _ = on_thread(remove).await;
    }

    fn with<T>(
        &self,
        action: impl FnOnce(&RunningHosts) -> Result<T, VirtualHostsError>,
    ) -> Result<T, VirtualHostsError> {
        let running = self.running.read().unwrap_or_else(PoisonError::into_inner);
        action(running.as_ref().ok_or(VirtualHostsError::NotRunning)?)
    }
}

impl Drop for SessionHosts {
    /// For a session that ends without being shut down.
    fn drop(&mut self) {
        if let Ok(Some(running)) = self.running.get_mut().map(Option::take) {
            let _ = threads::thread("virtual hosts", move || drop(running));
        }
    }
}

fn refusal(error: VirtualHostsError) -> LinkFailure {
    LinkFailure::Refused(error.to_string())
}

async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, VirtualHostsError> + Send + 'static,
) -> Result<T, VirtualHostsError> {
    let (done, result) = oneshot::channel();
    threads::thread("virtual hosts", move || drop(done.send(work())))
        .map_err(|error| VirtualHostsError::system("start a thread", &error))?;
    result.await.unwrap_or(Err(VirtualHostsError::NotRunning))
}

/// The [timed faults](Job::inject_after) of a job or a pool.
///
/// Dropping this cancels those that are still to come, with a notice: a test that was to show a
/// recovery has then passed without the fault.
#[derive(Debug)]
pub(crate) struct FaultSchedule {
    hosts: Option<Arc<SessionHosts>>,
    /// In the order in which they are due.
    pending: Arc<Mutex<VecDeque<TimedFault>>>,
    events: UnboundedSender<Event>,
    timer: Option<tokio::task::AbortHandle>,
}

impl FaultSchedule {
    /// Fails if a fault of `job` names a host that is not among its virtual hosts.
    pub(crate) fn new(
        job: &Job,
        hosts: Option<Arc<SessionHosts>>,
        events: UnboundedSender<Event>,
    ) -> Result<Self, VirtualHostsError> {
        for TimedFault { host, .. } in &job.faults {
            let known = job.virtual_hosts.as_ref().filter(|_| hosts.is_some());
            known.ok_or(VirtualHostsError::NotRunning)?.find(host)?;
        }
        let mut pending = job.faults.clone();
        pending.sort_by_key(|timed| timed.delay);
        Ok(Self {
            hosts,
            pending: Arc::new(Mutex::new(pending.into())),
            events,
            timer: None,
        })
    }

    /// Starts to count the delays. Only the first call has an effect.
    pub(crate) fn start(&mut self) {
        let Some(hosts) = self.hosts.clone().filter(|_| self.timer.is_none()) else {
            return;
        };
        let (pending, events) = (self.pending.clone(), self.events.clone());
        let delays = Vec::from_iter(lock(&pending).iter().map(|timed| timed.delay));
        let mut clock = Clock::default();
        let timer = tokio::spawn(async move {
            for delay in delays {
                clock.reach(Some(delay)).await;
                let Some(TimedFault { fault, host, .. }) = lock(&pending).pop_front() else {
                    return;
                };
                // Send the notice first, so that the user reads it before the loss of the host.
                let _ = events.send(Event::Notice(Notice::Injected {
                    fault,
                    host: host.clone(),
                }));
                let (hosts, name) = (hosts.clone(), host.clone());
                if let Err(error) = on_thread(move || hosts.inject(fault, &name)).await {
                    let _ = events.send(not_injected(fault, host, error.to_string()));
                }
            }
        });
        self.timer = Some(timer.abort_handle());
    }
}

impl Drop for FaultSchedule {
    fn drop(&mut self) {
        let Some(timer) = &self.timer else { return };
        timer.abort();
        for TimedFault { fault, host, delay } in lock(&self.pending).drain(..) {
            let why = format!("the run was over before {} s", delay.as_secs_f32());
            let _ = self.events.send(not_injected(fault, host, why));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_injected(fault: Fault, host: String, why: String) -> Event {
    Event::Notice(Notice::NotInjected { fault, host, why })
}
