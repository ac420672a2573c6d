//! The hosts that a scheduler gave to the job, read from its variables and files.
//!
//! A PBS nodefile has one line for each rank that the user asked for, so a line is a slot. `NCPUS`
//! is not read: it describes only the first chunk, and becomes a thread count under `ompthreads`.

use std::ffi::{OsStr, OsString};
use std::fmt;

use super::error::excerpt;
use super::{Entry, Error, Fault, HostList, parse};

/// A batch system whose allocations rankrun reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheduler {
    /// OpenPBS or PBS Professional.
    Pbs,
    /// Torque.
    Torque,
    /// Slurm.
    Slurm,
    /// Grid Engine and its descendants.
    Sge,
    /// IBM Spectrum LSF.
    Lsf,
}

impl Scheduler {
    /// The variable in which the scheduler gives a job its id.
    pub const fn job_id_variable(self) -> &'static str {
        match self {
            Self::Pbs | Self::Torque => "PBS_JOBID",
            Self::Slurm => "SLURM_JOB_ID",
            Self::Sge => "JOB_ID",
            Self::Lsf => "LSB_JOBID",
        }
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Pbs => "PBS",
            Self::Torque => "Torque",
            Self::Slurm => "Slurm",
            Self::Sge => "Grid Engine",
            Self::Lsf => "LSF",
        })
    }
}

/// The hosts and slots of a batch job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The batch system.
    pub scheduler: Scheduler,
    /// The hosts as the scheduler lists them; a bare name is one slot. Under PBS and Torque there
    /// is an entry for each line of the nodefile, so an entry's position is its TM node id.
    pub hosts: HostList,
}

impl Allocation {
    /// The allocation that this process runs in, if any.
    pub fn from_env() -> Result<Option<Self>, Error> {
        Self::from_vars(|name| std::env::var_os(name))
    }

    /// As [`from_env`](Self::from_env), with `lookup` giving the value of each variable.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Option<Self>, Error> {
        let vars = Vars(&lookup);
        // Other schedulers imitate PBS's variables for the sake of old scripts, so PBS comes last.
        let (scheduler, hosts) = if let Some(hosts) = slurm(&vars) {
            (Scheduler::Slurm, hosts)
        } else if let Some(hosts) = lsf(&vars) {
            (Scheduler::Lsf, hosts)
        } else if let Some(hosts) = vars.file("PE_HOSTFILE", sge_line) {
            (Scheduler::Sge, hosts)
        } else if let Some(hosts) = vars.file("PBS_NODEFILE", parse::file_line) {
            let version = lookup("PBS_VERSION").unwrap_or_default();
            let is_torque = version.as_encoded_bytes().starts_with(b"TORQUE");
            (
                if is_torque {
                    Scheduler::Torque
                } else {
                    Scheduler::Pbs
                },
                hosts,
            )
        } else {
            return Ok(None);
        };
        Ok(Some(Self {
            scheduler,
            hosts: hosts?,
        }))
    }
}

/// Slurm's limit on the components of a heterogeneous job.
const MAX_COMPONENTS: u32 = 128;

/// `None` if the variable is unset or empty.
type Found<T> = Option<Result<T, Error>>;

struct Vars<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Vars<'_> {
    fn read<T>(&self, name: &'static str, read: impl Fn(&OsStr) -> Result<T, Error>) -> Found<T> {
        let value = self.0(name).filter(|value| !value.is_empty())?;
        Some(read(&value).map_err(|cause| Error::Variable {
            name,
            cause: Box::new(cause),
        }))
    }

    fn text<T>(&self, name: &'static str, read: impl Fn(&str) -> Result<T, Fault>) -> Found<T> {
        self.read(name, |value| {
            read(&value.to_string_lossy()).map_err(|fault| Error::List { fault })
        })
    }

    fn file(
        &self,
        name: &'static str,
        read_line: fn(&mut HostList, &str) -> Result<(), Fault>,
    ) -> Found<HostList> {
        self.read(name, |path| parse::file(path.as_ref(), read_line))
    }
}

/// The plain variables of a heterogeneous job describe only its first component.
fn slurm(vars: &Vars) -> Found<HostList> {
    let component = |index: u32| {
        let lookup = |name: &str| vars.0(&format!("{name}_HET_GROUP_{index}"));
        slurm_component(&Vars(&lookup))
    };
    let components = Vec::from_iter((0..MAX_COMPONENTS).map_while(component));
    if components.is_empty() {
        return slurm_component(vars);
    }
    let lists: Result<Vec<HostList>, _> = components.into_iter().collect();
    Some(lists.map(|lists| lists.into_iter().flat_map(|list| list.entries).collect()))
}

fn slurm_component(vars: &Vars) -> Found<HostList> {
    let names = vars.text("SLURM_JOB_NODELIST", parse::list);
    let names = names.or_else(|| vars.text("SLURM_NODELIST", parse::list))?;
    Some(names.and_then(|names| {
        let counted = |variable| vars.text(variable, |counts| with_slurm_counts(&names, counts));
        // In a shell that `srun` started, the task counts are that step's and cover fewer hosts.
        match counted("SLURM_TASKS_PER_NODE") {
            Some(Ok(hosts)) => Ok(hosts),
            tasks => counted("SLURM_JOB_CPUS_PER_NODE")
                .or(tasks)
                .unwrap_or(Ok(names)),
        }
    }))
}

/// Pairs names with counts such as `2(x4),1`.
fn with_slurm_counts(names: &HostList, counts: &str) -> Result<HostList, Fault> {
    let mismatch = || Fault::Counts(excerpt(counts));
    let mut entries = names.entries().iter();
    let mut hosts = HostList::default();
    for group in counts.split(',').map(str::trim) {
        let repeated = group
            .strip_suffix(')')
            .and_then(|group| group.split_once("(x"));
        let (slots, times) = repeated.unwrap_or((group, "1"));
        let slots = parse::slots(slots)?;
        for _ in 0..times.parse::<u32>().map_err(|_| mismatch())? {
            hosts.push(
                entries
                    .next()
                    .ok_or_else(mismatch)?
                    .clone()
                    .with_slots(slots),
            );
        }
    }
    if entries.next().is_some() {
        Err(mismatch())
    } else {
        Ok(hosts)
    }
}

fn lsf(vars: &Vars) -> Found<HostList> {
    let pairs = |text: &str| {
        let words: Vec<&str> = text.split_whitespace().collect();
        if words.is_empty() {
            return Err(Fault::Empty);
        }
        words
            .chunks(2)
            .map(|pair| counted(pair[0], pair.get(1).copied(), text))
            .collect()
    };
    vars.text("LSB_MCPU_HOSTS", pairs)
        .or_else(|| vars.file("LSB_DJOB_HOSTFILE", parse::file_line))
        .or_else(|| vars.text("LSB_HOSTS", |text| parse::list(&text.replace(' ', ","))))
}

/// Reads `host slots queue processors`.
fn sge_line(hosts: &mut HostList, line: &str) -> Result<(), Fault> {
    let mut columns = line.split_whitespace();
    hosts.push(counted(
        columns.next().unwrap_or(line),
        columns.next(),
        line,
    )?);
    Ok(())
}

fn counted(name: &str, slots: Option<&str>, context: &str) -> Result<Entry, Fault> {
    let slots = slots.ok_or_else(|| Fault::Counts(excerpt(context)))?;
    Ok(Entry::new(name)?.with_slots(parse::slots(slots)?))
}
