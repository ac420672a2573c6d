//! [`RunningHosts`]: finds hosts by name, and remembers their faults.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::backend::Backend;
use crate::{Fault, VirtualHosts, VirtualHostsError};

/// Virtual hosts that are up. Dropping this removes them, and waits until they are gone.
#[derive(Debug)]
pub struct RunningHosts {
    description: VirtualHosts,
    backend: Box<dyn Backend>,
    /// For each host, the faults that are in effect. A killed host has no other.
    faults: Vec<Mutex<Vec<Fault>>>,
}

impl RunningHosts {
    pub(crate) fn new(description: VirtualHosts, backend: Box<dyn Backend>) -> Self {
        Self {
            faults: description.names.iter().map(|_| Mutex::default()).collect(),
            description,
            backend,
        }
    }

    /// The start of a command line that runs a program on `host`: add the program and its
    /// arguments. It fails for a host with a fault.
    ///
    /// As with ssh, the standard streams pass through, the exit status comes back, and killing the
    /// command does not kill the program.
    pub fn command(&self, host: &str) -> Result<Vec<OsString>, VirtualHostsError> {
        let (index, faults) = self.find(host)?;
        match faults.first() {
            Some(&fault) => Err(faulty(host, fault)),
            None => Ok(self.backend.command(index)),
        }
    }

    /// The start of a command line for a script that launches on the hosts. It is empty unless they
    /// have an image. The script then runs in a container of that image, which is removed with the
    /// hosts. `variables` names those that are passed from the command's environment into it.
    pub fn script_command(&self, variables: &[OsString]) -> Vec<OsString> {
        self.backend.script_command(variables)
    }

    /// The address of `host` on the hosts' network, which this machine is not on.
    pub fn address(&self, host: &str) -> Result<Ipv4Addr, VirtualHostsError> {
        self.backend.address(self.description.find(host)?)
    }

    /// The id by which this machine knows process 1 of `host`.
    pub fn pid(&self, host: &str) -> Result<u32, VirtualHostsError> {
        self.backend.pid(self.description.find(host)?)
    }

    /// Gives `host` a fault, and returns once that is in effect. It does nothing if the host has
    /// the fault already, or has been killed.
    pub fn inject(&self, fault: Fault, host: &str) -> Result<(), VirtualHostsError> {
        let (index, mut faults) = self.find(host)?;
        if !faults.contains(&fault) && !faults.contains(&Fault::Kill) {
            self.backend.inject(fault, index)?;
            if fault == Fault::Kill {
                faults.clear();
            }
            faults.push(fault);
        }
        Ok(())
    }

    /// Lets a paused host go on, and reconnects one that is cut off. It fails for a killed host.
    pub fn restore(&self, host: &str) -> Result<(), VirtualHostsError> {
        let (index, mut faults) = self.find(host)?;
        while let Some(&fault) = faults.last() {
            if fault == Fault::Kill {
                return Err(faulty(host, fault));
            }
            self.backend.undo(fault, index)?;
            faults.pop();
        }
        Ok(())
    }

    fn find(&self, host: &str) -> Result<(usize, MutexGuard<'_, Vec<Fault>>), VirtualHostsError> {
        let index = self.description.find(host)?;
        let faults = self.faults[index].lock();
        Ok((index, faults.unwrap_or_else(PoisonError::into_inner)))
    }
}

fn faulty(host: &str, fault: Fault) -> VirtualHostsError {
    let host = host.into();
    VirtualHostsError::Faulty { host, fault }
}
