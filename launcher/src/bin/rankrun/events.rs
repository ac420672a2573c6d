//! `--events`: a job's events as JSON lines, for programs in any language.
//!
//! A slow reader slows the ranks, as a slow reader of standard output does, and nothing is dropped
//! while the job runs. The last line is a record of the whole launch.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use rankrun::cli::JsonEvents;
use rankrun::os::describe;
use rankrun::{Controller, DRAIN_TIMEOUT, Event, Failure, Job, OWN_FAILURE, Sink, Stream};
use tokio::sync::watch;

use crate::{message, print_message};

/// How many bytes may be queued for writing.
const BACKLOG: usize = 1 << 20;
/// Once the job has ended, how long one line may wait for its reader, unless rankrun is told to end.
pub(crate) const READER_TIMEOUT: Duration = Duration::from_secs(30);

type Write = Pin<Box<dyn Future<Output = io::Result<()>>>>;

pub(crate) struct EventFile {
    path: PathBuf,
    sink: Sink,
    encoder: JsonEvents,
    /// The writes that have not been awaited yet, each with its size. `backlog` is the sum of the
    /// sizes.
    writes: VecDeque<(Write, usize)>,
    backlog: usize,
    /// The exit status to use, once a write has failed or the file was refused.
    failure: Option<u8>,
    /// Whether a signal or the time limit asks rankrun to end.
    is_ending: watch::Receiver<bool>,
}

impl EventFile {
    /// This blocks, and for a named pipe waits for the reader.
    pub(crate) fn create(
        path: &Path,
        job: &mut Job,
        is_ending: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let sink = match path == Path::new("-") {
            true => Sink::stdout(),
            false => {
                Sink::open(path).map_err(|error| io::Error::other(cannot_write(path, &error)))?
            }
        };
        job.events_file(sink.clone());
        Ok(Self {
            path: path.into(),
            sink,
            encoder: JsonEvents::new(job),
            writes: VecDeque::new(),
            backlog: 0,
            failure: None,
            is_ending,
        })
    }

    pub(crate) async fn write(&mut self, event: &Event, job: &Controller) {
        if let Event::Failed(refusal @ Failure::EventsFile(_)) = event {
            // Write nothing, so that the file keeps its contents.
            self.failure = Some(refusal.code());
        }
        let Some(line) = self.encoder.line(event).filter(|_| self.failure.is_none()) else {
            return;
        };
        let size = line.len();
        self.backlog += size;
        self.writes
            .push_back((Box::pin(self.sink.write(line)), size));
        let allowed = if matches!(event, Event::Finished(_)) {
            self.backlog += 1;
            self.writes.push_back((Box::pin(self.sink.flush()), 1));
            0
        } else {
            BACKLOG
        };
        while self.backlog > allowed
            && let Some((write, size)) = self.writes.pop_front()
        {
            self.backlog -= size;
            let give_up = async {
                job.ended().await;
                let ending = self.is_ending.wait_for(|is_ending| *is_ending);
                if tokio::time::timeout(READER_TIMEOUT, ending).await.is_ok() {
                    tokio::time::sleep(DRAIN_TIMEOUT).await;
                }
                Err(io::Error::other("nobody is reading it"))
            };
            let written = tokio::select! {
                biased;
                written = write => written,
                late = give_up => late,
            };
            if let Err(error) = written {
                return self.fail(&error, job, allowed == 0);
            }
        }
    }

    fn fail(&mut self, error: &io::Error, job: &Controller, is_last: bool) {
        self.writes.clear();
        self.failure = Some(OWN_FAILURE);
        let is_stdout = self.path == Path::new("-");
        if is_stdout {
            // The ranks' output has nowhere else to go.
            job.cancel();
        }
        if is_stdout && error.kind() == io::ErrorKind::BrokenPipe {
            self.failure = Some(Failure::BrokenPipe(Stream::Stdout).code());
        } else if is_last {
            print_message(cannot_write(&self.path, error), 0);
        } else {
            drop(Sink::stderr().write(message(cannot_write(&self.path, error))));
        }
    }

    /// Whether `event` is just the cancellation that followed a failed write to this file.
    pub(crate) fn explains(&self, event: &Event) -> bool {
        self.failure.is_some() && matches!(event, Event::Failed(Failure::Cancelled))
    }

    /// The exit status for a job that ended with `code`. Losing events turns success into failure.
    pub(crate) fn status(&self, code: u8) -> u8 {
        let was_cancelled = code == Failure::Cancelled.code();
        self.failure
            .filter(|_| code == 0 || was_cancelled)
            .unwrap_or(code)
    }
}

pub(crate) fn cannot_write(path: &Path, error: &io::Error) -> String {
    format!("cannot write the events to {path:?}: {}", describe(error))
}
