//! Launches inside a scheduler's job: real Slurm, and stand-ins for TM, `qrsh` and `blaunch`.

mod commands;
mod slurm;
mod tm;
mod tree;

use rankrun_tests::{Process, Testbed, eventually};

/// Ranks that say `ready`, and that on SIGTERM take a moment to say `saved on HOST`.
const CHECKPOINTING: &str = "trap 'sleep 1; echo saved on $(hostname); exit' TERM
    echo ready; while :; do sleep 0.1 & wait; done 2>/dev/null";

/// Four launches, each of which ends only when all four run. Each prints its status,
/// which is its own number.
const SIDE_BY_SIDE: &str = "for n in 1 2 3 4; do
        (rankrun -ppn 1 rank init fence 0:touch=up$n await=up{1,2,3,4} finalize 1:exit=$n 2>/dev/null
         echo launch $n: $?) &
    done; wait";
const SIDE_BY_SIDE_PRINTS: [&str; 4] = ["launch 1: 1", "launch 2: 2", "launch 3: 3", "launch 4: 4"];

/// Ranks that say `ready`, then name each SIGUSR1 and SIGTERM that they get, and exit on SIGUSR2.
const COUNTING: &str = "for name in USR1 TERM; do trap \"echo $name on $HOSTNAME\" $name; done
    trap 'exit 0' USR2; exec 9<> <(:); echo ready; while :; do read -t 0.05 -u 9; done";

/// Two launches on `a`, `b` and `c`, which each lose the proxy on `b` and restart. Only the first
/// has a spare.
fn after_losing_b() -> String {
    let ranks = crate::restart::LOSE_B;
    format!(
        "rankrun --restarts 1 --spare-hosts 1 {ranks} && rankrun --restarts 1 --fan-out 1 {ranks}"
    )
}
const AFTER_LOSING_B: [&str; 5] = ["0 a", "1 c", "0 a", "1 b", "2 c"];

/// Waits until the proxy on each of `hosts` can tell which signals its ranks get directly.
fn await_witnesses(bed: &Testbed, hosts: &[&str]) {
    let is_witness = |process: &Process| process.command.ends_with("sleep 2147483647");
    eventually("each host has a witness of signals", || {
        hosts
            .iter()
            .all(|host| bed.processes_on(host).iter().any(is_witness))
    });
}
