//! How a vendor's runtime numbers the GPUs of a host, and what a name in its list stands for.
//!
//! Intel's runtime has two device hierarchies. FLAT, the default for cards with several tiles,
//! numbers the tiles of all cards and ignores `card.tile`. COMPOSITE numbers cards.

use crate::model::{CpuSet, Env, Gpu, GpuBind, GpuError, GpuIndex, HostResources, Level, Vendor};

const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

pub(super) struct Numbering<'a> {
    host: &'a HostResources,
    pub(super) vendor: Vendor,
    cards: Vec<&'a Gpu>,
    flat: bool,
    /// The card and tile of each index.
    indices: Vec<(usize, Option<u32>)>,
}

/// A GPU, or a part of one, that a rank can be given.
#[derive(Clone, Default)]
pub(super) struct Device {
    /// As the runtime's variable takes it.
    pub(super) name: String,
    /// Its position among the host's GPUs. Unknown for a MIG instance.
    card: Option<usize>,
    tile: Option<u32>,
    pub(super) near: CpuSet,
    /// The CPUs of the sockets that `near` lies in.
    pub(super) sockets: CpuSet,
    pub(super) fault: Option<GpuError>,
}

impl<'a> Numbering<'a> {
    pub(super) fn new(host: &'a HostResources, bind: &GpuBind, env: Env) -> Result<Self, GpuError> {
        let vendors = host.gpus.iter().map(|gpu| gpu.vendor);
        let vendor = vendors.min().ok_or(GpuError::NonePresent)?;
        let cards = Vec::from_iter(host.gpus.iter().filter(|gpu| gpu.vendor == vendor));
        let flat = vendor == Vendor::Intel && is_flat(bind, env);
        let mut indices = Vec::new();
        for (card, gpu) in cards.iter().enumerate() {
            match flat {
                true => indices.extend((0..gpu.tiles).map(|tile| (card, Some(tile)))),
                false => indices.push((card, None)),
            }
        }
        Ok(Self {
            host,
            vendor,
            cards,
            flat,
            indices,
        })
    }

    /// The devices that the runtime would show without a list.
    pub(super) fn len(&self) -> usize {
        self.indices.len()
    }

    /// The variables that make a rank's runtime number the GPUs in this way.
    pub(super) fn settings(&self, env: Env) -> Vec<(&'static str, &'static str)> {
        match self.vendor {
            Vendor::Nvidia => vec![("CUDA_DEVICE_ORDER", "PCI_BUS_ID")],
            Vendor::Amd => Vec::new(),
            Vendor::Intel => {
                let hierarchy = (HIERARCHY, if self.flat { "FLAT" } else { "COMPOSITE" });
                let hierarchy = chosen_flat(env).is_none().then_some(hierarchy);
                // A mask that was already set keeps the order for which it was written.
                let order = ("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1");
                let order = env("ZE_AFFINITY_MASK").is_none().then_some(order);
                order.into_iter().chain(hierarchy).collect()
            }
        }
    }

    /// Finds a device by index, by `card.tile`, or by the start of its UUID.
    pub(super) fn find(&self, name: &str) -> Option<Device> {
        if let Some((card, tile)) = name.split_once('.') {
            return self.tile(card.parse().ok()?, tile.parse().ok()?);
        }
        if name.starts_with("MIG-") {
            return Some(Device {
                name: name.into(),
                ..Device::default()
            });
        }
        let has_uuid = |gpu: &&Gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(name));
        let (card, tile) = match name.parse::<usize>() {
            Ok(index) => *self.indices.get(index)?,
            Err(_) => (self.cards.iter().position(has_uuid)?, None),
        };
        Some(self.device(name.into(), card, tile))
    }

    /// Finds a device by its position among the `granted` ones, or a tile by its card's position.
    pub(super) fn find_among(&self, granted: &[Device], index: GpuIndex) -> Option<Device> {
        let Some(tile) = index.tile else {
            return granted.get(index.device as usize).cloned();
        };
        let mut cards: Vec<usize> = granted.iter().filter_map(|device| device.card).collect();
        cards.sort_unstable();
        cards.dedup();
        let card = *cards.get(index.device as usize)?;
        let has_tile = |device: &Device| {
            device.card == Some(card) && device.tile.is_none_or(|own| own == tile)
        };
        self.tile(card, tile)
            .filter(|_| granted.iter().any(has_tile))
    }

    /// Whether a device cgroup shows the job only the GPUs with these physical indices, which the
    /// runtime then numbers from 0. Torque allows `/dev/nvidiaN` for index N.
    pub(super) fn is_confined_to(&self, physical: &[u32]) -> bool {
        let minors = Vec::from_iter(self.cards.iter().filter_map(|gpu| gpu.minor));
        !minors.is_empty()
            && self.cards.len() <= physical.len()
            && minors.iter().all(|minor| physical.contains(minor))
    }

    /// One of these physical indices that has no GPU, if the host has too few.
    pub(super) fn lacks_one_of(&self, physical: &[u32]) -> Option<u32> {
        let is_absent = |&index: &u32| self.cards.iter().all(|gpu| gpu.minor != Some(index));
        let absent = physical.iter().copied().find(is_absent);
        absent.filter(|_| self.cards.len() < physical.len())
    }

    fn tile(&self, card: usize, tile: u32) -> Option<Device> {
        if self.vendor != Vendor::Intel || tile >= self.cards.get(card)?.tiles {
            return None;
        }
        let flat_index = self.indices.iter().position(|&at| at == (card, Some(tile)));
        let name = flat_index.map_or(format!("{card}.{tile}"), |index| index.to_string());
        Some(self.device(name, card, Some(tile)))
    }

    fn device(&self, name: String, card: usize, tile: Option<u32>) -> Device {
        let gpu = self.cards[card];
        let sockets = Level::Socket.objects_overlapping(&self.host.machine.threads, &gpu.near);
        let fault = gpu.fault.clone().map(|fault| GpuError::Faulty {
            name: match gpu.address.as_str() {
                "" => name.clone(),
                address => format!("{name} ({address})"),
            },
            fault,
        });
        Device {
            name,
            card: Some(card),
            tile,
            near: gpu.near.clone(),
            sockets: sockets.flatten().collect(),
            fault,
        }
    }
}

/// Whether the user's hierarchy numbers tiles. The runtime takes any other value for none.
fn chosen_flat(env: Env) -> Option<bool> {
    match env(HIERARCHY)?.as_str() {
        "FLAT" | "COMBINED" => Some(true),
        "COMPOSITE" => Some(false),
        _ => None,
    }
}

/// Where the user chose no hierarchy, a `card.tile` in the mask or else in the list means COMPOSITE.
fn is_flat(bind: &GpuBind, env: Env) -> bool {
    chosen_flat(env).unwrap_or_else(|| match (env("ZE_AFFINITY_MASK"), bind) {
        (Some(mask), _) => !mask.contains('.'),
        (None, GpuBind::Listed(list)) => list.iter().flatten().all(|index| index.tile.is_none()),
        (None, _) => true,
    })
}
