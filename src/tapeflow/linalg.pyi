# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.array.creation import eye as eye
from tapeflow._src.ops.linalg.decompositions import cholesky as cholesky
from tapeflow._src.ops.linalg.decompositions import eig as eig
from tapeflow._src.ops.linalg.decompositions import eigh as eigh
from tapeflow._src.ops.linalg.decompositions import eigh_tridiagonal as eigh_tridiagonal
from tapeflow._src.ops.linalg.decompositions import eigvals as eigvals
from tapeflow._src.ops.linalg.decompositions import eigvalsh as eigvalsh
from tapeflow._src.ops.linalg.decompositions import expm as expm
from tapeflow._src.ops.linalg.decompositions import logm as logm
from tapeflow._src.ops.linalg.decompositions import lu as lu
from tapeflow._src.ops.linalg.decompositions import qr as qr
from tapeflow._src.ops.linalg.decompositions import sqrtm as sqrtm
from tapeflow._src.ops.linalg.decompositions import svd as svd
from tapeflow._src.ops.linalg.diagonals import adjoint as adjoint
from tapeflow._src.ops.linalg.diagonals import band_part as band_part
from tapeflow._src.ops.linalg.diagonals import diag as diag
from tapeflow._src.ops.linalg.diagonals import diag_part as diag_part
from tapeflow._src.ops.linalg.diagonals import matrix_transpose as matrix_transpose
from tapeflow._src.ops.linalg.diagonals import set_diag as set_diag
from tapeflow._src.ops.linalg.diagonals import tensor_diag as tensor_diag
from tapeflow._src.ops.linalg.diagonals import tensor_diag_part as tensor_diag_part
from tapeflow._src.ops.linalg.diagonals import trace as trace
from tapeflow._src.ops.linalg.einsum import einsum as einsum
from tapeflow._src.ops.linalg.matmul import cross as cross
from tapeflow._src.ops.linalg.matmul import matmul as matmul
from tapeflow._src.ops.linalg.matmul import matvec as matvec
from tapeflow._src.ops.linalg.matmul import tensordot as tensordot
from tapeflow._src.ops.linalg.matrix_function import matrix_function as matrix_function
from tapeflow._src.ops.linalg.norms import norm as norm
from tapeflow._src.ops.linalg.norms import normalize as normalize
from tapeflow._src.ops.linalg.solvers import cholesky_solve as cholesky_solve
from tapeflow._src.ops.linalg.solvers import det as det
from tapeflow._src.ops.linalg.solvers import inv as inv
from tapeflow._src.ops.linalg.solvers import logdet as logdet
from tapeflow._src.ops.linalg.solvers import lstsq as lstsq
from tapeflow._src.ops.linalg.solvers import lu_solve as lu_solve
from tapeflow._src.ops.linalg.solvers import matrix_rank as matrix_rank
from tapeflow._src.ops.linalg.solvers import pinv as pinv
from tapeflow._src.ops.linalg.solvers import slogdet as slogdet
from tapeflow._src.ops.linalg.solvers import solve as solve
from tapeflow._src.ops.linalg.solvers import triangular_solve as triangular_solve
from tapeflow._src.ops.linalg.solvers import tridiagonal_matmul as tridiagonal_matmul
from tapeflow._src.ops.linalg.solvers import tridiagonal_solve as tridiagonal_solve
from tapeflow._src.ops.math.clipping import global_norm as global_norm
from tapeflow._src.ops.math.clipping import l2_normalize as l2_normalize

__all__ = [
    "adjoint",
    "band_part",
    "cholesky",
    "cholesky_solve",
    "cross",
    "det",
    "diag",
    "diag_part",
    "eig",
    "eigh",
    "eigh_tridiagonal",
    "eigvals",
    "eigvalsh",
    "einsum",
    "expm",
    "eye",
    "global_norm",
    "inv",
    "l2_normalize",
    "logdet",
    "logm",
    "lstsq",
    "lu",
    "lu_solve",
    "matmul",
    "matrix_function",
    "matrix_rank",
    "matrix_transpose",
    "matvec",
    "norm",
    "normalize",
    "pinv",
    "qr",
    "set_diag",
    "slogdet",
    "solve",
    "sqrtm",
    "svd",
    "tensor_diag",
    "tensor_diag_part",
    "tensordot",
    "trace",
    "triangular_solve",
    "tridiagonal_matmul",
    "tridiagonal_solve",
]
