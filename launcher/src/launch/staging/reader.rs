//! Reads the files of a transfer on a thread, and cuts them into pieces.
//!
//! A file must be the version that the manifest lists, from before its first byte is read until
//! after its last. Its last piece is sent only then, so no host completes a mixture of two versions.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rankrun_process::threads;
use rankrun_tree::protocol::staging::{EntryKind, FileVersion, Manifest, PIECE_SIZE, Piece};
use tokio::sync::mpsc;

use super::listing::cannot_stage;
use crate::Failure;

/// How many pieces are read ahead of the window.
const READ_AHEAD: usize = 4;
/// The most files in one piece, which bounds a host's work for it.
const MAX_SPANS: usize = 256;
/// The longest tick of the clock from which Linux takes a file's times.
const KERNEL_TICK: Duration = Duration::from_millis(10);

/// The pieces of one transfer. Dropping it stops the thread.
pub(super) struct Reader(mpsc::Receiver<Result<Piece, Failure>>);

impl Reader {
    /// Starts to read the entries that are `wanted`. `is_kept` says that later launches or restarts will trust
    /// the copies by their versions.
    pub(super) fn start(
        manifest: Arc<Manifest>,
        wanted: Vec<bool>,
        is_kept: bool,
    ) -> Result<Self, Failure> {
        let (pieces, receiver) = mpsc::channel(READ_AHEAD);
        let read = move || {
            let entries = (0..).zip(&manifest.entries).zip(wanted);
            let files = entries.filter_map(|((index, entry), wanted)| match entry.kind {
                EntryKind::File(version) if wanted => Some((index, &*entry.path, version)),
                _ => None,
            });
            let mut cutter = Cutter {
                pieces,
                spans: Vec::new(),
                data: Vec::new(),
            };
            for (index, path, version) in files {
                if is_kept {
                    await_next_timestamp(version);
                }
                if let Err(error) = cutter.add(index, path, version) {
                    let _ = cutter.pieces.blocking_send(Err(cannot_stage(path)(error)));
                    return;
                }
            }
            let _ = cutter.flush();
        };
        threads::thread("staging", read)
            .map_err(|error| Failure::system("start a thread", &error))?;
        Ok(Self(receiver))
    }

    /// The next piece. After the last, it never completes. Cancel-safe.
    pub(super) async fn next(&mut self) -> Result<Piece, Failure> {
        match self.0.recv().await {
            Some(piece) => piece,
            None => std::future::pending().await,
        }
    }
}

/// Waits until another write would give the file a new version. Timestamps are coarse, on some file
/// systems whole seconds, so a file that was just written can change again and keep its times.
fn await_next_timestamp(version: FileVersion) {
    let (seconds, nanoseconds) = version.changed;
    let tick = KERNEL_TICK + Duration::from_secs((nanoseconds == 0).into());
    let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    // A time further ahead comes from a file server whose clock differs, and says nothing.
    let remaining = (changed + tick).saturating_sub(now);
    if remaining <= tick {
        std::thread::sleep(remaining);
    }
}

/// The piece that is being filled.
struct Cutter {
    pieces: mpsc::Sender<Result<Piece, Failure>>,
    spans: Vec<(u32, u32)>,
    data: Vec<u8>,
}

impl Cutter {
    fn add(&mut self, index: u32, path: &Path, version: FileVersion) -> io::Result<()> {
        // Without `O_NONBLOCK`, a FIFO that has taken the file's place would block the open.
        let mut options = File::options();
        let file = options
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        let changed = || io::Error::other("it changed while it was being sent");
        let mut remaining = version.size;
        loop {
            if self.data.len() == PIECE_SIZE || self.spans.len() == MAX_SPANS {
                self.flush()?;
            }
            let room = PIECE_SIZE - self.data.len();
            let length = remaining.min(room as u64);
            self.data.reserve_exact(room);
            if (&file).take(length).read_to_end(&mut self.data)? as u64 != length {
                return Err(changed());
            }
            self.spans.push((index, length as u32));
            remaining -= length;
            if remaining == 0 {
                break;
            }
        }
        match FileVersion::from(&file.metadata()?) == version {
            true => Ok(()),
            false => Err(changed()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.spans.is_empty() {
            return Ok(());
        }
        let piece = Piece {
            spans: std::mem::take(&mut self.spans),
            data: std::mem::take(&mut self.data).into(),
        };
        let sent = self.pieces.blocking_send(Ok(piece));
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
