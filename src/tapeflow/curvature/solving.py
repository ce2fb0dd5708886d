"""The solution of a linear system as a primitive, whose derivatives solve the system again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.state.nests import TensorNest
from tapeflow.curvature.errors import ConvergenceError, warn
from tapeflow.curvature.host import (
    Function,
    HostPrimitive,
    Matrix,
    counted_products,
    pulled_back,
    pushed_forward,
)
from tapeflow.curvature.krylov import solve_rows


class Damped(Matrix):
    """A matrix with its first operand added to the diagonal."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.name, matrix.size, matrix.dtype, matrix.precision)
        self._matrix = matrix

    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        return self._matrix.multiply(rows, operands[1:]) + operands[0] * rows


class SolveParams(NamedTuple):
    matrix: Matrix
    rtol: float
    maxiter: int
    progress: bool
    task: str  # For messages.
    # Gives the rows the form that the user expects. None in a derivative, where NaN is passed on.
    restore: Callable[[Tensor], TensorNest] | None = None
    optional: bool = False  # Whether nobody may need the result, so that failure only warns.

    def for_derivative(self) -> SolveParams:
        task = f"the derivative of {self.task}" if self.restore else self.task
        return self._replace(task=task, restore=None)


class Solve(HostPrimitive[SolveParams]):
    """Takes right sides in rows, and then the operands of the matrix."""

    name = "curvature_solve"

    def infer(self, types: Sequence[TensorType], params: SolveParams) -> list[TensorType]:
        return [types[0]]

    def run(self, inputs: Sequence[Tensor], params: SolveParams) -> list[Tensor]:
        rows, matrix = np.asarray(inputs[0]), params.matrix
        finite = np.isfinite(rows).all(1)
        if params.restore and not finite.all():
            raise FloatingPointError("the right side b has NaN or infinite elements")
        with counted_products(matrix, inputs[1:], "solve", params.progress) as multiply:
            solutions = solve_rows(multiply, rows, params.rtol, params.maxiter, matrix.precision)
        found = np.reshape([solution.x for solution in solutions], rows.shape)
        failed = [i for i, solution in enumerate(solutions) if solution.failure and finite[i]]
        if failed:
            worst = max((solutions[i] for i in failed), key=lambda solution: solution.residual)
            message = (
                f"{params.task} did not converge: the relative residual is {worst.residual:.3g}, "
                f"not {params.rtol:.3g}; {worst.failure}"
            )
            if not params.optional:
                result = params.restore(tf.constant(found)) if params.restore else None
                raise ConvergenceError(message, worst.residual, result)
            warn(f"{message}. It is NaN.")
            found[failed] = np.nan
        return [tf.constant(found, matrix.dtype)]

    def batch(
        self, call: Call[SolveParams], batched: Sequence[bool], size: int
    ) -> Sequence[Tensor]:
        rows, params = call.inputs[0], call.params
        if any(batched[1:]) or not isinstance(params.matrix, Damped):
            return super().batch(call, batched, size)
        if params.restore:  # The form of one example does not fit them all.
            params = params._replace(restore=tf.transpose)
        merged = tf.reshape(rows, [-1, params.matrix.size])
        return [tf.reshape(self([merged, *call.inputs[1:]], params)[0], rows.dims)]

    def _product(self, call: Call[SolveParams]) -> Function:
        """The product with the solution, as a function of the operands."""
        return lambda operands: [call.params.matrix.multiply(call.output, operands)]

    def jvp(self, call: Call[SolveParams], tangents: Tangents) -> Tangents:
        moved, operands = tangents[0], call.inputs[1:]
        if any(t is not None for t in tangents[1:]):
            (change,) = pushed_forward(self._product(call), operands, tangents[1:])
            moved = -change if moved is None else moved - change
        assert moved is not None
        return self([moved, *operands], call.params.for_derivative())

    def vjp(
        self, call: Call[SolveParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        (cotangent,), operands = cotangents, call.inputs[1:]
        assert cotangent is not None
        (adjoint,) = self([cotangent, *operands], call.params.for_derivative())
        return [adjoint, *pulled_back(self._product(call), operands, wanted[1:], [-adjoint])]


solve = Solve()
