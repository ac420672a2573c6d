"""Gathers a number from every process, after an `initialize` with no arguments."""

# mypy: disable-error-code="import-not-found"

import socket

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
rank, size = jax.process_index(), jax.process_count()
total = multihost_utils.process_allgather(rank + 1).sum()
print(f"{rank} of {size} on {socket.gethostname()}: total {total}")
