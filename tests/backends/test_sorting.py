"""Native sorting and selection, against NumPy's stable sort."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.interpreter import build, interpret
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.sorting import argsort

pytestmark = pytest.mark.usefixtures("forbid_references")

NAMES = "bool int8 int16 int32 int64 uint8 uint32 uint64 float16 bfloat16 float32 float64"


def rows(dtype, length):
    """Any bits, few values, close values with one far away, and values in and against order."""
    rng = np.random.default_rng(length)
    if dtype.is_bool:
        return rng.random((2, length)) < 0.3
    unsigned = np.dtype(f"u{dtype.size}")
    bits = np.frombuffer(rng.bytes(length * dtype.size), unsigned)
    close = np.append(bits[1:] >> 5 * dtype.size, np.iinfo(unsigned).max // 3).astype(unsigned)
    few = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1] if dtype.is_floating else [0, 1, 100]
    ramp = (np.arange(length) * 100 // length).astype(dtype.numpy)
    ties = rng.choice(few, length).astype(dtype.numpy)
    kinds = np.stack([bits.view(dtype.numpy), close.view(dtype.numpy), ties, ramp, ramp[::-1]])
    return kinds if length > 1000 else np.concatenate([kinds, kinds[:, ::-1]])


@pytest.fixture(params=[16, 32, 64])
def vector_bytes(request):
    """The width decides which rows go through a network."""
    with target.overridden(target.like_host(request.param, 32)):
        yield request.param


@pytest.mark.parametrize("name", NAMES.split())
def test_orders_are_stable_and_put_nan_last(name, vector_bytes):
    dtype = dtypes.as_dtype(name)
    long = [140_000] if name in ("float32", "int64") and vector_bytes == 64 else []
    for length in (1, 7, 32, 65, 1000, *long):
        x = rows(dtype, length)
        for descending, kept in ((False, length), (True, length), (True, 1), (False, length // 9)):

            def first(x, descending=descending, kept=kept):
                return [layout.narrow(argsort(x, descending), 1, 0, kept)]

            graph = build(first, [from_numpy(x).type])
            (got,), (want,) = compile_program(graph)(from_numpy(x)), interpret(graph, [x])
            np.testing.assert_array_equal(to_numpy(got), want, f"{length} {descending} {kept}")


def test_top_k_does_not_sort_whole_rows():
    x = tf.constant(np.arange(100.0) * 37 % 100)
    with tf.profiler.Profile() as profile:
        assert tf.function(lambda x: tf.math.top_k(x, 2).values)(x).numpy().tolist() == [99, 98]
    assert "first_sorted" in profile.table()
