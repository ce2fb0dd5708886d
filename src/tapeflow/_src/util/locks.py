"""A lock that survives `fork`."""

import os
import threading


class Lock:
    """A reentrant lock that is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}
        self._held = threading.RLock()

    def __enter__(self) -> None:
        lock = self._by_process.setdefault(os.getpid(), threading.RLock())
        lock.acquire()
        self._held = lock

    def __exit__(self, *error: object) -> None:
        self._held.release()
