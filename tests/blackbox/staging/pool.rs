//! A pool keeps its copies between launches.

use rankrun_tests::{Run, Testbed};

use super::{Opens, leftovers, sh};

fn pool<'a>(bed: &'a Testbed, script: &str) -> Run<'a> {
    let pool = r#"rankrun --pool -launcher fork -hosts b:4,c:4 bash -c "$SCRIPT""#;
    sh(bed, pool).env("SCRIPT", script)
}

#[test]
fn only_what_has_changed_is_sent_again_also_for_concurrent_launches() {
    let bed = Testbed::local();
    bed.write("data/big", vec![1; 8 << 20]);
    bed.write("data/small", "1\n");
    bed.write("data/deleted", "");
    bed.script("show", "cd $RANKRUN_STAGE_DIR$PWD/data; echo * $(< small)");
    let opens = Opens::watch(&bed.dir().join("data"));
    let script = "launch() { rankrun -n 2 -ppn 1 --stage data show; }
        launch & launch & launch & wait
        echo 2 > new; touch -r data/small new; mv new data/small; rm data/deleted; launch; launch";
    let shown = [&["big deleted small 1"; 6][..], &["big small 2"; 4]].concat();
    pool(&bed, script).run().success().lines(shown);
    assert_eq!(opens.take(), ["big", "deleted", "small", "small"]);
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn a_program_is_replaced_while_its_old_copy_runs() {
    let bed = Testbed::local();
    let script = "cp ../bin/rank program
        rankrun -n 1 -host b --stage-program ./program touch=up await=go say=old &
        rank await=up; cp /bin/echo program
        rankrun -n 1 -host b --stage-program ./program new; touch go; wait";
    pool(&bed, script).run().success().prints("new\nold\n");
}

#[test]
fn a_launch_does_not_run_the_outdated_copy_that_an_earlier_one_left() {
    let bed = Testbed::local();
    let script =
        "mkdir tools; cp /bin/false tools/tool; : > tools/data; export PATH=$PWD/tools:$PATH
        rankrun -n 1 --stage-program tool; cp /bin/echo tools/tool
        rankrun -n 1 --stage tools/data tool new";
    pool(&bed, script).run().status(0).prints("new\n");
}

#[test]
fn a_staged_folder_that_holds_tmpdir_does_not_bring_the_copies_along() {
    let bed = Testbed::local();
    let script = r#"launch() { rankrun -n 1 --stage $TMPDIR sh -c 'ls -A $RANKRUN_STAGE_DIR$TMPDIR'; }
        : > $TMPDIR/input; { launch; launch; } | grep -e input -e stage-"#;
    pool(&bed, script).run().success().lines(["input"; 2]);
}
