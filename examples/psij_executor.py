#!/usr/bin/env python3
"""An executor that runs PSI/J's jobs in a rankrun pool: psij_executor.py JOBS RANKS PROGRAM...

A workflow that is written for PSI/J gets slots, pinning and a start without logins by using
`PoolExecutor(pool)` in place of `JobExecutor.get_instance("local")`.
"""

from __future__ import annotations

import builtins
import os
import sys
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

from psij import (
    Job,
    JobExecutor,
    JobExecutorConfig,
    JobSpec,
    JobState,
    JobStatus,
    ResourceSpecV1,
    SubmitException,
)

import rankrun


class PoolExecutor(JobExecutor):
    """Runs each job as one launch. A spec's `launcher` and launch scripts are not used."""

    _NAME_ = "rankrun"

    def __init__(self, pool: rankrun.Pool) -> None:
        super().__init__(config=JobExecutorConfig())
        self.pool = pool
        self.launches: dict[str, rankrun.Job] = {}

    def submit(self, job: Job) -> None:
        """Queue `job` for the pool's slots."""
        spec = self._check_job(job)
        wanted = spec.resources if isinstance(spec.resources, ResourceSpecV1) else ResourceSpecV1()
        variables = {name: str(value) for name, value in (spec.environment or {}).items()}
        with open(spec.stdin_path, "rb") if spec.stdin_path else nullcontext() as stdin:
            launch = self.launches[job.id] = self.pool.submit(
                [spec.executable or "", *(spec.arguments or [])],
                ranks=wanted.computed_process_count,
                ranks_per_host=wanted.processes_per_node,
                cores_per_rank=wanted.cpu_cores_per_process,
                gpus_per_rank=wanted.gpu_cores_per_process,
                timeout=spec.attributes.duration.total_seconds(),
                cwd=spec.directory,
                env={**os.environ, **variables} if spec.inherit_environment else variables,
                stdin=stdin,
                stdout=spec.stdout_path,
                stderr=spec.stderr_path,
            )
        job._native_id = job.id
        self._set_job_status(job, JobStatus(JobState.QUEUED))
        launch.add_done_callback(lambda ended: self._report(job, ended))

    def _report(self, job: Job, launch: Future[rankrun.CompletedProcess]) -> None:
        del self.launches[job.id]
        if launch.cancelled():
            status = JobStatus(JobState.CANCELED)
        elif (done := launch.result()).failure:
            status = JobStatus(
                JobState.FAILED, exit_code=done.returncode, message=str(done.failure)
            )
        else:
            status = JobStatus(JobState.COMPLETED, exit_code=0)
        self._set_job_status(job, status)

    def cancel(self, job: Job) -> None:
        """Take `job` out of the queue, or kill its ranks."""
        if launch := self.launches.get(job.id):
            launch.cancel()

    def list(self) -> builtins.list[str]:
        """The ids of the jobs that have not ended."""
        return [*self.launches]

    def attach(self, job: Job, native_id: str) -> None:
        """A pool ends with its process, so there is never an earlier job to attach to."""
        raise SubmitException("jobs in a rankrun pool cannot be attached to")


def main() -> int:
    """Run the program many times, each with its number in CASE and its output in a file."""
    count, ranks, program, *arguments = sys.argv[1:]
    specs = [
        JobSpec(
            executable=program,
            arguments=arguments,
            environment={"CASE": str(case)},
            resources=ResourceSpecV1(process_count=int(ranks)),
            stdout_path=Path(f"case-{case}.out"),
        )
        for case in range(int(count))
    ]
    jobs = [Job(spec) for spec in specs]
    with rankrun.Pool() as pool:
        executor = PoolExecutor(pool)
        for job in jobs:
            executor.submit(job)
        for case, job in enumerate(jobs):
            job.wait()
            print(f"case {case}: {job.status.state}")
    return int(any(job.status.state != JobState.COMPLETED for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
