//! What a test host runs, and its stand-in for `ssh`.
//!
//! - `testhost --serve` serves logins until its stdin closes: through sshd on port 22, and through
//!   the stand-in's socket.
//! - `testhost --become NAME [FROM TO]...` first makes a host of the new namespaces that it is in.
//! - Any other command line is `ssh`'s.

mod stand_in;

use std::fs;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Command, ExitCode};
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{gethostname, getppid, sethostname};

fn main() -> io::Result<ExitCode> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [flag] if flag == "--serve" => serve(),
        [flag, name, mounts @ ..] if flag == "--become" => {
            become_host(name, mounts)?;
            serve()
        }
        _ => Ok(stand_in::ssh(&args)),
    }
}

fn become_host(name: &str, mounts: &[String]) -> io::Result<()> {
    // Run by hand, the rest would rename this machine and cover its files.
    if getppid().as_raw() != 1 || std::process::id() != 2 {
        return Err(io::Error::other("not in new namespaces"));
    }
    let none = None::<&str>;
    let new = |kind, to| mount(Some(kind), to, Some(kind), MsFlags::empty(), none);
    let bind = |from: &str, to: &str| mount(Some(from), to, none, MsFlags::MS_BIND, none);

    sethostname(name)?;
    new("tmpfs", "/run")?;
    new("tmpfs", "/dev/shm")?;
    // Only a new sysfs lists this namespace's interfaces, and MPI libraries look there. On `/sys`
    // itself it would hide the cgroups.
    fs::create_dir("/run/sys")?;
    new("sysfs", "/run/sys")?;
    for folder in ["/sys/class/net", "/sys/devices/virtual/net"] {
        bind(&format!("/run{folder}"), folder)?;
    }
    for [from, to] in mounts.as_chunks().0 {
        bind(from, to)?;
    }
    Ok(())
}

fn serve() -> io::Result<ExitCode> {
    let name = host_name();
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir("/run/sshd")?;
    stand_in::listen(&name)?;
    let port = TcpListener::bind("0.0.0.0:22")?;
    thread::spawn(move || {
        for connection in port.incoming().flatten() {
            if fs::remove_file(format!("/etc/ssh/drop-{name}")).is_err() {
                thread::spawn(|| sshd(connection));
            }
        }
    });
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(ExitCode::SUCCESS)
}

/// One sshd for each connection, as under inetd. An idle host then has no sshd to start or wait for.
fn sshd(connection: TcpStream) -> io::Result<()> {
    let connection = OwnedFd::from(connection);
    let mut sshd = Command::new("/usr/sbin/sshd")
        .arg("-i")
        .stdin(connection.try_clone()?)
        .stdout(connection)
        .spawn()?;
    sshd.wait().map(drop)
}

fn host_name() -> String {
    gethostname()
        .expect("a host has a name")
        .to_string_lossy()
        .into()
}
