//! Asks the drivers which of this machine's GPUs the job can reach.
//!
//! A runtime numbers only the devices that it can open, so one that the device cgroup denies is
//! left out here too. One that is there but cannot compute keeps its number, and gets a fault.

use std::{
    fs,
    path::{Path, PathBuf},
};

use nvml_wrapper::{Nvml, enum_wrappers::device::ComputeMode, error::NvmlError};

use crate::{Env, Gpu, GpuError, Vendor};

/// `on_bus` is what hwloc found.
pub(crate) fn reachable(on_bus: Vec<Gpu>, env: Env) -> Result<Vec<Gpu>, GpuError> {
    // NVML goes first, because some NVIDIA GPUs are on no PCI bus that we can see.
    let cause = match nvidia(&on_bus) {
        Ok(gpus) if !gpus.is_empty() => return Ok(gpus),
        Ok(_) => "the driver shows this job no GPU".into(),
        Err(error) => format!("NVML: {error}"),
    };
    let Some(first) = on_bus.iter().min_by_key(|gpu| gpu.vendor) else {
        return Err(GpuError::NonePresent);
    };
    let (vendor, address) = (first.vendor, first.address.clone());
    let unreachable = |cause| GpuError::Unreachable {
        vendor,
        address,
        cause,
    };
    if vendor == Vendor::Nvidia {
        return Err(unreachable(cause));
    }

    // Where hwloc was pointed at a copy of /sys, the devices are in that tree too.
    let root = PathBuf::from(env("HWLOC_FSROOT").unwrap_or("/".into()));
    let (mut open, mut causes) = (Vec::new(), Vec::new());
    for mut gpu in on_bus.into_iter().filter(|gpu| gpu.vendor == vendor) {
        let device = root.join("sys/bus/pci/devices").join(&gpu.address);
        match open_render_node(&root, &device) {
            Ok(minor) => {
                let id = fs::read_to_string(device.join("unique_id")).ok();
                gpu.uuid = id.map(|id| format!("GPU-{}", id.trim()));
                open.push((minor, gpu));
            }
            Err(cause) => causes.push(cause),
        }
    }
    if open.is_empty() {
        return Err(unreachable(causes.swap_remove(0)));
    }
    if vendor == Vendor::Amd {
        // ROCm numbers GPUs in the order in which the driver found them, as the render nodes are.
        open.sort_by_key(|&(minor, _)| minor);
    }
    Ok(open.into_iter().map(|(_, gpu)| gpu).collect())
}

/// NVML numbers the GPUs that it can open in bus order.
fn nvidia(on_bus: &[Gpu]) -> Result<Vec<Gpu>, NvmlError> {
    let nvml = Nvml::init()?;
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count()? {
        let mut gpu = Gpu {
            vendor: Vendor::Nvidia,
            address: String::new(),
            near: Default::default(),
            uuid: None,
            fault: None,
        };
        let mode = nvml.device_by_index(index).and_then(|device| {
            gpu.uuid = device.uuid().ok();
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

/// Returns the node's minor number. Only `open` tells what the device cgroup allows.
fn open_render_node(root: &Path, device: &Path) -> Result<u32, String> {
    let mut nodes = fs::read_dir(device.join("drm"))
        .into_iter()
        .flatten()
        .flatten();
    let minor = nodes.find_map(|node| {
        node.file_name()
            .to_str()?
            .strip_prefix("renderD")?
            .parse()
            .ok()
    });
    let minor: u32 = minor.ok_or("no driver has given it a render node")?;
    let node = root.join(format!("dev/dri/renderD{minor}"));
    match fs::File::options().read(true).write(true).open(&node) {
        Ok(_) => Ok(minor),
        Err(error) => Err(format!("{}: {error}", node.display())),
    }
}
