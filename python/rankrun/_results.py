"""How a job ended. These extend the types of `subprocess`, so code written for those works."""

from __future__ import annotations

import shlex
import subprocess
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """One thing that went wrong. `kind` is one of those of `--events`, such as "ranks"."""

    kind: str
    hosts: list[str]
    ranks: list[int]
    message: str
    #: The return code that this gives the job, if it is the first failure.
    status: int

    @classmethod
    def from_event(cls, event: dict[str, Any]) -> Failure:
        """The failure that a "failed" event, or an item of a record's "failures", describes."""
        return cls(*(event[field] for field in cls._fields))

    def __str__(self) -> str:
        return self.message


class CompletedProcess(subprocess.CompletedProcess[Any]):
    """A job that has ended. `returncode` is the exit status that the command would have."""

    def __init__(self, args: list[str], record: dict[str, Any], stdout: Any, stderr: Any) -> None:
        super().__init__(args, record["status"], stdout, stderr)
        #: The "finished" event, with the placement, and each rank's status and use of resources.
        self.record = record
        #: All that went wrong, the cause first.
        self.failures = [Failure.from_event(failure) for failure in record["failures"]]

    @property
    def failure(self) -> Failure | None:
        """The failure that decided the return code."""
        return self.failures[0] if self.failures else None

    def check_returncode(self) -> None:
        """Raise `CalledProcessError` if the job failed."""
        if self.returncode:
            raise CalledProcessError(self)

    def __repr__(self) -> str:
        plain = super().__repr__()
        return f"{plain[:-1]}, failure={self.failure.message!r})" if self.failure else plain


class _JobError(subprocess.SubprocessError):
    """An exception that carries a job's result."""

    def __init__(self, result: CompletedProcess) -> None:
        self.result = result
        self.failure = result.failure
        self.failures = result.failures

    def __str__(self) -> str:
        return f"{shlex.join(self.result.args)}: {self.failure}"


class CalledProcessError(_JobError, subprocess.CalledProcessError):
    """A job with `check=True` failed."""

    def __init__(self, result: CompletedProcess) -> None:
        super().__init__(result)
        subprocess.CalledProcessError.__init__(
            self, result.returncode, result.args, result.stdout, result.stderr
        )


class TimeoutExpired(_JobError, subprocess.TimeoutExpired):
    """The `timeout` of `run` ended the job."""

    def __init__(self, result: CompletedProcess, timeout: float) -> None:
        super().__init__(result)
        subprocess.TimeoutExpired.__init__(self, result.args, timeout, result.stdout, result.stderr)


class PoolError(subprocess.SubprocessError):
    """A pool could not start."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure
