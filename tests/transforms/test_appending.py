"""Python lists that grow in traced loops and branches, against the same code run eagerly."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf

X = np.array([[0.5, -1.0], [-0.7, 0.3], [1.5, 0.25], [0.4, 1.0]])
MODES = {
    "known sizes": tf.function,
    "unknown sizes": lambda f: tf.function(f, [tf.TensorSpec([None, None], tf.float64)]),
}


def stacked(x):
    rows = []
    for row in x:
        rows.append(tf.sin(row))
    return tf.stack(rows, axis=1)


def concatenated(x):
    rows = [x[0]]
    for i in tf.range(tf.shape(x)[0]):
        rows.append(x[i] * x[0])
    rows.append(x[1])
    return tf.concat(rows, 0)


def summed_while(x):
    terms, size = [], tf.reduce_sum(x * x)
    while size > 0.5:
        size = size * 0.6
        terms.append(size * x)
    return sum(terms) + tf.add_n(terms) + tf.reduce_mean(terms, 0) + tf.concat(terms, -1)[:, -2:]


def filtered(x):
    kept = []
    for row in x:
        if row[0] < 0:
            continue
        kept += [row * row]
    return tf.stack(kept) / tf.cast(len(kept), x.dtype)


def rebound(x):
    first = rows = [x[0]]
    for row in x:
        if row[1] > 0:
            rows = rows + [row * rows[-1]]
    assert len(first) == 1
    return tf.convert_to_tensor(rows)


def recurrence(x):
    states = [x[0], x[1]]
    for row in x:
        states.append(tf.tanh(states[-1] * states[-2] + row))
    return tf.stack(states[1:]) + states[0]


def nested(x):
    products = []
    for a in x:
        for b in x:
            products.append(tf.reduce_sum(a * b))
    return tf.stack(products)


def record(history, key, value):
    history.setdefault(key, []).append(value)


def through_containers(x):
    layers, history = [[], []], {}
    alias = layers[1]
    for row in x:
        for k in range(2):
            layers[k].append(row * (k + 1.0))
        record(history, "loss", tf.reduce_sum(row**2))
    return tf.stack(layers[0]) * tf.stack(alias) + tf.stack(history["loss"])[:, None]


def pairs(x):
    found = []
    for row in x:
        if row[0] > 0:
            found.append((row[0], row[1] * 2))
    total = x[0, 0]
    for a, b in found:
        total += a * b
    return tf.stack(found) * total


def ragged(x):
    prefixes = []
    for i in tf.range(tf.shape(x)[0]):
        prefixes.append(x[: i + 1] ** 2)
    return tf.concat([x, *prefixes], 0)


def until_break(x):
    rows = []
    for row in x:
        if row[0] > 1:
            break
        rows.extend([row, row * row])
    if not rows:
        return x
    return x + tf.reduce_sum(tf.stack(rows), 0)


def numbers(x):
    flags = []
    for row in x:
        if row[0] > 0:
            flags.append(2.0)
    return x * tf.cast(sum(flags), x.dtype)


class Recorder:
    def __init__(self):
        self.rows = []

    def record(self, row):
        self.rows.append(row)


def by_a_method(x):
    recorder = Recorder()
    for row in x:
        if row[0] > 0:
            recorder.record(row * row)
    return tf.stack(recorder.rows)


def after_other_items(x):
    rows = []
    for row in x:
        if row[0] > 0:
            rows.append(row)
    rows = [x[1], *rows]
    for row in x:
        rows.append(row * rows[-1])
    for row in x:
        rows += [row + rows[-1]]
    return tf.stack(rows)


def returned_early(x):
    rows = []
    for row in x:
        rows.append(row)
        if row[0] > 1:
            return tf.stack(rows)
    return x


PROGRAMS = [
    *(by_a_method, after_other_items, returned_early),
    *(stacked, concatenated, summed_while, filtered, rebound, recurrence, nested),
    *(through_containers, pairs, ragged, until_break, numbers),
]


def with_gradient(f):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, x)

    return both


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_traced_program_gives_what_it_does_eagerly(program, mode):
    x = tf.constant(X)
    for found, expected in zip(
        mode(with_gradient(program))(x), with_gradient(program)(x), strict=True
    ):
        assert found.shape == expected.shape
        assert_allclose(found, expected, rtol=1e-10)


def test_a_known_number_of_steps_gives_an_ordinary_list():
    @tf.function
    def f(x):
        found = []
        for row in x:
            found.append({"row": row, "total": tf.reduce_sum(row)})
        assert len(found) == len(X) and found[2]["row"].shape == [2]
        return found

    assert_allclose([item["total"] for item in f(X)], X.sum(1))


def test_a_long_list_keeps_its_static_length_and_a_small_graph():
    @tf.function
    def f(x):
        squares = []
        for value in x:
            squares.append(value * value)
        assert len(squares) == 1000 and tf.stack(squares).shape == [1000]
        return tf.stack(squares)

    x = np.arange(1000.0)
    assert_allclose(f(x), x * x)
    assert len(f.get_concrete_function(x).graph.nodes) < 30


def test_a_python_value_in_an_outside_list_is_an_effect_of_tracing():
    log = []

    @tf.function
    def f(x):
        for row in x:
            log.append(1)
            x = x + row
        return x

    f(X)
    assert log == [1]


def assign_last(rows):
    rows[-1] = 0


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows.pop(),
        lambda rows: [2 * row for row in rows],
        lambda rows: zip(rows, iter([1]), strict=False),
        assign_last,
        lambda rows: rows == [],
    ],
    ids=["pop", "comprehension", "zip", "assign", "compare"],
)
def test_what_needs_a_known_length_says_so(use):
    @tf.function
    def f(x):
        rows = []
        for row in x:
            if row[0] > 0:
                rows.append(row)
        return use(rows)

    with pytest.raises(TypeError, match="traced loop or branch has appended"):
        f(X)


def positive_rows(x):
    rows = []
    for row in x:
        if row[0] > 0:
            rows.append(row)
    return rows


def prefixes(x):
    found = []
    for i in tf.range(tf.shape(x)[0]):
        if x[i, 0] > 0:
            found.append(x[: i + 1])
    return found


def extended(x):
    rows = [x[1]]
    rows.extend(positive_rows(x))
    return tf.stack(rows)


def backwards(x):
    records, total = [], x[0]
    for row in positive_rows(x):
        records.append({"row": row})
    for record in reversed(records[1:]):
        total = 2 * total + record["row"]
    return total


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    "program",
    [
        lambda x: tf.cast(len(positive_rows(x)), x.dtype) * x,
        lambda x: tf.stack([x[1], *positive_rows(x)] + positive_rows(-x)),
        lambda x: tf.reduce_mean(positive_rows(x), 0),
        lambda x: tf.concat(prefixes(x)[1:], -2),
        extended,
        backwards,
    ],
    ids=["len", "joined", "operand", "ragged slice", "extended", "backwards"],
)
def test_a_list_that_another_function_made(program, mode):
    gc.collect()  # Nothing may depend on what earlier traces left behind.
    x = tf.constant(X)
    pairs = zip(mode(with_gradient(program))(x), with_gradient(program)(x), strict=True)
    for found, expected in pairs:
        assert_allclose(found, expected, rtol=1e-10, strict=True)


def test_a_list_of_unknown_length_may_be_returned():
    def records(x):
        found = [{"rows": x[:1]}]
        for i in tf.range(tf.shape(x)[0]):
            if x[i, 0] > 0:
                found.append({"rows": x[: i + 1] ** 2})
        return [*found, {"rows": x}]

    traced = tf.function(records)
    nested = tf.function(lambda x: traced(x)[-2]["rows"])
    for x in map(tf.constant, (X, -abs(X))):
        slopes = []
        for function in (traced, records):
            with tf.GradientTape() as tape:
                tape.watch(x)
                found = function(x)
            assert type(found) is list and len(found) == 2 + sum(x.numpy()[:, 0] > 0)
            slopes.append([*tf.nest.flatten(found), tape.gradient(found, x)])
        for actual, expected in zip(*slopes, strict=True):
            assert_allclose(actual, expected, strict=True)
        assert_allclose(nested(x), found[-2]["rows"], strict=True)


def test_lists_of_unknown_length_may_be_zipped_and_enumerated():
    def run(x, strict=False):
        rows, total = positive_rows(x), x[0]
        for i, (weight, row, other) in enumerate(zip(x, rows, rows[::-1], strict=strict), 1):
            total += tf.cast(i, x.dtype) * weight * row - other
        return total

    x = tf.constant(X)
    assert_allclose(tf.function(run)(x), run(x))
    with pytest.raises(tf.errors.InvalidArgumentError, match="lengths .* differ"):
        tf.function(run)(x, strict=True)


class History:
    def __init__(self, rows):
        self.rows = rows

    @property
    def is_empty(self):
        return not self.rows


def work_queue(rows):
    for row in rows:
        if row[0] > 1:
            rows.append(row / 2)


def edit_an_item(rows):
    records = []
    for row in rows:
        records.append({"row": row})
    records[-1]["row"] *= 2
    return records[-1]["row"]


def unpack(rows):
    _, *rest = rows
    return len(rest)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: History(rows).is_empty,
        lambda rows: list(map(len, [rows])),
        lambda rows: any(rows),
        lambda rows: rows == [],
        lambda rows: len(tf.nest.flatten(rows)),
        work_queue,
        edit_an_item,
        unpack,
    ],
    ids=["property", "map", "any", "equal", "flatten", "queue", "edit", "unpack"],
)
def test_no_code_takes_the_appended_items_for_one(use):
    with pytest.raises(TypeError, match="traced loop or branch has appended"):
        tf.function(lambda x: use(positive_rows(x)))(X)


def test_a_list_from_outside_is_an_ordinary_one_after_the_trace():
    seen = [1.0]

    @tf.function
    def f(x):
        for value in x:
            if value > 0:
                seen.append(value)

    f(X[0])
    assert seen[0] == 1.0 and type(seen) is list


def test_a_write_whose_result_is_dropped_warns():
    @tf.function
    def f(x):
        array = tf.TensorArray(x.dtype, 1)
        array.write(0, x)
        return array.stack()

    with pytest.warns(RuntimeWarning, match="write is lost") as caught:
        f(X)
    assert caught[0].filename == __file__
