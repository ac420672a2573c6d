//! The `rankrun` command. It is a client of the library's public API: it turns a command line into
//! a job, and the job's events into messages.
#![cfg_attr(not(test), no_main)]

mod binding_map;
mod entry;
mod events;
mod launcher_names;
mod mpir;
mod pool;
mod pool_events;
mod preview;
mod reporter;
mod signals;
mod singleton;
mod status;
mod watchdog;

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::pin::Pin;
use std::time::Duration;

use rankrun::cli::{self, Format, Invocation, LaunchOptions};
use rankrun::os::{Clock, describe};
use rankrun::{BAD_USAGE, Event, Failure, LocalProxy, OWN_FAILURE, Outcome, RunningJob, Sink};
use tokio::sync::watch;
use tracing::Level;

use self::events::EventFile;
use self::mpir::Mpir;
use self::reporter::Reporter;
use self::signals::Signals;
use self::singleton::Singleton;
use self::watchdog::Watchdog;

/// How long the last messages wait for a standard error that nobody reads.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// An ELF note: the sizes of its name and content, its type, and its name.
#[repr(C)]
struct Note([u32; 3], [u8; 8]);

/// Identifies a copy of rankrun under any name, when `PATH` is searched for another launcher.
/// Linkers put notes into the first page of the executable.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".note.rankrun")]
static ELF_NOTE: Note = Note([8, 0, 1], cli::ELF_NOTE_NAME);

#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> ! {
    entry::prepare();
    std::process::exit(command().into())
}

fn command() -> u8 {
    rankrun::serve_if_proxy();
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some(result) = singleton::run_bridge(&words) {
        return result.map_or_else(|error| print_message(error, OWN_FAILURE), |()| 0);
    }
    let singleton = Singleton::adopt(&mut words);
    // This host's proxy gets ready on another core while the command line is read.
    let local_proxy = (!cli::is_inside_pool()).then(LocalProxy::fork).transpose();
    let mut watchdog = Watchdog::default();
    let result = match cli::parse(words, |limit| watchdog.start(limit)) {
        Ok(Invocation::Launch(launch)) => {
            local_proxy.and_then(|proxy| start(*launch, proxy, watchdog))
        }
        Ok(Invocation::Status(request)) => {
            watchdog.stop();
            runtime().and_then(|on| on.block_on(status::show(&request)))
        }
        Ok(Invocation::Print(text)) => {
            watchdog.stop();
            print(|out| out.write_all(&text)).map(|()| 0)
        }
        Err(error) => Ok(print_message(error, BAD_USAGE)),
    };
    if let Some(singleton) = singleton.filter(|_| !matches!(result, Ok(0))) {
        singleton.end();
    }
    result.unwrap_or_else(|error| print_message(describe(&error), OWN_FAILURE))
}

/// Prints to standard output, blocking. Use it only while no job runs.
fn print(write: impl FnOnce(&mut BufWriter<&mut dyn Write>) -> io::Result<()>) -> io::Result<()> {
    let mut stdout = Sink::stdout().blocking_writer();
    let mut out = BufWriter::new(&mut stdout as &mut dyn Write);
    name_stream(write(&mut out).and_then(|()| out.flush()), "output")
}

/// Adds the stream's name to the error of a write. A broken pipe is not a failure.
fn name_stream(result: io::Result<()>, stream: &str) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(io::Error::other(format!(
            "cannot write to standard {stream}: {}",
            describe(&error)
        ))),
        _ => Ok(()),
    }
}

fn message(text: impl Display) -> String {
    format!("rankrun: {text}\n")
}

/// Prints a message to standard error, blocking, and returns `code`. Use it only while no job
/// writes there.
fn print_message(text: impl Display, code: u8) -> u8 {
    // There is nowhere left to report a failure of this.
    let _ = Sink::stderr()
        .blocking_writer()
        .write_all(message(text).as_bytes());
    code
}

fn start(
    mut launch: LaunchOptions,
    local_proxy: Option<LocalProxy>,
    mut watchdog: Watchdog,
) -> io::Result<u8> {
    let by_flag = [None, Some(Level::INFO), Some(Level::DEBUG)].get(usize::from(launch.verbosity));
    let by_variable = || std::env::var("RANKRUN_LOG").ok()?.parse().ok();
    if let Some(level) = by_flag.map_or(Some(Level::TRACE), |level| level.or_else(by_variable)) {
        rankrun::log_to_stderr(level);
    }
    for notice in &launch.notices {
        print_message(
            format_args!("{}{notice}", reporter::launch_label(&launch)),
            0,
        );
    }
    if let Some(proxy) = local_proxy {
        launch.job.launcher_mut().local_proxy(proxy);
    }
    if let Some(script) = &launch.pool {
        watchdog.stop();
        return pool::run(&launch, script);
    }
    // The job has recorded the caller's resource limits, so raising ours does not affect the ranks.
    rankrun::make_room_for_descriptors();
    let runtime = runtime()?;
    match launch.dry_run {
        Some(format) => runtime.block_on(dry_run(&launch, format, watchdog)),
        None if launch.check => {
            watchdog.stop();
            runtime.block_on(check(&launch))
        }
        None => runtime.block_on(run(launch, watchdog)),
    }
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

async fn check(launch: &LaunchOptions) -> io::Result<u8> {
    match launch.job.check().await {
        Ok(check) => print(|out| write!(out, "{check}")).map(|()| u8::from(!check.passed())),
        Err(failure) => Ok(print_message(&failure, failure.code())),
    }
}

async fn dry_run(launch: &LaunchOptions, format: Format, mut watchdog: Watchdog) -> io::Result<u8> {
    let plan = match &launch.topology {
        Some(machine) => launch.job.plan_for(machine),
        None => {
            watchdog.stop();
            launch.job.plan().await
        }
    };
    watchdog.stop();
    let plan = match plan {
        Ok(plan) => plan,
        Err(failure) => return Ok(print_message(&failure, failure.code())),
    };
    if let Some(notice) = launch.job.outside_allocation(&plan.placement) {
        print_message(notice, 0);
    }
    if let Some(oversubscribed) = plan.oversubscribed() {
        print_message(oversubscribed, 0);
    }
    print(|out| preview::dry_run(out, &launch.job, &plan, format)).map(|()| 0)
}

async fn run(mut launch: LaunchOptions, mut watchdog: Watchdog) -> io::Result<u8> {
    let is_ending = watch::Sender::new(false);
    // Signals are not blocked yet, so they end the process if this hangs.
    let create = |path| EventFile::create(path, &mut launch.job, is_ending.subscribe());
    let mut event_file = launch.events.as_deref().map(create).transpose()?;
    watchdog.stop();
    let mut signals = Signals::block(&launch.job)?;
    let mpir = Mpir::new(&mut launch.job);
    let job = launch.job.spawn();
    let reporter = Reporter::new(&launch);
    tokio::spawn(status::serve(
        &launch.job,
        job.controller(),
        reporter.awaits_slots(),
    ));
    let controller = job.controller();
    // The job enforces the time limit itself. This timer covers the events and messages that are
    // still being written after the job ends.
    let mut clock = Clock::default();
    let at_limit = async {
        clock.reach(watchdog.limit()).await;
        is_ending.send_replace(true);
        std::future::pending().await
    };
    let (outcome, written) = tokio::select! {
        biased;
        Err(error) = signals.relay(controller, &is_ending) => return Err(error),
        ended = follow(&launch, job, reporter, mpir, event_file.as_mut()) => ended,
        never = at_limit => never,
    };
    // The last messages wait for a slow reader, unless a signal or the time limit ended the job.
    let ended_from_outside =
        |failure: &Failure| matches!(failure, Failure::Signalled { .. } | Failure::TimeLimit(_));
    let give_up = async {
        if !outcome.failures.iter().any(ended_from_outside) {
            clock.reach(watchdog.limit()).await;
        }
        tokio::time::sleep(LAST_MESSAGE_TIMEOUT).await;
    };
    // Only the loss of a report that the user asked for is a failure; that of a notice is not.
    let has_reports =
        launch.summary || launch.print_rank_map || launch.job.pinning_request().describe;
    let is_written = tokio::select! {
        biased;
        is_written = written => is_written,
        () = give_up => !has_reports,
        () = signals.ending() => !has_reports,
    };
    signals.pass_on_ctrl_c()?;
    Ok(
        match event_file.map_or(outcome.code(), |file| file.status(outcome.code())) {
            0 if !is_written => OWN_FAILURE,
            code => code,
        },
    )
}

/// Reports the job's events until it ends. Returns its outcome, and a future that resolves once all
/// messages are written, to whether the reports that the user asked for were.
async fn follow(
    launch: &LaunchOptions,
    mut job: RunningJob,
    mut reporter: Reporter,
    mut mpir: Mpir,
    mut event_file: Option<&mut EventFile>,
) -> (Outcome, impl Future<Output = bool> + use<>) {
    let (mut last_message, mut reports) = (None, Vec::new());
    while let Some(event) = job.next_event().await {
        mpir.observe(&event, &job);
        if let Some(file) = &mut event_file {
            file.write(&event, &job.controller()).await;
            if file.explains(&event) {
                continue;
            }
        }
        match reporter.report(&event) {
            Some(written) if matches!(event, Event::Bound(_) | Event::Finished(_)) => {
                reports.push(report(written, &Sink::stderr(), "error"));
            }
            written => last_message = written.or(last_message),
        }
        if let (Event::Placed(placement), true) = (&event, launch.print_rank_map) {
            let written = Sink::stdout().write(preview::rank_map(placement));
            reports.push(report(written, &Sink::stdout(), "output"));
        }
    }
    let written = async {
        let mut result = Ok(());
        for report in reports {
            result = result.and(report.await);
        }
        // There is nowhere left to report a failure of these.
        if let Some(written) = last_message {
            let _ = written.await;
        }
        if let Err(error) = &result {
            let _ = Sink::stderr().write(message(error)).await;
        }
        result.is_ok()
    };
    (job.wait().await, written)
}

/// The result of a write to a standard stream, with any error that shows only at `close`.
fn report(
    written: impl Future<Output = io::Result<()>> + 'static,
    sink: &Sink,
    stream: &'static str,
) -> Pin<Box<dyn Future<Output = io::Result<()>>>> {
    let flushed = sink.flush();
    Box::pin(async move { name_stream(written.await.and(flushed.await), stream) })
}
