//! The one `srun` that starts every proxy of a Slurm job.
//!
//! Its step takes all that the job has on each host and binds nothing, so a proxy sees the job's
//! whole cpuset and all its GPUs. It overlaps other steps, so launches can run side by side.
//!
//! Slurm and a site's `TaskProlog` set variables for each step, such as a Slingshot fabric's, that
//! all ranks must share. So the step has a task on the launcher's host too, which only reports its
//! environment. The proxy there is still forked, and so keeps the caller's descriptors and limits.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::{env, fs};

use super::Role;
use super::command::EnvChange;
use super::method::{BatchCommand, BatchRequest};
use crate::host_names::fold;
use crate::protocol::{GPU_LISTS, Variables};

/// Slurm numbers a job's own steps, such as its batch script, from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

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

/// The variables that show a request for GPUs by job or by task, besides `SLURM_TRES_PER_TASK`.
const GPU_REQUESTS: [&str; 3] = ["SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"];

/// The variables that give the step all the GPUs that the job has on each host, however many that
/// is. They are not options because an older srun would refuse the first.
const ALL_GPUS: [(&str, &str); 2] = [
    // From Slurm 23.11 on. Such a step ignores `--no-kill`, so it is set only where needed.
    ("SLURM_EXTERNAL_LAUNCHER", "1"),
    // Before 23.11. Slurm cannot count by socket in a step, and then takes all of a host's GPUs.
    ("SLURM_GPUS_PER_SOCKET", "1"),
];

/// Variables that srun would take for options. They describe the job's ranks, not its proxies,
/// and would shrink the step, misplace it or redirect its output.
const WITHHELD: [&str; 24] = [
    "SLURM_BCAST",
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPU_BIND",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_MEM_BIND",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_STDERRMODE",
    "SLURM_STDOUTMODE",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SRUN_ERROR",
    "SRUN_OUTPUT",
];

/// The `srun` that starts one task on each host.
pub(super) fn batch_command(request: &BatchRequest<'_>) -> BatchCommand {
    let mut argv: Vec<OsString> = Vec::new();
    for (component, hosts) in by_component(request) {
        let component = component.map(|index| format!("--het-group={index}").into());
        let mut section = request.config.argv(options(&hosts).chain(component), []);
        if !argv.is_empty() {
            // One srun starts the steps of all components, and a colon stands between them.
            section[0] = ":".into();
        }
        argv.extend(section);
        argv.extend(Role::SlurmTask.argv(request.proxy));
        argv.extend(request.local_host.map(OsString::from));
    }
    BatchCommand {
        argv,
        env: environment(),
    }
}

/// The hosts, by the component of a heterogeneous job that they belong to. In any other job that is
/// `None`. The allocation lists the hosts of one component after another.
fn by_component(request: &BatchRequest<'_>) -> BTreeMap<Option<usize>, Vec<String>> {
    let size = |index: u32| env::var(format!("SLURM_JOB_NUM_NODES_HET_GROUP_{index}"));
    let sizes = (0..).map_while(|index| size(index).ok()?.parse::<u32>().ok());
    let ends = Vec::from_iter(sizes.scan(0u32, |end, size| {
        *end = end.saturating_add(size);
        Some(*end)
    }));
    let mut components = BTreeMap::<_, Vec<_>>::new();
    for (host, node_id) in request.hosts.iter().zip(&request.node_ids) {
        let component = ends.iter().position(|&end| node_id.unwrap_or(0) < end);
        components.entry(component).or_default().push(host.clone());
    }
    components
}

/// srun's options for one task on each of `hosts`.
fn options(hosts: &[String]) -> impl Iterator<Item = OsString> {
    // A `TaskProlog` may read any variable, and often sizes thread pools from this withheld one.
    let cpus = env::var("SLURM_CPUS_PER_TASK").map(|cpus| format!(",SLURM_CPUS_PER_TASK={cpus}"));
    let counted = [
        format!("--nodelist={}", node_list(hosts)),
        format!("--nodes={}", hosts.len()),
        format!("--ntasks={}", hosts.len()),
        format!("--export=ALL{}", cpus.unwrap_or_default()),
    ];
    // srun demands this beside a count of GPUs for each socket. It limits nothing in a step.
    let sockets = counts_gpus_by_job_or_task().then_some("--sockets-per-node=1");
    let fixed = OPTIONS.into_iter().chain(sockets).map(OsString::from);
    fixed.chain(counted.map(OsString::from))
}

/// Slurm copies the job's request for GPUs into a step that makes none. A count for each task, or
/// for the whole job, is wrong for a step that has one task on some of the job's hosts.
fn counts_gpus_by_job_or_task() -> bool {
    GPU_REQUESTS.iter().any(|name| env::var_os(name).is_some())
        || env::var("SLURM_TRES_PER_TASK").is_ok_and(|request| request.contains("gres"))
}

/// `hosts` as ranges, because one argument holds only 128 KiB. Not every Slurm reads a range that
/// has text after it, so names that do not end in their number are left as they are.
fn node_list(hosts: &[String]) -> String {
    let ends_in_number = |host: &&String| host.ends_with(|c: char| c.is_ascii_digit());
    let (numbered, others): (Vec<_>, Vec<_>) = hosts.iter().partition(ends_in_number);
    let folded = (!numbered.is_empty()).then(|| fold(numbered));
    Vec::from_iter(folded.into_iter().chain(others.into_iter().cloned())).join(",")
}

/// The variables that srun does not get. A preloaded library is meant for the ranks, and a host
/// without GPUs must not inherit this host's grant.
fn withheld() -> impl Iterator<Item = &'static str> {
    let for_ranks = GPU_LISTS.into_iter().chain([
        "LD_PRELOAD",
        "SLURM_GPUS_ON_NODE",
        "SLURM_JOB_GPUS",
        "SLURM_STEP_GPUS",
    ]);
    WITHHELD.into_iter().chain(GPU_REQUESTS).chain(for_ranks)
}

fn environment() -> Vec<EnvChange> {
    // A variable and not `--overlap`, which Slurm before 20.11 neither knows nor needs.
    let overlap = ("SLURM_OVERLAP", "1");
    let gpus = ALL_GPUS
        .into_iter()
        .filter(|_| counts_gpus_by_job_or_task());
    let set = gpus
        .chain([overlap])
        .map(|(name, value)| (name, Some(value.into())));
    withheld().map(|name| (name, None)).chain(set).collect()
}

/// The variables that a task only inherits from srun. Slurm sets its own anew.
pub(super) fn passed_on() -> Variables {
    let is_passed_on = |name: &OsString| {
        !name.as_encoded_bytes().starts_with(b"SLURM") && withheld().all(|other| name != other)
    };
    env::vars_os()
        .filter(|(name, _)| is_passed_on(name))
        .collect()
}

/// Whether this process is a task of a step that `srun` started, or is below one.
pub fn is_in_step() -> bool {
    let step = env::var("SLURM_STEP_ID")
        .ok()
        .and_then(|id| id.parse::<u32>().ok());
    step.is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

/// Whether the step needs a task on the launcher's host. A launch on that host alone gets a step
/// only if the site sets variables for steps; otherwise the step would only cost time.
pub(super) fn needs_local_task(has_other_hosts: bool) -> bool {
    if has_other_hosts {
        return true;
    }
    let path = env::var_os("SLURM_CONF").unwrap_or("/etc/slurm/slurm.conf".into());
    let read = || fs::read(path).map(|text| sets_step_variables(&String::from_utf8_lossy(&text)));
    !is_in_step() && read().unwrap_or(false)
}

fn sets_step_variables(configuration: &str) -> bool {
    let lines = configuration
        .lines()
        .filter_map(|line| line.split('#').next());
    lines
        .filter_map(|line| line.split_once('='))
        .any(
            |(key, value)| match (&*key.trim().to_ascii_lowercase(), value.trim()) {
                (_, "" | "switch/none") => false,
                (key, _) => matches!(key, "taskprolog" | "switchtype"),
            },
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_prolog_or_a_switch_plugin_sets_variables_for_steps() {
        for plain in [
            "#TaskProlog=/x",
            "TaskProlog=",
            "SwitchType=switch/none # x",
            "Prolog=/x",
        ] {
            assert!(!sets_step_variables(plain), "{plain}");
        }
        for setting in [
            "A=1\n taskprolog = /x",
            "SwitchType=switch/hpe_slingshot\r\n",
        ] {
            assert!(sets_step_variables(setting), "{setting}");
        }
    }
}
