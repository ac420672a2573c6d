//! What `--dry-run` and `-print-rank-map` print.

use std::fmt::Write as _;
use std::io::{self, Write};

use rankrun::cli::Format;
use rankrun::pinning::RankPlan;
use rankrun::placement::{PlacedRank, Placement};
use rankrun::{Job, Plan};
use serde::Serialize;

use crate::binding_map;

/// A line such as `(a:0,2)` for each host that has ranks, as Intel MPI prints.
pub(crate) fn rank_map(placement: &Placement) -> String {
    let mut map = String::new();
    for (host, ranks) in placement.hosts.iter().zip(placement.ranks_of_hosts()) {
        if !ranks.is_empty() {
            let ranks: Vec<String> = ranks.iter().map(u32::to_string).collect();
            // Writing to a string cannot fail.
            let _ = writeln!(map, "({}:{})", host.name, ranks.join(","));
        }
    }
    map
}

pub(crate) fn dry_run(
    out: &mut impl Write,
    job: &Job,
    plan: &Plan,
    format: Format,
) -> io::Result<()> {
    match format {
        Format::Text => {
            let ranks = plan.placement.ranks_of_hosts();
            table(out, job, &plan.placement, &ranks)?;
            let colour = binding_map::has_colour(&io::stdout());
            let hosts = plan
                .host_plans()
                .map(|(index, name, plan)| (name, &ranks[index][..], plan));
            let map = binding_map::draw_hosts(job.pinning_request(), hosts, colour);
            write!(out, "{}{map}", if map.is_empty() { "" } else { "\n" })?;
            write_unknown_hosts(out, plan)
        }
        Format::Json => json(out, job, plan),
    }
}

/// A row for each program on each host.
fn table(
    out: &mut impl Write,
    job: &Job,
    placement: &Placement,
    ranks: &[Vec<u32>],
) -> io::Result<()> {
    let mut rows = vec![["host", "count", "ranks", "program"].map(String::from)];
    // Each program's ranks are consecutive, so the ends of those ranges map a rank to its program.
    let parts = placement.runs.chunk_by(|a, b| a.part == b.part);
    let ends = parts.scan(0, |end, runs| {
        *end += runs.iter().map(|run| run.count).sum::<u32>();
        Some((*end, runs[0].part))
    });
    let ends: Vec<_> = ends.collect();
    let part = |rank: u32| ends[ends.partition_point(|&(end, _)| end <= rank)].1;
    for (host, ranks) in placement.hosts.iter().zip(ranks) {
        for ranks in ranks.chunk_by(|&a, &b| part(a) == part(b)) {
            let program = job.programs()[part(ranks[0]) as usize].name();
            rows.push([
                host.name.clone(),
                ranks.len().to_string(),
                format_ranks(ranks),
                program.display().to_string(),
            ]);
        }
    }
    // Not `tabwriter`: it cannot right-align one column, or cap a width so that one long list of
    // ranks does not pad every row.
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].len())
            .max()
            .unwrap_or(0)
            .min(60)
    };
    let (hosts, counts, ranges) = (width(0), width(1), width(2));
    for [host, count, ranks, program] in &rows {
        writeln!(
            out,
            "{host:hosts$}  {count:>counts$}  {ranks:ranges$}  {program}"
        )?;
    }
    Ok(())
}

/// Says for which hosts the plan is incomplete, and why.
fn write_unknown_hosts(out: &mut impl Write, plan: &Plan) -> io::Result<()> {
    let hosts = plan
        .placement
        .hosts
        .iter()
        .zip(plan.placement.ranks_by_host())
        .zip(&plan.hosts);
    let unknown = hosts.filter(|((_, ranks), plan)| *ranks > 0 && plan.is_none());
    let names = rankrun::hosts::fold(unknown.map(|((host, _), _)| &host.name));
    if !names.is_empty() {
        writeln!(
            out,
            "\nThe CPUs of {names} are not known; where a count depends on them, this host's are used."
        )?;
    }
    plan.unanswered
        .iter()
        .try_for_each(|failure| writeln!(out, "{failure}"))
}

/// Formats ascending numbers as `0-3,8`, or as `0,4,...,96` if they are many and evenly spaced.
pub(crate) fn format_ranks(numbers: &[u32]) -> String {
    if let &[first, second, _, _, .., last] = numbers
        && second - first > 1
        && numbers
            .windows(2)
            .all(|pair| pair[1] - pair[0] == second - first)
    {
        return format!("{first},{second},...,{last}");
    }
    let ranges = numbers
        .chunk_by(|a, b| a + 1 == *b)
        .map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
    ranges.collect::<Vec<_>>().join(",")
}

/// The fields of `--dry-run --json`. Outside scripts rely on them.
#[derive(Serialize)]
struct PlannedRank<'a> {
    rank: u32,
    host: &'a str,
    /// `None` if the rank is not bound, or if its host was not asked.
    cpus: Option<Vec<u32>>,
    gpus: Vec<serde_json::Value>,
    local_rank: usize,
    /// The position of its program on the command line.
    app: u32,
    program: &'a str,
}

/// The setting that decides the CPUs or, if programs differ, that of each with ` : ` between them.
fn binding_origin(job: &Job) -> Option<String> {
    let requests = job.programs().iter().map(|it| it.pinning_request());
    let requests = requests.map(|own| own.unwrap_or(job.pinning_request()));
    let origins = Vec::from_iter(requests.map(|request| request.origin.as_deref()));
    if origins.iter().all(|origin| *origin == origins[0]) {
        return origins[0].map(String::from);
    }
    Some(Vec::from_iter(origins.iter().map(|it| it.unwrap_or("default"))).join(" : "))
}

/// One rank a line, so that a large job is never held in memory.
fn json(out: &mut impl Write, job: &Job, plan: &Plan) -> io::Result<()> {
    let programs: Vec<_> = job
        .programs()
        .iter()
        .map(|program| program.name().to_string_lossy())
        .collect();
    let mut seen = vec![0; plan.placement.hosts.len()];
    let unknown = RankPlan::default();
    write!(out, "{{\"ranks\": [")?;
    for PlacedRank { rank, host, part } in plan.placement.ranks() {
        let host = host as usize;
        let local_rank = seen[host];
        seen[host] += 1;
        let host_plan = plan.hosts.get(host).and_then(Option::as_deref);
        let own = host_plan
            .and_then(|plan| plan.ranks.get(local_rank))
            .unwrap_or(&unknown);
        // A GPU is an index, or else a UUID.
        let gpu = |name: &String| {
            name.parse::<u32>()
                .map_or_else(|_| name.as_str().into(), Into::into)
        };
        let record = PlannedRank {
            rank,
            host: &plan.placement.hosts[host].name,
            cpus: own
                .cpus
                .as_ref()
                .filter(|_| own.pinned)
                .map(|cpus| cpus.iter().collect()),
            gpus: own.gpus.iter().map(gpu).collect(),
            local_rank,
            app: part,
            program: &programs[part as usize],
        };
        write!(out, "{}\n  ", if rank == 0 { "" } else { "," })?;
        serde_json::to_writer(&mut *out, &record)?;
    }
    let unanswered: Vec<String> = plan.unanswered.iter().map(ToString::to_string).collect();
    writeln!(
        out,
        "\n], \"binding\": {}, \"unanswered\": {}}}",
        serde_json::to_string(&binding_origin(job))?,
        serde_json::to_string(&unanswered)?
    )
}
