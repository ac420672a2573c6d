//! Domains of a size that the user chose: deal the ranks out to objects, then bind inside each.
//!
//! No two ranks get the same core or thread while an unused domain is left, unless the request
//! fixes the ranks for each object or binds to something larger than it maps by.

use std::{cmp::Reverse, collections::VecDeque};

use super::{deal, interleave, tally};
use crate::model::{
    Amount, BindRequest, CpuSet, DomainOrder, Error, Layout, Level, RankOrder, Rotation, Span,
    Thread, ThreadOrder,
};

/// Some threads, in logical order unless they are a domain of single threads.
type Group = Vec<Thread>;

/// A machine that shows no sockets, nodes or cores counts as having one, or one a thread. A cache
/// that is not there has no such meaning.
pub(super) fn check_levels(
    request: &BindRequest,
    layout: &Layout,
    threads: &[Thread],
) -> Result<(), Error> {
    for level in [layout.bind.level, layout.map.level] {
        if level.is_cache() && threads.iter().all(|t| t.id(level).is_none()) {
            return Err(Error::NoSuchLevel {
                origin: request.origin(),
                level,
            });
        }
    }
    Ok(())
}

/// The threads of the NUMA nodes next to a device, then the rest of their sockets, then all others.
pub(super) fn nearest_first(threads: &[Thread], near: &CpuSet) -> Vec<Thread> {
    let is_far = |object: &&[Thread]| !near.overlaps(object);
    let mut sockets: Vec<_> = Level::Socket.objects(threads).collect();
    sockets.sort_by_key(is_far);
    let mut nodes: Vec<_> = sockets
        .into_iter()
        .flat_map(|socket| Level::Numa.objects(socket))
        .collect();
    nodes.sort_by_key(is_far);
    nodes.concat()
}

pub(super) fn lay_out(layout: &Layout, threads: &[Thread], count: usize) -> Vec<CpuSet> {
    let mut bind = layout.bind;
    let available = units(threads, bind.level, layout.threads).len();
    // A domain wider than the host shrinks to fit, and the oversubscription notice reports it.
    bind.count = match bind.count as usize {
        0 => (available / count.max(1)).max(1),
        width => width.min(available),
    } as u32;
    let domains_in = |threads: &[Thread]| spans(threads, bind, layout.threads);
    let mut whole = domains_in(threads);
    if let Some(rotation) = &layout.rotation {
        rotate(&mut whole, rotation);
    }

    let mut objects = spans(threads, layout.map, ThreadOrder::Siblings);
    let mut domains: Vec<Vec<Group>> = if layout.map.level == Level::Host {
        vec![whole.clone()]
    } else if (bind.level > Level::Core || bind.count == 1 && bind.level > layout.map.level)
        && objects.len() > whole.len()
    {
        let around = |object: &Group| whole.iter().find(|domain| domain.contains(&object[0]));
        objects
            .iter()
            .map(|object| around(object).into_iter().cloned().collect())
            .collect()
    } else {
        objects.iter().map(|object| domains_in(object)).collect()
    };
    // Domains that do not fit the objects would leave cores idle while ranks double up.
    let fitting: usize = domains.iter().map(Vec::len).sum();
    if fitting == 0 || layout.ranks_per_object.is_none() && fitting < count.min(whole.len()) {
        (objects, domains) = (vec![threads.to_vec()], vec![whole]);
    }

    let room_in = |(object, domains): (&Group, &Vec<Group>)| match domains.len() {
        0 => [0, 0],
        _ if bind.level > Level::Core => room(object, bind),
        _ => domains
            .iter()
            .map(|domain| room(domain, bind))
            .fold([0, 0], |sum, room| [sum[0] + room[0], sum[1] + room[1]]),
    };
    let rooms: Vec<_> = objects.iter().zip(&domains).map(room_in).collect();
    let mut picks = match layout.ranks_per_object {
        None => deal(count, &rooms),
        Some(each) => {
            let open = (0..rooms.len())
                .filter(|&object| rooms[object][0] > 0)
                .cycle();
            let filled = open.flat_map(|object| std::iter::repeat_n(object, each.max(1) as usize));
            filled.take(count).collect()
        }
    };
    match layout.order {
        RankOrder::Round(level) => picks = rank_round(level, &picks, &objects, threads),
        // When ranks outnumber the mapped cores, sorting would put neighbours on the same core.
        RankOrder::Blocks
            if layout.map.level > Level::Core || layout.ranks_per_object.is_some() =>
        {
            picks.sort_unstable()
        }
        RankOrder::Blocks | RankOrder::Dealt => {}
    }

    let counts = tally(picks.iter().copied(), rooms.len());
    let mut chosen: Vec<_> = (domains.iter().zip(counts))
        .map(|(domains, count)| choose(layout, bind, domains, count).into_iter())
        .collect();
    let mask = |object: usize| Some(domains[object][chosen[object].next()?].iter().collect());
    picks.into_iter().filter_map(mask).collect()
}

/// Reorders `picks`, which index `objects`. Each object of `level` in turn takes the earliest
/// remaining pick that overlaps it.
fn rank_round(level: Level, picks: &[usize], objects: &[Group], threads: &[Thread]) -> Vec<usize> {
    let mut positions = vec![VecDeque::new(); objects.len()];
    for (position, &object) in picks.iter().enumerate() {
        positions[object].push_back(position);
    }
    let masks: Vec<CpuSet> = objects.iter().map(CpuSet::from_iter).collect();
    let overlapping = |unit: &[Thread]| -> Vec<usize> {
        let unit: CpuSet = unit.iter().collect();
        (0..objects.len())
            .filter(|&object| masks[object].intersects(&unit))
            .collect()
    };
    let units = units(threads, level, ThreadOrder::Siblings);
    let mut open: Vec<_> = units.into_iter().map(overlapping).collect();
    let mut ranked = Vec::with_capacity(picks.len());
    while !open.is_empty() {
        open.retain(|candidates| {
            let fronts = candidates.iter().filter_map(|&at| positions[at].front());
            let next = fronts.min().map(|&position| picks[position]);
            ranked.extend(next);
            next.and_then(|at| positions[at].pop_front()).is_some()
        });
    }
    ranked
}

/// The domains that the `count` ranks of one object take.
fn choose(layout: &Layout, bind: Span, domains: &[Group], count: usize) -> Vec<usize> {
    if layout.gaps && count <= domains.len() {
        return (0..count)
            .map(|rank| rank * domains.len() / count)
            .collect();
    }
    let rooms: Vec<_> = domains.iter().map(|domain| room(domain, bind)).collect();
    let mut picks = deal(count, &rooms);
    match layout.domains {
        _ if bind.level <= Level::Core => {}
        DomainOrder::Cyclic => {}
        DomainOrder::Blocks => picks.sort_unstable(),
        DomainOrder::Packed => {
            // Ranks beyond the number of cores stay as they were dealt.
            let cores = (0..).zip(&rooms);
            let cores = cores.flat_map(|(domain, room)| std::iter::repeat_n(domain, room[0]));
            picks
                .iter_mut()
                .zip(cores)
                .for_each(|(pick, domain)| *pick = domain);
        }
    }
    picks
}

/// The ranks that a domain holds with cores to themselves, and with threads to themselves.
fn room(domain: &[Thread], bind: Span) -> [usize; 2] {
    match bind.level {
        Level::Thread => [1, 1],
        Level::Core => [1, domain.len() / bind.count as usize],
        _ => [Level::Core.objects(domain).count(), domain.len()],
    }
}

/// Whole spans only: what is left over belongs to none.
fn spans(threads: &[Thread], span: Span, order: ThreadOrder) -> Vec<Group> {
    let units = units(threads, span.level, order);
    units
        .chunks_exact(span.count.max(1) as usize)
        .map(<[_]>::concat)
        .collect()
}

/// The objects of a level in the order in which they are handed out: fast cores first.
fn units(threads: &[Thread], level: Level, order: ThreadOrder) -> Vec<&[Thread]> {
    if level > Level::Thread {
        let mut objects: Vec<_> = level.objects(threads).collect();
        if level <= Level::L2 {
            objects.sort_by_key(|object| Reverse(object[0].speed));
        }
        return objects;
    }
    let cores = units(threads, Level::Core, order).into_iter();
    match order {
        ThreadOrder::Siblings => cores.flat_map(|core| core.chunks(1)).collect(),
        ThreadOrder::CoresFirst => interleave(cores.map(|core| core.chunks(1).collect())),
        ThreadOrder::FirstOnly => cores.map(|core| &core[..1]).collect(),
        ThreadOrder::Far => {
            let sockets = Level::Socket.objects(threads);
            interleave(sockets.map(|socket| units(socket, level, ThreadOrder::CoresFirst)))
        }
        ThreadOrder::Kernel => {
            let mut threads: Vec<_> = threads.chunks(1).collect();
            threads.sort_by_key(|thread| thread[0].cpu());
            threads
        }
    }
}

fn rotate(list: &mut Vec<Group>, rotation: &Rotation) {
    let entries = |amount, grain: usize| match amount {
        Amount::Count(count) => grain.saturating_mul(count as usize),
        Amount::Part(level, parts) => {
            let together = |entry: &&Group| entry[0].id(level) == list[0][0].id(level);
            (list.iter().filter(together).count() / parts.max(1) as usize).max(1)
        }
    };
    let grain = entries(rotation.grain, 1).max(1);
    let stride = (entries(rotation.shift, grain) / grain).max(1);
    let [before, after] =
        [rotation.preoffset, rotation.postoffset].map(|offset| entries(offset, grain) % list.len());

    list.rotate_left(before);
    let pieces: Vec<_> = list.chunks(grain).collect();
    *list = interleave(pieces.chunks(stride).map(<[_]>::to_vec)).concat();
    list.rotate_left(after);
}
