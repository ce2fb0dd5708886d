"""Reordered products keep the accuracy of what was written, and its repairs stay rare and small."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.ir.interpreter import build, interpret


def draw(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def optimized(function, *arrays):
    return optimize(build(lambda *xs: [function(*xs)], [tf.constant(x).type for x in arrays]))


def largest(graph):
    """The most elements in any value of a graph, or of the graphs inside it."""
    own = [x.type.size for node in graph.nodes for x in node.outputs]
    return max([0, *own, *(largest(inner) for node in graph.nodes for inner in node.graphs)])


def repairs(graph, *arrays):
    """Whether each guard of the graph takes its slow arm."""
    indices = [node.inputs[0] for node in graph.nodes if node.primitive is branch]
    return [not index for index in interpret(graph.pruned(indices), arrays)]


def clipped(x, y):
    def loss(w, example):
        return tf.reduce_sum((example[0] @ w) * example[1])

    return tf.func.clipped_gradient(loss, tf.zeros([256, 256], x.dtype), (x, y), 1.0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_ordinary_data_needs_no_repair_and_a_repair_stores_no_batch_of_gradients(tokens, dtype):
    x, y = (draw(4, tokens, 256, seed=seed, dtype=dtype) for seed in (1, 2))
    y[1] = 0  # Padding is ordinary too.
    graph = optimized(clipped, x, y)
    assert largest(graph) == 256 * 256
    assert repairs(graph, x, y) == [False, False]


def test_an_example_that_cancels_is_repaired_in_its_norm_and_in_the_sum():
    x, y = (draw(4, 2, 256, seed=seed) for seed in (1, 2))
    x[2, 1], y[2, 1] = x[2, 0], -y[2, 0]
    assert repairs(optimized(clipped, x, y), x, y) == [True, True]


def test_a_guard_does_not_store_the_windows_of_a_convolution():
    def norms(w, images):
        def loss(w, image):
            return tf.reduce_sum(tf.sin(tf.nn.conv2d(image[None], w, 1, "VALID")))

        return tf.func.per_example_norms(loss, w, images)

    graph = optimized(norms, draw(3, 3, 16, 64), draw(8, 4, 4, 16))
    (guard,) = [n for n in graph.nodes if n.primitive is branch]
    assert max(x.type.size for x in guard.inputs) < 8 * (2 * 2) * (3 * 3 * 16)


@pytest.mark.parametrize("rows", [300, 2100])  # The larger product is repaired row by row.
def test_the_norm_of_a_low_rank_difference(rows):
    u, v = draw(rows, 4), draw(4, rows)
    a, b = np.concatenate([u, -(u + 1e-4 * draw(rows, 4, seed=1))], 1), np.concatenate([v, v])
    found = tf.function(lambda a, b: tf.reduce_sum(tf.square(a @ b)))(a, b)
    assert_allclose(found, np.square(a.astype(float) @ b).sum(), rtol=1e-3)


def test_a_chain_is_taken_as_written_where_its_first_product_cancels():
    def chain(a, b, c):
        return (a @ b) @ c

    u, v, c = draw(300, 2), draw(2, 300), draw(300, 3)
    a, b = np.concatenate([u, -1.0001 * u], 1), np.concatenate([v, v])
    graph = optimized(chain, a, b, c)
    assert repairs(graph, a, b, c) == [True]
    assert repairs(graph, draw(300, 4), b, c) == repairs(graph, a, 0 * b, c) == [False]


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float16, 1e3), (np.float32, 1e25), (float, 1e200)]
)
def test_factors_of_opposite_scales(dtype, scale):
    a, b = draw(8, 784, dtype=dtype) * dtype(scale), draw(8, 20, dtype=dtype) / dtype(scale)
    f = tf.function(lambda a, b: tf.reduce_sum(tf.square(tf.einsum("bi,bj->bij", a, b)), [1, 2]))
    expected = np.square(np.einsum("bi,bj->bij", a.astype(float), b.astype(float))).sum((1, 2))
    assert_allclose(f(a, b), expected, rtol=2e-3)


def test_a_sum_that_is_taken_before_a_product_does_not_overflow_float16():
    a, b = np.full((4, 100), 1000, np.float16), np.full((1, 5), 1e-2, np.float16)
    found = tf.function(lambda a, b: a @ tf.broadcast_to(b, [100, 5]))(a, b)
    assert_allclose(found, np.full((4, 5), 1000), rtol=2e-3)


def test_products_that_cancel_at_each_step_of_a_loop_do_not_overflow_float16():
    def step(total, pair):
        x, y = pair
        return total + tf.einsum("i,j->ij", x, x) + tf.einsum("i,j->ij", x, y)

    x = np.full((20, 16), 100, np.float16)  # Each product alone sums to 200,000.
    f = tf.function(lambda x, y: tf.foldl(step, (x, y), tf.zeros([16, 16], tf.float16)))
    assert_allclose(f(x, -x), np.zeros((16, 16)))
