"""Calls a Python tool that drives `mpirun`, by its own code. The argument names the tool.

Each function prints what the tool took the launcher for, and runs the command that it then builds.
"""

# mypy: disable-error-code="import-not-found"

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def horovod() -> None:
    """Two ranks on host b."""
    from horovod.runner import mpi_run
    from horovod.runner.common.util.settings import Settings

    print(mpi_run._get_mpi_implementation(), flush=True)
    settings = Settings(num_proc=2, hosts="b:2", ssh_port=22, run_func_mode=True)
    mpi_run.mpi_run(settings, ["eth0"], dict(os.environ), ["./report"])


def mdb() -> None:
    """Two ranks from an application file, neither selected for debugging."""
    from mdb.mdb_wrapper import WrapperLauncher

    options: dict[str, object] = defaultdict(str, mpi_command="mpirun", target="./report")
    options.update(ranks=2, select="9", appfile="appfile")
    launcher = WrapperLauncher(options)
    print(launcher.mpi_mode.value, flush=True)
    launcher.write_app_file()
    subprocess.run(launcher.launch_command(), shell=True, check=True)


def psij() -> None:
    """Two ranks through the local executor, which filters their output by what it probed."""
    from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1

    output = Path("output").absolute()
    spec = JobSpec(executable="./report", launcher="mpirun", stdout_path=output)
    spec.resources = ResourceSpecV1(process_count=2)
    job = Job(spec)
    JobExecutor.get_instance("local").submit(job)
    status = job.wait()
    assert status.state == JobState.COMPLETED, status


def radical_pilot() -> None:
    """A rank on host b's CPU 1, and one on host a's CPUs 0 and 1."""
    from radical.pilot.agent.launch_method.mpiexec import MPIExec

    # The constructor only adds a cache of the probe's result, in a running agent's registry.
    method = MPIExec.__new__(MPIExec)
    method.name, method._log = "MPIEXEC", mock.Mock()
    method._rm_info = SimpleNamespace(details={})
    probed = method.init_from_scratch({}, "")
    print("rank file" if probed["use_rf"] else "no rank file", flush=True)
    method.init_from_info(probed)
    slots = [
        {"node_name": host, "cores": [{"index": core} for core in cores]}
        for host, cores in [("b", [1]), ("a", [0, 1])]
    ]
    task = {"uid": "task", "slots": slots, "task_sandbox_path": "."}
    rank = "echo $RP_RANK $(hostname) $(grep Cpus_allowed_list /proc/self/status | cut -f2)"
    Path("task.sh").write_text(method.get_rank_cmd() + rank)
    subprocess.run(method.get_launch_cmds(task, "sh task.sh"), shell=True, check=True)


def where() -> str:
    """Runs in a worker of Parsl."""
    import os
    import socket

    return f"{os.environ['PMI_RANK']} {socket.gethostname()}"


def parsl() -> None:
    """A task in a pool of workers that `mpiexec` starts on host b."""
    import parsl
    from parsl.launchers import MpiExecLauncher
    from parsl.providers import LocalProvider

    provider = LocalProvider(launcher=MpiExecLauncher(), worker_init="export PBS_NODEFILE=nodes")
    Path("nodes").write_text("b\n")
    # Without an address, Parsl asks a public server for this machine's.
    executor = parsl.HighThroughputExecutor(
        provider=provider, address=os.environ["ADDRESS"], max_workers_per_node=1
    )
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        print(parsl.python_app(where)().result())


if __name__ == "__main__":
    tools = [horovod, mdb, psij, radical_pilot, parsl]
    {tool.__name__: tool for tool in tools}[sys.argv[1]]()
