//! How proxies are started and watched.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rankrun_proxy::bootstrap::{self, CustomCommand, Handoff, LocalProxy, Starter};
use rankrun_proxy::process::lookup::find_on_path;
use rankrun_proxy::wire::Settings;

/// The ways to start a proxy on another host. This host's proxy is always started directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bootstrap {
    /// Whatever suits the place that the job runs in.
    #[default]
    Auto,
    /// The system's ssh.
    Ssh,
    /// Every host, whatever its name, is served by a proxy on this machine.
    Fork,
}

/// A name that is not one of a [`Bootstrap`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown launcher {0:?}; the choices are ssh and fork")]
pub struct UnknownBootstrap(String);

impl FromStr for Bootstrap {
    type Err = UnknownBootstrap;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "ssh" => Ok(Self::Ssh),
            "fork" | "local" => Ok(Self::Fork),
            _ => Err(UnknownBootstrap(name.into())),
        }
    }
}

/// How proxies are started and watched.
#[derive(Clone, Debug)]
pub struct Launcher {
    bootstrap: Bootstrap,
    program: Option<PathBuf>,
    args: Vec<OsString>,
    custom: Option<CustomCommand>,
    proxy: Option<PathBuf>,
    /// Shared by clones: the first to start a pool takes it.
    local_proxy: Arc<Mutex<Option<LocalProxy>>>,
    fan_out: u32,
    pub(crate) start_timeout: Duration,
    link_timeout: Duration,
}

impl Default for Launcher {
    fn default() -> Self {
        Self {
            bootstrap: Bootstrap::Auto,
            program: None,
            args: Vec::new(),
            custom: None,
            proxy: None,
            local_proxy: Arc::default(),
            fan_out: 32,
            start_timeout: Duration::from_secs(60),
            link_timeout: Duration::from_secs(30),
        }
    }
}

impl Launcher {
    /// Chooses the way to start proxies.
    pub fn bootstrap(&mut self, bootstrap: Bootstrap) -> &mut Self {
        self.bootstrap = bootstrap;
        self
    }

    /// The program that the bootstrap runs, in place of its usual one.
    pub fn program(&mut self, program: impl Into<PathBuf>) -> &mut Self {
        self.program = Some(program.into());
        self
    }

    /// Adds options for that program.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Starts proxies in a way of your own, in place of the bootstrap.
    ///
    /// `command` gets a host's name and the proxy's command line. It returns a command line that
    /// runs the proxy on that host, with standard input and output passed through.
    pub fn custom(
        &mut self,
        command: impl Fn(&str, &[OsString]) -> Vec<OsString> + Send + Sync + 'static,
    ) -> &mut Self {
        self.custom = Some(CustomCommand(Arc::new(command)));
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

    /// Serves this host with a proxy that was forked ahead of time.
    pub fn local_proxy(&mut self, proxy: LocalProxy) -> &mut Self {
        self.local_proxy = Arc::new(Mutex::new(Some(proxy)));
        self
    }

    /// How many proxies the launcher starts, and each of those in turn. The default is 32.
    pub fn fan_out(&mut self, fan_out: u32) -> &mut Self {
        self.fan_out = fan_out.max(1);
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

    /// What the root of a tree starts its children with.
    pub(crate) fn starter(&self) -> io::Result<(Starter, Handoff)> {
        let proxy = match &self.proxy {
            Some(path) => std::path::absolute(path)?,
            None if rankrun_proxy::can_serve() => std::env::current_exe()?,
            None => find_on_path("rankrun").unwrap_or_else(|| "rankrun".into()),
        };
        let (bootstrap, fan_out) = match (&self.custom, self.bootstrap) {
            (Some(_), _) => (bootstrap::Bootstrap::Custom, u32::MAX),
            (None, Bootstrap::Fork) => (bootstrap::Bootstrap::Fork, self.fan_out),
            (None, Bootstrap::Auto | Bootstrap::Ssh) => {
                // Inner proxies have a login's PATH and directory, so they are given the full path.
                let name = self.program.clone().unwrap_or_else(|| "ssh".into());
                let program = find_on_path(&name).unwrap_or(name);
                let options = self.args.clone();
                (bootstrap::Bootstrap::Ssh { program, options }, self.fan_out)
            }
        };
        let settings = Settings {
            bootstrap,
            proxy,
            fan_out,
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
        Starter::root(settings, forked, self.custom.clone())
    }
}
