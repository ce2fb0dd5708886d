"""TensorArray, eagerly and through traced loops and branches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow._src._native import allocated_bytes

X = np.array([[0.5, -1.0], [-2.0, 3.0], [1.5, 0.25], [4.0, 1.0]])
MODES = {
    "eager": lambda f: f,
    "traced": tf.function,
    "unknown sizes": lambda f: tf.function(f, [tf.TensorSpec([None, None], tf.float64)]),
}
in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
either_kind = pytest.mark.parametrize("grows", [False, True], ids=["fixed", "growing"])


def running_products(x, grows):
    count = tf.shape(x)[0]
    rows = tf.TensorArray(x.dtype, count, dynamic_size=grows).unstack(x)

    def body(i, product, results):
        product *= rows.read(i)
        return i + 1, product, results.write(i, product)

    results = tf.TensorArray(x.dtype, 0 if grows else count, dynamic_size=grows)
    return tf.while_loop(lambda i, *_: i < count, body, (0, tf.ones_like(x[0]), results))[2].stack()


def value_and_gradient(f):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return y, tape.gradient(y, x)

    return both


@in_every_mode
@either_kind
def test_reading_and_writing_in_a_loop(mode, grows):
    y, slope = mode(value_and_gradient(lambda x: running_products(x, grows)))(tf.constant(X))
    products = np.cumprod(X, axis=0)
    assert_allclose(y, products)
    assert_allclose(slope, np.cumsum(products[::-1], axis=0)[::-1] / X)


def positive_rows(x):
    def step(kept, row):
        return tf.cond(row[0] > 0, lambda: kept.write(kept.size(), row * row), lambda: kept)

    return tf.foldl(step, x, tf.TensorArray(x.dtype, 0, dynamic_size=True)).stack()


@in_every_mode
def test_growing_under_a_condition(mode):
    y, slope = mode(value_and_gradient(positive_rows))(tf.constant(X))
    assert_allclose(y, X[X[:, 0] > 0] ** 2)
    assert_allclose(slope, 2 * X * (X[:, :1] > 0))
    assert mode(positive_rows)(tf.constant(-np.abs(X))).shape[0] == 0


@in_every_mode
@either_kind
def test_scatter_gather_and_concat(mode, grows):
    def f(x):
        array = tf.TensorArray(x.dtype, 1 if grows else 5, dynamic_size=grows)
        array = array.scatter([4, 0, 3, 1], x)
        return array.gather([3, 2]), array.concat(), array.size()

    picked, joined, size = mode(f)(tf.constant(X))
    assert_array_equal(picked, [X[2], [0, 0]])
    assert_array_equal(joined, np.concatenate([X[1], X[3], [0, 0], X[2], X[0]]))
    assert (int(size), size.dtype) == (5, tf.int32)


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_elements_of_different_shapes(mode):
    def f(x):
        array = tf.TensorArray(x.dtype, 2, infer_shape=False).split(x, [1, 3])
        return array.write(0, array.read(1)[:2]).concat()

    assert_array_equal(mode(f)(tf.constant(X)), X[[1, 2, 1, 2, 3]])


@either_kind
def test_elements_of_different_shapes_in_a_loop(grows):
    def f(x, lengths):
        start = tf.TensorArray(x.dtype, 3, dynamic_size=grows, infer_shape=False).write(0, x[:2])
        loop = lambda i, _: i < 3, lambda i, a: (i + 1, a.write(i, x[: lengths[i - 1]])), (1, start)
        return tf.while_loop(*loop)[1]

    traced, x, ragged = tf.function(f), tf.constant(X), tf.constant([3, 1])
    y, slope = tf.function(value_and_gradient(lambda v: f(v, ragged).concat()))(x)
    assert_array_equal(y, X[[0, 1, 0, 1, 2, 0]])
    assert_array_equal(slope[:, 0], [3, 2, 1, 0])
    assert_array_equal(tf.function(lambda i: f(x, ragged).read(i))(tf.constant(2)), X[:1])
    assert_array_equal(traced(x, ragged).read(1), X[:3])
    assert_array_equal(traced(x, tf.constant([2, 2])).stack(), [X[:2]] * 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot stack"):
        traced(x, ragged).stack()


@either_kind
@pytest.mark.parametrize("values", [X, X[:, 0]], ids=["vectors", "scalars"])
def test_elements_that_may_differ_but_do_not(grows, values):
    @tf.function
    def f(x):
        rows = tf.TensorArray(x.dtype, 4, dynamic_size=grows, infer_shape=False)
        source, positions = rows.unstack(x), tf.range(4)
        return tf.foldl(lambda a, i: a.write(i, source.read(3 - i)), positions, rows).stack()

    assert_array_equal(f(values), values[::-1])


@either_kind
def test_static_shapes_are_kept(grows):
    @tf.function(input_signature=[tf.TensorSpec([4, None, 3])])
    def f(x):
        start = tf.TensorArray(x.dtype, 4, dynamic_size=grows)
        array = tf.while_loop(
            lambda i, _: i < 4, lambda i, a: (i + 1, a.write(i, x[i])), (0, start)
        )[1]
        assert array.read(0).shape == [None, 3]
        assert array.stack().shape == [None if grows else 4, None, 3]
        return array.stack()

    assert_array_equal(f(tf.ones([4, 2, 3])), np.ones((4, 2, 3)))


@either_kind
def test_a_write_in_a_trace_leaves_the_old_array_as_it_was(grows):
    @tf.function
    def f(i):
        old = tf.TensorArray(tf.int32, 2, dynamic_size=grows).write(i, 1)
        return old.write(i, 2).read(i), old.read(i)

    assert_array_equal(f(tf.constant(1)), [2, 1])


@either_kind
def test_an_array_passes_in_and_out_of_a_function(grows):
    store = tf.function(lambda array, i: array.write(i, tf.fill([2], i)))
    array = tf.TensorArray(tf.int32, 3, dynamic_size=grows)
    array = store(store(array, tf.constant(2)), tf.constant(1))
    assert_array_equal(array.write(0, [7, 7]).stack(), [[7, 7], [1, 1], [2, 2]])


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_bad_positions_and_values(mode):
    def array(grows=False):
        return tf.TensorArray(tf.float32, 2, dynamic_size=grows).write(0, 1.0)

    for bad in (-1, 2):
        for use in (lambda i: array().write(i, 1.0).stack(), lambda i: array(True).read(i)):
            with pytest.raises(tf.errors.InvalidArgumentError):
                mode(use)(tf.constant(bad))
    with pytest.raises(ValueError, match="must agree"):
        mode(lambda: array().write(1, [1.0]))()
    with pytest.raises(tf.errors.InvalidArgumentError, match="int32"):
        mode(lambda: array().write(1, tf.constant(1)))()
    with pytest.raises(ValueError, match="cannot unstack 3"):
        mode(lambda: array().unstack([1.0, 2.0, 3.0]))()


def nested_reads(x):
    def body(i, total):
        pair = tf.cond(x[i, 0] > 0, lambda: x[i] * x[i // 2], lambda: x[i])
        return i + 1, tf.foldl(lambda inner, k: inner + x[k], tf.stack([i, 0]), total + pair)

    return tf.while_loop(lambda i, _: i < len(x), body, (0, x[0]))[1]


@pytest.mark.parametrize(
    "loop",
    [lambda x: running_products(x, False), lambda x: running_products(x, True), nested_reads],
    ids=["fixed", "growing", "nested"],
)
def test_a_step_costs_its_slice_in_the_gradient_too(loop):
    f = tf.function(value_and_gradient(loop))

    def allocated(steps):
        x = tf.ones([steps, 128])
        f(x)  # Tracing allocates too.
        before = allocated_bytes()
        f(x)[1].numpy()
        return allocated_bytes() - before

    # Linear cost gives 16, and a copy at each step 256.
    assert allocated(3200) < 80 * allocated(200)


@pytest.mark.filterwarnings("ignore:cannot vectorize")
def test_a_growing_array_in_a_map_that_falls_back_to_a_loop():
    @tf.function
    def total(x):
        terms = tf.TensorArray(x.dtype, size=0, dynamic_size=True)
        for i in tf.range(3):
            terms = terms.write(i, x[i] * tf.reduce_sum(x[: i + 1]))
        return tf.reduce_sum(terms.stack())

    x, hessian = np.array([[0.5, -0.3, 0.8], [1.0, 2.0, 3.0]]), 1 + np.eye(3)
    np.testing.assert_allclose(tf.vectorized_map(tf.func.grad(total), x), x @ hessian)
    np.testing.assert_allclose(tf.function(tf.func.jacrev(tf.func.grad(total)))(x[0]), hessian)


@tf.function
def last_term(x):
    """x[0]**2 * x[1]**3, by way of a growing array."""
    terms = tf.TensorArray(x.dtype, size=0, dynamic_size=True).write(0, x[0]).write(1, x[1])
    for i in tf.range(2, 5):
        terms = terms.write(i, terms.read(i - 1) * terms.read(i - 2))
    return terms.stack()[-1]


def hessian_of_last_term(x):
    a, b = x
    return np.array([[2 * b**3, 6 * a * b**2], [6 * a * b**2, 6 * a**2 * b]])


def test_a_map_widens_a_growing_array_that_is_the_same_for_all_examples():
    def slope(x):
        return tf.func.jvp(last_term, [x], [np.array([1.0, 0.0])])[1]

    expected = [hessian_of_last_term(x)[0] for x in X]
    assert_allclose(tf.vectorized_map(tf.func.grad(slope), X), expected)


def test_a_hessian_through_a_growing_array_at_unknown_rank():
    hessian = tf.function(
        tf.func.jacrev(tf.func.grad(last_term)), [tf.TensorSpec(None, tf.float64)]
    )
    assert_allclose(hessian(X[1]), hessian_of_last_term(X[1]))


def test_a_laplacian_through_a_growing_array():
    assert_allclose(tf.func.laplacian(last_term)(X[1]), np.trace(hessian_of_last_term(X[1])))


@either_kind
def test_the_gradient_goes_through_an_array_that_a_function_returned(grows):
    @tf.function
    def squares(x, count):
        array = tf.TensorArray(x.dtype, 4, dynamic_size=grows)
        for i in tf.range(count):
            array = array.write(i, x[i] ** 2)
        return array

    def f(x):
        array = squares(x, tf.constant(3))
        return array.read(1) + array.write(3, x[0]).stack()[3]

    assert_allclose(value_and_gradient(f)(tf.constant(X))[1], [[1, 1], 2 * X[1], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    "other",
    [
        lambda: tf.TensorArray(tf.float32, 3).write(0, [2.0]),
        lambda: tf.TensorArray(tf.float32, 2).write(0, [2.0, 3.0]),
        lambda: tf.TensorArray(tf.float32, 1, dynamic_size=True).write(2, [2.0]),
        lambda: tf.TensorArray(tf.float32, 3, infer_shape=False).write(1, [2.0]),
    ],
    ids=["size", "element shape", "growing", "free shapes"],
)
@pytest.mark.parametrize("construct", ["branch", "loop"])
def test_arms_and_steps_may_give_different_arrays(other, construct):
    def f(flag):
        first = tf.TensorArray(tf.float32, 2).write(0, [1.0])
        if construct == "branch":
            array = tf.cond(flag, other, lambda: first)
        else:
            array = tf.while_loop(lambda go, _: go, lambda *_: (False, other()), (flag, first))[1]
        return array.size(), array.stack()

    traced = tf.function(f)
    for flag in map(tf.constant, (False, True)):
        for found, expected in zip(traced(flag), f(flag), strict=True):
            assert_array_equal(found, expected, strict=True)


@in_every_mode
def test_free_shapes_with_empty_rows(mode):
    def f(x):
        array = tf.TensorArray(x.dtype, 4, infer_shape=False).unstack(x[:, :0])
        return array.read(0), array.stack(), array.write(tf.shape(x)[1], x[0]).concat()

    row, table, joined = mode(f)(tf.constant(X))
    assert (row.shape, table.shape, joined.numpy().tolist()) == ([0], [4, 0], X[0].tolist())
