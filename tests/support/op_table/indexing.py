"""Slices, gathers, scatters, masks and sorting."""

import numpy as np

from support.op_table import Op, Sample, booleans, integers, real, refused
from support.op_table.arrays import WORDS, in_32_bits

COORDINATES = integers(4, 2, high=2)
OUTSIDE = [refused(real(2, 3), [[0, 3]], real(1)), refused(real(2, 3), [[0, 1]], real(2))]


def gather(params, indices, axis=0, batch_dims=0):
    if not batch_dims:
        return np.take(params, indices, axis)
    return np.stack([gather(*pair, axis - 1) for pair in zip(params, indices, strict=True)])


def gather_nd(params, indices, batch_dims=0):
    if not batch_dims:
        return params[tuple(np.moveaxis(indices, -1, 0))]
    return np.stack([gather_nd(*pair) for pair in zip(params, indices, strict=True)])


def scattering(combine):
    def reference(tensor, indices, updates):
        result = tensor.copy()
        for place, update in zip(map(tuple, indices), updates, strict=True):
            result[place] = combine(result[place], update)
        return result

    return reference


def scatter_op(suffix, combine):
    samples = [Sample(real(2, 3, 2), COORDINATES, real(4, 2))]
    return Op(f"tensor_scatter_nd_{suffix}", scattering(combine), samples, OUTSIDE)


def strided_slice(x, begin, end, strides, **masks):
    if masks:
        return x[..., None, begin[2], : end[3] : strides[3]]
    return x[tuple(map(slice, begin, end, strides))]


def dynamic_stitch(indices, data):
    result = np.zeros((max(map(np.max, indices)) + 1, 2))
    for places, rows in zip(indices, data, strict=True):
        result[places] = rows
    return result


def argsort(values, axis=-1, direction="ASCENDING"):
    keys = values if direction == "ASCENDING" else -values
    return np.argsort(keys, axis, kind="stable").astype(np.int32)


def sort(values, axis=-1, direction="ASCENDING"):
    return np.take_along_axis(values, argsort(values, axis, direction), axis)


def top_k(input, k):
    return sort(input, -1, "DESCENDING")[..., :k], argsort(input, -1, "DESCENDING")[..., :k]


def in_top_k(targets, predictions, k):
    return np.array([sum(row > row[i]) < k for i, row in zip(targets, predictions, strict=True)])


def searchsorted(rows, values, side="left"):
    return np.stack([np.searchsorted(*pair, side) for pair in zip(rows, values, strict=True)])


def unique_with_counts(x):
    items = x.tolist()
    found = list(dict.fromkeys(items))
    counts = [items.count(item) for item in found]
    return np.array(found, x.dtype), np.int32(list(map(found.index, items))), np.int32(counts)


def histogram(values, value_range, nbins):
    return np.histogram(np.clip(values, *value_range), nbins, value_range)[0]


SORTED = np.array([[1, 2, 2, 2, 4], [0, 0, 1, 3, 3]], np.int32)

OPS = [
    Op(
        "slice",
        lambda x, begin, size: x[begin[0] :, begin[1] :][: size[0] % 99, : size[1]],
        [Sample(real(4, 5), integers(2, high=3), [2, 3]), Sample(integers(3, 4), [1, 1], [-1, 2])],
        [refused(real(3), [2], [2]), refused(real(3), [-1], [1]), refused(real(3), [0, 0], [1, 1])],
    ),
    Op(
        "strided_slice",
        strided_slice,
        [
            Sample(real(4, 5), [-1, 1], [0, 9], [-2, 1]),
            Sample(
                integers(2, 3, 4),
                *([0, 0, 1, 9], [0, 0, 2, 3], [1, 1, 1, 2]),
                ellipsis_mask=1,
                new_axis_mask=2,
                shrink_axis_mask=4,
                begin_mask=8,
            ),
        ],
        [refused(real(3), [0], [2], [0])],
    ),
    Op(
        "gather",
        gather,
        [
            Sample(real(2, 5), integers(3), axis=1),
            Sample(integers(2, 3, 5), integers(2, 2), axis=2, batch_dims=1),
            Sample(WORDS, integers(3, high=2)),
        ],
        [refused(real(3), [3]), refused(real(3), [-1]), refused(real(3), real(1))],
    ),
    Op(
        "gather_nd",
        gather_nd,
        [Sample(real(2, 3, 2), COORDINATES), Sample(integers(4, 2, 3), COORDINATES, batch_dims=1)],
        [refused(real(2, 3), [[0, 3]]), refused(real(2, 3), [[1, -1]]), refused(real(2), [[0, 0]])],
    ),
    Op(
        "scatter_nd",
        lambda indices, updates, shape: scattering(np.add)(np.zeros(shape), indices, updates),
        [Sample(COORDINATES, real(4), [2, 3])],
        [refused([[3]], real(1), [3])],
    ),
    scatter_op("update", lambda old, new: new),
    scatter_op("add", np.add),
    scatter_op("sub", np.subtract),
    scatter_op("min", np.minimum),
    scatter_op("max", np.maximum),
    Op(
        "where",
        lambda condition, *branches: (
            np.where(condition, *branches) if branches else np.argwhere(condition)
        ),
        [Sample(booleans(2, 1), real(3), real(2, 3)), Sample(booleans(2, 3, 2))],
        [refused(real(2), real(2), real(2)), refused(booleans(2), real(2), error="ValueError")],
        fixed_shapes=False,
    ),
    Op(
        "boolean_mask",
        lambda tensor, mask, axis=0: tensor[(*[slice(None)] * axis, mask)],
        [
            Sample(real(2, 3, 2), booleans(2, 3)),
            Sample(WORDS, np.array([True, False, True]), axis=1),
        ],
        [
            refused(real(3), booleans(2), error="ValueError"),
            refused(real(3), True, error="ValueError"),
        ],
        fixed_shapes=False,
    ),
    Op(
        "dynamic_partition",
        lambda data, partitions, count: [data[partitions == i] for i in range(count)],
        [Sample(real(5, 2), integers(5, high=2), 3)],
        [refused(real(2), [0, 2], 2)],
        fixed_shapes=False,
    ),
    Op(
        "dynamic_stitch",
        dynamic_stitch,
        [Sample([np.int32([[3], [0]]), np.int32([1, 3, 2])], [real(2, 1, 2), real(3, 2)])],
        [refused([[-1, 0]], [real(2)]), refused([[0, 1]], [real(3)])],
        fixed_shapes=False,
    ),
    Op(
        "unravel_index",
        in_32_bits(np.unravel_index),
        [Sample(integers(4, high=24), [2, 3, 4])],
        [refused([6], [2, 3])],
    ),
    Op(
        "sort",
        sort,
        [Sample(real(4, 2), 0, "DESCENDING")],
        [refused(real(2), direction="UP", error="ValueError"), refused(real(2), 1)],
    ),
    Op(
        "argsort",
        argsort,
        [Sample(integers(2, 7)), Sample(integers(7, 2), 0, "DESCENDING")],
        [
            refused(real(2), direction="UP", error="ValueError"),
            refused(real(2), 1),
            refused(real()),
        ],
    ),
    Op(
        "nn.top_k",
        top_k,
        [Sample(real(2, 4), 2), Sample(integers(9, high=3), 5)],
        [refused(real(2), 3)],
        aliases=["math.top_k"],
    ),
    Op(
        "nn.in_top_k",
        in_top_k,
        [Sample(integers(6), real(6, 5, dtype="float32"), 2)],
        [refused(integers(2), real(3, 5, dtype="float32"), 1)],
        aliases=["math.in_top_k"],
    ),
    Op(
        "searchsorted",
        in_32_bits(searchsorted),
        [Sample(SORTED, integers(2, 6, low=-1, high=6), side) for side in ("left", "right")],
        [refused(SORTED, integers(3, 1)), refused(SORTED, SORTED, "middle", error="ValueError")],
    ),
    Op(
        "unique",
        lambda x: unique_with_counts(x)[:2],
        [Sample(integers(9)), Sample(WORDS.ravel())],
        [refused(integers(2, 2))],
        fixed_shapes=False,
    ),
    Op(
        "unique_with_counts",
        unique_with_counts,
        [Sample(integers(9))],
        [refused(integers(2, 2))],
        fixed_shapes=False,
    ),
    Op(
        "histogram_fixed_width",
        in_32_bits(histogram),
        [Sample(real(4, 5, dtype="float32"), [-0.5, 0.75], 5)],
        [refused([np.nan], [0.0, 1.0]), refused([1.0], [2.0, 2.0]), refused([1.0], [0.0, 1.0], 0)],
    ),
]
