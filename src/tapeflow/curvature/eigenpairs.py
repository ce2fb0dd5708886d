"""Extreme eigenpairs as a primitive, with derivatives from perturbation theory.

For a change dA, an eigenvalue λ with the vector v moves by vᵀ dA v, and v by (λ - A)⁺ dA v. Along
the other computed vectors that inverse is a division by a gap. On the rest of the space it is a
definite system, which is solved. The rules are made of ops that have rules, so they nest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow.curvature import lanczos, lean_lanczos
from tapeflow.curvature.errors import ConvergenceError, warn
from tapeflow.curvature.host import (
    Function,
    HostPrimitive,
    Matrix,
    counted_products,
    pulled_back,
    pushed_forward,
    require_finite,
)
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.solving import SolveParams, solve
from tapeflow.curvature.vectors import rounding_allowance

_REPEATED = (
    "this derivative of eigh may be wrong, since an eigenvalue is repeated, or is too close to "
    "another to tell at this tol; the sum of all its copies has a first derivative, if k is large "
    "enough to hold them"
)


class EighParams(NamedTuple):
    matrix: Matrix
    problem: lanczos.Problem
    progress: bool


def _search(operands: Sequence[Tensor], params: EighParams) -> lanczos.Eigenpairs:
    """Searches with a whole Lanczos basis if there is room for one."""
    matrix, problem, progress = params
    if problem.vectors_needed <= problem.room:
        with counted_products(matrix, operands, "eigh", progress) as multiply:
            return lanczos.eigenpairs(multiply, problem)
    with progress_bar(f"{matrix.name}.eigh", "product", None, progress) as bar:

        def times(row: Tensor) -> Tensor:
            bar.update()
            return require_finite(matrix.multiply(row, operands), matrix)

        return lean_lanczos.eigenpairs(times, problem)


class Eigh(HostPrimitive[EighParams]):
    """From a matrix's operands to the first four fields of `lanczos.Eigenpairs`.

    The last two only serve the rules, whose results do not vary with them.
    """

    name = "curvature_eigh"

    def infer(self, types: Sequence[TensorType], params: EighParams) -> list[TensorType]:
        k, size = params.problem.k, params.problem.size
        return [TensorType(params.matrix.dtype, dims) for dims in [(k,), (k, size), (k,), ()]]

    def run(self, inputs: Sequence[Tensor], params: EighParams) -> list[Tensor]:
        problem, found = params.problem, _search(inputs, params)
        largest, failure = float(np.finfo(problem.dtype).max), found.failure
        if np.abs(found.values).max() > largest:
            failure = f"an eigenvalue overflows {problem.dtype}"
        fields = found.values, found.vectors, found.resolution, min(found.norm, largest)
        with np.errstate(over="ignore"):
            results = [tf.constant(np.asarray(field, problem.dtype)) for field in fields]
        if failure:
            raise ConvergenceError(
                f"eigh did not converge: the relative residual is {found.residual:.3g}, for a tol "
                f"of {problem.tol:.3g}; {failure}",
                found.residual,
                (results[0], tf.transpose(results[1])),
            )
        return results

    def jvp(self, call: Call[EighParams], tangents: Tangents) -> Tangents:
        values, vectors = call.outputs[:2]
        (moved,) = pushed_forward(_product(call), call.inputs, tangents)
        # Forward mode cannot know which results will be used, so any tie matters.
        ties = _ties(call, tf.ones_like(values), tf.ones_like(values))
        overlaps = tf.matmul(moved, vectors, transpose_b=True)
        inside = tf.matmul(_over_gaps(overlaps, values, ties), vectors)
        outside = _resolvent(call, moved, ties, optional=True)
        slopes = tf.where(ties.checked, tf.linalg.diag_part(overlaps), tf.zeros_like(values))
        return [slopes, inside + outside, None, None]

    def vjp(self, call: Call[EighParams], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        (values, vectors), (of_values, of_vectors) = call.outputs[:2], cotangents[:2]
        zeros = tf.zeros_like(values)
        if of_values is None and of_vectors is None:
            return [None] * len(wanted)
        weights = zeros if of_values is None else of_values
        used = zeros if of_vectors is None else tf.reduce_max(tf.abs(of_vectors), 1)
        ties = _ties(call, weights, used)
        rows = tf.where(ties.checked, weights, zeros)[:, None] * vectors
        if of_vectors is not None:
            overlaps = tf.matmul(of_vectors, vectors, transpose_b=True)
            rows += tf.matmul(_over_gaps(overlaps, values, ties), vectors)
            rows += _resolvent(call, of_vectors, ties, optional=False)
        return pulled_back(_product(call), call.inputs, wanted, [rows])


def _product(call: Call[EighParams]) -> Function:
    """The product with the eigenvectors, as a function of the operands."""
    return lambda operands: [call.params.matrix.multiply(call.outputs[1], operands)]


class Ties(NamedTuple):
    """Which of the computed eigenvalues cannot be told from others."""

    pairs: Tensor  # For each two of them, whether they are tied. Each is tied with itself.
    with_rest: Tensor  # For each, whether it is tied with one that was not computed.
    checked: Tensor  # True. A result that reads it keeps the check from being dropped as unused.


class FindTies(HostPrimitive[EighParams]):
    """Finds the `Ties`, and warns if a derivative depends on how they are broken.

    It takes the values' cotangent, a vector that is zero where an eigenvector is not used, and
    then the outputs and inputs of `Eigh`.
    """

    name = "curvature_ties"
    differentiable = False

    def infer(self, types: Sequence[TensorType], params: EighParams) -> list[TensorType]:
        k = params.problem.k
        return [TensorType(tf.bool, dims) for dims in [(k, k), (k,), ()]]

    def run(self, inputs: Sequence[Tensor], params: EighParams) -> list[Tensor]:
        matrix, problem, progress = params
        weights, used, values, vectors, resolution, norm = map(np.asarray, inputs[:6])
        values, resolution = values.astype(np.float64), resolution.astype(np.float64)
        keys = lanczos.SORT_KEYS[problem.which](values)
        pairs = np.abs(keys[:, None] - keys) <= np.maximum(resolution[:, None], resolution)
        with_rest = pairs[-1] & ((weights != 0) | (used != 0))
        if with_rest.any():
            found = lanczos.Eigenpairs(values, vectors, resolution, float(norm), 0.0, None)
            with counted_products(matrix, inputs[6:], "eigh", progress) as multiply:
                with_rest &= lanczos.is_followed_closely(multiply, problem, found)
        # Equal weights on all the copies of a value give the same sum in any basis.
        uneven = ~np.isclose(weights[:, None], weights, max(problem.tol, matrix.precision), 0)
        matters = (uneven | (used != 0)) & ~np.eye(problem.k, dtype=bool)
        if with_rest.any() or (pairs & matters).any():
            warn(_REPEATED)
        return [tf.constant(pairs), tf.constant(with_rest), tf.constant(True)]


def _ties(call: Call[EighParams], weights: Tensor, used: Tensor) -> Ties:
    return Ties(*_find_ties([weights, used, *call.outputs, *call.inputs], call.params))


def _over_gaps(overlaps: Tensor, values: Tensor, ties: Ties) -> Tensor:
    """Each element over the gap between its row's and its column's eigenvalues, or 0 at a tie."""
    gaps = tf.where(ties.pairs, tf.ones_like(overlaps), values[:, None] - values)
    return tf.where(ties.pairs, tf.zeros_like(overlaps), overlaps / gaps)


def _without(vectors: Tensor, rows: Tensor) -> Tensor:
    """The rows, less their parts along orthonormal vectors."""
    return rows - tf.matmul(tf.matmul(rows, vectors, transpose_b=True), vectors)


class _Deflated(Matrix):
    """For row i, ±(λᵢ - A) on the space orthogonal to the eigenvectors, where it is definite.

    Along them it is the norm of A, which keeps the system regular. Its operands are the values,
    vectors, signs and norm, and then those of A.
    """

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.name, matrix.size, matrix.dtype, matrix.precision)
        self._matrix = matrix

    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        values, vectors, signs, norm = operands[:4]
        outside = _without(vectors, rows)
        shifted = values[:, None] * outside - self._matrix.multiply(outside, operands[4:])
        return signs * _without(vectors, shifted) + norm * (rows - outside)


def _resolvent(call: Call[EighParams], rows: Tensor, ties: Ties, optional: bool) -> Tensor:
    """(λᵢ - A)⁻¹ times row i, on the space that is orthogonal to all the computed vectors."""
    (matrix, problem, progress), (values, vectors, _, norm) = call.params, call.outputs
    if problem.k == problem.size:
        return tf.zeros_like(rows)
    sides = {"LA": tf.ones_like(values), "SA": -tf.ones_like(values), "LM": tf.sign(values)}
    signs = sides[problem.which][:, None]
    right = tf.where(ties.with_rest[:, None], tf.zeros_like(rows), signs * _without(vectors, rows))
    params = SolveParams(
        _Deflated(matrix),
        rtol=max(problem.tol, rounding_allowance(matrix.precision)),
        maxiter=max(1000, problem.maxiter * problem.basis_size),
        progress=progress,
        task="the derivative of an eigenvector",
        optional=optional,
    )
    return solve([right, values, vectors, signs, norm, *call.inputs], params)[0]


eigh, _find_ties = Eigh(), FindTies()
