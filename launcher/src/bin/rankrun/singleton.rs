//! Serves an MPICH program that was started without a launcher and now needs one, as for a spawn.
//!
//! Such a program listens on a port and runs `mpiexec -pmi_args PORT INTERFACE KEY PID`. That becomes
//! an ordinary job of one rank, a bridge: it connects to the port, and copies bytes between there
//! and its own PMI connection until the program disconnects.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};

const BRIDGE_FLAG: &str = "--rankrun-singleton";

/// The program that started this launcher.
pub(crate) struct Singleton(Pid);

impl Singleton {
    /// If `args` are a singleton's, replaces them with the job that serves it.
    pub(crate) fn adopt(args: &mut Vec<OsString>) -> Option<Self> {
        let options = args.iter().take_while(|arg| *arg == "-v").count();
        let [flag, port, _, _, _] = &args[options..] else {
            return None;
        };
        if flag != "-pmi_args" {
            return None;
        }
        let bridge = [
            std::env::current_exe().ok()?.into(),
            BRIDGE_FLAG.into(),
            port.clone(),
        ];
        let job = ["-pmi-port", "-host", "localhost", "-n", "1"].map(OsString::from);
        *args = job.into_iter().chain(bridge).collect();
        // The PID argument should be the program's process id, but MPICH passes the launcher's.
        Some(Self(getppid()))
    }

    /// Kills the program after a failure. It may be waiting for children that are gone.
    pub(crate) fn end(self) {
        if getppid() == self.0 {
            let _ = kill(self.0, Signal::SIGKILL);
        }
    }
}

/// Runs the bridge, if `args` say that this process is one.
pub(crate) fn run_bridge(args: &[OsString]) -> Option<io::Result<()>> {
    match args {
        [flag, port] if flag == BRIDGE_FLAG => Some(bridge(port.to_str()?.parse().ok()?)),
        _ => None,
    }
}

fn bridge(port: u16) -> io::Result<()> {
    let variable = |name| std::env::var(name).map_err(io::Error::other);
    let mut server = BufReader::new(TcpStream::connect(variable("PMI_PORT")?)?);
    let mut program = BufReader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
    let world = variable("PMI_JOBID")?;
    send_line(&mut server, "cmd=initack pmiid=0", 4)?;
    send_line(
        &mut program,
        "cmd=singinit pmi_version=1 pmi_subversion=1 stdio=no authtype=none",
        1,
    )?;
    send_line(
        &mut program,
        &format!("cmd=singinit_info versionok=yes stdio=no kvsname={world}"),
        0,
    )?;

    let (mut to_server, mut to_program) = (
        server.get_ref().try_clone()?,
        program.get_ref().try_clone()?,
    );
    std::thread::Builder::new().spawn(move || io::copy(&mut server, &mut to_program))?;
    io::copy(&mut program, &mut to_server).map(drop)
}

/// Sends a line, and discards `replies` lines.
fn send_line(peer: &mut BufReader<TcpStream>, line: &str, replies: usize) -> io::Result<()> {
    peer.get_ref().set_nodelay(true)?;
    peer.get_mut().write_all(format!("{line}\n").as_bytes())?;
    (0..replies).try_for_each(|_| peer.skip_until(b'\n').map(drop))
}
