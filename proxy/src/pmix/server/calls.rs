//! Translates libpmix's upcalls into [`LauncherRequest`]s, and the launcher's [`Answer`]s into results.

use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{
    Answer, Contribution, Info, LauncherRequest, Member, Namespace, Published, Secret, Spawn,
    SpawnProgram, Value,
};

use super::binding::abi::*;
use super::binding::{CallResults, ProcName, SpawnApp};
use super::binding::{scalar_value, unsigned};
use crate::pmix::split_assignment;
use rankrun_tree::protocol::Variables;

/// PMIx's keys for a spawn, and the `MPI_Info` keys that they came from.
pub(super) const SPAWN_KEYS: [(&str, &str); 7] = [
    (PMIX_HOST, "host"),
    (PMIX_ADD_HOST, "host"),
    (PMIX_HOSTFILE, "hostfile"),
    (PMIX_ADD_HOSTFILE, "hostfile"),
    (PMIX_WDIR, "wdir"),
    (PMIX_MAPBY, "map_by"),
    (PMIX_PPR, "ppr"),
];

/// Open MPI passes all of its variables to a spawn. These describe the parent's world or host, so
/// the children must not get them.
const PARENT_ONLY_VARIABLES: [&str; 3] = [
    "OMPI_MCA_orte_ess_num_procs",
    "OMPI_MCA_mpi_oversubscribe",
    "OMPI_MCA_btl_vader_backing_directory",
];

pub(super) fn member((namespace, rank): &ProcName) -> Result<Member, PmixStatus> {
    Ok(Member {
        namespace: Namespace::parse(namespace).ok_or(PMIX_ERR_NOT_FOUND)?,
        rank: Some(*rank).filter(|&rank| rank != PMIX_RANK_WILDCARD),
    })
}

pub(super) fn name(member: Member) -> ProcName {
    let rank = member.rank.unwrap_or(PMIX_RANK_WILDCARD);
    (member.namespace.name(), rank)
}

pub(super) fn find<'a>(infos: &'a [Info], key: &str) -> Option<&'a Value> {
    let (_, value) = infos.iter().find(|(name, _)| name == key)?;
    Some(value)
}

/// The `PMIX_TIMEOUT` among `infos`, in which 0 means none.
pub(super) fn timeout(infos: &[Info]) -> Option<Duration> {
    let seconds = unsigned(find(infos, PMIX_TIMEOUT)?)?;
    (seconds > 0).then(|| Duration::from_secs(seconds))
}

/// libpmix 4 and 5 pack all that a group's members bring into one blob; 6 passes it as values.
pub(super) fn contribution(infos: Vec<Info>, data: Bytes) -> Contribution {
    let mut contribution = Contribution::default();
    contribution
        .blobs
        .extend(Some(data).filter(|data| !data.is_empty()));
    for (key, value) in infos {
        match (key.as_str(), value) {
            (PMIX_GROUP_ENDPT_DATA, Value::Bytes(blob)) => contribution.blobs.push(blob),
            (PMIX_GROUP_INFO, value) => contribution.group_info.push(value),
            _ => {}
        }
    }
    contribution
}

pub(super) fn publish(infos: Vec<Info>) -> Result<LauncherRequest, PmixStatus> {
    let first_read = scalar_value(PMIX_PERSIST, &[PMIX_PERSIST_FIRST_READ]);
    let once = find(&infos, PMIX_PERSISTENCE) == Some(&first_read);
    // Keys that start with `pmix.` are directives. The others are the entries to publish.
    let entries = infos
        .into_iter()
        .filter(|(key, _)| !key.starts_with("pmix."));
    let entries = entries.map(|(key, value)| (key.into(), value));
    match entries.collect::<Vec<_>>() {
        entries if entries.is_empty() => Err(PMIX_ERR_BAD_PARAM),
        entries => Ok(LauncherRequest::Publish { entries, once }),
    }
}

/// The text of a `PMIx_Log` call. Open MPI 5 reports its errors this way.
pub(super) fn message(entries: Vec<Info>) -> Result<Vec<u8>, PmixStatus> {
    let texts = entries
        .into_iter()
        .filter_map(|(key, value)| match (key.as_str(), value) {
            (PMIX_LOG_STDERR | PMIX_LOG_STDOUT, Value::Text(text)) => Some(text),
            _ => None,
        });
    texts
        .reduce(|all, more| [all, more].concat())
        .ok_or(PMIX_ERR_NOT_SUPPORTED)
}

pub(super) fn lookup(keys: Vec<Vec<u8>>, infos: &[Info]) -> LauncherRequest {
    let no = scalar_value(PMIX_BOOL, &[0]);
    let wait = find(infos, PMIX_WAIT).is_some_and(|value| *value != no);
    LauncherRequest::Lookup { keys, wait }
}

pub(super) fn spawn(shared: &[Info], programs: Vec<SpawnApp>) -> LauncherRequest {
    let translate = |program: SpawnApp| {
        let mut info = Vec::new();
        let directory = program.directory.filter(|directory| !directory.is_empty());
        info.extend(directory.map(|directory| (b"wdir".into(), directory)));
        for (key, value) in shared.iter().chain(&program.info) {
            if let Value::Text(text) = value
                && let Some((_, known)) = SPAWN_KEYS.iter().find(|(name, _)| name == key)
            {
                info.push((known.as_bytes().into(), text.clone()));
            }
        }
        SpawnProgram {
            count: program.count.try_into().unwrap_or(0),
            program: program.command,
            args: program.argv.into_iter().skip(1).collect(),
            info,
            env: variables(program.variables),
        }
    };
    let programs = programs.into_iter().map(translate).collect();
    LauncherRequest::Spawn(Spawn {
        programs,
        preput: Vec::new(),
    })
}

fn variables(assignments: Vec<Vec<u8>>) -> Variables {
    let variables = assignments.iter().filter_map(|text| split_assignment(text));
    variables
        .filter(|(name, _)| !PARENT_ONLY_VARIABLES.iter().any(|own| name == own))
        .collect()
}

/// What libpmix gets for `answer`. `members` are those of a group, in the order that it gave.
pub(super) fn results(
    secret: Secret,
    answer: Answer,
    members: Vec<ProcName>,
) -> (PmixStatus, CallResults) {
    let mut results = CallResults::default();
    match answer {
        Answer::NotFound => return (PMIX_ERR_NOT_FOUND, results),
        Answer::Duplicate => return (PMIX_ERR_DUPLICATE_KEY, results),
        Answer::Failed(_) => return (PMIX_ERROR, results),
        Answer::TimedOut => return (PMIX_ERR_TIMEOUT, results),
        Answer::Done | Answer::Worlds(_) => {}
        Answer::Data(data) => results.data = data.into(),
        Answer::Spawned { world, .. } => results.namespace = secret.namespace(world).name(),
        Answer::Found(entries) => {
            let found = |entry: Published| (name(entry.owner), entry.key, entry.value);
            results.found = entries.into_iter().map(found).collect();
        }
        Answer::Collective { all, .. } if members.is_empty() => results.data = all.blobs.concat(),
        Answer::Collective { all, context } => {
            let context = scalar_value(PMIX_SIZE, &(context as usize).to_ne_bytes());
            let mut add = |key: &str, value| results.infos.push((key.into(), value));
            add(PMIX_GROUP_CONTEXT_ID, context);
            add(PMIX_GROUP_MEMBERSHIP, Value::Processes(members));
            if !all.blobs.is_empty() {
                add(
                    PMIX_GROUP_ENDPT_DATA,
                    Value::Bytes(all.blobs.concat().into()),
                );
            }
            for value in all.group_info {
                add(PMIX_GROUP_INFO, value);
            }
        }
    }
    (PMIX_SUCCESS, results)
}
