"""How many threads the kernels use."""

import math
import os

import tapeflow._native as _native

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


def available_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(allowed or 1, cgroup_quota())))


def get_intra_op_parallelism_threads() -> int:
    """Returns the thread count that was asked for, or 0 if it follows the available cores."""
    return _requested


def set_intra_op_parallelism_threads(num_threads: int) -> None:
    """Sets how many threads a kernel may use. With 0, one for each available core."""
    global _requested
    if num_threads < 0:
        raise ValueError(f"num_threads must not be negative, got {num_threads}")
    _native.set_thread_count(num_threads or available_cores())
    _requested = num_threads


_requested = 0
_native.set_thread_count(available_cores())
