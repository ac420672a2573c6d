//! Runs a program on a host, and ends with its exit status.
//!
//! The program's parent is a *waiter* that the host's process 1 has adopted, and the status comes
//! through a pipe. A direct child would be adopted outside the host if this process were killed,
//! and the host could then not end until some stranger had reaped it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::{gethostname, setsid};
use rankrun_process::describe;
use rankrun_process::fork::{ForkResult, exit, fork};

/// The status of a program whose host was killed.
const KILLED: u8 = 128 + Signal::SIGKILL as u8;

/// `args` are the id of the host's process 1, the program, and its arguments.
pub(crate) fn enter(mut args: impl Iterator<Item = OsString>) -> io::Result<u8> {
    let (Some(init), Some(program)) = (args.next(), args.next()) else {
        return Err(io::Error::other("no program to run on the virtual host"));
    };
    join_namespaces(&init.to_string_lossy()).map_err(|error| {
        io::Error::other(format!(
            "cannot enter the virtual host: {}",
            describe(&error)
        ))
    })?;
    rankrun_process::children::keep_exit_statuses()?;
    let (mut from_waiter, mut to_parent) = io::pipe()?;
    let ForkResult::Parent { child } = fork()? else {
        if let ForkResult::Child = fork()? {
            setsid()?;
            let mut command = Command::new(program);
            command.args(args).env(crate::NAMESPACE_HOST_VARIABLE, "1");
            if std::env::var_os("HOSTNAME").is_some() {
                command.env("HOSTNAME", gethostname()?);
            }
            to_parent.write_all(&[run(&mut command)])?;
        }
        exit(0)
    };
    drop(to_parent);
    let _ = waitpid(child, None);
    let mut status = [KILLED];
    let _ = from_waiter.read_exact(&mut status);
    Ok(status[0])
}

fn join_namespaces(init: &str) -> io::Result<()> {
    let mut namespaces = Vec::new();
    // The user namespace comes first, since it grants the right to join the others.
    for kind in ["user", "ipc", "uts", "net", "pid", "mnt"] {
        let [theirs, ours] = [init, "self"].map(|pid| format!("/proc/{pid}/ns/{kind}"));
        if fs::read_link(&theirs)? != fs::read_link(ours)? {
            namespaces.push(File::open(theirs)?);
        }
    }
    let directory = std::env::current_dir();
    for namespace in namespaces {
        setns(namespace, CloneFlags::empty())?;
    }
    // Joining the mounts has moved this process to `/`. It stays there if the host lacks the folder.
    let _ = directory.and_then(std::env::set_current_dir);
    Ok(())
}

/// Returns the status that a shell would.
fn run(command: &mut Command) -> u8 {
    match command.status() {
        Ok(status) => (status.code()).unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8,
        Err(error) => {
            eprintln!("{}: {}", command.get_program().display(), describe(&error));
            126 + u8::from(error.kind() == io::ErrorKind::NotFound)
        }
    }
}
