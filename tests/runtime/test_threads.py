"""How threads and memory follow affinity, cgroups and other ranks."""

import math
import os

import pytest

import tapeflow as tf
import tapeflow._src._native as _native
from tapeflow._src.runtime import cgroups, threads


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a", {"b/cpu.max": "100000 100000"}, math.inf),
        ("0::/seen/from/outside", {"cpu.max": "300000 100000"}, 3),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50", "cpu/a/cpu.cfs_period_us": "100"},
            0.5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("2:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": "1", "cpu/a/cpu.cfs_period_us": "1"}, math.inf),
        ("nonsense", {"cpu.max": "5 0"}, math.inf),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cores):
    assert cgroups.cpu_quota(*fake_cgroups(tmp_path, membership, files)) == cores


def fake_cgroups(root, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return str(root), str(root / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/a/b", {"a/memory.max": "2000", "a/b/memory.max": "8000"}, 2000),
        ("0::/a b", {"a b/memory.max": "2000", "c/memory.max": "1000"}, 2000),
        ("0::/seen/from/outside", {"memory.max": "3000"}, 3000),
        ("4:memory:/a/b\n0::/", {"memory/a/memory.limit_in_bytes": "500"}, 500),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("3:cpu:/a", {"memory/a/memory.limit_in_bytes": "500"}, None),
    ],
)
def test_cgroup_memory_limit(tmp_path, membership, files, limit):
    assert cgroups.memory_limit(*fake_cgroups(tmp_path, membership, files)) == limit


def test_a_buffer_past_the_memory_limit_is_refused(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setattr(cgroups, "memory_limit", lambda: 32 << 20)
            cgroups.apply_memory_limit()
        assert tf.range(1 << 20).numpy()[-1] == (1 << 20) - 1
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf.range(10 << 20).numpy()
    finally:
        cgroups.apply_memory_limit()
    assert int(tf.range(10 << 20)[-1]) == (10 << 20) - 1


EIGHT = set(range(8))


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "count"),
    [
        (EIGHT, math.inf, [], 8),
        (EIGHT, 2.5, [], 3),
        ({4, 5}, 6, [], 2),
        (EIGHT, 0.1, [], 1),
        (EIGHT, math.inf, [EIGHT] * 3, 2),
        (set(range(6)), math.inf, [set(range(6))] * 3, 2),
        (EIGHT, 4, [EIGHT] * 2, 2),
        (EIGHT, math.inf, [EIGHT] * 20, 1),
        ({0, 1, 2}, math.inf, [{0, 1, 2}, {3, 4, 5}], 3),  # The launcher has divided them already.
    ],
)
def test_available_cores(monkeypatch, allowed, quota, ranks, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setattr(threads, "_neighbours", ranks)
    assert threads.available_cores() == count


def test_setting_the_count():
    settings = tf.config.threading
    try:
        settings.set_intra_op_parallelism_threads(3)
        for bad, error in ((-1, ValueError), (1.5, TypeError)):
            with pytest.raises(error):
                settings.set_intra_op_parallelism_threads(bad)
        assert settings.get_intra_op_parallelism_threads() == _native.thread_count() == 3
    finally:
        settings.set_intra_op_parallelism_threads(0)
    assert _native.thread_count() == min(threads.available_cores(), 256)
