//! What a launch in a pool keeps as its own, as it would outside.

use super::*;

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
            rankrun -n 1 {dynamic} multiple 2> /dev/null | grep -c 'met 4'"
        );
        pool(&bed, "-hosts localhost:4", &script)
            .mpi(mpi)
            .run()
            .success()
            .prints("6\n3\n");
    }
}
