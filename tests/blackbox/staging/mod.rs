//! `--stage` and its relatives: what arrives on the hosts, and how ranks find it.
//!
//! Test hosts share their files, so a test mounts an empty folder over what a host is to lack.

mod archives;
mod endings;
mod pool;
mod programs;
mod restarts;

use std::fs;
use std::path::Path;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rankrun_tests::{Hosts, Run, Testbed};

/// A bash script whose launches keep their copies in `scratch`, where [`leftovers`] looks.
fn sh<'a>(bed: &'a Testbed, script: &str) -> Run<'a> {
    let scratch = bed.home().join("scratch");
    fs::create_dir_all(&scratch).unwrap();
    bed.sh(script).env("TMPDIR", scratch)
}

/// The files and folders in `scratch`, at any depth.
fn leftovers(bed: &Testbed) -> Vec<String> {
    let mut find = std::process::Command::new("find");
    let found = find
        .arg(bed.home().join("scratch"))
        .args(["-mindepth", "1"]);
    let found = String::from_utf8(found.output().unwrap().stdout).unwrap();
    found.lines().map(String::from).collect()
}

/// Mounts an empty file system with these options over `folder`, on every host but the first.
fn cover(bed: &Testbed, folder: impl AsRef<Path>, options: &str) {
    for host in &bed.names()[1..] {
        let mount = bed.command("mount").on(host);
        let mount = mount.args(["-t", "tmpfs", "-o", options, "none"]);
        mount.arg(folder.as_ref()).run().success();
    }
}

fn hide(bed: &Testbed, folder: impl AsRef<Path>) {
    cover(bed, folder, "size=1m");
}

fn hosts(count: usize) -> Option<Testbed> {
    Hosts::new(count).stand_in().start()
}

/// Counts how often the files of a folder are opened, by any host.
struct Opens(Inotify);

impl Opens {
    fn watch(folder: &Path) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        // Equal events in a row are merged into one, which a close between them prevents.
        let events = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE;
        inotify.add_watch(folder, events).unwrap();
        Self(inotify)
    }

    /// The name in each open since the last call, sorted.
    fn take(&self) -> Vec<String> {
        let events = std::iter::from_fn(|| self.0.read_events().ok()).flatten();
        let opens = events.filter(|event| event.mask == AddWatchFlags::IN_OPEN);
        let mut names = Vec::from_iter(opens.map(|e| e.name.unwrap().into_string().unwrap()));
        names.sort();
        names
    }
}

#[test]
fn a_folder_arrives_with_its_modes_links_and_times_and_is_removed() {
    let Some(bed) = Testbed::hosts(4) else { return };
    let list = "find . -printf '%p %y %m %T@ %l\\n' | sort; cat big 'odd name'* | cksum";
    bed.script("list", list);
    let make = r#"mkdir -p data/{empty,locked}; cd data
        head -c 9000000 /dev/urandom > big; : > none; echo x > $'odd name\xff\n'; echo y > locked/file
        ln -s locked/file near; ln -s /no/such/file dangling
        chmod 751 big; chmod 555 locked; touch -hd 2001-02-03 none near empty; list"#;
    let original = bed.sh(make).run().success().stdout.clone();
    hide(&bed, "data");
    let launch = r#"rankrun -hosts b,c,d --fan-out 1 --stage data -outfile-pattern out.%r sh -c '
        cd $RANKRUN_STAGE_DIR$PWD/data; list; stat -c %a $RANKRUN_STAGE_DIR'"#;
    sh(&bed, launch).run().success();
    for rank in 0..3 {
        let listed = bed.sh(&format!("cat out.{rank}")).run();
        listed.prints(&format!("{original}700\n"));
    }
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn each_file_is_read_once_and_much_data_takes_a_narrow_tree() {
    let Some(bed) = hosts(8) else { return };
    bed.write("data/small", "x");
    bed.write("data/big", vec![7; 17 << 20]);
    let opens = Opens::watch(&bed.dir().join("data"));
    // With the stand-in for ssh, each of a proxy's children is a process called `ssh`.
    let launch = |flags| {
        let script = format!(
            "rankrun -hosts b,c,d,e,f,g,h,a {flags} --stage data sh -c '
            cat $RANKRUN_STAGE_DIR$PWD/data/* | wc -c; [ $PMI_RANK != 7 ] || pgrep -cx ssh'"
        );
        sh(&bed, &script).run()
    };
    for (flags, logins) in [("", 2), ("--fan-out 32", 7)] {
        let sizes = [(17 << 20) + 1; 8].into_iter().chain([logins]);
        launch(flags).success().lines(sizes.map(|n| n.to_string()));
        assert_eq!(opens.take(), ["big", "small"]);
    }
}

#[test]
fn hosts_that_cannot_log_in_to_each_other_get_the_files_from_the_launcher() {
    let Some(bed) = Hosts::new(5).stand_in().only_first_logs_in().start() else {
        return;
    };
    bed.write("big", vec![7; 17 << 20]);
    let launch = "rankrun -hosts b,c,d,e --stage big sh -c 'wc -c < $RANKRUN_STAGE_DIR$PWD/big'";
    sh(&bed, launch).run().success().lines(["17825792"; 4]);
}

#[test]
fn ranks_start_in_the_copy_only_where_the_directory_or_a_staged_input_is_missing() {
    let Some(bed) = hosts(2) else { return };
    bed.write("top/run/input", "new\n");
    bed.write("elsewhere/table", "table\n");
    bed.script(
        "show",
        r#"cat "$@"; [[ $PWD == $RANKRUN_STAGE_DIR/* ]] && echo copy || echo own"#,
    );
    let launch = |flags: &str| {
        let script = format!("cd top/run; rankrun -hosts a,b --prepend-pattern '%h ' {flags}");
        sh(&bed, &script).run()
    };
    let shown = |on_b| ["a new", "a own", "b new", on_b];
    launch("--stage input show input")
        .success()
        .lines(shown("b own"));
    hide(&bed, "top");
    launch("--stage input show input")
        .success()
        .lines(shown("b copy"));
    launch("--check --stage input cat").status(0);
    bed.sh("mkdir top/run; echo older > top/run/input")
        .on("b")
        .run()
        .success();
    launch("--preload-files input show input")
        .success()
        .lines(shown("b copy"));
    launch("--preload-files input,../../elsewhere/table show table")
        .success()
        .lines(["a table", "a copy", "b table", "b copy"]);
    launch("--set-cwd-to-session-dir ls").success().prints("");
    launch("--set-cwd-to-session-dir --preload-files input ls")
        .success()
        .lines(["a input", "b input"]);
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn ranks_do_not_read_a_hosts_own_outdated_version_of_a_staged_folder() {
    let Some(bed) = hosts(2) else { return };
    bed.write("top/run/data/input", "new\n");
    let launch = |path: &str| {
        let show = "cat data/input; echo ${PWD#$RANKRUN_STAGE_DIR} | grep -cx $PWD";
        let script = format!("cd top/run; rankrun -hosts b --stage {path} sh -c '{show}; true'");
        sh(&bed, &script).run()
    };
    launch("data").success().prints("new\n1\n");
    hide(&bed, "top");
    for make in ["mkdir -p top/run/data", "echo older > top/run/data/input"] {
        bed.sh(make).on("b").run().success();
        for path in ["data", ".", "$(dirname $PWD)"] {
            launch(path).success().prints("new\n0\n");
        }
    }
}

#[test]
fn the_launchers_own_log_is_left_out_of_a_staged_folder() {
    let Some(bed) = hosts(2) else { return };
    // The login comes between the listing of the files and their transfer.
    bed.script("login", r#"echo message >> run/log; exec ssh "$@""#);
    bed.write("run/input", "");
    let launch = "rankrun -launcher-exec login -hosts b --stage run sh -c '
        ls $RANKRUN_STAGE_DIR$PWD/run' 2> run/log";
    sh(&bed, launch).run().success().prints("input\n");
}

#[test]
fn a_copy_is_found_under_the_links_that_named_it() {
    let Some(bed) = hosts(2) else { return };
    bed.write("top/v1/file", "x\n");
    let links = "ln -s $PWD/top/v1 top/current; ln -s $PWD/top/current/file top/v1/absolute";
    bed.sh(links).run().success();
    hide(&bed, "top");
    let launch = "rankrun -hosts b --stage top/current sh -c '
        cat $RANKRUN_STAGE_DIR$PWD/top/{current,v1}/absolute'";
    let launch = launch.replace("sh -c", "bash -c");
    sh(&bed, &launch).run().success().prints("x\nx\n");
}

#[test]
fn a_place_that_forbids_programs_is_passed_over() {
    let Some(bed) = hosts(2) else { return };
    let launch = sh(
        &bed,
        "rankrun -hosts b --stage-program printenv RANKRUN_STAGE_DIR",
    );
    cover(&bed, bed.home().join("scratch"), "noexec");
    let done = launch.run();
    done.success().check(
        done.stdout.starts_with("/tmp/rankrun.stage-"),
        "the usual place",
    );
    assert!(!Path::new(done.stdout.trim()).exists());
}

#[test]
fn a_slow_transfer_shows_its_progress_and_a_signal_ends_it() {
    let Some(bed) = Testbed::hosts(2) else { return };
    bed.sh(
        "truncate -s 1G big; tc qdisc add dev eth0 root tbf rate 80mbit burst 128k latency 50ms",
    )
    .run()
    .success();
    let job = sh(&bed, "exec rankrun -hosts b --stage big touch ran");
    let job = job.terminal().start();
    job.wait_for("of 1.0 GiB sent", 1);
    let processes = job.processes().into_iter();
    let peak = processes
        .filter(|p| p.is("rankrun"))
        .filter_map(|p| p.peak_memory());
    assert!(peak.max().unwrap() < 64 << 10);
    job.press("\x03");
    job.wait().status(130);
    assert!(!bed.dir().join("ran").exists());
    assert_eq!(leftovers(&bed), [""; 0]);
}
