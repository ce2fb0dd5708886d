"""An op refuses a dtype for positions that would wrap or round them, and takes any other."""

import numpy as np
import pytest

import tapeflow as tf

# Each gives the largest position or count that it can, which is n, for a vector that it makes.
OPS = {
    "argmax": (lambda n: np.arange(n + 1), lambda x, d: tf.argmax(x, output_type=d)),
    "argmin": (lambda n: -np.arange(n + 1), lambda x, d: tf.argmin(x, output_type=d)),
    "top_k": (lambda n: np.arange(n + 1), lambda x, d: tf.nn.top_k(x, index_type=d).indices[0]),
    "searchsorted": (np.arange, lambda x, d: tf.searchsorted(x, [9999], out_type=d)[0]),
    "unique": (lambda n: np.arange(n + 1), lambda x, d: tf.unique(x, d).idx[-1]),
    "unique_with_counts": (np.ones, lambda x, d: tf.unique_with_counts(x, d).count[0]),
}
CASES = [(name, tf.int8, 127) for name in OPS] + [
    ("top_k", tf.float16, 2048),
    ("top_k", tf.bfloat16, 256),
    ("searchsorted", tf.float16, 2048),
]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "unknown_size"])
@pytest.mark.parametrize(("name", "dtype", "limit"), CASES)
def test_positions_are_exact_up_to_the_limit_and_refused_beyond(name, dtype, limit, traced):
    make, apply = OPS[name]

    def function(x):
        return apply(x, dtype)

    if traced:
        function = tf.function(function, input_signature=[tf.TensorSpec([None], tf.int32)])
    result = function(tf.constant(make(limit).astype(np.int32)))
    assert result.dtype == dtype
    assert float(result) == limit
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot hold"):
        function(tf.constant(make(limit + 1).astype(np.int32)))


@pytest.mark.parametrize("maxlen", [[3, 3], np.array([3, 3]), tf.constant([3, 3])])
def test_sequence_mask_needs_a_scalar_maxlen(maxlen):
    with pytest.raises(ValueError, match="maxlen must be a scalar"):
        tf.sequence_mask([1, 2], maxlen)
