//! Reads what a rank's processes are doing from `/proc`.
//!
//! It opens no file that needs a process's memory lock, which one that is stuck on a file server
//! may hold for ever.

use std::fs;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, SysconfVar, sysconf};
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags, Status};

use rankrun_pinning::CpuSet;
use rankrun_process::capture::printable;
use rankrun_process::orphans::{children_of, numbered_entries};
use rankrun_tree::protocol::{Activity, ProcessView};

/// The most processes of one rank that are read.
const MAX_TREE: usize = 256;
/// The CPU use from which a process counts as running, though it was asleep when sampled.
const BUSY: f32 = 0.2;
/// How old a sample may be, and still say what a process is doing now.
const RECENT: Duration = Duration::from_secs(1);
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "busybox"];

/// The state of a rank's process tree at one moment.
#[derive(Clone, Debug)]
pub(super) struct Sample {
    taken: Instant,
    cpu_time: Duration,
    /// The main thread's voluntary context switches.
    sleeps: Option<u64>,
    /// Whether a process catches or blocks SIGTERM: at this sample, and at the one before. A handler
    /// may be reset once it is entered, as `signal()` does under strict C.
    takes_sigterm: [bool; 2],
    view: ProcessView,
}

struct Process {
    stat: Stat,
    threads: Vec<i32>,
    is_wrapper: bool,
}

impl Sample {
    /// Samples the rank whose process is `pid`, which has run since `started`. `None` if it is ending.
    ///
    /// CPU use counts from the `earlier` sample, or else from the start.
    pub(super) fn take(pid: Pid, started: Instant, earlier: Option<&Self>) -> Option<Self> {
        let tree = tree(pid.as_raw());
        tree.first().filter(|root| root.stat.pid == pid.as_raw())?;
        let worker = tree.iter().max_by_key(|process| {
            let stat = &process.stat;
            (!process.is_wrapper, stat.utime + stat.stime, stat.rss)
        })?;
        let unit = |name| sysconf(name).ok().flatten().map_or(1, |unit| unit as u64);
        let stats = || tree.iter().map(|process| &process.stat);
        let ticks = stats().map(|s| s.utime + s.stime + (s.cutime + s.cstime) as u64);
        let cpu_time = Duration::from_secs(ticks.sum()) / unit(SysconfVar::CLK_TCK) as u32;

        let taken = Instant::now();
        let (since, used) = earlier.map_or((started, Duration::ZERO), |e| (e.taken, e.cpu_time));
        // The kernel counts in ticks, so a shorter time would tell nothing.
        let elapsed = (taken - since).max(Duration::from_millis(100));
        let cpu_use = cpu_time.saturating_sub(used).div_duration_f32(elapsed);
        let status = read_status(worker.stat.pid);
        let sleeps = status
            .as_ref()
            .and_then(|status| status.voluntary_ctxt_switches);
        let has_slept = earlier.is_some_and(|e| {
            e.view.pid == worker.stat.pid as u32 && e.sleeps < sleeps && elapsed < RECENT
        });
        let activity = match stats().any(|stat| matches!(stat.state, 'T' | 't')) {
            true => Activity::Stopped,
            false => worker.activity(cpu_use, has_slept),
        };
        let mut view = ProcessView::new(worker.stat.pid as u32);
        view.name = printable(&worker.stat.comm);
        view.activity = activity;
        view.cpus = status.and_then(cpu_list).unwrap_or_default();
        view.cpu_use = cpu_use;
        view.memory = stats().map(|stat| stat.rss).sum::<u64>() * unit(SysconfVar::PAGE_SIZE);
        Some(Self {
            taken,
            cpu_time,
            sleeps,
            takes_sigterm: [
                stats().any(takes_sigterm),
                earlier.is_some_and(|e| e.takes_sigterm[0]),
            ],
            view,
        })
    }

    /// Whether the rank is known to have no use for time after SIGTERM.
    pub(super) fn has_no_handler(&self) -> bool {
        self.takes_sigterm == [false; 2] && self.taken.elapsed() < RECENT
    }

    pub(super) fn view(&self) -> ProcessView {
        self.view.clone()
    }

    /// The view, with the age of this sample.
    pub(super) fn aged_view(&self) -> ProcessView {
        let mut view = self.view();
        view.age = self.taken.elapsed();
        view
    }
}

/// Whether a debugger has stopped the process `pid`, or one below it.
pub(super) fn is_in_debugger(pid: Pid) -> bool {
    let tree = tree(pid.as_raw());
    tree.iter().any(|process| process.stat.state == 't')
}

fn read_status(pid: i32) -> Option<Status> {
    // The parser takes only UTF-8, and a process's name can be any bytes.
    let bytes = fs::read(format!("/proc/{pid}/status")).ok()?;
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// The process's CPU affinity in the kernel's notation, such as `0-3,8`.
fn cpu_list(status: Status) -> Option<String> {
    let ranges = status.cpus_allowed_list?.into_iter();
    Some(CpuSet::from_iter(ranges.flat_map(|(first, last)| first..=last)).to_string())
}

/// The living processes from `root` down, parents first.
fn tree(root: i32) -> Vec<Process> {
    let (mut unread, mut tree) = (vec![root], Vec::new());
    while let Some(pid) = unread.pop().filter(|_| tree.len() < MAX_TREE) {
        let Some(stat) = Stat::from_file(format!("/proc/{pid}/stat"))
            .ok()
            .filter(is_alive)
        else {
            continue;
        };
        let threads = match stat.num_threads {
            1 => vec![pid],
            _ => numbered_entries(&format!("/proc/{pid}/task")),
        };
        let children = children_of(pid, &threads).unwrap_or_default();
        tree.push(Process {
            is_wrapper: !children.is_empty() && only_waits(pid),
            stat,
            threads,
        });
        unread.extend(children);
    }
    tree
}

/// The kernel turns any fatal signal into a pending SIGKILL.
fn is_alive(stat: &Stat) -> bool {
    let is_kill_pending = stat.signal & 1 << (libc::SIGKILL - 1) != 0 && stat.state != 'D';
    let exiting = StatFlags::PF_EXITING | StatFlags::PF_SIGNALED;
    !is_kill_pending && stat.flags & exiting.bits() == 0
}

/// A program that waits for the signal blocks it, though not while it is inside `sigwait`.
fn takes_sigterm(stat: &Stat) -> bool {
    let place = || fs::read_to_string(format!("/proc/{}/wchan", stat.pid));
    (stat.sigcatch | stat.blocked) & 1 << (libc::SIGTERM - 1) != 0
        || stat.state == 'S' && place().is_ok_and(|place| place.contains("sigtimedwait"))
}

/// Whether a process with children is only a wrapper: a shell, or blocked in `wait`.
fn only_waits(pid: i32) -> bool {
    let is_shell = fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|path| SHELLS.iter().any(|shell| path.ends_with(shell)));
    is_shell || fs::read(format!("/proc/{pid}/wchan")).is_ok_and(|place| place == b"do_wait")
}

impl Process {
    /// `has_slept` overrides state `R`: on an oversubscribed host, a process that polls with short
    /// sleeps is often sampled while it waits for a CPU.
    fn activity(&self, cpu_use: f32, has_slept: bool) -> Activity {
        let pid = self.stat.pid;
        let state = |&thread: &i32| match thread == pid {
            true => Some(if has_slept { 'S' } else { self.stat.state }),
            false => Some(
                Stat::from_file(format!("/proc/{pid}/task/{thread}/stat"))
                    .ok()?
                    .state,
            ),
        };
        let states: Vec<_> = self.threads.iter().filter_map(state).collect();
        if self.stat.state == 'D' {
            Activity::Blocked
        } else if cpu_use >= BUSY || states.contains(&'R') {
            Activity::Running
        } else if states.contains(&'D') {
            Activity::Blocked
        } else {
            Activity::Sleeping
        }
    }
}
