//! The GPUs that a job was granted on a host, and their division among its ranks.
//!
//! A GPU keeps the name that the grant gave it, index or UUID. Once a grant exists, every rank can
//! be served from it.

use crate::{CpuSet, Env, Gpu, GpuError, GpuRequest, Host, Level, Share, Vendor};

pub(crate) struct Grant {
    gpus: Vec<Granted>,
    per_rank: usize,
    variable: &'static str,
    /// What else a rank needs for its list to mean what we meant.
    companions: Vec<(&'static str, String)>,
}

#[derive(Clone)]
struct Granted {
    name: String,
    near: CpuSet,
    /// The CPUs of the sockets that `near` lies in.
    sockets: CpuSet,
    /// Names the hardware, for a message.
    fault: Option<GpuError>,
}

impl Grant {
    pub(crate) fn new(
        wanted: &GpuRequest,
        share: Option<&Share>,
        host: &Host,
        ranks: usize,
        env: Env,
    ) -> Result<Self, GpuError> {
        let vendor = host
            .gpus
            .iter()
            .map(|gpu| gpu.vendor)
            .min()
            .ok_or(GpuError::NonePresent)?;
        let present: Vec<&Gpu> = host
            .gpus
            .iter()
            .filter(|gpu| gpu.vendor == vendor)
            .collect();
        let variables = vendor.variables();
        let per_rank = wanted.per_rank.max(1) as usize;

        let from_env = |name: &str| env(name).map(|list| (format!("{name}={list}"), list));
        let from_file = || Some(("PBS_GPUFILE".into(), join(wanted.granted.as_ref()?)));
        let inner = variables[1..].iter().find_map(|name| from_env(name));
        let outer = from_env(variables[0]).or_else(|| from_file().filter(|_| inner.is_none()));
        let listed = outer.is_some() || inner.is_some();
        let (mut origin, list) = outer.unwrap_or(("the host".into(), join(0..present.len())));
        let mut gpus = Vec::new();
        for name in names(&list) {
            gpus.push(
                find(name, &present, host).ok_or_else(|| missing(&origin, name, present.len()))?,
            );
        }
        if let Some((inner_origin, list)) = inner {
            origin = inner_origin;
            let pick = |name: &str| {
                let gpu = name.parse().ok().and_then(|index: usize| gpus.get(index));
                gpu.cloned()
                    .ok_or_else(|| missing(&origin, name, gpus.len()))
            };
            gpus = names(&list).map(pick).collect::<Result<_, _>>()?;
        }
        if let Some(share) = share {
            gpus = held(gpus, share, wanted.shared);
            origin = format!("the job's share of {origin}");
        }

        // A faulty GPU that nobody granted is another job's business, while enough are left.
        let fault = gpus.iter().find_map(|gpu| gpu.fault.clone());
        gpus.retain(|gpu| gpu.fault.is_none());
        let needed = per_rank as u64 * if wanted.shared { 1 } else { ranks as u64 };
        let enough = gpus.len() as u64 >= needed;
        if let Some(fault) = fault.filter(|_| listed || !enough) {
            return Err(fault);
        }
        if !enough {
            let (granted, sharing_helps) = (gpus.len() as u32, gpus.len() >= per_rank);
            return Err(GpuError::TooFew {
                needed,
                granted,
                origin,
                sharing_helps,
            });
        }

        let companions = match vendor {
            Vendor::Nvidia => vec![("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())],
            Vendor::Amd => (variables[1..].iter().filter(|name| env(name).is_some()))
                .map(|&name| (name, join(0..per_rank)))
                .collect(),
            // A mask that was already there has its own idea of order, and of cards and tiles.
            Vendor::Intel if env(variables[0]).is_some() => Vec::new(),
            Vendor::Intel => vec![
                ("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1".into()),
                ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE".into()),
            ],
        };
        Ok(Self {
            gpus,
            per_rank,
            variable: variables[0],
            companions,
        })
    }

    /// Each rank's GPUs. None gets a second rank before all have one, and at each such step the
    /// ranks that are nearest to a GPU choose first.
    pub(crate) fn nearest(&self, masks: &[Option<CpuSet>]) -> Vec<Vec<usize>> {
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

    /// The names of a rank's GPUs, and the variables that give them to it.
    pub(crate) fn settings(&self, picks: &[usize]) -> (Vec<String>, Vec<(String, String)>) {
        let names: Vec<String> = picks
            .iter()
            .map(|&gpu| self.gpus[gpu].name.clone())
            .collect();
        let settings = [(self.variable, names.join(","))]
            .into_iter()
            .chain(self.companions.clone());
        (
            names,
            settings.map(|(name, value)| (name.into(), value)).collect(),
        )
    }
}

const FAR: u8 = 2;

impl Granted {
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

fn missing(origin: &str, name: &str, present: usize) -> GpuError {
    GpuError::Missing {
        origin: origin.into(),
        name: name.into(),
        present: present as u32,
    }
}

/// Finds a GPU by index, by `card.tile`, or by the start of its UUID.
fn find(name: &str, present: &[&Gpu], host: &Host) -> Option<Granted> {
    let card = name.split_once('.').map_or(name, |(card, _)| card);
    let by_uuid = |gpu: &&&Gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(name));
    let gpu = match card.parse::<usize>() {
        Ok(index) => present.get(index),
        Err(_) => present.iter().find(by_uuid),
    };
    // A MIG instance, or an Intel tile counted as a device, is part of a card that we cannot name.
    let is_part = name.starts_with("MIG-") || present[0].vendor == Vendor::Intel;
    if gpu.is_none() && !is_part {
        return None;
    }
    let near = gpu.map(|gpu| gpu.near.clone()).unwrap_or_default();
    let sockets = (Level::Socket.objects(&host.machine.threads))
        .filter(|socket| socket.iter().any(|thread| near.contains(thread.cpu())));
    let fault = gpu.and_then(|gpu| {
        let name = match gpu.address.as_str() {
            "" => name.into(),
            address => format!("{name} ({address})"),
        };
        Some(GpuError::Faulty {
            name,
            fault: gpu.fault.clone()?,
        })
    });
    Some(Granted {
        name: name.into(),
        sockets: sockets.flatten().collect(),
        near,
        fault,
    })
}

/// The GPUs of some slots. With fewer GPUs than slots, each belongs to the first of its slots, or
/// to all of them if GPUs may be shared.
fn held(mut gpus: Vec<Granted>, share: &Share, shared: bool) -> Vec<Granted> {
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
