"""Sparse and ragged tensors in tapes, functions, loops, maps and callbacks."""

import sys

import numpy as np
import pytest
from support.comparisons import assert_close
from support.derivatives import check_derivatives

import tapeflow as tf

ROWS = [[3.0, 1.0, 4.0], [], [5.0]]
SQUARES = [[9.0, 1.0, 16.0], [], [25.0]]
ANY_ROWS = tf.RaggedTensorSpec([None, None])


@pytest.fixture
def rows():
    return tf.ragged.constant(ROWS)


@pytest.fixture
def matrix(rows):
    return rows.to_sparse()


def dense(x):
    return tf.sparse.to_dense(x).numpy().tolist()


def both_ways(f):
    return f, tf.function(f)


def test_a_gradient_has_the_structure_of_its_source(rows, matrix):
    with tf.GradientTape() as tape:
        tape.watch({"rows": rows})
        y = rows * rows
    assert tape.gradient(y, [rows], output_gradients=rows)[0].to_list() == [[18, 2, 32], [], [50]]
    gradient = tf.func.grad(lambda x: tf.sparse.reduce_sum(tf.square(x)))(matrix)
    assert dense(gradient) == [[6, 2, 8], [0, 0, 0], [10, 0, 0]]


def test_forward_mode_takes_and_gives_ragged_tangents(rows):
    with tf.autodiff.ForwardAccumulator(rows, tf.ones_like(rows)) as accumulator:
        y = rows * rows
    assert accumulator.jvp(y).to_list() == [[6, 2, 8], [], [10]]
    product = tf.func.hvp(lambda x: tf.reduce_sum(x * x), (rows,), (rows,))
    assert product.to_list() == [[6, 2, 8], [], [10]]


def test_a_derivative_with_other_rows_is_refused(rows):
    other = tf.ragged.constant([[1.0], [1.0, 1.0], [1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows differ"):
        tf.autodiff.ForwardAccumulator(rows, other)
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows differ"):
        tf.func.vjp(tf.identity, rows)[1](other)


@pytest.mark.parametrize("jacobian", [tf.func.jacrev, tf.func.jacfwd])
def test_a_jacobian_is_that_of_the_entries(rows, jacobian):
    assert_close(jacobian(tf.square)(rows), np.diag(np.float32([6, 2, 8, 10])))


def test_ragged_rules_differentiate_twice():
    structure = tf.ragged.constant([[[0, 0], [0]], [], [[0]]])

    def f(xs):
        x = structure.with_flat_values(xs[0])
        x = tf.nn.softmax(x) * tf.reduce_logsumexp(x, 2, keepdims=True)
        return [tf.reduce_mean(x, 1).flat_values]

    check_derivatives(lambda xs: tf.function(f)(xs), [np.array([0.3, -0.2, 0.9, 0.5])], 2)


def test_the_number_of_entries_causes_no_new_trace(rows, matrix):
    f = tf.function(lambda x, y: (x + 1, y * 2))
    f(rows, matrix)
    x, y = f(rows[:, :1], tf.sparse.eye(3))
    assert x.to_list() == [[4], [], [6]] and y.shape == [3, 3] and dense(y)[1] == [0, 2, 0]
    assert f.experimental_get_tracing_count() == 1


def test_reduce_retracing_opens_the_dense_shape():
    f = tf.function(lambda x: x * 2.0, reduce_retracing=True)
    assert [f(tf.sparse.eye(n)).shape for n in (2, 3, 4)] == [[2, 2], [3, 3], [4, 4]]
    assert f.experimental_get_tracing_count() == 2


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_custom_gradient_takes_and_gives_ragged_tensors(rows, wrap):
    doubled = tf.custom_gradient(lambda x: (x * 2, lambda upstream: upstream * x))
    with tf.GradientTape() as tape:
        tape.watch(rows)
        y = wrap(doubled)(rows)
    assert tape.gradient(y, rows).to_list() == ROWS


def test_a_graph_differentiates_and_fetches_them():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.ragged.constant(ROWS)
        (gradient,), matrix = session.run([tf.gradients(x * x, x), x.to_sparse()])
    tf.test.TestCase().assertAllEqual(gradient, [[6, 2, 8], [], [10]])
    assert dense(matrix)[0] == ROWS[0]


def test_a_signature_takes_what_fits_and_no_more(rows, matrix):
    f = tf.function(tf.square, [ANY_ROWS])
    assert f(rows).to_list() == SQUARES and f(rows[:1]).shape == [1, None]
    assert f.experimental_get_tracing_count() == 1
    concrete = f.get_concrete_function()
    assert concrete(rows).to_list() == SQUARES
    assert concrete.structured_input_signature[0][0] == ANY_ROWS
    for wrong in matrix, rows[None], [[1.0], [0, 1]], tf.cast(rows, tf.int32):
        with pytest.raises(TypeError, match="must match RaggedTensorSpec"):
            f(wrong)


def test_a_size_in_a_spec_is_checked_when_it_becomes_known(matrix):
    inner = tf.function(tf.sparse.to_dense, [tf.SparseTensorSpec([None, 3])])
    outer = tf.function(lambda x: inner(x), [tf.SparseTensorSpec([None, None])])
    assert outer(matrix).shape == [3, 3]
    with pytest.raises(tf.errors.InvalidArgumentError, match="expected a SparseTensor of shape"):
        outer(tf.sparse.eye(2))


def test_the_sizes_that_a_spec_knows_stay_known():
    f = tf.function(lambda x: tf.sparse.to_dense(x))
    assert f.get_concrete_function(tf.SparseTensorSpec([None, 3, 3])).output_shapes == [None, 3, 3]


def test_branches_may_differ_in_structure(rows, matrix):
    @tf.function
    def choose(flag):
        if flag:
            return rows, matrix
        return rows[1:], tf.sparse.eye(2)

    x, y = choose(tf.constant(False))
    assert x.to_list() == ROWS[1:] and dense(y) == [[1, 0], [0, 1]]
    assert choose(tf.constant(True))[1].shape == [3, 3]


def test_a_loop_carries_rows_that_grow_and_has_a_gradient(rows):
    @tf.function
    def doubled(x, steps):
        for _ in tf.range(steps):
            x = tf.concat([x, x * 2], 1)
        return x

    with tf.GradientTape() as tape:
        tape.watch(rows)
        y = doubled(rows, tf.constant(2))
    assert y[2].numpy().tolist() == [5, 10, 10, 20]
    assert tape.gradient(y, rows).to_list() == [[9, 9, 9], [], [9]]


def test_a_for_statement_goes_over_the_rows(rows):
    @tf.function(input_signature=[ANY_ROWS])
    def digits(x):
        number = 0.0
        for row in x:
            number = 10 * number + tf.reduce_sum(row)
        return number

    assert float(digits(rows)) == 805


@pytest.mark.parametrize("f", both_ways(lambda x: tf.map_fn(lambda r: (r * r, tf.size(r)), x)))
def test_map_fn_over_ragged_rows(rows, f):
    with tf.GradientTape() as tape:
        tape.watch(rows)
        squares, sizes = f(rows)
    assert squares.to_list() == SQUARES and sizes.numpy().tolist() == [3, 0, 1]
    assert tape.gradient(squares, rows).to_list() == [[6, 2, 8], [], [10]]


def test_map_fn_stacks_by_a_spec(matrix):
    spec = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
    assert tf.map_fn(tf.range, [2, 0], fn_output_signature=spec).to_list() == [[0, 1], []]
    assert tf.map_fn(tf.range, tf.range(0), fn_output_signature=spec).to_list() == []
    assert dense(tf.map_fn(tf.negative, matrix))[2] == [-5, 0, 0]
    with pytest.raises(TypeError, match="fn_output_signature"):
        tf.map_fn(tf.sparse.from_dense, tf.eye(2))


def test_vectorized_map_returns_composites(rows, matrix):
    x, y = tf.vectorized_map(lambda k: (rows * k, matrix * k), tf.constant([1.0, -1.0]))
    assert x[1].to_list() == [[-3, -1, -4], [], [-5]] and dense(y)[1][0] == [-3, -1, -4]


def test_per_example_gradients_of_ragged_examples(rows):
    with pytest.warns(RuntimeWarning, match="sparse or ragged rows"):
        found = tf.func.per_example_gradients(
            lambda w, row: w[0] * tf.reduce_sum(row), tf.ones([2]), rows
        )
    assert found.numpy().tolist() == [[8, 0], [0, 0], [5, 0]]


def test_callbacks_and_prints_see_whole_tensors(rows, capsys):
    @tf.function
    def f(x):
        tf.print({"x": x}, output_stream=sys.stdout)
        return tf.py_function(lambda x, k: x * x + k, [x, 0.0], ANY_ROWS)

    assert f(rows).to_list() == SQUARES
    assert capsys.readouterr().out == f"{{'x': <tf.RaggedTensor {ROWS}>}}\n"
