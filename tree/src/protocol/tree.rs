//! The wire types that describe the tree itself: its hosts, and how proxies are started on them.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::HostId;

/// A distinct host of a job. One proxy serves it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// Its name: the scheduler's spelling if it is in the allocation, else the first one given.
    pub name: String,
    /// The user to log in as.
    pub user: Option<String>,
    /// The port of its ssh server, if a host list gave one.
    pub port: Option<u16>,
    /// The position of its first entry in the allocation, which under PBS is its TM node id.
    pub node_id: Option<u32>,
    /// Its slots, where a count, repeats, the allocation or the ranks per host tell them.
    pub slots: Option<u32>,
    /// Its own value of `--bind-to`, from `binding=` in a host list.
    pub binding: Option<String>,
    /// The name, address or interface on which its ranks listen, from `ifhn=` in a host list.
    pub interface: Option<String>,
}

/// A host with its place in a tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// Its number in the tree.
    pub id: HostId,
    /// The host, as the launch that first named it described it.
    pub host: Host,
    /// Whether it is the launcher's own host, which needs no login.
    pub local: bool,
}

/// How every node of a tree starts and watches its children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeSettings {
    /// How a proxy is started on another host.
    pub bootstrap: BootstrapConfig,
    /// The proxy's executable, on every host.
    #[serde(with = "crate::protocol::path_bytes")]
    pub proxy: PathBuf,
    /// How many children a node has.
    pub fan_out: u32,
    /// How many logins a node has in progress at most. A root can have more children than that.
    pub max_logins: u32,
    /// How long a proxy has to send its greeting.
    pub start_timeout: Duration,
    /// How long a link may be silent before it counts as dead.
    pub link_timeout: Duration,
    /// The most detailed `tracing` level that proxies log, if they log at all.
    pub log_level: Option<String>,
}

/// How a proxy is started on a host other than the launcher's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Bootstrap {
    /// The scheduler's own bootstrap, falling back to ssh with a warning. Outside an allocation,
    /// ssh.
    #[default]
    Auto,
    /// Through `ssh [options] HOST COMMAND`.
    Ssh,
    /// Through `rsh HOST COMMAND`.
    Rsh,
    /// On this machine, whatever the host is called.
    Fork,
    /// Through TM, the task manager of OpenPBS, PBS Professional and Torque.
    Pbs,
    /// Through one `srun` for all hosts.
    Slurm,
    /// Through Grid Engine's `qrsh -inherit`.
    Sge,
    /// Through LSF's `blaunch`.
    Lsf,
    /// Through `docker exec`. Hosts are containers.
    Docker,
    /// Through `podman exec`. Hosts are containers.
    Podman,
    /// Through `kubectl exec`. Hosts are pods.
    Kubectl,
}

/// A [`Bootstrap`] and its options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BootstrapConfig {
    /// Which bootstrap.
    pub kind: Bootstrap,
    /// The program to run in place of the usual one.
    #[serde(with = "crate::protocol::path_bytes")]
    pub program: Option<PathBuf>,
    /// The user's own options for that program.
    pub options: Vec<OsString>,
    /// Whether to fall back to ssh where the scheduler's bootstrap fails.
    pub falls_back: bool,
    /// Whether a host that lacks this build of the proxy is sent a copy.
    pub sends_proxy: bool,
    /// Where proxies connect back to.
    pub network: Network,
}

/// Where a node listens when proxies must connect to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// The interface to whose address proxies connect. By default they try all addresses at once.
    pub interface: Option<String>,
    /// The ports to choose from. By default the kernel picks one.
    pub ports: Option<PortRange>,
}

/// The addresses, port and key of an inner node that waits for its children, as text.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParentTicket(pub String);

/// Hides the key.
impl fmt::Debug for ParentTicket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ParentTicket")
    }
}

/// TCP ports, written `LOW:HIGH`, `LOW-HIGH`, `LOW,HIGH` or `PORT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRange {
    pub(crate) low: u16,
    pub(crate) high: u16,
}

/// Text that is not a [`PortRange`].
#[derive(Debug, thiserror::Error)]
#[error("'{0}' is not a range of ports; write LOW:HIGH, such as 50000:50100")]
pub struct PortRangeError(String);

impl FromStr for PortRange {
    type Err = PortRangeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (low, high) = text.split_once([':', '-', ',']).unwrap_or((text, text));
        match (low.trim().parse(), high.trim().parse()) {
            (Ok(low), Ok(high)) if low <= high => Ok(Self { low, high }),
            _ => Err(PortRangeError(text.to_owned())),
        }
    }
}
