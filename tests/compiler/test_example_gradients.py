"""Clipping stores no batch of large gradients, however the weights are used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow._src.compiler.passes import algebra, reorderings
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.ir.interpreter import build, interpret

BATCH, WORDS, WIDTH = 4, 200, 48


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def words_of(x):
    """Few enough that some come twice."""
    return tf.cast(x[:, 0] > 0, tf.int32) + 7 * tf.cast(x[:, 1] > 0, tf.int32)


def tied(table, x):
    return tf.matmul(tf.tanh(tf.gather(table, words_of(x)) + x), table, transpose_b=True)


def decayed(table, x):
    return tf.matmul(x, table, transpose_b=True)


def two_lookups(table, x):
    return tf.gather(table, words_of(x)) * tf.gather(table, words_of(-x[::-1]))


def positions(table, x):
    return x * tf.gather(table, [3, 1, 3, 0, 9][: x.shape[0]])


def first_rows(table, x):
    return x * table[2 : 2 + x.shape[0]]


def there_and_back(table, x):
    return tf.tanh(tf.matmul(x, table, transpose_b=True)) @ table


def unrolled(table, x):
    return tf.add_n([tf.tanh(tf.matmul(x + i, table, transpose_b=True)) for i in range(6)])


def gated(table, x):
    return tf.matmul(x * tf.sigmoid(x) * tf.cos(x), table, transpose_b=True)


def split(table, x):
    a, b = tf.split(tf.transpose(table), 2, 1)
    return (x @ a) * (x @ b)


def reshaped(table, x):
    return tf.concat([x, x * x], 1) @ tf.reshape(table, [2 * WIDTH, -1])


def loss_of(model):
    def loss(weights, x):
        fit = tf.reduce_sum(tf.sin(model(weights, x)))
        return fit + 0.3 * tf.reduce_sum(weights * weights) if model is decayed else fit

    return loss


def by_library(loss):
    return lambda w, x: tf.func.clipped_gradient(loss, w, x, 1.0, batch_size=1)


def by_hand(loss):
    def clipped(w, x):
        g = tf.func.vmap(tf.func.grad(loss), (None, 0))(w, x)
        norms = tf.sqrt(tf.reduce_sum(tf.square(tf.reshape(g, [len(x), -1])), 1))
        return tf.reduce_sum(g * (1 / tf.maximum(norms, 1))[:, None, None], 0)

    return clipped


def graph_of(function, *arrays):
    return build(lambda *xs: [function(*xs)], [tf.constant(x).type for x in arrays])


def largest(graph):
    own = [x.type.size for node in graph.nodes for x in node.outputs if x.type.dims is not None]
    return max([0, *own, *(largest(inner) for node in graph.nodes for inner in node.graphs)])


def repairs(graph, *arrays):
    indices = [node.inputs[0] for node in graph.nodes if node.primitive is branch]
    return sum(not index for index in interpret(graph.pruned(indices), arrays))


def one_by_one(loss, w, x):
    """The clipped sum from NumPy, which runs the gradient of each example as it was written."""
    gradient = graph_of(tf.func.grad(loss), w, x[0])
    with np.errstate(all="ignore"):
        found = [interpret(gradient, [w, one])[0].astype(float) for one in x]
    return sum(g / max(1, np.linalg.norm(g)) for g in found if np.isfinite(g).all())


def no_spare_memory(monkeypatch):
    monkeypatch.setattr(algebra, "_SPARE_ELEMENTS", 0)
    monkeypatch.setattr(algebra, "_SPARE_SHARE", 0)


MODELS = [tied, decayed, two_lookups, positions, first_rows, there_and_back, unrolled, gated]
MODELS += [split, reshaped]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("spelling", "tokens"), [(by_library, 1), (by_library, 3), (by_hand, 3)])
def test_weights_that_are_shared_or_looked_up(monkeypatch, model, spelling, tokens):
    no_spare_memory(monkeypatch)
    w, x, loss = draw(WORDS, WIDTH) / 8, draw(BATCH, tokens, WIDTH), loss_of(model)
    graph = optimize(graph_of(spelling(loss), w, x))
    assert largest(graph) < BATCH * w.size
    assert repairs(graph, w, x) == 0
    assert_allclose(interpret(graph, [w, x])[0], one_by_one(loss, w, x), atol=2e-6)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("spread", [1, 1e-3])
def test_the_variance_of_weights_that_are_shared_or_looked_up(monkeypatch, model, spread):
    """Examples that nearly agree make the quick form cancel, so that it has to be repaired."""
    no_spare_memory(monkeypatch)
    w, loss = draw(WORDS, WIDTH) / 8, loss_of(model)
    x = draw(1, 3, WIDTH) + np.float32(spread) * draw(BATCH, 3, WIDTH)
    gradient = graph_of(tf.func.grad(loss), w, x[0])
    expected = np.var([interpret(gradient, [w, one])[0] for one in x], 0, dtype=float)
    found = tf.function(lambda w, x: tf.func.per_example_variance(loss, w, x))(w, x)
    assert_allclose(found, expected, rtol=1e-2, atol=1e-3 * expected.max())


def test_a_lookup_that_cancels_a_product_is_clipped_as_written():
    def loss(table, x):
        picked = tf.one_hot(words_of(x), WORDS) * x[:, 2:3]
        gap = picked @ table - tf.gather(table, words_of(x))
        return 1e4 * tf.reduce_sum(gap * x)

    w, x = draw(WORDS, WIDTH), draw(BATCH, 3, WIDTH)
    x[1, :, 2] = 1 + 2**-12
    assert repairs(optimize(graph_of(by_library(loss), w, x)), w, x) == 2
    assert_allclose(tf.function(by_library(loss))(w, x), one_by_one(loss, w, x), atol=2e-4)


@pytest.mark.parametrize("spoiled", [False, True])
def test_large_factors_are_only_masked_when_an_example_fails(monkeypatch, spoiled):
    monkeypatch.setattr(reorderings, "_LARGEST_COPY", 0)
    w, x, loss = draw(WORDS, WIDTH) / 8, draw(BATCH, 3, WIDTH), loss_of(tied)
    x[2, 1, 5] = np.nan if spoiled else 0
    graph = optimize(graph_of(by_library(loss), w, x))
    assert not any(n.primitive.name == "select" and WORDS in n.output.dims for n in graph.nodes)
    with np.errstate(all="ignore"):
        assert_allclose(interpret(graph, [w, x])[0], one_by_one(loss, w, x), atol=2e-6)


def convolution(filters, x):
    return tf.nn.conv2d(x[None], filters, 1, "SAME")


@pytest.mark.parametrize(
    ("model", "weights", "example", "loops"),
    [(gated, (256, 256), (100, 256), 0), (convolution, (3, 3, 32, 64), (10, 10, 32), 1)],
)
def test_long_examples_are_stored_only_while_there_is_memory_to_spare(
    monkeypatch, model, weights, example, loops
):
    w, x, loss = draw(*weights) / 16, draw(BATCH, *example), loss_of(model)

    def stores(graph):
        products = [n.output.dims for n in graph.nodes if n.primitive.name == "contract"]
        return any(sorted(dims) == sorted((BATCH, *weights)) for dims in products)

    assert stores(optimize(graph_of(by_library(loss), w, x)))
    no_spare_memory(monkeypatch)
    graph = optimize(graph_of(by_library(loss), w, x))
    assert not stores(graph)
    assert sum(node.primitive.name == "loop" for node in graph.nodes) == loops
    assert_allclose(tf.function(by_library(loss))(w, x), one_by_one(loss, w, x), atol=2e-6)


def row_sums(tables):
    return tf.reduce_sum(tables, range(1, tables.shape.rank))


@pytest.mark.parametrize("picks", [(), (3,)])
@pytest.mark.parametrize("row", [(), (WIDTH,)])
@pytest.mark.parametrize("tables", [1, 2])
@pytest.mark.parametrize("total", [row_sums, lambda x: row_sums(x * x)])
def test_a_scatter_that_is_never_made_still_checks_its_indices(total, tables, row, picks):
    def of_example(words):
        rows = tf.ones([*picks, *row])
        return sum(tf.math.unsorted_segment_sum(rows, words + i, WORDS) for i in range(tables))

    def by_gradient(words):
        slope = tf.func.grad(
            lambda w, at: sum(tf.reduce_sum(tf.gather(w, at + i)) for i in range(tables))
        )
        return tf.convert_to_tensor(slope(tf.zeros([WORDS, *row]), words))

    words = np.arange(BATCH * np.prod(picks, dtype=int)).reshape(BATCH, *picks)
    for one in (of_example, by_gradient):
        compiled = tf.function(lambda words, one=one: total(tf.vectorized_map(one, words)))
        assert_allclose(compiled(words), total(tf.stack([one(x) for x in tf.constant(words)])))
        with pytest.raises(tf.errors.InvalidArgumentError):
            compiled(words + WORDS - 2)


def test_checking_indices_takes_no_room_for_their_range():
    def table(places):
        return tf.math.unsorted_segment_sum(tf.ones([3, 2]), places, 2**40)

    squares = tf.function(lambda places: row_sums(tf.vectorized_map(table, places) ** 2))
    assert_allclose(squares(np.array([[1, 1, 2**40 - 1], [3, 4, 5]])), [10, 6])


@pytest.mark.parametrize("picks", [(), (1,), (1, 1), (2,)])
@pytest.mark.parametrize("after", [(), (1,), (BATCH,), (3,)])
@pytest.mark.parametrize("between", [(), (BATCH,)])
def test_picked_log_probabilities_along_any_axis(between, after, picks):
    logits, axis = draw(BATCH, *between, 5, *after), 1 + len(between)
    labels = np.random.default_rng(0).integers(0, 5, (BATCH, *picks))

    @tf.function
    @tf.func.grad
    def slope(x, labels):
        return tf.reduce_sum(tf.gather(tf.nn.log_softmax(x, axis), labels, axis=axis, batch_dims=1))

    counts = np.stack([np.bincount(row.ravel(), minlength=5) for row in labels])
    counts = counts.reshape(BATCH, *[1] * len(between), 5, *[1] * len(after))
    chances = np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)
    assert_allclose(slope(logits, labels), counts - labels[0].size * chances, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError):
        slope(logits, labels + 5)
