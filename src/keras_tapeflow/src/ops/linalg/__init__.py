"""The functions behind `keras.ops.linalg`, whose docstrings say what they do."""

from keras_tapeflow.src.ops.linalg.factors import cholesky, eig, eigh, lu_factor, qr, svd
from keras_tapeflow.src.ops.linalg.forward import jvp
from keras_tapeflow.src.ops.linalg.norms import norm
from keras_tapeflow.src.ops.linalg.solvers import (
    cholesky_inverse,
    det,
    inv,
    lstsq,
    matrix_power,
    matrix_rank,
    pinv,
    solve,
    solve_triangular,
)
