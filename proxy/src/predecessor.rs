//! Lets a new proxy make sure that the lost proxy before it, and so its ranks, are gone from this host.
//!
//! A proxy whose link broke may still run: it is stopped, or has not noticed yet. Without this, the
//! launcher could only wait for that proxy's link timeout before it restarts the job.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid, getppid};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rankrun_process::orphans::KILL_TIMEOUT;
use rankrun_process::{clock, threads};
use rankrun_tree::protocol::{ProcessStamp, ProxyProcesses};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// This proxy's own processes. `None` without `/proc`.
pub(crate) fn own_processes() -> Option<ProxyProcesses> {
    Some(ProxyProcesses {
        namespace: pid_namespace()?,
        worker: living(getpid().as_raw())?,
        keeper: living(getppid().as_raw())?,
    })
}

/// Ends the proxy `earlier`, if it still runs. Returns whether it is known to be gone.
pub(crate) async fn end(earlier: ProxyProcesses) -> bool {
    let ending = async {
        // The id may have passed to a process that is stuck on a file server, and reading its
        // `stat` would then block.
        loop {
            match threads::on_thread("predecessor", move || signal_if_left(earlier)).await {
                Ok(true) => tokio::time::sleep(POLL_INTERVAL).await,
                result => return result.is_ok(),
            }
        }
    };
    pid_namespace() == Some(earlier.namespace)
        && own_processes() != Some(earlier)
        && clock::within(KILL_TIMEOUT, ending).await == Some(true)
}

/// Makes one of the two processes kill the ranks and exit. Returns whether either was left.
fn signal_if_left(earlier: ProxyProcesses) -> bool {
    let is_alive = |process: ProcessStamp| living(process.pid) == Some(process);
    let send = |process: ProcessStamp, signal| _ = kill(Pid::from_raw(process.pid), signal);
    let (has_keeper, has_worker) = (is_alive(earlier.keeper), is_alive(earlier.worker));
    if has_worker {
        // A worker that has lost its keeper is the one that cleans up, so it must run.
        let signal = match has_keeper {
            true => Signal::SIGKILL,
            false => Signal::SIGCONT,
        };
        send(earlier.worker, signal);
    }
    if has_keeper {
        send(earlier.keeper, Signal::SIGCONT);
    }
    has_keeper || has_worker
}

/// The process `pid`, unless it has exited.
fn living(pid: i32) -> Option<ProcessStamp> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    let start_time = stat.starttime;
    (!matches!(stat.state, 'Z' | 'X')).then_some(ProcessStamp { pid, start_time })
}

fn pid_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/pid").ok()?.ino())
}
