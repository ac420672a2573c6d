//! The floor: a row's work with no launcher, in a process that only spawns and reaps.
//!
//! Ranks write straight to the caller's pipe. On several hosts it is ssh alone, running `/bin/true`
//! on all at once. An exchange gets canned PMI replies, with no store. On several hosts, each
//! host runs its ranks in that way, and the fence is a byte up and an end-of-file down.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode};
use std::thread;

use crate::rows::{Place, Row, Work};

/// The first argument, which makes this program the floor.
pub(crate) const FLAG: &str = "--be-the-floor";

/// The floor uses one more thread for each this many ranks.
const RANKS_PER_THREAD: usize = 8;

/// The command line, up to the program.
pub(crate) fn command(row: &Row, hosts: &[&str]) -> Vec<String> {
    let this = std::env::current_exe().expect("this program's path");
    let floor = |mode: &str, value: String| {
        vec![this.display().to_string(), FLAG.into(), mode.into(), value]
    };
    let pmi = || {
        floor(
            "pmi",
            format!("{}/{}", row.ranks, row.ranks * hosts.len().max(1)),
        )
    };
    match (row.place, row.work) {
        (Place::Here, Work::Exchange) => pmi(),
        (Place::Here, Work::Torch) => floor("torch", row.ranks.to_string()),
        (Place::Here, _) => floor("spawn", row.ranks.to_string()),
        (_, Work::Exchange) => [floor("fence", hosts.join(",")), pmi()].concat(),
        _ => [floor("ssh", hosts.join(",")), vec!["/bin/true".into()]].concat(),
    }
}

pub(crate) fn run(args: &[String]) -> io::Result<ExitCode> {
    let [mode, value, program, args @ ..] = args else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let number = |text: &str| text.parse::<usize>().map_err(io::Error::other);
    let rank = || {
        let mut command = Command::new(program);
        command.args(args);
        command
    };
    let ssh = |host: &str| {
        let mut command = Command::new("/usr/bin/ssh");
        command.args([host, program.as_str()]).args(args);
        command
    };
    let children: io::Result<Vec<Child>> = match (&**mode, value.split_once('/')) {
        ("ssh", _) => value.split(',').map(|host| ssh(host).spawn()).collect(),
        ("fence", _) => with_fence(value.split(',').map(ssh)),
        ("pmi", Some((here, size))) => with_pmi(number(here)?, number(size)?, rank),
        ("torch", _) => with_torch_variables(number(value)?, rank),
        _ => (0..number(value)?).map(|_| rank().spawn()).collect(),
    };
    let mut failed = false;
    for mut child in children? {
        failed |= !child.wait()?.success();
    }
    Ok(ExitCode::from(u8::from(failed)))
}

/// Starts `size` ranks with the variables that PyTorch needs.
fn with_torch_variables(size: usize, command: impl Fn() -> Command) -> io::Result<Vec<Child>> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let start = |rank: usize| {
        command()
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", port.to_string())
            .env("WORLD_SIZE", size.to_string())
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", rank.to_string())
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env("OMP_NUM_THREADS", "1")
            .spawn()
    };
    (0..size).map(start).collect()
}

/// Starts the hosts' commands, and releases them once all are in the fence.
fn with_fence(commands: impl Iterator<Item = Command>) -> io::Result<Vec<Child>> {
    let ((mut arrivals, arrive), (release, _hold)) = (io::pipe()?, io::pipe()?);
    let start = |mut command: Command| {
        command
            .stdin(release.try_clone()?)
            .stderr(arrive.try_clone()?)
            .spawn()
    };
    let children: Vec<_> = commands.map(start).collect::<io::Result<_>>()?;
    arrivals.read_exact(&mut vec![0; children.len()])?;
    Ok(children)
}

/// Starts and serves `here` ranks, with up to a thread for each CPU.
fn with_pmi(
    here: usize,
    size: usize,
    command: impl Fn() -> Command + Sync,
) -> io::Result<Vec<Child>> {
    let count = match here / RANKS_PER_THREAD {
        0 => 1,
        wanted => wanted.min(thread::available_parallelism()?.get()),
    };
    let start = |rank: usize| {
        let (ours, theirs) = UnixStream::pair()?;
        let child = command()
            .stdin(OwnedFd::from(theirs))
            .env("PMI_FD", "0")
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", size.to_string())
            .spawn()?;
        Ok((child, BufReader::new(ours)))
    };
    let serve = |first| {
        let started = (first..here).step_by(count).map(start);
        let (children, sockets): (Vec<_>, Vec<_>) = started.collect::<io::Result<_>>()?;
        answer(sockets, here < size).map(|()| children)
    };
    thread::scope(|threads| {
        let others: Vec<_> = (1..count)
            .map(|first| threads.spawn(move || serve(first)))
            .collect();
        let mut children = serve(0)?;
        for other in others {
            children.extend(other.join().expect("no panic")?);
        }
        Ok(children)
    })
}

/// All ranks ask the same things in the same order, so they are answered in turn, with no polling.
fn answer(mut sockets: Vec<BufReader<UnixStream>>, mut awaits_hosts: bool) -> io::Result<()> {
    let (mut line, mut filler) = (String::new(), String::new());
    loop {
        for socket in &mut sockets {
            line.clear();
            if socket.read_line(&mut line)? == 0 {
                return Ok(());
            }
            let field = |name| {
                line.split([' ', '\n'])
                    .find_map(|field| field.strip_prefix(name))
                    .unwrap_or("")
            };
            let reply = match field("cmd=") {
                // A value is its rank in eight digits, and then the same for all.
                "get" => &format!(
                    "cmd=get_result rc=0 value={:0>8}{filler}\n",
                    field("key=key-")
                ),
                "put" => {
                    filler = field("value=")[8..].into();
                    "cmd=put_result rc=0\n"
                }
                "barrier_in" => {
                    if std::mem::take(&mut awaits_hosts) {
                        io::stderr().write_all(b"+")?;
                        io::read_to_string(io::stdin())?;
                    }
                    "cmd=barrier_out\n"
                }
                "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n",
                "get_appnum" => "cmd=appnum appnum=0\n",
                "get_my_kvsname" => "cmd=my_kvsname kvsname=floor\n",
                "finalize" => "cmd=finalize_ack\n",
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
            socket.get_mut().write_all(reply.as_bytes())?;
        }
    }
}
