//! Answers `PMIx_Query_info`: the launch's process sets, its worlds and their hosts, and what a
//! spawn may ask for.

use std::collections::{BTreeMap, HashSet};

use rankrun_pmi::{Info, Namespace, RunningWorld, Secret, Value};
use rankrun_tree::protocol::pmix::{PmixSettings, ProcessSet};

use super::binding::abi::*;
use super::binding::{CallResults, ProcName, QueryKey, scalar_value};
use super::calls::{SPAWN_KEYS, find};
use super::facts::{joined, number, text};

/// PMIx's names for the hosts of each world.
pub(super) type NodeNames = BTreeMap<Namespace, Vec<String>>;

/// The world whose hosts `query` asks for, if it does. libpmix 5.0.8 has an answer of its own to
/// `PMIx_Resolve_nodes`, but reads an uninitialised namespace for it.
pub(super) fn world_to_resolve(query: &QueryKey) -> Option<Namespace> {
    match find(&query.qualifiers, PMIX_NSPACE)? {
        Value::Text(name) if query.key == PMIX_QUERY_RESOLVE_NODE => {
            Namespace::parse(str::from_utf8(name).ok()?)
        }
        _ => None,
    }
}

/// Whether the answer needs the launcher's list of worlds.
pub(super) fn need_worlds(keys: &[QueryKey]) -> bool {
    keys.iter().any(|query| {
        matches!(
            &*query.key,
            PMIX_QUERY_NAMESPACES
                | PMIX_QUERY_NAMESPACE_INFO
                | PMIX_JOB_SIZE
                | PMIX_QUERY_RESOLVE_NODE
        )
    })
}

pub(super) fn answer(
    keys: &[QueryKey],
    settings: &PmixSettings,
    worlds: &[RunningWorld],
    nodes: &NodeNames,
) -> (PmixStatus, CallResults) {
    let infos: Vec<Info> = keys
        .iter()
        .filter_map(|query| answer_key(query, settings, worlds, nodes))
        .collect();
    let status = match infos.len() {
        0 => PMIX_ERR_NOT_FOUND,
        found if found < keys.len() => PMIX_ERR_PARTIAL_SUCCESS,
        _ => PMIX_SUCCESS,
    };
    (
        status,
        CallResults {
            infos,
            ..CallResults::default()
        },
    )
}

fn answer_key(
    query: &QueryKey,
    settings: &PmixSettings,
    worlds: &[RunningWorld],
    nodes: &NodeNames,
) -> Option<Info> {
    let (key, sets) = (&*query.key, &settings.process_sets);
    let namespace = |world: &RunningWorld| settings.secret.namespace(world.world).name();
    let is_named = |qualifier, name: &str| {
        find(&query.qualifiers, qualifier).map(|value| *value == Value::Text(name.into()))
    };
    let mut chosen = worlds
        .iter()
        .filter(|world| is_named(PMIX_NSPACE, &namespace(world)) != Some(false));
    let value = match key {
        PMIX_QUERY_NUM_PSETS => scalar_value(PMIX_SIZE, &sets.len().to_ne_bytes()),
        PMIX_QUERY_PSET_NAMES => {
            return Some(text(key, joined(sets.iter().map(|set| &set.name), ",")));
        }
        PMIX_QUERY_PSET_MEMBERSHIP => {
            let set = sets
                .iter()
                .find(|set| is_named(PMIX_PSET_NAME, &set.name) == Some(true))?;
            Value::Processes(members(set, settings.secret))
        }
        PMIX_QUERY_NAMESPACES => return Some(text(key, joined(worlds.iter().map(namespace), ","))),
        PMIX_QUERY_NAMESPACE_INFO => {
            let describe = |world: &RunningWorld| {
                let facts = vec![
                    text(PMIX_NSPACE, namespace(world)),
                    text(PMIX_CMD_LINE, &world.command),
                    number(PMIX_JOB_SIZE, PMIX_UINT32, world.size),
                ];
                (PMIX_QUERY_NAMESPACE_INFO.into(), Value::List(facts))
            };
            Value::List(chosen.map(describe).collect())
        }
        PMIX_JOB_SIZE => return Some(number(key, PMIX_UINT32, chosen.next()?.size)),
        PMIX_QUERY_RESOLVE_NODE => {
            // An empty namespace stands for all.
            let names: Vec<_> = match is_named(PMIX_NSPACE, "") {
                Some(false) => nodes.get(&world_to_resolve(query)?)?.iter().collect(),
                _ => nodes.values().flatten().collect(),
            };
            let mut seen = HashSet::new();
            let names = names.into_iter().filter(|name| seen.insert(*name));
            return Some(text(key, joined(names, ",")));
        }
        PMIX_QUERY_SPAWN_SUPPORT => {
            return Some(text(key, joined(SPAWN_KEYS.map(|(key, _)| key), ",")));
        }
        _ => return None,
    };
    Some((key.into(), value))
}

pub(super) fn members(set: &ProcessSet, secret: Secret) -> Vec<ProcName> {
    let namespace = secret.namespace(0).name();
    let ranks = set.ranks.iter().cloned().flatten();
    ranks.map(|rank| (namespace.clone(), rank)).collect()
}
