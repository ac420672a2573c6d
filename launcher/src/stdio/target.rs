//! The blocking calls on a [`Sink`](super::Sink)'s descriptor.
//!
//! The descriptor's flags are shared with other processes, so `O_NONBLOCK` cannot be set and any
//! call here may block.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use memchr::{memchr, memrchr};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{FileStat, fstat};
use rankrun_process::descriptors::duplicate_inherited;

use super::diversion::Diversion;

/// The size limit of one write, so that progress is visible and a slow reader is not taken for a
/// stuck one.
pub(super) const WRITE_SIZE: usize = 64 << 10;
/// After this many bytes, a pipe's capacity is raised to the same size.
const BUSY_PIPE: i32 = 1 << 20;

#[derive(Debug)]
pub(super) enum Descriptor {
    Stdout(io::Stdout),
    Stderr(io::Stderr),
    /// One that the caller opened.
    Given(OwnedFd),
    /// A file that was opened by its name.
    Named(OwnedFd),
    /// An output file that is opened on first use, with this umask.
    Deferred(PathBuf, u32, OnceLock<Result<Box<Descriptor>, Errno>>),
}

impl Descriptor {
    /// Duplicates the descriptor that `path` names, as `/dev/fd/3` does, or else calls `open`.
    pub(super) fn open(
        path: &Path,
        open: impl FnOnce(&Path) -> io::Result<File>,
    ) -> io::Result<Self> {
        Ok(match rankrun_process::files::descriptor_named(path) {
            Some(number) => Self::Given(duplicate_for_writing(number)?),
            None => Self::Named(open(path)?.into()),
        })
    }

    /// Returns `self`, or for a deferred file the descriptor that it opens on first use.
    fn resolve(&self) -> Result<&Self, Errno> {
        let Self::Deferred(path, umask, opened) = self else {
            return Ok(self);
        };
        let open = || {
            let opened = Self::open(path, |path| {
                rankrun_process::files::create_output_file(path, *umask)
            });
            opened.map(Box::new).map_err(errno_of)
        };
        opened.get_or_init(open).as_deref().map_err(|errno| *errno)
    }

    fn fd(&self) -> Result<BorrowedFd<'_>, Errno> {
        match self {
            Self::Stdout(stdout) => Ok(stdout.as_fd()),
            Self::Stderr(stderr) => Ok(stderr.as_fd()),
            Self::Given(fd) | Self::Named(fd) => Ok(fd.as_fd()),
            Self::Deferred(..) => self.resolve()?.fd(),
        }
    }
}

fn errno_of(error: io::Error) -> Errno {
    Errno::try_from(error).unwrap_or(Errno::EIO)
}

/// Duplicates a descriptor that this process inherited, if it is open for writing.
fn duplicate_for_writing(number: RawFd) -> io::Result<OwnedFd> {
    let fd = duplicate_inherited(number)?;
    match fcntl(&fd, FcntlArg::F_GETFL)? & libc::O_ACCMODE {
        libc::O_RDONLY => Err(Errno::EBADF.into()),
        _ => Ok(fd),
    }
}

#[derive(Debug)]
pub(super) struct SinkTarget {
    descriptor: Descriptor,
    stat: OnceLock<Result<FileStat, Errno>>,
    /// Whether the file has been truncated already, or must not be.
    is_truncated: AtomicBool,
    pub(super) written: AtomicU64,
    diversion: Mutex<Option<Diversion>>,
}

impl SinkTarget {
    pub(super) fn new(descriptor: Descriptor) -> Self {
        Self {
            descriptor,
            stat: OnceLock::new(),
            is_truncated: AtomicBool::new(false),
            written: AtomicU64::new(0),
            diversion: Mutex::new(None),
        }
    }

    pub(super) fn fd(&self) -> Result<BorrowedFd<'_>, Errno> {
        self.descriptor.fd()
    }

    pub(super) fn stat(&self) -> Result<FileStat, Errno> {
        *self.stat.get_or_init(|| fstat(self.fd()?))
    }

    /// Whether its type is `kind`, such as `S_IFREG`.
    pub(super) fn is(&self, kind: libc::mode_t) -> bool {
        self.stat()
            .is_ok_and(|stat| stat.st_mode & libc::S_IFMT == kind)
    }

    /// Whether [`flush`](Self::flush) may have anything to do. This does not block.
    pub(super) fn may_need_flush(&self) -> bool {
        self.stat.get().is_none() || self.is(libc::S_IFREG)
    }

    pub(super) fn is_named(&self) -> bool {
        matches!(self.descriptor.resolve(), Ok(Descriptor::Named(_)))
    }

    /// Disables the truncation at the first write.
    pub(super) fn keep_contents(&self) {
        self.is_truncated.store(true, Ordering::Relaxed);
    }

    /// Reports what a file system such as NFS reports only at `close`. Linux has the file system
    /// flush at the close of any copy of a descriptor, so the original stays open.
    pub(super) fn flush(&self) -> Result<(), Errno> {
        match self.is(libc::S_IFREG) {
            true => nix::unistd::close(self.fd()?.try_clone_to_owned().map_err(errno_of)?),
            false => Ok(()),
        }
    }

    /// See [`Sink::divert`](super::Sink::divert).
    pub(super) fn divert(&self, to: Option<Arc<OwnedFd>>) -> Result<(), Errno> {
        let ended = std::mem::replace(&mut *self.diversion(), to.map(Diversion::new));
        ended.map_or(Ok(()), |ended| self.write_all(&ended.into_missed()))
    }

    fn diversion(&self) -> MutexGuard<'_, Option<Diversion>> {
        self.diversion
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn write_all(&self, mut bytes: &[u8]) -> Result<(), Errno> {
        if let Some(diversion) = &mut *self.diversion() {
            diversion.write(bytes);
            (self.written).fetch_add(bytes.len() as u64, Ordering::Relaxed);
            return Ok(());
        }
        let fd = self.fd()?;
        if !self.is_truncated.load(Ordering::Relaxed) {
            if self.is_named() && self.is(libc::S_IFREG) {
                nix::unistd::ftruncate(fd, 0)?;
            }
            self.keep_contents();
        }
        // Only writes of up to `PIPE_BUF` are atomic: another process's write can land inside a
        // longer one. Checking the pipe's free space first would be a race.
        let atomic = match self.is(libc::S_IFIFO) {
            true => libc::PIPE_BUF,
            false => WRITE_SIZE,
        };
        while !bytes.is_empty() {
            match nix::unistd::write(fd, &bytes[..next_write(bytes, atomic)]) {
                Ok(written) => {
                    let before = self.written.fetch_add(written as u64, Ordering::Relaxed);
                    if (before..before + written as u64).contains(&(BUSY_PIPE as u64)) {
                        widen_pipe(fd);
                    }
                    bytes = &bytes[written..];
                }
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    match poll(
                        &mut [PollFd::new(fd, PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    ) {
                        Ok(_) | Err(Errno::EINTR) => {}
                        Err(errno) => return Err(errno),
                    }
                }
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}

/// How many of `bytes` to write next, so that a line of up to `atomic` bytes is only ever part of a
/// write of up to that size. A longer line cannot be protected, and goes out in large writes.
fn next_write(bytes: &[u8], atomic: usize) -> usize {
    if bytes.len() <= atomic {
        return bytes.len();
    }
    let most = &bytes[..bytes.len().min(WRITE_SIZE)];
    memrchr(b'\n', &bytes[..atomic])
        .or_else(|| memchr(b'\n', most))
        .map_or(most.len(), |at| at + 1)
}

/// A pipe of the default size forces frequent context switches between writer and reader. Failing
/// to enlarge it only costs speed.
fn widen_pipe(fd: BorrowedFd<'_>) {
    if fcntl(fd, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < BUSY_PIPE) {
        let _ = fcntl(fd, FcntlArg::F_SETPIPE_SZ(BUSY_PIPE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_holds_whole_short_lines_or_one_long_line() {
        assert_eq!(next_write(b"ab\ncd", 8), 5);
        assert_eq!(next_write(b"ab\ncdef\ng\n", 8), 8);
        assert_eq!(next_write(b"ab\ncdefg\n", 8), 3);
        assert_eq!(next_write(b"abcdefghij\nk\n", 8), 11);
        assert_eq!(next_write(&[0; 2 * WRITE_SIZE], 8), WRITE_SIZE);
    }
}
