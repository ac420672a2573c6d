//! Large jobs, and what they cost the proxies.

use rankrun_tests::{Hosts, Signal, Testbed};

#[test]
#[ignore = "takes both cores of a small machine; docs/performance.md has the command"]
fn four_thousand_ranks_on_250_hosts_exchange_keys() {
    let Some(bed) = Hosts::new(250).stand_in().start() else {
        return;
    };
    let job =
        bed.rankrun("--summary -hosts n[001-250] -n 4000 rank init exchange=64 where finalize");
    let done = job.timeout(std::time::Duration::from_secs(600)).run();
    let line = |rank| format!("{rank} 4000 n{:03}", rank / 16 + 1);
    done.status(0).lines((0..4000).map(line));
    println!("{}", done.stderr);
}

#[test]
#[ignore = "a debug build is larger; docs/performance.md has the command"]
fn a_proxy_for_128_ranks_stays_under_10_mb() {
    let bed = Testbed::local();
    let job = bed
        .rankrun("-n 128 rank init exchange=256 say=up hang")
        .start();
    job.wait_for("up\n", 128);
    let ours = job
        .processes()
        .into_iter()
        .filter(|process| process.is("rankrun"));
    let peaks: Vec<_> = ours.filter_map(|process| process.peak_memory()).collect();
    println!("launcher, keeper and proxy peaked at {peaks:?} KiB");
    assert!(peaks.len() == 3 && peaks.iter().all(|&peak| peak < 10_000));
    job.signal(Signal::SIGTERM);
    job.wait().status(143);
}
