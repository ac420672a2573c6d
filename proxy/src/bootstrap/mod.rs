//! How a proxy is started on a host, and how its link is made.
//!
//! Where hosts come from is the launcher's business; nothing here knows.

mod command;
mod handoff;
mod local;
mod ssh;

use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use self::command::Carrier;
pub use self::handoff::Handoff;
pub(crate) use self::handoff::Pickup;
pub use self::local::LocalProxy;
use crate::link::Link;
use crate::serve::PROXY_FLAG;
use crate::wire::{LinkFailure, Settings, Target};

/// The ways to start a proxy on a host other than the launcher's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Bootstrap {
    /// On this machine, whatever the host is called.
    Fork,
    /// Through `PROGRAM [options] HOST COMMAND`.
    Ssh {
        /// The ssh client.
        program: PathBuf,
        /// The user's own options, which come first and so win.
        options: Vec<OsString>,
    },
    /// Through the root's [`CustomCommand`]. Only the root can, so the tree must be flat.
    Custom,
}

/// Given a host's name and a proxy's command line, gives a command line that runs it there, with
/// its standard input and output passed through.
#[derive(Clone)]
pub struct CustomCommand(pub Arc<CommandFor>);

type CommandFor = dyn Fn(&str, &[OsString]) -> Vec<OsString> + Send + Sync;

impl fmt::Debug for CustomCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomCommand")
    }
}

/// A link to a proxy that has yet to greet, and the process that carries it.
pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) carrier: Carrier,
}

/// Starts the children of one node.
#[derive(Debug)]
pub struct Starter {
    settings: Arc<Settings>,
    custom: Option<CustomCommand>,
    local: Mutex<Option<Local>>,
}

/// What the root holds for the proxy of its own host.
#[derive(Debug)]
enum Local {
    Forked(local::Forked),
    /// The far end of the handoff, for a proxy that is yet to be started.
    Pickup(OwnedFd),
}

impl Starter {
    /// The starter of an inner node.
    pub(crate) fn inner(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            custom: None,
            local: Mutex::new(None),
        }
    }

    /// The starter of a root, and the way to hand descriptors to the proxy of its own host.
    pub fn root(
        settings: Settings,
        forked: Option<LocalProxy>,
        custom: Option<CustomCommand>,
    ) -> std::io::Result<(Self, Handoff)> {
        let (handoff, local) = match forked {
            Some(proxy) => (proxy.handoff, Local::Forked(proxy.forked)),
            None => Handoff::pair().map(|(handoff, far)| (handoff, Local::Pickup(far)))?,
        };
        let starter = Self {
            settings: Arc::new(settings),
            custom,
            local: Mutex::new(Some(local)),
        };
        Ok((starter, handoff))
    }

    /// How the tree works.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Starts a proxy for `host`.
    pub(crate) async fn connect(&self, host: &Target) -> Result<Connection, LinkFailure> {
        let proxy = [self.settings.proxy.clone().into(), PROXY_FLAG.into()];
        let take_local = || {
            self.local
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take()
        };
        let argv = match (
            host.local.then(take_local).flatten(),
            &self.settings.bootstrap,
        ) {
            (Some(Local::Forked(forked)), _) => return forked.connect(),
            (Some(Local::Pickup(far)), _) => return local::start(&proxy, far).await,
            (None, Bootstrap::Fork) => proxy.to_vec(),
            (None, Bootstrap::Ssh { program, options }) => {
                ssh::argv(program, options, host, &proxy)
            }
            (None, Bootstrap::Custom) => match &self.custom {
                Some(custom) => custom.0(&host.name, &proxy),
                None => Vec::new(),
            },
        };
        command::start(argv, None).await
    }

    /// Says what a failed start means, where the starter's status tells.
    pub(crate) fn diagnose(&self, failure: LinkFailure) -> LinkFailure {
        match failure {
            // The statuses of a shell that cannot find or run a command.
            LinkFailure::Ended { status, said, .. } if matches!(status.code(), 126 | 127) => {
                let proxy = self.settings.proxy.clone();
                LinkFailure::NoProxy { proxy, said }
            }
            failure => failure,
        }
    }

    /// Whether a start that failed like this is worth another try.
    pub(crate) fn may_pass(&self, failure: &LinkFailure) -> bool {
        matches!(self.settings.bootstrap, Bootstrap::Ssh { .. }) && ssh::may_pass(failure)
    }
}
