//! Gets the stack of a Python rank from `py-spy`, which shows the Python frames in place of the
//! interpreter's own.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::stacks::frame;
use rankrun_process::capture::Helper;
use rankrun_process::lookup::{find_program, find_tool};
use rankrun_process::threads;
use rankrun_tree::protocol::StackFrame;

/// The stack of the main thread, innermost frame first. `None` if the process is not Python, or no
/// `py-spy` can read it. Native frames need a pause of the process.
pub(super) async fn read_stack(pid: u32, may_pause: bool) -> Option<Vec<StackFrame>> {
    let py_spy = threads::on_thread("py-spy", move || find_py_spy(pid));
    let (py_spy, pid) = (py_spy.await.ok()??, pid.to_string());
    for mode in &["--native", "--nonblocking"][usize::from(!may_pause)..] {
        let dump = Helper::new(&py_spy, ["dump", mode, "--pid", &pid]);
        let frames = parse(&dump.capture().await.ok()?.1, &pid);
        if !frames.is_empty() {
            return Some(frames);
        }
    }
    None
}

/// Looks beside the interpreter and on the rank's `PATH` first, since pip installs `py-spy` into an
/// environment that the proxy does not know. This can hang along with the process.
fn find_py_spy(pid: u32) -> Option<PathBuf> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let executable = fs::read_link(process.join("exe")).ok()?;
    if !executable.file_name()?.as_bytes().starts_with(b"python") {
        return None;
    }
    let [arguments, variables] =
        ["cmdline", "environ"].map(|name| fs::read(process.join(name)).unwrap_or_default());
    // A virtual environment's interpreter is a link, which only the first argument still names.
    let as_started = Path::new(OsStr::from_bytes(
        arguments.split(|&byte| byte == 0).next()?,
    ));
    let beside = [as_started, &executable].map(|path| path.parent().map(Path::to_path_buf));
    let mut variables = variables.split(|&byte| byte == 0);
    let path = variables.find_map(|entry| entry.strip_prefix(b"PATH="));
    let path = std::env::split_paths(OsStr::from_bytes(path.unwrap_or_default()));
    // An empty name would stand for the working directory.
    let directories = (beside.into_iter().flatten().chain(path))
        .filter(|directory| !directory.as_os_str().is_empty());
    let base = fs::read_link(process.join("cwd")).ok()?;
    find_program("py-spy".as_ref(), directories, &base).or_else(|| find_tool("py-spy"))
}

/// Reads the lines `    name (file.py:12)` and `    name (libc.so.6)` under the main thread's heading.
fn parse(text: &str, pid: &str) -> Vec<StackFrame> {
    let threads = || text.split("\nThread ").skip(1);
    let is_main = |thread: &&str| {
        let heading = thread.lines().next().unwrap_or_default();
        heading.split(' ').next() == Some(pid) || heading.ends_with("\"MainThread\"")
    };
    let main = threads().find(is_main).or_else(|| threads().last());
    let read = |line: &str| {
        let (name, place) = line
            .strip_prefix("    ")?
            .strip_suffix(')')?
            .rsplit_once(" (")?;
        // An address differs from rank to rank.
        let name = if name.starts_with("0x") { "" } else { name };
        Some(frame(name, place, place.contains(':').then_some(place)))
    };
    main.unwrap_or_default().lines().filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_main_thread_is_read_and_addresses_are_left_out() {
        let text = "Process 7: python a.py\nPython v3.11.7 (/bin/python3.11)\n\n\
            Thread 8 (idle): \"Thread-1 (f)\"\n    f (a.py:2)\n\
            Thread 7 (active)\n    PMPI_Recv (libmpi.so.12)\n    <module> (a.py:4)\n    0x7f4c (libc.so.6)\n";
        let expected = [
            StackFrame::new("PMPI_Recv".into(), None),
            StackFrame::new("<module>".into(), Some("a.py:4".into())),
            StackFrame::new("? in libc.so.6".into(), None),
        ];
        assert_eq!(parse(text, "7"), expected);
    }
}
