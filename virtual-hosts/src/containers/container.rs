//! One host's container: its first process, which is [`idle`], and the `docker run` that is
//! attached to that. The two exchange lines of text, among which the runtime prints its own.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use nix::sys::signal::SigSet;

use super::script::launcher_paths;

/// What a container prints once it runs: a line for each of its [`launcher_paths`], and a last one.
const LAUNCHER: &str = "rankrun: a launcher is ";
const READY: &str = "rankrun: the host is up";
/// Its answers to a line with another host's address.
const REACHED: &str = "rankrun: that host answers";
const NOT_REACHED: &str = "rankrun: that host is silent";

/// Nothing listens on this port of a new host, so its kernel answers with a refusal.
const PROBE_PORT: u16 = 9;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Container {
    pub(super) name: String,
    client: Child,
    /// All three standard streams of `client`.
    streams: BufReader<UnixStream>,
}

impl Container {
    /// `run` is the command that starts the container called `name`.
    pub(super) fn start(name: String, mut run: Command) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let copy = || theirs.try_clone().map(OwnedFd::from);
        Ok(Self {
            name,
            client: run.stdin(copy()?).stdout(copy()?).stderr(copy()?).spawn()?,
            streams: BufReader::new(ours),
        })
    }

    /// Returns the paths of the image's launchers, or else all that was printed.
    pub(super) fn await_ready(&mut self) -> Result<Vec<PathBuf>, String> {
        let (mut launchers, mut said) = (Vec::new(), String::new());
        for line in self.lines() {
            match line.strip_prefix(LAUNCHER) {
                Some(path) => launchers.push(path.into()),
                None if line == READY => return Ok(launchers),
                None => said += &(line + "\n"),
            }
        }
        Err(said)
    }

    /// Whether the host at `address` answers this one.
    pub(super) fn reaches(&mut self, address: Ipv4Addr) -> bool {
        let _ = (self.streams.get_mut()).write_all(format!("{address}\n").as_bytes());
        let is_answer = |line: &String| line == REACHED || line == NOT_REACHED;
        self.lines().find(is_answer).as_deref() != Some(NOT_REACHED)
    }

    fn lines(&mut self) -> impl Iterator<Item = String> {
        (&mut self.streams).lines().map_while(Result::ok)
    }
}

impl Drop for Container {
    /// `docker run` has ended with its container by now, unless the removal failed.
    fn drop(&mut self) {
        let _ = self.client.kill();
        let _ = self.client.wait();
    }
}

/// Runs until its standard input ends. It blocks every signal, because `docker run` passes on those
/// that it gets, and a signal to all of a job's processes must leave the ranks their grace period.
pub(crate) fn idle() -> io::Result<u8> {
    SigSet::all().thread_block()?;
    let mut owner = io::stdout();
    for path in launcher_paths()? {
        writeln!(owner, "{LAUNCHER}{}", path.display())?;
    }
    writeln!(owner, "{READY}")?;
    for line in io::stdin().lines() {
        let address: Ipv4Addr = line?.parse().map_err(io::Error::other)?;
        let answer = match TcpStream::connect_timeout(&(address, PROBE_PORT).into(), PROBE_TIMEOUT)
        {
            Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => NOT_REACHED,
            _ => REACHED,
        };
        writeln!(owner, "{answer}")?;
    }
    Ok(0)
}
