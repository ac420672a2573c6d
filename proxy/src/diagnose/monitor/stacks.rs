//! Gets the stacks of ranks from `eu-stack` or `gdb`, unless [`python`] has them.
//!
//! The debugger gets no variables, so that it asks no debuginfod server while a rank is paused.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::python;
use rankrun_process::capture::{Helper, HelperError, last_line, printable};
use rankrun_process::clock;
use rankrun_process::lookup::find_tool;
use rankrun_tree::protocol::{RankView, StackError, StackFrame};

/// How many debuggers run at once, and how long each may take.
const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(30);
/// How many frames are kept, from the innermost out.
const MAX_FRAMES: usize = 128;

#[derive(Clone)]
enum Debugger {
    EuStack(PathBuf),
    Gdb(PathBuf),
}

/// Fills in the stack of every rank, within `time` in all. The ranks in `unpaused`, by number, get only
/// what can be read without a pause.
pub(super) async fn add(ranks: &mut [RankView], time: Duration, unpaused: &HashSet<u32>) {
    let debugger = find_tool("eu-stack").map(Debugger::EuStack);
    let debugger = debugger.or_else(|| find_tool("gdb").map(Debugger::Gdb));
    let start = Instant::now();
    for ranks in ranks.chunks_mut(AT_ONCE) {
        let (mut running, left) = (JoinSet::new(), time.saturating_sub(start.elapsed()));
        for (index, rank) in ranks
            .iter()
            .enumerate()
            .filter(|(_, rank)| rank.process.pid != 0)
        {
            let may_pause = !unpaused.contains(&rank.rank);
            let stack = read(debugger.clone(), rank.process.pid, may_pause);
            running.spawn(async move {
                let stack = match left.is_zero() {
                    true => None,
                    false => clock::within(left.min(TIMEOUT), stack).await,
                };
                (index, stack.unwrap_or(Err(StackError::TimedOut)))
            });
        }
        for (index, stack) in running.join_all().await {
            ranks[index].stack = Some(stack);
        }
    }
}

async fn read(
    debugger: Option<Debugger>,
    pid: u32,
    may_pause: bool,
) -> Result<Vec<StackFrame>, StackError> {
    let mut frames = match python::read_stack(pid, may_pause).await {
        Some(frames) => frames,
        None if may_pause => read_native(debugger, pid).await?,
        None => return Err(StackError::HandlesSignal),
    };
    frames.truncate(MAX_FRAMES);
    frames.reverse();
    Ok(frames)
}

async fn read_native(debugger: Option<Debugger>, pid: u32) -> Result<Vec<StackFrame>, StackError> {
    let pid = pid.to_string();
    let (name, helper, parse): (_, _, fn(&str) -> Vec<StackFrame>) = match &debugger {
        Some(Debugger::EuStack(path)) => {
            let args = ["-1", "--module", "--source", "-p", &pid];
            ("eu-stack", Helper::new(path, args), from_eu_stack)
        }
        Some(Debugger::Gdb(path)) => {
            let trace = format!("backtrace {MAX_FRAMES}");
            let plain = "set print frame-arguments none";
            let args = ["-nx", "-batch", "-p", &pid, "-ex", plain, "-ex", &trace];
            ("gdb", Helper::new(path, args), from_gdb)
        }
        None => return Err(StackError::NoDebugger),
    };
    let (_, output) = helper.capture().await.map_err(|error| StackError::NotRun {
        debugger: name.into(),
        error: HelperError::CannotRun(error).to_string(),
    })?;
    let frames = parse(&output);
    match frames.is_empty() {
        true => Err(explain(name, &output.replace(&pid, "PID"))),
        false => Ok(frames),
    }
}

fn explain(debugger: &str, output: &str) -> StackError {
    let refusal = output.lines().find(|line| line.contains("not permitted"));
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    match (refusal, scope.as_deref().map(str::trim)) {
        (Some(_), Ok("1")) => StackError::PtraceRestricted,
        (Some(_), Ok(scope @ ("2" | "3"))) => StackError::PtraceForbidden(scope.into()),
        _ => StackError::NoFrames {
            debugger: debugger.into(),
            last_line: last_line(refusal.unwrap_or(output)),
        },
    }
}

/// Reads `#1  0x7f… name - /lib/file`, with `    /path/source.c:12:3` on the next line if known.
fn from_eu_stack(text: &str) -> Vec<StackFrame> {
    let mut frames: Vec<StackFrame> = Vec::new();
    for line in text.lines() {
        if let Some(rest) = after_number(line) {
            let rest = rest.split_once(' ').map_or("", |(_address, rest)| rest);
            let (name, module) = rest.rsplit_once("- ").unwrap_or((rest, ""));
            frames.push(frame(name, module, None));
        } else if let (Some(last), true) = (frames.last_mut(), line.starts_with("    ")) {
            let file_and_line: Vec<_> = base_name(line).splitn(3, ':').take(2).collect();
            last.source = Some(printable(&file_and_line.join(":")));
        }
    }
    frames
}

/// Reads `#1  0x7f… in name (args) at source.c:12`, or the same with `from /lib/file`.
fn from_gdb(text: &str) -> Vec<StackFrame> {
    let read = |rest: &str| {
        let after_address = rest.starts_with("0x").then(|| rest.split_once(" in "));
        let rest = after_address.flatten().map_or(rest, |(_, rest)| rest);
        let after = |mark| rest.rsplit_once(mark).map(|(_, place)| place);
        let name = rest.rsplit_once(" (").map_or(rest, |(name, _)| name);
        frame(name, after(") from ").unwrap_or_default(), after(") at "))
    };
    text.lines().filter_map(after_number).map(read).collect()
}

fn after_number(line: &str) -> Option<&str> {
    let (number, rest) = line.strip_prefix('#')?.split_once(' ')?;
    number.parse::<u32>().ok().map(|_| rest.trim_start())
}

pub(super) fn frame(name: &str, module: &str, source: Option<&str>) -> StackFrame {
    // A symbol's version differs from host to host, and tells the user nothing.
    let function = match (
        name.split('@').next().unwrap_or_default().trim(),
        base_name(module),
    ) {
        ("" | "??", "") => "?".into(),
        ("" | "??", module) => format!("? in {module}"),
        (name, _) => name.into(),
    };
    StackFrame::new(
        printable(&function),
        source.map(|source| printable(base_name(source))),
    )
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default().trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(frames: Vec<StackFrame>) -> Vec<String> {
        let render = |f: StackFrame| format!("{}|{}", f.function, f.source.unwrap_or_default());
        frames.into_iter().map(render).collect()
    }

    const EXPECTED: [&str; 4] = [
        "clock_nanosleep|",
        "? in libmpich.so.12|",
        "Grid::operator()(int)|grid.cc:7",
        "main|a.c:12",
    ];

    #[test]
    fn frames_are_read_from_eu_stack() {
        let text = "TID 7:\n\
            #0  0x00007f01 clock_nanosleep@GLIBC_2.2.5 - /lib/libc.so.6\n\
            #1  0x00007f02 - /lib/libmpich.so.12\n\
            #2  0x00005503 Grid::operator()(int) - /tmp/a.out\n    /src/grid.cc:7:22\n\
            #3  0x00005504 main - /tmp/a.out\n    /src/a.c:12\n\
            eu-stack: dwfl_thread_getframes tid 7: no matching address range\n";
        assert_eq!(render(from_eu_stack(text)), EXPECTED);
    }

    #[test]
    fn frames_are_read_from_gdb() {
        let text = "[Thread debugging using libthread_db enabled]\n\
            0x00007f01 in clock_nanosleep () from /lib/libc.so.6\n\
            #0  0x00007f01 in clock_nanosleep () from /lib/libc.so.6\n\
            #1  0x00007f02 in ?? () from /lib/libmpich.so.12\n\
            #2  Grid::operator()(int) (this=..., n=...) at /src/grid.cc:7\n\
            #3  0x00005504 in main (argc=..., argv=...) at a.c:12\n\
            [Inferior 1 (process 7) detached]\n";
        assert_eq!(render(from_gdb(text)), EXPECTED);
    }
}
