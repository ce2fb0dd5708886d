"""Hard values at sizes where the compiler rewrites: it may round differently, but no worse.

Each trial compiles one formula, checks that its rewrite fired, and holds its error against a wider
dtype to a small multiple of that of the same program run op by op.
"""

import dataclasses
from collections.abc import Callable

import ml_dtypes
import numpy as np

import tapeflow as tf
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.ir.interpreter import build

MULTIPLE = 16  # Of the op-by-op error.
ROUNDINGS = 64  # Allowed in float32 and float64 even where op by op happens to be exact.
DTYPES = [np.float32, np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
BATCH, INPUTS, OUTPUTS, WORDS = 8, 48, 56, 200


def hard_pair(rng, a, b, dtype):
    """Spoils two factors of shape [examples, terms, width], in ways that differ by example."""
    reach = 0.9 * np.log10(float(ml_dtypes.finfo(dtype).max))
    ways = rng.choice(["tame", "duplicate", "near", "apart", "huge", "tiny", "zero", "same"], 3)
    for i in range(len(a)):
        way = rng.choice(ways)
        if way in ("duplicate", "near") and a.shape[1] > 1:
            gap = 10 ** rng.uniform(-7, -1) if way == "near" else 0
            a[i], b[i] = a[i, 0] + gap * a[i], b[i] - b[i].mean(0)
        elif way == "apart":
            scale = 10 ** rng.uniform(-reach, reach)
            a[i], b[i] = a[i] * scale, b[i] / scale
        elif way in ("huge", "tiny"):
            scale = 10 ** rng.uniform(0, reach / 2)
            a[i] *= scale if way == "huge" else 1 / scale
        elif way == "zero":
            b[i] = 0
        elif way == "same":
            a[i], b[i] = a[0] * (1 + 1e-3 * rng.normal()), b[0]
    return a.astype(dtype), b.astype(dtype)


def pair(rng, dtype, terms=None):
    terms = terms or rng.choice([1, 2, 3])
    a, b = rng.normal(size=(BATCH, terms, INPUTS)), rng.normal(size=(BATCH, terms, OUTPUTS))
    return hard_pair(rng, a / 4, b / 4, dtype)


def matrices(rng, dtype):
    """Two factors of a large matrix of low rank."""
    a, b = hard_pair(rng, rng.normal(size=(1, 4, 150)) / 4, rng.normal(size=(1, 4, 150)) / 4, dtype)
    return a[0].T, b[0]


def weighted_pair(rng, dtype):
    return *pair(rng, dtype), rng.uniform(0, 1, BATCH).astype(dtype)


def lookups(rng, dtype):
    """One-hot tables are built from these rows and indices."""
    rows = pair(rng, dtype, terms=3)[1]
    return rows, rng.integers(0, 2, (BATCH, 3)) * rng.integers(0, WORDS, (BATCH, 1))


def terms_and_offsets(rng, dtype):
    (a, b), large = pair(rng, dtype, terms=2), 1000 * rng.normal(size=(BATCH, INPUTS, OUTPUTS))
    return a, b, large.astype(dtype), (-large).astype(dtype)


def table_and_rows(rng, dtype):
    total = np.full((2000, 4), 2 / float(ml_dtypes.finfo(dtype).eps))
    return total.astype(dtype), rng.uniform(0, 1, (400, 4)).astype(dtype), rng.integers(0, 2, 400)


def outer(xp, a, b):
    return xp.einsum("bti,bto->bio", a, b)


def total(xp, x, axes=None):
    return tf.reduce_sum(x, axes) if xp is tf else x.sum(axes)


def squared_norms(xp, g):
    return total(xp, g * g, (1, 2))


def scattered(xp, rows, indices, size):
    if xp is tf:
        return tf.scatter_nd(indices[:, None], rows, [size, rows.shape[1]])
    table = np.zeros((size, rows.shape[1]), rows.dtype)
    np.add.at(table, indices, rows)
    return table


def tables(xp, rows, indices):
    if xp is tf:
        return tf.vectorized_map(lambda one: scattered(tf, *one, WORDS), (rows, indices))
    return np.stack([scattered(np, *one, WORDS) for one in zip(rows, indices, strict=True)])


def statistic(name, reference):
    """A statistic of the gradients of a bilinear loss, which are outer(a, b)."""

    def loss(w, example):
        return tf.reduce_sum((example[0] @ w) * example[1])

    def formula(xp, a, b):
        if xp is np:
            return reference(outer(np, a, b))
        return getattr(tf.func, name)(loss, tf.zeros([INPUTS, OUTPUTS], a.dtype), (a, b))

    return formula


def stores_no_product(graph):
    return all(x.type.size < BATCH * INPUTS * OUTPUTS for n in graph.nodes for x in n.outputs)


def count(graph, name):
    return sum(node.primitive.name == name for node in graph.nodes)


@dataclasses.dataclass
class Case:
    formula: Callable  # Of a module, `tf` or `np`, and the inputs.
    inputs: Callable
    fired: Callable = stores_no_product
    by_element: bool = False  # Whether each element has to be accurate, however small.


CASES = {
    "squared norms": Case(
        lambda xp, a, b: squared_norms(xp, outer(xp, a, b)), pair, by_element=True
    ),
    "norms": Case(
        statistic("per_example_norms", lambda g: np.hypot.reduce(g, (1, 2))), pair, by_element=True
    ),
    "variance": Case(
        statistic("per_example_variance", lambda g: g.var(0)), lambda *args: pair(*args, terms=1)
    ),
    "weighted sum": Case(
        lambda xp, a, b, s: total(xp, outer(xp, a, b) * s[:, None, None], 0), weighted_pair
    ),
    "weighted squares": Case(
        lambda xp, a, b, s: total(xp, outer(xp, a, b) * s[:, None, None] * outer(xp, a, b), (1, 2)),
        weighted_pair,
        by_element=True,
    ),
    "low rank norm": Case(lambda xp, a, b: total(xp, (a @ b) * (a @ b)), matrices),
    "row norms": Case(lambda xp, a, b: total(xp, (a @ b) * (a @ b), 1), matrices),
    "chain": Case(lambda xp, a, b: (a @ b) @ a, matrices),
    "two products": Case(
        lambda xp, a, b, c, d: total(xp, (a @ b) * (c @ d), 1),
        lambda *args: (*matrices(*args), *matrices(*args)),
    ),
    "table norms": Case(
        lambda xp, *args: squared_norms(xp, tables(xp, *args)), lookups, by_element=True
    ),
    "table sum": Case(lambda xp, *args: total(xp, tables(xp, *args), 0), lookups),
    "merged sum": Case(
        lambda xp, a, b, p, q: (
            p + q + outer(xp, a[:, :1], b[:, :1]) + outer(xp, a[:, 1:], b[:, 1:])
        ),
        terms_and_offsets,
        lambda graph: count(graph, "contract") == 1,
    ),
    "rows in place": Case(
        lambda xp, table, rows, indices: table + scattered(xp, rows, indices, 2000),
        table_and_rows,
        lambda graph: all(
            n.output.dims != (2000, 4) for n in graph.nodes if n.primitive.name == "add"
        ),
    ),
}


def op_by_op(formula, *inputs):
    with tf.xla.experimental.jit_scope(compile_ops=False):
        return formula(tf, *inputs)


def widened(inputs):
    return [x if x.dtype.kind == "i" else x.astype(np.longdouble) for x in inputs]


def nudged(rng, x):
    """`x` with half of its elements one step nearer to 0."""
    if x.dtype.kind == "i":
        return x
    return np.where(rng.random(x.shape) < 0.5, np.nextafter(x, np.zeros_like(x)), x)


def errors(function, formula, inputs):
    return abs(np.asarray(function(*inputs)).astype(np.longdouble) - formula(np, *widened(inputs)))


def check(name, inputs, rng, backend):
    case, info = CASES[name], ml_dtypes.finfo(inputs[0].dtype)
    formula, title = case.formula, f"{name} in {inputs[0].dtype}"
    graph = build(lambda *xs: [formula(tf, *xs)], [tf.constant(x).type for x in inputs])
    assert case.fired(optimize(graph)), f"{title} was not rewritten"

    plain = tf.function(lambda *xs: op_by_op(formula, *xs), autograph=False)
    quick = tf.function(lambda *xs: formula(tf, *xs), autograph=False, backend=backend)
    # Where terms cancel, op by op may be exact by luck. So it also runs on inputs a step away.
    nearby = [nudged(rng, x) for x in inputs]
    usual = np.maximum(errors(plain, formula, inputs), errors(plain, formula, nearby))
    found = errors(quick, formula, inputs), usual, abs(formula(np, *widened(inputs)))
    error, usual, size = (np.where(np.isfinite(usual), x, 0) for x in found)
    if not case.by_element:
        error, usual, size = error.max(), usual.max(), size.max()
    roundings = ROUNDINGS if info.bits > 16 else 1
    allowed = MULTIPLE * usual + roundings * float(info.eps) * size + float(info.tiny)
    assert np.all(error <= allowed), f"{title}: errors {error}, op by op {usual}"


def trial(seed, backend=None) -> None:
    rng = np.random.default_rng(seed)
    name = list(CASES)[seed % len(CASES)]
    with np.errstate(all="ignore"):
        inputs = CASES[name].inputs(rng, DTYPES[rng.integers(len(DTYPES))])
        try:
            check(name, inputs, rng, backend)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
