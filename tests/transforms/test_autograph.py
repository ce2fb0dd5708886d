"""Python's control flow inside tf.function, against the same code run eagerly."""

import functools
import importlib.util
import itertools
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf

PROGRAMS = []
SEEN = None


def program(function):
    PROGRAMS.append(function)
    return function


@program
def branches(x, n):
    if n > 3:
        temporary = x * 2
        y = temporary + 1
    elif n == 0:
        x = x + 1
        y = x
    else:
        temporary: object = "unused"
        y = -x
    return y


@program
def early_returns(x, n):
    if n == 0:
        x = tf.reduce_sum(x)
        return x, 1
    if n > 1:
        if x[0] > 2:
            x = x[1]
            return x, 2
        y = x * 2
    else:
        y = x * 3
    with tf.name_scope("inner"):
        if n == 5:
            return y[2], 3
    return tf.reduce_sum(x * y), 4


@program
def break_and_continue(x, n):
    total, i = 0.0, 0
    while i < n:
        i += 1
        if i == 2:
            continue
        total += x[i % 3]
        if total > 3:
            break
    else:
        total -= 100
    return total, i


@program
def loop_forever(x, n):
    while True:
        x = x * 2
        if tf.reduce_sum(tf.abs(x)) > 10 * float(n):
            return x


@program
def return_from_nested_loops(x, n):
    for i in tf.range(n):
        for value in x:
            if value * float(i) > 3:
                return value * value
    return x[0]


@program
def rows_and_ranges(x, n):
    state = {"sum": tf.zeros([]), "pair": (x, 0)}
    for value in x:
        state = {"sum": state["sum"] + value, "pair": (state["pair"][0] * value, state["pair"][1])}
        last = value * 3
    for i in range(n, 2, -1):
        x += float(i)
    return state, last, x


@program
def python_loop_that_a_tensor_ends(x, n):
    for power in (1, 2, 3):
        x = x * x[0] + power
        if power > n:
            break
    return x


@program
def logic(x, n):
    safe = n < 3 and x[n] > 0  # Out of range, unless it is skipped.
    either = not safe or 0 < n <= 1
    return x if either else -x, n or 7, max(n, 2), [u if u > 0 else u * u for u in x]


@program
def attributes_and_items(x, n):
    holder, table = tf.Module(), {"a": x, "b": [0.0, 1.0]}
    holder.value = x
    for i in tf.range(n):
        holder.value += 1
        if i > 0:
            table["a"] = table["a"] * x
            table["b"][1] = x[2]
    return holder.value, table


@program
def closures(x, n):
    total = x * 0

    def add(value):
        nonlocal total
        if n > 1:
            total += value * scale

    for i in tf.range(n):
        scale = float(i)
        add(x)
    return total


@program
def walrus_and_exceptions(x, n):
    i = tf.constant(0)
    while (left := n - i) > 0:
        try:
            x = x * {}["absent"]
        except KeyError:
            x = x * 0.5 + float(left)
        finally:
            i += 1
    return x, left


@program
def branches_of_two_shapes(x, n):
    if n > 1:
        x = tf.concat([x, x * x], 0)
    return x, x[0] if n > 2 else x


@program
def first_assigned_in_a_loop_at_changing_sizes(x, n):
    for k in tf.range(n + 1):
        prefix = x[:k] * x[0]
    k = 0
    while k <= n:
        positions = tf.range(k)
        k += 1
    return prefix, positions


@program  # noqa: RET503
def only_return_in_a_loop(x, n):
    while n >= 0:
        x, n = x * x[1], n - 1
        if n < 2:
            return x


def clipped(value):
    if value > 1:
        return value * 0.5
    return value


class Base(tf.Module):
    def __call__(self, x):
        return clipped(x) if x < 3 else x


class Derived(Base):
    __offset = 2.0

    def __call__(self, x):
        if x > 0:
            self.__last = x = super().__call__(x) + self.__offset
        else:
            self.__last = x
        return x + self.__last


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@program
def called_code(x, n):
    callees = [Derived(), doubled(clipped), functools.partial(clipped), lambda v: v if n else -v]
    return [f(x[i]) for f in callees for i in (0, 1)]


@program
def bodies_of_transforms(x, n):
    mapped = tf.map_fn(lambda v: v * v if v > 0 else v, x), tf.map_fn(clipped, x)
    return mapped, tf.vectorized_map(clipped, x), tf.scan(lambda a, v: a + clipped(v), x)


@program
def collected(x, n):
    results = tf.TensorArray(tf.float32, size=0, dynamic_size=True).write(0, x)
    for i in tf.range(n):
        if i != 1:
            results = results.write(results.size(), x * float(i))
    return results.stack()


def with_gradient(function):
    def run(x, n):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = tf.nest.flatten(function(x, n))
        targets = [y for y in results if isinstance(y, tf.Tensor)]
        return *results, tape.gradient(targets, x, unconnected_gradients="zero")

    return run


@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
def test_a_converted_function_does_what_python_does(function, size):
    if size is None and function is logic:
        pytest.skip("a comprehension needs a known length")
    run = with_gradient(function)
    traced = tf.function(run, [tf.TensorSpec([size]), tf.TensorSpec([], tf.int32)])
    for x, n in itertools.product([[1.5, -1.0, 2.0], [2.5, 0.5, -0.5]], [0, 1, 2, 5]):
        arguments = tf.constant(x), tf.constant(n)
        for actual, expected in zip(traced(*arguments), run(*arguments), strict=True):
            assert_allclose(
                np.asarray(actual, float), np.asarray(expected, float), 1e-5, strict=True
            )


def test_python_values_keep_their_meaning():
    def search(items, wanted):
        """Returns Python objects, so it runs on the side."""
        for position, item in enumerate(items):
            try:
                if item == wanted:
                    return position, next(items)
            except TypeError:
                continue
            else:
                match item:
                    case [*rest] if rest:
                        break
        else:
            return "exhausted"
        del position
        return rest or None

    def everything():
        return [search(iter([1, 2, [3], 4]), wanted) for wanted in (2, 4)], search(iter([]), 0)

    found = []
    tf.function(lambda: found.append(everything()))()
    assert found == [everything()] == [([(1, [3]), [3]], "exhausted")]


def test_a_loop_over_tensors_is_not_unrolled():
    def f(x):
        for _ in tf.range(500):
            x = tf.sin(x)
        return x

    assert len(tf.function(f).get_concrete_function(tf.ones([])).graph.nodes) < 20


def test_effects_follow_the_branch_and_happen_once():
    count = tf.Variable(0)

    @tf.function
    def f(n):
        global SEEN
        while count.assign_add(1) < n:
            pass
        SEEN = 0
        if count > 2:
            SEEN = count * 10
        assert n < 9, "too large"
        return SEEN

    assert [int(f(tf.constant(n))) for n in (0, 4, 0)] == [0, 40, 50]
    with pytest.raises(tf.errors.InvalidArgumentError, match="n < 9: too large"):
        f(tf.constant(9))


def test_lambdas_on_one_line_are_told_apart():
    first, second = (lambda x: 1 if x else 2), (lambda x: lambda: 3 if x else 4)
    results = tf.function(lambda x: (first(x), second(x)()))(tf.constant(False))
    assert list(map(int, results)) == [2, 4]


def test_a_traceback_ends_at_the_users_line():
    def f(x):
        for _ in x:
            if x[0] > 0:
                return x + {}["absent"]
        return x

    with pytest.raises(KeyError) as caught:
        tf.function(f)(tf.ones([2]))
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "f", 'return x + {}["absent"]')


def one_sided(x):
    if x > 0:
        y = x
    return y


def two_dtypes(x):
    y = tf.cast(x, tf.int32) if x > 0 else x
    return y + 1


def no_result(x):  # noqa: RET503
    if x > 0:
        return x


def growing(x):
    y = x[None]
    while x > 0:
        y, x = tf.concat([y, y], 0), x - 1
    return y


def starts_as_none(x):
    y = None
    while x > 0:
        y, x = x if y is None else y + x, x - 1
    return y


def leaking(x):
    found = {}
    tf.map_fn(lambda i: found.setdefault("first", tf.square(i)), tf.range(3))
    return found


def never_returned(x):  # noqa: RET503
    while x > 5:
        return x


def never_assigned(x):
    while x > 5:
        y = x = x - 1
    return y


def generator(x):
    return list(_positive(x))


def _positive(x):
    if x > 0:
        yield x


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (one_sided, ValueError, r"y is float32\[\] in the true branch but undefined"),
        (two_dtypes, TypeError, r"int32\[\] \(from cast at .*use tf.cast"),
        (no_result, ValueError, "the return value is .* but None"),
        (growing, ValueError, r"'y'.*float32\[2\] \(from concat at .*shape_invariants"),
        (starts_as_none, ValueError, "y is None before a step"),
        (leaking, TypeError, "from square at .* leaked"),
        (never_assigned, tf.errors.InvalidArgumentError, "y is assigned only in a loop"),
        (never_returned, tf.errors.InvalidArgumentError, "without reaching the `return`"),
        (generator, TypeError, "could not convert _positive, because it is a generator"),
    ],
)
def test_a_mistake_is_named(function, error, message):
    with pytest.raises(error, match=message):
        tf.function(function)(tf.constant(1.0))


def test_without_conversion_a_tensor_is_no_boolean():
    with pytest.raises(TypeError, match=r"greater at .*\.py:\d+.*autograph=False.*use tf.cond"):
        tf.function(clipped, autograph=False)(tf.constant(1.0))


def test_a_function_without_source_traces_until_it_needs_conversion():
    assert float(tf.function(eval("lambda x: x + 1"))(tf.constant(1.0))) == 2.0
    with pytest.raises(TypeError, match="source code is not available"):
        tf.function(eval("lambda x: 1 if x > 0 else 2"))(tf.constant(1.0))


def test_a_file_that_was_edited_after_import_is_not_trusted(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x + 1\n\ndef g(x):\n    return 1 if x else 2\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text(path.read_text().replace("x + 1", "x + 50"))
    assert [int(tf.function(f)(tf.constant(1))) for f in (module.f, module.g)] == [2, 1]
