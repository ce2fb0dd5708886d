"""Vectorized maps and Jacobians: masks, chunks, and falling back to a loop."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow._src._native import current_hooks, set_hooks
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.transforms import jacobians
from tapeflow._src.wiring.hook_types import Hooks

X = np.random.default_rng(0).uniform(-1, 1, (5, 3))
W = np.random.default_rng(1).uniform(-1, 1, (3, 3))


def loops_in(function, x):
    return sum(
        node.primitive.name == "loop" for node in trace_function(function, [x.type]).graph.nodes
    )


def layers(x):
    return tf.tanh(tf.tanh(x @ W) @ W)


def layers_jacobian():
    hidden = np.tanh(X @ W)
    return np.einsum("bo,ho,bh,ih->boi", 1 - np.tanh(hidden @ W) ** 2, W, 1 - hidden**2, W)


def full_jacobian(x, **options):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layers(x)
    return tape.jacobian(y, x, **options)


FULL = np.einsum("boi,bc->boci", layers_jacobian(), np.eye(5))


@pytest.mark.parametrize("chunk", [1, 4, 5, 100])
def test_a_jacobian_in_chunks(chunk):
    x = tf.constant(X)
    assert_allclose(full_jacobian(x, parallel_iterations=chunk), FULL, atol=1e-12)
    assert loops_in(lambda v: full_jacobian(v, parallel_iterations=chunk), x) == (chunk < 15)


def test_a_jacobian_is_only_cut_when_it_is_over_the_budget(monkeypatch):
    x = tf.constant(X)
    assert loops_in(full_jacobian, x) == 0
    monkeypatch.setattr(jacobians, "MEMORY_BUDGET", 1000)
    assert loops_in(full_jacobian, x) == 1
    assert loops_in(lambda v: full_jacobian(v, parallel_iterations=15), x) == 0
    assert_allclose(full_jacobian(x), FULL, atol=1e-12)


def test_an_eager_jacobian_is_compiled_once():
    full_jacobian(tf.constant(X))
    other = tf.constant(2 * X)
    hooks = current_hooks()
    set_hooks(Hooks(**vars(hooks) | {"compile": None}))
    try:
        assert full_jacobian(other).shape == FULL.shape
    finally:
        set_hooks(hooks)


@pytest.mark.parametrize("shape", [[5, 3], [None, 3], None])
@pytest.mark.parametrize("options", [{}, {"use_pfor": False}, {"parallel_iterations": 2}])
def test_jacobians_of_staged_values(shape, options):
    @tf.function(input_signature=[tf.TensorSpec(shape, tf.float64)])
    def f(x):
        y, unused = layers(x), tf.zeros_like(x)
        full, nothing = tf.parallel_for.jacobian(y, [x, unused], **options)
        by_row = tf.parallel_for.batch_jacobian(y, x, **options)
        assert nothing is None
        assert tf.parallel_for.batch_jacobian(y, unused, **options) is None
        assert shape is None or (full.shape, by_row.shape) == (shape * 2, [*shape, 3])
        hessian = tf.parallel_for.jacobian(tf.parallel_for.jacobian(x**3, x, **options), x)
        return full, by_row, tf.reduce_sum(hessian, [0, 1, 2, 3])

    for actual, expected in zip(f(X), (FULL, layers_jacobian(), 6 * X), strict=True):
        assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("mode", [lambda f: f, tf.function])
def test_pfor_and_for_loop_take_a_count_that_is_a_tensor(mode):
    def body(i):
        return {"row": tf.gather(X, i) * 2, "index": i}

    def f(count):
        dtypes = {"row": tf.float64, "index": tf.int32}
        chunked = tf.parallel_for.pfor(body, count, parallel_iterations=2)
        return (
            tf.parallel_for.pfor(body, count),
            chunked,
            tf.parallel_for.for_loop(body, dtypes, count),
        )

    for count in (0, 3):
        for result in mode(f)(tf.constant(count)):
            assert_array_equal(result["row"], 2 * X[:count])
            assert_array_equal(result["index"], np.arange(count))


def test_examples_that_skip_a_loop_cannot_hang_or_fail_in_it():
    def halvings(n):
        def body(k, count):  # The inner loop would never end for a negative number.
            inner = tf.while_loop(lambda m: m != 0, lambda m: [m // 2], [k])[0]
            return k // 2 + inner, count + 12 // k

        return tf.while_loop(lambda k, _: k > 0, body, (n, 0))[1]

    numbers = tf.constant([-1, 6, 0, 1])
    assert_array_equal(tf.vectorized_map(halvings, numbers), [0, 2 + 4 + 12, 0, 12])
    assert tf.vectorized_map(halvings, numbers[:0]).shape == [0]


def test_a_check_only_sees_the_examples_that_reach_it():
    def checked_root(u):
        tf.Assert(u > 0, [u])
        return tf.sqrt(u)

    def roots(limit):
        return tf.vectorized_map(
            lambda u: tf.cond(u > limit, lambda: checked_root(u), lambda: u),
            tf.constant([4.0, -1.0]),
            fallback_to_while_loop=False,
        )

    assert_array_equal(roots(0), [2, -1])
    with pytest.raises(tf.errors.InvalidArgumentError):
        roots(-2)


def test_a_print_under_a_mask_runs_for_one_example_after_another(capsys):
    def shout(u):
        return tf.cond(u > 0, lambda: (tf.print(u), u)[1], lambda: -u)

    assert_array_equal(tf.vectorized_map(shout, tf.constant([1, -2, 3]), warn=False), [1, 2, 3])
    assert capsys.readouterr().err.split() == ["1", "3"]


def positive_sum(row):
    return tf.reduce_sum(tf.boolean_mask(row, row > 0) ** 2)


def test_a_size_that_varies_by_example_falls_back_with_one_warning():
    x = tf.constant(X)
    with warnings.catch_warnings(record=True) as caught, tf.GradientTape() as tape:
        warnings.simplefilter("always")
        tape.watch(x)
        y = tf.vectorized_map(positive_sum, x)
        slope = tape.gradient(y, x)
    assert_allclose(y, (np.maximum(X, 0) ** 2).sum(1))
    assert_allclose(slope, 2 * np.maximum(X, 0))
    assert len(caught) == 1
    assert "boolean_mask" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_the_fallback_can_be_silenced_or_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tf.vectorized_map(positive_sum, X, warn=False)
    with pytest.raises(ValueError, match="cannot vectorize boolean_mask"):
        tf.vectorized_map(positive_sum, X, fallback_to_while_loop=False)
    with pytest.raises(ValueError, match="cannot stack"):
        tf.vectorized_map(lambda row: tf.boolean_mask(row, row > 0), X, warn=False)


def test_assignments_inside_a_map():
    total, calls = tf.Variable(0.0, name="total"), tf.Variable(0)
    with pytest.warns(RuntimeWarning, match="total"):
        sums = tf.vectorized_map(lambda u: total.assign_add(u), tf.constant([1.0, 2.0, 3.0]))
    assert_array_equal(sums, [1, 3, 6])
    tf.vectorized_map(lambda u: (calls.assign_add(1), u)[1], tf.ones([3]))
    assert (float(total), int(calls)) == (6, 1)


def halved_if_large(u):
    if u > 1:
        return u * 0.5
    return u


def test_python_branches_in_a_mapped_function_are_converted():
    x = tf.constant([0.5, 4.0])
    assert_array_equal(tf.vectorized_map(halved_if_large, x), [0.5, 2])
    assert_array_equal(tf.function(tf.map_fn)(halved_if_large, x), [0.5, 2])


def test_an_argument_of_size_one_serves_every_example():
    assert_allclose(tf.vectorized_map(lambda pair: pair[0] * pair[1], (X, X[:1])), X * X[:1])
    with pytest.raises(ValueError, match="first size"):
        tf.vectorized_map(lambda pair: pair[0], (X, X[:2]))
