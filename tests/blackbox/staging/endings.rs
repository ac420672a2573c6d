//! What cannot be staged, and what is left of the copies after each kind of ending.

use rankrun_tests::{Signal, Testbed, eventually};

use super::{cover, hosts, leftovers, sh};

#[test]
fn a_path_that_cannot_be_staged_gives_one_message_and_starts_no_rank() {
    let bed = Testbed::local();
    let make = "mkdir data closed; : > data/secret; chmod 0 data/secret closed; mkfifo pipe; ln -s loop loop";
    bed.sh(make).run().success();
    for (flags, code, words) in [
        ("--stage absent touch", 125, ["absent", "No such file"]),
        (
            "--stage data touch",
            125,
            ["data/secret", "Permission denied"],
        ),
        ("--stage closed touch", 125, ["closed", "Permission denied"]),
        (
            "--stage pipe touch",
            125,
            ["pipe", "neither a file nor a folder"],
        ),
        ("--stage loop touch", 125, ["loop", "symbolic links"]),
        ("--stage / touch", 125, ["cannot stage", "root folder"]),
        ("--stage-program absent", 127, ["absent", "not found"]),
    ] {
        let launch = bed.rankrun(&format!("-launcher fork -hosts b,c {flags} ran"));
        launch.unprivileged().run().status(code).says_once(words);
        assert!(!bed.dir().join("ran").exists());
    }
}

#[test]
fn a_file_that_changes_before_it_is_sent_starts_no_rank() {
    let Some(bed) = hosts(2) else { return };
    // The login comes between the listing of the files and their transfer.
    bed.script("login", r#"echo other > input; exec ssh "$@""#);
    bed.write("input", "first\n");
    let launch = "rankrun -launcher-exec login -hosts b --stage input touch ran";
    let done = sh(&bed, launch).run();
    done.status(125).says_once(["input", "changed while"]);
    assert!(!bed.dir().join("ran").exists());
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn full_disks_give_one_message_and_start_no_rank() {
    let Some(bed) = hosts(3) else { return };
    bed.write("big", vec![1; 2 << 20]);
    // These fit by their sizes, but each takes a whole page.
    bed.sh("mkdir many; for n in {1..400}; do echo > many/$n; done")
        .run()
        .success();
    let launch = |path| {
        sh(
            &bed,
            &format!("rankrun -hosts a,b,c --stage {path} touch ran"),
        )
    };
    let (big, many) = (launch("big"), launch("many"));
    cover(&bed, bed.home().join("scratch"), "size=1m");
    for (launch, cause) in [(big, "no space for 3 MB"), (many, "No space left")] {
        let done = launch.run();
        let names_both = ["on b,c:", "on c,b:"]
            .iter()
            .any(|on| done.stderr.contains(on));
        done.status(125)
            .says_once([cause, "TMPDIR"])
            .check(names_both, "both hosts");
    }
    assert!(!bed.dir().join("ran").exists());
    bed.sh("ls -A ~/scratch").on("b").run().prints("");
}

#[test]
fn what_ranks_wrote_or_changed_stays_and_one_line_says_where() {
    let bed = Testbed::local();
    for name in ["data/same", "data/changed", "data/deep/same"] {
        bed.write(name, "old\n");
    }
    let launch = "cd data; rankrun -n 2 --stage . --set-cwd-to-session-dir sh -c '
        [ $PMI_RANK = 0 ] || { echo new > changed; echo result > out; echo $RANKRUN_STAGE_DIR; exit 3; }'";
    let done = sh(&bed, launch).run();
    let folder = done.stdout.trim();
    done.status(3).says(["what the ranks wrote", folder]);
    let kept = format!("cd {folder}$PWD/data; grep -r . *; ls");
    bed.sh(&kept)
        .run()
        .prints("changed:new\nout:result\nchanged\nout\n");
    assert_eq!(bed.read("data/changed"), "old\n");
}

#[test]
fn the_copies_are_removed_whichever_process_is_killed() {
    let Some(bed) = hosts(2) else { return };
    bed.write("data/file", "x");
    let start = || {
        let job = sh(&bed, "exec rankrun -hosts b --stage data rank say=up hang").start();
        job.wait_for("up", 1);
        let processes = bed.processes_on("b").into_iter();
        let mut proxies = Vec::from_iter(processes.filter(|process| process.is("rankrun")));
        proxies.sort_by_key(|process| process.pid);
        assert!(proxies.len() == 2 && !leftovers(&bed).is_empty());
        (job, proxies)
    };
    for victim in 0..3 {
        let (job, mut processes) = start();
        processes.push(job.process());
        processes[victim].signal(Signal::SIGKILL);
        job.wait();
        eventually("the copies are gone", || leftovers(&bed).is_empty());
    }

    // If the proxy and its keeper are both killed, the next staging cleans up.
    let (job, proxies) = start();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        proxies.iter().rev().for_each(|proxy| proxy.signal(signal));
    }
    job.wait().status(125);
    sh(&bed, "rankrun -hosts b --stage data true")
        .run()
        .success();
    assert_eq!(leftovers(&bed), [""; 0]);
}
