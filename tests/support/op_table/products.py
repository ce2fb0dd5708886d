"""Products of matrices and tensors, norms and diagonals."""

import numpy as np

from support.op_table import INVALID, Op, Sample, integers, real


def complexes(*shape):
    return real(*shape, dtype="complex128")


def matmul(a, b, transpose_a=False, adjoint_b=False, output_type=None):
    a, b = a.mT if transpose_a else a, b.conj().mT if adjoint_b else b
    return np.matmul(a, b, dtype=output_type)


def norm(x, ord="euclidean", axis=None, keepdims=False):
    if axis is None:
        return np.linalg.norm(x.ravel(), 2 if ord == "euclidean" else ord)
    return np.linalg.norm(x, None if ord == "euclidean" else ord, axis, keepdims).astype(x.dtype)


def band_part(x, lower, upper):
    return np.triu(np.tril(x, 99 if upper < 0 else upper), -99 if lower < 0 else -lower)


def _band(shape, k, align):
    """Yields the place of each element of a band in the matrix and in the packed form."""
    (m, n), (low, high) = shape[-2:], np.broadcast_to(k, 2)
    cells = [[(i, i + d) for i in range(m) if 0 <= i + d < n] for d in range(high, low - 1, -1)]
    width = max(map(len, cells))
    for row, diagonal in enumerate(cells):
        side = align.split("_")[int(row > high)]
        for slot, cell in enumerate(diagonal, width - len(diagonal) if side == "RIGHT" else 0):
            yield cell, (slot,) if low == high else (row, slot)


def diag_part(x, k=0, padding_value=0, align="RIGHT_LEFT"):
    places = list(_band(x.shape, k, align))
    shape = np.max([slot for _, slot in places], 0) + 1
    packed = np.full((*x.shape[:-2], *shape), padding_value, x.dtype)
    for cell, slot in places:
        packed[..., *slot] = x[..., *cell]
    return packed


def set_diag(x, packed, k=0, align="RIGHT_LEFT"):
    x = x.copy()
    for cell, slot in _band(x.shape, k, align):
        x[..., *cell] = packed[..., *slot]
    return x


def diag(packed, k=0, num_rows=None, num_cols=None, padding_value=0, align="RIGHT_LEFT"):
    if num_rows is None:
        num_rows = num_cols = packed.shape[-1] + abs(k)
    shape = (*packed.shape[: -1 - np.ndim(k)], num_rows, num_cols)
    return set_diag(np.full(shape, padding_value, packed.dtype), packed, k, align)


OPS = [
    Op(
        "matmul",
        matmul,
        [
            Sample(real(2, 3), real(3, 4)),
            Sample(real(2, 1, 2, 3), real(3, 3, 2)),
            Sample(complexes(3, 2), complexes(4, 3), transpose_a=True, adjoint_b=True),
            Sample(*[integers(2, 2, high=99, dtype="int8")] * 2, output_type=np.int32),
        ],
        [(Sample(real(2, 3), real(2, 3)), INVALID), (Sample(real(3), real(3, 2)), INVALID)],
        aliases=["linalg.matmul"],
    ),
    Op(
        "linalg.matvec",
        lambda a, b, transpose_a=False: matmul(a, b[..., None], transpose_a)[..., 0],
        [Sample(real(2, 2, 3), real(3)), Sample(real(3, 2), real(4, 3), transpose_a=True)],
        [(Sample(real(2, 3), real(2)), INVALID)],
    ),
    Op(
        "tensordot",
        np.tensordot,
        [
            Sample(real(2, 3, 4), real(4, 2, 3), [[1, -1], [2, 0]]),
            Sample(real(2, 3), real(3, 2), 1),
            Sample(real(2), real(3), 0),
        ],
        [(Sample(real(2), real(2), 2), "ValueError"), (Sample(real(2), real(3), 1), INVALID)],
        aliases=["linalg.tensordot"],
    ),
    Op(
        "einsum",
        np.einsum,
        [
            Sample("ij,jk,kl->li", real(2, 3), real(3, 4), real(4, 2)),
            Sample("...ij,...jk->...ik", real(2, 1, 2, 3), real(3, 3, 2)),
            Sample("iji,ka", complexes(2, 3, 2), complexes(2, 2)),
            Sample("i...i->...i", integers(3, 2, 3)),
        ],
        [
            (Sample("ij,jk->ik", real(2, 3), real(2, 3)), INVALID),
            (Sample("ij->ik", real(2, 3)), INVALID),
            (Sample("i->ii", real(2)), "ValueError"),
            (Sample("ijk", real(2, 3)), INVALID),
            (Sample("i,i", real(2)), INVALID),
        ],
        aliases=["linalg.einsum"],
    ),
    Op(
        "linalg.cross",
        np.cross,
        [Sample(real(2, 3), real(2, 3))],
        [(Sample(real(2), real(2)), INVALID), (Sample(real(2, 3), real(3)), INVALID)],
    ),
    Op(
        "norm",
        norm,
        [
            Sample(real(2, 3)),
            Sample(complexes(2, 3), axis=1, keepdims=True),
            Sample(real(2, 3), 2.5, 0),
            Sample(real(2, 3), np.inf),
            Sample(real(2, 3, 2), 1, (2, 1)),
            Sample(real(2, 3), 2, (0, 1)),
        ],
        [(Sample(real(2), "fro"), "ValueError"), (Sample(real(2, 2), 3, (0, 1)), "ValueError")],
        aliases=["linalg.norm"],
    ),
    Op(
        "linalg.normalize",
        lambda x, ord, axis: (x / norm(x, ord, axis, True), norm(x, ord, axis, True)),
        [Sample(real(2, 3), 1, 1)],
        [(Sample(real(2), -1), "ValueError")],
    ),
    Op(
        "linalg.matrix_transpose",
        lambda x, conjugate=False: x.conj().mT if conjugate else x.mT,
        [Sample(real(2, 3, 4)), Sample(complexes(2, 3), conjugate=True)],
        [(Sample(real(3)), "ValueError")],
    ),
    Op(
        "linalg.adjoint",
        lambda x: x.conj().mT,
        [Sample(complexes(2, 3))],
        [(Sample(real(3)), "ValueError")],
    ),
    Op("linalg.trace", np.linalg.trace, [Sample(real(2, 3, 4))], [(Sample(real(3)), INVALID)]),
    Op(
        "linalg.band_part",
        band_part,
        [Sample(real(2, 4, 3), 1, -1), Sample(integers(3, 3), 0, 1)],
        [(Sample(real(2, 2), 3, 0), INVALID)],
    ),
    Op(
        "linalg.diag",
        diag,
        [
            Sample(real(2, 3), padding_value=2.0),
            Sample(real(2), k=-1),
            Sample(real(3, 2), k=(-1, 1), num_rows=2, num_cols=3, align="LEFT_RIGHT"),
        ],
        [(Sample(real()), INVALID), (Sample(real(2), num_rows=3, num_cols=3), INVALID)],
    ),
    Op(
        "linalg.diag_part",
        diag_part,
        [Sample(real(2, 3, 2)), Sample(real(2, 3, 4), k=(-1, 2), padding_value=9.0)],
        [(Sample(real(2, 2), k=2), INVALID), (Sample(real(2, 2), k=(1, 0)), INVALID)],
    ),
    Op(
        "linalg.set_diag",
        set_diag,
        [
            Sample(real(2, 2, 2), real(2, 2)),
            Sample(real(3, 4), real(2, 3), k=(-1, 0), align="RIGHT_RIGHT"),
            Sample(real(3, 3), real(2), k=1),
        ],
        [(Sample(real(2, 2), real(3)), INVALID)],
    ),
    Op(
        "linalg.tensor_diag",
        lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        [Sample(real(2, 3))],
        [(Sample(real()), INVALID)],
        aliases=["compat.v1.diag"],
    ),
    Op(
        "linalg.tensor_diag_part",
        lambda x: np.einsum("ijij->ij", x),
        [Sample(real(2, 3, 2, 3))],
        [(Sample(real(2, 3)), INVALID)],
    ),
]
