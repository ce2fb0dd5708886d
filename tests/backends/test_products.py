"""Matrix products in every way that they are blocked. Small integers make the sums exact."""

import contextlib

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.runtime.backend import forget_programs


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


@contextlib.contextmanager
def small_caches(vector_bytes=64, registers=32):
    """A processor on which small matrices already take several blocks."""
    small = target.like_host(vector_bytes, registers, first_cache=2 << 10, core_cache=16 << 10)
    with target.overridden(small):
        forget_programs()
        try:
            yield
        finally:
            forget_programs()


@pytest.mark.parametrize(
    ("vector_bytes", "registers", "dtype"),
    [(64, 32, np.float32), (32, 16, np.float64)],
)
def test_products_are_exact_at_every_edge(vector_bytes, registers, dtype):
    rng = np.random.default_rng(0)
    tiny, small, medium, large = (4, 16), (16, 64), (64, 256), (256, 400)
    with small_caches(vector_bytes, registers):
        for ranges in [(tiny, large, medium), (medium, medium, medium), (medium, tiny, small)]:
            for _ in range(12):
                m, n, k = (int(rng.integers(*bounds)) for bounds in ranges)
                x, y = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
                np.testing.assert_array_equal(tf.matmul(x, y), x @ y)
                np.testing.assert_array_equal(tf.matmul(x.T, y, transpose_a=True), x @ y)
                np.testing.assert_array_equal(tf.matmul(x, y.T, transpose_b=True), x @ y)


def test_a_narrow_result_leaves_its_neighbours_alone():
    """Each head's rows end inside a vector, where those of the next head begin."""
    x, y = integers(3, 20, 300), integers(3, 300, 21)
    with small_caches():
        got = tf.function(lambda x, y: tf.einsum("hik,hkj->ihj", x, y))(x, y)
    np.testing.assert_array_equal(got, (x @ y).transpose(1, 0, 2))
