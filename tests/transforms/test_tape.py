"""GradientTape, ForwardAccumulator, tf.gradients and sparse gradients."""

import concurrent.futures
import itertools
import math
import weakref

import numpy as np
import pytest
from support.derivatives import grad, jvp
from support.wrappers import both_ways

import tapeflow as tf
from tapeflow.autodiff import ForwardAccumulator


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-6)


@both_ways
@pytest.mark.parametrize("modes", list(itertools.product([grad, jvp], repeat=3)))
def test_third_derivatives_in_every_order_of_modes(wrap, modes):
    f = tf.function(lambda x: x * tf.exp(2 * x))
    for mode in modes:
        f = mode(f)
    close(wrap(f)(tf.constant(0.3, tf.float64)), (12 + 8 * 0.3) * math.exp(0.6))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([grad, jvp], repeat=2)))
def test_nested_derivatives_do_not_confuse_their_perturbations(outer, inner):
    one = tf.constant(1.0)
    assert float(outer(lambda x: x * inner(lambda y: x + y)(tf.identity(one)))(one)) == 1


class TestTape:
    def test_nests_intermediates_and_output_gradients(self):
        x, unused = tf.Variable([1.0, 2.0]), tf.Variable(3.0)
        with tf.GradientTape(persistent=True) as tape:
            h = x * x
            y = {"a": 3 * h, "b": h}
        found = tape.gradient(
            y, {"x": x, "h": [h], "u": unused}, {"a": np.array([1, 10]), "b": None}
        )
        close(found["h"][0], [4, 31])
        close(found["x"], [8, 124])
        assert found["u"] is None
        assert float(tape.gradient(h, unused, unconnected_gradients="zero")) == 0
        close(tape.gradient(h, h), [1, 1])
        close(tape.gradient(unused, unused), 1)
        close(tape.batch_jacobian(h[None], tf.ones([1, 1])), np.zeros((1, 2, 1)))

    def test_only_what_is_watched_while_recording_has_a_gradient(self):
        w, v, x = tf.Variable(2.0), tf.Variable(3.0), tf.constant(5.0)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            early = x * x
            tape.watch([x, v])
            with tape.stop_recording():
                hidden = v * v
            y = early + hidden + w * v * x
        dw, dv, dx = tape.gradient(y, [w, v, x])
        assert (dw, float(dv), float(dx)) == (None, 10, 6)
        assert [u is v for u in tape.watched_variables()] == [True]

    def test_the_gradient_uses_the_value_that_a_variable_had(self):
        w = tf.Variable(2.0)
        with tf.GradientTape() as tape:
            y = w * w
            w.assign_add(3.0)
            y += w * w
        w.assign(0.0)
        assert float(tape.gradient(y, w)) == 4 + 10

    def test_a_tape_answers_once_unless_persistent_reset_or_entered_again(self):
        w, tape = tf.Variable(2.0), tf.GradientTape()
        for _ in range(2):
            with tape:
                forgotten = w * w
                tape.reset()
                y = forgotten + 3 * w
            assert float(tape.gradient(y, w)) == 3
            with pytest.raises(RuntimeError, match="persistent"):
                tape.gradient(y, w)

    def test_mistakes_are_named_and_do_not_use_the_tape_up(self):
        w = tf.Variable([1.0, 2.0])
        with tf.GradientTape() as tape:
            with pytest.raises(ValueError, match="already recording"), tape:
                pass
            with pytest.raises(ValueError, match="not a float"):
                tape.watch(1.0)
            y = w * w
            with pytest.raises(tf.errors.InvalidArgumentError):
                y + tf.ones([3])
            with pytest.raises(tf.errors.InvalidArgumentError):
                tf.gather(y, [5])
        for error, arguments in [
            (TypeError, (None, w)),
            (ValueError, (y, [None])),
            (ValueError, (y, w, tf.ones([3]))),
            (ValueError, (y, w, None, "nothing")),
        ]:
            with pytest.raises(error):
                tape.gradient(*arguments)
        with pytest.raises(RuntimeError, match="not recording"), tape.stop_recording():
            pass
        close(tape.gradient(y, w), [2, 4])

    def test_a_used_tape_frees_its_values(self):
        x = tf.constant(1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = tf.exp(x)
            y, reference = h * h, weakref.ref(h)
        del h
        assert reference() is not None
        tape.gradient(y, [x, tf.constant(1.0)])
        assert reference() is None

    def test_each_thread_has_its_own_tapes(self):
        w = tf.Variable(2.0)

        def slope(n):
            with tf.GradientTape() as tape:
                y = sum(w * w for _ in range(50 * n))
            return float(tape.gradient(y, w))

        with tf.GradientTape() as idle, concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(slope, range(1, 9))) == [200 * n for n in range(1, 9)]
        assert idle.watched_variables() == ()

    def test_a_million_ops(self):
        y = x = tf.constant(1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            for _ in range(500_000):
                y = -y + x
        assert float(tape.gradient(y, x)) == 1


class TestAccumulator:
    @both_ways
    def test_variables_and_unconnected_results(self, wrap):
        w, x = tf.Variable([1.0, 2.0]), tf.constant(3.0)

        def run():
            with ForwardAccumulator({"w": w, "x": x}, {"w": np.eye(2)[0], "x": 2.0}) as accumulator:
                y, other = w * w * x, tf.ones([2]) * 2
            assert accumulator.jvp(other) is None and accumulator.jvp(w * 2) is None
            return accumulator.jvp([y, other], unconnected_gradients="zero")

        close(wrap(run)(), [[8, 8], [0, 0]])

    def test_mistakes(self):
        x = tf.constant([1.0, 2.0])
        for primals, tangents in [([x, x], [x, x]), ([x], [x, x]), (x, tf.ones([3])), (1.0, x)]:
            with pytest.raises(ValueError):
                ForwardAccumulator(primals, tangents)
        with ForwardAccumulator(x, x) as outer, pytest.raises(ValueError, match="already"), outer:
            pass

    def test_a_tangent_dies_with_its_tensor(self):
        x = tf.constant(1.0)
        with ForwardAccumulator(x, x) as accumulator:
            y = tf.sin(x)
            reference = weakref.ref(accumulator.jvp(y))
            del y
            assert reference() is None


class TestSymbolic:
    def test_reaches_arguments_variables_and_captures(self):
        w, c = tf.Variable(2.0), tf.constant(3.0)

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def f(x):
            h = x * w
            y = h * h * c + h
            unconnected = tf.gradients(h, c, unconnected_gradients="zero")
            held = tf.gradients([y, h], [h, x], [2 * x, None], stop_gradients=h)
            assert held[1] is None
            return tf.gradients(y, [x, w, c]), held[0], unconnected

        (dx, dw, dc), dh, (zero,) = f(tf.constant([1.0, 2.0]))
        close(dx, [26, 50])
        close([dw, dc, zero], [63, 20, 0])
        close(dh, [27, 101])

    def test_hessians_and_long_chains(self):
        @tf.function
        def f(x):
            y = x
            for _ in range(1200):
                y = tf.identity(y)
            return tf.hessians(y[0] * y[0] * y[1], x)[0]

        close(f(tf.constant([3.0, 5.0])), [[10, 6], [6, 0]])

    def test_through_a_loop(self):
        @tf.function
        def f(x):
            y = tf.while_loop(lambda y: y < 20, lambda y: (y * x,), (x,))[0]
            (slope,) = tf.gradients(y, x)
            return slope, tf.gradients(slope, x)[0]

        close(f(tf.constant(3.0)), [27, 18])

    def test_needs_a_trace(self):
        with pytest.raises(RuntimeError, match="GradientTape"):
            tf.gradients(tf.ones([]), tf.ones([]))


class TestIndexedSlices:
    TABLE = np.arange(10.0).reshape(5, 2)
    EXPECTED = [[0, 0], [5, 7], [0, 0], [24, 28], [0, 0]]

    @staticmethod
    def loss(table):
        rows = tf.gather(table, [3, 1, 3])
        return tf.reduce_sum(rows * rows) + tf.reduce_sum(tf.nn.embedding_lookup(table, [[1]]))

    @both_ways
    @pytest.mark.parametrize("inner", [lambda f: f, tf.function, lambda f: lambda v: f(v.value())])
    def test_lookups_give_the_rows_that_they_read(self, wrap, inner):
        table = tf.Variable(self.TABLE)

        def run():
            with tf.GradientTape() as tape:
                y = inner(self.loss)(table)
            return tape.gradient(y, table)

        g = wrap(run)()
        assert isinstance(g, tf.IndexedSlices) and g.shape == [5, 2]
        assert sorted(g.indices.numpy()) == [1, 1, 3, 3] and g.values.shape == [4, 2]
        close(tf.convert_to_tensor(g), self.EXPECTED)

    @pytest.mark.parametrize("axis", [0, 1])
    def test_an_unknown_number_of_indices(self, axis):
        table = tf.Variable(np.ones((3, 3)))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
        def gradient(ids):
            return grad(lambda t: tf.gather(t, ids, axis=axis))(table)

        g = gradient([2, 0, 2])
        assert isinstance(g, tf.Tensor if axis else tf.IndexedSlices)
        close(g, np.moveaxis(np.outer([1, 0, 2], [1, 1, 1]), 0, axis))

    @both_ways
    def test_other_uses_make_the_gradient_dense(self, wrap):
        for f, expected in [
            (lambda t: self.loss(t) + tf.reduce_sum(t), np.add(self.EXPECTED, 1)),
            (lambda t: self.loss(tf.abs(t)), self.EXPECTED),
            (lambda t: t[tf.constant(2)], np.eye(5)[2][:, None] * [1, 1]),
        ]:
            g = wrap(grad(f))(tf.constant(self.TABLE))
            assert isinstance(g, tf.Tensor)
            close(g, expected)

    def test_higher_orders(self):
        table = tf.Variable(self.TABLE)
        accumulator = ForwardAccumulator(table, np.ones((5, 2)))
        with accumulator, tf.GradientTape(persistent=True) as outer:
            g = grad(self.loss)(table)
        curvature = np.array([0, 2, 0, 4, 0])[:, None] * [1, 1]
        close(accumulator.jvp(g), curvature)
        close(outer.gradient(g, table, self.TABLE), curvature * self.TABLE)
        close(tf.reshape(outer.jacobian(g, table), [10, 10]), np.diag(curvature.ravel()))

    def test_ops_take_it_as_a_tensor(self):
        slices = tf.IndexedSlices(tf.constant([[1.0], [2.0]]), tf.constant([2, 2]), [3, 1])
        close(tf.ones([3, 1]) + -slices, [[1], [1], [-2]])
        with pytest.raises(ValueError, match="dense_shape"):
            tf.convert_to_tensor(tf.IndexedSlices(slices.values, slices.indices))


def test_a_wrapper_stands_for_its_variable_as_a_source():
    class Boxed:
        def __tf_tensor__(self, dtype=None, name=None):
            return tf.convert_to_tensor(variable, dtype)

    variable, box = tf.Variable(3.0, trainable=False), Boxed()

    def square(x):
        return tf.convert_to_tensor(x) ** 2

    with tf.GradientTape() as tape:
        tape.watch(box)
        y = square(box)
    assert tape.gradient(y, box) == 6
    assert tf.function(lambda: tf.gradients(square(box), box)[0])() == 6
    assert tf.func.grad(square)(box) == 6


@pytest.mark.parametrize(
    "same",
    [
        lambda x: tf.reshape(x, [2]),
        lambda x: x[:],
        lambda x: tf.transpose(x),
        lambda x: tf.split(x, 1)[0],
        lambda x: tf.concat([x], 0),
        tf.function(lambda x: x),
    ],
)
@pytest.mark.parametrize("kind", [tf.constant, tf.Variable])
def test_an_op_that_changes_nothing_still_gives_a_new_tensor(same, kind):
    x = kind([1.0, 2.0])

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = same(x)
            z = x * y
        return tape.gradient(z, y)

    for found in slope(x), tf.function(slope)(x), tf.function(lambda: slope(x))():
        np.testing.assert_array_equal(found, [1, 2])
