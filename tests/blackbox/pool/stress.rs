//! A pool keeps its slot limit, and keeps launching, when hosts, descriptors or files fail it.

use super::*;

/// The launches that have connected to their pool, accepted or not.
const CONNECTED: &str = r#"connected() { (($(grep -c " @$RANKRUN_POOL$" /proc/net/unix) > $1)); }"#;

/// Runs `launch` twelve times behind a launch that fills the pool, and kills the keeper of `host`.
fn lose_a_host(hosts: &str, host: &str, launch: &str) -> rankrun_tests::Finished {
    let script = format!(
        r#"{CONNECTED}
        keeper=$(rankrun -host {host} sh -c 'cut -d" " -f4 /proc/$PPID/stat')
        hold x 2> /dev/null; holder=$!
        for i in {{1..12}}; do {launch} bash -c "$ALONE" & done
        until connected 13; do :; done
        kill -9 $keeper; wait $holder
        for i in {{1..6}}; do {launch} bash -c "$ALONE" & done; wait"#
    );
    let bed = Testbed::local();
    forked(&bed, hosts, &script).env("ALONE", ALONE).run()
}

#[test]
fn launches_still_take_turns_after_a_hosts_keeper_is_killed() {
    for (hosts, lost) in [("a,b", "b"), ("localhost,b", "localhost")] {
        let done = lose_a_host(hosts, lost, "rankrun -n 2");
        let alone = done.stdout.matches("alone\n").count();
        done.status(0)
            .says(["goes on without"])
            .check(alone == 18, "18 launches, one at a time");
    }
}

#[test]
fn launches_that_need_the_lost_host_fail_or_take_turns_on_it() {
    let done = lose_a_host("a", "a", "rankrun -n 1");
    let alone = done.stdout.matches("alone\n").count();
    let failed = done.stderr.matches("lost a").count();
    done.status(0).check(
        alone >= 6 && alone + failed == 18,
        "each launch to fail or to run alone",
    );
}

/// Runs `then` in a one-slot pool that has descriptors for about 20 launches, while a rank holds
/// the slot and 120 launches wait. That rank launches `echo inner` once there is a file `go`.
fn with_few_descriptors(bed: &Testbed, then: &str) -> rankrun_tests::Finished {
    let script = format!(
        r#"{CONNECTED}
        rankrun -n 1 sh -c 'rank touch=up await=go; rankrun -n 1 echo inner' &
        rank await=up
        for i in {{1..120}}; do rankrun -n 1 bash -c "$ALONE" & done
        until connected 121; do :; done
        {then}"#
    );
    // Root is exempt from the limit on descriptors in flight.
    bed.command("prlimit")
        // The pool itself may be inside a rank, which must not make its launches look like ranks'.
        .env("RANKRUN_JOB", "outer")
        .args(["--nofile=100", "rankrun", "--pool", "-hosts", "localhost:1"])
        .args(["bash", "--norc", "-c", &script])
        .env("ALONE", ALONE)
        .unprivileged()
        .run()
}

#[test]
fn launches_beyond_the_pools_descriptors_wait_and_do_not_block_a_ranks_launch() {
    with_few_descriptors(&Testbed::local(), "touch go; wait")
        .status(0)
        .lines(["alone"; 120].into_iter().chain(["inner"]));
}

#[test]
fn a_signal_to_the_pool_also_ends_the_launches_that_it_had_not_accepted() {
    let then = r#"trap : TERM; kill $(cut -d" " -f4 /proc/$PPID/stat); until wait; do :; done"#;
    let done = with_few_descriptors(&Testbed::local(), then);
    let ended = done.stderr.matches("ending the job on SIGTERM").count();
    done.status(0).prints("").check(ended == 121, "121 endings");
}

#[test]
fn launches_on_a_hung_file_system_do_not_keep_others_from_starting() {
    let bed = Testbed::local();
    bed.script("leased", "true");
    let holder = bed.block_loading("leased");
    let script = r#"
        proxy=$(rankrun -n 1 sh -c 'echo $PPID')
        for i in {1..6}; do rankrun -n 1 leased & done
        until (($(cat /proc/$proxy/task/*/children 2>/dev/null | wc -w) >= 4)); do :; done
        rankrun --timeout 30 -n 1 echo started; touch go; wait"#;
    pool(&bed, "-hosts localhost:8 --oversubscribe", script)
        .run()
        .success()
        .prints("started\n");
    holder.wait().success();
}
