"""Changes that nothing reads after a traced statement, and those that only seem to be such."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf

PROGRAMS, REFUSED, DOUBTFUL = [], [], []


def program(function):
    PROGRAMS.append(function)
    return function


def doubtful(function):
    DOUBTFUL.append(function)
    return function


def refused(function):
    REFUSED.append(function)
    return function


class Layer:
    width = None

    def __call__(self, x):
        self.last = x
        return 2 * x

    def scaled(self, x):
        if self.width is None:
            self.width = x.shape[-1]
        return x * float(np.sqrt(self.width))


@program
def memo_in_a_loop(x, n):
    memo = {}

    def square(k):
        if k not in memo:
            memo[k] = tf.constant(k) ** 2
        return memo[k]

    for _ in tf.range(n):
        x *= square(2.0)
    return x


@program
def attributes_in_a_loop(x, n):
    layer = Layer()
    for _ in tf.range(n):
        x = layer.scaled(layer(x)) + layer.last
    return x


@program
def attribute_in_one_arm(x, n):
    layer = Layer()
    for i in tf.range(n):
        if i > 0:
            x = layer(x)
    if n > 1:
        x = layer(x)
    return layer(x) + layer.last


@program
def size_found_in_the_first_step(x, n):
    layer = Layer()
    for _ in tf.range(2):
        x = layer.scaled(x)
    return layer.scaled(x)


@program
def set_in_a_loop(x, n):
    used = set()
    for _ in tf.range(n):
        used.add("double")
        x *= 2
    return x


@program
def iterator_in_one_arm(x, n):
    pairs = zip([2.0, 3.0], (x + k for k in range(2)), strict=True)
    if n > 1:
        for weight, bias in pairs:
            x = x * weight + bias
    return x


@program
def draws_and_pops_in_both_arms(x, n):
    a, b, c = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    skips = [x, 3 * x]
    if n > 1:
        return skips.pop() + a.random() + b.rand() + c.random()
    return skips.pop() * skips.pop() - a.random() - b.rand() - c.random()


@program
def keyword_taken_in_one_arm(x, n):
    def scale(**options):
        if n > 1:
            return x * options.pop("factor")
        return x

    return scale(factor=3.0)


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_change_that_nothing_reads_is_no_obstacle(function):
    traced, x = tf.function(function), tf.constant([1.0, 2.0])
    for n in map(tf.constant, (0, 1, 3)):
        assert_allclose(traced(x, n), function(x, n), rtol=1e-6)


def _take(items, n):
    total = 0
    if n > 5:
        total = next(items)
    return total


@doubtful
def iterator_in_both_arms(n):
    items = iter([1, 2])
    if n > 5:
        n += next(items)
    else:
        n -= next(items)
    return n


@refused
def iterator_in_an_arm_that_is_traced_again(n):
    items, found = iter([1, 2]), []
    if n > 1:
        found.append(n + sum(items))
    return tf.add_n(found)


@refused
def iterator_in_a_loop(n):
    counter = itertools.count()
    for _ in tf.range(n):
        n += next(counter)
    return n


@doubtful
def iterator_of_the_caller(n):
    items = iter([1, 2])
    return _take(items, n) + next(items)


@doubtful
def iterator_inside_another(n):
    items = iter([1, 2])
    doubled = (2 * x for x in items)
    if n > 5:
        n += next(items)
    return n + next(doubled)


@doubtful
def iterator_that_drives_a_loop(n):
    items = iter([1, 2, 3])
    for x in items:
        if n > 5:
            n += x * next(items, 0)
    return n


@refused
def generator_in_the_next_step(n):
    rng = random.Random(0)
    for i in tf.range(n):
        if i >= 0:
            n += rng.randrange(100)
    return n


@refused
def set_that_the_next_step_reads(n):
    seen = set()
    for _ in tf.range(n):
        if "first" not in seen:
            n += 10
        seen.add("first")
    return n


@doubtful
def set_that_keeps_growing(n):
    seen = set()
    for _ in tf.range(n):
        seen.add(len(seen))
        n += int(len(seen) > 2)
    return n


@doubtful
def set_that_a_closure_reads(n):
    seen = set()

    def count():
        return len(seen)

    if n > 5:
        seen.add(1)
    return count()


@refused
def asking_for_an_attribute_of_one_arm(n):
    layer = Layer()
    if n > 5:
        layer(n)
    return int(hasattr(layer, "last"))


@refused
def asking_for_it_in_the_next_step(n):
    layer = Layer()
    for i in tf.range(n):
        n += int(getattr(layer, "last", None) is None)
        if i > 0:
            layer(n)
    return n


@pytest.mark.parametrize("function", DOUBTFUL)
def test_a_change_that_may_be_a_cache_a_name_or_a_log_warns(function):
    with pytest.warns(RuntimeWarning, match="while it is traced"):
        tf.function(function).get_concrete_function(tf.constant(2))


@pytest.mark.filterwarnings("ignore:a loop or branch")
@pytest.mark.parametrize("function", REFUSED)
def test_a_change_that_is_read_is_still_refused(function):
    with pytest.raises(TypeError, match="changed in place|same kind of value|out of scope"):
        tf.function(function)(tf.constant(2))


def test_a_step_may_be_skipped_with_its_pairs_made_beforehand():
    v, optimizer = tf.Variable(1.0), tf.optimizers.SGD(0.25, momentum=0.5)

    @tf.function
    def step(gradient):
        pairs = zip([gradient], [v], strict=True)
        if tf.math.is_finite(gradient):
            optimizer.apply_gradients(pairs)

    step(tf.constant(1.0))
    step(tf.constant(np.inf))
    assert v == 0.75


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_flag_of_an_outside_object_is_left_a_python_value(in_loop):
    class Model:
        def set_training(self, training):
            self.training = training

    model = Model()
    model.set_training(False)

    @tf.function
    def run(n):
        model.training = False
        if in_loop:
            for _ in tf.range(n):
                model.set_training(True)
        elif n > 0:
            model.set_training(True)
        return model.training

    assert [bool(run(tf.constant(n))) for n in (0, 2)] == [False, True]
    assert model.training is True
