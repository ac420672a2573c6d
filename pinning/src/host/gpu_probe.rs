//! Asks the drivers which of this machine's GPUs the job can reach.
//!
//! A runtime numbers only the devices that it can open, so one that the device cgroup denies is
//! left out here too. One that is there but cannot compute keeps its number, and gets a fault.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use nvml_wrapper::{Nvml, enum_wrappers::device::ComputeMode, error::NvmlError};

use super::{gpu_timeout::Prober, hwloc::gpus_on_bus};
use crate::model::{Error, Gpu, GpuError, Vendor};

/// How long the drivers get to list the GPUs. Without persistence mode, NVIDIA's takes seconds for each.
pub const GPU_PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// The integrated GPU. Under i915 its second GT is a media engine, and not a tile.
const INTEL_INTEGRATED: &str = "0000:00:02.0";

/// Why this process cannot open a GPU.
#[derive(Debug, thiserror::Error)]
enum OpenError {
    #[error("the driver shows this job no GPU")]
    NoneShown,
    #[error("NVML: {0}")]
    Nvml(NvmlError),
    #[error("no driver has given it a render node")]
    NoRenderNode,
    #[error("{}: {}", .0.display(), .1)]
    RenderNode(PathBuf, io::Error),
}

/// The GPUs that this process can reach, whether or not they work. Having none is not an error.
pub fn gpus_here() -> Result<Vec<Gpu>, Error> {
    match reachable() {
        Err(Error::Gpu(GpuError::NonePresent)) => Ok(Vec::new()),
        gpus => gpus,
    }
}

/// The GPUs of one vendor that this process can open, in the order of that vendor's runtime.
pub(super) fn reachable() -> Result<Vec<Gpu>, Error> {
    static PROBER: Prober = Prober::new();
    PROBER.run(probe, GPU_PROBE_TIMEOUT)
}

fn probe(enter: &dyn Fn(&'static str)) -> Result<Vec<Gpu>, Error> {
    // Reading a device's PCI configuration wakes it, so this can hang too.
    enter("a PCI device");
    let mut on_bus = gpus_on_bus()?;
    // NVML goes first, because some NVIDIA GPUs are on no PCI bus that we can see.
    enter("the NVIDIA driver");
    let nvml_failure = match nvidia(&on_bus) {
        Ok(gpus) if !gpus.is_empty() => return Ok(gpus),
        Ok(_) => OpenError::NoneShown,
        Err(error) => OpenError::Nvml(error),
    };
    let first = on_bus.iter().min_by_key(|gpu| gpu.vendor);
    let Gpu {
        vendor, address, ..
    } = first.ok_or(GpuError::NonePresent)?.clone();
    on_bus.retain(|gpu| gpu.vendor == vendor);
    // Where hwloc was pointed at a copy of /sys, the devices are in that tree too.
    let root = PathBuf::from(env::var_os("HWLOC_FSROOT").unwrap_or("/".into()));
    let found = match vendor {
        Vendor::Nvidia => vec![Err(nvml_failure)],
        Vendor::Amd => {
            enter("the AMD GPU driver");
            amd(&root, on_bus)
        }
        Vendor::Intel => {
            enter("the Intel GPU driver");
            on_bus.into_iter().map(|gpu| intel(&root, gpu)).collect()
        }
    };
    if found.iter().any(Result::is_ok) {
        return Ok(found.into_iter().flatten().collect());
    }
    let cause = found.into_iter().find_map(Result::err);
    let cause = cause.map(|error| error.to_string()).unwrap_or_default();
    Err(Error::Gpu(GpuError::Unreachable {
        vendor,
        address,
        cause,
    }))
}

/// NVML numbers the GPUs that it can open in bus order.
fn nvidia(on_bus: &[Gpu]) -> Result<Vec<Gpu>, NvmlError> {
    let nvml = Nvml::init()?;
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count()? {
        let mut gpu = Gpu::new(Vendor::Nvidia, String::new());
        let mode = nvml.device_by_index(index).and_then(|device| {
            gpu.uuid = device.uuid().ok();
            gpu.minor = device.minor_number().ok();
            if let Ok(pci) = device.pci_info() {
                gpu.address = format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
            }
            device.compute_mode()
        });
        gpu.fault = match mode {
            Ok(ComputeMode::Prohibited) => Some("is in prohibited compute mode".into()),
            Ok(_) | Err(NvmlError::NotSupported) => None,
            Err(NvmlError::NoPermission) => continue,
            Err(error) => Some(format!("does not answer: {error}")),
        };
        if let Some(seen) = on_bus.iter().find(|seen| seen.address == gpu.address) {
            gpu.near = seen.near.clone();
        }
        gpus.push(gpu);
    }
    Ok(gpus)
}

/// ROCm numbers the GPU nodes of the KFD topology, in which each partition of a GPU is a node.
fn amd(root: &Path, on_bus: Vec<Gpu>) -> Vec<Result<Gpu, OpenError>> {
    let nodes = root.join("sys/class/kfd/kfd/topology/nodes");
    // The kernel refuses to show the properties of a node that the device cgroup denies.
    let read = |node| fs::read_to_string(nodes.join(format!("{node}/properties"))).ok();
    let properties = numbered(&nodes, "").into_iter().filter_map(read);
    let gpus = Vec::from_iter(properties.filter_map(|text| kfd_node(root, &text, &on_bus)));
    if !gpus.is_empty() {
        return gpus;
    }
    // With no KFD node, the PCI devices' own render nodes say what is usable, or why nothing is.
    let open = |gpu: Gpu| Ok((open_own_render_node(root, &gpu)?, gpu));
    let mut gpus: Vec<Result<_, OpenError>> = on_bus.into_iter().map(open).collect();
    gpus.sort_by_key(|gpu| gpu.as_ref().ok().map(|&(minor, _)| minor));
    gpus.into_iter().map(|gpu| Ok(gpu?.1)).collect()
}

/// `None` for a CPU's node.
fn kfd_node(root: &Path, properties: &str, on_bus: &[Gpu]) -> Option<Result<Gpu, OpenError>> {
    let property = |name: &str| {
        let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
        pairs.find(|pair| pair.0 == name)?.1.parse::<u64>().ok()
    };
    let minor = property("drm_render_minor").filter(|&minor| minor > 0)?;
    let (domain, location) = (property("domain").unwrap_or(0), property("location_id")?);
    // A partition has its number in place of the PCI function.
    let (bus, slot, function) = (location >> 8 & 0xff, location >> 3 & 0x1f, location & 7);
    let device = format!("{domain:04x}:{bus:02x}:{slot:02x}.");
    let mut gpu = Gpu::new(Vendor::Amd, format!("{device}{function}"));
    if let Some(seen) = on_bus.iter().find(|seen| seen.address.starts_with(&device)) {
        gpu.near = seen.near.clone();
    }
    let id = property("unique_id").filter(|&id| id != 0);
    gpu.uuid = id.map(|id| format!("GPU-{id:016x}"));
    Some(open_render_node(root, minor).map(|()| gpu))
}

/// The xe driver lists a card's tiles, and i915 its GTs.
fn intel(root: &Path, mut gpu: Gpu) -> Result<Gpu, OpenError> {
    open_own_render_node(root, &gpu)?;
    let device = pci_folder(root, &gpu);
    let cards = numbered(&device.join("drm"), "card").into_iter();
    let gts = cards.flat_map(|card| numbered(&device.join(format!("drm/card{card}/gt")), "gt"));
    let tiles = numbered(&device, "tile").len().max(gts.count());
    if tiles > 0 && gpu.address != INTEL_INTEGRATED {
        gpu.tiles = tiles as u32;
    }
    Ok(gpu)
}

fn pci_folder(root: &Path, gpu: &Gpu) -> PathBuf {
    root.join("sys/bus/pci/devices").join(&gpu.address)
}

/// The numbers that follow `prefix` in the names of a folder's entries, in ascending order.
fn numbered(folder: &Path, prefix: &str) -> Vec<u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let number = |name: &str| name.strip_prefix(prefix)?.parse().ok();
    let mut numbers =
        Vec::from_iter(entries.filter_map(|entry| number(entry.file_name().to_str()?)));
    numbers.sort_unstable();
    numbers
}

/// Returns the node's minor number.
fn open_own_render_node(root: &Path, gpu: &Gpu) -> Result<u64, OpenError> {
    let nodes = numbered(&pci_folder(root, gpu).join("drm"), "renderD");
    let &minor = (nodes.first()).ok_or(OpenError::NoRenderNode)?;
    open_render_node(root, minor).map(|()| minor)
}

/// Only `open` tells what the device cgroup allows.
fn open_render_node(root: &Path, minor: u64) -> Result<(), OpenError> {
    let node = root.join(format!("dev/dri/renderD{minor}"));
    match fs::File::options().read(true).write(true).open(&node) {
        Ok(_) => Ok(()),
        Err(error) => Err(OpenError::RenderNode(node, error)),
    }
}
