//! The one `srun` that starts every proxy of a Slurm job.
//!
//! Its step takes all that the job has on each host and binds nothing, so a proxy sees the job's
//! whole cpuset. It overlaps other steps, so launches can run side by side.

use std::ffi::OsString;

use super::command::EnvChange;
use super::connect_back::Ticket;
use crate::host_names::fold;

const OPTIONS: [&str; 8] = [
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--mpi=none",
    "--input=none",
    "--chdir=/",
    // When one proxy ends, the launcher decides what becomes of the others.
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
];

/// Variables that srun would take for options. They describe the job's ranks, not its proxies,
/// and would shrink the step, misplace it or divert its words.
const WITHHELD: [&str; 22] = [
    "SLURM_BCAST",
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_MEM_BIND",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_STDERRMODE",
    "SLURM_STDOUTMODE",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
];

/// srun's options for one proxy on each of `hosts`.
pub(super) fn options(hosts: &[String]) -> impl Iterator<Item = OsString> {
    let counted = [
        format!("--nodelist={}", node_list(hosts)),
        format!("--nodes={}", hosts.len()),
        format!("--ntasks={}", hosts.len()),
        // The rest of the environment travels on the link, less what belongs to this host.
        format!("--export={},HOME,PATH,LD_LIBRARY_PATH", Ticket::VARIABLE),
    ];
    OPTIONS
        .map(OsString::from)
        .into_iter()
        .chain(counted.map(OsString::from))
}

/// `hosts` as ranges, because one argument holds only 128 KiB. Not every Slurm reads a range that
/// has text after it, so names that do not end in their number are left as they are.
fn node_list(hosts: &[String]) -> String {
    let ends_in_number = |host: &&String| host.ends_with(|c: char| c.is_ascii_digit());
    let (numbered, others): (Vec<_>, Vec<_>) = hosts.iter().partition(ends_in_number);
    let folded = (!numbered.is_empty()).then(|| fold(numbered));
    Vec::from_iter(folded.into_iter().chain(others.into_iter().cloned())).join(",")
}

pub(super) fn environment() -> Vec<EnvChange> {
    // A variable and not `--overlap`, which Slurm before 20.11 neither knows nor needs.
    let overlap = ("SLURM_OVERLAP", Some("1".into()));
    WITHHELD
        .map(|name| (name, None))
        .into_iter()
        .chain([overlap])
        .collect()
}
