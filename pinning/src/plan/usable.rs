//! The CPUs that a job may use on a host, and what its lists of CPUs mean there.

use super::split::split;
use crate::model::{BindRequest, CpuSet, Error, HostResources, Level, Limiter, Place, Thread};

/// The host's limits, narrowed by the request. Never empty.
pub(super) struct Usable {
    /// In logical order.
    pub(super) threads: Vec<Thread>,
    pub(super) cpus: CpuSet,
    /// The last thing that took CPUs away.
    pub(super) limiter: Option<Limiter>,
    /// The request took CPUs away, so even unbound ranks need a mask.
    pub(super) narrowed: bool,
    /// It did so in a way that counts as binding, and not as a cpuset would.
    pub(super) confined: bool,
    /// What Open MPI's logical numbers count in: the cpuset, whatever the affinity mask.
    numbered: Vec<Thread>,
}

impl Usable {
    pub(super) fn new(request: &BindRequest, host: &HostResources) -> Result<Self, Error> {
        let machine = &host.machine;
        let allowed = request.allow_cpus.as_ref().unwrap_or(&machine.allowed);
        let threads = host.limits.cpus.select(&machine.threads);
        if threads.is_empty() {
            return Err(Error::Topology(format!(
                "it has none of the CPUs {}",
                host.limits.cpus
            )));
        }
        let mut usable = Self {
            cpus: threads.iter().collect(),
            threads,
            limiter: host.limits.limiter.clone(),
            narrowed: false,
            confined: false,
            numbered: machine.allowed.and(allowed).select(&machine.threads),
        };
        let setting = |name: &str| Limiter::Setting(name.into());
        if let Some(allowed) = &request.allow_cpus {
            usable.narrow(allowed, setting("--allow-cpus"))?;
            usable.confined = false;
        }
        if let Some(share) = &request.share {
            // With more slots than threads, neighbouring slots have the same thread.
            let slots = share.of.max(1) as usize;
            let parts = split(&usable.threads, slots.min(usable.threads.len()));
            let part = |&slot: &u32| parts.get(slot as usize * parts.len() / slots);
            let held = share
                .slots
                .iter()
                .filter_map(part)
                .flat_map(CpuSet::iter)
                .collect();
            usable.narrow(&held, Limiter::Share)?;
        }
        if let Some(place) = &request.cpu_set {
            let cpus = usable.resolve(place, &|| "--cpu-set".into())?;
            usable.narrow(&cpus, setting("--cpu-set"))?;
        }
        if let Some(excluded) = &request.exclude_cpus {
            let rest = usable.cpus.without(excluded);
            usable.narrow(&rest, setting("I_MPI_PIN_PROCESSOR_EXCLUDE_LIST"))?;
        }
        Ok(usable)
    }

    /// Keeps the ranks to `region`, which is a part of the usable CPUs and not empty.
    pub(super) fn confine(&mut self, region: &CpuSet) {
        if *region != self.cpus {
            self.threads = region.select(&self.threads);
            self.cpus = region.clone();
            (self.narrowed, self.confined) = (true, true);
        }
    }

    fn narrow(&mut self, to: &CpuSet, limiter: Limiter) -> Result<(), Error> {
        let cpus = self.cpus.and(to);
        if cpus.is_empty() {
            let origin = match limiter {
                Limiter::Setting(name) => name,
                _ => "the job's share of the slots".into(),
            };
            return Err(Error::NoCpus {
                origin,
                usable: self.cpus.clone(),
            });
        }
        if cpus != self.cpus {
            self.confine(&cpus);
            self.limiter = Some(limiter);
        }
        Ok(())
    }

    /// The CPUs of a place. A CPU that is named must be usable, and so must part of a named core.
    pub(super) fn resolve(
        &self,
        place: &Place,
        origin: &dyn Fn() -> String,
    ) -> Result<CpuSet, Error> {
        let outside = |outside| Error::CpuOutside {
            origin: origin(),
            outside,
            usable: self.cpus.clone(),
        };
        let mut cpus = Vec::new();
        match place {
            Place::Cpus(named) => match named.without(&self.cpus) {
                unusable if unusable.is_empty() => return Ok(named.clone()),
                unusable => return Err(outside(unusable)),
            },
            Place::All(places) => {
                for place in places {
                    cpus.extend(self.resolve(place, origin)?.iter());
                }
            }
            Place::Logical {
                sockets,
                level,
                indices,
            } => {
                let outer = if sockets.is_some() {
                    Level::Socket
                } else {
                    Level::Host
                };
                let inner = if indices.is_some() { *level } else { outer };
                for socket in select(&self.numbered, outer, sockets.as_ref(), origin)? {
                    for object in select(socket, inner, indices.as_ref(), origin)? {
                        let named: CpuSet = object.iter().collect();
                        if !named.intersects(&self.cpus) {
                            return Err(outside(named));
                        }
                        cpus.extend(named.and(&self.cpus).iter());
                    }
                }
            }
        }
        Ok(cpus.into_iter().collect())
    }
}

/// The objects with these indices, or all.
fn select<'a>(
    threads: &'a [Thread],
    level: Level,
    indices: Option<&CpuSet>,
    origin: &dyn Fn() -> String,
) -> Result<Vec<&'a [Thread]>, Error> {
    let objects: Vec<_> = level.objects(threads).collect();
    let Some(indices) = indices else {
        return Ok(objects);
    };
    let count = objects.len() as u32;
    let missing = |index| Error::NoSuchObject {
        origin: origin(),
        level,
        index,
        count,
    };
    let object = |index| {
        objects
            .get(index as usize)
            .copied()
            .ok_or_else(|| missing(index))
    };
    indices.iter().map(object).collect()
}
