//! `--pty`: terminals in a batch job.

use rankrun_tests::Testbed;

#[test]
fn every_stream_of_every_rank_is_a_terminal_and_logs_stay_plain() {
    let Some(bed) = Testbed::hosts(2) else { return };
    // The second `cat` needs a second end-of-file.
    let body = "test -t 0 -a -t 1 -a -t 2 && stty size; cat; cat; test -t 0 && echo error >&2";
    bed.script("show", body);
    let done = bed.rankrun("--pty -l --stdin 1 -hosts a,b -n 2 show");
    let done = done.stdin("typed\nlast").run();
    done.status(0)
        .lines(["[0] 24 80", "[1] 24 80", "[1] typed", "[1] last"])
        .says(["[0] error\n", "[1] error\n"])
        .check(!done.stdout.contains('\r'), "no carriage return");

    let files = "-outfile-pattern out.%r -errfile-pattern err.%r";
    let done = bed.rankrun(&format!("--pty {files} -hosts a,b -n 2 show"));
    done.stdin("typed\n").run().success().prints("");
    let written = ["out.0", "out.1", "err.1"].map(|name| bed.read(name));
    assert_eq!(written, ["24 80\ntyped\n", "24 80\n", "error\n"]);
}

#[test]
fn no_byte_is_changed_or_lost() {
    let bed = Testbed::local();
    crate::streams::floods_arrive_whole(&bed, "--pty");
    crate::streams::bytes_pass_through_one_rank(&bed, "--pty");
    // Lines around the lengths at which they are cut into parts, and at which Linux would cut them.
    let line = |length| "x".repeat(length) + "\n";
    let text = [3999, 4000, 4001, 4095, 4096, 8000, 100_000]
        .map(line)
        .concat();
    let done = bed.rankrun("--pty -n 1 dd bs=4000 status=none");
    done.stdin(text.clone()).run().success().prints(&text);
}

#[test]
fn a_rank_that_reads_no_input_holds_up_no_other() {
    let script = "seq 200000 | rankrun --pty --stdin all -n 1 true : -n 1 wc -l";
    let bed = Testbed::local();
    bed.sh(script).run().success().prints("200000\n");
}

#[test]
fn what_a_rank_leaves_running_still_finishes() {
    let bed = Testbed::local();
    let job = bed.rankrun("--pty -n 1 sh -c '(rank sleep=200 say=late) &'");
    job.run().success().prints("late\n");
}
