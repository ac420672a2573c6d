//! PALS's `--rlimits`: which of the caller's resource limits the ranks get on every host.

use clap::Args;
use nix::sys::resource::Resource;

use super::UsageError;
use super::values::Variables;
use crate::Job;

const RESOURCES: [(&str, Resource); 13] = [
    ("AS", Resource::RLIMIT_AS),
    ("CORE", Resource::RLIMIT_CORE),
    ("CPU", Resource::RLIMIT_CPU),
    ("DATA", Resource::RLIMIT_DATA),
    ("FSIZE", Resource::RLIMIT_FSIZE),
    ("MSGQUEUE", Resource::RLIMIT_MSGQUEUE),
    ("NICE", Resource::RLIMIT_NICE),
    ("NOFILE", Resource::RLIMIT_NOFILE),
    ("NPROC", Resource::RLIMIT_NPROC),
    ("RSS", Resource::RLIMIT_RSS),
    ("RTPRIO", Resource::RLIMIT_RTPRIO),
    ("SIGPENDING", Resource::RLIMIT_SIGPENDING),
    ("STACK", Resource::RLIMIT_STACK),
];

#[derive(Args, Default)]
#[group(skip)]
pub(super) struct Flags {
    /// Pass on these of your limits too, such as CPU,AS or ALL; CORE, FSIZE, NOFILE and STACK always are
    #[arg(long, alias = "rlimit", value_name = "NAMES", value_parser = limits)]
    rlimits: Option<Limits>,
}

#[derive(Clone)]
enum Limits {
    None,
    Listed {
        resources: Vec<Resource>,
        /// Whether the list also named a limit that rankrun uses to mark a job's processes.
        has_reserved: bool,
    },
}

#[derive(Debug, thiserror::Error)]
#[error("give ALL, NONE, or a list of MEMLOCK, {}", RESOURCES.map(|(name, _)| name).join(", "))]
struct UnknownLimit;

fn limits(text: &str) -> Result<Limits, UnknownLimit> {
    let (mut resources, mut has_reserved) = (Vec::new(), false);
    for name in text.to_ascii_uppercase().split(',').map(str::trim) {
        match RESOURCES.iter().find(|(known, _)| *known == name) {
            Some((_, resource)) => resources.push(*resource),
            None if name == "ALL" => resources.extend(RESOURCES.map(|(_, resource)| resource)),
            None if text.eq_ignore_ascii_case("NONE") => return Ok(Limits::None),
            // Every host raises MEMLOCK to its hard limit anyway.
            None if name == "MEMLOCK" => {}
            None if name == "LOCKS" || name == "RTTIME" => has_reserved = true,
            None => return Err(UnknownLimit),
        }
    }
    Ok(Limits::Listed {
        resources,
        has_reserved,
    })
}

impl Flags {
    pub(super) fn apply(
        self,
        job: &mut Job,
        variables: &Variables,
        notices: &mut Vec<String>,
    ) -> Result<(), UsageError> {
        let setting = if self.rlimits.is_some() {
            "--rlimits NONE"
        } else {
            "PALS_RLIMITS=NONE"
        };
        match variables.flag_or(self.rlimits, &["PALS_RLIMITS"], limits)? {
            Some(Limits::Listed {
                resources,
                has_reserved,
            }) => {
                if has_reserved {
                    notices.push("the limits LOCKS and RTTIME are not passed on; rankrun marks a job's processes with them".into());
                }
                for resource in resources {
                    job.forward_limit(resource);
                }
            }
            Some(Limits::None) => notices.push(format!(
                "{setting} has no effect; ranks always get your core, file and stack limits"
            )),
            None => {}
        }
        Ok(())
    }
}
