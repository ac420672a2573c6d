//! Writes to a descriptor that belongs to the caller.
//!
//! Its flags are shared with other processes and must not change, so a write may block. One thread
//! does the blocking, and being the only writer it never tears a line.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankrun_proxy::mailbox::{Inbox, Mailbox, mailbox};
use rankrun_proxy::process::spawners;

/// The most that goes into one write, so that a slow reader can be told from a stuck one.
const WRITE_SIZE: usize = 64 << 10;
/// How many small pieces of output are joined into one write.
const BATCH: usize = 512;
/// Once this much has gone through a pipe, it is made this large.
const BUSY_PIPE: i32 = 1 << 20;

type Done = Box<dyn FnOnce(Result<(), Errno>) + Send>;

/// A descriptor that jobs write their output to. Clones write through the same queue, so any
/// number of jobs can share one and their lines stay whole.
#[derive(Clone, Debug)]
pub struct Sink(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    target: Arc<Target>,
    is_mid_line: AtomicBool,
    /// The thread starts with the first write.
    queue: OnceLock<Result<Mailbox<(Bytes, Done)>, Errno>>,
}

#[derive(Debug)]
struct Target {
    fd: Descriptor,
    written: AtomicU64,
}

#[derive(Debug)]
enum Descriptor {
    Stdout(io::Stdout),
    Stderr(io::Stderr),
    Own(OwnedFd),
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Stdout(stdout) => stdout.as_fd(),
            Self::Stderr(stderr) => stderr.as_fd(),
            Self::Own(fd) => fd.as_fd(),
        }
    }
}

impl From<OwnedFd> for Sink {
    fn from(fd: OwnedFd) -> Self {
        Self::new(Descriptor::Own(fd))
    }
}

impl From<File> for Sink {
    fn from(file: File) -> Self {
        OwnedFd::from(file).into()
    }
}

impl Sink {
    fn new(fd: Descriptor) -> Self {
        let target = Arc::new(Target {
            fd,
            written: AtomicU64::new(0),
        });
        Self(Arc::new(Shared {
            target,
            is_mid_line: AtomicBool::new(false),
            queue: OnceLock::new(),
        }))
    }

    /// This process's standard output.
    pub fn stdout() -> Self {
        static STDOUT: OnceLock<Sink> = OnceLock::new();
        STDOUT
            .get_or_init(|| Self::new(Descriptor::Stdout(io::stdout())))
            .clone()
    }

    /// This process's standard error. After `2>&1` it is the same sink as [`stdout`](Self::stdout).
    pub fn stderr() -> Self {
        static STDERR: OnceLock<Sink> = OnceLock::new();
        let identity =
            |fd: BorrowedFd<'_>| nix::sys::stat::fstat(fd).ok().map(|s| (s.st_dev, s.st_ino));
        let make = || match identity(io::stdout().as_fd()) == identity(io::stderr().as_fd()) {
            true => Self::stdout(),
            false => Self::new(Descriptor::Stderr(io::stderr())),
        };
        STDERR.get_or_init(make).clone()
    }

    /// Queues bytes of your own behind the output so far. The result tells when they are written;
    /// they are written whether or not it is awaited.
    pub fn write<B: Into<Bytes>>(
        &self,
        bytes: B,
    ) -> impl Future<Output = io::Result<()>> + Send + use<B> {
        let (done, result) = tokio::sync::oneshot::channel();
        let done = move |written| {
            let _ = done.send(written);
        };
        self.0.is_mid_line.store(false, Ordering::Relaxed);
        match self.writer() {
            Ok(queue) => queue.post((bytes.into(), Box::new(done))),
            // These may be the words that say why there is no thread.
            Err(_) => done(self.0.target.write_all(&bytes.into())),
        }
        async { Ok(result.await.map_err(io::Error::other)??) }
    }

    /// Whether the last thing queued is a rank's output that does not end in a newline.
    pub fn is_mid_line(&self) -> bool {
        self.0.is_mid_line.load(Ordering::Relaxed)
    }

    pub(crate) fn queue(
        &self,
        bytes: Bytes,
        done: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        self.0
            .is_mid_line
            .store(!bytes.ends_with(b"\n"), Ordering::Relaxed);
        match self.writer() {
            Ok(queue) => queue.post((bytes, Box::new(done))),
            Err(errno) => done(Err(*errno)),
        }
    }

    fn writer(&self) -> &Result<Mailbox<(Bytes, Done)>, Errno> {
        self.0.queue.get_or_init(|| {
            let ((queue, inbox), target) = (mailbox(), self.0.target.clone());
            spawners::thread("output", move || target.serve(inbox)).map_err(|_| Errno::EAGAIN)?;
            Ok(queue)
        })
    }

    /// How many bytes have been written so far.
    pub(crate) fn written(&self) -> u64 {
        self.0.target.written.load(Ordering::Relaxed)
    }

    /// Rows and columns, if this is a terminal.
    pub(crate) fn terminal_size(&self) -> Option<(u16, u16)> {
        let fd = self.0.target.fd.as_fd();
        let size = fd
            .is_terminal()
            .then(|| rustix::termios::tcgetwinsize(fd))?;
        Some(size.map_or((0, 0), |size| (size.ws_row, size.ws_col)))
    }
}

impl Target {
    fn serve(&self, mut inbox: Inbox<(Bytes, Done)>) {
        let (mut batch, mut joined) = (Vec::new(), Vec::new());
        while inbox.blocking_recv_many(&mut batch, BATCH) > 0 {
            while !batch.is_empty() {
                let mut total = 0;
                let fits = batch.iter().take_while(|(bytes, _)| {
                    total += bytes.len();
                    total <= WRITE_SIZE
                });
                let count = fits.count().max(1);
                let result = if count == 1 {
                    self.write_all(&batch[0].0)
                } else {
                    joined.clear();
                    batch[..count]
                        .iter()
                        .for_each(|(bytes, _)| joined.extend_from_slice(bytes));
                    self.write_all(&joined)
                };
                batch.drain(..count).for_each(|(_, done)| done(result));
            }
        }
    }

    /// A pipe of the usual size makes writer and reader take turns for every write.
    fn widen_pipe(&self) {
        if fcntl(&self.fd, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < BUSY_PIPE) {
            let _ = fcntl(&self.fd, FcntlArg::F_SETPIPE_SZ(BUSY_PIPE));
        }
    }

    fn write_all(&self, mut bytes: &[u8]) -> Result<(), Errno> {
        while !bytes.is_empty() {
            // Cutting after a line keeps it whole among other processes that append to the file.
            let size = match bytes.get(..WRITE_SIZE) {
                Some(most) => memchr::memrchr(b'\n', most).map_or(WRITE_SIZE, |at| at + 1),
                None => bytes.len(),
            };
            match nix::unistd::write(&self.fd, &bytes[..size]) {
                Ok(written) => {
                    let before = self.written.fetch_add(written as u64, Ordering::Relaxed);
                    if (before..before + written as u64).contains(&(BUSY_PIPE as u64)) {
                        self.widen_pipe();
                    }
                    bytes = &bytes[written..];
                }
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    let _ = poll(
                        &mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    );
                }
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}
