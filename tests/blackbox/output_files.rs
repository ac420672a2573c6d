//! Output that goes to files, when those cannot be written or hang.

use std::path::Path;

use rankrun_tests::{Signal, Testbed, require};

#[test]
fn a_fifo_that_nobody_reads_is_refused_as_an_output_file() {
    let bed = Testbed::local();
    bed.sh("mkfifo out out0").run().success();
    for pattern in ["out", "out%r"] {
        let done = bed
            .rankrun(&format!("-outfile-pattern {pattern} -n 1 echo"))
            .run();
        done.status(125).says(["cannot write the output file"]);
    }
}

#[test]
fn a_write_that_hangs_does_not_outlast_a_signal_or_the_time_limit() {
    let bed = Testbed::local();
    let start = |name: &str, flags: &str| {
        let never_read = format!("mkfifo {name}.1; exec 3<>{name}.1");
        // That is more than a FIFO holds, and less than would hold up a rank.
        let ranks = format!("rank flood=2000 1:touch={name}.up 1:hang");
        bed.sh(&format!(
            "{never_read}; exec rankrun {flags} -outfile-pattern {name}.%r -launcher fork -hosts x,y {ranks}"
        ))
        .start()
    };
    let (limited, signalled) = (start("limited", "--timeout 3"), start("signalled", ""));
    signalled.wait_until("all is written", || bed.dir().join("signalled.up").exists());
    signalled.signal(Signal::SIGINT);
    for (job, status) in [(limited, 124), (signalled, 130)] {
        job.wait()
            .status(status)
            .says(["dropped the rest of the output on y"]);
    }
}

#[test]
fn a_file_system_that_hangs_on_open_does_not_outlast_the_time_limit() {
    let has_fuse = require(Path::new("/dev/fuse").exists(), "/dev/fuse");
    let Some(bed) = has_fuse.and_then(|()| Testbed::hosts(1)) else {
        return;
    };
    // Nobody serves this mount, so whatever looks into it waits.
    let mount = "mkdir -p hung; exec 3<>/dev/fuse
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 hung hung || exit";
    for file in ["out", "out.%r"] {
        let job = format!("rankrun --timeout 1 -outfile-pattern hung/{file} -n 2 touch ran");
        bed.command("unshare")
            .args([
                "--mount",
                "bash",
                "--norc",
                "-c",
                &format!("{mount}; {job}"),
            ])
            .run()
            .status(124)
            .says(["time limit"]);
    }
    assert!(!bed.dir().join("ran").exists());
}

#[test]
fn the_time_limit_still_holds_when_only_a_hung_write_is_left() {
    let bed = Testbed::local();
    let start = |status| {
        bed.sh(&format!(
            "mkfifo {status}.0; exec 3<>{status}.0
            rankrun --grace .1 --timeout 4 -outfile-pattern {status}.%r -n 1 rank init flood=2000 finalize exit={status}"
        ))
        .start()
    };
    for (job, status) in [(start(0), 124), (start(3), 3)] {
        job.wait()
            .status(status)
            .says(["dropped the rest of the output"]);
    }
}
