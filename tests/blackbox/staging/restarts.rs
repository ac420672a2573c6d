//! A restart stages the files as they are then.

use rankrun_tests::Testbed;

use super::{leftovers, sh};

#[test]
fn a_restart_reads_the_checkpoint_that_the_last_attempt_wrote() {
    let bed = Testbed::local();
    bed.write("checkpoint", "1\n");
    let launch = "rankrun -n 1 --restarts 2 --stage checkpoint sh -c '
        read step < checkpoint; echo $step $(cat $RANKRUN_STAGE_DIR$PWD/checkpoint)
        echo ${step}0 > checkpoint; [ $step = 100 ]'";
    sh(&bed, launch)
        .run()
        .status(0)
        .prints("1 1\n10 10\n100 100\n");
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn a_spare_host_gets_a_file_that_has_changed_since_the_start() {
    let bed = Testbed::local();
    bed.write("data/state", "old\n");
    let launch = "rankrun -launcher fork -hosts b,c --spare-hosts 1 --restarts 1 --stage data sh -c '
        cat $RANKRUN_STAGE_DIR$PWD/data/state
        [ $RANKRUN_RESTART_COUNT = 1 ] || { echo new > data/state; kill -9 $PPID; exec sleep 600; }' | tail -n 1";
    sh(&bed, launch)
        .run()
        .prints("new\n")
        .says(["with c in place of b"]);
    assert_eq!(leftovers(&bed), [""; 0]);
}
