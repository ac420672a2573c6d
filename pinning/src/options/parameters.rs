//! The MCA parameters of Open MPI, and Hydra's variables, that stand for mapping and binding flags.
//!
//! Each is read as a [`Setting`] whose value is that of the flag. Every name is looked up, also
//! where a flag decides, so that a caller can tell which parameters were never read.

use std::cmp::Reverse;

use super::mapping::MappingSettings;
use super::{BindOptionsError, Context, Resolved, Setting, intel::switch};
use crate::model::{Level, Memory, Span};

/// Applies to `out` the parameters that stand alone, and returns those that a flag can override.
pub(super) fn read(
    context: &dyn Context,
    out: &mut Resolved,
) -> Result<MappingSettings, BindOptionsError> {
    let get = |name: &str| Setting::look_up(&format!("OMPI_MCA_{name}"), context);
    // Open MPI's counts are 0 where they are not set.
    let count = |name| get(name).filter(|count| count.value != "0");
    let if_on = |name| {
        let setting = get(name);
        let is_on = setting.as_ref().map_or(Ok(false), switch)?;
        Ok(setting.filter(|_| is_on))
    };
    let is_on = |name| Ok(if_on(name)?.is_some());
    // `{}` in `form` stands for the parameter's own value.
    let meaning = |setting: Option<Setting>, form: &str| {
        setting.map(|setting| Setting {
            value: form.replace("{}", &setting.value),
            ..setting
        })
    };

    out.request.count_threads = is_on("hwloc_base_use_hwthreads_as_cpus")?;
    out.request.oversubscribe = is_on("rmaps_base_oversubscribe")?;
    out.request.describe = is_on("hwloc_base_report_bindings")?;
    out.across_hosts.skip_this_host = is_on("rmaps_base_no_schedule_local")?;
    if let Some(policy) = get("hwloc_base_mem_alloc_policy") {
        out.request.memory = memory(&policy)?;
    }
    if let Some(slots) = get("orte_set_default_slots") {
        out.request.default_slots = default_slots(&slots)?;
    }
    let per_host = [
        count("rmaps_base_n_pernode"),
        meaning(if_on("rmaps_base_pernode")?, "1"),
    ];
    if let Some(ranks) = strongest(per_host, out) {
        out.across_hosts.ranks_per_host = Some(ranks.count(&ranks.value)?);
        ranks.sets_count(&mut out.across_hosts);
    }

    let binds = [
        get("hwloc_base_binding_policy"),
        meaning(if_on("hwloc_base_bind_to_core")?, "core"),
        meaning(if_on("hwloc_base_bind_to_socket")?, "socket"),
    ];
    let maps = [
        meaning(get("rmaps_base_pattern"), "ppr:{}"),
        meaning(count("rmaps_base_n_persocket"), "ppr:{}:socket"),
        get("rmaps_base_mapping_policy"),
        meaning(if_on("rmaps_base_bycore")?, "core"),
        meaning(if_on("rmaps_base_bynode")?, "node"),
        meaning(if_on("rmaps_base_byslot")?, "slot"),
    ];
    let [hydra_bind, hydra_map] =
        ["HYDRA_BINDING", "HYDRA_MAPPING"].map(|name| Setting::look_up(name, context));
    Ok(MappingSettings {
        bind: strongest([hydra_bind].into_iter().chain(binds), out),
        map: strongest([hydra_map].into_iter().chain(maps), out),
        rank: get("rmaps_base_ranking_policy"),
        cpu_set: get("hwloc_base_cpu_list"),
        width: count("rmaps_base_cpus_per_proc"),
        rankfile: get("rmaps_rank_file_path"),
        physical_slots: is_on("rmaps_rank_file_physical")?,
        device: get("rmaps_dist_device"),
        ..MappingSettings::default()
    })
}

/// The first of those from the strongest source. Others that say something else get a notice.
fn strongest(
    settings: impl IntoIterator<Item = Option<Setting>>,
    out: &mut Resolved,
) -> Option<Setting> {
    let settings: Vec<_> = settings.into_iter().flatten().collect();
    let winner = settings.iter().min_by_key(|it| Reverse(it.source))?;
    let losers = settings
        .iter()
        .filter(|other| !other.value.eq_ignore_ascii_case(&winner.value));
    losers.for_each(|loser| loser.loses_to(winner, out));
    Some(winner.clone())
}

fn memory(setting: &Setting) -> Result<Option<Memory>, BindOptionsError> {
    match setting.value.to_ascii_lowercase().as_str() {
        "none" | "0" => Ok(None),
        "local_only" | "1" => Ok(Some(Memory::Local)),
        word => Err(setting.expected(word, "none, local_only")),
    }
}

fn default_slots(setting: &Setting) -> Result<Option<Span>, BindOptionsError> {
    let value = setting.value.to_ascii_lowercase();
    Ok(Some(match value.strip_suffix('s').unwrap_or(&value) {
        "core" => return Ok(None),
        "hwthread" => Level::Thread.into(),
        "numa" => Level::Numa.into(),
        "socket" | "package" => Level::Socket.into(),
        "none" => Level::Host.into(),
        _ if value.starts_with(|c: char| c.is_ascii_digit()) => Span {
            level: Level::Host,
            count: setting.count(&value)?,
        },
        _ => return Err(setting.expected(&value, "a number, cores, hwthreads, numas, sockets")),
    }))
}
