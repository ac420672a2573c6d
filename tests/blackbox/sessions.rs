//! What MPI sessions need: collectives over part of a world, process sets, queries, events and
//! time-outs.

use rankrun_tests::{Mpi, Testbed};

use crate::libraries::{Built, for_libraries};

/// Puts `c` below `b`, and `b` below `a`'s launcher.
const CHAIN: &str = "--fan-out 1 -hosts a,b,c";

fn calls(hosts: usize, mpi: Mpi) -> Option<Built> {
    Built::new(Testbed::hosts(hosts)?, mpi, "pmix_calls.c")
}

#[test]
fn some_ranks_make_a_communicator_without_the_others() {
    let Some(built) =
        Testbed::hosts(3).and_then(|bed| Built::new(bed, Mpi::OpenMpi5, "sessions.c"))
    else {
        return;
    };
    let run = built
        .rankrun(&format!("{CHAIN} -n 1 --pset air @ : -n 3 --pset sea @"))
        .run();
    run.success().lines(["1 has the sum 4", "3 has the sum 4"]);
}

for_libraries!(a_host_whose_ranks_have_left_serves_their_keys_and_holds_up_no_fence:
    openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn a_host_whose_ranks_have_left_serves_their_keys_and_holds_up_no_fence(mpi: Mpi) -> Option<()> {
    let built = calls(3, mpi)?;
    let run = built.rankrun(&format!("{CHAIN} --events log @ early"));
    let (run, log) = (run.start(), built.bed.dir().join("log"));
    run.wait_until("rank 0 has exited", || {
        std::fs::read_to_string(&log).is_ok_and(|events| events.contains("\"exited\""))
    });
    built.bed.write("go", "");
    run.wait().success().lines(["1 got 7", "2 got 7"]);
    Some(())
}

/// A PMI 1.2 client: it puts a key, meets the ranks `$1`, and prints their values. Others exit.
const MEET: &str = r#"
    ask() { echo "cmd=$1" >&$PMI_FD; read -r reply <&$PMI_FD; }
    [[ ,$1, = *,$PMI_RANK,* && $PMI_RANK != "$2" ]] || exit 0
    ask "init pmi_version=1 pmi_subversion=1"
    ask "put key=k$PMI_RANK value=v$PMI_RANK"
    ask "barrier_in group=$1:7"
    line=$reply
    for rank in ${1//,/ }; do ask "get key=k$rank"; line+=" ${reply##*=}"; done
    ask finalize
    echo "$line""#;

#[test]
fn a_group_barrier_exchanges_its_members_keys_without_the_other_ranks() {
    let Some(bed) = Testbed::hosts(3) else { return };
    bed.script("meet", MEET);
    let run = bed
        .rankrun(&format!("{CHAIN} -ppn 2 -n 6 meet 0,4,5"))
        .run();
    run.success()
        .lines(["cmd=barrier_out tag=7 rc=0 v0 v4 v5"; 3]);
}

#[test]
fn a_rank_that_exits_while_others_wait_for_it_in_a_group_barrier_ends_the_job() {
    let Some(bed) = Testbed::hosts(3) else { return };
    bed.script("meet", MEET);
    let run = bed.rankrun(&format!("{CHAIN} -n 3 meet 0,1,2 2")).run();
    run.status(1)
        .says(["rank 2 on c", "without calling MPI_Init"]);
}

#[test]
fn a_name_that_pmix_cannot_list_is_refused() {
    let run = Testbed::local().rankrun("-n 1 --pset a,b true").run();
    run.status(2).says_once(["\"a,b\"", "process set"]);
}

for_libraries!(part_of_a_world_exchanges_keys: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn part_of_a_world_exchanges_keys(mpi: Mpi) -> Option<()> {
    let built = calls(3, mpi)?;
    let run = built.rankrun(&format!("{CHAIN} -ppn 2 -n 6 @ fence")).run();
    run.success()
        .lines([1, 3, 5].map(|rank| format!("{rank} has the sum 27")));
    Some(())
}

for_libraries!(a_collective_times_out_and_the_next_completes: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn a_collective_times_out_and_the_next_completes(mpi: Mpi) -> Option<()> {
    let built = calls(3, mpi)?;
    // libpmix 4.2 crashes when its own timer for a group fires.
    let (group, expected) = match mpi {
        Mpi::OpenMpi4 => ("", "world -24\n"),
        _ => ("group", "world -24\ngroup -24\n"),
    };
    let run = built
        .rankrun(&format!("{CHAIN} -n 3 @ timeout {group}"))
        .run();
    run.success().prints(expected);
    Some(())
}

for_libraries!(an_event_reaches_each_rank_of_every_host_once: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn an_event_reaches_each_rank_of_every_host_once(mpi: Mpi) -> Option<()> {
    let built = calls(3, mpi)?;
    let run = built.rankrun(&format!("{CHAIN} -ppn 2 -n 5 @ event")).run();
    run.success()
        .lines((1..5).map(|rank| format!("{rank} heard hello from 0")));
    Some(())
}

for_libraries!(queries_find_process_sets_and_namespaces: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn queries_find_process_sets_and_namespaces(mpi: Mpi) -> Option<()> {
    let args = "-hosts a:2,b:2 -n 1 --pset sea @ query : -n 1 --pset air @ query : -n 2 --pset sea @ query";
    calls(2, mpi)?.rankrun(args).run().success().lines([
        "pmix.qry.psetnum 2",
        "pmix.qry.psets air,sea",
        "pmix.qry.pmems 0 2 3",
        "pmix.qry.pmems missing",
        "pmix.qry.ns own",
    ]);
    Some(())
}

#[test]
fn a_rank_finds_the_hosts_of_a_world_that_it_is_not_connected_to() {
    let Some(built) = calls(1, Mpi::OpenMpi5) else {
        return;
    };
    built
        .rankrun("-n 1 @ resolve")
        .run()
        .success()
        .prints("the child is on a\n");
}
