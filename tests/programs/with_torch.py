"""One step of data-parallel training with gloo, written as for torchrun."""

# mypy: disable-error-code="import-not-found"

import os
import socket

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weight = torch.zeros(1, requires_grad=True)
(weight * (rank + 1)).sum().backward()
dist.all_reduce(weight.grad)
with torch.no_grad():
    weight -= weight.grad
place = f"{socket.gethostname()}, local rank {os.environ['LOCAL_RANK']}"
# One write, because torchrun's ranks share a pipe.
print(f"{rank} of {size} on {place}: weight {weight.item():.0f}\n", end="")
dist.destroy_process_group()
