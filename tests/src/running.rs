//! A command that is running: watch its output, signal it, and wait for it under its deadline.
//!
//! However a test ends, no process of the run outlives this value.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::pty;

use crate::run::Input;
use crate::{Finished, Process, Run, Signal, poll};

/// How long the processes of a run may take to go once the command has ended. After a `kill -9` of
/// the launcher, its proxies clean up on their own.
const CLEAN_UP: Duration = Duration::from_secs(15);

/// A command started by [`Run::start`].
#[derive(Debug)]
pub struct Running<'bed> {
    run: Run<'bed>,
    child: Child,
    mark: u64,
    deadline: Instant,
    keyboard: Option<File>,
    stdout: Capture,
    stderr: Capture,
    clean: bool,
}

impl<'bed> Running<'bed> {
    pub(crate) fn start(run: Run<'bed>) -> Self {
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let mark = u64::from(std::process::id()) << 32 | RUNS.fetch_add(1, Ordering::Relaxed);
        let mut command = run.command(mark);
        let mut keyboard = None;
        if run.input == Input::Terminal {
            let (master, slave) = open_terminal().expect("a pseudo-terminal");
            command
                .stdin(copy(&slave))
                .stdout(copy(&slave))
                .stderr(slave);
            keyboard = Some(master);
        } else {
            let piped = run.input != Input::Null;
            command.stdin(if piped { Stdio::piped() } else { Stdio::null() });
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
            command.process_group(0);
        }
        let mut child = command.spawn().expect("/usr/bin/env runs");
        run.bed.runs.fetch_add(1, Ordering::SeqCst);

        if let (Some(mut pipe), Input::Bytes(bytes)) = (child.stdin.take(), run.input.clone()) {
            thread::spawn(move || pipe.write_all(&bytes));
        }
        let screen = keyboard.as_ref().map(|master| copy(master).into());
        Self {
            stdout: Capture::start(child.stdout.take().map(Into::into).or(screen)),
            stderr: Capture::start(child.stderr.take().map(Into::into)),
            deadline: Instant::now() + run.timeout,
            run,
            child,
            mark,
            keyboard,
            clean: false,
        }
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        self.report(0).stdout
    }

    /// What it has printed on stderr so far.
    pub fn stderr(&self) -> String {
        self.report(0).stderr
    }

    /// Waits until `text` has appeared `times` times on stdout and stderr together.
    #[track_caller]
    pub fn wait_for(&self, text: &str, times: usize) -> &Self {
        self.wait_until(&format!("{text:?} has appeared {times} times"), || {
            (self.stdout() + &self.stderr()).matches(text).count() >= times
        })
    }

    /// Waits until `condition` holds, and fails with `what` and the output if it never does.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) -> &Self {
        if poll(self.deadline, || condition().then_some(())).is_none() {
            self.fail(&format!("gave up waiting until {what}"));
        }
        self
    }

    /// The command's own process.
    #[track_caller]
    pub fn process(&self) -> Process {
        let id = self.child.id();
        let process = match self.run.host {
            None => Process::find(id),
            Some(_) => poll(self.deadline, || Process::all().find(|p| p.parent == id)),
        };
        process.unwrap_or_else(|| self.fail("it has already ended"))
    }

    /// Sends a signal to the command's own process, and to no other.
    #[track_caller]
    pub fn signal(&self, signal: Signal) -> &Self {
        self.process().signal(signal);
        self
    }

    /// Types on its terminal. Ctrl-C is `"\x03"`, and Ctrl-Z is `"\x1a"`.
    pub fn press(&self, keys: &str) -> &Self {
        let mut keyboard = self.keyboard.as_ref().expect("a run on a terminal");
        keyboard
            .write_all(keys.as_bytes())
            .expect("a live terminal");
        self
    }

    /// Every process of the run. Those that came through a login cannot be told from another run's,
    /// so they count only while this is the testbed's one run.
    pub fn processes(&self) -> Vec<Process> {
        let alone = self.run.bed.runs.load(Ordering::SeqCst) == 1;
        let hosts = if alone { &self.run.bed.hosts[..] } else { &[] };
        Process::all()
            .filter(|p| hosts.iter().any(|host| host.runs(p)) || p.mark() == Some(self.mark))
            .collect()
    }

    /// Waits for its end, and checks that it left nothing running.
    #[track_caller]
    pub fn wait(mut self) -> Finished {
        let ended = poll(self.deadline, || self.child.try_wait().expect("a child"));
        let Some(status) = ended else {
            self.fail(&format!("it still runs after {:?}", self.run.timeout));
        };
        let code = status.code().or(status.signal().map(|signal| 128 + signal));

        let is_daemon = |process: &Process| self.run.daemon.as_ref() == Some(&process.command);
        let deadline = Instant::now() + CLEAN_UP;
        let daemons = poll(deadline, || {
            Some(self.processes()).filter(|left| left.iter().all(is_daemon))
        });
        let Some(daemons) = daemons else {
            self.fail(&format!("it ended ({status}) and left processes behind"));
        };
        daemons
            .iter()
            .for_each(|daemon| daemon.signal(Signal::SIGKILL));
        self.clean = daemons.is_empty();

        let drained = || (self.stdout.is_done() && self.stderr.is_done()).then_some(());
        if poll(Instant::now() + CLEAN_UP, drained).is_none() {
            self.fail("it ended, but something holds its output open");
        }
        Finished {
            daemons: daemons.len(),
            ..self.report(code.expect("an exit or a signal"))
        }
    }

    fn report(&self, code: i32) -> Finished {
        let stdout_bytes = self.stdout.bytes();
        let mut stdout = String::from_utf8_lossy(&stdout_bytes).into_owned();
        if self.keyboard.is_some() {
            stdout = stdout.replace('\r', "");
        }
        let words = self.run.words.iter().map(|word| word.to_string_lossy());
        Finished {
            command: words.collect::<Vec<_>>().join(" "),
            code,
            stdout,
            stdout_bytes,
            stderr: String::from_utf8_lossy(&self.stderr.bytes()).into(),
            daemons: 0,
        }
    }

    #[track_caller]
    fn fail(&self, why: &str) -> ! {
        let list = self.processes().into_iter().take(40);
        let list = list.map(|p| format!("{:>8} {:>8} {:.120}\n", p.pid, p.parent, p.command));
        let (list, output) = (list.collect::<String>(), self.report(0).transcript());
        panic!("{why}\n{output}--- processes (id, parent, command)\n{list}");
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if !self.clean {
            poll(Instant::now() + CLEAN_UP, || {
                let left = self.processes();
                left.iter()
                    .for_each(|process| process.signal(Signal::SIGKILL));
                left.is_empty().then_some(())
            });
        }
        self.run.bed.runs.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Collects one stream, on a thread of its own.
#[derive(Debug)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    /// A runaway writer is cut off here, and its test fails, before memory runs out.
    const LIMIT: u64 = 1 << 29;

    fn start(stream: Option<OwnedFd>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = Arc::clone(&bytes);
        let reader = stream.map(|stream| {
            thread::spawn(move || {
                let mut stream = File::from(stream).take(Self::LIMIT);
                let mut piece = vec![0; 1 << 16];
                // A terminal's end is an error, not an empty read.
                while let Ok(count @ 1..) = stream.read(&mut piece) {
                    shared.lock().expect("no panic").extend(&piece[..count]);
                }
            })
        });
        Self { bytes, reader }
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().expect("no panic").clone()
    }

    fn is_done(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

/// Both ends of a terminal. Unlike `openpty`'s, they never leak into another test's children.
fn open_terminal() -> std::io::Result<(File, File)> {
    let master = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    pty::unlockpt(&master)?;
    let slave = File::options()
        .read(true)
        .write(true)
        .custom_flags(OFlag::O_NOCTTY.bits())
        .open(pty::ptsname_r(&master)?)?;
    Ok((OwnedFd::from(master).into(), slave))
}

fn copy(file: &File) -> File {
    file.try_clone().expect("a free descriptor")
}
