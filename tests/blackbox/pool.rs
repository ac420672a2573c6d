//! `rankrun --pool`: a script's launches share one tree of proxies, and its slots.
//!
//! With `-launcher fork`, this machine stands for every host, and `%h` in a label tells which.

use rankrun_tests::{Mpi, Process, Run, Running, Signal, Testbed, require};

/// `launch` is `rankrun`, with each line labelled by its host. `hold NAME ARGS` leaves a launch in
/// the background, and returns once it has its slots; it keeps them until `free NAME`.
const PRELUDE: &str = r#"
launch() { rankrun --prepend-pattern '%h ' "$@"; }
hold() {
    launch "${@:2}" rank say="$1" touch="$1.up" await="$1.go" &
    rank await="$1.up"
}
free() { touch "$1.go"; }
"#;

fn pool<'a>(bed: &'a Testbed, options: &str, script: &str) -> Run<'a> {
    let script = format!("{PRELUDE}{script}");
    bed.rankrun(&format!("--pool {options} -- bash --norc -c"))
        .arg(script)
}

fn forked<'a>(bed: &'a Testbed, hosts: &str, script: &str) -> Run<'a> {
    pool(bed, &format!("-launcher fork -hosts {hosts}"), script)
}

fn named(running: &Running, command: &str) -> Vec<Process> {
    let processes = running.processes().into_iter();
    processes
        .filter(|process| process.command == command)
        .collect()
}

#[test]
fn the_script_gets_its_arguments_and_streams_and_gives_its_status() {
    let bed = Testbed::local();
    bed.script("job", r#"echo "$@"; cat; exit 7"#);
    bed.rankrun("--pool -- job -l : x")
        .stdin("input\n")
        .run()
        .status(7)
        .prints("-l : x\ninput\n");
    pool(&bed, "", "kill -USR1 $$").run().status(128 + 10);
    bed.rankrun("--pool ./missing")
        .run()
        .status(127)
        .says_once(["./missing"]);
    bed.write("plain", "true");
    bed.rankrun("--pool ./plain")
        .run()
        .status(126)
        .says_once(["./plain"]);
}

#[test]
fn a_flag_is_obeyed_or_refused_or_said_to_have_no_effect() {
    let bed = Testbed::local();
    bed.rankrun("--pool")
        .run()
        .status(2)
        .says_once(["one script"]);
    bed.rankrun("--pool -l true")
        .run()
        .status(2)
        .says_once(["--label"]);
    forked(&bed, "a", "rankrun -launcher fork true")
        .run()
        .success();
    forked(&bed, "a", "rankrun -launcher ssh true")
        .run()
        .status(0)
        .says_once(["--launcher", "no effect"]);
}

#[test]
fn a_launch_has_its_own_environment_directory_limits_streams_and_status() {
    let bed = Testbed::local();
    let script = r#"
        mkdir there; cd there; umask 027; ulimit -Sn 99; unset GONE
        for host in localhost b; do
            echo in | X=own rankrun -host $host sh -c \
                'echo $X ${GONE-unset} ${PWD##*/} $(umask) $(ulimit -n) $(cat); echo err >&2; exit 3' 2> err
            echo $? $(head -1 err)
        done"#;
    let each = "own unset there 0027 99 in\n3 err\n";
    forked(&bed, "localhost,b", script)
        .env("GONE", "1")
        .run()
        .success()
        .prints(&each.repeat(2));
}

#[test]
fn taskset_and_nice_around_a_launch_reach_its_ranks_on_this_host_only() {
    let script = r#"
        cpus='grep -Po (?<=Cpus_allowed_list:\s).* /proc/self/status'
        all=$($cpus); last=${all##*[-,]}; usual=$(nice)
        for host in localhost b; do
            taskset -c $last rankrun -host $host $cpus | sed "s/^$last$/last/; s/^$all$/all/"
        done
        nice -n 3 rankrun -host localhost sh -c 'until [ $(nice) != $0 ]; do :; done; echo $(($(nice) - $0))' $usual
        nice -n 3 rankrun -host b sh -c 'echo $(($(nice) - $0))' $usual"#;
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    if require(cpus > 1, "two CPUs").is_some() {
        forked(&Testbed::local(), "localhost,b", script)
            .run()
            .success()
            .prints("last\nall\n3\n0\n");
    }
}

#[test]
fn a_descriptor_that_an_argument_names_is_the_launchs() {
    let script = "rankrun -n 1 cat <(echo one) /dev/fd/0 <<< two
        rankrun -n 1 dd status=none if=<(echo three) of=/dev/fd/5 5> file; cat file";
    pool(&Testbed::local(), "", script)
        .run()
        .success()
        .prints("one\ntwo\nthree\n");
}

#[test]
fn a_launch_leaves_unread_what_its_rank_does_not_read() {
    let script = "seq 3 | while read n; do rankrun -n 1 echo $n; done";
    pool(&Testbed::local(), "", script)
        .run()
        .success()
        .prints("1\n2\n3\n");
}

#[test]
fn a_launch_starts_no_process_of_its_own() {
    let bed = Testbed::local();
    let running = pool(&bed, "", "rankrun -n 1 rank say=up await=go; true").start();
    running.wait_for("up", 1);
    let launch = &named(&running, "rankrun -n 1 rank say=up await=go")[..];
    assert!(
        matches!(launch, [launch] if running.processes().iter().all(|p| p.parent != launch.pid))
    );
    bed.write("go", "");
    running.wait().success();
}

#[test]
fn launches_in_the_background_fill_the_slots_and_never_share_one() {
    let bed = Testbed::local();
    // A rank takes one of its proxy's two locks, and the first four wait for each other.
    let member = r#"
        for lock in $PPID-1 $PPID-2 none; do mkdir $lock 2> /dev/null && break; done
        echo >> started; (($(wc -l < started) < 4)) || touch full
        rank await=full sleep=5; rmdir $lock; echo ${lock/*-[12]/fine}"#;
    bed.script("member", member);
    let script = "for i in 1 2; do rankrun -n 2 member & done; rank await=full
        for i in {1..24}; do rankrun -n $((i % 3 + 1)) member & done; wait";
    forked(&bed, "a:2,b:2", script)
        .run()
        .success()
        .lines(["fine"; 52]);
}

#[test]
fn a_launch_is_placed_as_outside_or_else_on_the_free_slots() {
    let bed = Testbed::local();
    bed.write("nodes", "a\na\nb\nb\nc\nc\n");
    let placed =
        |script: &str| forked(&bed, "a:2,b:2,c:2", &format!("rm -f *.up *.go\n{script}")).run();
    placed("launch echo")
        .success()
        .lines(["a ", "a ", "b ", "b ", "c ", "c "]);
    placed("launch -n 3 -rr echo")
        .success()
        .lines(["a ", "b ", "c "]);
    placed("launch -n 4 -hosts b,c echo")
        .success()
        .lines(["b ", "b ", "c ", "c "]);
    for choice in ["", "-f nodes", "-ppn 2", "-hosts a:2,b:2"] {
        let script = format!("hold x -n 1; launch -n 2 {choice} echo; free x; wait");
        placed(&script).success().lines(["a x", "b ", "b "]);
    }
    placed("hold x -n 3; launch -n 1 echo 1 : -n 2 echo 2; free x; wait")
        .success()
        .lines(["a x", "a x", "b x", "b 1", "c 2", "c 2"]);
}

#[test]
fn the_allocation_is_the_pool_unless_a_launch_has_another() {
    let bed = Testbed::local();
    let nodes = bed.write("nodes", "a.test\nb.test\nc.test\n");
    bed.write("other", "c.test\n");
    pool(
        &bed,
        "-launcher fork --exclude a",
        "launch echo 1; PBS_NODEFILE=other launch echo 2",
    )
    .env("PBS_NODEFILE", nodes)
    .run()
    .success()
    .lines(["b.test 1", "c.test 1", "c.test 2"]);
}

#[test]
fn short_and_full_names_mean_the_same_proxy() {
    let script = "for host in a a.test A b.test b; do rankrun -host $host sh -c 'echo $PPID'; done | uniq -c | awk '{print $1}'";
    forked(&Testbed::local(), "a.test,b", script)
        .run()
        .success()
        .prints("3\n2\n");
}

#[test]
fn a_launch_that_waits_long_says_so_and_its_time_limit_has_not_begun() {
    let bed = Testbed::local();
    let running = forked(&bed, "a", "hold x; launch --timeout 8 echo late; wait").start();
    running.wait_for("still waiting", 1);
    assert_eq!(running.stdout(), "a x\n");
    bed.write("x.go", "");
    running
        .wait()
        .status(0)
        .prints("a x\na late\n")
        .says_once(["1 rank", "--oversubscribe"]);
}

#[test]
fn of_many_launches_that_wait_long_only_one_says_so() {
    let bed = Testbed::local();
    // The job outside the pool lasts until all three have waited for more than 10 s.
    let script = r#"hold x
        for i in 1 2 3; do launch --events $i.json echo late & done
        rank await=1.json await=2.json await=3.json
        RANKRUN_POOL= rankrun --timeout 11 -n 1 rank hang 2> /dev/null; free x; wait"#;
    forked(&bed, "a", script)
        .run()
        .status(0)
        .lines(["a x", "a late", "a late", "a late"])
        .says_once(["still waiting"]);
}

#[test]
fn some_launches_start_at_once_in_a_full_pool() {
    let bed = Testbed::local();
    let script =
        "hold x; rankrun -n 3 echo large; rankrun -n 1 --oversubscribe echo over; free x; wait
        rankrun -n 2 rankrun -n 1 echo inner";
    forked(&bed, "a:2", script).run().success().lines([
        "a x", "a x", "large", "large", "large", "over", "inner", "inner",
    ]);
}

#[test]
fn a_pool_that_a_rank_started_still_shares_out_its_slots() {
    let script = format!("{PRELUDE}hold x -n 1; launch -n 1 echo y; free x; wait");
    let bed = Testbed::local();
    let run = bed.rankrun("-n 1 rankrun --pool -launcher fork -hosts a,b bash --norc -c");
    run.arg(script).run().success().lines(["a x", "b y"]);
}

#[test]
fn each_rank_gets_the_cores_of_its_slot() {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let Some(()) = require(cpus > 1, "two CPUs") else {
        return;
    };
    let bed = Testbed::local();
    let script = r#"
        for i in 1 2; do rankrun -n 1 sh -c "grep Cpus_allowed: /proc/self/status; exec rank touch=$i await=1 await=2" & done; wait
        grep Cpus_allowed: /proc/self/status"#;
    let done = pool(&bed, "-ppn 2", script).run();
    let digits = |line: &str| {
        line["Cpus_allowed:".len()..]
            .chars()
            .filter_map(|c| c.to_digit(16))
            .collect::<Vec<_>>()
    };
    let masks: Vec<_> = done.success().stdout.lines().map(digits).collect();
    let splits = (0..masks[2].len())
        .all(|at| masks[0][at] & masks[1][at] == 0 && masks[0][at] | masks[1][at] == masks[2][at]);
    done.check(splits, "two masks that split the pool's");
}

#[test]
fn launches_that_ask_for_gpus_get_different_ones_and_wait_for_them() {
    let bed = Testbed::local();
    crate::pinning::write_gpu_machine(&bed, "1002");
    let script = r#"
        mkdir -p dev/dri sys/bus/pci/devices/0000:0{1:00.0/drm/renderD131,2:00.0/drm/renderD132}
        touch dev/dri/renderD13{1,2}
        on() { rankrun --gpus-per-rank 1 -n $1 sh -c 'echo $ROCR_VISIBLE_DEVICES; exec rank "$@"' - "${@:2}"; }
        on 1 touch=x await=y & on 1 touch=y await=x & wait
        for i in 1 2 3; do on 2 & done; wait"#;
    forked(&bed, "a:8", script)
        .env("HWLOC_COMPONENTS", "xml,stop")
        .env("HWLOC_XMLFILE", bed.dir().join("gpus.xml"))
        .env("HWLOC_FSROOT", bed.dir())
        .run()
        .success()
        .lines(["0", "1"].repeat(4));
}

#[test]
fn a_launch_laid_out_by_sockets_takes_whole_hosts() {
    let script = "hold x -n 1; launch -n 1 -npersocket 1 echo y; free x; wait";
    forked(&Testbed::local(), "a:2,b:2", script)
        .run()
        .success()
        .lines(["a x", "b y"]);
}

#[test]
fn slots_that_share_cores_are_told_of_once() {
    let bed = Testbed::local();
    let script = "taskset -c $(grep -Po 'Cpus_allowed_list:\\s*\\K\\d+' /proc/self/status) \
        rankrun --pool -hosts localhost:4 sh -c 'rankrun -n 2 true; rankrun -n 3 true'";
    let Some(()) = require(
        std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1),
        "two CPUs",
    ) else {
        return;
    };
    bed.sh(script).run().status(0).says_once(["4 ranks"]);
}

#[test]
fn a_failed_or_killed_launch_spares_the_others_and_frees_its_slots() {
    let script = r#"
        hold x -n 1
        rankrun -n 2 rank init 1:exit=3 fence 2> /dev/null; echo $?
        rankrun -n 2 sh -c 'setsid sleep 600 & echo $! > daemon$PMI_RANK; exec rank touch=$PMI_RANK hang' &
        rank await=0 await=1; { kill -9 $!; wait $!; } 2> /dev/null
        rankrun -n 2 sh -c '! kill -0 $(cat daemon$PMI_RANK) 2> /dev/null && echo clean'
        free x; wait"#;
    forked(&Testbed::local(), "a:3", script)
        .run()
        .success()
        .prints("a x\n3\nclean\nclean\n");
}

#[test]
fn a_signal_to_one_launch_reaches_only_its_ranks() {
    let script = r#"
        hold x -n 1
        rankrun -n 1 bash -c 'trap "echo usr1; touch got" USR1; trap "echo term; exit" TERM; touch up; while :; do sleep .01 & wait $!; done' 2> /dev/null &
        rank await=up; kill -USR1 $!; rank await=got; kill $!; wait $!; echo $?
        free x; wait"#;
    forked(&Testbed::local(), "a:2", script)
        .run()
        .success()
        .prints("a x\nusr1\nterm\n143\n");
}

#[test]
fn a_signal_to_the_pool_reaches_the_ranks_and_the_script_which_may_still_launch() {
    let bed = Testbed::local();
    let script = r#"
        trap 'rankrun -n 1 echo cleaned; exit 9' TERM
        rankrun -n 1 bash -c 'trap "echo saved; exit" TERM; echo up; while :; do sleep .01 & wait $!; done'"#;
    let running = pool(&bed, "", script).start();
    running.wait_for("up", 1).signal(Signal::SIGTERM);
    running.wait().status(9).prints("up\nsaved\ncleaned\n");
}

#[test]
fn a_script_that_ignores_the_signal_is_killed_after_the_grace_period() {
    let bed = Testbed::local();
    let running = pool(&bed, "--grace 0.1", "trap '' TERM; rank say=up hang").start();
    running.wait_for("up", 1).signal(Signal::SIGTERM);
    running.wait().status(143);
}

#[test]
fn ctrl_c_ends_launches_in_the_background_and_those_yet_to_come() {
    let bed = Testbed::local();
    let script =
        "rankrun -n 1 rank say=up hang & for i in 1 2 3; do rankrun -n 1 rank say=up hang; done";
    let running = forked(&bed, "a:2", script).terminal().start();
    running.wait_for("up\n", 2).press("\x03");
    let done = running.wait();
    done.check(
        done.code != 0 && done.stdout.matches("up\n").count() == 2,
        "no further launch",
    );
}

#[test]
fn the_script_and_its_ranks_read_the_terminal() {
    let bed = Testbed::local();
    let script = r#"read x; echo "got $x"; rankrun -n 1 sh -c 'echo ready; read y; echo "got $y"'"#;
    let running = pool(&bed, "", script).terminal().start();
    running
        .press("one\n")
        .wait_for("got one\nready", 1)
        .press("two\n")
        .wait_for("got two", 1);
    running.wait().success();
}

#[test]
fn a_stopped_pool_stops_its_ranks_and_resumes_them() {
    let bed = Testbed::local();
    let running = forked(&bed, "a,b", "rankrun rank say=up await=go").start();
    running.wait_for("up", 2).signal(Signal::SIGTSTP);
    let ranks = named(&running, "rank say=up await=go");
    let all = || ranks.iter().cloned().chain([running.process()]);
    running.wait_until("all have stopped", || {
        all().filter(Process::is_stopped).count() == 3
    });
    bed.write("go", "");
    running.signal(Signal::SIGCONT);
    running.wait().success();
}

const UNRULY: &str = "setsid sleep 600 & (trap '' TERM; sleep 600) &
    rankrun sh -c 'setsid sleep 600 & exec rank touch=$PMI_RANK say=up hang' &
    rank await=0 await=1";

#[test]
fn nothing_outlives_the_script() {
    let bed = Testbed::local();
    forked(&bed, "localhost,b", UNRULY)
        .run()
        .status(0)
        .says(["1 launch", "killed", "sleep"]);
    pool(&bed, "", "rankrun -n 1 setsid -f sleep 600")
        .run()
        .success();
}

#[test]
fn a_launch_that_comes_after_the_script_has_ended_is_turned_away() {
    let bed = Testbed::local();
    let script = "(while kill -0 $$ 2> /dev/null; do :; done; exec rankrun -n 1 rank hang) &";
    let done = pool(&bed, "", script).run();
    done.status(0).check(
        !done.stderr.contains("outside the pool"),
        "no launch outside",
    );
}

#[test]
fn a_filter_on_the_scripts_output_gets_to_finish() {
    let bed = Testbed::local();
    pool(
        &bed,
        "",
        "exec > >(sort > sorted); echo b; rankrun -n 1 echo a",
    )
    .run()
    .success();
    assert_eq!(bed.read("sorted"), "a\nb\n");
}

#[test]
fn nothing_outlives_a_killed_pool_or_keeper() {
    for kills_keeper in [false, true] {
        let bed = Testbed::local();
        let running = forked(&bed, "localhost,b", &format!("{UNRULY}; wait")).start();
        running.wait_for("up", 2);
        let (pool, all) = (running.process(), running.processes());
        let runs_script = |p: &&Process| {
            all.iter()
                .any(|child| child.parent == p.pid && child.is("bash"))
        };
        let keeper = all
            .iter()
            .filter(|p| p.parent == pool.pid)
            .find(runs_script)
            .expect("a keeper");
        if kills_keeper { keeper } else { &pool }.signal(Signal::SIGKILL);
        running.wait().status(if kills_keeper { 125 } else { 137 });
    }
}

#[test]
fn another_user_cannot_use_the_pool() {
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let script = "setpriv --reuid 65534 --regid 65534 --clear-groups rankrun -n 1 id -u";
    pool(&Testbed::local(), "", script)
        .run()
        .status(0)
        .prints("65534\n")
        .says_once(["another user"]);
}

#[test]
fn the_pool_hangs_up_on_another_user_and_on_junk() {
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let bed = Testbed::local();
    bed.script(
        "knock",
        r#"exec perl -MSocket -e '$SIG{PIPE} = "IGNORE"; socket(S, AF_UNIX, SOCK_STREAM, 0);
            connect(S, pack_sockaddr_un("\0$ENV{RANKRUN_POOL}")) or die; syswrite(S, "junk");
            local $/; print length(<S> // ""), "\n"'"#,
    );
    let script =
        "setpriv --reuid 65534 --regid 65534 --clear-groups knock; knock; rankrun -n 1 echo fine";
    // The owner gets the four bytes of the pool's version, and a stranger nothing.
    pool(&bed, "", script)
        .run()
        .success()
        .prints("0\n4\nfine\n");
}

#[test]
fn a_launch_that_cannot_find_its_pool_says_so_and_runs() {
    let bed = Testbed::local();
    let run = bed.rankrun("-n 1 echo fine");
    run.clone()
        .env("RANKRUN_POOL", "gone")
        .run()
        .status(0)
        .prints("fine\n")
        .says_once(["RANKRUN_POOL"]);
    run.env("RANKRUN_POOL", "").run().success().prints("fine\n");
}

#[test]
fn a_dry_run_plans_for_the_pools_hosts() {
    let plan = forked(
        &Testbed::local(),
        "a:1,b:2",
        "rankrun --dry-run --json true",
    )
    .run()
    .success()
    .json();
    let hosts = plan["ranks"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|rank| rank["host"].as_str());
    assert!(hosts.eq(["a", "b", "b"].map(Some)), "{plan}");
}

#[test]
fn mpi_programs_of_both_families_run_side_by_side_and_spawn() {
    let bed = Testbed::local();
    for mpi in [Mpi::Mpich5, Mpi::OpenMpi4] {
        let (Some(hello), Some(dynamic)) =
            (bed.compile(mpi, "hello.c"), bed.compile(mpi, "dynamic.c"))
        else {
            return;
        };
        let script = format!(
            "for i in 1 2 3; do rankrun -n 2 {hello} & done | grep -c 'add up to 1'
            rankrun -n 1 {dynamic} multiple | grep -c 'met 4'"
        );
        pool(&bed, "-hosts localhost:4", &script)
            .mpi(mpi)
            .run()
            .success()
            .prints("6\n3\n");
    }
}

mod multi_host {
    use super::*;

    #[test]
    fn launches_need_no_further_login() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let keys = bed.etc_ssh().join("authorized_keys");
        let script = format!(
            ": > {}; rankrun hostname; rankrun -host c.test hostname",
            keys.display()
        );
        pool(&bed, "-hosts a,b,c", &script)
            .run()
            .success()
            .lines(["a", "b", "c", "c"]);
    }

    #[test]
    fn a_host_that_cannot_be_reached_is_skipped_or_keeps_the_script_from_starting() {
        let Some(bed) = Testbed::hosts(2) else { return };
        pool(
            &bed,
            "-hosts a,b,nowhere --skip-bad-hosts",
            "rankrun hostname",
        )
        .run()
        .status(0)
        .lines(["a", "b"])
        .says_once(["nowhere"]);
        pool(&bed, "-hosts a,b,nowhere", "echo started")
            .run()
            .status(125)
            .prints("")
            .says_once(["nowhere"]);
    }

    #[test]
    fn a_lost_host_fails_only_the_jobs_on_it_and_comes_back_when_named() {
        let Some(bed) = Testbed::hosts(3) else { return };
        let script = "hold x -host c; spared=$!; hold y -host b; wait $!; echo lost $?
            free x; wait $spared; echo spared $?
            launch echo left; launch -host b echo back; launch echo all";
        let running = pool(&bed, "-hosts a,b,c", script).start();
        running
            .wait_for("b y", 1)
            .wait_until("the rank is up", || bed.dir().join("y.up").exists());
        let proxy = bed
            .processes_on("b")
            .into_iter()
            .find(|process| process.is("rankrun"));
        proxy.expect("a proxy").signal(Signal::SIGKILL);
        running
            .wait()
            .status(0)
            .lines([
                "c x", "b y", "lost 125", "spared 0", "a left", "c left", "b back", "a all",
                "b all", "c all",
            ])
            .says(["lost b", "without b"]);
    }

    #[test]
    fn a_stopped_launch_does_not_switch_off_the_watch_on_the_links() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let script = "rankrun -host b rank say=up hang; echo lost $?";
        let running = pool(&bed, "-hosts a,b --link-timeout 3", script).start();
        running.wait_for("up", 1);
        let launch = named(&running, "rankrun -host b rank say=up hang").remove(0);
        launch.signal(Signal::SIGTSTP);
        running.wait_until("the launch has stopped", || launch.is_stopped());
        bed.cut_off("b");
        let is_ours = |process: &Process| process.is("rank") || process.is("rankrun");
        running.wait_until("b has given up", || {
            !bed.processes_on("b").iter().any(is_ours)
        });
        // Its sshd would wait for the network for minutes.
        bed.processes_on("b")
            .iter()
            .for_each(|process| process.signal(Signal::SIGKILL));
        launch.signal(Signal::SIGCONT);
        running.wait().status(0).prints("up\nlost 125\n");
    }
}
