"""Products of tiny matrices in specialized programs, against NumPy."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.small_products import SmallProductKernel

CASES = [
    ("bik,bkj->bij", {"b": 5, "i": 6, "k": 6, "j": 6}),
    ("bki,bjk->bij", {"b": 5, "i": 2, "k": 7, "j": 3}),  # Transposed in registers.
    ("bik,bjk->bij", {"b": 2, "i": 3, "k": 16, "j": 13}),  # Too large for that.
    ("bik,bkj->bji", {"b": 9000, "i": 3, "k": 3, "j": 3}),  # Many tasks.
    ("ik,bkj->bij", {"b": 7, "i": 5, "k": 4, "j": 5}),
    ("bik,kj->bij", {"b": 70, "i": 5, "k": 4, "j": 5}),  # The batch merges with the rows.
    ("bik,bkj->bij", {"b": 3, "i": 40, "k": 4, "j": 5}),
    ("bihk,bkhj->bhij", {"b": 3, "h": 2, "i": 4, "k": 3, "j": 4}),
    ("bik,bjk->ij", {"b": 30, "i": 6, "k": 6, "j": 6}),  # The batch is summed.
    ("ki,kj->ij", {"i": 6, "k": 100, "j": 7}),
    ("ik,kj->ij", {"i": 6, "k": 6, "j": 6}),
]


@pytest.fixture
def emitted(monkeypatch):
    kernels, make = [], SmallProductKernel.__new__

    def noting(cls, *fields):
        kernels.append(fields)
        return make(cls, *fields)

    monkeypatch.setattr(SmallProductKernel, "__new__", noting)
    # With fewer registers, the sums of the larger cases would spill, and so go to the gemm.
    with target.overridden(target.like_host(max(32, target.host().vector_bytes), 32)):
        yield kernels


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("equation, sizes", CASES)
def test_unrolled_products(emitted, equation, sizes, dtype):
    rng = np.random.default_rng(0)
    sides = equation.split("->")[0].split(",")
    x, y = (rng.integers(-9, 9, [sizes[a] for a in side]).astype(dtype) for side in sides)
    with tf.profiler.Profile():  # It keeps the program from coming out of a cache.
        result = tf.function(lambda x, y: tf.einsum(equation, x, y))(x, y)
    np.testing.assert_array_equal(result, np.einsum(equation, x, y))
    assert emitted


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
def test_operands_may_be_reversed_and_strided_views(dtype):
    x = np.random.default_rng(0).integers(-4, 4, (5, 8, 8))

    def product(x):
        return x[::-1, 1::2, ::-1] @ x[:, ::-1, 6:0:-2] + x[:, :4, :4] @ x[:, 4:, 1:7:2]

    np.testing.assert_array_equal(tf.function(product)(tf.cast(x, dtype)), product(x))


def test_the_batch_may_be_symbolic(emitted):
    @tf.function(input_signature=[tf.TensorSpec([None, 5, 5])])
    def products(x):
        return x @ x, tf.einsum("bik,bjk->ij", x, x)

    with tf.profiler.Profile():
        for count in (17, 60, 0, 1, 3000):
            x = np.random.default_rng(count).integers(-4, 4, (count, 5, 5)).astype(np.float32)
            each, total = products(x)
            np.testing.assert_array_equal(each, x @ x)
            np.testing.assert_array_equal(total, (x @ x.mT).sum(0))
            assert emitted
