//! This host's hwloc topology as XML, for MPI libraries that ask for `PMI_hwloc_xmlfile`. It is
//! discovered once for all ranks.
//!
//! The file lives in memory and is reached through `/proc`, so there is nothing to remove, however
//! the proxy ends.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let made = make().inspect_err(|error| tracing::debug!(%error, "no ready topology"));
    made.ok()
});

/// The file's path. Without one, each rank discovers the topology by itself. The first call loads
/// hwloc, so none may be made on the dispatcher.
pub(super) fn file() -> Option<String> {
    let fd = FILE.as_ref()?.as_raw_fd();
    Some(format!("/proc/{}/fd/{fd}", std::process::id()))
}

fn make() -> Result<File, Box<dyn Error>> {
    let mut file = rankrun_pinning::memfd("topology.xml")?;
    file.write_all(rankrun_pinning::topology_xml()?.as_bytes())?;
    Ok(file)
}
