"""Kernels and programs on disk, for all processes. Any trouble only costs a compilation."""

import contextlib
import functools
import hashlib
import os
import stat
import threading

LIMIT_BYTES = 256 << 20
_DIGEST = 16  # Each file starts with a hash of its key and its code.
_BLOCK = 4096  # The least that a file takes of the disk.
# Since the last trim. Listing a full cache is slow, so a process starts at a random point of the
# interval: many short ones then trim as often as one long one.
_written = int.from_bytes(os.urandom(4)) % (LIMIT_BYTES // 16)


@functools.cache
def _usual_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("tapeflow")


def _folder() -> str | None:
    """The cache, unless it is switched off or someone else could put code in it."""
    folder = os.environ.get("TAPEFLOW_CACHE_DIR")
    if folder is None:
        folder = _usual_folder()
    if not folder:
        return None
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder if _private(os.stat(folder)) else None


def is_usable() -> bool:
    with contextlib.suppress(OSError):
        return _folder() is not None
    return False


def _private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST]


def _name(key: str) -> str:
    return _hash(key.encode()).hex() + ".kernel"


def load(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            name = _name(key)
            with open(os.path.join(folder, name), "rb") as file:
                digest, code = file.read(_DIGEST), file.read()
                if _private(os.fstat(file.fileno())) and digest == _hash(name.encode() + code):
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())  # Trimming goes by last use.
                    return code
    return None


def save(key: str, code: bytes) -> None:
    global _written
    if len(code) > LIMIT_BYTES // 2:  # It would push out all the others.
        return
    with contextlib.suppress(OSError):
        if folder := _folder():
            name = _name(key)
            draft = os.path.join(folder, f"{os.getpid()}-{threading.get_ident()}-{name}")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(_hash(name.encode() + code) + code)
            os.replace(draft, os.path.join(folder, name))
            _written += max(len(code), _BLOCK)
            if _written > LIMIT_BYTES // 16:
                _written = 0
                _trim(folder)


def _trim(folder: str) -> None:
    """Removes the files that were used longest ago, until the cache is within its limit."""
    files = [
        (entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(".kernel")
    ]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += max(status.st_size, _BLOCK)
        if total > LIMIT_BYTES:
            os.remove(path)
