//! Output files on the ranks' own host.
//!
//! One dedicated thread touches them, from open to close, so that a hung file system holds up the ranks
//! that write to it and nothing else. Each write returns its credit, just as the launcher would.
//! Files are opened while the world prepares, and truncated only just before its ranks start.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankrun_process::files::{create_output_file, descriptor_named};
use tokio::time::Instant;

use rankrun_process::describe;
use rankrun_process::threads;
use rankrun_tree::flow_control;
use rankrun_tree::output::PartialLines;
use rankrun_tree::protocol::{DRAIN_TIMEOUT, HostError, Stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// An operation for the file thread, which numbers the files in the order in which it opens them.
enum FileOp {
    Open(PathBuf),
    /// Truncates all open files but these.
    Truncate(HashSet<PathBuf>),
    Write(usize, Stream, Vec<u8>, u32),
    Close,
}

/// The credit that a finished [`FileOp`] returns, and its result.
pub(super) type FileOpResult = (Option<(Stream, u32)>, Result<(), HostError>);

pub(super) struct Files {
    /// Several ranks and both streams may share a file.
    numbers: HashMap<PathBuf, usize>,
    /// By file, with a rank and a stream for each writer.
    partial_lines: Vec<PartialLines<(u32, Stream)>>,
    ops: UnboundedSender<FileOp>,
    done: UnboundedReceiver<FileOpResult>,
    pending: usize,
    /// When the thread last finished an operation, or got one while idle.
    last_progress: Instant,
    /// How long the thread may make no progress. `None` until [`limit_drain`](Self::limit_drain).
    stall_timeout: Option<Duration>,
    is_closed: bool,
    is_abandoned: bool,
}

impl Files {
    pub(super) fn new(umask: u32) -> io::Result<Self> {
        let ((ops, mut inbox), (finished, done)) = (unbounded_channel(), unbounded_channel());
        threads::thread("output files", move || {
            let mut open = Vec::new();
            while let Some(op) = inbox.blocking_recv() {
                let _ = finished.send(execute(op, &mut open, umask));
            }
        })?;
        Ok(Self {
            numbers: HashMap::new(),
            partial_lines: Vec::new(),
            ops,
            done,
            pending: 0,
            last_progress: Instant::now(),
            stall_timeout: None,
            is_closed: false,
            is_abandoned: false,
        })
    }

    fn enqueue(&mut self, op: FileOp) {
        if self.pending == 0 {
            self.last_progress = Instant::now();
        }
        self.pending += 1;
        let _ = self.ops.send(op);
    }

    /// Queues the opening of a file, unless it is open already, and returns its number.
    pub(super) fn open(&mut self, path: PathBuf) -> usize {
        let number = *self
            .numbers
            .entry(path.clone())
            .or_insert(self.partial_lines.len());
        if number == self.partial_lines.len() {
            self.partial_lines.push(PartialLines::default());
            self.enqueue(FileOp::Open(path));
        }
        number
    }

    /// Queues the truncation of all files but those in `shared`, which an earlier world has written.
    pub(super) fn truncate(&mut self, shared: HashSet<PathBuf>) {
        self.enqueue(FileOp::Truncate(shared));
    }

    /// `label` is that of the rank's lines, if they have one.
    pub(super) fn write(
        &mut self,
        file: usize,
        (rank, stream): (u32, Stream),
        mut bytes: Vec<u8>,
        label: Option<&[u8]>,
    ) {
        let cost = flow_control::cost(&bytes);
        if let Some(label) = label {
            let partial_lines = &mut self.partial_lines[file];
            let separator =
                partial_lines.before((rank, stream), &bytes, partial_lines.is_open(), || {
                    label.to_vec()
                });
            bytes.splice(..0, separator);
        }
        self.enqueue(FileOp::Write(file, stream, bytes, cost));
    }

    /// Queues the closing of all files. Returns whether nothing is left to wait for.
    pub(super) fn close(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.enqueue(FileOp::Close);
        }
        self.is_idle()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending == 0 || self.is_abandoned
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// From now on, abandons the files if no operation finishes for [`DRAIN_TIMEOUT`].
    pub(super) fn limit_drain(&mut self) {
        self.stall_timeout = Some(DRAIN_TIMEOUT);
        self.last_progress = Instant::now();
    }

    /// The next operation to finish, or `None` when the files are abandoned. Cancel-safe.
    pub(super) async fn next(&mut self) -> Option<FileOpResult> {
        if self.is_idle() {
            return std::future::pending().await;
        }
        let due = self
            .stall_timeout
            .map(|timeout| self.last_progress + timeout);
        let done = tokio::select! {
            biased;
            Some(done) = self.done.recv() => Some(done),
            () = rankrun_process::clock::at(due) => None,
        };
        (self.pending, self.last_progress) = (self.pending - 1, Instant::now());
        self.is_abandoned = done.is_none();
        done
    }
}

fn execute(op: FileOp, open: &mut Vec<(PathBuf, File)>, umask: u32) -> FileOpResult {
    let host_error = |path: &Path, error| HostError::OutputFile {
        path: path.into(),
        error: describe(&error),
    };
    match op {
        FileOp::Open(path) if descriptor_named(&path).is_some() => {
            let error = io::Error::other("it leads to a descriptor of the proxy");
            (None, Err(host_error(&path, error)))
        }
        FileOp::Open(path) => match create_output_file(&path, umask) {
            Ok(file) => {
                open.push((path, file));
                (None, Ok(()))
            }
            Err(error) => (None, Err(host_error(&path, error))),
        },
        FileOp::Truncate(shared) => {
            let truncate = |file: &File| match file.metadata()?.is_file() {
                true => file.set_len(0),
                false => Ok(()),
            };
            let mut own = open.iter().filter(|(path, _)| !shared.contains(path));
            let truncated = own.try_for_each(|(path, file)| {
                truncate(file).map_err(|error| host_error(path, error))
            });
            (None, truncated)
        }
        FileOp::Write(file, stream, bytes, cost) => {
            let written = open.get_mut(file).map_or(Ok(()), |(path, file)| {
                file.write_all(&bytes)
                    .map_err(|error| host_error(path, error))
            });
            (Some((stream, cost)), written)
        }
        FileOp::Close => {
            // NFS reports a full quota only here.
            let closed = open.drain(..).try_for_each(|(path, file)| {
                nix::unistd::close(file).map_err(|errno| host_error(&path, errno.into()))
            });
            (None, closed)
        }
    }
}
