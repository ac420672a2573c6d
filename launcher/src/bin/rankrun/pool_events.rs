//! `--pool --events`: writes a line for the start and end of each launch, and a last one for the pool.
//!
//! The launches never wait for the reader. One that falls too far behind is given up on.

use std::io;
use std::path::{Path, PathBuf};

use rankrun::cli::JsonPoolEvents;
use rankrun::os::describe;
use rankrun::{DRAIN_TIMEOUT, Failure, PoolSummary, Sink};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::events::{READER_TIMEOUT, cannot_write};
use crate::print_message;
use crate::signals::Signals;

/// How many lines may wait to be written.
const BACKLOG: usize = 100_000;

pub(crate) struct PoolEventFile {
    path: PathBuf,
    pub(crate) lines: LineSender,
    /// Returns whether it wrote every line.
    writer: JoinHandle<bool>,
}

/// Queues lines for a [`PoolEventFile`].
#[derive(Clone)]
pub(crate) struct LineSender {
    pub(crate) encoder: JsonPoolEvents,
    /// `None` ends the file.
    queue: mpsc::UnboundedSender<Option<Vec<u8>>>,
}

impl LineSender {
    pub(crate) fn send(&self, line: Option<Vec<u8>>) {
        if line.is_some() {
            // The writer has reported why it is gone.
            let _ = self.queue.send(line);
        }
    }
}

impl PoolEventFile {
    /// This blocks, and for a named pipe waits for the reader.
    pub(crate) fn create(path: &Path) -> Result<Self, Failure> {
        let sink = Sink::open(path).map_err(|error| Failure::System {
            action: format!("write the events to {path:?}"),
            error: describe(&error),
        })?;
        if sink.reopens_standard_stream() {
            return Err(Failure::EventsFile(path.into()));
        }
        let ((queue, lines), name) = (mpsc::unbounded_channel(), path.to_owned());
        let writer = async move {
            let written = write_all(&sink, lines).await;
            (written.map_err(|error| print_message(cannot_write(&name, &error), 0))).is_ok()
        };
        Ok(Self {
            path: path.into(),
            lines: LineSender {
                encoder: JsonPoolEvents::start(),
                queue,
            },
            writer: tokio::spawn(writer),
        })
    }

    /// Writes the last line. Returns whether all lines were written.
    pub(crate) async fn finish(
        self,
        summary: &PoolSummary,
        status: u8,
        signals: &mut Signals,
    ) -> bool {
        self.lines
            .send(self.lines.encoder.last_line(summary, status));
        let _ = self.lines.queue.send(None);
        let give_up = async {
            if tokio::time::timeout(READER_TIMEOUT, signals.ending())
                .await
                .is_ok()
            {
                tokio::time::sleep(DRAIN_TIMEOUT).await;
            }
        };
        tokio::select! {
            is_written = self.writer => is_written.unwrap_or(false),
            () = give_up => {
                print_message(cannot_write(&self.path, &unread()), 0);
                false
            }
        }
    }
}

fn unread() -> io::Error {
    io::Error::other("nobody is reading it")
}

async fn write_all(
    sink: &Sink,
    mut lines: mpsc::UnboundedReceiver<Option<Vec<u8>>>,
) -> io::Result<()> {
    // The first write truncates the file, so it does not wait for a line.
    let (mut batch, mut has_ended) = (Vec::<Vec<u8>>::new(), false);
    while !(has_ended && batch.is_empty()) {
        let mut write = std::pin::pin!(sink.write(std::mem::take(&mut batch).concat()));
        let mut is_written = false;
        while !is_written || batch.is_empty() && !has_ended {
            tokio::select! {
                written = &mut write, if !is_written => is_written = written.map(|()| true)?,
                line = lines.recv(), if !has_ended => match line.flatten() {
                    Some(_) if batch.len() >= BACKLOG => return Err(unread()),
                    Some(line) => batch.push(line),
                    None => has_ended = true,
                },
            }
        }
    }
    sink.flush().await
}
