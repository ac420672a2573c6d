//! A program that embeds the library, and runs one-rank jobs through a pool of this machine.

use std::error::Error;
use std::fs;
use std::time::Instant;

use rankrun::{Job, Pool};
use tokio::task::JoinSet;

/// The first argument, which makes this program the embedder.
pub(crate) const FLAG: &str = "--be-the-embedder";

/// How many jobs are handed to the pool ahead of their turn.
const AHEAD: usize = 64;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs `JOBS PROGRAM`, from the pool's start to its end.
pub(crate) fn run(args: &[String]) -> Result<()> {
    let [jobs, program] = args else {
        return Err("give a number of jobs and a program".into());
    };
    with_pool(async |pool| run_jobs(pool, jobs.parse()?, program).await)
}

/// Runs this many jobs, and prints in Markdown what the embedder and its proxy hold as they go.
pub(crate) fn soak(jobs: usize) -> Result<()> {
    with_pool(async |pool| {
        let mut parent = Job::new("sh");
        let proxy = pool.spawn(parent.args(["-c", "echo $PPID"]).ranks(1));
        let proxy = String::from_utf8(proxy.wait_with_output().await.stdout)?;
        println!(
            "| Jobs | Jobs a second | Embedder KiB | Its descriptors | Proxy KiB | Its descriptors |"
        );
        println!("|--:|--:|--:|--:|--:|--:|");
        let step = jobs.div_ceil(10);
        for done in (1..=10).map(|steps| steps * step) {
            let start = Instant::now();
            run_jobs(pool, step, "/bin/true").await?;
            let rate = step as f64 / start.elapsed().as_secs_f64();
            println!(
                "| {done} | {rate:.0} | {} | {} |",
                holdings("self")?,
                holdings(proxy.trim())?
            );
        }
        Ok(())
    })
}

fn with_pool(work: impl AsyncFnOnce(&Pool) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let pool = Pool::builder().start().await?;
        let result = work(&pool).await;
        pool.shut_down().await;
        result
    })
}

async fn run_jobs(pool: &Pool, jobs: usize, program: &str) -> Result<()> {
    let mut job = Job::new(program);
    job.ranks(1);
    let mut running: JoinSet<_> = (0..jobs.min(AHEAD))
        .map(|_| pool.spawn(&job).wait())
        .collect();
    let mut unstarted = running.len()..jobs;
    while let Some(outcome) = running.join_next().await {
        if let Some(failure) = outcome?.failures.pop() {
            return Err(failure.into());
        }
        if unstarted.next().is_some() {
            running.spawn(pool.spawn(&job).wait());
        }
    }
    Ok(())
}

/// A process's resident memory and open descriptors, as two cells.
fn holdings(pid: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let resident = resident.and_then(|size| size.split_whitespace().next());
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count();
    Ok(format!(
        "{} | {descriptors}",
        resident.ok_or("no resident size")?
    ))
}
