//! Torque's `PBS_GPUFILE`, which lists a job's GPUs on all of its hosts.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

/// The GPUs of each host, from lines such as `node1-gpu0`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuFile(BTreeMap<String, Vec<u32>>);

/// A line, counted from 1, that names no GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {0} is not like HOST-gpu0")]
pub struct ParseGpuFileError(usize);

impl GpuFile {
    /// The GPUs of one host. A short name and a full one match each other.
    pub(crate) fn on_host(&self, name: &str) -> Vec<u32> {
        let name = name.to_ascii_lowercase();
        let shortens = |short: &str, full: &str| full.split('.').next() == Some(short);
        let alike = || {
            let mut hosts = self.0.iter();
            let found = hosts.find(|(host, _)| shortens(host, &name) || shortens(&name, host));
            found.map(|(_, gpus)| gpus)
        };
        self.0
            .get(&name)
            .or_else(alike)
            .cloned()
            .unwrap_or_default()
    }
}

impl FromStr for GpuFile {
    type Err = ParseGpuFileError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut hosts = BTreeMap::<_, Vec<u32>>::new();
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            // A host's own name may hold `-gpu` too.
            let parts = line.rsplit_once("-gpu");
            let parsed = parts.and_then(|(host, index)| Some((host, index.parse().ok()?)));
            let (host, index) = parsed.ok_or(ParseGpuFileError(number))?;
            hosts
                .entry(host.to_ascii_lowercase())
                .or_default()
                .push(index);
        }
        Ok(Self(hosts))
    }
}
