"""Sparse and ragged tensors.

In a sample, the entries of such an argument are a tensor and its structure is fixed. A reference
gets a masked array for a sparse tensor, and a list of rows for a ragged one. Results are compared
by their components.
"""

import dataclasses
import sys
from collections.abc import Callable

import numpy as np

from support.op_table import INVALID, Op, Sample, real


@dataclasses.dataclass
class Made:
    """How to make a composite argument of its entries, which follow it in a pair."""

    in_library: Callable
    in_numpy: Callable


def sparse(indices, values=None, shape=(3, 4)):
    def masked(entries):
        result = np.ma.masked_array(np.zeros(shape, entries.dtype), True)
        result[tuple(np.transpose(indices))] = entries
        return result

    made = Made(lambda tf, entries: tf.SparseTensor(indices, entries, shape), masked)
    return made, real(len(indices)) if values is None else values


def ragged(values=None, splits=(0, 3, 3, 4)):
    def in_library(tf, flat):
        flat = tf.ensure_shape(flat, [None])
        return tf.RaggedTensor.from_row_splits(flat, list(splits), validate=False)

    made = Made(in_library, lambda flat: np.split(flat, splits[1:-1]))
    return made, real(splits[-1]) if values is None else values


def vector(size):
    """A dense argument of which the op needs the rank."""
    return Made(lambda tf, x: tf.ensure_shape(x, [None]), lambda x: x), real(size)


class Call(Sample):
    """A sample with composite arguments. They are made in the library that its tensors are of."""

    def arrays(self, seed):
        found, call = super().arrays(seed)

        def made(value):
            if type(value) is list:
                return list(map(made, value))
            if not (type(value) is tuple and value and isinstance(value[0], Made)):
                return value
            how, entries = value
            if isinstance(entries, np.ndarray):
                return how.in_numpy(entries)
            return how.in_library(sys.modules[type(entries).__module__.split(".")[0]], entries)

        def with_composites(function, values):
            return call(lambda *args, **kwargs: function(*map(made, args), **kwargs), values)

        return found, with_composites


def components(tf, op, *args, **kwargs):
    return tf.nest.flatten(op(*args, **kwargs), expand_composites=True)


def components_of(result):
    """The same for what a reference returns."""
    if isinstance(result, tuple):
        return [part for item in result for part in components_of(item)]
    if isinstance(result, list):
        return [np.concatenate(result), np.cumsum([0, *map(len, result)])]
    if not isinstance(result, np.ma.MaskedArray):
        return [result]
    return [np.argwhere(~np.ma.getmaskarray(result)), result.compressed(), np.array(result.shape)]


def entry(name, reference, sample, bad, error=INVALID, **options):
    def of_components(*args, **kwargs):
        return components_of(reference(*args, **kwargs))

    options.setdefault("derivatives", 1)  # Most of them only move values.
    return Op(name, of_components, [sample], [(bad, error)], through=components, **options)


def zeros(x):
    return np.ma.filled(x, 0)


def union(combine):
    return lambda a, b: np.ma.masked_array(combine(zeros(a), zeros(b)), a.mask & b.mask)


def retain(x, flags):
    x[tuple(np.argwhere(~x.mask)[~np.array(flags)].T)] = np.ma.masked
    return x


def fill_empty_rows(x, value):
    is_empty = x.mask.all(1)
    x[is_empty, 0] = value
    return x, is_empty


def grown(x, shape):
    result = np.ma.masked_array(np.zeros(shape, x.dtype), True)
    result[tuple(map(slice, x.shape))] = x
    return result


def segments(divisor):
    def reference(data, indices, ids, count):
        picks = [data[np.array(indices)[np.array(ids) == i]] for i in range(count)]
        return np.stack([rows.sum(0) / divisor(max(len(rows), 1)) for rows in picks])

    return reference


def bags(table, ids, weights, combiner):
    divisor = {"mean": np.sum, "sqrtn": np.linalg.norm}[combiner]
    rows = zip(map(np.ma.compressed, ids), map(np.ma.compressed, weights), strict=True)
    return np.stack([w @ table[i] / (divisor(w) or 1) for i, w in rows])


def safe_bags(table, ids, default_id):
    return np.stack([table[row[row >= 0] if row.size else [default_id]].mean(0) for row in ids])


def padded(rows, value):
    return np.stack([np.pad(row, (0, 3 - len(row)), constant_values=value) for row in rows])


def as_masked(rows):
    return np.ma.masked_array(padded(rows, 0), padded([np.zeros(len(r), bool) for r in rows], True))


def cut(splits_of):
    return lambda values, rows, *_: np.split(values, splits_of(rows))


PLACES = [[0, 1], [0, 3], [2, 0], [2, 1]]
A, B = sparse(PLACES), sparse([[0, 0], [0, 3], [1, 2], [2, 1]])
UNORDERED, OUTSIDE = sparse(PLACES[::-1]), sparse([[0, 1], [0, 4], [2, 0], [2, 1]])
OTHER_SHAPE = sparse(PLACES, shape=(4, 5))
IDS, WEIGHTS = sparse(PLACES, np.array([4, 1, 0, 1])), sparse(PLACES, real(4, low=0.5, high=2))
SEGMENTS = Call(real(5, 2), [4, 1, 1], [0, 0, 2], 4), Call(real(5, 2), [5], [0])
ROWS, MASK = ragged(), [True, False, True, True]
VARIES = {"fixed_shapes": False}

OPS = [
    entry(
        "SparseTensor.with_values",
        lambda x, v: sparse(PLACES)[0].in_numpy(v),
        Call(A, real(4)),
        Call(A, real(3)),
        "ValueError",
    ),
    entry(
        "sparse.from_dense",
        lambda x: np.ma.masked_equal(x, 0),
        Call(np.eye(3, 4, 1, "int32")),
        Call([[1], []]),
        "ValueError",
        **VARIES,
    ),
    entry("sparse.to_dense", np.ma.filled, Call(A, 2.0), Call(OUTSIDE)),
    entry(
        "sparse.eye",
        lambda *n: np.ma.masked_equal(np.eye(*n, dtype="float32"), 0),
        Call(3, 4),
        Call(-1),
    ),
    entry("sparse.reorder", lambda x: x, Call(UNORDERED), Call(real(2)), "TypeError"),
    entry("sparse.transpose", np.ma.transpose, Call(A), Call(A, [0, 1, 2])),
    entry("sparse.reshape", np.ma.reshape, Call(A, [-1, 6]), Call(A, [5, 2]), "ValueError"),
    entry("sparse.expand_dims", np.ma.expand_dims, Call(A, 1), Call(A, 3)),
    entry("sparse.reset_shape", grown, Call(A, [4, 4]), Call(A, [4]), "ValueError"),
    entry(
        "sparse.concat",
        lambda axis, xs: np.ma.concatenate(xs, axis),
        Call(1, [A, B]),
        Call(1, [A, OTHER_SHAPE]),
    ),
    entry(
        "sparse.slice",
        lambda x, *_: x[:2, 1:],
        Call(A, [0, 1], [2, 9]),
        Call(A, [0], [1]),
        **VARIES,
    ),
    entry("sparse.split", lambda x, *_: (x[:2], x[2:]), Call(A, 2, 0), Call(A, 2, 2), **VARIES),
    entry("sparse.retain", retain, Call(A, MASK), Call(A, [True]), "ValueError", **VARIES),
    entry("sparse.fill_empty_rows", fill_empty_rows, Call(A, 2.0), Call(A, [1.0, 2.0]), **VARIES),
    entry("sparse.add", union(np.add), Call(A, B), Call(A, OTHER_SHAPE), **VARIES),
    entry("sparse.maximum", union(np.maximum), Call(A, B), Call(A, OTHER_SHAPE), **VARIES),
    entry("sparse.minimum", union(np.minimum), Call(A, B), Call(A, OTHER_SHAPE), **VARIES),
    entry(
        "sparse.map_values",
        lambda f, x: f(x),
        Call(lambda v: v * v, A),
        Call(abs, real(2)),
        "ValueError",
    ),
    entry("sparse.reduce_sum", lambda x, axis: zeros(x.sum(axis)), Call(A, 0), Call(A, 2)),
    entry("sparse.reduce_max", lambda x, axis: zeros(x.max(axis)), Call(A, 1), Call(A, 2)),
    entry(
        "sparse.softmax",
        lambda x: np.ma.exp(x) / np.ma.exp(x).sum(1, keepdims=True),
        Call(A),
        Call(sparse([[0]], shape=(2,))),
        derivatives=2,
    ),
    entry(
        "sparse.sparse_dense_matmul",
        lambda a, b: zeros(a) @ b,
        Call(UNORDERED, real(4, 2)),
        Call(OUTSIDE, real(4, 2)),
        derivatives=2,
    ),
    entry("sparse.segment_sum", segments(lambda n: 1), *SEGMENTS),
    entry("sparse.segment_mean", segments(lambda n: n), *SEGMENTS),
    entry("sparse.segment_sqrt_n", segments(np.sqrt), *SEGMENTS),
    entry(
        "nn.embedding_lookup_sparse",
        bags,
        Call(real(5, 2), IDS, WEIGHTS, "sqrtn"),
        Call(real(4, 2), IDS, None),
        derivatives=2,
    ),
    entry(
        "nn.safe_embedding_lookup_sparse",
        safe_bags,
        Call(real(5, 2), ragged(np.array([4, -1, 0, 1])), default_id=2),
        Call(real(4, 2), IDS),
        **VARIES,
    ),
    entry(
        "ragged.constant",
        lambda rows: [np.array(row, "int32") for row in rows],
        Call([[1, 2], [], [3]]),
        Call([[1], 2]),
        "ValueError",
    ),
    entry(
        "ragged.range",
        lambda ns: [np.arange(n, dtype="int32") for n in ns],
        Call(np.array([2, 0, 3], "int32")),
        Call([1], [2], 0),
        **VARIES,
    ),
    entry(
        "ragged.stack",
        list,
        Call([vector(3), vector(1)]),
        Call([real(2), real(1, 2)]),
        "ValueError",
    ),
    entry(
        "ragged.map_flat_values",
        lambda f, rows: list(map(f, rows)),
        Call(lambda v: v * v, ROWS),
        Call(lambda v: v[1:], ROWS),
        "ValueError",
    ),
    entry(
        "ragged.boolean_mask",
        lambda xs, masks: [x[m] for x, m in zip(xs, masks, strict=True)],
        Call(ROWS, ragged(np.array(MASK))),
        Call(ROWS, True),
        "ValueError",
        **VARIES,
    ),
    entry(
        "ragged.row_splits_to_segment_ids",
        lambda s: np.repeat(range(3), np.diff(s)),
        Call(np.array([0, 3, 3, 4])),
        Call([]),
        "ValueError",
        **VARIES,
    ),
    entry(
        "ragged.segment_ids_to_row_splits",
        lambda ids: np.searchsorted(ids, range(4)),
        Call(np.array([0, 0, 0, 2])),
        Call([[0]]),
        "ValueError",
        **VARIES,
    ),
    entry(
        "RaggedTensor.from_row_splits",
        cut(lambda s: s[1:-1]),
        Call(real(4), [0, 3, 3, 4]),
        Call(real(4), [0, 3, 5]),
    ),
    entry(
        "RaggedTensor.from_row_lengths",
        cut(lambda n: np.cumsum(n)[:-1]),
        Call(real(4), [3, 0, 1]),
        Call(real(4), [5, -1]),
    ),
    entry(
        "RaggedTensor.from_value_rowids",
        cut(lambda ids: np.searchsorted(ids, [1, 2])),
        Call(real(4), [0, 0, 0, 2]),
        Call(real(4), [0, 2, 0, 2]),
    ),
    entry(
        "RaggedTensor.from_tensor",
        lambda x, ns: [r[:n] for r, n in zip(x, ns, strict=True)],
        Call(real(3, 3), [3, 0, 1]),
        Call(real(3)),
        "ValueError",
        **VARIES,
    ),
    entry(
        "RaggedTensor.from_sparse",
        lambda x: list(map(np.ma.compressed, x)),
        Call(sparse([[0, 0], [0, 1], [0, 2], [2, 0]])),
        Call(A),
    ),
    entry("RaggedTensor.to_tensor", padded, Call(ROWS, 2.0), Call(ROWS, [1.0, 2.0])),
    entry("RaggedTensor.to_sparse", as_masked, Call(ROWS), Call(real(2)), "AttributeError"),
    entry(
        "RaggedTensor.with_values",
        lambda _, v: np.split(v, [3, 3]),
        Call(ROWS, real(4)),
        Call(ROWS, 1.0),
        "ValueError",
    ),
    entry(
        "RaggedTensor.row_lengths",
        lambda rows: np.array(list(map(len, rows))),
        Call(ROWS),
        Call(ROWS, -3),
        "ValueError",
        derivatives=0,
    ),
    entry(
        "RaggedTensor.value_rowids",
        lambda rows: np.repeat(range(3), list(map(len, rows))),
        Call(ROWS),
        Call(real(2)),
        "AttributeError",
        derivatives=0,
    ),
    entry(
        "RaggedTensor.nrows",
        lambda rows: np.array(len(rows)),
        Call(ROWS),
        Call(ROWS, "no"),
        "TypeError",
        derivatives=0,
    ),
    entry(
        "RaggedTensor.bounding_shape",
        lambda rows: np.array(padded(rows, 0).shape),
        Call(ROWS),
        Call(ROWS, 2),
        derivatives=0,
    ),
]
