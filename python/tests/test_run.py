"""`run` behaves as `subprocess.run` does."""

import gzip
import io
import os
import pickle
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from conftest import HANG, is_alive, python

import rankrun


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("echo out; echo err >&2; exit 3", {"capture_output": True}),
        ("true", {"capture_output": True}),
        (r"printf 'a\r\nb'", {"capture_output": True, "text": True}),
        (r"printf '\351'", {"stdout": subprocess.PIPE, "encoding": "latin-1"}),
        (r"printf '\377'", {"stdout": subprocess.PIPE, "errors": "replace"}),
        ("echo err >&2", {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}),
        ("echo out; echo err >&2", {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}),
        ("cat", {"input": bytes(range(256)) * 20_000, "capture_output": True}),
        ("cat /dev/stdin", {"input": "text", "capture_output": True, "text": True}),
        ("cat", {"stdin": subprocess.DEVNULL, "capture_output": True}),
        ("pwd", {"cwd": Path("/usr"), "capture_output": True}),
        ("echo $A-$HOME", {"env": {"A": "1 2"}, "capture_output": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_rank_gives_what_subprocess_gives(script, options):
    ours = rankrun.run(["/bin/sh", "-c", script], ranks=1, **options)
    theirs = subprocess.run(["/bin/sh", "-c", script], check=False, **options)
    assert isinstance(ours, subprocess.CompletedProcess)
    assert {name: getattr(ours, name) for name in vars(theirs)} == vars(theirs)


def test_arguments_are_never_read_as_flags_or_as_another_program():
    args = [":", "-n", "a b", "$x", "", b"\xff", Path("p")]
    done = rankrun.run(["printf", "<%s>", *args], ranks=1, capture_output=True)
    assert done.stdout == b"<:><-n><a b><$x><><\xff><p>"


def test_flags_are_the_commands_also_for_several_programs():
    flags = ["-l", "-genv", "A", "b", "-n", "1", "echo", "first", ":"]
    done = rankrun.run(["sh", "-c", "echo $A"], ranks=2, flags=flags, capture_output=True)
    assert sorted(done.stdout.splitlines()) == [b"[0] first", b"[1] b", b"[2] b"]


def test_flags_that_redirect_output_are_obeyed():
    both = ["sh", "-c", "echo out; echo err >&2"]
    done = rankrun.run(both, ranks=1, flags=["-outfile-pattern", "o.%r"], capture_output=True)
    assert (Path("o.0").read_text(), done.stdout, done.stderr) == ("out\n", b"", b"err\n")
    done = rankrun.run(both, ranks=1, flags=["--merge-stderr-to-stdout"], capture_output=True)
    assert (sorted(done.stdout.split()), done.stderr) == ([b"err", b"out"], b"")


def test_cores_per_rank_binds_each_rank():
    done = rankrun.run(["nproc"], ranks=1, cores_per_rank=1, capture_output=True)
    assert done.stdout == b"1\n"


def test_a_gpu_that_is_not_there_fails_the_job():
    done = rankrun.run(["true"], ranks=1, gpus_per_rank=999, capture_output=True)
    assert "GPU" in done.failure.message


def test_changes_to_os_environ_reach_the_next_job(monkeypatch):
    for value in "12":
        monkeypatch.setenv("A", value)
        assert (
            rankrun.run(["printenv", "A"], ranks=1, capture_output=True).stdout[:1]
            == value.encode()
        )


def test_output_goes_to_a_file_a_path_or_any_writable_object():
    with open("file", "w") as file, gzip.open("zipped", "wb") as zipped:
        file.write("before\n")
        text = io.StringIO()
        for stdout in (file, zipped, text, Path("50%r")):
            rankrun.run(["echo", "é"], ranks=2, stdout=stdout, encoding="utf-8")
    assert Path("file").read_bytes().decode() == "before\né\né\n"
    assert gzip.decompress(Path("zipped").read_bytes()).decode() == "é\né\n"
    assert text.getvalue() == Path("50%r").read_bytes().decode() == "é\né\n"


def test_output_goes_to_a_socket_and_to_a_wrapper_of_a_binary_file():
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.SpooledTemporaryFile() as spooled:
        for stdout in (theirs, spooled):
            rankrun.run(["printf", r"\377"], ranks=1, stdout=stdout)
        spooled.seek(0)
        assert ours.recv(9) == spooled.read() == b"\xff"


def test_a_failed_write_is_raised():
    closed = io.StringIO()
    closed.close()
    with pytest.raises(ValueError, match="closed file"):
        rankrun.run(["echo"], ranks=1, stdout=closed)


def test_streams_are_inherited_and_keep_their_order():
    child = python("print('first'); rankrun.run(['cat'], ranks=1); print('last')", stdin=-1)
    assert child.communicate("input\n") == ("first\ninput\nlast\n", "")


def test_a_failure_is_data_and_shows_where_errors_do(caplog):
    done = rankrun.run(["sh", "-c", "exit $((PMI_RANK * 3))"], ranks=2)
    kind, hosts, ranks, message, status = done.failure
    assert (done.returncode, kind, len(hosts), ranks, status) == (3, "ranks", 1, [1], 3)
    assert "rank 1" in message and caplog.messages == [f"rankrun: {message}"]
    assert [rank["status"] for rank in done.record["ranks"]] == [0, 3]


def test_check_raises_subprocesss_error_with_the_failure():
    with pytest.raises(subprocess.CalledProcessError, match="^./missing: .*missing") as raised:
        rankrun.run("./missing", ranks=2, check=True, capture_output=True)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.returncode, copy.cmd, copy.stdout) == (127, ["./missing"], b"")
    assert copy.failure.kind == "host"


def test_timeout_ends_the_ranks_and_raises_subprocesss_error():
    with pytest.raises(subprocess.TimeoutExpired) as raised:
        rankrun.run(HANG, ranks=2, timeout=0.5, capture_output=True, check=True)
    assert (raised.value.timeout, raised.value.failure.kind) == (0.5, "time_limit")
    assert not any(map(is_alive, raised.value.stdout.split()))
    with pytest.raises(subprocess.TimeoutExpired):
        rankrun.run(HANG, ranks=1, timeout=0)


def test_a_notice_is_logged(caplog):
    rankrun.run(["true"], ranks=1, flags=["-x", "UNSET"], check=True)
    assert caplog.messages == ["rankrun: -x UNSET has no effect: no such variable is set"]


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ([], {}, ValueError, "no program"),
        (["a\0"], {}, ValueError, "null byte"),
        (["true"], {"ranks": 0}, ValueError, "whole number"),
        (["true"], {"hosts": []}, ValueError, "-hosts"),
        (["true"], {"rank": 1}, TypeError, "'rank'"),
        (["true"], {"flags": "-l"}, TypeError, "list of words"),
        (["true"], {"flags": ["--lable"]}, ValueError, "did you mean --label"),
        (["true"], {"flags": ["stray"]}, ValueError, "stray"),
        (["true"], {"flags": ["--dry-run"]}, ValueError, "only the rankrun command"),
        (["true"], {"flags": ["--pool"]}, ValueError, "rankrun.Pool"),
        (["true"], {"env": {"A=": ""}}, ValueError, "illegal"),
        (["true"], {"input": "text"}, TypeError, "bytes"),
        (["true"], {"stdin": subprocess.PIPE}, ValueError, "stdin"),
        (["true"], {"stdin": "in.dat"}, TypeError, "stdin cannot be of type str"),
        (["true"], {"stdout": []}, TypeError, "stdout cannot be of type list"),
        (["true"], {"ranks": 1, "flags": ["-outfile-pattern"]}, ValueError, "needs a value"),
        (["true"], {"stdout": 999}, OSError, os.strerror(9)),
        (["true"], {"stdout": 1, "capture_output": True}, ValueError, "capture_output"),
    ],
)
def test_bad_usage_raises_before_anything_starts(args, options, error, words):
    with pytest.raises(error, match=words):
        rankrun.run(args, **options)
