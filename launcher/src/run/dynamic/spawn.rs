//! From a rank's spawn request to a [`Job`] for its children.
//!
//! Children get the launch's settings, and their parent's variables, directory and binding. MPI lets a
//! launcher ignore the info keys that it does not know.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rankrun_pmi::SpawnProgram;
use rankrun_tree::protocol::ProgramSpec;

use crate::hosts::{self, Entry, HostList};
use crate::placement::{Host, MAX_RANKS};
use crate::{InputRanks, Job, Program};

/// Why a spawn request cannot be turned into a job.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SpawnError {
    /// Shared, because several programs may name the same host file.
    #[error(transparent)]
    HostList(#[from] Arc<hosts::Error>),
    #[error(transparent)]
    Host(#[from] hosts::Fault),
}

/// The launch's hosts, and how many ranks run on each, by name.
pub(crate) struct HostLoad<'a> {
    pub(crate) hosts: Cow<'a, [Host]>,
    pub(crate) load: HashMap<&'a str, u64>,
}

/// The host files that a spawn names, by the values of their info keys.
pub(crate) type HostFiles = HashMap<Vec<u8>, Result<HostList, Arc<hosts::Error>>>;

/// The values of the `hostfile` keys of `programs`.
pub(crate) fn host_file_names(programs: &[SpawnProgram]) -> Vec<Vec<u8>> {
    let info = programs.iter().flat_map(|program| &program.info);
    let files = info.filter(|(key, _)| key == b"hostfile");
    files.map(|(_, name)| name.clone()).collect()
}

/// Reads host files, relative to the parent's working directory `base`. It can block.
pub(crate) fn read_host_files(base: &Path, names: Vec<Vec<u8>>) -> HostFiles {
    let read = |name: Vec<u8>| {
        let hosts = HostList::from_file(base.join(OsStr::from_bytes(&name)));
        (name, hosts.map_err(Arc::new))
    };
    names.into_iter().map(read).collect()
}

/// The job of the children that `programs` ask for.
pub(crate) fn child_job(
    launch: &Job,
    parent: &ProgramSpec,
    pinning: rankrun_pinning::BindRequest,
    programs: Vec<SpawnProgram>,
    files: &HostFiles,
    room: &HostLoad<'_>,
) -> Result<Job, SpawnError> {
    let mut job = launch.clone();
    job.stdin_ranks = InputRanks::Some(Vec::new());
    job.pane_ranks = InputRanks::Some(Vec::new());
    job.framework = None;
    (job.placement, job.ranks_per_host, job.cyclic) = (None, None, false);
    (job.fill_hosts, job.sequential, job.rank_by) = (false, false, None);
    job.pinning = pinning;

    job.programs.clear();
    for wanted in programs {
        let program = program(&mut job, parent, &wanted, files)?;
        job.programs.push(program);
    }
    let hostless = job
        .programs
        .iter()
        .filter(|program| program.hosts.is_none());
    let ranks: u64 = hostless
        .filter_map(|program| program.ranks)
        .map(u64::from)
        .sum();
    job.hosts = Some(
        match job.ranks_per_host.is_some() || job.cyclic || ranks > MAX_RANKS.into() {
            true => room.list(room.hosts.iter().map(|host| host.slots.unwrap_or(1)))?,
            false => room.list(room.distribute(ranks))?,
        },
    );
    Ok(job)
}

fn program(
    job: &mut Job,
    parent: &ProgramSpec,
    wanted: &SpawnProgram,
    files: &HostFiles,
) -> Result<Program, SpawnError> {
    let mut program = Program::new(OsStr::from_bytes(&wanted.program));
    program
        .ranks(wanted.count)
        .args(wanted.args.iter().map(|arg| OsStr::from_bytes(arg)));
    let inherited = parent.variables.iter().filter(|(name, _)| name != "PWD");
    program.env = inherited.chain(&wanted.env).cloned().collect();
    program.directory = parent.directory.clone();
    let base = parent.directory.as_deref().unwrap_or(Path::new(""));

    for (key, value) in &wanted.info {
        let (text, path) = (
            String::from_utf8_lossy(value),
            Path::new(OsStr::from_bytes(value)),
        );
        let hosts = match &key[..] {
            b"host" | b"hosts" => text.parse::<HostList>().map_err(Arc::new),
            b"hostfile" => files[value].clone(),
            b"wdir" => {
                program.current_dir(base.join(path));
                continue;
            }
            b"path" => {
                program.search = std::env::split_paths(path)
                    .map(|folder| base.join(folder))
                    .collect();
                continue;
            }
            b"map_by" | b"ppr" => {
                map_by(job, &text.to_ascii_lowercase());
                continue;
            }
            _ => continue,
        };
        program.hosts(hosts?);
    }
    // Hydra joins `path` to any name, so `./worker` means the one in that folder.
    if let [folder] = &program.search[..]
        && wanted.program.contains(&b'/')
    {
        program.name = folder.join(&program.name).into();
    }
    program.search.extend(parent.search.iter().cloned());
    Ok(program)
}

/// Applies the part of Open MPI's `map_by` policy that concerns hosts: `node`, and `[ppr:]N:node`.
fn map_by(job: &mut Job, policy: &str) {
    let policy = policy.strip_prefix("ppr:").unwrap_or(policy);
    match policy.split(':').collect::<Vec<_>>()[..] {
        ["node", ..] => job.cyclic = true,
        [ranks, "node", ..] => job.ranks_per_host = ranks.parse().ok(),
        _ => {}
    }
}

impl HostLoad<'_> {
    /// How many of `ranks` each host gets: free slots in order, and then whichever host has the
    /// fewest ranks for its slots.
    fn distribute(&self, ranks: u64) -> Vec<u32> {
        let mut shares = vec![0; self.hosts.len()];
        let oversubscription = |index: usize, share: u32| {
            let host = &self.hosts[index];
            let slots = u64::from(host.slots.unwrap_or(1).max(1));
            let load = self.load.get(host.name.as_str()).unwrap_or(&0) + u64::from(share);
            Reverse((
                if load < slots {
                    0
                } else {
                    (load << 20) / slots
                },
                index,
            ))
        };
        let mut queue: BinaryHeap<_> = (0..shares.len())
            .map(|index| oversubscription(index, 0))
            .collect();
        for _ in 0..ranks {
            if let Some(mut least_loaded) = queue.peek_mut() {
                let Reverse((_, index)) = *least_loaded;
                shares[index] += 1;
                *least_loaded = oversubscription(index, shares[index]);
            }
        }
        shares
    }

    fn list(&self, slots: impl IntoIterator<Item = u32>) -> Result<HostList, hosts::Fault> {
        let used = self.hosts.iter().zip(slots).filter(|(_, slots)| *slots > 0);
        used.map(|(host, slots)| Ok(Entry::for_host(host)?.with_slots(slots)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_reach_a_host_with_the_user_and_port_of_their_launch() {
        let host = Host {
            name: "b".into(),
            user: Some("ann".into()),
            port: Some(2222),
            ..Host::default()
        };
        let room = HostLoad {
            hosts: vec![host].into(),
            load: HashMap::new(),
        };
        assert_eq!(
            room.list([3]).unwrap(),
            "ann@b slots=3 port=2222".parse().unwrap()
        );
    }
}
