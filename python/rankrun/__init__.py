"""Run MPI jobs on many hosts, one at a time with `run` or many at once in a `Pool`.

done = rankrun.run(["./solver", "in.dat"], ranks=8, hosts="a,b", check=True)

with rankrun.Pool() as pool:
    jobs = [pool.submit(["./case", str(i)], ranks=4) for i in range(1000)]
"""

from subprocess import DEVNULL, PIPE, STDOUT

from ._job import Job, run
from ._native import VERSION as __version__
from ._pool import Pool
from ._results import CalledProcessError, CompletedProcess, Failure, PoolError, TimeoutExpired

__all__ = [
    "DEVNULL",
    "PIPE",
    "STDOUT",
    "CalledProcessError",
    "CompletedProcess",
    "Failure",
    "Job",
    "Pool",
    "PoolError",
    "TimeoutExpired",
    "__version__",
    "run",
]
