"""Solvers, decompositions and functions of matrices."""

import dataclasses

import numpy as np
import scipy.linalg

from support.op_table import INVALID, Draw, Op, Sample, real
from support.op_table.products import complexes

NOT_SQUARE = [(Sample(real(2, 3)), INVALID), (Sample(real(3)), INVALID)]
NOT_A_MATRIX = [(Sample(real(3)), "ValueError")]
MISMATCHED = [(Sample(real(2, 2), real(3, 1)), INVALID), (Sample(real(2, 3), real(2, 1)), INVALID)]


@dataclasses.dataclass
class Dominant(Draw):
    """Matrices with a large diagonal of distinct values, so far from singular or degenerate."""

    def array(self, rng):
        m, n = self.shape[-2:]
        return super().array(rng) / 2 + np.eye(m, n) * (2 + 1.5 * np.arange(n))


def regular(*shape, dtype="float64"):
    return Dominant(shape, dtype=dtype)


def regular_complex(*shape):
    return regular(*shape, dtype="complex128")


def adjoint(a):
    return a.conj().mT


def hermitian(a):
    return a + adjoint(a)


def on_hermitian(tf, op, a):
    return op(a + tf.linalg.adjoint(a))


def phase_free(tf, v, u=None):
    """What is left of vectors when the arbitrary phase of each is taken out."""
    return (v if u is None else u) * tf.math.conj(v[..., :1, :])


def eigen(tf, op, a):
    values, vectors = op(a)
    return values, phase_free(tf, vectors)


def eig(a):
    values, vectors = np.linalg.eig(a.astype(complex))
    order = np.argsort(np.abs(values))
    vectors = np.take_along_axis(vectors, order[..., None, :], -1)
    return np.take_along_axis(values, order, -1), vectors * vectors[..., :1, :].conj()


def eigh(a):
    values, vectors = np.linalg.eigh(a, "L")
    return values.astype(a.dtype), vectors * vectors[..., :1, :].conj()


def through_svd(tf, op, a, full_matrices=False):
    (s, u, v), k = op(a, full_matrices), tf.reduce_min(tf.shape(a)[-2:])
    rest = tf.matmul(u[..., k:], u[..., k:], adjoint_b=True)
    return s, phase_free(tf, v[..., :k]), phase_free(tf, v[..., :k], u[..., :k]), rest


def svd(a, full_matrices=False):
    (u, s, vh), k = np.linalg.svd(a, full_matrices), min(a.shape[-2:])
    phase = vh[..., :k, :1].mT
    return s, adjoint(vh)[..., :k] * phase, u[..., :k] * phase, u[..., k:] @ adjoint(u[..., k:])


def through_qr(tf, op, a, full_matrices=False):
    q, r = op(a, full_matrices)
    return (q[..., :2], r, tf.matmul(q, q, adjoint_b=True)) if full_matrices else (q, r)


def qr(a, full_matrices=False):
    q, r = np.linalg.qr(a, "complete" if full_matrices else "reduced")
    return (q[..., :2], r, q @ adjoint(q)) if full_matrices else (q, r)


def lu(a):
    places, lower, upper = scipy.linalg.lu(a, p_indices=True)
    return np.tril(lower, -1) + upper, np.argsort(places).astype(np.int32)


def lu_solve(packed, order, b):
    return np.linalg.solve((np.tril(packed, -1) + np.eye(3)) @ np.triu(packed), b[order])


def solve(a, b, adjoint=False):
    return np.linalg.solve(a.conj().mT if adjoint else a, b)


def triangular_solve(a, b, lower=True, adjoint=False):
    return solve(np.tril(a) if lower else np.triu(a), b, adjoint)


def lstsq(a, b, l2_regularizer=0.0, fast=True):
    n = a.shape[1]
    a = np.concatenate([a, np.sqrt(l2_regularizer) * np.eye(n)])
    return np.linalg.lstsq(a, np.pad(b, [(0, n), (0, 0)]))[0]


def tridiagonal(diagonals, form):
    if form == "matrix":
        return np.triu(np.tril(diagonals, 1), -1)
    n = diagonals[1].shape[-1] if form == "sequence" else diagonals.shape[-1]
    bands = diagonals if form == "sequence" else np.moveaxis(diagonals, -2, 0)
    return sum(band[..., None] * np.eye(n, k=k) for band, k in zip(bands, (1, 0, -1), strict=True))


def tridiagonal_solve(diagonals, b, form="compact", transpose_rhs=False, conjugate_rhs=False):
    b = b.mT if transpose_rhs else b
    return np.linalg.solve(tridiagonal(diagonals, form), b.conj() if conjugate_rhs else b)


def eigh_tridiagonal(alpha, beta, select="a", select_range=None):
    return scipy.linalg.eigvalsh_tridiagonal(alpha, beta, select, select_range)


OPS = [
    Op(
        "linalg.solve",
        solve,
        [
            Sample(regular(2, 3, 3), real(2, 3, 2)),
            Sample(regular_complex(2, 2), complexes(2, 1), adjoint=True),
        ],
        [*MISMATCHED, (Sample(np.ones((2, 2)), real(2, 1)), INVALID)],
    ),
    Op(
        "linalg.inv",
        lambda a, adjoint=False: solve(a, np.eye(2), adjoint),
        [Sample(regular(3, 2, 2)), Sample(regular_complex(2, 2), adjoint=True)],
        [*NOT_SQUARE, (Sample(np.ones((2, 2))), INVALID)],
    ),
    Op(
        "linalg.triangular_solve",
        triangular_solve,
        [
            Sample(regular(3, 3), real(2, 2, 3, 2)),
            Sample(regular_complex(3, 2, 2), complexes(2, 2), lower=False, adjoint=True),
        ],
        MISMATCHED,
    ),
    Op(
        "linalg.cholesky_solve",
        lambda c, b: np.linalg.solve(np.tril(c) @ np.tril(c).T, b),
        [Sample(regular(3, 3), real(3, 2))],
        MISMATCHED,
    ),
    Op(
        "linalg.lu_solve",
        lu_solve,
        [Sample(regular(3, 3), np.array([2, 0, 1], np.int32), real(3, 2))],
        [(Sample(real(2, 3), np.arange(2), real(2, 1)), "ValueError")],
    ),
    Op(
        "linalg.lstsq",
        lstsq,
        [
            Sample(regular(3, 2), real(3, 2), 0.5),
            Sample(regular_complex(2, 3), complexes(2, 1)),
            Sample(regular(2, 3), real(2, 1), fast=False),
        ],
        MISMATCHED[:1],
    ),
    Op(
        "linalg.pinv",
        np.linalg.pinv,
        [Sample(regular(2, 3, 2)), Sample(regular(3, 3), 0.55)],
        NOT_A_MATRIX,
    ),
    Op(
        "linalg.matrix_rank",
        lambda a, tol=None: np.linalg.matrix_rank(a, tol).astype(np.int32),
        [Sample(np.ones((2, 2, 3))), Sample(regular(2, 2), 2.75)],
        NOT_A_MATRIX,
        derivatives=0,
    ),
    Op(
        "linalg.tridiagonal_matmul",
        lambda diagonals, x, form="compact": tridiagonal(diagonals, form) @ x,
        [Sample(real(2, 3, 4), real(2, 4, 2)), Sample([real(3)] * 3, real(3, 1), "sequence")],
        [(Sample(real(3, 4), real(3, 1)), INVALID)],
    ),
    Op(
        "linalg.tridiagonal_solve",
        tridiagonal_solve,
        [
            Sample(regular(2, 3, 3), real(2, 3, 2), "matrix"),
            Sample(regular_complex(3, 2), complexes(3, 2), "compact", True, True),
            Sample([real(3), real(3, low=3, high=4), real(3)], real(3), "sequence"),
        ],
        [(Sample(real(2, 3), real(3, 1)), "ValueError")],
    ),
    Op("linalg.det", np.linalg.det, [Sample(real(2, 3, 3)), Sample(complexes(3, 3))], NOT_SQUARE),
    Op(
        "linalg.slogdet",
        lambda a: tuple(part.astype(a.dtype) for part in np.linalg.slogdet(a)),
        [Sample(regular(2, 3, 3)), Sample(regular_complex(2, 2))],
        NOT_SQUARE,
    ),
    Op(
        "linalg.logdet",
        lambda a: np.linalg.slogdet(hermitian(a))[1].astype(a.dtype),
        [Sample(regular_complex(2, 2, 2))],
        NOT_SQUARE,
        through=on_hermitian,
    ),
    Op(
        "linalg.cholesky",
        lambda a: np.linalg.cholesky(hermitian(a)),
        [Sample(regular(2, 3, 3)), Sample(regular_complex(3, 3))],
        NOT_SQUARE,
        through=on_hermitian,
    ),
    Op(
        "linalg.lu",
        lu,
        [Sample(real(3, 3)), Sample(real(3, 2, 2)), Sample(regular_complex(2, 2))],
        [*NOT_SQUARE, (Sample(np.ones((2, 2))), INVALID)],
    ),
    Op(
        "linalg.qr",
        qr,
        [
            Sample(regular(2, 3, 2)),
            Sample(regular_complex(2, 3)),
            Sample(regular(4, 2), full_matrices=True),
        ],
        NOT_SQUARE[1:],
        through=through_qr,
    ),
    Op(
        "linalg.svd",
        svd,
        [Sample(regular_complex(2, 3)), Sample(regular(2, 4, 2), full_matrices=True)],
        NOT_SQUARE[1:],
        through=through_svd,
    ),
    Op(
        "linalg.eigh",
        eigh,
        [Sample(regular(2, 3, 3)), Sample(regular_complex(2, 2))],
        NOT_SQUARE,
        through=eigen,
    ),
    Op("linalg.eigvalsh", np.linalg.eigvalsh, [Sample(regular(2, 3, 3))], NOT_SQUARE),
    Op(
        "eig",
        eig,
        [Sample(regular(2, 2, 2)), Sample(regular_complex(3, 3))],
        NOT_SQUARE,
        aliases=["linalg.eig"],
        through=eigen,
    ),
    Op(
        "eigvals",
        lambda a: eig(a)[0],
        [Sample(regular(2, 2))],
        NOT_SQUARE,
        aliases=["linalg.eigvals"],
    ),
    Op(
        "linalg.eigh_tridiagonal",
        eigh_tridiagonal,
        [
            Sample(real(4), real(3)),
            Sample(real(4), real(3), select="i", select_range=(1, 2)),
            Sample(np.arange(4.0), real(3, low=0.1, high=0.2), select="v", select_range=(0.5, 9.0)),
        ],
        [(Sample(real(3), real(3)), "ValueError")],
        fixed_shapes=False,
    ),
    Op(
        "linalg.expm",
        scipy.linalg.expm,
        [Sample(real(5, 2, 2, low=-3, high=2)), Sample(complexes(2, 2))],
        NOT_SQUARE[:1],
    ),
    Op(
        "linalg.sqrtm",
        lambda a: scipy.linalg.fractional_matrix_power(a, 0.5),
        [Sample(regular(2, 2, 2)), Sample(regular_complex(2, 2))],
        NOT_SQUARE,
    ),
    Op("linalg.logm", scipy.linalg.logm, [Sample(regular_complex(2, 2, 2))], NOT_SQUARE),
]
