//! The library's side of idle timeouts and of a pool's reports.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankrun::{Failure, Job, Launcher, Output, Pool, PoolEvent};

async fn pool(on_event: impl Fn(PoolEvent) + Send + Sync + 'static) -> Pool {
    let mut launcher = Launcher::default();
    launcher.proxy(env!("CARGO_BIN_EXE_rankrun"));
    let mut builder = Pool::builder();
    builder.hosts("localhost:2".parse().unwrap());
    builder
        .launcher(launcher)
        .on_event(on_event)
        .start()
        .await
        .unwrap()
}

fn sh(script: &str) -> Job {
    let mut job = Job::new("sh");
    job.args(["-c", script])
        .ranks(1)
        .time_limit(Duration::from_secs(60));
    job
}

#[tokio::test]
async fn output_that_is_discarded_keeps_a_job_from_being_idle() {
    let (pool, timeout) = (pool(drop).await, Duration::from_millis(1500));
    let spawn = |script| pool.spawn(sh(script).stdout(Output::Null).idle_timeout(timeout));
    let writing = spawn("for i in $(seq 25); do echo; sleep .1; done");
    let silent = spawn("sleep 600");
    let written = writing.wait_with_output().await;
    assert!(
        written.outcome.success() && written.stdout.is_empty(),
        "{written:?}"
    );
    assert_eq!(
        silent.wait().await.failures,
        [Failure::IdleTimeout(timeout)]
    );
    pool.shut_down().await;
}

#[tokio::test]
async fn a_job_is_in_its_pools_summary_and_events_by_the_time_it_has_ended() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let seen = events.clone();
    let pool = pool(move |event| seen.lock().unwrap().push(event)).await;
    for script in ["true", "exit 3"] {
        pool.spawn(&sh(script)).wait().await;
    }
    let summary = pool.summary().await;
    assert_eq!(
        (summary.succeeded, summary.failed, summary.unfinished),
        (1, 1, 0)
    );
    let failed = &summary.failures[0];
    assert_eq!(
        (&failed.launch.command[..], failed.status),
        ("sh -c 'exit 3'", Some(3))
    );
    assert_eq!(
        events.lock().unwrap()[3],
        PoolEvent::Finished(failed.clone())
    );
    pool.shut_down().await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_pools_memory_is_flat_over_a_hundred_thousand_failed_jobs() {
    let resident_pages = || {
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        sizes.split(' ').nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (pool, mut job, mut early) = (pool(drop).await, Job::new("false"), 0);
    job.ranks(1);
    for pair in 0..50_000 {
        tokio::join!(pool.spawn(&job).wait(), pool.spawn(&job).wait());
        if pair == 1000 {
            early = resident_pages();
        }
    }
    println!("{early} pages, then {}", resident_pages());
    assert!(resident_pages() < early + 256);
    assert_eq!(pool.summary().await.failed, 100_000);
    pool.shut_down().await;
}
