//! Grid Engine and LSF, with scripts in place of `qrsh` and `blaunch`, and the variables that
//! choose a launcher.

use rankrun_tests::{Hosts, Testbed};

use super::{AFTER_LOSING_B, after_losing_b};

/// Three hosts, and a `program` that takes `options HOST COMMAND` and logs from where and to where.
/// With `-n` it is as `blaunch`: it passes variables on, and no streams.
pub(super) fn with_starter(program: &str, options: &str) -> Option<Testbed> {
    let bed = Hosts::new(3).stand_in().start()?;
    let body = format!(
        "for option in {options}; do [[ $1 == \"$option\" ]] || exit 64; shift; done
        echo $(hostname) to $1 >> {}/starts; [[ $option == -n ]] || exec ssh \"$@\"
        ssh $1 \"$(export -p | grep RANKRUN_); $2\" < /dev/null > /dev/null",
        bed.dir().display()
    );
    bed.script(program, &body);
    Some(bed)
}

#[track_caller]
fn assert_starts(bed: &Testbed, starts: &[&str]) {
    bed.sh("cat starts; rm starts")
        .run()
        .lines(starts.iter().copied());
}

const PE_HOSTFILE: &str = "a 1 q@a UNDEFINED\nb.test 2 q@b.test UNDEFINED\nc 1 q@c 0,0\n";

#[test]
fn grid_engine_starts_every_other_host_from_the_first_with_qrsh() {
    let Some(bed) = with_starter("qrsh", "-inherit") else {
        return;
    };
    let run = bed
        .rankrun("--fan-out 1 hostname")
        .env("PE_HOSTFILE", bed.write("pe", PE_HOSTFILE));
    run.run().success().lines(["a", "b", "b", "c"]);
    assert_starts(&bed, &["a to b.test", "a to c"]);
}

#[test]
fn qrsh_sees_the_end_of_its_input_when_the_job_is_over() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    // The proxy leaves the stream non-blocking, so cat fails until it meets end-of-file.
    bed.script(
        "qrsh",
        "ssh $2 \"$3\"; until cat &> /dev/null; do :; done; echo $2 >> ended",
    );
    let run = bed.rankrun("true");
    let run = run.env("PE_HOSTFILE", bed.write("pe", PE_HOSTFILE));
    run.run().success();
    bed.sh("cat ended").run().lines(["b.test", "c"]);
}

#[test]
fn a_parallel_environment_that_forbids_qrsh_falls_back_to_ssh_quoting_it() {
    let Some(bed) = Hosts::new(3).stand_in().start() else {
        return;
    };
    bed.script(
        "qrsh",
        "echo 'error: executing task of job 3 failed' >&2; exit 1",
    );
    let run = bed
        .rankrun("hostname")
        .env("PE_HOSTFILE", bed.write("pe", PE_HOSTFILE));
    let done = run.clone().run();
    done.status(0)
        .lines(["a", "b", "b", "c"])
        .says_once(["executing task of job 3 failed", "ssh"]);
    run.env("HYDRA_LAUNCHER", "sge")
        .run()
        .status(125)
        .prints("")
        .says_once(["qrsh"]);
}

#[test]
fn lsf_starts_every_other_host_with_blaunch() {
    let Some(bed) = with_starter("blaunch", "-n") else {
        return;
    };
    let run = bed
        .rankrun("--oversubscribe hostname")
        .env("LSB_JOBID", "3")
        .env("LSB_MCPU_HOSTS", "a 2 b 3 ");
    run.run().success().lines(["a", "a", "b", "b", "b"]);
    assert_starts(&bed, &["a to b"]);
}

#[test]
fn lsf_hosts_keep_a_gpu_list_that_equals_the_first_hosts() {
    let Some(bed) = Hosts::new(2).stand_in().start() else {
        return;
    };
    let task = "$(export -p | grep RANKRUN_); CUDA_VISIBLE_DEVICES=0,1 $3";
    bed.script(
        "blaunch",
        &format!("ssh $2 \"{task}\" < /dev/null > /dev/null"),
    );
    let run = bed
        .sh("rankrun printenv CUDA_VISIBLE_DEVICES; exit")
        .env("LSB_JOBID", "3");
    let run = run
        .env("LSB_MCPU_HOSTS", "a 1 b 1")
        .env("CUDA_VISIBLE_DEVICES", "0,1");
    run.run().success().lines(["0,1", "0,1"]);
}

#[test]
fn outside_an_allocation_a_schedulers_launcher_changes_no_variable_of_the_callers() {
    let Some(bed) = with_starter("qrsh", "-inherit") else {
        return;
    };
    let run = bed
        .rankrun("-launcher sge -hosts b printenv HOME")
        .env("HOME", "/mine");
    run.run().success().prints("/mine\n");
}

#[test]
fn a_step_that_fails_for_a_launch_on_one_host_is_reported() {
    let Some(bed) = Hosts::new(1).stand_in().start() else {
        return;
    };
    bed.script(
        "srun",
        "echo 'srun: error: Memory specification can not be satisfied' >&2; exit 1",
    );
    let run = bed
        .rankrun("echo ran")
        .env("SLURM_CONF", bed.write("conf", "TaskProlog=/x"));
    let run = run
        .env("SLURM_JOB_ID", "3")
        .env("SLURM_JOB_NODELIST", "a")
        .env("SLURM_TASKS_PER_NODE", "1");
    run.run()
        .status(0)
        .prints("ran\n")
        .says_once(["Slurm step", "Memory specification"]);
}

#[test]
fn the_peers_variables_choose_the_launcher_its_program_and_its_arguments() {
    let Some(bed) = with_starter("site-launch", "-q 'two words' -n") else {
        return;
    };
    for [name, program, arguments] in [
        [
            "HYDRA_LAUNCHER",
            "HYDRA_LAUNCHER_EXEC",
            "HYDRA_LAUNCHER_EXTRA_ARGS",
        ],
        [
            "I_MPI_HYDRA_BOOTSTRAP",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
        ],
    ] {
        let run = bed
            .rankrun("-hosts b hostname")
            .env(name, "lsf")
            .env(program, "site-launch");
        run.env(arguments, "-q 'two words'")
            .run()
            .success()
            .prints("b\n");
        assert_starts(&bed, &["a to b"]);
    }
}

#[test]
fn a_flag_sets_aside_the_variables_of_another_launcher() {
    let Some(bed) = Hosts::new(2).stand_in().start() else {
        return;
    };
    let run = bed
        .rankrun("-bootstrap ssh -hosts b hostname")
        .env("I_MPI_HYDRA_BOOTSTRAP", "lsf");
    run.env("I_MPI_HYDRA_BOOTSTRAP_EXEC", "false")
        .run()
        .success()
        .prints("b\n");
}

#[test]
fn open_mpis_agent_is_taken_from_variables_and_gets_no_option_of_ssh() {
    let Some(bed) = with_starter("agent", "-a -b") else {
        return;
    };
    let run = bed
        .rankrun("-hosts b hostname")
        .env("OMPI_MCA_plm_rsh_agent", "agent -a : ssh");
    run.env("OMPI_MCA_plm_rsh_args", "-b")
        .run()
        .success()
        .prints("b\n");
    assert_starts(&bed, &["a to b"]);
}

#[test]
fn srun_gets_the_hosts_of_a_large_job_as_ranges() {
    let bed = Testbed::local();
    bed.script(
        "srun",
        "printf '%s\\n' \"$@\" | grep nodelist > nodelist; exit 1",
    );
    let hosts = "frontier[00001-09408],x,n[8-11],r[1-2]-ib";
    bed.rankrun(&format!("-launcher slurm -hosts {hosts} true"))
        .run()
        .status(125);
    assert_eq!(
        bed.read("nodelist"),
        "--nodelist=frontier[00001-09408],n[8-11],x,r1-ib,r2-ib\n"
    );
}

#[test]
fn a_container_launcher_with_no_hosts_is_refused() {
    let bed = Testbed::local();
    bed.rankrun("-launcher docker -n 1 true")
        .run()
        .status(2)
        .says_once(["-hosts"]);
}

#[test]
fn rsh_gets_none_of_the_options_of_ssh() {
    let Some(bed) = with_starter("rsh", "") else {
        return;
    };
    bed.rankrun("-launcher rsh -hosts b hostname")
        .run()
        .success()
        .prints("b\n");
    assert_starts(&bed, &["a to b"]);
}

#[test]
fn a_job_restarts_under_grid_engine_and_lsf() {
    for (program, option) in [("qrsh", "-inherit"), ("blaunch", "-n")] {
        let Some(bed) = with_starter(program, option) else {
            return;
        };
        let run = bed.sh(&after_losing_b());
        let run = match program {
            "qrsh" => run.env(
                "PE_HOSTFILE",
                bed.write("pe", "a 1 q@a\nb 1 q@b\nc 1 q@c\n"),
            ),
            _ => run
                .env("LSB_JOBID", "3")
                .env("LSB_MCPU_HOSTS", "a 1 b 1 c 1"),
        };
        let done = run.run();
        done.status(0)
            .lines(AFTER_LOSING_B)
            .check(!done.stderr.contains("falling back"), "no ssh");
    }
}
