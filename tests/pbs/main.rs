//! Submits jobs to a real OpenPBS, PBS Professional or Torque with three hosts or more.
//! `docs/schedulers.md` says how to run it. It needs no privilege.

mod job;

use job::{Job, setting};

/// Prints how many ranks ran on each host, least first.
const COUNT: &str = "sort | uniq -c | awk '{print $1}' | sort -n | xargs";

/// An MPI program, or else a PMI client, after which each rank prints its host.
fn program() -> String {
    let program = setting("PROGRAM").unwrap_or("rank init fence finalize".into());
    format!("sh -c '{program} >/dev/null && hostname'")
}

#[test]
fn a_plain_launch_runs_a_rank_for_each_line_in_tasks_that_pbs_started() {
    let script = "mpirun sh -c 'echo $PBS_JOBID $PBS_TASKNUM' | sort -u | grep -c \"^$PBS_JOBID .\"
        test $(mpirun hostname | wc -l) = $(wc -l < $PBS_NODEFILE)";
    assert_eq!(Job::submit(3, 2, script).succeed(), "3\n");
}

#[test]
fn with_a_fan_out_of_one_the_hosts_form_a_chain() {
    let script = format!(
        "mpirun --fan-out 1 -ppn 2 {} | {COUNT}
        links='ss -Htnp state established | grep -v -e 127.0.0.1 -e \"fd=[12])\" | grep -c \"pid=$PPID,\"; rank init fence finalize'
        mpirun --fan-out 1 -ppn 1 sh -c \"$links\" | sort | xargs",
        program()
    );
    // Apart from the streams that PBS gives a task, the proxy of the first host has no TCP link,
    // and that of the second has two.
    assert_eq!(Job::submit(3, 2, &script).succeed(), "2 2 2\n0 1 2\n");
}

#[test]
fn an_intel_mpi_script_with_a_host_file_of_unique_names_runs_unchanged() {
    let cores: u32 = setting("CORES").map_or(24, |cores| cores.parse().expect("a number"));
    for (hosts, each) in [(2, cores), (3, cores / 2)] {
        let script = format!(
            "cat $PBS_NODEFILE | sort | uniq > hostfile
            mpirun -n {} -hostfile hostfile {} | {COUNT}",
            hosts * each,
            program()
        );
        let counts = vec![each.to_string(); hosts as usize].join(" ");
        assert_eq!(Job::submit(hosts, cores, &script).succeed(), counts + "\n");
    }
}

#[test]
fn a_hydra_line_with_a_rank_map_and_a_filtered_environment_runs_unchanged() {
    let script = format!(
        "export I_MPI_PIN_PROCESSOR_LIST=all:map=scatter I_MPI_FABRICS=shm:ofi
        mpiexec.hydra -print-rank-map -l -rr -np 24 -genvlist I_MPI_PIN_PROCESSOR_LIST,I_MPI_FABRICS {} |
            sed -n 's/^\\[[0-9]*\\] //p' | {COUNT}",
        program()
    );
    assert_eq!(Job::submit(2, 12, &script).succeed(), "12 12\n");
}

#[test]
fn launches_side_by_side_and_in_a_row_each_get_their_own_status() {
    let script = "for n in 1 2 3 4 5 6; do
            for turn in 1 2 3 4 5 6 7 8; do
                mpirun -launcher pbs -ppn 1 rank init fence finalize 2:exit=$n 2>>said; echo $?
            done &
        done | sort | uniq -c | xargs";
    assert_eq!(
        Job::submit(3, 1, script).succeed(),
        "8 1 8 2 8 3 8 4 8 5 8 6\n"
    );
}

#[test]
fn without_the_tm_library_pbs_tmrsh_takes_over_or_else_ssh_with_one_line() {
    let script = "RANKRUN_TM_LIBRARY=/none/libtm.so mpirun -ppn 1 hostname 2>said | sort -u | wc -l
        if which pbs_tmrsh > /dev/null; then test ! -s said; else grep -q '/none/libtm.so.*ssh' said; fi";
    assert_eq!(Job::submit(3, 1, script).succeed(), "3\n");
}

#[test]
fn qdel_reaches_the_ranks_of_every_host_and_leaves_none() {
    let ranks = "trap \"touch signalled-$PMI_RANK\" TERM; touch ready-$PMI_RANK; while :; do date +%s%N >> alive; sleep 0.1; done";
    let job = Job::submit(3, 1, &format!("trap : TERM; mpirun -ppn 1 sh -c '{ranks}'"));
    job.wait_for_files(["ready-0", "ready-1", "ready-2"]);
    job.delete();
    job.wait_for_files(["signalled-0", "signalled-1", "signalled-2"]);
    job.wait_until_still("alive");
}

#[test]
fn on_qdel_a_rank_that_would_die_of_a_second_signal_completes_its_checkpoint() {
    let ranks = "trap \"trap - TERM; sleep 2; touch saved-$PMI_RANK; exit\" TERM
        touch ready-$PMI_RANK; while :; do sleep 0.1; done";
    let job = Job::submit(
        2,
        1,
        &format!("trap : TERM; mpirun -ppn 1 bash -c '{ranks}'"),
    );
    job.wait_for_files(["ready-0", "ready-1"]);
    job.delete();
    job.wait_for_files(["saved-0", "saved-1"]);
}

#[test]
fn each_host_has_the_variables_of_its_own_tasks_until_the_script_changes_them() {
    let script = "print='echo $TMPDIR $OMP_NUM_THREADS'
        mpirun -ppn 1 sh -c \"$print > ours-\\$(hostname)\"
        pbsdsh -- /bin/sh -c \"$print > $PWD/theirs-\\$(hostname)\"
        for file in ours-*; do cmp $file theirs-${file#ours-}; done
        TMPDIR=/tmp OMP_NUM_THREADS=7 mpirun -ppn 1 sh -c \"$print\"";
    assert_eq!(Job::submit(2, 2, script).succeed(), "/tmp 7\n/tmp 7\n");
}

/// `RANKRUN_PBS_KILL_MOM` and `RANKRUN_PBS_START_MOM` are commands that take a host's name.
#[test]
#[ignore = "kills a MoM; run it alone, on a cluster that is yours"]
fn a_killed_mom_neither_hangs_a_launch_nor_ends_a_running_one() {
    let [kill, start] = ["KILL_MOM", "START_MOM"].map(|name| setting(name).expect("a command"));
    let script = format!(
        "victim=$(tail -1 $PBS_NODEFILE)
        mpirun -ppn 1 rank init fence 0:touch=running await=killed fence finalize & running=$!
        until test -e running; do sleep 0.1; done
        {kill} $victim; touch killed; wait $running; echo running $?
        mpirun -launcher pbs --start-timeout 10 -ppn 1 true 2>said; echo explicit $? $(grep -c \"$victim.*TM\" said)
        mpirun -ppn 1 true 2>said; echo plain $? $(grep -c \"$victim.*ssh\" said)
        {start} $victim"
    );
    assert_eq!(
        Job::submit(3, 1, &script).succeed(),
        "running 0\nexplicit 125 1\nplain 0 1\n"
    );
}
