//! Draws how hosts bind their ranks, for `--dry-run` and `--report-bindings`.
//!
//! Hosts with the same layout and bindings are drawn once, with local ranks. A cell is one core.

use std::collections::HashMap;
use std::io::IsTerminal;

use rankrun::hosts;
use rankrun::pinning::{
    BindRequest, CpuSet, HostBindings, HostPlan, Level, MemoryMode, RankPlan, Thread, Unbound,
};

/// The columns that the cells of one line may take.
const WIDTH: usize = 80;
/// The ANSI colours that ranks take in turn.
const COLOURS: [u8; 5] = [32, 36, 33, 35, 34];

/// What is on a core.
enum Cell {
    Forbidden,
    Free,
    /// Local ranks.
    Ranks(Vec<usize>),
}

pub(crate) fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// The binding map of each group of equal hosts, with a blank line between two maps.
pub(crate) fn draw(request: &BindRequest, bindings: &[HostBindings], colour: bool) -> String {
    let hosts = bindings
        .iter()
        .map(|it| (&it.host[..], &it.ranks[..], &it.plan));
    draw_hosts(request, hosts, colour)
}

/// A host's name, its ranks and its plan.
type BoundHost<'a> = (&'a str, &'a [u32], &'a HostPlan);

/// As [`draw`], for hosts that may share their plans.
pub(crate) fn draw_hosts<'a>(
    request: &BindRequest,
    hosts: impl Iterator<Item = BoundHost<'a>>,
    colour: bool,
) -> String {
    let mut groups: Vec<Vec<BoundHost>> = Vec::new();
    let (mut by_address, mut by_layout) = (HashMap::new(), HashMap::new());
    for host @ (_, ranks, plan) in hosts {
        let position = *by_address
            .entry(std::ptr::from_ref(plan))
            .or_insert_with(|| {
                let layout = (
                    ranks.len(),
                    binding_source(request, plan),
                    body(plan, &|local| local, false),
                );
                *by_layout.entry(layout).or_insert(groups.len())
            });
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(host);
    }
    let map = |group: &Vec<BoundHost>| {
        let (_, ranks, plan) = group[0];
        let names = hosts::fold(group.iter().map(|(name, ..)| name));
        let is_folded = group.len() > 1;
        let plural = if ranks.len() == 1 { "" } else { "s" };
        let each = if is_folded {
            " each, shown by local rank"
        } else {
            ""
        };
        let number = |local: usize| {
            if is_folded {
                local
            } else {
                ranks[local] as usize
            }
        };
        let (source, body) = (binding_source(request, plan), body(plan, &number, colour));
        format!(
            "{names}: {} rank{plural}{each}; {source}\n{body}",
            ranks.len()
        )
    };
    groups.iter().map(map).collect::<Vec<_>>().join("\n")
}

/// Names the flag, variable or default that chose the binding.
fn binding_source(request: &BindRequest, plan: &HostPlan) -> String {
    let origin = plan.origin.as_deref().unwrap_or("default");
    let why = match plan.unbound {
        None => {
            let lacks_device =
                (plan.machine.as_ref()).is_some_and(|(it, _)| it.near_device.is_none());
            return match request.near_device.as_ref().filter(|_| lacks_device) {
                Some(device) if device == "auto" => {
                    format!("bound by {origin}, by slot for lack of an OpenFabrics device")
                }
                Some(device) => {
                    format!("bound by {origin}, by slot for lack of the device '{device}'")
                }
                None => format!("bound by {origin}"),
            };
        }
        Some(Unbound::Asked) => return format!("not bound, by {origin}"),
        Some(Unbound::OnlyRank) => "a host's only rank",
        Some(Unbound::TooManyRanks) => "more ranks than CPUs",
        Some(Unbound::Workstation) => "one NUMA node, no scheduler and no host list",
    };
    format!("not bound, by {origin} with {why}")
}

fn body(plan: &HostPlan, number: &dyn Fn(usize) -> usize, colour: bool) -> String {
    let mut lines = Vec::new();
    if let Some((machine, usable)) = &plan.machine {
        lines = grid(plan, &machine.threads, usable, number, colour);
    }
    let settings: Vec<(usize, String)> = plan.ranks.iter().map(settings).enumerate().collect();
    for run in settings
        .chunk_by(|a, b| a.1 == b.1)
        .filter(|run| !run[0].1.is_empty())
    {
        let ranks: Vec<u32> = run.iter().map(|&(local, _)| number(local) as u32).collect();
        let plural = if ranks.len() == 1 { "" } else { "s" };
        lines.push(format!(
            "rank{plural} {}: {}",
            crate::preview::format_ranks(&ranks),
            run[0].1
        ));
    }
    lines.iter().map(|line| format!("  {line}\n")).collect()
}

/// Some lines for each NUMA node of each socket, and a key to the marks that they use.
fn grid(
    plan: &HostPlan,
    threads: &[Thread],
    usable: &CpuSet,
    number: &dyn Fn(usize) -> usize,
    colour: bool,
) -> Vec<String> {
    let cell = |core: &[Thread]| {
        let cpus: CpuSet = core.iter().collect();
        let is_here = |rank: &RankPlan| {
            rank.pinned && rank.cpus.as_ref().is_some_and(|own| own.intersects(&cpus))
        };
        match (0..plan.ranks.len())
            .filter(|&local| is_here(&plan.ranks[local]))
            .collect::<Vec<_>>()
        {
            _ if !cpus.intersects(usable) => Cell::Forbidden,
            ranks if ranks.is_empty() => Cell::Free,
            ranks => Cell::Ranks(ranks),
        }
    };
    let label = |cell: &Cell| match cell {
        Cell::Forbidden => "x".into(),
        Cell::Free => ".".into(),
        Cell::Ranks(ranks) => match ranks[..] {
            [first, second] => format!("{}/{}", number(first), number(second)),
            _ => format!(
                "{}{}",
                number(ranks[0]),
                if ranks.len() > 1 { "+" } else { "" }
            ),
        },
    };

    let mut rows = Vec::new();
    for (index, socket) in Level::Socket.objects(threads).enumerate() {
        for node in Level::Numa.objects(socket) {
            let numa = node[0]
                .id(Level::Numa)
                .map(|id| format!(" numa {id}"))
                .unwrap_or_default();
            let cells: Vec<Cell> = Level::Core.objects(node).map(cell).collect();
            rows.push((format!("socket {index}{numa}"), cells));
        }
    }
    let labels: Vec<String> = rows
        .iter()
        .flat_map(|(_, cells)| cells)
        .map(label)
        .collect();
    let cell_width = labels.iter().map(String::len).max().unwrap_or(1);
    let title_width = rows.iter().map(|(title, _)| title.len()).max().unwrap_or(0);
    let paint = |cell: &Cell| {
        let text = format!("{:>cell_width$}", label(cell));
        let code = match cell {
            Cell::Forbidden => 31,
            Cell::Free => 2,
            Cell::Ranks(ranks) => COLOURS[ranks[0] % COLOURS.len()],
        };
        if colour {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text
        }
    };

    let mut lines = Vec::new();
    let per_line = 1 << (WIDTH / (cell_width + 1)).max(1).ilog2();
    for (title, cells) in &rows {
        for (index, cells) in cells.chunks(per_line).enumerate() {
            let title = if index == 0 { title } else { "" };
            let cells: Vec<String> = cells.iter().map(paint).collect();
            lines.push(format!("{title:title_width$}  [{}]", cells.join(" ")));
        }
    }
    let marks = [
        ('.', ". no rank bound"),
        ('x', "x forbidden"),
        ('+', "+ and other ranks"),
    ];
    let used = marks
        .iter()
        .filter(|(mark, _)| labels.iter().any(|label| label.contains(*mark)));
    let key: String = used.map(|(_, meaning)| format!(", {meaning}")).collect();
    lines.push(format!("(one cell a core{key})"));
    lines
}

fn settings(rank: &RankPlan) -> String {
    let named = |noun: &str, count: usize, list: String| {
        format!("{noun}{} {list}", if count == 1 { "" } else { "s" })
    };
    let cpus = (rank.cpus.as_ref()).map(|cpus| named("CPU", cpus.len(), cpus.to_string()));
    let memory = rank.memory.as_ref().map(|memory| {
        let nodes = named("node", memory.nodes.len(), memory.nodes.to_string());
        match memory.mode {
            MemoryMode::Bind => format!("memory on {nodes}"),
            MemoryMode::Interleave => format!("memory interleaved over {nodes}"),
            MemoryMode::Local => "memory by first touch".into(),
        }
    });
    let gpus = (!rank.gpus.is_empty()).then(|| named("GPU", rank.gpus.len(), rank.gpus.join(",")));
    [cpus, memory, gpus]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("; ")
}
