"""Run many jobs from Python: from_python.py SUBJECT JOBS RANKS HOSTS PROGRAM

SUBJECT is "rankrun" for a `rankrun.Pool`, or a launcher's path for threads that call it. RANKS is
for each host, and HOSTS may be empty. With "soak", it prints what the interpreter holds as it goes.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rankrun


def through_pool(pool: rankrun.Pool, jobs: int, ranks: int, program: str) -> None:
    """Submit all the jobs, and then wait for them."""
    for job in [pool.submit([program], ranks=ranks, check=True) for _ in range(jobs)]:
        job.result()


def through_threads(command: list[str], jobs: int, at_once: int) -> None:
    """What a workflow tool does with any launcher."""
    # Hydra can die of SIGPIPE when it forwards end-of-file to a rank that has ended.
    silent, _ = os.pipe()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(lambda _: subprocess.run(command, stdin=silent, check=True), range(jobs)))


def soak(jobs: int, program: str) -> None:
    """Print a row of Markdown after each tenth of the jobs."""
    print("| Jobs | Jobs a second | Python KiB | Its descriptors |\n|--:|--:|--:|--:|")
    step = jobs // 10
    with rankrun.Pool() as pool:
        for done in range(step, jobs + 1, step):
            start = time.monotonic()
            for first in range(0, step, 1000):
                through_pool(pool, min(1000, step - first), 1, program)
            rate = step / (time.monotonic() - start)
            resident = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
            print(f"| {done} | {rate:.0f} | {resident} | {len(os.listdir('/proc/self/fd'))} |")


def main(subject: str, jobs: int, each: int, hosts: str, program: str) -> None:
    """Both subjects run as many jobs at a time as fit."""
    ranks = each * len(hosts.split(","))
    if subject == "soak":
        soak(jobs, program)
    elif subject == "rankrun":
        with rankrun.Pool(hosts or None, slots_per_host=each if hosts else None) as pool:
            through_pool(pool, jobs, ranks, program)
    else:
        placement = ["-hosts", hosts, "-ppn", str(each)] if hosts else []
        at_once = 1 if hosts else max(1, len(os.sched_getaffinity(0)) // ranks)
        through_threads([subject, *placement, "-n", str(ranks), program], jobs, at_once)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5])
