"""What traced loops and branches change beyond their own variables, against eager runs."""

import collections
import functools
import types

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


class Cell:
    __slots__ = ("state", "steps")

    def __init__(self, state):
        self.state, self.steps = state, 0

    def __call__(self, x):
        self.state = x if self.state is None else tf.sin(self.state) + x
        self.steps += 1
        return self.state


@program
def wrapped_closures(x, n):
    target, w = x[0], x[1]

    def loss(w):
        return (w - target) ** 2

    alias, bound, slope, stored = loss, functools.partial(loss, 1.0), tf.func.grad(loss), [loss]
    for i in tf.range(n):
        w -= 0.1 * slope(w) + 0.01 * (alias(w) + bound() + stored[0](w))
        target = tf.cast(i, x.dtype) + 2
    if n > 1:
        target = -w
    return w, bound()


@program
def redefined_closure(x, n):
    a = b = total = x[0]

    def read():
        return a

    for _ in tf.range(n):
        total, a = total + read(), total * 2

    def read():
        return b

    for _ in tf.range(n):
        total, b = total + read(), total * 3
    return total


@program
def closure_that_assigns(x, n):
    count = 0

    def bump():
        nonlocal count
        count += 1

    hooks = {"step": bump}
    for _ in tf.range(n):
        hooks["step"]()
    return count


@program
def stacked_states(x, n):
    h, out = [x[0], x[1]], x[2]
    alias = h
    for _ in tf.range(n):
        for layer in range(2):
            out = h[layer] = tf.sin(h[layer] + out)
    return out, alias


@program
def attributes_set_by_a_method(x, n):
    cell = Cell(x[0])
    for i in tf.range(n):
        if i != 1:
            cell(x[1])
    return n > 1 and cell(x[2]) > 0, cell(x[0]) if n > 2 else x[0], cell.state, cell.steps


@program
def state_that_starts_as_none(x, n):
    cell, totals = Cell(None), {}
    for _ in tf.range(n + 1):
        totals["product"] = totals.get("product", 1.0) * cell(x[0])
        totals.update(count=totals.get("count", 0) + 1)
    return cell.state, totals


@program
def dict_updates(x, n):
    totals, counts = {"loss": x[0]}, collections.defaultdict(float)
    alias, window = totals, collections.deque([x[0], x[1]], 2)
    for _ in tf.range(n):
        totals |= {"loss": totals["loss"] * x[1]}
        window.append(window[0] * x[2])
        for key in "ab":
            counts[key] += 1
    if n > 1:
        totals.update(loss=-totals["loss"])
    return alias, list(window), counts["a"]


@program
def changed_in_one_arm_and_replaced_in_the_other(x, n):
    h = [x[0], x[1]]
    if n > 1:
        h[0] = x[2]
    else:
        h = [h[1], h[0]]
    return h


@program
def replaced_and_then_changed(x, n):
    state, a, b, log = {"u": x[0], "v": x[1]}, [x[0]], [x[1]], []
    for i in tf.range(n):
        if i > 0:
            state = {**state, "u": state["u"] * x[2]}
        state["v"] += state["u"]
        a[0] *= x[2]
        a, b = b, a
        log.append("step")
    return state, a, b, len(log)


@program
def numpy_arrays(x, n):
    a, b, holder = np.zeros(2), np.zeros(2), types.SimpleNamespace(c=np.ones(2))
    if n > 0:
        a += 1
        b[0] = 5
    else:
        a += 2
        np.negative(holder.c, out=holder.c)
    d = np.ones(2)
    for _ in tf.range(n):
        d *= 2
    return a, b, holder.c, d


@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize("function", PROGRAMS)
def test_a_change_is_carried(function, size):
    def run(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = [tf.cast(y, x.dtype) for y in tf.nest.flatten(function(x, n))]
        return *results, tape.gradient(results, x, unconnected_gradients="zero")

    traced = tf.function(run, [tf.TensorSpec([size]), tf.TensorSpec([], tf.int32)])
    for n in (0, 1, 3):
        arguments = tf.constant([0.5, -1.0, 2.0]), tf.constant(n)
        for found, expected in zip(traced(*arguments), run(*arguments), strict=True):
            assert_allclose(found, expected, rtol=1e-5, strict=True)


@doubtful
def shrinking_list(n):
    stack = [1, 2, 3]
    for _ in tf.range(n):
        stack.pop()
    return len(stack)


@doubtful
def growing_set(n):
    seen = set()
    if n > 5:
        seen.add("large")
    return len(seen)


@doubtful
def advancing_iterator(n):
    numbers, total = enumerate(k * k for k in range(9)), 0
    for _ in tf.range(n):
        total += next(numbers)[1]
    return total


@refused
def array_with_two_names(n):
    a = b = np.zeros(2)
    if n > 5:
        a += 1
    return b


@refused
def array_with_a_view(n):
    a = np.zeros(2)
    view = a[:1]
    if n > 5:
        a += 1
    return view


@doubtful
def key_in_one_arm(n):
    options = {}
    if n > 5:
        options.update(scale=2)
    return options.get("scale", 1)


@doubtful
def function_chosen_by_a_tensor(n):
    options = {"op": tf.square}
    if n > 5:
        options.update(op=tf.negative)
    return options["op"](n)


@refused
def array_with_two_names_in_a_loop(n):
    a = b = np.zeros(2)
    for _ in tf.range(n):
        a += 1
    return b


@refused
def draws_from_numpy(n):
    rng, total = np.random.default_rng(0), 0.0
    for _ in tf.range(n):
        total += rng.random()
    return total


@refused
def list_chosen_by_a_tensor(n):
    a, b = [1], [2]
    chosen = a if n > 5 else b
    chosen[0] = 7
    return b[0] + 1


@refused
def swapped_buffers(n):
    a, b = both = [1], [2]
    for _ in tf.range(n):
        a[0] += 1
        a, b = b, a
    return both


@refused
def shared_list_that_is_replaced(n):
    first = rows = [n]
    for i in tf.range(n):
        rows.append(i)
        if i == 0:
            rows = [i]
    return tf.add_n(first)


@pytest.mark.parametrize("function", DOUBTFUL)
def test_a_change_that_may_be_a_cache_a_name_or_a_log_warns(function):
    with pytest.warns(RuntimeWarning, match="while it is traced"):
        tf.function(function).get_concrete_function(tf.constant(2))


@pytest.mark.filterwarnings("ignore:a loop or branch")
@pytest.mark.parametrize("function", REFUSED)
def test_a_change_that_no_graph_can_repeat_is_refused(function):
    with pytest.raises(
        TypeError, match="changed in place|same kind of value|not callable|two names"
    ):
        tf.function(function)(tf.constant(2))


class Attention(tf.Module):
    """Builds itself at its first call, and keeps notes that nothing reads."""

    def __init__(self):
        super().__init__()
        self.built, self.traces, self.last = False, 0, None

    def __call__(self, x):
        if not self.built:
            self.scale, self.built = tf.Variable(2.0), True
        self.traces += 1
        self.last, self.last_shape = x, x.shape
        return x * self.scale


def test_an_object_from_outside_may_build_itself_and_keep_notes():
    first, second = Attention(), Attention()

    @tf.function
    def f(x, n):
        second(x[0])
        for _ in tf.range(n):
            x = first(x)
            if n > 2:
                x = second(x)
        return x

    for size in (2, 3):
        assert [float(f(tf.ones([size]), tf.constant(n))[0]) for n in (0, 2, 3)] == [1, 4, 64]
    assert first.built is True and type(first.traces) is type(second.traces) is int


def test_an_object_from_outside_is_carried_once_the_call_has_reset_it():
    cell = Cell(None)

    @tf.function
    def f(x, n):
        cell.state, cell.steps = x, 0
        for _ in tf.range(n):
            cell(x)
        return cell.state, cell.steps

    assert_allclose(f(tf.constant(1.0), tf.constant(2)), [np.sin(np.sin(1) + 1) + 1, 2], 1e-6)


def test_layers_may_be_made_and_built_inside():
    model = tf.Module()
    model.dense = None

    @tf.function
    def f(x, n):
        if model.dense is None:
            model.dense = tf.layers.Dense(2)
        flatten = tf.layers.Flatten()
        for _ in tf.range(n):
            x = model.dense(flatten(x))
        return x

    x = tf.ones([1, 2])
    assert_allclose(f(x, tf.constant(2)), model.dense(model.dense(x)), 1e-6)


@pytest.mark.parametrize("kind", [dict, collections.Counter, collections.OrderedDict])
def test_counts_in_outside_objects_are_carried_after_a_call_has_reset_them(kind):
    cleared, updated, record = kind(), {"steps": 0}, types.SimpleNamespace(steps=0)

    def tick():
        cleared["steps"] = cleared.get("steps", 0) + 1
        updated["steps"] += 1
        record.steps += 1

    @tf.function
    def count(n):
        cleared.clear()
        updated.update(steps=0)
        for name in vars(record):
            setattr(record, name, 0)
        for _ in tf.range(3):
            tick()
        return n + cleared["steps"], n + updated["steps"], n + record.steps

    assert list(map(int, count(tf.constant(1)))) == [4, 4, 4]


def test_a_count_of_traces_that_is_kept_by_update_stays_a_number():
    stats = {"traces": 0}

    def tick():
        stats.update(traces=stats["traces"] + 1)

    @tf.function
    def run(n):
        tick()
        for _ in tf.range(n):
            tick()

    run(tf.constant(5))
    assert stats == {"traces": 2}
