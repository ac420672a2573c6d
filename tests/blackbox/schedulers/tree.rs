//! The tree that proxies form once a scheduler has started them all.

use std::collections::BTreeSet;

use rankrun_tests::{Run, Running, Signal, Testbed};

use super::commands::with_starter;
use super::tm::Pbs;

const HOSTS: &str = "a b c d e f g";
/// With `--fan-out 2`, each host and the hosts that it has a link to.
const TREE: [&str; 7] = [
    "a: b e", "b: a c d", "c: b", "d: b", "e: a f g", "f: e", "g: e",
];
/// Ranks that meet, and run until there is a file `go`.
const HELD: &str = "rank init exchange=64 say=up await=go fence finalize";

/// The hosts to which rankrun on `host` has a TCP connection, as `HOST: PEER...`.
pub(super) fn links_of(bed: &Testbed, host: &str) -> String {
    let list = "ss -Htnp state established | awk '/\"rankrun\"/ { print $4 }'";
    let peers = bed.sh(list).on(host).run().stdout;
    let is_peer = |name: &&str| peers.contains(&format!("{}:", bed.address(name)));
    let names = Vec::from_iter(bed.names().into_iter().filter(is_peer));
    format!("{host}: {}", names.join(" "))
}

/// Starts `run`, and waits until its `ranks` are up and the hosts have these `links`.
fn held<'bed>(bed: &Testbed, run: Run<'bed>, ranks: usize, links: &[&str]) -> Running<'bed> {
    let job = run.start();
    job.wait_for("up\n", ranks);
    for expected in links {
        job.wait_until(expected, || links_of(bed, &expected[..1]) == *expected);
    }
    job
}

fn release(bed: &Testbed, job: Running<'_>) -> rankrun_tests::Finished {
    let go = bed.write("go", "");
    let done = job.wait();
    std::fs::remove_file(go).unwrap();
    done
}

pub(super) fn kill_proxy(bed: &Testbed, host: &str) {
    let proxies = bed.processes_on(host).into_iter();
    let proxies = Vec::from_iter(proxies.filter(|process| process.is("rankrun")));
    let is_worker = |process: &&rankrun_tests::Process| {
        proxies.iter().any(|keeper| keeper.pid == process.parent)
    };
    proxies
        .iter()
        .find(is_worker)
        .unwrap()
        .signal(Signal::SIGKILL);
}

fn spawns(pbs: &Pbs) -> usize {
    pbs.0.read("pbs/log").matches("spawn").count()
}

#[test]
fn tm_starts_every_proxy_once_and_each_links_only_to_its_parent_and_children() {
    let Some(pbs) = Pbs::job(HOSTS) else { return };
    let job = held(
        &pbs.0,
        pbs.rankrun(&format!("--fan-out 2 {HELD}")),
        7,
        &TREE,
    );
    let ports = "ss -Htlnp | grep -v 127.0.0.1 | grep -c rankrun";
    for host in ["a", "b", "e"] {
        pbs.0.sh(ports).on(host).run().prints("0\n");
    }
    release(&pbs.0, job).success();
    assert_eq!(spawns(&pbs), 6);
}

#[test]
fn a_proxy_whose_parent_refuses_or_drops_its_packets_joins_the_root() {
    let Some(pbs) = Pbs::job(HOSTS) else { return };
    let bed = &pbs.0;
    // Packets from c to b get no answer, and g has no route to e.
    let drop = format!("ip route add blackhole {}", bed.address("c"));
    bed.sh(&drop).on("b").run().success();
    let refuse = format!("ip route add unreachable {}", bed.address("e"));
    bed.sh(&refuse).on("g").run().success();
    let links = ["a: b c e g", "b: a d", "e: a f"];
    let job = held(bed, pbs.rankrun(&format!("--fan-out 2 {HELD}")), 7, &links);
    release(bed, job).success();
    assert_eq!(spawns(&pbs), 6);
}

#[test]
fn the_children_of_a_host_that_cannot_listen_join_the_root() {
    let Some(pbs) = Pbs::job(HOSTS) else { return };
    let rename = "ip link set eth0 down name other && ip link set other up";
    pbs.0.sh(rename).on("b").run().success();
    let run = pbs.rankrun(&format!("--fan-out 2 -iface eth0 {HELD}"));
    let job = held(&pbs.0, run, 7, &["a: b c d e", "e: a f g"]);
    release(&pbs.0, job).success();
}

#[test]
fn a_killed_proxy_is_named_with_its_signal_at_any_depth() {
    let Some(pbs) = Pbs::job("a b c d") else {
        return;
    };
    for host in ["b", "c", "d"] {
        let run = pbs.rankrun(&format!("--fan-out 1 {HELD}"));
        let job = held(&pbs.0, run, 4, &[]);
        kill_proxy(&pbs.0, host);
        let done = job.wait();
        done.status(125)
            .says_once([&format!("lost {host}"), "SIGKILL"]);
    }
}

#[test]
fn a_host_that_tm_cannot_start_fails_or_falls_back_wherever_it_is_in_the_tree() {
    let Some(pbs) = Pbs::job("a b d g") else {
        return;
    };
    let hosts = "--fan-out 1 -hosts b,c,d";
    let done = pbs.rankrun(&format!("-launcher pbs {hosts} true")).run();
    done.status(125)
        .says(["proxy on c", "not part of this PBS job"]);
    let skipping = pbs.rankrun(&format!("-launcher pbs --skip-bad-hosts {hosts} hostname"));
    skipping.run().status(0).lines(["b", "d"]);
    let job = held(
        &pbs.0,
        pbs.rankrun(&format!("{hosts} {HELD}")),
        3,
        &["c: b d"],
    );
    release(&pbs.0, job).status(0);
}

#[test]
fn a_skipped_host_leaves_the_tree_of_a_launch_and_of_a_pool() {
    let Some(pbs) = Pbs::job(HOSTS) else { return };
    for command in ["", "--pool -- rankrun"] {
        let run = pbs.rankrun(&format!("--fan-out 1 --skip-bad-hosts {command} {HELD}"));
        let run = run.env("RANKRUN_HEALTH_COMMAND", "! hostname | grep '[ce]'");
        let job = held(&pbs.0, run, 5, &["c: ", "e: ", "g: f"]);
        release(&pbs.0, job).status(0).says_once(["without c,e"]);
    }
}

#[test]
fn a_pool_starts_the_hosts_behind_a_lost_one_again_and_reaches_it_later() {
    let Some(pbs) = Pbs::job("a b c d") else {
        return;
    };
    let script = format!("rankrun {HELD}; echo status $?; rankrun -hosts a,b,c,d hostname");
    let run = pbs.rankrun("--fan-out 1 --pool sh -c \"$SCRIPT\"");
    let job = held(&pbs.0, run.env("SCRIPT", script), 4, &["c: b d"]);
    kill_proxy(&pbs.0, "c");
    let done = job.wait();
    let printed = BTreeSet::from_iter(done.stdout.lines());
    let expected = BTreeSet::from(["up", "status 125", "a", "b", "c", "d"]);
    done.status(0)
        .check(printed == expected, "a second launch on all hosts");
}

#[test]
fn proxies_that_qrsh_started_form_a_tree_and_keep_their_exit_status() {
    let Some(bed) = with_starter("qrsh", "-inherit") else {
        return;
    };
    let hosts = bed.write("pe", "a 1 q UNDEFINED\nb 1 q UNDEFINED\nc 1 q UNDEFINED\n");
    let run = bed.rankrun(&format!("--fan-out 1 {HELD}"));
    let job = held(&bed, run.env("PE_HOSTFILE", hosts), 3, &["c: b"]);
    kill_proxy(&bed, "c");
    job.wait().status(125).says_once(["lost c", "SIGKILL"]);
}
