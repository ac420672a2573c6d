//! The MPIR interface, with gdb as the parallel debugger.
//!
//! gdb runs in batch mode on the launcher. Where a tool would wait for its user, it waits for a file.

use rankrun_tests::{Mpi, Process, Run, Running, Testbed, require};

/// Prints the table through its types, as `entry RANK HOST EXECUTABLE PID`.
const PRINT_TABLE: &str = r#"
set $rank = 0
while $rank < MPIR_proctable_size
  set $entry = MPIR_proctable[$rank]
  printf "entry %d %s %s %d\n", $rank, $entry.host_name, $entry.executable_name, $entry.pid
  set $rank = $rank + 1
end
"#;
const LAUNCH: &str = "starti\nset MPIR_being_debugged = 1\nbreak MPIR_Breakpoint\ncontinue\n";
const AWAIT_GO: &str = "shell echo paused; until [ -e go ]; do sleep .02; done\n";
const FINISH: &str = "continue\nquit $_exitcode\n";

/// gdb with these commands. `target` is `-p PID`, or `--args` and a command line.
pub(crate) fn gdb<'a>(bed: &'a Testbed, commands: &[&str], target: &str) -> Option<Run<'a>> {
    require(std::path::Path::new("/usr/bin/gdb").exists(), "gdb")?;
    let script = format!("{:x}.gdb", commands.concat().len());
    bed.write(&script, commands.concat());
    let options = "-q -nx -batch -iex 'set debuginfod enabled off' -iex 'set auto-solib-add off'";
    Some(bed.sh(&format!("exec gdb {options} -x {script} {target}")))
}

/// The host, executable and pid of each rank.
fn table(output: &str) -> Vec<(String, String, u32)> {
    let entry = |line: &str| {
        let [_, host, executable, pid] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}");
        };
        (host.into(), executable.into(), pid.parse().expect("a pid"))
    };
    let lines = output.lines();
    Vec::from_iter(lines.filter_map(|l| l.strip_prefix("entry ")).map(entry))
}

/// Waits for the process that sends heartbeats while the launcher is stopped.
pub(crate) fn await_standby(job: &Running<'_>) {
    job.wait_until("the standby runs", || {
        job.processes().iter().any(Process::is_standby)
    });
}

#[test]
fn a_launched_rank_is_held_at_its_first_instruction_until_the_launcher_continues() {
    let bed = Testbed::local();
    let commands = [
        LAUNCH,
        PRINT_TABLE,
        "print MPIR_debug_state\n",
        AWAIT_GO,
        FINISH,
    ];
    let Some(tool) = gdb(&bed, &commands, "--args rankrun -n 3 touch ran : -n 1 true") else {
        return;
    };
    let tool = tool.start();
    tool.wait_for("paused", 1).wait_for("$1 = 1\n", 1);
    let ranks = table(&tool.stdout());
    let programs = ranks.iter().map(|(_, path, _)| path.as_str());
    let (touch, last) = ("/usr/bin/touch", "/usr/bin/true");
    assert_eq!(Vec::from_iter(programs), [touch, touch, touch, last]);
    for (_, _, pid) in &ranks {
        assert!(Process::find(*pid).expect("a rank").is_stopped());
    }

    // `AT_BASE` is where the loader lies, and its ELF header has the entry point at offset 24.
    let auxv = std::fs::read(format!("/proc/{}/auxv", ranks[0].2)).unwrap();
    let word = |bytes: &[u8]| u64::from_ne_bytes(bytes[..8].try_into().unwrap());
    let base = word(&auxv.chunks(16).find(|pair| word(pair) == 7).unwrap()[8..]);
    let offset = format!("print (long) $pc - ({base} + *(long *) ({base} + 24))\n");
    let rank = gdb(&bed, &[&offset], &format!("-p {}", ranks[0].2)).unwrap();
    let rank = rank.run();
    rank.check(rank.stdout.contains("$1 = 0\n"), "it is at the entry point");

    assert!(!bed.dir().join("ran").exists());
    bed.write("go", "");
    tool.wait().status(0);
    assert!(bed.dir().join("ran").exists());
}

#[test]
fn a_tool_breaks_in_a_remote_rank_of_an_mpi_program_and_the_job_completes() {
    for mpi in [Mpi::Mpich5, Mpi::OpenMpi5] {
        let Some(bed) = Testbed::hosts(2) else { return };
        let Some(program) = bed.compile(mpi, "placement.c") else {
            continue;
        };
        let target = format!("--args rankrun -hosts a,b -n 2 {program}");
        let Some(tool) = gdb(&bed, &[LAUNCH, PRINT_TABLE, AWAIT_GO, FINISH], &target) else {
            return;
        };
        let tool = tool.start();
        let ranks = table(&tool.wait_for("paused", 1).stdout());
        let path = bed.dir().join(&program[2..]).display().to_string();
        let places = ranks.iter().map(|(host, path, _)| (&**host, &**path));
        assert_eq!(Vec::from_iter(places), [("a", &*path), ("b", &*path)]);

        let commands = [
            "handle SIGSTOP nostop nopass\nhandle SIGCONT nostop\nbreak main\n",
            "shell touch go\ncontinue\ndetach\n",
        ];
        let server = gdb(&bed, &commands, &format!("-p {}", ranks[1].2)).unwrap();
        let server = server.on("b").run();
        server.check(server.stdout.contains(" in main ()"), "it stops in main");
        let job = tool.wait();
        let has_run = ["0 2 a ", "1 2 b "].map(|line| job.stdout.contains(line));
        job.status(0).check(has_run == [true; 2], "both ranks ran");
    }
}

#[test]
fn a_launcher_at_the_breakpoint_loses_no_host_and_no_timeout_fires() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let limits = "--link-timeout 3 --idle-timeout 3 --timeout 6";
    let target = format!("--args rankrun {limits} --fan-out 1 -hosts b,c rank init fence finalize");
    if let Some(tool) = gdb(&bed, &[LAUNCH, "shell sleep 7\n", FINISH], &target) {
        tool.run().status(0);
    }
}

#[test]
fn a_tool_attaches_to_a_running_job_and_may_leave_its_launcher_stopped() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let rank = bed.script(
        "waiter",
        "echo $HOSTNAME $$; until [ -e go ]; do sleep .02; done",
    );
    let job = bed.sh("echo $$ >pid; exec rankrun --link-timeout 3 -hosts b,a waiter");
    let job = job.start();
    await_standby(job.wait_for("\n", 2));
    let commands = [PRINT_TABLE, "shell sleep 5\ndetach\n"];
    let Some(tool) = gdb(&bed, &commands, "-p $(cat pid)") else {
        return;
    };
    let ranks = table(&tool.run().status(0).stdout);
    assert_eq!(ranks[0].0, "b");
    assert!(ranks.iter().all(|(_, path, _)| rank.to_str() == Some(path)));
    bed.write("go", "");
    let lines = ranks.iter().map(|(host, _, pid)| format!("{host} {pid}"));
    job.wait().success().lines(lines);
}

#[test]
fn a_rank_in_a_debugger_pauses_the_idle_timeout() {
    let bed = Testbed::local();
    let script = "echo $$ >pid; until [ -e go ]; do echo .; sleep .05; done";
    let job = bed.rankrun(&format!("--idle-timeout 2 -n 1 sh -c '{script}'"));
    let job = job.start();
    job.wait_for(".", 1);
    let Some(tool) = gdb(&bed, &["shell sleep 3; touch go\n"], "-p $(cat pid)") else {
        return;
    };
    tool.run().status(0);
    job.wait().success();
}

#[test]
fn an_abort_reaches_the_breakpoint_with_its_reason() {
    let bed = Testbed::local();
    let show = "continue\nprintf \"state %d: %s\\n\", MPIR_debug_state, MPIR_debug_abort_string\n";
    let target = "--args rankrun -n 2 rank init 1:abort=7 fence";
    if let Some(tool) = gdb(&bed, &[LAUNCH, show, FINISH], target) {
        let tool = tool.run();
        let is_told = tool.stdout.contains("state 2: rank 1 ");
        tool.status(7).check(is_told, "the tool reads the reason");
    }
}

#[test]
fn a_restart_holds_the_new_ranks_and_fills_the_table_again() {
    let bed = Testbed::local();
    bed.script("flaky", "[ $RANKRUN_RESTART_COUNT = 1 ] && echo pid $$");
    let commands = [LAUNCH, PRINT_TABLE, "continue\n", PRINT_TABLE, FINISH];
    if let Some(tool) = gdb(&bed, &commands, "--args rankrun --restarts 1 -n 1 flaky") {
        let tool = tool.run();
        let pids = Vec::from_iter(table(&tool.stdout).into_iter().map(|(.., pid)| pid));
        let is_new = pids[0] != pids[1] && tool.stdout.contains(&format!("pid {}\n", pids[1]));
        tool.status(0)
            .check(is_new, "the second table has the rank");
    }
}

#[test]
fn ctrl_c_in_the_tool_interrupts_the_launcher_and_does_not_end_the_job() {
    let bed = Testbed::local();
    bed.script(
        "waiter",
        "echo waiting; until [ -e go ]; do sleep .02; done",
    );
    let commands = [LAUNCH, "continue\n", AWAIT_GO, FINISH];
    let Some(tool) = gdb(&bed, &commands, "--args rankrun -n 1 waiter") else {
        return;
    };
    let tool = tool.terminal().start();
    tool.wait_for("waiting", 1).press("\x03");
    tool.wait_for("received signal SIGINT", 1);
    bed.write("go", "");
    tool.wait().status(0);
}

#[test]
fn a_tool_that_kills_the_launcher_leaves_no_held_rank() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let target = "--args rankrun -hosts a,b touch ran";
    if let Some(tool) = gdb(&bed, &[LAUNCH, "kill\n"], target) {
        tool.run().status(0);
        assert!(!bed.dir().join("ran").exists());
    }
}
