"""einops works on tensors as it does on arrays: eagerly, traced, and at unknown sizes."""

import subprocess
import sys

import einops
import numpy as np
import pytest
from support.comparisons import assert_close

import tapeflow as tf

X = np.random.default_rng(0).normal(size=(2, 4, 6))


def patterns(x):
    packed, shapes = einops.pack([x, x[:, 0], x[:, :, :2]], "b *")
    return [
        einops.rearrange(x, "b (h p) w -> (b p) w h", p=2),
        einops.rearrange([x, 2 * x], "n ... w -> w (n ...)"),
        einops.reduce(x, "b h (w 2) -> b w", "mean"),
        einops.reduce(x, "b h w -> 1 h", "max"),
        einops.repeat(x[0, 0], "w -> (w h) 2", h=einops.parse_shape(x, "_ h _")["h"]),
        einops.einsum(x, x, "b h w, b k w -> h k"),
        packed,
        *einops.unpack(packed, shapes, "b *"),
    ]


@pytest.mark.parametrize("shape", ["eager", [2, 4, 6], [None, None, None]], ids=str)
def test_patterns_give_what_they_give_on_arrays(shape):
    traced = shape != "eager"
    f = tf.function(patterns, [tf.TensorSpec(shape, tf.float64)]) if traced else patterns
    results = f(tf.constant(X))
    assert all(isinstance(y, tf.Tensor) for y in results)
    assert_close(results, patterns(X))


def test_gradients_flow_to_a_variable():
    v = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = einops.reduce(v, "b h w -> b", "mean")
    assert_close(tape.gradient(y, v), np.full(X.shape, 1 / 24))


@pytest.mark.parametrize(
    "imports", ["einops, tapeflow", "tapeflow; assert 'einops' not in sys.modules; import einops"]
)
def test_the_order_of_imports_does_not_matter(imports):
    code = f"import sys, {imports}; einops.parse_shape(tapeflow.constant([1]), 'a')"
    subprocess.run([sys.executable, "-c", code], check=True)
