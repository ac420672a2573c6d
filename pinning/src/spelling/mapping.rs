//! Hydra and Open MPI: `--bind-to`, `--map-by`, `--rank-by` and their kin.
//!
//! Where the two order ranks differently, Open MPI's blocks win, unless the spelling is one that
//! only Hydra has.

use super::{Choice, Resolved, Setting, SpellingError, listed, rankfile, threads};
use crate::{CpuSet, Layout, Level, Place, Policy, Span, ThreadOrder, cpuset::parse_list};

pub(super) const BIND_VARIABLES: &[&str] = &[
    "HYDRA_BINDING",
    "PRTE_MCA_hwloc_default_binding_policy",
    "OMPI_MCA_hwloc_default_binding_policy",
    "OMPI_MCA_hwloc_base_binding_policy",
];
pub(super) const MAP_VARIABLES: &[&str] = &[
    "HYDRA_MAPPING",
    "PRTE_MCA_rmaps_default_mapping_policy",
    "OMPI_MCA_rmaps_default_mapping_policy",
    "OMPI_MCA_rmaps_base_mapping_policy",
];
pub(super) const CPU_SET_VARIABLES: &[&str] = &[
    "OMPI_MCA_hwloc_base_cpu_set",
    "OMPI_MCA_hwloc_base_cpu_list",
];
pub(super) const THREAD_VARIABLES: &[&str] = &["OMPI_MCA_hwloc_base_use_hwthreads_as_cpus"];
pub(super) const OVERSUBSCRIBE_VARIABLES: &[&str] = &["OMPI_MCA_rmaps_base_oversubscribe"];
pub(super) const REPORT_VARIABLES: &[&str] = &["OMPI_MCA_hwloc_base_report_bindings"];
pub(super) const VARIABLES: [&[&str]; 6] = [
    BIND_VARIABLES,
    MAP_VARIABLES,
    CPU_SET_VARIABLES,
    THREAD_VARIABLES,
    OVERSUBSCRIBE_VARIABLES,
    REPORT_VARIABLES,
];
const LEVELS: &str = "hwthread, core, l1cache, l2cache, l3cache, numa, socket";

pub(super) struct Settings {
    pub(super) bind: Option<Setting>,
    pub(super) map: Option<Setting>,
    pub(super) rank: Option<Setting>,
    pub(super) cpu_set: Option<Setting>,
    pub(super) rankfile: Option<Setting>,
    /// CPUs for each rank.
    pub(super) width: Option<Setting>,
    /// `bind` is Hydra's variable.
    pub(super) hydra: bool,
}

enum Bind {
    To(Span),
    Fixed(Policy),
}

impl Bind {
    /// Whether a number of CPUs for each rank can go with it.
    fn takes_width(&self) -> bool {
        matches!(self, Self::To(span) if span.level <= Level::Core && span.count == 1)
    }
}

#[derive(Default)]
struct Map {
    /// `None` when the ranks are not dealt out inside a host.
    by: Option<Span>,
    ranks_per_object: Option<u32>,
    width: Option<u32>,
    cpu_list: Option<String>,
    ordered: bool,
    file: Option<String>,
}

fn level(word: &str) -> Option<Level> {
    Some(match word {
        "hwthread" | "hwthreads" | "thread" | "threads" => Level::Thread,
        "core" | "cores" => Level::Core,
        "l1cache" | "l1dcache" | "l1ucache" | "l1" => Level::L1,
        "l2cache" | "l2dcache" | "l2ucache" | "l2" => Level::L2,
        "l3cache" | "l3dcache" | "l3ucache" | "l3" => Level::L3,
        "numa" | "numanode" => Level::Numa,
        "socket" | "sockets" | "package" => Level::Socket,
        "node" | "board" | "machine" => Level::Host,
        _ => return None,
    })
}

impl Settings {
    /// Parses the binding and the mapping, less what a variable says against a flag.
    fn parse(&mut self, out: &mut Resolved) -> Result<(Option<Bind>, Map), SpellingError> {
        if let Some(file) = &self.rankfile
            && let Some(variable) = self.map.take_if(|map| !map.is_flag())
        {
            variable.loses_to(file, out);
        }
        let bind = self.bind.as_ref().map(|bind| parse_bind(bind, out));
        let mut bind = bind.transpose()?;
        let mut map = self
            .map
            .as_ref()
            .map_or(Ok(Map::default()), |map| parse_map(map, out))?;
        let refuses_width = bind.as_ref().is_some_and(|bind| !bind.takes_width());

        if let Some(variable) = self.map.as_ref().filter(|map| !map.is_flag()) {
            out.across_hosts.mapping_variable = Some(variable.written.clone());
            let binds_wider = self
                .bind
                .as_ref()
                .filter(|bind| bind.is_flag() && refuses_width);
            if let Some(flag) = self.width.as_ref().or(binds_wider)
                && let Some(count) = map.width.take()
            {
                out.without_effect.push(format!(
                    "PE={count} in {} has no effect, because {} decides",
                    variable.written, flag.written
                ));
            }
        }

        let map_flag = |applies: bool| self.map.as_ref().filter(|map| applies && map.is_flag());
        let lists = self
            .rankfile
            .as_ref()
            .or(map_flag(map.file.is_some() || map.ordered));
        let widens = self.width.as_ref().or(map_flag(map.width.is_some()));
        if let Some(flag) = lists.or(widens.filter(|_| refuses_width))
            && let Some(variable) = self.bind.take_if(|bind| !bind.is_flag())
        {
            variable.loses_to(flag, out);
            (bind, self.hydra) = (None, false);
        }
        Ok((bind, map))
    }

    pub(super) fn choose(mut self, out: &mut Resolved) -> Result<Option<Choice>, SpellingError> {
        let (bind, map) = self.parse(out)?;
        let ranked_by = self
            .rank
            .as_ref()
            .map_or(Ok(None), |rank| parse_rank(rank, out))?;
        let width = self
            .width
            .as_ref()
            .map(|width| width.count(&width.value))
            .transpose()?;
        let width = map.width.or(width);

        let cpu = if out.request.count_threads {
            Level::Thread
        } else {
            Level::Core
        };
        let logical = |indices| Place::Logical {
            sockets: None,
            level: cpu,
            indices: Some(indices),
        };
        let cpu_set = self.cpu_set.as_ref().map(|set| (set, &set.value));
        let mut ordered = None;
        if let Some((setting, list)) = self.map.as_ref().zip(map.cpu_list.as_ref()).or(cpu_set) {
            let list = parse_list(list).map_err(|error| setting.error(error))?;
            if map.ordered
                || self
                    .bind
                    .as_ref()
                    .is_some_and(|bind| bind.value.contains("ordered"))
            {
                let runs = list.chunks(width.unwrap_or(1) as usize);
                let places = runs
                    .map(|run| logical(run.iter().copied().collect()))
                    .collect();
                ordered = Some(Policy::Listed { places, wrap: true });
            } else {
                out.request.cpu_set = Some(logical(list.into_iter().collect()));
            }
        }

        let rankfile = self.rankfile.as_ref().map(|file| (file, &file.value));
        let mut fixed = ordered;
        if let Some((setting, path)) = rankfile.or(self.map.as_ref().zip(map.file.as_ref())) {
            let (hosts, places) = rankfile::read(setting, path, cpu)?;
            out.across_hosts.hosts_by_rank = Some(hosts);
            fixed = Some(Policy::ByRank(places));
            match self.bind.as_ref().zip(bind.as_ref()) {
                Some((to, Bind::To(span))) if *span != cpu.into() => to.loses_to(setting, out),
                Some((to, Bind::Fixed(policy))) if *policy != Policy::Auto => {
                    out.without_effect.push(format!(
                        "the slots in {} have no effect, because {} decides",
                        setting.written, to.written
                    ));
                }
                _ => {}
            }
        }
        let bind = match (bind, fixed) {
            (Some(Bind::Fixed(policy)), _) if policy != Policy::Auto => Some(Bind::Fixed(policy)),
            (_, Some(policy)) => Some(Bind::Fixed(policy)),
            (Some(Bind::Fixed(_)), None) => None,
            (bind, None) => bind,
        };

        let settings = [
            &self.bind,
            &self.map,
            &self.rank,
            &self.width,
            &self.rankfile,
        ];
        // A flag that only spreads ranks over the hosts has no say in the binding.
        let maps_inside =
            map.by.is_some() || map.width.is_some() || map.ordered || map.file.is_some();
        let says = [true, maps_inside, ranked_by.is_some(), true, true];
        let mut binding = settings.iter().zip(says).filter(|(_, says)| *says);
        let by_flag = binding.any(|(setting, _)| setting.as_ref().is_some_and(Setting::is_flag));
        let choice = |policy| {
            Ok(Some(Choice {
                by_flag,
                ..Choice::new(policy, settings.map(Option::as_ref))
            }))
        };
        let layout = |bind: Span| Layout {
            map: map
                .by
                .or(ranked_by.filter(|&by| by < Level::Host).map(Span::from))
                .unwrap_or(Level::Host.into()),
            ranks_per_object: map.ranks_per_object,
            cyclic: ranked_by.is_some()
                || self.rank.is_none() && (self.hydra || bind.count > 1 && width.is_none()),
            ..Layout::new(bind)
        };
        let span = match (bind, width) {
            (Some(Bind::Fixed(policy)), _) => {
                let only_counts = policy == Policy::Unbound && map.ranks_per_object.is_some();
                let cause = match &self.bind {
                    Some(bind) if policy == Policy::Unbound => {
                        format!("{} leaves ranks unbound", bind.written)
                    }
                    _ => "the CPUs are listed".into(),
                };
                let written = |setting: &Option<Setting>, is_idle: bool| {
                    Some(setting.as_ref().filter(|_| is_idle)?.written.clone())
                };
                let maps_in_vain = map.by.is_some() && !only_counts;
                let idle = [
                    written(&self.map, maps_in_vain),
                    map.width
                        .filter(|_| !maps_in_vain && !map.ordered)
                        .map(|count| format!("PE={count}")),
                    written(&self.rank, ranked_by.is_some()),
                    written(&self.width, true),
                ];
                let note = |setting| format!("{setting} has no effect, because {cause}");
                out.without_effect
                    .extend(idle.into_iter().flatten().map(note));
                if !only_counts {
                    return choice(policy);
                }
                // The count of ranks for each object still needs a layout.
                Level::Host.into()
            }
            (Some(Bind::To(span)), None) => span,
            (Some(ref bind @ Bind::To(span)), Some(count)) if bind.takes_width() => {
                Span { count, ..span }
            }
            (Some(Bind::To(_)), Some(count)) => {
                let setting = Choice::new(Policy::Auto, settings.map(Option::as_ref)).origin;
                let cause =
                    format!("{count} CPUs for each rank go only with --bind-to core or hwthread");
                return Err(SpellingError { setting, cause });
            }
            (None, Some(count)) => Span { level: cpu, count },
            (None, None) => match (map.by, ranked_by) {
                (Some(span), _) => span,
                (None, Some(_)) => {
                    return choice(Policy::Split {
                        cyclic: true,
                        first_threads: false,
                    });
                }
                (None, None) => return Ok(None),
            },
        };
        choice(Policy::Layout(layout(span)))
    }
}

fn parse_bind(setting: &Setting, out: &mut Resolved) -> Result<Bind, SpellingError> {
    let value = setting.value.to_ascii_lowercase();
    if let Some(list) = value.strip_prefix("user:") {
        let set = |entry: &str| setting.set(&entry.replace('+', ","));
        let sets: Result<Vec<CpuSet>, _> = list.trim_end_matches(',').split(',').map(set).collect();
        return Ok(Bind::Fixed(listed(sets?, false)));
    }
    let mut words = value.split([':', ',']);
    let mut bind = match words.next().unwrap_or_default() {
        "none" => Bind::Fixed(Policy::Unbound),
        "rr" => Bind::Fixed(Policy::Layout(threads(1, ThreadOrder::Kernel))),
        "" | "cpu-list" | "cpulist" => Bind::Fixed(Policy::Auto),
        word => {
            let unknown = || setting.expected(word, &format!("none, {LEVELS}, rr, user:0+1,2+3"));
            Bind::To(level(word).ok_or_else(unknown)?.into())
        }
    };
    for word in words {
        match (word, &mut bind) {
            ("overload-allowed" | "overload", _) => out.request.oversubscribe = true,
            ("report", _) => out.request.describe = true,
            ("if-supported" | "ordered", _) => {}
            ("no-overload", _) => never_refused(word, out),
            (_, Bind::To(span)) => span.count = setting.count(word)?,
            _ => return Err(setting.expected(word, "overload-allowed, if-supported, report")),
        }
    }
    Ok(bind)
}

fn never_refused(word: &str, out: &mut Resolved) {
    out.without_effect.push(format!(
        ":{word} has no effect, because too many ranks are never refused"
    ));
}

fn parse_map(setting: &Setting, out: &mut Resolved) -> Result<Map, SpellingError> {
    let mut map = Map::default();
    // Open MPI 4 puts commas between modifiers. A list of CPUs has commas of its own.
    let mut words = Vec::new();
    for part in setting.value.split(':') {
        let lower = part.to_ascii_lowercase();
        match part.split_once('=') {
            Some((_, path)) if lower.starts_with("file=") => map.file = Some(path.into()),
            Some((_, list)) if lower.starts_with("pe-list=") => map.cpu_list = Some(list.into()),
            _ => words.extend(lower.split(',').map(String::from)),
        }
    }
    let mut words = words.iter().map(String::as_str).peekable();
    let unknown =
        |word: &str| setting.expected(word, &format!("slot, node, {LEVELS}, ppr:K:OBJECT"));
    match words
        .next_if(|_| !setting.value.to_ascii_lowercase().starts_with("pe"))
        .unwrap_or_default()
    {
        "" | "slot" | "seq" | "none" => {}
        "rankfile" if map.file.is_some() => {}
        "node" => out.across_hosts.cyclic = true,
        "ppr" => {
            let count = setting.count(words.next().unwrap_or_default())?;
            let word = words.next().unwrap_or_default();
            match level(word).ok_or_else(|| setting.expected(word, &format!("node, {LEVELS}")))? {
                Level::Host => out.across_hosts.ranks_per_host = Some(count),
                level => {
                    (map.by, map.ranks_per_object) = (Some(level.into()), Some(count));
                    out.across_hosts.host_decides = true;
                }
            }
        }
        word => {
            let level = level(word).ok_or_else(|| unknown(word))?;
            let count = words.next_if(|word| word.starts_with(|c: char| c.is_ascii_digit()));
            let count = count.map_or(Ok(1), |count| setting.count(count))?;
            map.by = (level < Level::Host).then_some(Span { level, count });
        }
    }
    for word in words {
        match word.split_once('=').unwrap_or((word, "")) {
            ("pe", count) => map.width = Some(setting.count(count)?),
            ("span", "") => out.across_hosts.cyclic = true,
            ("nolocal", "") => out.across_hosts.skip_this_host = true,
            ("oversubscribe", "") => out.request.oversubscribe = true,
            ("nooversubscribe", "") => never_refused(word, out),
            ("hwtcpus", "") => out.request.count_threads = true,
            ("corecpus", "") => out.request.count_threads = false,
            ("ordered", "") => map.ordered = true,
            _ => {
                let forms =
                    "PE=K, PE-LIST=CPUS, ORDERED, SPAN, NOLOCAL, OVERSUBSCRIBE, HWTCPUS, CORECPUS";
                return Err(setting.expected(word, forms));
            }
        }
    }
    Ok(map)
}

/// The objects that neighbouring ranks go round, if they do. `Host` stands for those mapped by.
fn parse_rank(setting: &Setting, out: &mut Resolved) -> Result<Option<Level>, SpellingError> {
    let value = setting.value.to_ascii_lowercase();
    let word = value.strip_suffix(":span").unwrap_or(&value);
    if word == "slot" || word == "fill" || word.ends_with(":fill") {
        return Ok(None);
    }
    match level(word) {
        Some(Level::Host) => out.across_hosts.cyclic = true,
        Some(Level::Thread | Level::Core) => {}
        Some(level) => return Ok(Some(level)),
        None if word == "span" => return Ok(Some(Level::Host)),
        None => return Err(setting.expected(word, &format!("slot, node, fill, span, {LEVELS}"))),
    }
    Ok(None)
}
