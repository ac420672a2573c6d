//! The TM driver: a [helper process](crate::bootstrap::helper) that asks TM for one proxy on each
//! host, all at once, and then for their obits.
//!
//! It prints only failures. It ends when every proxy has, or when the launcher closes its standard
//! input. A byte there says that no proxy is awaited any more.

use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, process, thread};

use nix::fcntl::{Flock, FlockArg};

use super::error::TmError;
use super::library::{Code, Library, TmSession};
use super::site;
use crate::bootstrap::Role;
use crate::bootstrap::connect_back::Ticket;
use crate::bootstrap::helper::{self, describe_proxy_exit, report_host_failure};
use rankrun_process::Status;

/// How long to wait for outstanding obits on Torque. Its MoM would write them to whichever
/// connection next has the same descriptor, which may be another launch's.
const TORQUE_LINGER: Duration = Duration::from_secs(5);

/// Compressed, this many random letters still fill a jumbo frame of 9,000 bytes.
const PADDING_LETTERS: usize = 16 << 10;

/// The file that holds the ticket for `pbs_tmrsh`'s tasks, once there is one.
static TICKET_FILE: OnceLock<PathBuf> = OnceLock::new();

enum TmRequest<'a> {
    Spawn(&'a str),
    Obit(&'a str),
}

/// Runs the driver. `args` are the proxy's executable, then the hosts.
pub(in crate::bootstrap) fn run(mut args: impl Iterator<Item = OsString>) -> ! {
    let linger = if site::is_torque() {
        TORQUE_LINGER
    } else {
        Duration::ZERO
    };
    thread::spawn(move || {
        while let Ok(1) = io::stdin().read(&mut [0]) {
            remove_ticket_file();
        }
        remove_ticket_file();
        thread::sleep(linger);
        process::exit(0)
    });
    let proxy = args.next().unwrap_or_default();
    let hosts = Vec::from_iter(args.map(|host| host.to_string_lossy().into_owned()));
    let result = spawn_all(&proxy, &hosts);
    remove_ticket_file();
    match result {
        Ok(()) => process::exit(0),
        Err(cause) => {
            helper::report_line(cause);
            process::exit(1)
        }
    }
}

fn spawn_all(proxy: &OsStr, hosts: &[String]) -> Result<(), TmError> {
    let nodefile = site::nodefile().ok_or(TmError::NoNodefile)?;
    let lines = fs::read_to_string(&nodefile).map_err(|error| TmError::ReadNodefile {
        path: nodefile.clone(),
        error,
    })?;
    let lines = Vec::from_iter(lines.split_whitespace());

    let mut library = match (site::load_library(), site::command("pbs_tmrsh")) {
        (Err(why), Some(tmrsh)) => {
            return spawn_with_tmrsh(&tmrsh, proxy, hosts)
                .map_err(|error| TmError::TicketFile(why.into(), error));
        }
        (library, _) => library?,
    };
    let _own_task = site::is_torque()
        .then(|| become_own_task(&mut library, &nodefile))
        .transpose()?;
    let mut session = open(&mut library)?;
    if session.nodes() != lines.len() {
        return Err(TmError::AlteredNodefile {
            path: nodefile,
            lines: lines.len(),
            nodes: session.nodes(),
        });
    }

    // Nothing else is passed on: the launcher's own PBS variables would displace the task's.
    let ticket = Ticket::from_env().ok_or(TmError::NoTicket)?;
    let mut environment = vec![format!("{}={}", Ticket::VARIABLE, ticket.reveal()).into()];
    let mut nodes = Vec::new();
    for host in hosts {
        match site::node_of(host, &lines) {
            Some(node) => nodes.push((host, node)),
            None => report_host_failure(host, "the host is not part of this PBS job"),
        }
    }
    for (index, &(host, node)) in nodes.iter().enumerate() {
        if index + 1 == nodes.len() && !site::is_torque() {
            environment.extend(padding());
        }
        let args = role_args(proxy, Role::ConnectBack, host);
        let asked = session.spawn(
            node,
            &args,
            &c_strings(&environment),
            TmRequest::Spawn(host),
        );
        asked.map_err(failed("tm_spawn"))?;
    }
    while let Some(answer) = session.next().map_err(failed("tm_poll"))? {
        match answer {
            (TmRequest::Spawn(host), Ok(task)) => {
                session
                    .obit(task, TmRequest::Obit(host))
                    .map_err(failed("tm_obit"))?;
            }
            (TmRequest::Spawn(host), Err(code)) => {
                report_host_failure(host, failed("tm_spawn")(code))
            }
            (TmRequest::Obit(_), Ok(0) | Err(_)) => {}
            (TmRequest::Obit(host), Ok(status)) => {
                report_host_failure(host, describe_proxy_exit(proxy, status_in(status)));
            }
        }
    }
    Ok(())
}

/// A variable that makes a request fill a TCP segment, which saves 40 ms on OpenPBS.
///
/// The MoM writes a request's header and its body to `pbs_comm` separately, without `TCP_NODELAY`.
/// Nagle's algorithm then holds the body, and later requests, until the header is acknowledged,
/// which `pbs_comm`'s kernel delays. A full segment is sent and acknowledged at once, so padding the
/// last request releases them all. The text is random because the MoM compresses large messages.
fn padding() -> Option<OsString> {
    let mut random = vec![0; PADDING_LETTERS];
    getrandom::fill(&mut random).ok()?;
    let letters = random.iter().map(|byte| char::from(b'a' + byte % 26));
    Some(format!("RANKRUN_PADDING={}", String::from_iter(letters)).into())
}

fn open<T>(library: &mut Library) -> Result<TmSession<'_, T>, TmError> {
    let needed = [
        "PBS_JOBID",
        "PBS_JOBCOOKIE",
        "PBS_NODENUM",
        "PBS_TASKNUM",
        "PBS_MOMPORT",
    ];
    library.open().map_err(
        |code| match needed.iter().find(|name| env::var_os(name).is_none()) {
            Some(name) => TmError::MissingVariable(name),
            None => failed("tm_init")(code),
        },
    )
}

fn failed(function: &'static str) -> impl Fn(Code) -> TmError {
    move |code| TmError::Function { function, code }
}

/// The status in an obit: an exit code, or 256 plus a signal.
fn status_in(obit: u32) -> Status {
    let killed = Status::Killed {
        signal: (obit & 0x7f) as i32,
        core_dumped: false,
    };
    u8::try_from(obit).map_or(killed, Status::Exited)
}

/// Starts the proxies with PBS's own command, which works where its library cannot be loaded.
///
/// The command passes no variables on, and other users can read its arguments. So the ticket goes
/// into a private file in the home directory, which the hosts must share.
fn spawn_with_tmrsh(tmrsh: &Path, proxy: &OsStr, hosts: &[String]) -> io::Result<()> {
    let ticket = Ticket::from_env().ok_or(io::ErrorKind::InvalidInput)?;
    let home = env::home_dir().ok_or(io::ErrorKind::NotFound)?;
    let number = getrandom::u64()?;
    let path = home.join(format!(".rankrun-ticket-{number:016x}"));
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)?;
    let written = file
        .write_all(ticket.reveal().as_bytes())
        .and_then(|()| file.sync_all());
    let path = TICKET_FILE.get_or_init(|| path);
    written?;
    helper::run_per_host(proxy, hosts, |host| {
        let command = [
            Role::ConnectBack.argv(proxy),
            vec![host.into(), path.into()],
        ]
        .concat();
        [vec![tmrsh.into(), host.into()], command].concat()
    });
    Ok(())
}

fn remove_ticket_file() {
    if let Some(path) = TICKET_FILE.get() {
        // It may have been removed already.
        let _ = fs::remove_file(path);
    }
}

fn role_args(program: &OsStr, role: Role, argument: &str) -> Vec<CString> {
    c_strings(&[role.argv(program), vec![argument.into()]].concat())
}

/// The strings came from our own arguments and environment, so none holds a NUL.
fn c_strings(strings: &[OsString]) -> Vec<CString> {
    strings
        .iter()
        .filter_map(|string| CString::new(string.as_encoded_bytes()).ok())
        .collect()
}

/// Torque's MoM keeps one channel for each task, so launches from one script would get each
/// other's answers. Under a lock on the nodefile, each spawns a placeholder task, and then uses
/// that task's number. The placeholder lives until the returned socket is closed.
fn become_own_task(library: &mut Library, nodefile: &Path) -> Result<UnixListener, TmError> {
    if env::var("PBS_NODENUM").is_ok_and(|node| node != "0") {
        return Err(TmError::NotFirstHost);
    }
    let prepare = || -> io::Result<_> {
        let name = format!("rankrun-tm-{:x}", getrandom::u64()?);
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        let lock = Flock::lock(File::open(nodefile)?, FlockArg::LockExclusive)
            .map_err(|(_, errno)| errno)?;
        Ok((
            role_args(env::current_exe()?.as_os_str(), Role::TmPlaceholder, &name),
            socket,
            lock,
        ))
    };
    let (args, socket, _lock) = prepare().map_err(TmError::Placeholder)?;
    let mut session = open(library)?;
    session
        .spawn(0, &args, &[], ())
        .map_err(failed("tm_spawn"))?;
    let answer = session.next().map_err(failed("tm_poll"))?;
    drop(session);
    if let Some(((), task)) = answer {
        library.set_own_task(task.map_err(failed("tm_spawn"))?);
    }
    Ok(socket)
}

/// Runs the placeholder. Its connection is never accepted, and is reset when the driver ends.
pub(in crate::bootstrap) fn run_placeholder(socket: &OsStr) -> ! {
    let address = SocketAddr::from_abstract_name(socket.as_encoded_bytes());
    let _ = address.and_then(|address| UnixStream::connect_addr(&address)?.read(&mut [0]));
    process::exit(0)
}
