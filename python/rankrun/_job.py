"""`Job`, the future of a launch, and `run`, which waits for one."""

from __future__ import annotations

import atexit
import json
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _dispatcher
from ._dispatcher import log
from ._options import Environments, Options, Word, flags_for, words
from ._results import CompletedProcess, TimeoutExpired
from ._streams import Streams

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Job(Future[CompletedProcess]):
    """A job that `Pool.submit` has started. Its result is a `CompletedProcess`.

    Unlike other futures it can be cancelled while it runs, so that asyncio's cancellation and
    timeouts end its ranks. To the base class it is therefore pending until it ends.
    """

    def __init__(
        self, args: Word | Sequence[Word], options: Options, default_stdin: int | None
    ) -> None:
        super().__init__()
        #: The program and its arguments.
        self.args = words([args] if isinstance(args, (str, bytes, os.PathLike)) else args)
        self._streams = Streams(options, default_stdin)
        self._check = options.get("check", False)
        self._dispatcher = _dispatcher.current()
        self._number = next(self._dispatcher.numbers)
        #: Identifies the pool that the job was submitted to.
        self._pool: object = None
        # Guards the two below, and is notified when they change.
        self._changed = threading.Condition()
        self._event_lines: list[bytes] = []
        self._has_ended = False

    def _start(self, options: Options, environments: Environments, pool: int | None) -> None:
        flags, streams = flags_for(options), (self._streams.input(options), *self._streams.outputs)
        settings, inherited = environments.for_job(options.get("env"))
        # With `check`, the exception has the message.
        shows_failures = self._streams.shows_errors and not options.get("check")

        def start() -> None:
            self._dispatcher.runtime.start_job(
                self._number,
                pool,
                flags,
                self.args,
                settings,
                inherited,
                streams,
                bool(options.get("output_events")),
                shows_failures,
            )

        self._dispatcher.start(self._number, self, start)

    def running(self) -> bool:
        """Whether the job has its slots and has not ended."""
        runtime = self._dispatcher.own_runtime()
        return not self.done() and runtime.is_running(self._number)

    def cancel(self) -> bool:
        """Take the job out of the queue, or kill its ranks. False if it has already ended.

        `concurrent.futures.wait` counts it as done once its processes are gone.
        """
        runtime = self._dispatcher.own_runtime()
        try:
            return super().cancel()
        finally:
            runtime.end(self._number)

    def send_signal(self, signum: int) -> None:
        """Send every rank a signal. The job goes on, unless a rank dies of it."""
        self._dispatcher.own_runtime().signal(self._number, _checked(signum))

    def terminate(self, signum: int = signal.SIGTERM) -> None:
        """End the job with a signal, and with SIGKILL after the grace period. It has a result."""
        self._dispatcher.own_runtime().terminate(self._number, _checked(signum))

    def kill(self) -> None:
        """Kill the ranks now. Unlike after `cancel`, the job has a result."""
        self._dispatcher.own_runtime().end(self._number)

    def events(self) -> Iterator[dict[str, Any]]:
        """The job's events, from the first to "finished", as `--events` writes them.

        The iterator waits for each. The ranks' output is among them with `output_events=True`.
        """
        if not self._has_ended:
            self._dispatcher.check_can_wait()
            self._dispatcher.runtime.follow(self._number)
        taken = 0
        while True:
            with self._changed:
                while taken == len(self._event_lines) and not self._has_ended:
                    self._changed.wait()
                new = self._event_lines[taken:]
            if not new:
                return
            taken += len(new)
            yield from map(json.loads, b"".join(new).splitlines())

    def result(self, timeout: float | None = None) -> CompletedProcess:
        """Wait for the job. One that failed has a result too, unless `check` was given."""
        self._check_can_wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the job, and return what `result` would raise."""
        self._check_can_wait(timeout)
        return super().exception(timeout)

    def _check_can_wait(self, timeout: float | None) -> None:
        # In a forked child, `done` could wait for a lock that a thread of the parent held.
        if not self._has_ended:
            self._dispatcher.own_runtime()
        if timeout != 0 and not self.done():
            self._dispatcher.check_can_wait()

    def __await__(self) -> Generator[Any, None, CompletedProcess]:
        # Imported here, because it takes longer than all else that this package imports.
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def _receive(self, kind: str, data: bytes) -> None:
        if kind in ("stdout", "stderr"):
            self._streams.write(kind, data)
        elif kind == "notice":
            log.warning("rankrun: %s", data.decode().rstrip())
        else:
            with self._changed:
                self._event_lines.append(data)
                self._has_ended = kind == "end"
                self._changed.notify_all()
            if kind == "end":
                self._finish(data)

    def _finish(self, last_lines: bytes) -> None:
        with suppress(InvalidStateError):
            try:
                result = self._result_of(last_lines)
            except Exception as error:  # noqa: BLE001 - `result` raises it.
                self.set_exception(error)
            else:
                self.set_result(result)
        if self.cancelled():
            self.set_running_or_notify_cancel()

    def _result_of(self, last_lines: bytes) -> CompletedProcess:
        record = json.loads(last_lines[last_lines.rfind(b"\n", 0, -1) + 1 :] or "{}")
        if record.get("event") != "finished":
            raise RuntimeError("rankrun lost track of the job, which is a fault in rankrun")
        result = CompletedProcess(self.args, record, *self._streams.finish())
        if self._check:
            result.check_returncode()
        return result


_environments = Environments({})


def _checked(signum: int) -> int:
    if signum not in signal.valid_signals():
        raise ValueError(f"{signum} is not a signal")
    return signum


def run(args: Word | Sequence[Word], **options: Unpack[Options]) -> CompletedProcess:
    """Run `args` as a job and wait for it, as `subprocess.run` does for one process.

    The keywords `ranks`, `hosts`, `virtual_hosts`, `ranks_per_host`, `cores_per_rank` and
    `gpus_per_rank` place the ranks, and `flags` takes any further words of the command line.
    `check`, `env`, `cwd`, `input`, `timeout`, `stdin`, `stdout`, `stderr`, `capture_output`,
    `text`, `encoding` and `errors` are those of `subprocess.run`.

    Ctrl-C sends the ranks SIGINT, and raises `KeyboardInterrupt` once they have ended. A second
    one kills them.
    """
    job = Job(args, options, default_stdin=None)
    job._dispatcher.check_can_wait()
    # A time limit's own exception comes first.
    job._check = False
    try:
        job._start(options, _environments, pool=None)
        result = job.result()
    except BaseException as error:
        end_jobs([job], error)
        raise
    timeout = options.get("timeout")
    if timeout is not None and result.failure and result.failure.kind == "time_limit":
        raise TimeoutExpired(result, timeout)
    if options.get("check"):
        result.check_returncode()
    return result


@atexit.register
def _warn_at_exit() -> None:
    # Registered after the dispatcher's own handler, so it runs before that one.
    count = sum(isinstance(task, Job) and not task.done() for task in _dispatcher.tasks())
    if count:
        log.warning("rankrun: ending %d unfinished job(s), because Python is exiting", count)


def end_jobs(jobs: Sequence[Job], cause: BaseException) -> None:
    """End `jobs` because of an exception, and wait until their processes are gone.

    After Ctrl-C, ranks get SIGINT and their grace period. Another exception kills them.
    """
    # The newest first, or a waiting job would start in the slots of one that has just ended.
    jobs = [job for job in reversed(jobs) if job._number in job._dispatcher.tasks]
    try:
        if isinstance(cause, KeyboardInterrupt):
            for job in jobs:
                if job.running():
                    job.terminate(signal.SIGINT)
                else:
                    job.cancel()
            wait(jobs)
    finally:
        for job in jobs:
            job.cancel()
        wait(jobs)
