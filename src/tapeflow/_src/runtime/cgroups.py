"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import math

import tapeflow._src._native as _native

_ROOT, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def _read(path: str) -> list[str]:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().splitlines()
    except OSError:
        return []


def _folders(controller: str, root: str, membership: str) -> set[str]:
    """Where this process's groups and their parents keep a controller's files."""
    folders = {root, f"{root}/{controller}"}
    for line in _read(membership):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            base, parts = f"{root}/{controller}" if controllers else root, path.split("/")
            folders.update(base + "/".join(parts[: i + 1]) for i in range(len(parts)))
    return folders


def _numbers(folder: str, *files: str) -> list[int]:
    """The positive numbers in some files. No limit is written as "max" or as -1."""
    fields = " ".join(line for file in files for line in _read(f"{folder}/{file}")).split()
    return [int(field) for field in fields if field.isdecimal() and int(field)]


def _quota_in(folder: str) -> float:
    numbers = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return numbers[0] / numbers[1] if len(numbers) == 2 else math.inf


def cpu_quota(root: str = _ROOT, membership: str = _MEMBERSHIP) -> float:
    """The tightest CPU quota, in cores."""
    return min(map(_quota_in, _folders("cpu", root, membership)))


def memory_limit(root: str = _ROOT, membership: str = _MEMBERSHIP) -> int | None:
    """The tightest limit on memory, in bytes, past which the system kills the process."""
    limits = [
        limit
        for folder in _folders("memory", root, membership)
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes")
    ]
    # Version 1 writes no limit as a number near 2**63.
    return min((limit for limit in limits if limit < 2**62), default=None)


def apply_memory_limit() -> None:
    """Makes the allocator count on no more memory than the groups allow."""
    _native.set_memory_limit(memory_limit() or 0)
