"""What the tests share. `tests/blackbox/python.rs` runs them, with the package on the path."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import rankrun

#: A rank that prints its process id, and then waits for ever.
HANG = ["sh", "-c", "echo $$; exec sleep 600"]


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pool():
    pool = rankrun.Pool("localhost:2")
    yield pool
    pool.__exit__(SystemExit, SystemExit(), None)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def first_event(job, kind):
    return next(event for event in job.events() if event["event"] == kind)


def python(source, **options):
    """Starts another interpreter in a session of its own, with pipes for its output."""
    source = f"import os, sys, rankrun\nHANG = {HANG}\n{textwrap.dedent(source)}"
    return subprocess.Popen(
        [sys.executable, "-c", source],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
