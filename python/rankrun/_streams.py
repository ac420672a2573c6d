"""Turns the keywords for a job's input and output into what the native module takes.

Output that has a descriptor to go to never passes through Python. The rest is captured, or
written to an object such as a notebook's `sys.stdout`.
"""

from __future__ import annotations

import codecs
import contextvars
import io
import locale
import os
import sys
from subprocess import PIPE
from typing import IO, Any

from ._options import Destination, Options


class Streams:
    """A job's three streams."""

    def __init__(self, options: Options, default_stdin: int | None) -> None:
        self._encoding, self._errors = options.get("encoding"), options.get("errors")
        self._is_text = bool(options.get("text") or self._encoding or self._errors)
        if self._encoding:
            codecs.lookup(self._encoding)
        elif self._is_text:
            self._encoding = locale.getpreferredencoding(False)
        self._captured: dict[str, io.BytesIO] = {}
        self._writers: dict[str, _Writer] = {}

        stdout, stderr = options.get("stdout"), options.get("stderr")
        if options.get("capture_output"):
            if stdout is not None or stderr is not None:
                raise ValueError("stdout and stderr arguments may not be used with capture_output")
            stdout = stderr = PIPE
        #: Whether the user sees the ranks' errors where the command would show them.
        self.shows_errors = stderr is None
        self.outputs = (self._output("stdout", stdout), self._output("stderr", stderr))
        self._default_stdin = default_stdin

    def input(self, options: Options) -> int | bytes | None:
        """The job's standard input."""
        data, stdin = options.get("input"), options.get("stdin")
        if data is None:
            if stdin is None:
                return self._default_stdin
            return stdin if isinstance(stdin, int) else _fileno("stdin", stdin)
        if stdin is not None:
            raise ValueError("stdin and input arguments may not both be used")
        if isinstance(data, str) != self._is_text:
            raise TypeError("input must be a str with text=True, and bytes without")
        if isinstance(data, str):
            return data.encode(self._encoding or "utf-8", self._errors or "strict")
        return bytes(memoryview(data))

    def _output(self, name: str, given: Destination) -> int | str | None:
        if isinstance(given, int):
            if given == PIPE:
                self._captured[name] = io.BytesIO()
            return given
        if isinstance(given, (str, bytes, os.PathLike)):
            return os.path.abspath(os.fsdecode(given))
        file = getattr(sys, name) if given is None else given
        if file is None or getattr(file, "closed", False) and given is None:
            return None
        if given is None and file is getattr(sys, f"__{name}__"):
            file.flush()
            return None
        if not hasattr(file, "write"):
            return _fileno(name, file)
        descriptor = _descriptor_of(file)
        if descriptor is None:
            self._writers[name] = _Writer(file, self._encoding)
            return PIPE
        file.flush()
        return descriptor

    def write(self, name: str, data: bytes) -> None:
        """Deliver the ranks' output to the stream `name`."""
        (self._captured.get(name) or self._writers[name]).write(data)

    def finish(self) -> tuple[Any, Any]:
        """What was captured of standard output and standard error."""
        for writer in self._writers.values():
            writer.finish()
        return self._result("stdout"), self._result("stderr")

    def _result(self, name: str) -> str | bytes | None:
        captured = self._captured.pop(name, None)
        if captured is None:
            return None
        if not self._is_text:
            return captured.getvalue()
        captured.seek(0)
        return io.TextIOWrapper(captured, self._encoding, self._errors).read()


def _fileno(keyword: str, given: Any) -> int:
    """The descriptor of a file or socket that was given as `keyword`."""
    if not hasattr(given, "fileno"):
        raise TypeError(f"{keyword} cannot be of type {type(given).__name__}")
    return int(given.fileno())


def _takes_bytes(file: IO[Any]) -> bool:
    """Whether `file` is binary. A wrapper, such as a `SpooledTemporaryFile`, tells by its mode."""
    if isinstance(file, (io.RawIOBase, io.BufferedIOBase)):
        return True
    # A writer of `codecs` takes text, but shows the mode of the binary file below it.
    is_text = isinstance(file, (io.TextIOBase, codecs.StreamWriter, codecs.StreamReaderWriter))
    return not is_text and "b" in str(getattr(file, "mode", ""))


def _descriptor_of(file: IO[Any]) -> int | None:
    """The descriptor that `file` writes to unchanged, if any.

    A notebook's `sys.stdout` and a `GzipFile` have a `fileno` too, but writes to it bypass them.
    """
    inner: Any = file
    for layer in ("buffer", "raw"):
        inner = getattr(inner, layer, inner)
    return inner.fileno() if isinstance(inner, io.FileIO) else None


class _Writer:
    """Writes output to a Python object."""

    def __init__(self, file: IO[Any], encoding: str | None) -> None:
        self._file = file
        # A notebook tells by the context which cell the output belongs to.
        self._context = contextvars.copy_context()
        self._error: Exception | None = None
        self._decoder = None
        if not _takes_bytes(file):
            encoding = encoding or locale.getpreferredencoding(False)
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")

    def write(self, data: bytes, is_last: bool = False) -> None:
        decoded = self._decoder.decode(data, is_last) if self._decoder else data
        try:
            if self._error is None and decoded:
                self._context.run(self._file.write, decoded)
            if is_last and hasattr(self._file, "flush"):
                self._context.run(self._file.flush)
        except Exception as error:  # noqa: BLE001 - `finish` raises it.
            self._error = self._error or error

    def finish(self) -> None:
        """Write the rest, and raise the error of any write, since output was lost."""
        self.write(b"", is_last=True)
        if self._error is not None:
            raise self._error
