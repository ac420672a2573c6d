//! gdb and pdb in panes, on other hosts.

use rankrun_tests::{Mpi, Testbed};

use super::{Tmux, assert_no_socket, batch, require_programs};

#[test]
fn gdb_stops_at_breakpoints_and_at_ctrl_c_in_an_mpi_program() {
    for mpi in [Mpi::Mpich5, Mpi::OpenMpi5] {
        let Some(bed) = require_programs(&["tmux", "gdb"]).and_then(|()| Testbed::hosts(3)) else {
            return;
        };
        let Some(hello) = bed.compile(mpi, "hello.c") else {
            return;
        };
        let flags = "-gdb --xterm 1,2 -fan-out 1 -hosts a,b,c -n 3";
        let job = batch(&bed, &format!("{flags} {hello}")).mpi(mpi).start();
        let tmux = Tmux::of(&bed, &job);
        let [one, two] = ["rank 1 on b", "rank 2 on c"].map(|title| tmux.pane(title));
        for pane in [&one, &two] {
            tmux.shows(pane, "(gdb)");
            tmux.enter(pane, "break MPI_Allreduce");
            tmux.enter(pane, "run");
        }
        tmux.shows(&one, "Breakpoint 1,");
        tmux.shows(&two, "Breakpoint 1,");
        // Rank 2 then waits for rank 1.
        tmux.enter(&two, "continue");
        tmux.shows(&two, "Continuing.");
        let is_running = || {
            let mut ranks = bed.processes_on("c").into_iter();
            ranks.any(|it| {
                it.command.ends_with(&hello[1..])
                    && !it.command.contains("gdb")
                    && !it.of_threads("status").concat().contains("tracing stop")
            })
        };
        job.wait_until("rank 2 runs", is_running);
        tmux.run(&format!("send-keys -t {two} C-c"));
        tmux.shows(&two, "SIGINT");
        [&one, &two]
            .iter()
            .for_each(|pane| tmux.enter(pane, "continue"));
        for pane in [&one, &two] {
            tmux.shows(pane, "exited normally");
        }
        [&one, &two]
            .iter()
            .for_each(|pane| tmux.enter(pane, "quit"));
        let done = job.wait();
        done.status(0).says_once(["attach"]);
        for line in [
            "\nHello from rank 0",
            "[1] Hello from rank 1",
            "[2] Hello from rank 2",
        ] {
            done.check(format!("\n{}", done.stdout).contains(line), line);
        }
        assert_no_socket(&bed);
    }
}

#[test]
fn gdb_takes_options_and_gives_the_job_its_programs_status() {
    let Some(()) = require_programs(&["tmux", "gdb"]) else {
        return;
    };
    let bed = Testbed::local();
    let job = "-gdb-args \"-ex run -ex 'echo over\\n' -ex quit\" -n 1 rank 'say=a  $b' exit=7";
    let done = batch(&bed, job).run();
    done.status(7);
    for line in ["[0] a  $b\n", "[0] over\n"] {
        done.check(done.stdout.contains(line), line);
    }
}

#[test]
fn pdb_works_and_a_prompt_is_not_a_hang() {
    let Some(bed) = require_programs(&["tmux", "python3"]).and_then(|()| Testbed::hosts(2)) else {
        return;
    };
    let program = "import os, time\nanswer = 6 * 7\nwaits = True\nbreakpoint()\nprint('waiting')\n\
        while waits: time.sleep(.01)\nos.execvp('rank', 'rank init fence finalize'.split())\n";
    bed.write("late.py", program);
    let ranks = "-n 1 rank init fence finalize : -n 1 python3 late.py";
    let job = batch(
        &bed,
        &format!("--tmux 1 --idle-timeout 1 -hosts a,b {ranks}"),
    )
    .start();
    let tmux = Tmux::of(&bed, &job);
    let pane = tmux.pane("rank 1 on b");
    tmux.shows(&pane, "(Pdb)");
    tmux.enter(&pane, "time.sleep(2); print('it is', answer)");
    tmux.shows(&pane, "it is 42");
    tmux.enter(&pane, "continue");
    tmux.shows(&pane, "\nwaiting");
    tmux.run(&format!("send-keys -t {pane} C-c"));
    tmux.shows(&pane, "Program interrupted");
    tmux.enter(&pane, "waits = False");
    tmux.enter(&pane, "continue");
    job.wait().status(0).says_once(["attach"]);
}
