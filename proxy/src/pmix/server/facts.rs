//! The `pmix_info_t` attributes ("facts") with which the server starts and registers each world.
//!
//! libpmix derives each host's peers, and each rank's host, from `PMIX_NODE_MAP` and
//! `PMIX_PROC_MAP`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::binding::abi::*;
use super::binding::scalar_value;
use super::binding::{Library, Locality, ProcName};
use super::calls;
use crate::pmix::channel::{Application, LocalLayout};
use rankrun_pmi::{Info, Value};
use rankrun_tree::protocol::pmix::{Layout, PmixSettings};

/// The server's own namespace, which ranks find in its address.
pub(in crate::pmix) const SERVER_NAME: &str = "rankrun";

pub(super) fn text(key: &str, text: impl AsRef<[u8]>) -> Info {
    (key.into(), Value::Text(text.as_ref().into()))
}

fn path(key: &str, path: &Path) -> Info {
    text(key, path.as_os_str().as_encoded_bytes())
}

fn flag(key: &str) -> Info {
    (key.into(), scalar_value(PMIX_BOOL, &[1]))
}

pub(super) fn number(key: &str, kind: u16, number: u32) -> Info {
    let value = match kind {
        PMIX_UINT16 => scalar_value(kind, &(number as u16).to_ne_bytes()),
        _ => scalar_value(kind, &number.to_ne_bytes()),
    };
    (key.into(), value)
}

pub(super) fn joined<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(separator)
}

pub(super) fn server_settings(hostname: &str, directory: &Path) -> Vec<Info> {
    vec![
        text(PMIX_SERVER_NSPACE, SERVER_NAME),
        number(PMIX_SERVER_RANK, PMIX_PROC_RANK, 0),
        text(PMIX_HOSTNAME, hostname),
        path(PMIX_SERVER_TMPDIR, directory),
        path(PMIX_SYSTEM_TMPDIR, directory),
        // The ranks map the server's copy of the topology instead of each discovering their own.
        flag(PMIX_SERVER_SHARE_TOPOLOGY),
    ]
}

/// The inputs that exist only on a host that has ranks of the world.
pub(super) struct LocalWorld<'a> {
    pub(super) layout: &'a LocalLayout,
    pub(super) applications: &'a [Application],
    /// The ranks that the launch's other worlds have here.
    pub(super) neighbours: Vec<ProcName>,
    /// For the ranks' temporary files.
    pub(super) directory: &'a Path,
    /// The node rank of its first rank. Node ranks count through all worlds on a host.
    pub(super) first_node_rank: u32,
    pub(super) library: &'a Library,
}

/// The directory of one rank, within that of its world.
pub(super) fn rank_directory(world: &Path, rank: u32) -> PathBuf {
    world.join(format!("job/{rank}"))
}

/// The facts about the CPUs of each bound rank of this host, in the order of the ranks.
fn bindings(local: &LocalWorld<'_>) -> Vec<Vec<Info>> {
    let mut localities = HashMap::new();
    let mut ranks_by_package: HashMap<Vec<u8>, u32> = HashMap::new();
    let of_rank = |cpus: &Vec<u32>| {
        if cpus.is_empty() {
            return Vec::new();
        }
        let cpuset = format!("hwloc:{}", joined(cpus, ","));
        let mut facts = vec![text(PMIX_CPUSET, &cpuset)];
        let known = localities.entry(cpuset);
        let Locality {
            objects,
            has_distances,
        } = known.or_insert_with_key(|cpuset| local.library.locality(cpuset));
        if let Some(objects) = objects {
            let mut levels = objects.split(|&byte| byte == b':');
            let package = levels.find(|level| level.starts_with(b"SK"));
            let before = ranks_by_package
                .entry(package.unwrap_or_default().into())
                .or_default();
            facts.push(number(PMIX_PACKAGE_RANK, PMIX_UINT16, *before));
            facts.push(text(PMIX_LOCALITY_STRING, objects));
            *before += 1;
        }
        // Without this key, Open MPI 5 has libpmix compute the distances. Where that fails, libpmix
        // tries to ask its server, cannot pack the request, and prints "PMIX ERROR".
        let none = (
            PMIX_DEVICE_DISTANCES.into(),
            Value::EmptyArray(PMIX_DEVICE_DIST),
        );
        facts.extend((!*has_distances).then_some(none));
        facts
    };
    local.layout.cpus.iter().map(of_rank).collect()
}

/// A world's attributes, and the list of its ranks that run on this host.
pub(super) fn world(
    layout: &Layout,
    settings: &PmixSettings,
    hostname: &str,
    local: Option<LocalWorld<'_>>,
) -> (Vec<Info>, Vec<u32>) {
    let namespace = &layout.namespace.name();
    let has_process_sets = layout.namespace == settings.secret.namespace(0);
    let parent = layout.parent.map(calls::name);
    let parent = parent.map(|(name, rank)| (PMIX_PARENT_ID.into(), Value::Process(name, rank)));
    let spawned = (
        PMIX_SPAWNED.into(),
        scalar_value(PMIX_BOOL, &[parent.is_some().into()]),
    );
    let here = local.as_ref().map(|local| local.layout.host);
    let mut ranks_by_host = vec![Vec::new(); layout.hosts.len()];
    let mut programs: Vec<(u32, u32)> = Vec::new();
    let mut rank_facts = Vec::new();
    let mut bindings = local.iter().flat_map(bindings);

    let runs = layout.runs.iter();
    let runs = runs.flat_map(|run| std::iter::repeat_n(run, run.count as usize));
    for (rank, run) in (0..).zip(runs) {
        let peers = &mut ranks_by_host[run.host as usize];
        let local_rank = peers.len() as u32;
        peers.push(rank);
        match programs.get_mut(run.program as usize) {
            Some((_, size)) => *size += 1,
            None => programs.push((rank, 1)),
        }

        let local = local.as_ref().filter(|_| here == Some(run.host));
        let node_rank = local_rank.wrapping_add(local.map_or(0, |local| local.first_node_rank));
        let mut facts = vec![
            number(PMIX_RANK, PMIX_PROC_RANK, rank),
            number(PMIX_APPNUM, PMIX_UINT32, run.program),
            number(PMIX_NODEID, PMIX_UINT32, run.host),
            number(PMIX_LOCAL_RANK, PMIX_UINT16, local_rank),
            number(PMIX_NODE_RANK, PMIX_UINT16, node_rank),
        ];
        // Every rank gets the facts of all ranks, so those of other hosts are kept short.
        if let Some(local) = local {
            let first = programs
                .get(run.program as usize)
                .map_or(0, |program| program.0);
            facts.extend([
                number(PMIX_APP_RANK, PMIX_PROC_RANK, rank - first),
                number(PMIX_REINCARNATION, PMIX_UINT32, 0),
                path(PMIX_PROCDIR, &rank_directory(local.directory, rank)),
                spawned.clone(),
            ]);
            facts.extend(parent.clone());
            facts.extend(bindings.next().unwrap_or_default());
        }
        rank_facts.push((PMIX_PROC_DATA.into(), Value::List(facts)));
    }

    let size = rank_facts.len() as u32;
    let universe_size = layout
        .universe_size
        .unwrap_or_else(|| crate::pmix::default_universe(size));
    let names = node_names(layout, here, hostname);
    let peers = ranks_by_host.iter().map(|ranks| joined(ranks, ","));
    let mut facts = vec![
        text(PMIX_JOBID, namespace),
        text(PMIX_NSPACE, namespace),
        text(PMIX_SERVER_NSPACE, SERVER_NAME),
        number(PMIX_SERVER_RANK, PMIX_PROC_RANK, 0),
        text(PMIX_RM_NAME, "rankrun"),
        text(PMIX_RM_VERSION, env!("CARGO_PKG_VERSION")),
        spawned,
        number(PMIX_JOB_SIZE, PMIX_UINT32, size),
        number(PMIX_UNIV_SIZE, PMIX_UINT32, universe_size),
        number(PMIX_MAX_PROCS, PMIX_UINT32, universe_size.max(size)),
        number(PMIX_JOB_NUM_APPS, PMIX_UINT32, programs.len() as u32),
        text(PMIX_NODE_MAP, format!("raw:{}", joined(names, ","))),
        text(PMIX_PROC_MAP, format!("raw:{}", joined(peers, ";"))),
        // For `MPI_INFO_ENV`.
        text(
            "OMPI_FIRST_RANKS",
            joined(programs.iter().map(|p| p.0), " "),
        ),
        text("OMPI_APP_SIZES", joined(programs.iter().map(|p| p.1), " ")),
    ];
    for (appnum, &(first, size)) in (0..).zip(&programs) {
        let mut program = vec![
            number(PMIX_APPNUM, PMIX_UINT32, appnum),
            number(PMIX_APP_SIZE, PMIX_UINT32, size),
            number(PMIX_APPLDR, PMIX_PROC_RANK, first),
        ];
        let mut sets = settings.process_sets.iter();
        let set = sets.find(|set| has_process_sets && set.includes(first));
        program.extend(set.map(|set| text(PMIX_PSET_NAME, &set.name)));
        if let Some(Application { command, directory }) = local
            .as_ref()
            .and_then(|local| local.applications.get(appnum as usize))
        {
            program.push(text(PMIX_APP_ARGV, command.as_encoded_bytes()));
            let directory = std::path::absolute(directory.as_deref().unwrap_or(".".as_ref()));
            program.extend(directory.map(|directory| path(PMIX_WDIR, &directory)));
        }
        facts.push((PMIX_APP_INFO_ARRAY.into(), Value::List(program)));
    }
    facts.extend(parent);
    let local_ranks = here.map(|host| ranks_by_host.swap_remove(host as usize));
    let local_ranks = local_ranks.unwrap_or_default();
    if let Some(local) = &local {
        let own = local_ranks.iter().map(|&rank| (namespace.clone(), rank));
        let all: Vec<_> = local.neighbours.iter().cloned().chain(own).collect();
        facts.extend([
            number(PMIX_NODE_SIZE, PMIX_UINT32, all.len() as u32),
            (PMIX_LOCAL_PROCS.into(), Value::Processes(all)),
            path(PMIX_TMPDIR, local.directory),
            path(PMIX_NSDIR, &local.directory.join("job")),
            flag(PMIX_TDIR_RMCLEAN),
            text(PMIX_CREDENTIAL, fabric_key(namespace)),
        ]);
        facts.extend(
            local
                .layout
                .oversubscribed
                .then(|| flag(PMIX_NODE_OVERSUBSCRIBED)),
        );
    }
    facts.append(&mut rank_facts);
    (facts, local_ranks)
}

/// What PMIx calls a world's hosts. `here` is the index of this one, if the world has ranks here.
pub(super) fn node_names(layout: &Layout, here: Option<u32>, hostname: &str) -> Vec<String> {
    let names = (0..).zip(&layout.hosts);
    names
        .map(|(index, name)| node_name(name, here == Some(index), hostname))
        .collect()
}

/// libpmix and the ranks recognise their own host by name, so that one must go by its real name,
/// whatever the user called it, and no other may look like it. Another launch's ranks on this host
/// count as remote: they have a server of their own, and share no memory with this one's.
fn node_name(listed: &str, is_here: bool, hostname: &str) -> String {
    if is_here {
        hostname.into()
    } else if rankrun_tree::host_names::look_alike(listed, hostname) {
        format!("other-{listed}")
    } else {
        listed.into()
    }
}

/// The key that Omni-Path wants all connected ranks to share. It travels on the fabric, so it is
/// made from only half of the launch's secret.
fn fabric_key(namespace: &str) -> String {
    format!("{0}-{0}", &namespace[..16])
}
