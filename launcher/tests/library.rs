//! The library as an embedder uses it, on a runtime with several threads. The proxy is the
//! `rankrun` binary, given by its path.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankrun::placement::{Host, Placement, Run};
use rankrun::{
    Bootstrap, Event, Failure, Fault, Input, Job, Launcher, Notice, Pool, RunningJob, Status,
    VirtualHosts, VirtualHostsError, blocking,
};
use tokio::io::AsyncWriteExt;

fn launcher() -> Launcher {
    let mut launcher = Launcher::default();
    launcher
        .proxy(env!("CARGO_BIN_EXE_rankrun"))
        .bootstrap(Bootstrap::Fork);
    launcher
}

fn sh(ranks: u32, script: &str) -> Job {
    let mut job = Job::new("sh");
    job.args(["-c", script]).ranks(ranks).launcher(launcher());
    job
}

async fn pool(hosts: &str) -> Pool {
    Pool::builder()
        .hosts(hosts.parse().unwrap())
        .launcher(launcher())
        .start()
        .await
        .unwrap()
}

/// Runs a test on several threads, under a deadline that only catches hangs.
fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(4)
        .enable_all()
        .build();
    runtime.unwrap().block_on(async {
        tokio::time::timeout(Duration::from_secs(120), test)
            .await
            .unwrap()
    });
}

async fn next_line(job: &mut RunningJob) -> String {
    loop {
        if let Event::Output { bytes, .. } = job.next_event().await.expect("more output") {
            return String::from_utf8_lossy(&bytes).trim().into();
        }
    }
}

async fn gone(pid: &str) {
    while Path::new("/proc").join(pid).exists() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[test]
fn events_run_from_the_placement_to_the_outcome() {
    run(async {
        let mut job = sh(2, "echo $PMI_RANK; exit $PMI_RANK")
            .hosts("a,b".parse().unwrap())
            .spawn();
        let mut told = Vec::new();
        while let Some(event) = job.next_event().await {
            told.push(match event {
                Event::Placed(placement) => format!("placed {}", placement.size()),
                Event::Started { rank, host, .. } => format!("started {rank} {host}"),
                Event::Output { rank, bytes, .. } => {
                    format!("output {rank} {}", bytes.escape_ascii())
                }
                Event::Exited(exit) => format!("exited {} {}", exit.rank, exit.status.code()),
                Event::Failed(failure) => format!("failed {}", failure.code()),
                Event::Finished(outcome) => format!("finished {}", outcome.code()),
                _ => continue,
            });
        }
        told[1..8].sort();
        let expected = r"placed 2, exited 0 0, exited 1 1, failed 1, output 0 0\n, output 1 1\n, started 0 a, started 1 b, finished 1";
        assert_eq!(told.join(", "), expected);
    });
}

#[test]
fn piped_input_reaches_rank_0_on_any_host() {
    run(async {
        for host in ["localhost", "b"] {
            let mut job = sh(1, "wc -c")
                .hosts(host.parse().unwrap())
                .stdin(Input::Piped)
                .spawn();
            job.take_stdin()
                .unwrap()
                .write_all(&vec![0; 5_000_000])
                .await
                .unwrap();
            assert_eq!(job.wait_with_output().await.stdout, b"5000000\n");
        }
    });
}

#[test]
fn a_job_is_signalled_terminated_and_cancelled() {
    run(async {
        let script = "trap 'echo usr1' USR1; trap 'echo term' TERM; echo up; while :; do sleep 1 & wait; done";
        let mut job = sh(1, script).spawn();
        let controller = job.controller();
        assert_eq!(next_line(&mut job).await, "up");
        controller.signal(libc::SIGUSR1);
        assert_eq!(next_line(&mut job).await, "usr1");
        controller.terminate(libc::SIGTERM);
        assert_eq!(next_line(&mut job).await, "term");
        controller.cancel();
        let outcome = job.wait().await;
        assert_eq!(outcome.code(), 143);
        assert!(matches!(
            outcome.exits[0].status,
            Status::Killed {
                signal: libc::SIGKILL,
                ..
            }
        ));
    });
}

#[test]
fn dropping_a_job_ends_its_ranks_and_their_daemons() {
    run(async {
        let (pool, job) = (pool("a").await, sh(1, "setsid sleep 600 & echo $$ $!; yes"));
        for mut running in [job.spawn(), pool.spawn(&job)] {
            let pids = next_line(&mut running).await;
            drop(running);
            for pid in pids.split_whitespace().take(2) {
                gone(pid).await;
            }
        }
        assert!(
            pool.spawn(&sh(1, "true")).wait().await.success(),
            "the slot is free again"
        );
    });
}

#[test]
fn dropping_the_runtime_ends_the_ranks() {
    let (mut pid, mut kept) = (String::new(), None);
    run(async { pid = next_line(kept.insert(sh(1, "echo $$; exec sleep 600").spawn())).await });
    run(gone(&pid));
}

#[test]
fn a_dropped_pool_lets_its_jobs_finish_and_then_ends() {
    run(async {
        let mut job = pool("a")
            .await
            .spawn(sh(1, "echo $PPID; cat").stdin(Input::Piped));
        let proxy = next_line(&mut job).await;
        assert!(job.wait().await.success());
        gone(&proxy).await;
    });
}

#[test]
fn shutting_a_pool_down_fails_the_jobs_that_run_or_wait() {
    run(async {
        let (pool, job) = (pool("a").await, sh(1, "echo $$; exec sleep 600"));
        let mut running = pool.spawn(&job);
        let pid = next_line(&mut running).await;
        let waiting = pool.spawn(&job);
        pool.shut_down().await;
        assert!(!Path::new("/proc").join(pid).exists());
        assert_eq!(
            (running.wait().await.code(), waiting.wait().await.code()),
            (125, 125)
        );
    });
}

#[test]
fn tasks_on_many_threads_share_one_pool() {
    run(async {
        let pool = Arc::new(pool("localhost:2,b:3").await);
        assert_eq!(pool.hosts(), "localhost:2,b:3".parse().unwrap());
        let mut tasks = tokio::task::JoinSet::new();
        for case in 0..200 {
            let (pool, ranks) = (pool.clone(), case % 5 + 1);
            tasks.spawn(async move {
                let done = pool
                    .spawn(sh(ranks, "echo $CASE").env("CASE", case.to_string()))
                    .wait_with_output()
                    .await;
                assert!(done.outcome.success(), "{:?}", done.outcome);
                assert_eq!(
                    done.stdout,
                    format!("{case}\n").repeat(ranks as usize).as_bytes()
                );
            });
        }
        tasks.join_all().await;
    });
}

#[test]
fn hosts_behind_a_lost_one_come_back_by_themselves() {
    run(async {
        let lost = Arc::new(Mutex::new(Vec::new()));
        let (mut builder, mut chain, told) = (Pool::builder(), launcher(), lost.clone());
        chain.fan_out(1);
        builder.hosts("a,b".parse().unwrap()).launcher(chain);
        let pool = builder
            .on_notice(move |notice| told.lock().unwrap().push(notice))
            .start()
            .await
            .unwrap();
        let outcome = pool.spawn(&sh(1, "kill -9 $PPID; sleep 600")).wait().await;
        assert!(
            matches!(outcome.failures[..], [Failure::HostLost { .. }]),
            "{outcome:?}"
        );
        let outcome = pool
            .spawn(sh(1, "true").exclude("a".parse().unwrap()))
            .wait()
            .await;
        assert_eq!(&*outcome.exits[0].host, "b");
        assert!(
            matches!(&lost.lock().unwrap()[..], [Notice::PoolLostHost { host, .. }] if host == "a")
        );
    });
}

#[test]
fn an_embedder_supplies_its_own_placement_and_bootstrap() {
    run(async {
        let host = |name: &str| Host {
            name: name.into(),
            ..Host::default()
        };
        let runs = [1, 0, 1]
            .map(|host| Run {
                host,
                part: 0,
                count: 1,
            })
            .into();
        let mut job = sh(3, "echo $PMI_RANK $HOSTNAME");
        job.placement(Placement {
            hosts: vec![host("x"), host("y")],
            runs,
        });
        job.launcher_mut().custom(|host, proxy| {
            [&["env".into(), format!("HOSTNAME={host}").into()], proxy].concat()
        });
        let stdout = String::from_utf8(job.output().await.stdout).unwrap();
        let mut lines: Vec<_> = stdout.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["0 y", "1 x", "2 y"]);
    });
}

#[test]
fn a_plan_starts_no_rank() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = sh(3, "touch ran");
    let plan =
        blocking::plan(job.hosts("a,b".parse().unwrap()).current_dir(folder.path())).unwrap();
    assert_eq!(plan.placement.ranks_by_host(), [2, 1]);
    assert!(!folder.path().join("ran").exists());
}

#[test]
fn a_blocking_job_goes_on_while_its_owner_writes() {
    let mut job = blocking::spawn(
        sh(1, "wc -c")
            .hosts("b".parse().unwrap())
            .stdin(Input::Piped),
    );
    job.take_stdin()
        .unwrap()
        .write_all(&vec![0; 5_000_000])
        .unwrap();
    let output = job.find_map(|event| match event {
        Event::Output { bytes, .. } => Some(bytes),
        _ => None,
    });
    assert_eq!(output.unwrap(), "5000000\n");
    assert!(job.wait().success());
}

#[test]
fn the_default_proxy_is_the_rankrun_on_path() {
    let folder = Path::new(env!("CARGO_BIN_EXE_rankrun")).parent().unwrap();
    if std::env::var_os("PATH").is_some_and(|path| path == folder) {
        return assert!(blocking::run(&Job::new("/bin/true")).success());
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let done = again
        .arg("the_default_proxy")
        .env("PATH", folder)
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&done.stdout).contains("ok. 1 passed"),
        "{done:?}"
    );
}

#[test]
fn a_missing_proxy_is_a_failure_that_names_it() {
    let mut job = sh(1, "true");
    job.launcher_mut().proxy("/nowhere/rankrun");
    let outcome = blocking::run(&job);
    assert!(
        outcome.failures[0].to_string().contains("/nowhere/rankrun"),
        "{outcome:?}"
    );
}

#[test]
fn embedders_get_no_dependency_that_they_do_not_need() {
    let needless: [(&str, &[&str]); 3] = [
        (
            "rankrun",
            &["clap", "serde_json", "tracing-subscriber", "signal-hook"],
        ),
        ("rankrun-pmi", &["clap", "tokio", "rankrun"]),
        ("rankrun-pinning", &["clap", "tokio", "rankrun"]),
    ];
    for (package, needless) in needless {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "tree",
            "--frozen",
            "--no-default-features",
            "--edges=normal",
            "--prefix=none",
        ]);
        let tree = cargo.args(["--package", package]).output().unwrap();
        assert!(
            tree.status.success(),
            "{}",
            String::from_utf8_lossy(&tree.stderr)
        );
        for line in String::from_utf8_lossy(&tree.stdout).lines().skip(1) {
            assert!(
                !needless.iter().any(|name| line.starts_with(name)),
                "{package} needs {line}"
            );
        }
    }
}

#[test]
fn an_outcome_is_the_last_attempts_and_tells_of_the_earlier_ones() {
    run(async {
        let mut job = sh(
            1,
            "echo $RANKRUN_RESTART_COUNT; exit $((2 - RANKRUN_RESTART_COUNT))",
        );
        let done = job.restarts(5).output().await;
        assert_eq!(done.stdout, b"0\n1\n2\n");
        assert!(done.outcome.success() && done.outcome.exits.len() == 1);
        let earlier = done.outcome.restarts.iter();
        let earlier = earlier.map(|restart| (restart.number, restart.failures[0].code()));
        assert!(earlier.eq([(1, 2), (2, 1)]));
    });
}

#[test]
fn a_virtual_host_gets_faults_at_chosen_moments() {
    // Nothing listens, so a refusal is the other host's answer.
    let knock = r#"[ $PMI_RANK = 0 ] || exec sleep 600
        while read -r seconds; do
            timeout $seconds bash -c 'until { : <> /dev/tcp/host2/9; } 2>&1 | grep -q refused; do :; done'
            echo $?
        done"#;
    run(async {
        let mut job = sh(2, knock);
        let job = job.virtual_hosts(VirtualHosts::new(2)).stdin(Input::Piped);
        let mut job = job.spawn();
        let (controller, mut stdin) = (job.controller(), job.take_stdin().unwrap());
        loop {
            match job.next_event().await.unwrap() {
                Event::Started { .. } => break,
                Event::Failed(Failure::VirtualHosts(VirtualHostsError::Denied(why))) => {
                    assert!(std::env::var_os("CI").is_none(), "{why}");
                    return writeln!(std::io::stderr(), "SKIPPED: {why}").unwrap();
                }
                _ => {}
            }
        }
        let mut answers_within = async |seconds: &str| {
            stdin.write_all(seconds.as_bytes()).await.unwrap();
            next_line(&mut job).await == "0"
        };
        assert!(answers_within("60\n").await);
        controller.inject(Fault::Cut, "host2").unwrap();
        assert!(!answers_within("0.2\n").await);
        controller.restore("host2").unwrap();
        assert!(answers_within("60\n").await);

        controller.inject(Fault::Kill, "host2").unwrap();
        let failures = job.wait().await.failures;
        assert!(matches!(&failures[..], [Failure::HostLost { hosts, .. }] if hosts == &["host2"]));
        let late = controller.inject(Fault::Kill, "host1");
        assert_eq!(late, Err(VirtualHostsError::NotRunning));
    });
}
