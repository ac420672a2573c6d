//! PBS and Torque, against the stand-in TM library. `tests/pbs` runs against real servers.

use std::fs;

use rankrun_tests::{Hosts, Run, Signal, Testbed, binaries, require};

use super::{
    AFTER_LOSING_B, CHECKPOINTING, COUNTING, SIDE_BY_SIDE, SIDE_BY_SIDE_PRINTS, after_losing_b,
    await_witnesses,
};

const JOB: &str = "7.a";
/// Prints the host, and whether its proxy is a task that TM started.
const HOW: &str = "sh -c 'test ${PBS_TASKNUM:-1} = 1 && hostname || echo $(hostname) by TM'";

/// The hosts from `a` to the last in this nodefile, and at least three. PBS is installed in the folder `pbs`.
pub(super) struct Pbs(pub(super) Testbed);

impl Pbs {
    pub(super) fn job(nodefile: &str) -> Option<Self> {
        let last = nodefile
            .split(' ')
            .filter_map(|name| name.chars().next())
            .fold('c', char::max);
        let bed = Hosts::named('a'..=last).stand_in().start()?;
        let home = bed.dir().join("pbs");
        bed.write(format!("pbs/aux/{JOB}"), nodefile.replace(' ', "\n") + "\n");
        bed.write(
            "pbs.conf",
            format!("PBS_EXEC={0}\nPBS_HOME={0}\n", home.display()),
        );
        fs::create_dir(home.join("lib")).unwrap();
        fs::copy(
            binaries().join("libtm_stand_in.so"),
            home.join("lib/libpbs.so.0"),
        )
        .unwrap();
        Some(Self(bed))
    }

    /// A job script.
    fn sh(&self, script: &str) -> Run<'_> {
        let home = self.0.dir().join("pbs");
        (self.0.sh(script))
            .env("TM_STAND_IN", &home)
            .env("PBS_CONF_FILE", self.0.dir().join("pbs.conf"))
            .env("PBS_NODEFILE", home.join("aux").join(JOB))
            .env("PBS_ENVIRONMENT", "PBS_BATCH")
            .env("PBS_JOBID", JOB)
            .env("PBS_JOBCOOKIE", "0123456789ABCDEF")
            .env("PBS_NODENUM", "0")
            .env("PBS_TASKNUM", "1")
            .env("PBS_MOMPORT", "15003")
    }

    /// A Torque job script, where only the loader knows the library.
    fn torque(&self, script: &str) -> Run<'_> {
        let lib = self.0.dir().join("pbs/lib");
        fs::rename(lib.join("libpbs.so.0"), lib.join("libtorque.so.2")).unwrap();
        self.sh(script)
            .env("PBS_VERSION", "TORQUE-6.1.3")
            .env("LD_LIBRARY_PATH", lib)
    }

    pub(super) fn rankrun(&self, args: &str) -> Run<'_> {
        self.sh(&format!("exec rankrun {args}"))
    }

    /// Installs one of PBS's commands.
    fn install(&self, name: &str, body: &str) {
        let bin = self.0.dir().join("pbs/bin");
        fs::create_dir_all(&bin).unwrap();
        fs::rename(self.0.script(name, body), bin.join(name)).unwrap();
    }
}

#[test]
fn each_other_host_gets_one_spawn_on_its_first_line_with_a_ticket_and_then_an_obit() {
    let Some(pbs) = Pbs::job("a a b b a c") else {
        return;
    };
    let ranks = ["a", "a", "a", "b by TM", "b by TM", "c by TM"];
    pbs.rankrun(&format!("--oversubscribe {HOW}"))
        .run()
        .success()
        .lines(ranks);
    let calls =
        "spawn 2 with RANKRUN_TICKET\nspawn 5 with RANKRUN_TICKET RANKRUN_PADDING\nobit\nobit\n";
    assert_eq!(pbs.0.read("pbs/log"), calls);
    assert_eq!(
        pbs.0.read("pbs/output"),
        "",
        "nothing reaches the job's own output"
    );
}

#[test]
fn a_job_on_the_first_host_alone_does_not_touch_tm() {
    let Some(pbs) = Pbs::job("a a") else { return };
    pbs.rankrun(HOW).run().success().lines(["a", "a"]);
    assert!(!pbs.0.dir().join("pbs/log").exists());
}

#[test]
fn a_host_file_of_unique_names_spreads_ranks_evenly() {
    let Some(pbs) = Pbs::job("b a") else { return };
    let script = "sort $PBS_NODEFILE | uniq > hostfile
        rankrun -n 48 -hostfile hostfile rank init fence where finalize | cut -d' ' -f3 | sort | uniq -c | xargs";
    pbs.sh(script)
        .env("NCPUS", "24")
        .run()
        .status(0)
        .prints("24 a 24 b\n");
}

#[test]
fn a_script_may_point_the_nodefile_variable_at_a_sorted_copy() {
    let Some(pbs) = Pbs::job("a a c c b b") else {
        return;
    };
    let script = "sort -u $PBS_NODEFILE > nodes; PBS_NODEFILE=nodes rankrun -l hostname";
    pbs.sh(script)
        .run()
        .success()
        .lines(["[0] a", "[1] b", "[2] c"]);
}

#[test]
fn the_ticket_reaches_no_rank_argument_or_log_and_the_port_is_closed_once_ranks_run() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let rank = "env | grep -c -e ^RANKRUN_TICKET -e ^RANKRUN_PADDING; ss -Htln | grep -vc -e :22 -e 127.0.0.1; ticket=$(grep -az TICKET= /proc/$PPID/environ | tr -d '\\0')
        ps -eo args > args-$(hostname); echo ${ticket#*=} > ticket-$(hostname)";
    let done = pbs
        .sh("rankrun sh -c \"$RANK\"")
        .env("RANK", rank)
        .env("RANKRUN_LOG", "trace")
        .run();
    done.status(0).lines(["0"; 4]);
    let ticket = pbs.0.read("ticket-b");
    let key = ticket.split('/').next().unwrap();
    assert_eq!(key.len(), 64);
    let [a, b, output] = ["args-a", "args-b", "pbs/output"].map(|file| pbs.0.read(file));
    assert!(![a, b, output, done.stderr].concat().contains(key));
}

#[test]
fn megabytes_cross_the_encrypted_link_in_both_directions() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let script = "cmp <(seq 300000) <(seq 300000 | rankrun -hosts b -n 1 cat)";
    pbs.sh(script).run().success();
}

#[test]
fn a_host_outside_the_job_gets_ssh_while_the_others_get_tm() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let done = pbs.rankrun(&format!("-hosts b,c -ppn 1 {HOW}")).run();
    done.status(0)
        .lines(["b by TM", "c"])
        .says_once(["c", "outside"]);
    let explicit = pbs.rankrun("-launcher pbs -hosts c true").run();
    explicit.status(125).says(["not part of this PBS job"]);
}

#[test]
fn a_signal_to_the_launcher_and_its_proxies_reaches_the_ranks_of_every_host() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    let job = pbs
        .rankrun("sh -c \"$RANK\"")
        .env("RANK", CHECKPOINTING)
        .start();
    job.wait_for("ready", 3);
    let ours = pbs
        .0
        .processes_on("a")
        .into_iter()
        .filter(|process| process.is("rankrun"));
    ours.for_each(|process| process.signal(Signal::SIGTERM));
    job.wait_for("saved on", 3);
    job.wait().status(143);
}

#[test]
fn a_killed_launcher_leaves_nothing_on_any_host() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    let job = pbs.torque("exec rankrun rank say=ready hang").start();
    job.wait_for("ready", 3).signal(Signal::SIGKILL);
    job.wait().status(137);
}

#[test]
fn a_killed_proxy_is_reported_in_the_words_of_its_obit() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let job = pbs.rankrun("rank say=ready hang").start();
    job.wait_for("ready", 2);
    let proxies = pbs
        .0
        .processes_on("b")
        .into_iter()
        .filter(|process| process.is("rankrun"));
    proxies.for_each(|process| process.signal(Signal::SIGKILL));
    job.wait().status(125).says_once(["b", "SIGKILL"]);
}

#[test]
fn launches_side_by_side_keep_their_own_answers_on_torque() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    let run = pbs.torque(SIDE_BY_SIDE).env("HYDRA_LAUNCHER", "pbs");
    run.run().success().lines(SIDE_BY_SIDE_PRINTS);
}

#[test]
fn with_no_mom_one_line_says_so_and_ssh_takes_over() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    pbs.0.write("pbs/no-mom", "");
    let done = pbs.rankrun(HOW).run();
    done.status(0)
        .lines(["a", "b", "c"])
        .says_once(["tm_init", "MoM", "ssh"]);
}

#[test]
fn an_explicit_launcher_never_falls_back() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    pbs.0.write("pbs/no-mom", "");
    let flag = pbs.rankrun("-launcher pbs hostname");
    for run in [
        flag,
        pbs.rankrun("hostname").env("I_MPI_HYDRA_BOOTSTRAP", "pbs"),
    ] {
        run.run()
            .status(125)
            .prints("")
            .says_once(["tm_init", "MoM"]);
    }
    pbs.rankrun("-bootstrap ssh hostname")
        .run()
        .success()
        .lines(["a", "b", "c"]);
}

#[test]
fn without_the_library_ssh_runs_under_pbs_attach_and_a_variable_can_name_the_library() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let elsewhere = pbs.0.dir().join("libsite.so");
    fs::rename(pbs.0.dir().join("pbs/lib/libpbs.so.0"), &elsewhere).unwrap();
    pbs.install(
        "pbs_attach",
        "echo $(hostname) $1 $2 > attached; exec \"${@:3}\"",
    );
    let done = pbs.rankrun(HOW).run();
    done.status(0)
        .lines(["a", "b"])
        .says_once(["libpbs.so.0", "RANKRUN_TM_LIBRARY", "pbs_attach"]);
    assert_eq!(pbs.0.read(pbs.0.home().join("attached")), "b -j 7.a\n");

    let named = pbs.rankrun(HOW).env("RANKRUN_TM_LIBRARY", elsewhere);
    named.run().success().lines(["a", "b by TM"]);
}

#[test]
fn a_dead_mom_is_noticed_although_tm_is_silent() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    pbs.0.write("pbs/dead-c", "");
    pbs.install(
        "pbs_attach",
        "echo 'pbs_attach: tm_attach: system error' >&2; exit 1",
    );
    let explicit = pbs
        .rankrun("-launcher pbs --start-timeout 4 hostname")
        .run();
    explicit
        .status(125)
        .prints("")
        .says_once(["c", "TM", "4 s"]);
    let done = pbs.rankrun(&format!("--start-timeout 12 {HOW}")).run();
    done.status(0)
        .lines(["a", "b by TM", "c"])
        .says_once(["c", "TM", "ssh"]);
}

#[test]
fn a_proxy_that_is_missing_on_a_host_is_named_with_its_path() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let done = pbs
        .rankrun("-launcher pbs -hosts b --proxy /opt/none/rankrun hostname")
        .run();
    done.status(125)
        .says_once(["b", "/opt/none/rankrun is not there"]);
}

#[test]
fn a_proxy_finds_its_parent_when_every_host_has_the_same_bridge_address() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    for host in pbs.0.names() {
        let bridge = "ip link add docker0 type bridge && ip addr add 172.17.0.1/16 dev docker0 && ip link set docker0 up";
        pbs.0.sh(bridge).on(host).run().success();
    }
    pbs.rankrun(HOW)
        .run()
        .success()
        .lines(["a", "b by TM", "c by TM"]);
}

#[test]
fn the_interface_and_the_port_range_are_obeyed() {
    let Some(pbs) = Pbs::job("a b") else { return };
    let peer = "-hosts b sh -c \"ss -Htn | awk '{print \\$5}'\"";
    for variable in ["MPIEXEC_PORT_RANGE", "I_MPI_PORT_RANGE"] {
        let run = pbs
            .rankrun(&format!("-iface eth0 {peer}"))
            .env(variable, "50123:50123");
        run.run()
            .success()
            .prints(&format!("{}:50123\n", pbs.0.address("a")));
    }
    let unreachable = pbs.rankrun(HOW).env("I_MPI_HYDRA_IFACE", "lo").run();
    unreachable.status(0).lines(["a", "b"]).says_once([
        "could not connect back",
        "127.0.0.1",
        "ssh",
    ]);
    for launcher in ["", "-launcher pbs"] {
        pbs.rankrun(&format!("{launcher} -iface ib7 echo ran"))
            .run()
            .status(2)
            .prints("")
            .says_once(["-iface", "ib7", "eth0"]);
    }
    pbs.rankrun("-launcher pbs true")
        .env("HYDRA_IFACE", "ib7")
        .run()
        .status(125)
        .says_once(["ib7", "eth0"]);
    pbs.rankrun("true")
        .env("MPIEXEC_PORT_RANGE", "9:1")
        .run()
        .status(2)
        .says_once(["MPIEXEC_PORT_RANGE"]);
}

#[test]
fn a_signal_to_every_process_of_the_first_host_reaches_each_rank_once() {
    let Some(pbs) = Pbs::job("a b") else { return };
    pbs.0.script("counting", COUNTING);
    let job = pbs.rankrun("counting").start();
    job.wait_for("ready", 2);
    for (signal, name) in [(Signal::SIGUSR1, "USR1"), (Signal::SIGTERM, "TERM")] {
        await_witnesses(&pbs.0, &["a"]);
        // The stand-in's `ssh` and the test's `timeout` are no part of the job.
        let of_job = ["rankrun", "bash", "sleep"];
        let mut processes = pbs.0.processes_on("a");
        processes.retain(|process| of_job.iter().any(|name| process.is(name)));
        processes.iter().for_each(|process| process.signal(signal));
        job.wait_for(&format!("{name} on b"), 1);
    }
    job.signal(Signal::SIGUSR2);
    let once = [
        "ready",
        "ready",
        "USR1 on a",
        "USR1 on b",
        "TERM on a",
        "TERM on b",
    ];
    job.wait().status(143).lines(once);
}

#[test]
fn ending_the_sleep_beside_the_ranks_does_not_cost_them_a_signal() {
    let Some(pbs) = Pbs::job("a b") else { return };
    pbs.0.script("counting", COUNTING);
    let job = pbs.rankrun("counting").start();
    job.wait_for("ready", 2);
    await_witnesses(&pbs.0, &["a"]);
    let mut sleeps = pbs.0.processes_on("a");
    sleeps.retain(|process| process.is("sleep"));
    sleeps
        .iter()
        .for_each(|sleep| sleep.signal(Signal::SIGTERM));
    job.signal(Signal::SIGTERM);
    job.wait_for("TERM on", 2).signal(Signal::SIGUSR2);
    job.wait()
        .status(143)
        .lines(["ready", "ready", "TERM on a", "TERM on b"]);
}

#[test]
fn each_host_has_what_its_mom_set_unless_the_script_changed_it() {
    let Some(pbs) = Pbs::job("a b") else { return };
    pbs.0.write(
        "pbs/environment-b",
        "TMPDIR=/b OMP_NUM_THREADS=2 CUDA_VISIBLE_DEVICES=3 SUBMITTED=yes ONLY_B=b",
    );
    let print = "sh -c 'echo $(hostname) $TMPDIR ${OMP_NUM_THREADS-unset} $CUDA_VISIBLE_DEVICES $SUBMITTED $ONLY_B'";
    let changes = "export TMPDIR=/mine CUDA_VISIBLE_DEVICES=1; unset OMP_NUM_THREADS;";
    for (script, lines) in [
        (
            format!("rankrun {print}"),
            ["a /a 4 0 yes", "b /b 2 3 yes b"],
        ),
        (
            format!("rankrun -genvlist X {print}"),
            ["a /a 4 0", "b /b 2 3 b"],
        ),
        (
            format!("{changes} rankrun {print}"),
            ["a /mine unset 1 yes", "b /mine unset 1 yes b"],
        ),
    ] {
        // With a command after it, bash does not replace itself with rankrun.
        let run = pbs
            .sh(&format!("{script}; exit"))
            .env("TMPDIR", "/a")
            .env("OMP_NUM_THREADS", "4");
        run.env("CUDA_VISIBLE_DEVICES", "0")
            .env("SUBMITTED", "yes")
            .run()
            .success()
            .lines(lines);
    }
}

#[test]
fn a_script_that_exports_the_first_hosts_own_value_sets_it_for_every_host() {
    let Some(pbs) = Pbs::job("a b") else { return };
    pbs.0.write("pbs/environment-b", "OMP_NUM_THREADS=2");
    let body = "export OMP_NUM_THREADS=1 # serial\nrankrun printenv OMP_NUM_THREADS; exit";
    pbs.0.script("job", body);
    let run = pbs.sh("job; exit").env("OMP_NUM_THREADS", "1");
    run.run().success().lines(["1", "1"]);
}

#[test]
fn a_job_runs_under_strace_whose_log_grows_while_it_is_read() {
    let strace = require(fs::exists("/usr/bin/strace").unwrap(), "strace");
    let Some(pbs) = strace.and_then(|()| Pbs::job("a")) else {
        return;
    };
    let script = "strace -f -o \"$PWD/trace\" rankrun hostname; exit";
    pbs.sh(script).run().success().lines(["a"]);
}

#[test]
fn after_falling_back_to_ssh_a_job_takes_no_gpus_that_it_was_not_granted() {
    let Some(pbs) = Pbs::job("a b") else { return };
    pbs.0.write("pbs/no-mom", "");
    let run = pbs.sh("rankrun -hosts b -n 1 --gpus-per-rank 1 echo ran; exit");
    let done = run.env("CUDA_VISIBLE_DEVICES", "2").run();
    done.status(125)
        .prints("")
        .says(["on b", "other jobs'", "-genv CUDA_VISIBLE_DEVICES"]);

    let check = pbs.sh("rankrun --check -hosts b -n 1 --gpus-per-rank 1; exit");
    let done = check.env("CUDA_VISIBLE_DEVICES", "2").run();
    let is_named = done.stdout.contains("other jobs'");
    done.status(1).check(is_named, "the cause");
}

#[test]
fn where_the_library_does_not_load_pbs_tmrsh_starts_the_proxies_with_no_secret_in_its_arguments() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    pbs.0.write("pbs/lib/libpbs.so.0", "not a library");
    let tmrsh = r#"echo "$@" >> calls; stat -c %a "${@: -1}" >> modes
        exec ssh "$1" env -i PBS_TASKNUM=2 "${@:2}" < /dev/null > /dev/null"#;
    pbs.install("pbs_tmrsh", tmrsh);
    pbs.rankrun(HOW)
        .run()
        .success()
        .lines(["a", "b by TM", "c by TM"]);
    assert_eq!(pbs.0.read("modes"), "600\n600\n");
    pbs.sh("grep -cE '[0-9a-f]{64}' calls; ls -A ~")
        .run()
        .prints("0\n");

    pbs.install(
        "pbs_tmrsh",
        "echo 'pbs_tmrsh: tm_init: TM_ESYSTEM' >&2; exit 255",
    );
    let done = pbs.rankrun(HOW).run();
    done.status(0)
        .lines(["a", "b", "c"])
        .says_once(["pbs_tmrsh", "TM_ESYSTEM", "ssh"]);
}

#[test]
fn a_job_restarts_on_a_spare_or_in_a_new_task() {
    let Some(pbs) = Pbs::job("a b c") else { return };
    pbs.sh(&after_losing_b())
        .env("HYDRA_LAUNCHER", "pbs")
        .run()
        .status(0)
        .lines(AFTER_LOSING_B);
}
