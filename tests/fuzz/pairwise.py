"""Random chains through a pairwise matrix, and their derivatives, computed in blocks.

The matrices are small, so the planner is told that blocks always pay, and given random processors.
The reference is the graph as written, on NumPy.
"""

import contextlib
import random
from unittest import mock

import numpy as np
from support.derivatives import forward, grad

import tapeflow as tf
from fuzz.readers import READERS
from tapeflow._src.backends.cpu import program
from tapeflow._src.compiler.blocking import planning, replacing, seeds
from tapeflow._src.compiler.blocking.untangling import loops, matrices, realigning
from tapeflow._src.ir.interpreter import interpret


@contextlib.contextmanager
def small_blocks(cores=2, rows=4):
    """Gives the list of the plans that are carried out."""
    plans, run, in_blocks, depth = [], replacing._run, replacing.in_blocks, []

    def recording(plan, values):
        plans.append(plan)
        return run(plan, values)

    def outermost(graph, processor):
        is_body = any(x.dtype is tf.int64 and not x.dims for x in graph.inputs[:1])
        if is_body and not depth:
            return graph
        depth.append(graph)
        try:
            return in_blocks(graph, processor)
        finally:
            depth.pop()

    with (
        mock.patch.multiple(replacing, in_blocks=outermost, pays=lambda *_: True, _run=recording),
        mock.patch.multiple(planning, _PRODUCT_ROWS=rows, _FEWEST_ROWS=rows, _BLOCKS_IN_CACHE=1e9),
        mock.patch.object(matrices, "VAST", 6),
        mock.patch.object(loops, "is_worth_repeating", lambda *_: True),
        mock.patch.object(realigning, "is_worth_repeating", lambda *_: True),
        mock.patch.object(seeds, "FEWEST_ELEMENTS", 200),
        mock.patch.object(program.targets, "CORES", cores),
    ):
        yield plans


def _flip(x):
    return tf.linalg.matrix_transpose(x)


def _distances(q, k):
    return -tf.reduce_sum((q[..., :, None, :] - k[..., None, :, :]) ** 2, -1)


SCORES = {
    "matmul": lambda q, k: tf.matmul(q, k, transpose_b=True) / 2,
    "einsum": lambda q, k: tf.einsum("...qd,...kd->...qk", q, k),
    "transposed": lambda q, k: _flip(k @ _flip(q)),
    "capped": lambda q, k: 3 * tf.tanh(q @ _flip(k)),
    "distances": _distances,
}


def _positions(s):
    rows, columns = tf.shape(s)[-2], tf.shape(s)[-1]
    return tf.range(rows)[:, None] + columns - rows, tf.range(columns)


def _window(s):
    i, j = _positions(s)
    return (j <= i) & (i - j < 9)


MASKS = {
    "none": lambda s: tf.constant(True),
    "causal": lambda s: tf.greater_equal(*_positions(s)),
    "from the corner": lambda s: tf.range(tf.shape(s)[-2])[:, None] >= tf.range(tf.shape(s)[-1]),
    "backwards": lambda s: tf.less_equal(*_positions(s)),
    "window": _window,
    "band": lambda s: tf.linalg.band_part(tf.ones(tf.shape(s)[-2:]), -1, 0) > 0,
    "padded": lambda s: tf.greater_equal(*_positions(s)) & (tf.range(tf.shape(s)[-1]) >= 3),
}
FILLS = {
    "where": lambda s, keep: tf.where(keep, s, -1e30),
    "infinite": lambda s, keep: tf.where(keep, s, -np.inf),
    "added": lambda s, keep: s + (1 - tf.cast(keep, s.dtype)) * -1e4,
    "multiplied": lambda s, keep: s * tf.cast(keep, s.dtype),
}


def _dropout(s):
    return tf.nn.experimental.stateless_dropout(tf.nn.softmax(s), 0.3, [1, 2])


def _both_ways(s):
    return tf.nn.softmax(s) * tf.nn.softmax(s, -2)


def _chosen(s):
    labels = tf.broadcast_to(tf.range(tf.shape(s)[-2]) % 3, tf.shape(s)[:-1])
    return tf.nn.softmax(s) * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, s)[..., None]


def _by_all(s):
    return tf.exp(s) / (1 + tf.reduce_sum(tf.exp(s)))


def _chosen_both_ways(s):
    labels = tf.broadcast_to(tf.range(tf.shape(s)[-1]) % 5, tf.shape(_flip(s))[:-1])
    down = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, _flip(s))
    return _chosen(s) * tf.tanh(down)[..., None, :]


def _with_sink(s):
    sink = tf.reduce_mean(tf.tanh(s), -1, keepdims=True)
    return tf.nn.softmax(tf.concat([s, sink, tf.ones_like(sink)], -1))[..., :-2]


def _stick_breaking(s):
    passed = tf.cumsum(tf.nn.softplus(s), -1, exclusive=True, reverse=True)
    return tf.sigmoid(s) * tf.exp(-passed)


def _neighbours(s):
    weights = tf.nn.softmax(s)
    return tf.concat([weights[..., 1:] - weights[..., :-1], weights[..., :1]], -1)


def _shifted(s):
    shape = tf.shape(s)
    padded = tf.concat([tf.zeros_like(s[..., :1]), s], -1)
    wrapped = tf.reshape(padded, tf.concat([shape[:-2], [shape[-1] + 1, shape[-2]]], 0))
    return tf.nn.softmax(tf.reshape(wrapped[..., 1:, :], shape))


def _rolled(s):
    weights = tf.nn.softmax(s)
    down = tf.concat([weights[..., 1:, :], weights[..., :1, :]], -2)
    return weights + down[..., ::-1]


def _balanced(s):
    def step(shifts, t):
        return t - tf.math.log(1 + tf.reduce_sum(tf.nn.softmax(s + shifts), -2, keepdims=True))

    start = tf.zeros_like(tf.reduce_max(s, -2, keepdims=True))
    return tf.nn.softmax(s + tf.foldl(step, tf.range(2, dtype=s.dtype), start))


def _either(s):
    return tf.cond(tf.reduce_max(s) > 3, lambda: tf.nn.softmax(s), lambda: tf.sigmoid(s) / 9)


def _strongest(s):
    weights = tf.sigmoid(s)
    return weights * tf.reduce_mean(tf.math.top_k(weights, 2).values, -1, keepdims=True) / 9


WEIGHTS = {
    "shifted": _shifted,
    "rolled": _rolled,
    "balanced": _balanced,
    "either": _either,
    "strongest": _strongest,
    "softmax": tf.nn.softmax,
    "dropout": _dropout,
    "kernel": tf.exp,
    "both ways": _both_ways,
    "chosen": _chosen,
    "by all": _by_all,
    "chosen both ways": _chosen_both_ways,
    "sink": _with_sink,
    "sink and dropout": lambda s: tf.nn.experimental.stateless_dropout(_with_sink(s), 0.3, [1, 2]),
    "stick breaking": _stick_breaking,
    "neighbours": _neighbours,
    "running down": lambda s: tf.tanh(tf.cumsum(tf.sigmoid(s), -2) / 50),
    "heads merged": lambda s: tf.reshape(
        tf.nn.softmax(tf.reshape(s, [-1, tf.shape(s)[-1]])), tf.shape(s)
    ),
}


def attention(scores="matmul", mask="causal", fill="where", weights="softmax", layers=1):
    def loss(q, k, v):
        for _ in range(layers):
            s = SCORES[scores](q, k)
            q = tf.tanh(WEIGHTS[weights](FILLS[fill](s, MASKS[mask](s))) @ v)
            k = k + tf.reduce_mean(q)
        return tf.reduce_sum(q * q)

    return loss


def derivative(f, order):
    """The function, its gradient, a Hessian-vector product, or the gradient of a penalty on it."""

    def found(*xs):
        gradient = grad(lambda xs: f(*xs))
        if order < 2:
            return gradient(list(xs)) if order else f(*xs)
        if order == 3:
            return grad(lambda xs: sum(tf.reduce_sum(tf.sin(g)) for g in gradient(xs)))(list(xs))
        return forward(gradient, list(map(tf.sin, xs)))(list(xs))

    return found


def operands(seed, batch, rows, columns, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((*batch, n, 3)).astype(dtype) for n in (rows, columns, columns)]


def as_written(f, arrays):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arrays]
    return interpret(tf.function(f, autograph=False).get_concrete_function(*specs).graph, arrays)


def check(f, arrays, tolerance=1e-9, signature=None):
    found = tf.nest.flatten(tf.function(f, signature, autograph=False)(*map(tf.constant, arrays)))
    for mine, expected in zip(found, as_written(f, arrays), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(mine, expected, rtol=tolerance, atol=tolerance * scale)


def _trial_of_readers(rng, seed):
    """One of the awkward losses, or the sum of two, which then share their matrices."""
    names, order = rng.sample(list(READERS), rng.choice([1, 1, 2])), rng.randrange(4)
    rows = rng.choice([40, 47, 64, 70])
    f = derivative(lambda *xs: sum(READERS[name](*xs) for name in names), order)
    with small_blocks(rng.choice([1, 2, 8]), rng.choice([2, 4, 8])):
        try:
            check(f, operands(seed, (2,), rows, rows), 1e-8)
        except Exception as error:
            error.add_note(f"{names}, {order=}, {rows=}")
            raise


def trial(seed):
    rng = random.Random(seed)
    if seed % 4 == 3:
        return _trial_of_readers(rng, seed)
    names = [rng.choice(list(table)) for table in (SCORES, MASKS, FILLS, WEIGHTS)]
    if names[3].startswith(("chosen", "both ways")) and names[2] in ("where", "infinite"):
        names[2] = "multiplied"  # An infinite loss leaves nothing to compare.
    batch, rows = rng.choice([(), (2,), (3,), (1, 4), (2, 3)]), rng.choice([32, 47, 64, 70])
    arrays = operands(seed, batch, rows, rng.choice([rows, rows, 41, 80]))
    layers, order, unknown = rng.choice([1, 1, 2]), rng.choice([0, 1, 1, 2]), rng.random() < 0.3
    f = derivative(attention(*names, layers), order)
    signature = [tf.TensorSpec([*batch, None, 3], tf.float64)] * 3 if unknown else None
    with small_blocks(rng.choice([1, 2, 8]), rng.choice([2, 4, 8])):
        try:
            check(f, arrays, signature=signature)
        except Exception as error:
            error.add_note(f"{names}, {layers=}, {order=}, {unknown=}, {[x.shape for x in arrays]}")
            raise
