"""How many threads the kernels use."""

import math
import operator
import os
from collections import Counter
from collections.abc import Sequence

import tapeflow._src._native as _native
from tapeflow._src.runtime import cgroups


def allowed_cores() -> set[int]:
    """The cores that the system lets this process run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def available_cores() -> int:
    """This process's share of the cores that it may use, and of its quota."""
    users = Counter(core for cores in _neighbours for core in cores)
    share = math.fsum(1 / (users[core] or 1) for core in allowed_cores())
    # Part of a core is worth a thread if it is ours alone, but not if others spin on it too.
    quota = math.ceil(min(cgroups.cpu_quota(), 1 << 20)) // max(1, len(_neighbours))
    return max(1, min(math.floor(share + 1e-9), quota))


def share_cores(neighbours: Sequence[set[int]]) -> None:
    """Divides the machine among a job's ranks, given the cores that each of them may run on."""
    _neighbours[:] = neighbours
    set_intra_op_parallelism_threads(_requested)


def get_intra_op_parallelism_threads() -> int:
    """Returns the thread count that was asked for, or 0 if it follows the available cores."""
    return _requested


def set_intra_op_parallelism_threads(num_threads: int) -> None:
    """Sets how many threads a kernel may use.

    Unlike in TensorFlow, this may be called at any time.

    Args:
        num_threads: The count. With 0, one for each core that the process may use, within its CPU
            quota.

    Raises:
        ValueError: If the count is negative.

    Examples:
        >>> threading = tf.config.threading
        >>> before = threading.get_intra_op_parallelism_threads()
        >>> threading.set_intra_op_parallelism_threads(1)
        >>> threading.get_intra_op_parallelism_threads()
        1
        >>> threading.set_intra_op_parallelism_threads(before)
    """
    global _requested
    num_threads = operator.index(num_threads)
    if num_threads < 0:
        raise ValueError(f"num_threads must not be negative, got {num_threads}")
    _native.set_thread_count(num_threads or available_cores())
    _requested = num_threads


_requested = 0
_neighbours: list[set[int]] = []
