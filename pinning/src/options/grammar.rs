//! Parses the values of `--bind-to`, `--map-by` and `--rank-by`, for Hydra and Open MPI alike.

use super::peers::Ranking;
use super::{BindOptionsError, RankBy, Resolved, Setting, listed, threads};
use crate::model::{CpuSet, Level, Policy, Span, ThreadOrder};

const LEVELS: &str = "hwthread, core, l1cache, l2cache, l3cache, numa, socket";
const MODIFIERS: &str =
    "PE=K, PE-LIST=CPUS, ORDERED, SPAN, NOLOCAL, OVERSUBSCRIBE, NOOVERSUBSCRIBE, HWTCPUS, CORECPUS";

pub(super) enum Bind {
    To(Span),
    Fixed(Policy),
}

impl Bind {
    /// Whether a number of CPUs for each rank can go with it.
    pub(super) fn takes_width(&self) -> bool {
        matches!(self, Self::To(span) if span.level <= Level::Core && span.count == 1)
    }
}

#[derive(Default)]
pub(super) struct Map {
    /// `None` when the ranks are not dealt out inside a host.
    pub(super) by: Option<Span>,
    pub(super) ranks_per_object: Option<u32>,
    pub(super) width: Option<u32>,
    pub(super) cpu_list: Option<String>,
    pub(super) ordered: bool,
    pub(super) spans_hosts: bool,
    /// `dist`: the NUMA nodes nearest to a device come first.
    pub(super) by_distance: bool,
    pub(super) device: Option<String>,
    pub(super) file: Option<String>,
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

pub(super) fn parse_bind(setting: &Setting, out: &mut Resolved) -> Result<Bind, BindOptionsError> {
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

pub(super) fn parse_map(setting: &Setting, out: &mut Resolved) -> Result<Map, BindOptionsError> {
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
    let unknown = |word: &str| {
        setting.expected(
            word,
            &format!("slot, node, seq, dist, {LEVELS}, ppr:K:OBJECT"),
        )
    };
    match words
        .next_if(|_| !setting.value.to_ascii_lowercase().starts_with("pe"))
        .unwrap_or_default()
    {
        "" | "slot" | "none" => {}
        "seq" => {
            out.across_hosts.sequential = true;
            out.across_hosts.host_file = map.file.take().map(Into::into);
        }
        "dist" => {
            let is_modifier = |word: &str| {
                word.starts_with("pe=")
                    || MODIFIERS
                        .to_ascii_lowercase()
                        .split(", ")
                        .any(|it| it == word)
            };
            let device = words.next_if(|word| !is_modifier(word));
            map.device = device.map(|word| word.trim_start_matches("device=").into());
            map.by_distance = true;
        }
        "rankfile" if map.file.is_some() => {}
        "node" => out.across_hosts.cyclic = true,
        "ppr" => {
            let count = setting.count(words.next().unwrap_or_default())?;
            let word = words.next().unwrap_or_default();
            out.across_hosts.ranks_per_host = None;
            setting.sets_count(&mut out.across_hosts);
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
            ("span", "") => (map.spans_hosts, out.across_hosts.cyclic) = (true, true),
            ("inherit", "") => {}
            ("noinherit", "") => (out.without_effect)
                .push(":noinherit has no effect; spawned ranks get their parent's binding".into()),
            ("nolocal", "") => out.across_hosts.skip_this_host = true,
            ("oversubscribe", "") => out.request.oversubscribe = true,
            ("nooversubscribe", "") => never_refused(word, out),
            ("hwtcpus", "") => out.request.count_threads = true,
            ("corecpus", "") => out.request.count_threads = false,
            ("ordered", "") => map.ordered = true,
            _ => return Err(setting.expected(word, MODIFIERS)),
        }
    }
    Ok(map)
}

pub(super) fn parse_rank(
    setting: &Setting,
    out: &mut Resolved,
) -> Result<Ranking, BindOptionsError> {
    let value = setting.value.to_ascii_lowercase();
    let (word, modifier) = value.split_once(':').unwrap_or((&value, ""));
    let (ranking, across) = match (word, level(word), modifier) {
        (.., other) if !["", "span", "fill"].contains(&other) => {
            return Err(setting.expected(other, "SPAN, FILL"));
        }
        ("slot", ..) => (Ranking::Slot, Some(RankBy::Slot)),
        ("span", ..) => (Ranking::Span, None),
        (_, Some(Level::Host), _) => (Ranking::Slot, Some(RankBy::Node)),
        ("fill", ..) | (_, Some(_), "fill") => (Ranking::Fill, Some(RankBy::Slot)),
        (_, Some(level), "span") => (Ranking::Round(level), None),
        (_, Some(level), _) => (Ranking::Round(level), Some(RankBy::Slot)),
        _ => return Err(setting.expected(word, &format!("slot, node, fill, span, {LEVELS}"))),
    };
    out.across_hosts.rank_by = across;
    Ok(ranking)
}
