//! The flags that bind ranks to CPUs and memory. [`BindOptions`] parses their values.

use std::path::{Path, PathBuf};

use clap::Args;

use super::values;
use super::values::Variables;
use super::{UsageError, gpus};
use crate::Job;
use crate::pinning::{AcrossHosts, BindOptions, BindRequest, Context, CpuSet, Peer, Resolved};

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
    /// Place ranks round-robin by node, socket, numa, core...; ppr:K:OBJECT for K on each; seq for
    /// one on each line of the host file; dist for near the network; add :PE=K for K cores a rank
    #[arg(long, value_name = "WHAT", group = "map")]
    map_by: Option<String>,
    /// Ranks on each socket
    #[arg(long, value_name = "N", value_parser = values::count, group = "map")]
    npersocket: Option<u32>,
    #[arg(long, hide = true, group = "map")]
    bysocket: bool,
    #[arg(long, hide = true, group = "map")]
    bycore: bool,
    /// Number the ranks host by host (slot), object by object (fill), round-robin over the objects (span)
    /// or round-robin over the hosts (node); no rank moves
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
    // RADICAL-Pilot drops its tasks' cores unless `--help` has the word `-rf`.
    #[arg(long, visible_alias = "rf", value_name = "FILE")]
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
    #[command(flatten)]
    gpus: gpus::Flags,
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

impl Context for Variables {
    fn variable(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_string_lossy().into_owned())
    }

    fn describe(&self, name: &str, value: &str) -> String {
        match self.label(name) {
            flag if flag.starts_with('-') => format!("{flag} {value}"),
            label => match label.split_once(' ') {
                Some((name, place)) => format!("{name}={value} {place}"),
                None => format!("{label}={value}"),
            },
        }
    }

    fn is_from_file(&self, name: &str) -> bool {
        Variables::is_from_file(self, name)
    }

    fn peer(&self) -> Option<Peer> {
        Variables::peer(self)?.family
    }
}

impl Flags {
    /// Sets the job's pinning, and returns what the flags imply for placement across hosts. `draws`
    /// is set for a dry run that will draw the binding map.
    pub(super) fn apply(
        self,
        job: &mut Job,
        draws: bool,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<AcrossHosts, UsageError> {
        let ranks = (job.placement_request().parts.iter())
            .try_fold(0, |sum: u32, part| sum.checked_add(part.ranks?));
        let (mut request, across) = self.resolve(ranks, variables, notices)?;
        request.describe |= draws;
        job.pinning(request);
        Ok(across)
    }

    /// The binding, and what the flags imply for placement across hosts. `ranks` is the job's
    /// number of ranks, if the command line gives it.
    pub(super) fn resolve(
        self,
        ranks: Option<u32>,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(BindRequest, AcrossHosts), UsageError> {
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
        let options = BindOptions {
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
            ranks,
        };
        let resolved = options
            .resolve_in(variables)
            .map_err(|error| UsageError(error.to_string()))?;
        let Resolved {
            mut request,
            across_hosts,
            without_effect,
        } = resolved;
        notices.extend(without_effect);
        if let Some(device) = request.near_device.as_ref().filter(|it| *it != "auto") {
            let has_it = |class| Path::new("/sys/class").join(class).join(device).exists();
            if !has_it("infiniband") && !has_it("net") {
                notices.push(format!(
                    "--map-by dist: this host has no device {device:?}; hosts without it are mapped by slot"
                ));
            }
        }
        request.describe |= self.report_bindings;
        request.oversubscribe |= self.oversubscribe;
        request.allow_cpus = self.allow_cpus;
        self.gpus.apply(&mut request, variables)?;
        Ok((request, across_hosts))
    }
}
