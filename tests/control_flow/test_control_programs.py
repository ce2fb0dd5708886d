"""Random programs with branches and loops, under random stacks of transforms.

The reference runs eagerly with Python's own `if`, `while` and `for`, so it uses none of the rules
of the control primitives, and its outermost derivative is a finite difference.
"""

import os

import numpy as np
import pytest

import tapeflow as tf

SIZE = 3
SEEDS = range(int(os.environ.get("TAPEFLOW_CONTROL_SEEDS", 24)))


class Staged:
    """Control flow as tapeflow's ops."""

    cond, switch, while_loop = map(staticmethod, (tf.cond, tf.switch_case, tf.while_loop))
    vectorized_map, map_fn = map(staticmethod, (tf.vectorized_map, tf.map_fn))

    @staticmethod
    def scan(function, rows, start, reverse):
        return tf.scan(function, rows, start, reverse=reverse)

    @staticmethod
    def array(size, grows):
        return tf.TensorArray(tf.float64, 1 if grows else size, dynamic_size=grows)

    @staticmethod
    def compiled(function, shape):
        return tf.function(function, [tf.TensorSpec(shape, tf.float64)], autograph=False)


class Plain:
    """The same as Python statements."""

    class Array(dict):
        def write(self, index, value):
            return Plain.Array(self | {int(index): value})

        def read(self, index):
            return self[int(index)]

    @staticmethod
    def cond(predicate, if_true, if_false):
        return if_true() if predicate else if_false()

    @staticmethod
    def switch(index, branches):
        return branches[int(index)]()

    @staticmethod
    def while_loop(holds, body, state):
        while holds(*state):
            state = body(*state)
        return state

    @staticmethod
    def map_fn(function, rows):
        return tf.stack([function(row) for row in rows])

    vectorized_map = map_fn

    @staticmethod
    def scan(function, rows, state, reverse):
        order = -1 if reverse else 1
        return tf.stack([state := function(state, row) for row in list(rows)[::order]][::order])

    @staticmethod
    def array(size, grows):
        return Plain.Array()

    @staticmethod
    def compiled(function, shape):
        return function


def draw(rng, *shape):
    return rng.uniform(-1, 1, shape)


def small_count(v, limit):
    """A number below `limit` that depends on the data."""
    return tf.cast(tf.abs(v[0]) * 7, tf.int32) % limit


# Each maker returns f(flow, v, outer), where `outer` is a value from an enclosing block.


def arithmetic(rng, depth):
    w, b = draw(rng, SIZE, SIZE), draw(rng, SIZE)
    options = [
        lambda flow, v, outer: tf.sin(v * outer + b),
        lambda flow, v, outer: tf.tanh(tf.linalg.matvec(w, v)) + 0.5 * outer,
        lambda flow, v, outer: tf.cos(v) * tf.reduce_mean(outer * b) + 0.3 * v,
    ]
    return options[rng.integers(len(options))]


def branch(rng, depth):
    first, second, w = block(rng, depth), block(rng, depth), draw(rng, SIZE, SIZE)

    def run(flow, v, outer):
        # The root is NaN for the examples that take the other branch.
        return flow.cond(
            v[1] > 0,
            lambda: first(flow, tf.linalg.matvec(w, v * tf.sqrt(v[1] + 0.01)), outer),
            lambda: second(flow, outer, v),
        )

    return run


def switch(rng, depth):
    inner = block(rng, depth)

    def run(flow, v, outer):
        return flow.switch(
            small_count(v, 3), [lambda: v, lambda: inner(flow, v, outer), lambda: v * outer]
        )

    return run


def loop(rng, depth):
    inner, table = block(rng, depth), draw(rng, 3, SIZE)

    def run(flow, v, outer):
        # One step too many would index out of range.
        rows, count = table * outer, small_count(v, 4)

        def body(i, a, b):
            return i + 1, inner(flow, a + rows[i], b), 0.5 * (a + b)

        _, a, b = flow.while_loop(lambda i, *_: i < count, body, (0, v, outer))
        return a + 0.1 * b

    return run


def scan(rng, depth):
    inner, table, reverse = block(rng, depth), draw(rng, 2, SIZE), bool(rng.integers(2))

    def run(flow, v, outer):
        states = flow.scan(lambda s, row: inner(flow, s, row), table + outer, v, reverse)
        return tf.reduce_sum(states * table, axis=0)

    return run


def array(rng, depth):
    inner, grows = block(rng, depth), bool(rng.integers(2))

    def run(flow, v, outer):
        def body(i, values):
            return i + 1, values.write(i + 1, inner(flow, values.read(i), outer))

        count, start = small_count(v, 3), flow.array(3, grows).write(0, v)
        last, values = flow.while_loop(lambda i, _: i < count, body, (0, start))
        return values.read(last) + 0.5 * values.read(last // 2)

    return run


def block(rng, depth):
    makers = [branch, switch, loop, loop, scan, array]
    nested = depth == 2 or (depth == 1 and rng.random() < 0.5)
    return makers[rng.integers(len(makers))](rng, depth - 1) if nested else arithmetic(rng, 0)


def differences(f, x):
    """The Jacobian of f at x."""
    steps = 1e-6 * np.eye(SIZE)
    return np.stack([(f(x + step) - f(x - step)) / 2e-6 for step in steps], axis=1)


# Each transform takes (flow, f, a random vector) and returns another function of a vector.


def gradient(flow, f, u):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x, u, unconnected_gradients="zero")

    return run


def forward(flow, f, u):
    def run(x):
        with tf.autodiff.ForwardAccumulator(x, u) as accumulator:
            y = f(x)
        return accumulator.jvp(y, unconnected_gradients="zero")

    return run


def jacobian(flow, f, u):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tf.linalg.matvec(tape.jacobian(y, x, "zero"), u, transpose_a=True)

    return gradient(flow, f, u) if flow is Plain else run


def _mapped(mapper, f, u):
    return lambda x: tf.reduce_sum(mapper(f, tf.stack([x, u - x, x * u])) * u[:, None], axis=0)


def vectorized(flow, f, u):
    return _mapped(flow.vectorized_map, f, u)


def mapped(flow, f, u):
    return _mapped(flow.map_fn, f, u)


def compiled(flow, f, u):
    return flow.compiled(f, [SIZE])


def unknown_size(flow, f, u):
    return flow.compiled(lambda x: f(x * tf.ones([SIZE], tf.float64)[: tf.shape(x)[0]]), [None])


DERIVATIVES = [gradient, forward, jacobian]
TRANSFORMS = [*DERIVATIVES, gradient, vectorized, vectorized, mapped, compiled, unknown_size]


def by_differences(transform, f, u):
    def run(x):
        matrix = differences(f, x)
        return tf.constant(matrix @ u if transform is forward else u @ matrix)

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_transforms_of_a_random_program(seed):
    rng = np.random.default_rng(seed)
    program, x = block(rng, 2), tf.constant(draw(rng, SIZE))
    stack = [TRANSFORMS[i] for i in rng.integers(len(TRANSFORMS), size=1 + seed % 4)]
    outermost = max((i for i, t in enumerate(stack) if t in DERIVATIVES), default=None)

    def staged(v):
        return program(Staged, v, tf.cos(v))

    def plain(v):
        return program(Plain, v, tf.cos(v))

    # The whole stack is traced, or only the program, so that eager recorders meet its loops.
    inside = rng.random() < 0.3
    actual, expected = Staged.compiled(staged, [SIZE]) if inside else staged, plain
    for i, transform in enumerate(stack):
        u = tf.constant(draw(rng, SIZE))
        actual = transform(Staged, actual, u)
        if i == outermost:
            expected = by_differences(transform, expected, u.numpy())
        else:
            expected = transform(Plain, expected, u)
    actual = actual if inside else Staged.compiled(actual, [SIZE])
    names = [transform.__name__ for transform in stack]
    np.testing.assert_allclose(actual(x), expected(x), rtol=1e-5, atol=1e-7, err_msg=str(names))
