//! The flags that spread a job over its hosts, and the order in which hosts are looked for:
//! the command line, a variable that names a host file, the scheduler.

use clap::Args;
use rankrun::Job;
use rankrun::hosts::{Allocation, HostList};

use super::values::{self, Variables};
use super::{UsageError, part};

const HOST_FILES: &[&str] = &[
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
    "PALS_HOSTFILE",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
];

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Placement")]
pub(super) struct Flags {
    /// Ranks on each host, whatever its slots
    #[arg(short = 'N', long, visible_aliases = ["perhost", "npernode", "grr"])]
    #[arg(value_name = "N", value_parser = values::count)]
    ppn: Option<u32>,
    /// One rank on each host
    #[arg(long, conflicts_with = "ppn")]
    pernode: bool,
    /// Deal ranks to the hosts in turn, not in blocks
    #[arg(long, visible_alias = "bynode")]
    rr: bool,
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
enum Universe {
    Size(u32),
    Default,
}

fn universe(text: &str) -> Result<Universe, String> {
    match text.to_ascii_uppercase().as_str() {
        "SYSTEM" | "INFINITE" | "0" => Ok(Universe::Default),
        _ => values::count(text).map(Universe::Size),
    }
}

impl Flags {
    pub(super) fn apply(
        self,
        job: &mut Job,
        hosts: Option<HostList>,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let from_variable = || {
            let (name, path) = variables.first(HOST_FILES)?;
            Some(HostList::from_file(path).map_err(|error| UsageError(format!("{name}: {error}"))))
        };
        let hosts = hosts.map(Ok).or_else(from_variable).transpose()?;
        if self.rmk.as_deref() != Some("user") {
            match Allocation::from_env() {
                Ok(Some(allocation)) => _ = job.allocation(allocation),
                // Only the first host of a Torque job has the nodefile that all of them name.
                Err(error) if hosts.is_none() => return Err(error.into()),
                _ => {}
            }
        }
        if let Some(hosts) = hosts {
            job.hosts(hosts);
        }
        if let Some(hosts) = part::host_list("--exclude", &self.exclude)? {
            job.exclude(hosts);
        }
        job.cyclic(self.rr).skip_this_host(self.nolocal);

        let flag = self.ppn.or(self.pernode.then_some(1));
        let per_host = |text: &str| match text {
            "all" | "allcores" => Ok(None),
            _ => values::count(text).map(Some),
        };
        match variables.unless(flag.map(Some), &["I_MPI_PERHOST", "PALS_PPN"], per_host)? {
            Some(Some(ranks)) => _ = job.ranks_per_host(ranks),
            Some(None) => notices.push("I_MPI_PERHOST has no effect unless it is a number".into()),
            None => {}
        }
        if let Some(Universe::Size(size)) =
            variables.unless(self.usize, &["MPIEXEC_UNIVERSE_SIZE"], universe)?
        {
            job.universe_size(size);
        }
        Ok(())
    }
}
