//! Which variables the job script changed, as opposed to those that the scheduler set.
//!
//! The job's first process on this host still shows the environment that it was started with, in
//! `/proc`. It is the farthest ancestor of this process that has the job's id among its variables.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use rankrun_tree::protocol::GPU_LISTS;

use crate::hosts::Scheduler;
use crate::job::ancestors::Ancestor;
use crate::job::caller::Caller;

/// Slurm's default limit on a batch script.
const MAX_SCRIPT_BYTES: u64 = 4 << 20;

/// The names of the variables that were set, changed or unset since the job started.
pub(crate) fn changed_variables(caller: &Caller, scheduler: Scheduler) -> BTreeSet<OsString> {
    let job_id = scheduler.job_id_variable();
    let is_of_the_job = |ancestor: &Ancestor| {
        (ancestor.variable(job_id)).is_some_and(|id| caller.variable(job_id) == Some(id))
    };
    let processes = Vec::from_iter(Ancestor::all().take_while(is_of_the_job));
    let mut changed = BTreeSet::new();
    match processes.last() {
        Some(first) => {
            changed.extend(exported_by_scripts(caller, &processes));
            let mut initial: BTreeMap<_, _> = first.variables().collect();
            for (name, value) in caller.variables.iter() {
                if initial.remove(name.as_os_str()) != Some(value) {
                    changed.insert(name.clone());
                }
            }
            changed.extend(initial.into_keys().map(OsString::from));
        }
        // This process has replaced the job's first one, by `exec`. srun and blaunch pass on the
        // caller's variables, so a task's value differs only if the scheduler sets it for the host.
        None if matches!(scheduler, Scheduler::Slurm | Scheduler::Lsf) => {}
        // TM and qrsh pass on those of the submission, which the script may have replaced.
        None => {
            let names = caller.variables.iter().map(|(name, _)| name);
            let is_gpu_list = |name: &OsString| GPU_LISTS.iter().any(|list| name == list);
            changed.extend(names.filter(|name| !is_gpu_list(name)).cloned());
        }
    }
    if scheduler == Scheduler::Slurm {
        changed.extend(narrowed_gpu_lists(caller).map(OsString::from));
    }
    changed
}

/// The GPU lists that the script must have set: Slurm's own are sorted and as long as the host's
/// grant. This test also works after an `exec`, which loses the initial environment.
fn narrowed_gpu_lists(caller: &Caller) -> impl Iterator<Item = &'static str> {
    let granted = caller.variable("SLURM_GPUS_ON_NODE");
    let granted = granted.and_then(|count| count.to_str()?.parse::<usize>().ok());
    let granted = granted.filter(|_| caller.variable("SLURM_STEP_ID").is_none());
    GPU_LISTS.into_iter().filter(move |name| {
        let list = caller.variable(name).map(OsStr::to_string_lossy);
        list.zip(granted).is_some_and(|(list, granted)| {
            let indices = list
                .split_terminator(',')
                .map(|gpu| gpu.parse::<u32>().ok());
            indices.clone().count() != granted || !indices.flatten().is_sorted()
        })
    })
}

/// The variables that a script among `processes` sets to their present value, on a line of the form
/// `export NAME=VALUE`. The environment cannot show that if the scheduler had set the same value, as
/// with `OMP_NUM_THREADS=1` on a first host of one CPU.
fn exported_by_scripts(caller: &Caller, processes: &[Ancestor]) -> Vec<OsString> {
    let script = |Ancestor { pid, .. }: &Ancestor| {
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let mut args = command.split(|&byte| byte == 0).skip(1);
        read_script(OsStr::from_bytes(args.find(|arg| arg.starts_with(b"/"))?))
    };
    let mut names = Vec::new();
    for script in processes.iter().filter_map(script) {
        let exports = script
            .lines()
            .filter_map(|line| line.strip_prefix("export "));
        for word in exports.flat_map(shlex::Shlex::new) {
            if let Some((name, value)) = word.split_once('=')
                && caller.variable(name) == Some(value.as_ref())
            {
                names.push(name.into());
            }
        }
    }
    names
}

/// The text at `path`, if it could be a script. It is read only up to its present size: the log of
/// `strace -o FILE rankrun` grows with every read, and so has no end.
fn read_script(path: &OsStr) -> Option<String> {
    let metadata = fs::metadata(path).ok();
    let size = metadata.filter(Metadata::is_file)?.len();
    if size > MAX_SCRIPT_BYTES {
        return None;
    }
    io::read_to_string(File::open(path).ok()?.take(size)).ok()
}
