"""The ranks of the job, and the messages between them. Everything here works on NumPy arrays."""

import atexit
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from tapeflow._src.runtime import threads
from tapeflow._src.runtime.launcher import launched_ranks
from tapeflow._src.util.errors import FailedPreconditionError, ShapeError

Parts = tuple[tuple[int, ...], ...]  # The shapes of the tensors that one message is packed from.
_END = "the end of its program"


class World:
    """The MPI job that this process is a rank of."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # The second, if it finds no MPI library.
            raise ImportError("several ranks need MPI: pip install 'tapeflow[mpi]'") from error
        # A communicator of our own keeps these messages apart from any that the user sends.
        self.mpi, self.comm, self.process = MPI, MPI.COMM_WORLD.Dup(), os.getpid()
        self.rank, self.size = self.comm.rank, self.comm.size
        if self.size != launched_ranks():
            raise FailedPreconditionError(
                f"{launched_ranks()} ranks were launched, but MPI sees {self.size}: "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        machine = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        threads.share_cores(machine.allgather(threads.allowed_cores()))
        atexit.register(self._leave)

    def _plans(self, plan: str) -> list[str] | None:
        """What each rank is about to do, or None if they all do the same."""
        digest = int.from_bytes(hashlib.blake2b(plan.encode(), digest_size=7).digest())
        bounds = np.array([digest, -digest])
        self.comm.Allreduce(self.mpi.IN_PLACE, bounds, self.mpi.MAX)
        return None if bounds[0] == -bounds[1] else self.comm.allgather(plan)

    def _agree(self, action: str, dtype: np.dtype, dims: Sequence[int], parts: Parts) -> None:
        """MPI hangs or mixes up data if the ranks differ, so they compare first."""
        if os.getpid() != self.process:
            raise FailedPreconditionError("a forked child of a rank cannot join a collective")
        packing = f" packed from {[list(part) for part in parts]}" if parts else ""
        plans = self._plans(f"{action} of {dtype.name}{list(dims)}{packing}")
        if plans is not None:
            firsts = sorted(plans.index(plan) for plan in set(plans))
            found = "; ".join(f"rank {rank} is at {plans[rank]}" for rank in firsts)
            error = FailedPreconditionError if _END in plans else ShapeError
            raise error(f"the ranks disagree on a collective or its shape: {found}")

    def _leave(self) -> None:
        """Answers collectives with an error until every rank has ended."""
        if os.getpid() == self.process and not self.mpi.Is_finalized():
            while self._plans(_END) is not None:
                pass

    def sum(self, array: np.ndarray, parts: Parts) -> np.ndarray:
        self._agree("all_reduce", array.dtype, array.shape, parts)
        total = np.empty(array.shape, array.dtype)
        self.comm.Allreduce(np.require(array, requirements="C"), total, self.mpi.SUM)
        return total

    def gather(self, array: np.ndarray, lengths: Sequence[int], parts: Parts) -> np.ndarray:
        """Joins the ranks' arrays along their first axis."""
        whole = np.empty((sum(lengths), *array.shape[1:]), array.dtype)
        self._agree(f"all_gather with sizes {list(lengths)}", array.dtype, whole.shape, parts)
        counts = [length * whole[:1].nbytes for length in lengths]
        self.comm.Allgatherv(_bytes(array), [_bytes(whole), counts])
        return whole

    def broadcast(self, array: np.ndarray, root: int, parts: Parts) -> np.ndarray:
        self._agree(f"broadcast from rank {root}", array.dtype, array.shape, parts)
        result = array.copy()
        self.comm.Bcast(_bytes(result), root)
        return result


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


# None in a job of one rank, whose collectives do nothing.
world: World | None = World() if launched_ranks() > 1 else None


def rank() -> int:
    """Tells which process of the job this is.

    Returns:
        A number from 0 to `size() - 1`. Without `mpiexec`, it is 0.

    Examples:
        >>> tf.distribute.rank(), tf.distribute.size()
        (0, 1)
    """
    return world.rank if world else 0


def size() -> int:
    """Tells how many processes the job has.

    Returns:
        The number of ranks. Without `mpiexec`, it is 1.
    """
    return world.size if world else 1
