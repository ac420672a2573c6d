//! Starts a proxy with one command for its host, such as ssh, and waits for its greeting.
//!
//! This is where logins are limited in number and retried, where a host that asks for the proxy's
//! executable is sent it, and where a scheduler's failure falls back to ssh.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use rankrun_process::clock;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::method::{Retry, Start};
use super::{Connection, CustomCommand, command, own_executable, proxy_argv, transfer};
use crate::link::connector::ProxyProcess;
use crate::protocol::{BootstrapConfig, LinkFailure, Target, TreeSettings, Up};

/// The pause before each retry, for an sshd that drops connections under load.
const RETRY_PAUSES_MS: [u64; 4] = [20, 100, 400, 1000];

/// The logins of one node.
#[derive(Debug)]
pub(super) struct Logins {
    settings: Arc<TreeSettings>,
    /// One permit for each login in progress. The start timeout does not count the wait for one.
    permits: Semaphore,
    /// The proxy's executable, ready to send, once a host has asked for it.
    binary: OnceLock<Result<Bytes, LinkFailure>>,
    /// Whether a fallback was reported: to plain ssh, and to ssh under the scheduler's wrapper.
    fallback_reported: [AtomicBool; 2],
}

impl Logins {
    pub(super) fn new(settings: Arc<TreeSettings>) -> Self {
        Self {
            permits: Semaphore::new(settings.max_logins.max(1) as usize),
            settings,
            binary: OnceLock::new(),
            fallback_reported: Default::default(),
        }
    }

    /// Fails the logins that have not begun.
    pub(super) fn close(&self) {
        self.permits.close();
    }

    async fn permit(&self) -> Result<SemaphorePermit<'_>, LinkFailure> {
        self.permits.acquire().await.or(Err(LinkFailure::Closed))
    }

    /// Starts a proxy with an embedder's own command.
    pub(super) async fn run_custom(
        &self,
        custom: &CustomCommand,
        target: &Target,
        timeout: Duration,
    ) -> Result<Connection, LinkFailure> {
        let _permit = self.permit().await?;
        let login = custom.0(&target.host.name, &proxy_argv(&self.settings))?;
        let mut connection = command::start(login.argv, None).await?;
        connection.link.is_cut = login.is_cut;
        self.await_greeting(connection, timeout).await
    }

    /// Starts a proxy as `config` says. On the host it runs under `wrapper`, which may be empty.
    pub(super) async fn log_in(
        &self,
        config: &BootstrapConfig,
        wrapper: &[OsString],
        target: &Target,
        timeout: Duration,
    ) -> Result<Connection, LinkFailure> {
        let method = config.kind.method();
        if target.host.user.is_some() && !method.takes_user {
            return Err(LinkFailure::Scheduler {
                starter: config.kind.program().into(),
                cause: "it cannot log in as another user".into(),
            });
        }
        let _permit = self.permit().await?;
        let (mut pauses, mut may_send) = (RETRY_PAUSES_MS.into_iter(), config.sends_proxy);
        let mut config = config.clone();
        loop {
            let proxy = match may_send {
                true => transfer::argv(&self.settings.proxy),
                false => proxy_argv(&self.settings),
            };
            let proxy = [wrapper, &proxy].concat();
            let argv = match method.start {
                Start::PerHost(on_host) => on_host(&config, &target.host, proxy),
                // Only the launcher's own host is left out of a batch.
                Start::Batch(_) => proxy,
            };
            let connection = command::start(argv, None).await?;
            let failure = match self.await_greeting(connection, timeout).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => failure,
            };
            tracing::debug!(host = target.host.name, %failure, "the proxy did not start");
            match (method.retry)(&failure, &config.options) {
                Retry::WithOption(option) => config.options.push(option),
                Retry::AfterPause => {
                    let pause = pauses.next().ok_or(failure)?;
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                }
                // The host has no shell for the transfer script, but may have the proxy.
                Retry::No if may_send && matches!(failure, LinkFailure::NoProxy { .. }) => {
                    may_send = false;
                }
                Retry::No => return Err(failure),
            }
        }
    }

    /// After the scheduler failed with `cause`, tries ssh under the scheduler's wrapper if it has
    /// one, and then plain ssh. Each kind of fallback is reported once.
    pub(super) async fn fall_back(
        &self,
        target: &Target,
        timeout: Duration,
        cause: LinkFailure,
        report: impl FnOnce(Up),
    ) -> Result<Connection, LinkFailure> {
        let config = &self.settings.bootstrap;
        let ssh = config.fallback();
        let wrapped = match (config.kind.method().fallback_wrapper)() {
            Some(wrapper) => self.log_in(&ssh, &wrapper, target, timeout).await.ok(),
            None => None,
        };
        let attached = wrapped.is_some();
        if !self.fallback_reported[usize::from(attached)].swap(true, Ordering::Relaxed) {
            report(Up::FellBack {
                host: target.id,
                cause,
                attached,
            });
        }
        match wrapped {
            Some(connection) => Ok(connection),
            None => self.log_in(&ssh, &[], target, timeout).await,
        }
    }

    /// Waits for the proxy's greeting, first sending the executable if the host asks for it.
    pub(super) async fn await_greeting(
        &self,
        mut connection: Connection,
        timeout: Duration,
    ) -> Result<Connection, LinkFailure> {
        let greeting = async {
            match connection.link.await_greeting().await {
                Err(failure) if transfer::is_request(&failure) => {
                    // If the host has given up, its standard error says why.
                    let _ = connection.link.send_raw(&self.binary()?).await;
                    connection.link.await_greeting().await
                }
                outcome => outcome,
            }
        };
        match clock::within(timeout, greeting)
            .await
            .unwrap_or(Err(LinkFailure::silent(timeout)))
        {
            Ok(()) => Ok(connection),
            Err(failure) => {
                let failure = connection.link_process.explain(failure).await;
                Err(command::missing_program(failure, &self.settings.proxy))
            }
        }
    }

    fn binary(&self) -> Result<Bytes, LinkFailure> {
        let path = own_executable(&self.settings);
        let read = || {
            transfer::read_binary(path).map_err(|error| command::cannot_run(path.display(), &error))
        };
        self.binary.get_or_init(read).clone()
    }
}
