"""Factorizations, spectra and functions of the matrices in the last two axes."""

from typing import Any, NamedTuple

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import NO_PARAMS
from tapeflow._src.ir.sizes import merge_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.linalg.diagonals import diag
from tapeflow._src.primitives import factors, layout, matrices, matrix_functions, spectra
from tapeflow._src.primitives.arithmetic import conj, less_equal, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.solvers import shifted
from tapeflow._src.util.errors import DTypeError, ShapeError


class Lu(NamedTuple):
    lu: Tensor
    p: Tensor


class Qr(NamedTuple):
    q: Tensor
    r: Tensor


@op("input")
def cholesky(input: Any, name: str | None = None) -> Tensor:
    """Returns the lower triangular L for which `L @ adjoint(L)` is the input.

    It reads the lower triangle only, and its gradient is Hermitian. For a matrix that is not
    positive definite, the triangle is NaN.

    >>> tf.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).numpy().tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return factors.cholesky.bind(to_tensor(input))


@op("input")
def lu(input: Any, output_idx_type: Any = dtypes.int32, name: str | None = None) -> Lu:
    """Returns triangles L and U in one matrix, and the rows `p` of the input that `L @ U` has.

    The diagonal of L is all ones and is left out. A singular matrix raises InvalidArgumentError.
    """
    if (dtype := dtypes.as_dtype(output_idx_type)) not in (dtypes.int32, dtypes.int64):
        raise DTypeError(f"output_idx_type must be int32 or int64, not {dtype.name}")
    packed, order = factors.lu.bind_all([to_tensor(input)], NO_PARAMS)
    return Lu(packed, cast(order, dtype))


@op("input")
def qr(input: Any, full_matrices: bool = False, name: str | None = None) -> Qr:
    """Returns `q`, with orthonormal columns, and the upper triangular `r`: the input is `q @ r`.

    With `full_matrices`, `q` is square.
    """
    return Qr(*factors.qr.bind_all([to_tensor(input)], factors.QRParams(bool(full_matrices))))


@op("tensor")
def svd(
    tensor: Any, full_matrices: bool = False, compute_uv: bool = True, name: str | None = None
) -> Any:
    """Returns descending singular values `s`, then `u` and `v`, or only `s`.

    The input is `u @ diag(s) @ adjoint(v)`. With `full_matrices`, `u` and `v` are square.

    >>> tf.linalg.svd([[0.0, -2.0], [3.0, 0.0]], compute_uv=False).numpy().tolist()
    [3.0, 2.0]
    """
    results = spectra.svd(to_tensor(tensor), full=bool(full_matrices and compute_uv))
    return tuple(results) if compute_uv else results[0]


@op("tensor")
def eigh(tensor: Any, name: str | None = None) -> tuple[Tensor, ...]:
    """Returns the ascending eigenvalues of Hermitian matrices, and their vectors as columns.

    It reads the lower triangle only.
    """
    return tuple(spectra.eigh(to_tensor(tensor)))


@op("tensor")
def eigvalsh(tensor: Any, name: str | None = None) -> Tensor:
    """Returns the eigenvalues that `eigh` does."""
    return spectra.eigh(to_tensor(tensor))[0]


@op("tensor")
def eig(tensor: Any, name: str | None = None) -> tuple[Tensor, ...]:
    """Returns complex eigenvalues in ascending magnitude, and their unit vectors as columns."""
    return tuple(spectra.eig(to_tensor(tensor)))


@op("tensor")
def eigvals(tensor: Any, name: str | None = None) -> Tensor:
    """Returns the eigenvalues that `eig` does."""
    return spectra.eig(to_tensor(tensor))[0]


@op("x", "start")
def _columns_from(x: Any, start: Any, count: Any) -> Tensor:
    return gather(to_tensor(x), add(to_tensor(start), iota(count)), len(x.dims) - 1)


def _selected(results: list[Tensor], select: str, ends: Any) -> list[Tensor]:
    if select == "a":
        return results
    if select not in ("i", "v") or ends is None or len(ends) != 2 or ends[0] > ends[1]:
        raise ShapeError("select must be 'a', or 'i' or 'v' with an ascending pair as select_range")
    if select == "i":
        return [matrices.columns(x, ends[0], ends[1] - ends[0] + 1) for x in results]
    start, stop = (reduce_sum(cast(less_equal(results[0], end), dtypes.int32), [0]) for end in ends)
    return [_columns_from(x, start, sub(stop, start)) for x in results]


@op("alpha", "beta")
def eigh_tridiagonal(
    alpha: Any,
    beta: Any,
    eigvals_only: bool = True,
    select: str = "a",
    select_range: Any = None,
    tol: Any = None,
    name: str | None = None,
) -> Any:
    """Returns the eigenvalues, and perhaps vectors, of one Hermitian tridiagonal matrix.

    `alpha` is its diagonal and `beta` the one above. `select` is "a" for all values, "i" for those
    whose index is in [low, high], or "v" for those in (low, high]. Results have full precision,
    whatever error `tol` allows.
    """
    main, above = to_tensors(alpha, beta)
    if len(main.dims) != 1:
        raise ShapeError("the diagonal must be a vector")
    merge_dims(above.dims, (main.dims[0] - 1,))
    below = shifted(diag(layout.pad(conj(above), main.dims, (0,))), 1)
    values, vectors = spectra.eigh(add(diag(main), below))
    results = [cast(values, values.dtype.real_dtype), vectors][: 1 if eigvals_only else 2]
    results = _selected(results, select, select_range)
    return results[0] if eigvals_only else tuple(results)


@op("input")
def expm(input: Any, name: str | None = None) -> Tensor:
    """Returns the matrix exponential."""
    return matrix_functions.expm.bind(to_tensor(input))


@op("input")
def logm(input: Any, name: str | None = None) -> Tensor:
    """Returns the principal logarithm of complex matrices, or NaN for a singular one."""
    return matrix_functions.logm.bind(to_tensor(input))


@op("input")
def sqrtm(input: Any, name: str | None = None) -> Tensor:
    """Returns the principal square root, or NaN for a real matrix whose root is not real."""
    return matrix_functions.sqrtm.bind(to_tensor(input))
