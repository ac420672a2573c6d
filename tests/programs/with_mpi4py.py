"""mpi4py under a launcher. The argument chooses `sum`, `abort` or `futures`."""

import socket
import sys

from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor


def square(number: int) -> int:
    """Runs in a worker."""
    return number * number


def main(mode: str) -> None:
    """Runs in every rank that the launcher starts."""
    world = MPI.COMM_WORLD
    if mode == "futures":
        with MPIPoolExecutor() as pool:
            total = sum(pool.map(square, range(10)))
            print(f"{pool.num_workers} workers made {total}")
        return
    hosts = world.gather(socket.gethostname())
    total = world.allreduce(world.rank)
    if hosts is not None:
        print(total, *hosts, flush=True)
    if mode == "abort":
        world.Barrier()
        if world.rank == 1:
            world.Abort(7)
        world.Barrier()


if __name__ == "__main__":
    main(sys.argv[1])
