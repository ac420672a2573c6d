//! The container runtime, Docker or Podman, which is driven through its command line.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rankrun_process::capture::printable;
use rankrun_process::lookup::find_on_path;
use serde::{Deserialize, Serialize};

use super::Image;
use crate::VirtualHostsError;

/// The programs that are tried, in order.
const USUAL: [&str; 2] = ["docker", "podman"];
/// How Docker and Podman say that they lack an image.
const NO_IMAGE: [&str; 2] = ["No such image", "image not known"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Runtime {
    program: OsString,
    /// A program called `docker` may be Podman too.
    pub(super) is_podman: bool,
    /// Whether root in a container is this process's user outside.
    pub(super) is_rootless: bool,
}

impl Runtime {
    /// The runtime that has `image`.
    pub(super) fn find(image: &Image) -> Result<Self, VirtualHostsError> {
        let programs = match &image.runtime {
            Some(chosen) => vec![find_on_path(chosen).unwrap_or_else(|| chosen.into())],
            None => USUAL.into_iter().filter_map(find_on_path).collect(),
        };
        let mut first_error = None;
        for program in programs {
            match Self::with_image(program.into(), &image.name) {
                Ok(runtime) => return Ok(runtime),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or(VirtualHostsError::NoRuntime))
    }

    fn with_image(program: OsString, image: &str) -> Result<Self, VirtualHostsError> {
        let mut this = Self {
            program,
            is_podman: false,
            is_rootless: false,
        };
        let action = format!("use the image {image}");
        let inspect = ["image", "inspect", "--format={{.Id}}", "--", image];
        match this.output(&action, &inspect) {
            Err(error) if mentions(&error, &NO_IMAGE) => {
                return Err(VirtualHostsError::NoImage {
                    runtime: this.name(),
                    image: image.into(),
                });
            }
            result => result?,
        };
        // Each runtime refuses the other's template.
        let info = |template| this.output(&action, &["info", "--format", template]);
        (this.is_podman, this.is_rootless) = match info("{{.SecurityOptions}}") {
            Ok(options) => (false, options.contains("name=rootless")),
            Err(_) => (true, info("{{.Host.Security.Rootless}}")? == "true"),
        };
        Ok(this)
    }

    pub(super) fn name(&self) -> String {
        let name = Path::new(&self.program).file_name();
        name.unwrap_or_default().display().to_string()
    }

    pub(super) fn argv(
        &self,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Vec<OsString> {
        let args = args.into_iter().map(Into::into);
        [self.program.clone()].into_iter().chain(args).collect()
    }

    /// It runs in a process group of its own, so that Ctrl-C leaves nothing half made.
    pub(super) fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).stdin(Stdio::null()).process_group(0);
        command
    }

    /// Runs it to do `action`, and returns what it printed.
    pub(super) fn output(&self, action: &str, args: &[&str]) -> Result<String, VirtualHostsError> {
        match self.command(args).output() {
            Ok(done) if done.status.success() => {
                Ok(String::from_utf8_lossy(&done.stdout).trim().into())
            }
            Ok(done) => Err(self.failure(action, &String::from_utf8_lossy(&done.stderr))),
            Err(error) => Err(self.cannot_run(&error)),
        }
    }

    pub(super) fn cannot_run(&self, error: &io::Error) -> VirtualHostsError {
        VirtualHostsError::system(format!("run {}", self.program.display()), error)
    }

    /// The failure of `action`, which quotes what the runtime `said`, less warnings and usage hints.
    pub(super) fn failure(&self, action: &str, said: &str) -> VirtualHostsError {
        let is_cause = |line: &&str| {
            let noise = ["WARNING:", "Usage:", "time=\""];
            !line.is_empty()
                && !line.contains(" --help'")
                && !noise.iter().any(|start| line.starts_with(start))
        };
        let lines = Vec::from_iter(said.lines().map(str::trim).filter(is_cause).map(printable));
        let last = lines[lines.len().saturating_sub(3)..].join(" ");
        VirtualHostsError::System {
            action: action.into(),
            cause: format!("{} said \"{last}\"", self.name()),
        }
    }
}

/// Whether the runtime's words in `error` include one of `phrases`.
pub(super) fn mentions(error: &VirtualHostsError, phrases: &[&str]) -> bool {
    matches!(error, VirtualHostsError::System { cause, .. }
        if phrases.iter().any(|phrase| cause.contains(phrase)))
}
