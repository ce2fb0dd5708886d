"""Branches and loops: values, variables, effects, unknown shapes and bad input."""

import functools
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.derivatives import grad, jvp

import tapeflow as tf
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import interpret

X = np.array([0.5, -1.25, 2.0])
MODES = {
    "eager": lambda f: f,
    "traced": tf.function,
    "unknown size": lambda f: tf.function(f, [tf.TensorSpec([None], tf.float64)]),
    "unknown rank": lambda f: tf.function(f, [tf.TensorSpec(None, tf.float64)]),
}
in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def power(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (0, tf.ones_like(x)))[1]


@in_every_mode
def test_derivatives_of_a_loop(mode):
    x = tf.constant(X)
    assert_allclose(mode(grad(grad(lambda v: power(v, 4))))(x), 12 * X**2)
    assert_allclose(mode(jvp(lambda v: power(v, 4)))(x), 4 * X**3)
    assert_allclose(grad(mode(lambda v: power(v, 4)))(x), 4 * X**3)
    assert_allclose(mode(grad(lambda v: power(v, 0) + v))(x), np.ones(3))


@in_every_mode
def test_cond_takes_nests_and_only_runs_one_branch(mode):
    def f(x):
        return tf.cond(
            tf.reduce_sum(x) > 0,
            lambda: {"y": x * x, "n": 1, "none": None},
            lambda: {"y": x + tf.gather(x, 7), "n": 2, "none": None},
        )

    result = mode(f)(tf.constant(X))
    assert_allclose(result["y"], X * X)
    assert (int(result["n"]), result["none"]) == (1, None)
    with pytest.raises(tf.errors.InvalidArgumentError):
        mode(f)(tf.constant(-X))


@in_every_mode
def test_scan_folds_and_map(mode):
    def f(x):
        def step(a, u):
            return 2 * a + u

        one = tf.ones([], tf.float64)
        scans = (
            tf.scan(step, x),
            tf.scan(step, x, one, reverse=True),
            tf.scan(step, x, reverse=True),
        )
        pairs = tf.map_fn(lambda p: (p[0] * p[1], p[0] > 0), (x, x + 1))
        return *scans, tf.foldl(step, x), tf.foldr(step, x, one), *pairs

    expected = [0.5, -0.25, 1.5], [14, 6.75, 4], [6, 2.75, 2], 1.5, 14, X * (X + 1), X > 0
    for actual, wanted in zip(mode(f)(tf.constant(X)), expected, strict=True):
        assert_allclose(actual, wanted)


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_switch_case_and_case(mode):
    branches = {1: lambda: tf.constant(20), 0: lambda: tf.constant(10)}
    with_default = mode(lambda i: tf.switch_case(i, branches, lambda: tf.constant(-1)))
    without = mode(lambda i: tf.switch_case(i, branches))
    assert [int(with_default(tf.constant(i))) for i in (-3, 0, 1, 2)] == [-1, 10, 20, -1]
    assert [int(without(tf.constant(i))) for i in (-3, 0, 1, 2)] == [20, 10, 20, 20]

    def first(x, exclusive):
        return tf.case([(x > 2, lambda: [x]), (x > 0, lambda: [-x])], lambda: [0 * x], exclusive)

    assert [int(mode(first)(tf.constant(i), False)) for i in (3, 1, -1)] == [3, -1, 0]
    assert int(mode(first)(tf.constant(1), True)) == -1
    with pytest.raises(tf.errors.InvalidArgumentError, match="more than one"):
        mode(first)(tf.constant(3), True)
    with pytest.raises(ValueError, match="without gaps"):
        tf.switch_case(0, {0: int, 2: int})


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_maximum_iterations_and_the_structure_of_the_result(mode):
    def f(limit):
        return tf.while_loop(lambda i: i < 5, lambda i: i + 1, [0], maximum_iterations=limit)

    results = [mode(f)(tf.constant(limit)) for limit in (-1, 3, 9)]
    assert [[int(i) for i in result] for result in results] == [[0], [3], [5]]
    assert isinstance(results[0], list)


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_variables_in_loops_and_branches(mode):
    total, odd = tf.Variable(1.0), tf.Variable(0)

    def f():
        def body(i, y):
            tf.cond(i % 2 == 1, lambda: odd.assign_add(1), lambda: odd)
            y = y + total * total
            total.assign(2 * total)
            return i + 1, y

        with tf.GradientTape() as tape:
            y = tf.while_loop(lambda i, _: i < 3, body, (0, 0.0))[1]
        return y, tape.gradient(y, total)

    # Each read has a gradient in the variable, and none flows through an assignment.
    assert_allclose(mode(f)(), [1 + 4 + 16, 2 * (1 + 2 + 4)])
    assert (float(total), int(odd)) == (8, 1)


def test_a_branch_that_only_has_effects_can_be_fetched_from_a_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        flag, count = tf.compat.v1.placeholder(tf.bool), tf.Variable(0)
        step = tf.cond(flag, lambda: tf.group(count.assign_add(1)), tf.no_op)
        session.run(tf.compat.v1.global_variables_initializer())
        for value in (True, False, True):
            session.run(step, {flag: value})
        assert session.run(count) == 2


@pytest.mark.parametrize("transform", [grad, jvp, lambda f: grad(grad(f))])
@pytest.mark.parametrize("mode", ["traced", "unknown size"])
def test_derivatives_do_not_repeat_effects(capsys, transform, mode):
    def f(x):
        def body(i, y):
            tf.print("step", i)
            return i + 1, tf.cond(i > 0, lambda: (tf.print("late"), tf.sin(y))[1], lambda: y * y)

        return tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]

    MODES[mode](transform(f))(tf.constant(X))
    assert capsys.readouterr().err.split("\n") == ["step 0", "step 1", "late", ""]


def test_a_faulty_gradient_in_a_loop_only_fails_when_it_is_asked_for():
    @tf.custom_gradient
    def faulty(x):
        return 2 * x, lambda upstream: 1 / 0

    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(tf.map_fn)(faulty, x)
    assert_allclose(y, 2 * X)
    with pytest.raises(ZeroDivisionError):
        tape.gradient(y, x)


def test_each_step_draws_new_numbers_and_the_gradient_sees_the_same():
    @tf.function
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.map_fn(lambda u: u * tf.random.uniform([]), x)
        return y, tape.gradient(y, x)

    y, slope = f(tf.ones([5]))
    assert_allclose(y, slope)
    assert len(set(y.numpy())) == 5


def doubling(x):
    def body(i, y):
        return i + 1, tf.concat([y, y * y], 0)

    invariants = tf.TensorShape([]), tf.TensorShape([None])
    return tf.while_loop(lambda i, _: i < 2, body, (0, x), invariants)[1]


def positive_squares(x):
    def body(i, y):
        return i + 1, y + tf.reduce_sum(tf.boolean_mask(x, x > tf.cast(i, x.dtype)) ** 2)

    return tf.while_loop(lambda i, _: i < 2, body, (0, tf.zeros([], x.dtype)))[1]


def ragged_branches(x):
    kept = tf.cond(x[0] > 0, lambda: tf.boolean_mask(x, x > 0), lambda: x)
    return tf.reduce_sum(kept**3)


@pytest.mark.parametrize("f", [doubling, positive_squares, ragged_branches])
@pytest.mark.parametrize("transform", [lambda f: f, grad, jvp, lambda f: jvp(grad(f))])
def test_shapes_that_change_or_depend_on_data(f, transform):
    x = tf.constant(X)
    assert_allclose(tf.function(transform(f))(x), transform(f)(x))
    assert_allclose(transform(tf.function(f))(x), transform(f)(x))


def test_a_size_from_outside_keeps_a_loop_native():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def f(x):
        n = tf.shape(x)[0]
        return tf.foldl(lambda a, u: a + tf.fill([n], u), x, tf.zeros([n]))

    for n in (0, 2, 5):
        assert_array_equal(f(tf.ones([n])), np.full(n, n))
    graph = trace_function(f, [tf.ones([5]).type]).graph
    assert not graph.dynamic and "loop" in [node.primitive.name for node in graph.nodes]


def test_a_broken_invariant_is_found_at_run_time():
    @tf.function
    def f(x):
        return tf.while_loop(lambda y: tf.size(y) > 2, lambda y: [tf.boolean_mask(y, y > 0)], [x])

    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        f(tf.constant(X))


@pytest.mark.parametrize(
    ("holds", "start", "stride", "limit", "known"),
    [
        (lambda i: i < 7, 0, 2, None, True),
        (lambda i: i <= 6, 0, 3, None, True),
        (lambda i: i > -4, 1, -2, None, True),
        (lambda i: i >= 3, 1, -1, None, True),
        (lambda i: i < 9, 2, 1, 3, True),
        (lambda i: i > 0, 2**31 - 3, 1, None, False),
        (lambda i: i * i < 9, 0, 1, None, False),
    ],
)
def test_a_counter_gives_a_loop_its_length(holds, start, stride, limit, known):
    def f():
        body, start_state = lambda i, n: (i + stride, n + 1), (start, 0)
        return tf.while_loop(lambda i, _: holds(i), body, start_state, maximum_iterations=limit)

    expected = f()
    (node,) = (node for node in trace_function(f, []).graph.nodes if node.primitive.name == "loop")
    assert node.params.signature.length == (int(expected[1]) if known else None)
    assert_array_equal(tf.function(f)(), expected)


@pytest.mark.parametrize("per_example", [False, True])
def test_the_gradient_of_a_weight_is_one_product_after_the_loop(per_example):
    rng = np.random.default_rng(0)
    w, inputs = tf.constant(rng.normal(size=(8, 8)) / 3), rng.normal(size=(2, 5, 2, 8))

    def gradient(w, sequence):
        return grad(lambda w: tf.foldl(lambda h, u: tf.tanh(h @ w + u), sequence))(w)

    def f(w):
        if per_example:
            return tf.vectorized_map(lambda sequence: gradient(w, sequence), inputs)
        return gradient(w, inputs[0])

    loops = [
        n for n in optimize(trace_function(f, [w.type]).graph).nodes if n.primitive.name == "loop"
    ]
    assert loops
    assert not any(x.dims[-2:] == (8, 8) for node in loops for x in node.outputs)
    expected = np.stack([gradient(w, sequence) for sequence in inputs])
    assert_allclose(tf.function(f)(w), expected if per_example else expected[0])


def test_loops_over_strings_and_over_nothing():
    words = tf.constant(["a", "b", "c"])
    assert tf.function(tf.scan)(lambda a, b: a + b, words).numpy().tolist() == [b"a", b"ab", b"abc"]
    for mode in (MODES["eager"], tf.function):
        assert mode(tf.map_fn)(lambda row: tf.stack([row, row]), tf.zeros([0, 3])).shape == [
            0,
            2,
            3,
        ]


def test_the_native_loop_agrees_with_the_reference():
    def f(x):
        def one(u):
            count = tf.cast(tf.abs(u) * 2, tf.int32)
            values = tf.TensorArray(x.dtype, 0, dynamic_size=True).write(count, u).write(1, u)
            return tf.cond(u > 0, lambda: power(values.read(count), count), lambda: u * u)

        return tf.vectorized_map(one, tf.scan(lambda a, u: a * u, x, reverse=True) + 3 * x)

    second, x = grad(grad(f)), tf.constant(X)
    assert_allclose(
        interpret(trace_function(second, [x.type]).graph, [X])[0], tf.function(second)(x)
    )


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (lambda x: {"y": tf.cast(x, tf.int32)}, TypeError, r"\['y'\].*int32\[3\].*py:\d+.*tf.cast"),
        (lambda x: {"y": None}, ValueError, r"\['y'\].*None"),
        (lambda x: {"z": x}, ValueError, "same structure"),
    ],
)
def test_branches_and_carries_must_agree(other, error, message):
    x = tf.constant(X)
    with pytest.raises(error, match=message):
        tf.function(lambda x: tf.cond(x[0] > 0, lambda: {"y": x}, lambda: other(x)))(x)
    with pytest.raises(error, match=message):
        tf.function(tf.while_loop)(lambda _: False, lambda s: [other(s["y"])], [{"y": x}])


def test_a_carry_must_keep_its_shape():
    with pytest.raises(ValueError, match=r"\['y'\] is float64\[3\].*float64\[2\].*py:\d+"):
        tf.function(tf.while_loop)(lambda _: False, lambda s: [{"y": s["y"][:2]}], [{"y": X}])


@pytest.mark.parametrize(("other", "shape"), [([3, 4], [None, 4]), ([2], None)])
def test_a_branch_has_the_shape_that_its_arms_have_in_common(other, shape):
    def f(flag, x):
        return tf.cond(flag, lambda: tf.fill([2, 4], x), lambda: tf.fill(other, x * x))

    traced, x = tf.function(f), tf.constant(3.0)
    assert traced.get_concrete_function(tf.constant(True), x).output_shapes == tf.TensorShape(shape)
    for flag, expected, slope in ((True, np.full([2, 4], 3), 1), (False, np.full(other, 9), 6)):
        chosen = functools.partial(traced, tf.constant(flag))
        assert_array_equal(chosen(x), expected.astype(np.float32), strict=True)
        assert tf.func.grad(lambda x, g=chosen: tf.reduce_sum(g(x)))(x) == slope * expected.size


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function])
def test_a_case_with_no_match_needs_a_default(mode):
    pick = mode(lambda n: tf.case([(n == 1, lambda: n * 10), (n == 2, lambda: n * 20)]))
    assert int(pick(tf.constant(2))) == 40
    with pytest.raises(tf.errors.InvalidArgumentError, match="no condition is true"):
        pick(tf.constant(7))


def test_a_python_int_has_no_dtype_in_an_eager_loop():
    def body(i, total, seen):
        assert ~(i > 5) and i.dtype == tf.int32
        return i + 1, total + i, seen * 100_000 + int(i.numpy())

    i, total, seen = tf.while_loop(lambda i, *_: i < 4, body, (0, tf.constant(0, tf.int64), 0))
    assert (i.dtype, int(i), total.dtype, int(total)) == (tf.int32, 4, tf.int64, 6)
    assert int(seen) == np.array(10_000_200_003).astype(np.int32)


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="one element"):
        tf.cond(tf.constant([True, False]), int, int)
    with pytest.raises(TypeError, match="false_fn must be callable"):
        tf.cond(True, int, 3)
    with pytest.raises(TypeError, match="list or a tuple"):
        tf.while_loop(bool, int, tf.constant(1))
    with pytest.raises(ValueError, match="first size"):
        tf.map_fn(lambda pair: pair[0], (tf.ones([2]), tf.ones([3])))
    with pytest.raises(ValueError, match="initializer"):
        tf.foldl(tf.add, tf.zeros([0]))
    with pytest.raises(TypeError, match="int32"):
        tf.map_fn(tf.sin, tf.ones([2]), fn_output_signature=tf.int32)


def test_a_signal_ends_an_endless_loop():
    spin = tf.function(lambda x: tf.while_loop(lambda y: y > 0, lambda y: [y * 1.0], [x]))
    spin(tf.constant(0.0))
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            spin(tf.constant(1.0))
    finally:
        signal.signal(signal.SIGUSR1, before)
