"""The thread that takes the native module's messages, and hands each to its job or pool.

A process has one, from its first job on. It ends all jobs and pools when the interpreter exits.
The child of a fork leaves the parent's alone, and starts its own.
"""

from __future__ import annotations

import atexit
import itertools
import logging
import os
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from . import _native

log = logging.getLogger("rankrun")


class Task(Protocol):
    """A job or a pool."""

    def _receive(self, kind: str, data: bytes) -> None:
        """Handle a message, on the dispatcher's thread. The last has the kind "end"."""


class Dispatcher:
    """This process's jobs and pools."""

    def __init__(self) -> None:
        self.runtime = _native.Runtime(find_command())
        self.tasks: dict[int, Task] = {}
        self.numbers = itertools.count()
        #: Whether this is a forked child's copy, whose threads and jobs are the parent's.
        self.is_inherited = False
        self._is_exiting = False
        self._all_ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="rankrun", daemon=True)
        self._thread.start()

    def start(self, number: int, task: Task, start: Callable[[], None]) -> None:
        """Call `start`, which starts the native side of `task`."""
        if self._is_exiting:
            raise RuntimeError("cannot start a job or pool while the interpreter exits")
        try:
            self.tasks[number] = task
            start()
        except BaseException:
            # After Ctrl-C it may have started, and the caller would never get hold of it.
            self.runtime.end(number)
            self.tasks.pop(number, None)
            raise

    def own_runtime(self) -> _native.Runtime:
        """The runtime, unless it is the parent's."""
        if self.is_inherited:
            raise RuntimeError("this job belongs to the process that this one was forked from")
        return self.runtime

    def check_can_wait(self) -> None:
        """Refuse a wait for a task that could never end."""
        self.own_runtime()
        if threading.current_thread() is self._thread:
            raise RuntimeError("a job's callback cannot wait for a job or a pool")

    def end(self, number: int) -> None:
        """Kill a job, or end a pool after its jobs. The parent's are left alone."""
        if not self.is_inherited:
            self.runtime.end(number)

    def end_all(self) -> None:
        """Kill every job, end every pool, and wait until their processes are gone."""
        self._is_exiting = True
        ended: set[int] = set()
        while running := set(self.tasks.copy()):
            for number in sorted(running - ended, reverse=True):
                self.runtime.end(number)
            ended = running
            self._all_ended.wait(0.1)
            self._all_ended.clear()

    def _serve(self) -> None:
        wakeup = self.runtime.fileno()
        while os.read(wakeup, 1):
            for message in self.runtime.take():
                self._deliver(*message)
            if self._is_exiting and not self.tasks:
                self._all_ended.set()

    def _deliver(self, number: int, kind: str, data: bytes) -> None:
        try:
            if task := self.tasks.get(number):
                task._receive(kind, data)
        except BaseException:
            # Such as SystemExit from a callback. Every other job needs this thread.
            log.exception("rankrun: cannot deliver a job's %s", kind)
        if kind == "end":
            self.tasks.pop(number, None)


def find_command() -> Path:
    """The `rankrun` that was installed with this package. One on PATH may be another version."""
    site = Path(__file__).absolute().parent.parent
    # It is in PREFIX/lib/pythonX.Y/site-packages, or else in the folder of `pip install --target`.
    prefix = site.parent.parent.parent if site.name.endswith("-packages") else site
    if (prefix / "bin/rankrun").is_file():
        return prefix / "bin/rankrun"
    # An editable install.
    return Path(sysconfig.get_path("scripts"), "rankrun")


_current: Dispatcher | None = None
_lock = threading.Lock()


def current() -> Dispatcher:
    """This process's dispatcher. The first call starts it."""
    global _current
    with _lock:
        if _current is None:
            _current = Dispatcher()
        return _current


def tasks() -> list[Task]:
    """This process's jobs and pools that have not ended, the oldest first."""
    return list(_current.tasks.copy().values()) if _current else []


@atexit.register
def _at_exit() -> None:
    if _current is not None:
        _current.end_all()


def _after_fork() -> None:
    global _current, _lock
    if _current is not None:
        _current.is_inherited = True
    _current, _lock = None, threading.Lock()
    _native.reset_after_fork()


os.register_at_fork(after_in_child=_after_fork)
