//! `MPI_Comm_connect` and `MPI_Comm_accept` between launches: inside a pool, and outside one.

use super::*;
use crate::libraries::{Built, for_libraries};

macro_rules! for_open_mpi {
    ($test:ident) => {
        for_libraries!($test: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    };
}

fn built(hosts: usize, mpi: Mpi) -> Option<Built> {
    Built::new(Testbed::hosts(hosts)?, mpi, "connect.c")
}

/// Runs `script`, in which `$end` is the program, in a pool of `hosts`.
fn in_pool<'a>(built: &'a Built, hosts: &str, script: &str) -> Run<'a> {
    let options = format!("--pool --oversubscribe -hosts {hosts} -- bash --norc -c");
    let run = built.rankrun(&options).arg(script);
    // UCX's address is too long for a port of MPICH's, under any launcher.
    run.env("end", &built.program)
        .env("MPIR_CVAR_CH4_NETMOD", "ofi")
}

/// Runs a server and a client with these flags, and checks that `ranks` ranks meet.
fn meet(built: &Built, hosts: &str, server: &str, client: &str, ranks: u32) {
    let script = format!(
        "rankrun --oversubscribe {server} $end publish accept meet disconnect unpublish &
        rankrun --oversubscribe {client} $end poll connect meet disconnect && wait $!"
    );
    let done = in_pool(built, hosts, &script).run();
    done.success()
        .lines(["server", "client"].map(|end| format!("{end} met {ranks}")));
}

for_libraries!(two_launches_on_one_host_connect: mpich5 Mpich5, mvapich Mvapich, intel Intel,
    openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn two_launches_on_one_host_connect(mpi: Mpi) -> Option<()> {
    meet(&built(1, mpi)?, "localhost:4", "-n 2", "-n 2", 4);
    Some(())
}

for_libraries!(a_name_goes_when_it_is_withdrawn_or_its_launch_is_killed: mpich5 Mpich5,
    openmpi5 OpenMpi5);
fn a_name_goes_when_it_is_withdrawn_or_its_launch_is_killed(mpi: Mpi) -> Option<()> {
    let script = "rankrun -n 1 $end publish touch=1 await=2 unpublish touch=3 await=4 \\
            publish touch=5 await=never &
        rankrun -n 1 $end await=1 probe touch=2 await=3 probe touch=4 await=5 probe
        disown $!; kill -KILL $!
        rankrun -n 2 $end probe";
    let built = built(1, mpi)?;
    let done = in_pool(&built, "a:2", script).run();
    done.status(0)
        .prints("found\nnot found\nfound\nnot found\n");
    Some(())
}

for_open_mpi!(a_launch_ends_if_its_partner_dies_while_they_are_connected);
fn a_launch_ends_if_its_partner_dies_while_they_are_connected(mpi: Mpi) -> Option<()> {
    let script = "rankrun -n 1 $end publish accept touch=connected await=never &
        rankrun -n 1 $end poll connect await=connected crash
        wait $!; echo server $?";
    let built = built(1, mpi)?;
    let done = in_pool(&built, "a:2", script).run();
    done.status(0).prints("server 1\n").says([
        "the connected launch",
        "await=connected crash\" has lost ranks",
    ]);
    Some(())
}

for_open_mpi!(a_launch_outlives_a_partner_that_dies_after_they_have_disconnected);
fn a_launch_outlives_a_partner_that_dies_after_they_have_disconnected(mpi: Mpi) -> Option<()> {
    // The probe's answer follows any news of the death. Open MPI 5 itself may abort afterwards, when
    // it finds a socket reset.
    let script = "rankrun -n 1 $end publish accept disconnect touch=apart await=gone probe &
        rankrun -n 1 $end poll connect disconnect await=apart crash; touch gone; wait";
    let built = built(1, mpi)?;
    let done = in_pool(&built, "a:2", script).run();
    done.prints("found\n").check(
        !done.stderr.contains("connected launch"),
        "no failure for the partner",
    );
    Some(())
}

#[test]
fn an_mpich_launch_is_warned_when_one_that_has_looked_up_its_name_dies() {
    let Some(built) = built(1, Mpi::Mpich5) else {
        return;
    };
    let script = "rankrun -n 1 $end publish accept meet disconnect await=gone probe &
        rankrun -n 1 $end poll connect meet disconnect; rankrun -n 1 $end lookup crash
        touch gone; wait $!";
    let done = in_pool(&built, "a:2", script).run();
    done.status(0)
        .says(["lookup crash\" has failed; if this one is connected"])
        .check(
            done.stderr.matches("has failed").count() == 1,
            "one warning",
        );
}

#[test]
fn a_fault_tolerant_launch_is_told_that_its_partner_has_died() {
    let Some(built) = built(1, Mpi::OpenMpi5) else {
        return;
    };
    let script = "rankrun --with-ft ulfm -n 1 $end publish accept touch=connected survive &
        rankrun -n 1 $end poll connect await=connected crash
        wait $!; echo server $?";
    let done = in_pool(&built, "a:2", script).run();
    done.status(0).prints("an error\nserver 0\n");
}

for_open_mpi!(the_port_of_a_launch_that_has_ended_is_refused);
fn the_port_of_a_launch_that_has_ended_is_refused(mpi: Mpi) -> Option<()> {
    let script = "rankrun -n 1 $end write && rankrun -n 2 $end read connect";
    let built = built(1, mpi)?;
    let done = in_pool(&built, "a:2", script).run();
    done.status(125)
        .says(["MPI_Comm_connect of rank 0", "no running launch"]);
    Some(())
}

for_open_mpi!(a_client_waits_for_a_server_that_is_slow_to_accept);
fn a_client_waits_for_a_server_that_is_slow_to_accept(mpi: Mpi) -> Option<()> {
    // The pause outlasts the time after which a port of no running launch is refused.
    let script = "rankrun -n 1 $end write await=go accept disconnect & server=$!
        rankrun -n 1 $end read touch=calling connect disconnect &
        rank await=calling sleep=3500 touch=go && wait $! && wait $server";
    in_pool(&built(1, mpi)?, "a:2", script).run().success();
    Some(())
}

for_open_mpi!(outside_a_pool_both_ends_fail_and_name_the_pool);
fn outside_a_pool_both_ends_fail_and_name_the_pool(mpi: Mpi) -> Option<()> {
    let built = built(1, mpi)?;
    let script = "rankrun --oversubscribe -n 2 $end write accept &
        rankrun -n 1 $end read connect; echo client $?; wait $!; echo server $?";
    let done = built.bed.sh(script).env("end", &built.program).run();
    done.prints("client 125\nserver 125\n").says([
        "MPI_Comm_connect of rank 0: this launch has not opened the port",
        "MPI_Comm_accept of rank 0: no rank of this launch is left",
        "rankrun --pool",
    ]);
    Some(())
}

#[test]
fn outside_a_pool_ranks_that_keep_waiting_for_a_partner_are_told_of_the_pool() {
    let Some(built) = built(1, Mpi::OpenMpi5) else {
        return;
    };
    let script = "rankrun --oversubscribe -n 2 $end alone publish accept 2>>log & server=$!
        rankrun -n 1 $end poll 2>>log &
        until (($(grep -c -e --pool log) == 2)); do sleep .1; done
        kill $! $server; wait; cat log >&2";
    built.bed.write("log", "");
    let run = built.bed.sh(script);
    run.env("end", &built.program).run().says([
        "rank 0 is still waiting in MPI_Comm_accept",
        "has published the name \"ocean\"",
    ]);
}

for_libraries!(outside_a_pool_a_fatal_lookup_names_the_pool: mpich5 Mpich5, openmpi4 OpenMpi4,
    openmpi5 OpenMpi5);
fn outside_a_pool_a_fatal_lookup_names_the_pool(mpi: Mpi) -> Option<()> {
    let built = built(1, mpi)?;
    let done = built.rankrun("-n 1 @ lookup connect").run();
    done.check(done.code != 0, "a failure")
        .says(["the name \"ocean\"", "rankrun --pool"]);
    Some(())
}

#[test]
fn ranks_survive_a_failure_in_a_pool_and_other_launches_hear_nothing() {
    let Some(built) = built(2, Mpi::OpenMpi5) else {
        return;
    };
    let Some(ulfm) = built.bed.compile(Mpi::OpenMpi5, "ulfm.c") else {
        return;
    };
    let script = format!(
        "rankrun --oversubscribe -host b -n 1 $end touch=up await=done &
        rank await=up; rankrun --oversubscribe --with-ft ulfm -hosts a:2,b:1 {ulfm} kill 1 || exit
        touch done; wait $!"
    );
    let done = in_pool(&built, "a:2,b:2", &script).run();
    done.status(0)
        .lines(["0 is one of 2", "2 is one of 2"])
        .says(["rank 1 on a", "the job goes on"]);
}

mod multi_host {
    use super::*;

    for_libraries!(launches_that_share_one_of_their_hosts_connect: mpich5 Mpich5, mvapich Mvapich,
        intel Intel, openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    fn launches_that_share_one_of_their_hosts_connect(mpi: Mpi) -> Option<()> {
        meet(
            &built(3, mpi)?,
            "a:1,b:2,c:1",
            "-hosts a,b",
            "-hosts c,b",
            4,
        );
        Some(())
    }
}
