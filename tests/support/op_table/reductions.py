"""Reductions, running sums, segments, counts and clipping."""

import numpy as np
from scipy import special

from support.op_table import INVALID, Op, Sample, booleans, integers, positive, real
from support.op_table.arithmetic import NO_BOOLS, NO_INTEGERS, RAGGED, both
from support.op_table.arrays import in_32_bits

AXES = [Sample(real(2, 3)), Sample(real(2, 3, 2), axis=[0, -1], keepdims=True)]
COMPLEX = Sample(real(2, 3, dtype="complex128"), axis=1)
WHOLE = Sample(integers(2, 3, low=1), axis=0)
EMPTY = Sample(real(0, 2), axis=0)
TRUTHS = [Sample(booleans(4, 2), axis=1), Sample(booleans(0))]
BAD_AXES = [(Sample(real(2), axis=1), INVALID), (Sample(real(2, 2), axis=[0, 0]), INVALID)]
POSITIONS = [Sample(real(4, 3)), Sample(integers(2, 9, high=3), -1, "int32")]
NO_POSITION = [(Sample(real(0)), INVALID), (Sample(real()), INVALID)]
RUNS = [Sample(real(5, 2)), Sample(real(2, 3), -1, reverse=True)]
ZEROS = np.array([[2.0, 0.0, 3.0, 0.0, 5.0], [1.5, 2.0, 0.0, -1.0, 0.5]])
SORTED_IDS = np.int32([0, 0, 0, 2, 2])


def over_axes(function):
    def reference(x, axis=None, keepdims=False):
        return function(x, axis=tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)

    return reference


def total(x, **where):
    return np.sum(x, dtype=x.dtype, **where)


def mean(x, **where):
    return np.mean(x, **where).astype(x.dtype)


def length(x, **where):
    return np.sqrt(np.sum(x * x.conj(), **where))


def position(function):
    return lambda x, axis=0, dtype="int64": function(x, axis).astype(dtype)


def running(function):
    def reference(x, axis=0, exclusive=False, reverse=False):
        x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        rows = [function(x[: i + (not exclusive)], axis=0) for i in range(len(x))]
        return np.moveaxis(np.array(rows[:: -1 if reverse else 1], x.dtype), 0, axis)

    return reference


def segments(function, empty):
    def reference(data, ids, count=None):
        groups = [data[ids == i] for i in range(ids.max() + 1 if count is None else count)]
        blank = np.full(data.shape[ids.ndim :], empty(data.dtype), data.dtype)
        return np.array([function(rows, axis=0) if len(rows) else blank for rows in groups])

    return reference


def sorted_segments(kind, function, empty, *more):
    bad = [np.int32([1, 0]), np.int32([-1, 0]), np.int32([0])]
    return Op(
        f"math.segment_{kind}",
        segments(function, lambda _: empty),
        [Sample(real(5, 2), SORTED_IDS), *more],
        [(Sample(real(2), ids), INVALID) for ids in bad],
        fixed_shapes=False,
    )


def unsorted_segments(kind, function, empty, data=None):
    return Op(
        f"math.unsorted_segment_{kind}",
        segments(function, empty),
        [Sample(data or real(2, 3, 2), integers(2, 3, low=-1, high=3), 4)],
        [(Sample(real(1), np.int32([3]), 3), INVALID), (Sample(real(2), integers(3), 5), INVALID)],
    )


def extreme_segments(kind, function, limit):
    def empty(dtype):
        return getattr(np.iinfo(dtype) if dtype.kind == "i" else np.finfo(dtype), limit)

    entry = unsorted_segments(kind, function, empty, integers(2, 3))
    entry.samples = [*entry.samples, Sample(real(4, 2), np.int32([1, 0, -1, 1]), 2)]
    return entry


def bincount(arr, weights=None, minlength=0, maxlength=None, axis=None, binary_output=False):
    size = max(minlength, arr.max(initial=-1) + 1)
    if axis == -1:
        return np.array([bincount(row, None, size, maxlength, None, binary_output) for row in arr])
    counts = np.bincount(arr.ravel(), None if weights is None else weights.ravel(), size)
    return (np.minimum(counts, 1) if binary_output else counts)[:maxlength]


def confusion_matrix(labels, predictions, num_classes=None, weights=None, dtype="int32"):
    size = num_classes or max(*labels, *predictions) + 1
    counts = np.zeros((size, size), dtype)
    np.add.at(counts, (labels, predictions), 1 if weights is None else weights)
    return counts


def clip_by_norm(x, limit, axes=None):
    return x * limit / np.maximum(np.linalg.norm(x, axis=axes, keepdims=True), limit)


def clip_by_global_norm(parts, limit, use_norm=None):
    norm = (
        np.linalg.norm(np.concatenate([x.ravel() for x in parts])) if use_norm is None else use_norm
    )
    return [x * limit / max(norm, limit) for x in parts], norm


OPS = [
    both("reduce_sum", over_axes(total), [*AXES, WHOLE, EMPTY], [*BAD_AXES, *NO_BOOLS]),
    both("reduce_prod", over_axes(np.prod), [*AXES, Sample(ZEROS, 1), EMPTY], BAD_AXES),
    both("reduce_max", over_axes(np.max), [*AXES, WHOLE], [*BAD_AXES, *NO_BOOLS]),
    both("reduce_min", over_axes(np.min), [*AXES, WHOLE], BAD_AXES),
    both("reduce_mean", over_axes(mean), [*AXES, WHOLE, COMPLEX], BAD_AXES),
    both("reduce_any", over_axes(np.any), TRUTHS, NO_INTEGERS),
    both("reduce_all", over_axes(np.all), TRUTHS, NO_INTEGERS),
    both("reduce_logsumexp", over_axes(special.logsumexp), AXES, [*BAD_AXES, *NO_INTEGERS]),
    Op("math.reduce_variance", over_axes(np.var), [AXES[1], COMPLEX], [(WHOLE, "TypeError")]),
    Op("math.reduce_std", over_axes(np.std), AXES, [(WHOLE, "TypeError")]),
    Op("math.reduce_euclidean_norm", over_axes(length), [AXES[1], COMPLEX], BAD_AXES),
    Op(
        "math.count_nonzero",
        over_axes(np.count_nonzero),
        [Sample(integers(3, 4, high=2), 1), TRUTHS[0]],
        BAD_AXES,
    ),
    Op(
        "math.zero_fraction",
        lambda x: np.mean(x == 0, dtype=np.float32),
        [Sample(integers(3, 4, high=2))],
        RAGGED,
        aliases=["nn.zero_fraction"],
    ),
    both("argmax", position(np.argmax), POSITIONS, NO_POSITION),
    both("argmin", position(np.argmin), POSITIONS, NO_POSITION),
    both("cumsum", running(np.sum), [*RUNS, Sample(integers(4), 0, True, True)], BAD_AXES[:1]),
    Op("math.cumprod", running(np.prod), [*RUNS, Sample(ZEROS, 1, True)], BAD_AXES[:1]),
    Op("math.cumulative_logsumexp", running(special.logsumexp), RUNS, BAD_AXES[:1]),
    sorted_segments("sum", np.sum, 0),
    sorted_segments("mean", mean, 0, Sample(integers(5), SORTED_IDS)),
    sorted_segments("prod", np.prod, 1, Sample(ZEROS.T, SORTED_IDS)),
    sorted_segments("max", np.max, 0),
    sorted_segments("min", np.min, 0),
    unsorted_segments("sum", np.sum, lambda _: 0),
    unsorted_segments("mean", np.mean, lambda _: 0),
    unsorted_segments("sqrt_n", lambda x, axis: x.sum(axis) / len(x) ** 0.5, lambda _: 0),
    unsorted_segments("prod", np.prod, lambda _: 1),
    extreme_segments("max", np.max, "min"),
    extreme_segments("min", np.min, "max"),
    Op(
        "math.bincount",
        in_32_bits(bincount),
        [
            Sample(integers(2, 4)),
            Sample(integers(6), real(6), minlength=7),
            Sample(integers(2, 6), maxlength=3, axis=-1, binary_output=True),
            Sample(integers(0)),
        ],
        [
            (Sample(np.int32([1, -1])), INVALID),
            (Sample(integers(2), real(3)), INVALID),
            (Sample(integers(2), real(2), binary_output=True), "ValueError"),
            (Sample(integers(2, 2), axis=1), "ValueError"),
        ],
        fixed_shapes=False,
    ),
    Op(
        "math.confusion_matrix",
        confusion_matrix,
        [Sample(integers(9), integers(9)), Sample(integers(4), integers(4), 6, real(4), "float64")],
        [
            (Sample(np.int32([-1]), integers(1)), INVALID),
            (Sample(np.int32([2]), np.int32([0]), 2), INVALID),
        ],
        fixed_shapes=False,
    ),
    Op(
        "math.invert_permutation",
        in_32_bits(np.argsort),
        [Sample(np.int32([3, 0, 2, 1]))],
        [(Sample(np.int32([0, 0])), INVALID), (Sample(np.int32([0, 2])), INVALID)],
    ),
    Op(
        "clip_by_value",
        np.clip,
        [Sample(real(2, 3), -0.5, real(3, low=0, high=0.5)), Sample(integers(5), 1, 3)],
        [(Sample(real(1), real(2), 2.0), "ValueError")],
    ),
    Op(
        "clip_by_norm",
        clip_by_norm,
        [Sample(real(2, 3), 0.5), Sample(real(4, 3), real(low=0.9, high=1), 1)],
        [(Sample(integers(2), 1), INVALID)],
    ),
    Op(
        "clip_by_global_norm",
        clip_by_global_norm,
        [
            Sample([real(2, 3), real(2)], 0.5),
            Sample([real(2)], positive(), real(low=3, high=4)),
            Sample([real(2)], 5.0),
        ],
        [(Sample(real(2), 1.0), "TypeError")],
    ),
    Op(
        "linalg.global_norm",
        lambda parts: clip_by_global_norm(parts, 1)[1],
        [Sample([real(2, 3), real(2)])],
        [(Sample(real(2)), "TypeError")],
    ),
    Op(
        "math.l2_normalize",
        lambda x, axis=None, epsilon=0: (
            x / np.maximum(length(x, axis=axis, keepdims=True), epsilon**0.5)
        ),
        [Sample(real(2, 3)), Sample(real(4, 3), 1, 1.0), COMPLEX],
        [(Sample(real(2), axis=0, dim=0), "ValueError")],
        ["nn.l2_normalize", "linalg.l2_normalize"],
    ),
]
