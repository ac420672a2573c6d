//! Terminal sizes, pseudo-terminals and the controlling terminal. A size is `(rows, columns)`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::pty::{Winsize, posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::SpecialCharacterIndices::{VEOF, VERASE, VKILL, VLNEXT, VREPRINT, VWERASE};
use nix::sys::termios::{InputFlags, LocalFlags, OutputFlags, SetArg, Termios};
use nix::sys::termios::{cfmakeraw, tcgetattr, tcsetattr};

/// Ctrl-D: passes on a line without its newline, or else ends one read.
pub const END_OF_FILE: u8 = 0x04;
/// Ctrl-V: makes the next key an ordinary byte.
pub const LITERAL_NEXT: u8 = 0x16;

/// A terminal's size. Fails for any other kind of file.
pub fn size(terminal: impl AsFd) -> io::Result<(u16, u16)> {
    let (fd, mut size) = (terminal.as_fd().as_raw_fd(), winsize((0, 0)));
    // SAFETY: this request writes one `winsize`.
    Errno::result(unsafe { libc::ioctl(fd, libc::TIOCGWINSZ, &mut size) })?;
    Ok((size.ws_row, size.ws_col))
}

/// Resizes a terminal.
pub fn set_size(terminal: impl AsFd, size: (u16, u16)) -> io::Result<()> {
    let fd = terminal.as_fd().as_raw_fd();
    // SAFETY: this request reads one `winsize`.
    Errno::result(unsafe { libc::ioctl(fd, libc::TIOCSWINSZ, &winsize(size)) })?;
    Ok(())
}

fn winsize((ws_row, ws_col): (u16, u16)) -> Winsize {
    Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}

/// Opens a pseudo-terminal that passes output unchanged (no `OPOST`). Returns master and slave.
pub fn open_pty(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    open_with(size, |settings| {
        settings.output_flags.remove(OutputFlags::OPOST)
    })
}

/// Opens a pseudo-terminal that echoes nothing, and whose only special keys are [`END_OF_FILE`] and
/// [`LITERAL_NEXT`].
pub fn open_input_pty(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    open_with(size, |settings| {
        settings.input_flags = InputFlags::empty();
        settings.local_flags = LocalFlags::ICANON | LocalFlags::IEXTEN;
        let keys = &mut settings.control_chars;
        for key in [VERASE, VKILL, VREPRINT, VWERASE] {
            keys[key as usize] = libc::_POSIX_VDISABLE;
        }
        (keys[VEOF as usize], keys[VLNEXT as usize]) = (END_OF_FILE, LITERAL_NEXT);
    })
}

/// Opens a pseudo-terminal for a person to type at.
pub fn open_interactive_pty(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    open_with(size, |settings| {
        settings.input_flags.insert(InputFlags::IUTF8)
    })
}

/// Makes a terminal pass keys and output unchanged, and raise no signal for a key.
pub fn make_raw(terminal: impl AsFd) -> io::Result<()> {
    change(terminal, cfmakeraw)
}

fn change(terminal: impl AsFd, edit: impl FnOnce(&mut Termios)) -> io::Result<()> {
    let mut settings = tcgetattr(&terminal)?;
    edit(&mut settings);
    Ok(tcsetattr(&terminal, SetArg::TCSANOW, &settings)?)
}

/// Unlike `openpty`, this opens both ends close-on-exec, so other threads may be starting processes.
fn open_with(size: (u16, u16), edit: impl FnOnce(&mut Termios)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = posix_openpt(flags)?;
    unlockpt(&master)?;
    let slave = open(ptsname_r(&master)?.as_str(), flags, Mode::empty())?;
    change(&slave, edit)?;
    set_size(&master, size)?;
    Ok((master.into(), slave))
}

/// Gives up the controlling terminal, if there is one, but stays in its session.
pub(crate) fn detach() {
    if let Ok(terminal) = std::fs::File::open("/dev/tty") {
        // SAFETY: the request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
}
