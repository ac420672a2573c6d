//! The `rankrun` command: a client of the library, which turns its events into messages.
#![cfg_attr(not(test), no_main)]

mod args;
mod entry;
mod events;
mod narrator;
mod picture;
mod pool;
mod preview;
mod signals;
mod singleton;
mod status;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use rankrun::{BAD_USAGE, Event, Failure, LocalProxy, OWN_FAILURE, Outcome, RunningJob, Sink};
use tracing::Level;

use self::args::{Format, Invocation, Launch};
use self::events::EventFile;
use self::narrator::Narrator;
use self::signals::Signals;
use self::singleton::Singleton;

/// How long the last messages wait for a standard error that nobody reads.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(1);

#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> ! {
    entry::prepare();
    std::process::exit(command().into())
}

fn command() -> u8 {
    rankrun::serve_if_proxy();
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some(result) = singleton::stand_in(&words) {
        return result.map_or_else(|error| complain(error, OWN_FAILURE), |()| 0);
    }
    let singleton = Singleton::adopt(&mut words);
    // This host's proxy gets ready on another core while the command line is read.
    #[allow(unsafe_code)]
    // SAFETY: no thread has been started yet.
    let local_proxy = (!pool::is_inside())
        .then(|| unsafe { LocalProxy::fork() })
        .transpose();
    let result = match args::parse(words) {
        Ok(Invocation::Launch(launch)) => local_proxy.and_then(|proxy| start(*launch, proxy)),
        Ok(Invocation::Status(request)) => {
            runtime().and_then(|on| on.block_on(status::show(&request)))
        }
        Ok(Invocation::Print(text)) => io::stdout().write_all(&text).map(|()| 0),
        Err(error) => Ok(complain(error, BAD_USAGE)),
    };
    if let Some(singleton) = singleton.filter(|_| !matches!(result, Ok(0))) {
        singleton.end();
    }
    match result {
        Ok(code) => code,
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => complain(rankrun_proxy::terms::describe(&error), OWN_FAILURE),
    }
}

fn message(text: impl Display) -> String {
    format!("rankrun: {text}\n")
}

/// Prints a message while no job writes to standard error, and passes on `code`.
fn complain(text: impl Display, code: u8) -> u8 {
    let _ = io::stderr().write_all(message(text).as_bytes());
    code
}

fn start(mut launch: Launch, local_proxy: Option<LocalProxy>) -> io::Result<u8> {
    let by_flag = [None, Some(Level::INFO), Some(Level::DEBUG)].get(usize::from(launch.verbosity));
    let by_variable = || std::env::var("RANKRUN_LOG").ok()?.parse().ok();
    if let Some(level) = by_flag.map_or(Some(Level::TRACE), |level| level.or_else(by_variable)) {
        rankrun::log_to_stderr(level);
    }
    for notice in &launch.notices {
        complain(notice, 0);
    }
    if let Some(proxy) = local_proxy {
        launch.job.launcher_mut().local_proxy(proxy);
    }
    if let Some(request) = &launch.pool {
        return pool::run(&launch.job, request);
    }
    // The job has noted the caller's limits by now.
    rankrun::make_room_for_descriptors();
    let runtime = runtime()?;
    match launch.dry_run {
        Some(format) => runtime.block_on(dry_run(&launch, format)),
        None if launch.check => runtime.block_on(check(&launch)),
        None => runtime.block_on(run(&launch)),
    }
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

async fn check(launch: &Launch) -> io::Result<u8> {
    match launch.job.check().await {
        Ok(check) => write!(io::stdout(), "{check}").map(|()| u8::from(!check.passed())),
        Err(failure) => Ok(complain(&failure, failure.code())),
    }
}

async fn dry_run(launch: &Launch, format: Format) -> io::Result<u8> {
    let plan = match &launch.topology {
        Some(machine) => launch.job.plan_for(machine),
        None => launch.job.plan().await,
    };
    let plan = match plan {
        Ok(plan) => plan,
        Err(failure) => return Ok(complain(&failure, failure.code())),
    };
    if let Some(notice) = launch.job.outside_allocation(&plan.placement) {
        complain(notice, 0);
    }
    let hosts = plan.placement.hosts.iter().zip(&plan.hosts);
    let hosts = hosts.filter_map(|(host, plan)| Some((host.name.as_str(), plan.as_ref()?)));
    if let Some(crowded) = rankrun::pinning::Crowded::gather(hosts) {
        complain(crowded, 0);
    }
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    preview::dry_run(&mut stdout, &launch.job, &plan, format)?;
    stdout.flush().map(|()| 0)
}

async fn run(launch: &Launch) -> io::Result<u8> {
    let create = |path| EventFile::create(path, &launch.job);
    let mut event_file = launch.events.as_deref().map(create).transpose()?;
    let mut signals = Signals::block(&launch.job)?;
    let job = launch.job.spawn();
    tokio::spawn(status::serve(&launch.job, job.controller()));
    let controller = job.controller();
    let (outcome, written) = tokio::select! {
        biased;
        Err(error) = signals.relay(controller) => return Err(error),
        ended = follow(launch, job, event_file.as_mut()) => ended,
    };
    // Messages wait for a slow reader as the output did, unless the job was told to end.
    let was_told =
        |failure: &Failure| matches!(failure, Failure::Signalled { .. } | Failure::TimeLimit(_));
    tokio::select! {
        biased;
        () = written => {}
        () = tokio::time::sleep(LAST_WORDS_TIMEOUT), if outcome.failures.iter().any(was_told) => {}
        () = signals.ending() => {}
    }
    signals.pass_on_ctrl_c()?;
    Ok(event_file.map_or(outcome.code(), |file| file.status(outcome.code())))
}

/// Tells the job's events. Gives its outcome, and a way to wait until all that was told is written.
async fn follow(
    launch: &Launch,
    mut job: RunningJob,
    mut event_file: Option<&mut EventFile>,
) -> (Outcome, impl Future<Output = ()> + use<>) {
    let mut narrator = Narrator::new(&launch.job, launch.summary);
    let (mut last_message, mut rank_map) = (None, None);
    while let Some(event) = job.next_event().await {
        if let Some(file) = &mut event_file {
            file.write(&event, &job.controller()).await;
            if file.explains(&event) {
                continue;
            }
        }
        last_message = narrator.tell(&event).or(last_message);
        if let (Event::Placed(placement), true) = (&event, launch.print_rank_map) {
            rank_map = Some(Sink::stdout().write(preview::rank_map(placement)));
        }
    }
    let written = async {
        if let Some(written) = rank_map {
            let _ = written.await;
        }
        if let Some(written) = last_message {
            let _ = written.await;
        }
    };
    (job.wait().await, written)
}
