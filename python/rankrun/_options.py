"""The keywords of `run` and `Pool.submit`, and how they become flags and environments.

Values are passed on as text. The command's own parser checks them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, TypedDict, Union

from . import _native

Word = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
Hosts = Union[str, Iterable[str], Mapping[str, int]]
Destination = Union[int, IO[Any], Word, None]


class Options(TypedDict, total=False):
    """The keywords of a job. Those after `flags` are as for `subprocess.run`."""

    ranks: int | None
    hosts: Hosts | None
    virtual_hosts: int | None
    image: str | None
    ranks_per_host: int | None
    cores_per_rank: int | None
    gpus_per_rank: int | None
    output_events: bool
    flags: Sequence[Word]
    cwd: Word | None
    env: Mapping[str, str] | None
    timeout: float | None
    check: bool
    input: str | bytes | None
    stdin: int | IO[Any] | None
    stdout: Destination
    stderr: Destination
    capture_output: bool
    text: bool | None
    encoding: str | None
    errors: str | None


#: The keywords that stand for a flag.
_FLAGS = {
    "ranks": "--np",
    "hosts": "--hosts",
    "virtual_hosts": "--virtual-hosts",
    "image": "--image",
    "ranks_per_host": "--ppn",
    "cores_per_rank": "--depth",
    "gpus_per_rank": "--gpus-per-rank",
    "cwd": "--wdir",
    "timeout": "--timeout",
}


def words(given: Iterable[Word]) -> list[str]:
    """`given` as strings that a program can get."""
    decoded = [os.fsdecode(word) for word in given]
    if "\0" in "".join(decoded):
        raise ValueError("embedded null byte")
    return decoded


def flags_for(options: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The words of `flags`, and the flags that stand for the other keywords."""
    given = options.get("flags", ())
    if isinstance(given, (str, bytes)):
        raise TypeError('flags is a list of words, such as ["-bind-to", "core"]')
    flags = []
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is None or name not in _FLAGS:
            continue
        if name == "hosts" and isinstance(value, Mapping):
            value = ",".join(f"{host}:{slots}" for host, slots in value.items())
        elif name == "hosts" and not isinstance(value, str):
            value = ",".join(value)
        elif name == "cwd":
            value = os.fsdecode(value)
        elif name == "timeout":
            # To the command, 0 means no limit.
            value = max(value, 1e-6)
        flags.append(f"{_FLAGS[name]}={value}")
    return words(given), words(flags)


def _convert(variables: Mapping[str, str]) -> _native.Environment:
    names, values = words(variables.keys()), words(variables.values())
    if any("=" in name or not name for name in names):
        raise ValueError("illegal environment variable name")
    return _native.Environment(list(zip(names, values)))


class Environments:
    """The environments of jobs, with the variables that their pool adds.

    They come from `os.environ` and never from the C library's, to which `MPI_Init` in this process
    adds variables that would make the ranks take themselves for a part of it.
    """

    def __init__(self, of_pool: Mapping[str, str]) -> None:
        self._of_pool = of_pool
        self._last: tuple[object, _native.Environment] | None = None

    def own(self) -> _native.Environment:
        """This process's. It is converted again only if it has changed."""
        # Reading through `os.environ` decodes every variable, at a tenth of a short job's time.
        now, last = getattr(os.environ, "_data", os.environ), self._last
        if last is None or last[0] != now:
            last = self._last = (dict(now), _convert({**os.environ, **self._of_pool}))
        return last[1]

    def for_job(
        self, env: Mapping[str, str] | None
    ) -> tuple[_native.Environment, _native.Environment | None]:
        """The environment for rankrun's own settings, and the ranks' if that is another.

        A job with an `env` of its own is still in this process's allocation and pool.
        """
        if env is None:
            return self.own(), None
        address = os.environ.get(_native.POOL_VARIABLE)
        joined = {_native.POOL_VARIABLE: address} if address else {}
        for_ranks = {**joined, **env, **self._of_pool}
        return _convert({**os.environ, **for_ranks}), _convert(for_ranks)
