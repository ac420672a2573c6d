//! What a test host runs, and its stand-in for `ssh`.
//!
//! - `testhost --serve` serves logins: through sshd on port 22, and through the stand-in's socket.
//! - Any other command line is `ssh`'s.

mod stand_in;

use std::fs;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Command, ExitCode};
use std::thread;

use nix::sys::stat::{Mode, umask};
use nix::unistd::gethostname;

fn main() -> io::Result<ExitCode> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [flag] if flag == "--serve" => serve(),
        _ => Ok(stand_in::ssh(&args)),
    }
}

fn serve() -> io::Result<ExitCode> {
    let name = host_name();
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir("/run/sshd")?;
    stand_in::listen(&name)?;
    let port = TcpListener::bind("0.0.0.0:22")?;
    println!("ready");
    for connection in port.incoming().flatten() {
        if fs::remove_file(format!("/etc/ssh/drop-{name}")).is_err() {
            thread::spawn(|| sshd(connection));
        }
    }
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
