//! Makes the pipe or terminal that a rank writes to.
//!
//! A rank gets a terminal only if the caller has one, so that it buffers its output as it would
//! without a launcher.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, OutputModes, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::wire::OutputSpec;

/// The proxy's end of one output stream of one rank, and the rank's.
pub(crate) fn open(spec: &OutputSpec) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let terminal = match *spec {
        OutputSpec::Null => return Ok(None),
        // Terminals are few, so a large job's later ranks may have to do with pipes.
        OutputSpec::Terminal { rows, columns } => open_terminal(rows, columns).ok(),
        _ => None,
    };
    let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    let (ours, theirs) = terminal.map_or_else(pipe, Ok)?;
    fcntl_setfl(&ours, OFlags::NONBLOCK)?;
    Ok(Some((ours, theirs)))
}

/// `openpty` will not do: it cannot open close-on-exec, and other threads are starting ranks.
fn open_terminal(ws_row: u16, ws_col: u16) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    // The caller's terminal turns newlines into its own line ends; this one must not.
    let mut settings = tcgetattr(&theirs)?;
    settings.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    tcsetwinsize(
        &theirs,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?;
    Ok((ours, theirs))
}
