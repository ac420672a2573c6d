//! A snapshot of a running rank: its PMI phase, its process's state and its stack.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Phase;

/// One rank, at one moment.
///
/// A rank may be a tree of processes, as behind a wrapper script. CPU use and memory are those of
/// the whole tree. The rest describes the process in it that does the work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankView {
    /// The rank.
    pub rank: u32,
    /// Its progress through PMI or PMIx.
    pub phase: Phase,
    /// Whether it waits in a fence.
    pub in_fence: bool,
    /// Its process.
    pub process: ProcessView,
    /// Its main thread's stack from the outermost frame in, or why it could not be read. `None`
    /// unless stacks were requested.
    pub stack: Option<Result<Vec<StackFrame>, StackError>>,
}

impl RankView {
    /// A view without a stack.
    pub fn new(rank: u32, phase: Phase, in_fence: bool, process: ProcessView) -> Self {
        Self {
            rank,
            phase,
            in_fence,
            process,
            stack: None,
        }
    }
}

/// The state of a rank's process, as `/proc` shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessView {
    /// The process id on its host, or 0 if the host has yet to start it.
    pub pid: u32,
    /// The process's name.
    pub name: String,
    /// What it is doing.
    pub activity: Activity,
    /// The CPUs that it may run on, as a list such as `0-3,8`.
    pub cpus: String,
    /// CPU seconds a second, so 1.0 for one busy thread.
    pub cpu_use: f32,
    /// Resident memory, in bytes.
    pub memory: u64,
    /// How old this view is. It is zero unless the rank was already ending when it was asked for.
    pub age: Duration,
}

impl ProcessView {
    /// A view of a process of which only the id is known.
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            ..Self::default()
        }
    }
}

/// What a process is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activity {
    /// It uses or wants a CPU. From outside, a busy wait looks the same as work.
    Running,
    /// It waits for a timer, a message or another process.
    Sleeping,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// It waits inside the kernel, mostly for a disk or a file server.
    Blocked,
    /// The process's state could not be read.
    #[default]
    Unknown,
}

/// One frame of a stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StackFrame {
    /// The function, or the file that holds it if it has no known name.
    pub function: String,
    /// Its source file and line, if the program has debugging information.
    pub source: Option<String>,
}

impl StackFrame {
    /// A frame in `function`, at `source` if that is known.
    pub fn new(function: String, source: Option<String>) -> Self {
        Self { function, source }
    }
}

/// Why a rank's stack could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum StackError {
    /// The host has no debugger.
    #[error("install eu-stack (elfutils) or gdb on the host")]
    NoDebugger,
    /// The debugger could not be started.
    #[error("{debugger} {error}")]
    NotRun {
        /// The debugger's name.
        debugger: String,
        /// What happened.
        error: String,
    },
    /// The time for reading stacks ran out.
    #[error("the debugger did not finish in time")]
    TimedOut,
    /// The rank was not paused, so that it keeps all its time to checkpoint.
    #[error("a rank that handles SIGTERM is not paused before the end of its grace period")]
    HandlesSignal,
    /// The kernel lets the proxy trace only the process that it started.
    #[error(
        "kernel.yama.ptrace_scope is 1, which lets rankrun trace only the process that it \
         started; have the wrapper exec the program"
    )]
    PtraceRestricted,
    /// The kernel forbids tracing, by this value of `kernel.yama.ptrace_scope`.
    #[error("kernel.yama.ptrace_scope is {0}, which forbids tracing")]
    PtraceForbidden(String),
    /// The debugger printed no frame.
    #[error("{debugger} said \"{last_line}\"")]
    NoFrames {
        /// The debugger's name.
        debugger: String,
        /// The line of its output that gives the reason.
        last_line: String,
    },
}
