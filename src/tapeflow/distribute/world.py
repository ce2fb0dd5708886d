"""The ranks of the job, and the messages between them. Everything here works on NumPy arrays."""

import atexit
import functools
import hashlib
import itertools
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np

from tapeflow._src.runtime import launcher, threads
from tapeflow._src.util.errors import FailedPreconditionError, ShapeError

Parts = tuple[tuple[int, ...], ...]  # The shapes of the tensors that one message is packed from.
_END = "the end of its program"
# Before MPI 4.0, as in Open MPI 4, counts and offsets are C ints. Larger messages go in chunks.
CHUNK_BYTES = 1 << 30


class World:
    """The MPI job that this process is a rank of."""

    def __init__(self, mpi: ModuleType) -> None:
        # A communicator of our own keeps these messages apart from any that the user sends.
        self.mpi, self.comm, self.process = mpi, mpi.COMM_WORLD.Dup(), os.getpid()
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        machine = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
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
        terms = np.ascontiguousarray(array)
        for own, summed in zip(_chunks(terms), _chunks(total), strict=True):
            self.comm.Allreduce(own, summed, self.mpi.SUM)
        return total

    def gather(self, array: np.ndarray, lengths: Sequence[int], parts: Parts) -> np.ndarray:
        """Joins the ranks' arrays along their first axis."""
        whole = np.empty((sum(lengths), *array.shape[1:]), array.dtype)
        self._agree(f"all_gather with sizes {list(lengths)}", array.dtype, whole.shape, parts)
        counts = [length * whole[:1].nbytes for length in lengths]
        if whole.nbytes <= CHUNK_BYTES:
            self.comm.Allgatherv(_bytes(array), [_bytes(whole), counts])
            return whole
        parts_of_ranks = np.split(_bytes(whole), list(itertools.accumulate(counts[:-1])))
        parts_of_ranks[self.rank][:] = _bytes(array)
        for root, part in enumerate(parts_of_ranks):
            self._share(part, root)
        return whole

    def broadcast(self, array: np.ndarray, root: int, parts: Parts) -> np.ndarray:
        self._agree(f"broadcast from rank {root}", array.dtype, array.shape, parts)
        result = array.copy()
        self._share(_bytes(result), root)
        return result

    def _share(self, data: np.ndarray, root: int) -> None:
        for chunk in _chunks(data):
            self.comm.Bcast(chunk, root)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views of a contiguous array, each of which fits in one message."""
    flat, length = array.reshape(-1), max(1, CHUNK_BYTES // array.itemsize)
    return (flat[start : start + length] for start in range(0, flat.size, length))


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _start_mpi(launch: launcher.Launch) -> ModuleType:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The second, if it finds no MPI library.
        raise ImportError("several ranks need MPI: pip install 'tapeflow[mpi]'") from error
    if launch.size not in (None, MPI.COMM_WORLD.size):
        raise FailedPreconditionError(
            f"{launch.size} ranks were launched, but MPI sees {MPI.COMM_WORLD.size}: "
            "use the launcher of the MPI library that mpi4py loads"
        )
    return MPI


@functools.cache
def _join() -> World | None:
    launch = launcher.launch()
    if launch is None or not (launch.is_job or launcher.srun_offers_mpi()):
        return None
    try:
        mpi = _start_mpi(launch)
    except (ImportError, FailedPreconditionError) as error:
        if launch.is_job:
            raise
        message = f"each Slurm task runs alone, as `srun --mpi=none` would have it: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    is_job = mpi.COMM_WORLD.size > 1
    launcher.set_in_job(is_job)
    return World(mpi) if is_job else None


_joining = threading.Lock()


def current_world() -> World | None:
    """The job, which is joined if need be. None for one rank, whose collectives do nothing."""
    if _join.cache_info().currsize:
        return _join()
    with _joining:
        return _join()


# Slurm's tasks may be independent, so those join only when they first ask about the job.
if (_launch := launcher.launch()) and _launch.is_job:
    current_world()


def rank() -> int:
    """Tells which process of the job this is.

    Returns:
        A number from 0 to `size() - 1`. Without `mpiexec`, it is 0.

    Examples:
        >>> tf.distribute.rank(), tf.distribute.size()
        (0, 1)
    """
    world = current_world()
    return world.rank if world else 0


def size() -> int:
    """Tells how many processes the job has.

    Returns:
        The number of ranks. Without `mpiexec`, it is 1.
    """
    world = current_world()
    return world.size if world else 1
