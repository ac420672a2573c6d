//! Opens the pipes, terminals and socket that connect a rank to the proxy.
//!
//! A rank's output goes to a terminal only if the caller's does, so that stdio buffers it as it
//! would without a launcher, or if line buffering was asked for.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_process::{describe, terminal};
use rankrun_tree::protocol::{OutputSpec, Stream, WorldSpec};

/// One side's ends of a rank's streams. For a missing standard stream the rank gets `/dev/null`.
pub struct RankStreams<P = OwnedFd> {
    /// Standard input, if it is forwarded to the rank.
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
    let stdin = open_input(spec, rank)?;
    let stdout = open_output(spec, Stream::Stdout)?.unzip();
    let stderr = open_output(spec, Stream::Stderr)?.unzip();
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

/// The proxy's end of a rank's forwarded input, and the rank's.
fn open_input(spec: &WorldSpec, rank: u32) -> io::Result<(Option<OwnedFd>, Option<OwnedFd>)> {
    if !spec.stdin.forwards_to(rank) {
        return Ok((None, None));
    }
    if spec.stdio.stdin_is_directory {
        // A rank that reads it gets the error that it would on the launcher's host.
        return Ok((None, Some(File::open("/")?.into())));
    }
    let (reader, writer) = io::pipe()?;
    Ok((Some(writer.into()), Some(reader.into())))
}

/// The proxy's end of one output stream of one rank, and the rank's.
fn open_output(spec: &WorldSpec, stream: Stream) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let line_buffer = spec.stdio.line_buffer && stream == Stream::Stdout;
    let size = match spec.outputs[stream as usize] {
        OutputSpec::Null if spec.stdio.idle_timeout.is_none() => return Ok(None),
        OutputSpec::Terminal { rows, columns } => Some((rows, columns)),
        _ => line_buffer.then_some((0, 0)),
    };
    let terminal = match size.map(terminal::open_pty).transpose() {
        Err(error) if line_buffer => {
            let error = describe(&error);
            return Err(io::Error::other(format!(
                "line buffering needs a terminal for each rank (see kernel.pty.max): {error}"
            )));
        }
        // The kernel limits the number of ptys, so later ranks may fall back to pipes.
        opened => opened.unwrap_or(None),
    };
    let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    let (ours, theirs) = terminal.map_or_else(pipe, Ok)?;
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Some((ours, theirs)))
}
