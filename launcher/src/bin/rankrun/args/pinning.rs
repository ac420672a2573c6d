//! The flags that bind ranks to CPUs, memory and GPUs. The library knows what their values mean.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use clap::Args;
use rankrun::Job;
use rankrun::hosts::MAX_FILE_BYTES;
use rankrun::pinning::{AcrossHosts, CpuSet, GpuFile, GpuRequest, Resolved, Spelling};

use super::UsageError;
use super::values::{self, Variables};

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Pinning")]
pub(super) struct Flags {
    /// Bind each rank to none, hwthread, core, l1cache to l3cache, numa or socket; core:K for
    /// several; user:0+1,2+3 for a list
    #[arg(long, value_name = "WHAT", group = "bind")]
    bind_to: Option<String>,
    #[arg(long, hide = true, group = "bind")]
    bind_to_core: bool,
    #[arg(long, hide = true, group = "bind")]
    bind_to_socket: bool,
    #[arg(long, hide = true, group = "bind")]
    bind_to_none: bool,
    /// Deal ranks out to each node, socket, numa, core...; ppr:K:OBJECT for K on each; add :PE=K
    /// for K cores a rank
    #[arg(long, value_name = "WHAT", group = "map")]
    map_by: Option<String>,
    /// Ranks on each socket
    #[arg(long, value_name = "N", value_parser = values::count, group = "map")]
    npersocket: Option<u32>,
    #[arg(long, hide = true, group = "map")]
    bysocket: bool,
    #[arg(long, hide = true, group = "map")]
    bycore: bool,
    /// Number the ranks in blocks (slot, fill), round the objects (span) or round the hosts (node)
    #[arg(long, value_name = "HOW")]
    rank_by: Option<String>,
    /// Cores for each rank
    #[arg(long, alias = "cpus-per-rank", value_name = "N", value_parser = values::count)]
    cpus_per_proc: Option<u32>,
    /// Use only these cores, counted from 0 inside the cpuset
    #[arg(long, alias = "cpu-list", value_name = "LIST")]
    cpu_set: Option<String>,
    /// Count hardware threads where cores are counted
    #[arg(long)]
    use_hwthread_cpus: bool,
    /// Take each rank's host and cores from lines such as `rank 0=a slot=2-3`
    #[arg(long, alias = "rf", value_name = "FILE")]
    rankfile: Option<PathBuf>,
    /// Bind by none, depth, thread, core, numa, socket, list:0-3:4-7 or mask:0xf,0xf0
    #[arg(long, alias = "cpu_bind", value_name = "HOW")]
    cpu_bind: Option<String>,
    /// Hardware threads for each rank
    #[arg(short, long, value_name = "N", value_parser = values::count)]
    depth: Option<u32>,
    /// Intel's pinning parameters, such as "domain=socket;order=scatter"
    #[arg(long, value_name = "PARAMETERS")]
    binding: Option<String>,
    /// Take memory by local, firsttouch, bind:NODES, interleave[:NODES], list:0:1 or mask:1,2
    #[arg(long, visible_alias = "membind", value_name = "HOW")]
    mem_bind: Option<String>,
    /// Give each rank this many GPUs, the nearest of those that the job was granted
    #[arg(long, visible_alias = "gpus-per-proc", value_name = "N", value_parser = gpu_count)]
    gpus_per_rank: Option<u32>,
    /// Let ranks share GPUs when there are too few
    #[arg(long, requires = "gpus_per_rank")]
    share_gpus: bool,
    /// Use only these CPUs, by the kernel's numbers, as a cpuset would
    #[arg(long, value_name = "LIST")]
    allow_cpus: Option<CpuSet>,
    /// Say nothing when ranks must share cores
    #[arg(long, overrides_with = "oversubscribe")]
    oversubscribe: bool,
    /// Show the masks that the kernel gave the ranks
    #[arg(long)]
    report_bindings: bool,
    /// Plan for an hwloc XML file or a description such as "package:2 core:4 pu:2"; implies --dry-run
    #[arg(long, value_name = "MACHINE")]
    pub(super) topology: Option<String>,
}

/// Hydra's `auto` is its default, which leaves the GPUs alone.
fn gpu_count(text: &str) -> Result<u32, &'static str> {
    match text {
        _ if text.eq_ignore_ascii_case("auto") => Ok(0),
        _ => text.parse().map_err(|_| "give a whole number, or auto"),
    }
}

impl Flags {
    /// Returns what the flags say about hosts. `draws` is for a dry run that will draw them.
    pub(super) fn apply(
        self,
        job: &mut Job,
        draws: bool,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<AcrossHosts, UsageError> {
        let shorthand = |flags: &[(bool, &str)]| {
            flags
                .iter()
                .find(|(given, _)| *given)
                .map(|&(_, value)| value.into())
        };
        let bind_to = [
            (self.bind_to_core, "core"),
            (self.bind_to_socket, "socket"),
            (self.bind_to_none, "none"),
        ];
        let map_by = (self.npersocket.map(|ranks| format!("ppr:{ranks}:socket"))).or(shorthand(&[
            (self.bysocket, "socket"),
            (self.bycore, "core"),
        ]));
        let spelling = Spelling {
            bind_to: self.bind_to.or(shorthand(&bind_to)),
            map_by: self.map_by.or(map_by),
            rank_by: self.rank_by,
            cpu_set: self.cpu_set,
            use_hwthread_cpus: self.use_hwthread_cpus,
            cpus_per_proc: self.cpus_per_proc,
            rankfile: self.rankfile,
            binding: self.binding,
            cpu_bind: self.cpu_bind,
            depth: self.depth,
            mem_bind: self.mem_bind,
        };
        let env = |name: &str| Some(variables.get(name)?.to_string_lossy().into_owned());
        let resolved = spelling
            .resolve(&env)
            .map_err(|error| UsageError(error.to_string()))?;
        let Resolved {
            mut request,
            across_hosts,
            without_effect,
        } = resolved;
        notices.extend(without_effect);
        request.describe |= self.report_bindings || draws;
        request.oversubscribe |= self.oversubscribe;
        request.allow_cpus = self.allow_cpus;
        if let Some(per_rank) = self.gpus_per_rank.filter(|&count| count > 0) {
            let (shared, file) = (self.share_gpus, gpu_file(variables)?);
            request.gpus = Some(GpuRequest {
                per_rank,
                shared,
                file,
                granted: None,
            });
        }
        job.pinning(request);
        Ok(across_hosts)
    }
}

fn gpu_file(variables: &Variables) -> Result<Option<GpuFile>, UsageError> {
    let Some(path) = variables.get("PBS_GPUFILE") else {
        return Ok(None);
    };
    let read = || -> Result<GpuFile, Box<dyn std::error::Error>> {
        let mut text = String::new();
        let size = File::open(&path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_string(&mut text)?;
        if size as u64 > MAX_FILE_BYTES {
            return Err(format!("the file is over {} MiB", MAX_FILE_BYTES >> 20).into());
        }
        Ok(text.parse()?)
    };
    let explain = |error| UsageError(format!("PBS_GPUFILE={}: {error}", path.display()));
    read().map(Some).map_err(explain)
}
