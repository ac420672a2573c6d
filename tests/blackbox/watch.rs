//! What rankrun says of a job that is stuck or running: stalls, `--status`, `--stacks`, `--summary`.

use std::fs;
use std::path::PathBuf;

use rankrun_tests::{Finished, Mpi, Running, Signal, Testbed, eventually, require};

const LIBRARIES: [Mpi; 6] = [
    Mpi::Mpich4,
    Mpi::Mpich5,
    Mpi::Mvapich,
    Mpi::Intel,
    Mpi::OpenMpi4,
    Mpi::OpenMpi5,
];

/// Fails unless one line of `text` has all of `words`.
#[track_caller]
pub(crate) fn has_line(text: &str, words: &[&str]) {
    let found = text
        .lines()
        .any(|line| words.iter().all(|word| line.contains(word)));
    assert!(found, "no line has {words:?} in:\n{text}");
}

fn a_stall_names_each_missing_rank_and_the_job_goes_on(
    bed: &Testbed,
    flags: &str,
    last_host: &str,
) {
    bed.script(
        "late",
        "case $PMI_RANK in
            1) rank await=go ;;
            2) until [ -e go ]; do :; done ;;
            3) exec rank init raise=SIGSTOP exchange=16 finalize ;;
         esac
         exec rank init await=all-up exchange=16 finalize",
    );
    let line = format!("{flags} -n 4 --stall-timeout 1 -genvlist KEPT late");
    let job = bed
        .rankrun(&line)
        .env("KEPT", "1")
        .env("LICENCE", "hunter2")
        .unprivileged()
        .start();
    job.wait_until("rank 3 has stopped", || {
        job.processes().iter().any(|p| p.is_stopped())
    });
    bed.write("all-up", "");
    job.wait_for("withheld", 1);
    let report = job.stderr();
    has_line(
        &report,
        &["rank 1 on", "not yet in init, sleeping", "(rank, pid"],
    );
    has_line(&report, &["rank 2 on", "not yet in init, spinning"]);
    has_line(
        &report,
        &[&format!("rank 3 on {last_host}"), "initialized, stopped"],
    );
    has_line(&report, &["withheld", "LICENCE"]);
    assert!(
        ["rank 0", "KEPT", "hunter2"]
            .iter()
            .all(|word| !report.contains(word)),
        "{report}"
    );

    bed.write("go", "");
    job.processes()
        .iter()
        .for_each(|process| process.signal(Signal::SIGCONT));
    job.wait().status(0).says_once(["stalled"]);
}

#[test]
fn a_stall_is_reported_once_on_one_host() {
    a_stall_names_each_missing_rank_and_the_job_goes_on(&Testbed::local(), "", "");
}

#[test]
fn a_rank_that_waits_inside_the_kernel_is_blocked() {
    let bed = Testbed::local();
    // The parent of a vfork waits as one does for a file server, but can still be killed.
    let source = "#include <time.h>\n#include <unistd.h>
        int main(void) { while (clock() < 50000); if (!vfork()) { write(1, \"up\\n\", 3); pause(); } }";
    bed.write("stuck.c", source);
    bed.sh("gcc stuck.c").run().success();
    let job = bed.rankrun("-n 1 ./a.out").start();
    job.wait_for("up", 1).signal(Signal::SIGTERM);
    job.wait()
        .status(143)
        .says_once(["rank 0", "blocked on I/O"]);
}

#[test]
fn a_rank_whose_program_does_not_load_is_named_and_can_be_ended() {
    let bed = Testbed::local();
    bed.script("leased", "exec rank init fence finalize");
    // Whoever opens a file waits for the holder of a write lease on it.
    let hold = r#"$SIG{IO} = "IGNORE"; open F, shift and fcntl F, 1024, 1 or die $!; $| = 1;
        print "held"; select undef, undef, undef, .01 until -e "go""#;
    let holder = bed
        .command("perl")
        .args(["-e", hold, "../bin/leased"])
        .start();
    holder.wait_for("held", 1);
    let job = bed
        .rankrun("--stall-timeout .5 -n 1 rank init fence finalize : -n 1 leased")
        .start();
    job.wait_for("not started yet", 1).signal(Signal::SIGINT);
    has_line(
        &job.wait().status(130).stderr,
        &["rank 1 on", "not started yet"],
    );
    // The kernel would have broken the lease, had the job waited for that.
    bed.sh("timeout 1 cat ../bin/leased").run().status(124);
    bed.write("go", "");
    holder.wait().success();
}

#[test]
fn a_later_fence_is_a_stall_only_if_keys_were_put() {
    let bed = Testbed::local();
    let run = |steps| {
        bed.rankrun(&format!(
            "-n 2 --stall-timeout .5 rank init fence {steps} finalize"
        ))
        .start()
    };
    let job = run("1:await=go exchange=16");
    job.wait_for("rank 1 on", 1);
    bed.write("go", "");
    job.wait().status(0);
    // A busy machine may be slow to bring both to the first fence, so they meet before it.
    let meet = "init 0:touch=0 1:touch=1 await=0 await=1";
    let line = format!("-n 2 --stall-timeout 1 rank {meet} fence 1:sleep=2500 fence finalize");
    bed.rankrun(&line).run().success();
}

#[test]
fn ranks_that_wait_in_mpi_finalize_get_no_word_under_any_library() {
    let bed = Testbed::local();
    let start = |mpi| {
        let program = bed.compile(mpi, "straggler.c")?;
        let line = format!("-n 2 --stall-timeout 2 nice {program} finalize");
        let job = bed.rankrun(&line).mpi(mpi).start();
        job.wait_for("up\n", 2);
        // On a busy machine, start-up itself may take that long.
        let said = job.stderr();
        Some((job, said))
    };
    for (job, said) in LIBRARIES.map(start).into_iter().flatten() {
        let done = job.wait();
        done.status(0)
            .check(done.stderr == said, "no word after start-up");
    }
}

#[test]
fn a_rank_that_is_late_for_mpi_init_is_named_under_any_library() {
    let bed = Testbed::local();
    bed.script(
        "late",
        r#"[ "$PMI_RANK" = 1 ] && rank await=never; exec "$@""#,
    );
    let start = |mpi| {
        let program = bed.compile(mpi, "straggler.c")?;
        let line = format!("-n 2 --stall-timeout 1 late nice {program} finalize");
        let job = bed.rankrun(&line).mpi(mpi).start();
        job.wait_for("stalled", 1).signal(Signal::SIGINT);
        Some(job.wait().stderr)
    };
    for report in LIBRARIES.map(start).into_iter().flatten() {
        has_line(&report, &["rank 1 on", "not yet in init, sleeping"]);
        assert!(!report.contains("rank 0"), "{report}");
    }
}

#[test]
fn a_rank_that_leaves_before_mpi_init_ends_the_job_under_any_library() {
    let bed = Testbed::local();
    for mpi in LIBRARIES {
        let Some(program) = bed.compile(mpi, "straggler.c") else {
            continue;
        };
        let done = bed
            .rankrun(&format!("-n 1 {program} barrier : -n 1 true"))
            .mpi(mpi)
            .run();
        done.status(1).says_once(["rank 1", "MPI_Init"]);
    }
}

#[test]
fn the_time_limit_says_what_the_ranks_were_doing() {
    let bed = Testbed::local();
    let line = "--timeout 3 -genvnone -n 2 rank init 1:hang fence";
    let done = bed.rankrun(line).env("LICENCE", "x").run();
    done.status(124).says_once(["time limit", "LICENCE"]);
    has_line(&done.stderr, &["rank 0 on", "in a fence, sleeping"]);
    has_line(&done.stderr, &["rank 1 on", "initialized, sleeping"]);
}

fn spinning<'bed>(bed: &'bed Testbed, flags: &str) -> Running<'bed> {
    let line = format!("{flags} -n 2 sh -c 'echo up; while :; do :; done'");
    let job = bed.rankrun(&line).unprivileged().start();
    job.wait_for("up", 2);
    job
}

#[test]
fn sigterm_says_what_the_ranks_were_doing_and_sigint_does_not() {
    let bed = Testbed::local();
    let job = spinning(&bed, "");
    job.signal(Signal::SIGTERM);
    job.wait()
        .status(143)
        .says_once(["SIGTERM", "ranks 0-1", "spinning"]);
    let job = spinning(&bed, "");
    job.signal(Signal::SIGINT);
    let done = job.wait();
    done.status(130).check(
        done.stderr == "rankrun: ending the job on SIGINT\n",
        "one line",
    );
}

#[test]
fn ranks_that_a_scheduler_signals_first_are_reported_as_they_were_last_seen() {
    let bed = Testbed::local();
    let job = spinning(&bed, "");
    status(&bed, &job, "--status").success();
    // While the launcher is stopped, the ranks are sure to die before it hears of its own signal.
    job.signal(Signal::SIGSTOP);
    let ranks = || {
        job.processes()
            .into_iter()
            .filter(|p| p.command.starts_with("sh "))
    };
    ranks().for_each(|rank| rank.signal(Signal::SIGTERM));
    job.wait_until("the ranks are gone", || ranks().count() == 0);
    job.signal(Signal::SIGTERM).signal(Signal::SIGCONT);
    job.wait().status(143).says(["ranks 0-1", "spinning"]);
}

#[test]
fn a_first_ctrl_c_that_does_not_end_the_job_says_what_a_second_does() {
    let bed = Testbed::local();
    let line = r#"-n 2 --grace 45 sh -c 'trap "" INT; echo up; exec rank hang'"#;
    let job = bed.rankrun(line).terminal().start();
    job.wait_for("up", 2)
        .press("\x03")
        .wait_for("second Ctrl-C", 1)
        .press("\x03");
    has_line(&job.wait().status(130).stdout, &["SIGINT", "45 s"]);
}

#[test]
fn a_slow_launch_shows_progress_on_a_terminal_and_erases_it() {
    let bed = Testbed::local();
    bed.script("slow-ssh", r#"rank await=go; exec sh -c "${*: -1}""#);
    let line = "-launcher ssh -launcher-exec slow-ssh -hosts localhost,far -n 2 echo ran";
    let (shown, piped) = (
        bed.rankrun(line).terminal().start(),
        bed.rankrun(line).start(),
    );
    shown.wait_for("1 of 2 hosts are up; waiting for far", 2);
    bed.write("go", "");
    let shown = shown.wait();
    shown.status(0).check(
        shown.stdout.ends_with("\x1b[Kran\nran\n"),
        "the line erased",
    );
    let piped = piped.wait();
    piped
        .status(0)
        .check(!piped.stderr.contains("hosts are up"), "no progress line");
}

#[test]
fn the_time_limit_names_a_host_that_has_not_answered() {
    let bed = Testbed::local();
    bed.script("dead-ssh", "exec rank hang");
    let line = "-launcher ssh -launcher-exec dead-ssh -hosts far --timeout 2 true";
    bed.rankrun(line)
        .run()
        .status(124)
        .says(["waiting for far", "time limit"]);
}

/// Other tests' jobs run on this machine too, so it asks for one job.
fn status(bed: &Testbed, job: &Running<'_>, flag: &str) -> Finished {
    bed.rankrun(&format!("{flag} {}", job.process().pid))
        .unprivileged()
        .run()
}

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
fn the_summary_names_the_busiest_and_the_largest_rank() {
    let bed = Testbed::local();
    bed.script(
        "uneven",
        "case $PMI_RANK in
            1) ulimit -St 1; trap exit XCPU; while :; do :; done ;;
            2) dd if=/dev/zero of=/dev/null bs=40M count=1 status=none ;;
         esac; true",
    );
    let done = bed.rankrun("--summary -n 3 sh -c 'uneven; true'").run();
    done.status(0)
        .prints("")
        .says_once(["3 ranks", "wall time"]);
    has_line(&done.stderr, &["CPU time", "(rank 1 on"]);
    has_line(
        &done.stderr,
        &["peak memory", "at most 4", "MiB (rank 2 on"],
    );
    has_line(&done.stderr, &["imbalance    1"]);
}

/// A memory cgroup inside this process's own, so that the limits on the tests still hold.
pub(crate) struct MemoryCap(PathBuf);

impl MemoryCap {
    pub(crate) fn new(mebibytes: u32) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let v1 = own
            .lines()
            .find_map(|line| Some(format!("memory{}", line.split_once(":memory:")?.1)));
        let parent = v1.or_else(|| Some(own.split_once("0::/")?.1.trim().into()));
        let folder = tempfile::Builder::new()
            .prefix("rankrun-test-")
            .tempdir_in(format!("/sys/fs/cgroup/{}", parent.unwrap_or_default()));
        let cap = folder.ok().map(|folder| Self(folder.keep()));
        let cap = cap.filter(|cap| {
            let set = |(file, value): &(&str, &str)| fs::write(cap.0.join(file), value).is_ok();
            let limit = format!("{mebibytes}M");
            let limits = [
                ("memory.max", &*limit),
                ("memory.limit_in_bytes", &limit),
                ("memory.swap.max", "0"),
                ("memory.swappiness", "0"),
            ];
            limits.each_ref().map(set)[..2].contains(&true)
        });
        require(cap.is_some(), "a memory cgroup of its own").and(cap)
    }

    /// A shell command that enters it.
    pub(crate) fn enter(&self) -> String {
        format!("echo $$ >{}/cgroup.procs", self.0.display())
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn the_oom_killer_is_named_and_is_not_blamed_for_a_later_kill() {
    let (Some(cap), bed) = (MemoryCap::new(96), Testbed::local()) else {
        return;
    };
    let run = |line: &str| {
        bed.sh(&format!("{}; exec rankrun {line}", cap.enter()))
            .run()
    };
    for wrapper in ["exec", "command"] {
        bed.script(
            "hog",
            &format!("sleep .5; {wrapper} dd if=/dev/zero of=/dev/null bs=1G count=1; exit"),
        );
        let done = run("--abort-on-failure -n 1 rank hang : -n 1 hog");
        done.status(137)
            .says_once(["rank 1", "OOM killer", "96 MiB"]);
    }
    let done = run("-n 1 rank sleep=1000 raise=SIGKILL");
    done.status(137)
        .check(!done.stderr.contains("OOM"), "no word of memory");
}

#[test]
fn a_failure_names_the_signal_and_the_core_dump_and_no_rank_that_rankrun_ended() {
    let bed = Testbed::local();
    let done = bed
        .sh("ulimit -c hard; rankrun -n 3 rank init fence 1:raise=SIGABRT fence")
        .run();
    let alone = bed.sh("ulimit -c hard; rank raise=SIGABRT; true").run();
    done.status(134)
        .says_once(["rank 1", "SIGABRT"])
        .check(!done.stderr.contains("SIGKILL"), "one cause");
    let dumps = |run: &Finished| run.stderr.contains("core dumped");
    done.check(
        dumps(&done) == dumps(&alone),
        "a core dump named if the shell names one",
    );
}

mod multi_host {
    use super::*;

    #[test]
    fn a_stall_is_reported_once() {
        let Some(bed) = Testbed::hosts(3) else { return };
        a_stall_names_each_missing_rank_and_the_job_goes_on(
            &bed,
            "-hosts a:2,b,c --fan-out 1",
            "c",
        );
    }

    #[test]
    fn status_and_sigterm_name_a_host_that_does_not_answer() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let job = spinning(&bed, "-hosts b,c --link-timeout 600");
        has_line(
            &bed.rankrun("--status")
                .unprivileged()
                .run()
                .success()
                .stdout,
            &["1  ", " c ", "running"],
        );
        let proxies = || {
            bed.processes_on("c")
                .into_iter()
                .filter(|p| p.is("rankrun"))
        };
        proxies().for_each(|proxy| proxy.signal(Signal::SIGSTOP));
        has_line(
            &bed.rankrun("--status")
                .unprivileged()
                .run()
                .success()
                .stdout,
            &["no answer from c"],
        );
        job.signal(Signal::SIGTERM).wait_for("c: no answer", 1);
        proxies().for_each(|proxy| proxy.signal(Signal::SIGCONT));
        job.wait()
            .status(143)
            .says_once(["rank 0 on b", "spinning"]);
    }
}
