//! Queues writes to a descriptor that belongs to the caller, or to a file.
//!
//! Each sink has one thread for the calls that may block. As the only writer, it never interleaves
//! two lines. The queue has no capacity of its own: the ranks' output credit bounds it.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use nix::errno::Errno;
use rankrun_process::per_process::PerProcess;
use rankrun_process::{terminal, threads};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::target::{Descriptor, SinkTarget, WRITE_SIZE};

/// The most queued operations that the thread takes at once, to merge small writes.
const BATCH: usize = 512;

type Done = Box<dyn FnOnce(Result<(), Errno>) + Send>;

/// An operation for a sink's thread.
#[derive(Debug)]
pub(crate) enum FileOp {
    /// Even an empty write truncates a file that was opened by its name.
    Write(Bytes),
    Flush,
    Divert(Option<Arc<OwnedFd>>),
}

/// A descriptor that jobs write their output to. Clones write through the same queue, so any
/// number of jobs can share one and their lines stay whole.
#[derive(Clone, Debug)]
pub struct Sink(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    target: Arc<SinkTarget>,
    /// The name that it was opened by, for messages.
    path: Option<PathBuf>,
    is_mid_line: AtomicBool,
    /// The thread starts with the first write.
    queue: OnceLock<Result<UnboundedSender<(FileOp, Done)>, Errno>>,
}

impl From<OwnedFd> for Sink {
    fn from(fd: OwnedFd) -> Self {
        Self::new(Descriptor::Given(fd), None)
    }
}

impl From<File> for Sink {
    fn from(file: File) -> Self {
        OwnedFd::from(file).into()
    }
}

impl Sink {
    fn new(descriptor: Descriptor, path: Option<&Path>) -> Self {
        Self(Arc::new(Shared {
            target: Arc::new(SinkTarget::new(descriptor)),
            path: path.map(Into::into),
            is_mid_line: AtomicBool::new(false),
            queue: OnceLock::new(),
        }))
    }

    /// This process's standard output.
    pub fn stdout() -> Self {
        static STDOUT: PerProcess<Sink> =
            PerProcess::new(|| Sink::new(Descriptor::Stdout(io::stdout()), None));
        STDOUT.get().clone()
    }

    /// This process's standard error. After `2>&1` it is the same sink as [`stdout`](Self::stdout).
    pub fn stderr() -> Self {
        static STDERR: PerProcess<Sink> = PerProcess::new(|| {
            Sink::new(Descriptor::Stderr(io::stderr()), None).or_same([Sink::stdout()])
        });
        STDERR.get().clone()
    }

    /// Opens or creates a file, which is truncated at the first write. A name such as `/dev/fd/3`
    /// or `/dev/stdout` stands for that inherited descriptor, which is used as it is.
    ///
    /// This blocks, and for a named pipe waits for the reader.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let open = |path: &Path| File::options().create(true).append(true).open(path);
        let path = path.as_ref();
        let sink = Self::new(Descriptor::open(path, open)?, Some(path));
        let standard = [Self::stdout(), Self::stderr()];
        if !sink.is_named() {
            return Ok(sink.or_same(standard));
        }
        if standard.iter().any(|other| sink.is_same_file(other)) {
            // The shell's `>` or `>>` has already decided whether to truncate the file.
            sink.keep_contents();
        }
        Ok(sink)
    }

    /// As [`open`](Self::open), for a file of [`Output::Files`](crate::Output::Files).
    pub(crate) fn open_output(path: &Path, umask: u32) -> io::Result<Self> {
        let open = |path: &Path| rankrun_process::files::create_output_file(path, umask);
        Ok(Self::new(Descriptor::open(path, open)?, Some(path)))
    }

    /// As [`open_output`](Self::open_output), but the sink's thread opens it at the first write.
    pub(crate) fn open_output_later(path: &Path, umask: u32) -> Self {
        let descriptor = Descriptor::Deferred(path.into(), umask, OnceLock::new());
        Self::new(descriptor, Some(path))
    }

    /// Makes the sink append to its file, instead of truncating it at the first write.
    pub(crate) fn keep_contents(&self) {
        self.0.target.keep_contents();
    }

    /// The first of `others` that writes to the same file, or else this sink. Two descriptors of one
    /// file may have separate offsets, and would overwrite each other.
    pub(crate) fn or_same(self, others: impl IntoIterator<Item = Self>) -> Self {
        let same = others.into_iter().find(|other| self.is_same_file(other));
        same.unwrap_or(self)
    }

    fn is_same_file(&self, other: &Self) -> bool {
        // The masters of all pseudo-terminals have the inode of /dev/ptmx.
        const PTMX: libc::dev_t = libc::makedev(5, 2);
        let identity = |sink: &Self| {
            let stat = sink.0.target.stat().ok()?;
            (stat.st_rdev != PTMX).then_some((stat.st_dev, stat.st_ino))
        };
        identity(self).is_some_and(|own| Some(own) == identity(other))
    }

    /// The device and inode, if this is a regular file.
    pub(crate) fn regular_file(&self) -> Option<(u64, u64)> {
        let stat = self.0.target.stat().ok()?;
        let is_regular = self.0.target.is(libc::S_IFREG);
        is_regular.then_some((stat.st_dev, stat.st_ino))
    }

    /// Whether it was opened by the name of a regular file that standard output or error writes to as
    /// well, so that one could overwrite the other.
    pub fn reopens_standard_stream(&self) -> bool {
        let standard = [Self::stdout(), Self::stderr()].map(|sink| sink.regular_file());
        self.is_named() && self.regular_file().is_some() && standard.contains(&self.regular_file())
    }

    /// Whether the sink opened its file by name, instead of using a descriptor of the caller's.
    pub(crate) fn is_named(&self) -> bool {
        self.0.target.is_named()
    }

    /// The path that the sink was opened with.
    pub(crate) fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The absolute name of its file, with no symbolic link.
    pub(crate) fn real_path(&self) -> Option<PathBuf> {
        let fd = self.0.target.fd().ok()?.as_raw_fd();
        std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()
    }

    /// Queues `bytes` behind all earlier output. The future resolves when they are written; the
    /// write happens even if the future is dropped.
    pub fn write<B: Into<Bytes>>(
        &self,
        bytes: B,
    ) -> impl Future<Output = io::Result<()>> + Send + use<B> {
        self.0.is_mid_line.store(false, Ordering::Relaxed);
        self.submit(FileOp::Write(bytes.into()))
    }

    /// Queues a check for the errors that a file system such as NFS reports only at `close`. The
    /// sink stays open. A job does this for its own output.
    pub fn flush(&self) -> impl Future<Output = io::Result<()>> + Send + use<> {
        self.submit(FileOp::Flush)
    }

    /// Sends later writes to another terminal. With `None`, writes here the end of what went there,
    /// and all that follows.
    pub(crate) fn divert(
        &self,
        to: Option<Arc<OwnedFd>>,
    ) -> impl Future<Output = io::Result<()>> + Send + use<> {
        self.submit(FileOp::Divert(to))
    }

    /// A writer that blocks the calling thread and bypasses the queue. Use it only while no job
    /// writes to the sink. Its `flush` makes the same check as [`flush`](Self::flush).
    pub fn blocking_writer(&self) -> impl io::Write + use<> {
        BlockingWriter(self.0.target.clone())
    }

    fn submit(&self, op: FileOp) -> impl Future<Output = io::Result<()>> + Send + use<> {
        let (done, result) = tokio::sync::oneshot::channel();
        // The caller may have dropped the future.
        let done = move |result| _ = done.send(result);
        match self.writer() {
            Ok(queue) => _ = queue.send((op, Box::new(done))),
            // The thread could not start. Write directly: this may be the message that reports it.
            Err(_) => done(execute(&self.0.target, &op)),
        }
        async { Ok(result.await.map_err(io::Error::other)??) }
    }

    /// Whether the last thing queued is a rank's output that does not end in a newline.
    pub fn is_mid_line(&self) -> bool {
        self.0.is_mid_line.load(Ordering::Relaxed)
    }

    pub(crate) fn queue(&self, op: FileOp, done: impl FnOnce(Result<(), Errno>) + Send + 'static) {
        if let FileOp::Write(bytes) = &op
            && let Some(&last) = bytes.last()
        {
            self.0.is_mid_line.store(last != b'\n', Ordering::Relaxed);
        }
        match self.writer() {
            Ok(queue) => _ = queue.send((op, Box::new(done))),
            Err(errno) => done(Err(*errno)),
        }
    }

    /// Whether anything was written to a file that may report an error at `close`.
    pub(crate) fn needs_flush(&self) -> bool {
        self.0.queue.get().is_some() && self.0.target.may_need_flush()
    }

    fn writer(&self) -> &Result<UnboundedSender<(FileOp, Done)>, Errno> {
        self.0.queue.get_or_init(|| {
            let ((queue, inbox), target) = (unbounded_channel(), self.0.target.clone());
            threads::thread("output", move || serve(&target, inbox)).map_err(|_| Errno::EAGAIN)?;
            Ok(queue)
        })
    }

    /// How many bytes have been written so far.
    pub(crate) fn written(&self) -> u64 {
        self.0.target.written.load(Ordering::Relaxed)
    }

    /// The rows and columns, if this is a terminal. Both are 0 if its size is unknown.
    pub fn terminal_size(&self) -> Option<(u16, u16)> {
        let fd = self.0.target.fd().ok()?;
        fd.is_terminal()
            .then(|| terminal::size(fd).unwrap_or_default())
    }
}

fn execute(target: &SinkTarget, op: &FileOp) -> Result<(), Errno> {
    match op {
        FileOp::Write(bytes) => target.write_all(bytes),
        FileOp::Flush => target.flush(),
        FileOp::Divert(to) => target.divert(to.clone()),
    }
}

fn serve(target: &SinkTarget, mut inbox: UnboundedReceiver<(FileOp, Done)>) {
    let (mut batch, mut joined) = (Vec::new(), Vec::new());
    while inbox.blocking_recv_many(&mut batch, BATCH) > 0 {
        while !batch.is_empty() {
            let mut total = 0;
            let small = batch.iter().map_while(|(op, _)| match op {
                FileOp::Write(bytes) => {
                    total += bytes.len();
                    (total <= WRITE_SIZE).then_some(bytes)
                }
                FileOp::Flush | FileOp::Divert(_) => None,
            });
            let small: Vec<_> = small.collect();
            let count = small.len().max(1);
            let result = if count == 1 {
                execute(target, &batch[0].0)
            } else {
                joined.clear();
                small
                    .iter()
                    .for_each(|bytes| joined.extend_from_slice(bytes));
                target.write_all(&joined)
            };
            batch.drain(..count).for_each(|(_, done)| done(result));
        }
    }
}

struct BlockingWriter(Arc<SinkTarget>);

impl io::Write for BlockingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.0.flush()?)
    }
}
