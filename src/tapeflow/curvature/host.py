"""Primitives that run as Python, and the matrices that they work on.

An iteration that passes over a user's loader cannot be a graph. As one node, with rules of its own,
it can still be differentiated, traced and vectorized.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import tapeflow as tf
from tapeflow import func
from tapeflow._src._native import VariableBase, current_hooks, current_recorders, current_trace
from tapeflow._src.ir.graph import Call, Params
from tapeflow._src.ir.primitive import Primitive, Tangents
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.effects import check
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.vectors import Multiply, binary_scale

BLOCK = 32  # The most vectors that one batch is multiplied by at once.
Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def is_watched(values: Sequence[Tensor | VariableBase]) -> bool:
    """Whether an open tape or accumulator follows any of the values."""
    return any(recorder.watches(values) for recorder in current_recorders())


class HostPrimitive(Primitive[Params]):
    """A primitive whose result comes from eager code."""

    cacheable = False

    def run(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        raise NotImplementedError

    def __call__(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        if current_trace() or is_watched(inputs):
            return self.bind_all(inputs, params)
        with eagerly():  # As a node, it would copy its inputs and results.
            return self.run(inputs, params)

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> list[np.ndarray]:
        with eagerly():
            return [np.asarray(y) for y in self.run([tf.constant(x) for x in arrays], params)]

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Sequence[Tensor]:
        """A loop over the examples. Beside passes over the data it costs too little to warn of."""
        one = _of_some(lambda inputs: self.bind_all(inputs, call.params), call.inputs, batched)
        mapped = list(itertools.compress(call.inputs, batched))
        return list(current_hooks().map_examples(lambda *items: one(items), mapped, size))


def _of_some(f: Function, inputs: Sequence[Tensor], chosen: Sequence[bool]) -> Function:
    """`f` as a function of the chosen inputs alone."""

    def partial(values: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(values)
        return list(f([next(rest) if c else x for x, c in zip(inputs, chosen, strict=True)]))

    return partial


def pushed_forward(f: Function, inputs: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
    """The tangent of each result of `f`. At least one input must have a tangent."""
    moving = [t is not None for t in tangents]
    primals = [x for x, moves in zip(inputs, moving, strict=True) if moves]
    given = [t for t in tangents if t is not None]
    return list(func.jvp(_of_some(f, inputs, moving), (primals,), (given,))[1])


def pulled_back(
    f: Function, inputs: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor]
) -> Tangents:
    """The cotangent of each wanted input of `f`, and None for the others."""
    primals = [x for x, want in zip(inputs, wanted, strict=True) if want]
    if not primals:
        return [None] * len(inputs)
    found = iter(func.vjp(_of_some(f, inputs, wanted), primals)[1](list(cotangents))[0])
    return [next(found) if want else None for want in wanted]


class Matrix(abc.ABC):
    """A symmetric matrix as a function of operands, which hold all that it has a derivative in."""

    def __init__(self, name: str, size: int, dtype: tf.DType, precision: float) -> None:
        self.name, self.size, self.dtype = name, size, dtype
        self.precision = precision  # The epsilon of the coarsest arithmetic in a product.

    @abc.abstractmethod
    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        """The product with each row, made of ops that can be differentiated."""

    def diagonal(self, start: int, count: int, operands: Sequence[Tensor]) -> Tensor:
        """`count` elements of the diagonal."""
        units = tf.one_hot(tf.range(start, start + count), self.size, dtype=self.dtype)
        return tf.linalg.diag_part(self.multiply(units, operands)[:, start : start + count])

    @property
    def not_finite(self) -> str:
        return (
            f"a product with the {self.name} has NaN or infinite elements; "
            "tf.debugging.enable_check_numerics() finds the op that made them"
        )

    def refuse_non_finite(self, product: np.ndarray) -> None:
        if not np.isfinite(product).all():
            raise FloatingPointError(self.not_finite)


def require_finite(product: Tensor, matrix: Matrix) -> Tensor:
    """The product, after a check that is made at once, or in a trace when the program runs."""
    if current_trace():
        check(tf.reduce_all(tf.math.is_finite(product)), matrix.not_finite)
    else:
        matrix.refuse_non_finite(np.asarray(product))
    return product


class ArrayProducts:
    """Products with NumPy rows of any scale, in float64.

    The matrix is only shown vectors of a moderate length. So a product that is not finite is the
    fault of the matrix, and never that of an iteration which diverges.
    """

    def __init__(self, matrix: Matrix, operands: Sequence[Tensor]) -> None:
        self._matrix, self._operands = matrix, operands
        self._length = 1.0  # Raised if the products of unit vectors come close to underflow.
        self._is_first = True

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        scales = np.array([[binary_scale(row)] for row in rows])
        product = self._at_length(rows, scales)
        if self._is_first:
            info, self._is_first = np.finfo(self._matrix.dtype.numpy), False
            if 0 < np.abs(product).max() < info.tiny / info.eps**2:
                self._length = float(info.eps) ** -2
                product = self._at_length(rows, scales)
        if self._length > 1 and not np.isfinite(product).all():
            self._length = 1.0
            product = self._at_length(rows, scales)
        self._matrix.refuse_non_finite(product)
        with np.errstate(over="ignore"):
            scaled: np.ndarray = product * (scales / self._length)
        return scaled

    def _at_length(self, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
        block = np.empty(rows.shape, self._matrix.dtype.numpy)
        np.divide(rows, scales, out=block, casting="same_kind")
        block *= self._length
        with eagerly():
            return np.asarray(self._matrix.multiply(tf.constant(block), self._operands))


@contextlib.contextmanager
def counted_products(
    matrix: Matrix, operands: Sequence[Tensor], task: str, progress: bool, total: int | None = None
) -> Iterator[Multiply]:
    """Products with arrays, which advance a progress bar."""
    products = ArrayProducts(matrix, operands)
    with progress_bar(f"{matrix.name}.{task}", "product", total, progress) as bar:

        def multiply(rows: np.ndarray) -> np.ndarray:
            product = products(rows)
            bar.update(len(rows))
            return product

        yield multiply
