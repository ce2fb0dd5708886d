"""A callback sees the assignments before it, and what follows sees its own."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import tapeflow as tf
from tests.support.wrappers import all_ways

v1 = tf.compat.v1
callbacks = pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function], ids=["py", "np"])


def effect(call, function):
    return call(lambda: function() and None, [], [])


def twice_in_a_loop(body):
    for _ in tf.range(2):
        body()


def twice_in_a_map(body):
    tf.map_fn(lambda x: (body(), x)[1], tf.zeros([2]))


def twice_in_branches(body):
    for _ in range(2):
        tf.cond(tf.random.uniform([]) < 2, lambda: (body(), 0)[1], lambda: 0)


def twice_in_a_function(body):
    inner = tf.function(body)
    inner(), inner()


def twice_in_all(body):
    tf.cond(tf.random.uniform([]) < 2, lambda: twice_in_a_loop(tf.function(body)), lambda: None)


nestings = pytest.mark.parametrize(
    "twice",
    [twice_in_a_loop, twice_in_a_map, twice_in_branches, twice_in_a_function, twice_in_all],
)


@callbacks
@nestings
def test_assignments_pass_both_ways(call, twice):
    v, outer, inner, total, seen = *(tf.Variable(0.0) for _ in range(4)), []

    def callback():
        seen.append((float(v), float(outer)))
        v.assign(v * 2)
        inner.assign_add(1.0)

    def body():
        total.assign_add(inner)
        v.assign_add(1.0)
        effect(call, callback)
        v.assign_add(inner)

    @tf.function
    def f():
        outer.assign(7.0)
        v.assign(1.0)
        twice(body)
        return v + 0, inner + 0

    assert [float(x) for x in f()] == [14, 2]
    assert (seen, float(v), float(total)) == ([(2, 7), (6, 7)], 14, 1)


def test_a_callback_assigns_what_only_the_other_branch_writes():
    v = tf.Variable(0.0)

    @tf.function
    def f(p):
        if p:
            tf.py_function(lambda: v.assign(5.0), [], [])
        else:
            v.assign(1.0)
        return v + 0

    assert [float(f(tf.constant(p))) for p in (True, False, True)] == [5, 1, 5]


def test_a_callback_ends_a_loop_through_a_variable():
    left = tf.Variable(3)

    @tf.function
    def f():
        steps = 0
        while left > 0:
            tf.py_function(lambda: left.assign_sub(1), [], [])
            steps += 1
        return steps

    assert int(f()) == 3


def test_a_callback_in_an_arm_that_is_not_taken_does_not_run():
    calls = []

    def callback():
        calls.append(None)
        return np.ones(3, np.float32)

    @tf.function
    def f(p):
        if p:
            return tf.numpy_function(callback, [], tf.float32)
        return tf.zeros([3])

    assert (f(tf.constant(False)).numpy().sum(), len(calls)) == (0, 0)
    assert (f(tf.constant(True)).numpy().sum(), len(calls)) == (3, 1)


def test_a_callback_changes_the_shape_of_a_variable():
    v = tf.Variable([1.0], shape=[None])

    @tf.function
    def f():
        v.assign([1.0, 2.0])
        tf.py_function(lambda: v.assign(tf.concat([v, v], 0)), [], [])
        return v * 2

    assert f().numpy().tolist() == [2, 4, 2, 4]


@all_ways
def test_a_read_after_a_callback_has_the_new_value_and_a_gradient(wrap):
    w = tf.Variable(2.0)

    def loss(x):
        before = w * x
        tf.py_function(lambda: w.assign(5.0), [], [])
        return before + w * w * x

    def inside(x):
        with tf.GradientTape() as tape:
            y = loss(x)
        return y, tape.gradient(y, w)

    assert [float(y) for y in wrap(inside)(tf.constant(3.0))] == [81, 33]
    w.assign(2.0)
    with tf.GradientTape() as tape:
        y = wrap(loss)(tf.constant(3.0))
    assert (float(y), float(tape.gradient(y, w))) == (81, 33)


@nestings
@pytest.mark.parametrize("source", ["global", "generator"])
def test_draws_around_callbacks_are_those_of_eager_code(twice, source):
    def draws(wrap):
        tf.random.set_seed(3)
        sampler = tf.random if source == "global" else tf.random.Generator.from_seed(1)
        seen = []

        def body():
            tf.py_function(
                lambda x: seen.extend([float(x), float(sampler.normal([]))]),
                [sampler.normal([])],
                [],
            )

        last = wrap(lambda: (sampler.normal([]), twice(body), sampler.normal([]))[2])()
        return [*seen, float(last), float(sampler.normal([]))]

    found = draws(tf.function)
    assert found == pytest.approx(draws(lambda f: f)) and len(set(found)) == 6


def test_draws_in_a_vectorized_map_differ_from_those_of_its_callbacks():
    def one(x):
        own = tf.random.normal([], dtype=tf.float64)
        noise = tf.py_function(lambda _: tf.random.normal([], dtype=tf.float64), [x], tf.float64)
        return tf.stack([own, tf.reshape(noise, []), tf.random.normal([], dtype=tf.float64)])

    found = [tf.vectorized_map(one, tf.zeros([4]), warn=False) for _ in range(2)]
    assert len(set(np.ravel(found))) == 24


def test_a_vectorized_map_assigns_once_and_calls_back_once_for_each_example():
    v, seen = tf.Variable(0.0), []

    def one(x):
        v.assign_add(1.0)
        y = tf.py_function(lambda x: seen.append(float(v)) or x, [x], tf.TensorSpec([]))
        v.assign_add(1.0)
        return y * v

    assert tf.vectorized_map(one, tf.range(3.0), warn=False).numpy().tolist() == [0, 2, 4]
    assert (seen, float(v)) == ([1, 1, 1], 2)


@pytest.mark.parametrize("shape", [None, []])
def test_each_example_makes_a_callback_that_takes_nothing_from_it(shape):
    total, numbers = tf.Variable(0), iter(range(1, 7))

    def one(_):
        return tf.py_function(lambda: next(numbers), [], tf.TensorSpec(shape, tf.int32))

    assert tf.vectorized_map(one, tf.zeros([3]), False).numpy().tolist() == [1, 2, 3]
    tf.vectorized_map(lambda x: total.assign_add(one(x)), tf.zeros([3]), warn=False)
    assert int(total) == 4 + 5 + 6


def test_substituted_values_survive_a_callback():
    class Model(tf.Module):
        def __init__(self):
            self.w = tf.Variable(1.0)

        def __call__(self):
            self.w.assign_add(1.0)
            tf.py_function(lambda: None, [], [])
            return self.w * 2

    model = Model()

    @tf.function
    def f():
        model.w.assign(3.0)
        return tf.func.functional_call(model, [tf.constant(10.0)]), model.w + 0

    assert [float(x) for x in f()] == [22, 3] and float(model.w) == 3


def test_a_callback_does_not_publish_what_clipping_drops():
    record = tf.Variable(0.0)

    def loss(w, x):
        y = tf.reshape(tf.numpy_function(lambda x: x, [x], tf.float32), [])
        record.assign(y)
        tf.py_function(lambda: None, [], [])
        return w * y

    @tf.function
    def step(batch):
        record.assign(-1.0)
        return tf.func.clipped_gradient(loss, tf.constant(1.0), batch, 10.0)

    with warnings.catch_warnings(action="ignore"):
        assert float(step(tf.constant([2.0, 3.0]))) == 2.5
    assert float(record) == -1


@pytest.mark.parametrize("where", ["in the callback", "after it"])
def test_a_failed_call_puts_back_its_variables_but_not_its_draws(where):
    v, late, seen = tf.Variable(1.0), tf.Variable(1.0), []

    def callback(x):
        seen.extend([float(x), float(tf.random.normal([], dtype=tf.float64))])
        v.assign_add(1.0)
        late.assign(3.0)
        tf.debugging.assert_equal(where == "after it", True)

    @tf.function
    def f():
        v.assign(5.0)
        tf.py_function(callback, [tf.random.normal([], dtype=tf.float64)], [])
        late.assign_add(1.0)
        tf.debugging.assert_greater(tf.random.normal([]), 100.0)

    for _ in range(3):
        with pytest.raises(tf.errors.InvalidArgumentError):
            f()
    assert (float(v), float(late), len(set(seen))) == (1, 1, 6)


def test_a_function_with_callbacks_does_not_keep_its_arguments_alive():
    @tf.function
    def f(v):
        v.assign(2.0)
        tf.py_function(lambda: None, [], [])

    v = tf.Variable(1.0)
    f(v)
    v = weakref.ref(v)
    gc.collect()
    assert v() is None


def test_many_variables_are_read_after_a_callback():
    variables = [tf.Variable(1.0) for _ in range(1200)]

    @tf.function(autograph=False)
    def f():
        tf.py_function(lambda: variables[-1].assign(2.0), [], [])
        return [v.read_value() for v in variables]

    assert np.sum(f()) == 1201


@pytest.mark.parametrize("twice", [None, twice_in_a_loop, twice_in_branches, twice_in_a_function])
def test_a_callback_in_a_session(twice):
    shared, seen = tf.Variable(0.0), []

    def callback():
        seen.append((float(shared), session.run(own)))
        shared.assign(shared * 2)
        session.run(double)

    def body():
        own.assign_add(1.0)
        shared.assign_add(1.0)
        tf.py_function(callback, [], [])

    with tf.Graph().as_default(), v1.Session() as session:
        own = tf.Variable(10.0)
        double = own.assign(own * 2)
        if twice:
            step = tf.function(lambda: twice(body))()
        else:
            first = [own.assign_add(1.0), shared.assign_add(1.0), tf.py_function(callback, [], [])]
            second = [own.assign_add(1.0), shared.assign_add(1.0), tf.py_function(callback, [], [])]
            step = first + second
        after = own + shared
        session.run(v1.global_variables_initializer())
        assert session.run([step, after])[1] == 52
        assert (seen, session.run(own)) == ([(1, 11), (3, 23)], 46)
    assert float(shared) == 6
