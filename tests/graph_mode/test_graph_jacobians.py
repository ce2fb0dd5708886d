"""tf.parallel_for in graphs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow import parallel_for

v1 = tf.compat.v1
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "graph_jacobians.py"))
SMALL = BENCHMARK["Sizes"](batch=3, width=4, depth=2, hessian_width=2, image=8, filters=2)


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as made:
        yield made


@pytest.mark.parametrize("name", BENCHMARK["PROBLEMS"])
def test_pfor_equals_for_loop(name):
    (first, at_once), (second, in_turn) = (BENCHMARK["prepare"](name, SMALL, x) for x in (1, 0))
    for tensor, found, expected in zip(
        at_once, first.run(at_once), second.run(in_turn), strict=True
    ):
        assert tensor.shape == expected.shape
        assert np.any(expected)
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_body_may_make_variables(session):
    x, layer = tf.constant([[1.0, 2.0], [3.0, 4.0]]), v1.layers.Dense(1)
    rows = parallel_for.pfor(lambda i: tf.gradients(layer(x[i][None]), layer.kernel)[0], 2)
    assert [v.name for v in v1.trainable_variables()] == ["dense/kernel:0", "dense/bias:0"]
    v1.global_variables_initializer().run()
    assert_allclose(rows.eval()[..., 0], x.eval())


@pytest.mark.parametrize("use_pfor", [True, False])
@pytest.mark.parametrize("derive", [parallel_for.jacobian, parallel_for.batch_jacobian])
def test_an_unconnected_input_gives_none(session, derive, use_pfor):
    assert derive(tf.constant([[1.0]]), tf.constant([[2.0]]), use_pfor) is None


def test_batch_sizes_are_checked_before_the_connection(session):
    with pytest.raises(ValueError, match="Need first dimension of output"):
        parallel_for.batch_jacobian(tf.ones([3, 2]), tf.ones([2, 2]))
    x = v1.placeholder(tf.float32, [None, 2])
    rows = parallel_for.batch_jacobian(x[1:], x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
        rows.eval({x: np.ones([3, 2])})
