//! The floor: a row's work with no launcher, in a process that only spawns and reaps.
//!
//! Ranks write straight to the caller's pipe. On several hosts it is ssh alone, running `/bin/true`
//! on all at once. For an exchange on one host, a thread for each rank gives canned PMI replies.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode};
use std::sync::{Barrier, RwLock};
use std::thread;

use crate::rows::{Place, Row, Work};

/// The first argument, which makes this program the floor.
pub(crate) const FLAG: &str = "--be-the-floor";

/// The command line, up to the program.
pub(crate) fn command(row: &Row, hosts: &[&str]) -> Vec<String> {
    let (mode, value) = match (row.place, row.work) {
        (Place::Here, Work::Exchange) => ("pmi", row.ranks.to_string()),
        (Place::Here, _) => ("spawn", row.ranks.to_string()),
        _ => ("ssh", hosts.join(",")),
    };
    let this = std::env::current_exe().expect("this program's path");
    vec![this.display().to_string(), FLAG.into(), mode.into(), value]
}

pub(crate) fn run(args: &[String]) -> io::Result<ExitCode> {
    let [mode, value, program, args @ ..] = args else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let ranks = || value.parse::<usize>().map_err(io::Error::other);
    let rank = || {
        let mut command = Command::new(program);
        command.args(args);
        command
    };
    let ssh = |host| {
        Command::new("/usr/bin/ssh")
            .args([host, "/bin/true"])
            .spawn()
    };
    let children: io::Result<Vec<Child>> = match &**mode {
        "ssh" => value.split(',').map(ssh).collect(),
        "pmi" => with_pmi(ranks()?, rank),
        _ => (0..ranks()?).map(|_| rank().spawn()).collect(),
    };
    let mut failed = false;
    for mut child in children? {
        failed |= !child.wait()?.success();
    }
    Ok(ExitCode::from(u8::from(failed)))
}

fn with_pmi(size: usize, command: impl Fn() -> Command) -> io::Result<Vec<Child>> {
    let (store, fence) = (&RwLock::default(), &Barrier::new(size));
    thread::scope(|threads| {
        let start = |rank: usize| {
            let (ours, theirs) = UnixStream::pair()?;
            threads.spawn(move || answer(&ours, store, fence));
            command()
                .stdin(OwnedFd::from(theirs))
                .env("PMI_FD", "0")
                .env("PMI_RANK", rank.to_string())
                .env("PMI_SIZE", size.to_string())
                .spawn()
        };
        (0..size).map(start).collect()
    })
}

/// The store holds each key's whole reply.
fn answer(
    mut socket: &UnixStream,
    store: &RwLock<HashMap<String, String>>,
    fence: &Barrier,
) -> io::Result<()> {
    for line in BufReader::new(socket).lines() {
        let line = line?;
        let field = |name| line.split(' ').find_map(|field| field.strip_prefix(name));
        let [command, key, value] =
            ["cmd=", "key=", "value="].map(|name| field(name).unwrap_or(""));
        let reply = match command {
            "get" => {
                socket.write_all(store.read().expect("no panic")[key].as_bytes())?;
                continue;
            }
            "put" => {
                let reply = format!("cmd=get_result rc=0 value={value}\n");
                store.write().expect("no panic").insert(key.into(), reply);
                "cmd=put_result rc=0\n"
            }
            "barrier_in" => {
                fence.wait();
                "cmd=barrier_out\n"
            }
            "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n",
            "get_appnum" => "cmd=appnum appnum=0\n",
            "get_my_kvsname" => "cmd=my_kvsname kvsname=floor\n",
            "finalize" => "cmd=finalize_ack\n",
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        socket.write_all(reply.as_bytes())?;
    }
    Ok(())
}
