//! Connects a job's standard streams as the keywords of `subprocess.run` ask.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, Seek, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rankrun::cli::LaunchOptions;
use rankrun::{Input, Job, Output, Stream, escape_pattern};

// The constants of Python's `subprocess`.
const PIPE: RawFd = -1;
const STDOUT: RawFd = -2;
const DEVNULL: RawFd = -3;

/// Where standard input comes from. `None` is this process's.
pub(crate) type Source = Option<GivenSource>;
/// Where an output stream goes. `None` is this process's.
pub(crate) type Destination = Option<GivenDestination>;

#[derive(FromPyObject)]
pub(crate) enum GivenSource {
    /// A descriptor, or [`DEVNULL`].
    Number(RawFd),
    Bytes(PyBackedBytes),
}

#[derive(FromPyObject)]
pub(crate) enum GivenDestination {
    /// A descriptor, [`DEVNULL`], [`STDOUT`], or [`PIPE`] for output that Python takes.
    Number(RawFd),
    Path(OsString),
}

/// What a job's task has to do for its streams.
pub(crate) struct Streams {
    /// Whether the output is also wanted among the events.
    pub(crate) has_events: bool,
    input: Option<Vec<u8>>,
    /// For standard output and standard error, the stream as which Python takes it.
    readers: [Option<Stream>; 2],
}

impl Streams {
    /// Sets the job's streams. A flag that redirects one beats its keyword.
    pub(crate) fn connect(
        launch: &mut LaunchOptions,
        (stdin, stdout, stderr): (Source, Destination, Destination),
        has_events: bool,
    ) -> PyResult<Self> {
        let (by_flag, [stdout_by_flag, stderr_by_flag]) = launch.job.streams();
        let reads_input = !matches!(by_flag, Input::Null);
        let stdout = output(stdout, stdout_by_flag)?;
        let is_merged =
            launch.merges_stderr || matches!(stderr, Some(GivenDestination::Number(STDOUT)));
        let stderr = match stderr_by_flag {
            Output::Files(_) => stderr_by_flag.clone(),
            _ if is_merged => stdout.clone(),
            _ => output(stderr, stderr_by_flag)?,
        };
        let stderr_reader = if is_merged {
            Stream::Stdout
        } else {
            Stream::Stderr
        };
        let readers = [(&stdout, Stream::Stdout), (&stderr, stderr_reader)]
            .map(|(output, reader)| matches!(output, Output::Events).then_some(reader));
        launch.job.stdout(stdout).stderr(stderr);

        let mut input = None;
        match stdin.filter(|_| reads_input) {
            None => {}
            Some(GivenSource::Bytes(bytes)) => input = Some(bytes.to_vec()),
            Some(GivenSource::Number(DEVNULL)) => _ = launch.job.stdin(Input::Null),
            Some(GivenSource::Number(fd)) => _ = launch.job.stdin(Input::Fd(duplicate(fd)?.into())),
        }
        Ok(Self {
            has_events,
            input,
            readers,
        })
    }

    /// The stream as which Python takes the ranks' `stream`, if it does.
    pub(crate) fn reader_of(&self, stream: Stream) -> Option<Stream> {
        self.readers[usize::from(stream == Stream::Stderr)]
    }

    /// Gives the job its `input` as a file in memory. With a pipe, a forked child could hold the
    /// writing end open, and the rank would wait for end-of-file.
    pub(crate) fn store_input(&mut self, job: &mut Job) -> io::Result<()> {
        let Some(input) = self.input.take() else {
            return Ok(());
        };
        let mut file = rankrun::os::memfd("input")?;
        file.write_all(&input)?;
        file.rewind()?;
        job.stdin(Input::Fd(Arc::new(file.into())));
        Ok(())
    }
}

fn output(keyword: Destination, by_flag: &Output) -> PyResult<Output> {
    Ok(
        match keyword.filter(|_| !matches!(by_flag, Output::Files(_))) {
            None => by_flag.clone(),
            Some(GivenDestination::Number(PIPE)) => Output::Events,
            Some(GivenDestination::Number(DEVNULL)) => Output::Null,
            Some(GivenDestination::Number(fd)) => Output::Sink(duplicate(fd)?.into()),
            Some(GivenDestination::Path(path)) => Output::Files(escape_pattern(path)),
        },
    )
}

/// A copy of Python's descriptor, which Python may then close.
fn duplicate(fd: RawFd) -> PyResult<OwnedFd> {
    match fd {
        PIPE => Err(PyValueError::new_err(
            "stdin cannot be PIPE; give input, or a pipe's descriptor",
        )),
        STDOUT => Err(PyValueError::new_err("only stderr can be STDOUT")),
        // SAFETY: the call fails for a number that is not open.
        _ => match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
            -1 => Err(io::Error::last_os_error().into()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
        },
    }
}
