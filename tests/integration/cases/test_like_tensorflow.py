"""What programs written for TensorFlow rely on. Each test passes there."""

import dataclasses

import numpy as np
import pytest

import tapeflow as tf

v1 = tf.compat.v1


# Work behind stop_gradient


@pytest.mark.parametrize("compiled", [False, True])
def test_rule_fed_only_by_stop_gradient_is_not_called(compiled):
    @tf.custom_gradient
    def opaque(x):
        def refuse(upstream):
            raise RuntimeError("this block has no derivative")

        return 2 * x, refuse

    block = tf.function(opaque) if compiled else opaque
    w = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        loss = w * block(tf.stop_gradient(w))
    assert float(tape.gradient(loss, w)) == 6


# Silent wrong behaviour


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_case_with_no_match_and_no_default_raises(wrap):
    pick = wrap(
        lambda n: tf.case([(n == 1, lambda: tf.constant(10)), (n == 2, lambda: tf.constant(20))])
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        pick(tf.constant(7))


def test_changing_an_argument_container_is_not_silently_lost():
    @tf.function
    def record(log, x):
        log["loss"] = 2 * x

    log = {}
    try:
        record(log, tf.constant(1.0))
    except ValueError:
        return
    assert "loss" in log


def test_watched_variables_come_in_order_of_creation():
    first, second = tf.Variable(1.0), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        _ = 3 * second + first
    assert [float(v) for v in tape.watched_variables()] == [1, 2]


@pytest.mark.parametrize("construct", ["cond", "while_loop"])
def test_control_dependency_on_outer_op_inside_a_body_runs(construct):
    with tf.Graph().as_default(), v1.Session() as session:
        count = tf.Variable(0)
        bump = count.assign_add(1)

        def step(n):
            with tf.control_dependencies([bump]):
                return n + 1

        n = v1.placeholder(tf.int32, [])
        if construct == "cond":
            out = tf.cond(n < 1, lambda: step(n), lambda: n)
        else:
            out = tf.while_loop(lambda n: n < 1, lambda n: [step(n)], [n])
        session.run(count.initializer)
        session.run(out, {n: 0})
        assert session.run(count) == 1


# None where TensorFlow gives zeros


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "max_pool"])
def test_second_derivative_of_piecewise_linear_op_is_zeros(name):
    op = getattr(tf.nn, name)
    if name == "max_pool":

        def op(x):
            return tf.nn.max_pool1d(x[None, :, None], 2, 2, "VALID")

    x = tf.Variable([-1.0, 2.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = op(x)
        slope = inner.gradient(y, x)
    curvature = outer.gradient(slope, x)
    assert curvature is not None and curvature.numpy().tolist() == [0, 0]


def test_gradient_penalty_of_relu_net_reaches_the_bias():
    kernel, bias, x = tf.Variable(tf.ones([2, 3])), tf.Variable(tf.zeros([3])), tf.ones([4, 2])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = tf.nn.relu(x @ kernel + bias)
        penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
    for variable, gradient in zip(
        [kernel, bias], outer.gradient(penalty, [kernel, bias]), strict=False
    ):
        variable.assign_sub(0.1 * gradient)


def test_unread_tensor_array_element_has_zero_gradient():
    @tf.function
    def slopes(a, b):
        cells = tf.TensorArray(tf.float32, 2).write(0, a).write(1, b)
        return tf.gradients(cells.read(0), [a, b])

    assert [g is not None for g in slopes(tf.constant(1.0), tf.constant(2.0))] == [True, True]


def test_loop_variable_used_only_behind_stop_gradient_has_zero_gradient():
    @tf.function
    def slope(rate):
        def body(total, rate):
            return (total + tf.stop_gradient(rate), tf.stop_gradient(rate))

        return tf.gradients(tf.while_loop(lambda total, _: total < 5, body, (0.0, rate))[0], rate)[
            0
        ]

    assert slope(tf.constant(2.0)) is not None


# Programs that are refused


@pytest.mark.parametrize("loop", ["for", "while"])
def test_value_first_assigned_in_a_loop_may_change_size(loop):
    @tf.function
    def by_for(n):
        for k in tf.range(n):
            prefix = tf.range(k)
        return prefix

    @tf.function
    def by_while(n):
        k = 0
        while k < n:
            prefix = tf.range(k)
            k += 1
        return prefix

    assert (by_for if loop == "for" else by_while)(tf.constant(3)).numpy().tolist() == [0, 1]


def test_while_loop_may_hold_the_only_return():
    @tf.function  # noqa: RET503
    def first_step(n):
        while n > 0:
            return n + 5

    assert int(first_step(tf.constant(1))) == 6


def test_operators_defer_to_the_right_operand():
    class Interval:
        def __radd__(self, left):
            return "interval sum"

        def __rmatmul__(self, left):
            return "operator product"

    assert tf.ones([2, 2]) + Interval() == "interval sum"
    assert tf.ones([2, 2]) @ Interval() == "operator product"


@dataclasses.dataclass
class Scaled:
    unit: str
    amount: object

    def __tf_flatten__(self):
        return (self.unit,), (self.amount,)

    @classmethod
    def __tf_unflatten__(cls, static, parts):
        return cls(*static, *parts)


def test_nest_opens_classes_with_the_flatten_protocol():
    assert tf.nest.flatten(Scaled("m", 4)) == [4]


def test_function_returns_classes_with_the_flatten_protocol():
    double = tf.function(lambda s: Scaled(s.unit, 2 * s.amount))
    assert float(double(Scaled("m", tf.constant(4.0))).amount) == 8


def test_concrete_function_takes_the_names_of_its_specs():
    concrete = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([], name="pixels"))
    assert float(concrete(pixels=tf.constant(1.0))) == 2


def test_concrete_function_takes_flattened_arguments():
    spec = tf.TensorSpec([])
    concrete = tf.function(lambda pair: pair[0] - pair[1]).get_concrete_function((spec, spec))
    assert float(concrete(tf.constant(5.0), tf.constant(2.0))) == 3


@pytest.mark.parametrize("kind", ["generator", "dict values"])
def test_add_n_takes_any_iterable(kind):
    losses = {"fit": tf.constant(1.0), "decay": tf.constant(2.0)}
    terms = losses.values() if kind == "dict values" else (v for v in losses.values())
    assert float(tf.add_n(terms)) == 3


def test_eager_variable_has_an_initializer_attribute():
    assert tf.Variable(1.0).initializer is None


def test_tensor_array_of_free_shapes_holds_empty_rows_in_a_trace():
    @tf.function
    def first_row():
        return tf.TensorArray(tf.float32, 3, infer_shape=False).unstack(tf.zeros([3, 0])).read(0)

    assert first_row().shape == [0]


def test_nest_opens_dict_views():
    assert tf.nest.flatten({"a": 1, "b": [2, 3]}.values()) == [1, 2, 3]


def test_cond_returns_indexed_slices_without_a_dense_shape():
    @tf.function
    def pick(flag, rows):
        return tf.cond(
            flag,
            lambda: tf.IndexedSlices(rows, tf.constant([4])),
            lambda: tf.IndexedSlices(-rows, tf.constant([4])),
        ).values

    assert pick(tf.constant(False), tf.ones([1])).numpy().tolist() == [-1]


def test_gather_takes_none_for_batch_dims():
    assert tf.gather([[1, 2]], [1], axis=1, batch_dims=None).numpy().tolist() == [[2]]


def test_gather_nd_takes_batch_dims_as_a_tensor():
    assert tf.gather_nd(
        [[1, 2], [3, 4]], [[1], [0]], batch_dims=tf.constant([1])
    ).numpy().tolist() == [2, 3]


# tf.test


def test_compute_gradient_works_in_a_graph():
    with tf.Graph().as_default(), v1.Session():
        (exact,), (estimate,) = tf.test.compute_gradient(
            tf.square, [tf.constant([3.0], tf.float64)]
        )
    assert np.allclose(exact, estimate)


def test_test_case_session_leaves_eager_code_eager():
    case, x = tf.test.TestCase(), tf.constant(2.0)
    with case.cached_session():
        assert case.evaluate(x) == 2 and tf.executing_eagerly()


def test_assert_all_equal_compares_strings_in_a_graph():
    with tf.Graph().as_default():
        tf.test.TestCase().assertAllEqual([b"a"], [b"a"])


# Protocols that other libraries use


class Boxed:
    """Wraps a variable and offers both protocols, as a Keras variable does."""

    def __init__(self, variable):
        self.variable = variable

    def __tf_tensor__(self, dtype=None, name=None):
        return tf.convert_to_tensor(self.variable, dtype)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.variable.numpy(), dtype)


def test_gradient_flows_through_the_tf_tensor_protocol():
    v = tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        y = tf.reduce_sum(tf.convert_to_tensor(Boxed(v)) ** 2)
    gradient = tape.gradient(y, v)
    assert gradient is not None
    assert gradient.numpy().tolist() == [2.0, 4.0]


def test_a_tensor_takes_attributes():
    y = tf.sigmoid(tf.constant([0.5]))
    y._note = "logits"
    assert y._note == "logits"


def test_a_symbolic_tensor_takes_attributes():
    @tf.function
    def f(x):
        y = tf.sigmoid(x)
        y._note = x
        return y._note

    assert float(f(tf.constant(2.0))) == 2.0


def test_dtypes_are_in_the_dtypes_namespace():
    assert tf.dtypes.float32 == tf.float32
    assert tf.dtypes.int32 == tf.int32


def test_the_enums_that_variable_takes_are_public():
    v = tf.Variable(
        1.0,
        aggregation=tf.VariableAggregation.MEAN,
        synchronization=tf.VariableSynchronization.AUTO,
    )
    assert v.aggregation == tf.VariableAggregation.MEAN


def test_concrete_function_is_called_without_its_bound_python_argument():
    class Settings:
        scale = 3.0

    def apply(settings, x):
        return settings.scale * x

    settings = Settings()
    concrete = tf.function(apply).get_concrete_function(settings, tf.constant(1.0))
    assert float(concrete(tf.constant(2.0))) == 6.0


def test_concrete_function_outlives_the_python_object_it_was_traced_for():
    class Settings:
        scale = 3.0

    def apply(x, settings):
        return settings.scale * x

    concrete = tf.function(apply).get_concrete_function(tf.constant(1.0), Settings())
    assert float(concrete(tf.constant(2.0))) == 6.0


def test_concrete_function_reports_a_wrong_dtype_as_invalid_argument():
    concrete = tf.function(lambda x: x + x).get_concrete_function(tf.constant(1.0))
    with pytest.raises(tf.errors.InvalidArgumentError):
        concrete(tf.constant(1))


def test_eager_while_loop_leaves_a_python_counter_without_a_dtype():
    _, total = tf.while_loop(
        lambda i, total: i < 4, lambda i, total: (i + 1, total + i), (0, tf.constant(0, tf.int64))
    )
    assert int(total) == 6


def test_branches_may_differ_in_static_shape():
    pick = tf.function(lambda flag: tf.cond(flag, lambda: tf.ones([2]), lambda: tf.ones([3])))
    assert pick(tf.constant(False)).shape == [3]
