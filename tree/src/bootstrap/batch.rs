//! Many proxies started by one command, `srun` or a helper process, each connecting back.
//!
//! One tokio task owns the command and the listener. Every host gets exactly one answer: its link,
//! or why there is none. A host that was given up is no longer admitted, so it can be started anew
//! in another way. Schedulers may never mention a dead host, so the task keeps its own deadline.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::{oneshot, watch};
use tokio::time;

use super::command;
use super::command::{EXIT_TIMEOUT, Spawned};
use super::connect_back::{Listener, Ticket};
use super::method::BatchCommand;
use super::{Connection, LinkProcess};
use crate::link::Link;
use crate::link::connector::Obit;
use crate::protocol::{LinkFailure, Network};
use rankrun_process::clock;

/// How long the remaining proxies get to connect, once srun has reported that a task ended.
const TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(2);
const MAX_LINE: u64 = 1024;
/// How many of the command's lines are kept to quote. Its first ones name the cause.
const KEPT_LINES: usize = 2;

/// One command that starts a proxy on each of `hosts`.
pub(super) struct Batch {
    /// What messages call the bootstrap.
    pub(super) name: &'static str,
    pub(super) command: BatchCommand,
    pub(super) hosts: Vec<String>,
    pub(super) network: Network,
    /// How long to wait for the next proxy to connect.
    pub(super) timeout: Duration,
}

/// One host's task in a batch, which has yet to connect back.
pub(super) struct PendingTask(oneshot::Receiver<Result<Connection, LinkFailure>>);

impl fmt::Debug for PendingTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PendingTask")
    }
}

impl PendingTask {
    pub(super) async fn connection(self) -> Result<Connection, LinkFailure> {
        self.0.await.unwrap_or(Err(LinkFailure::Closed))
    }
}

/// The hosts of a batch, each with the channel for its link or its failure.
struct PendingHosts {
    name: &'static str,
    awaited: BTreeMap<String, oneshot::Sender<Result<Connection, LinkFailure>>>,
    connected: HashMap<String, oneshot::Sender<LinkFailure>>,
    /// The command's error messages that concern no single host.
    messages: Vec<String>,
}

impl Batch {
    /// Starts it, and returns a task for each host, in order. When `closing` changes, the command
    /// gets a short time to end, and then `closing` is dropped.
    pub(super) fn start(self, mut closing: watch::Receiver<()>) -> Vec<PendingTask> {
        let (senders, tasks): (Vec<_>, Vec<_>) =
            self.hosts.iter().map(|_| oneshot::channel()).unzip();
        let mut pending = PendingHosts {
            name: self.name,
            awaited: self.hosts.iter().cloned().zip(senders).collect(),
            connected: HashMap::new(),
            messages: Vec::new(),
        };
        tokio::spawn(async move {
            if let Err(failure) = self.run(&mut pending, &mut closing).await {
                pending.fail_all(&failure);
            }
        });
        tasks.into_iter().map(PendingTask).collect()
    }

    async fn run(
        mut self,
        pending: &mut PendingHosts,
        closing: &mut watch::Receiver<()>,
    ) -> Result<(), LinkFailure> {
        let mut listener =
            Listener::open(&self.network, self.hosts).map_err(|error| pending.failure(error))?;
        self.command
            .env
            .push((Ticket::VARIABLE, Some(listener.ticket().reveal())));
        let Spawned {
            name,
            child,
            link: mut streams,
            stderr,
        } = command::spawn(self.command.argv, self.command.env, None).await?;
        let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
        let mut timeout = self.timeout;
        let mut deadline = Box::pin(sleep_while_running(timeout));
        let mut is_open = true;
        loop {
            if pending.awaited.is_empty() && std::mem::take(&mut is_open) {
                // Tell a helper that no host is awaited, so that it removes its ticket file.
                let _ = streams.send_raw(b"\n").await;
            }
            let mut rest_of_line = (&mut stderr).take(MAX_LINE - line.len() as u64);
            tokio::select! {
                biased;
                _ = closing.changed() => break,
                arrival = listener.next() => {
                    let (host, reader, writer) = arrival.map_err(|error| pending.failure(error))?;
                    let raw = super::connect_back::raw_writer(&writer);
                    pending.admit(host, Link::new(reader, writer).with_raw_writer(raw));
                    deadline.set(sleep_while_running(timeout));
                }
                read = rest_of_line.read_until(b'\n', &mut line) => {
                    if line.is_empty() || read.is_err() {
                        return Err(match time::timeout(EXIT_TIMEOUT, child.wait()).await {
                            Ok(status) if pending.messages.is_empty() => pending.failure(format!("{name} {status}")),
                            _ => pending.failure(pending.messages.join("; ")),
                        });
                    }
                    let text = String::from_utf8_lossy(&line).trim().to_owned();
                    line.clear();
                    tracing::info!("{text}");
                    if let Some((host, cause)) = text.split_once('\t') && pending.fail(host, cause) {
                        listener.revoke(host);
                    } else {
                        if is_task_end(&text) {
                            timeout = timeout.min(TIMEOUT_AFTER_FAILURE);
                            deadline.set(sleep_while_running(timeout));
                        }
                        pending.handle_message(&text);
                    }
                }
                () = &mut deadline, if !pending.awaited.is_empty() => {
                    pending.awaited.keys().for_each(|host| listener.revoke(host));
                    pending.fail_all(&pending.failure(match &pending.messages[..] {
                        [] => format!("no proxy and no error came for {} s", timeout.as_secs_f32()),
                        messages => messages.join("; "),
                    }));
                }
            }
        }
        // Let the command exit normally, so that the scheduler records the step as completed.
        pending.connected.clear();
        drop((streams, listener));
        if pending.awaited.is_empty() {
            let _ = time::timeout(EXIT_TIMEOUT, child.wait()).await;
        }
        Ok(())
    }
}

/// Whether srun is reporting that tasks have ended, as in `n[1-2]: tasks 0-1: Killed`.
fn is_task_end(line: &str) -> bool {
    line.contains(": task")
}

/// Ends after `limit`, not counting time for which the launcher was stopped.
async fn sleep_while_running(limit: Duration) {
    clock::within(limit, std::future::pending::<()>()).await;
}

impl PendingHosts {
    fn failure(&self, cause: impl ToString) -> LinkFailure {
        LinkFailure::Scheduler {
            starter: self.name.into(),
            cause: cause.to_string(),
        }
    }

    fn admit(&mut self, host: String, link: Link) {
        let (obit, receiver) = oneshot::channel();
        if let Some(task) = self.awaited.remove(&host) {
            let _ = task.send(Ok(Connection {
                link,
                link_process: LinkProcess::Scheduler(Obit(receiver)),
            }));
            self.connected.insert(host, obit);
        }
    }

    /// Fails one host. Returns whether it belongs to this batch.
    fn fail(&mut self, host: &str, cause: &str) -> bool {
        let failure = self.failure(cause);
        match (self.awaited.remove(host), self.connected.remove(host)) {
            (Some(task), _) => drop(task.send(Err(failure))),
            (_, Some(obit)) => drop(obit.send(failure)),
            (None, None) => return false,
        }
        true
    }

    /// Handles a line that is not a helper's `HOST<tab>CAUSE`.
    /// srun's `srun: error: HOST: task 1: Killed` is an obit.
    fn handle_message(&mut self, line: &str) {
        let line = line.replace(char::is_control, " ");
        let obit = line
            .split(": ")
            .find_map(|field| self.connected.remove(field));
        // Strip srun's prefix: this text is reused in every host's error.
        let message = line.rsplit("error: ").next().unwrap_or_default();
        let is_new = !self
            .messages
            .iter()
            .any(|kept| kept == message || is_task_end(message));
        match obit {
            Some(obit) => drop(obit.send(self.failure(message))),
            None if is_new && !message.is_empty() && self.messages.len() < KEPT_LINES => {
                // A message that only reports a task's end gives way to one with the reason.
                self.messages.retain(|kept| !is_task_end(kept));
                self.messages.push(message.into());
            }
            None => {}
        }
    }

    fn fail_all(&mut self, failure: &LinkFailure) {
        for (_, task) in std::mem::take(&mut self.awaited) {
            let _ = task.send(Err(failure.clone()));
        }
    }
}
