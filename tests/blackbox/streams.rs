//! The ranks' output and input: whole lines, nothing lost, bounded memory, and terminals.

use rankrun_tests::{Finished, Mpi, Process, Signal, Testbed};

/// Checks that `text` holds every line that `ranks` ranks flooded, whole and in each rank's order.
#[track_caller]
fn assert_flood(done: &Finished, text: &str, ranks: usize, lines: usize, labelled: bool) {
    let mut next = vec![0; ranks];
    for line in text.lines().filter(|line| !line.starts_with("rankrun:")) {
        let body = line
            .get(line.len().saturating_sub(71)..)
            .unwrap_or_default();
        let rank = body
            .get(..6)
            .and_then(|rank| rank.parse().ok())
            .unwrap_or(0);
        let label = if labelled {
            format!("[{rank}] ")
        } else {
            String::new()
        };
        let expected = format!("{label}{rank:06} {:09} {:.<54}", next[rank], "");
        assert_eq!(line, expected, "a torn or misplaced line");
        next[rank] += 1;
    }
    done.check(
        next.iter().all(|&count| count == lines),
        &format!("{lines} lines each: {next:?}"),
    );
}

pub(crate) fn floods_arrive_whole(bed: &Testbed, flags: &str) {
    for label in ["", "-l"] {
        let steps = "flood=10000 flood-stderr=2000";
        let done = bed
            .rankrun(&format!("{flags} {label} -n 6 rank {steps}"))
            .run();
        assert_flood(done.status(0), &done.stdout, 6, 10_000, label == "-l");
        assert_flood(&done, &done.stderr, 6, 2000, label == "-l");
    }
}

#[test]
fn output_arrives_in_whole_lines_and_in_order() {
    floods_arrive_whole(&Testbed::local(), "");
}

#[test]
fn lines_stay_whole_when_both_streams_share_a_pipe() {
    let bed = Testbed::local();
    let done = bed
        .sh("rankrun -n 4 rank 0,1:flood=20000 2,3:flood-stderr=20000 2>&1")
        .run();
    assert_flood(done.success(), &done.stdout, 4, 20_000, false);
}

#[test]
fn a_line_written_in_pieces_gets_one_label() {
    let bed = Testbed::local();
    let done = bed
        .rankrun("-l -n 4 sh -c 'printf A; sleep .01; echo B'")
        .run();
    done.success()
        .lines((0..4).map(|rank| format!("[{rank}] AB")));
}

#[test]
fn last_lines_without_a_newline_are_neither_lost_nor_joined() {
    let bed = Testbed::local();
    bed.rankrun("-l -n 2 printf end")
        .run()
        .success()
        .lines(["[0] end", "[1] end"]);
}

#[test]
fn a_line_over_the_cap_is_not_held_back_or_lost() {
    let bed = Testbed::local();
    let script = "head -c 3000000 /dev/zero | tr '\\0' x; rank await=go";
    let job = bed.rankrun("-n 2 sh -c").arg(script).start();
    job.wait_until("most of it has come", || job.stdout().len() > 3_000_000);
    bed.write("go", "");
    assert_eq!(job.wait().success().stdout.matches('x').count(), 6_000_000);
}

#[test]
fn a_long_line_that_another_rank_cuts_goes_on_under_its_label() {
    let cap = 1 << 20;
    let seen = |word| format!("until grep -q {word} out.*; do sleep .01; done");
    let first = format!(
        "head -c {cap} /dev/zero | tr '\\0' x; {}; echo rest",
        seen("other")
    );
    for (flags, redirect, stream) in [
        ("", ">out.all", 1),
        ("", "&>out.all", 2),
        ("-outfile-pattern out.%h", "", 1),
    ] {
        let bed = Testbed::local();
        bed.script("first", &first);
        bed.script("second", &format!("{}; echo other >&{stream}", seen("x")));
        let line = format!("rankrun -l {flags} -n 1 first : -n 1 second {redirect} && cat out.*");
        let expected = format!("[0] {}\n[1] other\n[0] rest\n", "x".repeat(cap));
        bed.sh(&line).run().success().prints(&expected);
    }
}

#[test]
fn a_prompt_that_another_rank_cuts_goes_on_under_its_label() {
    let bed = Testbed::local();
    let line = "-l -n 1 sh -c 'printf one; rank await=2 say=three' : -n 1 rank await=1 say=two";
    let job = bed.rankrun(line).terminal().start();
    for (shown, next) in [("one", "1"), ("two", "2")] {
        job.wait_for(shown, 1);
        bed.write(next, "");
    }
    job.wait().success().prints("[0] one\n[1] two\n[0] three\n");
}

pub(crate) fn bytes_pass_through_one_rank(bed: &Testbed, flags: &str) {
    for size in [0, 1, 65_535, 65_536, 65_537, 5_000_000] {
        let bytes: Vec<u8> = (0..size).map(|index: u32| (index % 251) as u8).collect();
        let done = bed
            .rankrun(&format!("{flags} -n 1 cat"))
            .stdin(bytes.clone())
            .run();
        done.success().check(
            done.stdout_bytes == bytes,
            &format!("the {size} bytes back"),
        );
    }
    let script = format!("seq 1000000 | rankrun {flags} -n 1 sh -c 'sleep .5; cksum'");
    bed.sh(&script)
        .run()
        .success()
        .prints(&bed.sh("seq 1000000 | cksum").run().stdout);
}

#[test]
fn any_bytes_of_any_size_pass_through_one_rank() {
    bytes_pass_through_one_rank(&Testbed::local(), "");
}

#[test]
fn stdin_goes_to_the_chosen_ranks_and_the_others_read_its_end() {
    let bed = Testbed::local();
    for (flags, lines) in [
        ("", ["[0] x"].as_slice()),
        ("--stdin 1", &["[1] x"]),
        ("--stdin all", &["[0] x", "[1] x", "[2] x"]),
        ("--stdin none", &[]),
    ] {
        let done = bed
            .rankrun(&format!("{flags} -l -n 3 cat"))
            .stdin("x\n")
            .run();
        done.success().lines(lines.iter().copied());
    }
}

#[test]
fn a_job_in_a_read_loop_leaves_the_loop_its_input() {
    let script = "seq 3 | while read -r line; do rankrun -n 2 true; echo $line; done";
    Testbed::local()
        .sh(script)
        .run()
        .success()
        .prints("1\n2\n3\n");
}

#[test]
fn closed_standard_streams_do_no_harm() {
    let script = "rankrun -n 2 rank init say=lost fence finalize <&- >&- 2>&-";
    Testbed::local().sh(script).run().success();
}

fn output_before_an_abort_arrives(bed: &Testbed, flags: &str) {
    let steps = "init 0:flood-stderr=1500 0:abort=42 hang";
    let done = bed.rankrun(&format!("{flags} -n 2 rank {steps}")).run();
    assert_flood(done.status(42), &done.stderr, 1, 1500, false);
}

#[test]
fn output_just_before_an_abort_is_not_lost() {
    output_before_an_abort_arrives(&Testbed::local(), "");
}

#[test]
fn a_non_blocking_stdout_loses_nothing_and_keeps_its_flags() {
    let bed = Testbed::local();
    for blocking in ["True", "False"] {
        let script = format!(
            "python3 -c \"
import os, subprocess
os.set_blocking(1, {blocking})
subprocess.run('rankrun -n 2 rank flood=20000'.split(), check=True)
assert os.get_blocking(1) == {blocking} and os.get_blocking(0) and os.get_blocking(2)
\" | (sleep .3; cat)"
        );
        let done = bed.sh(&script).stdin("").run();
        assert_flood(done.success(), &done.stdout, 2, 20_000, false);
    }
}

/// Two ranks have 7 GB each to write and nobody reads, while all four use PMI.
fn a_stalled_reader_stalls_only_the_writers(bed: &Testbed, flags: &str) {
    let rank = "rank 0,1:flood=99999999 & exec rank init exchange=1000 touch=exchanged hang";
    let script = format!("exec rankrun {flags} -n 4 sh -c '{rank}' > >(rank await=go)");
    let job = bed.sh(&script).start();
    job.wait_until("PMI has been served", || {
        bed.dir().join("exchanged").exists()
    });

    let is_writer = |p: &Process| p.is("rank") && p.command.contains("flood");
    let mut counters = Vec::new();
    job.wait_until("both writers run", || {
        let writers = job.processes().into_iter().filter(is_writer);
        counters = writers.map(|p| format!("/proc/{}/io", p.pid)).collect();
        // The other ranks' copies have nothing to write, and exit.
        counters.len() == 2
    });
    let (mut last, mut unchanged) = (Vec::new(), 0);
    job.wait_until("the writers are held up", || {
        let now: Vec<_> = counters
            .iter()
            .map(|file| std::fs::read(file).ok())
            .collect();
        unchanged = if now == last { unchanged + 1 } else { 0 };
        last = now;
        unchanged == 20
    });
    for process in job
        .processes()
        .iter()
        .filter(|process| process.is("rankrun"))
    {
        assert!(
            process.peak_memory() < Some(64 << 10),
            "{process:?} holds too much"
        );
    }

    job.signal(Signal::SIGTERM);
    let ranks = |process: &Process| process.is("rank") && !process.command.ends_with("await=go");
    job.wait_until("the ranks have ended", || {
        !job.processes().iter().any(ranks)
    });
    bed.write("go", "");
    job.wait().status(143);
}

#[test]
fn a_stalled_reader_bounds_memory_and_holds_up_neither_pmi_nor_signals() {
    a_stalled_reader_stalls_only_the_writers(&Testbed::local(), "");
}

#[test]
fn a_reader_that_leaves_ends_the_job_quietly() {
    let bed = Testbed::local();
    for ranks in [1, 2] {
        let done = bed.sh(&format!("rankrun -n {ranks} yes | head -n 1")).run();
        done.status(141)
            .prints("y\n")
            .check(done.stderr.is_empty(), "no message");
    }
}

#[test]
fn a_full_disk_is_a_failure_and_not_a_silent_loss() {
    let bed = Testbed::local();
    let done = bed.sh("rankrun -n 2 echo result > /dev/full").run();
    done.check(done.code != 0, "a failure")
        .says_once(["No space left on device"]);
}

fn a_prompt_shows_and_is_answered(bed: &Testbed, flags: &str) {
    let script = r#"[ $PMI_RANK = 0 ] || exit 0; printf "n? "; read n; echo "got $n""#;
    let job = bed
        .rankrun(&format!("{flags} sh -c"))
        .arg(script)
        .terminal()
        .start();
    job.wait_for("n? ", 1).press("5\n").wait_for("got 5\n", 1);
    job.wait().success();
}

#[test]
fn a_prompt_appears_on_a_terminal() {
    for flags in ["-n 1", "-n 2", "-n 2 -l"] {
        a_prompt_shows_and_is_answered(&Testbed::local(), flags);
    }
}

#[test]
fn stdio_does_not_hold_lines_back_from_a_terminal() {
    let bed = Testbed::local();
    let Some(program) = bed.compile(Mpi::Mpich4, "unflushed.c") else {
        return;
    };
    let job = bed
        .rankrun(&format!("-n 2 {program} go"))
        .terminal()
        .start();
    job.wait_for("stdout is a terminal\n", 2);
    bed.write("go", "");
    job.wait().success();

    bed.sh(&format!("rankrun -n 2 {program} > file"))
        .terminal()
        .run()
        .success();
    assert_eq!(bed.read("file"), "stdout is a pipe or file\n".repeat(2));
}

#[test]
fn line_buffer_makes_any_program_write_each_line_at_once() {
    let bed = Testbed::local();
    let Some(program) = bed.compile(Mpi::Mpich4, "unflushed.c") else {
        return;
    };
    let line = "stdout is a terminal\n";
    let piped = bed.rankrun(&format!("--line-buffer -n 2 {program} go"));
    let filed = bed.rankrun(&format!("-outfile-pattern out.%r -n 1 {program} go"));
    let (piped, filed) = (piped.start(), filed.env("PALS_LINE_BUFFER", "1").start());
    piped.wait_for(line, 2);
    filed.wait_until("the line is in the file", || {
        std::fs::read_to_string(bed.dir().join("out.0")).is_ok_and(|text| text == line)
    });
    bed.write("go", "");
    piped.wait().success().prints(&line.repeat(2));
    filed.wait().success();
}

#[test]
fn line_buffer_changes_and_loses_no_byte() {
    let bed = Testbed::local();
    floods_arrive_whole(&bed, "--line-buffer");
    bytes_pass_through_one_rank(&bed, "--line-buffer");
}

#[test]
fn raw_output_does_not_wait_for_the_end_of_a_line() {
    for (option, expected) in [(":raw", "one two\n"), ("rank:raw", "[0] one two\n")] {
        let bed = Testbed::local();
        let ranks = "-n 1 sh -c 'printf \"one \"; rank await=go say=two' : -n 1 true";
        let job = bed.rankrun(&format!("--output {option} {ranks}")).start();
        job.wait_for("one ", 1);
        bed.write("go", "");
        job.wait().success().prints(expected);
    }
}

fn a_resize_reaches_the_ranks(bed: &Testbed, flags: &str) {
    let rank = "exec 3>&1; trap 'stty size <&3; exit' WINCH; stty size <&3; while :; do rank sleep=10; done";
    bed.script("show", rank);
    let resize = "(rank await=resize; stty rows 33 < /dev/tty) &";
    let script = format!("stty rows 24 cols 80; {resize} rankrun {flags} -n 2 show");
    let job = bed.sh(&script).terminal().start();
    job.wait_for("24 80\n", 2);
    bed.write("resize", "");
    job.wait().success().prints("24 80\n24 80\n33 80\n33 80\n");
}

#[test]
fn a_terminals_resize_reaches_the_ranks() {
    a_resize_reaches_the_ranks(&Testbed::local(), "");
}

fn a_background_job_is_not_stopped_by_typing(bed: &Testbed, flags: &str) {
    let script = format!(
        "set -m; sh -c 'rankrun {flags} rank say=up await=go; rankrun {flags} echo done' & wait $!"
    );
    let job = bed.sh(&script).terminal().start();
    job.wait_for("up\n", 1)
        .press("typed\n")
        .wait_for("typed\n", 1);
    bed.write("go", "");
    job.wait_for("done\n", 1);
    job.wait().success();
}

#[test]
fn a_job_in_the_background_is_not_stopped_for_reading_the_terminal() {
    a_background_job_is_not_stopped_by_typing(&Testbed::local(), "-n 1");
}

mod multi_host {
    use super::*;

    #[test]
    fn remote_output_arrives_whole_also_before_an_abort() {
        let Some(bed) = Testbed::hosts(3) else { return };
        floods_arrive_whole(&bed, "-hosts a,b,c --fan-out 1");
        output_before_an_abort_arrives(&bed, "-hosts b,a");
    }

    #[test]
    fn any_bytes_of_any_size_pass_through_a_remote_rank() {
        let Some(bed) = Testbed::hosts(2) else { return };
        bytes_pass_through_one_rank(&bed, "-hosts b");
    }

    #[test]
    fn a_stalled_reader_holds_up_remote_writers_only() {
        let Some(bed) = Testbed::hosts(3) else { return };
        a_stalled_reader_stalls_only_the_writers(&bed, "-hosts b,c -rr --fan-out 1");
    }

    #[test]
    fn a_terminal_serves_a_remote_rank() {
        let Some(bed) = Testbed::hosts(2) else { return };
        a_prompt_shows_and_is_answered(&bed, "-hosts b,a");
        a_resize_reaches_the_ranks(&bed, "-hosts b,a");
        a_background_job_is_not_stopped_by_typing(&bed, "-hosts b");
    }

    #[test]
    fn a_ranks_output_file_is_written_on_its_host() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let job = bed.rankrun("-hosts a,b -outfile-pattern /run/out.%r.%h rank where");
        job.run().success().prints("");
        bed.sh("grep -H . /run/out.*")
            .on("a")
            .run()
            .prints("/run/out.0.a:0 2 a\n");
        bed.sh("grep -H . /run/out.*")
            .on("b")
            .run()
            .prints("/run/out.1.b:1 2 b\n");
    }
}
