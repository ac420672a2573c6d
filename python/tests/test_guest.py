"""The package is a good guest in an interpreter."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from conftest import eventually, is_alive, python
from jupyter_client.manager import run_kernel

import rankrun

WAITS = {
    "run": "rankrun.run(PROGRAM, ranks=2)",
    "result": "with rankrun.Pool('localhost:2') as pool: "
    "[pool.submit(PROGRAM, ranks=1) for _ in range(9)][0].result()",
    "shutdown": "with rankrun.Pool('localhost:2') as pool: "
    "[pool.submit(PROGRAM, ranks=1) for _ in range(9)]",
}


def test_other_threads_run_while_a_job_is_waited_for():
    os.mkfifo("fifo")

    def answer():
        eventually(Path("up").exists)
        Path("fifo").write_text("from a thread")

    threading.Thread(target=answer).start()
    done = rankrun.run(["sh", "-c", "touch up; cat fifo"], ranks=1, capture_output=True)
    assert done.stdout == b"from a thread"


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_reaches_each_rank_once_and_a_second_one_kills(wait):
    script = "trap 'echo interrupted' INT; echo $$; while :; do sleep 600 & wait; done"
    child = python(
        f"""
        PROGRAM = {["sh", "-c", script]}
        try:
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("raised", flush=True)
            sys.stdin.read()
        """,
        stdin=-1,
    )
    pids = [child.stdout.readline() for _ in range(2)]
    os.killpg(child.pid, signal.SIGINT)
    assert [child.stdout.readline() for _ in range(2)] == ["interrupted\n"] * 2
    os.killpg(child.pid, signal.SIGINT)
    assert child.stdout.readline() == "raised\n"
    assert not any(map(is_alive, pids))
    assert child.communicate()[0] == ""


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_the_interpreter(ending):
    child = python(
        f"""
        pool = rankrun.Pool()
        job = pool.submit(["sh", "-c", "setsid sleep 600 & echo $$ $! $PPID; wait"], ranks=1)
        input()
        {ending}
        """,
        stdin=-1,
    )
    pids = child.stdout.readline().split()
    errors = child.communicate("\n")[1]
    if ending == "pass":
        assert errors == "rankrun: ending 1 unfinished job(s), because Python is exiting\n"
        assert not any(map(is_alive, pids))
    eventually(lambda: len(pids) == 3 and not any(map(is_alive, pids)))


def test_a_forked_child_that_lives_on_keeps_no_rank_alive():
    child = python(
        """
        pool = rankrun.Pool()
        job = pool.submit(HANG, ranks=1)
        input()
        if os.fork() == 0:
            sys.stdin.read()
        os._exit(0)
        """,
        stdin=-1,
    )
    pid = child.stdout.readline()
    print(file=child.stdin, flush=True)
    eventually(lambda: not is_alive(pid))
    child.communicate()


def test_a_forked_child_runs_jobs_and_leaves_the_parents_alone():
    child = python(
        """
        rankrun.run(["echo", "parent"], ranks=1)
        with rankrun.Pool("localhost:2") as pool:
            job = pool.submit(["sleep", "600"], ranks=1)
            if os.fork() == 0:
                rankrun.run(["echo", "child"], ranks=1)
                pool.submit(["echo", "child in the pool"], ranks=1).result()
                try:
                    job.result()
                except RuntimeError as error:
                    print(error)
                sys.exit()
            assert os.wait()[1] == 0 and not job.done()
            job.cancel()
        """
    )
    out, errors = child.communicate()
    assert (child.returncode, errors) == (0, "")
    refusal = "this job belongs to the process that this one was forked from"
    assert out.splitlines() == ["parent", "child", "child in the pool", refusal]


def test_forks_while_jobs_start_and_end_hang_neither_side():
    child = python(
        """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def work(i):
            return int(rankrun.run(["cat"], input=b"%d" % i, ranks=1, capture_output=True).stdout)
        fork = multiprocessing.get_context("fork")
        with rankrun.Pool() as pool:
            jobs = [pool.submit(["cat"], input=b"", ranks=1) for _ in range(100)]
            with fork.Pool(2, maxtasksperchild=1) as workers:
                assert workers.map(work, range(10), 1) == list(range(10))
                # The idle workers hold copies of the pool's descriptors.
                pool.shutdown()
        assert all(job.result().returncode == 0 for job in jobs)
        """
    )
    assert (child.communicate(), child.returncode) == (("", ""), 0)


def test_a_notebook_shows_output_in_its_cell_and_its_interrupt_ends_the_ranks():
    with run_kernel() as kernel:

        def cell(code):
            shown = []
            reply = kernel.execute_interactive(code, output_hook=shown.append, timeout=30)
            streams = [each["content"] for each in shown if each["msg_type"] == "stream"]
            return reply["content"], sorted((each["name"], each["text"]) for each in streams)

        cell("import rankrun; pool = rankrun.Pool()")
        both = ["sh", "-c", "echo out; echo err >&2"]
        for code in (f"rankrun.run({both}, ranks=1)", f"pool.submit({both}, ranks=1).result()"):
            assert cell(code)[1] == [("stderr", "err\n"), ("stdout", "out\n")]

        def interrupt():
            eventually(Path("pid").exists)
            kernel.parent.interrupt_kernel()

        threading.Thread(target=interrupt).start()
        hang = ["sh", "-c", "echo $$ > new; mv new pid; exec sleep 600"]
        assert cell(f"rankrun.run({hang}, ranks=1)")[0]["ename"] == "KeyboardInterrupt"
        assert not is_alive(Path("pid").read_text())


def test_the_stub_matches_the_native_module():
    stubtest = [sys.executable, "-m", "mypy.stubtest", "rankrun._native"]
    folder = Path(rankrun.__file__).parent.parent
    done = rankrun.run(stubtest, ranks=1, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
