"""Install conda-forge packages into a folder: conda_env.py FOLDER SPEC...

rattler is conda's own installer as a library. It comes from PyPI, so a machine needs
neither conda nor micromamba.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def create(folder: Path, specs: list[str]) -> None:
    """Solve `specs` for this machine, and install the result in `folder`."""
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, folder, cache_dir=folder.parent / "downloads", show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), sys.argv[2:]))
    # Skip the interpreter's shutdown, which can abort while one of rattler's threads is still running.
    os._exit(0)
