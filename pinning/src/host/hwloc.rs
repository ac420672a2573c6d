//! Loads a topology with hwloc, leaving out the caches and devices that a request does not need.

use std::{
    env, error, fs,
    io::Read,
    path::Path,
    sync::{Mutex, OnceLock},
};

use hwlocality::{
    Topology,
    bitmap::Bitmap,
    object::{
        TopologyObject,
        attributes::ObjectAttributes,
        types::{OSDeviceType, ObjectType},
    },
    topology::{
        builder::{BuildFlags, TopologyBuilder, TypeFilter},
        export::xml::XMLExportFlags,
    },
};

use crate::model::{BindRequest, CpuSet, Error, Gpu, Level, Machine, Thread, Vendor};

/// hwloc's time to build a synthetic machine grows with the square of its size.
const MAX_SYNTHETIC_CPUS: u64 = 8192;
const MAX_XML_BYTES: u64 = 64 << 20;

type Failure = Box<dyn error::Error>;

/// This machine, without and with its caches. A proxy may plan a thousand jobs a second.
static THIS_MACHINE: [OnceLock<Machine>; 2] = [const { OnceLock::new() }; 2];
static LOADING: Mutex<()> = Mutex::new(());

/// The Intel cards of two tiles, by PCI device id, for when no driver says so.
const INTEL_TWO_TILES: [u16; 4] = [0x0b69, 0x0bd0, 0x0bd5, 0x0bd6];

/// Whether [`load`] has the answer for `request` already.
pub(super) fn is_loaded(request: &BindRequest) -> bool {
    THIS_MACHINE[usize::from(request.needs_caches())]
        .get()
        .is_some()
}

/// Reads this machine, without its GPUs.
pub(super) fn load(request: &BindRequest) -> Result<Machine, Error> {
    if request.near_device.is_some() {
        let builder = || live(request.needs_caches());
        let topology = build(|| Ok(builder()?.with_io_type_filter(TypeFilter::KeepImportant)?))?;
        return Ok(machine(&topology, request));
    }
    let known = &THIS_MACHINE[usize::from(request.needs_caches())];
    let _one_load_at_a_time = known.get().is_none().then(|| LOADING.lock());
    if let Some(machine) = known.get() {
        return Ok(machine.clone());
    }
    let topology = build(|| live(request.needs_caches()))?;
    Ok(known.get_or_init(|| machine(&topology, request)).clone())
}

/// Reads this machine ahead of need, so that a later plan of the default binding does not have to.
pub fn preload_topology() {
    // That plan tries again, and reports the error.
    let _ = load(&BindRequest::default());
}

/// The GPUs on this machine's PCI bus now, in bus order.
pub(super) fn gpus_on_bus() -> Result<Vec<Gpu>, Error> {
    let builder = || Ok(live(false)?.with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepAll)?);
    Ok(gpus(&build(builder)?))
}

/// Reads the machine in an XML file or synthetic description.
pub(super) fn load_described(
    source: &str,
    request: &BindRequest,
) -> Result<(Machine, Vec<Gpu>), Error> {
    let load = || -> Result<_, Failure> {
        let (mut builder, refusal) = described(source)?;
        if request.gpus.is_some() || request.near_device.is_some() {
            builder = builder.with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepAll)?;
            builder = builder.with_type_filter(ObjectType::OSDevice, TypeFilter::KeepAll)?;
        }
        let topology = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED)?.build();
        let topology = topology.map_err(|_| refusal)?;
        Ok((machine(&topology, request), gpus(&topology)))
    };
    load().map_err(|error| Error::Topology(error.to_string()))
}

fn build(builder: impl FnOnce() -> Result<TopologyBuilder, Failure>) -> Result<Topology, Error> {
    let topology = builder().and_then(|builder| {
        Ok(builder
            .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
            .build()?)
    });
    topology.map_err(|error| Error::Topology(error.to_string()))
}

/// This machine. Where hwloc reads it from XML, the caches always stay: hwloc gives the NUMA nodes
/// and devices of a cache that it drops to that cache's parent, which loses their locality.
fn live(with_caches: bool) -> Result<TopologyBuilder, Failure> {
    if with_caches || env::var_os("HWLOC_XMLFILE").is_some() {
        return this_machine();
    }
    Ok(this_machine()?.with_cpu_cache_type_filter(TypeFilter::KeepNone)?)
}

/// The whole of this machine as hwloc XML, which MPI libraries can read instead of probing.
pub fn topology_xml() -> Result<String, Error> {
    let topology = build(|| Ok(this_machine()?.with_io_type_filter(TypeFilter::KeepImportant)?))?;
    match topology.export_xml(XMLExportFlags::empty()) {
        Ok(xml) => Ok(xml.as_str().to_owned()),
        Err(error) => Err(Error::Topology(error.to_string())),
    }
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

/// A builder for `source`, and what to say if hwloc cannot build it.
fn described(source: &str) -> Result<(TopologyBuilder, String), Failure> {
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
        return Ok((
            Topology::builder().from_xml(&xml)?,
            xml_refusal(source, &xml),
        ));
    }
    let arity = |word: &str| word.split('(').next()?.rsplit(':').next()?.parse().ok();
    let arities = source.split_whitespace().filter_map(arity);
    if arities.fold(1, u64::saturating_mul) > MAX_SYNTHETIC_CPUS {
        return Err(format!("'{source}' has more than {MAX_SYNTHETIC_CPUS} CPUs").into());
    }
    let refusal = format!(
        "'{source}' is neither a file nor a description like 'package:2 numa:1 core:4 pu:2'"
    );
    match Topology::builder().from_synthetic(source) {
        Ok(builder) => Ok((builder, refusal)),
        Err(_) => Err(refusal.into()),
    }
}

fn xml_refusal(source: &str, xml: &str) -> String {
    let version = xml
        .split_once("<topology version=\"")
        .and_then(|(_, rest)| {
            let (major, minor) = rest.split_once('"')?.0.split_once('.')?;
            Some((major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?))
        });
    match version {
        Some((major @ 3.., minor)) => format!(
            "'{source}' is hwloc XML of version {major}.{minor}, and this build reads up to \
             version 2; write it with 'lstopo --export-xml-flags v2'"
        ),
        _ => format!("'{source}' is not an hwloc XML file"),
    }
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

fn machine(topology: &Topology, request: &BindRequest) -> Machine {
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
        near_device: (request.near_device.as_deref()).and_then(|name| device_cpus(topology, name)),
    }
}

/// The CPUs next to a network device.
fn device_cpus(topology: &Topology, name: &str) -> Option<CpuSet> {
    let is_wanted = |device: &&TopologyObject| match (name, device.attributes()) {
        ("auto", Some(ObjectAttributes::OSDevice(os))) => {
            os.device_type() == OSDeviceType::OpenFabrics
        }
        _ => (device.name()).is_some_and(|own| own.to_bytes() == name.as_bytes()),
    };
    let device = (topology.objects_with_type(ObjectType::OSDevice)).find(is_wanted)?;
    Some(cpus_of(device.first_non_io_ancestor()?))
}

/// The GPUs on the PCI bus, in bus order.
fn gpus(topology: &Topology) -> Vec<Gpu> {
    let gpu = |device: &TopologyObject| {
        let Some(ObjectAttributes::PCIDevice(pci)) = device.attributes() else {
            return None;
        };
        let vendor = Vendor::of_pci_device(pci.vendor_id(), pci.class_id())?;
        let info = |name| {
            let value = device.io_children().find_map(|child| child.info(name))?;
            Some(value.to_string_lossy().into_owned())
        };
        let (domain, bus, slot) = (pci.domain(), pci.bus_id(), pci.bus_device());
        let address = format!("{domain:04x}:{bus:02x}:{slot:02x}.{}", pci.function());
        let tiles = info("LevelZeroSubdevices").and_then(|count| count.parse::<u8>().ok());
        let has_two = vendor == Vendor::Intel && INTEL_TWO_TILES.contains(&pci.device_id());
        Some(Gpu {
            near: cpus_of(device.first_non_io_ancestor()?),
            uuid: info("NVIDIAUUID"),
            tiles: tiles.unwrap_or(if has_two { 2 } else { 1 }).max(1).into(),
            ..Gpu::new(vendor, address)
        })
    };
    let mut gpus: Vec<Gpu> = topology
        .objects_with_type(ObjectType::PCIDevice)
        .filter_map(gpu)
        .collect();
    gpus.sort_by(|a, b| a.address.cmp(&b.address));
    gpus
}
