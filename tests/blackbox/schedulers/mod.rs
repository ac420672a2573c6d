//! Launches inside a scheduler's job: real Slurm, and stand-ins for TM, `qrsh` and `blaunch`.

mod commands;
mod slurm;
mod tm;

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
