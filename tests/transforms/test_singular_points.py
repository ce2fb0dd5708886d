"""A derivative that a singular point puts in doubt warns, and one that a mask guards does not."""

import contextlib
import inspect
import math
import warnings

import numpy as np
import pytest

import tapeflow as tf


@contextlib.contextmanager
def caught():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield found


def f64(value):
    return tf.constant(np.asarray(value, np.float64))


def gradient(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tf.convert_to_tensor(tape.gradient(y, x, unconnected_gradients="zero"))

    return derivative


def jacobian(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x, unconnected_gradients="zero")

    return derivative


def forward(f):
    def derivative(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y, unconnected_gradients="zero")

    return derivative


def vectorized(f):
    return lambda x: tf.vectorized_map(f, tf.stack([x + 1, x]))


FIRST = {
    "tape": gradient,
    "forward": forward,
    "compiled": lambda f: tf.function(gradient(f)),
    "compiled forward": lambda f: tf.function(forward(f)),
    "tape over function": lambda f: gradient(tf.function(f)),
    "vectorized": lambda f: vectorized(gradient(f)),
}
SECOND = {
    "jacobian of tape": lambda f: jacobian(gradient(f)),
    "tape of tape": lambda f: gradient(gradient(f)),
    "forward of tape": lambda f: forward(gradient(f)),
    "forward of forward": lambda f: forward(forward(f)),
    "compiled hessian": lambda f: tf.function(jacobian(gradient(f))),
}
MODES = FIRST | SECOND


def matern(d):
    r = math.sqrt(5) * tf.sqrt(tf.reduce_sum(d * d))
    return (1 + r + r * r / 3) * tf.exp(-r)


def rotated(v):
    angle = tf.norm(v)
    axis = tf.math.divide_no_nan(v, angle)
    return tf.sin(angle) * tf.linalg.cross(axis, f64([1, 2, 4]))[0]


def in_a_loop(f):
    def looped(x):
        def step(i, total):
            return i + 1, total + f(x * tf.cast(i, x.dtype))

        return tf.while_loop(lambda i, _: i < 3, step, (1, f64(0)))[1]

    return looped


def guarded_root(x):
    return tf.reduce_sum(tf.where(x > 0, tf.sqrt(x) ** 3, 0))


def guarded_norm(x):
    squares = tf.reduce_sum(x * x)
    return tf.where(squares > 0, tf.sqrt(squares), 0)


DOUBTFUL = {
    "squared norm": lambda x: tf.norm(x) ** 2,
    "matern": matern,
    "rotation": rotated,
    "exp of log": lambda x: tf.reduce_sum(tf.exp(tf.math.log(x))),
    "loop": in_a_loop(matern),
    "branch": lambda x: tf.cond(x[0] < 5, lambda: matern(x), lambda: x[0]),
}
MASKED = {
    "where": guarded_root,
    "where after a sum": guarded_norm,
    "relu": lambda x: tf.reduce_sum(tf.sqrt(tf.nn.relu(x)) ** 3),
    "slice": lambda x: tf.sqrt(x + f64([0, 1, 2]))[1],
    "gather": lambda x: tf.reduce_sum(tf.gather(tf.sqrt(x + f64([0, 1, 2])), [2, 1])),
    "weights": lambda x: tf.reduce_sum(f64([0, 1, 1]) * tf.sqrt(x + f64([0, 1, 2]))),
    "loop": in_a_loop(guarded_norm),
    "branch": lambda x: tf.cond(x[0] > 0, lambda: tf.sqrt(x[0]), lambda: x[0] * x[1]),
    "polynomial": lambda x: tf.reduce_sum(x ** f64([0, 1, 2])),
    "absolute": lambda x: tf.reduce_sum(tf.abs(x)),
}


def in_some_modes(names):
    """The first name in every mode, and each of the others in three, since each pair compiles."""
    modes = list(MODES)
    pairs = [(name, mode) for i, name in enumerate(names) for mode in modes[i % 4 :: 4 if i else 1]]
    return pytest.mark.parametrize(("name", "mode"), pairs)


@in_some_modes(DOUBTFUL)
def test_an_ordinary_zero_that_hides_an_infinity_warns(name, mode):
    derivative = MODES[mode](DOUBTFUL[name])
    with caught() as found:
        derivative(f64([1, 2, 3]))
    assert not found
    with pytest.warns(RuntimeWarning, match="singular point.*Rewrite") as found:
        derivative(f64([0, 0, 0]))
    assert {warning.filename for warning in found} == {__file__}


@in_some_modes(MASKED)
def test_a_mask_is_silent(name, mode):
    with caught() as found:
        result = MODES[mode](MASKED[name])(f64([0, 0, 0]))
    assert not found and np.isfinite(result).all()


SQUARED_MODULI = {
    "complex": lambda t: tf.abs(tf.complex(tf.sin(t), 2 * t)) ** 2,
    "real": lambda t: tf.abs(t) ** 2,
}


@in_some_modes(SQUARED_MODULI)
def test_a_squared_modulus_warns_from_the_second_order_on(name, mode):
    with caught() as found:
        MODES[mode](SQUARED_MODULI[name])(f64(0))
    assert len(found) == (mode in SECOND)


@pytest.mark.parametrize("mode", ["tape", "forward", "compiled", "tape over function"])
def test_one_warning_names_the_line_that_is_to_blame(mode):
    def f(x):
        harmless = tf.where(x > 0, tf.sqrt(x), 0)
        root = tf.sqrt(x)
        return harmless + root * root

    derivative = FIRST[mode](f)
    with caught() as found:
        results = [float(derivative(f64(0))) for _ in range(3)]
    assert results == [0, 0, 0]
    assert [warning.lineno for warning in found] == [inspect.getsourcelines(f)[1] + 2]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("transform", [jacobian, tf.func.jacrev, tf.func.jacfwd])
def test_the_rows_of_an_identity_are_masks(transform, wrap):
    with caught() as found:
        result = wrap(transform(tf.sqrt))(f64([0, 4]))
    assert not found and result.numpy().tolist() == [[np.inf, 0], [0, 0.25]]


def test_examples_that_have_left_a_vectorized_loop_are_masked():
    def roots(x):
        return tf.while_loop(lambda y: y > 2, lambda y: [tf.sqrt(y)], [x])[0]

    with caught() as found:
        slopes = tf.vectorized_map(gradient(roots), f64([0, 4, 16]))
    assert not found
    np.testing.assert_allclose(slopes, [1, 1 / 4, 1 / 32])


def test_a_constant_point_in_a_compiled_function_warns():
    with pytest.warns(RuntimeWarning, match="singular point"):
        tf.function(lambda: gradient(rotated)(tf.zeros([3], tf.float64)))()


def test_an_examination_repeats_no_effect(capsys):
    calls = []

    @tf.function
    def slope(x):
        scale = tf.numpy_function(lambda: calls.append(1) or np.float64(2), [], tf.float64)
        tf.print("once")
        return gradient(matern)(x * tf.reshape(scale, []))

    with pytest.warns(RuntimeWarning, match="singular point"):
        slope(f64([0, 0]))
    assert calls == [1] and capsys.readouterr().err.count("once") == 1


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_weight_that_a_trace_computes_is_a_mask_unless_it_follows_the_point(mode):
    def slope(weights, point):
        def total(p):
            squares = (p[:, None] - p) ** 2
            return tf.reduce_sum(tf.sqrt(squares) * weights(squares))

        if mode == "forward":
            return tf.function(lambda p: tf.func.jvp(total, (p,), (f64([1, 0]),))[1])(f64(point))
        return tf.function(tf.func.grad(total))(f64(point))[0]

    with caught() as found:
        assert slope(lambda _: 1 - tf.eye(2, dtype=tf.float64), [1, 3]) == -2
    assert not found
    with pytest.warns(RuntimeWarning, match="singular point"):
        slope(tf.sqrt, [1, 1])


def test_xla_warns_too():
    pytest.importorskip("jaxlib")
    with pytest.warns(RuntimeWarning, match="singular point"), tf.device("XLA_CPU:0"):
        tf.function(gradient(in_a_loop(matern)))(f64([0, 0]))


def test_a_masked_point_is_soon_examined_only_now_and_then():
    slope, x = tf.function(gradient(lambda x: tf.where(x > 0, tf.sqrt(x), 0))), f64([0, 1])

    def kernels(x):
        with tf.profiler.Profile() as profile:
            slope(x)
        return len(profile.rows())

    usual = kernels(f64([1, 1]))
    assert sum(kernels(x) > usual for _ in range(200)) == 32 + 3


WEIGHTS = np.random.default_rng(0).normal(size=(3, 3))


def of_matrix(function):
    def f(a):
        values, vectors = tf.linalg.eigh((a + tf.transpose(a)) / 2)
        return tf.reduce_sum(WEIGHTS * ((vectors * function(values)) @ tf.transpose(vectors)))

    return f


def projector(a):
    vectors = tf.linalg.eigh(a)[1][:, :2]
    return tf.reduce_sum(WEIGHTS * (vectors @ tf.transpose(vectors)))


def polar_factor(a):
    _, u, v = tf.linalg.svd(a)
    return tf.reduce_sum(WEIGHTS * (u @ tf.transpose(v)))


# Each with the lowest order at which its derivative is wrong, at eigenvalues of 1, 1 and 3.
SPECTRAL = {
    "inverse root": (of_matrix(lambda w: w**-0.5), 1),
    "logarithm": (of_matrix(tf.math.log), 1),
    "energy": (lambda a: tf.reduce_sum(tf.linalg.eigvalsh(a) ** 1.5), 2),
    "singular values": (lambda a: tf.reduce_sum(tf.linalg.svd(a, compute_uv=False) ** 3), 2),
    "simple value": (lambda a: tf.linalg.eigvalsh(a)[2] ** 2, math.inf),
    "projector": (projector, math.inf),
    "polar factor": (polar_factor, math.inf),
}


@in_some_modes(SPECTRAL)
def test_repeated_values_warn_where_a_term_is_missing(name, mode):
    f, lowest = SPECTRAL[name]
    derivative = MODES[mode](f)
    with caught() as found:
        derivative(f64(np.diag([1, 2, 4])))
    assert not found
    with caught() as found:
        derivative(f64(np.diag([1, 1, 3])))
    assert len(found) == (lowest <= (2 if mode in SECOND else 1))
    assert all("repeated" in str(warning.message) for warning in found)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_line_warns_although_an_equal_function_ran_before(start):
    def first(x):
        return tf.norm(x) ** 2

    def second(x):
        return tf.norm(x) ** 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tf.func.hessian(first)(tf.fill([5], start))
        caught.clear()
        tf.func.hessian(second)(tf.zeros([7]))
    assert [warning.lineno for warning in caught] == [second.__code__.co_firstlineno + 1]


@pytest.mark.parametrize("size", [3, None])
def test_a_warning_names_the_line_of_the_op_at_unknown_sizes_too(size):
    def loss(x):
        return tf.reduce_sum(tf.sqrt(x) ** 2)

    with pytest.warns(RuntimeWarning, match="singular point") as caught:
        tf.function(tf.func.grad(loss), [tf.TensorSpec([size])])(tf.zeros([3]))
    assert [warning.lineno for warning in caught] == [loss.__code__.co_firstlineno + 1]
