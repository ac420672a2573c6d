//! [`VirtualHosts`]: which hosts to make.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::containers::Containers;
use crate::namespaces::Namespaces;
use crate::{Image, RunningHosts, VirtualHostsError};

/// The most hosts that can be made at once. Each takes two entries of the kernel's neighbour table,
/// which has 1,024 for the whole machine.
pub const MAX_VIRTUAL_HOSTS: u32 = 500;

/// A description of virtual hosts. Each has its own name, address, network stack, processes,
/// `/dev/shm` and IPC, and shares this machine's other files. Their network reaches nothing else.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VirtualHosts {
    pub(crate) names: Vec<String>,
    image: Option<Image>,
    domain: Option<String>,
    pub(crate) tmpfs: Vec<OsString>,
    /// Each is the source, then the place to mount it.
    pub(crate) binds: Vec<[OsString; 2]>,
}

impl VirtualHosts {
    /// The hosts `host1` to `hostN`, of which there may be 1 to [`MAX_VIRTUAL_HOSTS`].
    pub fn new(count: u32) -> Self {
        // One too many is enough for `start` to refuse.
        Self::named((1..=count.min(MAX_VIRTUAL_HOSTS + 1)).map(|number| format!("host{number}")))
    }

    /// Hosts with these names.
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            names: names.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Makes the hosts containers of `image`, which Docker or Podman runs. Of this machine's files
    /// they then see only the process's working directory, the executable, and what
    /// [`bind`](Self::bind) adds.
    pub fn image(&mut self, image: &Image) -> &mut Self {
        self.image = Some(image.clone());
        self
    }

    /// What [`image`](Self::image) was given.
    pub fn image_request(&self) -> Option<&Image> {
        self.image.as_ref()
    }

    /// Lets the hosts find each other as `NAME.domain` too.
    pub fn domain(&mut self, domain: impl Into<String>) -> &mut Self {
        self.domain = Some(domain.into());
        self
    }

    /// Gives each host an empty folder of its own, in memory, in place of `folder`.
    pub fn tmpfs(&mut self, folder: impl Into<PathBuf>) -> &mut Self {
        self.tmpfs.push(folder.into().into());
        self
    }

    /// Shows the file or folder `from` in place of `to` on every host. These mounts come last.
    pub fn bind(&mut self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> &mut Self {
        self.binds.push([from.into().into(), to.into().into()]);
        self
    }

    /// The hosts' names, in order.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// What goes in `/etc/hosts`: each host's position, and the names by which others find it.
    pub(crate) fn host_table(&self) -> impl Iterator<Item = (usize, Vec<String>)> {
        let names = self.names.iter().map(|name| {
            let full = self.domain.iter().map(|domain| format!("{name}.{domain}"));
            [name.clone()].into_iter().chain(full).collect()
        });
        names.enumerate()
    }

    /// The position of the host called `name`.
    pub fn find(&self, name: &str) -> Result<usize, VirtualHostsError> {
        let position = self.names.iter().position(|known| known == name);
        position.ok_or_else(|| VirtualHostsError::NoSuchHost {
            name: name.into(),
            known: match &self.names[..] {
                [first, _, .., last] => format!("{first} to {last}"),
                few => few.join(" and "),
            },
        })
    }

    /// Makes the hosts, and waits until they are up. `executable` runs the helper processes: it is
    /// `rankrun`, or a program that calls `rankrun::serve_if_proxy`.
    pub fn start(&self, executable: &Path) -> Result<RunningHosts, VirtualHostsError> {
        self.validate()?;
        let backend: Box<dyn Backend> = match &self.image {
            Some(image) => Box::new(Containers::start(self, image, executable)?),
            None => Box::new(Namespaces::start(self, executable)?),
        };
        Ok(RunningHosts::new(self.clone(), backend))
    }

    fn validate(&self) -> Result<(), VirtualHostsError> {
        if !(1..=MAX_VIRTUAL_HOSTS as usize).contains(&self.names.len()) {
            return Err(VirtualHostsError::Count);
        }
        let is_valid = |name: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
            starts_well && name.len() <= 64 && name.chars().all(is_allowed)
        };
        let mut seen = HashSet::new();
        let is_bad = |name: &&String| !is_valid(name) || !seen.insert(name.to_ascii_lowercase());
        let bad_domain = self.domain.as_ref().filter(|domain| !is_valid(domain));
        match self.names.iter().find(is_bad).or(bad_domain) {
            Some(name) => Err(VirtualHostsError::BadName(name.clone())),
            None => Ok(()),
        }
    }
}
