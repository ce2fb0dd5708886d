"""Kernels load wherever memory is free, and need no helper that the process may lack."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from support.scripts import check_script

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir.interpreter import build

FAR_APART = """
import ctypes, mmap
import numpy as np
import tapeflow as tf

x = np.linspace(-1, 1, 40, dtype="float32")
tf.tanh(x)
large = np.empty(5 << 30, np.uint8)  # Never touched, so it takes no memory.
pages = [mmap.mmap(-1, 1)]
while ctypes.addressof(ctypes.c_char.from_buffer(pages[-1])) > large.ctypes.data:
    pages.append(mmap.mmap(-1, 1))
pages[0].close()  # Now one page is free above the array, and all others are below it.
assert np.allclose(tf.exp(x), np.exp(x))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's order of mappings")
def test_kernels_link_beside_a_large_mapping():
    done = subprocess.run([sys.executable, "-c", FAR_APART], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def cast_without_f16c(x, dtype):
    host = target.host()
    if not host.triple.startswith("x86_64"):
        pytest.skip("needs an x86 processor")
    oldest = dataclasses.replace(host, cpu="x86-64", features="", vector_bytes=16, registers=16)
    tensor = tf.constant(x)
    with target.overridden(oldest):
        program = compile_program(build(lambda x: [tf.cast(x, dtype)], [tensor.type]))
    return program(tensor)[0].numpy()


def assert_same_numbers(got, want):
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def test_every_float16_widens_without_f16c():
    got = cast_without_f16c(EVERY_FLOAT16, tf.float32)
    with np.errstate(invalid="ignore"):
        assert_same_numbers(got, EVERY_FLOAT16.astype(np.float32))


def test_float32_rounds_to_float16_without_f16c():
    exact = np.append(EVERY_FLOAT16[:0x7C00].astype(np.float32), np.float32(1 << 16))
    ties = (exact[:-1] + exact[1:]) / 2
    near_ties = [np.nextafter(ties, np.float32(end)) for end in (0, np.inf)]
    extremes = np.float32([1e-45, 1e-20, 1e5, 3e38, np.inf, np.nan])
    x = np.concatenate([exact, ties, *near_ties, extremes])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        assert_same_numbers(cast_without_f16c(x, tf.float16), x.astype(np.float16))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("spare", [1 << 20, 3 << 20])
def test_compiling_without_memory_raises_and_works_later(tmp_path, spare):
    script = f"""
        x = tf.ones([300, 300]) + 1
        f = tf.function(lambda x: tf.reduce_sum(tf.tanh(x @ x)))
        f.get_concrete_function(x)
        exhausted = MemoryError, tf.errors.ResourceExhaustedError  # An import, which needs memory.
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + {spare}, limits[1]))
        try:
            f(x)
            sys.exit("there was enough memory")
        except exhausted:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert f(x) == 300 * 300
    """
    check_script(tmp_path, script, TAPEFLOW_CACHE_DIR="")
