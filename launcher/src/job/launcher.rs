//! [`Launcher`]: the user's choices about starting proxies, and how they become a tree's settings.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rankrun_process::handoff::HandoffSender;
use rankrun_process::lookup::find_on_path;
use rankrun_proxy::LocalProxy;
use rankrun_tree::bootstrap::{CustomCommand, CustomLogin, Starter, is_in_slurm_step};
use rankrun_tree::protocol::{Bootstrap, BootstrapConfig, PortRange, TreeSettings};

use crate::hosts::{Allocation, Scheduler};

/// How proxies are started and watched.
#[derive(Clone, Debug)]
pub struct Launcher {
    /// As the user gave it. [`Self::config_in`] fills in the rest.
    pub(crate) config: BootstrapConfig,
    pub(crate) custom: Option<CustomCommand>,
    proxy: Option<PathBuf>,
    /// Shared by clones: the first to start a pool takes it.
    local_proxy: Arc<Mutex<Option<LocalProxy>>>,
    fan_out: u32,
    /// Whether the user gave `fan_out`, so that staging leaves it as it is.
    pub(crate) is_fan_out_chosen: bool,
    pub(crate) start_timeout: Duration,
    pub(crate) link_timeout: Duration,
}

impl Default for Launcher {
    fn default() -> Self {
        Self {
            config: BootstrapConfig::default(),
            custom: None,
            proxy: None,
            local_proxy: Arc::default(),
            fan_out: 32,
            is_fan_out_chosen: false,
            start_timeout: Duration::from_secs(60),
            link_timeout: Duration::from_secs(30),
        }
    }
}

impl Launcher {
    /// Chooses the bootstrap, which starts the proxies on other hosts.
    pub fn bootstrap(&mut self, bootstrap: Bootstrap) -> &mut Self {
        self.config.kind = bootstrap;
        self
    }

    /// The program that the bootstrap runs, in place of its usual one.
    ///
    /// Under [`Bootstrap::Auto`], a file name such as `srun` or `docker` chooses that bootstrap,
    /// and any other program is run as ssh is.
    pub fn program(&mut self, program: impl Into<PathBuf>) -> &mut Self {
        self.config.program = Some(program.into());
        self
    }

    /// Adds options for that program.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.config
            .options
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Starts proxies with a command of your own, in place of the bootstrap.
    ///
    /// `command` gets a host's name and the proxy's command line. It returns a command line that
    /// runs the proxy on that host, with standard input and output passed through.
    pub fn custom(
        &mut self,
        command: impl Fn(&str, &[OsString]) -> Vec<OsString> + Send + Sync + 'static,
    ) -> &mut Self {
        self.custom = Some(CustomCommand(Arc::new(move |host, proxy| {
            let (argv, is_cut) = (command(host, proxy), None);
            Ok(CustomLogin { argv, is_cut })
        })));
        self
    }

    /// The proxy's executable, at the same path on every host.
    ///
    /// The default is this executable if it has called [`serve_if_proxy`](crate::serve_if_proxy),
    /// and otherwise the `rankrun` on `PATH`.
    pub fn proxy(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.proxy = Some(path.into());
        self
    }

    /// As [`proxy`](Self::proxy), unless one has been chosen already.
    pub fn default_proxy(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.proxy.get_or_insert_with(|| path.into());
        self
    }

    /// Whether to send the proxy's executable to hosts that lack this build of it. Containers are
    /// always sent it.
    pub fn send_proxy(&mut self, send: bool) -> &mut Self {
        self.config.sends_proxy = send;
        self
    }

    /// The one network interface to which proxies connect back, under a scheduler.
    pub fn interface(&mut self, name: impl Into<String>) -> &mut Self {
        self.config.network.interface = Some(name.into());
        self
    }

    /// Fails if this host has no such [`interface`](Self::interface). Without this check, a
    /// launch treats that as a failure of the scheduler, and may fall back to ssh.
    pub fn check_interface(&self) -> io::Result<()> {
        self.config.network.check()
    }

    /// The ports to which proxies may connect back, under a scheduler.
    pub fn ports(&mut self, ports: PortRange) -> &mut Self {
        self.config.network.ports = Some(ports);
        self
    }

    /// Serves this host with a proxy that was forked ahead of time.
    pub fn local_proxy(&mut self, proxy: LocalProxy) -> &mut Self {
        self.local_proxy = Arc::new(Mutex::new(Some(proxy)));
        self
    }

    /// How many proxies link to the launcher, and to each of those in turn. The default is 32,
    /// or as few as 2 for a job that [stages](crate::Job::stage) much.
    pub fn fan_out(&mut self, fan_out: u32) -> &mut Self {
        (self.fan_out, self.is_fan_out_chosen) = (fan_out.max(1), true);
        self
    }

    /// How long a proxy has to answer. The default is 60 seconds.
    pub fn start_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.start_timeout = timeout;
        self
    }

    /// The time within which both ends of a silent link give up. The default is 30 seconds.
    pub fn link_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.link_timeout = timeout;
        self
    }

    /// The bootstrap that the user chose, by its name or by its program.
    fn chosen(&self) -> Option<Bootstrap> {
        match (self.config.kind, &self.config.program) {
            _ if self.custom.is_some() => Some(Bootstrap::Auto),
            (Bootstrap::Auto, program) => {
                let name = program.as_ref()?.file_name().unwrap_or_default();
                Some(name.to_string_lossy().parse().unwrap_or(Bootstrap::Ssh))
            }
            (named, _) => Some(named),
        }
    }

    fn bootstrap_in(&self, allocation: Option<&Allocation>) -> Bootstrap {
        self.chosen()
            .unwrap_or(match allocation.map(|allocation| allocation.scheduler) {
                Some(Scheduler::Pbs | Scheduler::Torque) => Bootstrap::Pbs,
                Some(Scheduler::Slurm) => Bootstrap::Slurm,
                Some(Scheduler::Sge) => Bootstrap::Sge,
                Some(Scheduler::Lsf) => Bootstrap::Lsf,
                None => Bootstrap::Ssh,
            })
    }

    /// Whether hosts are containers.
    pub(crate) fn enters_containers(&self) -> bool {
        self.chosen().is_some_and(Bootstrap::is_container)
    }

    /// Whether the launcher's own host, too, must be reached through the scheduler. The shell of
    /// `srun --pty` is bound to one task's CPUs, and so would be a proxy that was forked from it.
    pub(crate) fn must_leave_own_step(&self, allocation: Option<&Allocation>) -> bool {
        self.bootstrap_in(allocation) == Bootstrap::Slurm
            && std::env::var_os("SLURM_PTY_PORT").is_some()
            && is_in_slurm_step()
            && find_on_path("srun").is_some()
    }

    fn config_in(&self, allocation: Option<&Allocation>) -> BootstrapConfig {
        let mut config = self.config.clone();
        config.kind = self.bootstrap_in(allocation);
        config.falls_back = self.chosen().is_none() && allocation.is_some();
        config.sends_proxy |= config.kind.is_container();
        if config.kind.can_fan_out() && config.kind != Bootstrap::Fork {
            // Inner proxies have a login's PATH and directory, so they are given the full path.
            let name = config
                .program
                .unwrap_or_else(|| config.kind.program().into());
            config.program = Some(find_on_path(&name).unwrap_or(name));
        }
        config
    }

    /// The proxy's executable.
    pub(crate) fn proxy_path(&self) -> io::Result<PathBuf> {
        match &self.proxy {
            Some(path) => std::path::absolute(path),
            None if rankrun_tree::bootstrap::can_serve() => std::env::current_exe(),
            None => Ok(find_on_path("rankrun").unwrap_or_else(|| "rankrun".into())),
        }
    }

    /// The starter for the root of a tree, and the socket that passes descriptors to its local
    /// proxy.
    pub(crate) fn starter(
        &self,
        allocation: Option<&Allocation>,
    ) -> io::Result<(Starter, HandoffSender)> {
        let proxy = self.proxy_path()?;
        let config = self.config_in(allocation);
        let is_flat = self.custom.is_some() || config.kind.is_container();
        let settings = TreeSettings {
            fan_out: if is_flat { u32::MAX } else { self.fan_out },
            max_logins: self.fan_out,
            bootstrap: config,
            proxy,
            start_timeout: self.start_timeout,
            link_timeout: self.link_timeout,
            log_level: tracing::level_filters::LevelFilter::current()
                .into_level()
                .map(|level| level.to_string()),
        };
        let forked = self
            .local_proxy
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        Starter::root(settings, forked.map(Into::into), self.custom.clone())
    }
}
