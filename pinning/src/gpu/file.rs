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
    /// The GPUs of one host. A short name and a full one match each other, if only one fits.
    pub(crate) fn on_host(&self, name: &str) -> Vec<u32> {
        let name = name.to_ascii_lowercase();
        let shortens = |short: &str, full: &str| full.split('.').next() == Some(short);
        let alike = || {
            let hosts = self.0.iter();
            let mut found =
                hosts.filter(|(host, _)| shortens(host, &name) || shortens(&name, host));
            let (_, gpus) = found.next()?;
            found.next().is_none().then_some(gpus)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ambiguous_short_name_gets_no_other_hosts_gpus() {
        let file: GpuFile = "a.one-gpu0\na.two-gpu1\nb.one-gpu2".parse().unwrap();
        assert_eq!(
            ["a", "A.two", "b"].map(|name| file.on_host(name)),
            [vec![], vec![1], vec![2]]
        );
    }
}
