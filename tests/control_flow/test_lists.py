"""Lists under stacks of transforms, against finite differences and a loop over examples."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf

pytestmark = pytest.mark.filterwarnings("ignore:cannot vectorize")
POINTS = np.array([[0.5, -0.3, 0.8], [1.1, 0.2, -0.4]])


def growing(x, **options):
    return tf.TensorArray(x.dtype, 0, dynamic_size=True, **options)


def steps_differ(x):
    """The number of steps, and so the positions, differ between the points."""

    def step(size, terms):
        return size * 0.5, terms.write(terms.size(), tf.sin(x * terms.read(terms.size() - 1)))

    start = tf.reduce_sum(x * x) + x[0], growing(x).write(0, x)
    terms = tf.while_loop(lambda size, _: size > 0.4, step, start)[1]
    return tf.reduce_sum(terms.read(terms.size() - 1) * terms.read(0))


def mixed_shapes(x):
    def step(i, terms):
        whole, head = (lambda: terms.write(i, x * x)), (lambda: terms.write(i, tf.sin(x[:2])))
        return i + 1, tf.cond(tf.equal(i % 2, 0), whole, head)

    terms = tf.while_loop(lambda i, _: i < 3, step, (0, growing(x, infer_shape=False)))[1]
    return tf.reduce_sum(tf.cos(terms.concat())) * tf.reduce_sum(terms.read(1))


def mixed_by_example(x):
    terms = growing(x, infer_shape=False).write(0, x)
    one = tf.cast(x[0] > -9, tf.int32)
    terms = tf.cond(
        x[0] > 1, lambda: terms.write(one, x[:1] ** 3), lambda: terms.write(one, x[1:] ** 2)
    )
    return tf.reduce_sum(tf.sin(terms.concat()))


def driven_from_python(x):
    def step(i, y, terms):
        return i + 1, tf.concat([y, y[-1:] * x[:1]], 0), terms.write(i, tf.reduce_sum(tf.sin(y)))

    shapes = [], [None], None
    invariants = tuple(map(tf.TensorShape, shapes))
    terms = tf.while_loop(lambda i, *_: i < 2, step, (0, x, growing(x)), invariants)[2]
    return tf.reduce_prod(terms.stack())


def with_an_effect(x):
    """The print keeps the loop from being masked, so its lists go through the fallback."""

    def step(size, terms):
        tf.print(end="")
        return size * 0.5, terms.write(terms.size(), tf.sin(x * size))

    start = tf.reduce_sum(x * x) + x[0], growing(x).write(0, x * x)
    terms = tf.while_loop(lambda size, _: size > 0.4, step, start)[1]
    return tf.reduce_sum(terms.read(0) * terms.read(terms.size() - 1))


PROGRAMS = [steps_differ, mixed_shapes, mixed_by_example, driven_from_python, with_an_effect]
DIRECTION = np.array([0.3, -0.5, 0.7])


def central(f, x, direction, step):
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def gradient_of(f):
    return lambda x: np.array([central(f, x, unit, 1e-4) for unit in np.eye(3)])


def along(f):
    return lambda x: central(f, x, DIRECTION, 1e-4)


def forward(f):
    return lambda x: tf.func.jvp(f, [x], [DIRECTION])[1]


# Each transform, beside what finite differences make of a function of arrays.
STACKS = {
    "grad": (tf.func.grad, gradient_of),
    "jvp of grad": (lambda f: forward(tf.func.grad(f)), lambda f: along(gradient_of(f))),
    "grad of jvp": (lambda f: tf.func.grad(forward(f)), lambda f: gradient_of(along(f))),
    "hessian": (tf.func.hessian, lambda f: gradient_of(gradient_of(f))),
    "laplacian": (tf.func.laplacian, lambda f: lambda x: np.trace(gradient_of(gradient_of(f))(x))),
}


def eagerly(program):
    return lambda x: program(tf.constant(x)).numpy()


@pytest.mark.parametrize(("program", "stack"), list(itertools.product(PROGRAMS, STACKS)))
def test_a_stack_of_transforms_over_a_batch(program, stack):
    transform, differences = STACKS[stack]
    expected = [differences(eagerly(program))(x) for x in POINTS]
    found = tf.vectorized_map(transform(tf.function(program)), POINTS)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_of_a_map_of_maps(program):
    def total(points):
        inner = lambda rows: tf.vectorized_map(tf.function(program), rows)  # noqa: E731
        return tf.reduce_sum(tf.vectorized_map(inner, tf.stack([points, points[::-1]])))

    expected = [2 * gradient_of(eagerly(program))(x) for x in POINTS]
    assert_allclose(tf.func.grad(total)(POINTS), expected, rtol=1e-4, atol=1e-6)


def test_an_effect_beside_a_list_happens_once_for_each_step_of_each_example(capsys):
    def count_down(n):
        def step(n, seen):
            tf.print(n)
            return n - 1, seen.write(seen.size(), n)

        return tf.while_loop(lambda n, _: n > 0, step, (n, growing(n)))[1].size()

    assert tf.vectorized_map(count_down, tf.constant([1, 3])).numpy().tolist() == [1, 3]
    assert capsys.readouterr().err.split() == ["1", "3", "2", "1"]


def test_items_of_different_ranks_and_strings():
    @tf.function
    def f(i):
        words = tf.TensorArray(tf.string, 0, dynamic_size=True).write(i, "late")
        shapes = tf.TensorArray(tf.int32, 3, infer_shape=False).write(i, [[1, 2]]).write(0, 7)
        return words.stack(), shapes.read(i), shapes.read(i - 2)

    words, matrix, scalar = f(tf.constant(2))
    assert words.numpy().tolist() == [b"", b"", b"late"]
    assert (matrix.numpy().tolist(), scalar.numpy().tolist()) == ([[1, 2]], 7)
