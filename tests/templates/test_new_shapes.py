"""A new shape reuses the work of an old one, gives the same bits, and is refused if it must be."""

import gc
import sys
import weakref

import numpy as np
import pytest
from support.comparisons import assert_close
from support.templates import compilations, forget_templates

import tapeflow as tf
from tapeflow import curvature, func
from tapeflow._src.templates.instances import TEMPLATE_LIMIT

RNG = np.random.default_rng(0)


def draw(*shape):
    return tf.constant(RNG.standard_normal(shape).astype(np.float32))


def python_calls(function):
    """The Python functions that a call enters, beside `function` itself."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return entered[1:]


WEIGHTS, FILTER, ROWS = draw(20, 9), draw(3, 3, 5, 8), tf.constant([3, 1, 3, 0])
OPS = {
    "elementwise": (lambda x, n: tf.tanh(x * 2.0 + x), [20]),
    "reduction": (lambda x, n: tf.reduce_mean(x, 0), [20]),
    "softmax": (lambda x, n: tf.nn.softmax(x), [20]),
    "product": (lambda x, n: tf.matmul(x, WEIGHTS), [20]),
    "convolution": (lambda x, n: tf.nn.conv2d(x, FILTER, 1, "SAME"), [6, 6, 5]),
    "slice": (lambda x, n: x[: n - 2, 1:], [20]),
    "reshape": (lambda x, n: tf.reshape(x, [n, 4, -1]), [20]),
    "gather": (lambda x, n: tf.gather(x, ROWS, axis=1), [20]),
    "scatter": (lambda x, n: tf.math.unsorted_segment_sum(tf.transpose(x), ROWS, n), [4]),
    "concat": (lambda x, n: tf.concat([x, x], 0), [20]),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_and_its_gradient_run_no_more_python_on_a_new_shape(name):
    op, rest = OPS[name]

    def step(n):
        x = draw(n, *rest)

        def differentiate():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = op(x, n)
            return tape.gradient(y, x, y)

        return differentiate

    step(37)()
    assert python_calls(step(41)) == python_calls(step(37))


def attention(x, w):
    length, heads = tf.shape(x)[1], tf.reshape(x @ w, [2, -1, 3, 8])
    q, k, v = (tf.transpose(part, [0, 2, 1, 3]) for part in tf.split(heads, 3, 2))
    steps = tf.range(length)
    scores = tf.where(steps[:, None] >= steps, tf.matmul(q, k, transpose_b=True), -1e30)
    return tf.reduce_mean(tf.nn.softmax(scores) @ v)


def attention_gradient(x, w):
    return func.grad(attention, argnums=1)(x, w)


@pytest.mark.parametrize("relaxed", [False, True])
def test_a_function_compiles_once_for_a_bucket_even_at_sizes_that_are_equal_by_chance(relaxed):
    w, specs = draw(32, 24) / 6, [tf.TensorSpec([2, None, 32]), tf.TensorSpec([32, 24])]
    f = tf.function(attention_gradient, None if relaxed else specs, reduce_retracing=relaxed)
    f(draw(2, 17, 32), w), f(draw(2, 19, 32), w)
    inputs = [draw(2, n, 32) for n in (16, 24, 32, 47, 63)]
    with compilations() as found:
        results = [f(x, w) for x in inputs]
    assert found == []
    assert_close(results, [attention_gradient(x, w) for x in inputs], 1e-4)


def test_a_function_with_a_callback_compiles_once_around_it():
    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def f(x):
        y = tf.numpy_function(np.sin, [tf.exp(x)], tf.float32)
        return tf.reduce_sum(y * x, 0)

    f(draw(20, 3))
    x = draw(50, 3)
    with compilations() as found:
        result = f(x)
    assert found == []
    assert_close(result, (np.sin(np.exp(x)) * x.numpy()).sum(0), 1e-5)


def test_only_the_op_whose_size_depends_on_data_compiles_again():
    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def f(x):
        return tf.reduce_logsumexp(tf.boolean_mask(tf.sin(x), x[:, 0] > 0), 0)

    f(draw(60, 3))
    x = draw(50, 3)
    with compilations() as found:
        result = f(x)
    assert not [one for one in found if "sin" in one.name or "logsumexp" in one.name]
    assert_close(result, np.log(np.exp(np.sin(x.numpy()[x.numpy()[:, 0] > 0])).sum(0)), 1e-5)


def rows_in_a_tensor_array(x):
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0])
    for i in tf.range(tf.shape(x)[0]):
        rows = rows.write(i, tf.roll(x, 1, 0)[i] * 2)
    return rows.stack()


def test_a_loop_over_a_size_compiles_once():
    f = tf.function(rows_in_a_tensor_array, [tf.TensorSpec([None, 3])])
    f(draw(20, 3))
    x = draw(50, 3)
    with compilations() as found:
        result = f(x)
    assert found == []
    assert_close(result, 2 * np.roll(x, 1, 0))


def padded_or_cut(x):
    rows = tf.shape(x)[0]
    return tf.cond(rows < 6, lambda: tf.pad(x, [[0, 6 - rows], [0, 0]]), lambda: x[:6])


def eighth_if_large(x):
    return tf.cond(tf.reduce_sum(x) > 20, lambda: x[7] * x[0], lambda: tf.reduce_sum(x, 0))


def distances_from_the_first(x):
    total = tf.reduce_sum(x, 0)
    for i in tf.range(tf.shape(x)[0]):
        total += (x[i] - x[0]) ** 2
    return total


@pytest.mark.parametrize("function", [padded_or_cut, eighth_if_large, distances_from_the_first])
def test_code_that_does_not_run_need_not_fit_the_sizes(function):
    def both(x):
        return function(x), func.grad(lambda x: tf.reduce_sum(function(x) ** 2))(x)

    f = tf.function(both, [tf.TensorSpec([None, 3])])
    for rows in (8, 5, 0):
        x = tf.ones([rows, 3]) + 0.01 * draw(rows, 3)
        assert_close(f(x), both(x), 1e-5)


def test_code_that_runs_must_fit_the_sizes():
    f = tf.function(eighth_if_large, [tf.TensorSpec([None, 3])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="index 7 is out of range"):
        f(tf.fill([5, 3], 9.0))


PARAMS = [draw(6, 12), draw(12, 2)]


def loss(params, x):
    first, second = tf.split(tf.tanh(x @ params[0]), 2, -1)
    return tf.reduce_mean((tf.concat([second, first], -1)[1:] @ params[1]) ** 2)


def clipped_by_a_loop(x):
    gradients = [func.grad(loss)(PARAMS, example) for example in x]
    scales = [min(1, 0.5 / float(tf.linalg.global_norm(g))) for g in gradients]
    return [sum(g[i] * s for g, s in zip(gradients, scales, strict=True)) / len(x) for i in (0, 1)]


def scan(x):
    return tf.scan(lambda total, row: tf.tanh(total + row), x)


def hessian_product(x):
    return curvature.Hessian(loss, PARAMS, [x]) @ np.ones(96, np.float32)


def hessian_product_by_jvp(x):
    ones = [tf.ones_like(p) for p in PARAMS]
    return func.ravel(func.jvp(lambda p: func.grad(loss)(p, x), (PARAMS,), (ones,))[1])[0]


def clipped(x):
    return func.clipped_gradient(loss, PARAMS, x, 0.5)


TRANSFORMS = {
    "batch": (clipped, clipped_by_a_loop, lambda n: (n, 3, 6)),
    "length": (clipped, clipped_by_a_loop, lambda n: (3, n, 6)),
    "loop": (func.vmap(scan), lambda x: tf.stack(list(map(scan, x))), lambda n: (n, 3, 2)),
    "jacfwd": (func.jacfwd(tf.sin), lambda x: np.diag(np.cos(x)), lambda n: (n,)),
    "jacrev": (func.jacrev(tf.sin), lambda x: np.diag(np.cos(x)), lambda n: (n,)),
    "curvature": (hessian_product, hessian_product_by_jvp, lambda n: (n, 6)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_compiles_once_for_a_bucket(name):
    transform, reference, shape = TRANSFORMS[name]
    transform(draw(*shape(19)))
    x = draw(*shape(23))
    with compilations() as found:
        result = transform(x)
    assert [one for one in found if one.name.startswith("program")] == []
    assert_close(result, reference(x), 1e-4)


SUMS = [
    lambda x: tf.reduce_sum(x, 1),
    lambda x: tf.reduce_sum(x, 0),
    tf.nn.softmax,
    lambda x: tf.matmul(x, x, transpose_b=True),
]


@pytest.mark.parametrize("function", SUMS)
@pytest.mark.parametrize(
    "options", [{}, {"reduce_retracing": True}, {"input_signature": [tf.TensorSpec([None, None])]}]
)
@pytest.mark.filterwarnings("ignore:.*keeps retracing")
def test_the_bits_of_a_call_do_not_depend_on_earlier_calls(function, options):
    x, busy = draw(64, 150), tf.function(function, **options)
    for n in range(5):
        busy(draw(65 + n, 149 - n))
    assert busy(x).numpy().tobytes() == tf.function(function, **options)(x).numpy().tobytes()


def test_an_index_out_of_range_names_the_sizes_of_its_own_call():
    tf.gather(draw(20, 5), [3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, 30\).*\[30, 7\]"):
        tf.gather(draw(30, 7), [30])


def test_shapes_that_do_not_fit_are_refused_after_others_did():
    draw(20, 5) + draw(20, 5)
    with pytest.raises(ValueError, match=r"\[20, 5\] and \[20, 6\]"):
        draw(20, 5) + draw(20, 6)


@pytest.mark.parametrize("size", [1 << 21, 1 << 40])
def test_sizes_whose_product_overflows_are_refused(size):
    total = tf.function(
        lambda n: tf.reduce_sum(tf.ones([n, n, n])), [tf.TensorSpec([], tf.int64)], autograph=False
    )
    assert total(3) == 27 and tf.zeros([2, 3, 4]).shape == [2, 3, 4]
    for call in (lambda: total(size), lambda: tf.zeros([size] * 3)):
        with pytest.raises(tf.errors.ResourceExhaustedError, match="2\\^60"):
            call()


def test_the_templates_of_an_op_are_bounded():
    forget_templates()
    for n in range(2, TEMPLATE_LIMIT + 20):
        with pytest.raises(ValueError):  # Each message pins its sizes.
            tf.squeeze(tf.zeros([n]), 0)
    assert 0 < max(map(len, tf.squeeze.templates.values())) <= TEMPLATE_LIMIT


def test_a_template_does_not_keep_an_argument_alive_or_serve_its_successor():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

    f = tf.function(lambda x, scale: x * scale.factor, reduce_retracing=True)
    for factor in (2.0, 3.0):
        scale = Scale(factor)
        assert [float(f(tf.ones([n]), scale)[0]) for n in (5, 6, 7)] == [factor] * 3
        alive = weakref.ref(scale)
        del scale
        gc.collect()
        assert alive() is None and not f.cache and not f.templates


def test_a_profile_gives_each_compilation_with_the_guard_that_failed():
    f = tf.function(lambda x: tf.exp(x) + 1, [tf.TensorSpec([None, 3])])
    inputs = [draw(n, 3) for n in (20, 50, 70)]
    with tf.profiler.Profile() as profile:
        for x in inputs:
            f(x)
    programs = [one for one in profile.compilations() if one.name.startswith("program")]
    assert len(programs) == 2 and all(
        one.seconds > 0 and __file__ in one.source for one in programs
    )
    assert programs[1].reason == "a guard failed: 16 <= inputs[0].shape[0] <= 63, but it is 70"
    assert programs[1].reason in profile.table()
    assert {row.kernel.name for row in profile.rows()} == {
        f"add float32[{n}, 3]" for n in (20, 50, 70)
    }


def test_the_gradient_of_a_moving_slice_costs_the_slice():
    x = draw(4000, 16)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = sum(tf.reduce_sum(x[i : i + 4]) for i in range(2, 202, 2))
    before = tf._src._native.allocated_bytes()
    gradient = tape.gradient(y, x)
    assert tf._src._native.allocated_bytes() - before < 4 * x.type.bytes
    assert gradient.numpy()[:, 0].tolist() == [0] * 2 + [1] * 2 + [2] * 198 + [1] * 2 + [0] * 3796


def test_an_op_keeps_the_sizes_that_come_again_and_few_of_the_others():
    forget_templates()
    inputs = [draw(n) for n in range(256, 700)]
    for x in inputs:
        tf.tanh(x)
    assert len(tf.tanh.cache) < len(inputs) / 4
    for x in inputs + inputs:
        tf.tanh(x)
    assert len(tf.tanh.cache) == len(inputs)


def test_a_new_number_of_rows_is_no_new_work_for_a_diagonal():
    tf.linalg.trace(draw(37, 37))
    x = draw(41, 41)
    assert python_calls(lambda: tf.linalg.trace(x)) == []
    assert_close(tf.linalg.trace(x), np.trace(x))
