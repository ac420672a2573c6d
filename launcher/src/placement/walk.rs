//! Assigns ranks to hosts by walking over the slots of a host list.
//!
//! A *lap* is one pass over the slots; the walk repeats it until every part has its ranks. The work
//! grows with the entries and the runs, never with the slots, so huge counts cost nothing.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use super::resolve::{Group, Resolved, Slots};
use super::{Error, MAX_RANKS, PlacementRequest, RankBy, Run};

/// Hosts, each with a number of consecutive slots.
type Lap = Vec<(u32, u64)>;

pub(super) fn runs(
    request: &PlacementRequest,
    resolved: &Resolved,
    cores: &[u32],
) -> Result<Vec<Run>, Error> {
    let asked = request.parts.iter().map(|part| part.ranks.unwrap_or(0));
    let mut sizes = Vec::from_iter(asked.map(u64::from));
    let mut laps = Vec::new();
    for group in &resolved.groups {
        let own = &request.parts[group.parts[0]].cores;
        let lap = lap(group, resolved, if own.is_empty() { cores } else { own })?;
        let mut slots: u64 = lap.iter().map(|(_, slots)| slots).sum();
        if group.is_shared && group.goes_by_slots() {
            let others = resolved.groups.iter();
            let others = others.filter(|other| other.is_shared && other.parts != group.parts);
            let taken = others
                .flat_map(|other| &other.parts)
                .map(|&part| sizes[part]);
            slots = slots.saturating_sub(taken.sum());
        }
        size_parts(request, group, slots, &mut sizes);
        laps.push(lap);
    }
    let size = sizes.iter().sum();
    if size > u64::from(MAX_RANKS) {
        return Err(Error::TooManyRanks(size));
    }

    let mut runs: Vec<Run> = Vec::new();
    for (group, mut lap) in resolved.groups.iter().zip(laps) {
        // The ranks that earlier groups have put on each host of the job's list.
        let mut load = Vec::new();
        if group.is_shared && !runs.is_empty() {
            load = vec![0; resolved.hosts.len()];
            let is_shared = |run: &&Run| request.parts[run.part as usize].hosts.is_none();
            for run in runs.iter().filter(is_shared) {
                load[run.host as usize] += u64::from(run.count);
            }
        }
        if !load.is_empty() && (group.in_blocks || !group.goes_by_slots()) {
            lap.sort_by_key(|&(host, _)| load[host as usize]);
            load.clear();
        }
        if group.in_blocks {
            lap = blocks(&lap, group.parts.iter().map(|&part| sizes[part]).sum());
        }
        let mut walk = Walk::new(lap, group.distribution.cyclic);
        if !load.is_empty() {
            walk.skip(load);
        }
        for &part in &group.parts {
            let size = sizes[part];
            let mut renumbered = request.rank_by.map(|rank_by| {
                let mut counts = merge_by_host(walk.take_all(size));
                counts.sort_unstable_by_key(|&(host, _)| host);
                Walk::new(counts, rank_by == RankBy::Node)
            });
            for (host, count) in renumbered.as_mut().unwrap_or(&mut walk).take_all(size) {
                let run = Run {
                    host,
                    part: part as u32,
                    count: count as u32,
                };
                match runs.last_mut() {
                    Some(last) if (last.host, last.part) == (host, run.part) => {
                        last.count += run.count
                    }
                    _ => runs.push(run),
                }
            }
        }
    }
    // The sort is stable, so each part keeps its own order. It allocates even for sorted input.
    if !runs.is_sorted_by_key(|run| run.part) {
        runs.sort_by_key(|run| run.part);
    }
    Ok(runs)
}

fn lap(group: &Group, resolved: &Resolved, cores: &[u32]) -> Result<Lap, Error> {
    let entry = |&(host, slots): &(u32, Slots)| match (slots, cores.get(host as usize)) {
        (Slots::Count(count), _) => Ok((host, u64::from(count))),
        (Slots::UsableCores, Some(&cores)) => Ok((host, u64::from(cores.max(1)))),
        (Slots::UsableCores, None) => Err(Error::UnknownCores(
            resolved.hosts[host as usize].name.clone(),
        )),
    };
    group.entries.iter().map(entry).collect()
}

/// Fills in `sizes` for the group's parts. Parts without a number of ranks share the spare slots.
fn size_parts(request: &PlacementRequest, group: &Group, slots: u64, sizes: &mut [u64]) {
    let asked = |part: usize| request.parts[part].ranks.map(u64::from);
    let mut spare = slots.saturating_sub(group.parts.iter().filter_map(|&part| asked(part)).sum());
    let mut open = group
        .parts
        .iter()
        .filter(|&&part| asked(part).is_none())
        .count() as u64;
    for &part in &group.parts {
        sizes[part] = asked(part).unwrap_or_else(|| {
            let share = spare.div_ceil(open);
            spare -= share;
            open -= 1;
            share.max(1)
        });
    }
}

/// Cuts `size` ranks into one block a host, in proportion to the weights. The largest remainders
/// get the ranks left over, and among equals the earlier hosts.
fn blocks(weights: &Lap, size: u64) -> Lap {
    let total: u64 = weights.iter().map(|(_, weight)| weight).sum();
    let mut lap: Lap = weights
        .iter()
        .map(|&(host, weight)| (host, size * weight / total))
        .collect();
    let left_over = size - lap.iter().map(|(_, count)| count).sum::<u64>();
    let mut order: Vec<usize> = (0..lap.len()).collect();
    order.sort_by_key(|&index| Reverse(size * weights[index].1 % total));
    for &index in order.iter().take(left_over as usize) {
        lap[index].1 += 1;
    }
    lap.retain(|&(_, count)| count > 0);
    lap
}

struct Walk {
    /// Never empty, and no entry has zero slots.
    lap: Lap,
    /// What is left of the current lap.
    ahead: VecDeque<(u32, u64)>,
    cyclic: bool,
}

impl Walk {
    fn new(mut lap: Lap, cyclic: bool) -> Self {
        if cyclic {
            lap = merge_by_host(lap);
        }
        Self {
            lap,
            ahead: VecDeque::new(),
            cyclic,
        }
    }

    /// Starts with a lap that lacks `taken` slots of each host.
    fn skip(&mut self, mut taken: Vec<u64>) {
        for &(host, slots) in &self.lap {
            let skipped = slots.min(taken[host as usize]);
            taken[host as usize] -= skipped;
            self.ahead
                .extend((skipped < slots).then_some((host, slots - skipped)));
        }
    }

    /// The hosts of the next `left` ranks, each with its number of consecutive ones.
    fn take_all(&mut self, mut left: u64) -> impl Iterator<Item = (u32, u64)> {
        std::iter::from_fn(move || {
            let (host, count) = (left > 0).then(|| self.take(left))?;
            left -= count;
            Some((host, count))
        })
    }

    /// The next host, and how many of the `wanted` ranks it takes.
    fn take(&mut self, wanted: u64) -> (u32, u64) {
        if let [(host, _)] = self.lap[..] {
            return (host, wanted);
        }
        let (host, slots) = self.ahead.pop_front().unwrap_or_else(|| {
            self.ahead.extend(&self.lap[1..]);
            self.lap[0]
        });
        let count = if self.cyclic { 1 } else { slots.min(wanted) };
        match slots - count {
            0 => {}
            left if self.cyclic => self.ahead.push_back((host, left)),
            left => self.ahead.push_front((host, left)),
        }
        (host, count)
    }
}

/// One entry for each host, with the sum of its slots, in the order of first mention.
fn merge_by_host(lap: impl IntoIterator<Item = (u32, u64)>) -> Lap {
    let mut merged = Lap::new();
    let mut positions = HashMap::new();
    for (host, slots) in lap {
        let position = *positions.entry(host).or_insert(merged.len());
        match merged.get_mut(position) {
            Some(entry) => entry.1 += slots,
            None => merged.push((host, slots)),
        }
    }
    merged
}
