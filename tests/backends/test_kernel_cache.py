"""The cache of object code on disk."""

import os
import subprocess
import sys

import pytest

from tapeflow._src.backends.cpu import disk_cache

SCRIPT = """
import tapeflow as tf
from tapeflow._src.backends.cpu.jit import statistics
assert tf.exp(tf.zeros([9])).numpy().tolist() == [1.0] * 9
print(statistics.compiled_modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPEFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(processes=1):
    command = [sys.executable, "-c", SCRIPT]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
    return max(int(process.communicate()[0]) for process in started)


def test_processes_share_the_cache_and_mend_it(folder):
    assert compilations(processes=3) > 0
    assert compilations() == 0
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9] + b"nonsense!")
    assert compilations() > 0
    assert compilations() == 0


def test_an_entry_only_serves_its_own_key(folder):
    disk_cache.save("one", b"first")
    (first,) = folder.iterdir()
    disk_cache.save("two", b"second")
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert (disk_cache.load("one"), disk_cache.load("two")) == (b"first", None)


def test_a_folder_that_others_can_write_is_not_loaded_from(folder):
    disk_cache.save("key", b"code")
    folder.chmod(0o777)
    assert disk_cache.load("key") is None


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file is in the way")
    disk_cache.save("key", b"code")
    assert disk_cache.load("key") is None


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 35_000)
    for i in range(8):
        for path in folder.glob("*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        disk_cache.load("0")
        disk_cache.save(str(i), bytes(10_000))
    assert [i for i in range(8) if disk_cache.load(str(i))] == [0, 6, 7]
