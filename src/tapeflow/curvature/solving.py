"""The solution of a linear system as a primitive, whose derivatives solve the system again.

The iteration is that of `func.linear_solve`. Here it runs in float64, inside one host node,
since each product is a pass over the user's loader.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.interpreter import replay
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
from tapeflow.curvature.staging import trace_read_only
from tapeflow.func.implicit import hosted, krylov
from tapeflow.func.parameters import matching

# From rows, and the values that it closes over, to rows.
Preconditioner = Callable[[Tensor, Sequence[Tensor]], Tensor]


def as_preconditioner(
    function: Callable[[Tensor], TensorLike], rows: Tensor
) -> tuple[Preconditioner, list[Tensor]]:
    """A user's function of columns, and what it captures from a trace that it will outlive."""

    def on_rows(block: Tensor) -> Tensor:
        columns = tf.transpose(block)
        (result,) = matching(columns, function(columns), "the results of the preconditioner")
        return tf.transpose(result)

    if not current_trace():
        return lambda block, _: on_rows(block), []
    traced = trace_read_only(on_rows, [rows.type], "the preconditioner must not be random")

    @tf.function
    def replayed(block: Tensor, captures: Sequence[Tensor]) -> Tensor:
        """A map may have merged the rows of several examples."""
        examples = tf.reshape(block, [-1, *traced.graph.inputs[0].dims])
        found = tf.vectorized_map(lambda x: replay(traced.graph, [x, *captures])[0], examples)
        return tf.reshape(found, block.dims)

    return replayed, [tf.stop_gradient(x) for x in traced.captured_values()]


class Damped(Matrix):
    """A matrix with its first operand added to the diagonal.

    The next `captured` operands are those of the preconditioner, and the rest those of the matrix.
    """

    def __init__(
        self, matrix: Matrix, preconditioner: Preconditioner | None = None, captured: int = 0
    ) -> None:
        super().__init__(matrix.name, matrix.size, matrix.dtype, matrix.precision)
        self._matrix, self._preconditioner, self._own = matrix, preconditioner, 1 + captured

    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        return self._matrix.multiply(rows, operands[self._own :]) + operands[0] * rows

    def preconditioning(self, operands: Sequence[Tensor]) -> hosted.ArrayMap | None:
        """The preconditioner, for the float64 rows of an iteration."""
        if (apply := self._preconditioner) is None:
            return None
        captures = list(operands[1 : self._own])
        return lambda rows: np.asarray(apply(tf.constant(rows.astype(self.dtype.numpy)), captures))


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


def _failure(
    solution: krylov.Solution, failed: np.ndarray, settings: krylov.Settings, task: str
) -> tuple[str, float]:
    """The message and the residual of the row that did worst."""
    residuals = np.asarray(solution.residual)[:, 0]
    worst = int(np.argmax(np.where(failed, residuals, -1)))
    evidence = {name: float(np.asarray(x)[worst, 0]) for name, x in solution.evidence.items()}
    message = (
        f"{task} did not converge: the relative residual is {residuals[worst]:.3g}, "
        f"not {settings.rtol:.3g}; {krylov.diagnosis(evidence, settings, 'more damping')}"
    )
    return message, float(residuals[worst])


class Solve(HostPrimitive[SolveParams]):
    """Takes right sides in rows, and then the operands of the matrix."""

    name = "curvature_solve"

    def infer(self, types: Sequence[TensorType], params: SolveParams) -> list[TensorType]:
        return [types[0]]

    def run(self, inputs: Sequence[Tensor], params: SolveParams) -> list[Tensor]:
        rows, matrix, operands = inputs[0], params.matrix, inputs[1:]
        finite = np.isfinite(rows).all(1)
        if params.restore and not finite.all():
            raise FloatingPointError("the right side b has NaN or infinite elements")
        settings = krylov.Settings(
            matrix.dtype, matrix.precision, params.rtol, params.rtol, params.maxiter, symmetric=True
        )
        preconditioner = matrix.preconditioning(operands) if isinstance(matrix, Damped) else None
        with counted_products(matrix, operands, "solve", params.progress) as multiply:
            solution = hosted.solve(multiply, tf.cast(rows, tf.float64), settings, preconditioner)
        found = tf.cast(solution.x, matrix.dtype)
        failed = finite & ~np.asarray(solution.solved)[:, 0]
        if not failed.any():
            return [found]
        message, residual = _failure(solution, failed, settings, params.task)
        if not params.optional:
            result = params.restore(found) if params.restore else None
            raise ConvergenceError(message, residual, result)
        warn(f"{message}. It is NaN.")
        return [tf.constant(np.where(failed[:, None], np.nan, found), matrix.dtype)]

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
