"""The build backend: maturin's, with the `rankrun` executable added to the wheel.

maturin builds either a native module or executables. The command must be a real executable, since
it is also the proxy on every host. So it is built first, and put where maturin takes scripts from.
"""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist

__all__ = ["build_editable", "build_sdist", "build_wheel", "get_requires_for_build_sdist"]

SCRIPTS = Path("python/data/scripts")


def add_command() -> None:
    """Build the command as `cargo build --release` does, and put it among the scripts."""
    if shutil.which("cargo") is None:
        raise SystemExit("building rankrun from source needs Rust; see docs/installing.md")
    cargo = ["cargo", "build", "--release", "--locked", "--package=rankrun", "--bin=rankrun"]
    lines = subprocess.check_output([*cargo, "--message-format=json-render-diagnostics"])
    artifacts = (json.loads(line).get("executable") for line in lines.splitlines())
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    shutil.copy(next(filter(None, artifacts)), SCRIPTS)


def build_wheel(*args: Any, **kwargs: Any) -> str:
    """As PEP 517 describes."""
    add_command()
    return maturin.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    """As PEP 660 describes."""
    add_command()
    return maturin.build_editable(*args, **kwargs)
