//! Opens the pipes, terminals and socket that connect a rank to the proxy.
//!
//! A rank's output goes to a terminal only if the caller's does, so that stdio buffers it as it
//! would without a launcher, or if that was asked for. Each stream then has a terminal of its own, so
//! that the streams stay apart and no echo reaches a log. Only a rank with a pane has one terminal
//! for all three.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_process::{describe, terminal};
use rankrun_tree::protocol::{OutputSpec, Stream, WorldSpec};

/// The size of terminals that were asked for, if the caller has none.
const DEFAULT_SIZE: (u16, u16) = (24, 80);

/// One side's ends of a rank's streams. For a missing standard stream the rank gets `/dev/null`.
pub struct RankStreams<P = OwnedFd> {
    /// Standard input, if it is forwarded to the rank or is a terminal.
    pub stdin: Option<OwnedFd>,
    /// Standard output and error.
    pub outputs: [Option<P>; 2],
    /// The PMI socket, unless PMI is served on a port.
    pub pmi: Option<OwnedFd>,
}

/// Returns the proxy's ends of a rank's streams, and the rank's.
pub(super) fn open(
    spec: &WorldSpec,
    rank: u32,
    with_pmi: bool,
) -> io::Result<(RankStreams, RankStreams)> {
    let [stdin, stdout, stderr] = match spec.stdio.panes.get(&rank) {
        Some(&size) => open_pane(size)?,
        None => [
            open_input(spec, rank)?,
            open_output(spec, Stream::Stdout)?.unzip(),
            open_output(spec, Stream::Stderr)?.unzip(),
        ],
    };
    let pmi = with_pmi.then(UnixStream::pair).transpose()?;
    let pmi = pmi
        .map(|(ours, theirs)| (ours.into(), theirs.into()))
        .unzip();
    let side = |stdin, outputs, pmi| RankStreams {
        stdin,
        outputs,
        pmi,
    };
    Ok((
        side(stdin.0, [stdout.0, stderr.0], pmi.0),
        side(stdin.1, [stdout.1, stderr.1], pmi.1),
    ))
}

/// The proxy's end of one stream, and the rank's.
type Ends = (Option<OwnedFd>, Option<OwnedFd>);

fn open_pane(size: (u16, u16)) -> io::Result<[Ends; 3]> {
    let (master, slave) = terminal::open_interactive_pty(size).map_err(no_terminal)?;
    fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok([
        (Some(master.try_clone()?), Some(slave.try_clone()?)),
        (Some(master), Some(slave.try_clone()?)),
        (None, Some(slave)),
    ])
}

fn no_terminal(error: io::Error) -> io::Error {
    let error = describe(&error);
    io::Error::other(format!(
        "the host gives no terminal (see kernel.pty.max): {error}"
    ))
}

/// The size of the terminals that `--pty` asks for.
fn pty_size(spec: &WorldSpec) -> (u16, u16) {
    match spec.outputs[Stream::Stdout as usize] {
        OutputSpec::Terminal { rows, columns } if rows > 0 => (rows, columns),
        _ => DEFAULT_SIZE,
    }
}

fn open_input(spec: &WorldSpec, rank: u32) -> io::Result<Ends> {
    let is_forwarded = spec.stdin.forwards_to(rank);
    if is_forwarded && spec.stdio.stdin_is_directory {
        // A rank that reads it gets the error that it would on the launcher's host.
        return Ok((None, Some(File::open("/")?.into())));
    }
    let (ours, theirs) = match (spec.stdio.pty, is_forwarded) {
        (true, _) => terminal::open_input_pty(pty_size(spec)).map_err(no_terminal)?,
        (false, true) => io::pipe().map(|(reader, writer)| (writer.into(), reader.into()))?,
        (false, false) => return Ok((None, None)),
    };
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((Some(ours), Some(theirs)))
}

/// The proxy's end of one output stream of one rank, and the rank's.
fn open_output(spec: &WorldSpec, stream: Stream) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let line_buffer = spec.stdio.line_buffer && stream == Stream::Stdout;
    let size = match spec.outputs[stream as usize] {
        _ if spec.stdio.pty => Some(pty_size(spec)),
        OutputSpec::Null if spec.stdio.idle_timeout.is_none() => return Ok(None),
        OutputSpec::Terminal { rows, columns } => Some((rows, columns)),
        _ => line_buffer.then_some((0, 0)),
    };
    let terminal = match size.map(terminal::open_pty).transpose() {
        Err(error) if line_buffer || spec.stdio.pty => return Err(no_terminal(error)),
        // The kernel limits the number of ptys, so later ranks may fall back to pipes.
        opened => opened.unwrap_or(None),
    };
    let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    let (ours, theirs) = terminal.map_or_else(pipe, Ok)?;
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Some((ours, theirs)))
}
