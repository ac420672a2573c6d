//! A container for a script that launches on the hosts, such as a project's test suite, whose tools
//! are in the image too.
//!
//! It is no host. It shares this machine's network, as the script of any other pool does, and that
//! lets it reach the pool's abstract socket.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use nix::unistd::{getpgrp, tcgetpgrp};

use super::options::mount;
use super::{Containers, IMAGE_VARIABLE};
use crate::Launchers;

/// The folder of the image's `PATH` that gets the names which the image lacks.
const BIN: &str = "/usr/local/bin";

/// The files that the executable must cover, to be `rankrun`, `mpirun` and `mpiexec`. The caller
/// must be in a container of the image.
pub(super) fn launcher_paths() -> io::Result<BTreeSet<PathBuf>> {
    let own = std::env::current_exe()?;
    let Launchers { mut files, missing } = Launchers::on_path(&own);
    let names = missing.into_iter().chain(["rankrun"]);
    files.extend(names.map(|name| Path::new(BIN).join(name)));
    files.remove(&own);
    Ok(files)
}

impl Containers {
    pub(super) fn run_script(&self, variables: &[OsString]) -> Vec<OsString> {
        let image = format!("--env={IMAGE_VARIABLE}={}", self.options.image.name);
        let name = format!("--name={}.script-{:08x}", self.group.name, super::random());
        let mut own: Vec<OsString> = vec![name.into(), "--network=host".into(), image.into()];
        let (stdin, executable) = (io::stdin(), &self.options.executable);
        // `docker run -i` reads its input at once. In a background job, SIGTTIN would stop it.
        if tcgetpgrp(&stdin)
            .ok()
            .is_none_or(|group| group == getpgrp())
        {
            own.push("--interactive".into());
            // A container's terminal carries all three streams.
            if stdin.is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal() {
                own.push("--tty".into());
            }
        }
        for name in variables {
            own.extend(["--env".into(), name.clone()]);
        }
        let covers = self.launcher_paths.iter();
        own.extend(covers.map(|path| mount(executable, path, true)));
        self.group.runtime.argv(self.options.run(&self.group, own))
    }
}
