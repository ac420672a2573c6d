"""A pool's jobs are futures, which can be cancelled, signalled and followed."""

import asyncio
import gc
import os
import signal
import weakref
from concurrent import futures

import pytest
from conftest import HANG, eventually, first_event, is_alive

import rankrun


def test_more_jobs_than_the_queue_holds_each_give_their_own_result():
    with rankrun.Pool("localhost:2") as pool:
        assert pool.slots == 2
        jobs = {pool.submit(["echo", str(i)], ranks=1, capture_output=True): i for i in range(400)}
        assert all(isinstance(job, futures.Future) for job in jobs)
        for job in futures.as_completed(jobs):
            assert int(job.result().stdout) == jobs[job]
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(["true"])


def test_the_default_pool_is_this_machine_and_its_block_waits_for_its_jobs():
    with rankrun.Pool() as pool:
        assert len(pool.hosts) == 1 and 1 <= pool.slots <= len(os.sched_getaffinity(0))
        job = pool.submit(["echo"], capture_output=True)
    assert job.result(0).stdout == b"\n" * pool.slots


def test_a_job_waits_for_slots_and_cancel_frees_them(pool):
    first = pool.submit(HANG, ranks=2)
    pid = first_event(first, "started")["pid"]
    never, last = (pool.submit(["touch", name], ranks=1) for name in ("never", "last"))
    assert first.running() and not never.running()
    with pytest.raises(futures.TimeoutError):
        last.result(0.01)
    assert never.cancel() and first.cancel()
    futures.wait([first, never, last])
    assert first.cancelled() and not is_alive(pid) and os.listdir() == ["last"]
    assert not last.cancel()
    with pytest.raises(futures.CancelledError):
        first.result()


def test_shutdown_cancels_only_the_jobs_that_have_not_started(pool):
    running = pool.submit(HANG, ranks=2)
    first_event(running, "started")
    waiting = [pool.submit(["touch", "ran"], ranks=1) for _ in range(300)]
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(job.cancelled() for job in waiting) and running.running()
    running.kill()
    pool.shutdown()
    assert running.result(0).failure.kind == "cancelled" and not os.listdir()


def test_following_or_signalling_a_job_far_back_in_the_queue_keeps_its_turn(pool):
    first = pool.submit(HANG, ranks=2)
    first_event(first, "started")
    for _ in range(260):
        pool.submit(["true"], ranks=2)
    pool.submit(["touch", "just ahead"], ranks=2)
    last = pool.submit(["test", "-e", "just ahead"], ranks=2)
    last.send_signal(signal.SIGUSR1)
    first.kill()
    first_event(last, "started")
    assert last.result().returncode == 0


def test_the_hosts_of_a_pool_keep_their_slots_when_given_to_a_job(pool):
    job = pool.submit(["echo"], hosts=pool.hosts, capture_output=True)
    assert job.result().stdout == b"\n\n"


def test_a_signal_reaches_the_ranks_and_events_come_while_the_job_runs(pool):
    script = "trap 'echo got' USR1; echo up; while :; do sleep 0.01; done"
    job = pool.submit(["sh", "-c", script], ranks=1, capture_output=True, output_events=True)
    output = (event["text"] for event in job.events() if event["event"] == "output")
    assert next(output) == "up\n"
    job.send_signal(signal.SIGUSR1)
    assert "got\n" in output
    job.terminate()
    assert (job.result().returncode, job.result().failure.kind) == (143, "signalled")
    events = list(job.events())
    assert events[0]["event"] == "placed" and events[-1] == job.result().record


def test_failures_are_results_whose_messages_name_the_job(pool, caplog):
    late = pool.submit(["sleep", "600"], ranks=1, timeout=0.01).result()
    assert (late.returncode, late.failure.kind) == (124, "time_limit")
    assert caplog.messages[0].startswith(f"rankrun: sleep 600: {late.failure.message}")
    checked = pool.submit(["false"], ranks=1, check=True)
    assert checked.exception().failure.ranks == [0]


def test_a_restart_shows_in_the_events_and_the_log(pool, caplog):
    once = ["sh", "-c", "test -e tried || { touch tried; exit 1; }"]
    job = pool.submit(once, ranks=1, flags=["--restarts", "1"])
    assert (job.result().returncode, job.result().record["restarts"]) == (0, 1)
    assert first_event(job, "restarted")["message"] in caplog.messages[-1]


def test_summary_names_the_jobs_that_failed(caplog):
    with rankrun.Pool(flags=["--summary"]) as pool:
        pool.submit(["false", "7"], ranks=1, capture_output=True)
    assert "false 7" in caplog.messages[-1]


def test_a_pool_that_cannot_start_says_why():
    with pytest.raises(rankrun.PoolError) as raised:
        rankrun.Pool("far.invalid", flags=["-launcher-exec", "/bin/false"])
    assert (raised.value.failure.kind, raised.value.failure.hosts) == (
        "unreachable",
        ["far.invalid"],
    )
    with pytest.raises(ValueError, match="not for --pool"):
        rankrun.Pool(flags=["-l"])


def test_asyncio_awaits_jobs_and_its_cancellation_ends_the_ranks(pool):
    hung = pool.submit(HANG, ranks=1)
    pid = first_event(hung, "started")["pid"]

    async def main():
        jobs = [pool.submit(["sh", "-c", f"exit {i}"], ranks=1) for i in range(3)]
        results = await asyncio.gather(jobs[0], *map(asyncio.wrap_future, jobs[1:]))
        assert [result.returncode for result in results] == [0, 1, 2]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(hung), 0.01)

    asyncio.run(main())
    futures.wait([hung])
    assert hung.cancelled() and not is_alive(pid)


def test_a_callback_may_submit_but_is_refused_a_wait_that_would_hang(pool):
    chained = futures.Future()

    def callback(job):
        following = pool.submit(["true"], ranks=1)
        with pytest.raises(RuntimeError, match="callback"):
            following.result()
        chained.set_result((job.result().returncode, list(job.events())[-1]["event"], following))

    first = pool.submit(HANG, ranks=1)
    first.add_done_callback(callback)
    first_event(first, "started")
    first.terminate()
    code, last_event, following = chained.result(30)
    assert (code, last_event, following.result().returncode) == (143, "finished", 0)


def test_threads_share_a_pool(pool):
    def one(i):
        return int(pool.submit(["echo", str(i)], ranks=1, capture_output=True).result().stdout)

    with futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(one, range(50))) == list(range(50))


def test_a_launch_by_a_job_joins_the_pool(pool):
    parent = ["sh", "-c", "echo $PPID"]
    proxy = pool.submit(parent, ranks=1, capture_output=True).result().stdout
    nested = pool.submit(["rankrun", "-n", "1", *parent], ranks=1, capture_output=True)
    assert nested.result().stdout == proxy


def test_nothing_is_kept_of_a_finished_job_or_a_forgotten_pool():
    pool = rankrun.Pool()
    job = pool.submit(["sh", "-c", "echo $PPID"], ranks=1, capture_output=True)
    del pool
    proxy, job = job.result().stdout, weakref.ref(job)
    eventually(lambda: gc.collect() >= 0 and job() is None and not is_alive(proxy))
