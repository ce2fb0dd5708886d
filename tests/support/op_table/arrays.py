"""Making, reshaping, rearranging and joining tensors."""

import numpy as np

from support.op_table import Op, Sample, integers, real, refused
from support.op_table.arithmetic import RAGGED

WORDS = np.array([[b"a", b"bc", b""], [b"d", b"a", b"e"]], object)


def in_32_bits(function):
    """Where no tensor or dtype is given, NumPy makes 64-bit numbers and TensorFlow 32-bit ones."""

    def reference(*args, **kwargs):
        result = np.asarray(function(*args, **kwargs))
        if any(isinstance(x, np.ndarray) and x.dtype == result.dtype for x in args):
            return result
        return result.astype(np.float32 if result.dtype.kind == "f" else np.int32)

    return reference


def linspace(start, stop, num, axis=0):
    dtype = np.float32 if isinstance(start, float) else np.float64
    return np.linspace(start, stop, num, dtype=dtype, axis=axis)


def constant(value, dtype=None, shape=None):
    return np.broadcast_to(value, shape) if np.size(value) == 1 else np.reshape(value, shape)


def eye(num_rows, num_columns=None, batch_shape=()):
    matrix = np.eye(num_rows, num_columns)
    return np.broadcast_to(matrix, (*batch_shape, *matrix.shape))


def one_hot(indices, depth, on_value=1.0, off_value=0.0, axis=-1):
    return np.moveaxis(
        np.where(indices[..., None] == np.arange(depth), on_value, off_value), -1, axis
    )


def sequence_mask(lengths, maxlen=None):
    return np.arange(lengths.max() if maxlen is None else maxlen) < lengths[..., None]


def split(value, parts, axis=0):
    if isinstance(parts, list):
        rest = value.shape[axis] - sum(parts) - 1
        parts = np.cumsum([rest if n == -1 else n for n in parts])[:-1]
    return np.split(value, parts, axis)


def pad(tensor, paddings, mode="CONSTANT", **fill):
    return np.pad(tensor, paddings, mode.lower(), **fill)


def reverse_sequence(input, seq_lengths, seq_axis, batch_axis):
    result = input.copy()
    for row, n in zip(
        np.moveaxis(result, (batch_axis, seq_axis), (0, 1)), seq_lengths, strict=True
    ):
        row[:n] = row[:n][::-1].copy()
    return result


def space_to_batch(input, block_shape, paddings):
    padded = np.pad(input, [(0, 0), *paddings, (0, 0)])
    rows, columns = block_shape
    return np.concatenate([padded[:, i::rows, j::columns] for i, j in np.ndindex(rows, columns)])


def batch_to_space(input, block_shape, crops):
    (rows, columns), ((top, bottom), (left, right)) = block_shape, crops
    parts = np.split(input, rows * columns)
    result = np.zeros(np.multiply(parts[0].shape, (1, rows, columns, 1)), input.dtype)
    for part, (i, j) in zip(parts, np.ndindex(rows, columns), strict=True):
        result[:, i::rows, j::columns] = part
    return result[:, top : -bottom or None, left : -right or None]


def transpose(a, perm=None, conjugate=False):
    return np.transpose(a.conj() if conjugate else a, perm)


OPS = [
    Op(
        "constant",
        in_32_bits(constant),
        [Sample([1, 2, 3, 4], shape=[2, 2]), Sample(0.5, shape=[3])],
        [refused([1, 2, 3], shape=[2], error="TypeError"), refused([[1], []], error="ValueError")],
    ),
    Op("zeros", in_32_bits(np.zeros), [Sample([2, 0]), Sample([2], "int32")], [refused([-1])]),
    Op("ones", in_32_bits(np.ones), [Sample([2, 3])], [refused([2], "string", error="TypeError")]),
    Op(
        "zeros_like",
        np.zeros_like,
        [Sample(real(2, 3)), Sample(integers(2), dtype="bool")],
        [*RAGGED, refused(real(2), "no such dtype", error="TypeError")],
    ),
    Op(
        "ones_like",
        np.ones_like,
        [Sample(real(2, 3))],
        [*RAGGED, refused(real(2), "string", error="TypeError")],
    ),
    Op("fill", np.full, [Sample([2, 3], real())], [refused([2], real(2))]),
    Op(
        "eye",
        in_32_bits(eye),
        [Sample(3), Sample(2, 3, [2])],
        [refused(-1)],
        aliases=["linalg.eye"],
    ),
    Op(
        "range",
        in_32_bits(np.arange),
        [Sample(5), Sample(1.0, -1.0, -0.75), Sample(integers(high=3), integers(low=3, high=9), 2)],
        [refused(5, 2), refused(0, 2, 0)],
        fixed_shapes=False,
    ),
    Op(
        "linspace",
        linspace,
        [Sample(real(2), real(), 4, axis=-1), Sample(0, 1, 3), Sample(1.0, 2.0, 1)],
        [refused(0.0, 1.0, -1)],
    ),
    Op(
        "meshgrid",
        lambda *axes, **indexing: list(np.meshgrid(*axes, **indexing)),
        [Sample(real(2), real(3)), Sample(integers(2), integers(3), integers(1), indexing="ij")],
        [refused(real(2), indexing="yx", error="ValueError")],
    ),
    Op(
        "one_hot",
        in_32_bits(one_hot),
        [Sample(integers(2, 2, low=-1), 4), Sample(integers(3), 4, real(), real(), axis=0)],
        [refused(real(2), 3), refused(integers(2), -1)],
    ),
    Op(
        "sequence_mask",
        sequence_mask,
        [Sample(integers(2, 3)), Sample(integers(3), 3)],
        [refused(integers(2), -1), refused(integers(2), [3, 3], error="ValueError")],
        fixed_shapes=False,
    ),
    Op("identity", np.array, [Sample(real(2)), Sample(WORDS)], RAGGED),
    Op(
        "identity_n",
        list,
        [Sample([real(2), integers(3)])],
        [refused([[[1.0], []]], error="ValueError")],
    ),
    Op("stop_gradient", np.array, [Sample(real(2))], RAGGED, derivatives=0),
    Op(
        "ensure_shape",
        lambda x, shape: x,
        [Sample(real(2, 3), [None, 3])],
        [refused(real(2, 3), [3, None])],
    ),
    Op(
        "shape",
        in_32_bits(np.shape),
        [Sample(integers(2, 0, 3))],
        [*RAGGED, refused(real(2), "no such dtype", error="TypeError")],
    ),
    Op(
        "size",
        in_32_bits(np.size),
        [Sample(integers(2, 3))],
        RAGGED,
    ),
    Op("rank", in_32_bits(np.ndim), [Sample(integers(2, 3))], RAGGED),
    Op(
        "reshape",
        np.reshape,
        [Sample(real(2, 3), [-1, 2]), Sample(WORDS, [6])],
        [refused(real(2, 3), [4, -1]), refused(real(4), [-1, -1]), refused(real(4), [-2, -2])],
    ),
    Op("expand_dims", np.expand_dims, [Sample(real(2, 3), -2)], [refused(real(2), 2)]),
    Op(
        "squeeze",
        np.squeeze,
        [Sample(real(1, 3, 1), axis=-1), Sample(integers(1, 3, 1))],
        [refused(real(2, 1), 0)],
    ),
    Op(
        "transpose",
        transpose,
        [Sample(real(2, 3, 2), [1, 2, 0]), Sample(real(2, 3, dtype="complex128"), conjugate=True)],
        [refused(real(2, 3), [0, 0])],
    ),
    Op("broadcast_to", np.broadcast_to, [Sample(real(2, 1), [2, 2, 3])], [refused(real(2), [3])]),
    Op(
        "broadcast_dynamic_shape",
        in_32_bits(np.broadcast_shapes),
        [Sample(np.int32([2, 1, 3]), np.int32([0, 1]))],
        [refused([2], [3])],
    ),
    Op(
        "concat",
        np.concatenate,
        [Sample([real(2, 3), real(2, 0), real(2, 1)], -1), Sample([WORDS, WORDS], 0)],
        [refused([real(2, 3), real(3, 2)], 0), refused([real(2), integers(2)], 0), refused([], 0)],
    ),
    Op(
        "stack",
        np.stack,
        [Sample([real(2, 3), real(2, 3)], axis=1)],
        [refused([real(2), real(3)]), refused([real(2), real(2)], 2, error="ValueError")],
    ),
    Op(
        "split",
        split,
        [Sample(real(2, 4), 2, axis=1), Sample(integers(5), [2, -1, 0])],
        [refused(real(3), 2), refused(real(3), [1, 1])],
    ),
    Op(
        "unstack",
        lambda value, num, axis: list(np.moveaxis(value, axis, 0)),
        [Sample(real(3, 2), 2, -1)],
        [refused(real(2, 3), 3), refused(real(2), axis=1, error="ValueError")],
    ),
    Op(
        "tile",
        np.tile,
        [Sample(real(2, 3), [2, 2])],
        [refused(real(2), [1, 1]), refused(real(2), [-1])],
    ),
    Op(
        "repeat",
        np.repeat,
        [Sample(real(2, 3), [2, 0, 1], axis=1), Sample(integers(2, 3), 2)],
        [refused(real(2), [1, 2, 3], 0, error="ValueError"), refused(real(2), [3, -1])],
    ),
    Op(
        "pad",
        pad,
        [
            Sample(real(2, 2), [[1, 0], [0, 2]], constant_values=real()),
            Sample(real(3, 2), [[2, 1], [0, 1]], "REFLECT"),
            Sample(integers(2, 3), [[2, 1], [0, 0]], "SYMMETRIC"),
            Sample(integers(2), [[1, 2]], constant_values=7),
        ],
        [
            refused(real(3), [[3, 0]], "REFLECT"),
            refused(real(3), [[-1, 0]]),
            refused(real(3), [[1, 0]], "EDGE", error="ValueError"),
        ],
    ),
    Op(
        "roll",
        np.roll,
        [Sample(real(2, 4), integers(low=-9, high=9), 1), Sample(integers(3, 4), [1, -5], [0, 1])],
        [refused(real(2, 3), [1, 1], [0])],
    ),
    Op("reverse", np.flip, [Sample(real(2, 3, 2), [0, -2])], [refused(real(2), [0, 0])]),
    Op(
        "reverse_sequence",
        reverse_sequence,
        [Sample(real(4, 2, 3), integers(3), 0, 2)],
        [refused(real(2, 3), [4, 1], 1), refused(real(2, 3), [-1, 1], 1)],
    ),
    Op(
        "space_to_batch",
        space_to_batch,
        [Sample(real(2, 3, 6, 1), [2, 3], [[0, 1], [0, 0]])],
        [refused(real(1, 3), [2], [[0, 0]])],
    ),
    Op(
        "batch_to_space",
        batch_to_space,
        [Sample(real(12, 2, 1, 2), [2, 3], [[1, 0], [0, 1]])],
        [refused(real(3, 2), [2], [[0, 0]])],
    ),
]
