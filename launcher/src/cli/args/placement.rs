//! The flags that spread a job over its hosts, and the order in which hosts are looked for:
//! the command line, a variable with a host list or host file, the scheduler.

use std::collections::HashMap;

use clap::Args;

use super::values;
use super::values::{InvalidCount, Variables};
use super::{UsageError, mca, part};
use crate::Job;
use crate::hosts::{self, Allocation, Entry, HostList, Scheduler, fold};
use crate::pinning::{AcrossHosts, BindRequest, Level};
use crate::placement::{Distribution, PlacementRequest};

const HOST_FILES: &[&str] = &["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PALS_HOSTFILE"];
const HOST_LISTS: &[&str] = &["PALS_HOSTLIST", "I_MPI_HYDRA_HOSTS_GROUP"];
const DEFAULT_HOSTS: &str = "OMPI_MCA_orte_default_dash_host";
const DEFAULT_HOST_FILE: &str = "OMPI_MCA_orte_default_hostfile";

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Placement")]
pub(super) struct Flags {
    /// Ranks on each host, whatever its slots; allcores or all for one a core or hardware thread
    #[arg(short = 'N', long, visible_aliases = ["perhost", "npernode", "grr"])]
    #[arg(value_name = "N", value_parser = per_host)]
    ppn: Option<PerHost>,
    /// One rank on each host
    #[arg(long, conflicts_with = "ppn")]
    pernode: bool,
    /// Place ranks on the hosts round-robin, not in blocks
    #[arg(long, visible_alias = "bynode")]
    rr: bool,
    /// Undoes a mapping by node that one of Open MPI's parameters asks for.
    #[arg(long, hide = true)]
    byslot: bool,
    /// Leave these hosts out
    #[arg(long, value_name = "LIST")]
    exclude: Vec<String>,
    /// Leave out the host that rankrun runs on
    #[arg(long, visible_alias = "skip-launch-node")]
    nolocal: bool,
    /// With `user`, ignore the scheduler's allocation; any scheduler is found without this flag
    #[arg(long, value_name = "NAME")]
    rmk: Option<String>,
    /// The value of MPI_UNIVERSE_SIZE: a number, or SYSTEM for the job's slots
    #[arg(long, value_name = "N", value_parser = universe)]
    usize: Option<Universe>,
}

#[derive(Clone, Copy)]
enum PerHost {
    Ranks(u32),
    Cores,
    Threads,
}

fn per_host(text: &str) -> Result<PerHost, InvalidCount> {
    match text {
        "allcores" => Ok(PerHost::Cores),
        "all" => Ok(PerHost::Threads),
        _ => values::count(text).map(PerHost::Ranks),
    }
}

#[derive(Clone, Copy)]
enum Universe {
    Size(u32),
    Slots,
    Default,
}

fn universe(text: &str) -> Result<Universe, InvalidCount> {
    match text.to_ascii_uppercase().as_str() {
        "SYSTEM" => Ok(Universe::Slots),
        "INFINITE" | "0" => Ok(Universe::Default),
        _ => values::count(text).map(Universe::Size),
    }
}

impl Flags {
    /// How ranks are spread over the hosts. `request` learns what a host counts to fill itself.
    pub(super) fn distribution(
        &self,
        request: &mut BindRequest,
        across: &AcrossHosts,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<Distribution, UsageError> {
        let flag = self.ppn.or(self.pernode.then_some(PerHost::Ranks(1)));
        let (ranks_per_host, fill_hosts) = match ranks_per_host(flag, across, variables, notices)? {
            Some(PerHost::Ranks(ranks)) => (Some(ranks), false),
            Some(cpus @ (PerHost::Cores | PerHost::Threads)) => {
                request.count_threads |= matches!(cpus, PerHost::Threads);
                request.default_slots = None;
                (None, true)
            }
            None => (None, across.host_decides),
        };
        Ok(Distribution {
            ranks_per_host,
            cyclic: self.rr || across.cyclic && !self.byslot,
            sequential: across.sequential,
            fill_hosts,
        })
    }

    pub(super) fn apply(
        self,
        job: &mut Job,
        hosts: Option<HostList>,
        across: AcrossHosts,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let allocation = find_allocation(self.rmk.clone(), variables)?;
        let is_scheduled = !matches!(allocation, Ok(None));
        let sequence = across.host_file.as_ref().map(HostList::from_file);
        let hosts = find_hosts(sequence.transpose()?.or(hosts), is_scheduled, variables)?;
        match allocation {
            Ok(Some(allocation)) => _ = job.allocation(allocation),
            // An unreadable allocation matters only if no hosts were given: under Torque,
            // `PBS_NODEFILE` is set on every host but exists only on the first.
            Err(error) if hosts.is_none() => return Err(error.into()),
            _ => {}
        }
        match (hosts, job.pinning_request().default_slots) {
            (Some(hosts), Some(slots)) if slots.level == Level::Host && !is_scheduled => {
                job.hosts(with_default_slots(hosts, slots.count));
            }
            (Some(hosts), _) => _ = job.hosts(hosts),
            (None, _) => {}
        }
        if let Some(hosts) = part::host_list("--exclude", &self.exclude)? {
            job.exclude(hosts);
        }
        if let Some(rank_by) = across.rank_by {
            job.rank_by(rank_by);
        }
        let mut request = job.pinning_request().clone();
        let distribution = self.distribution(&mut request, &across, variables, notices)?;
        if let Some(ranks) = distribution.ranks_per_host {
            job.ranks_per_host(ranks);
        }
        job.pinning(request)
            .cyclic(distribution.cyclic)
            .sequential(distribution.sequential)
            .fill_hosts(distribution.fill_hosts)
            .skip_this_host(self.nolocal || across.skip_this_host);
        if let Some(names) = &across.hosts_by_rank {
            follow_rank_file(job, names)?;
        }
        // Inside a pool, the hosts are not known yet.
        if !self.exclude.is_empty() && !variables.is_inside_pool() {
            let unmatched = fold(job.placement_request().excluded_in_vain());
            if !unmatched.is_empty() {
                notices.push(format!("--exclude {unmatched} matches no host of the job"));
            }
        }
        match variables.flag_or(self.usize, &["MPIEXEC_UNIVERSE_SIZE"], universe)? {
            Some(Universe::Size(size)) => _ = job.universe_size(size),
            Some(Universe::Slots) => _ = job.universe_of_slots(true),
            Some(Universe::Default) | None => {}
        }
        Ok(())
    }
}

/// The scheduler's allocation, unless `-rmk` or Open MPI's `ras` says to ignore it. The inner error
/// is that of reading it.
fn find_allocation(
    rmk: Option<String>,
    variables: &Variables,
) -> Result<Result<Option<Allocation>, hosts::Error>, UsageError> {
    const REQUIRED: &str = "OMPI_MCA_orte_allocation_required";
    let rmk = variables.flag_or(rmk, &["HYDRA_RMK", "I_MPI_HYDRA_RMK"], str::parse)?;
    let ras = variables.get("OMPI_MCA_ras").unwrap_or_default();
    let is_allowed = |allocation: &Allocation| {
        let components: &[_] = match allocation.scheduler {
            Scheduler::Pbs | Scheduler::Torque => &["tm", "pbs"],
            Scheduler::Slurm => &["slurm"],
            Scheduler::Sge => &["gridengine"],
            Scheduler::Lsf => &["lsf"],
        };
        let ras = ras.to_string_lossy();
        let mut allowed = components.iter().map(|it| mca::allows(&ras, it));
        match ras.starts_with('^') {
            true => allowed.all(|is_allowed| is_allowed),
            false => allowed.any(|is_allowed| is_allowed),
        }
    };
    let allocation = match rmk.as_deref() {
        Some("user") => Ok(None),
        _ => Allocation::from_vars(|name| variables.inherited(name)),
    };
    let allocation = allocation.map(|found| found.filter(is_allowed));
    let is_required = variables.flag_or(None, &[REQUIRED], values::boolean)? == Some(true);
    if is_required && matches!(allocation, Ok(None)) {
        let label = variables.label(REQUIRED);
        return Err(UsageError(format!(
            "{label} allows jobs only inside a scheduler's allocation; submit this one"
        )));
    }
    Ok(allocation)
}

/// The hosts of the command line, or else those of a variable or an Open MPI parameter.
fn find_hosts(
    typed: Option<HostList>,
    is_scheduled: bool,
    variables: &Variables,
) -> Result<Option<HostList>, UsageError> {
    // An allocation or a pool overrides the defaults in a parameter file.
    let parameter = |name| {
        let (label, value) = variables.first(&[name])?;
        let is_overridden =
            variables.is_from_file(name) && (is_scheduled || variables.is_inside_pool());
        (value != "none" && !is_overridden).then_some((label, value))
    };
    // Looked up even if unused, since a parameter that nothing reads gets a notice.
    let (list, file) = (parameter(DEFAULT_HOSTS), parameter(DEFAULT_HOST_FILE));
    if typed.is_some() {
        return Ok(typed);
    }
    let (name, hosts) = match (
        variables.first(HOST_LISTS),
        variables.first(HOST_FILES),
        list,
        file,
    ) {
        (Some((name, list)), ..) | (None, None, Some((name, list)), _) => {
            (name, HostList::parse(&list.to_string_lossy()))
        }
        (_, Some((name, path)), ..) => (name, HostList::from_file(path)),
        (.., Some((name, path))) => match HostList::from_file(path) {
            // Open MPI installs a default host file that holds only comments.
            Err(hosts::Error::EmptyFile { .. }) => return Ok(None),
            hosts => (name, hosts),
        },
        _ => return Ok(None),
    };
    (hosts.map(Some)).map_err(|error| UsageError(format!("{name}: {error}")))
}

/// Gives `slots` to each name that would otherwise stand for its host's cores.
fn with_default_slots(hosts: HostList, slots: u32) -> HostList {
    if !hosts.bare_names_are_cores() {
        return hosts;
    }
    let mut lines = HashMap::<_, usize>::new();
    hosts
        .names()
        .for_each(|name| *lines.entry(name).or_default() += 1);
    let counted = |entry: &Entry| match (entry.slots(), lines[entry.name()]) {
        (None, 1) => entry.clone().with_slots(slots),
        _ => entry.clone(),
    };
    hosts.entries().iter().map(counted).collect()
}

/// The first of `-ppn`, a mapping's count or rank file, and the variables for `-ppn`.
fn ranks_per_host(
    flag: Option<PerHost>,
    across: &AcrossHosts,
    variables: &Variables,
    notices: &mut Vec<String>,
) -> Result<Option<PerHost>, UsageError> {
    const NAMES: &[&str] = &["I_MPI_PERHOST", "PALS_PPN", "HYDRA_PPN"];
    let lists_ranks = across.sequential || across.hosts_by_rank.is_some();
    let has_variable = variables.first(NAMES).is_some();
    let mut mapped = across.ranks_per_host;
    if across.mapping_is_default && (flag.is_some() || lists_ranks || has_variable) {
        mapped = None;
    }
    let winner = match flag {
        Some(PerHost::Ranks(typed)) if Some(typed) == mapped => None,
        Some(_) => Some("-ppn"),
        None => lists_ranks.then_some("the mapping or rank file"),
    };
    match (winner.zip(mapped), &across.mapping_variable) {
        (Some((winner, _)), Some(variable)) => {
            notices.push(format!(
                "the count in {variable} has no effect, because {winner} decides"
            ));
            mapped = None;
        }
        (Some((_, mapped)), None) if flag.is_some() => {
            return Err(UsageError(format!(
                "-ppn contradicts --map-by ppr:{mapped}:node; give only one of them"
            )));
        }
        _ => {}
    }
    let is_mapped =
        mapped.is_some() || lists_ranks || across.host_decides && !across.mapping_is_default;
    let mut chosen = flag.or(mapped.map(PerHost::Ranks));
    if flag.is_none()
        && let Some((name, _)) = variables.first(NAMES)
    {
        match variables.flag_or(None, NAMES, per_host)? {
            Some(PerHost::Ranks(ranks)) if mapped == Some(ranks) => {}
            _ if is_mapped => notices.push(format!(
                "{name} has no effect, because the mapping or rank file decides"
            )),
            // These are Intel MPI's defaults, which a scheduler's slot counts override there too.
            Some(PerHost::Cores | PerHost::Threads) => {
                notices.push(format!("{name} has no effect unless it is a number"))
            }
            ranks => chosen = ranks,
        }
    }
    Ok(chosen)
}

/// Puts each rank on the host that `names` has for it, and refuses whatever would move one.
fn follow_rank_file(job: &mut Job, names: &[String]) -> Result<(), UsageError> {
    let wanted = job.placement_request();
    if wanted.ranks_per_host.is_some()
        || wanted.fill_hosts
        || wanted.cyclic
        || wanted.parts.iter().any(|part| part.hosts.is_some())
    {
        return Err(UsageError("a rank file places every rank, so it does not go with -ppn, -rr, --map-by node or ppr, or a program's own hosts".into()));
    }
    let ranks = wanted
        .parts
        .iter()
        .map(|part| part.ranks.unwrap_or(1) as usize);
    let ranks: usize = ranks.sum();
    if ranks > names.len() {
        return Err(UsageError(format!(
            "the job has {ranks} ranks, but no line of the rank file places rank {}",
            names.len()
        )));
    }

    let hosts_of = |request: &PlacementRequest| {
        request
            .hosts()
            .map_err(|error| UsageError(error.to_string()))
    };
    let is_relative = names.iter().any(|name| name.starts_with("+n"));
    let known = if is_relative {
        hosts_of(&wanted)?
    } else {
        Vec::new()
    };
    // A host keeps the user and port of its entry in the host list.
    let listed = wanted.hosts.iter().flat_map(HostList::entries);
    let listed: HashMap<_, _> = listed.rev().map(|entry| (entry.name(), entry)).collect();
    let entry = |name: &String| {
        let name = match name
            .strip_prefix("+n")
            .and_then(|index| index.parse::<usize>().ok())
        {
            None => name,
            Some(index) => known.get(index).map(|host| &host.name).ok_or_else(|| {
                UsageError(format!(
                    "the rank file names {name}, but the job's last host is +n{}",
                    known.len() - 1
                ))
            })?,
        };
        let entry = listed
            .get(name.as_str())
            .map_or_else(|| Entry::new(name), |&entry| Ok(entry.clone()));
        let entry = entry.map_err(|error| UsageError(format!("the rank file: {error}")))?;
        Ok(entry.with_slots(1))
    };
    job.hosts(
        names
            .iter()
            .map(entry)
            .collect::<Result<HostList, UsageError>>()?,
    );

    if wanted.skip_this_host || !wanted.exclude.is_empty() {
        let mut request = job.placement_request();
        let kept = hosts_of(&request)?;
        (request.exclude, request.skip_this_host) = Default::default();
        // Both lists have the same order, so the first host that differs is an excluded one.
        let mut all = hosts_of(&request)?.into_iter().enumerate();
        if let Some((_, host)) = all.find(|(index, host)| kept.get(*index) != Some(host)) {
            return Err(UsageError(format!(
                "the rank file places ranks on {}, which is to be left out",
                host.name
            )));
        }
    }
    Ok(())
}
