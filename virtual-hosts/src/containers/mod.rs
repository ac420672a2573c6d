//! Virtual hosts that are containers of an [`Image`], on a network of their own.
//!
//! ```text
//! owner ─┬─ keeper                       (makes the network, and removes everything)
//!        ├─ docker run ┄ idle process    (one for each host)
//!        └─ docker exec ┄ program
//! ```
//!
//! The executable is mounted at its own path, so the image needs neither it nor a shell. A host
//! lasts while its `docker run` has an open standard input. So it ends with its owner even if the
//! [`keeper`] is killed too, unless it is paused.

mod container;
mod keeper;
mod options;
mod runtime;
mod script;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::container::Container;
pub(crate) use self::container::idle;
pub(crate) use self::keeper::keep;
use self::keeper::{Group, Subnet};
use self::options::RunOptions;
use self::runtime::Runtime;
use crate::backend::Backend;
use crate::helper::Helper;
use crate::{Fault, HELPER_FLAG, VirtualHosts, VirtualHostsError};

/// The names of the helper processes' roles.
pub(crate) const KEEP: &str = "keep-containers";
pub(crate) const IDLE: &str = "idle";

/// Set to the image's name in the container of a pool's script. It tells a launch there that its
/// own environment and directory are valid on the hosts too.
pub const IMAGE_VARIABLE: &str = "RANKRUN_IMAGE";

/// How many containers may be starting at once.
const MAX_STARTING: usize = 16;

/// A container image for virtual hosts, and the way to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    name: String,
    runtime: Option<OsString>,
    run_args: Vec<OsString>,
}

impl Image {
    /// The image called `name`, which must be on this machine: none is pulled.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            runtime: None,
            run_args: Vec::new(),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The program that runs the containers. The default is the first of `docker` and `podman`
    /// that has the image.
    pub fn runtime(&mut self, program: impl Into<PathBuf>) -> &mut Self {
        self.runtime = Some(program.into().into());
        self
    }

    /// Adds options for `docker run` or `podman run`, such as `--gpus=all`.
    pub fn run_args(&mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> &mut Self {
        self.run_args.extend(args.into_iter().map(Into::into));
        self
    }
}

#[derive(Debug)]
pub(crate) struct Containers {
    group: Group,
    subnet: Subnet,
    options: RunOptions,
    keeper: Helper,
    hosts: Vec<Container>,
    launcher_paths: Vec<PathBuf>,
}

impl Containers {
    pub(crate) fn start(
        hosts: &VirtualHosts,
        image: &Image,
        executable: &Path,
    ) -> Result<Self, VirtualHostsError> {
        let runtime = Runtime::find(image)?;
        let options = RunOptions::new(hosts, image, &runtime, executable)?;
        let name = format!("rankrun-{}-{:08x}", std::process::id(), random());
        let group = Group { runtime, name };
        let (keeper, subnet) = Helper::start::<Result<_, _>>(executable, KEEP, &group)?;
        let mut this = Self {
            group,
            subnet: subnet?,
            options,
            keeper,
            hosts: Vec::new(),
            launcher_paths: Vec::new(),
        };
        let names = this.host_table(hosts);
        for batch in hosts.names.chunks(MAX_STARTING) {
            let first = this.hosts.len();
            for name in batch {
                this.start_host(name, &names, executable)?;
            }
            for host in &mut this.hosts[first..] {
                let action = format!("start a container of {}", image.name);
                let failure = |said: String| this.group.runtime.failure(&action, &said);
                this.launcher_paths = host.await_ready().map_err(failure)?;
            }
        }
        // A job would otherwise hang at its first message.
        if hosts.names.len() > 1 && !this.hosts[0].reaches(this.subnet.address(1)) {
            return Err(VirtualHostsError::Firewall);
        }
        Ok(this)
    }

    /// The options that put every host's names in `/etc/hosts`.
    fn host_table(&self, hosts: &VirtualHosts) -> Vec<String> {
        let mut options = Vec::new();
        for (index, names) in hosts.host_table() {
            for name in names {
                options.push(format!("--add-host={name}:{}", self.subnet.address(index)));
            }
        }
        options
    }

    fn start_host(
        &mut self,
        host: &str,
        host_table: &[String],
        executable: &Path,
    ) -> Result<(), VirtualHostsError> {
        let Group { runtime, name } = &self.group;
        let container = format!("{name}-{host}");
        let mut own = vec![
            format!("--name={container}"),
            format!("--hostname={host}"),
            format!("--network={name}"),
            format!("--ip={}", self.subnet.address(self.hosts.len())),
            // Nothing listens there, so the look-up of any other name fails at once.
            "--dns=127.0.0.1".into(),
            "--interactive".into(),
        ];
        own.extend_from_slice(host_table);
        let mut command = runtime.command(self.options.run(&self.group, own));
        command.arg(executable).args([HELPER_FLAG, IDLE]);
        let started = Container::start(container, command);
        self.hosts
            .push(started.map_err(|error| runtime.cannot_run(&error))?);
        Ok(())
    }

    /// Runs the runtime with `args`, and then the name of a host's container.
    fn control(&self, args: &[&str], host: usize) -> Result<String, VirtualHostsError> {
        let container = &*self.hosts[host].name;
        let args = [args, &[container]].concat();
        self.group.runtime.output("control a virtual host", &args)
    }
}

impl Backend for Containers {
    fn command(&self, host: usize) -> Vec<OsString> {
        let words = ["exec", "--interactive", &self.hosts[host].name];
        self.group.runtime.argv(words)
    }

    fn script_command(&self, variables: &[OsString]) -> Vec<OsString> {
        self.run_script(variables)
    }

    fn address(&self, host: usize) -> Result<Ipv4Addr, VirtualHostsError> {
        Ok(self.subnet.address(host))
    }

    fn pid(&self, host: usize) -> Result<u32, VirtualHostsError> {
        let text = self.control(&["inspect", "--format={{.State.Pid}}"], host)?;
        text.parse().map_err(|_| VirtualHostsError::System {
            action: "find the first process of a virtual host".into(),
            cause: format!("{text:?} is not a process id"),
        })
    }

    fn inject(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError> {
        let args: &[_] = match fault {
            // Unlike `kill`, this waits, and also works on a paused container.
            Fault::Kill => &["rm", "--force", "--volumes"],
            Fault::Pause => &["pause"],
            Fault::Cut => &["network", "disconnect", &self.group.name],
        };
        self.control(args, host).map(drop)
    }

    fn undo(&self, fault: Fault, host: usize) -> Result<(), VirtualHostsError> {
        let address = format!("--ip={}", self.subnet.address(host));
        let args: &[_] = match fault {
            Fault::Kill => return Ok(()),
            Fault::Pause => &["unpause"],
            Fault::Cut => &["network", "connect", &address, &self.group.name],
        };
        self.control(args, host).map(drop)
    }
}

impl Drop for Containers {
    /// Removes the containers and the network here if the keeper was killed or has failed.
    fn drop(&mut self) {
        if !self.keeper.finish()
            && let Err(error) = self.group.remove()
        {
            let _ = writeln!(io::stderr(), "rankrun: {error}");
        }
    }
}

fn random() -> u32 {
    RandomState::new().hash_one(0) as u32
}
