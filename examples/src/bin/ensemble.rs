//! Runs the members of an ensemble on one pool, and tries again those that fail:
//! `ensemble MEMBERS RANKS PROGRAM [ARGS]`.
//!
//! Each member finds its number in `MEMBER`, and its output goes to `member-N/try-T.log`. As many
//! run at a time as the allocation, or else this machine, has slots for.

use std::error::Error;
use std::process::ExitCode;

use rankrun::hosts::Allocation;
use rankrun::{Job, Output, Pool};
use tokio::task::JoinSet;

const TRIES: u32 = 3;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // This comes before the runtime, which may start threads.
    rankrun::serve_if_proxy();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(run())
}

async fn run() -> Result<ExitCode, Box<dyn Error>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [members, ranks, program, args @ ..] = &args[..] else {
        return Err("usage: ensemble MEMBERS RANKS PROGRAM [ARGS]".into());
    };
    let members: u32 = members.to_string_lossy().parse()?;
    let mut template = Job::new(program);
    template.args(args).ranks(ranks.to_string_lossy().parse()?);

    let mut builder = Pool::builder();
    if let Some(allocation) = Allocation::from_env()? {
        builder.allocation(allocation);
    }
    let pool = builder
        .on_notice(|notice| eprintln!("{notice}"))
        .start()
        .await?;

    // The pool queues what does not fit yet, and passes over a host that it has lost.
    let start = |member: u32, attempt: u32| {
        let log = Output::Files(format!("member-{member}/try-{attempt}.log").into());
        let mut job = template.clone();
        job.env("MEMBER", member.to_string())
            .stdout(log.clone())
            .stderr(log);
        let running = pool.spawn(&job);
        async move { (member, attempt, running.wait().await) }
    };
    let mut running: JoinSet<_> = (0..members).map(|member| start(member, 1)).collect();
    let mut code = ExitCode::SUCCESS;
    while let Some((member, attempt, outcome)) = running.join_next().await.transpose()? {
        match outcome.failures.first() {
            None => println!("member {member} succeeded on try {attempt}"),
            Some(failure) if attempt < TRIES => {
                eprintln!("member {member}: {failure}");
                running.spawn(start(member, attempt + 1));
            }
            Some(failure) => {
                println!("member {member} failed {TRIES} times: {failure}");
                code = ExitCode::FAILURE;
            }
        }
    }
    pool.shut_down().await;
    Ok(code)
}
