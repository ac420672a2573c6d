//! The default: near-equal consecutive domains that cover the usable cores, one a rank.
//!
//! No domain has fewer cores than the cores divided by the ranks, so a program that sizes its
//! threads by that quotient always fits. Within that rule, no domain crosses a socket or NUMA node.

use super::{deal, interleave, tally};
use crate::model::{CpuSet, Level, Thread};

/// `count` is at most the number of threads.
pub(super) fn split(threads: &[Thread], count: usize) -> Vec<CpuSet> {
    domains(threads, count)
        .into_iter()
        .map(CpuSet::from_iter)
        .collect()
}

/// As [`split`], with the two variations of [`Policy::Split`](crate::Policy::Split).
pub(super) fn varied(
    all: &[Thread],
    count: usize,
    cyclic: bool,
    first_threads: bool,
) -> Vec<CpuSet> {
    let firsts: Vec<Thread> = Level::Core.objects(all).map(|core| core[0]).collect();
    let threads = if first_threads && count <= firsts.len() {
        &firsts
    } else {
        all
    };
    let mut domains = domains(threads, count);
    if cyclic {
        let sockets = domains.chunk_by(|a, b| a[0].id(Level::Socket) == b[0].id(Level::Socket));
        domains = interleave(sockets.map(<[_]>::to_vec));
    }
    domains.into_iter().map(CpuSet::from_iter).collect()
}

/// Splits each region among the ranks that it is given for. `None` if regions overlap, or one has
/// fewer usable cores than ranks.
pub(super) fn within_regions(threads: &[Thread], regions: &[&CpuSet]) -> Option<Vec<CpuSet>> {
    let mut masks = vec![CpuSet::default(); regions.len()];
    for (rank, &region) in regions.iter().enumerate() {
        if !masks[rank].is_empty() {
            continue;
        }
        let members: Vec<usize> = (0..regions.len())
            .filter(|&other| regions[other] == region)
            .collect();
        let here = region.select(threads);
        let overlaps = regions
            .iter()
            .any(|&other| other != region && other.intersects(region));
        if overlaps || cores(&here) < members.len() {
            return None;
        }
        for (&member, mask) in members.iter().zip(split(&here, members.len())) {
            masks[member] = mask;
        }
    }
    Some(masks)
}

fn cores(threads: &[Thread]) -> usize {
    Level::Core.objects(threads).count()
}

fn domains(threads: &[Thread], count: usize) -> Vec<&[Thread]> {
    // Some machines have several NUMA nodes in a socket, and some have it the other way round.
    let mut borders = [Level::Socket, Level::Numa];
    borders.sort_by_cached_key(|level| level.objects(threads).count());
    match cores(threads).checked_div(count) {
        None => Vec::new(),
        Some(0) => parts_of_cores(threads, count, borders),
        Some(least) => whole_cores(threads, count, least, &borders),
    }
}

fn whole_cores<'a>(
    threads: &'a [Thread],
    count: usize,
    least: usize,
    borders: &[Level],
) -> Vec<&'a [Thread]> {
    let Some((border, inner)) = borders.split_first() else {
        return cut(threads, Level::Core, count);
    };
    let objects: Vec<&[Thread]> = border.objects(threads).collect();
    let sizes: Vec<usize> = objects.iter().map(|object| cores(object)).collect();
    let mut counts = vec![1; objects.len()];
    for _ in objects.len()..count {
        // The next rank goes where it leaves the most cores to each.
        let roomier = |a: usize, b: usize| sizes[b] * (counts[a] + 1) > sizes[a] * (counts[b] + 1);
        let best = (1..sizes.len()).fold(0, |a, b| if roomier(a, b) { b } else { a });
        counts[best] += 1;
    }
    if count < objects.len() || sizes.iter().zip(&counts).any(|(size, n)| size / n < least) {
        return whole_cores(threads, count, least, inner);
    }
    let each = objects.into_iter().zip(counts);
    each.flat_map(|(object, count)| whole_cores(object, count, least, inner))
        .collect()
}

/// More ranks than cores: every core gets one, and the rest go round the sockets and nodes.
fn parts_of_cores(threads: &[Thread], count: usize, borders: [Level; 2]) -> Vec<&[Thread]> {
    let cores: Vec<&[Thread]> = Level::Core.objects(threads).collect();
    let same = |level| {
        let cores = &cores;
        move |&a: &usize, &b: &usize| cores[a][0].id(level) == cores[b][0].id(level)
    };
    let indices: Vec<usize> = (0..cores.len()).collect();
    let inner = |outer: &[usize]| interleave(outer.chunk_by(same(borders[1])).map(<[_]>::to_vec));
    let order = interleave(indices.chunk_by(same(borders[0])).map(inner));
    let room: Vec<_> = order.iter().map(|&core| [cores[core].len(); 2]).collect();
    let counts = tally(
        deal(count, &room).into_iter().map(|pick| order[pick]),
        cores.len(),
    );
    cores
        .iter()
        .zip(counts)
        .flat_map(|(core, count)| cut(core, Level::Thread, count))
        .collect()
}

/// Cuts threads into `count` runs of whole objects, whose numbers differ by at most one.
fn cut(mut threads: &[Thread], level: Level, count: usize) -> Vec<&[Thread]> {
    let objects = level.objects(threads).count();
    let run = |index| {
        let length = objects / count + usize::from(index < objects % count);
        let run;
        (run, threads) =
            threads.split_at(level.objects(threads).take(length).map(<[_]>::len).sum());
        run
    };
    (0..count).map(run).collect()
}
