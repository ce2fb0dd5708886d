"""Linear systems whose products are Python, such as passes over a loader.

The iteration is compiled all the same, and calls back for each product. It finds the callbacks by a
ticket, which is an input, so that one program serves every matrix.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.function.function import Function
from tapeflow._src.transforms.function.tracer import Settings
from tapeflow.func.implicit import krylov
from tapeflow.func.implicit.blocks import Map

ArrayMap = Callable[[np.ndarray], np.ndarray]
_running: dict[int, Sequence[ArrayMap]] = {}  # The callbacks of each solve in progress, by ticket.
_tickets = itertools.count()


class CallbackParams(NamedTuple):
    position: int  # Among the callbacks of the solve.


class _Callback(Primitive[CallbackParams]):
    """Takes a block and a ticket."""

    name = "solver_callback"
    differentiable = False

    def infer(self, types: Sequence[TensorType], params: CallbackParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: CallbackParams) -> np.ndarray:
        block, ticket = arrays
        with eagerly():
            return _running[int(ticket)][params.position](block)


_callback = _Callback()


@functools.lru_cache(maxsize=32)
def _program(
    block: TensorType, settings: krylov.Settings, is_preconditioned: bool
) -> Callable[[Tensor, Tensor], krylov.Solution]:
    """The iteration for one type of block. Traces that differ only in size share their program."""

    def iteration(b: Tensor, ticket: Tensor) -> krylov.Solution:
        def calling(position: int) -> Map:
            return lambda block: _callback.bind(block, ticket, params=CallbackParams(position))

        return krylov.solve(calling(0), b, settings, calling(1) if is_preconditioned else None)

    return Function(iteration, Settings(None, False, False, Options(), ("b",)))


def solve(
    product: ArrayMap, b: Tensor, settings: krylov.Settings, preconditioner: ArrayMap | None = None
) -> krylov.Solution:
    """Like `krylov.solve`, for functions of arrays. Call it outside any trace."""
    program, ticket = _program(b.type, settings, preconditioner is not None), next(_tickets)
    _running[ticket] = [product, preconditioner] if preconditioner else [product]
    try:
        solution = program(b, tf.constant(ticket, tf.int64))
        solution.solved.numpy()  # In asynchronous mode, this waits for the last callback.
    finally:
        del _running[ticket]
    return solution
