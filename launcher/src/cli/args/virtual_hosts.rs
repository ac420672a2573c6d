//! The flags that make virtual hosts and give them faults.

use std::path::Path;
use std::time::Duration;

use clap::Args;

use super::embedding::POOL;
use super::table::Word;
use super::values::{self, split_at_equals};
use super::{UsageError, launch};
use crate::{Fault, Job, MAX_VIRTUAL_HOSTS, VirtualHosts, VirtualHostsError};

/// The flags for reaching real hosts that mean nothing for virtual ones.
const UNUSED: [&str; 2] = ["--send-proxy", "--fan-out"];
/// Those that mean something only with an image.
const FOR_AN_IMAGE: [&str; 3] = ["--launcher", "--launcher-exec", "--launcher-args"];
/// Programs that launch ranks themselves, and so belong in a pool's script.
const FOR_A_POOL: [&str; 3] = ["ctest", "mpiexec", "mpirun"];

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Virtual hosts, for tests")]
pub(super) struct Flags {
    /// Run on N hosts that are made on this machine, host1 to hostN; needs no root
    #[arg(long, value_name = "N", value_parser = count)]
    virtual_hosts: Option<u32>,
    /// Make them containers of this image, with the working directory mounted; --launcher chooses docker or podman, and --launcher-args adds options for its `run`
    #[arg(long, value_name = "IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// Give a virtual host a fault (kill, pause or cut) this long after the last rank has started; repeatable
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
        launch: &launch::Flags,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let Some(mut hosts) = self.virtual_hosts.map(VirtualHosts::new) else {
            let flag = match (&self.image, self.inject.is_empty()) {
                (Some(_), _) => "--image",
                (None, false) => "--inject",
                (None, true) => return Ok(()),
            };
            return Err(UsageError(format!(
                "{flag} needs --virtual-hosts on the same command line"
            )));
        };
        let mut unused = Vec::from(UNUSED);
        match self.image {
            Some(name) => _ = hosts.image(&launch.image(name)?),
            None => unused.extend(FOR_AN_IMAGE),
        }
        for (fault, host, delay) in self.inject {
            (hosts.find(&host)).map_err(|error| UsageError(format!("--inject: {error}")))?;
            job.inject_after(fault, host, delay);
        }
        job.virtual_hosts(hosts);
        let names = words.iter().map(|word| split_at_equals(&word.1).0);
        let unused = names.filter(|name| unused.iter().any(|unused| name == unused));
        notices.extend(
            unused.map(|name| format!("{} has no effect with --virtual-hosts", name.display())),
        );
        if !words.iter().any(|word| word.1 == POOL) {
            notices.extend(missing_pool(job));
        }
        Ok(())
    }
}

/// A test suite that runs as a rank launches on one host only, and would pass without a word.
fn missing_pool(job: &Job) -> Option<String> {
    let program = Path::new(job.programs().first()?.name());
    let name = FOR_A_POOL.iter().find(|name| program.ends_with(name))?;
    Some(format!(
        "{name} runs as a rank, so what it launches stays on its host; to spread that over the virtual hosts, write --pool -- {name}"
    ))
}
