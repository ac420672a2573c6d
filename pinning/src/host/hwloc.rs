//! Has hwloc read a machine, and no more of it than a request needs.

use std::{error, fs, io::Read, path::Path, sync::OnceLock};

use hwlocality::{
    Topology,
    bitmap::Bitmap,
    object::{TopologyObject, attributes::ObjectAttributes, types::ObjectType},
    topology::{
        builder::{BuildFlags, TopologyBuilder, TypeFilter},
        export::xml::XMLExportFlags,
    },
};

use crate::{CpuSet, Error, Gpu, Level, Machine, Request, Thread, Vendor};

/// hwloc's time to build a synthetic machine grows with the square of its size.
const MAX_SYNTHETIC_CPUS: u64 = 8192;
const MAX_XML_BYTES: u64 = 64 << 20;

type Failure = Box<dyn error::Error>;

/// This machine, without and with its caches. A proxy may plan a thousand jobs a second.
static THIS_MACHINE: [OnceLock<Machine>; 2] = [const { OnceLock::new() }; 2];

/// Reads this machine, or the one in an XML file or synthetic description.
pub(super) fn load(source: Option<&str>, request: &Request) -> Result<(Machine, Vec<Gpu>), Error> {
    // GPUs come and go.
    if source.is_some() || request.gpus.is_some() {
        return read(source, request);
    }
    let known = &THIS_MACHINE[usize::from(request.needs_caches())];
    let machine = match known.get() {
        Some(machine) => machine,
        None => read(None, request).map(|(machine, _)| known.get_or_init(|| machine))?,
    };
    Ok((machine.clone(), Vec::new()))
}

fn read(source: Option<&str>, request: &Request) -> Result<(Machine, Vec<Gpu>), Error> {
    let load = || -> Result<_, Failure> {
        let mut builder = source.map_or_else(this_machine, described)?;
        if !request.needs_caches() {
            builder = builder.with_cpu_cache_type_filter(TypeFilter::KeepNone)?;
        }
        if request.gpus.is_some() {
            builder = builder.with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepAll)?;
            if source.is_some() {
                builder = builder.with_type_filter(ObjectType::OSDevice, TypeFilter::KeepAll)?;
            }
        }
        let topology = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED)?.build();
        let topology = topology.map_err(|error| match source {
            Some(source) => format!("'{source}' is not an hwloc XML file"),
            None => error.to_string(),
        })?;
        Ok((machine(&topology), gpus(&topology)))
    };
    load().map_err(|error| Error::Topology(error.to_string()))
}

/// The whole of this machine as hwloc XML, which MPI libraries can read instead of probing.
pub fn topology_xml() -> Result<String, Error> {
    let export = || -> Result<_, Failure> {
        let topology = this_machine()?
            .with_io_type_filter(TypeFilter::KeepImportant)?
            .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
            .build()?;
        Ok(topology
            .export_xml(XMLExportFlags::empty())?
            .as_str()
            .to_owned())
    };
    export().map_err(|error| Error::Topology(error.to_string()))
}

fn this_machine() -> Result<TopologyBuilder, Failure> {
    let builder = Topology::builder();
    // The x86 backend moves this thread to every CPU in turn, to learn what Linux already knows.
    let x86 = cfg!(any(target_arch = "x86_64", target_arch = "x86"));
    Ok(if x86 {
        builder.without_component("x86")?
    } else {
        builder
    })
}

fn described(source: &str) -> Result<TopologyBuilder, Failure> {
    if Path::new(source).exists() || source.contains('/') || source.ends_with(".xml") {
        let mut xml = String::new();
        fs::File::open(source)
            .and_then(|file| file.take(MAX_XML_BYTES).read_to_string(&mut xml))
            .map_err(|error| format!("{source}: {error}"))?;
        // hwloc's own XML reader knows neither a byte-order mark nor CRLF.
        let xml = xml
            .trim_start_matches('\u{feff}')
            .trim_start()
            .replace('\r', "");
        if !xml.trim_end().ends_with("</topology>") {
            return Err(format!("'{source}' is not a whole hwloc XML file").into());
        }
        return Ok(Topology::builder().from_xml(&xml)?);
    }
    let arity = |word: &str| word.split('(').next()?.rsplit(':').next()?.parse().ok();
    let arities = source.split_whitespace().filter_map(arity);
    if arities.fold(1, u64::saturating_mul) > MAX_SYNTHETIC_CPUS {
        return Err(format!("'{source}' has more than {MAX_SYNTHETIC_CPUS} CPUs").into());
    }
    Topology::builder().from_synthetic(source).map_err(|_| {
        format!(
            "'{source}' is neither a file nor a description like 'package:2 numa:1 core:4 pu:2'"
        )
        .into()
    })
}

fn set(bitmap: &Bitmap) -> CpuSet {
    // A file may hold an infinite bitmap.
    let members = bitmap.iter_set().map(usize::from);
    members
        .map_while(|index| u16::try_from(index).ok())
        .map(u32::from)
        .collect()
}

fn cpus_of(object: &TopologyObject) -> CpuSet {
    object
        .cpuset()
        .map(|cpus| set((*cpus).as_ref()))
        .unwrap_or_default()
}

fn machine(topology: &Topology) -> Machine {
    let kinds: Vec<(CpuSet, u32)> = (topology.cpu_kinds().into_iter().flatten())
        .filter_map(|kind| Some((set(kind.cpuset.as_ref()), kind.efficiency? as u32)))
        .collect();
    let thread = |pu: &TopologyObject| {
        let mut thread = Thread::new(u16::try_from(pu.os_index()?).ok()?.into());
        for ancestor in pu.ancestors() {
            // The nearest node is the ordinary memory. Others, beside or above it, have no CPUs.
            let numa = &mut thread.ids[Level::Numa as usize];
            *numa = numa.or_else(|| Some(ancestor.memory_children().next()?.os_index()? as u32));
            let level = match ancestor.object_type() {
                ObjectType::Core => Level::Core,
                ObjectType::L1Cache => Level::L1,
                ObjectType::L2Cache => Level::L2,
                ObjectType::L3Cache => Level::L3,
                ObjectType::Package => Level::Socket,
                _ => continue,
            };
            thread.ids[level as usize] = Some(ancestor.logical_index() as u32);
        }
        let kind = kinds.iter().find(|(cpus, _)| cpus.contains(thread.cpu()));
        thread.speed = kind.map_or(0, |&(_, speed)| speed);
        Some(thread)
    };
    Machine {
        threads: topology
            .objects_with_type(ObjectType::PU)
            .filter_map(thread)
            .collect(),
        allowed: set((*topology.allowed_cpuset()).as_ref()),
        nodes: set((*topology.allowed_nodeset()).as_ref()),
    }
}

/// The GPUs on the PCI bus, in bus order.
fn gpus(topology: &Topology) -> Vec<Gpu> {
    let gpu = |device: &TopologyObject| {
        let Some(ObjectAttributes::PCIDevice(pci)) = device.attributes() else {
            return None;
        };
        let vendor = Vendor::of_pci_device(pci.vendor_id(), pci.class_id())?;
        let uuid = device
            .io_children()
            .find_map(|interface| interface.info("NVIDIAUUID"));
        let (domain, bus, slot) = (pci.domain(), pci.bus_id(), pci.bus_device());
        Some(Gpu {
            vendor,
            address: format!("{domain:04x}:{bus:02x}:{slot:02x}.{}", pci.function()),
            near: cpus_of(device.first_non_io_ancestor()?),
            uuid: uuid.map(|uuid| uuid.to_string_lossy().into_owned()),
            fault: None,
        })
    };
    let mut gpus: Vec<Gpu> = topology
        .objects_with_type(ObjectType::PCIDevice)
        .filter_map(gpu)
        .collect();
    gpus.sort_by(|a, b| a.address.cmp(&b.address));
    gpus
}
