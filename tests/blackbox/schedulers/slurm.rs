//! A real Slurm on three test hosts, with jobs from a user who is not root.

use std::fs;

use rankrun_tests::{Finished, Hosts, Mpi, Run, Signal, SlurmCluster, Testbed, eventually};

use super::tree::{kill_proxy, links_of};
use super::{
    AFTER_LOSING_B, CHECKPOINTING, COUNTING, SIDE_BY_SIDE, SIDE_BY_SIDE_PRINTS, after_losing_b,
    await_witnesses,
};

/// Hosts whose ssh refuses every login, so that only Slurm can start anything.
fn hosts() -> Option<Testbed> {
    SlurmCluster::require()?;
    let bed = Hosts::new(3).stand_in().start()?;
    bed.write(bed.etc_ssh().join("only-from"), "nowhere");
    Some(bed)
}

struct Slurm<'bed> {
    bed: &'bed Testbed,
    cluster: SlurmCluster<'bed>,
}

impl<'bed> Slurm<'bed> {
    fn start(bed: &'bed Testbed) -> Self {
        let hardware = bed.sh("slurmd -C | head -1 | cut -d' ' -f2-6").run().stdout;
        Self::with(
            bed,
            &format!("TaskPlugin=task/affinity\nNodeName=a,b,c {hardware}"),
        )
    }

    /// Each host claims eight cores and four GPUs, and every task runs `prolog` first.
    fn with_gpus(bed: &'bed Testbed, prolog: &str) -> Self {
        let prolog = bed.script("prolog", prolog);
        // Slurm asks of a GPU only that its device file exists.
        bed.sh("for n in 0 1 2 3; do mknod ~/gpu$n c 1 3; done
            echo Name=gpu File=$HOME/gpu[0-3] Flags=nvidia_gpu_env > ~/gres.conf")
            .run()
            .success();
        let settings = format!(
            "SlurmdParameters=config_overrides
            GresTypes=gpu
            TaskProlog={}
            NodeName=a,b,c CPUs=8 Sockets=2 CoresPerSocket=4 Gres=gpu:4",
            prolog.display()
        );
        Self::with(bed, &settings)
    }

    fn with(bed: &'bed Testbed, settings: &str) -> Self {
        let cluster = SlurmCluster::start(bed, settings);
        Self { bed, cluster }
    }

    fn user(&self, script: &str) -> Run<'_> {
        let run = self.bed.sh(script).unprivileged();
        run.env("SLURM_CONF", &self.cluster.configuration)
    }

    /// Submits a job script, and returns the job's id.
    fn submit(&self, options: &str, script: &str) -> String {
        self.bed.write(
            "job.sh",
            format!(
                "#!/bin/bash\ntrap : TERM USR1 USR2\n({script})\necho $? > status.new; mv status.new status\n"
            ),
        );
        let sbatch =
            format!("rm -f status out err; sbatch --parsable -o out -e err {options} job.sh");
        self.user(&sbatch).run().success().stdout.trim().into()
    }

    fn wait_for_output(&self, text: &str, times: usize) {
        let output = || fs::read_to_string(self.bed.dir().join("out")).unwrap_or_default();
        eventually(text, || output().matches(text).count() >= times);
    }

    /// Waits for the job's end, and for every process of it to go.
    fn outcome(&self) -> Finished {
        eventually("the job ends", || self.bed.dir().join("status").exists());
        eventually("nothing of the job is left", || {
            let mut all = self
                .bed
                .names()
                .into_iter()
                .flat_map(|host| self.bed.processes_on(host));
            !all.any(|process| {
                ["rankrun", "rank", "srun", "slurmstepd"]
                    .iter()
                    .any(|name| process.is(name))
            })
        });
        self.bed.sh("cat out; cat err >&2; exit $(<status)").run()
    }

    fn batch(&self, options: &str, script: &str) -> Finished {
        self.submit(options, script);
        self.outcome()
    }
}

#[test]
fn a_plain_launch_runs_the_jobs_tasks_in_one_step_with_any_mpi() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    let step = "rankrun sh -c 'echo $(hostname) $SLURMD_NODENAME $(xargs -0n1 < /proc/$PPID/environ | grep ^SLURM_STEP_ID=)'";
    let done = slurm.batch("-N3 -n4", step);
    done.success()
        .lines(["a a", "a a", "b b SLURM_STEP_ID=0", "c c SLURM_STEP_ID=0"]);
    for mpi in [Mpi::Mpich4, Mpi::OpenMpi4] {
        let Some(program) = bed.compile_with_mpich4_finalize_stub(mpi, "library.c") else {
            return;
        };
        let done = slurm.batch("-N3", &format!("rankrun {program} | grep -c 'of 3'"));
        done.success().prints("3\n");
    }
}

#[test]
fn the_tasks_of_one_step_form_a_tree_and_a_killed_leaf_is_named_in_sruns_words() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    slurm.submit("-N3", "rankrun --fan-out 1 rank init fence say=ready hang");
    slurm.wait_for_output("ready", 3);
    eventually("c has a link only to b", || links_of(&bed, "c") == "c: b");
    kill_proxy(&bed, "c");
    slurm.outcome().status(125).says(["lost c", "srun"]);
}

#[test]
fn a_heterogeneous_job_has_the_hosts_and_gpus_of_all_its_components() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::with_gpus(&bed, "true");
    let components = "-N1 -n1 -w a : -N2 --ntasks-per-node=2 --gres=gpu:2";
    let script = "show='echo $PMI_RANK $(hostname) $CUDA_VISIBLE_DEVICES'
        rankrun -n 1 sh -c \"$show\" : sh -c \"$show\" && rankrun -host c -n 1 hostname";
    let ranks = ["0 a", "1 b 0,1", "2 b 0,1", "3 c 0,1", "4 c 0,1", "c"];
    slurm.batch(components, script).success().lines(ranks);
}

#[test]
fn a_proxy_sees_all_the_cpus_of_the_job_and_no_others() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    // The script's own count is the job's on the first host, and all hosts are alike.
    let script = "export SRUN_CPUS_PER_TASK=1 SLURM_EXACT=1 SLURM_CPU_BIND=cores SLURM_LABELIO=1
        rankrun -ppn 1 nproc | grep -cx $SLURM_CPUS_ON_NODE";
    for options in ["-N3 --exclusive", "-N3 -n3"] {
        slurm.batch(options, script).success().prints("3\n");
    }
    // An interactive shell is bound to one core, which its ranks need not share.
    bed.script(
        "shell",
        "test $SLURM_PROCID = 0 || exit 0; rankrun -ppn 1 nproc | grep -cx $SLURM_CPUS_ON_NODE",
    );
    let interactive = slurm.user("srun --quiet --pty -N2 --exclusive --cpu-bind=cores shell");
    interactive.terminal().run().success().prints("2\n");
}

#[test]
fn launches_run_side_by_side_and_from_a_host_outside_the_allocation() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    slurm
        .batch("-N3", SIDE_BY_SIDE)
        .success()
        .lines(SIDE_BY_SIDE_PRINTS);
    slurm
        .user("salloc --quiet -N2 -w b,c rankrun hostname")
        .run()
        .success()
        .lines(["b", "c"]);
}

#[test]
fn ranks_get_their_grace_when_the_job_is_cancelled() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    bed.script("checkpointing", CHECKPOINTING);
    for scancel in ["scancel", "scancel --full --signal=TERM"] {
        let job = slurm.submit("-N3", "exec rankrun checkpointing");
        slurm.wait_for_output("ready", 3);
        slurm.user(&format!("{scancel} {job}")).run().success();
        let saved = [
            "ready",
            "ready",
            "ready",
            "saved on a",
            "saved on b",
            "saved on c",
        ];
        slurm.outcome().status(143).lines(saved);
    }
}

#[test]
fn failures_quote_slurm() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    let missing = slurm.batch(
        "-N3",
        "rankrun -launcher slurm -hosts b,c --proxy /opt/none/rankrun true",
    );
    missing
        .status(125)
        .says_once(["/opt/none/rankrun", "No such file or directory"]);

    slurm.submit("-N3", "rankrun rank say=ready hang");
    slurm.wait_for_output("ready", 3);
    let proxies = bed
        .processes_on("b")
        .into_iter()
        .filter(|process| process.is("rankrun"));
    proxies.for_each(|process| process.signal(Signal::SIGKILL));
    slurm.outcome().status(125).says_once(["b", "Killed"]);

    fs::remove_file(bed.etc_ssh().join("only-from")).unwrap();
    let refused = slurm.batch(
        "-N3",
        "HYDRA_BOOTSTRAP=slurm SLURM_JOB_ID=999 rankrun hostname",
    );
    refused
        .status(0)
        .lines(["a", "b", "c"])
        .says_once(["srun", "999", "ssh"]);
}

/// Prints how many ranks of each host see which GPUs.
const GPUS_SEEN: &str =
    "sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES' | sort | uniq -c | xargs -L1";

#[test]
fn each_hosts_ranks_see_all_the_gpus_that_the_job_has_there() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::with_gpus(&bed, "");
    for (options, seen) in [
        (
            "-N2 --ntasks-per-node=4 --gpus-per-task=1",
            ["4 a 0,1,2,3", "4 b 0,1,2,3"],
        ),
        ("-N2 --gpus=8", ["1 a 0,1,2,3", "1 b 0,1,2,3"]),
        ("-N2 -n5 --gpus-per-task=1", ["4 a 0,1,2,3", "1 b 0"]),
        ("-N2 --gres=gpu:2", ["1 a 0,1", "1 b 0,1"]),
    ] {
        let done = slurm.batch(options, &format!("rankrun --oversubscribe {GPUS_SEEN}"));
        done.success().lines(seen);
    }
}

#[test]
fn a_gpu_list_that_the_script_sets_reaches_every_host() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::with_gpus(&bed, "");
    let script = format!("export CUDA_VISIBLE_DEVICES=3,2,1,0; rankrun {GPUS_SEEN}");
    slurm
        .batch("-N2 --gpus=8", &script)
        .success()
        .lines(["1 a 3,2,1,0", "1 b 3,2,1,0"]);

    // After `exec`, no process is left that shows the script's first environment.
    let exec = "export CUDA_VISIBLE_DEVICES=1; exec rankrun sh -c 'echo \\$CUDA_VISIBLE_DEVICES'";
    slurm
        .user(&format!(
            "rm out; sbatch -Q -o out -N2 --gpus=8 --wrap \"{exec}\""
        ))
        .run()
        .success();
    slurm.wait_for_output("\n", 2);
    assert_eq!(bed.read("out"), "1\n1\n");
}

#[test]
fn ranks_get_what_a_task_prolog_sets_for_their_step_and_host_and_keep_the_jobs_counts() {
    let Some(bed) = hosts() else { return };
    let prolog = "echo export HOSTS=$(/bin/hostname); echo export THREADS=$SLURM_CPUS_PER_TASK
        echo export MINE=site; [[ -z $SLURM_STEP_ID ]] || echo export TOKEN=step$SLURM_STEP_ID";
    let slurm = Slurm::with_gpus(&bed, prolog);
    let script = "export MINE=user; rankrun --oversubscribe -ppn 1 \
        sh -c 'echo $(hostname) $HOSTS $TOKEN $THREADS $MINE $SLURM_NTASKS ${RANKRUN_TICKET:-no}'";
    let done = slurm.batch("-N2 --ntasks-per-node=3 -c2", script);
    done.success()
        .lines(["a a step0 2 user 6 no", "b b step0 2 user 6 no"]);
    slurm
        .batch("-N1 -n3 -c2", script)
        .success()
        .prints("a a step0 2 user 3 no\n");

    // The first host's ranks are still the script's descendants.
    let unread = "seq 3 | while read n; do rankrun true; echo $n; done";
    slurm.batch("-N2", unread).success().prints("1\n2\n3\n");
}

#[test]
fn a_signal_from_slurm_reaches_each_rank_once() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    bed.script("counting", COUNTING);
    let job = slurm.submit("-N3", "exec rankrun counting");
    slurm.wait_for_output("ready", 3);
    // Without `--full` the signal goes to the step alone, as it does for `sbatch --signal`.
    for (options, name) in [("--signal=USR1", "USR1"), ("", "TERM")] {
        await_witnesses(&bed, &["a", "b", "c"]);
        slurm
            .user(&format!("scancel {options} {job}"))
            .run()
            .success();
        slurm.wait_for_output(name, 3);
    }
    let mut on_a = bed.processes_on("a").into_iter();
    let launcher = on_a.find(|process| process.command == "rankrun counting");
    launcher.expect("the launcher runs").signal(Signal::SIGUSR2);
    let once = ["a", "b", "c"].map(|host| {
        [
            "ready".into(),
            format!("USR1 on {host}"),
            format!("TERM on {host}"),
        ]
    });
    slurm.outcome().status(143).lines(once.concat());
}

#[test]
fn a_job_restarts_on_a_spare_or_in_a_new_step() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    (slurm.batch("-N3", &after_losing_b()))
        .status(0)
        .lines(AFTER_LOSING_B);
}

#[test]
fn a_hung_job_is_reported_and_restarted_in_its_step() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    let script = "rankrun --restarts 1 --idle-timeout 2 --stacks \
        sh -c '[ $RANKRUN_RESTART_COUNT = 1 ] || exec sleep 600; hostname'";
    (slurm.batch("-N3", script))
        .status(0)
        .lines(["a", "b", "c"])
        .says(["ranks 0-2 on", "the ranks' stacks", "restart 1 of 1"]);
}

#[test]
fn jax_initialises_with_no_arguments_though_a_hosts_ranks_share_a_task() {
    let Some(bed) = hosts() else { return };
    let Some(gather) = crate::torch::program(&bed, "jax") else {
        return;
    };
    let slurm = Slurm::start(&bed);
    // As root, in whose home JAX may be.
    let script = format!("salloc -Q -N3 rankrun --jax -hosts b:2,c:1 --oversubscribe {gather}");
    let run = bed
        .sh(&script)
        .env("SLURM_CONF", &slurm.cluster.configuration);
    let run = crate::torch::cpu_only(run).run();
    for line in [
        "0 of 3 on b: total 6",
        "1 of 3 on b: total 6",
        "2 of 3 on c: total 6",
    ] {
        run.status(0).check(run.stdout.contains(line), line);
    }
}

#[test]
fn a_batch_job_has_a_pane_that_its_user_can_type_in() {
    let Some(bed) = crate::terminals::require_programs(&["tmux"]).and_then(|()| hosts()) else {
        return;
    };
    let slurm = Slurm::start(&bed);
    bed.script("ask", "read -r word < /dev/tty; echo $word on $(hostname)");
    let launch = "TMUX_TMPDIR=$PWD rankrun --tmux 2 -ppn 1 -n 2 true : -n 1 ask";
    slurm.submit("-N3", launch);
    let tmux = |words: &str| {
        slurm
            .user(&format!("tmux -S tmux-*/rankrun-* {words}"))
            .run()
    };
    eventually("the pane is ready", || {
        tmux("display -p '#T'").stdout == "rank 2 on c\n"
    });
    tmux("send-keys typed Enter").success();
    let done = slurm.outcome();
    done.status(0)
        .says_once(["run this on a"])
        .prints("[2] typed\n[2] typed on c\n");
}

#[test]
fn a_launcher_that_a_debugger_has_stopped_keeps_its_encrypted_links() {
    let Some(bed) = hosts() else { return };
    let slurm = Slurm::start(&bed);
    let commands = "-ex starti -ex 'set MPIR_being_debugged = 1' -ex 'break MPIR_Breakpoint' \
        -ex continue -ex 'shell sleep 5' -ex continue -ex 'quit $_exitcode'";
    let launch = "rankrun --link-timeout 3 rank init fence finalize";
    let script = format!("gdb -q -nx -batch {commands} --args {launch}");
    let job = slurm.batch("-N 3", &script);
    let has_stopped = job.stdout.contains("in MPIR_Breakpoint");
    job.status(0).check(has_stopped, "gdb stops the launcher");
}
