//! The flags that make virtual hosts and give them faults.

use std::time::Duration;

use clap::Args;

use super::UsageError;
use super::table::Word;
use super::values::{self, split_at_equals};
use crate::{Fault, Job, MAX_VIRTUAL_HOSTS, VirtualHosts, VirtualHostsError};

/// The flags for reaching real hosts that mean nothing for virtual ones.
const UNUSED: [&str; 5] = [
    "--launcher",
    "--launcher-exec",
    "--launcher-args",
    "--send-proxy",
    "--fan-out",
];

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Virtual hosts, for tests")]
pub(super) struct Flags {
    /// Run on N hosts that are made on this machine, host1 to hostN; needs no root
    #[arg(long, value_name = "N", value_parser = count)]
    virtual_hosts: Option<u32>,
    /// Give a virtual host a fault (kill, pause or cut) this long after the ranks start; repeatable
    #[arg(long, value_name = "KIND:HOST@SECONDS", value_parser = timed_fault)]
    inject: Vec<(Fault, String, Duration)>,
}

fn count(text: &str) -> Result<u32, VirtualHostsError> {
    let count = text.parse().ok();
    let count = count.filter(|count| (1..=MAX_VIRTUAL_HOSTS).contains(count));
    count.ok_or(VirtualHostsError::Count)
}

fn timed_fault(text: &str) -> Result<(Fault, String, Duration), String> {
    let parts = text.split_once(':');
    let parts = parts.and_then(|(kind, rest)| Some((kind, rest.split_once('@')?)));
    let (kind, (host, delay)) = parts.ok_or("write KIND:HOST@SECONDS, such as kill:host2@1.5")?;
    let fault = kind.parse().map_err(|error| format!("{error}"))?;
    Ok((fault, host.into(), values::seconds(delay)?))
}

impl Flags {
    pub(super) fn apply(
        self,
        job: &mut Job,
        words: &[Word],
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let Some(hosts) = self.virtual_hosts.map(VirtualHosts::new) else {
            return match self.inject.is_empty() {
                true => Ok(()),
                false => Err(UsageError(
                    "--inject needs --virtual-hosts on the same command line".into(),
                )),
            };
        };
        for (fault, host, delay) in self.inject {
            (hosts.find(&host)).map_err(|error| UsageError(format!("--inject: {error}")))?;
            job.inject_after(fault, host, delay);
        }
        job.virtual_hosts(hosts);
        let names = words.iter().map(|word| split_at_equals(&word.1).0);
        let unused = names.filter(|name| UNUSED.iter().any(|unused| name == unused));
        notices.extend(
            unused.map(|name| format!("{} has no effect with --virtual-hosts", name.display())),
        );
        Ok(())
    }
}
