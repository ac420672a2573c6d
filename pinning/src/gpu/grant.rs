//! The GPUs that a job was granted on a host, and their division among its ranks.
//!
//! A GPU keeps the name that the grant gave it, index or UUID. Once a grant exists, every rank can
//! be served from it.

use super::numbering::{Device, Numbering};
use crate::model::{
    CpuSet, Env, GpuBind, GpuError, GpuIndex, GpuRequest, HostResources, Share, Vendor,
};

pub(crate) struct Grant {
    gpus: Vec<Device>,
    /// If ranks are to see all of the job's GPUs, the names of those.
    visible: Option<Vec<String>>,
    per_rank: usize,
    division: Division,
    variable: &'static str,
    /// The variables that fix the runtime's numbering.
    numbering: Vec<(&'static str, &'static str)>,
    /// The variables that are set and count inside `variable`, so must be renumbered.
    inner_variables: Vec<&'static str>,
}

/// One rank's GPUs.
pub(crate) struct Assignment {
    /// As the runtime's variable names them.
    pub(crate) names: Vec<String>,
    /// As the rank's runtime numbers them.
    pub(crate) ordinals: Vec<u32>,
    /// The variables that give them to the rank.
    pub(crate) env: Vec<(String, String)>,
}

enum Division {
    /// This many consecutive ranks get the same GPUs, the nearest to them.
    Groups(usize),
    /// Positions in [`Grant::gpus`], by local rank. The list wraps, and is not empty.
    Listed(Vec<Vec<usize>>),
}

impl Grant {
    pub(crate) fn new(
        wanted: &GpuRequest,
        share: Option<&Share>,
        host: &HostResources,
        ranks: usize,
        env: Env,
    ) -> Result<Self, GpuError> {
        let numbering = Numbering::new(host, &wanted.bind, env)?;
        let (origin, granted) = granted(wanted, &numbering, env)?;
        let usable = granted.iter().filter(|gpu| gpu.fault.is_none());
        let usable = Vec::from_iter(usable.map(|gpu| gpu.name.clone()));
        let (gpus, division) = match &wanted.bind {
            // GPUs that the user has named are obeyed, whichever slots the job holds.
            GpuBind::Listed(list) if !list.is_empty() => {
                listed(&list[..ranks.min(list.len())], origin, &granted, &numbering)?
            }
            bind => {
                let group = match bind {
                    GpuBind::Consecutive(ranks) => ranks.get() as usize,
                    _ => 1,
                };
                let gpus = working(wanted, share, ranks.div_ceil(group), origin, granted)?;
                (gpus, Division::Groups(group))
            }
        };
        let variables = numbering.vendor.variables();
        let inner = variables[1..].iter().filter(|name| env(name).is_some());
        // A list may name tiles of granted cards, and a card must not be listed beside its tiles.
        let are_whole = gpus.iter().all(|gpu| usable.contains(&gpu.name));
        let visible = wanted.keep_visible.then(|| match division {
            Division::Listed(_) if share.is_none() && are_whole => usable,
            _ => gpus.iter().map(|gpu| gpu.name.clone()).collect(),
        });
        Ok(Self {
            gpus,
            visible,
            per_rank: wanted.per_rank.max(1) as usize,
            division,
            variable: variables[0],
            numbering: numbering.settings(env),
            inner_variables: inner.copied().collect(),
        })
    }

    /// Leaves out the GPUs that are in `taken`, but keeps at least `enough`: those that are in it
    /// least often. GPUs that the request lists all stay.
    pub(crate) fn keep_least_used(&mut self, taken: &[String], enough: usize) {
        let users = |gpu: &Device| taken.iter().filter(|name| **name == gpu.name).count();
        if let Division::Groups(_) = self.division {
            self.gpus.sort_by_key(users);
            let free = self.gpus.partition_point(|gpu| users(gpu) == 0);
            self.gpus.truncate(free.max(enough));
        }
    }

    /// The GPUs of ranks with these masks: the nearest, unless the request lists them.
    pub(crate) fn nearest(&self, masks: &[Option<CpuSet>]) -> Vec<Vec<usize>> {
        let (group, picks) = match &self.division {
            Division::Listed(picks) => (1, picks.clone()),
            &Division::Groups(group) => {
                let firsts = Vec::from_iter(masks.iter().step_by(group).cloned());
                (group, self.deal(&firsts))
            }
        };
        let of_rank = |rank: usize| picks[rank / group % picks.len()].clone();
        (0..masks.len()).map(of_rank).collect()
    }

    /// No GPU gets a second rank before all have one, and at each such step the ranks that are
    /// nearest to a GPU choose first.
    fn deal(&self, masks: &[Option<CpuSet>]) -> Vec<Vec<usize>> {
        let distances: Vec<Vec<u8>> = (masks.iter())
            .map(|mask| {
                self.gpus
                    .iter()
                    .map(|gpu| gpu.distance(mask.as_ref()))
                    .collect()
            })
            .collect();
        let mut picks = vec![Vec::new(); masks.len()];
        let mut waiting: Vec<usize> = (0..masks.len()).collect();
        while !waiting.is_empty() {
            let mut free: Vec<usize> = (0..self.gpus.len()).collect();
            for reach in 0..=FAR {
                for &rank in &waiting {
                    let mine = &mut picks[rank];
                    free.retain(|&gpu| {
                        let take = mine.len() < self.per_rank
                            && distances[rank][gpu] <= reach
                            && !mine.contains(&gpu);
                        mine.extend(take.then_some(gpu));
                        !take
                    });
                }
            }
            waiting.retain(|&rank| picks[rank].len() < self.per_rank);
        }
        picks
    }

    pub(crate) fn any_on_other_socket(
        &self,
        masks: &[Option<CpuSet>],
        picks: &[Vec<usize>],
    ) -> bool {
        let mut ranks = masks.iter().zip(picks);
        ranks.any(|(mask, gpus)| self.gpus[gpus[0]].distance(mask.as_ref()) == FAR)
    }

    pub(crate) fn sockets(&self, gpu: usize) -> &CpuSet {
        &self.gpus[gpu].sockets
    }

    /// What each rank gets, given its `picks` from [`nearest`](Self::nearest).
    pub(crate) fn assign(&self, picks: &[Vec<usize>]) -> Vec<Assignment> {
        let name = |&gpu: &usize| self.gpus[gpu].name.clone();
        // Every rank's first GPU comes before any rank's second, so that ordinal N is local rank N's.
        let common = self.visible.as_ref().map(|visible| {
            let rounds = 0..picks.iter().map(Vec::len).max().unwrap_or(0);
            let picked =
                rounds.flat_map(|round| picks.iter().filter_map(move |own| own.get(round)));
            let mut seen = std::collections::HashSet::new();
            let all = picked.map(name).chain(visible.iter().cloned());
            Vec::from_iter(all.filter(|name| seen.insert(name.clone())))
        });
        let assign = |picks: &Vec<usize>| {
            let names: Vec<String> = picks.iter().map(name).collect();
            let visible = common.as_ref().unwrap_or(&names);
            let ordinal = |name| Some(visible.iter().position(|it| it == name)? as u32);
            Assignment {
                ordinals: names.iter().filter_map(ordinal).collect(),
                env: self.variables(visible),
                names,
            }
        };
        picks.iter().map(assign).collect()
    }

    /// The variables that show a rank these GPUs, in this order.
    fn variables(&self, visible: &[String]) -> Vec<(String, String)> {
        let inner = (self.inner_variables.iter()).map(|&name| (name, join(0..visible.len())));
        let numbering = (self.numbering.iter()).map(|&(name, value)| (name, value.into()));
        let settings = [(self.variable, visible.join(","))].into_iter();
        let settings = settings.chain(inner).chain(numbering);
        settings.map(|(name, value)| (name.into(), value)).collect()
    }
}

/// The job's GPUs, and the list that grants them. With no list, the job has all that it can open.
fn granted(
    wanted: &GpuRequest,
    numbering: &Numbering<'_>,
    env: Env,
) -> Result<(Option<String>, Vec<Device>), GpuError> {
    let variables = numbering.vendor.variables();
    let from_env = |name: &str| env(name).map(|list| (format!("{name}={list}"), list));
    let from_file = || Some(("PBS_GPUFILE".into(), join(wanted.granted.as_ref()?)));
    let inner = variables[1..].iter().find_map(|name| from_env(name));
    let outer = from_env(variables[0]).or_else(|| from_file().filter(|_| inner.is_none()));
    let all = join(0..numbering.len());
    let (mut origin, mut list) = outer.map_or((None, all.clone()), |(by, list)| (Some(by), list));
    let missing = |origin: &Option<String>, name: &str, present: usize| GpuError::Missing {
        origin: origin.clone().unwrap_or(HOST.into()),
        name: name.into(),
        present: present as u32,
    };

    // Torque writes physical indices to its file, and the same ones to CUDA_VISIBLE_DEVICES.
    if let Some(physical) = &wanted.granted
        && names(&list).eq(names(&join(physical)))
        && numbering.is_confined_to(physical)
    {
        if let Some(index) = numbering.lacks_one_of(physical) {
            return Err(missing(&origin, &index.to_string(), numbering.len()));
        }
        list = all;
    }
    let find = |name| (numbering.find(name)).ok_or_else(|| missing(&origin, name, numbering.len()));
    let mut gpus: Vec<Device> = names(&list).map(find).collect::<Result<_, _>>()?;
    if let Some((inner_origin, list)) = inner {
        origin = Some(inner_origin);
        let pick = |name: &str| {
            let gpu = name.parse().ok().and_then(|index: usize| gpus.get(index));
            gpu.cloned()
                .ok_or_else(|| missing(&origin, name, gpus.len()))
        };
        gpus = names(&list).map(pick).collect::<Result<_, _>>()?;
    }
    Ok((origin, gpus))
}

/// The granted GPUs that work and are in the job's share, if they are enough for `ranks` ranks.
fn working(
    wanted: &GpuRequest,
    share: Option<&Share>,
    ranks: usize,
    origin: Option<String>,
    mut gpus: Vec<Device>,
) -> Result<Vec<Device>, GpuError> {
    let is_listed = origin.is_some();
    let mut origin = origin.unwrap_or(HOST.into());
    if let Some(share) = share {
        gpus = held(gpus, share, wanted.shared);
        origin = format!("the job's share of {origin}");
    }
    // A faulty GPU that no list grants is skipped, while enough are left.
    let fault = gpus.iter().find_map(|gpu| gpu.fault.clone());
    gpus.retain(|gpu| gpu.fault.is_none());
    let per_rank = u64::from(wanted.per_rank.max(1));
    let needed = per_rank * if wanted.shared { 1 } else { ranks as u64 };
    let enough = gpus.len() as u64 >= needed;
    match fault.filter(|_| is_listed || !enough) {
        Some(fault) => Err(fault),
        None if enough => Ok(gpus),
        None => Err(GpuError::TooFew {
            needed,
            granted: gpus.len() as u32,
            origin,
            sharing_helps: gpus.len() as u64 >= per_rank,
        }),
    }
}

/// The GPUs that a list names. Each must be granted, and work.
fn listed(
    list: &[Vec<GpuIndex>],
    origin: Option<String>,
    granted: &[Device],
    numbering: &Numbering<'_>,
) -> Result<(Vec<Device>, Division), GpuError> {
    let not_granted = |name: String| GpuError::NotGranted {
        name,
        origin: origin.clone().unwrap_or(HOST.into()),
        granted: granted.len() as u32,
    };
    let (mut gpus, mut picks) = (Vec::new(), Vec::new());
    for indices in list {
        if indices.is_empty() {
            return Err(GpuError::EmptyEntry);
        }
        picks.push((gpus.len()..gpus.len() + indices.len()).collect());
        for &index in indices {
            if index.tile.is_some() && numbering.vendor != Vendor::Intel {
                let (name, vendor) = (index.to_string(), numbering.vendor);
                return Err(GpuError::NoTiles { name, vendor });
            }
            let gpu = numbering.find_among(granted, index);
            let gpu = gpu.ok_or_else(|| not_granted(index.to_string()))?;
            gpus.push(gpu.fault.clone().map_or(Ok(gpu), Err)?);
        }
    }
    Ok((gpus, Division::Listed(picks)))
}

/// What grants the GPUs where no list does.
const HOST: &str = "the host";
const FAR: u8 = 2;

impl Device {
    fn distance(&self, mask: Option<&CpuSet>) -> u8 {
        match mask {
            None => 0,
            Some(mask) if mask.intersects(&self.near) => 0,
            Some(mask) if mask.intersects(&self.sockets) || self.near.is_empty() => 1,
            Some(_) => FAR,
        }
    }
}

fn join(numbers: impl IntoIterator<Item: ToString>) -> String {
    numbers
        .into_iter()
        .map(|number| number.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

/// The names in a list, each once. Schedulers write "none" as an empty list, `-1` or `NoDevFiles`.
fn names(list: &str) -> impl Iterator<Item = &str> {
    let mut seen = std::collections::HashSet::new();
    let names = list
        .split(',')
        .map(str::trim)
        .take_while(|name| !["-1", "NoDevFiles"].contains(name));
    names.filter(move |&name| !name.is_empty() && seen.insert(name))
}

/// The GPUs of some slots. With fewer GPUs than slots, each belongs to the first of its slots, or
/// to all of them if GPUs may be shared.
fn held(mut gpus: Vec<Device>, share: &Share, shared: bool) -> Vec<Device> {
    // Slots run through the cores in order, so the GPUs must too.
    gpus.sort_by_key(|gpu| gpu.near.iter().next());
    let (count, slots) = (gpus.len(), share.of.max(1) as usize);
    let holds = |gpu: usize| {
        share
            .slots
            .iter()
            .map(|&slot| slot as usize)
            .any(|slot| slot == gpu * slots / count || shared && gpu == slot * count / slots)
    };
    (0..)
        .zip(gpus)
        .filter(|&(index, _)| holds(index))
        .map(|(_, gpu)| gpu)
        .collect()
}
