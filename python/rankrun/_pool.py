"""`Pool`: proxies that stay up, and slots that jobs wait for."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Sequence
from concurrent import futures
from subprocess import DEVNULL
from typing import TYPE_CHECKING, Any, Literal

from . import _dispatcher
from ._dispatcher import log
from ._job import Job, end_jobs
from ._options import Environments, Hosts, Options, Word, flags_for
from ._results import Failure, PoolError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _PoolTask:
    """Receives a pool's messages. It is apart from `Pool`, so that a pool can be collected."""

    def __init__(self) -> None:
        self.description: dict[str, Any] | None = None
        self.last_event = b""
        self.answered, self.ended = threading.Event(), threading.Event()

    def _receive(self, kind: str, data: bytes) -> None:
        if kind == "notice":
            log.warning("rankrun: %s", data.decode().rstrip())
            return
        if kind == "ready":
            self.description = json.loads(data)
        else:
            self.last_event = data
            self.ended.set()
        self.answered.set()


class Pool:
    """Runs many jobs on the scheduler's allocation, this machine, `hosts`, or `virtual_hosts`.

    Jobs that run at the same time get different slots, and the others wait their turn. `flags`
    takes the flags of `rankrun --pool`. This raises `PoolError` if a host cannot be used.

    The end of a `with` block waits for all jobs. After Ctrl-C or `sys.exit`, it ends them.
    """

    def __init__(
        self,
        hosts: Hosts | None = None,
        *,
        slots_per_host: int | None = None,
        virtual_hosts: int | None = None,
        image: str | None = None,
        flags: Sequence[Word] = (),
    ) -> None:
        places = {"hosts": hosts, "ranks_per_host": slots_per_host, "virtual_hosts": virtual_hosts}
        words = flags_for({**places, "image": image, "flags": flags})
        dispatcher = self._dispatcher = _dispatcher.current()
        dispatcher.check_can_wait()
        number = self._number = next(dispatcher.numbers)
        task = self._task = _PoolTask()
        self._close = weakref.finalize(self, dispatcher.end, number)
        environment = Environments({}).own()
        try:
            dispatcher.start(
                number, task, lambda: dispatcher.runtime.start_pool(number, words, environment)
            )
            task.answered.wait()
        except BaseException:
            self._close()
            raise
        if task.description is None:
            raise PoolError(Failure.from_event(json.loads(task.last_event)))
        #: The number of slots on each host.
        self.hosts: dict[str, int] = dict(task.description["hosts"])
        self._environments = Environments(dict(task.description["variables"]))

    @property
    def slots(self) -> int:
        """The number of slots on all hosts."""
        return sum(self.hosts.values())

    def submit(self, args: Word | Sequence[Word], **options: Unpack[Options]) -> Job:
        """Queue a job. It takes the keywords of `run`, but by default has no standard input.

        `timeout` counts from when the job has its slots, and is a failure like any other.
        """
        if not self._close.alive:
            raise RuntimeError("the pool has been shut down")
        job = Job(args, options, default_stdin=DEVNULL)
        job._pool = self._task
        # A forked child joins the pool as any other process does: by the address in its variables.
        job._start(options, self._environments, None if self._is_inherited else self._number)
        return job

    def inject(self, fault: Literal["kill", "pause", "cut"], host: str) -> None:
        """Kill, pause or cut off a virtual host, and return once that is in effect."""
        self._dispatcher.own_runtime().inject(self._number, fault, host)

    def restore(self, host: str) -> None:
        """Let a paused virtual host go on, and reconnect one that is cut off."""
        self._dispatcher.own_runtime().inject(self._number, None, host)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs, and end the proxies after the last one.

        As for an executor, `cancel_futures` cancels the jobs that have not started.
        """
        self._close()
        if cancel_futures:
            for job in reversed(self._jobs()):
                if not job.running():
                    job.cancel()
        if not wait:
            return
        _dispatcher.current().check_can_wait()
        try:
            if self._is_inherited:
                futures.wait(self._jobs())
            else:
                self._task.ended.wait()
        except BaseException as error:
            end_jobs(self._jobs(), error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close()
        if error is not None and not isinstance(error, Exception):
            end_jobs(self._jobs(), error)
        self.shutdown()

    @property
    def _is_inherited(self) -> bool:
        return self._dispatcher.is_inherited

    def _jobs(self) -> list[Job]:
        """The jobs that this process has submitted and that have not ended, the oldest first."""
        tasks = _dispatcher.tasks()
        return [job for job in tasks if isinstance(job, Job) and job._pool is self._task]
