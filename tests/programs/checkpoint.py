"""Data-parallel training that resumes from its checkpoint: checkpoint.py STEPS

It is the counterpart of checkpoint.c, with the same lock and the same file `finish`.
"""

import fcntl
import os
import sys
import time

lock = os.open(f"lock.{os.environ['RANK']}", os.O_CREAT | os.O_WRONLY)
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("overlap", flush=True)

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

assert os.environ["TORCHELASTIC_RESTART_COUNT"] == os.environ["RANKRUN_RESTART_COUNT"]
dist.init_process_group("gloo")
rank = dist.get_rank()
state = {"step": 0, "weights": torch.zeros(4, dtype=torch.float64)}
if os.path.exists("checkpoint"):
    state = torch.load("checkpoint")
if rank == 0:
    open(f"training.{os.environ['RANKRUN_RESTART_COUNT']}", "w").close()

while state["step"] < int(sys.argv[1]):
    seed = torch.Generator().manual_seed(state["step"] * 100 + rank)
    batch = torch.randn(8, 4, generator=seed, dtype=torch.float64)
    weights = state["weights"].clone().requires_grad_()
    (batch @ weights - batch.sum(1)).square().mean().backward()
    dist.all_reduce(weights.grad)
    state = {"step": state["step"] + 1, "weights": state["weights"] - 0.001 * weights.grad}
    if state["step"] % 5 == 0 and rank == 0:
        torch.save(state, "checkpoint.new")
        os.rename("checkpoint.new", "checkpoint")
    time.sleep(0.01)

while not os.path.exists("finish"):
    time.sleep(0.01)
dist.barrier()
if rank == 0:
    print("result", state["weights"].tolist())
dist.destroy_process_group()
