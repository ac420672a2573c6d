//! `rankrun --pool`: starts the proxies, runs a script whose launches use them, and ends it all.
//!
//! The exit status is the script's. A signal that asks to end goes to the script and to every
//! launch, and they get one grace period between them. What the script leaves running gets that
//! period too.

use std::io;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGINT, SIGTERM};
use rankrun::cli::PoolScript;
use rankrun::os::{Clock, KeptScript, Leftovers, PMIX_SERVER, ScriptNotice, ScriptSpec};
use rankrun::{Failure, OWN_FAILURE, POOL_VARIABLE, Pool, PoolBuilder, PoolSummary};
use tokio::io::AsyncReadExt;

use crate::launcher_names::LauncherNames;
use crate::pool_events::PoolEventFile;
use crate::print_message;
use crate::signals::{SignalAction, Signals, stop_self};
use rankrun::cli::LaunchOptions;

/// Runs the pool to its end. It forks, so no thread may have been started.
pub(crate) fn run(launch: &LaunchOptions, script: &PoolScript) -> io::Result<u8> {
    // The container of a script has its own launchers replaced.
    let hosts = launch.job.virtual_hosts_request();
    let names = hosts.filter(|hosts| hosts.image_request().is_none());
    let names = names.map(|_| LauncherNames::take_over());
    let names = match names.transpose() {
        Ok(names) => names.unwrap_or_default(),
        Err(failure) => return Ok(print_message(&failure, failure.code())),
    };
    let mut variables = script.variables.clone();
    variables.extend(names.path().map(|path| ("PATH", path)));
    // This forks the keeper. The script starts once it is given the pool's address.
    let script = KeptScript::prepare(ScriptSpec {
        command: &script.command,
        variables: &variables,
        start_variable: POOL_VARIABLE,
        graceful: PMIX_SERVER,
        scratch: names.folder(),
        notify: print_notice,
    })?;
    rankrun::make_room_for_descriptors();
    let served = crate::runtime().and_then(|on| on.block_on(serve_and_report(launch, &script)));
    // The proxies are gone by now, so this cannot kill one.
    script.finish();
    served
}

fn print_notice(notice: ScriptNotice) {
    match notice {
        ScriptNotice::NotStarted(error) => print_message(error, 0),
        ScriptNotice::Killed { names, was_waiting } => {
            let why = match was_waiting {
                true => "; --grace allows longer",
                false => ", and nothing outlives a pool",
            };
            let names = names.join(", ");
            print_message(
                format_args!("killed {names}: left running by the script{why}"),
                0,
            )
        }
    };
}

/// Losing the events turns success into failure, as it does for a job.
async fn serve_and_report(launch: &LaunchOptions, script: &KeptScript) -> io::Result<u8> {
    // Signals are not blocked yet, so they end the process if this hangs.
    let events = launch.events.as_deref().map(PoolEventFile::create);
    let events = match events.transpose() {
        Ok(events) => events,
        Err(failure) => return Ok(print_message(&failure, failure.code())),
    };
    let mut signals = Signals::block(&launch.job)?;
    let mut builder = PoolBuilder::from(&launch.job);
    let lines = events.as_ref().map(|file| file.lines.clone());
    if let Some(lines) = lines.clone() {
        builder.on_event(move |event| lines.send(lines.encoder.line(&event)));
    }
    builder.on_notice(move |notice| {
        if let Some(lines) = &lines {
            lines.send(lines.encoder.notice(&notice));
        }
        print_message(notice, 0);
    });
    let (code, summary) = serve(launch, &builder, script, &mut signals).await?;
    if let Some(summary) = summary.as_ref().filter(|_| launch.summary) {
        print_message(summary, 0);
    }
    let is_unused = summary.as_ref().is_some_and(|it| it.launches() == 0);
    if is_unused && code == 0 && launch.job.virtual_hosts_request().is_some() {
        print_message(
            "nothing ran on the virtual hosts, because the script made no launch with rankrun; put the folder of its mpirun or mpiexec on PATH",
            0,
        );
    }
    let is_written = match events {
        Some(file) => {
            file.finish(&summary.unwrap_or_default(), code, &mut signals)
                .await
        }
        None => true,
    };
    Ok(if code == 0 && !is_written {
        OWN_FAILURE
    } else {
        code
    })
}

/// Returns the exit status, and the summary if the pool has started.
async fn serve(
    launch: &LaunchOptions,
    builder: &PoolBuilder,
    script: &KeptScript,
    signals: &mut Signals,
) -> io::Result<(u8, Option<PoolSummary>)> {
    let mut starting = std::pin::pin!(builder.start());
    let started = loop {
        tokio::select! {
            started = &mut starting => break started,
            action = signals.next() => match action? {
                SignalAction::Terminate { signal, .. } => break Err(Failure::Signalled { signal: signal as i32, host: None }),
                SignalAction::Suspend => stop_self()?,
                _ => {}
            },
        }
    };
    let mut pool = match started {
        Ok(pool) => pool,
        Err(failure) => return Ok((print_message(&failure, failure.code()), None)),
    };
    let end = async {
        let variables = launch.pool.iter().flat_map(|script| &script.variables);
        let names = Vec::from_iter(variables.map(|(name, _)| *name));
        script.start(&pool.listen()?, &pool.script_command(&names))?;
        watch(&pool, launch.job.grace_period(), script, signals).await
    };
    let end = end.await;
    let summary = pool.summary().await;
    pool.shut_down().await;
    Ok((end?, Some(summary)))
}

/// Relays signals until the script, its launches and its leftovers have ended. Returns the exit status.
async fn watch(
    pool: &Pool,
    grace: Duration,
    script: &KeptScript,
    signals: &mut Signals,
) -> io::Result<u8> {
    let mut from_keeper = script.status_stream()?;
    let mut status = None;
    // The latest signal that asked to end.
    let mut ended_by = None;
    let mut clock = Clock::default();
    // The end of the grace period.
    let mut deadline = None;
    // Whether only the script's leftovers remain.
    let mut awaits_leftovers = false;
    loop {
        let code_so_far = status
            .or(ended_by.map(|signal| 128 + signal as u8))
            .unwrap_or(OWN_FAILURE);
        tokio::select! {
            biased;
            action = signals.next() => match action? {
                SignalAction::Terminate { signal, is_from_terminal } => {
                    // Refuse new launches after Ctrl-C: a shell carries on when a command handles
                    // SIGINT. After other signals, a trap in the script may still need one.
                    if signal == SIGINT {
                        pool.close();
                    }
                    let previous = ended_by.replace(signal);
                    if previous.is_none() {
                        pool.terminate(signal as i32).await;
                    }
                    // A terminal signals the script itself.
                    if !is_from_terminal && previous != Some(signal) {
                        script.signal(signal);
                    }
                    if awaits_leftovers {
                        script.await_leftovers(Leftovers::Filters);
                    }
                    deadline.get_or_insert(clock.now().saturating_add(grace));
                }
                SignalAction::Kill => return Ok(code_so_far),
                SignalAction::Suspend => {
                    pool.suspend().await;
                    stop_self()?;
                }
                SignalAction::Resume => pool.resume(),
                SignalAction::Forward(signal) => script.signal(signal),
            },
            code = from_keeper.read_u8(), if status.is_none() || awaits_leftovers => {
                if awaits_leftovers {
                    return Ok(code_so_far);
                }
                let Ok(code) = code else {
                    return Ok(print_message("ending the pool, because the keeper of its script was killed", OWN_FAILURE));
                };
                status = Some(code);
                pool.close();
                let launches = pool.terminate(SIGTERM as i32).await;
                if launches > 0 && ended_by.is_none() {
                    let plural = if launches == 1 { "" } else { "es" };
                    print_message(format_args!("ending {launches} launch{plural} that the script left behind; `wait` at its end lets them finish"), 0);
                }
                deadline.get_or_insert(clock.now().saturating_add(grace));
            }
            () = pool.idle(), if status.is_some() && !awaits_leftovers => {
                // The pool keeps listening meanwhile, to refuse a launch that is just starting.
                // Otherwise that launch would run outside the pool until it is killed.
                script.await_leftovers(ended_by.map_or(Leftovers::All, |_| Leftovers::Filters));
                awaits_leftovers = true;
            }
            () = clock.reach(deadline) => return Ok(code_so_far),
        }
    }
}
