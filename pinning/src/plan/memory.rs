//! A rank's memory policy. Like a CPU, a NUMA node that is named must be usable.

use serde::{Deserialize, Serialize};

use crate::model::{CpuSet, Error, Level, Machine, Memory};

/// The arguments of `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPolicy {
    /// `mode as i32` is the kernel's value.
    pub mode: MemoryMode,
    /// Empty for [`MemoryMode::Local`].
    pub nodes: CpuSet,
}

/// A mode of `set_mempolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryMode {
    /// `MPOL_BIND`
    Bind = 2,
    /// `MPOL_INTERLEAVE`
    Interleave = 3,
    /// `MPOL_LOCAL`
    Local = 4,
}

pub(super) fn policy(
    memory: &Memory,
    machine: &Machine,
    local_rank: usize,
    cpus: &CpuSet,
) -> Result<Option<MemoryPolicy>, Error> {
    let (mode, nodes) = match memory {
        Memory::FirstTouch => (MemoryMode::Local, CpuSet::default()),
        Memory::Local => {
            let threads = cpus.select(&machine.threads);
            let nodes: CpuSet = threads.iter().filter_map(|t| t.id(Level::Numa)).collect();
            match nodes.and(&machine.nodes) {
                // These CPUs have no usable memory of their own, so the kernel picks the nearest.
                nodes if nodes.is_empty() => (MemoryMode::Local, nodes),
                nodes => (MemoryMode::Bind, nodes),
            }
        }
        Memory::Bind(sets) if sets.is_empty() => return Ok(None),
        Memory::Bind(sets) => (MemoryMode::Bind, sets[local_rank % sets.len()].clone()),
        Memory::Interleave(nodes) => (
            MemoryMode::Interleave,
            nodes.as_ref().unwrap_or(&machine.nodes).clone(),
        ),
    };
    match nodes.without(&machine.nodes) {
        outside if outside.is_empty() => Ok(Some(MemoryPolicy { mode, nodes })),
        outside => Err(Error::NodeOutside {
            outside,
            usable: machine.nodes.clone(),
        }),
    }
}
