"""Changes to Python objects that happen once, while tracing: they run, and they warn."""

import collections
import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf

HARMLESS = []
X = tf.constant([1.0, 2.0])
WARNING = "while it is traced"


def harmless(function):
    HARMLESS.append(function)
    return function


class Lazy:
    def __init__(self):
        self.width, self.cache = None, {}

    def scaled(self, x):
        if self.width is None:
            self.width = x.shape[-1]
        return x * float(np.sqrt(self.width))

    def shifted(self, x):
        if "table" not in self.cache:
            self.cache["table"] = np.arange(2, dtype=np.float32)
        return x + self.cache["table"].cumsum()

    def reshaped(self, x):
        if not hasattr(self, "dims"):
            self.dims = x.shape.as_list()
        return tf.reshape(x + 1, self.dims)


class Namer:
    def __init__(self):
        self.count, self.counts, self.used = 0, collections.Counter(), set()

    def numbered(self):
        self.count += 1
        return f"op_{self.count:03d}"

    def counted(self, base):
        self.counts[base] += 1
        return base + "_" + "abcdefgh"[self.counts[base]]

    def unused(self):
        name = f"op_{len(self.used)}"
        self.used.add(name)
        return name


@harmless
def lazy_values_of_a_loop(x, n):
    lazy = Lazy()
    for _ in tf.range(n):
        x = lazy.reshaped(lazy.shifted(lazy.scaled(x)))
    return lazy.reshaped(lazy.shifted(lazy.scaled(x)))


@harmless
def lazy_values_of_an_arm(x, n):
    lazy = Lazy()
    if n > 1:
        x = lazy.reshaped(lazy.shifted(lazy.scaled(x)))
    return lazy.reshaped(lazy.shifted(lazy.scaled(x)))


@harmless
def names_from_iterators(x, n):
    ids, letters = itertools.count(), iter("abcdefgh")
    for _ in tf.range(n):
        name = f"add_{next(ids)}"
        x = tf.add(x, 1.0, name=name)
    for _ in tf.range(n):
        x = tf.add(x, 1.0, name=next(letters))
    return tf.add(x, 1.0, name=f"a{next(ids)}") if n > 1 else tf.abs(x, name=f"b{next(ids)}")


@harmless
def names_from_counters(x, n):
    namer = Namer()
    for _ in tf.range(n):
        x = tf.add(x, 1.0, name=namer.numbered())
        x = tf.add(x, 1.0, name=namer.counted("add") + namer.unused())
    return x


@harmless
def a_counter_that_is_a_key_after_the_arm(x, n):
    namer = Namer()
    if n > 1:
        x = tf.add(x, 1.0, name=namer.numbered())
    return tf.identity(x, name="op_" + "abc"[namer.count])


@harmless
def a_log_of_shapes(x, n):
    log = []
    for _ in tf.range(n):
        log.append((x.shape, x.dtype))
        x *= 2
    assert all(entry == ([2], tf.float32) for entry in log)
    return x


@harmless
def an_iterator_in_an_arm_that_changes_more(x, n):
    pairs, namer = zip([2.0, 3.0], (x + k for k in range(2)), strict=True), Namer()
    if n > 1:
        for weight, bias in pairs:
            x = tf.add(x * weight, bias, name=namer.numbered())
    return tf.identity(x, name=namer.numbered())


@harmless
def an_iterator_in_the_arm_before_a_change(x, n):
    weights, lazy = iter([2.0, 3.0]), Lazy()
    if n > 1:
        x *= sum(weights)
    else:
        x = lazy.scaled(x)
    return lazy.scaled(x)


@pytest.mark.parametrize("function", HARMLESS)
def test_a_harmless_change_runs_with_a_warning(function):
    traced = tf.function(function)
    with pytest.warns(RuntimeWarning, match=WARNING):
        for n in map(tf.constant, (0, 1, 3)):
            assert_allclose(traced(X, n), function(X, n), rtol=1e-6)


def test_a_change_that_makes_steps_differ_is_refused_in_the_second_attempt_too():
    @tf.function
    def run(x, n):
        namer = Namer()
        for _ in tf.range(n):
            x += ord(namer.counted("")[1])
        return x

    with pytest.raises(TypeError, match="no value while tracing"):
        run(X, tf.constant(2))


def test_a_count_that_lacks_a_cast_is_not_left_as_a_python_number():
    @tf.function
    def mean(x):
        count = 0

        def bump():
            nonlocal count
            count += 1

        hooks = [bump]
        for _ in x:
            hooks[0]()
        return tf.reduce_sum(x) / count

    with pytest.raises(TypeError, match="int32"):
        mean(X)


BLOCKS = {
    "cond": lambda f: tf.cond(tf.identity(X)[0] > 5, lambda: f(X), lambda: X),
    "case": lambda f: tf.case([(tf.identity(X)[0] > 5, lambda: f(X))], lambda: X),
    "switch_case": lambda f: tf.switch_case(tf.constant(1), [lambda: f(X), lambda: X]),
    "body": lambda f: tf.while_loop(lambda x: x[0] < 9, lambda x: [f(x) * 2], [X]),
    "condition": lambda f: tf.while_loop(lambda x: f(x)[0] < 9, lambda x: [x * 2], [X]),
    "map_fn": lambda f: tf.map_fn(f, X),
    "scan": lambda f: tf.scan(lambda a, x: f(a + x), X, 0.0),
    "foldr": lambda f: tf.foldr(lambda a, x: f(a + x), X, 0.0),
    "for_loop": lambda f: tf.parallel_for.for_loop(f, tf.int32, 2),
}
every_block = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


@every_block
@pytest.mark.parametrize("autograph", [True, False])
@pytest.mark.parametrize("item", [tf.identity, lambda x: 1.0], ids=["tensor", "number"])
def test_an_append_in_a_function_that_is_given_to_control_flow_warns(block, autograph, item):
    def run():
        found = []
        block(lambda x: found.append(item(x)) or x)
        return len(found)

    with pytest.warns(RuntimeWarning, match="changes found " + WARNING) as caught:
        tf.function(run, autograph=autograph).get_concrete_function()
    assert [warning.filename for warning in caught] == [__file__]


def test_so_do_a_count_and_a_list_of_tensors_from_outside():
    outside = []

    @tf.function
    def run():
        namer = Namer()
        tf.map_fn(lambda x: namer.numbered() and x, X)
        tf.map_fn(lambda x: outside.append(x) or x, X)

    with pytest.warns(RuntimeWarning) as caught:
        run.get_concrete_function()
    assert [str(x.message).split()[9] for x in caught] == ["namer.count", "outside"]


@every_block
@pytest.mark.parametrize("autograph", [True, False])
def test_counting_traces_and_logging_shapes_from_outside_is_silent(block, autograph):
    shapes, namer = [], Namer()

    def logged(x):
        own = [x]
        own.append(x)
        shapes.append((x.shape, namer.numbered()))
        return own[1]

    with warnings.catch_warnings(action="error"):
        tf.function(lambda: block(logged), autograph=autograph).get_concrete_function()
    assert len(shapes) == namer.count == 1


@pytest.mark.parametrize("limit", [0, 2, 9])
def test_a_loop_at_its_limit_does_not_call_its_condition(limit):
    calls = tf.Variable(0)

    def run(limit):
        calls.assign(0)
        goes_on = lambda i: (calls.assign_add(1) > 0) & (i < 4)  # noqa: E731
        return tf.while_loop(goes_on, lambda i: [i + 1], [0], maximum_iterations=limit)[
            0
        ], calls + 0

    expected = [min(limit, 4), min(limit, 5)]
    for function in (run, tf.function(run)):
        assert list(map(int, function(tf.constant(limit)))) == expected
