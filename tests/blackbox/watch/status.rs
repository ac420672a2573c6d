//! `--status` and `--stacks`, for a job that runs.

use super::*;

#[test]
fn status_shows_each_rank_through_its_wrapper_and_folds_like_ones() {
    let bed = Testbed::local();
    bed.script("wrapper", "rank init say=up 3:hang fence; true");
    let job = bed.rankrun("-n 4 wrapper").unprivileged().start();
    job.wait_for("up", 4);
    eventually("the ranks have settled", || {
        let shown = status(&bed, &job, "--status");
        let rows = shown.success().stdout.lines().skip(2);
        let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
        let pids: Vec<_> = job
            .processes()
            .into_iter()
            .filter(|p| p.is("rank"))
            .map(|p| p.pid.to_string())
            .collect();
        let is_a_rank = |pid: &str| pids.iter().any(|known| known == pid);
        rows.len() == 2
            && rows
                .iter()
                .all(|row| row[2].split(',').all(is_a_rank) && row.ends_with(&["MiB"]))
            && [&rows[0][..1], &rows[0][3..8]].concat()
                == ["0-2", "rank", "sleeping", "in", "a", "fence"]
            && [&rows[1][..1], &rows[1][3..6]].concat() == ["3", "rank", "sleeping", "initialized"]
    });
    job.signal(Signal::SIGINT);
    job.wait().status(130);
}

#[test]
fn status_lists_the_users_own_jobs_and_admits_nobody_else() {
    let Some(bed) = Testbed::hosts(1) else { return };
    bed.rankrun("--status")
        .run()
        .status(0)
        .prints("")
        .says(["no job"]);
    bed.rankrun("--status 1")
        .run()
        .status(1)
        .says(["process 1"]);
    bed.rankrun("--status -n 2 hostname").run().status(2);
    let start = || bed.rankrun("-n 1 rank say=up await=go");
    let jobs = [
        start().start(),
        start().start(),
        start().unprivileged().start(),
    ];
    jobs.iter().for_each(|job| _ = job.wait_for("up", 1));
    let count = |shown: Finished| shown.success().stdout.matches(": rank, up").count();
    assert_eq!(count(bed.rankrun("--status").run()), 2);
    assert_eq!(count(bed.rankrun("--status").unprivileged().run()), 1);

    // Asks each of root's jobs with these bytes, and prints whether it said anything.
    let ask = r#"use Socket; $SIG{PIPE} = "IGNORE"; open my $all, "/proc/net/unix";
        for (grep m{\@rankrun/0/job}, <$all>) {
            socket my $job, AF_UNIX, SOCK_STREAM, 0;
            connect $job, pack_sockaddr_un("\0" . (/@(\S+)/)[0]) or die;
            syswrite $job, $ARGV[0] || "\0";
            print sysread($job, my $said, 1) ? "answered\n" : "closed\n";
        }"#;
    let ask = || bed.command("perl").args(["-e", ask]);
    ask().run().success().prints("answered\nanswered\n");
    ask()
        .unprivileged()
        .run()
        .success()
        .prints("closed\nclosed\n");
    ask().arg("junk").run().success().prints("closed\nclosed\n");
    bed.write("go", "");
    jobs.into_iter().for_each(|job| _ = job.wait().success());
}

fn stacks_show_the_odd_rank_last(bed: &Testbed, path: &str) {
    let Some(program) = bed.compile(Mpi::Mpich4, "straggler.c") else {
        return;
    };
    let path = format!("{}:{path}", bed.bin().display());
    let job = bed
        .rankrun(&format!("-n 3 /usr/bin/nice {program} barrier"))
        .env("PATH", path)
        .unprivileged()
        .start();
    job.wait_for("up", 3);
    eventually("the stacks have forked", || {
        let shown = status(bed, &job, "--stacks");
        let stacks = shown
            .success()
            .stdout
            .split_once("\n\n")
            .unwrap_or_default()
            .1;
        let words = [
            "ranks 0-2",
            "main",
            "ranks 0-1",
            "MPI_Barrier",
            "rank 2",
            "odd_one_out",
        ];
        let places = words.map(|word| stacks.find(word));
        places.iter().all(Option::is_some) && places.is_sorted()
    });
    job.signal(Signal::SIGINT);
    job.wait().status(130);
}

#[test]
fn stacks_come_from_eu_stack() {
    if require(fs::exists("/usr/bin/eu-stack").unwrap(), "eu-stack").is_some() {
        stacks_show_the_odd_rank_last(&Testbed::local(), "/usr/bin");
    }
}

#[test]
fn stacks_come_from_gdb_where_eu_stack_is_missing_and_else_say_what_to_install() {
    let Some(bed) =
        require(fs::exists("/usr/bin/gdb").unwrap(), "gdb").and_then(|()| Testbed::hosts(1))
    else {
        return;
    };
    let job = bed.rankrun("-n 1 rank say=up await=go").start();
    job.wait_for("up", 1);
    let without = |tool| {
        let hide = format!("[ ! -e /usr/bin/{tool} ] || mount --bind /dev/null /usr/bin/{tool}");
        bed.sh(&format!("{hide}; rankrun --stacks"))
            .run()
            .success()
            .stdout
            .clone()
    };
    has_line(&without("eu-stack"), &["main"]);
    has_line(
        &without("gdb"),
        &["no stack of rank 0 on a", "install eu-stack"],
    );
    bed.write("go", "");
    job.wait().success();
}

#[test]
fn status_counts_the_time_for_which_a_job_was_quiet() {
    let bed = Testbed::local();
    let job = bed
        .rankrun("-n 1 rank sleep=3000 touch=late await=go")
        .unprivileged()
        .start();
    job.wait_until("3 s have passed", || bed.dir().join("late").exists());
    let shown = status(&bed, &job, "--status");
    let seconds = shown
        .stdout
        .split(' ')
        .skip_while(|word| *word != "up")
        .nth(1);
    assert!(
        seconds.unwrap().parse::<u32>().unwrap() >= 2,
        "{}",
        shown.stdout
    );
    bed.write("go", "");
    job.wait().success();
}
