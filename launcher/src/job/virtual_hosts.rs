//! The settings of a job that runs on virtual hosts, and what they mean for its host lists.

use std::time::Duration;

use rankrun_virtual_hosts::IMAGE_VARIABLE;

use crate::hosts::{Entry, HostList, ThisHost};
use crate::{Fault, Job, VirtualHosts};

/// Makes a rank that waits give up its CPU.
const OPEN_MPI_YIELDS: &str = "OMPI_MCA_mpi_yield_when_idle";

/// A fault that a virtual host is to get at a set time.
#[derive(Clone, Debug)]
pub(crate) struct TimedFault {
    pub(crate) fault: Fault,
    pub(crate) host: String,
    pub(crate) delay: Duration,
}

impl Job {
    /// Runs on virtual hosts, which are made for each launch and removed after it.
    ///
    /// They are the job's default hosts, and its host lists may name no others. `localhost` means
    /// the first. A scheduler's allocation and the launcher's bootstrap are not used.
    ///
    /// ```no_run
    /// use rankrun::{Event, Fault, Job, VirtualHosts, blocking};
    ///
    /// fn main() -> Result<(), rankrun::VirtualHostsError> {
    ///     rankrun::serve_if_proxy();
    ///     let mut job = Job::new("sleep");
    ///     let mut job = blocking::spawn(job.arg("600").virtual_hosts(VirtualHosts::new(3)));
    ///     job.find(|event| matches!(event, Event::Started { .. }));
    ///     job.controller().inject(Fault::Kill, "host2")?;
    ///     assert!(job.wait().failures[0].to_string().contains("host2"));
    ///     Ok(())
    /// }
    /// ```
    pub fn virtual_hosts(&mut self, hosts: VirtualHosts) -> &mut Self {
        self.virtual_hosts = Some(hosts);
        self
    }

    /// What [`virtual_hosts`](Self::virtual_hosts) was given.
    pub fn virtual_hosts_request(&self) -> Option<&VirtualHosts> {
        self.virtual_hosts.as_ref()
    }

    /// Gives a virtual host a fault, `delay` after the last rank has started. A restart does not
    /// reset that time, and time spent stopped does not count. For a moment of your own choice, see
    /// [`Controller::inject`](crate::Controller::inject).
    pub fn inject_after(
        &mut self,
        fault: Fault,
        host: impl Into<String>,
        delay: Duration,
    ) -> &mut Self {
        let host = host.into();
        self.faults.push(TimedFault { fault, host, delay });
        self
    }

    /// Whether the ranks run in containers, where the caller's environment and paths do not apply.
    /// They do apply if the caller is in a container of the same image.
    pub(crate) fn enters_containers(&self) -> bool {
        let Some(hosts) = &self.virtual_hosts else {
            return self.launcher.enters_containers();
        };
        let callers = self.caller.variable(IMAGE_VARIABLE);
        (hosts.image_request()).is_some_and(|image| callers != Some(image.name().as_ref()))
    }

    /// The job's list of hosts, or else its virtual hosts.
    pub(crate) fn hosts_or_virtual(&self) -> Option<HostList> {
        let all = |hosts: &VirtualHosts| {
            let entries = hosts.names().iter().map(Entry::new);
            entries.filter_map(Result::ok).collect()
        };
        (self.hosts.clone()).or_else(|| self.virtual_hosts.as_ref().map(all))
    }

    /// Adapts the job to its virtual hosts, if it has any. It loses its allocation, and any name of
    /// this machine becomes the first host, since test suites often write `-host localhost`.
    pub(crate) fn confine_to_virtual_hosts(&mut self) {
        let Some((hosts, first)) =
            (self.virtual_hosts.as_ref()).and_then(|hosts| Some((hosts, hosts.names().first()?)))
        else {
            return;
        };
        self.allocation = None;
        // No host can tell that the ranks of all hosts together outnumber the CPUs.
        if self.caller.variable(OPEN_MPI_YIELDS).is_none() {
            self.env.insert(0, (OPEN_MPI_YIELDS.into(), "1".into()));
        }
        let own_lists = self.programs.iter_mut().map(|program| &mut program.hosts);
        for list in own_lists.chain([&mut self.hosts]).flatten() {
            let names = list.names().map(|name| (name, false));
            let is_here = ThisHost::new(&self.caller.host).among(Vec::from_iter(names).into_iter());
            let renamed = list.entries().iter().zip(is_here).map(|(entry, is_here)| {
                match is_here && hosts.find(entry.name()).is_err() {
                    true => entry.clone().with_name(first),
                    false => entry.clone(),
                }
            });
            *list = HostList::from_iter(renamed).bare_names_as_cores(list.bare_names_are_cores());
        }
    }
}
