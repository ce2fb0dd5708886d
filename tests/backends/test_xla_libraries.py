"""The libraries that stand on the transforms, on XLA, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.stablehlo import on_xla

import tapeflow as tf

pytest.importorskip("jaxlib", reason="needs the xla extra")
X = np.array([0.5, 1.0, 2.0])


def test_taylor_mode():
    terms = on_xla(lambda x: tf.func.jet(tf.sin, (x,), ([x * 0 + 1, x * 0, x * 0],))[1], X)
    assert_allclose(terms, [np.cos(X), -np.sin(X), -np.cos(X)])


def test_a_solver_inside_a_loop_stays_in_the_module_and_reports_failure():
    def roots(squares):
        return tf.map_fn(lambda a: tf.func.fixed_point(lambda x: (x + a / x) / 2, a), squares)

    assert_allclose(on_xla(roots, X), np.sqrt(X))
    with pytest.raises(tf.func.ConvergenceError, match="converge"):
        on_xla(roots, -X * 3)


def test_a_call_whose_alarm_only_warns_gives_its_results(device):
    def norms(x):
        return tf.func.per_example_norms(lambda w, x: tf.reduce_sum(w * x), x[0], x)

    with tf.device(device):
        last, batches = tf.Variable(np.float16([0])), np.float16([[[3, 4]], [[6e4, 6e4]]])
    step = tf.function(lambda x: last.assign_add(tf.map_fn(norms, x)[0]))
    with pytest.warns(RuntimeWarning, match="too large"):
        step(batches)
    assert last.numpy().tolist() == [5] and last.device == device


def test_a_sparse_jacobian():
    jacobian = tf.func.sparse_jacobian(lambda x: x[1:] * x[:-1])
    assert_allclose(on_xla(lambda x: jacobian(x).values, X), [1, 0.5, 2, 1])


def test_a_function_of_any_size_updates_a_variable(device):
    with tf.device(device):
        total = tf.Variable(np.float64(0))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64)])
    def add_median(x):
        total.assign_add(tf.sort(x)[tf.shape(x)[0] // 2])

    for size in (3, 5, 3):
        add_median(np.arange(size, 0.0, -1))
    assert float(total) == 2 + 3 + 2
