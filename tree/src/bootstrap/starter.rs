//! Gets one node a link to each of its children, and chooses how: a fork, a login or a batch.
//!
//! No rank starts before the whole tree has joined, so a failed start can safely be retried, with
//! the same bootstrap or with ssh.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankrun_process::handoff::HandoffSender;

use super::connect_back::InnerListener;
use super::local::{self, ForkedProxy};
use super::login::Logins;
use super::scheduler::{self, Batches};
use super::{Connection, CustomCommand, HANDOFF_ARG, HANDOFF_FD, LinkProcess, command, proxy_argv};
use crate::link::Link;
use crate::link::connector::Connector;
use crate::protocol::{HostId, LinkFailure, Target, TreeSettings, Up};

/// Starts the children of one node.
#[derive(Debug)]
pub struct Starter {
    settings: Arc<TreeSettings>,
    /// An embedder's replacement for the bootstrap.
    custom: Option<CustomCommand>,
    /// At the root, until the proxy of its own host is started.
    local: Mutex<Option<LocalStart>>,
    /// Whether the program has forked its local proxy, and so allows forks.
    may_fork: bool,
    logins: Logins,
    batches: Batches,
}

/// What the root holds for the proxy of its own host.
#[derive(Debug)]
enum LocalStart {
    Forked(local::Forked),
    /// The receiving end of the handoff, for a proxy that is yet to be started.
    HandoffReceiver(OwnedFd),
}

impl Starter {
    /// The starter of an inner node.
    pub fn inner(settings: Arc<TreeSettings>) -> Self {
        Self {
            logins: Logins::new(settings.clone()),
            batches: Batches::default(),
            settings,
            custom: None,
            may_fork: false,
            local: Mutex::default(),
        }
    }

    /// The starter of a root, and the socket that passes descriptors to the proxy of its own host.
    pub fn root(
        settings: TreeSettings,
        forked: Option<ForkedProxy>,
        custom: Option<CustomCommand>,
    ) -> io::Result<(Self, HandoffSender)> {
        let (handoff, local) = match forked {
            Some(proxy) => (proxy.handoff, LocalStart::Forked(proxy.forked)),
            None => HandoffSender::pair()
                .map(|(handoff, receiver)| (handoff, LocalStart::HandoffReceiver(receiver)))?,
        };
        let starter = Self {
            custom,
            may_fork: matches!(local, LocalStart::Forked(_)),
            local: Mutex::new(Some(local)),
            ..Self::inner(Arc::new(settings))
        };
        Ok((starter, handoff))
    }

    fn local(&self) -> MutexGuard<'_, Option<LocalStart>> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn start_local(
        &self,
        target: &Target,
        timeout: Duration,
        report: impl FnOnce(Up),
    ) -> Result<Connection, LinkFailure> {
        let task = self.batches.take(target.id);
        let local = self.local().take();
        let connection = match local {
            // This replaces a lost proxy, with which the handoff is gone.
            None => command::start(proxy_argv(&self.settings), None).await?,
            Some(LocalStart::Forked(forked)) => forked.connect()?,
            Some(LocalStart::HandoffReceiver(receiver)) => {
                let argv = [proxy_argv(&self.settings), vec![HANDOFF_ARG.into()]].concat();
                command::start(argv, Some((receiver, HANDOFF_FD))).await?
            }
        };
        let mut connection = self.logins.await_greeting(connection, timeout).await?;
        let Some(task) = task else {
            return Ok(connection);
        };
        match self.batches.read_task_environment(task, timeout).await {
            Ok(variables) => {
                scheduler::send_variables(&self.settings, &mut connection, Some(variables)).await;
            }
            // This host can run without the step. If the step had other hosts, they report its
            // failure.
            Err(cause) if self.batches.is_local_only() => report(Up::NoStep(cause)),
            Err(_) => {}
        }
        Ok(connection)
    }

    async fn start_remote(
        &self,
        target: &Target,
        timeout: Duration,
        report: impl FnOnce(Up),
    ) -> Result<Connection, LinkFailure> {
        let (config, logins) = (&self.settings.bootstrap, &self.logins);
        if scheduler::is_bypassed(config, target) {
            return logins
                .log_in(&config.fallback(), &[], target, timeout)
                .await;
        }
        let outcome = match self.batches.take(target.id) {
            Some(task) => match task.connection().await {
                Ok(connection) => logins.await_greeting(connection, timeout).await,
                Err(failure) => Err(failure),
            },
            None => logins.log_in(config, &[], target, timeout).await,
        };
        match outcome {
            Ok(mut connection) if target.host.node_id.is_some() => {
                scheduler::send_variables(&self.settings, &mut connection, None).await;
                Ok(connection)
            }
            Err(cause) if config.falls_back => {
                logins.fall_back(target, timeout, cause, report).await
            }
            outcome => outcome,
        }
    }
}

impl Connector for Starter {
    type Process = LinkProcess;
    type Listener = InnerListener;

    fn settings(&self) -> &Arc<TreeSettings> {
        &self.settings
    }

    fn may_fork(&self) -> bool {
        self.may_fork
    }

    fn announce_hosts(&self, hosts: &[Target]) {
        self.batches.start(&self.settings, hosts);
    }

    async fn start(
        &self,
        target: &Target,
        timeout: Duration,
        report: impl FnOnce(Up) + Send,
    ) -> Result<(Link, LinkProcess), LinkFailure> {
        let connection = match &self.custom {
            _ if target.local => self.start_local(target, timeout, report).await,
            Some(custom) => self.logins.run_custom(custom, target, timeout).await,
            None => self.start_remote(target, timeout, report).await,
        }?;
        Ok((connection.link, connection.link_process))
    }

    fn listen(&self, hosts: &[HostId]) -> Result<InnerListener, LinkFailure> {
        InnerListener::open(&self.settings.bootstrap.network, hosts)
    }

    fn close(&self) {
        self.batches.close();
        self.logins.close();
        if let Some(LocalStart::Forked(unused)) = &*self.local() {
            unused.hang_up();
        }
    }

    async fn closed(&self) {
        self.batches.closed().await;
    }
}
