//! A whole `mpirun` in a few lines: `minimal-launcher RANKS PROGRAM [ARGS]`.
//!
//! It runs on the scheduler's hosts if there are any, and otherwise on this machine.

use std::error::Error;
use std::process::ExitCode;

use rankrun::hosts::Allocation;
use rankrun::{Event, Input, Job, Output, Sink, blocking};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // This executable is also the proxy on each host, so nothing else need be installed there.
    rankrun::serve_if_proxy();

    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [ranks, program, args @ ..] = &args[..] else {
        return Err("usage: minimal-launcher RANKS PROGRAM [ARGS]".into());
    };
    let mut job = Job::new(program);
    job.args(args).ranks(ranks.to_string_lossy().parse()?);
    job.stdin(Input::Inherit)
        .stdout(Output::Sink(Sink::stdout()))
        .stderr(Output::Sink(Sink::stderr()));
    if let Some(allocation) = Allocation::from_env()? {
        job.allocation(allocation);
    }

    let mut running = blocking::spawn(&job);
    for event in &mut running {
        match event {
            Event::Notice(notice) => eprintln!("{notice}"),
            Event::Failed(failure) => eprintln!("{failure}"),
            _ => {}
        }
    }
    Ok(running.wait().code().into())
}
