//! A stand-in for `ssh` and sshd, without the handshake.
//!
//! The client hands its three streams and the command to the other host's server, over a socket in
//! `/etc/ssh/logins`, and gets the exit status back. The server starts the command, which therefore
//! inherits nothing from the caller: no variable, limit, directory or parent.
//!
//! Only root may log in as somebody else.

// Received descriptors arrive as numbers, and a login needs a session of its own.
#![allow(unsafe_code)]

use std::fs::{self, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::thread;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use nix::unistd::{Uid, User, setsid};

use crate::host_name;

/// What ssh exits with when the fault is its own.
const FAILED: u8 = 255;

/// The options of ssh that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOopQRSWw";

/// Behaves as `ssh [options] [USER@]HOST COMMAND...`. It obeys no option but `-l`.
pub(crate) fn ssh(args: &[String]) -> ExitCode {
    let mut user = "";
    let mut host = None;
    let mut words = args.iter().map(String::as_str).peekable();
    // As with ssh, options may come after the host too.
    while let Some(word) = words.next_if(|word| word.starts_with('-') || host.is_none()) {
        if word == "--" {
            host = host.or_else(|| words.next());
            break;
        } else if !word.starts_with('-') {
            host = Some(word);
        } else if let Some(at) = word.find(|letter| WITH_VALUE.contains(letter)) {
            let joined = Some(&word[at + 1..]).filter(|value| !value.is_empty());
            let value = joined.or_else(|| words.next()).unwrap_or_default();
            if word[at..].starts_with('l') {
                user = value;
            }
        }
    }
    let host = host.unwrap_or_default();
    let (user, host) = host.rsplit_once('@').unwrap_or((user, host));
    let command = words.collect::<Vec<_>>().join(" ");
    ExitCode::from(log_in(user, host, &command).unwrap_or_else(|error| {
        match error.kind() {
            io::ErrorKind::NotFound => {
                eprintln!("ssh: Could not resolve hostname {host}: Name or service not known");
            }
            _ => eprintln!("Connection to {host} closed by remote host."),
        }
        FAILED
    }))
}

fn log_in(user: &str, host: &str, command: &str) -> io::Result<u8> {
    let mut socket = UnixStream::connect(format!("/etc/ssh/logins/{host}"))?;
    let streams = [ControlMessage::ScmRights(&[0, 1, 2])];
    let carrier = [IoSlice::new(b"+")];
    sendmsg::<()>(
        socket.as_raw_fd(),
        &carrier,
        &streams,
        MsgFlags::empty(),
        None,
    )?;
    socket.write_all([&host_name(), user, command].join("\0").as_bytes())?;
    socket.shutdown(Shutdown::Write)?;
    let mut status = [0];
    socket.read_exact(&mut status)?;
    Ok(status[0])
}

/// Serves logins to the host `name`, on other threads.
pub(crate) fn listen(name: &str) -> io::Result<()> {
    let path = format!("/etc/ssh/logins/{name}");
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            thread::spawn(move || {
                let status = session(&mut socket).unwrap_or(FAILED);
                socket.write_all(&[status])
            });
        }
    });
    Ok(())
}

fn session(socket: &mut UnixStream) -> io::Result<u8> {
    let [stdin, stdout, stderr] = receive_streams(socket)?;
    let request = io::read_to_string(&*socket)?;
    let [from, user, command] = request.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return Err(io::ErrorKind::InvalidData.into());
    };

    let caller = Uid::from_raw(getsockopt(socket, sockopt::PeerCredentials)?.uid());
    let user = match user {
        "" => User::from_uid(caller)?,
        name => User::from_name(name)?.filter(|user| caller.is_root() || user.uid == caller),
    };
    let barred = fs::read_to_string("/etc/ssh/only-from").is_ok_and(|only| only != from);
    let Some(user) = user.filter(|_| !barred) else {
        let refusal = format!("{}: Permission denied (publickey).\r\n", host_name());
        fs::File::from(stderr).write_all(refusal.as_bytes())?;
        return Ok(FAILED);
    };

    let mut shell = Command::new(&user.shell);
    shell.args(["-c", command]).current_dir(&user.dir);
    shell.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    shell.stdin(stdin).stdout(stdout).stderr(stderr);
    shell
        .env_clear()
        .env("HOME", &user.dir)
        .env("SHELL", &user.shell);
    shell.env("USER", &user.name).env("LOGNAME", &user.name);
    shell.env("PATH", "/usr/local/bin:/usr/bin:/bin");
    // This is also what makes bash read `.bashrc`.
    shell.env("SSH_CLIENT", format!("{from} 0 22"));
    // SAFETY: `setsid` is async-signal-safe, and the closure touches no memory.
    unsafe { shell.pre_exec(|| Ok(setsid().map(drop)?)) };
    let mut child = shell.spawn()?;
    drop(shell); // It holds copies of the streams.
    Ok(child.wait()?.code().map_or(FAILED, |code| code as u8))
}

fn receive_streams(socket: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let mut byte = [0];
    let mut carrier = [IoSliceMut::new(&mut byte)];
    let mut space = nix::cmsg_space!([RawFd; 3]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut carrier, Some(&mut space), flags)?;
    let Some(ControlMessageOwned::ScmRights(numbers)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    // SAFETY: the kernel has just opened these descriptors, and nothing else knows of them.
    let streams = numbers
        .into_iter()
        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
    let streams = streams.collect::<Vec<_>>().try_into();
    streams.map_err(|_| io::ErrorKind::InvalidData.into())
}
