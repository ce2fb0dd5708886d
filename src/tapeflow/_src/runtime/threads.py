"""How many threads the kernels use."""

import math
import operator
import os
from collections import Counter
from collections.abc import Sequence

import tapeflow._src._native as _native

_CGROUP = "/sys/fs/cgroup"


def _read(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _quota_in(folder: str) -> float:
    """The cores that one cgroup may use, by version 2's file or by version 1's pair."""
    fields = _read(f"{folder}/cpu.max") or [
        *_read(f"{folder}/cpu.cfs_quota_us"),
        *_read(f"{folder}/cpu.cfs_period_us"),
    ]
    limited = len(fields) == 2 and all(field.isdigit() and int(field) for field in fields)
    return int(fields[0]) / int(fields[1]) if limited else math.inf


def cgroup_quota(root: str = _CGROUP, membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota of this process's cgroups and their parents, in cores."""
    folders = {root, f"{root}/cpu"}
    for line in _read(membership):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            base, parts = f"{root}/cpu" if controllers else root, path.split("/")
            folders.update(base + "/".join(parts[: i + 1]) for i in range(len(parts)))
    return min(map(_quota_in, folders))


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
    quota = math.ceil(min(cgroup_quota(), 1 << 20)) // max(1, len(_neighbours))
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
