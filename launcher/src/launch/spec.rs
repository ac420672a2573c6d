//! Builds the description of a world, from which each host starts its ranks, and refuses a job that
//! cannot be described.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankrun_tree::protocol::pmix;
use rankrun_tree::protocol::{HostId, OutputSpec, ProgramSpec, Run, StdinSpec, WorldSpec};

use crate::hosts::Scheduler;
use crate::job::environment;
use crate::placement::{MAX_RANKS, Placement};
use crate::{Failure, Inherit, InputRanks, Job, Program};

/// The most ranks on one host. Each takes a process and three descriptors.
pub const MAX_RANKS_PER_HOST: u32 = 100_000;

/// The most ranks that have a pane. Each takes two threads, and a few commands of tmux.
const MAX_PANES: usize = 64;

/// The most that a job's arguments and variables may take, in MiB. `execve` accepts about 2.
const MAX_TEXT_MIB: usize = 64;

/// How long a scheduler takes to signal all of a job's processes. PBS signals only the first host's.
const SPREAD_ON_ONE_HOST: Duration = Duration::from_millis(200);
const SPREAD_OVER_HOSTS: Duration = Duration::from_secs(1);

/// Refuses a placement that does not fit the job, as one that an embedder made may not.
pub(super) fn validate_placement(job: &Job, placement: &Placement) -> Result<(), Failure> {
    let size = placement.size();
    let is_known = |run: &crate::placement::Run| {
        (run.host as usize) < placement.hosts.len() && (run.part as usize) < job.programs.len()
    };
    let absent = |ranks: &InputRanks| match ranks {
        InputRanks::Some(ranks) => ranks.iter().copied().find(|&rank| rank >= size),
        InputRanks::All => None,
    };
    let problem = if !(1..=MAX_RANKS).contains(&size) {
        format!("the placement has {size} ranks; it must have 1 to {MAX_RANKS}")
    } else if !placement.runs.iter().all(is_known) {
        "the placement names a host or a program that the job does not have".into()
    } else if job.framework.is_some() && job.binds_by_program() {
        // A framework's ranks find their GPU by local rank, which needs one order for the host.
        "the programs of a PyTorch or JAX job must have the same binding and GPU flags".into()
    } else if let Some(rank) = absent(&job.pane_ranks) {
        format!(
            "rank {rank} is to have a pane, but the last rank is {}",
            size - 1
        )
    } else if let count = job.pane_ranks.among(size).len()
        && count > MAX_PANES
    {
        format!(
            "{count} ranks are to have a pane, and the limit is {MAX_PANES}; choose some, as in --tmux 0,2-4"
        )
    } else if let Some(rank) = absent(&job.stdin_ranks) {
        format!(
            "standard input is to go to rank {rank}, but the last rank is {}",
            size - 1
        )
    } else {
        return Ok(());
    };
    Err(Failure::Invalid(problem))
}

/// Refuses a job that can be placed but cannot be started.
pub(super) fn validate_launch(job: &Job, placement: &Placement) -> Result<(), Failure> {
    let is_bare_host = job.hosts.is_none()
        && placement
            .hosts
            .iter()
            .all(|host| host.name == job.caller.host);
    if is_bare_host && job.virtual_hosts.is_none() && job.launcher.enters_containers() {
        return Err(Failure::Invalid(
            "a container launcher needs the containers' names; give them with -hosts".into(),
        ));
    }
    // A larger description would not fit a link's frame, and would close links that a pool shares.
    let megabytes = text_size(job) >> 20;
    if megabytes >= MAX_TEXT_MIB {
        return Err(Failure::Invalid(format!(
            "the job's arguments and variables take {megabytes} MiB, and the limit is {MAX_TEXT_MIB} MiB"
        )));
    }
    let mut loads = placement.hosts.iter().zip(placement.ranks_by_host());
    match loads.find(|(_, ranks)| *ranks > MAX_RANKS_PER_HOST) {
        Some((host, ranks)) => Err(Failure::Invalid(format!(
            "{} would get {ranks} ranks, and the limit for a host is {MAX_RANKS_PER_HOST}",
            host.name
        ))),
        None => Ok(()),
    }
}

/// About how many bytes the job's programs, arguments and variables take in its description.
fn text_size(job: &Job) -> usize {
    let size = |variables: &[(OsString, OsString)]| -> usize {
        variables
            .iter()
            .map(|(name, value)| name.len() + value.len() + 8)
            .sum()
    };
    let mut filters: Vec<_> = job.programs.iter().map(|p| &p.inherit).collect();
    filters.dedup();
    let of_program = |program: &Program| {
        let args = program.args.iter().map(|arg| arg.len() + 4);
        program.name.len() + args.sum::<usize>() + size(&program.env)
    };
    let programs: usize = job.programs.iter().map(of_program).sum();
    programs + size(&job.caller.variables) + filters.len() * size(&job.env)
}

/// The job's binding request, as the planner gets it.
pub(crate) fn pinning(job: &Job) -> rankrun_pinning::BindRequest {
    let mut request = job.pinning.clone();
    if job.framework.is_some() {
        // Its ranks choose the device that has their local rank's number, and NCCL must see the rest.
        let gpus = request
            .gpus
            .get_or_insert_with(|| rankrun_pinning::GpuRequest {
                per_rank: 1,
                shared: true,
                optional: true,
                ..Default::default()
            });
        gpus.keep_visible = true;
    }
    with_host_source(job, request)
}

/// Notes in `request` whether the hosts of `job` came from a scheduler or from a list.
pub(super) fn with_host_source(
    job: &Job,
    mut request: rankrun_pinning::BindRequest,
) -> rankrun_pinning::BindRequest {
    request.scheduled |= job.allocation.is_some();
    let has_list = job.hosts.is_some() || job.programs.iter().any(|p| p.hosts.is_some());
    // Virtual hosts share their CPUs, and each would bind its first rank to the same ones.
    request.host_list |= has_list && job.virtual_hosts.is_none();
    request
}

/// The description of `job`'s world. `ids` has the id of each of the placement's hosts that is up.
///
/// The world has no standard input, and its output is discarded.
pub(crate) fn describe(
    job: &Job,
    pinning: rankrun_pinning::BindRequest,
    placement: &Placement,
    ids: &[Option<HostId>],
) -> Result<WorldSpec, Failure> {
    // Two names of the launcher's host share a proxy, and so are one host from here on.
    let (mut hosts, mut indices) = (Vec::new(), HashMap::new());
    let mut index_of = |host: u32| {
        let id = ids[host as usize];
        *indices.entry(id.ok_or(host)).or_insert_with(|| {
            hosts.push((
                id.unwrap_or(u32::MAX),
                placement.hosts[host as usize].name.clone(),
            ));
            hosts.len() as u32 - 1
        })
    };
    let runs = placement.runs.iter().filter(|run| run.count > 0);
    let runs = runs.map(|run| Run {
        host: index_of(run.host),
        program: run.part,
        count: run.count,
    });
    let runs: Vec<_> = runs.collect();

    // MPI libraries name shared memory after the world, so the name must be unique on a host.
    let name = format!(
        "rankrun_{:016x}",
        RandomState::new().hash_one(std::process::id())
    );
    let mut world = rankrun_pmi::WorldInfo::new(name, placement.size());
    let pmix = pmix_settings(job, placement)?;
    // A single host without a count has a slot for each CPU, as it does for PMIx.
    let cpus = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    let slots = || pmix.slots.unwrap_or_else(|| cpus().max(placement.size()));
    world.universe_size = job
        .universe_size
        .or_else(|| job.universe_of_slots.then(slots));
    world.process_mapping =
        rankrun_pmi::process_mapping(runs.iter().map(|run| (run.host, run.count)));

    let mut filters: Vec<&Inherit> = Vec::new();
    let programs = job.programs.iter().map(|program| {
        let filter = program
            .inherit
            .as_ref()
            .or(job.inherit.as_ref())
            .unwrap_or(&Inherit::All);
        let index = filters
            .iter()
            .position(|known| *known == filter)
            .unwrap_or_else(|| {
                filters.push(filter);
                filters.len() - 1
            });
        program_spec(job, program, index as u32, filter)
    });
    let signal_delay = match job
        .allocation
        .as_ref()
        .map(|allocation| allocation.scheduler)
    {
        None => Duration::ZERO,
        Some(Scheduler::Slurm | Scheduler::Lsf) if hosts.len() > 1 => SPREAD_OVER_HOSTS,
        Some(_) => SPREAD_ON_ONE_HOST,
    };
    let host_settings = placement.hosts.iter().zip(ids).filter_map(|(host, id)| {
        let has_settings = host.binding.is_some() || host.interface.is_some();
        Some((id.filter(|_| has_settings)?, host.clone()))
    });
    let host_settings = Vec::from_iter(host_settings);
    Ok(WorldSpec {
        signal_delay,
        programs: programs.collect::<Result<_, _>>()?,
        environments: filters
            .into_iter()
            .map(|filter| environment::layers(job, filter))
            .collect(),
        pmix,
        world,
        hosts,
        runs,
        inheritance: job.caller.inheritance.clone(),
        stdin: StdinSpec::Ranks(Vec::new()),
        outputs: [OutputSpec::Null, OutputSpec::Null],
        on_terminal: false,
        label: job.label.clone(),
        stdio: Default::default(),
        pmi_port: job.pmi_port,
        // JAX reads Open MPI's names.
        rank_aliases: job.rank_aliases || job.framework == Some(crate::Framework::Jax),
        rendezvous: None,
        hold: pinning.may_be_refused() || !host_settings.is_empty(),
        starts_stopped: false,
        host_settings,
        staged: None,
        restarts: Default::default(),
        pinning,
        shares: Vec::new(),
        caller_context: Default::default(),
    })
}

fn pmix_settings(job: &Job, placement: &Placement) -> Result<pmix::PmixSettings, Failure> {
    let secret =
        pmix::generate_secret().map_err(|error| Failure::system("make a secret", &error))?;
    let hosts = placement.hosts.iter().zip(placement.ranks_by_host());
    let slots = hosts.map(|(host, ranks)| host.slots.unwrap_or(1).max(ranks));
    let is_counted = !matches!(&placement.hosts[..], [host] if host.slots.is_none());
    let slots = is_counted.then(|| slots.fold(0, u32::saturating_add).min(MAX_RANKS));
    Ok(pmix::PmixSettings {
        secret,
        slots,
        parent: None,
        is_fault_tolerant: job.is_fault_tolerant,
        process_sets: process_sets(job, placement)?,
    })
}

fn process_sets(job: &Job, placement: &Placement) -> Result<Vec<pmix::ProcessSet>, Failure> {
    let (mut sets, mut first) = (BTreeMap::<&String, Vec<_>>::new(), 0);
    for run in &placement.runs {
        if let Some(name) = &job.programs[run.part as usize].process_set {
            sets.entry(name).or_default().push(first..first + run.count);
        }
        first += run.count;
    }
    // PMIx lists the names in one C string, with commas between them.
    let set = |(name, ranks): (&String, _)| match name.is_empty() || name.contains([',', '\0']) {
        true => Err(Failure::Invalid(format!(
            "{name:?} cannot name a process set; a name is not empty, and has no comma"
        ))),
        false => Ok(pmix::ProcessSet {
            name: name.clone(),
            ranks,
        }),
    };
    sets.into_iter().map(set).collect()
}

fn program_spec(
    job: &Job,
    program: &Program,
    environment: u32,
    filter: &Inherit,
) -> Result<ProgramSpec, Failure> {
    let chosen = program.directory.as_deref().or(job.directory.as_deref());
    let search = program.search.iter().chain(&job.search);
    let mut spec = ProgramSpec {
        name: program.name.clone(),
        args: program.args.clone(),
        directory: chosen.map(PathBuf::from),
        search: search.clone().cloned().collect(),
        environment,
        variables: program.env.clone(),
    };
    // A container has its own file system, so paths are left for it to resolve.
    if job.enters_containers() {
        return Ok(spec);
    }
    let directory = from_callers_directory(job, chosen.unwrap_or(Path::new("")))?;
    spec.search = search
        .map(|path| from_callers_directory(job, path))
        .collect::<Result<Vec<_>, _>>()?;
    if *filter == Inherit::Nothing {
        // The ranks get a plain PATH, but the user named the program with their own in mind.
        spec.search.extend(
            job.caller
                .variable("PATH")
                .into_iter()
                .flat_map(std::env::split_paths),
        );
    }
    let pwd = chosen
        .filter(|_| *filter == Inherit::All && job.env.iter().all(|(name, _)| name != "PWD"))
        .map(|_| ("PWD".into(), directory.clone().into()));
    spec.variables.splice(..0, pwd);
    spec.directory = Some(directory);
    Ok(spec)
}

/// Makes `path` absolute, starting from the caller's working directory.
pub(crate) fn from_callers_directory(job: &Job, path: &Path) -> Result<PathBuf, Failure> {
    match &job.caller.directory {
        _ if path.is_absolute() => Ok(path.into()),
        Some(directory) => Ok(directory.join(path).components().collect()),
        None => Err(Failure::System {
            action: "find the working directory".into(),
            error: "it has been removed".into(),
        }),
    }
}
